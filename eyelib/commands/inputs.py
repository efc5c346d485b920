"""What `eyelib predict` was given, as one table in the order in which it was given."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import pandas as pd

from eyelib.data.catalogue import READERS, load_dataset
from eyelib.data.folders import images_under
from eyelib.data.images import DECODING_ERRORS, count_frames
from eyelib.data.manifest import MAX_IMAGES
from eyelib.data.own.columns import PLACES, VIEWS
from eyelib.data.own.description import SUFFIXES, Description, clean, described, nearly_named
from eyelib.data.own.listed_files import with_files
from eyelib.data.own.tables import EXCEL_SUFFIXES, TEXT_SUFFIXES, read_manifest
from eyelib.data.problems import DataError, Problem
from eyelib.errors import EyelibError
from eyelib.runs import RECORD, Run

PASSED_ON = {"bits", "surround", "views"}  # from a description to each of its rows
TABLES = (*TEXT_SUFFIXES, *EXCEL_SUFFIXES, *SUFFIXES, ".xls", ".ods", ".numbers")


def read_inputs(
    given: Sequence[str], run: Run, two_views: bool
) -> tuple[pd.DataFrame, list[Problem]]:
    """A row for each scan or eye, and what was passed over.

    A row has `id` as the user wrote it, each view's whole path, and `label` or "". It may have a
    `frame` of a volume, and the `bits`, `surround` and `views` that a description states.
    """
    tables, passed_over = [], []
    for name in given:
        table, unread = _read(name, run, two_views)
        if table.empty:
            raise EyelibError(f"There is no image in {name}. Check the path.")
        tables.append(table)
        passed_over += unread
    table = _refuse_too_many(pd.concat(tables, ignore_index=True))
    table = table.assign(label=table.get("label", "")).fillna({"label": ""})
    return table if two_views or "image" not in table else _by_frame(table), passed_over


def as_one_eye(table: pd.DataFrame, given: Sequence[str]) -> pd.DataFrame:
    """If just two image files were `given`, their `table` as one row: the macula, then the disc."""
    if len(given) != 2 or list(table["id"]) != list(given) or "macula" in table:
        return table
    return table[:1].assign(macula=table["image"][0], disc=table["image"][1]).drop(columns="image")


def _read(name: str, run: Run, two_views: bool) -> tuple[pd.DataFrame, list[Problem]]:
    path = Path(name).expanduser()
    if name in [*READERS, "phantom"] and not path.exists():
        manifest = load_dataset(name, real="idrid" if two_views else "octdl")
        manifest = manifest if two_views else manifest.photographs
        return _rooted(manifest.table.assign(id=manifest.ids), manifest.root), []
    if not path.exists():
        raise EyelibError(f"There is no file or folder {name}. Check the path.")
    if (path / RECORD).exists():
        raise EyelibError(f"{name} is a run, and not images. `eyelib predict` takes one run.")
    if path.is_file() and path.suffix.lower() not in TABLES:
        about = described(path)[1].model_dump(include=PASSED_ON, exclude_unset=True)
        return pd.DataFrame({"id": [name], "image": [str(path.resolve())], **about}), []
    source, stated = described(path.resolve())
    if source == path.resolve() and (misnamed := nearly_named(source)):
        raise DataError(source, misnamed)
    if source.is_dir():
        table, passed_over = _of_folder(source, run.record["data"]["classes"])
        table["id"] = (f"{name.rstrip('/')}/" if path.is_dir() else "") + table["image"]
    else:
        table, passed_over = _of_table(source, stated, run)
    table = table.assign(**stated.model_dump(include=PASSED_ON, exclude_unset=True))
    return _rooted(table, source if source.is_dir() else source.parent), passed_over


def _of_table(path: Path, stated: Description, run: Run) -> tuple[pd.DataFrame, list[Problem]]:
    cells = read_manifest(path, stated, Description(**run.record["input"].get("reading", {})))
    if "image" in cells.rows:  # it may list both, for models of either kind
        paired = run.record["input"]["views"] == "two photographs" and "disc" in cells.rows
        unused = ["image"] if paired else ["macula", "disc"]
        cells = cells._replace(rows=cells.rows.drop(columns=unused, errors="ignore"))
    table, unread = with_files(path, cells, stated)
    if unread:
        raise DataError(path, unread)
    table["id"] = cells.rows.filter(VIEWS).iloc[:, 0]
    for place in table.filter(PLACES):
        table[place] = pd.to_numeric(table[place].str.replace(",", "."), errors="coerce")
    return table, cells.passed_over


def _of_folder(folder: Path, classes: Sequence[str]) -> tuple[pd.DataFrame, list[Problem]]:
    """An image has a label if a folder on its way is named after one of the run's classes."""
    images, passed_over, problems = images_under(folder, folder)
    if problems:
        raise DataError(folder, problems)
    # Folders of patients may be numbered like grades, so most images must lie in a class's folder.
    ways = ([*map(clean, name.split("/")[:-1]), clean(folder.name)] for name in images)
    found = [next((at for at in way if at in classes), "") for way in ways]
    labels = found if 2 * found.count("") < len(found) else ""
    return pd.DataFrame({"image": images, "label": labels}, dtype=str), passed_over


def _by_frame(table: pd.DataFrame) -> pd.DataFrame:
    """A row for each scan of a volume, with its number from 1 after a # in the `id`."""

    def frames(file: object) -> int:
        with suppress(*DECODING_ERRORS):  # reading it will say why
            return count_frames(Path(str(file)))
        return 1

    counts = table["image"].map(frames).clip(1, MAX_IMAGES + 1)
    scans = _refuse_too_many(table.loc[table.index.repeat(counts)])
    frame = scans.groupby(level=0).cumcount()
    numbers = ("#" + (frame + 1).astype(str)).where(counts[scans.index] > 1, "")
    return scans.assign(id=scans["id"] + numbers, frame=frame).reset_index(drop=True)


def _refuse_too_many(table: pd.DataFrame) -> pd.DataFrame:
    if len(table) > MAX_IMAGES:
        raise EyelibError(f"That is over {MAX_IMAGES:,} images. Predict a part at a time.")
    return table


def _rooted(table: pd.DataFrame, root: Path) -> pd.DataFrame:
    paths = {
        v: [str(root / name) if name else "" for name in table[v]] for v in table.filter(VIEWS)
    }
    kept = ["id", *VIEWS, "label", *PASSED_ON, *PLACES, "disc_shift"]
    return table.assign(**paths).filter(kept)
