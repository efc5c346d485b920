"""A Sphinx extension: run the notebooks that changed through papermill before the book is read.

It imports nothing heavy, so a build with nothing to run takes seconds.
"""

import json
import os
import time
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from functools import cache, partial
from importlib.metadata import distributions
from itertools import zip_longest
from multiprocessing import get_context
from pathlib import Path
from typing import Any, NamedTuple

import joblib
import nbformat
import yaml
from sphinx.application import Sphinx
from sphinx.config import Config
from sphinx.util import logging

from eyelib.book.colab import colab_note, repository_address
from eyelib.book.project import EXECUTED
from eyelib.data.public.download import ON_APPLICATION, SOURCES
from eyelib.errors import EyelibError, suggest
from eyelib.storage import code_digest, data_folder, digest, write_bytes

EVERY_CHAPTER = "all"
WIDGET = "application/vnd.jupyter.widget-view+json"
AT_ONCE = 2  # short chapters; more would outgrow a small laptop's memory
KILLED = (
    "was killed, perhaps for lack of memory. Close other programs, or set OMP_NUM_THREADS to 1 to "
    "run one chapter at a time. Then build again: the finished chapters are kept."
)
logger = logging.getLogger(__name__)


class Job(NamedTuple):
    """A notebook to run, and the page that it becomes."""

    notebook: Path
    page: Path
    parameters: dict[str, Any]
    stamp: str
    address: str  # the repository's, if it has one


def setup(app: Sphinx) -> dict[str, bool]:
    """Sphinx calls this. Warnings become errors, because a broken page would otherwise exit 0."""
    app.warningiserror = True
    app.connect("config-inited", _before_reading)
    return {"parallel_read_safe": True}


def _before_reading(app: Sphinx, config: Config) -> None:
    try:
        execute_chapters(Path(app.srcdir).parent)
    except EyelibError as error:
        raise SystemExit(f"eyelib: {error}") from None  # Sphinx would bury it in a traceback
    except BrokenProcessPool:
        raise SystemExit(f"eyelib: A chapter {KILLED}") from None


def execute_chapters(project: Path) -> list[str]:
    """Bring `book/chapters/` up to date with `notebooks/`, and name the chapters that ran."""
    notebooks = sorted((project / "notebooks").glob("[!.]*.ipynb"))
    parameters = _read_parameters(project / "book" / "parameters.yml", notebooks)
    executed = project / "book" / EXECUTED
    executed.mkdir(exist_ok=True)
    for page in executed.glob("*.ipynb"):
        if page.stem not in parameters:
            page.unlink()
    # Kernels start in the project's folder, where a relative path would mean something else.
    for variable in ("EYELIB_DATA", "EYELIB_CACHE"):
        if os.environ.get(variable):
            os.environ[variable] = str(Path(os.environ[variable]).expanduser().resolve())
    packages = sorted({f"{package.name} {package.version}" for package in distributions()})
    results = [path.read_bytes() for path in _files(project / "results")]
    address = repository_address(project)
    common = digest(code_digest(), address, *packages, *results)
    jobs = []
    listing = cache(partial(_listing, project))
    for notebook in notebooks:
        chosen = parameters[notebook.stem]
        data = [listing(str(chosen.get(name, "auto"))) for name in ("dataset", "fundus_dataset")]
        stamp = digest(common, notebook.read_bytes(), json.dumps(chosen, default=str), *data)
        page = executed / notebook.name
        if not page.exists() or nbformat.read(page, 4).metadata.get("eyelib_stamp") != stamp:
            jobs.append(Job(notebook, page, chosen, stamp, address))
    threads = int(os.environ.get("OMP_NUM_THREADS") or joblib.cpu_count(only_physical_cores=True))
    sizes = ("quick", "smoke") if threads >= AT_ONCE else ()
    short = [job for job in jobs if job.parameters.get("size", "quick") in sizes]
    _side_by_side(short, threads // AT_ONCE)
    for job in jobs:
        if job not in short:  # a long one gets every core, and all of a GPU's memory
            logger.info(f"Running {job.notebook.name}")
            logger.info(_execute(job, progress_bar=True))
    return [job.notebook.stem for job in jobs]


def _side_by_side(jobs: list[Job], threads: int) -> None:
    """A short chapter spends much of its time on one core, importing and drawing."""
    # Neighbours share a model that only the first should train, so alternate the book's halves.
    cut = (len(jobs) - 1) // 2
    waiting = [job for pair in zip_longest(jobs[:cut], jobs[cut:]) for job in pair if job]
    running: set[Future[str]] = set()
    with ProcessPoolExecutor(AT_ONCE, get_context("spawn"), _limit_threads, (threads,)) as pool:
        while waiting or running:
            while waiting and len(running) < AT_ONCE:
                logger.info(f"Running {waiting[0].notebook.name}")
                running.add(pool.submit(_execute, waiting.pop(0)))
            done, running = wait(running, return_when=FIRST_COMPLETED)
            for chapter in done:
                logger.info(chapter.result())


def _limit_threads(threads: int) -> None:
    os.environ["OMP_NUM_THREADS"] = str(threads)


def _read_parameters(path: Path, notebooks: list[Path]) -> dict[str, dict[str, Any]]:
    """Each chapter's parameters: those under `all`, then those under its own name."""
    names = [notebook.stem for notebook in notebooks]
    try:
        sections = {
            key: dict(v or {}) for key, v in (yaml.safe_load(path.read_bytes()) or {}).items()
        }
    except (OSError, yaml.YAMLError, AttributeError, TypeError, ValueError) as error:
        raise EyelibError(
            f"Can't read {path} ({error}). It should look like `all: {{size: quick}}`."
        ) from error
    for key in sections:
        if key not in (choices := [EVERY_CHAPTER, *names]):
            raise EyelibError(f"{path} names no chapter with '{key}'. {suggest(str(key), choices)}")
    return {name: sections.get(EVERY_CHAPTER, {}) | sections.get(name, {}) for name in names}


def _files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file())


