"""Read a user's CSV or Excel manifest as text, however it was saved."""

import csv
import re
import unicodedata
import warnings
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import get_args

import openpyxl
import pandas as pd
from openpyxl.cell.read_only import ReadOnlyCell

from eyelib.data.description import Column, Description, clean
from eyelib.data.manifest import MAX_IMAGES
from eyelib.data.problems import DataError, Problem
from eyelib.errors import EyelibError

TEXT_SUFFIXES, EXCEL_SUFFIXES = (".csv", ".tsv", ".txt"), (".xlsx", ".xlsm")
MAX_BYTES = 50_000_000
HEADER_WITHIN = 30  # rows
FILE_COLUMNS = ("image", "macula", "disc", "boxes")
PLACES = ("disc_x", "disc_y")  # which a model that trained on crops of one photograph needs
# Passing over such a column would let a patient cross the split, or merge clinics, in silence.
LOOKALIKES = {
    "patient": r"pa[tc]i|subj|particip|person|record|\b(mrn|nhs|pid|pat|pt|id|case|number|name)\b",
    "site": r"site|clinics?\b|hospital|cent(re|er)|institution|location|practice",
    "split": r"split|partition|\b(sub)?set\b|\bfold\b",
}
SWALLOWED_ROW = r"(?i)\n[^\n]*(\.(jpe?g|png|tiff?|bmp|webp|dcm)\b|[/\\][^\n]*[,;\t|])"
Rows = Iterable[list[str]]


def read_manifest(path: Path, stated: Description) -> pd.DataFrame:
    """The columns that eyelib knows, by the row numbers that a spreadsheet shows.

    `attrs["others"]` lists the other headers.
    """
    if path.suffix.lower() not in TEXT_SUFFIXES + EXCEL_SUFFIXES:
        raise EyelibError(f"{path} isn't a table that eyelib reads. Save it as .xlsx or .csv.")
    if path.stat().st_size > MAX_BYTES:
        raise EyelibError(f"{path} is over {MAX_BYTES // 10**6} MB. Remove its other columns.")
    excel = path.suffix.lower() in EXCEL_SUFFIXES
    readings = _sheets(path, stated.sheet) if excel else _by_separator(path)
    tables = {name: _under_header(path, rows, stated) for name, rows in readings}
    found = {name: table for name, table in tables.items() if table is not None}
    if not found:
        raise EyelibError(
            f"None of the first {HEADER_WITHIN} rows of {path} names the column `image`, or "
            "`macula` and `disc`. Rename your headers, or give them in the description, as in "
            "`columns: {image: File name, label: Diagnosis}`."
        )
    if excel and len(found) > 1:
        raise EyelibError(
            f"{path} has a manifest on several sheets: {', '.join(found)}. Join them, or name one "
            "in the description, as in `sheet: NAME`."
        )
    # A table of one column reads the same with any separator.
    return max(found.values(), key=lambda table: table.shape[1])


def unclaimed_columns(table: pd.DataFrame, stated: Description) -> Iterator[Problem]:
    """Headers that may mean a patient, a site or a split, where the table has no such column."""
    for column, pattern in LOOKALIKES.items():
        for header in [] if column in [*table, *stated.columns] else table.attrs["others"]:
            if re.search(pattern, _plain(header)):
                yield Problem(
                    f"The column '{header}' may give the {column}. In the description, say so "
                    f"with `columns: {{{column}: {header}}}`, or that no column does with "
                    f'`columns: {{{column}: ""}}`.'
                )


def file_in(root: Path, cell: str) -> str:
    """The file that a cell names, relative to `root` if it lies there, with forward slashes."""
    typed = cell.replace("\\", "/")
    # macOS stores an accent as a character of its own, and a spreadsheet doesn't.
    forms = [typed, *(unicodedata.normalize(form, typed) for form in ("NFC", "NFD"))]
    file = root / next((form for form in forms if is_file(root / form)), typed)
    return (file.relative_to(root) if file.is_relative_to(root) else file).as_posix() * bool(cell)


def is_file(path: Path) -> bool:
    """Whether there is such a file. A cell may hold text that can't be a path at all."""
    try:
        return path.is_file()
    except OSError:
        return False


