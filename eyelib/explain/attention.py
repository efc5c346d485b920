"""Maps from attention: rollout through a transformer, and one view's attention to the other."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from eyelib.errors import EyelibError
from eyelib.explain.heat import Maps, as_grid, finish
from eyelib.explain.watching import Model, as_input, watching
from eyelib.models.deit import MultiscaleDeiT
from eyelib.models.mvcavit import MVCAViT
from eyelib.models.shortcuts import split_heads

VIEWS = ("macula", "disc")


def rollout(model: Model, images: Tensor, allow_constant: bool = False) -> Maps:
    """How much each patch flows into the tokens that are read (Abnar and Zuidema, 2020).

    The DeiT's maps are named as in `grad_cam`, and MVCAViT's is "ViT". None depends on a class.
    """
    if isinstance(model, MultiscaleDeiT):
        blocks = list(model.encoder[1:-1])
        with watching(model, _first_norms(blocks)) as seen, torch.no_grad():
            model.encode(as_input(model, images))
            flow = roll_out(blocks, [calls[0] for calls in seen], model.special)
        grids = {f"{patch} px": _grid(flow[:, cells]) for patch, cells in model.patches.items()}
        return finish(grids, images, allow_constant)
    views = []
    for view in range(model.views):
        encoder: Any = model.encoders[view % len(model.encoders)]
        blocks, patches = list(encoder.vit.blocks), slice(encoder.vit.num_prefix_tokens, None)
        with watching(model, _first_norms(blocks)) as seen, torch.no_grad():
            encoder.lower(as_input(model, images)[:, view])
            views.append(_grid(roll_out(blocks, [calls[0] for calls in seen], patches)[:, patches]))
    views += [0 * views[0]] * (2 - model.views)  # M1 never reads the disc's view
    return finish({"ViT": np.stack(views, axis=1)}, images, allow_constant)


def roll_out(blocks: list[Any], inputs: list[Tensor], read: list[int] | slice) -> Tensor:
    """Each first token's share (B, tokens) in the last tokens that are `read`."""
    flow = torch.zeros_like(inputs[0][:, :, 0])
    flow[:, read] = 1
    for block, tokens in zip(reversed(blocks), reversed(inputs), strict=True):
        query, key, _ = split_heads(block.attn, tokens)
        attention = (query @ key.mT * block.attn.scale).softmax(dim=-1).mean(dim=1)  # over heads
        flow = (flow + (flow[:, None] @ attention)[:, 0]) / 2  # half takes the residual path
    return flow / flow.sum(dim=1, keepdim=True)


def cross_attention(
    model: MVCAViT, eyes: Tensor, point: tuple[float, float], view: str = "macula"
) -> np.ndarray:
    """Where in the other view the cell at `point` of `view` looks: a map for each eye.

    `point` is x and y from the top left corner, as shares of the view.
    """
    if not getattr(model, "cross", None):
        raise EyelibError("This model has no cross-attention. Train the variant m3 or m4.")
    if view not in VIEWS:
        raise EyelibError(f"`view` can't be {view!r}. Choose 'macula' or 'disc'.")
    if np.shape(point) != (2,) or not all(0 <= share <= 1 for share in point):
        raise EyelibError(f"`point` can't be {point!r}. Give x and y, each from 0 to 1.")
    asking = VIEWS.index(view)
    layer: Any = model.cross[asking]
    with watching(model), torch.no_grad():
        own = model.mixed(model.encode(as_input(model, eyes)), model.mix[1])
        attention = layer.attention(own[asking], own[1 - asking])
    side = math.isqrt(attention.shape[1])
    column, row = (min(int(share * side), side - 1) for share in point)
    grids = {"cross-attention": _grid(attention[:, row * side + column])}
    return finish(grids, eyes[..., 0, :, :, :], allow_constant=False)["cross-attention"]


def _first_norms(blocks: Iterable[Any]) -> list[Any]:
    return [block.norm1 for block in blocks]


def _grid(cells: Tensor) -> np.ndarray:
    return as_grid(cells[..., None])[:, 0].cpu().numpy()
