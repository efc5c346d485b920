"""What a run of either paper does: claim its folder, go through its rounds, and report."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar

import pandas as pd
import torch
from tqdm.auto import tqdm

import eyelib
from eyelib.cache import entry_folder
from eyelib.calibration import calibrate, questions
from eyelib.data.manifest import Manifest
from eyelib.data.survey import usual_kinds
from eyelib.devices import describe_hardware, pick_device, pick_precision
from eyelib.errors import EyelibError
from eyelib.experiments.cohort import cohort_table, rows_of
from eyelib.experiments.common_settings import CommonSettings, Kind
from eyelib.federation.grid import train_federated
from eyelib.metrics import labels_and_chances, mean_entropy, score
from eyelib.rounds import POOL, Progress, train_pooled
from eyelib.runs import (
    CHECKPOINT,
    COHORT,
    EXTERNAL,
    PREDICTIONS,
    RECORD,
    Run,
    RunWriter,
    claim,
    read_record,
)
from eyelib.storage import code_digest, digest
from eyelib.training import Learner, Task, load_trainable, probabilities


@dataclass(frozen=True)
class Trained:
    """A model as it stood after the round that was kept, and what is needed to question it."""

    task: Task
    cohort: pd.DataFrame
    classes: list[str]
    history: pd.DataFrame
    graded: bool = field(default=False, kw_only=True)

    @property
    def model(self) -> torch.nn.Module:
        return self.task.model

    def predictions(self, part: str = "validation") -> pd.DataFrame:
        """One row for each image of `part`, with the columns of `predictions.csv`."""
        rows = rows_of(self.cohort, part)
        chances = pd.DataFrame(probabilities(self.task, rows), index=rows, columns=self.classes)
        table = self.cohort.loc[rows, ["id", "group", "fold", "label"]]
        return table.assign(predicted=chances.idxmax(axis=1)).join(chances.add_prefix("p_"))

    def scores(self, part: str = "validation") -> dict[str, float]:
        """Every metric on `part`, with the number of images and the mean entropy in bits."""
        return self.scores_of(self.predictions(part), part)

    def scores_of(self, predictions: pd.DataFrame, part: str) -> dict[str, float]:
        """`scores`, where the predictions are made already."""
        labels, chances = labels_and_chances(predictions)
        scores = score(labels, chances, self.graded)
        return {"images": len(labels), **scores, "entropy": mean_entropy(chances)}


AnyTrained = TypeVar("AnyTrained", bound=Trained)


def restored(untrained: AnyTrained, run: Run) -> AnyTrained:
    """`untrained`, given the weights and the history of a finished run."""
    run.load_into(untrained.model)
    return replace(untrained, history=run.history)


def on_this_machine(settings: Kind) -> Kind:
    """Replace each `auto`, because the device and the precision change a run's bits."""
    device = pick_device(settings.device)
    return settings.but(device=device, precision=pick_precision(settings.precision, device))


def cohort_for(
    manifest: Manifest, settings: CommonSettings, out: str | Path | None
) -> pd.DataFrame:
    """The split for a run in `out`: today's, unless a run on a public set began there with another.

    eyelib 0.6.0 left the few altered copies in those sets unlinked. Its runs end as they began.
    """
    cohort = cohort_table(manifest, settings)
    folder = Path(out or "").expanduser()
    if out is None or manifest.own or not (folder / RECORD).exists():
        return cohort
    begun = read_record(folder)["data"].get("split_fingerprint")
    if begun == split_fingerprint(cohort):
        return cohort
    unlinked = cohort_table(manifest, settings, altered=False)
    return unlinked if begun == split_fingerprint(unlinked) else cohort


@contextmanager
def run_folder(
    out: str | Path | None, manifest: Manifest, cohort: pd.DataFrame, settings: CommonSettings
) -> Iterator[RunWriter | None]:
    """The writer of the folder `out`, or None for a run that isn't kept."""
    if out is None:
        yield None
        return
    inside = Path(out).expanduser().resolve().is_relative_to(manifest.root.resolve())
    if inside and manifest.name != "table":  # a table lists its files, so it can't take in a run's
        raise EyelibError(f"`out` ({out}) is inside the data set. Choose a folder outside it.")
    with claim(out, _identity(manifest, cohort, settings)) as writer:
        yield writer


def cached_rounds(manifest: Manifest, cohort: pd.DataFrame, settings: CommonSettings) -> RunWriter:
    """A place in the cache for a run's checkpoint, from which the same run resumes at its end."""
    libraries = [f"{name} {version(name)}" for name in ("torch", "torchvision", "timm", "peft")]
    run = json.dumps(_identity(manifest, cohort, settings))
    key = digest(run, code_digest(), describe_hardware(settings.device), *libraries)
    writer = RunWriter(entry_folder("runs", key), {})
    try:
        writer.resume(Progress(0, None, {}))
    except EyelibError:  # it is damaged, so train again
        (writer.folder / CHECKPOINT).unlink(missing_ok=True)
    return writer


