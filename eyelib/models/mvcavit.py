"""Paper 2's model: two views of an eye, cross-attention, weighted fusion, a grade and boxes."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from eyelib.models.box_head import BoxHead, Proposals
from eyelib.models.view_encoder import WIDTH, Features, ViewEncoder


class Outputs(NamedTuple):
    """What the model makes of a batch of eyes."""

    grades: Tensor  #: logits (B, grades)
    proposals: Proposals | None  #: (B, views, cells, ...), if the model draws boxes


class CrossAttention(nn.Module):
    """Queries from one view's tokens (B, cells, width), keys and values from the other's."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.query, self.key, self.value = (nn.Linear(width, width) for _ in range(3))

    def attention(self, own: Tensor, other: Tensor) -> Tensor:
        """(B, own cells, other cells), with rows that add up to 1."""
        matches = self.query(own) @ self.key(other).transpose(1, 2)
        return (matches / own.shape[-1] ** 0.5).softmax(dim=-1)

    def forward(self, own: Tensor, other: Tensor) -> Tensor:
        # Without the residual `own`, a token would lose what it saw itself.
        return own + self.attention(own, other) @ self.value(other)  # Eq. 10


class MVCAViT(nn.Module):
    """Eyes (B, 2, 3, size, size) in [0, 1] to `Outputs`. The macula's view comes first.

    `fusion` is "macula" (M1), "concatenation" (M2), "attention" (M3, M4) or "sum" (Eq. 3 alone).
    """

    def __init__(
        self, encoders: Sequence[ViewEncoder], fusion: str, grades: int, kinds: int, image_size: int
    ) -> None:
        super().__init__()
        self.image_size, self.shape = image_size, (2, 3, image_size, image_size)
        self.encoders = nn.ModuleList(encoders)  # one for each view, or one for both
        self.views = 1 if fusion == "macula" else 2
        ways = 2 if fusion == "attention" else 0
        self.cross = nn.ModuleList(CrossAttention(WIDTH) for _ in range(ways))
        self.join = nn.Linear(4 * WIDTH, 2 * WIDTH) if fusion == "concatenation" else None
        self.mix_logits = nn.Parameter(torch.zeros(2))
        self.only_network: str | None = None  # "cnn" or "vit" takes all the second weight
        self.grade_head = nn.Linear(2 * WIDTH, grades)
        nn.init.zeros_(self.grade_head.weight)
        self.box_head = BoxHead(kinds) if kinds else None

    @property
    def mix(self) -> Tensor:
        """The macula's weight and the CNN's, between 0 and 1. The disc and ViT get the rest."""
        mix = self.mix_logits.sigmoid()
        if self.only_network:
            return torch.stack([mix[0], mix.new_tensor(float(self.only_network == "cnn"))])
        return mix

    def encode(self, eyes: Tensor) -> Features:
        """Each view through its encoder: `Features` (B, views, ...)."""
        # A shared encoder takes both views as one batch, which makes better use of a CPU.
        batches = eyes[:, : self.views].transpose(0, 1).flatten(0, 1).chunk(len(self.encoders))
        seen = [encoder(batch) for encoder, batch in zip(self.encoders, batches, strict=True)]
        joined = (torch.cat(part) for part in zip(*seen, strict=True))
        return Features(*(part.unflatten(0, (self.views, -1)).transpose(0, 1) for part in joined))

    def mixed(self, features: Features, cnn_weight: Tensor) -> list[Tensor]:
        """Each view's own tokens (B, cells, width): a weighted sum of the two networks'."""
        return list((cnn_weight * features.cnn + (1 - cnn_weight) * features.vit).unbind(dim=1))

    def tokens(self, features: Features, cnn_weight: Tensor) -> list[Tensor]:
        """Each view's tokens (B, cells, width): the two networks mixed, then the views crossed."""
        own = self.mixed(features, cnn_weight)
        if self.cross:
            return [self.cross[0](own[0], own[1]), self.cross[1](own[1], own[0])]  # Eq. 10-11
        return own

    def decode(self, features: Features, mix: Tensor) -> Outputs:
        """From both views' `features` to the outputs: all that depends on the mixing weights."""
        macula_weight, cnn_weight = mix
        tokens = self.tokens(features, cnn_weight)
        # The mean says how much disease there is. The maximum keeps one small lesion from fading.
        pooled = [torch.cat([view.mean(dim=1), view.amax(dim=1)], dim=1) for view in tokens]
        if self.views == 1:
            fused = pooled[0]
        elif self.join:
            fused = self.join(torch.cat(pooled, dim=1))
        else:
            fused = macula_weight * pooled[0] + (1 - macula_weight) * pooled[1]  # Eq. 3 and 12
        fused = nn.functional.layer_norm(fused, fused.shape[1:])
        if not self.box_head:
            return Outputs(self.grade_head(fused), None)
        found = [self.box_head(features.fine[:, v], view, fused) for v, view in enumerate(tokens)]
        proposals = Proposals(*(torch.stack(part, dim=1) for part in zip(*found, strict=True)))
        return Outputs(self.grade_head(fused), proposals)

    def forward(self, eyes: Tensor) -> Outputs:
        return self.decode(self.encode(eyes), self.mix)
