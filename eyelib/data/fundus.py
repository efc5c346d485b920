"""Find the round fundus in a photograph, remove all else, and even out its contrast."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

import cv2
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
STRAIGHT = 0.3  # of the fundus's width: no arc of its rim looks straight for so long
FEWEST_RIM_POINTS = 24
MOST_OUTSIDE = 0.03  # the share of the lit shape that an outline may leave out, such as text
BLUR = 0.5  # pixels; more would wipe out a microaneurysm
NEIGHBOURHOOD = 1 / 40  # of the width: larger than most lesions, smaller than a shadow
CROSS = cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3))
GREY, SPREAD = 128, 24  # the mean and the standard deviation that local contrast is given


class Outline(NamedTuple):
    """Where the fundus is, in the pixels (x, y) of a square of SEARCH_SIZE."""

    centre: np.ndarray
    radii: np.ndarray | None  # of its ellipse; None if too little of the rim shows to fit one
    cuts: np.ndarray  # the straight edges that cut the ellipse off
    hull: np.ndarray  # the lit shape's convex hull, which stands in for a missing ellipse


def isolate_fundus(photograph: Image.Image) -> tuple[Image.Image, Bounds]:
    """The photograph with all outside the fundus made black, and the fundus's bounds in it.

    An ellipse is fitted, and not a threshold's outline kept: text can touch the rim, and a
    shadow can hide part of it. A photograph with no black or white surround stays whole.
    """
    width, height = photograph.size
    small = _for_searching(photograph)
    if (surround := surround_colour(small)) is None:
        return photograph, (0, 0, width, height)
    contrast = _brightest(np.abs(small - surround))
    outline = _fit_outline(contrast > STANDS_OUT)
    bright = contrast > 3 * STANDS_OUT
    if outline.radii is None and bright.mean() > 0.1:  # a glow may have hidden one side of the rim
        clearer = _fit_outline(bright)
        outline = outline if clearer.radii is None else clearer
    mask = _draw(outline, photograph.size)
    isolated = Image.composite(photograph, Image.new("RGB", photograph.size), mask)
    return isolated, mask.getbbox() or (0, 0, width, height)


def cropped_fundus(photograph: Image.Image) -> Image.Image:
    """`isolate_fundus`, cropped to the fundus."""
    isolated, bounds = isolate_fundus(photograph)
    return isolated.crop(bounds)


def surround_of(photograph: Image.Image) -> Literal["blank", "coloured", "none"]:
    """Whether a photograph's corners are black or white, of one other colour, or retina."""
    small = _for_searching(photograph)
    if surround_colour(small) is not None:
        return "blank"
    corners, quarter = _corners(small), SEARCH_SIZE // 4
    colour, middle = np.median(corners, axis=0), small[quarter:-quarter, quarter:-quarter]
    even = (np.abs(corners - colour).max(axis=1) < STANDS_OUT / 2).mean() > 0.6
    apart = np.median(np.abs(middle - colour).max(axis=2)) > STANDS_OUT
    return "coloured" if even and apart else "none"


def surround_colour(small: np.ndarray) -> np.ndarray | None:
    """The black or white in the corners of a small RGB image (side, side, 3), if there is any."""
    corners = _corners(small)
    black, white = corners.max(axis=1) <= NEAR_BLACK, corners.min(axis=1) >= NEAR_WHITE
    blank = black if black.sum() >= white.sum() else white
    if blank.mean() > 0.5:
        return np.median(corners, axis=0)
    # The fundus may fill some corners, or most of each.
    return np.median(corners[blank], axis=0) if blank.sum() >= 4 else None


def enhance(fundus: Image.Image, how: Enhancement) -> Image.Image:
    """Even out the lighting of a fundus on black, taking no account of the black."""
    if how == "none":
        return fundus
    inside = _brightest(np.asarray(fundus)) > 0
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
    kept = cv2.erode(inside.view(np.uint8), CROSS, iterations=3).view(bool)[..., None]
    contrast = (np.asarray(fundus) - around) * kept
    deviation = np.sqrt(np.square(contrast).sum() / max(1, 3 * kept.sum()))
    scaled = GREY + SPREAD * contrast / max(deviation, 1)
    return Image.fromarray(scaled.clip(0, 255).astype(np.uint8))


def _brightest(image: np.ndarray) -> np.ndarray:
    """The largest of each pixel's three channels. `max(axis=2)` takes ten times as long."""
    return np.maximum(np.maximum(image[..., 0], image[..., 1]), image[..., 2])


def _for_searching(photograph: Image.Image) -> np.ndarray:
    return np.asarray(photograph.resize((SEARCH_SIZE,) * 2, Image.Resampling.BOX), dtype=float)


def _corners(small: np.ndarray) -> np.ndarray:
    ends = [0, 1, 2, -3, -2, -1]
    return small[np.ix_(ends, ends)].reshape(-1, 3)