def _under_header(path: Path, rows: Rows, stated: Description) -> pd.DataFrame | None:
    numbered = enumerate(rows, 1)
    meaning = {_plain(n + end): n for n in get_args(Column) for end in ("", " id")}
    meaning = {header: name for header, name in meaning.items() if name not in stated.columns}
    meaning |= {_plain(header): name for name, header in stated.columns.items() if header}
    meaning |= {_plain(name): name for name in PLACES}
    for _, header in islice(numbered, HEADER_WITHIN):
        names = [meaning.get(_plain(cell)) for cell in header]
        if {"image", "macula"} & set(names):
            break
    else:
        return None
    filled = ((number, cells) for number, cells in numbered if any(map(str.strip, cells)))
    body = dict(islice(filled, MAX_IMAGES + 1))
    if len(body) > MAX_IMAGES:
        raise EyelibError(f"{path} has over {MAX_IMAGES:,} rows. Use a part of it.")
    faults = [
        Problem(f"Two columns give the {name}. Rename one, or choose with `columns`.")
        for name in dict.fromkeys(names)
        if name and names.count(name) > 1
    ]
    faults += [
        Problem(f"The description names a column '{title}', and the table has none.")
        for name, title in stated.columns.items()
        if title and name not in names
    ]
    faults += [
        Problem("These rows have more cells than the header. Quote any separator.", f"row {number}")
        for number, cells in body.items()
        if any(map(str.strip, cells[len(header) :]))
    ]
    faults += [
        Problem("A quote opens here and takes in later rows. Close or remove it.", f"row {number}")
        for number, cells in body.items()
        if any(re.search(SWALLOWED_ROW, cell) for cell in cells)
    ]
    if faults:
        raise DataError(path, faults)
    table = pd.DataFrame(index=list(body))
    for place, name in enumerate(names):
        if name:
            tidy = str.strip if name in FILE_COLUMNS else clean
            table[name] = [tidy("".join(cells[place : place + 1])) for cells in body.values()]
    table.attrs["others"] = [clean(h) for h, name in zip(header, names, strict=True) if not name]
    return table


def _plain(header: str) -> str:
    spaced = re.sub(r"(?<=[a-z])(?=ID|Id)", " ", header)
    return clean(re.sub(r"[\W_]", " ", clean(spaced))).casefold()


def _by_separator(path: Path) -> Iterator[tuple[str, Rows]]:
    try:
        lines = re.findall(r"[^\r\n]*(?:\r\n?|\n|$)", path.read_text(encoding="utf-8-sig"))
    except (OSError, UnicodeError) as error:
        raise EyelibError(
            f"Can't read {path} as UTF-8 text ({type(error).__name__}). In a spreadsheet, save it "
            "as 'CSV UTF-8' or as .xlsx."
        ) from None
    for separator in ",;\t|":
        yield separator, _records(path, lines, separator)


def _records(path: Path, lines: list[str], separator: str) -> Rows:
    try:
        yield from csv.reader(lines, delimiter=separator, skipinitialspace=True)
    except csv.Error as error:
        raise EyelibError(f"Can't read {path} ({error}). Look for an unclosed quote.") from None


def _sheets(path: Path, wanted: str | None) -> Iterator[tuple[str, Rows]]:
    with warnings.catch_warnings(action="ignore"):  # about styles and other parts that we don't use
        try:
            book = openpyxl.load_workbook(path, read_only=True, data_only=True)
        except Exception as error:  # those of zip files, of XML and its own
            raise EyelibError(
                f"Can't read {path} as a workbook ({type(error).__name__}). Save it again as "
                ".xlsx, with no password."
            ) from None
        with closing(book):
            if wanted and wanted not in book.sheetnames:
                raise EyelibError(f"{path} has no sheet '{wanted}'. Correct `sheet`.")
            for sheet in [book[wanted]] if wanted else book.worksheets:
                sheet.reset_dimensions()  # some programs store wrong ones, which would cut rows off
                yield sheet.title, ([_as_shown(cell) for cell in row] for row in sheet.rows)


def _as_shown(cell: ReadOnlyCell) -> str:
    if type(cell.value) in (int, float) and cell.value == int(cell.value):
        zeros = cell.number_format if re.fullmatch("0+", cell.number_format) else ""
        return str(int(cell.value)).zfill(len(zeros))  # 7 in the format 000 is patient 007
    return "" if cell.value is None else str(cell.value)
