import pytest
import torch

from eyelib.devices import seeded
from eyelib.errors import EyelibError
from eyelib.experiments.federated_deit import FederatedDeiT
from eyelib.models.lora import add_lora, lora_factors, merge_lora

IMAGES = torch.rand(2, 3, 64, 64, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def plain(smoke):
    return FederatedDeiT(smoke.but(rank=0)).build_model(7)


@pytest.fixture
def adapted(smoke):
    """A student whose B matrices are no longer zero, as after training."""
    model = FederatedDeiT(smoke.but(rank=4)).build_model(7)
    with seeded(1):
        for name, weights in model.named_parameters():
            if "lora_B" in name:
                torch.nn.init.normal_(weights)
    return model


def test_new_lora_changes_nothing(smoke, plain):
    torch.testing.assert_close(
        FederatedDeiT(smoke).build_model(7).encode(IMAGES), plain.encode(IMAGES)
    )


def test_equations_9_to_13_by_hand(plain, adapted):
    original, factors = plain.encoder[1].attn, lora_factors(adapted.encoder[1].attn)
    x = torch.randn(5, 64, generator=torch.Generator().manual_seed(0))
    w_q, w_k, w_v = original.qkv.weight.T.chunk(3, dim=1)
    b_q, b_k, b_v = original.qkv.bias.chunk(3)
    q = x @ (w_q + factors["qkv.query"][0] @ factors["qkv.query"][1]) + b_q
    k = x @ (w_k + factors["qkv.key"][0] @ factors["qkv.key"][1]) + b_k
    heads = zip(*(m.chunk(original.num_heads, dim=1) for m in (q, k, x @ w_v + b_v)), strict=True)
    attended = [(q @ k.T / original.head_dim**0.5).softmax(dim=1) @ v for q, k, v in heads]
    expected = original.proj(torch.cat(attended, dim=1))
    torch.testing.assert_close(adapted.encoder[1].attn(x[None])[0], expected)


def test_equation_14_by_hand(adapted):
    network, x = adapted.encoder[1].mlp, torch.linspace(-3, 3, 128).reshape(2, 64)
    hidden = x @ network.fc1.weight.T + network.fc1.bias
    gelu = hidden * (1 + torch.erf(hidden / 2**0.5)) / 2
    torch.testing.assert_close(network(x), gelu @ network.fc2.weight.T + network.fc2.bias)


def test_merged_equals_unmerged_and_leaves_v_untouched(plain, adapted):
    merged = merge_lora(adapted)
    assert not torch.allclose(adapted.encode(IMAGES), plain.encode(IMAGES), atol=1e-3)
    torch.testing.assert_close(merged.encode(IMAGES), adapted.encode(IMAGES), atol=1e-4, rtol=0)
    assert (len(lora_factors(merged)), len(lora_factors(adapted))) == (0, 4)
    for block in (1, 2):
        query, key, value = plain.encoder[block].attn.qkv.weight.chunk(3)
        after = merged.encoder[block].attn.qkv
        assert torch.equal(after.value.weight, value)
        assert torch.linalg.matrix_rank(after.query.weight - query, atol=1e-4) == 4
        assert torch.linalg.matrix_rank(after.key.weight - key, atol=1e-4) == 4


@pytest.mark.parametrize(("freeze_a", "matrices"), [(False, 2), (True, 1)])
def test_only_the_factors_train_in_the_encoder(plain, freeze_a, matrices):
    add_lora(plain.encoder, rank=4, freeze_a=freeze_a)
    trained = sum(w.numel() for w in plain.encoder.parameters() if w.requires_grad)
    assert trained == 2 * 2 * matrices * 64 * 4  # blocks, targets, matrices, width, rank


def test_a_misspelt_target_is_refused(plain):
    with pytest.raises(EyelibError, match="Did you mean 'key'"):
        add_lora(plain.encoder, 4, ["query", "keys"])
