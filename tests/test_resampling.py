import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn import metrics as sk

from eyelib.box_metrics import box_outcomes, score_boxes
from eyelib.data.boxes import EDGES
from eyelib.errors import EyelibError
from eyelib.fold_tests import by_fold, mcnemar, t_interval, wilcoxon
from eyelib.resampling import BOX_MEASURES, Outcomes, difference, interval, weighted_scores


def answers(seed, skill=1.5, groups=40, each=3):
    """A patient's images have one label, and the very same probabilities, which often tie."""
    random, labels = np.random.default_rng(seed), np.arange(groups) % 4
    chances = (skill * np.eye(4)[labels] + random.normal(size=(groups, 4))).round(1)
    table = pd.DataFrame({"group": range(groups), "fold": np.arange(groups) % 5})
    table = table.assign(label=labels.astype(str), predicted=chances.argmax(1).astype(str))
    table = table.join(pd.DataFrame(chances).add_prefix("p_")).loc[table.index.repeat(each)]
    return Outcomes(table.assign(id=[f"{n}.png" for n in range(len(table))]))


def by_sklearn(table, measure):
    truth, said = table["label"], table["predicted"]
    if measure == "auc":
        return np.mean([sk.roc_auc_score(truth == c, table[f"p_{c}"]) for c in set(truth)])
    if measure == "kappa":
        return sk.cohen_kappa_score(truth, said, labels=list("0123"), weights="quadratic")
    if measure == "accuracy":
        return sk.accuracy_score(truth, said)
    average, kind = measure.split("_")
    return getattr(sk, f"{kind}_score")(truth, said, average=average, zero_division=0)


@pytest.mark.parametrize(
    "measure",
    ["accuracy", "kappa", "auc", "macro_f1", "macro_recall", "weighted_f1", "weighted_precision"],
)
def test_a_draw_scores_as_its_rows_written_out_do(measure):
    table = answers(0).predictions
    counts = np.random.default_rng(1).poisson(1, (4, 40))
    counts[0, ::4] = 0  # a draw without one class
    scores = weighted_scores(Outcomes(table), measure, table.set_index("id")["group"], counts)
    drawn = [table.iloc[np.repeat(range(len(table)), row[table["group"]])] for row in counts]
    assert scores == pytest.approx([by_sklearn(rows, measure) for rows in drawn])


@pytest.mark.parametrize("measure", BOX_MEASURES)
def test_a_draw_of_boxes_scores_as_copies_of_its_eyes_do(measure):
    random, ids = np.random.default_rng(0), [f"{n}.png" for n in range(8)]
    corners = random.uniform(0, 0.7, (30, 2))
    truth = pd.DataFrame(np.hstack([corners, corners + 0.2]), columns=EDGES)
    truth = truth.assign(id=random.choice(ids, 30), kind=random.integers(0, 2, 30))
    found = truth.sample(60, replace=True, random_state=0).assign(score=random.random(60))
    found[EDGES] += random.normal(0, 0.03, (60, 4))
    counts = np.array([[1] * 8, [2, 0, 1, 3, 0, 1, 1, 0]])
    model = Outcomes(pd.DataFrame({"id": ids}), box_outcomes(found, truth))
    scores = weighted_scores(model, measure, pd.Series(range(8), ids), counts)

    def copies(table, row):
        each = [(name, n) for name, count in zip(ids, row, strict=True) for n in range(count)]
        return pd.concat(table[table["id"] == name].assign(id=f"{name}{n}") for name, n in each)

    expected = [score_boxes(copies(found, row), copies(truth, row))[measure] for row in counts]
    assert scores == pytest.approx(expected, abs=1e-4)
    assert 0.1 < scores[0] < 0.9


def test_the_interval_is_the_binomial_one_of_patients_and_not_of_images():
    model = answers(0, groups=400, each=5)
    found = interval(model, "accuracy")
    expected = np.array(stats.binom.interval(0.95, 400, found["mean"])) / 400
    assert [found["low"], found["high"]] == pytest.approx(expected, abs=0.005)


def test_a_difference_is_paired_by_id_and_widens_with_the_tests():
    good, poor = answers(0, skill=3), answers(1, skill=0.5)
    shuffled = Outcomes(good.predictions.sample(frac=1, random_state=0).assign(group=0))
    assert difference(shuffled, good, "macro_f1") == {"mean": 0, "low": 0, "high": 0}
    one, ten = (difference(good, poor, "accuracy", tests) for tests in (1, 10))
    widening = (ten["high"] - ten["low"]) / (one["high"] - one["low"])
    assert widening == pytest.approx(stats.norm.isf(0.0025) / stats.norm.isf(0.025), abs=0.15)
    assert difference([good, poor], poor, "accuracy")["mean"] == pytest.approx(one["mean"] / 2)
    with pytest.raises(EyelibError, match="can't be paired"):
        difference(Outcomes(good.predictions[1:]), poor, "accuracy")


def test_the_usual_tests_by_hand():
    perfect = answers(0, skill=99, groups=10, each=1)
    flawed = Outcomes(perfect.predictions.assign(predicted=list("1230") + list("012301")))
    assert mcnemar(perfect, flawed) == {
        "only the first right": 4,
        "only the second right": 0,
        "p": 2 / 2**4,
    }
    assert by_fold(flawed, "accuracy").tolist() == [0.5, 0.5, 0.5, 0.5, 1]
    margin = 2.776 * np.sqrt(2.5 / 5)
    expected = {"mean": 3, "low": 3 - margin, "high": 3 + margin}
    assert t_interval(pd.Series([1, 2, 3, 4, 5])) == pytest.approx(expected, abs=1e-3)
    assert (wilcoxon(pd.Series([1, 2, 3, 4, 5])), wilcoxon(pd.Series([0] * 5))) == (1 / 16, 1)
