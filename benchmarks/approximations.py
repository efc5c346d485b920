"""What each approximation does to validation scores: whole runs with it and without it."""

from functools import partial

from benchmarks.harness import Result, side_by_side
from eyelib.data.catalogue import load_dataset
from eyelib.data.views import load_views
from eyelib.experiments.common_settings import VIT
from eyelib.experiments.federated_deit import fit_teacher, train
from eyelib.experiments.settings import Settings, settings_for
from eyelib.experiments.two_view import train_two_view
from eyelib.experiments.two_view_settings import TwoViewSettings, two_view_settings

SEEDS = (0, 1, 2)


def on_octdl(device: str, jobs: int) -> Result:
    """Validation macro-F1 of the whole method. ViT-Small teaches, to keep it affordable."""
    exact = settings_for(
        "full", device=device, teacher=VIT.format("small"), precision="float32", cache_teacher=False
    )
    fit_teacher(load_dataset("octdl"), exact)  # once, before the jobs each would
    variants = {
        "none": exact,
        "teacher's cache": exact.but(cache_teacher=True),
        "bfloat16": exact.but(precision="bfloat16"),
        "128 px": exact.but(image_size=128),
    }
    return _scores(variants, jobs)


def on_deepdrid(device: str, jobs: int) -> Result:
    """Validation kappa of M3."""
    exact = two_view_settings("full", device=device, precision="float32").but(copies=None)
    load_views(load_dataset("deepdrid"), exact.image_size, exact.enhance)
    return _scores({"none": exact, "lower layers' cache": exact.but(copies=3)}, jobs)


def _scores(variants: dict[str, Settings] | dict[str, TwoViewSettings], jobs: int) -> Result:
    runs = [own.but(seed=seed) for own in variants.values() for seed in SEEDS]
    results = side_by_side({str(run): partial(_score, run) for run in runs}, jobs)
    scores = (result["score"] for result in results)
    return {name: [next(scores) for _ in SEEDS] for name in variants}


def _score(settings: Settings | TwoViewSettings) -> Result:
    if isinstance(settings, Settings):
        return {"score": train(load_dataset("octdl"), settings).scores()["macro_f1"]}
    return {"score": train_two_view(load_dataset("deepdrid"), settings).scores()["kappa"]}
