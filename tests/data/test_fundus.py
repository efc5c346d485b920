import numpy as np
import pandas as pd
import pytest
from PIL import Image, ImageDraw
from scipy import ndimage

from eyelib.data.fundus import enhance, isolate_fundus
from eyelib.data.groups import find_groups, patient_numbers
from eyelib.data.images import load_images, open_image
from eyelib.data.manifest import Manifest
from eyelib.data.public.eye_disease import CLASSES, read_eye_disease
from eyelib.data.views import load_views
from eyelib.errors import EyelibError

ORANGE, GREEN = (170, 80, 30), (0, 255, 0)


def photograph(surround, size=(600, 450), ellipse=(90, 15, 510, 435), text=True):
    """Green is the lettering's colour alone, so any that survives can be found."""
    image = Image.new("RGB", size, surround)
    pen = ImageDraw.Draw(image)
    for line in range(5 * text):  # it runs right up to the rim
        pen.text((2, 2 + 20 * line), "NAME 1961-04-12 no. 448120", GREEN, font_size=18)
    pen.ellipse(ellipse, ORANGE)
    return image


def has_green(pixels):
    return bool((pixels[..., 1].astype(int) > pixels[..., 0].astype(int) + 40).any())


@pytest.mark.parametrize("surround", ["black", "white", (12, 10, 9)])
@pytest.mark.parametrize(
    "ellipse",
    [(90, 15, 510, 435), (40, -35, 560, 485), (10, 10, 590, 440), (150, 40, 520, 410)],
    ids=["round", "cut off by the frame", "squeezed", "off centre"],
)
def test_only_the_fundus_is_left(surround, ellipse):
    original = photograph(surround, ellipse=ellipse)
    assert has_green(np.asarray(original))
    isolated, bounds = isolate_fundus(original)
    kept, fundus = np.asarray(isolated), (np.asarray(original) == ORANGE).all(axis=2)
    assert not kept[~fundus].any()
    assert (kept[fundus] == ORANGE).all(axis=1).mean() > 0.93
    np.testing.assert_allclose(bounds, np.clip(ellipse, 0, [600, 450] * 2), atol=12)


@pytest.mark.parametrize("seed", range(30))
def test_in_any_framing_the_retina_stays_and_the_text_goes(seed):
    random = np.random.default_rng(seed)
    radius = random.integers(150, 400)
    # Half the width and height that the camera keeps, and the padding that someone added
    kept = (radius * random.uniform(0.65, 1.15, 2)).astype(int)
    padding = (radius * random.choice([0, 0, 0.1, 0.4], 2)).astype(int)
    (width, height), middle = 2 * (kept + padding), kept + padding
    y, x = np.ogrid[:height, :width]
    inside = np.hypot(x - middle[0], y - middle[1]) < radius
    inside &= (abs(x - middle[0]) <= kept[0]) & (abs(y - middle[1]) <= kept[1])
    image = Image.new("RGB", (width, height), "white" if seed % 5 == 0 else "black")
    for left in (3, width // 3):
        ImageDraw.Draw(image).text((left, 2), "NAME 448120", GREEN, font_size=radius // 14)
    image.paste(ORANGE, mask=Image.fromarray(inside))
    isolated = np.asarray(isolate_fundus(image)[0])
    assert isolated[inside].any(axis=1).mean() > 0.95
    # A letter that touches the retina may leave a sliver.
    assert not has_green(isolated[~ndimage.binary_dilation(inside, iterations=width // 100)])


def test_a_glow_that_hides_half_the_rim_is_removed_too():
    image = Image.new("RGB", (600, 400))
    pen = ImageDraw.Draw(image)
    pen.rectangle((0, 0, 480, 400), (14, 4, 4))
    pen.rectangle((0, 0, 12, 400), "black")
    pen.ellipse((45, -35, 515, 435), ORANGE)
    kept, fundus = np.asarray(isolate_fundus(image)[0]), (np.asarray(image) == ORANGE).all(axis=2)
    assert not kept[~fundus].any()
    assert kept[fundus].any(axis=1).mean() > 0.93


def test_a_photograph_with_no_surround_stays_whole():
    outer_eye = Image.new("RGB", (80, 60), (190, 140, 120))
    assert isolate_fundus(outer_eye) == (outer_eye, (0, 0, 80, 60))


def test_paper_1_sees_no_lettering_either(tmp_path):
    for name in CLASSES:
        (tmp_path / "Original Dataset" / name).mkdir(parents=True)
        photograph("black").save(tmp_path / "Original Dataset" / name / "1.jpg", quality=95)
    manifest = read_eye_disease(tmp_path)
    assert has_green(np.asarray(open_image(manifest.paths[0])))
    assert not has_green(load_images(manifest, 224).transpose(0, 2, 3, 1))


def test_a_blank_photograph_is_named(tmp_path):
    photograph("black").save(tmp_path / "good.png")
    Image.new("RGB", (60, 60)).save(tmp_path / "blank.png")
    table = pd.DataFrame({"macula": ["good.png", "blank.png"], "label": ["0", "1"]})
    manifest = Manifest("drtid", tmp_path, table.assign(disc="good.png"), fundus=True)
    with pytest.raises(EyelibError, match=r"blank\.png.*no fundus"):
        load_views(manifest, 32, "local")


def test_equalising_flattens_the_histogram_inside_alone(eyes):
    fundus = isolate_fundus(open_image(eyes.paths[2]))[0]
    inside, result = np.asarray(fundus).any(axis=2), np.asarray(enhance(fundus, "equalise"))
    assert not result[~inside].any()
    quartiles = np.percentile(result[inside][:, 0], [25, 50, 75])
    np.testing.assert_allclose(quartiles, [64, 128, 192], atol=6)


def test_local_contrast_drops_a_shadow_and_keeps_a_dot():
    pixels = np.tile(np.linspace(60, 200, 200)[None, :, None], (200, 1, 3))
    pixels[99:102, 49:52] -= 30
    result = np.asarray(enhance(Image.fromarray(pixels.astype(np.uint8)), "local")).astype(int)
    assert abs(result[20:40, 40:60].mean() - result[20:40, 140:160].mean()) < 10
    assert result[100, 50, 0] < result[20:180, 80:180].min() - 50


def test_strangers_stay_apart_and_both_eyes_together(eyes):
    assert pd.crosstab(find_groups(eyes), patient_numbers(eyes)).gt(0).sum().eq(1).all()
    assert len(set(find_groups(eyes))) == eyes.table["patient"].nunique()


def test_a_resaved_disc_view_joins_two_patients(eyes, tmp_path):
    table = eyes.table.iloc[[2, 4, 6]].filter(["macula", "disc", "label", "patient"])
    for name in [*table["macula"], *table["disc"]]:
        (tmp_path / name).write_bytes((eyes.root / name).read_bytes())
    copy = open_image(tmp_path / table["disc"].iloc[0]).resize((200, 200))
    copy.save(tmp_path / table["disc"].iloc[2], quality=75)
    assert find_groups(Manifest("drtid", tmp_path, table, fundus=True)).tolist() == [0, 1, 0]
