"""Whole commands, as a user waits for them: starting eyelib, and building the book."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import psutil

from benchmarks.harness import GLANCE, Result, environment, megabytes
from eyelib.book.project import copy_project

PROGRAMS = Path(sys.executable).parent


def startup(device: str) -> Result:
    """The median of nine starts, with Python's own start included."""
    commands = {
        "import": [sys.executable, "-c", "import eyelib"],
        "help": [str(PROGRAMS / "eyelib"), "--help"],
    }
    return {
        name: median(_run(line)["seconds"] for _ in range(9)) for name, line in commands.items()
    }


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
