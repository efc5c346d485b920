"""Bring the model in a finished run folder back to life, on any device, writing nothing there."""

from pathlib import Path

import pandas as pd

from eyelib.data.manifest import Manifest
from eyelib.errors import EyelibError
from eyelib.experiments.cohort import sites_of
from eyelib.experiments.common_settings import CommonSettings
from eyelib.experiments.federated_deit import untrained_student
from eyelib.experiments.running import (
    Trained,
    cohort_for,
    describe_input,
    on_this_machine,
    restored,
    split_fingerprint,
)
from eyelib.experiments.settings import Settings, settings_for
from eyelib.experiments.two_view import untrained_two_view
from eyelib.experiments.two_view_settings import TwoViewSettings, two_view_settings
from eyelib.run_checks import Damaged
from eyelib.runs import COHORT, RECORD, WEIGHTS, Run, load_run


def open_run(folder: str | Path, manifest: Manifest, device: str = "auto") -> Trained:
    """The model that a run kept, with its split. `manifest` must be the data that it ran on."""
    run = load_run(folder)
    settings = settings_of(run, device)
    if isinstance(settings, TwoViewSettings):
        cohort = check_data(run, manifest.eyes, settings)
        return restored(untrained_two_view(manifest, settings, cohort), run)
    cohort = check_data(run, manifest.photographs, settings)
    return restored(untrained_student(manifest.photographs, settings, cohort), run)


def settings_of(run: Run, device: str) -> Settings | TwoViewSettings:
    """A run's settings, on a device of this machine's."""
    if not (run.folder / WEIGHTS).exists():
        raise EyelibError(
            f"{run.folder} has no {WEIGHTS}. A recorded run keeps only numbers, so name a folder "
            "that a chapter wrote with `-p out`."
        )
    stored = run.record["settings"]
    blank = two_view_settings() if "variant" in stored else settings_for()
    if missing := sorted(set(type(blank).model_fields) - set(stored)):
        raise Damaged(run.folder / RECORD, f"the setting `{missing[0]}` is missing")
    return on_this_machine(blank.but(**stored | {"device": device, "precision": "auto"}))


def check_data(run: Run, manifest: Manifest, settings: CommonSettings) -> pd.DataFrame:
    """The run's own split. Other data is refused: "validation" might then mean training images."""
    then = run.record["data"]
    kept = run.table(COHORT) if (run.folder / COHORT).exists() else None
    if manifest.fingerprint != then["fingerprint"] and not _read_otherwise(run, kept, manifest):
        raise EyelibError(
            f"The run in {run.folder} trained on other data ({then['name']}, "
            f"{sum(then['images'].values()):,} rows) than {manifest.root} ({len(manifest):,}), or "
            "a file there has changed. Name the data set that it trained on."
        )
    if kept is None:
        cohort = cohort_for(manifest, settings, run.folder)
    else:
        cohort = kept[["id", "label", "group", "fold", "part"]]
        cohort = cohort.assign(site=sites_of(manifest, cohort, settings))
    if split_fingerprint(cohort) != then["split_fingerprint"]:
        raise EyelibError(
            f"The run in {run.folder} split this data differently. Open it with the versions of "
            "eyelib and scikit-learn that trained it, or train again."
        )
    return cohort


def _read_otherwise(run: Run, kept: pd.DataFrame | None, manifest: Manifest) -> bool:
    """Whether eyelib 0.6.0 trained on these same files, but read their patients differently."""
    if kept is None or not manifest.own or run.record["input"]["patients"] is not None:
        return False
    now = zip(manifest.ids, manifest.table["label"], manifest.checksums, strict=True)
    same_files = kept[["id", "label", "checksum"]].to_numpy().tolist() == [*map(list, now)]
    inputs = describe_input(manifest), run.record["input"]
    return same_files and all(inputs[0][k] == inputs[1][k] for k in ("fundus", "bits", "views"))
