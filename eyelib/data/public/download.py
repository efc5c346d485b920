"""Download a public data set into the data folder: all of it, checked, or nothing."""

import shutil
import zipfile
from dataclasses import dataclass
from pathlib import Path

import pooch
from filelock import FileLock, Timeout

from eyelib.errors import EyelibError, suggest
from eyelib.storage import PARTIAL_SUFFIX, data_folder


@dataclass(frozen=True)
class Source:
    """Where a publisher keeps a data set, and on what terms."""

    url: str
    checksum: str | None  # None where none is known: only the archive's own CRCs are checked
    home: str
    credit: str


SOURCES = {
    "octdl": Source(
        "https://zenodo.org/records/10839556/files/OCTDL.zip",
        "sha256:637a72ff3319645aac30408d4d838189337ac0b8b0f9faabf7c8156d271f46f7",
        "https://doi.org/10.17632/sncdhf53xc.4",
        "OCTDL, CC BY 4.0. Cite Kulyabin et al., Scientific Data 11:365 (2024).",
    ),
    "eye_disease": Source(
        "https://data.mendeley.com/public-files/datasets/s9bfhswzjb/files/"
        "13267974-54bf-42b0-87cb-f691b48ba384/file_downloaded",
        "sha256:4cc006a9a769cb5172d552b69395d65fa1f1794af27baf32574a027051ea188d",
        "https://doi.org/10.17632/s9bfhswzjb.1",
        "Eye Disease Image Dataset, CC BY 4.0. Cite doi:10.17632/s9bfhswzjb.1.",
    ),
    "deepdrid": Source(
        "https://zenodo.org/api/records/8248825/files/deepdrdoc/DeepDRiD-v1.1.zip/content",
        "md5:3379e2fd7a2dd398545a67148420a5d3",
        "https://github.com/deepdrdoc/DeepDRiD",
        "DeepDRiD, CC BY-SA 4.0. Cite Liu et al., Patterns (2022).",
    ),
    "idrid": Source(
        "https://zenodo.org/records/17219542/files/B.%20Disease%20Grading.zip?download=1",
        None,
        "https://doi.org/10.21227/H25W98",
        "IDRiD, CC BY 4.0. Cite Porwal et al., Data 3(3):25 (2018). "
        "For its boxes, run `eyelib fetch codras`.",
    ),
    "codras": Source(
        "https://github.com/chrisvoncsefalvay/codras/archive/"
        "401960011ea97988b42dd9f7f1cd4d89a5d12e9c.zip",
        None,
        "https://github.com/chrisvoncsefalvay/codras",
        "CODRAS, CC BY-SA 4.0. Cite Chris von Csefalvay (2019).",
    ),
}
ON_APPLICATION = {"drtid": "https://github.com/FDU-VTS/DRTiD"}


def how_to_get(name: str) -> str:
    """The remedy for a data set that is missing, with no full stop."""
    if name in ON_APPLICATION:
        return f"Apply for it at {ON_APPLICATION[name]} and unpack it there"
    return f"Run `eyelib fetch {name}`"


def fetch(name: str) -> Path:
    """Put data set `name` in the data folder, unless it is there already, and return its folder."""
    if name in ON_APPLICATION:
        raise EyelibError(
            f"Only its owners may hand out {name}. It belongs in {data_folder() / name}. "
            f"{how_to_get(name)}."
        )
    if name not in SOURCES:
        raise EyelibError(f"There is no download called '{name}'. {suggest(name, SOURCES)}")
    target = data_folder() / name
    if _is_filled(target):
        return target
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(target.with_name(f".{name}.lock"), timeout=0):
            if not _is_filled(target):
                _download(SOURCES[name], target)
    except Timeout as error:
        raise EyelibError(f"Another process is fetching {name}. Wait for it to end.") from error
    except (OSError, ValueError, zipfile.BadZipFile) as error:  # ValueError: a wrong checksum
        raise EyelibError(
            f"Couldn't fetch {name} into {target}: {error}\nNothing was kept. Check the network, "
            "and that EYELIB_DATA is writable and has room, then try again. Or download it from "
            f"{SOURCES[name].home} and unpack it into that folder."
        ) from error
    return target


def _is_filled(folder: Path) -> bool:
    return folder.is_dir() and any(folder.iterdir())


def _download(source: Source, target: Path) -> None:
    # The work happens beside the target and ends in one rename, so no reader sees half of it.
    staging = target.with_name(f".{target.name}{PARTIAL_SUFFIX}")
    shutil.rmtree(staging, ignore_errors=True)  # what a killed download left
    try:
        downloader = pooch.HTTPDownloader(progressbar=True, chunk_size=2**16, timeout=30)
        archive = pooch.retrieve(source.url, source.checksum, "data.zip", staging, None, downloader)
        with zipfile.ZipFile(archive) as files:
            files.extractall(staging / "unpacked")
        if target.is_dir():
            target.rmdir()  # it is empty, and Windows won't rename over it
        (staging / "unpacked").rename(target)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
