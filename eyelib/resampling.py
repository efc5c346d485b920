"""Scores of out-of-fold predictions, with intervals from drawing whole groups again."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from eyelib.errors import EyelibError
from eyelib.metrics import confusion_scores, summed_precision

DRAWS, DRAWS_A_TEST = 4000, 1000  # a corrected interval ends further out, and so needs more
BOX_MEASURES = ("ap50", "iou_all", "iou_matched")


@dataclass(frozen=True)
class Outcomes:
    """A model's answers: the columns of `predictions.csv`, and any `box_outcomes`."""

    predictions: pd.DataFrame
    boxes: pd.DataFrame | None = None


def group_draws(groups: int, tests: int = 1) -> np.ndarray:
    """How often each draw takes each group (1 + draws, groups). Row 0 is the data as they are."""
    draws = max(DRAWS, DRAWS_A_TEST * tests)
    counts = np.random.default_rng(0).multinomial(groups, np.full(groups, 1 / groups), draws)
    return np.vstack([np.ones(groups), counts])


def interval(models: Outcomes | Sequence[Outcomes], measure: str) -> dict[str, float]:
    """The `mean` score of one model or several, and its 95% interval from `low` to `high`."""
    groups = _groups_of(models)
    return _ends(_mean_scores(models, measure, groups, group_draws(groups.nunique())), tests=1)


def difference(
    first: Outcomes | Sequence[Outcomes],
    second: Outcomes | Sequence[Outcomes],
    measure: str,
    tests: int = 1,
) -> dict[str, float]:
    """`first`'s score less `second`'s. Both get the same draws, of `second`'s groups.

    With several `tests`, each interval widens so that all hold together at 95% (Bonferroni).
    """
    groups = _groups_of(second)
    counts = group_draws(groups.nunique(), tests)
    ours, theirs = (_mean_scores(side, measure, groups, counts) for side in (first, second))
    return _ends(ours - theirs, tests)


def mean_interval(values: pd.Series, groups: pd.Series) -> dict[str, float]:
    """The `mean` of some numbers, and its 95% interval from `low` to `high`."""
    totals = values.groupby(groups).agg(["sum", "count"]).query("count > 0").to_numpy(float)
    if len(totals) < 2:
        return {"mean": float(values.mean()), "low": np.nan, "high": np.nan}
    sums, counts = (group_draws(len(totals)) @ totals).T
    return _ends(sums / counts, tests=1)


def auc_interval(cases: np.ndarray, chances: np.ndarray, groups: np.ndarray) -> dict[str, float]:
    """One question's AUC. It has no interval if all draws agree, or one group has all the cases."""
    unknown = dict.fromkeys(["mean", "low", "high"], np.nan)
    if cases.all() or not cases.any():
        return unknown
    group = pd.factorize(groups, sort=True)[0]
    blocks = np.array_split(group_draws(group.max() + 1), 20)  # which bounds the memory
    with np.errstate(divide="ignore", invalid="ignore"):
        ends = _ends(np.concatenate([_auc(cases, chances, own[:, group]) for own in blocks]), 1)
    fewest = min(len(set(group[cases])), len(set(group[~cases])))
    return ends if fewest > 1 and ends["low"] < ends["high"] else unknown | {"mean": ends["mean"]}


def observed(model: Outcomes, measure: str) -> float:
    """The score itself, with no draws."""
    together = pd.Series(0, model.predictions["id"])
    return float(weighted_scores(model, measure, together, np.ones((1, 1)))[0])