def _listing(project: Path, dataset: str) -> str:
    """A digest of the name, size and time of each file of the named sets, and of `dataset`."""
    files = [at for name in [*SOURCES, *ON_APPLICATION] for at in _files(data_folder() / name)]
    if (own := project / Path(dataset).expanduser()).exists():
        from eyelib.data.own.reader import files_of  # which is heavy

        files += files_of(own)
    return digest(*(f"{path} {path.stat().st_size} {path.stat().st_mtime_ns}" for path in files))


def _execute(job: Job, progress_bar: bool = False) -> str:
    """Run a chapter, write its page, and say how long it took."""
    import papermill
    from nbclient.exceptions import DeadKernelError
    from traitlets.config import Config as JupyterConfig

    notebook, page, parameters, stamp, address = job
    began, project = time.perf_counter(), notebook.parents[1]
    # Otherwise others on this computer could listen to a chapter's outputs, and each kernel warns.
    private = JupyterConfig({"KernelManager": {"transport_encryption": "auto"}})
    try:
        result = papermill.execute_notebook(
            notebook, None, parameters, cwd=project, progress_bar=progress_bar, config=private
        )
    except papermill.PapermillExecutionError as error:
        trace = "\n".join(error.traceback)
        raise EyelibError(
            f"{notebook.name} failed in this cell:\n\n{error.source}\n\n{trace}"
        ) from error
    except DeadKernelError:
        raise EyelibError(f"{notebook.name} {KILLED}") from None
    # A finished progress bar shows nothing, and a page with one would load scripts from the web.
    result.metadata.pop("widgets", None)
    for cell in result.cells:
        if cell.cell_type == "code":
            cell.outputs = [shown for shown in cell.outputs if WIDGET not in shown.get("data", {})]
    if address:
        result.cells.insert(1, nbformat.v4.new_markdown_cell(colab_note(address, notebook.name)))
    result.metadata.pop("papermill", None)  # it holds this computer's paths
    result.metadata["eyelib_stamp"] = stamp
    write_bytes(page, nbformat.writes(result).encode())
    return f"{notebook.name} took {time.perf_counter() - began:.0f} s"
