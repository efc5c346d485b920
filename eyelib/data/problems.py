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


def summed_up(problems: Sequence[Problem], details: bool = True, most: int = 20) -> list[str]:
    """A paragraph for each kind of problem: how many there are, and up to `most` of its places."""
    by_kind: dict[str, list[str]] = {}
    for kind, where, detail in problems:
        by_kind.setdefault(kind, []).append(": ".join(filter(None, [where, detail * details])))
    paragraphs = []
    for kind, places in by_kind.items():
        named = [place for place in places if place] if most else []
        count = f" ({len(places):,} in all)" if len(places) > 1 else ""
        paragraphs.append(kind + count + bullet_list(named, most))
    return paragraphs


class DataError(EyelibError):
    """All the problems of one data set."""

    def __init__(self, source: Path, problems: Sequence[Problem]) -> None:
        super().__init__(source, problems)
        self.source, self.problems = source, list(problems)

    def __str__(self) -> str:
        return self.report()

    def report(self, details: bool = True, most: int = 20) -> str:
        """Each kind of problem, with up to `most` of its places."""
        sections = summed_up(self.problems, details, most)
        return "\n\n".join([f"{self.source} can't be used as it is.", *sections])

    def without_names(self) -> EyelibError:
        """The same error, fit to be kept in a notebook."""
        hint = "Names are left out here. `eyelib audit` on the same path shows them."
        return EyelibError(f"{self.report(details=False)}\n\n{hint}")
