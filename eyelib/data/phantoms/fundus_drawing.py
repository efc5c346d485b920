"""Draw two overlapping photographs of one right eye: vessels, disc, macula and lesions.

Places are in photograph widths. The macula's view spans x from 0 to 1.
"""

import numpy as np
from PIL import Image, ImageDraw
from scipy.ndimage import gaussian_filter

SIZE = 256
SHIFT = 0.4375  # how far right the disc's view lies: a whole number of pixels
RADIUS = 0.47
DISC = np.array([0.87, 0.48])
EXUDATE, BLOOD = 0, 1
Lesion = tuple[int, float, float, float]  # kind, x, y and radius

# For each grade, groups of lesions: kind, fewest, most, and radius.
LESIONS_OF_GRADE = [
    [],
    [(BLOOD, 1, 2, 0.03)],
    [(BLOOD, 0, 2, 0.035), (EXUDATE, 1, 3, 0.05)],
    [(BLOOD, 4, 7, 0.04), (EXUDATE, 0, 2, 0.05)],
    [(BLOOD, 1, 1, 0.1), (BLOOD, 1, 4, 0.04), (EXUDATE, 0, 2, 0.05)],
]


def place_lesions(grade: int, random: np.random.Generator) -> list[Lesion]:
    """Lesions gather around one spot, so that in many eyes one view misses all of them."""
    focus = np.array([random.choice([0.3, 0.65, 1.2], p=[0.3, 0.25, 0.45]), 0.5])
    lesions: list[Lesion] = []
    for kind, fewest, most, typical in LESIONS_OF_GRADE[grade]:
        for _ in range(random.integers(fewest, most + 1)):
            radius = typical * random.uniform(0.8, 1.25)
            for _ in range(50):  # tries at a free place
                at = focus + random.normal(0, [0.11, 0.2])
                seen = min(np.hypot(*(at - [x, 0.5])) for x in (0.5, 0.5 + SHIFT))
                taken = [(*DISC, 0.08), *(lesion[1:] for lesion in lesions)]
                free = all(np.hypot(*(at - [x, y])) > r + radius for x, y, r in taken)
                if free and seen < RADIUS - radius:
                    lesions.append((kind, at[0], at[1], radius))
                    break
    return lesions


def draw_eye(lesions: list[Lesion], random: np.random.Generator) -> list[np.ndarray]:
    """The macula's view and the disc's, each uint8 (SIZE, SIZE, 3) on a black surround."""
    y, x = np.mgrid[:SIZE, : round((1 + SHIFT) * SIZE)] / SIZE
    mottle = gaussian_filter(random.normal(size=x.shape), 4)
    colour = np.array([0.78, 0.36, 0.17]) * random.uniform(0.85, 1.15, 3)
    shade = 1 + 0.5 * mottle - 0.4 * np.exp(-((np.hypot(x - 0.5, y - 0.5) / 0.09) ** 2))
    retina = colour * shade[..., None]

    def paint(cover: np.ndarray, paint_colour: np.ndarray) -> None:
        retina[:] += cover.clip(0, 1)[..., None] * (paint_colour - retina)

    paint((0.075 - np.hypot(x - DISC[0], y - DISC[1])) / 0.02, np.array([1, 0.85, 0.55]))
    paint(0.7 * _vessels(x.shape, random), colour * [0.62, 0.3, 0.4])
    for kind, at_x, at_y, radius in lesions:
        inside = (1 - np.hypot(x - at_x, y - at_y) / radius) * random.uniform(3, 5)
        grain = gaussian_filter(random.normal(size=x.shape), 1.2 if kind == EXUDATE else 2.5)
        if kind == EXUDATE:
            paint(inside.clip(0, 1) * (0.55 + 4 * grain), np.array([0.98, 0.88, 0.4]))
        else:
            paint((inside + 4 * grain * (inside > 0)).clip(0, 0.85), colour * [0.5, 0.2, 0.3])
    return [_photograph(retina[:, left:][:, :SIZE], random) for left in (0, round(SHIFT * SIZE))]


def _vessels(shape: tuple[int, ...], random: np.random.Generator) -> np.ndarray:
    """A tree of vessels from the disc, as cover between 0 and 1. It is drawn twice as large."""
    canvas = Image.new("L", (2 * shape[1], 2 * shape[0]))
    pen = ImageDraw.Draw(canvas)
    # Each is a start, a heading, a bend and a width. The first four arch around the macula.
    trunks = [(2.0, 0.06), (-2.0, -0.06), (1.7, 0.05), (-1.7, -0.05), (0.8, -0.02), (-0.8, 0.02)]
    branches = [(DISC, heading, bend, 7.0) for heading, bend in trunks]
    while branches:
        at, heading, bend, width = branches.pop()
        while width > 1.5:
            heading += bend + random.normal(0, 0.09)
            ahead = at + 0.022 * np.array([np.cos(heading), np.sin(heading)])
            pen.line((np.concatenate([at, ahead]) * 2 * SIZE).tolist(), 255, round(width))
            at, width = ahead, width * 0.96
            if random.random() < 0.08:
                branches.append((at, heading + random.choice([-0.8, 0.8]), 0, width * 0.6))
    return np.asarray(canvas.reduce(2)) / 255


def _photograph(retina: np.ndarray, random: np.random.Generator) -> np.ndarray:
    y, x = (np.mgrid[:SIZE, :SIZE] + 0.5) / SIZE - 0.5
    light = random.uniform(0.7, 1.1) * (1 - 1.3 * (x**2 + y**2) + random.normal(0, 0.2) * x)
    exposed = retina * light[..., None] + random.normal(0, 0.012, retina.shape)
    return (255 * exposed.clip(0, 1) * (np.hypot(x, y) < RADIUS)[..., None]).astype(np.uint8)
