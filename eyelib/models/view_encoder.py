"""Paper 2's reader of one view: a CNN for local detail, and a ViT for the whole picture."""

from typing import Any, NamedTuple, Self, cast

import torch
from timm.models.resnet import ResNet
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, interpolate, max_pool2d

from eyelib.errors import EyelibError
from eyelib.models.pretrained import Normalise

WIDTH, FINE_WIDTH = 192, 64


class Features(NamedTuple):
    """All that comes before the mixing weights, and so all that a search of them may cache."""

    cnn: Tensor  # (..., cells, WIDTH), with one cell for each 32 px square
    vit: Tensor  # the same shape
    fine: Tensor  # (..., FINE_WIDTH, size / 8, size / 8), for boxes; no channels without them


class Lower(NamedTuple):
    """What the layers that a CPU leaves frozen make of a batch of images."""

    cnn: Tensor  # the CNN's second stage (B, channels, size / 8, size / 8)
    vit: Tensor  # the ViT's patches (B, channels, size / 32, size / 32)


class ViewEncoder(nn.Module):
    """Images (B, 3, size, size) in [0, 1] to their `Features`, by `stages` of the CNN: 3 or 4."""

    def __init__(self, cnn: ResNet, vit: VisionTransformer, stages: int, for_boxes: bool) -> None:
        super().__init__()
        if tuple(getattr(vit.patch_embed, "patch_size", ())) != (16, 16):
            raise EyelibError("`vit` must have 16 px patches, so that its grid fits the CNN's.")
        if stages == 3:
            cnn.layer4 = nn.Identity()
        self.cnn: Any = cnn  # timm adds the stages by name, so a type checker can't see them
        self.vit = vit
        self.for_cnn, self.for_vit = Normalise(cnn), Normalise(vit)
        channels = [cast(int, stage["num_chs"]) for stage in cnn.feature_info]
        self.patterns = nn.Sequential(nn.Conv2d(channels[stages], WIDTH, 1), nn.ReLU())
        # Both end in a norm, so that neither network wins the mix by its scale.
        self.cnn_tokens = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH))
        self.vit_tokens = nn.Sequential(nn.Linear(vit.embed_dim, WIDTH), nn.LayerNorm(WIDTH))
        self.fine = _fine_layers(channels[2] + channels[3]) if for_boxes else None
        # Otherwise each step would lay these kernels out afresh, to suit `_channels_last` grids.
        for name, weights in cnn.named_parameters():
            if name.startswith(("layer3.", "layer4.")) and weights.ndim == 4:
                weights.data = _channels_last(weights.data)

    def lower(self, images: Tensor) -> Lower:
        """The ViT, and the CNN as far as its second stage."""
        eighth = self._lower_cnn()(_channels_last(self.for_cnn(images)))
        shrunk = avg_pool2d(images, images.shape[-1] // self.vit.patch_embed.img_size[0])
        patches = self.vit.forward_features(self.for_vit(shrunk))[:, self.vit.num_prefix_tokens :]
        whole = patches.transpose(1, 2).unflatten(2, self.vit.patch_embed.grid_size)
        return Lower(eighth, avg_pool2d(whole, whole.shape[-1] * 32 // images.shape[-1]))

    def upper(self, lower: Lower) -> Features:
        """The rest of the CNN, and a grid of tokens from each network."""
        eighth = _channels_last(lower.cnn)
        sixteenth = self.cnn.layer3(eighth)
        local = self.patterns(self.cnn.layer4(sixteenth))
        local = max_pool2d(local, local.shape[-1] // lower.vit.shape[-1])  # a mean would blur dots
        fine = eighth[:, :0]
        if self.fine:
            fine = self.fine(torch.cat([eighth, interpolate(sixteenth, scale_factor=2)], dim=1))
        return Features(self.cnn_tokens(_cells(local)), self.vit_tokens(_cells(lower.vit)), fine)

    def lower_state(self) -> list[Tensor]:
        """Every number that `lower` depends on."""
        parts = nn.ModuleList([self.for_cnn, self._lower_cnn(), self.for_vit, self.vit])
        return list(parts.state_dict().values())

    def _lower_cnn(self) -> nn.Sequential:
        cnn = self.cnn
        return nn.Sequential(cnn.conv1, cnn.bn1, cnn.act1, cnn.maxpool, cnn.layer1, cnn.layer2)

    def train(self, mode: bool = True) -> Self:
        """Batch-norm keeps its pretrained statistics, always.

        Statistics that followed the batches would be noisy at this batch size, would differ from
        site to site, and would be missing from the weights that are averaged and saved.
        """
        super().train(mode)
        self.cnn.eval()
        return self


def _channels_last(grid: Tensor) -> Tensor:
    return grid.contiguous(memory_format=torch.channels_last)  # convolutions run faster so


def _cells(grid: Tensor) -> Tensor:
    return grid.flatten(2).transpose(1, 2)


def _fine_layers(channels: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for inputs, kernel in [(channels, 1), (FINE_WIDTH, 3), (FINE_WIDTH, 3)]:
        convolution = nn.Conv2d(inputs, FINE_WIDTH, kernel, padding=kernel // 2)
        layers += [convolution, nn.GroupNorm(8, FINE_WIDTH), nn.ReLU()]
    return nn.Sequential(*layers)
