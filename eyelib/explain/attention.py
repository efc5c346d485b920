"""Maps from attention: rollout through a transformer, and one view's attention to the other."""

import math
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from eyelib.errors import EyelibError
from eyelib.explain.heat import Maps, as_grid, finish
from eyelib.explain.watching import Model, as_input, watching
from eyelib.models.deit import MultiscaleDeiT
from eyelib.models.mvcavit import MVCAViT
from eyelib.models.pooled_net import PooledNet

VIEWS = ("macula", "disc")


def rollout(model: Model, images: Tensor, allow_constant: bool = False) -> Maps:
    """How much each patch flows into the tokens that are read (Abnar and Zuidema, 2020).

    The DeiT's maps are named as in `grad_cam`, and MVCAViT's is "ViT". None depends on a class.
    """
    batch = as_input(model, images)
    if isinstance(model, PooledNet):
        raise EyelibError("Rollout is for the papers' models. Use `grad_cam`.")
    if isinstance(model, MultiscaleDeiT):
        flow = roll_out(_attention_in(model, model.blocks, batch), model.special)
        grids = {f"{patch} px": _grid(flow[:, cells]) for patch, cells in model.patches.items()}
        return finish(grids, images, allow_constant)
    flows = []
    for encoder in cast(Any, model.encoders):
        patches = slice(encoder.vit.num_prefix_tokens, None)
        flows.append(roll_out(_attention_in(model, encoder.vit.blocks, batch), patches)[:, patches])
    views = [_grid(flow) for flow in torch.cat(flows).chunk(model.views)]
    views += [0 * views[0]] * (2 - model.views)  # M1 never reads the disc's view
    return finish({"ViT": np.stack(views, axis=1)}, images, allow_constant)


def roll_out(attention: list[Tensor], read: list[int] | slice) -> Tensor:
    """Each input token's share (B, tokens) in the output tokens that are `read`.

    `attention` has each block's matrix (B, heads, tokens, tokens).
    """
    flow = torch.zeros_like(attention[0][:, 0, 0])
    flow[:, read] = 1
    for matrix in reversed(attention):
        flow = (
            flow + (flow[:, None] @ matrix.mean(dim=1))[:, 0]
        ) / 2  # half takes the residual path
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
    tokens: list[Tensor] = []
    hook = layer.register_forward_pre_hook(lambda _, inputs: tokens.extend(inputs))
    with hook, watching(model), torch.no_grad():
        model(as_input(model, eyes))
        attention = layer.attention(*tokens)
    side = math.isqrt(attention.shape[1])
    column, row = (min(int(share * side), side - 1) for share in point)
    grids = {"cross-attention": _grid(attention[:, row * side + column])}
    return finish(grids, eyes[..., 0, :, :, :], allow_constant=False)["cross-attention"]


def _attention_in(model: Model, blocks: Iterable[Any], batch: Tensor) -> list[Tensor]:
    layers = [block.attn for block in blocks]
    with ExitStack() as undo, watching(model, [layer.attn_drop for layer in layers]) as seen:
        for layer in layers:  # the fused kernel never forms the matrix
            undo.callback(setattr, layer, "fused_attn", layer.fused_attn)
            layer.fused_attn = False
        with torch.no_grad():
            model(batch)
    return [calls[0].detach() for calls in seen]


def _grid(cells: Tensor) -> np.ndarray:
    return as_grid(cells[..., None])[:, 0].cpu().numpy()
