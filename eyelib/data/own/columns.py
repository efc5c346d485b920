"""What each column of a user's table means, and the questions that its unread columns raise."""

import re
from collections.abc import Iterator
from typing import get_args

import pandas as pd

from eyelib.data.own.description import Column, Description, as_yaml, clean
from eyelib.data.problems import Problem

VIEWS = ("image", "macula", "disc")
FILE_COLUMNS = (*VIEWS, "boxes")
PLACES = ("disc_x", "disc_y")  # which a model that trained on crops of one photograph needs
SEVERAL = "several"  # the label of a row with more than one of its one-hot columns set
ONE_HOT = dict.fromkeys(["1", "1.0", "true", "yes"], True)
ONE_HOT |= dict.fromkeys(["0", "0.0", "false", "no", ""], False)
# Passing over such a column would let a patient cross the split, or merge clinics, in silence.
LOOKALIKES = {
    "patient": r"pa[tc]i|subj|particip|person|record|\b(mrn|nhs|pid|pat|pt|id|case|number|name)\b",
    "site": r"site|clinics?\b|hospital|cent(re|er)|institution|location|practice",
    "split": r"split|partition|\b(sub)?set\b|\bfold\b",
}
MEASURES = (
    r"\b(age|sex|gender|years?|width|he?ight|size|grade|level|score|quality|iop|thickness"
    r"|b?c?va|acuity|c[sm]t|hba1c|bmi|weight|duration|time|date|dob|lesions?"
    r"|notes?|comments?|keywords?|diagnos\w+)\b"
)
# Decimals, acuities, times, dates and sentences
NO_ID = (
    r"-?\d+[.,]\d+|(6|20)/\d+|\d\d?:\d\d.*|(19|20)\d\d[-/.]\d\d?[-/.]\d\d?\b.*"
    r"|\d\d?[-/.]\d\d?[-/.](19|20)?\d\d\b.*|(\S+ ){4}.*"
)


def places_of(
    header: list[str], stated: Description, remembered: Description | None = None
) -> dict[str, list[int]]:
    """Where in `header` each column is. A stated header beats a remembered or a usual one."""
    plain = [_plain(cell) for cell in header]

    def find(titles: list[str]) -> list[int]:
        return [at for title in titles for at, cell in enumerate(plain) if cell == _plain(title)]

    places: dict[str, list[int]] = {name: find(own) for name, own in _titles(stated).items()}
    for name, titles in _titles(remembered).items() if remembered else []:
        if titles and len(find(titles)) == len(titles) and not _is_settled(name, places):
            places[name] = find(titles)
    taken = {at for own in places.values() for at in own}
    usual = {
        name: [at for at in find([name, f"{name} id"]) if at not in taken]
        for name in [*get_args(Column), *PLACES]
        if not _is_settled(name, places)
    }
    return {name: own for name, own in (places | usual).items() if own}


def header_faults(
    header: list[str], places: dict[str, list[int]], stated: Description
) -> Iterator[Problem]:
    """Stated columns that the table lacks, and columns that it has twice."""
    plain, titles = [_plain(cell) for cell in header], _titles(stated)
    for title in [*(title for own in titles.values() for title in own), *stated.ignore]:
        if _plain(title) not in plain:
            yield Problem(f"The description names a column '{title}', and the table has none.")
    for name, own in places.items():
        usual = all(plain[at] in (_plain(name), f"{name} id") for at in own)
        if len({plain[at] for at in own}) < len(own) or (own[1:] and usual and name not in titles):
            yield Problem(f"Two columns give the {name}. Rename one, or choose with `columns`.")


