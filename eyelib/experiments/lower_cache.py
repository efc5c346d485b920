"""Keep what a view's frozen lower layers make of each picture, so that they see it only once."""

from collections.abc import Callable
from functools import partial
from typing import cast

import safetensors.torch
import torch
from torch import Tensor

from eyelib.cache import cached_bytes
from eyelib.experiments.two_view_settings import TwoViewSettings
from eyelib.models.mvcavit import MVCAViT
from eyelib.models.view_encoder import Features, Lower, ViewEncoder
from eyelib.storage import digest

# Part of the cache key: raise it whenever `ViewEncoder.lower` changes.
LOWER_VERSION = "1"


def encoding(
    model: MVCAViT, settings: TwoViewSettings, keep: bool = True, owner: str = ""
) -> Callable[[Tensor], Features]:
    """`model.encode`, by way of the cache where the settings allow it.

    Without `keep`, the numbers are rounded just as the cache's are, but nothing is stored.
    Give it images on the CPU: one that the cache knows then never travels to a GPU.
    """
    device = settings.device
    if not settings.caches_lower_layers:
        return lambda eyes: model.encode(eyes.to(device))
    encoders = [cast(ViewEncoder, encoder) for encoder in model.encoders]
    singles = [
        _remembered(e, device, owner) if keep else partial(_halved, e, device) for e in encoders
    ]
    return partial(model.encode, lowers=[partial(_one_by_one, one, device) for one in singles])


def _halved(encoder: ViewEncoder, device: str, image: Tensor) -> Lower:
    # Alone and in float32, so that an entry's bits don't depend on who wrote it.
    with torch.no_grad(), torch.autocast(device, enabled=False):
        return Lower(*(part.half().contiguous() for part in encoder.lower(image[None].to(device))))


def _one_by_one(single: Callable[[Tensor], Lower], device: str, images: Tensor) -> Lower:
    parts = zip(*map(single, images), strict=True)
    with torch.autocast("cpu", enabled=False):  # in bfloat16 it refuses to join float16
        joined = [torch.cat([one.cpu() for one in part]) for part in parts]
    return Lower(*(part.to(device).float() for part in joined))


def _remembered(encoder: ViewEncoder, device: str, owner: str) -> Callable[[Tensor], Lower]:
    weights = (w.cpu().numpy().tobytes() for w in encoder.lower_state())
    network = digest(LOWER_VERSION, *weights)

    def one(image: Tensor) -> Lower:
        def encoded() -> bytes:
            return safetensors.torch.save(_halved(encoder, device, image)._asdict())

        key = digest(network, device, image.cpu().numpy().tobytes())
        return Lower(**safetensors.torch.load(cached_bytes("lower-layers", key, encoded, owner)))

    return one
