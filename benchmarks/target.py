"""The time to a validation macro-F1 of 0.80, after the same search for each side's settings."""

import math
import time
from functools import partial
from itertools import product
from statistics import median

import pandas as pd

from benchmarks.harness import Clock, Result, race, side_by_side
from benchmarks.sides import SIDES, SMALL_IMAGES, pooled_octdl, training
from eyelib.data.images import load_images
from eyelib.data.manifest import Manifest
from eyelib.experiments.settings import Settings

TARGET = 0.80
RATES, SCHEDULES = (5e-4, 1e-3, 2e-3, 4e-3), (4, 8)  # peak rates, and lengths in epochs
TUNING_SEEDS, TIMING_SEEDS = (10, 11, 12), (0, 1, 2)


def tune(device: str, jobs: int) -> Result:
    """For each side, the rate and schedule with the fewest epochs, as a median and then a sum."""
    manifest, cohort, settings = pooled_octdl(device)
    load_images(manifest, SMALL_IMAGES)
    grid = list(product(SIDES[::-1], SCHEDULES[::-1], RATES, TUNING_SEEDS))  # the longest first
    trials = {
        f"{side} {varied}": partial(_to_target, side, manifest, cohort, varied, time.perf_counter)
        for side, rounds, rate, seed in grid
        for varied in [settings.but(rounds=rounds, learning_rate=rate, seed=seed)]
    }
    table = pd.DataFrame(grid, columns=["side", "rounds", "learning_rate", "seed"])
    curves = [trial["macro_f1"] for trial in side_by_side(trials, jobs)]
    table["epochs"] = [len(curve) if curve[-1] >= TARGET else math.inf for curve in curves]
    result = {}
    for side, own in table.groupby("side"):
        tried = own.groupby(["rounds", "learning_rate"])["epochs"].agg(list)
        rounds, rate = min(tried.index, key=lambda key: (median(tried[key]), sum(tried[key])))
        listed = {f"{key[0]} epochs at {key[1]}": epochs for key, epochs in tried.items()}
        result[side] = {"chosen": {"rounds": int(rounds), "learning_rate": rate}, "epochs": listed}
    return result


def measure(device: str, tuning: Result) -> Result:
    """The median over three new seeds. A seed that never gets there takes for ever."""
    manifest, cohort, settings = pooled_octdl(device)
    races = []
    for seed in TIMING_SEEDS:
        own = {side: settings.but(seed=seed, **tuning[side]["chosen"]) for side in SIDES}
        races.append(race({s: partial(_to_target, s, manifest, cohort, own[s]) for s in SIDES}))
        print(seed, races[-1], flush=True)
    return {
        side: {
            "seconds": median(one[side]["seconds"] for one in races),
            "peak_mb": max(one[side]["peak_mb"] for one in races),
            "seeds": [one[side] for one in races],
        }
        for side in SIDES
    }


def _to_target(
    side: str, manifest: Manifest, cohort: pd.DataFrame, settings: Settings, clock: Clock
) -> Result:
    """Building the model, decoding the images and each epoch's validation all count."""
    began, scores = clock(), []
    own = settings.but(image_size=SMALL_IMAGES) if side == "eyelib" else settings
    trainer = training(side, manifest, cohort, own)
    for _ in range(settings.rounds):
        trainer.epoch()
        scores.append(trainer.macro_f1())
        if scores[-1] >= TARGET:
            return {"seconds": clock() - began, "macro_f1": scores}
    return {"seconds": math.inf, "macro_f1": scores}
