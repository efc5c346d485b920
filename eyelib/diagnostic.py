"""A clinical paper's table: sensitivity, specificity, predictive values and AUC, with intervals."""

import numpy as np
import pandas as pd

from eyelib.calibration import Calibration, questions
from eyelib.intervals import share_interval
from eyelib.metrics import labels_and_chances
from eyelib.resampling import auc_interval

MEASURES = ("sensitivity", "specificity", "ppv", "npv", "auc")
ALL_SITES = "all sites"


def diagnostic_table(
    predictions: pd.DataFrame, calibration: Calibration, graded: bool = False
) -> pd.DataFrame:
    """A row for each question, over all `predictions` and then at each `site` if they name any."""
    places = list(predictions.groupby("site")) if "site" in predictions else []
    places = places if len(places) == 1 else [(ALL_SITES, predictions), *places]
    classes = predictions.filter(regex="^p_").columns.str.removeprefix("p_")
    rows = []
    for site, own in places:
        labels, raw = labels_and_chances(own)
        probs, groups = calibration.apply(raw), own["group"].to_numpy()
        for question, yes in questions(list(classes), graded).items():
            cases, threshold = np.isin(labels, yes), calibration.thresholds[question]
            about = {"site": site, "class": question, "images": len(own), "cases": cases.sum()}
            rows.append(about | _measure(cases, probs[:, yes].sum(axis=1), threshold, groups))
    return pd.DataFrame(rows)


def in_brackets(table: pd.DataFrame) -> pd.DataFrame:
    """`diagnostic_table` as a paper prints it: each measure and its interval in one cell."""

    def cell(mean: float, low: float, high: float) -> str:
        if np.isnan(mean):
            return "-"
        return f"{mean:.2f}" + ("" if np.isnan(low) else f" ({low:.2f} to {high:.2f})")

    ends = {name: [name, f"{name}_low", f"{name}_high"] for name in MEASURES}
    cells = {name: [cell(*row) for row in table[own].to_numpy()] for name, own in ends.items()}
    counts = table.drop(columns=["threshold", *(name for own in ends.values() for name in own)])
    return counts.assign(**cells).rename(columns={"ppv": "PPV", "npv": "NPV", "auc": "AUC"})


def _measure(
    cases: np.ndarray, probs: np.ndarray, threshold: float | None, groups: np.ndarray
) -> dict[str, float]:
    said = probs >= (threshold or 0)
    out_of = {"sensitivity": cases, "specificity": ~cases, "ppv": said, "npv": ~said}
    found = {}
    for name, among in out_of.items():
        among = among & (threshold is not None)
        found[name] = share_interval((said == cases)[among], groups[among])
    row = {"threshold": np.nan if threshold is None else threshold}
    for name, one in (found | {"auc": auc_interval(cases, probs, groups)}).items():
        row |= {name: one["mean"], f"{name}_low": one["low"], f"{name}_high": one["high"]}
    return row
