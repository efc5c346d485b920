"""Bring one picture to a model's shape, and a heat map back onto that picture."""

from typing import NamedTuple

import numpy as np
from PIL import Image

from eyelib.data.band import Band, find_band, flattened, unflattened
from eyelib.data.fundus import Enhancement, enhance
from eyelib.data.images import decode_all, decoding_key, picture
from eyelib.data.manifest import Manifest


class Framing(NamedTuple):
    """How a picture becomes an input of `height` by `width` pixels."""

    height: int
    width: int
    band: bool = False  # cut out a scan's band of retina, if it has one
    enhance: Enhancement = "none"
    draft: int = 0  # `open_image`'s

    def apply(self, image: Image.Image) -> tuple[np.ndarray, Band | None]:
        """uint8 (3, height, width), and the band that it shows, or None for the whole picture."""
        if band := self.band and find_band(image):
            return flattened(image, band, self.height, self.width), band
        resized = image.resize((self.width, self.height), Image.Resampling.BICUBIC)
        return np.asarray(enhance(resized, self.enhance)).transpose(2, 0, 1), None

    def undo(self, heat: np.ndarray, image: Image.Image) -> np.ndarray:
        """A map of `apply(image)`, as a map that can be stretched over `image` itself."""
        band = self.band and find_band(image)
        return unflattened(heat, band, image.height, image.width) if band else heat


def load_framed(manifest: Manifest, framing: Framing) -> tuple[np.ndarray, np.ndarray]:
    """Every image as read-only uint8 (rows, 3, height, width), and which have a band."""
    each = np.dtype([("pixels", np.uint8, (3, framing.height, framing.width)), ("band", bool)])

    def decode(row: int) -> np.ndarray:
        pixels, band = framing.apply(picture(manifest, row, framing.draft))
        return np.array((pixels, band is not None), each)

    framed = decode_all(manifest, decoding_key(manifest, Framing, *framing), each, decode)
    return framed["pixels"], framed["band"]
