"""Decode a manifest's images once, into an array on disk that later runs map into memory."""

import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps
from PIL.TiffImagePlugin import PHOTOMETRIC_INTERPRETATION
from threadpoolctl import threadpool_limits
from tqdm.auto import tqdm

from eyelib.data.dicom import is_dicom, read_dicom
from eyelib.data.fundus import isolate_fundus
from eyelib.data.manifest import Manifest
from eyelib.data.problems import DataError, Problem
from eyelib.storage import atomic_write, cache_folder, digest

MAX_PIXELS = 80_000_000
# Part of the cache key: raise it whenever `open_image`, the cropping or the resizing changes.
DECODER_VERSION = "2"
DECODING_ERRORS = (OSError, ValueError, SyntaxError, Image.DecompressionBombError)


class Unreadable(DataError):
    """Some images can't be decoded. `reasons` says why, by each one's id."""

    KIND = "These images can't be read. Save them again as 8-bit PNG or JPEG, or remove them."

    def __init__(self, root: Path, reasons: dict[str, str]) -> None:
        super().__init__(
            root, [Problem(self.KIND, "", f"{n}: {why}") for n, why in reasons.items()]
        )
        self.reasons, self.args = reasons, (root, reasons)


def open_image(path: Path, bits: int = 16) -> Image.Image:
    """The picture as a viewer shows it: upright, 8-bit RGB, and black where it is transparent.

    A 16-bit file is white at the largest number of `bits` bits. DICOM states its own.
    """
    if is_dicom(path):
        return Image.fromarray(read_dicom(path, MAX_PIXELS)).convert("RGB")
    # Pillow warns of large images and of odd tags, and the tags can hold a name.
    with warnings.catch_warnings(action="ignore"), Image.open(path) as file:
        if file.width * file.height > MAX_PIXELS:
            raise ValueError(f"it has over {MAX_PIXELS:,} pixels")
        if file.format == "TIFF" and getattr(file, "n_frames", 1) > 1:
            raise ValueError("it holds several pages, and each scan needs its own file")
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


def picture(manifest: Manifest, row: int) -> Image.Image:
    """A row's image as models and figures may see it: a fundus photograph loses its surround."""
    image = open_image(manifest.paths[row], manifest.bits)
    if not manifest.fundus:
        return image
    isolated, bounds = isolate_fundus(image)
    return isolated.crop(bounds)


def decoding_key(manifest: Manifest) -> list[str]:
    """All that a manifest's decoded pixels depend on."""
    depth = f"{manifest.bits} bits" * (manifest.bits != 16)
    return [DECODER_VERSION + "fundus" * manifest.fundus + depth, *manifest.photographs.checksums]


def load_images(manifest: Manifest, size: int) -> np.ndarray:
    """Every image, squeezed to a square: read-only uint8 of shape (rows, 3, size, size)."""
    cached = cache_folder("images") / f"{digest(str(size), *decoding_key(manifest))}.npy"
    if not cached.exists():
        shape = (3, size, size)
        decode_into(cached, manifest, shape, lambda row: as_square(picture(manifest, row), size))
    return np.load(cached, mmap_mode="r")


def as_square(image: Image.Image, size: int) -> np.ndarray:
    """uint8 of shape (3, size, size)."""
    return np.asarray(image.resize((size, size), Image.Resampling.BICUBIC)).transpose(2, 0, 1)


def decode_into(
    cached: Path, manifest: Manifest, shape: tuple[int, ...], decode: Callable[[int], np.ndarray]
) -> None:
    """Write each row's pixels to one array on disk, or name all the rows that can't be read."""
    header = {"descr": "|u1", "fortran_order": False, "shape": (len(manifest), *shape)}
    problems = {}
    # Fitting a fundus is tiny algebra, which threads make ten times slower on a busy machine.
    with atomic_write(cached) as file, threadpool_limits(1, "blas"):
        np.lib.format.write_array_header_1_0(file, header)
        for row in tqdm(range(len(manifest)), "Decoding images", leave=False, delay=2):
            try:
                pixels = decode(row)
            except DECODING_ERRORS as error:
                problems[manifest.ids[row]] = str(error)
            else:
                file.write(pixels.tobytes())
        if problems:
            raise Unreadable(manifest.root, problems)
