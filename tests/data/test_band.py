import numpy as np
import pytest
import torch
from PIL import Image

from eyelib.data.band import find_band, flattened, unflattened
from eyelib.data.boxes import covered
from eyelib.data.images import open_image
from eyelib.data.transforms import Jitter
from eyelib.devices import seeded


def scan(bend, tilt, middle, height=200, width=400):
    """Two bright layers along a parabola, and the parabola's row in each column."""
    x, y = np.linspace(-1, 1, width), np.arange(height)[:, None]
    curve = height * (middle + tilt * x + bend * x**2)
    layers = sum(level * (abs(y - curve - at) < 5) for at, level in [(-12, 130), (12, 200)])
    return (20 + layers).astype(np.uint8), curve


@pytest.mark.parametrize("seed", range(8))
def test_a_bent_and_tilted_retina_comes_out_flat_and_a_map_goes_back_onto_it(seed):
    pixels, curve = scan(
        *np.random.default_rng(seed).uniform([-0.15, -0.15, 0.45], [0.15] * 2 + [0.55])
    )
    band = find_band(image := Image.fromarray(pixels))
    flat = flattened(image, band, 64, 128)[0]
    lower_layer = (flat > 185).argmax(axis=0)
    assert np.ptp(lower_layer) <= 3
    assert (flat > 100).mean() > 3 * (pixels > 100).mean()
    back = unflattened((flat > 185).astype(float), band, *pixels.shape)
    found = np.arange(len(back)) @ back / back.sum(axis=0)
    assert np.abs(found - curve - 12).max() < 2


def test_white_corners_and_a_large_lesion_dont_bend_the_band():
    pixels, _ = scan(0.1, 0, 0.5)
    clean = find_band(Image.fromarray(pixels))
    y, x = np.indices(pixels.shape)
    pixels[x + 3 * y < 150] = 255
    pixels[45:80, 180:220] = 200
    band = find_band(Image.fromarray(pixels))
    places = np.linspace(0, 1, 9)
    assert np.abs(np.polyval(band.curve - clean.curve, places)).max() < 0.015
    assert np.polyval(band.curve, 0.5) + band.top < 45 / 200  # and the lesion is inside


def test_no_band_is_found_where_there_is_none():
    y, x = np.indices((200, 400))
    noise = np.random.default_rng(0).integers(0, 256, y.shape)
    for pixels in (0 * y, noise, 200 * (abs(x - 200) < 30), 200 * (abs(y - 100) > 85)):
        assert find_band(Image.fromarray(pixels.astype(np.uint8))) is None


@pytest.mark.parametrize("seed", range(12))
def test_a_box_follows_its_jittered_image(seed):
    box = np.array([[0.2, 0.4, 0.5, 0.55]])
    image = torch.tensor(covered(box, 200)).float().expand(3, -1, -1)
    with seeded(seed):
        moved, boxes = Jitter(degrees=180, relights=False, boxed=True)(image, box)
    rows, columns = np.nonzero(moved[0].numpy() > 0.5)
    drawn = np.array([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]) / 200
    np.testing.assert_allclose(boxes[0], drawn, atol=0.012)


def test_a_draft_is_a_small_copy_of_a_large_jpeg(tmp_path):
    large = Image.fromarray(scan(0.1, 0, 0.5, 1200, 1600)[0]).convert("RGB")
    large.save(tmp_path / "a.jpg", quality=95)
    draft = open_image(tmp_path / "a.jpg", draft=280)
    assert draft.size == (400, 300)
    assert np.abs(np.asarray(draft, int) - np.asarray(large.reduce(4))).mean() < 1
