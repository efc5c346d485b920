from pathlib import Path

import numpy as np
import pydicom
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


def item(**tags):
    (one := pydicom.Dataset()).update(tags)
    return [one]


def lookup(levels, first, depth):
    table = item(LUTDescriptor=[len(levels), first, depth])
    table[0].add_new("LUTData", "OW", np.asarray(levels, "<u2").tobytes())
    return table


SHOWN = {"WindowCenter": 2550.5, "WindowWidth": 5101}
HALVED = item(RescaleSlope=0.5, RescaleIntercept=0)


@pytest.mark.parametrize(
    ("times", "tags"),
    [
        (20, {"SharedFunctionalGroupsSequence": item(FrameVOILUTSequence=item(**SHOWN))}),
        (
            40,
            {
                "PerFrameFunctionalGroupsSequence": item(FrameVOILUTSequence=item(**SHOWN)),
                "SharedFunctionalGroupsSequence": item(PixelValueTransformationSequence=HALVED),
            },
        ),
        (20, {"WindowCenter": 2550, "WindowWidth": 5100, "VOILUTFunction": "LINEAR_EXACT"}),
        (4, {"VOILUTSequence": lookup(np.arange(1024) // 4, 0, 8)}),
        (
            -1,
            {
                "VOILUTSequence": lookup(np.arange(256) * 257, 0, 16),
                "PresentationLUTShape": "INVERSE",
            },
        ),
    ],
)
def test_a_window_or_table_is_found_wherever_the_standard_keeps_it(
    tmp_path, save_dicom, times, tags
):
    pixels = (WIDE * times if times > 0 else 255 - WIDE).astype(np.uint16)
    save_dicom(tmp_path / "a.dcm", pixels, "MONOCHROME2", 16, **tags)
    assert np.array_equal(open_image(tmp_path / "a.dcm"), np.dstack([GREY] * 3))


def test_a_sigmoid_window_is_pydicoms(tmp_path, save_dicom):
    save_dicom(tmp_path / "a.dcm", GREY, WindowCenter=90, WindowWidth=70, VOILUTFunction="SIGMOID")
    theirs = pydicom.pixels.apply_windowing(GREY, pydicom.dcmread(tmp_path / "a.dcm"))
    np.testing.assert_allclose(np.asarray(open_image(tmp_path / "a.dcm"))[..., 0], theirs, atol=0.5)


def test_dicom_that_uses_few_of_its_bits_names_a_remedy_that_works(tmp_path, save_dicom):
    save_dicom(tmp_path / "a.dcm", GREY.astype(np.uint16), "MONOCHROME2", 16)
    with pytest.raises(ValueError, match="`bits: 8`"):
        open_image(tmp_path / "a.dcm")
    assert np.array_equal(open_image(tmp_path / "a.dcm", bits=8), np.dstack([GREY] * 3))


@pytest.mark.parametrize(
    ("compressed", "plain"),
    [("SC_rgb_jpeg_gdcm", "SC_rgb_rle"), ("MR_small_jpeg_ls_lossless", "MR_small")],
)
def test_lossless_jpeg_and_jpeg_ls_equal_their_plain_twins(compressed, plain):
    bundled = Path(pydicom.__file__).parent / "data/test_files"
    assert open_image(bundled / f"{compressed}.dcm") == open_image(bundled / f"{plain}.dcm")


def test_dicom_with_no_picture_says_so(tmp_path, save_dicom):
    with pytest.raises(ValueError, match="holds no image"):
        open_image(Path(pydicom.__file__).parent / "data/test_files/reportsi.dcm")
    save_dicom(tmp_path / "a.dcm", GREY)
    (tmp_path / "a.dcm").write_bytes((tmp_path / "a.dcm").read_bytes()[:-50])
    with pytest.raises(ValueError, match="damaged"):
        open_image(tmp_path / "a.dcm")


def test_a_dicom_volume_is_refused(tmp_path, save_dicom):
    save_dicom(tmp_path / "cube.dcm", np.stack([GREY] * 5))
    with pytest.raises(ValueError, match="volume of 5 frames"):
        open_image(tmp_path / "cube.dcm")


def test_images_are_decoded_once_and_again_when_a_file_changes(draw, monkeypatch):
    root = draw("a/1.png", "b/1.png")
    first = np.array(load_images(load_dataset(root), 16))
    with monkeypatch.context() as patch:
        patch.setattr(images, "in_threads", lambda *_: pytest.fail("decoded twice"))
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
