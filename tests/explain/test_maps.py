"""Maps against grad-cam's and timm's own output, and on lesions whose place is known."""

from copy import deepcopy

import numpy as np
import pytest
import torch
from pytorch_grad_cam import GradCAMPlusPlus
from pytorch_grad_cam.utils.model_targets import ClassifierOutputTarget
from torch.nn.functional import cross_entropy

from eyelib.devices import seeded
from eyelib.errors import EyelibError
from eyelib.experiments.federated_deit import FederatedDeiT
from eyelib.experiments.two_view import TwoView
from eyelib.explain.attention import cross_attention, rollout
from eyelib.explain.gradcam import grad_cam, rectified
from eyelib.models.lora import merge_lora
from eyelib.models.outputs import predict_logits

SCANS = torch.rand(3, 3, 64, 64, generator=torch.Generator().manual_seed(0))
EYES = torch.rand(3, 2, 3, 64, 64, generator=torch.Generator().manual_seed(0))
QUARTERS = [(0, 0), (0, 1), (1, 0), (1, 1)]


def stirred(model):
    """Heads and LoRA start at zero, where no gradient would pass."""
    with seeded(0):
        for weights in model.parameters():
            if not weights.any():
                torch.nn.init.normal_(weights, std=0.3)
    return model


@pytest.fixture
def student(smoke):
    return stirred(FederatedDeiT(smoke).build_model(4))


@pytest.fixture
def two_view(smoke_two_view):
    return stirred(TwoView(smoke_two_view).build_model(5, kinds=2))


def plant(image, row, column):
    """A bright lesion in one quarter of a 64 px image."""
    top, left = 32 * row + 6, 32 * column + 6
    image[:, top : top + 20, left : left + 20] = 1


def taught(model, shape):
    """`model`, trained to say whether there is a lesion anywhere."""
    adam = torch.optim.Adam(model.requires_grad_().parameters(), lr=1e-3)
    labels = torch.arange(8) % 2
    with seeded(0) as random:
        for _ in range(60):
            images = 0.4 * torch.rand(8, *shape)
            for item in images[1::2]:
                views = item.view(-1, 3, 64, 64)
                plant(views[random.integers(len(views))], *random.integers(2, size=2))
            cross_entropy(predict_logits(model, images), labels).backward()
            adam.step()
            adam.zero_grad()
    return model


