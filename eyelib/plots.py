"""The book's figures, in one style. Each takes a `caption` that names its data."""

import io
import math
from collections.abc import Callable, Sequence
from functools import wraps
from itertools import cycle, zip_longest
from textwrap import fill
from typing import ParamSpec, TypeVar

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, Normalize
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike
from PIL import Image

from eyelib.errors import EyelibError

WIDTH = 8.0  # inches: the width of the book's text
Picture = ArrayLike | Image.Image
Arguments = ParamSpec("Arguments")
Drawn = TypeVar("Drawn")
# Inferno's palest yellow would look like bare tissue.
HEAT = ListedColormap(plt.get_cmap("inferno")(np.linspace(0, 0.88, 256)))
showing_images = True  # a chapter turns this off for a user's own data


def shows_images(draw: Callable[Arguments, Drawn]) -> Callable[Arguments, Drawn | None]:
    """Mark a figure that shows images, so that it can be withheld."""

    @wraps(draw)
    def unless_withheld(*arguments: Arguments.args, **options: Arguments.kwargs) -> Drawn | None:
        if showing_images:
            return draw(*arguments, **options)
        print("Images are withheld, because this is your own data. `show_images` shows them.")
        return None

    return unless_withheld


def use_style() -> None:
    """A palette that colour-blind readers can tell apart. A `$` in a class name stays a `$`."""
    options = {"figure.dpi": 110, "figure.constrained_layout.use": True, "text.parse_math": False}
    sns.set_theme(style="whitegrid", palette="colorblind", font_scale=0.9, rc=options)


def panels(caption: str, columns: int = 1, rows: int = 1, height: float = 3.2) -> list[Axes]:
    """The axes of a new figure, with `caption` under them."""
    figure, axes = plt.subplots(rows, columns, figsize=(WIDTH, height), squeeze=False)
    figure.supxlabel(caption, x=0.995, ha="right", fontsize=8.5, color="0.35")
    return list(axes.flat)


@shows_images
def gallery(
    pictures: Sequence[Picture], titles: Sequence[str], caption: str, columns: int = 4
) -> None:
    """Pictures in their own proportions, in rows. Arrays have the shape (3, H, W)."""
    _picture_panels(pictures, titles, caption, columns)


@shows_images
def overlays(
    pictures: Sequence[Picture], maps: Sequence[ArrayLike], titles: Sequence[str], caption: str
) -> None:
    """Square pictures, each under a map of its own. A flat map is a square grid, row by row."""
    axes = _picture_panels(pictures, titles, caption, max(2, len(pictures)), grey=True)
    for ax, values in zip(axes, map(np.asarray, maps), strict=False):
        grid, extent = values.reshape(math.isqrt(values.size), -1), ax.images[0].get_extent()
        shades = ax.imshow(grid, extent=extent, cmap="viridis", alpha=0.55)
        ax.figure.colorbar(shades, shrink=0.7).ax.tick_params(labelsize=7)


