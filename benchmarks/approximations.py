"""What each approximation does to validation scores: short runs with it and without it."""

from contextlib import nullcontext
from functools import partial

from benchmarks.bfloat16 import WideProducts
from benchmarks.harness import Result, side_by_side
from eyelib.data.catalogue import load_dataset
from eyelib.devices import pick_precision
from eyelib.experiments.common_settings import Kind
from eyelib.experiments.federated_deit import train
from eyelib.experiments.settings import Settings, settings_for
from eyelib.experiments.two_view import train_two_view
from eyelib.experiments.two_view_settings import TwoViewSettings, two_view_settings

SEEDS = (0, 1, 2)
DRAWS = 528  # in one round, so that only the end is validated


def on_octdl(device: str, jobs: int) -> Result:
    """The pooled student with its teacher. Each variant adds one approximation to the last."""
    exact = settings_for("quick", device=device, precision="float32", federated=False)
    exact = exact.but(rounds=1, images_per_epoch=DRAWS)
    variants = {
        "none": exact.but(cache_teacher=False),
        "the teacher's cache": exact,
        "that, and bfloat16": exact.but(precision="bfloat16"),
    }
    return _scores(variants, jobs)


def on_deepdrid(device: str, jobs: int) -> Result:
    """M3, with fresh augmentations and with three cached copies of each view."""
    # Any shorter, and both sides give every eye the same grade.
    cached = two_view_settings("full", device=device, precision="float32", image_size=192, rounds=3)
    return _scores({"none": cached.but(copies=None), "the lower layers' cache": cached}, jobs)


def _scores(variants: dict[str, Kind], jobs: int) -> Result:
    runs = [own.but(seed=seed) for seed in SEEDS for own in variants.values()]
    results = side_by_side({str(run): partial(_score, run) for run in runs}, jobs)
    return {"runs": {name: results[n :: len(variants)] for n, name in enumerate(variants)}}


def _score(settings: Settings | TwoViewSettings) -> Result:
    if isinstance(settings, TwoViewSettings):
        scores = train_two_view(load_dataset("deepdrid"), settings).scores()
        return {name: scores[name] for name in ("kappa", "auc")}
    imitated = settings.precision not in ("float32", pick_precision("auto", settings.device))
    with WideProducts() if imitated else nullcontext():
        scores = train(load_dataset("octdl"), settings).scores()
    return {name: scores[name] for name in ("macro_f1", "auc")}
