"""The cache: entries that are checked when read, rebuilt when damaged, and removed when stale.

An entry is one file, which ends in its own CRC-32, or one folder. Its modification time is the
time of its last use.
"""

import json
import os
import re
import shutil
import time
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from tqdm.auto import tqdm

from eyelib.errors import EyelibError
from eyelib.storage import (
    PARTIAL_SUFFIX,
    atomic_write,
    cache_folder,
    cache_root,
    digest,
    make_private,
    write_bytes,
)

KINDS = {
    "images": "decoded images",
    "duplicates": "pairs of copies",
    "features": "frozen networks' features",
    "lower-layers": "the two-view model's frozen layers",
    "runs": "models that chapters share",
    "phantoms": "drawn images",
    "trials": "benchmarks' trials",
    "sources": "which of your images are cached",
}
WHOLE_SET_KINDS = ("images", "duplicates")  # each entry covers a whole data set
SUFFIX = ".cached"
# EYELIB_CACHE may name a folder that holds a user's files too, so only such names are deleted.
OUR_NAME = r"[0-9a-f]{20}|([0-9a-f]{12}-)?[0-9a-f]{64}(-windows)?(\.\w+)?|\.[0-9a-f]{32}\.partial"
DEFAULT_LIMIT_GB = 10.0
IN_USE, ABANDONED, STALE = 600, 3600, 30 * 24 * 3600  # seconds since an entry was last touched
TRIM_EVERY = 200_000_000  # bytes written
_written_since_trim: dict[Path, int] = {}  # by cache root


class Entry(NamedTuple):
    """One file or folder in the cache."""

    path: Path
    size: int  # bytes
    idle: float  # seconds since it was last used


def cached_file(kind: str, key: str, write: Callable[[IO[bytes]], object], owner: str = "") -> Path:
    """The file that `write` fills, made only if it is absent or damaged.

    `key` is a digest of all that the contents depend on. `owner` is `owner_of` a user's data set.
    """
    path = cache_folder(kind) / (f"{owner}-{key}{SUFFIX}" if owner else f"{key}{SUFFIX}")
    written = 0
    if not _touch_if_intact(path):
        with atomic_write(path) as file:
            write(file)
            file.flush()
            written = file.seek(0, os.SEEK_END)
            file.write(_crc(file, written))
    _trim_now_and_then(written)
    return path


def cached_bytes(kind: str, key: str, make: Callable[[], bytes], owner: str = "") -> bytes:
    """What `make` returns, by way of `cached_file`."""
    return cached_file(kind, key, lambda file: file.write(make()), owner).read_bytes()[:-4]


def cached_array(
    kind: str, key: str, make: Callable[[], np.ndarray], owner: str = ""
) -> np.ndarray:
    """The array that `make` returns, by way of `cached_file`."""
    return np.load(cached_file(kind, key, lambda file: np.save(file, make()), owner))


def entry_folder(kind: str, key: str) -> Path:
    """A folder that counts as one entry, marked as used now."""
    make_private(folder := cache_folder(kind) / key[:20])
    os.utime(folder)
    _trim_now_and_then(0)
    return folder


def cached_drawings(key: str, drawings: Mapping[str, Callable[[], bytes]]) -> Path:
    """A folder with a file for each name in `drawings`. Absent or damaged files are drawn again."""
    root = entry_folder("phantoms", key)
    index, crcs = root / ".crc32.json", {}
    with suppress(OSError, ValueError):
        crcs = json.loads(index.read_bytes())
    lacking = [
        name
        for name in drawings
        if not (root / name).is_file() or zlib.crc32((root / name).read_bytes()) != crcs.get(name)
    ]
    for name in tqdm(lacking, "Drawing phantoms", leave=False, delay=2):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        write_bytes(root / name, content := drawings[name]())
        crcs[name] = zlib.crc32(content)
    if lacking:
        write_bytes(index, json.dumps(crcs).encode())
    return root


def owner_of(source: Path) -> str:
    """The prefix of every entry that is made from the user's table or folder at `source`."""
    return digest(os.fsencode(source))[:12]


