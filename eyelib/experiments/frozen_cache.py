"""Cache what frozen layers make of each image, under a digest of their weights and their code."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib.metadata import version

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from eyelib.cache import cached_array, cached_bytes
from eyelib.data.transforms import to_tensor
from eyelib.devices import mixed_precision
from eyelib.fingerprint import Fingerprint, fingerprint
from eyelib.models.pooled_net import PooledNet
from eyelib.models.view_encoder import ViewEncoder
from eyelib.storage import digest

LIBRARIES = [f"{name} {version(name)}" for name in ("torch", "torchvision", "timm", "peft", "flwr")]
IMAGES_PER_PIECE = 16  # each piece is a file, so an interrupted pass loses only a few seconds


def cached_features(
    images: np.ndarray,
    network: Callable[[Tensor], Tensor],
    device: str,
    precision: str = "float32",
    rows: np.ndarray | None = None,
    owner: str = "",
) -> Tensor:
    """The outputs of a frozen `network` for uint8 `images`, or for those `rows` of them."""

    def features(piece: np.ndarray) -> np.ndarray:
        with torch.no_grad(), mixed_precision(device, precision):
            return network(to_tensor(piece, device)).float().cpu().numpy()

    how, pieces = fingerprint(network, to_tensor, device, precision, LIBRARIES), []
    rows = np.arange(len(images)) if rows is None else rows
    for start in tqdm(range(0, len(rows), IMAGES_PER_PIECE), "Features", leave=False, delay=2):
        piece = images[rows[start : start + IMAGES_PER_PIECE]]
        key = digest(how, str(piece.shape), piece.tobytes())
        pieces.append(cached_array("features", key, partial(features, piece), owner))
    return torch.from_numpy(np.concatenate(pieces))


@contextmanager
def overriding(layer: nn.Module, **methods: object) -> Iterator[None]:
    """Inside, one layer has those `methods`, or other attributes, in place of its own."""
    before = {name: vars(layer)[name] for name in methods if name in vars(layer)}
    vars(layer).update(methods)
    try:
        yield
    finally:
        for name in methods:
            delattr(layer, name)
        vars(layer).update(before)


@contextmanager
def cached_early_layers(model: nn.Module, owner: str = "", store: bool = True) -> Iterator[None]:
    """Inside, the model's view encoders read `forward_early` from the cache, in float16.

    Layers that vary in training, or run a reader's own code are simply called. Without `store`,
    the numbers are rounded as the cache's are, but nothing is written.
    """
    with ExitStack() as stack:
        for encoder in (layer for layer in model.modules() if isinstance(layer, ViewEncoder)):
            layers = encoder.early_layers()
            code = Fingerprint(type(encoder), vars(encoder).get("forward_early"), layers, LIBRARIES)
            if not (code.own or any(_varies(layer, encoder.cnn) for layer in layers.modules())):
                cached = partial(_by_image, encoder.forward_early, code.digest, owner, store)
                stack.enter_context(overriding(encoder, forward_early=cached))
        yield


@contextmanager
def cached_descriptions(model: PooledNet, owner: str = "") -> Iterator[None]:
    """Inside, a model with a frozen trunk and no boxes reads `describe` from the cache."""
    layers = nn.ModuleList([model.normalise, model.trunk, model.taps])
    options = {n: v for n, v in vars(model).items() if n in ("indices", "deviation") or callable(v)}
    code = Fingerprint(type(model), options, layers, LIBRARIES)
    if code.own or model.box_head or any(_varies(one, model.trunk) for one in layers.modules()):
        yield
        return
    describe = model.describe

    def cached(images: Tensor) -> tuple[Tensor]:
        device = images.device.type
        mixed = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)

        def features(image: Tensor) -> np.ndarray:
            # Alone, so that an entry's bits don't depend on who wrote it.
            key = digest(code.digest, device, str(mixed), image.cpu().numpy().tobytes())
            return cached_array("features", key, lambda: describe(image)[0].cpu().numpy(), owner)

        if images.requires_grad:  # a layer in front of it learns
            return (describe(images)[0],)
        return (torch.from_numpy(np.concatenate([*map(features, images.split(1))])).to(device),)

    with overriding(model, describe=cached):
        yield


def _varies(layer: nn.Module, trunk: nn.Module) -> bool:
    """Whether it learns, is random, or follows the batch. The `trunk`'s batch-norms never do."""
    options = vars(layer)
    if options.get("p") or options.get("drop_prob") or isinstance(layer, nn.RReLU):
        return True
    if "track_running_stats" in options and layer not in trunk.modules():
        return True
    return any(weights.requires_grad for weights in layer.parameters(recurse=False))


def _by_image(
    forward: Callable, network: str, owner: str, store: bool, images: Tensor
) -> tuple[Tensor, ...]:
    def encoded(image: Tensor) -> bytes:
        # Alone and in float32, so that an entry's bits don't depend on who wrote it.
        with torch.no_grad(), torch.autocast(image.device.type, enabled=False):
            cnn, vit = (grid.half().contiguous() for grid in forward(image[None]))
        return safetensors.torch.save({"cnn": cnn, "vit": vit})

    if images.requires_grad:  # a layer in front of the encoder learns
        return forward(images)
    entries = []
    for image, pixels in zip(images, images.cpu().numpy(), strict=True):
        key, make = digest(network, image.device.type, pixels.tobytes()), partial(encoded, image)
        entry = cached_bytes("lower-layers", key, make, owner) if store else make()
        entries.append(safetensors.torch.load(entry))
    grids = (torch.cat([entry[name].float() for entry in entries]) for name in ("cnn", "vit"))
    return tuple(grid.to(images.device) for grid in grids)
