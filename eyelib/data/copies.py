"""Find images that show one picture, though it was saved again, mirrored, turned or cropped.

Comparing every pair closely would take hours. So a coarse sketch of each image picks a few
candidates, and only those are lined up with it and compared in fine detail.
"""

import math
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image
from scipy import sparse
from tqdm.auto import tqdm

from eyelib.threads import in_threads

SIDE, SKETCH_SIDE = 128, 32
SKETCH_LENGTH = 96  # principal components
FEWEST_SKETCHES = 200  # to find them from
CANDIDATES = 2  # for each image, in each pass
ROWS_PER_BLOCK = 128
# Once lined up, strangers' fine detail stays under this correlation, in OCT and fundus alike.
SAME_PICTURE = 0.65
LINED_UP, WORTH_REFINING = 0.7, 0.45  # to go on: the correlation of shapes, and then of grain
LEAST_OVERLAP = 0.1  # of the image
# Strangers on one printed page agree in its print, and clash where the scan is. Copies never clash.
MOST_CLASHING = 0.025  # of the image
INVERSE = cv2.WARP_INVERSE_MAP
ECC_STEPS = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 6, 3e-3)


class Pose(NamedTuple):
    """A turn, then a crop to `width` and `height` around (`x`, `y`), as shares of the image."""

    degrees: float = 0
    width: float = 1
    height: float = 1
    x: float = 0
    y: float = 0
    mirror: int = 1  # -1 swaps left and right
    quarter_turns: int = 0


class Digest(NamedTuple):
    """What comparisons need of one image, worked out once."""

    grey: np.ndarray  # uint8 (SIDE, SIDE)
    relief: np.ndarray  # its shapes, at SKETCH_SIDE
    pictured: np.ndarray  # a mask at that size
    grain: np.ndarray  # at half of SIDE


_SLIGHT = [
    *(Pose(degrees) for degrees in (0, -2.5, 2.5, -5, 5, -8.5, 8.5, -12, 12, -16, 16)),
    *(Pose(way * 3, 0.97, 0.9) for way in (-1, 1)),  # these undo a turn into a larger frame
    *(Pose(way * 5.5, 0.95, 0.8) for way in (-1, 1)),
    *(Pose(0, side, side) for side in (0.91, 0.82)),
    *(Pose(0, 0.92, 0.92, x, y) for x in (-0.04, 0.04) for y in (-0.04, 0.04)),
    *(Pose(width=0.9, x=x) for x in (-0.05, 0.05)),
    *(Pose(height=0.9, y=y) for y in (-0.05, 0.05)),
    *(Pose(quarter_turns=turns) for turns in (1, 2, 3)),
]
POSES = [pose._replace(mirror=mirror) for pose in _SLIGHT for mirror in (1, -1)]


def for_comparing(image: Image.Image) -> tuple[np.ndarray, float]:
    """An image as `copy_pairs` takes it, and its aspect. Of a printed page, only its pictures.

    Plain bars along its sides go too.
    """
    grey = image.convert("L")
    # Without blending, paper stays exactly one shade, and a scan's dark noise doesn't.
    page = np.asarray(grey.resize((2 * SIDE,) * 2, Image.Resampling.NEAREST))
    if (pictures := _pictures_on(page)) is not None:
        mask = Image.fromarray(pictures).resize(grey.size, Image.Resampling.NEAREST)
        grey = Image.composite(grey, Image.new("L", grey.size), mask).crop(mask.getbbox())
    elif any(bars := [_bar(side) for side in (page.T, page, page.T[::-1], page[::-1])]):
        grey = grey.crop(tuple(np.abs(np.array([0, 0, 1, 1]) - bars) * (grey.size * 2)))
    return np.asarray(grey.resize((SIDE, SIDE), Image.Resampling.BICUBIC)), grey.width / grey.height


