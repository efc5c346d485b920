"""Two ways to the same outputs and gradients with less arithmetic. Tests hold each to that."""

from typing import Any

import torch
from timm.layers import Attention
from timm.models.vision_transformer import Block
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx
from torch.nn.functional import linear, scaled_dot_product_attention


def block_at(block: nn.Module, tokens: Tensor, wanted: list[int]) -> Tensor:
    """`block(tokens)[:, wanted]`. The other tokens give keys and values, and nothing more."""
    attention = getattr(block, "attn", None)
    if type(block) is not Block or type(attention) is not Attention or attention.gate is not None:
        return block(tokens)[:, wanted]
    if not attention.fused_attn:  # whoever turns this off wants to catch the whole matrix
        return block(tokens)[:, wanted]
    query, key, value = split_heads(attention, block.norm1(tokens))
    attended = scaled_dot_product_attention(query[:, :, wanted], key, value)
    attended = attention.proj(attention.norm(attended.transpose(1, 2).flatten(2)))
    kept = tokens[:, wanted] + block.ls1(attended)
    return kept + block.ls2(block.mlp(block.norm2(kept)))


def split_heads(attention: Attention, tokens: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The queries, keys and values (B, heads, tokens, head width) of timm's `attention`."""
    projected = attention.qkv(tokens).unflatten(-1, (3, attention.num_heads, -1))
    query, key, value = projected.permute(2, 0, 3, 1, 4)
    return attention.q_norm(query), attention.k_norm(key), value


class FoldedLinear(torch.autograd.Function):
    """`linear(tokens, weight + b @ a, bias)`, as one product forward and one wide one back.

    Left to itself, autograd would form the whole weight's gradient on its way to `a` and `b`.
    """

    @staticmethod
    def forward(
        context: FunctionCtx,
        tokens: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        a: Tensor,
        b: Tensor,
    ) -> Tensor:
        folded = torch.addmm(weight, b, a)
        context.save_for_backward(tokens, folded, a, b)
        return linear(tokens, folded, bias)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:  # noqa: ANN401
        (gradient,) = gradients
        # In mixed precision the gradient is narrower than what was saved.
        tokens, folded, a, b = (saved.to(gradient.dtype) for saved in context.saved_tensors)
        inputs, outputs = tokens.flatten(0, -2), gradient.flatten(0, -2)
        needed = context.needs_input_grad
        return (
            gradient @ folded if needed[0] else None,
            outputs.T @ inputs if needed[1] else None,
            outputs.sum(dim=0) if needed[2] else None,
            (outputs @ b).T @ inputs if needed[3] else None,
            outputs.T @ (inputs @ a.T) if needed[4] else None,
        )
