"""The primer's pictures: an eye in section, and phantoms with their parts named."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Arc, Circle, Ellipse, Polygon, Rectangle

from eyelib import plots
from eyelib.data.phantoms.fundus_drawing import DISC, SIZE, draw_eye, place_lesions
from eyelib.data.phantoms.oct_drawing import draw_scan, lesion_mask
from eyelib.data.phantoms.oct_phantom import SCANNERS
from eyelib.data.public.grade_tables import GRADES
from eyelib.data.public.octdl import CLASSES

Point = tuple[float, float]
SCANNER, CLEAR_CASE = SCANNERS["scanner A"], 4  # a drawn patient whose disease is easy to see
MARKS = [("s", "hard exudate"), ("o", "haemorrhage or microaneurysm")]


def eye() -> None:
    """An eye from above, with light arriving from the left."""
    (ax,) = plots.panels("A sketch, not to scale", height=3.4)
    ax.set(xlim=(-2.6, 2.8), ylim=(-1.2, 1.2), aspect=1)
    ax.set_axis_off()
    nerve = [(0.85, -0.22), (1.5, -0.42), (1.45, -0.62), (0.8, -0.45)]
    ax.add_patch(Polygon(nerve, facecolor="#f3dfa2", edgecolor="0.3"))
    ax.add_patch(Circle((-0.68, 0), 0.48, facecolor="#e3f1fa", edgecolor="0.3"))
    ax.add_patch(Circle((0, 0), 1, facecolor="#f7f7f7", edgecolor="0.3"))
    ax.add_patch(Ellipse((-0.72, 0), 0.26, 0.66, facecolor="#cfe5f4", edgecolor="0.3"))
    for start, end, colour, width in [
        (-115, -26, "#c2571a", 4),
        (-15, 115, "#c2571a", 4),
        (-9, 9, "#4d2008", 7),
    ]:
        ax.add_patch(Arc((0, 0), 1.88, 1.88, theta1=start, theta2=end, color=colour, lw=width))
    for side in (-0.2, 0.2):
        ax.plot([-2.2, -0.72, 0.92], [side, side, 0], color="#0173b2", linewidth=1)
    ax.text(-2.2, 0, "light", color="#0173b2", va="center", fontsize=9)
    _name(ax, "lens", (-0.72, 0.28), (-1.6, 0.8))
    _name(ax, "vitreous, a clear gel", (-0.2, -0.5), (-1.8, -0.85))
    _name(ax, "retina", (0.6, 0.72), (1.7, 0.95))
    _name(ax, "macula, with the\nfovea at its centre", (0.96, 0.03), (2.1, 0.3))
    _name(ax, "optic disc, where\nthe nerve leaves", (0.9, -0.33), (2.1, -0.9))


def two_kinds_of_image() -> None:
    """A healthy eye as a fundus camera sees it, and as OCT does."""
    left, right = plots.panels("Drawn phantoms, 2 images", columns=2, height=3.1)
    left.imshow(draw_eye([], np.random.default_rng(1))[0])
    left.plot([0.32 * SIZE, 0.68 * SIZE], [SIZE / 2] * 2, "--", color="white")
    _name(left, "optic disc", tuple(DISC * SIZE), (222, 232))
    _name(left, "macula, and the\nline of the scan", (SIZE / 2, SIZE / 2 + 4), (66, 226))
    right.imshow(draw_scan("NO", CLEAR_CASE, 1, SCANNER), cmap="gray", vmin=0, vmax=255)
    _name(right, "vitreous", (60, 50), (60, 16))
    _name(right, "fovea", (172, 81), (172, 26))
    _name(right, "retina's layers", (300, 92), (315, 30))
    _name(right, "pigment epithelium", (140, 116), (120, 182))
    for ax, title in (
        (left, "Fundus photograph: from the front"),
        (right, "OCT: in cross-section"),
    ):
        ax.set_title(title)
        ax.set_axis_off()


def diseases() -> None:
    """One drawn patient with each of OCTDL's diseases, outlined."""
    names = [name for name in CLASSES if name != "NO"]
    axes = plots.panels(f"Drawn phantoms, {len(names)} images", 2, 3, height=5.9)
    for ax, name in zip(axes, names, strict=True):
        ax.imshow(draw_scan(name, CLEAR_CASE, 1, SCANNER), cmap="gray", vmin=0, vmax=255)
        ax.contour(lesion_mask(name, CLEAR_CASE, 1), [0.5], colors="cyan", linewidths=0.8)
        ax.set_title(f"{name}: {CLASSES[name]}", fontsize=9)
        ax.set_axis_off()


def grades() -> None:
    """A drawn eye of each grade of diabetic retinopathy, with each lesion marked."""
    *axes, key = plots.panels(f"Drawn phantoms, {len(GRADES)} images", 3, 2, height=5.6)
    for ax, (grade, name) in zip(axes, GRADES.items(), strict=True):
        lesions = place_lesions(int(grade), random := np.random.default_rng(3))
        ax.imshow(draw_eye(lesions, random)[0], extent=(0, 1, 1, 0))
        for kind, x, y, radius in lesions:
            r = radius + 0.012
            mark = Circle((x, y), r) if kind else Rectangle((x - r, y - r), 2 * r, 2 * r)
            ax.add_patch(mark).set(fill=False, edgecolor="cyan")
        ax.set_title(f"{grade}: {name}", fontsize=9)
    for marker, name in MARKS:
        key.plot([], [], marker, mfc="none", color="darkcyan", markersize=11, label=name)
    key.legend(loc="center", frameon=False, fontsize=8.5, labelspacing=1.5)
    for ax in (*axes, key):
        ax.set_axis_off()


def _name(ax: Axes, text: str, part: Point, at: Point) -> None:
    label = {"boxstyle": "round", "facecolor": "white", "edgecolor": "0.6"}
    line = {"arrowstyle": "->", "color": "#00b8d4", "linewidth": 1.4}
    ax.annotate(text, part, at, ha="center", va="center", fontsize=9, bbox=label, arrowprops=line)
