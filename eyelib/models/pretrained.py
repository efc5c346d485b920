"""Networks from timm, with the weights that were asked for or a quick error. Nothing unpickled."""

import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import huggingface_hub as hub
import timm
import torch
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn

from eyelib.errors import EyelibError

WEIGHTS_FILE = "model.safetensors"
VIT = "timm/vit_{}_patch16_224.augreg_in21k_ft_in1k"
# The commits that the book's results came from, so that a new upload can't change them
REVISIONS = {
    VIT.format("tiny"): "7d3afdd0cf93ad84d986eb2d6bcc5812ebd0b106",
    VIT.format("small"): "7e2c55630205e1266030f18370f4c6ed1a514b52",
    VIT.format("base"): "2ec9fb3d7bb664aac471ac44582c94d18de33780",
    VIT.format("large"): "0930ab3308b84cb2ae091a4a80703c459412a4c7",
    "timm/resnet18.a1_in1k": "491b427b45c94c7fb0e78b5474cc919aff584bbf",
    "timm/swin_tiny_patch4_window7_224.ms_in1k": "4cc3a7275b50b53a7bec45f32c236ebe64227cff",
    "timm/mobilenetv3_large_100.ra_in1k": "96f46a1c52932f27492dff66c72378eb99b443a7",
    "timm/convnext_tiny.fb_in22k_ft_in1k": "bc48a87f119bae1b06418f5340bfa97ef75d4609",
    "facebook/dinov2-small": "ed25f3a31f01632728cabb09d1542f84ab7b0056",
}


def load_network(
    name: str, pretrained: bool = True, checkpoint: str | None = None, **options: object
) -> nn.Module:
    """timm's network `name` without its head, with the weights in `checkpoint` or on the hub."""
    plain = name.partition("@")[0]
    if not timm.is_model(plain) or ("." in plain and plain not in timm.list_pretrained(plain)):
        raise EyelibError(f"timm has no network called '{name}'. See `timm.list_pretrained()`.")
    from_hub = pretrained and not checkpoint
    given: dict[str, Any] = {"num_classes": 0, **options}
    if from_hub:
        given["pretrained_cfg_overlay"] = {"file": weights_file(name), "custom_load": False}
    network = timm.create_model(plain, from_hub, **given)
    if checkpoint:
        _load_checkpoint(network, checkpoint, name)
    return network


def load_vit(
    name: str,
    image_size: int | Sequence[int],
    pretrained: bool = True,
    checkpoint: str | None = None,
) -> VisionTransformer:
    """`load_network` of a plain ViT or DeiT, for inputs of `image_size` pixels."""
    if is_vit(name):
        vit = load_network(name, pretrained, checkpoint, img_size=image_size)
        if isinstance(vit, VisionTransformer):
            return vit
    raise EyelibError(
        f"'{name}' isn't one of timm's plain ViTs or DeiTs. Try 'vit_tiny_patch16_224'."
    )


def load_cnn(name: str, pretrained: bool = True) -> nn.Module:
    """`load_network` of a convolutional network that has stages at strides 8, 16 and 32."""
    cnn: Any = load_network(name, pretrained)
    strides = {stage["reduction"] for stage in getattr(cnn, "feature_info", [])}
    with suppress(Exception), torch.no_grad():
        grid = torch.zeros(1, 3, 64, 64)
        for layer in cnn.eval().children():  # which fails if `forward` calls them in another way
            if (grid := layer(grid)).shape[2:] == (2, 2) and {8, 16, 32} <= strides:
                return cnn
    raise EyelibError(f"`cnn` can't be '{name}'. Give a chain of stages, such as a ResNet.")


def freeze_first(network: nn.Module, share: float) -> None:
    """Freeze a network's layers from its input on, as far as they hold `share` of its weights."""
    left = share * sum(weights.numel() for weights in network.parameters())
    for weights in network.parameters():
        if (left := left - weights.numel()) < 0:
            return
        weights.requires_grad_(False)


def is_vit(name: str) -> bool:
    """Whether timm's `name` is a plain ViT or DeiT."""
    return timm.models.is_model_in_modules(name.partition("@")[0], ["vision_transformer", "deit"])


def weights_file(name: str) -> str:
    """The path of the weights `name`, or `name@revision`. Only those not cached are downloaded."""
    (name, _, stated), repository = name.partition("@"), None
    with suppress(RuntimeError):  # an unknown tag after the dot
        repository = getattr(timm.models.get_pretrained_cfg(name), "hf_hub_id", None)
    if not repository:
        raise EyelibError(f"timm has no weights called '{name}'. See `timm.list_pretrained()`.")
    revision = stated or REVISIONS.get(repository, "main")
    if isinstance(
        cached := hub.try_to_load_from_cache(repository, WEIGHTS_FILE, None, revision), str
    ):
        return cached
    try:
        # Ask once first: the download itself retries for a long time when there is no network.
        address = hub.hf_hub_url(repository, WEIGHTS_FILE, revision=revision)
        hub.get_hf_file_metadata(address, timeout=hub.constants.HF_HUB_ETAG_TIMEOUT)
        return hub.hf_hub_download(repository, WEIGHTS_FILE, revision=revision)
    except Exception as error:  # the hub raises its own errors, its HTTP client's and the system's
        raise EyelibError(
            f"Can't get the pretrained weights '{name}' ({type(error).__name__}). Connect to "
            f"huggingface.co and try again. Or run `hf download {repository} {WEIGHTS_FILE} "
            f"--revision {revision}` on a machine that can, and copy its cache (HF_HOME) here."
        ) from error


def _load_checkpoint(network: nn.Module, path: str, name: str) -> None:
    """The file must fill the whole network. Beside that it may hold a head or a decoder."""
    try:
        weights = timm.models.load_state_dict(path, weights_only=True)
        # The family's own function renames other code's layers, and resizes positions.
        if adapt := getattr(sys.modules[type(network).__module__], "checkpoint_filter_fn", None):
            weights = adapt(weights, network)
        missing, extra = network.load_state_dict(weights, strict=False)
    except Exception as error:  # each format's reader has errors of its own
        raise EyelibError(
            f"`checkpoint` ({path}) can't be read as plain weights for '{name}', and eyelib never "
            f"unpickles code. Give a state dict, best as .safetensors. ({str(error)[:200]})"
        ) from error
    layers = {key.split(".")[0] for key in network.state_dict()} - {"head"}
    if unmatched := missing + [key for key in extra if key.split(".")[0] in layers]:
        raise EyelibError(
            f"`checkpoint` ({path}) isn't for '{name}': {len(unmatched)} tensors don't match, such "
            f"as {unmatched[0]}. Name the timm network that it was trained as."
        )


class Normalise(nn.Module):
    """Shift and scale images in [0, 1] the way that a network's pretraining did."""

    mean: Tensor
    std: Tensor

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        pretraining: Any = network.pretrained_cfg
        for name in ("mean", "std"):
            self.register_buffer(name, torch.tensor(pretraining[name]).view(3, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        return (images - self.mean) / self.std
