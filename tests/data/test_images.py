import numpy as np
import pytest
from PIL import Image

from eyelib.data import images
from eyelib.data.catalogue import load_dataset
from eyelib.data.images import load_images, open_image
from eyelib.errors import EyelibError

GREY = np.arange(24 * 10, dtype=np.uint8).reshape(10, 24)


def turned(path):
    exif = Image.Exif()
    exif[0x0112] = 6  # "turn me clockwise"
    Image.fromarray(np.rot90(GREY)).save(path, "PNG", exif=exif)


@pytest.mark.parametrize(
    "save",
    [
        lambda path: Image.fromarray(GREY).save(path, "PNG"),
        lambda path: Image.fromarray(GREY).convert("RGBA").save(path, "PNG"),
        lambda path: Image.fromarray(GREY).convert("P").save(path, "BMP"),
        lambda path: Image.fromarray(GREY.astype(np.uint16) * 257).save(path, "TIFF"),
        lambda path: Image.fromarray(~(GREY.astype(np.uint16) * 257)).save(
            path, "TIFF", tiffinfo={262: 0}
        ),
        turned,
    ],
)
def test_each_encoding_gives_the_same_pixels_whatever_the_extension(tmp_path, save):
    save(tmp_path / "scan.jpg")
    assert np.array_equal(open_image(tmp_path / "scan.jpg"), np.dstack([GREY] * 3))


def test_twelve_bits_in_sixteen_are_refused_and_not_read_as_black(tmp_path):
    Image.fromarray(GREY.astype(np.uint16) * 16).save(tmp_path / "scan.png")
    with pytest.raises(ValueError, match="12 of its 16 bits"):
        open_image(tmp_path / "scan.png")


def test_stated_bits_give_the_same_pixels(tmp_path):
    Image.fromarray(np.round(GREY / 255 * 4095).astype(np.uint16)).save(tmp_path / "scan.tif")
    assert np.array_equal(open_image(tmp_path / "scan.tif", bits=12), np.dstack([GREY] * 3))
    with pytest.raises(ValueError, match="more than the 10"):
        open_image(tmp_path / "scan.tif", bits=10)


WIDE = GREY.astype(np.int64)
WINDOW = {"WindowCenter": 28, "WindowWidth": 256, "RescaleSlope": 0.5, "RescaleIntercept": -600}
TABLE = (np.arange(256, dtype="<u2")[::-1] * 257).tobytes()
PALETTE = {f"{c}PaletteColorLookupTableData": TABLE for c in ("Red", "Green", "Blue")}
PALETTE |= {name.replace("Data", "Descriptor"): [256, 0, 16] for name in PALETTE}


@pytest.mark.parametrize(
    ("pixels", "kind", "bits", "tags"),
    [
        (GREY, "MONOCHROME2", 8, {}),
        (255 - GREY, "MONOCHROME1", 8, {}),
        (np.dstack([GREY] * 3), "RGB", 8, {}),
        (255 - GREY, "PALETTE COLOR", 8, PALETTE),
        (np.round(WIDE / 255 * 4095).astype(np.uint16), "MONOCHROME2", 12, {}),
        ((WIDE * 257 - 2**15).astype(np.int16), "MONOCHROME2", 16, {}),
        ((WIDE * 2 + 1000).astype(np.uint16), "MONOCHROME2", 16, WINDOW),
    ],
)
def test_dicom_gives_the_same_pixels(tmp_path, save_dicom, pixels, kind, bits, tags):
    save_dicom(tmp_path / "IM0001", pixels, kind, bits, **tags)
    assert np.array_equal(open_image(tmp_path / "IM0001"), np.dstack([GREY] * 3))


def test_a_dicom_volume_is_refused(tmp_path, save_dicom):
    save_dicom(tmp_path / "cube.dcm", np.stack([GREY] * 5))
    with pytest.raises(ValueError, match="volume of 5 frames"):
        open_image(tmp_path / "cube.dcm")


def test_images_are_decoded_once_and_again_when_a_file_changes(draw, monkeypatch):
    root = draw("a/1.png", "b/1.png")
    first = np.array(load_images(load_dataset(root), 16))
    with monkeypatch.context() as patch:
        patch.setattr(images, "open_image", lambda *_: pytest.fail("decoded twice"))
        assert np.array_equal(load_images(load_dataset(root), 16), first)
    Image.new("RGB", (30, 20), (1, 2, 3)).save(root / "b/1.png")
    assert load_images(load_dataset(root), 16)[1, :, 5, 5].tolist() == [1, 2, 3]


def test_all_unreadable_files_are_named_together(draw):
    root = draw("a/1.png", "a/cut.png", "b/1.png")
    (root / "a/cut.png").write_bytes((root / "a/cut.png").read_bytes()[:200])
    (root / "b/empty.jpg").touch()
    Image.new("1", (9000, 9000)).save(root / "b/huge.png")
    with pytest.raises(EyelibError, match=r"(?s)cut.png.*empty.jpg.*huge.png: it has over 80,"):
        load_images(load_dataset(root), 16)
