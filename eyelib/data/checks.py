"""What would make a user's data give a wrong result. Each row's `where` says how to find it."""

import os
from collections.abc import Iterable, Iterator
from difflib import get_close_matches
from pathlib import Path

import numpy as np
import pandas as pd

from eyelib.data.description import Description
from eyelib.data.fundus import looks_like_a_fundus
from eyelib.data.groups import THUMBNAIL_SIZE
from eyelib.data.images import load_images
from eyelib.data.manifest import Manifest
from eyelib.data.problems import Problem
from eyelib.data.splits import FEWEST_GROUPS, PART_OF_NAME
from eyelib.data.tables import is_file

SOME_PHOTOGRAPHS = 0.1  # the share of images that makes an unstated modality matter


def usable(rows: pd.DataFrame, views: list[str], root: Path) -> pd.Series:
    """Which rows have all their files, and don't repeat an earlier row."""
    present = rows[views].map(lambda name: is_file(root / name)).astype(bool)
    return present.all(axis=1) & ~rows[views[0]].duplicated()


def of_cells(
    rows: pd.DataFrame, views: list[str], root: Path, stated: Description
) -> Iterator[Problem]:
    """Empty cells, missing and repeated files, and names that could be read in two ways."""
    for column in rows.filter([*views, "label", "patient", "site", "split"]):
        remedy = "Fill them, or remove those rows."
        yield from _each(f"The `{column}` is empty. {remedy}", rows[rows[column] == ""])
    for view in views:
        named = rows[rows[view] != ""]
        missing = named[[not is_file(root / name) for name in named[view]] or slice(0)]
        kind = "These files are missing. A path starts from the table's folder."
        yield from _each(kind, missing, view)
    listed = pd.concat(rows.assign(file=rows[view].map(os.path.normpath)) for view in views)
    listed = listed[listed["file"] != "."].reset_index().drop_duplicates(["index", "file"])
    again = listed[listed["file"].duplicated(keep=False)]
    yield from _each("These files are listed more than once. Keep one row.", again, "file")
    for column in rows.filter(["label", "patient", "site"]):
        yield from _spellings(rows, column)
    if "patient" in rows:
        rounded = rows[rows["patient"].str.fullmatch(r"\d[.,]\d+[eE]\+\d+")]
        kind = "A spreadsheet has rounded these patient ids. Format the column as text."
        yield from _each(kind, rounded, "patient")
    if "split" in rows:
        unknown = rows[~rows["split"].str.lower().isin([*PART_OF_NAME, ""])]
        yield from _each("A `split` must be train, validation or test.", unknown, "split")
    if {"patient", "site"} <= set(rows) and not stated.shared_ids:
        yield from _divided(
            "One patient id is at several sites. In the description, say `shared_ids: same "
            "person` or `shared_ids: different people`.",
            rows[(rows["patient"] != "") & (rows["site"] != "")],
            "patient",
            "site",
        )
    if len(views) == 2 and stated.modality not in (None, "fundus"):
        yield Problem("`macula` and `disc` are fundus photographs. Correct `modality`.")


def of_classes(rows: pd.DataFrame, stated: Description, matched: set[str]) -> Iterator[Problem]:
    """Too few classes, and labels that the stated grades don't account for."""
    labels = set(rows["label"]) - {""}
    if len(labels) < 2:
        yield Problem(f"It has images of {len(labels)} class(es), and at least two are needed.")
    if stated.grades:
        strays = rows[rows["label"].isin(labels - set(stated.grades))]
        kind = "These labels aren't among the `grades`. Correct them, or add them to `leave_out`."
        yield from _each(kind, strays, "label")
        for grade in [grade for grade in stated.grades if grade not in labels]:
            yield Problem(f"No image has the grade '{grade}'. Correct `grades`, or add images.")
    spelt = {label.casefold(): label for label in labels}
    for name in stated.leave_out:
        # A name that left out some rows isn't a slip, though its twin in other capitals may be.
        for near in get_close_matches(name.casefold(), spelt, 1, 1 if name in matched else 0.8):
            yield Problem(
                f"`leave_out` has '{name}', but some labels are '{spelt[near]}'. Mend it."
            )


