"""The pictures in a DICOM file. Only this file uses pydicom, and no tag leaves it."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from scipy.special import expit

if TYPE_CHECKING:
    from pydicom import Dataset

PIXEL_TAGS = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")


class DicomError(ValueError):
    """Why a file gives no picture, in words that quote no tag."""


def is_dicom(path: Path) -> bool:
    """By its content, because devices give such files any extension, or none."""
    with path.open("rb") as file:
        return file.read(132)[128:] == b"DICM"


def dicom_frames(path: Path) -> int:
    """How many pictures the file holds: more than one in a volume."""
    with _opened(path) as file:
        return int(file.get("NumberOfFrames") or 1)


def read_dicom(path: Path, most_pixels: int, bits: int = 16, frame: int = 0) -> np.ndarray:
    """One frame as uint8, grey (height, width) or RGB, through the file's own window or table.

    Where it has neither, white is the largest number of `bits` bits, or of the bits stored if
    those are fewer.
    """
    from pydicom.pixels import apply_color_lut

    with _opened(path) as file:
        if file.Rows * file.Columns > most_pixels:
            raise DicomError(f"it has over {most_pixels:,} pixels")
        values, kind = _decoded(path, file, frame), file.PhotometricInterpretation
        if kind == "PALETTE COLOR":
            colours = apply_color_lut(values, file)[..., :3]
            shares = colours / np.iinfo(colours.dtype).max
        else:
            shown = _through_window(values, file, frame) if kind.startswith("MONO") else None
            shares = _by_bits(values, file, bits) if shown is None else shown
        if kind == "MONOCHROME1" or file.get("PresentationLUTShape") == "INVERSE":
            shares = 1 - shares
    return np.round(255 * shares.clip(0, 1)).astype(np.uint8)


@contextmanager
def _opened(path: Path) -> Iterator["Dataset"]:
    """The file's tags. pydicom's warnings and errors quote their values, so none gets out."""
    # GDCM imports a `dl` that Python has long lost, and fails if a user's folder has that name.
    hidden = sys.modules.setdefault("dl", None) is None  # type: ignore[arg-type]
    import pydicom  # most users never need it

    if hidden:
        sys.modules.pop("dl", None)
    with warnings.catch_warnings(action="ignore"):
        try:
            file = pydicom.dcmread(path, defer_size="1 KB")
            if not any(tag in file for tag in PIXEL_TAGS):
                raise DicomError(
                    "it is cut short before its pixels; export it again"
                    if "Rows" in file
                    else "it holds no image: it is a report, an index or a device's raw data"
                )
            yield file
        except DicomError:
            raise
        except Exception as error:  # pydicom raises many kinds
            raise DicomError(
                f"its DICOM data is damaged or of a rare form ({type(error).__name__}); export it "
                "again, uncompressed or as PNG"
            ) from None


def _decoded(path: Path, file: "Dataset", frame: int) -> np.ndarray:
    from pydicom.pixels import get_decoder, pixel_array
    from pydicom.uid import JPEGBaseline8Bit

    syntax = file.file_meta.TransferSyntaxUID
    if not get_decoder(syntax).is_available:
        raise DicomError(
            f"no decoder for {syntax.name} is installed; run `pip install python-gdcm`, or "
            "export it uncompressed"
        )
    plugin = "pillow" if syntax == JPEGBaseline8Bit else ""  # so it reads as a JPEG file does
    # From its path, pydicom reads just that frame, but it can't seek in a deflated file.
    return pixel_array(file if syntax.is_deflated else path, index=frame, decoding_plugin=plugin)


def _through_window(values: np.ndarray, file: "Dataset", frame: int) -> np.ndarray | None:
    """Grey levels from 0 to 1 by the standard's PS3.3 C.11.2, or None if no window is stated."""
    from pydicom.pixels import apply_modality_lut

    voi = _for_frame(file, frame, "FrameVOILUTSequence")
    if not (voi.get("WindowWidth") or voi.get("VOILUTSequence")):
        return None
    values = apply_modality_lut(values, _for_frame(file, frame, "PixelValueTransformationSequence"))
    if not voi.get("WindowWidth"):
        # pydicom's `apply_voi` indexes a table of 8-bit entries with 8 bits, which wraps around.
        table = voi.VOILUTSequence[0]
        entries, (_, first, depth) = table.LUTData, table.LUTDescriptor
        levels = np.frombuffer(entries, "<u2") if isinstance(entries, bytes) else np.ravel(entries)
        return np.interp(values, first + np.arange(len(levels)), levels) / (2**depth - 1)
    centre, width = (float(np.ravel(tag)[0]) for tag in (voi.WindowCenter, voi.WindowWidth))
    if voi.get("VOILUTFunction") == "SIGMOID":
        return expit(4 * (values - centre) / width)
    span = width if voi.get("VOILUTFunction") == "LINEAR_EXACT" else max(width - 1, 1)
    return (values - (centre - width / 2)) / span


def _for_frame(file: "Dataset", frame: int, sequence: str) -> "Dataset":
    """The tags of `sequence` for one frame: its own, or those all frames share, or the file's."""
    own = file.get("PerFrameFunctionalGroupsSequence", [])[frame : frame + 1]
    for groups in [*own, *file.get("SharedFunctionalGroupsSequence", [])]:
        if groups.get(sequence):
            return groups.get(sequence)[0]
    return file


def _by_bits(values: np.ndarray, file: "Dataset", bits: int) -> np.ndarray:
    if values.dtype.kind == "f":
        raise DicomError("its floating-point values have no window, and so no white level")
    stored = file.BitsStored
    if bits < 16 and bits < stored:
        if values.min() < 0 or values.max() >= 2**bits:
            raise DicomError(f"it uses more than the {bits} `bits` that the description states")
        return values / (2**bits - 1)
    lowest = -(2 ** (stored - 1)) if file.PixelRepresentation else 0
    shares = (values.astype(np.float32) - lowest) / (2**stored - 1)
    if stored > 8 and 0 < np.ptp(shares) < 1 / 16:
        used = max(8, int(values.max()).bit_length())
        raise DicomError(
            f"it uses {used} of its {stored} bits and states no window, so it would be nearly "
            f"black; write `bits: {used}` in a description: NAME.yml, beside the file, folder "
            "or table NAME"
        )
    return shares
