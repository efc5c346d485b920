"""The improved recipe's network: a pretrained trunk cut short, pooled, under one head."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm

from eyelib.errors import EyelibError
from eyelib.models.box_head import Proposals, PyramidBoxHead
from eyelib.models.linear_heads import LinearHead
from eyelib.models.mvcavit import Outputs
from eyelib.models.pretrained import Normalise

CPU_PIXELS = 300_000  # in a batch that only predicts: a larger one overflows a CPU's cache


class PooledNet(nn.Module):
    """Images (B, 3, H, W) in [0, 1] to logits (B, classes), or eyes (B, 2, 3, H, W) to `Outputs`.

    It reads the `trunk`'s `layers`: a ViT's blocks or a CNN's stages, counted from 1. Later ones,
    which learnt to tell dogs from cars, are cut off. Of an eye it reads the first `views` views.
    `head` makes the head, given the number of features.
    """

    def __init__(
        self,
        trunk: Any,  # noqa: ANN401
        layers: Sequence[int],
        shape: Sequence[int],
        head: Callable[[int], LinearHead],
        kinds: int = 0,
        views: int = 2,
        deviation: bool = True,
        flips: Sequence[tuple[int, ...]] = ((),),
    ) -> None:
        super().__init__()
        self.normalise, self.trunk = Normalise(trunk), trunk.to(memory_format=torch.channels_last)
        self.indices, self.shape = [layer - 1 for layer in layers], tuple(shape)
        self.views, self.deviation, self.flips = views, deviation, flips
        self.taps = nn.ModuleList(nn.Identity() for _ in layers)  # where heat maps listen
        try:
            trunk.prune_intermediate_layers(self.indices, prune_norm=True, prune_head=True)
            with torch.no_grad():
                grids = self.eval().grids(torch.zeros(1, *shape[-3:]))
        except (AttributeError, AssertionError, IndexError) as error:
            raise EyelibError(
                f"This `trunk` can't be read at the `layers` {tuple(layers)} ({error}). Give fewer "
                "or earlier ones, of a timm network that has `forward_intermediates`."
            ) from error
        self.head = head(self.pool(grids).shape[1])
        self.box_head = PyramidBoxHead([grid.shape[1] for grid in grids], kinds) if kinds else None

    def grids(self, images: Tensor) -> list[Tensor]:
        """For each of `layers`, a grid (images, channels, rows, columns)."""
        images = self.normalise(images).contiguous(memory_format=torch.channels_last)
        grids = self.trunk.forward_intermediates(
            images, self.indices, stop_early=True, intermediates_only=True
        )
        if hasattr(self.trunk, "pos_embed"):  # a few of a ViT's tokens are huge, and would rule
            grids = [layer_norm(g.movedim(1, -1), g.shape[1:2]).movedim(-1, 1) for g in grids]
        return [tap(grid) for tap, grid in zip(self.taps, grids, strict=True)]

    def pool(self, grids: list[Tensor]) -> Tensor:
        """Each channel's mean, and its deviation, which one small lesion moves far more."""
        pooled = []
        for grid in grids:
            cells = grid.flatten(2).transpose(1, 2).float()
            pooled.append(mean := cells.mean(dim=1))
            if self.deviation:
                pooled.append(((cells - mean[:, None]).square().mean(dim=1) + 1e-6).sqrt())
        return torch.cat(pooled, dim=1)

    def describe(self, images: Tensor) -> tuple[Tensor, ...]:
        """Each image's pooled features, and then its grids if boxes are drawn on them."""
        grids = self.grids(images)
        return self.pool(grids), *(grids if self.box_head else [])

    def encode(self, inputs: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The features (B, width) that the head reads, averaged over an eye's views; any grids."""
        images = inputs[:, : self.views].flatten(0, 1) if inputs.ndim == 5 else inputs
        features, *grids = self.describe(images)
        return features.unflatten(0, (len(inputs), -1)).mean(dim=1), grids

    def forward(self, inputs: Tensor) -> Tensor | Outputs:
        features, grids = self.encode(inputs)
        if inputs.ndim == 4:
            return self.head(features)
        if not self.box_head:
            return Outputs(self.head(features), None)
        by_eye = (part.unflatten(0, (len(inputs), -1)) for part in self.box_head(grids))
        return Outputs(self.head(features), Proposals(*by_eye))

    def predict(self, images: Tensor) -> Tensor | Outputs:
        """The mean of the outputs for each of `flips`, with boxes flipped back."""
        by_flip = [[self(part.flip(flip)) for part in in_pieces(images)] for flip in self.flips]
        if images.ndim == 4:
            return _mean([torch.cat(parts) for parts in by_flip])
        grades = _mean([torch.cat([part.grades for part in parts]) for parts in by_flip])
        if not self.box_head:
            return Outputs(grades, None)
        found = [
            Proposals(*map(torch.cat, zip(*(one.proposals for one in parts), strict=True))).flip(by)
            for by, parts in zip(self.flips, by_flip, strict=True)
        ]
        return Outputs(grades, Proposals(*map(_mean, zip(*found, strict=True))))

    def train(self, mode: bool = True) -> Self:
        """Batch-norm keeps its pretrained statistics: a step's few images are too few for it."""
        super().train(mode)
        for layer in self.trunk.modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.eval()
            elif hasattr(layer, "fused_attn"):  # for so few tokens, its backward pass is slower
                layer.fused_attn = not mode
        return self


def in_pieces(images: Tensor) -> Sequence[Tensor]:
    """A batch in the pieces that its device predicts fastest."""
    most = max(1, 3 * CPU_PIXELS // images[0].numel())
    return images.split(most) if images.device.type == "cpu" else [images]


def _mean(tensors: Sequence[Tensor]) -> Tensor:
    return torch.stack(list(tensors)).mean(dim=0)
