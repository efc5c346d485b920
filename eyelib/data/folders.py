"""Read a data set that is kept as one folder of images for each class."""

import re
from pathlib import Path

import pandas as pd

from eyelib.data.description import clean
from eyelib.data.dicom import is_dicom
from eyelib.data.manifest import MAX_IMAGES
from eyelib.data.problems import DataError, Problem
from eyelib.data.splits import PART_OF_NAME
from eyelib.errors import EyelibError

IMAGE_SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".tif", ".tiff", ".bmp", ".webp"}
IMAGE_SUFFIXES |= {".dcm", ".dicom"}
# Passing over these in silence would drop scans from a study without anyone noticing.
UNREAD_IMAGE_SUFFIXES = {".heic", ".gif", ".jp2", ".pgm", ".ppm", ".e2e", ".fda", ".vol"}
STRAY_NAMES = {"__MACOSX", "DICOMDIR", "Thumbs.db", "@eaDir"}


def read_class_folders(root: Path, named: bool = True) -> tuple[pd.DataFrame, list[Problem]]:
    """The rows of `root/[<part>/]<class>/**/<image>`, and what is wrong with them.

    Files named `<class>_<patient>_<n>` give patients too, unless `named` is off.
    """
    parts = [folder for folder in subfolders(root) if folder.name.lower() in PART_OF_NAME]
    if parts and (others := [at.name for at in subfolders(root) if at not in parts]):
        kind = "It has folders of a split, and others. Move these into a part, or away."
        raise DataError(root, [Problem(kind, detail=name) for name in others])
    folders = [folder for parent in parts or [root] for folder in subfolders(parent)]
    table, problems = _list_images(root, {folder: clean(folder.name) for folder in folders})
    problems += [
        Problem(
            "These images are outside any class. Name a folder that holds one subfolder for each "
            "class, and move them into one or away.",
            detail=path.relative_to(root).as_posix(),
        )
        for parent in [root, *parts]
        for path in sorted(parent.iterdir())
        if not _is_stray(path.name) and is_image(path)
    ]
    if named and (patients := patients_in_names(table)).notna().any():
        problems += _unclear_patients(table, patients)
        table["patient"] = patients.fillna(table["image"])
    if parts:
        table["split"] = table["image"].str.split("/").str[0]
    return table.assign(where=""), problems


def subfolders(root: Path) -> list[Path]:
    """The folders directly under `root`, without those that tools and archivers leave behind."""
    return sorted(path for path in root.iterdir() if path.is_dir() and not _is_stray(path.name))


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
    table, problems = _list_images(root, label_of_folder)
    if problems:
        raise DataError(root, problems)
    return table


def images_under(root: Path, folder: Path) -> tuple[list[str], list[Problem]]:
    """The images at any depth in `folder`, as paths from `root`, and what can't be listed."""
    images, problems = [], []
    for path in folder.rglob("*"):
        name = path.relative_to(root)
        if any(map(_is_stray, name.parts)):
            continue
        if (readable := str(name).encode(errors="replace").decode()) != str(name):
            problems.append(Problem("These names aren't UTF-8. Rename the files.", detail=readable))
        elif path.is_symlink() and path.is_dir():
            kind = "These are links to folders. Copy each folder here, or link to its files."
            problems.append(Problem(kind, detail=str(name)))
        elif path.suffix.lower() in UNREAD_IMAGE_SUFFIXES:
            kind = "eyelib doesn't read these formats. Save them as PNG, JPEG, TIFF, BMP or DICOM."
            problems.append(Problem(kind, detail=str(name)))
        elif is_image(path):
            images.append(name.as_posix())
        if len(images) > MAX_IMAGES:
            raise EyelibError(f"{root} has over {MAX_IMAGES:,} images. Use a part of it.")
    return sorted(images), sorted(problems)


def is_image(path: Path) -> bool:
    """By its extension, or by its content if it is DICOM."""
    if path.suffix.lower() in IMAGE_SUFFIXES:
        return not path.is_dir()
    try:
        return path.is_file() and is_dicom(path)
    except OSError:
        return True  # so that it is reported as unreadable


def patients_in_names(table: pd.DataFrame) -> pd.Series:
    """The patient in each name of the form `<class>_<patient>_<n>`, and missing for the others.

    Any class of the data set may stand first: a relabelled scan keeps its old name.
    """
    classes = "|".join(map(re.escape, sorted(set(table["label"]), key=len, reverse=True)))
    pattern = rf"(?i)(?:^|/)(?:{classes})_([^/]+)_\d+(?:\.\w+)?$"
    return table["image"].map(clean).astype(str).str.extract(pattern, expand=False)


def require_patients(root: Path, table: pd.DataFrame) -> pd.Series:
    """The patient in every name. A scan without one could cross the split unnoticed."""
    patients = patients_in_names(table)
    if problems := _unclear_patients(table, patients):
        raise DataError(root, problems)
    return patients


def _list_images(
    root: Path, label_of_folder: dict[Path, str]
) -> tuple[pd.DataFrame, list[Problem]]:
    rows, problems = [], []
    for folder, label in label_of_folder.items():
        images, unlisted = images_under(root, folder)
        rows += [(name, label) for name in images]
        problems += unlisted
        if not images:
            kind = "These folders hold no images. Fill them, or move them away."
            problems.append(Problem(kind, detail=folder.relative_to(root).as_posix()))
    return pd.DataFrame(rows, columns=["image", "label"], dtype=str), problems


def _unclear_patients(table: pd.DataFrame, patients: pd.Series) -> list[Problem]:
    unnamed = (
        "Other files are named <class>_<patient>_<n>, which keeps each patient on one side of the "
        "split, but these are not. Rename or remove them."
    )
    # Taking "07_OD" and "07_OS" for two people would split one person's eyes.
    unclear = (
        "These names have more fields than <class>_<patient>_<n>, so the patient is ambiguous. "
        "Drop any eye or date from them and use hyphens within an id, or list them in a table."
    )
    faulty = {unnamed: patients.isna(), unclear: patients.str.contains("_", na=False)}
    return [
        Problem(kind, detail=name) for kind, at in faulty.items() for name in table["image"][at]
    ]


def _is_stray(name: str) -> bool:
    return name.startswith(".") or name in STRAY_NAMES
