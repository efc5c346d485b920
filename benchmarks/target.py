"""The time to a validation macro-F1 of 0.80, after the same search for each side's rate."""

import math
import tempfile
import time
from functools import partial
from statistics import median

from benchmarks.harness import Clock, Result, environment, once, race, side_by_side
from benchmarks.sides import SIDES, pooled_octdl, training
from eyelib.experiments.settings import Settings

TARGET, EPOCHS = 0.80, 5
RATES = (5e-4, 1e-3, 2e-3)
SMALLER, FULL = (160, 192), 224  # pixels
TUNING_SEED, TIMING_SEEDS = 10, (0, 1, 2)


def tune(device: str, jobs: int) -> Result:
    """Each side's settings, and the trials that chose them."""
    searches = {f"tune {side} on {device}": partial(tune_side, side, device) for side in SIDES}
    return dict(zip(SIDES, side_by_side(searches, jobs), strict=True))


def tune_side(side: str, device: str) -> Result:
    """The rate with the best one-epoch run. Then, for eyelib, the least size that gets there."""
    sizes = SMALLER if side == "eyelib" else ()
    settings = pooled_octdl(device)[2].but(seed=TUNING_SEED, image_size=min([*sizes, FULL]))
    by_rate = {r: trial(side, settings.but(rounds=1, learning_rate=r))["macro_f1"] for r in RATES}
    chosen = {"learning_rate": max(RATES, key=by_rate.get), "image_size": FULL, "rounds": EPOCHS}
    by_size = {}
    for size in sizes:
        by_size[size] = trial(side, settings.but(**chosen | {"image_size": size}))["macro_f1"]
        if by_size[size][-1] >= TARGET:
            chosen["image_size"] = size
            break
    return {"chosen": chosen, "by_rate": by_rate, "by_size": by_size}


def measure(device: str, tuning: Result) -> Result:
    """The median over three new seeds. A seed that never gets there takes for ever."""
    settings = pooled_octdl(device)[2]
    runs = {
        (side, seed): settings.but(seed=seed, **tuning[side]["chosen"])
        for seed in TIMING_SEEDS
        for side in SIDES
    }
    if device == "cpu":  # a core for each run, two at once: a fifth faster than taking turns
        trials = {str(key + (run,)): partial(trial, key[0], run) for key, run in runs.items()}
        timed = dict(zip(runs, side_by_side(trials, jobs=2), strict=True))
    else:
        timed = {}
        for seed in TIMING_SEEDS:
            rivals = race({side: partial(_to_target, side, runs[side, seed]) for side in SIDES})
            timed |= {(side, seed): result for side, result in rivals.items()}
    return {
        side: {
            "seconds": median(timed[side, seed]["seconds"] for seed in TIMING_SEEDS),
            "image_size": tuning[side]["chosen"]["image_size"],
            "seeds": [timed[side, seed] for seed in TIMING_SEEDS],
        }
        for side in SIDES
    }


def trial(side: str, settings: Settings) -> Result:
    """One run, kept in the cache. Its seconds are processor time, which suits a single thread."""
    return once(f"{side} {settings}", partial(_to_target, side, settings, time.process_time))


def _to_target(side: str, settings: Settings, clock: Clock) -> Result:
    """Building the model, decoding the images and each epoch's validation all count."""
    manifest, cohort, _ = pooled_octdl(settings.device)
    with tempfile.TemporaryDirectory() as cold, environment(EYELIB_CACHE=cold):
        began, scores = clock(), []
        trainer = training(side, manifest, cohort, settings)
        for _ in range(settings.rounds):
            trainer.epoch()
            scores.append(trainer.macro_f1())
            print(f"{side}, {settings.image_size} px, seed {settings.seed}: {scores}", flush=True)
            if scores[-1] >= TARGET:
                return {"seconds": clock() - began, "macro_f1": scores}
    return {"seconds": math.inf, "macro_f1": scores}
