"""Low-rank updates to a transformer's attention (paper 1, Eq. 9-13). Only this file uses peft."""

import copy
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from eyelib.errors import EyelibError, suggest

PROJECTIONS = ("query", "key", "value")
LINEARS = (*PROJECTIONS, "proj", "fc1", "fc2")  # all that a block has
Model = TypeVar("Model", bound=nn.Module)


class SplitQKV(nn.Module):
    """timm's fused projection as three layers, so that peft can adapt some and not others."""

    def __init__(self, fused: nn.Linear) -> None:
        super().__init__()
        self.query, self.key, self.value = (_third_of(fused, third) for third in range(3))

    def forward(self, tokens: Tensor) -> Tensor:
        """The three layers' outputs side by side."""
        return torch.cat([self.query(tokens), self.key(tokens), self.value(tokens)], dim=-1)


def add_lora(
    encoder: nn.Module,
    rank: int,
    targets: Sequence[str] = ("query", "key"),
    freeze_a: bool = False,
    lora_alpha: int | None = None,
) -> None:
    """Freeze `encoder`, and give each target in each block the weight W + AB (Eq. 9-11)."""
    from peft import LoraConfig, inject_adapter_in_model  # seconds, which only LoRA should pay

    for target in targets:  # peft passes over a misspelt target without a word
        if target not in LINEARS:
            raise EyelibError(f"'{target}' isn't a LoRA target. {suggest(target, LINEARS)}")
    for module in list(encoder.modules()):
        if isinstance(fused := getattr(module, "qkv", None), nn.Linear):
            module.qkv = SplitQKV(fused)
    # peft multiplies AB by lora_alpha / r. The paper has no such factor, so by default it is 1.
    config = LoraConfig(r=rank, lora_alpha=lora_alpha or rank, target_modules=list(targets))
    inject_adapter_in_model(config, encoder)
    for layer in _adapted(encoder).values():
        layer.lora_A.requires_grad_(not freeze_a)


def add_residuals(model: nn.Module) -> None:
    """Give each adapted layer a full matrix beside AB, for what averaging A and B leaves out."""
    if not _adapted(model):
        raise EyelibError("The strategy `exact_lora` needs a model with LoRA. Set `rank` above 0.")
    for layer in _adapted(model).values():
        if not hasattr(layer, "lora_residual"):
            layer.register_buffer("lora_residual", torch.zeros_like(layer.weight))
            layer.register_forward_hook(_add_residual)


def lora_factors(model: nn.Module) -> dict[str, tuple[Tensor, Tensor]]:
    """A (d, r) and B (r, d) of each adapted layer, as in Eq. 9. B includes lora_alpha / r."""
    return {
        name: (_as_in_paper(layer.lora_A), layer.scaling["default"] * _as_in_paper(layer.lora_B))
        for name, layer in _adapted(model).items()
    }


def merge_lora(model: Model) -> Model:
    """A copy of `model` with each AB added into its W, so that it costs nothing to predict with."""
    merged = copy.deepcopy(model)
    for name, layer in _adapted(merged).items():
        layer.merge()
        layer.weight.data += layer.scaling["default"] * getattr(layer, "lora_residual", 0)
        merged.set_submodule(name, layer.get_base_layer())
    return merged


def _adapted(model: nn.Module) -> dict[str, Any]:
    return {name: layer for name, layer in model.named_modules() if hasattr(layer, "lora_A")}


def _add_residual(layer: Any, inputs: tuple[Tensor], outputs: Tensor) -> Tensor:  # noqa: ANN401
    return outputs + layer.scaling["default"] * inputs[0] @ layer.get_buffer("lora_residual").T


def _as_in_paper(factor: nn.ModuleDict) -> Tensor:
    # PyTorch stores a weight as (out, in); the paper multiplies rows by (in, out).
    return factor.get_parameter("default.weight").detach().cpu().T.clone()


def _third_of(fused: nn.Linear, third: int) -> nn.Linear:
    layer = nn.Linear(fused.in_features, fused.out_features // 3, bias=fused.bias is not None)
    layer.load_state_dict({name: w.chunk(3)[third] for name, w in fused.state_dict().items()})
    return layer.to(fused.weight.device)
