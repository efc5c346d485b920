"""Decode a manifest's images once, into an array on disk that later runs map into memory."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import IO

import numpy as np
from PIL import Image, ImageOps
from PIL.TiffImagePlugin import PHOTOMETRIC_INTERPRETATION

from eyelib.cache import cached_file
from eyelib.data.dicom import dicom_frames, is_dicom, read_dicom
from eyelib.data.fundus import cropped_fundus
from eyelib.data.manifest import Manifest
from eyelib.data.problems import DataError, Problem
from eyelib.fingerprint import fingerprint
from eyelib.storage import digest
from eyelib.threads import in_threads

MAX_PIXELS = 80_000_000
DECODING_ERRORS = (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError)


class Unreadable(DataError):
    """Some images can't be decoded. `reasons` says why, by each one's id."""

    KIND = "These images can't be read. Mend each as it says, or leave it out."

    def __init__(self, root: Path, reasons: dict[str, str]) -> None:
        super().__init__(
            root, [Problem(self.KIND, "", f"{n}: {why}") for n, why in reasons.items()]
        )
        self.reasons, self.args = reasons, (root, reasons)


def open_image(path: Path, bits: int = 16, frame: int | None = None, draft: int = 0) -> Image.Image:
    """The picture as a viewer shows it: upright, 8-bit RGB, and black where it is transparent.

    A 16-bit file is white at the largest number of `bits` bits, unless it is DICOM and states
    its own window. A volume needs `frame`, from 0. With `draft`, a large JPEG is decoded at a half,
    a quarter or an eighth of its size, which is far faster, but with no side under `draft` pixels.
    """
    if frame is None and (frames := count_frames(path)) > 1:
        raise ValueError(
            f"it is a volume of {frames} frames, and training needs a file for each scan"
        )
    if is_dicom(path):
        return Image.fromarray(read_dicom(path, MAX_PIXELS, bits, frame or 0)).convert("RGB")
    # Pillow warns of large images and of odd tags, and the tags can hold a name.
    with warnings.catch_warnings(action="ignore"), Image.open(path) as file:
        file.seek(frame or 0)
        if file.width * file.height > MAX_PIXELS:
            raise ValueError(f"it has over {MAX_PIXELS:,} pixels")
        if draft:
            file.draft(None, (draft, draft))
        wide = ";16" in str(file.tile)  # Pillow keeps only the high byte of 16-bit colour
        inverted = getattr(file, "tag_v2", {}).get(PHOTOMETRIC_INTERPRETATION) == 0
        image = ImageOps.exif_transpose(file)
    if wide and image.mode in ("RGB", "RGBA") and 0 < np.asarray(image)[..., :3].max() < 16:
        raise ValueError("its 16-bit colours use 12 bits or fewer, and would be nearly black")
    if image.mode in ("I", "F"):
        raise ValueError("its 32-bit values have no fixed white level")
    if image.mode.startswith("I;16"):  # Pillow would clip these at 255, not scale them
        values = np.asarray(image)
        if bits == 16 and 0 < values.max() < 2**12:
            raise ValueError("it uses 12 of its 16 bits or fewer; state `bits` in the description")
        if values.max() >= 2**bits:
            raise ValueError(f"it uses more than the {bits} `bits` that the description states")
        grey = np.round(values / ((2**bits - 1) / 255)).astype(np.uint8)
        image = Image.fromarray(255 - grey if inverted else grey)  # Pillow does so only for 8 bits
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "black"), image.convert("RGBA"))
    return image.convert("RGB")


def count_frames(path: Path) -> int:
    """How many scans a file holds: several in a DICOM volume or a TIFF of many pages."""
    with path.open("rb") as file:
        tiff = file.read(2) in (b"II", b"MM")
    if is_dicom(path):
        return dicom_frames(path)
    if not tiff:
        return 1
    with warnings.catch_warnings(action="ignore"), Image.open(path) as pages:
        return getattr(pages, "n_frames", 1)


def picture(manifest: Manifest, row: int, draft: int = 0) -> Image.Image:
    """A row's image as models and figures may see it: a fundus photograph loses its surround."""
    image = open_image(manifest.paths[row], manifest.bits, draft=draft)
    return cropped_fundus(image) if manifest.fundus else image


def decoding_key(manifest: Manifest, *more: object) -> str:
    """A cache key for what is made of a manifest's pixels. `more` is the code and the options."""
    how = fingerprint(picture, manifest.fundus, manifest.bits, *more)
    return digest(how, *manifest.photographs.checksums)


def load_images(manifest: Manifest, size: int) -> np.ndarray:
    """Every image, squeezed to a square: read-only uint8 of shape (rows, 3, size, size)."""
    key, each = decoding_key(manifest, as_square, size), np.dtype((np.uint8, (3, size, size)))
    return decode_all(manifest, key, each, lambda row: as_square(picture(manifest, row), size))


def as_square(image: Image.Image, size: int) -> np.ndarray:
    """uint8 of shape (3, size, size)."""
    return np.asarray(image.resize((size, size), Image.Resampling.BICUBIC)).transpose(2, 0, 1)


def decode_all(
    manifest: Manifest, key: str, each: np.dtype, decode: Callable[[int], np.ndarray]
) -> np.ndarray:
    """`decode` of every row, cached under `key` and mapped into memory. `each` is one row's type.

    If any rows can't be read, the error names them all.
    """

    def attempt(row: int) -> bytes | str:
        try:
            return decode(row).tobytes()
        except DECODING_ERRORS as error:
            return str(error)

    def write(file: IO[bytes]) -> None:
        reasons, rows = {}, range(len(manifest))
        decoded = in_threads(attempt, rows, "Decoding images")
        for name, result in zip(manifest.ids, decoded, strict=True):
            if isinstance(result, str):
                reasons[name] = result
            else:
                file.write(result)
        if reasons:
            raise Unreadable(manifest.root, reasons)

    path = cached_file("images", key, write, manifest.owner)
    return np.memmap(path, each, "r", shape=len(manifest))
