"""One training epoch with the same arithmetic, and its share of the machine's matrix rate."""

from functools import partial

import pandas as pd
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.harness import Clock, Result, race
from benchmarks.sides import SIDES, pooled_octdl, training
from eyelib.data.manifest import Manifest
from eyelib.experiments.settings import Settings

SQUARE, SECONDS = {"cpu": 1024, "cuda": 8192}, 20
COUNTED = {"images_per_epoch": 8, "device": "cpu", "precision": "float32"}


def measure(device: str) -> Result:
    """An epoch after the first: both have started up, and eyelib has decoded its images."""
    manifest, cohort, settings = pooled_octdl(device)
    rivals = {side: partial(_epoch, side, manifest, cohort, settings) for side in SIDES}
    results = race(rivals | {"matrices": partial(_matrix_rate, settings)})
    best, images = results.pop("matrices")["gflops"], int((cohort["part"] == "train").sum())
    for side, result in results.items():
        result["gflop_an_image"] = _gflop(side, manifest, cohort, settings)
        result["share"] = result["gflop_an_image"] * images / result["seconds"] / best
    return results | {"images": images, "matrix_gflops": best}


def _epoch(
    side: str, manifest: Manifest, cohort: pd.DataFrame, settings: Settings, clock: Clock
) -> Result:
    trainer = training(side, manifest, cohort, settings)
    if settings.device == "cuda":  # it loads kernels and starts workers on first use
        trainer.epoch()
    began = clock()
    trainer.epoch()
    return {"seconds": clock() - began}


def _gflop(side: str, manifest: Manifest, cohort: pd.DataFrame, settings: Settings) -> float:
    """The arithmetic that a side does for an image, so that a shortcut can't raise its share."""
    trainer = training(side, manifest, cohort, settings.but(**COUNTED))
    # The counter can't see inside fused attention.
    with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):
        trainer.epoch()
    return counter.get_total_flops() / COUNTED["images_per_epoch"] / 1e9


def _matrix_rate(settings: Settings, clock: Clock) -> Result:
    side, kind = SQUARE[settings.device], getattr(torch, settings.precision)
    square, rates = torch.randn(side, side, dtype=kind, device=settings.device), []
    end = clock() + (SECONDS if settings.device == "cpu" else 2)
    while (began := clock()) < end:
        for _ in range(10):
            product = square @ square
        product[0, 0].item()  # waits for a GPU
        rates.append(10 * 2 * side**3 / (clock() - began) / 1e9)
    return {"gflops": float(pd.Series(rates).median())}
