import socket

import numpy as np
import pytest
import torch

from eyelib.data import transforms
from eyelib.data.images import load_images
from eyelib.data.manifest import Manifest
from eyelib.data.transforms import to_tensor
from eyelib.experiments import federated_deit, teaching
from eyelib.experiments.cohort import cohort_table, rows_of
from eyelib.experiments.federated_deit import FederatedDeiT, fit_teacher, train
from eyelib.experiments.settings import settings_for
from eyelib.experiments.two_view_settings import two_view_settings
from eyelib.runs import RunWriter
from eyelib.training import probabilities

ACCELERATORS = [
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA")),
    pytest.param("mps", marks=pytest.mark.skipif(not torch.mps.is_available(), reason="no MPS")),
]


@pytest.fixture(scope="module")
def trained(phantom, smoke):
    return train(phantom, smoke)


def test_one_federated_site_equals_pooled_training(same_bits, phantom, smoke):
    alone, pooled = train(phantom, smoke.but(clients=1)), train(phantom, smoke.but(federated=False))
    assert same_bits(alone, pooled)
    assert alone.history["bytes_up"].all()
    assert not pooled.history["bytes_up"].any()


def test_a_seed_gives_the_same_bits_from_a_cold_cache_with_no_network(
    same_bits, phantom, smoke, trained, tmp_path, monkeypatch
):
    monkeypatch.setenv("EYELIB_CACHE", str(tmp_path))
    attempts = []
    for name in ("connect", "connect_ex"):
        monkeypatch.setattr(socket.socket, name, lambda _, address: attempts.append(address))
    monkeypatch.setattr(socket, "getaddrinfo", lambda *address, **_: attempts.append(address))
    outside = torch.manual_seed(123).get_state()
    assert same_bits(train(phantom, smoke), trained)
    assert torch.equal(torch.get_rng_state(), outside)
    assert attempts == []


def test_another_seed_changes_the_weights_and_not_the_split(same_bits, phantom, smoke, trained):
    other = train(phantom, smoke.but(seed=1))
    assert not same_bits(other, trained)
    assert other.cohort.equals(trained.cohort)


def test_the_order_of_rows_does_not_move_the_split(phantom, smoke, trained):
    shuffled = Manifest("phantom", phantom.root, phantom.table.sample(frac=1, random_state=0))
    assert cohort_table(shuffled, smoke).equals(trained.cohort)


def test_test_images_have_no_effect_on_training(same_bits, phantom, smoke, trained, monkeypatch):
    def with_test_images_inverted(manifest, size):
        images, rows = np.array(load_images(manifest, size)), rows_of(trained.cohort, "test")
        images[rows] = 255 - images[rows]
        return images

    for module in (federated_deit, teaching):
        monkeypatch.setattr(module, "load_images", with_test_images_inverted)
    other = train(phantom, smoke)
    assert same_bits(other, trained)
    assert other.scores("test") != trained.scores("test")


def test_frozen_weights_stay_frozen_and_the_others_move(phantom, smoke, trained):
    before = dict(FederatedDeiT(smoke).build_model(len(phantom.classes)).named_parameters())
    for name, weights in trained.model.named_parameters():
        assert torch.equal(weights, before[name]) != weights.requires_grad, name


def test_the_model_is_that_of_the_best_round(trained):
    best = trained.history["validation_macro_f1"].max()
    assert trained.scores()["macro_f1"] == pytest.approx(best)


@pytest.mark.parametrize(
    "change",
    [{"alpha": 1}, {"temperature": 5}, {"weighted_sampling": False}, {"rotation": 0}],
    ids=str,
)
def test_each_part_of_the_method_reaches_the_weights(same_bits, phantom, smoke, trained, change):
    assert not same_bits(train(phantom, smoke.but(**change)), trained)


def test_the_cached_teacher_is_the_live_one_but_for_augmentation(phantom, smoke, monkeypatch):
    def gap(settings):
        live, cached = (train(phantom, settings.but(cache_teacher=on)) for on in (False, True))
        return abs(live.history["training_loss"] - cached.history["training_loss"]).max()

    settings = smoke.but(teacher_image_size=64, precision="float32", alpha=0, rounds=1)
    assert gap(settings) > 1e-5
    monkeypatch.setattr(transforms, "augment", lambda images, degrees: images)
    assert gap(settings) < 1e-6


def test_paper_size_leaves_every_approximation_off():
    one, two = settings_for("paper"), two_view_settings("paper")
    assert (one.precision, one.cache_teacher, one.image_size) == ("float32", False, 224)
    assert (two.precision, two.caches_lower_layers) == ("float32", False)


def test_the_teacher_describes_the_test_fold_only_when_asked(phantom, smoke, monkeypatch, tmp_path):
    monkeypatch.setenv("EYELIB_CACHE", str(tmp_path))
    settings = smoke.but(precision="float32")
    teacher = fit_teacher(phantom, settings)
    test, described = rows_of(teacher.cohort, "test"), tmp_path.glob("features/*.cached")
    assert sum(len(np.load(piece)) for piece in described) == len(phantom) - len(test)
    images = to_tensor(load_images(phantom, smoke.teacher_image_size)[test[::-1]])
    expected = teacher.model(teaching.build_teacher(settings)(images))
    torch.testing.assert_close(teacher.task.logits(test[::-1]), expected, atol=1e-4, rtol=0)


def test_reuse_repeats_no_round_and_never_serves_other_settings(
    same_bits, phantom, smoke, trained, monkeypatch, capsys, tmp_path
):
    monkeypatch.setenv("EYELIB_CACHE", str(tmp_path))  # other tests reuse this model too
    assert same_bits(train(phantom, smoke, reuse=True), trained)
    assert not same_bits(train(phantom, smoke.but(seed=1), reuse=True), trained)
    assert "Reusing" not in capsys.readouterr().out
    monkeypatch.setattr(RunWriter, "checkpoint", None)  # any round would now fail
    again = train(phantom, smoke, reuse=True)
    assert same_bits(again, trained)
    assert again.history.equals(trained.history)
    assert "up to round 2." in capsys.readouterr().out


def test_the_teachers_head_is_federated_too(phantom, smoke):
    assert fit_teacher(phantom, smoke).history["bytes_up"].all()


@pytest.mark.parametrize("device", ACCELERATORS)
def test_an_accelerator_repeats_itself_and_agrees_with_the_cpu(
    same_bits, phantom, smoke, trained, device
):
    there, rows = train(phantom, smoke.but(device=device)), rows_of(trained.cohort, "validation")
    assert next(there.model.parameters()).device.type == device
    assert same_bits(train(phantom, smoke.but(device=device)), there)
    expected = probabilities(trained.task, rows)
    np.testing.assert_allclose(probabilities(there.task, rows), expected, atol=0.05)
