"""Move boxes with their image. A box is (left, top, right, bottom), as shares of the image."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

EDGES = ["left", "top", "right", "bottom"]
KINDS = ["hard exudate", "haemorrhage or microaneurysm"]
SAME_LESION = 0.3  # of two boxes that overlap by more, only the surer is kept


class Merging(NamedTuple):
    """How a view's many proposals become a few boxes."""

    candidates: int = 300  # the surest so many are looked at
    overlap: float = SAME_LESION
    votes: bool = False  # first, each box moves to the mean of those like it


PLAIN = Merging()


def read_yolo(path: Path, classes: int) -> np.ndarray:
    """A YOLO file's rows (n, 5): a class, then the centre's x and y, the width and the height."""
    lines = path.read_text(encoding="utf-8-sig").splitlines()
    rows = [line.split() for line in lines if line.strip()]
    marks = np.array(rows, dtype=float).reshape(len(rows), 5)
    if not np.isin(marks[:, 0], range(classes)).all():
        raise ValueError(f"a class isn't a whole number from 0 to {classes - 1}")
    if not ((marks[:, 1:] > 0) & (marks[:, 1:] <= 1)).all():
        raise ValueError("a number isn't a share of the image")
    return marks


def yolo_edges(marks: np.ndarray) -> np.ndarray:
    """The boxes (n, 4) of `read_yolo`'s rows."""
    centres, halves = marks[:, 1:3], marks[:, 3:] / 2
    return np.hstack([centres - halves, centres + halves])


def into_window(boxes: np.ndarray, window: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The boxes as a crop to `window` sees them, and which are at least half inside it."""
    moved = (boxes - np.tile(window[:2], 2)) / np.tile(window[2:] - window[:2], 2)
    clipped = moved.clip(0, 1)
    return clipped, _areas(clipped) >= _areas(moved) / 2


def out_of_window(boxes: np.ndarray, window: np.ndarray) -> np.ndarray:
    """Boxes found in a crop, back in the coordinates that `window` is given in."""
    return boxes * np.tile(window[2:] - window[:2], 2) + np.tile(window[:2], 2)


def mirrored(boxes: np.ndarray) -> np.ndarray:
    """The boxes after left and right change places."""
    left, top, right, bottom = boxes.T
    return np.column_stack([1 - right, top, 1 - left, bottom])


def turned(boxes: np.ndarray) -> np.ndarray:
    """The boxes after a quarter turn anticlockwise."""
    left, top, right, bottom = boxes.T
    return np.column_stack([top, 1 - right, bottom, 1 - left])


def warped(boxes: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """The boxes after `affine_grid`'s `matrix` (2, 3), which must keep their sides upright."""
    corners = (2 * boxes.reshape(-1, 2, 2) - 1 - matrix[:, 2]) @ np.linalg.inv(matrix[:, :2]).T
    return (np.sort(corners, axis=1).reshape(-1, 4) + 1) / 2


def covered(boxes: np.ndarray, size: int) -> np.ndarray:
    """Which pixels (size, size) of a square image any box touches."""
    mask = np.zeros((size, size), dtype=bool)
    starts, ends = np.floor(boxes[:, :2] * size), np.ceil(boxes[:, 2:] * size)
    for left, top, right, bottom in np.hstack([starts, ends]).clip(0, size).astype(int):
        mask[top:bottom, left:right] = True
    return mask


def _areas(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)
