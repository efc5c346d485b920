"""Find the round fundus in a photograph, remove all else, and even out its contrast."""

from typing import Literal

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageOps
from scipy import ndimage
from scipy.optimize import least_squares

Bounds = tuple[int, int, int, int]  # left, top, right and bottom, in pixels
Enhancement = Literal["local", "equalise", "none"]
SEARCH_SIZE = 128
NEAR_BLACK, NEAR_WHITE = 40, 215
STANDS_OUT = 8  # grey levels from the surround; the rim of a dark photograph is barely brighter
RIM = 0.02  # the share of the radius that goes too, because it is blended with the surround
BLUR = 0.5  # pixels; more would wipe out a microaneurysm
NEIGHBOURHOOD = 1 / 40  # of the width: larger than most lesions, smaller than a shadow
GREY, SPREAD = 128, 24  # the mean and the standard deviation that local contrast is given


def isolate_fundus(photograph: Image.Image) -> tuple[Image.Image, Bounds]:
    """The photograph with all outside the fundus made black, and the fundus's bounds in it.

    An ellipse is fitted, and not a threshold's outline kept: text can touch the rim, and a
    shadow can hide part of it. A photograph with no black or white surround stays whole.
    """
    width, height = photograph.size
    small = np.asarray(photograph.resize((SEARCH_SIZE,) * 2, Image.Resampling.BOX), dtype=float)
    ends = [0, 1, 2, -3, -2, -1]
    surround = np.median(small[np.ix_(ends, ends)], axis=(0, 1))
    if surround.max() > NEAR_BLACK and surround.min() < NEAR_WHITE:
        return photograph, (0, 0, width, height)
    contrast = np.abs(small - surround).max(axis=2)
    centre, radii, ran_away = _fit_ellipse(contrast > STANDS_OUT)
    if ran_away:  # a glow in the surround has hidden one side of the rim
        centre, radii, _ = _fit_ellipse(contrast > 3 * STANDS_OUT)
    scale = np.array(photograph.size) / SEARCH_SIZE
    corners = np.concatenate([(centre + way * radii * (1 - RIM)) * scale for way in (-1, 1)])
    mask = Image.new("1", photograph.size)
    ImageDraw.Draw(mask).ellipse(corners.tolist(), fill=1)
    isolated = Image.composite(photograph, Image.new("RGB", photograph.size), mask)
    return isolated, mask.getbbox() or (0, 0, width, height)


def looks_like_a_fundus(thumbnail: np.ndarray) -> bool:
    """Whether a uint8 image (3, side, side) is reddish in the middle and blank in its corners."""
    quarter = thumbnail.shape[-1] // 4
    red, _, blue = thumbnail[:, quarter:-quarter, quarter:-quarter].mean(axis=(1, 2))
    corners = np.median(thumbnail[:, [0, 0, -1, -1], [0, -1, 0, -1]], axis=1)
    blank = corners.max() <= NEAR_BLACK or corners.min() >= NEAR_WHITE
    return bool(blank and red - blue > 2 * STANDS_OUT)


def enhance(fundus: Image.Image, how: Enhancement) -> Image.Image:
    """Even out the lighting of a fundus on black, taking no account of the black."""
    if how == "none":
        return fundus
    inside = np.asarray(fundus).max(axis=2) > 0
    return _local_contrast(fundus, inside) if how == "local" else _equalise(fundus, inside)


def _equalise(fundus: Image.Image, inside: np.ndarray) -> Image.Image:
    """Paper 2's way: a slight Gaussian blur, then each channel's histogram made flat."""
    mask = Image.fromarray(inside)
    equalised = ImageOps.equalize(fundus.filter(ImageFilter.GaussianBlur(BLUR)), mask)
    return Image.composite(equalised, fundus, mask)


def _local_contrast(fundus: Image.Image, inside: np.ndarray) -> Image.Image:
    """How each pixel differs from its neighbourhood. The surround, with no contrast, is grey."""
    blur = ImageFilter.GaussianBlur(NEIGHBOURHOOD * fundus.width)
    covered = np.asarray(Image.fromarray(inside).convert("L").filter(blur), np.float32) / 255
    around = np.asarray(fundus.filter(blur)) / covered.clip(0.01)[..., None]
    # Resizing darkens the outermost pixels, which would show as a ring.
    kept = ndimage.binary_erosion(inside, iterations=3, border_value=1)[..., None]
    contrast = (np.asarray(fundus) - around) * kept
    deviation = np.sqrt(np.square(contrast).sum() / max(1, 3 * kept.sum()))
    scaled = GREY + SPREAD * contrast / max(deviation, 1)
    return Image.fromarray(scaled.clip(0, 255).astype(np.uint8))


def _fit_ellipse(lit: np.ndarray) -> tuple[np.ndarray, np.ndarray, bool]:
    """The centre and radii (x, y) of the largest lit shape, and whether the fit ran away.

    If it did, the ellipse is the one inside the shape's bounds.
    """
    shapes, count = ndimage.label(ndimage.binary_opening(lit, iterations=3))  # erases lettering
    if not count:
        raise ValueError("it is blank, with no fundus in it")
    shape = ndimage.binary_fill_holes(shapes == np.bincount(shapes[shapes > 0]).argmax())
    points = np.argwhere(shape)[:, ::-1] + 0.5
    low, high = points.min(axis=0), points.max(axis=0)
    # Where the frame cuts the fundus off, its edge is no part of the rim.
    rim = np.argwhere(shape & ~ndimage.binary_erosion(shape, border_value=1))[:, ::-1] + 0.5
    rim = rim[((rim > 4) & (rim < SEARCH_SIZE - 4)).all(axis=1)]

    def misses(ellipse: np.ndarray) -> np.ndarray:
        return (np.linalg.norm((rim - ellipse[:2]) / ellipse[2:], axis=1) - 1) * SEARCH_SIZE / 2

    guess = np.concatenate([(low + high) / 2, (high - low) / 2])
    fitted = least_squares(misses, guess, loss="cauchy", f_scale=0.5, ftol=1e-3).x
    ran_away = bool(np.abs(fitted).max() > SEARCH_SIZE)
    ellipse = guess if ran_away else fitted
    return ellipse[:2], np.abs(ellipse[2:]), ran_away
