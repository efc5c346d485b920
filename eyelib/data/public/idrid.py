"""Read IDRiD's grades (Porwal et al., 2018) with the CODRAS boxes (von Csefalvay, 2019).

Each eye has one photograph. Its two views are crops of it, which `views.py` cuts.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from eyelib.data.boxes import EDGES, read_yolo, yolo_edges
from eyelib.data.folders import locate
from eyelib.data.manifest import Manifest, checksum
from eyelib.data.public.grade_tables import graded_manifest, read_table
from eyelib.errors import EyelibError

TABLE_OF_FOLDER = {
    "a. Training Set": "a. IDRiD_Disease Grading_Training Labels.csv",
    "b. Testing Set": "b. IDRiD_Disease Grading_Testing Labels.csv",
}
OPTIC_DISC = 0  # CODRAS's class for it; 1 and 2 are the kinds of lesion


def read_idrid(folder: Path) -> Manifest:
    """Read `folder`, and the boxes in the folder `codras` beside it."""
    grading = locate(folder, "B. Disease Grading")
    root, parts = grading / "1. Original Images", []
    for part, name in TABLE_OF_FOLDER.items():
        table = read_table(grading / "2. Groundtruths" / name, ["Image name", "Retinopathy grade"])
        files = f"{part}/" + table["Image name"] + ".jpg"
        parts.append(pd.DataFrame({"macula": files, "disc": files, "label": table.iloc[:, 1]}))
    eyes = graded_manifest("idrid", root, pd.concat(parts, ignore_index=True))
    annotations = _annotations(locate(folder.with_name("codras"), "images"))
    if not any(content in annotations for content in eyes.checksums):
        raise EyelibError(
            f"No photograph in {root} equals one in `codras`, so no box can be placed. "
            "Use both sets as they were published, without resizing either."
        )
    discs, boxes = [], []
    for name, content in zip(eyes.ids, eyes.checksums, strict=True):
        # Identical photographs, each with its own annotation, take them in turn.
        found = annotations[content].pop(0) if annotations.get(content) else None
        marks = np.empty((0, 5)) if found is None else found
        disc = marks[marks[:, 0] == OPTIC_DISC]
        discs.append((found is not None, *(disc[0, 1:3] if len(disc) else [np.nan] * 2)))
        lesions = marks[marks[:, 0] != OPTIC_DISC]
        for kind, edges in zip(lesions[:, 0], yolo_edges(lesions), strict=True):
            boxes.append((name, int(kind) - 1, *edges))
    table = eyes.table.join(pd.DataFrame(discs, columns=["annotated", "disc_x", "disc_y"]))
    return replace(eyes, table=table, boxes=pd.DataFrame(boxes, columns=["id", "kind", *EDGES]))


def _annotations(folder: Path) -> dict[str, list[np.ndarray]]:
    """The YOLO rows of each annotated photograph, by its checksum: CODRAS renamed the files."""
    found: dict[str, list[np.ndarray]] = {}
    for image in sorted(folder.glob("[!.]*.jpg")):
        if (path := image.with_suffix(".txt")).exists():
            found.setdefault(checksum(image), []).append(_read_yolo(path))
    return found


def _read_yolo(path: Path) -> np.ndarray:
    try:
        return read_yolo(path, classes=3)
    except ValueError as error:
        raise EyelibError(
            f"Can't read {path} as lines of `class x y width height` ({error}). "
            "Restore the published file."
        ) from error
