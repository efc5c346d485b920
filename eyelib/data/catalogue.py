"""Turn the `dataset` parameter into a manifest."""

from dataclasses import replace
from pathlib import Path

from eyelib.data.manifest import Manifest
from eyelib.data.own.reader import read_own_data
from eyelib.data.phantoms.clinic_phantom import clinic_phantom
from eyelib.data.phantoms.fundus_phantom import fundus_phantom
from eyelib.data.phantoms.oct_phantom import oct_phantom
from eyelib.data.public.deepdrid import read_deepdrid
from eyelib.data.public.download import how_to_get
from eyelib.data.public.drtid import read_drtid
from eyelib.data.public.eye_disease import read_eye_disease
from eyelib.data.public.idrid import read_idrid
from eyelib.data.public.octdl import read_octdl
from eyelib.errors import EyelibError, suggest
from eyelib.storage import data_folder

TWO_VIEW_READERS = {"deepdrid": read_deepdrid, "idrid": read_idrid, "drtid": read_drtid}
READERS = {"octdl": read_octdl, "eye_disease": read_eye_disease, **TWO_VIEW_READERS}
SMALL_PHANTOM_PATIENTS = 60
SMALL_FUNDUS_PHANTOM_PATIENTS = 42


def load_dataset(
    dataset: str | Path = "auto", small_phantom: bool = False, real: str = "octdl"
) -> Manifest:
    """The manifest of a named data set, or of a path to a user's table, folder or description.

    `auto` is the set `real` when the data folder holds it, and otherwise a phantom of its kind.
    """
    data = data_folder()
    if dataset == "auto":
        dataset = real if (data / real).exists() else "phantom"
    if dataset == "phantom" and real in TWO_VIEW_READERS:
        return fundus_phantom(SMALL_FUNDUS_PHANTOM_PATIENTS) if small_phantom else fundus_phantom()
    if dataset == "phantom":
        return oct_phantom(SMALL_PHANTOM_PATIENTS) if small_phantom else oct_phantom()
    if dataset == "clinic_phantom":
        table = clinic_phantom(load_dataset("phantom", small_phantom))
        return replace(read_own_data(table), name="clinic_phantom")
    if isinstance(dataset, str) and dataset in READERS:
        if not (data / dataset).is_dir():
            raise EyelibError(
                f"There is no folder {data / dataset}. {how_to_get(dataset)}, or set "
                f"EYELIB_DATA to the folder that holds `{dataset}`."
            )
        return READERS[dataset](data / dataset)
    path = Path(dataset).expanduser().resolve()
    if not dataset or not path.exists():
        raise EyelibError(
            f"`dataset` is '{dataset}', which is neither a known name, a table nor a folder. "
            + suggest(str(dataset), ["auto", "phantom", *READERS])
        )
    return read_own_data(path)
