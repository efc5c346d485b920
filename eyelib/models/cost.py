"""How large a two-view model is, and how much arithmetic and memory one eye takes."""

import weakref
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode


def count_cost(model: nn.Module, image_size: int) -> dict[str, float]:
    """Parameters, and the operations in one forward pass's convolutions and matrix products."""
    # The counter can't see inside the CPU's fused attention.
    with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):
        model(torch.zeros(1, 2, 3, image_size, image_size))
    return {
        "million parameters": sum(weights.numel() for weights in model.parameters()) / 1e6,
        "GFLOPs for an eye": counter.get_total_flops() / 1e9,
    }


class TensorMemory(TorchFunctionMode):
    """Inside, `peak` follows the most bytes that new tensors have held at once, on any device."""

    held = peak = 0

    def __torch_function__(
        self, func: Callable, types: object, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        result = func(*args, **kwargs or {})
        given = [arg.untyped_storage() for arg in args if isinstance(arg, Tensor)]
        if isinstance(result, Tensor) and not any(result.untyped_storage() is s for s in given):
            storage = result.untyped_storage()
            self._change(storage.nbytes())
            weakref.finalize(storage, self._change, -storage.nbytes())
        return result

    def _change(self, size: int) -> None:
        self.held += size
        self.peak = max(self.peak, self.held)
