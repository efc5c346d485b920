"""Low-rank updates to a transformer's attention (paper 1, Eq. 9-13). Only this file uses peft."""

import copy
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import Linear as LoraLinear
from torch import Tensor, nn

from eyelib.errors import EyelibError, suggest
from eyelib.models.shortcuts import FoldedLinear

PROJECTIONS = ("query", "key", "value")
Model = TypeVar("Model", bound=nn.Module)


class SplitQKV(nn.Module):
    """timm's fused projection as three layers, so that peft can adapt some and not others."""

    folded = True  # False calls A and B as layers, where Opacus finds each image's gradient

    def __init__(self, fused: nn.Linear) -> None:
        super().__init__()
        self.query, self.key, self.value = (_third_of(fused, third) for third in range(3))

    def forward(self, tokens: Tensor) -> Tensor:
        """The three layers' outputs side by side, from one matrix product."""
        layers: list[Any] = [self.query, self.key, self.value]
        if not self.folded:
            return torch.cat([layer(tokens) for layer in layers], dim=-1)
        weight = torch.cat([layer.weight for layer in layers])
        bias = None if layers[0].bias is None else torch.cat([layer.bias for layer in layers])
        a, b = zip(*map(_factors, layers), strict=True)
        return FoldedLinear.apply(tokens, weight, bias, torch.cat(a), torch.block_diag(*b))


def add_lora(
    encoder: nn.Module, rank: int, targets: Sequence[str] = ("query", "key"), freeze_a: bool = False
) -> None:
    """Freeze `encoder`, and give each target in each block the weight W + AB (Eq. 9-11)."""
    for target in targets:  # peft passes over a misspelt target without a word
        if target not in PROJECTIONS:
            raise EyelibError(f"'{target}' isn't a LoRA target. {suggest(target, PROJECTIONS)}")
    for module in list(encoder.modules()):
        if isinstance(fused := getattr(module, "qkv", None), nn.Linear):
            module.qkv = SplitQKV(fused)
    # peft multiplies AB by lora_alpha / r. The paper has no such factor, so make it 1.
    config = LoraConfig(r=rank, lora_alpha=rank, target_modules=list(targets))
    inject_adapter_in_model(config, encoder)
    for layer in _adapted(encoder).values():
        layer.lora_A.requires_grad_(not freeze_a)


def lora_factors(model: nn.Module) -> dict[str, tuple[Tensor, Tensor]]:
    """A (d, r) and B (r, d) of each adapted layer, laid out as in Eq. 9, on the CPU."""
    return {
        name: (_as_in_paper(layer.lora_A), _as_in_paper(layer.lora_B))
        for name, layer in _adapted(model).items()
    }


def merge_lora(model: Model) -> Model:
    """A copy of `model` with each AB added into its W, so that it costs nothing to predict with."""
    merged = copy.deepcopy(model)
    for name, layer in _adapted(merged).items():
        layer.merge()
        merged.set_submodule(name, layer.get_base_layer())
    return merged


def _adapted(model: nn.Module) -> dict[str, LoraLinear]:
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, LoraLinear)}


def _factors(layer: nn.Linear | LoraLinear) -> tuple[Tensor, Tensor]:
    """A layer's two factors as PyTorch stores them. Without LoRA, their rank is 0."""
    if isinstance(layer, LoraLinear):
        a, b = (factor.get_parameter("default.weight") for factor in (layer.lora_A, layer.lora_B))
        return a, b
    return layer.weight[:0], layer.weight[:, :0]


def _as_in_paper(factor: nn.ModuleDict) -> Tensor:
    # PyTorch stores a weight as (out, in); the paper multiplies rows by (in, out).
    return factor.get_parameter("default.weight").detach().cpu().T.clone()


def _third_of(fused: nn.Linear, third: int) -> nn.Linear:
    layer = nn.Linear(fused.in_features, fused.out_features // 3, bias=fused.bias is not None)
    layer.load_state_dict({name: w.chunk(3)[third] for name, w in fused.state_dict().items()})
    return layer.to(fused.weight.device)
