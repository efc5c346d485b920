"""Ten times the images: how the time and memory of an audit, the cache and an epoch grow."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.harness import Clock, Result, race
from benchmarks.sides import EyelibTraining, pooled_octdl
from eyelib.data.audit import audit
from eyelib.data.images import open_image
from eyelib.data.manifest import Manifest
from eyelib.data.public.octdl import read_octdl
from eyelib.experiments.cohort import cohort_table
from eyelib.experiments.settings import Settings

TIMES = 10
# A cheap model leaves the most room for a step that grows too fast to show.
SMALL = {"image_size": 128, "blocks": 3}


def measure(device: str) -> Result:
    """OCTDL beside ten differently bent versions of it, each under new patient ids."""
    manifest, _, settings = pooled_octdl(device)
    work = partial(_audit_and_epoch, settings.but(**SMALL))
    with tempfile.TemporaryDirectory() as folder:
        _bend_again(manifest, Path(folder) / "OCTDL")
        return race({"once": partial(work, manifest.root), "tenfold": partial(work, Path(folder))})


def _bend_again(manifest: Manifest, root: Path) -> None:
    for path, label, patient in zip(
        manifest.paths, manifest.table["label"], manifest.table["patient"], strict=True
    ):
        image = open_image(path)
        (root / label).mkdir(parents=True, exist_ok=True)
        for copy in range(TIMES):
            name = path.name.replace(f"_{patient}_", f"_{patient}{copy}_")
            _bent(image, copy).save(root / label / name, quality=90)


def _bent(scan: Image.Image, phase: int) -> Image.Image:
    """The scan bent along a wave, enough that the audit takes it for another."""
    pixels, along = np.asarray(scan), np.linspace(0, 2, scan.width) + phase / TIMES
    shifts = (0.12 * scan.height * np.sin(2 * np.pi * along)).astype(int)
    rows = (np.arange(scan.height)[:, None] + shifts).clip(0, scan.height - 1)
    return Image.fromarray(pixels[rows, np.arange(scan.width)])


def _audit_and_epoch(settings: Settings, folder: Path, clock: Clock) -> Result:
    times = [clock()]
    manifest = read_octdl(folder)
    totals = audit(manifest).totals
    times.append(clock())
    trainer = EyelibTraining(manifest, cohort_table(manifest, settings), settings)
    times.append(clock())
    trainer.epoch()
    times.append(clock())
    stages = {name: times[n + 1] - times[n] for n, name in enumerate(("audit", "cache", "epoch"))}
    return {
        "seconds": times[-1] - times[0],
        **stages,
        "images": len(manifest),
        "groups": totals["groups"],
    }
