"""What a run writes into its folder: what makes it this run and no other, and its results."""

import json
import sys
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import nn

import eyelib
from eyelib import migrations, runs
from eyelib.cache import entry_folder
from eyelib.calibration import calibrate, questions
from eyelib.data.manifest import Manifest, checksum
from eyelib.data.survey import usual_kinds
from eyelib.devices import describe_hardware
from eyelib.errors import EyelibError
from eyelib.experiments.cohort import cohort_table, rows_of
from eyelib.experiments.common_settings import CommonSettings
from eyelib.experiments.frozen_cache import LIBRARIES
from eyelib.experiments.method import Facts, Method
from eyelib.experiments.running import Trained
from eyelib.fingerprint import Fingerprint
from eyelib.metrics import labels_and_chances
from eyelib.models.pretrained import weights_file
from eyelib.rounds import Progress
from eyelib.run_checks import reference_logits
from eyelib.storage import digest


def identity(method: Method, data: Facts, passed: Facts, code: Fingerprint) -> Facts:
    """All that a run's result depends on. A folder or a cache serves only the same again."""
    code.refuse_stale()
    settings = method.settings
    start = settings.init and checksum(Path(settings.init) / runs.WEIGHTS)[:8]
    return {
        "method": settings.method,
        "settings": settings.model_dump(mode="json"),
        "data": data,
        "passed": passed | {"init": start, "patches": ", ".join(sorted(code.own)) or None},
        "trunks": trunk_checksums(method) if not passed.get("model") else {},
        "code": {
            "eyelib": eyelib.__version__,
            "python": "{}.{}".format(*sys.version_info),
            "source": code.digest[:12],
            "torch": torch.__version__,
        },
    }


def describe_data(manifest: Manifest, cohort: pd.DataFrame) -> Facts:
    """What `run.json` says of the data and its split."""
    if [manifest.classes[label] for label in manifest.labels] != manifest.table["label"].tolist():
        raise EyelibError(
            "The manifest was edited. Make a new one: `replace(manifest, table=...)`."
        )
    return {
        "name": manifest.name,
        "fingerprint": manifest.fingerprint,
        "split_fingerprint": split_fingerprint(cohort),
        "classes": manifest.classes,
        "groups": cohort["group"].nunique(),
        "images": {part: len(rows_of(cohort, part)) for part in ("train", "validation", "test")},
    }


def split_fingerprint(cohort: pd.DataFrame) -> str:
    """Changes with any image's group, fold, part or site."""
    return digest(cohort.to_csv(lineterminator="\n"))


def trunk_checksums(method: Method) -> dict[str, str]:
    """The SHA-256 of the file that each pretrained network of timm's is filled from."""
    checksums = {}
    for name, file in method.trunks().items():
        if not (file or method.settings.pretrained):
            checksums[name] = f"random, from seed {method.settings.seed}"
        elif file and not Path(file).is_file():
            raise EyelibError(f"There is no file {file}. Give its path as `checkpoint`.")
        elif "/" not in name:  # transformers finds its own files, so `reference_logits` must serve
            checksums[name] = checksum(Path(file or weights_file(name)))
    return checksums


def refuse_other_trunk(run: runs.Run, method: Method) -> None:
    """A run's weights mean nothing on another trunk than the one that they were trained on."""
    then = run.record.get("trunks")
    if then is not None and (now := trunk_checksums(method)) != then:
        raise EyelibError(
            f"The run in {run.folder} was trained on the trunk {then}, and "
            f"this one is {now}. Give the same weights as `checkpoint`."
        )


def cohort_for(
    manifest: Manifest, settings: CommonSettings, out: str | Path | None
) -> pd.DataFrame:
    """Today's split, unless a run in `out` began with an earlier release's."""
    cohort, folder = cohort_table(manifest, settings), Path(out or "").expanduser()
    if out is not None and (folder / runs.RECORD).exists():
        record = runs.read_record(folder)
        if (groups := migrations.groups_then(record, manifest)) is not None:
            then = cohort_table(manifest, settings, groups)
            if split_fingerprint(then) == record["data"].get("split_fingerprint"):
                return then
    return cohort


