"""Turn a table's cells into files, and account for the images that it doesn't list."""

import os
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from eyelib.data.folders import IMAGE_SUFFIXES, is_stray
from eyelib.data.own.columns import VIEWS
from eyelib.data.own.description import Description, as_yaml
from eyelib.data.own.file_finder import FileFinder
from eyelib.data.own.tables import Table
from eyelib.data.problems import DataError, Problem
from eyelib.errors import EyelibError


def with_files(path: Path, table: Table, stated: Description) -> tuple[pd.DataFrame, list[Problem]]:
    """The rows with each file as a path from the table's folder, and any unread column of images.

    A cell whose file isn't found stays as it is.
    """
    root, rows = path.parent, table.rows.copy()
    start = root / Path((stated.images or "").replace("\\", "/")).expanduser()
    if not start.is_dir():
        raise EyelibError(
            f"The description of {path} has `images: {stated.images}`: no such folder."
        )
    finder, unclear = FileFinder(root, start), []
    for column in rows.filter([*VIEWS, "boxes"]):
        own = finder if column in VIEWS else FileFinder(root, root)
        found = own.find(rows[column])
        if column in VIEWS and not any(found) and (folders := finder.likely_folders(rows[column])):
            kind = (
                "None of its files is where the table says, but these folders hold files of those "
                "names. In the description, name the right one, as in `images: ../photographs`."
            )
            raise DataError(path, [Problem(kind, detail=f"images: {at}") for at in folders])
        unclear += [
            Problem(
                "These cells fit several files. Give their extension, or name their folder in the "
                "description, as in `images: training`.",
                where,
                " and ".join(files[:3]),
            )
            for where, files in zip(rows["where"], found, strict=True)
            if files[1:]
        ]
        typed = rows[column].str.replace("\\", "/")
        rows[column] = [next(iter(files), cell) for files, cell in zip(found, typed, strict=True)]
    if unclear:
        raise DataError(path, unclear)
    return rows, list(_unread_image_columns(table.others, _listed(rows), finder))


def unlisted_images(root: Path, rows: pd.DataFrame) -> Iterator[Problem]:
    """Images that no row names, in the folders that the rows draw on."""
    listed = _listed(rows)
    for folder in sorted({os.path.dirname(name) for name in listed}):
        for name in sorted(os.listdir(root / folder)) if os.path.isdir(root / folder) else []:
            file, image = os.path.join(folder, name), Path(name).suffix.lower() in IMAGE_SUFFIXES
            if image and not is_stray(name) and file not in listed:
                yield Problem("Images that the table doesn't list were passed over.", detail=file)


def _listed(rows: pd.DataFrame) -> set[str]:
    return {os.path.normpath(name) for name in rows.filter(VIEWS).to_numpy().ravel() if name}


def _unread_image_columns(
    others: pd.DataFrame, listed: set[str], finder: FileFinder
) -> Iterator[Problem]:
    for header, cells in others.items():
        sample = cells[cells != ""].head(200)
        # Ages, or grades, would find the files 57.png and 1.png.
        if sample.nunique() < 0.9 * len(sample) or sample.str.fullmatch(r"\d{1,3}").all():
            continue
        files = [os.path.normpath(own[0]) for own in finder.find(sample) if own]
        images = [file for file in files if Path(file).suffix.lower() in IMAGE_SUFFIXES]
        if len(set(images) - listed) > len(sample) / 2:
            yield Problem(
                f"The column '{header}' names images too, which would be passed over. If a row "
                "holds both eyes, give two of each in the description, as in `columns: {image: "
                "[Left, Right], label: [Left grade, Right grade]}`, or write a row for each eye. "
                f"Otherwise say `ignore: [{as_yaml(header)}]`."
            )
