"""What validation images fix before any test: calibrated probabilities, and thresholds."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy.optimize import minimize
from scipy.special import log_softmax
from sklearn.metrics import roc_curve

from eyelib.metrics import SMALLEST_PROBABILITY

# Of a normal prior on the log-temperature and on each shift. Without one, a validation part with
# no errors, or with no case of some class, would drive them to infinity.
PRIOR_SPREAD = 2.0


def questions(classes: Sequence[str], graded: bool) -> dict[str, list[int]]:
    """Each yes-or-no question, with the classes that mean yes. Grades also ask "or worse"."""
    each = {name: [number] for number, name in enumerate(classes)}
    worse = range(1, len(classes) - 1) if graded else []
    return each | {f"{classes[n]} or worse": list(range(n, len(classes))) for n in worse}


@dataclass(frozen=True)
class Calibration:
    """softmax(log p / temperature + shifts), and a threshold on that for each question.

    A temperature alone can't undo weighted sampling, which makes rare classes look common.
    """

    temperature: float
    shifts: list[float]
    thresholds: dict[str, float | None]  # None where validation had no case, or only cases

    def apply(self, probabilities: np.ndarray) -> np.ndarray:
        """Calibrated probabilities (images, classes)."""
        return np.exp(_log_calibrated(probabilities, self.temperature, np.array(self.shifts)))


def calibrate(
    labels: np.ndarray, probabilities: np.ndarray, asked: dict[str, list[int]]
) -> Calibration:
    """Fit to validation `labels` by their likelihood, then set each threshold."""

    def cost(guess: np.ndarray) -> float:
        logs = _log_calibrated(probabilities, np.exp(guess[0]), guess[1:])
        return guess @ guess / 2 / PRIOR_SPREAD**2 - logs[np.arange(len(labels)), labels].sum()

    best = minimize(cost, np.zeros(1 + probabilities.shape[1]), method="L-BFGS-B").x
    fitted = Calibration(float(np.exp(best[0])), best[1:].tolist(), {})
    probs = fitted.apply(probabilities)
    thresholds = {
        question: youden_threshold(np.isin(labels, yes), probs[:, yes].sum(axis=1))
        for question, yes in asked.items()
    }
    return replace(fitted, thresholds=thresholds)


def youden_threshold(cases: np.ndarray, chances: np.ndarray) -> float | None:
    """Where sensitivity plus specificity is highest: midway between two neighbouring images."""
    if cases.all() or not cases.any():
        return None
    false, true, cuts = (curve[1:] for curve in roc_curve(cases, chances, drop_intermediate=False))
    best = np.argmax(true - false)
    return float(cuts[best : best + 2].mean())


def reliability(labels: np.ndarray, probabilities: np.ndarray, bins: int = 8) -> pd.DataFrame:
    """The first answer's mean `confidence` and its `accuracy`, in equal bins of `images`."""
    sure, right = probabilities.max(axis=1), probabilities.argmax(axis=1) == labels
    parts = np.array_split(np.argsort(sure, kind="stable"), min(bins, len(labels)))
    rows = [(sure[part].mean(), right[part].mean(), len(part)) for part in parts]
    return pd.DataFrame(rows, columns=["confidence", "accuracy", "images"])


def _log_calibrated(probs: np.ndarray, temperature: float, shifts: np.ndarray) -> np.ndarray:
    return log_softmax(np.log(probs.clip(SMALLEST_PROBABILITY)) / temperature + shifts, axis=1)
