"""Tell from its name which source an exporter or an augmenter made a file from."""

import re

import numpy as np
import pandas as pd

from eyelib.data.own.description import clean

ALTERED = (
    "aug(?:mented|mentation)?|[hv]_?flip|flip(?:ped)?(?:_?(?:[hv]|lr|ud|horizontal|vertical))?|hf|vf"
    "|mirror(?:ed)?|rot(?:ated?|ation)?|crop(?:ped)?|zoom(?:ed)?|shift(?:ed)?|shear(?:ed)?"
    "|blur(?:red)?|nois[ey]|bright(?:er|ness)?|contrast|resized|copy|orig(?:inal)?"
)
ROBOFLOW = re.compile(r"(?i)(?:[_-](?:jpe?g|png|bmp|tiff?))?\.rf\.[0-9a-z]{16,}")
AUGMENTOR = re.compile(r"^.*_original_(.+)\.\w+_[0-9a-f-]{36}$")
KERAS = re.compile(r"(?i)^((?:aug[a-z]*)?_\d+)_\d{3,7}$")  # the source's index, a random number
SUFFIXES = re.compile(rf"(?i)(?:[ _-]+(?:{ALTERED})(?:[ _-]*\d{{1,4}}(?:_\d{{3,7}})?| \(\d+\))?)+$")
PREFIXES = re.compile(rf"(?i)^(?:(?:copy of|{ALTERED})\d*[ _-]+(?:\d{{1,2}}_(?=[a-z].*\d))?)+")
GLUED = re.compile(r"(?i)^(?:flipped|mirrored|rotated|cropped)(?=\d)")
MOST_COPIES = 50  # more files of one name, such as "image", are from many sources


def without_extension(name: str) -> str:
    """A file's name, less an extension such as `.jpg`. A number such as `.001` stays."""
    return re.sub(r"\.[A-Za-z]\w{1,4}$", "", name)


def source_name(stem: str) -> str:
    """`eye3` for `eye3_jpg.rf.<hash>`, `eye3_flip` or `aug_eye3`, and any other stem as it is."""
    if indexed := KERAS.match(stem):
        return indexed[1]
    stem = AUGMENTOR.sub(r"\1", ROBOFLOW.sub("", stem))
    bare = GLUED.sub("", PREFIXES.sub("", SUFFIXES.sub("", stem)))
    return bare if re.search(r"\d", bare) else stem  # in `scan_crop_7`, the 7 names the scan


def export_sources(files: pd.Series, labels: pd.Series) -> np.ndarray:
    """A number from 0 for each file, shared by those whose names give them one source."""
    paths = [clean(file).rpartition("/") for file in files]
    table = pd.DataFrame({"folder": [path[0] for path in paths], "label": labels.to_numpy()})
    stems = pd.Series([without_extension(path[2]) for path in paths], dtype=str)
    table["source"] = stems.map(source_name)
    twice = table.assign(stem=stems).duplicated(["folder", "stem"])  # as a JPEG and as a PNG
    made = (table["source"] != stems) | twice
    if not made.any():
        return np.arange(len(table))
    # Copies may lie in other folders, unless each folder numbers its files from the start.
    if not table.assign(stem=stems)[~twice].duplicated(["label", "stem"]).any():
        table["folder"] = ""
    sources = table.groupby(["folder", "label", "source"], sort=False).ngroup()
    telling = made.groupby(sources).transform("any") & (
        sources.groupby(sources).transform("size") <= MOST_COPIES
    )
    return pd.factorize(np.where(telling, sources, -1 - table.index))[0]
