"""Where data and caches live, and how a file is written so that it is whole or absent."""

import filecmp
import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO
from uuid import uuid4

from platformdirs import user_cache_path

from eyelib.errors import EyelibError

DEMOS = {"octdl-demo": "octdl/improved", "deepdrid-demo": "deepdrid/improved"}  # and their studies
DEMO_FOLDER = Path(__file__).parent / "demos"
PARTIAL_SUFFIX = ".partial"
OWNER_ONLY = 0o700


def data_folder() -> Path:
    """`EYELIB_DATA`, or `~/eyelib-data` when that is unset. Only `eyelib fetch` writes to it."""
    named = os.environ.get("EYELIB_DATA")
    if not named:
        return Path.home() / "eyelib-data"
    folder = Path(named).expanduser().resolve()
    if not folder.is_dir():
        raise EyelibError(
            f"EYELIB_DATA is '{named}', but there is no folder {folder}. Correct the path, or "
            "create the folder and run `eyelib fetch octdl`, or unset EYELIB_DATA to use phantoms."
        )
    return folder


def cache_root() -> Path:
    """`EYELIB_CACHE`, or the user's cache folder when that is unset."""
    return Path(os.environ.get("EYELIB_CACHE") or user_cache_path("eyelib")).expanduser().resolve()


def cache_folder(kind: str) -> Path:
    """The folder for one kind of cached file, which is made if need be."""
    make_private(folder := cache_root() / kind, "Set EYELIB_CACHE to a folder of your own.")
    return folder


def make_private(folder: Path, remedy: str = "Choose a folder of your own.") -> None:
    """Create `folder` if need be, close it to other users, and have git ignore its contents."""
    try:
        folder.mkdir(OWNER_ONLY, parents=True, exist_ok=True)
        if folder.stat().st_mode & 0o077:
            folder.chmod(OWNER_ONLY)
        ignore = folder / ".gitignore"
        if not ignore.exists() or b"*" not in ignore.read_bytes().splitlines():
            with open(ignore, "ab", opener=lambda path, how: os.open(path, how, 0o600)) as file:
                file.write(b"\n*\n")
    except OSError as error:
        raise EyelibError(f"Can't write to {folder}: {error.strerror}. {remedy}") from error


def refuse_filled(folder: Path, remedy: str) -> None:
    """Only a new or empty folder will do. Hidden files, such as a git repository's, may stay."""
    if folder.is_file() or any(folder.glob("[!.]*")):
        raise EyelibError(f"{folder} isn't empty. {remedy}")


def digest(*parts: str | bytes) -> str:
    """A SHA-256 of the parts, which differs for ("ab", "c") and ("a", "bc")."""
    total = hashlib.sha256()
    for part in parts:
        total.update(hashlib.sha256(part.encode() if isinstance(part, str) else part).digest())
    return total.hexdigest()


def code_digest() -> str:
    """Changes whenever eyelib's source does, which its version number may not."""
    sources = sorted(Path(__file__).parent.rglob("*.py"))
    return digest(*(source.read_bytes() for source in sources))[:12]


@contextmanager
def atomic_write(path: Path, private: bool = False) -> Iterator[IO[bytes]]:
    """Open a file that takes the place of `path` only once all of it is on disk.

    It is its owner's alone if `private`, and otherwise no more open than its folder.
    """
    partial = path.with_name(f".{uuid4().hex}{PARTIAL_SUFFIX}")
    try:
        mode = 0o600 if private else path.parent.stat().st_mode & 0o666
        with open(partial, "w+b", opener=lambda name, how: os.open(name, how, mode)) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        try:
            os.replace(partial, path)
        except PermissionError:  # Windows won't replace a cached file that another run has open
            if not (path.is_file() and filecmp.cmp(partial, path, shallow=False)):
                raise
    except OSError as error:
        raise EyelibError(
            f"Can't write {path}: {error.strerror}. What was saved before is intact. "
            "Free some space or mend the permissions, then run the same command again."
        ) from error
    finally:
        with suppress(OSError):
            partial.unlink()


def write_bytes(path: Path, content: bytes) -> None:
    """Replace `path` with `content`, or leave it as it was."""
    with atomic_write(path) as file:
        file.write(content)


def run_folder_of(name: str | Path) -> Path:
    """The folder that `name` stands for. A demo's name does, unless a folder here has it too."""
    path = Path(name).expanduser()
    return DEMO_FOLDER / path if str(name) in DEMOS and not path.exists() else path