def weighted_scores(
    model: Outcomes, measure: str, groups: pd.Series, counts: np.ndarray
) -> np.ndarray:
    """`measure` for each row of `counts`. `groups` gives each id's column there."""
    table = model.predictions
    if len(table) != len(groups) or set(table["id"]) != set(groups.index):
        raise EyelibError("These predictions are of different images, so they can't be paired.")
    with np.errstate(divide="ignore", invalid="ignore"):  # a draw may lack a rare class
        if measure in BOX_MEASURES:
            if model.boxes is None:
                raise EyelibError(f"`{measure}` needs boxes, and this model has none.")
            return _box_scores(model.boxes, measure, groups, counts)
        probs = table.filter(regex="^p_")
        classes = probs.columns.str.removeprefix("p_")
        group, truth = groups[table["id"]].to_numpy(), classes.get_indexer(pd.Index(table["label"]))
        if measure == "auc":
            weights = counts[:, group]
            aucs = [_auc(truth == c, probs.to_numpy()[:, c], weights) for c in np.unique(truth)]
            return _mean_of_defined(np.stack(aucs, axis=1))
        confusions = np.zeros((counts.shape[1], len(classes), len(classes)))
        np.add.at(confusions, (group, truth, classes.get_indexer(pd.Index(table["predicted"]))), 1)
        return confusion_scores(np.tensordot(counts, confusions, axes=1))[measure]


def _groups_of(models: Outcomes | Sequence[Outcomes]) -> pd.Series:
    table = _listed(models)[0].predictions
    return pd.Series(pd.factorize(table["group"], sort=True)[0], table["id"])


def _listed(models: Outcomes | Sequence[Outcomes]) -> Sequence[Outcomes]:
    return [models] if isinstance(models, Outcomes) else models


def _mean_scores(
    models: Outcomes | Sequence[Outcomes], measure: str, groups: pd.Series, counts: np.ndarray
) -> np.ndarray:
    return np.mean([weighted_scores(one, measure, groups, counts) for one in _listed(models)], 0)


def _ends(scores: np.ndarray, tests: int) -> dict[str, float]:
    low, high = pd.Series(scores[1:]).quantile([0.025 / tests, 1 - 0.025 / tests])
    return {"mean": float(scores[0]), "low": low, "high": high}


def _auc(positive: np.ndarray, probs: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The share of pairs in which the case outranks the non-case. A tie counts one half."""
    order = np.argsort(probs[~positive])
    others = probs[~positive][order]
    below = np.pad(weights[:, ~positive][:, order].cumsum(axis=1), [(0, 0), (1, 0)])
    beaten = sum(below[:, others.searchsorted(probs[positive], s)] for s in ("left", "right")) / 2
    cases = weights[:, positive]
    return (cases * beaten).sum(axis=1) / cases.sum(axis=1) / below[:, -1]


def _box_scores(
    boxes: pd.DataFrame, measure: str, groups: pd.Series, counts: np.ndarray
) -> np.ndarray:
    boxes = boxes.assign(group=groups[boxes["id"]].to_numpy())

    def total(rows: pd.DataFrame, weights: pd.Series | None = None) -> np.ndarray:
        return counts @ np.bincount(rows["group"], weights, counts.shape[1])

    true, found = boxes[boxes["score"].isna()], boxes.dropna(subset="score")
    if measure != "ap50":
        out_of = true if measure == "iou_all" else found[found["iou"] > 0]
        return total(found, found["iou"]) / total(out_of)
    by_kind = [
        _summed_precision(found[found["kind"] == kind], counts) / total(own)
        for kind, own in true.groupby("kind")
    ]
    return _mean_of_defined(np.stack(by_kind, axis=1))


def _summed_precision(found: pd.DataFrame, counts: np.ndarray) -> np.ndarray:
    """`summed_precision` of the `found` boxes, for each row of `counts`."""
    ranked = found.sort_values("score", ascending=False, kind="stable")
    hit, group = ranked["hit"].to_numpy(bool), ranked["group"].to_numpy()
    since_last = np.zeros((counts.shape[1], hit.sum() + 1))  # each group's boxes up to each hit
    np.add.at(since_last, (group, hit.cumsum() - hit), 1)
    return summed_precision(counts[:, group[hit]], counts @ since_last.cumsum(axis=1)[:, :-1])


def _mean_of_defined(scores: np.ndarray) -> np.ndarray:
    return np.nansum(scores, axis=1) / np.isfinite(scores).sum(axis=1)
