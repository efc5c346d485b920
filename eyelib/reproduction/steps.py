"""From each paper's trunk to the improved recipe, a change at a time, on validation data alone."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from eyelib.data.catalogue import load_dataset
from eyelib.experiments.cohort import cohort_table
from eyelib.experiments.fitting import fit
from eyelib.experiments.frozen_trial import screen
from eyelib.experiments.running import on_this_machine
from eyelib.experiments.settings import settings_for
from eyelib.experiments.two_view_settings import two_view_settings
from eyelib.reproduction.studies import STEPS
from eyelib.reproduction.times import fold_seconds
from eyelib.runs import write_table

SCORES = ["accuracy", "macro_f1", "kappa"]
MOBILENET = "mobilenetv3_large_100.ra_in1k"


class Step(NamedTuple):
    """Some `changes` to the last step that was `kept`. It trains if it has `folds`."""

    name: str
    changes: dict[str, Any]
    kept: bool = True
    folds: tuple[int, ...] = ()


SQUEEZED = {"band": False, "image_size": 224, "aspect": 1, "layers": (12,), "deviation": False}
RESNET = {"trunk": "resnet18.a1_in1k", "layers": (4,), "image_size": 384, "copies": 1}
LADDERS = {
    "octdl": [
        Step("paper 1's trunk and input", SQUEEZED),
        Step("pool the deviation too", {"deviation": None}),
        Step("read the middle blocks", {"layers": None}),
        Step("cut out the band", {"band": None, "image_size": None, "aspect": None}),
        Step("MobileNetV3", {"trunk": MOBILENET, "layers": (4, 5)}, kept=False),
        Step("tune by LoRA", {"rank": 8}, kept=False, folds=(0, 2)),
    ],
    "deepdrid": [
        Step("paper 2's CNN and input", RESNET | {"deviation": False, "ordinal": False}),
        Step("one severity", {"ordinal": None, "per_grade": False}),
        Step("256 px", {"image_size": None}),
        Step("pool the deviation too", {"deviation": None}),
        Step("tune the ResNet", {"frozen": 0.06, "batch_size": 4}, kept=False, folds=(0, 2)),
        Step("ConvNeXt-Tiny", {"trunk": None, "layers": None}),
        Step("back to 384 px", {"image_size": 384}, kept=False),
        Step("no local contrast", {"enhance": "none"}, kept=False),
        Step("the macula's view alone", {"views": 1}, kept=False),
        Step("add a score for each grade", {"per_grade": None}),
        Step("add a jittered copy", {"copies": None}),
    ],
}


def ladder(data: str) -> Iterator[tuple[Step, dict[str, Any]]]:
    """Each step, with all its differences from the improved recipe. None is the recipe's value."""
    base: dict[str, Any] = {}
    for step in LADDERS[data]:
        yield step, base | step.changes
        base |= step.changes if step.kept else {}


def record_steps(results: Path, size: str, device: str) -> Iterator[str]:
    """Add the steps that `results` lacks, with a line for each."""
    for data in LADDERS:
        for step, changes in ladder(data):
            known = pd.read_csv(results / STEPS) if (results / STEPS).exists() else pd.DataFrame()
            if len(known) and ((known["data"] == data) & (known["step"] == step.name)).any():
                continue
            if size == "smoke":  # whose tiny networks stand in for all
                changes = {n: v for n, v in changes.items() if n not in ("trunk", "layers")}
            rows = _scores(data, step, size, changes | {"device": device}).round(4)
            rows = rows.reset_index().assign(data=data, step=step.name)
            (results / STEPS).parent.mkdir(parents=True, exist_ok=True)
            write_table(results / STEPS, pd.concat([known, rows]))
            yield f"steps: {data}, {step.name}"


def _scores(data: str, step: Step, size: str, changes: dict[str, Any]) -> pd.DataFrame:
    manifest, make = load_dataset(data), settings_for if data == "octdl" else two_view_settings
    settings = make(size, recipe="improved", **changes)
    settings = on_this_machine(settings).for_data(manifest)
    if step.folds:
        settings = settings.but(copies=None)
        scores = {fold: fit(manifest, settings.but(fold=fold)).scores() for fold in step.folds}
        table = pd.DataFrame(scores).T.rename_axis("fold")
    else:
        table = screen(manifest, settings)
    images = cohort_table(manifest, settings)["part"].value_counts().to_dict()
    seconds = fold_seconds(settings, data, images, settings.rounds if step.folds else 0)
    return table.filter(SCORES).assign(seconds=seconds)
