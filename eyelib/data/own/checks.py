"""What would make a user's data give a wrong result. Each row's `where` says how to find it."""

import os
import re
from collections.abc import Iterable, Iterator
from difflib import get_close_matches
from pathlib import Path

import numpy as np
import pandas as pd

from eyelib.data.copies import chained, linked
from eyelib.data.manifest import Manifest
from eyelib.data.own.columns import SEVERAL
from eyelib.data.own.description import Description
from eyelib.data.own.file_finder import is_file
from eyelib.data.own.patients import eye_marks
from eyelib.data.problems import Problem
from eyelib.data.splits import FEWEST_GROUPS, part_named

# Such as #N/A, #REF! and #DIV/0!, in any language, and LibreOffice's Err:502
SPREADSHEET_ERROR = r"#(?:N/[AD]|NV|N/B|[^\W\d][^ ]*[!?]|[¡¿][^ ]*|#{2,})|Err:\d{3}"
AROUND_AN_ID = r"^(?:p|pt|patient|id)[\W_]*(?=\d)|(?<=\d)[\W_]*(?:v|visit)[\W_]*\d+\s*$"
MOST_JOINED = 8  # names in one line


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
        if column == "label":
            remedy = 'Fill them, or leave those rows out with `leave_out: [""]` in the description.'
        yield from _each(f"The `{column}` is empty. {remedy}", rows[rows[column] == ""])
        failed = rows[rows[column].str.fullmatch(SPREADSHEET_ERROR)]
        kind = f"The `{column}` is a spreadsheet's error. Mend its formula, or remove those rows."
        for error, own in failed.groupby(column):
            yield from _each(kind.replace("error", f"error, {error}"), own)
    if stated.one_hot:
        kind = (
            "These rows have several of the `one_hot` classes, and a model gives one. Say "
            f"`leave_out: [{SEVERAL}]`, or name one column as the label, as in `columns: "
            "{label: DR}`, to tell that finding from all else."
        )
        yield from _each(kind, rows[rows["label"] == SEVERAL])
    for view in views:
        named = rows[rows[view] != ""]
        missing = named[[not is_file(root / name) for name in named[view]] or slice(0)]
        kind = (
            "These files are missing. A path starts from the table's folder, or from the one "
            "that the description names, as in `images: photographs`."
        )
        yield from _each(kind, missing, view)
    listed = pd.concat(rows.assign(file=rows[view].map(os.path.normpath)) for view in views)
    listed = listed[listed["file"] != "."].reset_index().drop_duplicates(["index", "file"])
    again = listed[listed["file"].duplicated(keep=False)]
    yield from _each("These files are listed more than once. Keep one row.", again, "file")
    for column in rows.filter(["label", "site"]):
        yield from _spellings(rows, column)
    if "patient" in rows:
        if not stated.similar_ids:
            spelt = list(_spellings(rows, "patient"))
            yield from spelt or _similar_ids(rows)
        rounded = rows[rows["patient"].str.fullmatch(r"\d[.,]\d+[eE]\+\d+")]
        kind = "A spreadsheet has rounded these patient ids. Format the column as text."
        yield from _each(kind, rounded, "patient")
    if "split" in rows:
        unknown = rows[rows["split"].map(part_named).isna() & (rows["split"] != "")]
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
    key, unit = ("grades", "grade") if stated.grades else ("classes", "class")
    if listed := stated.grades or stated.classes:
        strays = rows[rows["label"].isin(labels - set(listed))].drop_duplicates(["label", "where"])
        kind = f"These labels aren't among the `{key}`. Correct them, or add them to `leave_out`."
        yield from _each(kind, strays, "label")
        for name in [name for name in listed if name not in labels]:
            yield Problem(f"No image has the {unit} '{name}'. Correct `{key}`, or add images.")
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
                _joined(own.get("where", [])),
                str(label),
            )


def of_a_split(
    rows: pd.DataFrame, readable: Manifest, groups: np.ndarray | None
) -> Iterator[Problem]:
    """A user's split that puts one person, or one picture, on both sides."""
    if "split" not in rows:
        return
    kind = (
        "The split puts {} on both sides. Move these rows into one part, or set the split "
        'aside with `columns: {{split: ""}}` in the description, and eyelib will make one.'
    )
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


def joined_ids(ids: pd.Series) -> pd.Series:
    """Each id, as the first that differs from it only in form, or by an eye or a visit."""
    distinct = pd.Series(ids.unique(), dtype=str)
    bare = eye_marks(distinct)[0].str.casefold().str.replace(r"^(\d+)[.,]0+$", r"\1", regex=True)
    bare = bare.str.replace(AROUND_AN_ID, "", regex=True)
    zeros, marks = r"(?<!\d)0+(?=\d)", r"[\W_]"
    pairs = []
    for one, other in ((zeros, marks), (marks, zeros)):  # 1-02 is like 1-2, and like 102
        keys = bare.map(lambda text, a=one, b=other: re.sub(b, "", re.sub(a, "", text)))
        pairs.append(chained(pd.factorize(keys.mask(keys == "", distinct))[0]))
    firsts = distinct.groupby(linked(len(distinct), np.concatenate(pairs))).transform("min")
    return ids.map(dict(zip(distinct, firsts, strict=True)))


def _spellings(rows: pd.DataFrame, column: str) -> Iterator[Problem]:
    """Values that differ only in capitals, or by a spreadsheet's `.0`."""
    key = rows[column].str.casefold().str.replace(r"^(\d+)[.,]0+$", r"\1", regex=True)
    kind = f"One `{column}` seems to be spelt in several ways. Make them the same, or distinct."
    yield from _divided(kind, rows.assign(key=key).drop_duplicates(column), "key", column, column)


def _similar_ids(rows: pd.DataFrame) -> Iterator[Problem]:
    kind = (
        "These patient ids differ only in zeros, punctuation, a prefix, an eye or a visit. In the "
        "description, say `similar_ids: same person` or `similar_ids: different people`."
    )
    distinct = rows.drop_duplicates("patient")
    keyed = distinct.assign(key=joined_ids(distinct["patient"]))
    yield from _divided(kind, keyed, "key", "patient", "patient")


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
    distinct = [text for text in dict.fromkeys(texts) if text]
    more = [f"and {len(distinct) - MOST_JOINED:,} more"] if len(distinct) > MOST_JOINED else []
    return ", ".join(distinct[:MOST_JOINED] + more)
