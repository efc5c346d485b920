"""bfloat16's rounding at nearly float32's speed, for a processor that has no such instructions."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
ATTENTION = aten._scaled_dot_product_flash_attention_for_cpu.default
PRODUCTS = {
    ATTENTION,
    aten._scaled_dot_product_flash_attention_for_cpu_backward.default,
    *(op.default for op in (aten.mm, aten.addmm, aten.convolution, aten.convolution_backward)),
}


class WideProducts(TorchDispatchMode):
    """Inside, a product of bfloat16 numbers is summed in float32 and rounded, as hardware does."""

    def __torch_dispatch__(
        self, func: Callable[..., Any], types: object, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        if func not in PRODUCTS or args[0].dtype != torch.bfloat16:
            return func(*args, **kwargs or {})
        result = func(*(x.float() if isinstance(x, Tensor) else x for x in args), **kwargs or {})
        if isinstance(result, Tensor):
            return result.bfloat16()
        if func is ATTENTION:  # its second output, the softmax's normaliser, is always float32
            return result[0].bfloat16(), result[1]
        return tuple(None if part is None else part.bfloat16() for part in result)
