"""Paper 2's reader of one view: a CNN for local detail, and a ViT for the whole picture."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Self, cast

import torch
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, interpolate, max_pool2d

from eyelib.errors import EyelibError
from eyelib.models.pretrained import Normalise

WIDTH, FINE_WIDTH = 192, 64


class Features(NamedTuple):
    """A view's tokens from each network, before they are mixed, and a fine grid for boxes."""

    cnn: Tensor  # (..., cells, WIDTH), with one cell for each 32 px square
    vit: Tensor  # the same shape
    fine: Tensor  # (..., FINE_WIDTH, size / 8, size / 8), for boxes; no channels without them


class ViewEncoder(nn.Module):
    """Images (B, 3, size, size) in [0, 1] to their `Features`, by `stages` of the CNN: 3 or 4."""

    def __init__(
        self, cnn: nn.Module, vit: VisionTransformer, stages: int, for_boxes: bool
    ) -> None:
        super().__init__()
        if tuple(getattr(vit.patch_embed, "patch_size", ())) != (16, 16):
            raise EyelibError("`vit` must have 16 px patches, so that its grid fits the CNN's.")
        self.cnn, self.vit = cnn, vit
        self.for_cnn, self.for_vit = Normalise(cnn), Normalise(vit)
        by_stride = {stage["reduction"]: stage for stage in cast(Any, cnn).feature_info}
        used = [by_stride[stride] for stride in (8, 16, 32)[: stages - 1]]
        self.stage_ends: list[str] = [stage["module"] for stage in used]
        for name in self.stages()[-1]:  # what comes after the last stage would only take up room
            cnn.set_submodule(name, nn.Identity())
        self.patterns = nn.Sequential(nn.Conv2d(used[-1]["num_chs"], WIDTH, 1), nn.ReLU())
        # Both end in a norm, so that neither network wins the mix by its scale.
        self.cnn_tokens = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH))
        self.vit_tokens = nn.Sequential(nn.Linear(vit.embed_dim, WIDTH), nn.LayerNorm(WIDTH))
        self.fine = _fine_layers(used[0]["num_chs"] + used[1]["num_chs"]) if for_boxes else None
        # Otherwise each step would lay these kernels out afresh, to suit `_channels_last` grids.
        for weights in (w for late in self.stages()[1:] for w in _chain(late).parameters()):
            if weights.ndim == 4:
                weights.data = _channels_last(weights.data)

    def forward(self, images: Tensor) -> Features:
        stride_8, vit_grid = self.forward_early(images)
        stride_8 = _channels_last(stride_8)
        stages = [_chain(stage) for stage in self.stages()]
        stride_16 = stages[1](stride_8)
        local = self.patterns(nn.Sequential(*stages[2:-1])(stride_16))
        local = max_pool2d(local, local.shape[-1] // vit_grid.shape[-1])  # a mean would blur dots
        fine = stride_8[:, :0]
        if self.fine:
            fine = self.fine(torch.cat([stride_8, interpolate(stride_16, scale_factor=2)], dim=1))
        return Features(self.cnn_tokens(_cells(local)), self.vit_tokens(_cells(vit_grid)), fine)

    def forward_early(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The CNN's grid at stride 8, and the ViT's at 32. While frozen, training caches these."""
        stride_8 = _chain(self.stages()[0])(_channels_last(self.for_cnn(images)))
        shrunk = avg_pool2d(images, images.shape[-1] // self.vit.patch_embed.img_size[0])
        patches = self.vit.forward_features(self.for_vit(shrunk))[:, self.vit.num_prefix_tokens :]
        whole = patches.transpose(1, 2).unflatten(2, self.vit.patch_embed.grid_size)
        return stride_8, avg_pool2d(whole, whole.shape[-1] * 32 // images.shape[-1])

    def early_layers(self) -> nn.ModuleList:
        """The layers that `forward_early` calls."""
        return nn.ModuleList([self.for_cnn, _chain(self.stages()[0]), self.for_vit, self.vit])

    def stages(self) -> list[dict[str, nn.Module]]:
        """The CNN's layers by name: those up to stride 8, each later stage, and the unused rest."""
        stages: list[dict[str, nn.Module]] = [{}]
        for name, layer in _in_order(self.cnn, self.stage_ends):
            stages[-1][name] = layer
            if name in self.stage_ends:
                stages.append({})
        return stages

    def train(self, mode: bool = True) -> Self:
        """Batch-norm keeps its pretrained statistics, always.

        Statistics that followed the batches would be noisy at this batch size, would differ from
        site to site, and would be missing from the weights that are averaged and saved.
        """
        super().train(mode)
        self.cnn.eval()
        return self


def _in_order(parent: nn.Module, ends: list[str], at: str = "") -> Iterator[tuple[str, nn.Module]]:
    """A network's top layers, with any that holds the end of a stage opened into its own."""
    for name, layer in parent.named_children():
        if any(end.startswith(f"{at}{name}.") for end in ends):
            yield from _in_order(layer, ends, f"{at}{name}.")
        else:
            yield at + name, layer


def _chain(layers: dict[str, nn.Module]) -> nn.Sequential:
    return nn.Sequential(*layers.values())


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
