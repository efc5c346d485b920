"""What `eyelib predict` was given, as one table in the order in which it was given."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from eyelib.data.catalogue import READERS, load_dataset
from eyelib.data.description import SUFFIXES, clean, described
from eyelib.data.folders import images_under
from eyelib.data.manifest import MAX_IMAGES
from eyelib.data.problems import DataError
from eyelib.data.tables import EXCEL_SUFFIXES, PLACES, TEXT_SUFFIXES, file_in, read_manifest
from eyelib.errors import EyelibError

VIEWS = ("image", "macula", "disc")
TABLES = (*TEXT_SUFFIXES, *EXCEL_SUFFIXES, *SUFFIXES, ".xls", ".ods", ".numbers")


def read_inputs(given: Sequence[str], classes: Sequence[str], two_views: bool) -> pd.DataFrame:
    """`id` as the user wrote it, each view's whole path, `label` or "", and the file's `bits`."""
    table = pd.concat([_read(name, classes, two_views) for name in given], ignore_index=True)
    if table.empty:
        raise EyelibError(f"There is no image in {', '.join(given)}. Check the path.")
    if len(table) > MAX_IMAGES:
        raise EyelibError(f"That is over {MAX_IMAGES:,} images. Predict a part at a time.")
    return table.assign(label=table.get("label", "")).fillna({"label": ""})


def _read(name: str, classes: Sequence[str], two_views: bool) -> pd.DataFrame:
    path = Path(name).expanduser()
    if name in [*READERS, "phantom"] and not path.exists():
        manifest = load_dataset(name, real="idrid" if two_views else "octdl")
        manifest = manifest if two_views else manifest.photographs
        return _rooted(manifest.table.assign(id=manifest.ids), manifest.root)
    if not path.exists():
        raise EyelibError(f"There is no file or folder {name}. Check the path.")
    if path.is_file() and path.suffix.lower() not in TABLES:
        return pd.DataFrame({"id": [name], "image": [str(path.resolve())]})
    source, stated = described(path.resolve())
    if source.is_dir():
        table = _of_folder(source, classes)
        table["id"] = f"{name.rstrip('/')}/" * path.is_dir() + table["image"]
    else:
        table = read_manifest(source, stated)
        table["id"] = table.filter(VIEWS).iloc[:, 0]
        for view in table.filter(VIEWS):
            table[view] = [file_in(source.parent, cell) for cell in table[view]]
        for place in table.filter(PLACES):
            table[place] = pd.to_numeric(table[place].str.replace(",", "."), errors="coerce")
    if "bits" in stated.model_fields_set:
        table["bits"] = stated.bits
    return _rooted(table, source if source.is_dir() else source.parent)


def _of_folder(folder: Path, classes: Sequence[str]) -> pd.DataFrame:
    """An image has a label if a folder on its way is named after one of the run's classes."""
    images, problems = images_under(folder, folder)
    if problems:
        raise DataError(folder, problems)
    # Folders of patients may be numbered like grades, so most images must lie in a class's folder.
    ways = ([*map(clean, name.split("/")[:-1]), clean(folder.name)] for name in images)
    found = [next((at for at in way if at in classes), "") for way in ways]
    labels = found if 2 * found.count("") < len(found) else ""
    return pd.DataFrame({"image": images, "label": labels}, dtype=str)


def _rooted(table: pd.DataFrame, root: Path) -> pd.DataFrame:
    paths = {
        v: [str(root / name) if name else "" for name in table[v]] for v in table.filter(VIEWS)
    }
    return table.assign(**paths).filter(["id", *VIEWS, "label", "bits", *PLACES, "disc_shift"])