def forget_earlier(source: Path, version: str, checksums: Sequence[str]) -> None:
    """Remove what was cached of a user's data before an edit changed its `version`.

    If an image has left the data, its features go too, so that a removed patient leaves no trace.
    """
    owner, now = owner_of(source), {"source": str(source), "version": version, "files": checksums}
    note = cache_folder("sources") / f"{owner}-{digest(owner)}{SUFFIX}"
    before = _read_note(note)
    if before.get("version") == version:
        return os.utime(note)
    only_added = "files" in before and set(before["files"]) <= set(checksums)
    _remove_owned(owner, WHOLE_SET_KINDS if only_added else list(KINDS))
    return write_bytes(note, json.dumps(now).encode())


def entries(kind: str) -> Iterator[Entry]:
    """What eyelib has put in the cache, of one kind."""
    for path in (cache_root() / kind).glob("*"):
        if re.fullmatch(OUR_NAME, path.name):
            with suppress(OSError):  # another process has just removed it
                files = path.rglob("*") if path.is_dir() else [path]
                size = sum(file.stat().st_size for file in files if file.is_file())
                yield Entry(path, size, time.time() - path.stat().st_mtime)


def limit() -> float:
    """The cache's size limit in bytes: `EYELIB_CACHE_GB`, or 10 GB."""
    stated = os.environ.get("EYELIB_CACHE_GB") or DEFAULT_LIMIT_GB
    with suppress(ValueError):
        if float(stated) > 0:
            return float(stated) * 1e9
    raise EyelibError(f"EYELIB_CACHE_GB is '{stated}'. Set it to a number above 0, such as 10.")


def trim() -> None:
    """Remove what is stale or half-written, then the least recently used down to the limit."""
    for note in list(entries("sources")):
        if (source := _read_note(note.path).get("source")) and not os.path.exists(source):
            _remove_owned(note.path.name.split("-")[0], list(KINDS))
    kept = []
    for entry in [entry for kind in KINDS for entry in entries(kind)]:
        if _is_stale(entry):
            _remove(entry.path)
        else:
            kept.append(entry)
    excess = sum(entry.size for entry in kept) - limit()
    for entry in sorted(kept, key=lambda entry: -entry.idle):
        if excess > 0 and entry.idle > IN_USE:
            _remove(entry.path)
            excess -= entry.size


def clear() -> None:
    """Remove every entry."""
    for entry in [entry for kind in KINDS for entry in entries(kind)]:
        _remove(entry.path)


def _is_stale(entry: Entry) -> bool:
    if entry.path.suffix == PARTIAL_SUFFIX:
        return entry.idle > ABANDONED
    unchecked = entry.path.suffix != SUFFIX and not entry.path.is_dir()  # nothing reads these
    return unchecked or entry.idle > STALE


def _trim_now_and_then(written: int) -> None:
    """At a process's first use of the cache, and then as it fills: listing it takes a moment."""
    root = cache_root()
    _written_since_trim[root] = _written_since_trim.get(root, TRIM_EVERY) + written
    if _written_since_trim[root] >= TRIM_EVERY:
        trim()
        _written_since_trim[root] = 0


def _touch_if_intact(path: Path) -> bool:
    try:
        os.utime(path)
        with path.open("rb") as file:
            length = file.seek(-4, os.SEEK_END)
            return length > 0 and _crc(file, length) == file.read()
    except OSError:
        return False


def _crc(file: IO[bytes], length: int) -> bytes:
    """The CRC-32 of a file's first `length` bytes, after which the file is left."""
    crc, block = 0, 2**22
    file.seek(0)
    for start in range(0, length, block):
        crc = zlib.crc32(file.read(min(block, length - start)), crc)
    return crc.to_bytes(4)


def _read_note(path: Path) -> dict:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def _remove_owned(owner: str, kinds: Sequence[str]) -> None:
    for path in [path for kind in kinds for path in (cache_root() / kind).glob(f"{owner}-*")]:
        _remove(path)


def _remove(path: Path) -> None:
    with suppress(OSError):  # Windows keeps a file that a run has open
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()
