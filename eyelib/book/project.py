"""Find the book's files, and copy them out of an installed package."""

import shutil
from pathlib import Path

from eyelib.errors import EyelibError
from eyelib.storage import refuse_filled

PARTS = ("_config.yml", "book", "notebooks", "results")
EXECUTED = "chapters"  # under book/, made by each build
IGNORED = ("_build/", f"book/{EXECUTED}/", "runs/", ".ipynb_checkpoints/")


def packaged_project() -> Path:
    """The book that came with this eyelib: inside a wheel, or around a checkout's package."""
    package = Path(__file__).resolve().parents[1]
    return package / "_project" if (package / "_project").is_dir() else package.parent


def book_here() -> Path | None:
    """The book that the working directory is in."""
    here = Path.cwd()
    books = (at for at in [here, *here.parents] if all((at / part).exists() for part in PARTS))
    return next(books, None)


def results_folder() -> Path:
    """`results/` of the book that the working directory is in, or else of the packaged one."""
    return (book_here() or packaged_project()) / "results"


def copy_project(destination: Path) -> None:
    """Put a copy of the book into a new or empty folder."""
    refuse_filled(destination, "Name a new folder, so nothing is replaced.")
    source = packaged_project()
    made_here = shutil.ignore_patterns(EXECUTED, "__pycache__", ".*")
    try:
        destination.mkdir(parents=True, exist_ok=True)
        for part in PARTS:
            if (source / part).is_dir():
                shutil.copytree(source / part, destination / part, ignore=made_here)
            else:
                shutil.copyfile(source / part, destination / part)
        with (destination / ".gitignore").open("a", encoding="utf-8") as file:
            file.write("\n".join(["", *IGNORED, ""]))
    except OSError as error:
        raise EyelibError(f"Can't copy the book: {error}. Name a writable folder.") from error