def run_rounds(
    learners: dict[str, Learner], progress: Progress, title: str, writer: RunWriter | None = None
) -> float:
    """Train to the end, leave the kept weights in the model, and return the seconds spent."""
    began = time.perf_counter() - (writer.resume(progress) if writer else 0)

    def end_of_round() -> None:
        if writer:
            writer.checkpoint(progress, time.perf_counter() - began)
        if progress.tracked:
            bar.set_postfix(macro_f1=progress.history[-1]["validation_macro_f1"], refresh=False)
        bar.update()

    if done := len(progress.history):
        print(f"{title}: reusing an earlier run with these settings and data, up to round {done}.")
    with tqdm(desc=title, total=progress.rounds, initial=done, leave=False, unit="round") as bar:
        if POOL in learners:
            train_pooled(learners[POOL], progress, end_of_round)
        else:
            train_federated(learners, progress, end_of_round)
    load_trainable(next(iter(learners.values())).task.model, progress.best_weights)
    return time.perf_counter() - began


def finish_run(
    writer: RunWriter,
    trained: Trained,
    manifest: Manifest,
    progress: Progress,
    facts: dict[str, Any],
) -> None:
    """Write a run's results, with `facts` in its record. This is where the test fold is scored."""
    cohort = trained.cohort.drop(columns="site").assign(checksum=manifest.checksums)
    if manifest.sites:
        cohort["site"] = manifest.table["site"]
    parts = [part for part in ("validation", "test", "external") if len(rows_of(cohort, part))]
    answers = {part: trained.predictions(part) for part in parts}
    tables = {PREDICTIONS: answers["test"], COHORT: cohort}
    tables |= {EXTERNAL: answers["external"]} if "external" in answers else {}
    asked = questions(trained.classes, trained.graded)
    scored = {
        "input": describe_input(manifest),
        "calibration": asdict(calibrate(*labels_and_chances(answers["validation"]), asked)),
        "metrics": {part: trained.scores_of(own, part) for part, own in answers.items()},
    }
    writer.finish(progress, tables, facts | scored)


def describe_input(manifest: Manifest) -> dict[str, Any]:
    """What a new image must go through, beyond the settings, to look like those of training."""
    table, views = manifest.table, "one image"
    if "disc_x" in table:
        views = "two crops"
    elif "disc" in table and not table["macula"].equals(table["disc"]):
        views = "two photographs"
    boxed = manifest.boxes is not None and len(manifest.views) == 2
    return {
        "fundus": manifest.fundus,
        "bits": manifest.bits,
        "graded": bool(manifest.grades),
        "views": views,
        "lesions": list(manifest.kinds) if boxed else [],
        "image_kinds": usual_kinds(manifest),
        "patients": "patient" in table,
        "reading": manifest.reading,
    }


def run_facts(
    model: torch.nn.Module, progress: Progress, device: str, seconds: float
) -> dict[str, Any]:
    """What every `run.json` says of its training."""
    return {
        "code": {"eyelib": eyelib.__version__, "source": code_digest(), "torch": torch.__version__},
        "hardware": describe_hardware(device),
        "seconds": round(seconds, 1),
        "best_round": progress.best_round,
        "parameters": {
            "trained": sum(weights.numel() for weights in progress.weights.values()),
            "total": sum(weights.numel() for weights in model.parameters()),
        },
    }


def traffic(trained: Trained) -> dict[str, int]:
    """The bytes sent each way, over all rounds."""
    return {way: int(trained.history[f"bytes_{way}"].sum()) for way in ("down", "up")}


def _identity(manifest: Manifest, cohort: pd.DataFrame, settings: CommonSettings) -> dict[str, Any]:
    return {"settings": settings.model_dump(mode="json"), "data": describe_data(manifest, cohort)}


def split_fingerprint(cohort: pd.DataFrame) -> str:
    """Changes with any image's group, fold, part or site."""
    return digest(cohort.to_csv(lineterminator="\n"))


def describe_data(manifest: Manifest, cohort: pd.DataFrame) -> dict[str, Any]:
    """What `run.json` says of the data and its split."""
    return {
        "name": manifest.name,
        "fingerprint": manifest.fingerprint,
        "split_fingerprint": split_fingerprint(cohort),
        "classes": manifest.classes,
        "groups": cohort["group"].nunique(),
        "images": {part: len(rows_of(cohort, part)) for part in ("train", "validation", "test")},
    }
