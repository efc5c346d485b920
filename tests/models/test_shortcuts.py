"""Each exact speed-up leaves outputs and gradients as the long way round gives them."""

import pytest
import torch
from timm.models.vision_transformer import Block, ResPostBlock
from torch.nn.functional import linear

from eyelib.devices import mixed_precision, seeded
from eyelib.experiments.mixing import tokens_by_weight
from eyelib.experiments.two_view_task import build_model
from eyelib.models.lora import add_lora
from eyelib.models.shortcuts import FoldedLinear, block_at


@pytest.fixture(autouse=True)
def seed():
    with seeded(0):
        yield


def assert_same(short, long, inputs, **tolerance):
    torch.testing.assert_close(short, long, **tolerance)
    direction = torch.randn_like(long)
    ours, theirs = (torch.autograd.grad(output, inputs, direction) for output in (short, long))
    assert all(gradient.any() for gradient in theirs)
    torch.testing.assert_close(ours, theirs, **tolerance)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (Block, {"qkv_bias": True}),
        (Block, {"qk_norm": True, "init_values": 0.5, "scale_attn_norm": True}),
        (ResPostBlock, {}),
    ],
)
def test_a_block_at_some_tokens_is_the_whole_block(kind, options):
    block, wanted = kind(16, 2, **options).double(), [0, 1, 5, 6]
    tokens = torch.randn(3, 9, 16, dtype=torch.double, requires_grad=True)
    inputs = [tokens, block.attn.qkv.weight, block.mlp.fc1.weight]
    assert_same(block_at(block, tokens, wanted), block(tokens)[:, wanted], inputs)


@pytest.mark.parametrize("targets", [("query", "key"), ("value",), ("query", "key", "value")])
@pytest.mark.parametrize("bias", [True, False])
def test_folded_lora_is_pefts_own(targets, bias):
    block = Block(16, 2, qkv_bias=bias)
    add_lora(block, 3, targets)
    factors = [weights for weights in block.double().parameters() if weights.requires_grad]
    for weights in factors:
        torch.nn.init.normal_(weights)
    tokens, qkv = torch.randn(3, 9, 16, dtype=torch.double, requires_grad=True), block.attn.qkv
    by_peft = torch.cat([qkv.query(tokens), qkv.key(tokens), qkv.value(tokens)], dim=-1)
    assert_same(qkv(tokens), by_peft, [tokens, *factors])


@pytest.mark.parametrize("crossed", [True, False])
def test_a_searchs_tokens_are_the_models(smoke_two_view, crossed):
    model = build_model(smoke_two_view.but(cross_attention=crossed), boxes=False).double()
    with torch.no_grad():
        features = model.encode(torch.rand(3, 2, 3, 64, 64, dtype=torch.double))
    weight = torch.tensor(0.3, dtype=torch.double, requires_grad=True)
    short, long = tokens_by_weight(model, features)(weight), model.tokens(features, weight)
    assert_same(torch.stack(short), torch.stack(long), [weight])


@pytest.mark.parametrize(("precision", "error"), [("float32", 1e-4), ("bfloat16", 0.5)])
def test_folding_serves_an_unfrozen_weight_and_mixed_precision(precision, error):
    shapes = (2, 5, 8), (6, 8), (6,), (2, 8), (6, 2)
    tokens, weight, bias, a, b = inputs = [torch.randn(s, requires_grad=True) for s in shapes]
    with mixed_precision("cpu", precision):
        short, long = FoldedLinear.apply(*inputs), linear(tokens, weight + b @ a, bias)
    assert_same(short, long, inputs, atol=error, rtol=0)
