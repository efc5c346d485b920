"""Score found boxes against true ones. Both are tables of `id`, `kind` and the four edges."""

import numpy as np
import pandas as pd
import torch
from torchvision.ops import batched_nms, box_iou

from eyelib.data.boxes import EDGES, SAME_LESION
from eyelib.metrics import summed_precision

HIT = 0.5  # the IoU at which a box counts as found
CONFIDENT = 0.3  # the score from which a box is drawn, and counts for the mean IoU
MOST_BOXES = 100  # for an eye


def voted(boxes: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
    """Each of `boxes` (n, 4) as the mean of all that hit it, weighted by their `scores` (n, kinds).

    Neighbouring cells draw the same lesion with different errors, which partly cancel.
    """
    weights = (box_iou(boxes, boxes) > HIT) * scores[:, scores.argmax(dim=1)].T
    return weights @ boxes / weights.sum(dim=1, keepdim=True).clamp(min=1e-30)


def suppress(found: pd.DataFrame, overlap: float = SAME_LESION) -> pd.DataFrame:
    """One eye's boxes, surest first, without repeats from nearby cells or from the other view."""
    scores, kinds = torch.tensor(found["score"].to_numpy(float)), torch.tensor(found["kind"].values)
    return found.iloc[batched_nms(_corners(found), scores, kinds, overlap)[:MOST_BOXES].numpy()]


def match(found: pd.DataFrame, truth: pd.DataFrame, least: float) -> pd.Series:
    """Each found box's IoU with the true box that it claims, or 0. The surest claim first."""
    overlaps = pd.Series(0.0, index=found.index)
    true_boxes = dict(iter(truth.groupby(["id", "kind"])))
    ranked = found.sort_values("score", ascending=False, kind="stable")
    for key, boxes in ranked.groupby(["id", "kind"]):
        if key not in true_boxes:
            continue
        free = box_iou(_corners(boxes), _corners(true_boxes[key])).numpy()
        for index, row in zip(boxes.index, free, strict=True):
            if row.max() >= least and row.max() > 0:
                overlaps[index] = row.max()
                free[:, row.argmax()] = 0
    return overlaps


def precision_and_recall(found: pd.DataFrame, truth: pd.DataFrame) -> pd.DataFrame:
    """Precision and recall after each found box, in order of score. A hit has an IoU of 0.5."""
    hits = _ranked_hits(found, truth).cumsum()
    return pd.DataFrame(
        {"precision": hits / np.arange(1, len(hits) + 1), "recall": hits / len(truth)}
    )


def average_precision(found: pd.DataFrame, truth: pd.DataFrame) -> float:
    """The area under the precision-recall curve, with each dip filled in, as PASCAL VOC does."""
    hits = _ranked_hits(found, truth)
    return float(summed_precision(hits, np.arange(1, len(hits) + 1)) / len(truth))


def score_boxes(found: pd.DataFrame, truth: pd.DataFrame) -> dict[str, float]:
    """AP at 0.5, averaged over kinds; and the mean IoU over all true boxes, and matched ones."""
    found = found.reset_index(drop=True)
    by_kind = [
        average_precision(found[found["kind"] == k], own) for k, own in truth.groupby("kind")
    ]
    overlaps = match(found[found["score"] >= CONFIDENT], truth, least=0)
    return {
        "true_boxes": len(truth),
        "ap50": float(np.mean(by_kind)) if by_kind else np.nan,
        "iou_all": float(overlaps.sum() / len(truth)) if len(truth) else np.nan,
        "iou_matched": float(overlaps[overlaps > 0].mean()),
    }


def box_outcomes(found: pd.DataFrame, truth: pd.DataFrame) -> pd.DataFrame:
    """All that `score_boxes` needs, without any coordinates. A true box is a row with no score."""
    found = found.reset_index(drop=True)
    confident = found[found["score"] >= CONFIDENT]
    outcomes = found[["id", "kind", "score"]].assign(
        hit=(match(found, truth, HIT) > 0).astype(int), iou=match(confident, truth, least=0)
    )
    table = pd.concat([outcomes, truth[["id", "kind"]]], ignore_index=True)
    return table.fillna({"hit": 0, "iou": 0}).astype({"hit": int, "score": float}).round(5)


def blind_boxes(training: pd.DataFrame, ids: pd.Series) -> pd.DataFrame:
    """A rival that ignores the image: for every eye, the training boxes that hit most others."""
    kinds = training["kind"].to_numpy()
    hits = box_iou(_corners(training), _corners(training)).numpy() >= HIT
    support = (hits & (kinds[:, None] == kinds)).sum(axis=1)
    best = suppress(training.drop(columns="id").assign(score=support / support.max(initial=1)))
    return pd.DataFrame({"id": ids}).merge(best, how="cross")


def _ranked_hits(found: pd.DataFrame, truth: pd.DataFrame) -> np.ndarray:
    ranked = found.sort_values("score", ascending=False, kind="stable")
    return (match(ranked, truth, HIT) > 0).to_numpy()


def _corners(boxes: pd.DataFrame) -> torch.Tensor:
    return torch.tensor(boxes[EDGES].to_numpy(float))
