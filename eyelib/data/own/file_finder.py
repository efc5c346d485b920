"""Find the file that a table's cell means, though it may lack a folder or an extension."""

import os
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path

from eyelib.data.folders import IMAGE_SUFFIXES, is_stray
from eyelib.data.manifest import MAX_IMAGES

MOST_FILES = 5 * MAX_IMAGES  # to look through, since a table may lie in a home folder


def is_file(path: Path) -> bool:
    """Whether there is such a file. A cell may hold text that can't be a path at all."""
    return os.path.isfile(path)


@dataclass
class FileFinder:
    """Looks for files from `start`, and gives their paths from `root`, with forward slashes."""

    root: Path
    start: Path
    _listings: dict[Path, dict[str, list[Path]]] = field(default_factory=dict)

    def find(self, cells: Iterable[str]) -> list[list[str]]:
        """The files that each cell may mean: one, none or several.

        Subfolders are searched only if no cell names a file as it stands. Otherwise a file that is
        gone could be replaced by its namesake, such as a mask.
        """
        typed = [cell.replace("\\", "/") for cell in cells]
        found = [self._in_place(cell) if cell else [] for cell in typed]
        if not any(found):
            found = [self._below(cell) if cell else [] for cell in typed]
        if not any(found):  # the cells' folders are those of another layout, or computer
            found = [self._below(cell.rpartition("/")[2]) if cell else [] for cell in typed]
        return [sorted(map(self.name_of, files)) for files in found]

    def name_of(self, file: Path) -> str:
        """A file's path from `root`, or its whole path if a cell gave one that lies elsewhere."""
        return (file.relative_to(self.root) if file.is_relative_to(self.root) else file).as_posix()

    def likely_folders(self, cells: Iterable[str]) -> list[str]:
        """Folders near the table that hold the most files of these names, as paths from `root`."""
        wanted = {_key(cell.replace("\\", "/").rpartition("/")[2]) for cell in cells}
        for top in [self.root, *self.root.parents[:3]]:
            named = (file for file in _files_below(top) if wanted & _keys(file.name))
            if counts := Counter(file.parent for file in islice(named, MAX_IMAGES)):
                best = [at for at, n in counts.most_common(3) if 2 * n > max(counts.values())]
                return [Path(os.path.relpath(at, self.root)).as_posix() for at in best]
        return []

    def _in_place(self, cell: str) -> list[Path]:
        if is_file(file := self.start / cell):
            return [file]
        if file.parent not in self._listings:
            self._listings[file.parent] = _by_key(_files_in(file.parent))
        return self._listings[file.parent].get(_key(file.name), [])

    def _below(self, cell: str) -> list[Path]:
        folder, _, name = cell.removeprefix("./").rpartition("/")
        ending = _key(f"/{folder}") if folder else ""
        files = self._everything.get(_key(name), [])
        return [file for file in files if _key(file.parent.as_posix()).endswith(ending)]

    @cached_property
    def _everything(self) -> dict[str, list[Path]]:
        return _by_key(_files_below(self.start))


def _key(name: str) -> str:
    # macOS stores an accent as a character of its own, and a spreadsheet doesn't.
    return unicodedata.normalize("NFC", name).casefold()


def _keys(name: str) -> set[str]:
    """The cells that may mean a file: its name, and an image's name without its extension."""
    stem, suffix = os.path.splitext(_key(name))
    return {stem + suffix, stem} if suffix in IMAGE_SUFFIXES else {stem + suffix}


def _by_key(files: Iterable[Path]) -> dict[str, list[Path]]:
    index = defaultdict(list)
    for file in files:
        for key in _keys(file.name):
            index[key].append(file)
    return index


def _files_in(folder: Path) -> list[Path]:
    try:
        return [Path(entry.path) for entry in os.scandir(folder) if entry.is_file()]
    except (OSError, ValueError):
        # The folder's own name may differ from the cell's in how its accents are stored.
        forms = {unicodedata.normalize(form, str(folder)) for form in ("NFC", "NFD")}
        others = [form for form in forms - {str(folder)} if os.path.isdir(form)]
        return [file for file in Path(others[0]).iterdir() if file.is_file()] if others else []


def _files_below(top: Path) -> Iterator[Path]:
    seen = 0
    for folder, inner, names in os.walk(top, followlinks=True):
        inner[:] = [name for name in inner if not is_stray(name)]
        yield from (Path(folder, name) for name in names if not is_stray(name))
        if (seen := seen + 10 + len(names)) > MOST_FILES:
            return
