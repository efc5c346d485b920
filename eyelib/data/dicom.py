"""The picture in a DICOM file. Only this file uses pydicom, and no tag leaves it."""

import warnings
from pathlib import Path

import numpy as np


def is_dicom(path: Path) -> bool:
    """By its content, because devices give such files any extension, or none."""
    with path.open("rb") as file:
        return file.read(132)[128:] == b"DICM"


def read_dicom(path: Path, most_pixels: int) -> np.ndarray:
    """uint8, grey (height, width) or RGB, through the file's own window if it has one."""
    import pydicom  # most users never need it
    from pydicom.pixels import apply_color_lut, apply_modality_lut

    # Its warnings and errors quote the values of tags.
    with warnings.catch_warnings(action="ignore"):
        try:
            file = pydicom.dcmread(path, defer_size="1 MB")
            frames, pixels = int(file.get("NumberOfFrames") or 1), file.Rows * file.Columns
            values = file.pixel_array if frames == 1 and pixels <= most_pixels else None
            kind, bits = file.PhotometricInterpretation, file.BitsStored
            low, span = -(2 ** (bits - 1)) * file.PixelRepresentation, 2**bits - 1
            windowed = kind.startswith("MONO") and bool(file.get("WindowWidth"))
            if values is not None and kind == "PALETTE COLOR":
                values = apply_color_lut(values, file)[..., :3]
                low, span = 0, np.iinfo(values.dtype).max
            elif values is not None and windowed:
                values = apply_modality_lut(values, file)
                centre, width = np.ravel(file.WindowCenter)[0], np.ravel(file.WindowWidth)[0]
                low, span = centre - width / 2, max(width - 1, 1)
        except Exception as error:  # pydicom raises many kinds
            raise ValueError(
                f"its DICOM pixels can't be decoded ({type(error).__name__}); export it "
                "uncompressed, or as PNG"
            ) from None
    if frames > 1:
        raise ValueError(f"it is a volume of {frames} frames, and each scan needs its own file")
    if values is None:
        raise ValueError(f"it has over {most_pixels:,} pixels")
    shares = ((values.astype(np.float32) - low) / span).clip(0, 1)
    if bits > 8 and not windowed and 0 < np.ptp(shares) < 1 / 16:
        raise ValueError("it uses few of its bits and states no window, so it would be blank")
    return np.round(255 * (1 - shares if kind == "MONOCHROME1" else shares)).astype(np.uint8)
