"""Read OCTDL (Kulyabin et al., Scientific Data 11:365, 2024): OCT B-scans of seven classes."""

from pathlib import Path

from eyelib.data.folders import list_images
from eyelib.data.manifest import Manifest
from eyelib.data.problems import DataError, Problem
from eyelib.errors import EyelibError

CLASSES = {
    "AMD": "age-related macular degeneration",
    "DME": "diabetic macular oedema",
    "ERM": "epiretinal membrane",
    "NO": "normal",
    "RAO": "retinal artery occlusion",
    "RVO": "retinal vein occlusion",
    "VID": "vitreomacular interface disease",
}


def read_octdl(folder: Path) -> Manifest:
    """Read `folder/OCTDL/<class>/<class>_<patient>_<n>.jpg`; the `OCTDL` level is optional."""
    root = folder / "OCTDL" if (folder / "OCTDL").is_dir() else folder
    if missing := [label for label in CLASSES if not (root / label).is_dir()]:
        raise EyelibError(
            f"{root} lacks OCTDL's class folders {', '.join(missing)}. Unpack the whole archive "
            f"into {folder}, or move that folder away and run `eyelib fetch octdl`."
        )
    table = list_images(root, {root / label: label for label in CLASSES})
    table["patient"] = table["image"].str.extract(r"/[^/_]+_([^/_]+)_\d+(?:\.\w+)?$")
    if len(unnamed := table["image"][table["patient"].isna()]):
        kind = "These aren't named <class>_<patient>_<n>, so they have no patient. Remove them."
        raise DataError(root, [Problem(kind, detail=name) for name in unnamed])
    return Manifest("octdl", root, table)
