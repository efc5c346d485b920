import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from eyelib.errors import EyelibError
from eyelib.experiments.two_view import TwoView
from eyelib.experiments.two_view_settings import two_view_settings
from eyelib.models.cost import TensorMemory, count_cost
from eyelib.models.mvcavit import CrossAttention

EYES = torch.rand(3, 2, 3, 64, 64, generator=torch.Generator().manual_seed(0))


def stirred(settings):
    """Some layers start at zero, which would hide what reaches them."""
    model, random = TwoView(settings).build_model(5, kinds=2), torch.Generator().manual_seed(0)
    for weights in model.requires_grad_(False).parameters():
        if not weights.any():
            weights.normal_(0, 0.1, generator=random)
    return model


def test_cross_attention_is_torchs_own_with_a_residual():
    layer, own, other = CrossAttention(8), torch.randn(2, 5, 8), torch.randn(2, 7, 8)
    asked = scaled_dot_product_attention(layer.query(own), layer.key(other), layer.value(other))
    torch.testing.assert_close(layer(own, other), own + asked)


@pytest.mark.parametrize(
    "cnn", ["test_resnet", "test_efficientnet", "test_convnext", "regnety_002"]
)
def test_the_encoders_two_halves_are_timms_network(smoke_two_view, cnn):
    encoder = stirred(smoke_two_view.but(cnn=cnn, cnn_stages=4)).encoders[0]
    caught = []
    encoder.patterns.register_forward_pre_hook(lambda _, inputs: caught.append(inputs[0]))
    encoder(EYES[:, 0])
    timms = encoder.cnn.forward_intermediates(encoder.for_cnn(EYES[:, 0]), intermediates_only=True)
    torch.testing.assert_close(caught[0], timms[-1], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("cnn", ["test_vit", "hrnet_w18_small", "test_resnet.nope"])
def test_a_cnn_that_is_no_chain_of_stages_is_refused(smoke_two_view, cnn):
    with pytest.raises(EyelibError, match=cnn):
        stirred(smoke_two_view.but(cnn=cnn))


@pytest.mark.parametrize("variant", ["m1", "m2", "m3", "m4"])
def test_only_m1_ignores_the_disc_view(smoke_two_view, variant):
    model, other = stirred(smoke_two_view.but(variant=variant)), EYES.clone()
    other[:, 1] = 0
    assert torch.equal(model(EYES).grades, model(other).grades) == (variant == "m1")


@pytest.mark.parametrize("crossed", [True, False])
def test_at_full_weight_only_cross_attention_lets_the_other_view_in(smoke_two_view, crossed):
    model, other = stirred(smoke_two_view.but(cross_attention=crossed)), EYES.clone()
    other[:, 1] = 0
    grades = [model.decode(model.encode(e), torch.tensor([1, 0.5])).grades for e in (EYES, other)]
    assert torch.equal(*grades) != crossed


@pytest.mark.parametrize("stages", [3, 4])
def test_an_eye_is_graded_alike_in_any_batch_even_while_training(smoke_two_view, stages):
    model = stirred(smoke_two_view.but(share_encoders=False, cnn_stages=stages)).train()
    together = model(EYES)
    torch.testing.assert_close(model(EYES[:1]).grades, together.grades[:1], atol=1e-4, rtol=0)
    assert together.proposals.boxes.shape == (3, 2, 64, 4)


def test_the_cost_matches_the_networks_published_sizes():
    cost = count_cost(TwoView(two_view_settings("paper", pretrained=False)).build_model(5), 224)
    # timm lists 11.2 and 5.5 million without their heads, and 1.82 and 1.26 G multiplications.
    assert cost["million parameters"] == pytest.approx(2 * (11.2 + 5.5), rel=0.03)
    assert cost["GFLOPs for an eye"] == pytest.approx(2 * 2 * (1.82 + 1.26), rel=0.03)


def test_peak_memory_counts_new_tensors_while_they_live_and_no_views():
    given = torch.zeros(1000)
    with TensorMemory() as memory:
        for _ in range(3):
            doubled = (given + 1).view(10, 100) * 2
            del doubled
    assert (memory.peak, memory.held) == (2 * 4000, 0)
