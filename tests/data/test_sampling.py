import numpy as np
import pytest
import torch
from torchvision.transforms import v2

from eyelib.data.samplers import class_proportions, class_weights, draw_epoch, sample_probabilities
from eyelib.data.transforms import augment, mirror_and_turn
from eyelib.devices import mixed_precision, seeded

LABELS = np.array([0] * 6 + [2] * 3 + [5])  # a site may lack classes


def test_equations_1_to_3_by_hand():
    assert class_proportions(LABELS) == pytest.approx([0.6, 0.3, 0.1])
    assert class_weights(LABELS) == pytest.approx([10 / 18, 10 / 9, 10 / 3])
    assert sample_probabilities(LABELS) == pytest.approx([1 / 18] * 6 + [1 / 9] * 3 + [1 / 3])


def test_weighted_draws_balance_the_classes():
    drawn = LABELS[draw_epoch(LABELS, 30_000, True, np.random.default_rng(0))]
    assert np.bincount(drawn)[[0, 2, 5]] / 30_000 == pytest.approx([1 / 3] * 3, abs=0.01)


def test_an_unweighted_epoch_shows_each_image_once():
    assert sorted(draw_epoch(LABELS, 10, False, np.random.default_rng(0))) == list(range(10))


def test_each_image_is_mirrored_or_not_by_its_own_coin():
    image = torch.arange(3 * 8 * 8).reshape(3, 8, 8) / 192
    with seeded(0):
        copies = augment(image.expand(200, -1, -1, -1), degrees=0)
    mirrored = sum(torch.allclose(copy, image.flip(-1), atol=1e-5) for copy in copies)
    assert mirrored + sum(torch.allclose(copy, image, atol=1e-5) for copy in copies) == 200
    assert 70 < mirrored < 130


def test_turns_fill_their_range_and_stay_in_it():
    line = torch.zeros(100, 1, 65, 65)
    line[:, :, 32] = 1
    with seeded(0):
        column = augment(line, degrees=10)[:, 0, :, 52]
    rise = (column * (torch.arange(65) - 32)).sum(dim=1) / column.sum(dim=1)
    degrees = torch.rad2deg(torch.atan(rise / 20))
    assert -10.5 < degrees.min() < -8
    assert 8 < degrees.max() < 10.5


def test_a_batch_is_mirrored_and_turned_as_torchvision_does_each_image():
    images = torch.rand(4, 3, 24, 40, generator=torch.Generator().manual_seed(0))
    mirror, degrees = torch.tensor([True, False, True, False]), torch.tensor([7.0, 7, -90, 0])
    expected = [
        v2.functional.rotate(image.flip(-1) if flip else image, turn, v2.InterpolationMode.BILINEAR)
        for image, flip, turn in zip(images, mirror, degrees.tolist(), strict=True)
    ]
    ours = mirror_and_turn(images, mirror, degrees)
    torch.testing.assert_close(ours, torch.stack(expected), atol=1e-4, rtol=0)


def test_mixed_precision_leaves_the_augmentation_alone():
    images = torch.rand(2, 3, 64, 64)
    with seeded(0):
        exact = augment(images, degrees=10)
    with seeded(0), mixed_precision("cpu", "bfloat16"):
        assert torch.equal(augment(images, degrees=10), exact)