@shows_images
def heat_maps(
    pictures: Sequence[Picture],
    maps: Sequence[np.ndarray | None],
    titles: Sequence[str],
    caption: str,
    outlines: Sequence[np.ndarray] = (),
    columns: int | None = None,
) -> list[Axes]:
    """Pictures in their own proportions, each under its map from 0 to 1, or bare for None.

    An eye's two views stand side by side. `outlines` are masks of true lesions.
    """
    for heat, title in zip(maps, titles, strict=True):
        if heat is not None and not np.ptp(heat) > 0:
            raise EyelibError(f"The map for '{title}' is constant or undefined: it shows nothing.")
    wide = any(a.shape[1] > 1.3 * a.shape[0] for a in map(_for_display, pictures))
    axes = _picture_panels(pictures, titles, caption, columns or (2 if wide else 4), True, 1.15)
    for ax, heat, outline in zip_longest(axes[: len(maps)], maps, outlines):
        extent = ax.images[0].get_extent()
        if heat is not None:
            ax.imshow(_tint(heat), extent=extent)
        if outline is not None and outline.any():
            mask = _side_by_side(outline)
            # The centres of its pixels
            x = np.linspace(extent[0], extent[1], 2 * mask.shape[1] + 1)[1::2]
            y = np.linspace(extent[3], extent[2], 2 * len(mask) + 1)[1::2]
            ax.contour(x, y, mask, [0.5], colors="cyan", linewidths=0.9)
    for ax, picture in zip(axes, map(np.asarray, pictures), strict=False):
        if picture.ndim == 4:
            ax.axvline(picture.shape[-1] - 0.5, color="white", linewidth=2)
    length = min(1, 2.5 / axes[0].figure.bbox.height * axes[0].figure.dpi)
    colours = ScalarMappable(Normalize(0, 1), HEAT)
    axes[0].figure.colorbar(colours, ax=axes, shrink=length, pad=0.02, label="relative heat")
    return axes


def heat_map_file(picture: Picture, heat: np.ndarray) -> bytes:
    """A PNG of the picture above the same under its map. It has none of the original's tags."""
    plain = Image.fromarray(_for_display(picture))
    tint = Image.fromarray(np.uint8(255 * _tint(heat))).resize(plain.size)
    tinted = Image.alpha_composite(plain.convert("L").convert("RGBA"), tint).convert("RGB")
    Image.fromarray(np.vstack([np.asarray(plain), np.asarray(tinted)])).save(
        encoded := io.BytesIO(), "PNG"
    )
    return encoded.getvalue()


def _tint(heat: np.ndarray) -> np.ndarray:
    tint = HEAT(flat := _side_by_side(heat))
    tint[..., 3] = 0.15 + 0.5 * flat  # cold parts stay clear, so the tissue can be read
    return tint


def reliability_diagram(curves: dict[str, pd.DataFrame], caption: str) -> None:
    """Accuracy against confidence. An honest model lies on the diagonal."""
    (ax,) = panels(caption, height=3.8)
    ax.plot([0, 1], [0, 1], ":", color="0.4", label="as sure as it is right")
    for (name, curve), style in zip(curves.items(), cycle(["o-", "s--"])):
        ax.plot(curve["confidence"], curve["accuracy"], style, label=name, clip_on=False)
    ax.set(xlabel="the answer's probability", ylabel="share right", xlim=(0, 1), ylim=(0, 1))
    ax.set_aspect(1)
    ax.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)


def intervals(tables: dict[str, pd.DataFrame], caption: str) -> None:
    """A panel for each quantity: each row's `mean` as a dot, on a line from `low` to `high`."""
    _interval_panels(tables, caption)


