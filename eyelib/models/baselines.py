"""The ordinary networks that paper 1 compares with, by name. Only this file uses transformers."""

from typing import Any, NamedTuple, Self

import timm
import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor, nn
from torch.nn.functional import interpolate, layer_norm

from eyelib.errors import EyelibError, suggest
from eyelib.models import pretrained as trunks
from eyelib.models.pretrained import REVISIONS, Normalise, is_vit


class Source(NamedTuple):
    """Where a baseline comes from. The paper names only families, so these are small members."""

    weights: str  # timm's name, or a repository of transformers
    lora: bool = False  # otherwise every weight is fine-tuned
    side: int | None = None  # the one size that it takes; other images are resized to it
    config: dict[str, Any] | None = None  # for transformers: its shape, and no dropout


BASELINES = {
    "vit": Source("vit_tiny_patch16_224.augreg_in21k_ft_in1k", lora=True),
    "resnet": Source("resnet18.a1_in1k"),
    "dinov2": Source(
        "facebook/dinov2-small",
        config={"model_type": "dinov2", "hidden_size": 384, "num_attention_heads": 6},
    ),
    "deit": Source("deit_tiny_distilled_patch16_224.fb_in1k", lora=True),
    "vit_mae": Source("vit_base_patch16_224.mae", lora=True),
    "regnet": Source("regnety_008.pycls_in1k"),
    "convnext_v2": Source("convnextv2_femto.fcmae_ft_in1k"),
    "swin": Source("swin_tiny_patch4_window7_224.ms_in1k", side=224),
    "efficientformer": Source("efficientformer_l1.snap_dist_in1k", side=224),
    "cvt": Source("microsoft/cvt-13", config={"model_type": "cvt", "drop_path_rate": [0.0] * 3}),
    "segformer": Source("nvidia/mit-b0", config={"model_type": "segformer", "drop_path_rate": 0.0}),
}


class Baseline(nn.Module):
    """Images (B, 3, H, W) in [0, 1] to logits (B, classes), by a whole network and a new head."""

    def __init__(self, encoder: nn.Module, classes: int, side: int) -> None:
        super().__init__()
        self.normalise, self.encoder, self.side = Normalise(encoder), encoder, side
        with torch.no_grad():
            width = self.eval().encode(torch.zeros(1, 3, side, side)).shape[1]
        self.heads = nn.utils.skip_init(nn.Linear, width, classes)
        for weights in self.heads.parameters():
            nn.init.zeros_(weights)

    def encode(self, images: Tensor) -> Tensor:
        """One standardised vector for each image, so that one range of rates suits every head."""
        if images.shape[-1] != self.side:
            images = interpolate(images, self.side, mode="bilinear", antialias=True)
        features = self.encoder(self.normalise(images))
        if not isinstance(features, Tensor):  # from transformers: a grid, or tokens
            hidden = features.last_hidden_state
            features = hidden.mean(dim=(2, 3)) if hidden.ndim == 4 else hidden[:, 0]
        return layer_norm(features, features.shape[1:])

    def forward(self, images: Tensor) -> Tensor:
        return self.heads(self.encode(images))

    def train(self, mode: bool = True) -> Self:
        """Batch-norm keeps its pretrained statistics, which a run folder doesn't hold."""
        super().train(mode)
        for layer in self.modules():
            if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):
                layer.eval()
        return self


def source_of(name: str) -> Source:
    """One of `BASELINES`, or any timm network. A plain ViT takes LoRA; others are fine-tuned."""
    if name in BASELINES:
        return BASELINES[name]
    if not timm.is_model(family := name.partition("@")[0].partition(".")[0]):
        hint = suggest(name, BASELINES)
        raise EyelibError(f"`baseline` can't be '{name}'. {hint} Or see `timm.list_models()`.")
    published = timm.models.get_pretrained_cfg(family)
    fixed = published and published.fixed_input_size and not is_vit(name)
    return Source(name, is_vit(name), published.input_size[-1] if published and fixed else None)


def build_baseline(
    name: str, classes: int, image_size: int, pretrained: bool, checkpoint: str | None = None
) -> Baseline:
    """The network that `source_of` finds for `name`, under a new head."""
    source = source_of(name)
    side = source.side or image_size
    encoder: nn.Module
    if source.config and checkpoint:
        raise EyelibError(f"`checkpoint` needs a network from timm, which '{name}' isn't.")
    if source.config:
        encoder = _from_transformers(source.weights, source.config, pretrained)
    elif source.lora:
        encoder = trunks.load_vit(source.weights, side, pretrained, checkpoint)
    else:
        options = {"drop_path_rate": 0.0} if name in BASELINES else {}
        encoder = trunks.load_network(source.weights, pretrained, checkpoint, **options)
    return Baseline(encoder, classes, side)


def _from_transformers(repository: str, config: dict[str, Any], pretrained: bool) -> nn.Module:
    from transformers import AutoConfig, AutoModel

    try:
        network = (
            AutoModel.from_pretrained(repository, revision=REVISIONS.get(repository), **config)
            if pretrained
            else AutoModel.from_config(AutoConfig.for_model(**config))
        )
    except OSError as error:
        raise EyelibError(
            f"Can't get the pretrained weights '{repository}'. Connect to huggingface.co and try "
            "again, or copy a Hugging Face cache (HF_HOME) that holds them."
        ) from error
    if config["model_type"] == "dinov2":
        # CUDA has no repeatable gradient for resizing its positions, and no patch is ever masked.
        network.embeddings.position_embeddings.requires_grad_(False)
        network.embeddings.mask_token.requires_grad_(False)
    network.pretrained_cfg = {"mean": IMAGENET_DEFAULT_MEAN, "std": IMAGENET_DEFAULT_STD}
    return network
