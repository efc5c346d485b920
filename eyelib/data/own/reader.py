"""A user's table or folder to a manifest, with every problem reported at once."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from eyelib.cache import forget_earlier
from eyelib.data.boxes import EDGES, read_yolo, yolo_edges
from eyelib.data.copies import chained, linked
from eyelib.data.groups import find_groups
from eyelib.data.images import Unreadable, decoding_key
from eyelib.data.manifest import Manifest
from eyelib.data.own import checks, picture_checks
from eyelib.data.own.class_folders import read_class_folders
from eyelib.data.own.columns import FILE_COLUMNS, ONE_HOT, PLACES, unclaimed_columns
from eyelib.data.own.description import (
    Description,
    clean,
    described,
    description_files,
    nearly_named,
)
from eyelib.data.own.file_finder import is_file
from eyelib.data.own.listed_files import unlisted_images, with_files
from eyelib.data.own.patients import read_patients
from eyelib.data.own.patterns import compile_pattern, fields_of
from eyelib.data.own.tables import Table, read_manifest
from eyelib.data.problems import DataError, Problem
from eyelib.data.splits import part_named
from eyelib.data.survey import survey
from eyelib.storage import digest


def read_own_data(path: Path) -> Manifest:
    """The manifest of a table, a folder of class folders, or the description of either."""
    source, stated = described(path)
    misnamed = nearly_named(source) if source == path else []
    try:
        manifest = _read(path, source, stated)
    except DataError as error:
        raise DataError(error.source, [*misnamed, *error.problems]) from None
    if misnamed:
        raise DataError(source, misnamed)
    return manifest


def files_of(path: Path) -> list[Path]:
    """Every file that reading `path` depends on. No image is opened."""
    source, stated = described(path)
    if source.is_dir():
        listed = sorted(source.rglob("*"))
    else:
        rows = with_files(source, read_manifest(source, stated), stated)[0]
        listed = [source.parent / name for name in rows.filter(FILE_COLUMNS).to_numpy().ravel()]
    return [file for file in [path, source, *description_files(source), *listed] if is_file(file)]


def _read(path: Path, source: Path, stated: Description) -> Manifest:
    root = source if source.is_dir() else source.parent
    read = read_class_folders if source.is_dir() else _read_table
    rows, problems, notes = read(source, stated)
    views = ["image"] if "image" in rows else ["macula", "disc"]
    if stated.pattern:
        rows = _with_pattern(source, rows, views[0], stated.pattern)
    left_out = rows["label"].isin(stated.leave_out)
    rows, matched = rows[~left_out], set(rows["label"][left_out])
    if rows.empty:
        empty = (
            "It lists no images, beyond any left out. A folder needs a subfolder for each class."
        )
        raise DataError(source, [Problem(empty), *problems])
    usable = checks.usable(rows, views, root)
    if "patient" not in rows:
        rows = _with_patients(rows, usable, views[0], stated, problems)
    if "patient" in rows and stated.similar_ids == "same person":
        rows = rows.assign(patient=checks.joined_ids(rows["patient"]))
    problems += checks.of_cells(rows, views, root, stated)
    if "split" in rows:
        rows = rows.assign(split=rows["split"].map(part_named))
    if {"patient", "site"} <= set(rows) and stated.shared_ids == "different people":
        rows = rows.assign(patient=rows["site"] + "\t" + rows["patient"])  # no cell holds a tab
    boxes = _boxes(rows, views[0], root, stated, problems) if "boxes" in rows else None
    if boxes is not None:
        rows = rows.assign(annotated=rows["boxes"] != "")
    manifest = Manifest(
        "folder" if source.is_dir() else "table",
        root,
        _in_order(rows.drop(columns=["boxes", *PLACES], errors="ignore")[usable]),
        fundus=stated.modality == "fundus" or len(views) == 2,
        boxes=boxes,
        grades=tuple(stated.grades),
        kinds=tuple(stated.lesions),
        bits=stated.bits,
        left_out=int(left_out.sum()),
        source=path,
        reading=stated.to_remember(),
        modality=stated.modality,
    )
    version = digest(decoding_key(manifest), manifest.table[views].to_csv())
    forget_earlier(path, version, manifest.photographs.checksums)
    readable = _without_unreadable(manifest, problems)
    groups = find_groups(readable) if len(readable) else None
    if groups is not None:
        faults, doubts = picture_checks.of_pictures(readable, stated)
        problems, notes = problems + faults, notes + doubts
    problems += checks.of_a_split(rows, readable, groups)
    problems += checks.of_classes(rows, stated, matched)
    if problems:
        # Alone, a small class stops only a split, so that an audit can still describe the data.
        raise DataError(source, [*problems, *checks.of_class_sizes(readable, groups)])
    return replace(manifest, table=manifest.table.drop(columns="where"), notes=tuple(notes))


def _read_table(
    path: Path, stated: Description
) -> tuple[pd.DataFrame, list[Problem], list[Problem]]:
    """A table's rows, what is wrong with its columns, and what was passed over."""
    table = read_manifest(path, stated)
    if "image" in table.rows and {"macula", "disc"} & set(table.rows):
        kind = (
            "It has an `image` column, and a `macula` or `disc` column too. In the description, "
            "name the files' column, as in `columns: {image: image_id}`, or set the others aside "
            'with `columns: {macula: "", disc: ""}`.'
        )
        raise DataError(path, [Problem(kind)])
    if "image" not in table.rows and "disc" not in table.rows:
        kind = (
            "It has the column `macula` and no `disc`. Name the files' columns in the description, "
            "as in `columns: {disc: Optic disc}`, or `columns: {image: File name}` for one view."
        )
        raise DataError(path, [Problem(kind, detail=_headers(table))])
    if "label" not in table.rows and "{label}" not in (stated.pattern or ""):
        kind = (
            "It needs the column `label`. Rename your header, or give it in the description, as in "
            "`columns: {label: Diagnosis}`."
        )
        if sum(cells.str.casefold().isin(ONE_HOT).all() for _, cells in table.others.items()) > 1:
            kind += (
                " For a column of 0 and 1 for each class, list those: `one_hot: [healthy, ill]`."
            )
        raise DataError(path, [Problem(kind, detail=_headers(table))])
    rows, problems = with_files(path, table, stated)
    from_paths = compile_pattern(stated.pattern)[1] if stated.pattern else []
    problems += unclaimed_columns([*rows, *from_paths], table.others, stated)
    return rows, problems, [*table.passed_over, *unlisted_images(path.parent, rows)]


