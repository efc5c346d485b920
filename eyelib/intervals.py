"""Confidence intervals that respect groups: one patient's scans aren't independent."""

import numpy as np
import pandas as pd
from scipy.stats import bootstrap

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
