"""Judge whether an eye's `macula` and `disc` photographs are what their columns say.

The two fields overlap, so the same vessels appear in both, and the optic disc lies nearer the
middle of the `disc` photograph.
"""

import cv2
import numpy as np

from eyelib.data.copies import SIDE

FAULTS = {
    "same picture": "the two views show the same field",
    "swapped": "the views seem swapped: the optic disc is central in `macula`, and not in `disc`",
    "different eyes": "the two views seem to be of different eyes, for they share no vessels",
}
SAME_PICTURE, MATCHED, UNMATCHED = 0.9, 0.15, 0.08
CLEAR_VESSELS = 0.25
PATCHES = [(left, top) for left in (20, 44, 68) for top in (16, 40, 64)]  # each 40 by 48 pixels


def view_fault(macula: np.ndarray, disc: np.ndarray) -> str | None:
    """Which of FAULTS two cropped photographs, uint8 (SIDE, SIDE), plainly have, if any."""
    first, second = _detail(macula), _detail(disc)
    if np.vdot(first, second) >= SAME_PICTURE * np.linalg.norm(first) * np.linalg.norm(second):
        return "same picture"
    margin, shift = max(_match(first, second, *patch) for patch in PATCHES)
    if margin < UNMATCHED and min(_clarity(first), _clarity(second)) > CLEAR_VESSELS:
        return "different eyes"
    if margin < MATCHED or abs(shift[0]) < SIDE / 12:
        return None
    # The optic disc moves with the retina between the views, and a reflection doesn't.
    moved = cv2.warpAffine(_disc_likeness(disc), np.column_stack([np.eye(2), shift]), (SIDE, SIDE))
    by_column, x = (_disc_likeness(macula) * moved).max(axis=0), np.arange(SIDE) - SIDE / 2
    nearer_in_macula = np.abs(x) < np.abs(x - shift[0])
    swapped, right = by_column[nearer_in_macula].max(), by_column[~nearer_in_macula].max()
    return "swapped" if swapped > 3 * right else None


def _match(first: np.ndarray, second: np.ndarray, left: int, top: int) -> tuple[float, list[int]]:
    """How much better a patch of `second` fits one place in `first` than any other; the shift."""
    fits = cv2.matchTemplate(first, second[top : top + 48, left : left + 40], cv2.TM_CCORR_NORMED)
    _, best, _, (x, y) = cv2.minMaxLoc(fits)
    fits[max(y - 6, 0) : y + 7, max(x - 6, 0) : x + 7] = -1
    return best - fits.max(), [x - left, y - top]


def _detail(photograph: np.ndarray) -> np.ndarray:
    """The vessels and other fine marks, at an even contrast."""
    light, inside = _log_light(photograph)
    fine = (light - _blurred(light, inside, 2)) * inside
    return np.tanh(fine / (2 * np.abs(fine).mean() + 1e-6))


def _clarity(detail: np.ndarray) -> float:
    """How far dark marks, such as vessels, outweigh bright ones. Haze and noise give about 0."""
    middle = detail[20:-20, 20:-20]
    return float(-np.mean((middle - middle.mean()) ** 3) / (middle.std() ** 3 + 1e-9))


def _disc_likeness(photograph: np.ndarray) -> np.ndarray:
    """High at a bright spot of the optic disc's size, which vessels leave upwards and downwards."""
    light, inside = _log_light(photograph)
    closed = cv2.morphologyEx(light, cv2.MORPH_CLOSE, np.ones((1, 5), np.uint8))
    spot = (_blurred(closed, inside, 3.5) - _blurred(closed, inside, 9)).clip(0)
    upright = cv2.morphologyEx((closed - light) * inside, cv2.MORPH_OPEN, np.ones((3, 1), np.uint8))
    return np.sqrt(spot) * cv2.GaussianBlur(upright, (0, 0), sigmaX=4, sigmaY=12) * inside


def _log_light(photograph: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The logarithm of the brightness, and a mask that is 1 well inside the rim."""
    lit = (photograph > 0).view(np.uint8)
    inside = cv2.erode(lit, np.ones((7, 7), np.uint8), borderValue=[0])
    return np.log(photograph.astype(np.float32) + 10), inside.astype(np.float32)


def _blurred(values: np.ndarray, inside: np.ndarray, spread: float) -> np.ndarray:
    weights = cv2.GaussianBlur(inside, (0, 0), spread) + 1e-3
    return cv2.GaussianBlur(values * inside, (0, 0), spread) / weights
