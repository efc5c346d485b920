import pytest
import torch

from eyelib.devices import seeded
from eyelib.errors import EyelibError
from eyelib.models.deit import MultiscaleDeiT, PatchScale
from eyelib.models.pretrained import load_vit


@pytest.fixture(autouse=True)
def seed():
    with seeded(0), torch.no_grad():
        yield


def test_with_one_scale_it_is_timms_distilled_deit():
    deit = load_vit("deit_tiny_distilled_patch16_224", 64, pretrained=False).eval()
    deit.reset_classifier(7)
    model = MultiscaleDeiT(deit, 7, patch_sizes=[16]).eval()
    model.heads.class_head.load_state_dict(deit.head.state_dict())
    model.heads.distillation_head.load_state_dict(deit.head_dist.state_dict())
    images = torch.rand(3, 3, 64, 64)
    mean, std = (torch.tensor(deit.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
    torch.testing.assert_close(model.predict(images), deit((images - mean) / std))
    deit.set_distilled_training(True)
    torch.testing.assert_close(model(images), deit.train()((images - mean) / std))


@pytest.mark.parametrize("patch", [16, 32])
def test_equations_4_to_7_patch_by_patch(patch):
    scale = PatchScale(load_vit("test_vit", 64, pretrained=False), patch)
    image = torch.rand(3, 64, 64)
    corners = [(top, left) for top in range(0, 64, patch) for left in range(0, 64, patch)]
    squares = [image[:, top : top + patch, left : left + patch] for top, left in corners]
    patches = [(scale.kernel * square).sum(dim=(1, 2, 3)) + scale.bias for square in squares]
    expected = torch.stack([*scale.tokens[0], *patches]) + scale.positions[0]
    torch.testing.assert_close(scale(image[None])[0], expected)


def test_equation_8_gives_the_encoder_249_tokens_at_224_pixels():
    model = MultiscaleDeiT(load_vit("test_vit", 224, pretrained=False), 7)
    seen = []
    model.encoder[0].register_forward_pre_hook(lambda module, inputs: seen.append(inputs[0]))
    images = torch.rand(2, 3, 224, 224)
    model(images)
    fine, coarse = seen[0].split([2 + 14**2, 2 + 7**2], dim=1)
    assert torch.equal(fine, model.scales[0](model.normalise(images)))
    assert torch.equal(coarse, model.scales[1](model.normalise(images)))


def test_the_heads_read_the_special_tokens_of_both_scales():
    model = MultiscaleDeiT(load_vit("test_vit", 64, pretrained=False), 7)
    images = torch.rand(2, 3, 64, 64)
    encoded = model.encoder(torch.cat([s(model.normalise(images)) for s in model.scales], dim=1))
    torch.testing.assert_close(model.encode(images), (encoded[:, 0:2] + encoded[:, 18:20]) / 2)


def test_the_new_scale_starts_as_a_resampled_copy_of_the_old():
    vit = load_vit("test_vit", 64, pretrained=False)
    small = torch.rand(1, 3, 16, 16)
    doubled = torch.nn.functional.interpolate(small, size=32, mode="bicubic", antialias=True)
    answer = (PatchScale(vit, 32).kernel * doubled).sum(dim=(1, 2, 3))
    expected = (vit.patch_embed.proj.weight * small).sum(dim=(1, 2, 3))
    torch.testing.assert_close(answer, expected, atol=1e-3, rtol=0)


def test_more_blocks_than_the_trunk_has_is_refused():
    with pytest.raises(EyelibError, match="`blocks` is 99"):
        MultiscaleDeiT(load_vit("test_vit", 64, pretrained=False), 7, blocks=99)
