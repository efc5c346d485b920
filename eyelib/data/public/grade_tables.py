"""What the readers of graded fundus sets share: reading a table, and checking its eyes."""

import csv
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from eyelib.data.manifest import Manifest
from eyelib.errors import EyelibError, bullet_list

GRADES = {"0": "no retinopathy", "1": "mild", "2": "moderate", "3": "severe", "4": "proliferative"}


def read_table(path: Path, columns: Sequence[str]) -> pd.DataFrame:
    """The named columns as trimmed text, without empty rows."""
    try:
        table = pd.read_csv(
            path, dtype=str, na_filter=False, sep=None, engine="python", encoding="utf-8-sig"
        )
    except (OSError, ValueError, csv.Error) as error:
        raise EyelibError(f"Can't read {path} ({error}). Restore the published file.") from error
    spelling = {name.casefold(): name for name in columns}
    table = table.rename(columns=lambda name: spelling.get(name.strip().casefold(), name))
    if missing := [name for name in columns if list(table).count(name) != 1]:
        raise EyelibError(
            f"The first row of {path} must name each of these once: {', '.join(missing)}. "
            "Restore the published file."
        )
    table = table[list(columns)].fillna("").map(str.strip)
    return table[(table != "").any(axis=1)]


def graded_manifest(
    name: str, root: Path, eyes: pd.DataFrame, boxes: pd.DataFrame | None = None
) -> Manifest:
    """A manifest of `eyes`, once each has a grade from 0 to 4, both its files, and one row."""
    eyes = eyes.assign(label=eyes["label"].str.replace(r"\.0+$", "", regex=True))
    problems = [
        f"{eye.macula}: its grade is '{eye.label}', and not 0 to 4"
        for eye in eyes[~eyes["label"].isin(GRADES)].itertuples()
    ]
    files = sorted({*eyes["macula"], *eyes["disc"]})
    problems += [f"{file}: is missing" for file in files if not (root / file).is_file()]
    problems += [f"{file}: is listed twice" for file in eyes["macula"][eyes["macula"].duplicated()]]
    if absent := [grade for grade in GRADES if grade not in set(eyes["label"])]:
        problems.append(f"no eye has the grade {' or '.join(absent)}")
    if problems:
        raise EyelibError(f"Restore the published files in {root}:{bullet_list(problems)}")
    return Manifest(name, root, eyes, fundus=True, boxes=boxes, grades=tuple(GRADES))
