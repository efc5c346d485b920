"""Kinds of image, surrounds, and pairs of views that aren't what their columns say."""

import numpy as np
import pytest
from matplotlib.cbook import get_sample_data
from PIL import Image, ImageOps
from sklearn.datasets import load_sample_images

from eyelib.data.catalogue import load_dataset
from eyelib.data.images import open_image
from eyelib.data.own.kinds import kind_of
from eyelib.errors import EyelibError


def test_kinds_of_image_are_told_apart(phantom, eyes):
    random = np.random.default_rng(0)
    scans, photographs = ([open_image(at) for at in own.paths[::9]] for own in (phantom, eyes))
    other_devices = [
        lambda scan: scan.point(lambda level: 255 * (level / 255) ** 0.6),
        lambda scan: ImageOps.expand(scan, (0, scan.height)),
        lambda scan: scan.rotate(8, fillcolor="white"),
    ]
    assert {kind_of(change(scan)) for scan in scans for change in other_devices} == {"oct"}
    assert {kind_of(one) for one in photographs} == {"fundus"}
    snaps = [*map(Image.fromarray, load_sample_images().images)]
    snaps += [Image.open(get_sample_data("grace_hopper.jpg", False)), photographs[1].convert("L")]
    assert {kind_of(one.convert("RGB")) for one in snaps} == {"other"}
    assert {kind_of(Image.new("RGB", (99, 70), shade)) for shade in ("black", "red")} == {"blank"}
    assert kind_of(Image.fromarray(random.integers(0, 256, (224, 224, 3), np.uint8))) == "noise"


def test_a_coloured_surround_stops_and_no_surround_is_named(eyes, tmp_path):
    photographs = [open_image(at) for at in eyes.paths[2:26:2]]
    photographs[0] = Image.fromarray(np.asarray(photographs[0].convert("YCbCr")))
    side = photographs[1].width
    photographs[1] = photographs[1].crop((0.2 * side, 0.2 * side, 0.8 * side, 0.8 * side))
    for n, one in enumerate(photographs):
        one.save(tmp_path / f"{n}.png")
    (tmp_path / "t.csv").write_text("image,label\n" + "".join(f"{n},{n % 2}\n" for n in range(12)))
    (tmp_path / "t.yml").write_text("modality: fundus")
    with pytest.raises(EyelibError, match="surround: any") as caught:
        load_dataset(tmp_path / "t.csv")
    assert [problem.detail for problem in caught.value.problems] == ["0.png"]
    (tmp_path / "t.yml").write_text("modality: fundus\nsurround: any")
    notes = load_dataset(tmp_path / "t.csv").notes
    assert [note.detail for note in notes if "No surround" in note.kind] == ["0.png", "1.png"]


@pytest.fixture
def pairs(eyes, tmp_path):
    """Read 20 eyes under names that say nothing, with `change` made to their files (20, 2)."""

    def read(change, description="", plain=True):
        files = eyes.table[eyes.views].to_numpy()[2:22]
        lines = ["macula,disc,label"]
        for n, own in enumerate(change(files.copy())):
            names = [f"{2 * n + view}.jpg" for view in (0, 1)] if plain else own
            for name, file in zip(names, own, strict=True):
                (tmp_path / name).write_bytes((eyes.root / file).read_bytes())
            lines.append(f"{names[0]},{names[1]},{n % 2}")
        (tmp_path / "t.csv").write_text("\n".join(lines))
        (tmp_path / "t.yml").write_text(description)
        return load_dataset(tmp_path / "t.csv")

    return read


def fellows(files):
    return np.column_stack([files[:, 0], files[np.arange(20) ^ 1, 1]])


def one_row(files, views):
    files[5] = files[5, views]
    return files


@pytest.mark.parametrize(
    ("change", "plain", "message"),
    [
        (lambda files: files[:, ::-1], True, "seem swapped"),
        (fellows, True, "different eyes"),
        (lambda files: one_row(files, [0, 0]), True, "(?s)the same file.*row 7"),
        (lambda files: one_row(files, [1, 0]), False, "(?s)names say.*swapped.*row 7"),
        (fellows, False, "named as a left eye's"),
    ],
)
def test_wrong_pairs_stop_until_they_are_vouched_for(pairs, change, plain, message):
    with pytest.raises(EyelibError, match=message):
        pairs(change, plain=plain)
    assert len(pairs(change, "views: checked", plain)) == 20


def test_right_pairs_pass_and_one_doubtful_pair_is_named(pairs):
    assert pairs(lambda files: files).notes == ()
    (note,) = pairs(lambda files: one_row(files, [1, 0])).notes
    assert ("swapped" in note.kind, note.where) == (True, "row 7")