def _fit_outline(lit: np.ndarray) -> Outline:
    """The outline of the largest shape in a mask (SEARCH_SIZE, SEARCH_SIZE)."""
    shapes, count = ndimage.label(ndimage.binary_opening(lit, iterations=3))  # erases lettering
    if not count:
        raise ValueError("it is blank, with no fundus in it")
    shape = ndimage.binary_fill_holes(shapes == np.bincount(shapes[shapes > 0]).argmax())
    points = np.argwhere(shape)[:, ::-1] + 0.5
    low, high = points.min(axis=0), points.max(axis=0)
    # Where the frame or the camera cuts the fundus off, its edge is no part of the rim.
    edge = np.argwhere(shape & ~ndimage.binary_erosion(shape, border_value=1))[:, ::-1] + 0.5
    edge = edge[((edge > 4) & (edge < SEARCH_SIZE - 4)).all(axis=1)]
    cuts = _straight_edges(edge, points, STRAIGHT * (high - low).max())
    rim = edge[(edge @ cuts[:, :2].T < cuts[:, 2] - 1.5).all(axis=1)]
    hull = cv2.convexHull(points.astype(np.float32))[:, 0]
    unfitted = Outline((low + high) / 2, None, cuts, hull)
    if len(rim) < FEWEST_RIM_POINTS:
        return unfitted

    def misses(ellipse: np.ndarray, places: np.ndarray = rim) -> np.ndarray:
        return (np.linalg.norm((places - ellipse[:2]) / ellipse[2:], axis=1) - 1) * SEARCH_SIZE / 2

    guess = np.concatenate([(low + high) / 2, (high - low) / 2])
    fitted = least_squares(misses, guess, loss="cauchy", f_scale=0.5, ftol=1e-3).x
    if np.abs(fitted).max() > SEARCH_SIZE or (misses(fitted, points) > 0).mean() > MOST_OUTSIDE:
        return unfitted
    centre, radii = fitted[:2], np.abs(fitted[2:])
    return Outline(centre, radii, np.vstack([cuts, *_short_cuts(points, centre, radii)]), hull)


def _short_cuts(shape: np.ndarray, centre: np.ndarray, radii: np.ndarray) -> Iterator[np.ndarray]:
    """Level or upright lines where a shape ends abruptly, short of its ellipse and of the frame."""
    for normal in np.array([[1, 0], [-1, 0], [0, 1], [0, -1]]):
        places, widths = np.unique(shape @ normal, return_counts=True)
        drops = widths - np.append(widths[1:], 0)
        last = drops.argmax()
        abrupt = drops[last] > FEWEST_RIM_POINTS and widths[last + 1 :].sum() < MOST_OUTSIDE * len(
            shape
        )
        inside = 1 < abs(places[last]) < SEARCH_SIZE - 1
        if abrupt and inside and centre @ normal + radii @ np.abs(normal) > places[last] + 2:
            yield np.append(normal, places[last])


def _straight_edges(edge: np.ndarray, shape: np.ndarray, shortest: float) -> np.ndarray:
    """Lines (n, 3) through `shortest` or more of the `edge` points (x, y) of a `shape`.

    A row (a, b, c) is the line ax + by = c, and the shape lies where ax + by is less than c.
    """
    drawn = np.zeros((SEARCH_SIZE, SEARCH_SIZE), np.uint8)
    drawn[tuple(edge.astype(int).T[::-1])] = 1
    found, cuts = cv2.HoughLines(drawn, 1, np.pi / 180, int(shortest)), []
    for distance, angle in [] if found is None else found.reshape(-1, 2):  # the longest first
        normal = np.array([np.cos(angle), np.sin(angle)])
        offset = distance + normal.sum() / 2  # OpenCV measures from the first pixel's centre
        if (on_it := np.abs(edge @ normal - offset) <= 1.5).sum() >= shortest:
            edge, side = edge[~on_it], np.sign(offset - shape.mean(axis=0) @ normal)
            if (side * (shape @ normal - offset) > 1.5).mean() < MOST_OUTSIDE:
                cuts.append(side * np.append(normal, offset))
    return np.reshape(cuts, (-1, 3))


def _draw(outline: Outline, size: tuple[int, int]) -> Image.Image:
    """An outline as a mask of the photograph's `size`."""
    centre, radii, cuts, hull = outline
    scale, mask = np.array(size) / SEARCH_SIZE, Image.new("1", size)
    pen = ImageDraw.Draw(mask)
    if radii is None:
        framed = (hull < 1) | (hull > SEARCH_SIZE - 1)  # nothing is blended at the frame
        corners = np.where(framed, SEARCH_SIZE * (hull > 1), hull + RIM / 2 * (centre - hull))
        pen.polygon((corners * scale).ravel().tolist(), fill=1)
    else:
        # A fundus that is small in its frame is measured coarsely, and comes out small already.
        kept = 1 - RIM * min(1, radii.max() / (0.4 * SEARCH_SIZE))
        corners = np.concatenate([(centre + way * radii * kept) * scale for way in (-1, 1)])
        pen.ellipse(corners.tolist(), fill=1)
    for a, b, c in cuts:  # the outline may reach into the padding beyond, where text may be
        start = (c + 0.5) * np.array([a, b])
        along, beyond = 2 * SEARCH_SIZE * np.array([[-b, a], [a, b]])
        corners = start + np.array([along, along + beyond, beyond - along, -along])
        pen.polygon((corners * scale).ravel().tolist(), fill=0)
    return mask
