"""A user's table or folder to a manifest, with every problem reported at once."""

from dataclasses import replace
from pathlib import Path

import pandas as pd

from eyelib.data import checks
from eyelib.data.boxes import EDGES, read_yolo, yolo_edges
from eyelib.data.description import Description, described, description_files
from eyelib.data.folders import read_class_folders
from eyelib.data.groups import find_groups
from eyelib.data.images import Unreadable
from eyelib.data.manifest import Manifest
from eyelib.data.problems import DataError, Problem
from eyelib.data.splits import PART_OF_NAME
from eyelib.data.tables import (
    FILE_COLUMNS,
    PLACES,
    file_in,
    is_file,
    read_manifest,
    unclaimed_columns,
)
from eyelib.errors import EyelibError


def read_own_data(path: Path) -> Manifest:
    """The manifest of a table, a folder of class folders, or the description of either."""
    source, stated = described(path)
    if source.is_dir():
        root = source
        rows, problems = read_class_folders(source, stated.columns.get("patient") != "")
        rows = rows.drop(columns="split", errors="ignore") if "split" in stated.columns else rows
    else:
        root, rows = source.parent, _rows_of_table(source, stated)
        problems = list(unclaimed_columns(rows, stated))
    left_out = rows["label"].isin(stated.leave_out)
    rows, matched = rows[~left_out], set(rows["label"][left_out])
    if rows.empty:
        empty = (
            "It lists no images, beyond any left out. A folder needs a subfolder for each class."
        )
        raise DataError(source, [Problem(empty), *problems])
    views = ["image"] if "image" in rows else ["macula", "disc"]
    problems += checks.of_cells(rows, views, root, stated)
    if "split" in rows:
        rows = rows.assign(split=rows["split"].str.lower().map(PART_OF_NAME))
    if {"patient", "site"} <= set(rows) and stated.shared_ids == "different people":
        rows = rows.assign(patient=rows["site"] + "\t" + rows["patient"])  # no cell holds a tab
    boxes = _boxes(rows, views[0], root, stated, problems) if "boxes" in rows else None
    if boxes is not None:
        rows = rows.assign(annotated=rows["boxes"] != "")
    manifest = Manifest(
        "folder" if source.is_dir() else "table",
        root,
        rows.drop(columns=["boxes", *PLACES], errors="ignore")[checks.usable(rows, views, root)],
        fundus=stated.modality == "fundus" or len(views) == 2,
        boxes=boxes,
        grades=tuple(stated.grades),
        kinds=tuple(stated.lesions),
        bits=stated.bits,
        left_out=int(left_out.sum()),
    )
    readable = _without_unreadable(manifest, problems)
    groups = find_groups(readable) if len(readable) else None
    if groups is not None:
        problems += checks.of_pictures(readable, stated)
    problems += checks.of_a_split(rows, readable, groups)
    problems += checks.of_classes(rows, stated, matched)
    if problems:
        # Alone, a small class stops only a split, so that an audit can still describe the data.
        raise DataError(source, [*problems, *checks.of_class_sizes(readable, groups)])
    return replace(manifest, table=manifest.table.drop(columns="where"))


def files_of(path: Path) -> list[Path]:
    """Every file that reading `path` depends on. No image is opened."""
    source, stated = described(path)
    if source.is_dir():
        listed = sorted(source.rglob("*"))
    else:
        cells = _rows_of_table(source, stated).filter(FILE_COLUMNS).to_numpy().ravel()
        listed = [source.parent / name for name in cells]
    return [file for file in [path, source, *description_files(source), *listed] if is_file(file)]


def _rows_of_table(path: Path, stated: Description) -> pd.DataFrame:
    rows = read_manifest(path, stated)
    views = [name for name in ("image", "macula", "disc") if name in rows]
    if "label" not in rows or views not in (["image"], ["macula", "disc"]):
        raise EyelibError(
            f"{path} needs the column `label`, and either `image` or both `macula` and `disc`. "
            f"Of those it has: {', '.join(rows.filter([*views, 'label']))}. Rename your headers, "
            "or give them in the description, as in `columns: {label: Diagnosis}`."
        )
    for name in rows.filter(FILE_COLUMNS):
        rows[name] = [file_in(path.parent, cell) for cell in rows[name]]
    rows["where"] = [f"row {number}" for number in rows.index]
    return rows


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
            find_groups(manifest)
        return manifest
    except Unreadable as error:
        table, reasons = manifest.table, error.reasons
    for view in manifest.views:
        for where, file in table[table[view].isin(reasons)][["where", view]].to_numpy():
            problems.append(Problem(Unreadable.KIND, where, f"{file}: {reasons[file]}"))
    return replace(manifest, table=table[~table[manifest.views].isin(list(reasons)).any(axis=1)])
