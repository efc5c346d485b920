"""The usual tests of two models: paper 2's t-interval, and the two that it leaves to others."""

import numpy as np
import pandas as pd
from scipy import stats

from eyelib.resampling import Outcomes, observed


def by_fold(model: Outcomes, measure: str) -> pd.Series:
    """The score on each test fold."""
    scores = {}
    for fold, own in model.predictions.groupby("fold"):
        boxes = None if model.boxes is None else model.boxes[model.boxes["id"].isin(own["id"])]
        scores[fold] = observed(Outcomes(own, boxes), measure)
    return pd.Series(scores, name=measure).rename_axis("fold")


def t_interval(scores: pd.Series) -> dict[str, float]:
    """A 95% interval that takes the folds for independent, though their training sets overlap."""
    mean, margin = scores.mean(), stats.t.ppf(0.975, len(scores) - 1) * scores.sem()
    return {"mean": float(mean), "low": float(mean - margin), "high": float(mean + margin)}


def mcnemar(first: Outcomes, second: Outcomes) -> dict[str, float]:
    """McNemar's exact test of the images that just one model gets right, taken as independent."""
    tables = (model.predictions.set_index("id") for model in (first, second))
    ours, theirs = (table["label"] == table["predicted"] for table in tables)
    wins, losses = int((ours & ~theirs).sum()), int((theirs & ~ours).sum())
    p = stats.binomtest(wins, wins + losses).pvalue if wins + losses else 1
    return {"only the first right": wins, "only the second right": losses, "p": float(p)}


def wilcoxon(gaps: pd.Series) -> float:
    """The two-sided p of the folds' signed ranks. With five folds it is never under 1/16."""
    return float(stats.wilcoxon(gaps).pvalue) if np.any(gaps) else 1.0
