"""The error that eyelib raises for a problem its user can put right."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches

BUDGET_SPENT = "repeated rounds have used up its epsilon"  # how a site says so to the server


class EyelibError(Exception):
    """Bad input or a missing resource. The message names the cause and the remedy."""

    def _render_traceback_(self) -> list[str]:
        """IPython shows this in place of a traceback, which would only hide the message."""
        return [f"{type(self).__name__}: {self}"]


class Diverged(EyelibError):
    """Pooled training reached a loss that isn't finite."""


class Refusal(EyelibError):
    """A site's reason to stop, fit to send to the server. `detail` stays at the site."""

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(reason)
        self.detail = detail


def suggest(word: str, choices: Iterable[str]) -> str:
    """Say which of `choices` a misspelt `word` is nearest to, then list them all."""
    choices = list(choices)
    nearest = get_close_matches(word.lower(), choices, n=1)
    hint = f"Did you mean '{nearest[0]}'? " if nearest else ""
    return f"{hint}Choose from: {', '.join(choices)}."


def bullet_list(problems: Sequence[str], most: int = 20) -> str:
    """Set problems out one to a line, so that a user can mend them all in one go."""
    more = [f"and {len(problems) - most} more"] if len(problems) > most else []
    return "".join(f"\n  - {line}" for line in [*problems[:most], *more])
