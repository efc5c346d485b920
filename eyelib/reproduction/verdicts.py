"""The rule that turns recorded runs into a verdict on a claim. Chapter 15 states it in words."""

from pathlib import Path
from typing import NamedTuple

import pandas as pd

from eyelib.recorded import recorded_folds, recorded_outcomes
from eyelib.reproduction.studies import ALL_FOLDS, COST
from eyelib.reproduction.tables import contrast
from eyelib.resampling import interval

SUPPORTED, NOT_SUPPORTED = "supported", "not supported"
INCONCLUSIVE, NOT_CHECKABLE, NOT_RUN = "inconclusive", "not checkable", "not run yet"


class Finding(NamedTuple):
    """What we measured, in words, and the verdict."""

    ours: str
    verdict: str


def on_a_score(low: float, stated: float) -> str:
    """A lower score refutes nothing: our model is smaller, or our split stricter."""
    return SUPPORTED if 1 - low <= 2 * (1 - stated) else INCONCLUSIVE


def on_a_gain(low: float, high: float) -> str:
    """The direction of a gain should survive a smaller model. Its size needn't."""
    if low > 0:
        return SUPPORTED
    return NOT_SUPPORTED if high < 0 else INCONCLUSIVE


def judge_score(results: Path, run: str, measure: str, stated: float | None) -> Finding:
    """`stated` is None where our data isn't the paper's, and ours is then only for comparison."""
    folds = len(recorded_folds(results / run))
    model = recorded_outcomes(results / run) if folds else None
    if model is None or (measure.startswith("iou") and model.boxes is None):
        return Finding("", NOT_CHECKABLE if stated is None else NOT_RUN)
    ours = interval(model, measure)
    text = "{mean:.3f} ({low:.3f} to {high:.3f})".format(**ours)
    if folds < len(ALL_FOLDS):
        text += f", on {folds} of {len(ALL_FOLDS)} folds"
    if stated is None:
        return Finding(text, NOT_CHECKABLE)
    whole = folds == len(ALL_FOLDS)
    return Finding(text, on_a_score(ours["low"], stated) if whole else INCONCLUSIVE)


def judge_gain(results: Path, study: str, name: str, measure: str, stated: float = 0) -> Finding:
    """A study's contrast, by its corrected interval."""
    if not (ours := contrast(results, study, name, measure)):
        return Finding("", NOT_RUN)
    text = "{mean:+.3f} ({low:+.3f} to {high:+.3f})".format(**ours)
    if stated and ours["high"] < stated:
        text += ", the other way" if ours["high"] < 0 else ", less than stated"
    return Finding(text, on_a_gain(ours["low"], ours["high"]))


def judge_f1(precision: float, recall: float, f1: float) -> Finding:
    """F1 is at most the mean of precision and recall, when all three are averaged alike."""
    most = (precision + recall) / 2
    verdict = NOT_SUPPORTED if f1 > most + 1e-4 else SUPPORTED  # the paper rounds to 0.0001
    return Finding(f"at most {most:.4f}", verdict)


def judge_cost(results: Path, columns: list[str], verdict: str) -> Finding:
    """Our M3's cost at the paper's size. No measurement of a guessed network can move `verdict`."""
    if not (results / COST).exists():
        return Finding("", verdict)
    table = pd.read_csv(results / COST).query("size == 'paper' and variant == 'm3'")
    costs = (f"{row[name]:,.1f} {name}" for _, row in table.iterrows() for name in columns)
    return Finding("; ".join(costs), verdict)
