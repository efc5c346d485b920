"""Grad-CAM++ for both models (Chattopadhay et al., 2018). Only this file uses grad-cam."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from eyelib.errors import EyelibError
from eyelib.explain.contributions import contributions
from eyelib.explain.heat import Grids, Maps, as_grid, finish
from eyelib.explain.watching import Model, as_input, watching
from eyelib.models.deit import MultiscaleDeiT
from eyelib.models.mvcavit import MVCAViT
from eyelib.models.outputs import predict_logits
from eyelib.models.pooled_net import PooledNet

Classes = int | Sequence[int] | np.ndarray | None
Evidence = tuple[Tensor, Tensor]  # a layer's output, and the score's gradient with respect to it


def grad_cam(
    model: Model,
    images: Tensor,
    classes: Classes = None,
    raw_tokens: bool = False,
    allow_constant: bool = False,
) -> Maps:
    """Where `images` raise the score of `classes`, which are by default the model's own answers.

    The DeiT gives a map for each patch scale, such as "16 px", and MVCAViT gives "CNN" and "ViT"
    maps of both views. "combined" is their mean. A constant map is an error, or else all zeros.
    `raw_tokens` leaves out `rectified`, which gives grad-cam's usual recipe for a transformer.
    The improved recipe's network needs no approximation, and gives one map of `contributions`.
    """
    batch = as_input(model, images)
    if isinstance(model, PooledNet):
        if raw_tokens:
            raise EyelibError("`raw_tokens` is an option of Grad-CAM++, for the papers' models.")
        with watching(model), torch.no_grad():
            asked = _one_hot(classes, predict_logits(model, batch))
        grids = {"contributions": contributions(model, batch, asked).clip(min=0)}
    elif isinstance(model, MultiscaleDeiT):
        grids = _by_scale(model, batch, classes, raw_tokens)
    else:
        grids = _by_network(model, batch, classes, raw_tokens)
    return finish(grids, images, allow_constant)


def rectified(activations: Tensor, gradients: Tensor) -> Evidence:
    """Each signed channel as two that are never negative: above its mean, and below it."""
    above = activations - activations.mean(dim=(2, 3), keepdim=True)
    halves = torch.cat([above, -above], dim=1).relu()
    return halves, torch.cat([gradients, -gradients], dim=1) * (halves > 0)


def _by_scale(model: MultiscaleDeiT, images: Tensor, classes: Classes, raw: bool) -> Grids:
    # After the last attention no head reads a patch, so a later layer's map would be blank.
    layer = model.blocks[-1].get_submodule("norm1")
    (evidence,) = _evidence(model, [layer], images, classes)
    return {
        f"{patch} px": _weigh_tokens(evidence, cells, raw) for patch, cells in model.patches.items()
    }


def _by_network(model: MVCAViT, images: Tensor, classes: Classes, raw: bool) -> Grids:
    encoders: list[Any] = list(model.encoders)
    layers = [layer for encoder in encoders for layer in (encoder.patterns, encoder.vit.norm)]
    found, special = _evidence(model, layers, images, classes), encoders[0].vit.num_prefix_tokens
    cnn, vit = (_by_view(found[network::2], model.views) for network in (0, 1))
    grids = {
        "CNN": [_weigh(*view) for view in cnn],
        "ViT": [_weigh_tokens(view, slice(special, None), raw) for view in vit],
    }
    unseen = 2 - model.views  # M1 never reads the disc's view
    return {name: np.stack(v + [0 * v[0]] * unseen, axis=1) for name, v in grids.items()}


def _by_view(encoders: list[Evidence], views: int) -> list[Evidence]:
    """One encoder saw the views in one batch, or two saw one each: either way, in their order."""
    activations, gradients = (torch.cat(part).chunk(views) for part in zip(*encoders, strict=True))
    return list(zip(activations, gradients, strict=True))


def _evidence(
    model: Model, layers: list[nn.Module], images: Tensor, classes: Classes
) -> list[Evidence]:
    """For each layer, all from one pass forward and one back."""
    with watching(model, layers) as outputs:
        logits = predict_logits(model, images)
        score = (logits * _one_hot(classes, logits)).sum()
        seen = [output for (output,) in outputs]
        gradients = torch.autograd.grad(score, seen)  # unlike `backward`, it sets no `grad`
    return [(output.detach(), gradient) for output, gradient in zip(seen, gradients, strict=True)]


def _one_hot(classes: Classes, logits: Tensor) -> Tensor:
    images, known = logits.shape
    asked = logits.argmax(dim=1).cpu().numpy() if classes is None else np.asarray(classes)
    in_range = asked.dtype.kind in "iu" and ((asked >= 0) & (asked < known)).all()
    if not in_range or asked.shape not in [(), (images,)]:
        raise EyelibError(
            f"`classes` can't be {classes!r}. Give a class's index, from 0 to {known - 1}, or one "
            f"for each of the {images} image(s). `manifest.classes.index(name)` finds it."
        )
    return torch.eye(known)[torch.tensor(asked).long()].to(logits.device)


def _weigh_tokens(evidence: Evidence, patches: slice, raw: bool) -> np.ndarray:
    grids = [as_grid(tokens[:, patches]) for tokens in evidence]
    return _weigh(*(grids if raw else rectified(*grids)))


def _weigh(activations: Tensor, gradients: Tensor) -> np.ndarray:
    """Grad-CAM++ of grids (B, channels, side, side).

    The package only weighs the channels. Its own hooks would mix up the views of a shared encoder,
    need an unfrozen model, and leave gradients on it.
    """
    from pytorch_grad_cam import GradCAMPlusPlus  # slow to import

    method = GradCAMPlusPlus(nn.LayerNorm(1), target_layers=[])
    arrays = (grid.cpu().numpy() for grid in (activations, gradients))
    return method.get_cam_image(None, None, None, *arrays).clip(min=0)
