"""The heads that draw boxes: each cell of a view proposes one, and says how sure it is."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate, relu

from eyelib.models.view_encoder import FINE_WIDTH, WIDTH

TYPICAL_SIDE = 0.08  # of a box, as a share of the view
STARTING_LOGIT = -4.0  # nearly every cell is background, so the head starts by saying so


class Proposals(NamedTuple):
    """One box for each cell, as shares of the view."""

    logits: Tensor  # (..., cells, kinds)
    boxes: Tensor  # (..., cells, 4): left, top, right and bottom

    def flip(self, axes: tuple[int, ...]) -> "Proposals":
        """Those of the same image flipped along `axes`: -1 is left to right, and -2 up and down."""
        grid = [math.isqrt(self.logits.shape[-2])] * 2
        across = [axis - 1 for axis in axes]
        logits, boxes = (part.unflatten(-2, grid).flip(across).flatten(-3, -2) for part in self)
        for near, far in [(0, 2) if axis == -1 else (1, 3) for axis in axes]:
            boxes[..., [near, far]] = 1 - boxes[..., [far, near]]
        return Proposals(logits, boxes)


def cell_centres(cells: int, device: torch.device) -> Tensor:
    """The x and y (cells, 2) of a square grid's cells, row by row."""
    steps = (torch.arange(math.isqrt(cells), device=device) + 0.5) / math.isqrt(cells)
    return torch.cartesian_prod(steps, steps).flip(1)


class BoxHead(nn.Module):
    """A view's fine map, its tokens and the eye's fused vector to `Proposals`."""

    def __init__(self, kinds: int) -> None:
        super().__init__()
        self.from_tokens = nn.Linear(WIDTH, FINE_WIDTH)
        self.from_fused = nn.Linear(2 * WIDTH, FINE_WIDTH)
        self.hidden = nn.Linear(FINE_WIDTH, FINE_WIDTH)
        self.presence, self.geometry = nn.Linear(FINE_WIDTH, kinds), nn.Linear(FINE_WIDTH, 4)
        nn.init.constant_(self.presence.bias, STARTING_LOGIT)
        for layer in (self.from_tokens, self.from_fused, self.geometry):
            nn.init.zeros_(layer.weight)  # random context would drown the fine map at first

    def forward(self, fine: Tensor, tokens: Tensor, fused: Tensor) -> Proposals:
        context = self.from_tokens(tokens) + self.from_fused(fused)[:, None]
        grid = context.transpose(1, 2).unflatten(2, (fine.shape[-1] // 4, -1))
        cells = (fine + interpolate(grid, scale_factor=4)).flatten(2).transpose(1, 2)
        cells = relu(self.hidden(cells))
        return _proposals(self.presence(cells), self.geometry(cells))


class PyramidBoxHead(nn.Module):
    """A trunk's grids, finest first, to `Proposals` for the finest one's cells.

    A cluster of lesions shares one box, so each cell must see far: the coarser grids are added to
    the finer, and convolutions that skip cells widen the view.
    """

    def __init__(self, channels: list[int], kinds: int) -> None:
        super().__init__()
        self.lateral = nn.ModuleList(_convolution(own, 1) for own in channels)
        self.context = nn.ModuleList(_convolution(FINE_WIDTH, 3, skip) for skip in (1, 2, 4))
        self.presence, self.geometry = nn.Linear(FINE_WIDTH, kinds), nn.Linear(FINE_WIDTH, 4)
        nn.init.constant_(self.presence.bias, STARTING_LOGIT)
        nn.init.zeros_(self.geometry.weight)

    def forward(self, grids: list[Tensor]) -> Proposals:
        joined, *coarser = (layer(grid) for layer, grid in zip(self.lateral, grids, strict=True))
        for grid in coarser:
            joined = joined + interpolate(grid, joined.shape[-2:])
        for layer in self.context:
            joined = joined + layer(relu(joined))
        cells = relu(joined).flatten(2).transpose(1, 2)
        return _proposals(self.presence(cells), self.geometry(cells))


def _convolution(channels: int, kernel: int, skip: int = 1) -> nn.Module:
    layer = nn.Conv2d(channels, FINE_WIDTH, kernel, padding=skip * (kernel // 2), dilation=skip)
    return nn.Sequential(layer, nn.GroupNorm(8, FINE_WIDTH))


def _proposals(logits: Tensor, geometry: Tensor) -> Proposals:
    """`geometry` (views, cells, 4) is each box's offset from its cell, and the log of its sides."""
    offsets, log_sides = geometry.float().chunk(2, dim=-1)
    centres = cell_centres(geometry.shape[1], geometry.device) + offsets * TYPICAL_SIDE / 2
    halves = log_sides.clamp(max=3).exp() * TYPICAL_SIDE / 2
    return Proposals(logits.float(), torch.cat([centres - halves, centres + halves], dim=-1))
