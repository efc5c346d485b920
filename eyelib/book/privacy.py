"""Keep a user's images, file names and patient ids out of an executed notebook."""

from pathlib import Path

import pandas as pd
from pydantic import TypeAdapter, ValidationError

from eyelib import plots
from eyelib.data.catalogue import load_dataset
from eyelib.data.groups import find_groups
from eyelib.data.manifest import Manifest
from eyelib.data.own.checks import of_class_sizes
from eyelib.data.problems import DataError
from eyelib.errors import EyelibError

NAMING = ("id", "image", "macula", "disc", "patient", "heat_map")


def load_discreetly(dataset: str | Path, size: str, real: str, show_images: object) -> Manifest:
    """`load_dataset`. If the data is a user's, figures of images are withheld from now on."""
    show = as_switch("show_images", show_images)
    try:
        manifest = load_dataset(dataset, size == "smoke", real)
        if manifest.own and (small := list(of_class_sizes(manifest, find_groups(manifest)))):
            raise DataError(manifest.root, small)
    except DataError as error:
        raise (error if show else error.without_names()) from None
    if manifest.own and not (show or manifest.name.endswith("phantom")):
        plots.showing_images = False
    return manifest


def discreet(table: pd.DataFrame) -> pd.DataFrame:
    """`table`, without its names of files and patients wherever images are withheld."""
    hidden = [] if plots.showing_images else table.filter(NAMING)
    return table.assign(**dict.fromkeys(hidden, "withheld"))


def as_switch(name: str, value: object) -> bool:
    """True or False. papermill passes `-p flag false` as text, which Python would call true."""
    try:
        return TypeAdapter(bool).validate_python(value)
    except ValidationError:
        raise EyelibError(f"`{name}` can't be {value!r}. Give True or False.") from None