def peak(heat):
    *view, y, x = np.unravel_index(heat.argmax(), heat.shape)
    return (*view, y // 32, x // 32)


def test_a_map_peaks_on_a_planted_lesion_at_both_scales(smoke):
    model, scans = (
        taught(FederatedDeiT(smoke).build_model(2), (3, 64, 64)),
        0.4 * SCANS[[0, 1, 2, 0]],
    )
    for scan, quarter in zip(scans, QUARTERS, strict=True):
        plant(scan, *quarter)
    maps = grad_cam(model, scans)
    assert list(maps) == ["16 px", "32 px", "combined"]
    for name, batch in maps.items():
        assert [peak(heat) for heat in batch] == QUARTERS, name


@pytest.mark.parametrize("shared", [True, False])
def test_a_map_peaks_on_a_planted_lesion_in_the_right_view(smoke_two_view, shared):
    settings = smoke_two_view.but(share_encoders=shared, halve_for_vit=False)
    model = taught(TwoView(settings).build_model(5), (2, 3, 64, 64))
    places = [(view, *quarter) for view in (0, 1) for quarter in QUARTERS]
    eyes = 0.4 * EYES[np.arange(len(places)) % 3]
    for eye, (view, *quarter) in zip(eyes, places, strict=True):
        plant(eye[view], *quarter)
    maps = grad_cam(model, eyes)
    assert list(maps) == ["CNN", "ViT", "combined"]
    for name, batch in maps.items():
        assert [peak(heat) for heat in batch] == places, name


def by_the_package(model, images, layer, reshape=None):
    class Logits(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = model

        def forward(self, batch):
            return predict_logits(
                model,
                batch if batch.shape == images.shape else batch[:, None].expand(-1, 2, -1, -1, -1),
            )

    with GradCAMPlusPlus(Logits(), [layer], reshape) as method:
        return method(
            images.reshape(len(images), -1, 64, 64)[:, :3].clone().requires_grad_(),
            [ClassifierOutputTarget(1)] * len(images),
        )


@pytest.mark.parametrize(("name", "cells", "side"), [("16 px", 2, 4), ("32 px", 20, 2)])
def test_on_raw_tokens_the_map_is_grad_cams_own(student, name, cells, side):
    def reshape(tokens):
        return tokens[:, cells : cells + side**2].reshape(3, side, side, -1).permute(0, 3, 1, 2)

    ours = grad_cam(student, SCANS, 1, raw_tokens=True, allow_constant=True)[name]
    theirs = by_the_package(student, SCANS, student.encoder[-2].norm1, reshape)
    assert theirs.any()
    np.testing.assert_allclose(ours, theirs, atol=1e-3)


def test_the_cnns_map_is_grad_cams_own_and_m1_has_none_for_the_disc(smoke_two_view):
    model = stirred(TwoView(smoke_two_view.but(variant="m1")).build_model(5))
    ours = grad_cam(model, EYES, 1)["CNN"]
    theirs = by_the_package(model, EYES, model.encoders[0].patterns)
    macula = ours[:, 0] - ours[:, 0].min(axis=(1, 2), keepdims=True)  # the blank disc is its zero
    np.testing.assert_allclose(macula / macula.max(axis=(1, 2), keepdims=True), theirs, atol=0.02)
    assert not ours[:, 1].any()


def test_rectifying_keeps_each_cells_first_order_effect():
    activations, gradients = torch.randn(2, 2, 5, 3, 3, generator=torch.Generator().manual_seed(0))
    halves, theirs = rectified(activations, gradients)
    centred = activations - activations.mean(dim=(2, 3), keepdim=True)
    assert halves.min() == 0
    torch.testing.assert_close((halves * theirs).sum(dim=1), (centred * gradients).sum(dim=1))


def timms_rollout(blocks, run):
    caught = []
    for block in blocks:
        block.attn.fused_attn = False
        block.attn.attn_drop.register_forward_hook(lambda *call: caught.append(call[2].mean(1)))
    with torch.no_grad():
        run()
    product = torch.eye(caught[0].shape[-1])
    for attention in caught:
        product = (attention + torch.eye(len(attention[0]))) / 2 @ product
    return product


def unit(grids, side):
    large = torch.nn.functional.interpolate(grids.reshape(-1, 1, side, side), 64, mode="bilinear")
    large = large.reshape(len(grids), -1)
    large = large - large.amin(dim=1, keepdim=True)
    return (large / large.amax(dim=1, keepdim=True)).numpy()


def test_rollout_is_the_product_of_timms_attention(student):
    ours = rollout(student, SCANS)
    flow = timms_rollout(student.encoder[1:-1], lambda: student(SCANS))[:, [0, 1, 18, 19]].mean(1)
    np.testing.assert_allclose(ours["16 px"].reshape(3, -1), unit(flow[:, 2:18], 4), atol=1e-3)
    np.testing.assert_allclose(ours["32 px"].reshape(3, -1), unit(flow[:, 20:], 2), atol=1e-3)


def test_rollout_follows_each_view_through_the_vit(two_view):
    ours, encoder = rollout(two_view, EYES)["ViT"], two_view.encoders[0]
    product = timms_rollout(encoder.vit.blocks, lambda: encoder.forward_early(EYES.flatten(0, 1)))
    flow = product[:, 1:, 1:].mean(dim=1).reshape(3, 2, 4)
    np.testing.assert_allclose(ours.reshape(3, -1), unit(flow, 2), atol=2e-3)


@pytest.mark.parametrize(("view", "asking"), [("macula", 0), ("disc", 1)])
def test_cross_attention_is_the_row_of_the_chosen_point(two_view, view, asking):
    ours, layer, seen = (
        cross_attention(two_view, EYES, (0.9, 0.1), view),
        two_view.cross[asking],
        [],
    )
    layer.register_forward_pre_hook(lambda module, inputs: seen.extend(inputs))
    with torch.no_grad():
        two_view(EYES)
        top_right = (layer.query(seen[0])[:, [1]] @ layer.key(seen[1]).mT / 192**0.5).softmax(-1)
    np.testing.assert_allclose(ours.reshape(3, -1), unit(top_right, 2), atol=1e-3)
    np.testing.assert_allclose(
        cross_attention(two_view, EYES[1], (0.9, 0.1), view), ours[1], atol=1e-3
    )


@pytest.fixture(params=["student", "two views with LoRA"])
def subject(request, student, smoke_two_view):
    if request.param == "student":
        return student, SCANS
    return stirred(TwoView(smoke_two_view.but(rank=2)).build_model(5, kinds=2)), EYES


@pytest.mark.parametrize("method", [grad_cam, rollout])
def test_frozen_merged_single_or_without_gradients_the_map_is_the_same(subject, method):
    model, images = subject
    expected = method(model, images)
    with torch.inference_mode():
        unrecorded = method(model, images.clone())
    others = [method(merge_lora(model), images), method(model.requires_grad_(False), images)]
    for name, heat in expected.items():
        for maps in [unrecorded, *others]:
            np.testing.assert_allclose(maps[name], heat, atol=5e-3)
        np.testing.assert_allclose(method(model, images[2])[name], heat[2], atol=5e-3)


@pytest.mark.parametrize("method", [grad_cam, rollout])
def test_the_model_is_left_as_it_was_found(subject, method):
    def state():
        modules = [(module.training, len(module._forward_hooks)) for module in model.modules()]
        return modules, [(w.requires_grad, w.grad is None) for w in model.parameters()]

    model, images = subject
    trained = next(w for w in model.train().parameters() if w.requires_grad)
    trained.grad = torch.ones_like(trained)
    before, weights = state(), deepcopy(model.state_dict())
    method(model, images)
    with pytest.raises(EyelibError, match="floats from 0 to 1"):
        method(model, 255 * images)
    assert state() == before
    assert trained.grad.eq(1).all()
    torch.testing.assert_close(model.state_dict(), weights, atol=0, rtol=0)


@pytest.mark.parametrize(("size", "patches"), [(96, (16, 32)), (64, (16,)), (48, (8, 16, 24))])
def test_any_size_of_model_maps_any_size_of_image(smoke, size, patches):
    model = stirred(FederatedDeiT(smoke.but(image_size=size, patch_sizes=patches)).build_model(4))
    for method in (grad_cam, rollout):
        maps = method(model, SCANS[0, :, :25])
        assert len(maps) == len(patches) + (len(patches) > 1)
        assert all((h.shape, h.min(), h.max()) == ((25, 64), 0, 1) for h in maps.values())


def test_a_constant_map_is_an_error(smoke):
    untrained = FederatedDeiT(smoke).build_model(4)
    with pytest.raises(EyelibError, match=r"constant for image\(s\) \[0, 1, 2\].*Train"):
        grad_cam(untrained, SCANS)
    assert not grad_cam(untrained, SCANS, allow_constant=True)["combined"].any()


@pytest.mark.parametrize("classes", [4, -1, [0, 1], "AMD", 0.5, True])
def test_a_bad_class_is_refused(student, classes):
    with pytest.raises(EyelibError, match="from 0 to 3"):
        grad_cam(student, SCANS, classes)


def test_other_bad_input_is_named(student, two_view, smoke_two_view):
    with pytest.raises(EyelibError, match=r"takes \(2, 3, height, width\)"):
        grad_cam(two_view, SCANS)
    with pytest.raises(EyelibError, match="must be a tensor, not ndarray"):
        grad_cam(student, SCANS.numpy())
    with pytest.raises(EyelibError, match="`point` can't be"):
        cross_attention(two_view, EYES, (30, 12))
    with pytest.raises(EyelibError, match="`view` can't be"):
        cross_attention(two_view, EYES, (0, 0), "left")
    with pytest.raises(EyelibError, match="no cross-attention"):
        cross_attention(TwoView(smoke_two_view.but(variant="m2")).build_model(5), EYES, (0, 0))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA")
@pytest.mark.parametrize("method", [grad_cam, rollout])
def test_cuda_gives_the_cpus_maps(subject, method):
    model, images = subject
    expected = method(model, images)
    for name, heat in method(model.cuda(), images).items():
        np.testing.assert_allclose(heat, expected[name], atol=0.05)