def of_class_sizes(manifest: Manifest, groups: np.ndarray | None) -> Iterator[Problem]:
    """Classes that can't be split, unless the user has split them already."""
    if groups is None or "split" in manifest.table:
        return
    table = manifest.table.assign(group=groups)
    for label, own in table[table["label"] != ""].groupby("label"):
        if own["group"].nunique() < FEWEST_GROUPS:
            # The label is a detail, because a folder for each patient would make it a name.
            yield Problem(
                f"These classes have under {FEWEST_GROUPS} unrelated patients, too few to split. "
                "Add images, or add them to `leave_out`. If they are patients, write a table.",
                _joined(own.get("where", pd.Series()).head(10)),
                str(label),
            )


def of_a_split(
    rows: pd.DataFrame, readable: Manifest, groups: np.ndarray | None
) -> Iterator[Problem]:
    """A user's split that puts one person, or one picture, on both sides."""
    if "split" not in rows:
        return
    kind = "The split puts {} on both sides. Move these rows into one part, or drop the split."
    leaks: list[Problem] = []
    if "patient" in rows:
        known = rows[rows["patient"] != ""].dropna(subset="split")
        leaks += _divided(kind.format("one patient"), known, "patient", "split")
    if groups is not None:
        table = readable.table.assign(group=groups).dropna(subset="split")
        if leaks:  # those groups are reported already
            parts = table.groupby("patient")["split"].transform("nunique")
            table = table[~table["group"].isin(table["group"][parts > 1])]
        leaks += _divided(
            kind.format("copies of one image"), table, "group", "split", readable.views[0]
        )
    yield from leaks
    if "test" not in set(rows["split"]):
        yield Problem(
            "The split has no test part. Call its validation part `test`, and eyelib will take "
            "validation images from the training part."
        )


def of_pictures(manifest: Manifest, stated: Description) -> Iterator[Problem]:
    """Photographs that would keep their surround, and the text in it, because nobody said so."""
    if stated.modality or manifest.fundus:
        return
    thumbnails = load_images(manifest, THUMBNAIL_SIZE)
    if np.mean([looks_like_a_fundus(one) for one in thumbnails]) >= SOME_PHOTOGRAPHS:
        yield Problem(
            "Some images look like fundus photographs. Write a description beside the data, with "
            "the same name and the extension .yml. `modality: fundus` in it removes their "
            "surround and any text there, and `modality: other` keeps them whole."
        )


def _spellings(rows: pd.DataFrame, column: str) -> Iterator[Problem]:
    """Values that differ only in capitals, or by a spreadsheet's `.0`."""
    key = rows[column].str.casefold().str.replace(r"^(\d+)[.,]0+$", r"\1", regex=True)
    kind = f"One `{column}` seems to be spelt in several ways. Make them the same, or distinct."
    yield from _divided(kind, rows.assign(key=key).drop_duplicates(column), "key", column, column)


def _divided(
    kind: str, rows: pd.DataFrame, unit: str, side: str, shown: str | None = None
) -> Iterator[Problem]:
    """A problem for each `unit` whose rows differ in `side`."""
    mixed = rows[rows.groupby(unit)[side].transform("nunique") > 1]
    for _, own in mixed.groupby(unit, sort=False):
        names = own[shown or unit].str.replace("\t", " ")
        yield Problem(kind, _joined(own["where"]), _joined(names))


def _each(kind: str, rows: pd.DataFrame, shown: str | None = None) -> Iterator[Problem]:
    for row in rows.to_dict("records"):
        yield Problem(kind, row["where"], row[shown] if shown else "")


def _joined(texts: Iterable[str]) -> str:
    return ", ".join(filter(None, dict.fromkeys(texts)))
