"""Confidence intervals that respect groups: one patient's scans aren't independent."""

import numpy as np
import pandas as pd
from scipy.stats import beta, bootstrap, t

RESAMPLES = 2000


def mean_interval(values: pd.Series, groups: pd.Series) -> dict[str, float]:
    """The `mean`, and a 95% interval from `low` to `high` by drawing whole groups again."""
    totals = values.groupby(groups).agg(["sum", "count"]).query("count > 0")
    low = high = np.nan
    if len(totals) > 1:
        low, high = bootstrap(
            (totals["sum"], totals["count"]),
            lambda sums, counts, axis: sums.sum(axis) / counts.sum(axis),
            paired=True,
            n_resamples=RESAMPLES,
            method="percentile",
            rng=0,
        ).confidence_interval
    return {"mean": float(values.mean()), "low": float(low), "high": float(high)}


def share_interval(right: np.ndarray, groups: np.ndarray) -> dict[str, float]:
    """The share of `right`, with Korn and Graubard's 95% interval.

    That is Clopper and Pearson's, for the number of independent images that these are worth.
    A bootstrap would call five right out of five certain.
    """
    if not len(right):
        return dict.fromkeys(["mean", "low", "high"], np.nan)
    share, images = float(right.mean()), len(right)
    misses = pd.Series(right - share).groupby(groups).sum()
    variance, worth = (misses**2).sum() / images**2, float(len(misses))
    if variance > 1e-12:  # otherwise nothing shows how alike a patient's images are: count patients
        few_groups = (t.ppf(0.975, images - 1) / t.ppf(0.975, len(misses) - 1)) ** 2
        worth = max(worth, min(images, share * (1 - share) / variance) * few_groups)
    hits = share * worth
    low = beta.ppf(0.025, hits, worth - hits + 1) if share > 0 else 0
    high = beta.ppf(0.975, hits + 1, worth - hits) if share < 1 else 1
    return {"mean": share, "low": float(low), "high": float(high)}
