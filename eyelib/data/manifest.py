"""The manifest: one table that describes any data set."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from eyelib.cache import owner_of
from eyelib.data.boxes import KINDS
from eyelib.data.problems import DataError, Problem
from eyelib.errors import EyelibError
from eyelib.storage import digest

MAX_IMAGES = 100_000
OWN = ("folder", "table", "clinic_phantom")  # a user's data sets, and the drawn example of one


@dataclass(frozen=True, eq=False)
class Manifest:
    """A data set: a `table` with one row for each image, or for each eye with two views.

    `image`, or else `macula` and `disc`, are paths under `root`, with forward slashes. `label` is
    a class name. `patient`, `site` and `split` are optional text.

    `boxes` has a row for each lesion: `id`, `kind`, and `left`, `top`, `right` and `bottom` as
    shares of the macula photograph. The table then has `annotated`, and says how the views
    overlap: `disc_shift` is how far right the disc photograph lies, in photograph widths, and
    `disc_x` and `disc_y` place the optic disc where both views are cut from one photograph.
    """

    name: str
    root: Path
    table: pd.DataFrame
    fundus: bool = False  # such photographs are cut out of their surround before any use
    boxes: pd.DataFrame | None = None
    outline: Callable[[str], np.ndarray] | None = None  # by id, a mask of a drawn scan's lesions
    grades: tuple[str, ...] = ()  # the classes from mild to severe, if they have an order
    kinds: tuple[str, ...] = tuple(KINDS)  # of lesion
    bits: int = 16  # how many a 16-bit file uses
    left_out: int = 0  # rows whose label the user excluded
    source: Path | None = None  # a user's table, folder or description
    reading: dict[str, Any] = field(default_factory=dict)  # of its description, what a run keeps
    modality: str | None = None  # as a user's description states it
    notes: tuple[Problem, ...] = ()  # what was passed over, or deserves a second look

    def __post_init__(self) -> None:
        if len(self.table) > MAX_IMAGES:
            raise EyelibError(f"{self.root} has over {MAX_IMAGES:,} images. Use a part of it.")
        # Sorting here is what makes splits and caches independent of the order of the rows.
        object.__setattr__(self, "table", self.table.sort_values(self.views[0], ignore_index=True))

    def __len__(self) -> int:
        return len(self.table)

    @property
    def own(self) -> bool:
        """Whether it is a user's, and so private, and not public or drawn."""
        return self.name in OWN

    @property
    def owner(self) -> str:
        """Marks what is cached of a user's data, so that it can go when the data is edited."""
        return owner_of(self.source) if self.source else ""

    @property
    def sites(self) -> list[str]:
        """A user's real sites. Other data is dealt among simulated ones."""
        return sorted(set(self.table["site"])) if self.own and "site" in self.table else []

    @property
    def views(self) -> list[str]:
        """The columns that name files."""
        return ["image"] if "image" in self.table else ["macula", "disc"]

    @property
    def boxed_kinds(self) -> list[str]:
        """The kinds of lesion, if it has boxes."""
        return [] if self.boxes is None else list(self.kinds)

    @property
    def ids(self) -> pd.Series:
        """What names each row: the path of its first view."""
        return self.table[self.views[0]]

    @cached_property
    def photographs(self) -> "Manifest":
        """The same data with one row for each file. `eye` is the row here that it came from."""
        if self.views == ["image"]:
            return self
        about = self.table.filter(["label", "patient", "site", "split"])
        about = about.assign(eye=self.table.index)
        files = pd.concat(about.assign(image=self.table[view]) for view in self.views)
        return replace(self, table=files.drop_duplicates("image"), boxes=None)

    @cached_property
    def eyes(self) -> "Manifest":
        """The same data for the two-view model, which reads a user's one photograph twice."""
        if not (self.own and self.fundus and self.views == ["image"]):
            return self
        both = dict.fromkeys(["macula", "disc"], self.table["image"])
        return replace(self, table=self.table.drop(columns="image").assign(**both))

    @cached_property
    def classes(self) -> list[str]:
        """Class names, by grade or else sorted. A class's index is its place in this list."""
        return list(self.grades) or sorted(set(self.table["label"]))

    @cached_property
    def labels(self) -> np.ndarray:
        """The class index of each row."""
        return pd.Index(self.classes).get_indexer(pd.Index(self.table["label"])).astype(np.int64)

    @cached_property
    def paths(self) -> list[Path]:
        """The file of each row's first view."""
        return [self.root / image for image in self.ids]

    @cached_property
    def checksums(self) -> list[str]:
        """The SHA-256 of each row's file."""
        return [checksum(path) for path in self.paths]

    @cached_property
    def fingerprint(self) -> str:
        """Changes with any image, name, label, patient or box, but not when the folder moves."""
        tables = [self.table] if self.boxes is None else [self.table, self.boxes]
        texts = [table.to_csv(index=False, lineterminator="\n") for table in tables]
        if self.own and (self.fundus or self.grades or self.bits != 16):
            texts.append(repr((self.fundus, self.grades, self.bits)))
        return digest(*texts, *self.photographs.checksums)


def checksum(path: Path) -> str:
    """The SHA-256 of a file."""
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        problem = Problem(f"A file can't be opened: {error.strerror}. Mend that.", detail=str(path))
        raise DataError(Path("The data set"), [problem]) from None
