"""An eye's two views as a model gets them: cut out, enhanced, cached, and with their boxes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from PIL import Image

from eyelib.data.boxes import EDGES, into_window
from eyelib.data.framing import Framing
from eyelib.data.fundus import Bounds, Enhancement, isolate_fundus
from eyelib.data.images import decode_all, decoding_key, open_image
from eyelib.data.manifest import Manifest
from eyelib.errors import EyelibError

DISC_TO_MACULA = 0.42  # in photograph heights, for IDRiD's camera
Cut = tuple[Image.Image, np.ndarray]  # a view in its own colours, and its window


@dataclass(frozen=True)
class Lesions:
    """The true boxes (n, 4) in one view, and the kind (n,) of each."""

    boxes: np.ndarray
    kinds: np.ndarray


@dataclass(frozen=True)
class Views:
    """Both views of every eye, the macula's first."""

    images: np.ndarray  # uint8 (eyes, 2, 3, size, size)
    windows: np.ndarray  # (eyes, 2, 4): where each view lies, as shares of the macula photograph
    lesions: list[list[Lesions | None]]  # by eye and view; None where nobody annotated the eye
    owner: str = ""  # of what is cached from them


def load_views(
    manifest: Manifest, size: int, how: Enhancement, first: str = "macula", draft: int = 0
) -> Views:
    """Prepare every view once, and keep the result in the cache.

    A model of one view reads the `first`: the macula's, the disc's, or a `whole` photograph.
    `draft` is `open_image`'s.
    """
    if first == "disc":
        views = load_views(manifest, size, how, draft=draft)
        lesions = [eye[::-1] for eye in views.lesions]
        return Views(views.images[:, ::-1], views.windows[:, ::-1], lesions, views.owner)
    if first == "whole":
        if "disc_x" not in manifest.table:
            raise EyelibError(f"{manifest.name} isn't cropped, so `single_view` can't be 'whole'.")
        manifest = replace(manifest, table=manifest.table.assign(disc_x=np.nan))
    each = np.dtype([("images", np.uint8, (2, 3, size, size)), ("windows", float, (2, 4))])
    places = manifest.table.filter([*manifest.views, "disc_x", "disc_y", "disc_shift"])
    key = decoding_key(manifest, prepare_eye, size, how, draft, places.to_csv(index=False))

    def decode(row: int) -> np.ndarray:
        return np.array(prepare_eye(manifest, row, size, how, draft), each)

    eyes = decode_all(manifest, key, each, decode)
    windows = np.array(eyes["windows"])
    lesions = [
        [
            _lesions(manifest, row, window) if view in placed_views(manifest, row) else None
            for view, window in enumerate(windows[row])
        ]
        for row in range(len(manifest))
    ]
    return Views(eyes["images"], windows, lesions, manifest.owner)


def prepare_eye(
    manifest: Manifest, row: int, size: int, how: Enhancement, draft: int = 0
) -> tuple[np.ndarray, np.ndarray]:
    """One eye's views as uint8 (2, 3, size, size), and their windows (2, 4)."""
    cut = cut_views(manifest.table.iloc[row], _isolated(manifest, row, draft))
    return framed_views(cut, size, how)


def framed_views(cut: Sequence[Cut], size: int, how: Enhancement) -> tuple[np.ndarray, np.ndarray]:
    """`prepare_eye`, from the eye's `cut_views`."""
    (macula, disc), windows = zip(*cut, strict=True)
    framing = Framing(size, size, enhance=how)
    first = framing.apply(macula)[0]
    return np.stack([first, first if disc is macula else framing.apply(disc)[0]]), np.stack(windows)


def placed_views(manifest: Manifest, row: int) -> tuple[int, ...]:
    """The views whose place in the macula photograph is known, so that boxes can pass between."""
    table = manifest.table
    return (0, 1) if "disc_shift" in table or table["macula"][row] == table["disc"][row] else (0,)


def cut_views(eye: pd.Series, isolated: Sequence[tuple[Image.Image, Bounds]]) -> list[Cut]:
    """A table row's two views, from `isolate_fundus` of its two photographs, or its only one."""
    cuts = []
    cropped = pd.notna(eye.get("disc_x"))
    for view, (photograph, bounds) in {"macula": isolated[0], "disc": isolated[-1]}.items():
        if cropped:
            bounds = _field_around(view, eye["disc_x"], eye["disc_y"], photograph.size)
        shift = eye.get("disc_shift", 0) if view == "disc" else 0
        window = np.divide(bounds, photograph.size * 2) + [shift, 0, shift, 0]
        cuts.append((photograph.crop(bounds), window))
    return cuts if cropped or len(isolated) == 2 else [cuts[0]] * 2


def cut_view(manifest: Manifest, row: int, view: str) -> Cut:
    """One view without its surround, and its window."""
    cut = cut_views(manifest.table.iloc[row], _isolated(manifest, row))
    return cut[manifest.views.index(view)]


def _isolated(manifest: Manifest, row: int, draft: int = 0) -> list[tuple[Image.Image, Bounds]]:
    files = dict.fromkeys(manifest.root / manifest.table[view][row] for view in manifest.views)
    return [isolate_fundus(open_image(file, manifest.bits, draft=draft)) for file in files]


def _field_around(view: str, disc_x: float, disc_y: float, size: tuple[int, int]) -> Bounds:
    """A square as tall as the photograph. The optic disc alone places it: no lesion, no grade."""
    width, side = size
    x, y = disc_x * width, disc_y * side
    if view == "macula":
        x, y = x + np.copysign(DISC_TO_MACULA * side, 0.5 - disc_x), side / 2
    left, top = round(x - side / 2), round(y - side / 2)
    return left, top, left + side, top + side


def _lesions(manifest: Manifest, row: int, window: np.ndarray) -> Lesions | None:
    if manifest.boxes is None or not manifest.table["annotated"][row]:
        return None
    own = manifest.boxes[manifest.boxes["id"] == manifest.ids[row]]
    boxes, inside = into_window(own[EDGES].to_numpy(float), window)
    # A separate photograph is round, so a box in a corner of its square is out of sight.
    if "disc_shift" in manifest.table:
        inside &= np.linalg.norm((boxes[:, :2] + boxes[:, 2:]) / 2 - 0.5, axis=1) < 0.5
    return Lesions(boxes[inside], own["kind"].to_numpy(np.int64)[inside])
