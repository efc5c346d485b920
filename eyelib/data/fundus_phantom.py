"""The two-field phantom: drawn eyes with grades and boxes, and the faults of real photographs."""

import io
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image, ImageDraw
from tqdm.auto import tqdm

from eyelib.data import fundus_drawing
from eyelib.data.boxes import EDGES, mirrored
from eyelib.data.fundus_drawing import SHIFT, draw_eye, place_lesions
from eyelib.data.grade_tables import GRADES
from eyelib.data.manifest import Manifest
from eyelib.storage import cache_folder, digest, write_bytes

GRADE_CYCLE = [0, 2, 3, 0, 1, 4, 0, 2, 0, 3, 1, 0, 2, 4]  # of patients, in turn
UNANNOTATED_ONE_IN, WHITE_ONE_IN, LETTERED_ONE_IN = 19, 23, 8


def fundus_phantom(patients: int = 200) -> Manifest:
    """Draw both eyes of `patients` patients into the cache."""
    code = [Path(source).read_bytes() for source in (__file__, fundus_drawing.__file__)]
    root = cache_folder("phantoms") / digest(*code)[:20]
    root.mkdir(exist_ok=True)
    eyes, boxes = [], []
    for number in tqdm(range(2 * patients), "Drawing phantoms", leave=False, delay=2):
        patient, is_left = divmod(number, 2)
        grade, random = GRADE_CYCLE[patient % len(GRADE_CYCLE)], np.random.default_rng(number)
        lesions = place_lesions(grade, random)
        names = [f"{patient:04d}_{'rl'[is_left]}_{view}.jpg" for view in ("macula", "disc")]
        if not all((root / name).exists() for name in names):
            for name, pixels in zip(names, draw_eye(lesions, random), strict=True):
                write_bytes(root / name, _as_filed(pixels[:, ::-1] if is_left else pixels, patient))
        annotated = number % UNANNOTATED_ONE_IN > 0
        eyes.append((*names, str(grade), f"{patient:04d}", annotated, -SHIFT if is_left else SHIFT))
        for kind, x, y, radius in lesions if annotated else []:
            box = np.array([[x - radius, y - radius, x + radius, y + radius]])
            boxes.append((names[0], kind, *(mirrored(box) if is_left else box)[0]))
    columns = ["macula", "disc", "label", "patient", "annotated", "disc_shift"]
    table = pd.DataFrame(eyes, columns=columns)
    marks = pd.DataFrame(boxes, columns=["id", "kind", *EDGES])
    return Manifest("fundus_phantom", root, table, True, marks, grades=tuple(GRADES))


def _as_filed(pixels: np.ndarray, patient: int) -> bytes:
    """A JPEG as a clinic might keep it: some have a white surround, and some a number burned in."""
    white = patient % WHITE_ONE_IN == 0
    image = Image.fromarray(np.where(pixels.any(axis=2, keepdims=True), pixels, 255 * white))
    if patient % LETTERED_ONE_IN == 2:
        ImageDraw.Draw(image).text((4, 4), f"ID {patient:04d}", "black" if white else "white")
    encoded = io.BytesIO()
    image.save(encoded, "JPEG", quality=92)
    return encoded.getvalue()
