"""The two-field phantom: drawn eyes with grades and boxes, and the faults of real photographs."""

import io
from collections.abc import Callable
from functools import lru_cache, partial

import numpy as np
import pandas as pd
from PIL import Image, ImageDraw

from eyelib.cache import cached_drawings
from eyelib.data.boxes import EDGES, mirrored
from eyelib.data.manifest import Manifest
from eyelib.data.phantoms.fundus_drawing import SHIFT, Lesion, draw_eye, place_lesions
from eyelib.data.public.grade_tables import GRADES
from eyelib.fingerprint import fingerprint

GRADE_CYCLE = [0, 2, 3, 0, 1, 4, 0, 2, 0, 3, 1, 0, 2, 4]  # of patients, in turn
UNANNOTATED_ONE_IN, WHITE_ONE_IN, LETTERED_ONE_IN = 19, 23, 8


def fundus_phantom(patients: int = 200) -> Manifest:
    """Draw both eyes of `patients` patients into the cache."""
    eyes, boxes = [], []
    drawings: dict[str, Callable[[], bytes]] = {}
    for number in range(2 * patients):
        patient, is_left = divmod(number, 2)
        grade, lesions, _ = _plan(number)
        names = [f"{patient:04d}_{'rl'[is_left]}_{view}.jpg" for view in ("macula", "disc")]
        drawings |= {name: partial(_view, number, view) for view, name in enumerate(names)}
        annotated = number % UNANNOTATED_ONE_IN > 0
        eyes.append((*names, str(grade), f"{patient:04d}", annotated, -SHIFT if is_left else SHIFT))
        for kind, x, y, radius in lesions if annotated else []:
            box = np.array([[x - radius, y - radius, x + radius, y + radius]])
            boxes.append((names[0], kind, *(mirrored(box) if is_left else box)[0]))
    columns = ["macula", "disc", "label", "patient", "annotated", "disc_shift"]
    table = pd.DataFrame(eyes, columns=columns)
    marks = pd.DataFrame(boxes, columns=["id", "kind", *EDGES])
    root = cached_drawings(fingerprint(fundus_phantom), drawings)
    return Manifest("fundus_phantom", root, table, True, marks, grades=tuple(GRADES))


def _plan(number: int) -> tuple[int, list[Lesion], np.random.Generator]:
    """An eye's grade, its lesions, and the generator that goes on to draw it."""
    grade, random = GRADE_CYCLE[number // 2 % len(GRADE_CYCLE)], np.random.default_rng(number)
    return grade, place_lesions(grade, random), random


@lru_cache(maxsize=1)  # both views are drawn at once
def _views(number: int) -> list[bytes]:
    patient, is_left = divmod(number, 2)
    _, lesions, random = _plan(number)
    views = draw_eye(lesions, random)
    return [_as_filed(pixels[:, ::-1] if is_left else pixels, patient) for pixels in views]


def _view(number: int, view: int) -> bytes:
    return _views(number)[view]


def _as_filed(pixels: np.ndarray, patient: int) -> bytes:
    """A JPEG as a clinic might keep it: some have a white surround, and some a number burned in."""
    white = patient % WHITE_ONE_IN == 0
    image = Image.fromarray(np.where(pixels.any(axis=2, keepdims=True), pixels, 255 * white))
    if patient % LETTERED_ONE_IN == 2:
        ImageDraw.Draw(image).text((4, 4), f"ID {patient:04d}", "black" if white else "white")
    encoded = io.BytesIO()
    image.save(encoded, "JPEG", quality=92)
    return encoded.getvalue()
