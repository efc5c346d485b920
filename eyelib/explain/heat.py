"""From a grid of numbers to a heat map: the image's size, from 0 to 1, and never constant."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate

from eyelib.errors import EyelibError

Maps = dict[str, np.ndarray]  # by name; each has the shape of its images, without their colours
Grids = dict[str, np.ndarray]  # the same, at a network's own coarse resolution
COMBINED = "combined"
ROUNDING = 1e-5  # a grid that varies by less than this share of its values is constant


def as_grid(tokens: Tensor) -> Tensor:
    """Tokens (B, cells, width), row by row, as a square grid (B, width, side, side)."""
    return tokens.transpose(1, 2).unflatten(2, (math.isqrt(tokens.shape[1]), -1))


def spread(grids: np.ndarray, size: Sequence[int]) -> np.ndarray:
    """Grids (B, ..., rows, columns), enlarged to `size`, and each item scaled from 0 to 1.

    An eye's two views are scaled together, so that the one that counts for less looks fainter.
    """
    flat = torch.tensor(grids, dtype=torch.float32).reshape(-1, 1, *grids.shape[-2:])
    large = interpolate(flat, tuple(size), mode="bilinear").numpy()
    return _unit_range(large.reshape(*grids.shape[:-2], *size))


def finish(grids: Grids, images: Tensor, allow_constant: bool) -> Maps:
    """Each of `grids` as a map of `images`, and their mean as `combined` if there are several."""
    maps = {name: spread(grid, images.shape[-2:]) for name, grid in grids.items()}
    if len(maps) > 1:
        maps[COMBINED] = _unit_range(np.mean(list(maps.values()), axis=0))
    for name, heat in maps.items():
        if not np.isfinite(grids.get(name, heat)).all():
            raise EyelibError(f"The {name} map isn't finite. Check the model's weights.")
        if (constant := np.flatnonzero(is_constant(heat))).size and not allow_constant:
            raise EyelibError(
                f"The {name} map is constant for image(s) {constant[:10].tolist()}, so it shows "
                "nothing. Train the model first, or ask about another class. To count such maps, "
                "pass `allow_constant=True`."
            )
    single = next(iter(maps.values())).ndim == images.ndim
    return {name: heat[0] if single else heat for name, heat in maps.items()}


def is_constant(maps: np.ndarray) -> np.ndarray:
    """Which of a batch of maps say nothing."""
    flat = maps.reshape(len(maps), -1)
    return np.ptp(flat, axis=1) <= ROUNDING * np.abs(flat).max(axis=1)


def _unit_range(maps: np.ndarray) -> np.ndarray:
    scaled = np.zeros_like(maps)
    for number in np.flatnonzero(~is_constant(maps)):
        scaled[number] = (maps[number] - maps[number].min()) / np.ptp(maps[number])
    return scaled
