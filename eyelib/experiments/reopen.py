"""Bring the model in a finished run folder back to life, on any device, writing nothing there."""

from dataclasses import replace
from pathlib import Path

import pandas as pd
from torch import nn

from eyelib import migrations
from eyelib.data.manifest import Manifest
from eyelib.errors import EyelibError
from eyelib.experiments import records
from eyelib.experiments.cohort import sites_of
from eyelib.experiments.common_settings import CommonSettings, checked
from eyelib.experiments.improved_settings import ImprovedSettings
from eyelib.experiments.method import METHODS, Method, method_for
from eyelib.experiments.running import Trained, on_this_machine
from eyelib.experiments.settings import Settings
from eyelib.experiments.two_view_settings import TwoViewSettings
from eyelib.run_checks import Damaged
from eyelib.runs import COHORT, RECORD, WEIGHTS, Run, load_run

SETTINGS: dict[str, type[CommonSettings]] = dict.fromkeys(METHODS, Settings) | {
    "two_view": TwoViewSettings,
    "improved": ImprovedSettings,
}


def open_run(
    folder: str | Path,
    manifest: Manifest,
    device: str = "auto",
    *,
    model: nn.Module | None = None,
    checkpoint: str | Path | None = None,
) -> Trained:
    """The model that a run kept, with its split. `manifest` must be the data that it ran on.

    A run of your own `model` needs such a model again. `checkpoint` finds a file that has moved.
    """
    run = load_run(folder)
    method = method_of(run, device, checkpoint)
    manifest = method.select(manifest)
    cohort, network = check_data(run, manifest, method.settings), model_of(run, method, model)
    return replace(method.untrained(network, manifest, cohort, None), history=run.history)


def method_of(run: Run, device: str, checkpoint: str | Path | None = None) -> Method:
    """A run's method and settings, on a device of this machine's."""
    if not (run.folder / WEIGHTS).exists():
        raise EyelibError(
            f"{run.folder} has no {WEIGHTS}. A recorded run keeps only numbers, so name a folder "
            "that a chapter wrote with `-p out`."
        )
    if run.record["method"] not in SETTINGS:
        raise Damaged(run.folder / RECORD, "its `method` is unknown")
    kind, stored = SETTINGS[run.record["method"]], run.record["settings"]
    if missing := sorted(set(kind.model_fields) - set(stored)):
        raise Damaged(run.folder / RECORD, f"the setting `{missing[0]}` is missing")
    here = {"device": device, "precision": "auto", "checkpoint": checkpoint or stored["checkpoint"]}
    return method_for(on_this_machine(checked(kind, stored | here)))


def model_of(run: Run, method: Method, own: nn.Module | None = None) -> nn.Module:
    """A run's trained network, on the CPU. `own` is of the kind that was passed as `model`."""
    if own is None:
        if passed := run.record["passed"].get("model"):
            raise EyelibError(
                f"{run.folder} trained your own model, {passed}, and a run holds no code. In "
                "Python, build it again, and pass it as `model` to `open_run` or `predict`."
            )
        if run.record.get("holds_trunk"):  # a demo, all of whose weights were trained
            method = method_for(method.settings.but(pretrained=False))
        else:
            records.refuse_other_trunk(run, method)
    classes, kinds = run.record["data"]["classes"], run.record["input"]["lesions"]
    run.load_into(model := method.model(len(classes), len(kinds), own))
    return model


def check_data(run: Run, manifest: Manifest, settings: CommonSettings) -> pd.DataFrame:
    """The run's own split. Other data is refused: "validation" might then mean training images."""
    then = run.record["data"]
    kept = run.table(COHORT) if (run.folder / COHORT).exists() else None
    if manifest.fingerprint != then["fingerprint"] and (
        kept is None
        or not migrations.read_otherwise(
            run.record, kept, manifest, records.describe_input(manifest)
        )
    ):
        raise EyelibError(
            f"The run in {run.folder} trained on other data ({then['name']}, "
            f"{sum(then['images'].values()):,} rows) than {manifest.root} ({len(manifest):,}), or "
            "a file there has changed. Name the data set that it trained on."
        )
    if kept is None:
        cohort = records.cohort_for(manifest, settings, run.folder)
    else:
        cohort = kept[["id", "label", "group", "fold", "part"]]
        cohort = cohort.assign(site=sites_of(manifest, cohort, settings))
    if records.split_fingerprint(cohort) != then["split_fingerprint"]:
        raise EyelibError(
            f"The run in {run.folder} split this data differently. Open it with the versions of "
            "eyelib and scikit-learn that trained it, or train again."
        )
    return cohort