def rows_and_others(
    cells: pd.DataFrame, header: list[str], places: dict[str, list[int]], stated: Description
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """A row for each image or pair of views, under eyelib's names; and the unread columns.

    A row of `cells` that holds both eyes becomes two rows with the same `where`.
    """
    eyes = max(len(places.get(view, [])) for view in VIEWS)
    ignored = {_plain(title) for title in stated.ignore}
    read = {at for own in places.values() for at in own}
    unread = [at for at in cells if at not in read and _plain(header[at]) not in ignored]
    others = cells[unread].map(str.strip).set_axis([clean(header[at]) for at in unread], axis=1)
    others = others.loc[:, (others != "").any().to_numpy()]
    shared = {"where": [f"row {number}" for number in cells.index]}
    if hot := places.get("one_hot"):
        shared["label"] = _from_one_hot(cells[hot].set_axis([header[at] for at in hot], axis=1))
    elif "label" not in places and is_one_hot(others):
        shared["label"], others = _from_one_hot(others), others.iloc[:, :0]
    tables = []
    for eye in range(eyes):
        table = pd.DataFrame(shared, cells.index, dtype=str)
        for name in places.keys() - {"one_hot"}:
            own = places[name][eye if len(places[name]) > 1 else 0]
            table[name] = cells[own].map(str.strip if name in FILE_COLUMNS else clean).astype(str)
        # Some patients have only one eye photographed.
        tables.append(table[(table.filter(VIEWS) != "").any(axis=1)] if eyes > 1 else table)
    rows = pd.concat(tables).sort_index(kind="stable").reset_index(drop=True)
    return rows[[name for name in [*get_args(Column), *PLACES, "where"] if name in rows]], others


def is_one_hot(columns: pd.DataFrame) -> bool:
    """Whether there are several columns of 0 and 1, with exactly one 1 in each row."""
    marks = columns.map(lambda cell: ONE_HOT.get(cell.casefold()))
    return columns.shape[1] > 1 and marks.notna().all(axis=None) and (marks.sum(axis=1) == 1).all()


def unclaimed_columns(
    known: list[str], others: pd.DataFrame, stated: Description
) -> Iterator[Problem]:
    """Columns that may give a patient, a site or a split, where that isn't among the `known`."""
    for column, pattern in LOOKALIKES.items():
        for header, cells in [] if column in [*known, *stated.columns] else others.items():
            varied = not (cells.nunique() == 1 < len(cells) and column == "patient")
            flags = cells.str.casefold().isin(ONE_HOT).all() and column == "site"
            named = (
                re.search(pattern, _plain(header)) and varied and not (flags or _measures(header))
            )
            if named or (column == "patient" and _looks_like_ids(header, cells)):
                advice = f"say so with `columns: {{{column}: {as_yaml(header)}}}`"
                yield Problem(
                    f"The column '{header}' may give the {column}. In the description, "
                    + (advice if header else "name it once it has a header")
                    + f', or say that no column does with `columns: {{{column}: ""}}`.'
                )


def _measures(header: str) -> bool:
    """Whether a header such as `Patient age` is of a measurement, and not of an id."""
    plain = _plain(header)
    return bool(re.search(MEASURES, plain)) and not re.search(r"\b(id|mrn|name)\b", plain)


def _looks_like_ids(header: str, cells: pd.Series) -> bool:
    """Whether many short values each cover a few rows, and are neither measurements nor dates."""
    cells = cells[cells != ""]
    cells = cells.str.replace(r"^(\d+)\.0$", r"\1", regex=True)  # as pandas writes whole numbers
    if _measures(header) or cells.str.fullmatch(NO_ID).mean() > 0.5:
        return False
    if cells.str.fullmatch(r"\d+").all():
        numbers = cells.astype(float)
        if (numbers.diff()[1:] == 1).all() or (numbers.min() == 0 and numbers.max() < 5):
            return False  # the rows' numbers, or grades
    coded = cells.str.contains(r"\d{3}|^\D{1,8}\d+$").mean() > 0.9
    fewest = 3 if coded else min(10, max(4, len(cells) / 6))
    return bool(cells.nunique() >= max(fewest, len(cells) / 300))


def _from_one_hot(columns: pd.DataFrame) -> list[str]:
    """The header of each row's one set column. A cell that is neither 0 nor 1 gives no label."""
    names, labels = [clean(name) for name in columns], []
    for cells in columns.to_numpy():
        marks = [ONE_HOT.get(cell.strip().casefold()) for cell in cells]
        own = [name for name, mark in zip(names, marks, strict=True) if mark and None not in marks]
        labels.append(SEVERAL if len(own) > 1 else "".join(own))
    return labels


def _titles(stated: Description) -> dict[str, list[str]]:
    titles = {str(name): headers for name, headers in stated.columns.items()}
    return titles | {"one_hot": stated.one_hot} if stated.one_hot else titles


def _is_settled(name: str, places: dict[str, list[int]]) -> bool:
    """Whether `places` has the column `name` already, or another that takes its place."""
    rivals = {"image": ["macula", "disc"], "label": ["one_hot"], "one_hot": ["label"]}
    rivals |= {"macula": ["image"], "disc": ["image"]}
    return name in places or any(places.get(rival) for rival in rivals.get(name, []))


def _plain(header: str) -> str:
    spaced = re.sub(r"(?<=[a-z])(?=ID|Id)", " ", header)
    return clean(re.sub(r"[\W_]", " ", clean(spaced))).casefold()
