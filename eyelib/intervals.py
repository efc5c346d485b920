"""The interval of a share, such as a sensitivity, that respects groups of images."""

import numpy as np
import pandas as pd
from scipy.stats import beta, t


def share_interval(right: np.ndarray, groups: np.ndarray) -> dict[str, float]:
    """The share of `right`, with Korn and Graubard's 95% interval.

    That is Clopper and Pearson's interval at the effective sample size. A bootstrap would call
    five right out of five certain.
    """
    if not len(right):
        return dict.fromkeys(["mean", "low", "high"], np.nan)
    share, size = float(right.mean()), effective_size(right, groups)
    hits = share * size
    low = beta.ppf(0.025, hits, size - hits + 1) if share > 0 else 0
    high = beta.ppf(0.975, hits + 1, size - hits) if share < 1 else 1
    return {"mean": share, "low": float(low), "high": float(high)}


def effective_size(right: np.ndarray, groups: np.ndarray) -> float:
    """How many independent images would measure the share of `right` as well as these do.

    It can be fewer than the groups, when one of them holds many of the images.
    """
    share, images = right.mean(), len(right)
    residuals = pd.Series(right - share).groupby(groups).agg(["sum", "size"])
    count, squares = len(residuals), (residuals["sum"] ** 2).sum()
    if squares < 1e-12:
        # Nothing shows how alike a group's images are, so take them to be all alike (Kish).
        return float(images**2 / (residuals["size"] ** 2).sum())
    variance = count / (count - 1) * squares / images**2
    design_effect = variance / (share * (1 - share) / (images - 1))
    few_groups = (t.ppf(0.975, images - 1) / t.ppf(0.975, count - 1)) ** 2
    return float(min(images, images / design_effect * few_groups))