def run_folder(
    out: str | Path | None, manifest: Manifest, identity: Facts
) -> AbstractContextManager[runs.RunWriter | None]:
    """The writer of the folder `out`, or None for a run that isn't kept."""
    if out is None:
        return nullcontext()
    inside = Path(out).expanduser().resolve().is_relative_to(manifest.root.resolve())
    if inside and manifest.name != "table":  # a table lists its files, so it can't take in a run's
        raise EyelibError(f"`out` ({out}) is inside the data set. Choose a folder outside it.")
    return runs.claim(out, identity)


def cached_rounds(identity: Facts) -> runs.RunWriter:
    """A place in the cache for a run's checkpoint, from which the same run resumes at its end."""
    key = digest(
        json.dumps(identity), describe_hardware(identity["settings"]["device"]), *LIBRARIES
    )
    writer = runs.RunWriter(entry_folder("runs", key), identity)
    try:
        writer.resume(Progress(0, {}))
    except EyelibError:  # it is damaged, so train again
        (writer.folder / runs.CHECKPOINT).unlink(missing_ok=True)
    return writer


def finish(
    writer: runs.RunWriter,
    settings: CommonSettings,
    trained: Trained,
    manifest: Manifest,
    progress: Progress,
    facts: Facts,
    inherited: frozenset[tuple[str, str]],
) -> None:
    """Write a run's results, with `facts` in its record. This is where the test fold is scored."""
    cohort = listed_cohort(manifest, trained.cohort)
    parts = [part for part in ("validation", "test", "external") if len(rows_of(cohort, part))]
    answers = {part: trained.predictions(part) for part in parts}
    tables = {runs.PREDICTIONS: answers["test"], runs.COHORT: cohort}
    if "external" in answers:
        tables[runs.EXTERNAL] = answers["external"]
    if inherited:
        tables[runs.INHERITED] = pd.DataFrame(sorted(inherited), columns=["part", "id"])
    asked = questions(trained.classes, trained.graded)
    facts = training_facts(trained.model, settings.shape, progress, facts) | {
        "hardware": describe_hardware(settings.device),
        "input": describe_input(manifest),
        "calibration": asdict(calibrate(*labels_and_chances(answers["validation"]), asked)),
        "metrics": {part: trained.scores_of(own, part) for part, own in answers.items()},
    }
    writer.finish(trained.model, progress, tables, facts)


def listed_cohort(manifest: Manifest, cohort: pd.DataFrame) -> pd.DataFrame:
    """`cohort.csv`: the split, with each file's checksum, and any patient and real site."""
    named = manifest.table.filter(["patient", "site"] if manifest.sites else ["patient"])
    return cohort.drop(columns="site").assign(checksum=manifest.checksums).join(named)


def training_facts(model: nn.Module, shape: list[int], progress: Progress, facts: Facts) -> Facts:
    """`facts`, with what every `run.json` says of its training. `shape` is one input's."""
    stage = "model" if len(shape) == 4 else "student"
    return facts | {
        "seconds": round(progress.seconds, 1),
        "best_round": progress.best_round,
        "parameters": {
            "trained": sum(weights.numel() for weights in progress.weights.values()),
            "total": sum(weights.numel() for weights in model.parameters()),
        },
        "bytes": facts.get("bytes", {}) | {stage: traffic(pd.DataFrame(progress.history))},
        "reference": {"shape": shape, "logits": reference_logits(model, shape)},
    }


def traffic(history: pd.DataFrame) -> dict[str, int]:
    """The bytes sent each way, over all rounds."""
    return {way: int(history[f"bytes_{way}"].sum()) for way in ("down", "up")}


def describe_input(manifest: Manifest) -> dict[str, Any]:
    """What a new image must go through, beyond the settings, to look like those of training."""
    table, views = manifest.table, "one image"
    if "disc_x" in table:
        views = "two crops"
    elif "disc" in table and not table["macula"].equals(table["disc"]):
        views = "two photographs"
    return {
        "fundus": manifest.fundus,
        "bits": manifest.bits,
        "graded": bool(manifest.grades),
        "views": views,
        "lesions": manifest.boxed_kinds if len(manifest.views) == 2 else [],
        "image_kinds": usual_kinds(manifest),
        "patients": "patient" in table,
        "reading": manifest.reading,
    }
