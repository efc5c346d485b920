import numpy as np
import pytest
import torch

from eyelib.experiments.federated_deit import FederatedDeiT
from eyelib.explain.scores import (
    centred_blob,
    delete,
    deletion_curves,
    likeness,
    mass_on,
    peak_on,
    random_maps,
    shuffled,
)

TOP_LEFT = np.array([[True, False], [False, False]])


def test_peak_and_mass_by_hand():
    maps = np.array([[[3, 1], [0, 0]], [[1, 3], [0, 0]], [[2, 2], [1, 0]], [[0, 0], [0, 0]]])
    lesions = np.stack([TOP_LEFT] * 4)
    assert peak_on(maps, lesions).tolist() == [1, 0, 0.5, 0.25]
    assert mass_on(maps, lesions).tolist() == [0.75, 0.25, 0.4, 0.25]


def test_a_random_map_scores_the_lesions_area_and_the_blob_finds_the_middle():
    lesions = np.zeros((400, 32, 32), dtype=bool)
    lesions[:, 8:24, 8:24] = True
    noise = random_maps(lesions.shape, np.random.default_rng(0))
    assert mass_on(noise, lesions).mean() == pytest.approx(0.25, abs=0.01)
    assert peak_on(centred_blob(lesions.shape), lesions).all()


def test_deletion_takes_the_hottest_pixels_and_scatters_ties():
    images = torch.rand(2, 3, 20, 20, generator=torch.Generator().manual_seed(0))
    maps = np.stack([np.arange(400.0).reshape(20, 20), np.zeros((20, 20))])
    changed = (delete(images, maps, 0.25) != images).any(dim=1)
    assert changed.sum(dim=(1, 2)).tolist() == [100, 100]
    assert changed[0, 15:].all()
    assert 30 < changed[1, 10:].sum() < 70


def test_deleting_what_a_model_reads_lowers_its_answer(smoke):
    model = FederatedDeiT(smoke).build_model(2)
    model.predict = lambda x: torch.stack([x[:, 0, :8, :8].mean((1, 2)) * 9, x[:, 0, 0, 0] * 0], 1)
    image, right = torch.zeros(1, 3, 64, 64), np.zeros((1, 64, 64))
    image[..., :8, :8] = right[..., :8, :8] = 1
    curves = deletion_curves(model, image, {"right": right, "wrong": 1 - right})
    np.testing.assert_allclose(curves["wrong"], 1 / (1 + np.exp(-9)), rtol=1e-6)
    assert (curves["right"][0, 1:] < curves["right"][0, 0] - 1e-3).all()


@pytest.mark.parametrize("head_only", [True, False])
def test_shuffling_moves_a_copys_weights_and_keeps_their_values(smoke, head_only):
    model = FederatedDeiT(smoke).build_model(7)
    torch.nn.init.normal_(model.heads.class_head.weight)
    other = shuffled(model, head_only, 0)
    for name, moved in [("heads.class_head.weight", True), ("scales.0.kernel", not head_only)]:
        before, after = (one.get_parameter(name).flatten() for one in (model, other))
        assert torch.equal(before, after) != moved
        assert torch.equal(before.sort().values, after.sort().values)


def test_likeness_is_a_rank_correlation():
    ramp = np.arange(16.0).reshape(4, 4)
    others = np.stack([ramp**3, -ramp, 0 * ramp])
    np.testing.assert_allclose(likeness(np.stack([ramp] * 3), others), [1, -1, 0])