def _headers(table: Table) -> str:
    return f"its unread columns are {', '.join(table.others)[:300]}" if table.others.size else ""


def _with_pattern(source: Path, rows: pd.DataFrame, view: str, pattern: str) -> pd.DataFrame:
    fields = fields_of([clean(name) for name in rows[view]], pattern).set_axis(rows.index)
    if twice := [name for name in fields if name in rows]:
        kind = (
            f"Both `pattern` and the data give the {twice[0]}. Put * in its place in the pattern, "
            f'or set the other aside with `columns: {{{twice[0]}: ""}}`.'
        )
        raise DataError(source, [Problem(kind)])
    if len(strays := rows[(fields == "").any(axis=1)]):
        kind = "These paths don't fit the description's `pattern`. Mend it, or rename the files."
        raise DataError(source, [Problem(kind, *row) for row in strays[["where", view]].to_numpy()])
    rows = rows.join(fields)
    if "patient" in fields and rows["patient"].str.casefold().equals(rows["label"].str.casefold()):
        kind = "The description's `pattern` takes the classes for patients. Mend it."
        raise DataError(source, [Problem(kind)])
    return rows


def _with_patients(
    rows: pd.DataFrame, usable: pd.Series, view: str, stated: Description, problems: list[Problem]
) -> pd.DataFrame:
    """`rows`, with whatever patients their paths give. Two eyes from one row are one person's."""
    patients = None
    if "patient" not in stated.columns and usable.any():
        patients, doubts = read_patients(rows[usable], view)
        problems += doubts
    both_eyes = any(headers[1:] for headers in stated.columns.values())
    if patients is None:
        return rows.assign(patient=rows["where"]) if both_eyes else rows
    patients = patients.reindex(rows.index).fillna(rows[view])
    if both_eyes:
        links = [chained(pd.factorize(own)[0]) for own in (patients, rows["where"])]
        patients = patients.groupby(linked(len(rows), np.concatenate(links))).transform("first")
    return rows.assign(patient=patients)


def _in_order(rows: pd.DataFrame) -> pd.DataFrame:
    """The columns in one order, wherever they came from, because the fingerprint depends on it."""
    first = [name for name in ("image", "macula", "disc", "label", "patient") if name in rows]
    return rows[[*first, *(name for name in rows if name not in first)]]


def _boxes(
    rows: pd.DataFrame, view: str, root: Path, stated: Description, problems: list[Problem]
) -> pd.DataFrame:
    """Every lesion in the rows' YOLO files. An empty cell means that nobody marked that eye."""
    found = []
    if not stated.lesions or (view == "image" and stated.modality != "fundus"):
        needs = "`modality: fundus`, and `lesions: [NAME, ...]` for YOLO's classes 0, 1 and so on"
        problems.append(Problem(f"Boxes need a description with {needs}."))
    for row in rows[rows["boxes"] != ""].to_dict("records") if stated.lesions else []:
        try:
            marks = read_yolo(root / row["boxes"], len(stated.lesions))
        except (OSError, ValueError) as error:
            kind = "These box files can't be read as lines of `class x y width height`. Mend them."
            problems.append(Problem(kind, row["where"], f"{row['boxes']} ({error})"))
            continue
        for number, edges in zip(marks[:, 0], yolo_edges(marks), strict=True):
            found.append((row[view], int(number), *edges))
    table = pd.DataFrame(found, columns=["id", "kind", *EDGES]).sort_values("id", kind="stable")
    return table.astype({"kind": int, **dict.fromkeys(EDGES, float)}).reset_index(drop=True)


def _without_unreadable(manifest: Manifest, problems: list[Problem]) -> Manifest:
    """Decode the thumbnails that groups need. The rows that fail join `problems`."""
    try:
        if len(manifest):
            survey(manifest)
        return manifest
    except Unreadable as error:
        table, reasons = manifest.table, error.reasons
    for view in manifest.views:
        for where, file in table[table[view].isin(reasons)][["where", view]].to_numpy():
            problems.append(Problem(Unreadable.KIND, where, f"{file}: {reasons[file]}"))
    return replace(manifest, table=table[~table[manifest.views].isin(list(reasons)).any(axis=1)])
