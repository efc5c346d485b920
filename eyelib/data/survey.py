"""One pass over a data set's files, which keeps the little that all checks of its pictures need."""

import numpy as np
import pandas as pd
from PIL import Image

from eyelib.data.band import find_band
from eyelib.data.copies import SIDE, for_comparing
from eyelib.data.fundus import cropped_fundus, surround_of
from eyelib.data.images import decode_all, decoding_key, open_image
from eyelib.data.manifest import Manifest
from eyelib.data.own.kinds import kind_of

GLANCE = np.dtype(
    [
        ("grey", np.uint8, (SIDE, SIDE)),  # a small copy
        ("aspect", np.float32),
        ("kind", "U6"),  # of image
        ("surround", "U8"),
        ("band", bool),  # whether it has a band of retina
    ]
)
COMMON, COMMON_IN_A_CLASS = 0.1, 0.4  # the share of images from which a model knows their kind


def survey(manifest: Manifest) -> np.ndarray:
    """A `glance` at each row of `manifest.photographs`, read-only."""
    files = manifest.photographs

    def decode(row: int) -> np.ndarray:
        return glance(open_image(files.paths[row], files.bits), files.fundus)

    return decode_all(files, decoding_key(files, glance), GLANCE, decode)


def glance(image: Image.Image, fundus: bool) -> np.ndarray:
    """One image's GLANCE."""
    kind, surround = kind_of(image), surround_of(image) if fundus else ""
    small = for_comparing(cropped_fundus(image) if fundus else image)
    return np.array((*small, kind, surround, not fundus and find_band(image) is not None), GLANCE)


def usual_kinds(manifest: Manifest) -> list[str]:
    """The kinds of image that are common in a data set, or in any one of its classes."""
    seen = pd.get_dummies(survey(manifest)["kind"])
    by_class = seen.groupby(manifest.photographs.labels).mean()
    usual = set(seen.columns[(seen.mean() >= COMMON) | (by_class.max() >= COMMON_IN_A_CLASS)])
    if "noise" in usual:  # no sharp line divides a fine texture from a coarse one
        usual.add("other")
    return sorted(usual - {"blank"})


def modality_of(manifest: Manifest) -> str:
    """Either "fundus", "oct" or "other": as it was stated, or else as the images look."""
    if manifest.fundus:
        return "fundus"
    return manifest.modality or ("oct" if usual_kinds(manifest) == ["oct"] else "other")
