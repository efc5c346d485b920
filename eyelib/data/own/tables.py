"""Read a user's CSV or Excel manifest as text, however it was saved."""

import csv
import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

import openpyxl
import pandas as pd
from openpyxl.cell.read_only import ReadOnlyCell

from eyelib.data.manifest import MAX_IMAGES
from eyelib.data.own.columns import header_faults, places_of, rows_and_others
from eyelib.data.own.description import Description, clean
from eyelib.data.problems import DataError, Problem
from eyelib.errors import EyelibError

TEXT_SUFFIXES, EXCEL_SUFFIXES = (".csv", ".tsv", ".txt"), (".xlsx", ".xlsm")
MAX_BYTES = 50_000_000
HEADER_WITHIN = 30  # rows
SWALLOWED_ROW = r"(?i)\n[^\n]*(\.(jpe?g|png|tiff?|bmp|webp|dcm)\b|[/\\][^\n]*[,;\t|])"
Rows = Iterable[list[str]]


class Table(NamedTuple):
    """A manifest's cells. Each row's `where` is the row that a spreadsheet shows."""

    rows: pd.DataFrame  # the columns that eyelib knows, under its own names
    others: pd.DataFrame  # the rest, under their headers
    passed_over: list[Problem]


def read_manifest(path: Path, stated: Description, remembered: Description | None = None) -> Table:
    """The table at `path`. Where `stated` is silent, a run's `remembered` columns are tried."""
    if path.suffix.lower() not in TEXT_SUFFIXES + EXCEL_SUFFIXES:
        raise EyelibError(f"{path} isn't a table that eyelib reads. Save it as .xlsx or .csv.")
    if path.stat().st_size > MAX_BYTES:
        raise EyelibError(f"{path} is over {MAX_BYTES // 10**6} MB. Remove its other columns.")
    excel = path.suffix.lower() in EXCEL_SUFFIXES
    found, starts = {}, {}
    for name, rows in (
        _sheets(path, stated.sheet) if excel else _by_separator(path, stated.encoding)
    ):
        rows = iter(rows)
        starts[name] = list(islice(rows, HEADER_WITHIN))
        if excel and stated.sheet not in (None, name):
            continue
        for number, header in enumerate(starts[name], 1):
            places = places_of(header, stated, remembered)
            if places.get("image") or places.get("macula"):
                body = enumerate(chain(starts[name][number:], rows), number + 1)
                found[name] = _under_header(path, header, body, places, stated)
                break
    if not found:
        raise _no_header(path, starts.values())
    if excel and len(found) > 1:
        raise EyelibError(
            f"{path} has a manifest on several sheets: {', '.join(found)}. Join them, or name one "
            "in the description, as in `sheet: NAME`."
        )
    unread = [name for name in starts if name not in found and any(map(any, starts[name]))]
    sheets = [Problem("Other sheets were passed over.", detail=name) for name in unread if excel]
    # A table of one column reads the same with any separator.
    return Table(*max(found.values(), key=lambda both: both[0].shape[1] + both[1].shape[1]), sheets)


def _no_header(path: Path, starts: Iterable[list[list[str]]]) -> DataError:
    rows = [[clean(cell) for cell in row if cell.strip()] for start in starts for row in start]
    kind = (
        f"None of its first {HEADER_WITHIN} rows names the column `image`, or `macula` and `disc`. "
        "Rename your headers, or give them in the description, as in `columns: {image: File name, "
        "label: Diagnosis}`. Where a row holds both eyes, give two of each: `image: [Left, Right]`."
    )
    widest = max([", ".join(row) for row in rows], key=lambda text: text.count(", "), default="")
    return DataError(path, [Problem(kind, detail=widest and f"its headers may be {widest[:300]}")])


def _under_header(
    path: Path,
    header: list[str],
    numbered: Iterable[tuple[int, list[str]]],
    places: dict[str, list[int]],
    stated: Description,
) -> tuple[pd.DataFrame, pd.DataFrame]:
    filled = ((number, cells) for number, cells in numbered if any(map(str.strip, cells)))
    body = dict(islice(filled, MAX_IMAGES + 1))
    if len(body) > MAX_IMAGES:
        raise EyelibError(f"{path} has over {MAX_IMAGES:,} rows. Use a part of it.")
    faults = list(header_faults(header, places, stated))
    faults += [
        Problem("These rows have more cells than the header. Quote any separator.", f"row {number}")
        for number, cells in body.items()
        if any(map(str.strip, cells[len(header) :]))
    ]
    faults += [
        Problem("A quote opens here and takes in later rows. Close or remove it.", f"row {number}")
        for number, cells in body.items()
        if any("\n" in cell and re.search(SWALLOWED_ROW, cell) for cell in cells)
    ]
    if faults:
        raise DataError(path, faults)
    padded = [(cells + [""] * len(header))[: len(header)] for cells in body.values()]
    cells = pd.DataFrame(padded, list(body), range(len(header)), dtype=str)
    return rows_and_others(cells, header, places, stated)


def _by_separator(path: Path, encoding: str | None) -> Iterator[tuple[str, Rows]]:
    try:
        text = path.read_text(encoding=encoding or "utf-8").removeprefix("\ufeff")
    except (OSError, UnicodeError) as error:
        raise EyelibError(
            f"Can't read {path} as {encoding or 'UTF-8'} text ({type(error).__name__}). In a "
            "spreadsheet, save it as 'CSV UTF-8' or as .xlsx. Or state its encoding in the "
            "description, as in `encoding: cp1252`."
        ) from None
    lines = re.findall(r"[^\r\n]*(?:\r\n?|\n|$)", text)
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
            for sheet in book.worksheets:
                sheet.reset_dimensions()  # some programs store wrong ones, which would cut rows off
                yield sheet.title, ([_as_shown(cell) for cell in row] for row in sheet.rows)


def _as_shown(cell: ReadOnlyCell) -> str:
    if type(cell.value) in (int, float) and cell.value == int(cell.value):
        zeros = cell.number_format if re.fullmatch("0+", cell.number_format) else ""
        return str(int(cell.value)).zfill(len(zeros))  # 7 in the format 000 is patient 007
    return "" if cell.value is None else str(cell.value)
