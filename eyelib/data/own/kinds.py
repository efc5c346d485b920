"""Tell an OCT scan from a fundus photograph, and both from any other image, by plain measures.

They look at structure and not at a device's brightness or noise, so that a scan from a device
that a model never met still counts as a scan.
"""

from typing import Literal

import cv2
import numpy as np
from PIL import Image

from eyelib.data.fundus import surround_colour

ImageKind = Literal["blank", "noise", "oct", "fundus", "other"]
IN_WORDS = {
    "blank": "a blank image",
    "noise": "noise",
    "oct": "an OCT scan",
    "fundus": "a colour fundus photograph",
    "other": "neither an OCT scan nor a colour fundus photograph",
}
SIDE = 64


def kind_of(image: Image.Image) -> ImageKind:
    """What an RGB image seems to be, before any cropping."""
    shrunk = image.resize((SIDE, SIDE), Image.Resampling.BICUBIC, reducing_gap=2)
    small = np.asarray(shrunk, np.float32)
    grey = small @ np.full(3, 1 / 3, np.float32)
    if grey.std() < 1:
        return "blank"
    if cv2.blur(grey, (7, 7)).std() < 0.3 * grey.std():  # nothing is left of it when blurred
        return "noise"
    if np.abs(small - grey[..., None]).mean() > 0.2:  # it has some colour
        if _is_fundus(small, grey):
            return "fundus"
        if not _is_one_tint(small, grey):
            return "other"
    return "oct" if _is_oct(grey) else "other"


def _is_fundus(small: np.ndarray, grey: np.ndarray) -> bool:
    """Smooth, and of one warm hue. Without a round surround, it must be plainly so."""
    surround = surround_colour(small)
    lit = np.ones(grey.shape, bool) if surround is None else np.abs(small - surround).max(2) > 5
    inner = cv2.erode(lit.view(np.uint8), np.ones((7, 7), np.uint8)).astype(bool)
    if inner.mean() < 0.08:
        return False
    colours = small[inner] / (small[inner].sum(axis=1, keepdims=True) + 1)
    (red, green, blue), hue_spread = np.median(colours, axis=0), colours.std(axis=0).max()
    roughness = np.median(np.abs(grey - cv2.blur(grey, (5, 5)))[inner] / (grey[inner] + 10))
    corners = lit[[0, 0, -1, -1], [0, -1, 0, -1]]
    hull = cv2.convexHull(np.argwhere(inner).astype(np.int32))
    warmth = red - min(green, blue)
    if corners.sum() <= 1 and inner.sum() > 0.9 * cv2.contourArea(hull):
        return bool(warmth > 0.01 and hue_spread < 0.14 and roughness < 0.11)
    return bool(warmth > 0.1 and hue_spread < 0.11 and roughness < 0.035)


def _is_oct(grey: np.ndarray) -> bool:
    """One textured band that crosses the image, with darker ground above and below it.

    Each of `strays` reaches 1 just beyond OCTDL's most diseased scans, which need answers most.
    """
    smooth = cv2.GaussianBlur(grey, (0, 0), 1)
    above, below = np.minimum.accumulate(smooth), np.minimum.accumulate(smooth[::-1])[::-1]
    ridges = smooth - np.maximum(above, below)
    heights = ridges.max(axis=0)
    banded = heights > np.maximum(0.3 * np.quantile(heights, 0.9), 0.2 * smooth.max(axis=0))
    if banded.mean() < 0.55:
        return False
    ridges = ridges[:, banded] / heights[banded]  # each column now peaks at 1
    top, bottom = (ridges > 0.35).argmax(axis=0), SIDE - (ridges > 0.35)[::-1].argmax(axis=0)
    middle = np.arange(SIDE) @ ridges**2 / (ridges**2).sum(axis=0)
    texture = np.abs(grey - cv2.blur(grey, (5, 5)))[:, banded] / heights[banded]
    if np.median(texture[ridges > 0.5]) < 0.055:  # smooth, as a fundus in grey is
        return False
    if (ridges > 0.8).sum() > 0.65 * (ridges > 0.35).sum():  # a bar, with no layers in it
        return False
    peaks = grey[smooth.argmax(axis=0), np.arange(SIDE)][banded] / heights[banded]
    if np.abs(np.diff(peaks)).mean() > 0.2 and (grey < grey.min() + 2).mean() > 0.7:
        return False  # lettering, on an empty ground
    strays = np.array(
        [
            np.median(bottom - top) / 47,  # thick
            np.median(np.abs(np.diff(ridges, axis=0)).sum(axis=0) - 2) / 2.4,  # several bands
            np.abs(np.diff(middle, 2)).mean() / 2.2,  # broken
            np.abs(np.diff(top)).mean() / 3.5,  # ragged
            (1 - banded.mean()) / 0.45,  # short
        ]
    )
    return bool(strays.max() < 1 and strays.sum() < 2.6)


def _is_one_tint(small: np.ndarray, grey: np.ndarray) -> bool:
    """Whether colour follows brightness, as in a grey or tinted scan, even with a few marks."""
    tint = small.mean(axis=(0, 1)) / grey.mean()
    return bool(np.abs(small - grey[..., None] * tint).mean() < 0.06 * grey.mean())