def gaps(tables: dict[str, pd.DataFrame], caption: str, one_scale: bool = False) -> None:
    """`intervals`, for differences. One that holds 0 is within noise, and its dot is hollow."""
    axes = _interval_panels(tables, caption)
    ends = [0, *(end for ax in axes for end in ax.get_xlim())]
    for ax, table in zip(axes, tables.values(), strict=True):
        ax.set_xlabel(ax.get_xlabel().partition("\n")[0])  # a corrected interval isn't 95% alone
        if one_scale:
            ax.set_xlim(min(ends), max(ends))
        ax.locator_params("x", nbins=8 // len(axes))  # signed labels are wide
        ax.axvline(0, color="0.3", linewidth=1, zorder=1)
        noise = table["mean"].where((table["low"] <= 0) & (table["high"] >= 0))
        dots = ax.plot(noise, range(len(table)), "o", color="C0", mfc="white", label="within noise")
    ax.figure.legend(handles=dots, loc="outside upper right", frameon=False)


def _interval_panels(tables: dict[str, pd.DataFrame], caption: str) -> list[Axes]:
    rows = len(next(iter(tables.values())))
    axes = panels(caption, len(tables), height=1.1 + 0.3 * rows)
    for ax, (quantity, table) in zip(axes, tables.items(), strict=True):
        ax.hlines(range(rows), table["low"], table["high"], linewidth=2)
        ax.plot(table["mean"], range(rows), "o")
        ax.set_yticks(range(rows), table.index if ax is axes[0] else [""] * rows)
        ax.set(xlabel=f"{quantity}\n(mean and 95% interval)", ylim=(rows - 0.5, -0.5))
    return axes


@shows_images
def box_gallery(
    pictures: Sequence[Picture],
    true: Sequence[ArrayLike],
    found: Sequence[ArrayLike] | None,
    titles: Sequence[str],
    caption: str,
    columns: int = 2,
) -> None:
    """Square pictures with their true boxes and, if given, those that a model found."""
    axes = _picture_panels(pictures, titles, caption, columns)
    legend = []
    for name, boxes, colour, line in [
        ("true", true, "cyan", "-"),
        ("found", found, "orange", "--"),
    ]:
        if boxes is None:
            continue
        legend.append(Rectangle((0, 0), 0, 0, fill=False, ec=colour, ls=line, label=name))
        for ax, own in zip(axes, boxes, strict=False):
            for left, top, right, bottom in np.asarray(own).reshape(-1, 4):
                where = (left, 1 - bottom), right - left, bottom - top
                ax.add_patch(
                    Rectangle(
                        *where, fill=False, ec=colour, ls=line, lw=1.3, transform=ax.transAxes
                    )
                )
    axes[0].legend(
        handles=legend, loc="upper left", fontsize=7, facecolor="black", labelcolor="white"
    )


def _picture_panels(
    pictures: Sequence[Picture],
    titles: Sequence[str],
    caption: str,
    columns: int,
    grey: bool = False,
    narrower: float = 1,  # to leave room for a colour bar
) -> list[Axes]:
    arrays = [_for_display(picture) for picture in pictures]
    rows = math.ceil(len(arrays) / columns)
    tallest = max(array.shape[0] / array.shape[1] for array in arrays)
    height = WIDTH / narrower / columns * min(tallest, 1)
    axes = panels(caption, columns, rows, rows * (height + 0.3) + 0.25)
    for ax in axes:
        ax.set_axis_off()
    for ax, array, title in zip(axes, arrays, titles, strict=False):
        ax.imshow(array.mean(axis=2) if grey else array, cmap="gray")
        ax.set_title(fill(title, 96 // columns), fontsize=9)
    return axes


@shows_images
def patch_grids(picture: Picture, patch_sizes: Sequence[int], caption: str) -> None:
    """One square image, ruled into each size of patch."""
    array = _for_display(picture)
    side = len(array)
    for ax, patch in zip(panels(caption, len(patch_sizes), height=4), patch_sizes, strict=True):
        ax.imshow(array, extent=(0, side, side, 0))
        for rule in (ax.hlines, ax.vlines):
            rule(range(patch, side, patch), 0, side, color="C1", linewidth=0.9)
        ax.set_title(f"{patch} px patches: {(side // patch) ** 2} tokens")
        ax.set_axis_off()


def bars(table: pd.DataFrame | pd.Series, quantity: str, caption: str, digits: int = 2) -> None:
    """A cluster of labelled bars for each row of `table`, with one bar for each column."""
    room = max(1, 90 // len(table))  # characters under one cluster
    table = pd.DataFrame(table).rename(lambda name: fill(str(name), room, break_long_words=False))
    (ax,) = panels(caption)
    table.plot.bar(ax=ax, rot=0, width=0.8, legend=False, xlabel="", ylabel=quantity)
    for cluster in ax.containers:
        ax.bar_label(cluster, fmt=f"%.{digits}f", fontsize=7.5, padding=1)  # type: ignore[arg-type]
    ax.grid(visible=False, axis="x")
    ax.margins(y=0.1)
    if table.shape[1] > 1:
        ax.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=4, frameon=False)


def lines(table: pd.DataFrame, quantity: str, caption: str) -> None:
    """One line for each column of `table`, against its index."""
    (ax,) = panels(caption)
    _draw_lines(ax, table, quantity)
    if table.shape[1] > 4:  # so long a legend would hide lines
        sns.move_legend(ax, "upper left", bbox_to_anchor=(1, 1), frameon=False)


def learning_curves(history: pd.DataFrame, caption: str) -> None:
    """A run's losses and validation scores, round by round."""
    table = history.set_index("round").rename(columns=lambda name: name.replace("_", " "))
    left, right = panels(caption, columns=2)
    _draw_lines(left, table[["training loss", "validation loss"]], "loss")
    _draw_lines(right, table[["validation accuracy", "validation macro f1"]], "score")


def loss_terms(history: pd.DataFrame, caption: str) -> None:
    """Each weighted term of paper 2's training loss, and the validation scores, by round."""
    table = history.set_index("round")
    terms = table.filter(like="training_").drop(columns="training_loss")
    scores = table.filter(["validation_kappa", "validation_accuracy"])
    for ax, part in zip(panels(caption, columns=2), (terms, scores), strict=True):
        quantity = "training loss" if part is terms else "validation score"
        _draw_lines(ax, part.rename(columns=lambda name: name.split("_")[1]), quantity)


def swarm_paths(points: np.ndarray, costs: np.ndarray, paths: np.ndarray, caption: str) -> None:
    """Particles' `paths` (steps, particles, 2) over a landscape of `costs` at `points` (n, 2)."""
    (ax,) = panels(caption, height=4.5)
    shades = ax.tricontourf(points[:, 0], points[:, 1], costs, 14, cmap="Blues")
    ax.figure.colorbar(shades, label="fitness")
    for path in paths.swapaxes(0, 1):
        ax.plot(*path.T, ".-", color="C3", linewidth=1, markersize=3, clip_on=False)
    ax.scatter(*paths[0].T, facecolor="white", edgecolor="C3", zorder=3, clip_on=False)
    ax.scatter(*paths[-1].T, color="C3", edgecolor="black", zorder=3, clip_on=False)
    ax.set(xlabel="the macula's weight", ylabel="the CNN's weight")


def count_map(counts: pd.DataFrame, caption: str) -> None:
    """A table of counts, such as a confusion matrix, shaded by each cell's share of its row."""
    (ax,) = panels(caption, height=1.3 + 0.4 * len(counts))
    shares = counts.div(counts.sum(axis=1).clip(lower=1), axis=0)
    bar = {"label": "share of the row"}
    sns.heatmap(shares, annot=counts, fmt="d", cmap="Blues", vmin=0, vmax=1, cbar_kws=bar, ax=ax)
    ax.tick_params(axis="y", rotation=0)


def dots(table: pd.DataFrame, x: str, y: str, hue: str, caption: str) -> None:
    """One dot for each row of a long table, so that the spread between runs shows."""
    (ax,) = panels(caption)
    sns.stripplot(table, x=x, y=y, hue=hue, dodge=True, jitter=False, size=8, alpha=0.65, ax=ax)
    ax.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=4, frameon=False)


def _draw_lines(ax: Axes, table: pd.DataFrame, quantity: str) -> None:
    sns.lineplot(table.rename_axis(columns=None), markers=len(table) <= 40, ax=ax)
    ax.set_ylabel(quantity)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))


def _for_display(picture: Picture) -> np.ndarray:
    array = np.asarray(picture)
    if isinstance(picture, Image.Image):
        return array
    return (np.concatenate(array, axis=-1) if array.ndim == 4 else array).transpose(1, 2, 0)


def _side_by_side(views: np.ndarray) -> np.ndarray:
    return np.concatenate(views, axis=-1) if views.ndim == 3 else views
