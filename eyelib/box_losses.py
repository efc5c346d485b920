"""Paper 2's loss (Eq. 16). Its localisation term is widened from one box an image to any number."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, one_hot
from torchvision.ops import generalized_box_iou_loss

from eyelib.data.batches import Targets, Truth
from eyelib.losses import Loss
from eyelib.models.box_head import Proposals, cell_centres
from eyelib.models.mvcavit import Outputs
from eyelib.models.outputs import logits_of

TERMS = ("grading", "localisation", "penalty")
SPREAD = 0.2  # of a lesion's Gaussian, as a share of its box's sides
NEAR = 0.3  # cells at least this high on a Gaussian learn that lesion's box


def composite_loss(
    outputs: Outputs | Tensor,
    targets: Targets,
    parameters: Iterable[Tensor],
    weights: Sequence[float],
    label_loss: Loss | None = None,
) -> Tensor:
    """Eq. 16's three `TERMS`, each times its weight. `label_loss` replaces cross-entropy."""
    grading = (label_loss or cross_entropy)(logits_of(outputs).float(), targets.labels)  # Eq. 13
    localisation = grading.new_zeros(())
    if proposals := getattr(outputs, "proposals", None):
        by_view = Proposals(*(part.flatten(0, 1) for part in proposals))
        localisation = box_loss(by_view, targets.lesions)
    penalty = sum(w.square().sum() for w in parameters if w.requires_grad)  # Eq. 15
    terms = zip(weights, (grading, localisation, penalty), strict=True)
    return torch.stack([torch.as_tensor(weight * term) for weight, term in terms])


def bumps(boxes: Tensor, cells: int) -> Tensor:
    """The target heat maps (cells, boxes): a Gaussian for each box, 1 at its central cell."""
    centres, sides = (boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]
    away = (cell_centres(cells, boxes.device)[:, None] - centres) / (SPREAD * sides)
    squared = away.square().sum(dim=2)
    return torch.exp((squared.amin(dim=0) - squared) / 2)


def box_loss(proposals: Proposals, truths: Sequence[Truth | None]) -> Tensor:
    """Per lesion: a focal loss on where lesions are, plus 1 - GIoU of the boxes drawn there.

    `proposals` has one row for each of `truths`. A view that nobody annotated (None) adds
    nothing. One that was annotated and has no lesion still teaches that it has none.
    """
    total, lesions = proposals.logits.new_zeros(()), 0
    for logits, drawn, truth in zip(*proposals, truths, strict=True):
        if truth is None:
            continue
        boxes, kinds = truth
        wanted = torch.zeros_like(logits)
        if len(boxes):
            heights = bumps(boxes, len(logits))
            wanted = (heights[..., None] * one_hot(kinds, logits.shape[1])).amax(dim=1)
            shares = heights * (heights >= NEAR)
            cell, box = shares.nonzero(as_tuple=True)
            misses = generalized_box_iou_loss(drawn[cell], boxes[box])  # Eq. 14, as GIoU
            total = total + (misses * (shares / shares.sum(dim=0))[cell, box]).sum()
        entropy = binary_cross_entropy_with_logits(logits, wanted, reduction="none")
        # Cells that are nearly right count for little, or the background would swamp the rest.
        total = total + ((wanted - logits.sigmoid()).square() * entropy).sum()
        lesions += len(boxes)
    return total / max(lesions, sum(truth is not None for truth in truths), 1)
