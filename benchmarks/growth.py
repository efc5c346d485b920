"""Ten times the images: how the time and memory of an audit, the cache and an epoch grow."""

import tempfile
from functools import partial
from pathlib import Path

from benchmarks.harness import Clock, Result, race
from benchmarks.sides import EyelibTraining, pooled_octdl
from eyelib.data.audit import audit
from eyelib.data.images import open_image
from eyelib.data.manifest import Manifest
from eyelib.data.octdl import read_octdl
from eyelib.experiments.cohort import cohort_table
from eyelib.experiments.settings import Settings

TIMES = 10
# A cheap model leaves the most room for a step that grows too fast to show.
SMALL = {"image_size": 128, "blocks": 3}


def measure(device: str) -> Result:
    """OCTDL beside ten different crops of it, each under new patient ids."""
    manifest, _, settings = pooled_octdl(device)
    work = partial(_audit_and_epoch, settings.but(**SMALL))
    with tempfile.TemporaryDirectory() as folder:
        _crop_again(manifest, Path(folder) / "OCTDL")
        return race({"once": partial(work, manifest.root), "tenfold": partial(work, Path(folder))})


def _crop_again(manifest: Manifest, root: Path) -> None:
    for path, label, patient in zip(
        manifest.paths, manifest.table["label"], manifest.table["patient"], strict=True
    ):
        image = open_image(path)
        (root / label).mkdir(parents=True, exist_ok=True)
        for copy in range(TIMES):  # shifted far enough that the audit takes them for other scans
            left, top = 0.05 * (copy % 4) * image.width, 0.05 * (copy // 4) * image.height
            crop = image.crop((left, top, left + 0.85 * image.width, top + 0.9 * image.height))
            name = path.name.replace(f"_{patient}_", f"_{patient}{copy}_")
            crop.resize(image.size).save(root / label / name, quality=90)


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
