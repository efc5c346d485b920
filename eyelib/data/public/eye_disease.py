"""Read the Eye Disease Image Dataset (doi:10.17632/s9bfhswzjb.1): photographs, no patient ids."""

import re
from pathlib import Path

from eyelib.data.folders import list_images, locate, subfolders
from eyelib.data.manifest import Manifest
from eyelib.errors import EyelibError

# The seven of the ten published classes that paper 1 uses (its Table 1).
CLASSES = (
    "Central Serous Chorioretinopathy",
    "Disc Edema",
    "Macular Scar",
    "Myopia",
    "Pterygium",
    "Retinal Detachment",
    "Retinitis Pigmentosa",
)
# The sibling `Augmented Dataset` holds altered copies under the same names: reading it would leak.
ORIGINALS = "Original Dataset"


def read_eye_disease(folder: Path) -> Manifest:
    """Read `folder/Original Dataset/<class>/*.jpg`, which may lie inside one wrapping folder."""
    root = locate(folder, ORIGINALS)
    named = {at: re.sub(r"[ _]\[?Color Fundus\]?$", "", at.name) for at in subfolders(root)}
    if missing := [label for label in CLASSES if label not in named.values()]:
        raise EyelibError(f"{root} lacks {', '.join(missing)}. Unpack the whole archive there.")
    wanted = {at: label for at, label in named.items() if label in CLASSES}
    return Manifest("eye_disease", root, list_images(root, wanted), fundus=True)
