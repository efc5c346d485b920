"""Bring the model in a finished run folder back to life, on any device, writing nothing there."""

from pathlib import Path

from eyelib.data.manifest import Manifest
from eyelib.errors import EyelibError
from eyelib.experiments.cohort import cohort_table
from eyelib.experiments.common_settings import CommonSettings
from eyelib.experiments.federated_deit import untrained_student
from eyelib.experiments.running import Trained, describe_data, on_this_machine, restored
from eyelib.experiments.settings import Settings, settings_for
from eyelib.experiments.two_view import untrained_two_view
from eyelib.experiments.two_view_settings import TwoViewSettings, two_view_settings
from eyelib.runs import WEIGHTS, Run, load_run


def open_run(folder: str | Path, manifest: Manifest, device: str = "auto") -> Trained:
    """The model that a run kept, with its split. `manifest` must be the data that it ran on."""
    run = load_run(folder)
    settings = settings_of(run, device)
    if isinstance(settings, TwoViewSettings):
        check_data(run, manifest.eyes, settings)
        return restored(untrained_two_view(manifest, settings), run)
    check_data(run, manifest.photographs, settings)
    return restored(untrained_student(manifest.photographs, settings), run)


def settings_of(run: Run, device: str) -> Settings | TwoViewSettings:
    """A run's settings, on a device of this machine's."""
    if not (run.folder / WEIGHTS).exists():
        raise EyelibError(
            f"{run.folder} has no {WEIGHTS}. A recorded run keeps only numbers, so name a folder "
            "that a chapter wrote with `-p out`."
        )
    stored = run.record["settings"]
    blank = two_view_settings() if "variant" in stored else settings_for()
    return on_this_machine(blank.but(**stored | {"device": device, "precision": "auto"}))


def check_data(run: Run, manifest: Manifest, settings: CommonSettings) -> None:
    """Refuse other data or another split: "validation" might then mean training images."""
    then = run.record["data"]
    if manifest.fingerprint != then["fingerprint"]:
        raise EyelibError(
            f"The run in {run.folder} trained on other data ({then['name']}, "
            f"{sum(then['images'].values()):,} rows) than {manifest.root} ({len(manifest):,}), or "
            "a file there has changed. Name the data set that it trained on."
        )
    now = describe_data(manifest, cohort_table(manifest, settings))
    if now["split_fingerprint"] != then["split_fingerprint"]:
        raise EyelibError(
            f"The run in {run.folder} split this data differently. Open it with the versions of "
            "eyelib and scikit-learn that trained it, or train again."
        )
