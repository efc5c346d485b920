"""Find the band of retina in an OCT scan, and cut it out flat, leaving the empty ground."""

from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image

SEARCH_SIZE = 96
GROUND = 60  # the percentile of brightness under which a pixel isn't retina
PAPER = 250  # some devices fill the corners of a turned scan with white
NEAR = 0.02  # of the height: a column whose retina lies further from the curve counts for less
LIT_SHARE = (0.005, 0.97)  # of the retina's light, from the top, that the band must hold
MARGINS = (0.2, 0.1)  # above and below, in heights of that part: a film or a cyst is faint
LEAST_CONTRAST = 8  # grey levels, between a column's brightest place and the ground
MOST_HEIGHT = 0.9  # of the scan, for that part


class Band(NamedTuple):
    """A strip around a parabola. All are shares of the scan, with y running downwards."""

    curve: np.ndarray  # the coefficients of y(x), as `np.polyval` takes them
    top: float  # where the strip begins and ends, measured from the curve
    bottom: float


def find_band(scan: Image.Image) -> Band | None:
    """Where the retina lies, or None if no one bright band crosses the image."""
    small = _without_paper(_resized(np.asarray(scan.convert("L")), SEARCH_SIZE, SEARCH_SIZE))
    smooth = cv2.GaussianBlur(small.astype(np.float32), (0, 0), 1.2)
    above = (smooth - np.percentile(smooth, GROUND)).clip(0)
    if np.median(above.max(axis=0)) < LEAST_CONTRAST:
        return None
    light, places = above**2 + 1e-6, _centres(SEARCH_SIZE)
    by_column = light.sum(axis=0)
    middles, trust = places @ light / by_column, np.minimum(by_column, np.median(by_column)) ** 0.5
    curve = np.polyfit(places, middles, 2, w=trust)
    for _ in range(5):  # a large lesion would otherwise bend the curve
        misses = (middles - np.polyval(curve, places)) / NEAR
        curve = np.polyfit(places, middles, 2, w=trust / np.hypot(1, misses))
    depths = places[:, None] - np.polyval(curve, places)
    top, bottom = np.quantile(depths, LIT_SHARE, weights=light, method="inverted_cdf")
    if (height := bottom - top) > MOST_HEIGHT:
        return None
    return Band(curve, top - MARGINS[0] * height, bottom + MARGINS[1] * height)


def flattened(image: Image.Image, band: Band, height: int, width: int) -> np.ndarray:
    """The `band` of a scan, or of a mask of it, as uint8 (3, height, width) in grey."""
    tall = max(1, round(height / (band.bottom - band.top)))
    whole = _resized(np.asarray(image.convert("L")), tall, width)  # first, against aliasing
    depths = band.top + (band.bottom - band.top) * _centres(height)[:, None]
    flat = _sampled(whole, np.polyval(band.curve, _centres(width)) + depths)
    return np.stack([flat] * 3)


def unflattened(heat: np.ndarray, band: Band, height: int, width: int) -> np.ndarray:
    """A map of the flat band, laid back on a scan of that size. It is 0 outside the band."""
    depths = _centres(height)[:, None] - np.polyval(band.curve, _centres(width))
    wide = cv2.resize(heat.astype(np.float32), (width, len(heat)))
    return _sampled(wide, (depths - band.top) / (band.bottom - band.top))


def _sampled(image: np.ndarray, ys: np.ndarray) -> np.ndarray:
    """Each column of `image` at the heights `ys` (rows, columns), and 0 beyond its edges."""
    columns = np.broadcast_to(np.arange(ys.shape[1]), ys.shape).astype(np.float32, order="C")
    return cv2.remap(image, columns, (ys * len(image) - 0.5).astype(np.float32), cv2.INTER_LINEAR)


def _without_paper(small: np.ndarray) -> np.ndarray:
    """White that touches the frame turns black, with the blended pixels around it."""
    _, shapes = cv2.connectedComponents((small >= PAPER).view(np.uint8))
    at_frame = np.setdiff1d([shapes[0], shapes[-1]], 0)
    return small * (1 - cv2.dilate(np.isin(shapes, at_frame).view(np.uint8), np.ones((3, 3))))


def _resized(grey: np.ndarray, height: int, width: int) -> np.ndarray:
    return cv2.resize(grey, (width, height), interpolation=cv2.INTER_AREA)


def _centres(count: int) -> np.ndarray:
    return (np.arange(count) + 0.5) / count
