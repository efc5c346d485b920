import numpy as np
import pandas as pd
import pytest
import torch

from eyelib.box_metrics import blind_boxes, score_boxes, suppress, voted
from eyelib.data.boxes import EDGES


def table(*rows):
    """Rows of id, kind, left edge and score, for squares with a side of 10."""
    boxes = [(name, kind, left, 0, left + 10, 10, score) for name, kind, left, score in rows]
    return pd.DataFrame(boxes, columns=["id", "kind", *EDGES, "score"])


TRUTH = table(("a", 0, 0, 1), ("a", 0, 50, 1), ("b", 0, 0, 1))


def test_the_scores_of_a_case_worked_by_hand():
    # A hit, the same lesion again, a hit with an IoU of 2/3, and a near miss with one of 1/4.
    found = table(("a", 0, 0, 0.9), ("a", 0, 0, 0.8), ("b", 0, 2, 0.7), ("a", 0, 56, 0.6))
    assert score_boxes(found, TRUTH) == pytest.approx(
        {"true_boxes": 3, "ap50": (1 + 2 / 3) / 3, "iou_all": 23 / 36, "iou_matched": 23 / 36}
    )


def test_a_miss_counts_zero_in_one_mean_and_not_at_all_in_the_other():
    scores = score_boxes(table(("a", 0, 0, 0.9), ("b", 0, 0, 0.1)), TRUTH)
    assert (scores["iou_all"], scores["iou_matched"]) == pytest.approx((1 / 3, 1))


@pytest.mark.parametrize("found", [table(("c", 0, 0, 1)), table(("a", 1, 0, 1)), table()])
def test_another_eye_another_kind_or_no_box_scores_zero(found):
    scores = score_boxes(found, TRUTH)
    assert (scores["ap50"], scores["iou_all"]) == (0, 0)
    assert np.isnan(scores["iou_matched"])


def test_only_the_surest_box_of_each_kind_on_a_lesion_survives():
    found = table(("a", 0, 1, 0.5), ("a", 0, 0, 0.9), ("a", 1, 0, 0.4), ("a", 0, 50, 0.3))
    assert suppress(found)["score"].tolist() == [0.9, 0.4, 0.3]


def test_the_blind_rival_answers_every_eye_with_the_commonest_place():
    blind = blind_boxes(TRUTH, pd.Series(["x", "y"]))
    assert blind[["id", "left"]].to_numpy().tolist() == [["x", 0], ["x", 50], ["y", 0], ["y", 50]]


def test_a_vote_is_the_weighted_mean_of_the_boxes_that_hit():
    boxes = torch.tensor([[0, 0, 10, 10], [1, 0, 11, 10], [50, 50, 60, 60]]).float()
    moved = voted(boxes, torch.tensor([[0.6, 0], [0.2, 0.1], [0, 0.9]]))
    torch.testing.assert_close(moved[0], torch.tensor([0.25, 0, 10.25, 10]))
    torch.testing.assert_close(moved[2], boxes[2])
