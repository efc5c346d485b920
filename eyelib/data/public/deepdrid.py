"""Read DeepDRiD (Liu et al., Patterns, 2022): two photographs of each eye, and its grade."""

from pathlib import Path

import pandas as pd

from eyelib.data.folders import locate
from eyelib.data.manifest import Manifest
from eyelib.data.public.grade_tables import graded_manifest, read_table
from eyelib.errors import EyelibError

PARTS = ("regular-fundus-training", "regular-fundus-validation")
GRADE_OF_SIDE = {"l": "left_eye_DR_Level", "r": "right_eye_DR_Level"}
# These patients' files are numbered 3 and 4, or are of another side than their labels say.
LEFT_OUT = {"56", "77", "164", "167"}


def read_deepdrid(folder: Path) -> Manifest:
    """DeepDRiD's two published parts as one. In a name, 1 is the disc's view and 2 the macula's."""
    root = locate(folder, "regular_fundus_images")
    eyes = []
    for part in PARTS:
        path = root / part / f"{part}.csv"
        table = read_table(path, ["patient_id", "image_id", *GRADE_OF_SIDE.values()])
        for row in table[~table["patient_id"].isin(LEFT_OUT)].to_dict("records"):
            patient, side = row["patient_id"], row["image_id"][-2:-1]
            if side not in GRADE_OF_SIDE:
                raise EyelibError(
                    f"{path} has the image_id '{row['image_id']}', which should look like 7_l1. "
                    "Restore the published file."
                )
            stem = f"{part}/Images/{patient}/{patient}_{side}"
            eyes.append((f"{stem}2.jpg", f"{stem}1.jpg", row[GRADE_OF_SIDE[side]], patient))
    table = pd.DataFrame(eyes, columns=["macula", "disc", "label", "patient"])
    return graded_manifest("deepdrid", root, table.drop_duplicates())  # each eye has two rows
