"""List the images in a folder, and name the files that are passed over."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from eyelib.data.manifest import MAX_IMAGES
from eyelib.data.problems import DataError, Problem
from eyelib.data.splits import part_named
from eyelib.errors import EyelibError

IMAGE_SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".tif", ".tiff", ".bmp", ".webp"}
IMAGE_SUFFIXES |= {".dcm", ".dicom"}
# Passing over these in silence would drop scans from a study without anyone noticing.
UNREAD_IMAGE_SUFFIXES = {".heic", ".avif", ".gif", ".jp2", ".pgm", ".ppm", ".e2e", ".fda", ".vol"}
STRAY_NAMES = {"__MACOSX", "DICOMDIR", "Thumbs.db", "desktop.ini", "@eaDir", ".DS_Store"}
SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG", b"II*\0", b"MM\0*")  # JPEG, PNG and TIFF


class Listing(NamedTuple):
    """What a folder holds."""

    images: list[str]
    passed_over: list[Problem]
    problems: list[Problem]


def subfolders(root: Path) -> list[Path]:
    """The folders directly under `root`, without those that tools and archivers leave behind."""
    return sorted(path for path in root.iterdir() if path.is_dir() and not is_stray(path.name))


def locate(folder: Path, name: str) -> Path:
    """`folder/name`, which an archive may have put inside one wrapping folder."""
    places = [folder, *subfolders(folder)] if folder.is_dir() else []
    if found := [place / name for place in places if (place / name).is_dir()]:
        return found[0]
    raise EyelibError(
        f"{folder} has no folder '{name}'. Unpack the whole archive there, or run "
        f"`eyelib fetch {folder.name}` once that folder is absent or empty."
    )


def list_images(root: Path, label_of_folder: dict[Path, str]) -> pd.DataFrame:
    """A table of `image` and `label` for the images at any depth in each folder."""
    rows, problems = [], []
    for folder, label in label_of_folder.items():
        images, _, unlisted = images_under(root, folder)
        rows += [(name, label) for name in images]
        problems += unlisted
        if not images:
            kind = "These folders hold no images. Fill them, or move them away."
            problems.append(Problem(kind, detail=folder.relative_to(root).as_posix()))
    if problems:
        raise DataError(root, problems)
    return pd.DataFrame(rows, columns=["image", "label"], dtype=str)


def images_under(root: Path, folder: Path) -> Listing:
    """The images at any depth in `folder`, as paths from `root`, and all else that is there."""
    images, passed_over, problems = [], [], []
    for path in _walk(folder):
        name = path.relative_to(root).as_posix()
        if (readable := name.encode(errors="replace").decode()) != name:
            problems.append(Problem("These names aren't UTF-8. Rename the files.", detail=readable))
        elif is_stray(path.name):
            if path.suffix.lower() in IMAGE_SUFFIXES and not path.name.startswith("._"):
                passed_over.append(Problem("Hidden images were passed over.", detail=name))
        elif path.is_dir():
            kind = "These are links to folders, or can't be listed. Copy each folder's files here."
            problems.append(Problem(kind, detail=name))
        elif path.suffix.lower() in UNREAD_IMAGE_SUFFIXES:
            kind = "eyelib doesn't read these formats. Save them as PNG, JPEG, TIFF, BMP or DICOM."
            problems.append(Problem(kind, detail=name))
        elif is_image(path):
            images.append(name)
        else:
            passed_over.append(Problem("Files that aren't images were passed over.", detail=name))
        if len(images) > MAX_IMAGES:
            raise EyelibError(f"{root} has over {MAX_IMAGES:,} images. Use a part of it.")
    return Listing(sorted(images), sorted(passed_over), sorted(problems))


def is_image(path: Path) -> bool:
    """By its extension, or else by its first bytes, because devices give any extension or none."""
    if path.suffix.lower() in IMAGE_SUFFIXES:
        return True
    try:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            start = file.read(132)
    except OSError:
        return True  # so that it is reported as unreadable
    bitmap = start.startswith(b"BM") and start[6:10] == bytes(4)
    return (
        start.startswith(SIGNATURES) or bitmap or start[8:12] == b"WEBP" or start[128:] == b"DICM"
    )


def is_stray(name: str) -> bool:
    """Whether a file or folder is hidden, or one that a tool or an archiver leaves behind."""
    return name.startswith(".") or name in STRAY_NAMES


def _walk(folder: Path, top: bool = True) -> Iterator[Path]:
    """Every file, and every folder that isn't entered. Links are followed only at the top."""
    try:
        entries = list(os.scandir(folder))
    except OSError:
        yield folder
        return
    for entry in entries:
        if entry.is_dir(follow_symlinks=top) and not is_stray(entry.name):
            yield from _walk(Path(entry.path), top and bool(part_named(entry.name)))
        else:
            yield Path(entry.path)
