"""Watch a model's layers as it runs, and leave it as it was found."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from eyelib.errors import EyelibError
from eyelib.models.deit import MultiscaleDeiT
from eyelib.models.mvcavit import MVCAViT
from eyelib.models.pooled_net import PooledNet

Model = MultiscaleDeiT | MVCAViT | PooledNet


@contextmanager
def watching(model: nn.Module, layers: Sequence[nn.Module] = ()) -> Iterator[list[list[Tensor]]]:
    """Inside, `model` predicts, and each of `layers` adds every output to a list of its own.

    The outputs take gradients even if the model is frozen, and no gradient goes on below them.
    """
    outputs: dict[nn.Module, list[Tensor]] = {layer: [] for layer in layers}

    def keep(layer: nn.Module, inputs: object, output: Tensor) -> Tensor:
        outputs[layer].append(output.detach().requires_grad_())
        return outputs[layer][-1]

    with ExitStack() as undo:
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
        for layer in outputs:
            undo.enter_context(layer.register_forward_hook(keep))
        undo.enter_context(torch.inference_mode(False))
        undo.enter_context(torch.enable_grad())
        undo.enter_context(torch.autocast(next(model.parameters()).device.type, enabled=False))
        model.eval()
        yield list(outputs.values())


def as_input(model: Model, images: Tensor) -> Tensor:
    """A batch on the model's device and at its size, from a batch or one item of any size."""
    if not isinstance(images, Tensor):
        raise EyelibError(
            f"`images` must be a tensor, not {type(images).__name__}. For rows of a data set, "
            "`map_study.inputs(trained, manifest, rows)` makes one."
        )
    if not isinstance(model, Model):
        raise EyelibError("Heat maps are for a MultiscaleDeiT, an MVCAViT or a PooledNet.")
    item, size = model.shape[:-2], model.shape[-2:]
    batch = images[None] if images.ndim == len(item) + 2 else images
    if batch.shape[1:-2] != item or not batch.numel():
        raise EyelibError(
            f"`images` has the shape {tuple(images.shape)}. This model takes "
            f"({', '.join(map(str, item))}, height, width), or a batch of those."
        )
    if not (batch.is_floating_point() and batch.min() >= 0 and batch.max() <= 1):
        raise EyelibError("`images` must hold floats from 0 to 1. Convert them with `to_tensor`.")
    if batch.shape[-2:] != size:
        squeezed = interpolate(batch.flatten(0, -4).float(), size, mode="bicubic", antialias=True)
        batch = squeezed.clamp(0, 1).reshape(*batch.shape[:-2], *size)
    return batch.detach().to(next(model.parameters()).device, torch.float32, copy=True)
