"""Heat maps for the improved recipe's network, whose head is linear in what each cell adds."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate

from eyelib.explain.watching import watching
from eyelib.models.linear_heads import OrdinalHead
from eyelib.models.pooled_net import PooledNet


def contributions(model: PooledNet, images: Tensor, asked: Tensor) -> np.ndarray:
    """How far each cell raises a score, beside a cell of average features: (B, [2,] rows, columns).

    The score is the logit of the class that is 1 in `asked` (B, classes), less the mean logit. For
    grades it is the severity, whatever is asked. Each cell's share is its gradient times its
    distance from the mean, as in HiResCAM (Draelos and Carin, 2020). For pooled means and
    deviations that is exact: the shares add up to all that the cells' differences add to the score.
    """
    with watching(model, list(model.taps)) as tapped:
        scores, grids = model.head.scores(model.encode(images)[0]), [grid for (grid,) in tapped]
        if isinstance(model.head, OrdinalHead):
            scores = scores[:, 0]
        else:
            scores = scores * (asked - 1 / asked.shape[-1])
        gradients = torch.autograd.grad(scores.sum(), grids)
    finest, total = grids[0].shape[-2:], torch.zeros((), device=images.device)
    for grid, gradient in zip(grids, gradients, strict=True):
        shares = (gradient * (grid - grid.mean(dim=(2, 3), keepdim=True))).sum(dim=1, keepdim=True)
        area = grid.shape[-2:].numel() / finest.numel()  # a coarse cell is split among fine ones
        total = total + interpolate(shares.detach(), finest, mode="bilinear") * area
    if images.ndim == 4:
        return total[:, 0].cpu().numpy()
    by_view = total[:, 0].unflatten(0, (len(images), -1)).cpu().numpy()
    return np.pad(by_view, [(0, 0), (0, 2 - model.views), (0, 0), (0, 0)])
