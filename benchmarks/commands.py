"""Whole commands, as a user waits for them: starting eyelib, predicting, and building the book."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np
import pandas as pd
import psutil
from PIL import Image

from benchmarks.harness import GLANCE, Result, environment, megabytes
from eyelib import load_dataset, load_run
from eyelib.book.project import copy_project

PROGRAMS = Path(sys.executable).parent
PHOTOGRAPHS, DISTINCT_EYES = 1000, 10  # nothing is cached, so the same files may come again
CAMERA = (4288, 2848)  # pixels, as IDRiD was published


def startup(device: str) -> Result:
    """The median of nine starts, with Python's own start included."""
    commands = {
        "import": [sys.executable, "-c", "import eyelib"],
        "help": [str(PROGRAMS / "eyelib"), "--help"],
    }
    return {
        name: median(_run(line)["seconds"] for _ in range(9)) for name, line in commands.items()
    }


def predict(device: str) -> Result:
    """`deepdrid-demo` on photographs of a camera's size, beside a plain script; then one scan."""
    eyes, settings = load_dataset("deepdrid"), load_run("deepdrid-demo").record["settings"]
    with tempfile.TemporaryDirectory() as name:
        folder, random = Path(name), np.random.default_rng(0)
        table = eyes.table[["macula", "disc"]][:DISTINCT_EYES]
        for file in table.to_numpy().ravel():
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            large = np.asarray(Image.open(eyes.root / file).resize(CAMERA)).astype(np.int16)
            grain = random.integers(-3, 4, (*large.shape[:2], 1), np.int16)  # as a sensor adds
            Image.fromarray((large + grain).clip(0, 255).astype(np.uint8)).save(
                folder / file, quality=92
            )
        pd.concat([table] * (PHOTOGRAPHS // table.size)).to_csv(
            listed := folder / "eyes.csv", index=False
        )
        command = [str(PROGRAMS / "eyelib"), "predict", "--device", device, "--answer-all"]
        network = [settings["trunk"], str(settings["layers"][-1] - 1), device]
        lines = {
            "eyelib": [*command, "deepdrid-demo", str(listed), "--out", str(folder / "out.csv")],
            "plain": [sys.executable, "-m", "benchmarks.plain_grader", str(listed), *network],
        }
        timed = {side: {"seconds": _run(line)["seconds"]} for side, line in lines.items()}
    one = [*command, "octdl-demo", str(load_dataset("octdl").paths[0])]
    return timed | {"one": median(_run(one)["seconds"] for _ in range(3))}


def book(device: str) -> Result:
    """A new copy of the book, on phantoms, with nothing cached but the pretrained weights."""
    with tempfile.TemporaryDirectory() as folder:
        project, data = Path(folder) / "project", Path(folder) / "no-data"
        copy_project(project)
        data.mkdir()
        (project / "book/parameters.yml").write_text(f"all: {{device: {device}}}\n")
        with environment(EYELIB_CACHE=f"{folder}/cache", EYELIB_DATA=str(data)):
            return _run([str(PROGRAMS / "jupyter-book"), "build", "book/"], project, None)


def _run(
    line: list[str], folder: Path | None = None, output: int | None = subprocess.DEVNULL
) -> Result:
    began, peak = time.perf_counter(), 0.0
    with psutil.Popen(line, cwd=folder, stdout=output) as process:
        while process.poll() is None:
            peak = max(peak, megabytes(process, mapped_files=True))
            time.sleep(min(10 * GLANCE, (time.perf_counter() - began) / 20))
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, line)
    return {"seconds": time.perf_counter() - began, "peak_mb": peak}