def copy_pairs(greys: np.ndarray, aspects: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Pairs (n, 2) among `rows` that show one picture: enough to link each set of copies.

    `greys` is uint8 (images, SIDE, SIDE), and `aspects` holds each image's width over its height.
    """
    digests, aspects = (
        list(in_threads(lambda row: _digest(greys[row]), rows, "Sketching")),
        aspects[rows],
    )
    sketches = _sketches([one.relief for one in digests], aspects)

    def same(candidate: np.ndarray) -> bool:
        first, second, pose = candidate
        return same_picture(digests[first], digests[second], _matrix(POSES[pose], aspects[first]))

    pairs, asking = np.empty((0, 2), int), np.arange(len(rows))
    while len(asking):  # an image whose candidates were all copies asks again
        candidates = _candidates(sketches, asking, linked(len(rows), pairs))
        found = candidates[np.fromiter(in_threads(same, candidates, "Comparing"), bool), :2]
        pairs = np.concatenate([pairs, found])
        asking = np.flatnonzero(np.bincount(found[:, 0]) == CANDIDATES)
    return np.unique(np.sort(rows[pairs], axis=1), axis=0)


def linked(count: int, pairs: np.ndarray) -> np.ndarray:
    """A number for each of `count` items, shared by those that a chain of `pairs` (n, 2) links."""
    links = sparse.coo_array((np.ones(len(pairs)), tuple(pairs.T)), shape=(count, count))
    return sparse.csgraph.connected_components(links, directed=False)[1].astype(np.int64)


def chained(codes: np.ndarray) -> np.ndarray:
    """Pairs (n, 2) that tie each item to the first with the same code. Codes run from 0."""
    pairs = np.column_stack([np.unique(codes, return_index=True)[1][codes], np.arange(len(codes))])
    return pairs[pairs[:, 0] != pairs[:, 1]]


def grain(grey: np.ndarray) -> np.ndarray:
    """What a median filter takes from a float32 image, limited so that no bright edge dominates."""
    return np.tanh((grey - cv2.medianBlur(grey, 5)) / 4)


def same_picture(first: Digest, second: Digest, guess: np.ndarray) -> bool:
    """Whether two images have the same grain, once they are lined up.

    `guess` (2, 3) takes a place in the second's sketch to about the same place in the first's.
    """
    matrix = _lined_up(first.relief, second.relief, first.pictured, guess)
    if matrix is None:
        return False
    # Nearly all strangers fail this rough test, which costs a fifth of the close one.
    matrix, side = _enlarged(matrix, 2), SIDE // 2
    roughly = cv2.warpAffine(
        first.grain.astype(np.int16), matrix, (side, side), flags=INVERSE | cv2.INTER_LINEAR
    )
    if _correlation(roughly, second.grain) < WORTH_REFINING:
        return False
    reliefs = _relief(first.grey, side), _relief(second.grey, side)
    if (matrix := _lined_up(*reliefs, _pictured(first.grey)[::2, ::2], matrix)) is None:
        return False
    flags = INVERSE | cv2.INTER_CUBIC
    moved = cv2.warpAffine(first.grey, _enlarged(matrix, 2), (SIDE, SIDE), flags=flags)
    both = _shrunk(_pictured(moved) & _pictured(second.grey), side)
    one, other = (grain(_shrunk(image, side)) * both for image in (moved, second.grey))
    alike = _correlation(one, other) >= SAME_PICTURE and both.mean() >= LEAST_OVERLAP
    return bool(alike) and _clashing(one, other) <= MOST_CLASHING


def _digest(grey: np.ndarray) -> Digest:
    pictured = _pictured(grey)
    levels = 127 * grain(_shrunk(grey, SIDE // 2)) * pictured[::2, ::2]
    return Digest(
        grey, _relief(grey, SKETCH_SIDE), pictured[::4, ::4].copy(), levels.astype(np.int8)
    )


def _lined_up(
    first: np.ndarray, second: np.ndarray, pictured: np.ndarray, guess: np.ndarray
) -> np.ndarray | None:
    """The affine map near `guess` that fits one relief to another, or None if none fits."""
    try:
        fit, matrix = cv2.findTransformECC(
            second, first, guess, cv2.MOTION_AFFINE, ECC_STEPS, pictured, 1
        )
    except cv2.error:  # how OpenCV says that its search has failed
        return None
    return matrix if fit >= LINED_UP else None


def _correlation(one: np.ndarray, other: np.ndarray) -> float:
    one, other = one.astype(np.float32), other.astype(np.float32)
    return float(np.vdot(one, other) / (np.linalg.norm(one) * np.linalg.norm(other) + 1e-9))


def _pictures_on(page: np.ndarray) -> np.ndarray | None:
    """A mask of the pictures that stand on a page of one shade. None if it is no such page."""
    shades, side = np.bincount(page[::2, ::2].ravel()), len(page)
    if shades.max() < 0.2 * shades.sum():
        return None
    inked = (np.abs(page.astype(np.int16) - shades.argmax()) > 2).view(np.uint8)
    solid = cv2.morphologyEx(inked, cv2.MORPH_OPEN, np.ones((7, 7), np.uint8))  # erases the print
    _, shapes, sizes, _ = cv2.connectedComponentsWithStats(solid)
    extents, areas = sizes[1:, 2:4].max(axis=1), sizes[1:, 4]
    large = areas > max(areas.max(initial=0) / 4, side**2 / 200)
    if not large.any() or extents[large].max() > 0.95 * side:  # a bare scan runs from edge to edge
        return None
    kept = np.isin(shapes, 1 + np.flatnonzero(large)).view(np.uint8)
    return cv2.morphologyEx(kept, cv2.MORPH_CLOSE, np.ones((15, 15), np.uint8)).astype(bool)


def _bar(page: np.ndarray) -> float:
    """The share of the height that a plain bar at the top takes, as padding or a shift leaves."""
    if np.ptp(page[0]) > 4:
        return 0
    inked = (np.abs(page[: len(page) // 2].astype(np.int16) - page[0, 0]) > 4).mean(axis=1)
    ends = int(np.argmax(inked > 0.5))
    # A retina under a black vitreous begins gradually, and a picture all at once.
    return ends / len(page) if ends > 3 and inked[: ends - 3].max() < 0.02 else 0


def _clashing(one: np.ndarray, other: np.ndarray) -> float:
    """The share of the image in which both grains are strong, and yet unrelated."""
    own, others, shared = (cv2.blur(part, (7, 7)) for part in (one**2, other**2, one * other))
    strong = np.minimum(own, others) > 0.2
    unrelated = shared < 0.3 * np.sqrt(np.abs(own * others))
    return float((strong & unrelated).mean())


def _sketches(reliefs: list[np.ndarray], aspects: np.ndarray) -> np.ndarray:
    """Unit vectors (images, poses, SKETCH_LENGTH), whose dot products compare coarse shapes."""
    # The edge of a turned or cropped copy shows something else, so it fades out.
    fade = (4 * (0.95 - np.abs(np.linspace(-1, 1, SKETCH_SIDE, dtype=np.float32)))).clip(0, 1)
    window = np.outer(fade, fade).ravel()
    sample = np.stack(reliefs[:: 1 + len(reliefs) // 2000])
    # A few images span too few shapes to tell poses apart, so shifted ones make up the number.
    shifts = [(step % 7, step // 7) for step in range(math.ceil(FEWEST_SKETCHES / len(sample)))]
    sample = np.concatenate([np.roll(sample, shift, axis=(1, 2)) for shift in shifts])
    _, strengths, axes = np.linalg.svd(
        sample.reshape(len(sample), -1) * window, full_matrices=False
    )
    # Shapes that all the images share count for less.
    strengths = strengths[:SKETCH_LENGTH] + 0.02 * strengths[0] + 1e-6
    basis = window[:, None] * axes[:SKETCH_LENGTH].T / np.sqrt(strengths)
    sketches = np.empty((len(reliefs), len(POSES), SKETCH_LENGTH), np.float16)
    rounded = np.exp(np.log(aspects).round(1))  # so that many images share each pose's matrix
    for aspect in np.unique(rounded):
        alike = np.flatnonzero(rounded == aspect)
        flat = np.stack([reliefs[row].ravel() for row in alike])
        for number, pose in enumerate(POSES):
            posed = _resampling(_matrix(pose, aspect)).T @ basis
            sketch = flat @ posed
            sketches[alike, number] = sketch / (
                np.linalg.norm(sketch, axis=1, keepdims=True) + 1e-9
            )
    return sketches


def _resampling(matrix: np.ndarray) -> sparse.csr_array:
    """Bilinear resampling by `matrix`, as a linear map of a flattened sketch."""
    count, last = SKETCH_SIDE**2, SKETCH_SIDE - 1
    y, x = np.divmod(np.arange(count), SKETCH_SIDE)
    source = (matrix @ np.stack([x, y, np.ones(count)])).clip(0, last - 1e-4)
    near = source.astype(int)[:, None] + np.array([[0, 1, 0, 1], [0, 0, 1, 1]])[..., None]
    weights = (1 - np.abs(near - source[:, None])).prod(axis=0).astype(np.float32)
    places = np.tile(np.arange(count), 4), (near[1] * SKETCH_SIDE + near[0]).ravel()
    return sparse.csr_array((weights.ravel(), places), shape=(count, count))


def _candidates(sketches: np.ndarray, asking: np.ndarray, sets: np.ndarray) -> np.ndarray:
    """Rows of (an asking image, one of the likest outside its set, the pose that makes it so)."""
    found, plain = [], np.ascontiguousarray(sketches[:, 0].T, np.float32)
    blocks = np.split(asking, range(ROWS_PER_BLOCK, len(asking), ROWS_PER_BLOCK))
    for block in tqdm(blocks, "Looking for copies", leave=False, delay=2):
        own = sketches[block].astype(np.float32)
        likeness = own[:, 0] @ plain
        posed = np.empty_like(likeness)
        for pose in range(1, len(POSES)):
            np.maximum(likeness, np.matmul(own[:, pose], plain, out=posed), out=likeness)
        likeness[sets[block, None] == sets] = -np.inf
        for _ in range(CANDIDATES):
            at = np.arange(len(block)), likeness.argmax(axis=1)
            poses = np.einsum("bpl,lb->bp", own, plain[:, at[1]]).argmax(axis=1)
            found.append(np.column_stack([block, at[1], poses])[likeness[at] > 0.4])
            likeness[at] = -np.inf
    return np.concatenate(found)


def _matrix(pose: Pose, aspect: float) -> np.ndarray:
    """For each place in a posed sketch, where it lies in the plain one."""
    cos, sin = np.cos(np.radians(pose.degrees)), np.sin(np.radians(pose.degrees))
    turn = np.array([[cos * pose.width, sin / aspect], [-sin * aspect, cos * pose.height]])
    quarters = np.linalg.matrix_power([[0, 1], [-1, 0]], pose.quarter_turns)
    linear, middle = turn @ quarters * [pose.mirror, 1], np.full(2, (SKETCH_SIDE - 1) / 2)
    shift = middle - linear @ middle + SKETCH_SIDE * np.array([pose.x, pose.y])
    return np.column_stack([linear, shift]).astype(np.float32)


def _enlarged(matrix: np.ndarray, times: int) -> np.ndarray:
    """The same map, between images that are `times` as large."""
    larger = matrix.copy()
    larger[:, 2] = times * matrix[:, 2] + (times - 1) / 2 * (1 - matrix[:, :2].sum(axis=1))
    return larger


def _relief(image: np.ndarray, side: int) -> np.ndarray:
    """An image's shapes at a small size, whatever its lighting and contrast."""
    # Weighting by what is lit keeps the edge of a black surround from standing out as a shape.
    both = cv2.merge([_shrunk(image, side), _shrunk(image > 1, side)])
    near, far = (cv2.GaussianBlur(both, (0, 0), spread) for spread in (0.8, 2.5))
    band = near[..., 0] - far[..., 0] * near[..., 1] / (far[..., 1] + 1e-3)
    middle = slice(side // 5, -side // 5)
    return np.tanh(band / (1.5 * np.abs(band[middle, middle]).mean() + 1e-3))


def _pictured(image: np.ndarray) -> np.ndarray:
    """1 away from the black of a surround and the white of paper, whose edges strangers share."""
    blank = cv2.erode(((image < 2) | (image > 250)).view(np.uint8), np.ones((2, 2), np.uint8))
    return 1 - cv2.dilate(blank, np.ones((6, 6), np.uint8))


def _shrunk(image: np.ndarray, side: int) -> np.ndarray:
    return cv2.resize(image.astype(np.float32), (side, side), interpolation=cv2.INTER_AREA)
