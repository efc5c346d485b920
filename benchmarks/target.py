"""The time from image files to a validation score: the improved recipe against the plain way.

This compares recipes, and not kernels: the two sides train different networks.
"""

import math
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from statistics import median

import pandas as pd

from benchmarks.harness import Clock, Result, environment, race, side_by_side
from benchmarks.plain_deit import PlainTraining
from benchmarks.plain_grader import EPOCHS, PlainGrading
from benchmarks.sides import SIDES
from eyelib import load_dataset, settings_for, two_view_settings
from eyelib.data.manifest import Manifest
from eyelib.experiments.cohort import cohort_table
from eyelib.experiments.improved import Improved
from eyelib.experiments.improved_settings import ImprovedSettings
from eyelib.experiments.learners import learners_for, recipe_for
from eyelib.experiments.running import on_this_machine
from eyelib.rounds import POOL
from eyelib.training import trainable_weights

TARGETS = {"octdl": ("macro_f1", 0.80), "deepdrid": ("kappa", 0.78)}
SEEDS = (0, 1, 2)
# For a quick answer, each recipe is cut down from its size `full`.
SOONER = {
    "octdl": {"federated": False, "rounds": 12, "jitter": 0.5},
    "deepdrid": {"copies": 1},
}
PLAIN_OCTDL = {"learning_rate": 2e-3, "rounds": 5}  # the best of three rates, by one-epoch runs


def measure(data: str, device: str) -> Result:
    """The median over three seeds. A seed that never gets there takes for ever."""
    runs = [(side, seed) for seed in SEEDS for side in reversed(SIDES)]
    if device == "cpu":  # a core for each run, two at once: a fifth faster than taking turns
        trials = {f"{data} {run}": partial(trial, data, *run) for run in runs}
        timed = dict(zip(runs, side_by_side(trials, jobs=2), strict=True))
    else:
        timed = {}
        for seed in SEEDS:
            rivals = race({side: partial(_to_target, data, side, seed, device) for side in SIDES})
            timed |= {(side, seed): result for side, result in rivals.items()}
    return {
        side: {
            "seconds": median(timed[side, seed]["seconds"] for seed in SEEDS),
            "spent": median(timed[side, seed]["spent"] for seed in SEEDS),
            "seeds": [timed[side, seed] for seed in SEEDS],
        }
        for side in SIDES
    }


def trial(data: str, side: str, seed: int) -> Result:
    """One run on a CPU. Its seconds are processor time, which suits a single thread."""
    return _to_target(data, side, seed, "cpu", time.process_time)


def _to_target(data: str, side: str, seed: int, device: str, clock: Clock) -> Result:
    """Building the model, decoding the images and each validation count. The split doesn't."""
    manifest, (measure, target) = load_dataset(data), TARGETS[data]
    make = settings_for if data == "octdl" else two_view_settings
    settings = make("full", recipe="improved", seed=seed, device=device, **SOONER[data])
    settings = on_this_machine(settings).for_data(manifest)
    cohort, scores = cohort_table(manifest, settings), []
    with tempfile.TemporaryDirectory() as cold, environment(EYELIB_CACHE=cold):
        began = clock()
        for score in (_improved if side == "eyelib" else _plain)(manifest, cohort, settings):
            scores.append(score)
            print(f"{data}, {side}, seed {seed}: {measure} {score:.3f}", flush=True)
            if score >= target:
                break
        spent = clock() - began
    return {
        "seconds": spent if scores[-1] >= target else math.inf,
        "spent": spent,
        "scores": scores,
    }


def _improved(
    manifest: Manifest, cohort: pd.DataFrame, settings: ImprovedSettings
) -> Iterator[float]:
    """The score after the closed form, and then after each round."""
    method, state = Improved(settings), {}
    run = method.untrained(method.model(len(manifest.classes)), manifest, cohort, None)
    task, _ = method.prepare(run, manifest)
    plain = learners_for(task, recipe_for(settings, cohort), cohort, settings)[POOL]
    learner, weights = method.learner(plain, cohort, None), trainable_weights(task.model)
    for round_ in range(settings.rounds + 1):
        if round_:
            weights, state, _ = learner.train_round(round_, weights, state)
        counts = learner.validate(weights)
        yield counts.kappa() if manifest.grades else counts.scores()["macro_f1"]


def _plain(manifest: Manifest, cohort: pd.DataFrame, like: ImprovedSettings) -> Iterator[float]:
    """The score after each epoch."""
    if manifest.grades:
        table, mixed = manifest.table.assign(part=cohort["part"]), like.precision != "float32"
        grading = PlainGrading(manifest.root, table, like.seed, like.device, mixed)
        for _ in range(EPOCHS):
            grading.epoch()
            yield grading.kappa()
        return
    settings = settings_for("full", federated=False, alpha=1, seed=like.seed, **PLAIN_OCTDL)
    training = PlainTraining(
        manifest.root, cohort, on_this_machine(settings.but(device=like.device))
    )
    for _ in range(settings.rounds):
        training.epoch()
        yield training.macro_f1()
