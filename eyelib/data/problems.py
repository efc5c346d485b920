"""What is wrong with a user's data, gathered so that it can all be mended in one go."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from eyelib.errors import EyelibError, bullet_list


class Problem(NamedTuple):
    """One fault. Only `detail` may hold a file's name or a patient's id."""

    kind: str  # what is wrong, and the remedy
    where: str = ""  # such as "row 7"
    detail: str = ""


class DataError(EyelibError):
    """All the problems of one data set."""

    def __init__(self, source: Path, problems: Sequence[Problem]) -> None:
        super().__init__(source, problems)
        self.source, self.problems = source, list(problems)

    def __str__(self) -> str:
        return self.report()

    def report(self, details: bool = True, most: int = 20) -> str:
        """Each kind of problem, with up to `most` of its places."""
        places: dict[str, list[str]] = {}
        for kind, where, detail in self.problems:
            place = ": ".join(filter(None, [where, detail if details else ""]))
            places.setdefault(kind, []).extend([place] if place else [])
        sections = [kind + bullet_list(own, most) for kind, own in places.items()]
        return "\n\n".join([f"{self.source} can't be used as it is.", *sections])

    def without_names(self) -> EyelibError:
        """The same error, fit to be kept in a notebook."""
        hint = "Names are left out here. `eyelib audit` on the same path lists them all."
        return EyelibError(f"{self.report(details=False)}\n\n{hint}")
