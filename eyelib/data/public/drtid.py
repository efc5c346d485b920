"""Read DRTiD (Hou et al., BIBM 2022): two photographs of each eye, its grade, and no boxes."""

from pathlib import Path

import pandas as pd

from eyelib.data.folders import locate
from eyelib.data.manifest import Manifest
from eyelib.data.public.grade_tables import graded_manifest, read_table

TABLES = ("a. DR_grade_Training.csv", "b. DR_grade_Testing.csv")
COLUMNS = {"Macula": "macula", "Optic disc": "disc", "Grade": "label"}


def read_drtid(folder: Path) -> Manifest:
    """DRTiD's two published parts as one. Its `ID` names an eye, so there are no patient ids."""
    root = locate(folder, "Original Images")
    tables = root.parent / "Ground Truths" / "DR_grade"
    eyes = pd.concat(read_table(tables / name, list(COLUMNS)) for name in TABLES)
    eyes = eyes.rename(columns=COLUMNS).reset_index(drop=True)
    eyes[["macula", "disc"]] += ".jpg"
    return graded_manifest("drtid", root, eyes)
