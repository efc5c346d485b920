import pandas as pd
import pytest

from eyelib.data import manifest
from eyelib.data.catalogue import load_dataset
from eyelib.data.manifest import Manifest
from eyelib.data.public import eye_disease, octdl
from eyelib.errors import EyelibError

OCTDL_FILES = [f"{name}/{name.lower()}_00{n}_1.jpg" for n, name in enumerate(octdl.CLASSES)]


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.setenv("EYELIB_DATA", str(tmp_path))
    return tmp_path


@pytest.mark.parametrize("wrapper", ["octdl/OCTDL", "octdl"])
def test_octdl_takes_patients_from_names_as_text(data, draw, wrapper):
    draw(*OCTDL_FILES, root=data / wrapper)
    found = load_dataset("auto")
    assert found.name == "octdl"
    assert found.table["image"].tolist() == OCTDL_FILES
    assert found.table["patient"].tolist() == [f"00{n}" for n in range(7)]
    assert found.classes == list(octdl.CLASSES)


def test_half_unpacked_octdl_is_an_error_and_not_the_phantom(data, draw):
    draw(*OCTDL_FILES[:5], root=data / "octdl")
    with pytest.raises(EyelibError, match="lacks OCTDL's class folders RVO, VID"):
        load_dataset("auto")


@pytest.mark.parametrize("suffix", [" [Color Fundus]", "_Color Fundus"])
def test_eye_disease_reads_seven_classes_and_no_augmented_copy(data, draw, suffix):
    folders = [eye_disease.CLASSES[0] + suffix, *eye_disease.CLASSES[1:], "Glaucoma", "Healthy"]
    for part in ("Original Dataset", "Augmented Dataset"):
        draw(*(f"{name}/1.jpg" for name in folders), root=data / "eye_disease/wrapper" / part)
    found = load_dataset("eye_disease")
    assert found.table["label"].tolist() == list(eye_disease.CLASSES)
    assert all("Original Dataset" in path.parts and path.exists() for path in found.paths)


def test_auto_is_the_phantom_without_data(data):
    assert load_dataset("auto", small_phantom=True).name == "phantom"


@pytest.mark.parametrize(
    ("name", "remedy"), [("octdl", "eyelib fetch octdl"), ("octld", "Did you mean 'octdl'")]
)
def test_a_missing_data_set_says_how_to_get_it(data, name, remedy):
    with pytest.raises(EyelibError, match=remedy):
        load_dataset(name)


def test_a_missing_data_folder_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setenv("EYELIB_DATA", str(tmp_path / "nowhere"))
    with pytest.raises(EyelibError, match=r"EYELIB_DATA is .*nowhere"):
        load_dataset("auto")


def test_class_folders_pass_over_strays_and_keep_names_as_text(draw):
    root = draw("NA/é 1.PNG", "None/deep/b.jpeg", "None/._b.jpeg", "__MACOSX/NA/a.png")
    (root / "NA/Thumbs.db").touch()
    found = load_dataset(root)
    assert found.table.to_numpy().tolist() == [["NA/é 1.PNG", "NA"], ["None/deep/b.jpeg", "None"]]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["train/a/1.png", "test/a/2.png", "b/3.png"], "(?s)folders of a split.*- b"),
        (["a/1.png"], "at least two"),
        (["a/1.png", "b/1.png", "b/2.gif"], "(?s)Save them as PNG.*2.gif"),
        (["a/a_7_1.png", "b/b_8_1.png", "b/extra.png"], "b/extra.png"),
        (["a/a_1_700.png", "a/a_2_700.png", "b/b_1_800.png"], "(?s)could be the id.*a_1_700.png"),
        (["a/1.png", "b/1.png", "loose.png"], "(?s)outside any class.*loose.png"),
    ],
)
def test_a_folder_that_would_be_misread_is_refused(draw, files, message):
    with pytest.raises(EyelibError, match=message):
        load_dataset(draw(*files))


def test_images_behind_a_linked_folder_are_not_dropped_in_silence(draw):
    root = draw("scans/a/1.png", "scans/b/1.png", "elsewhere/2.png")
    (root / "scans/a/more").symlink_to(root / "elsewhere")
    with pytest.raises(EyelibError, match="(?s)links to folders.*more"):
        load_dataset(root / "scans")


def test_too_many_rows_are_refused(tmp_path):
    table = pd.DataFrame({"image": "x.png", "label": ["a"] * (manifest.MAX_IMAGES + 1)})
    with pytest.raises(EyelibError, match="over 100,000"):
        Manifest("folder", tmp_path, table)


def test_the_fingerprint_follows_content_and_not_place_or_row_order(draw, tmp_path):
    first = load_dataset(draw("a/1.png", "b/1.png", root=tmp_path / "here"))
    fingerprint = first.fingerprint
    moved = first.root.rename(tmp_path / "there")
    assert Manifest("folder", moved, first.table[::-1]).fingerprint == fingerprint
    assert load_dataset(draw("a/1.png", root=moved)).fingerprint != fingerprint
