import argparse
import os
from http.server import BaseHTTPRequestHandler

import huggingface_hub as hub
import pytest
import safetensors.torch
import timm
import torch

from eyelib.errors import EyelibError
from eyelib.models.pretrained import load_vit
from eyelib.models.teacher import TeacherTrunk

NAME = "test_vit.r160_in1k"


@pytest.fixture
def requests(serve, tmp_path, monkeypatch):
    """What was asked of a loopback hub that is out of order. The cache of weights is empty."""
    asked = []

    class BrokenHub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            asked.append(self.path)
            self.send_error(503)

    address = serve(BrokenHub)
    template = address + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(hub.constants, "ENDPOINT", address)
    monkeypatch.setattr(hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(hub.constants, "HF_HUB_OFFLINE", False)
    return asked


def test_missing_weights_fail_at_the_first_try_with_the_remedy(requests):
    with pytest.raises(EyelibError, match=f"hf download timm/{NAME} model.safetensors"):
        load_vit(NAME, 160)
    assert len(requests) == 1


def test_cached_weights_load_with_no_request(requests, tmp_path):
    published = timm.create_model(NAME).state_dict()
    cached = tmp_path / f"models--timm--{NAME}"
    for folder in ("refs", "snapshots/abc"):
        (cached / folder).mkdir(parents=True)
    (cached / "refs/main").write_text("abc")
    safetensors.torch.save_file(published, cached / "snapshots/abc/model.safetensors")
    loaded = load_vit(NAME, 64).state_dict()
    assert torch.equal(loaded["blocks.0.attn.qkv.weight"], published["blocks.0.attn.qkv.weight"])
    assert requests == []


def test_the_books_weights_are_asked_for_by_commit(requests):
    for name in ("vit_tiny_patch16_224.augreg_in21k_ft_in1k", f"{NAME}@{'a' * 40}"):
        with pytest.raises(EyelibError, match="Can't get"):
            load_vit(name, 64)
    assert [len(path.split("/")[-2]) for path in requests] == [40, 40]


@pytest.mark.parametrize("suffix", [".safetensors", ".pth"])
def test_a_checkpoint_fills_the_trunk_at_any_size_and_its_decoder_is_left(
    requests, tmp_path, suffix
):
    weights, path = timm.create_model(NAME).state_dict(), tmp_path / f"trunk{suffix}"
    weights["decoder_embed.weight"] = torch.ones(2)
    if suffix == ".pth":  # as a masked autoencoder's training code saves it
        torch.save({"model": weights, "args": argparse.Namespace(lr=1), "epoch": 9}, path)
    else:
        safetensors.torch.save_file(weights, path)
    loaded = load_vit(NAME, 64, checkpoint=str(path)).state_dict()
    assert torch.equal(loaded["blocks.5.mlp.fc1.weight"], weights["blocks.5.mlp.fc1.weight"])
    assert requests == []


@pytest.mark.parametrize(
    "change", [{"depth": 5}, {"depth": 7}, {"init_values": 1}, {"embed_dim": 8}]
)
def test_a_checkpoint_of_another_network_is_refused(tmp_path, change):
    torch.save(timm.create_model(NAME, **change).state_dict(), tmp_path / "other.pth")
    with pytest.raises(EyelibError, match=r"`checkpoint` \(.*other.pth"):
        load_vit(NAME, 160, checkpoint=str(tmp_path / "other.pth"))


def test_a_checkpoint_never_runs_code(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"model": MakesAFolder()}, tmp_path / "trunk.pth")
    with pytest.raises(EyelibError, match="never unpickles"):
        load_vit(NAME, 160, checkpoint=str(tmp_path / "trunk.pth"))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["resnet18", "vit_tinny", "efficientvit_b0"])
def test_other_models_are_refused(name):
    with pytest.raises(EyelibError, match=f"'{name}' isn't one of timm's plain ViTs"):
        load_vit(name, 64, pretrained=False)


def test_the_teacher_reads_timms_class_token_and_mean_patch():
    vit = load_vit("test_vit", 32, pretrained=False).eval()
    images = torch.rand(2, 3, 32, 32)
    tokens = vit.forward_features((images - 0.5) / 0.5)
    expected = torch.cat([vit.pool(tokens, "token"), vit.pool(tokens, "avg")], dim=1)
    torch.testing.assert_close(TeacherTrunk(vit)(images), expected)
