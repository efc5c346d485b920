import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax
from scipy.stats import binomtest
from sklearn import metrics as sk

from eyelib.calibration import Calibration, calibrate, questions, reliability, youden_threshold
from eyelib.diagnostic import diagnostic_table, in_brackets
from eyelib.intervals import share_interval


def drawn(images, seed=0):
    """True logits, and labels that follow them."""
    random = np.random.default_rng(seed)
    logits = random.normal(size=(images, 3)) * 1.5 + [1, 0, -1]
    return logits, (logits + random.gumbel(size=logits.shape)).argmax(axis=1)


def test_calibration_undoes_overconfidence_and_a_shifted_prior():
    logits, labels = drawn(6000)
    distorted = softmax(3 * (logits - [1, 0, -1]), axis=1)
    fitted = calibrate(labels, distorted, {})
    assert fitted.temperature == pytest.approx(3, rel=0.1)
    np.testing.assert_allclose(fitted.apply(distorted), softmax(logits, axis=1), atol=0.05)
    before, after = (reliability(labels, p) for p in (distorted, fitted.apply(distorted)))
    assert (before["confidence"] - before["accuracy"]).max() > 0.2
    assert (after["confidence"] - after["accuracy"]).abs().max() < 0.05


def test_a_perfect_validation_part_without_one_class_stays_finite():
    labels = np.arange(20) % 2
    fitted = calibrate(labels, softmax(5 * np.eye(3)[labels], axis=1), questions("abc", False))
    assert 0.05 < fitted.temperature < 1
    assert fitted.thresholds["c"] is None
    assert fitted.thresholds["a"] == pytest.approx(0.5, abs=0.05)


def test_the_threshold_is_the_best_of_all_cuts():
    logits, labels = drawn(200)
    cases, chances = labels == 2, softmax(logits, axis=1)[:, 2]
    best = max(sk.balanced_accuracy_score(cases, chances >= cut) for cut in chances)
    said = chances >= youden_threshold(cases, chances)
    assert sk.balanced_accuracy_score(cases, said) == pytest.approx(best)


@pytest.mark.parametrize("hits", [0, 7, 20])
def test_independent_images_get_clopper_and_pearsons_interval(hits):
    ours = share_interval(np.arange(20) < hits, np.arange(20))
    assert (ours["low"], ours["high"]) == pytest.approx(binomtest(hits, 20).proportion_ci())


def test_the_interval_keeps_its_coverage_when_a_patients_images_are_alike():
    random, groups = np.random.default_rng(0), np.repeat(np.arange(25), 8)
    covered = []
    for _ in range(300):
        right = random.random(len(groups)) < random.beta(0.8, 0.2, 25)[groups]
        ends = [share_interval(right, unit) for unit in (groups, np.arange(len(groups)))]
        covered.append([one["low"] <= 0.8 <= one["high"] for one in ends])
    by_group, by_image = np.mean(covered, axis=0)
    assert by_group >= 0.93
    assert by_image < 0.8


def test_one_patient_with_half_the_scans_counts_for_about_four_images():
    found = share_interval(np.arange(60) >= 30, np.r_[np.zeros(30), np.arange(1, 31)])
    assert (found["low"], found["high"]) == pytest.approx((0.06, 0.94), abs=0.005)


@pytest.mark.parametrize(
    ("sizes", "share", "least"),
    [
        ([1, 2, 3, 4, 6] * 8, 0.5, 0.93),
        ([1, 2, 3, 4, 6] * 8, 0.9, 0.93),
        ([2] * 8, 0.9, 0.93),
        ([1, 2, 3, 5, 8, 13, 21] * 4, 0.5, 0.93),
        # No method sees much of the spread between patients when one holds half of the images.
        # With the number of patients as a floor for the effective size, this one gave 0.52.
        ([30] + [1] * 30, 0.5, 0.83),
    ],
)
def test_the_intervals_coverage_when_patients_differ_in_size(sizes, share, least):
    random, groups = np.random.default_rng(0), np.repeat(np.arange(len(sizes)), sizes)
    covered = []
    for _ in range(400):
        chances = random.beta(share, 1 - share, len(sizes))[groups]  # a correlation of one half
        found = share_interval(random.random(len(groups)) < chances, groups)
        covered.append(found["low"] <= share <= found["high"])
    assert np.mean(covered) >= least


def test_the_table_agrees_with_scikit_learn():
    logits, labels = drawn(300)
    chances, names = softmax(logits, axis=1), np.array(["none", "mild", "bad"])
    predictions = pd.DataFrame(chances, columns=names).add_prefix("p_")
    predictions = predictions.assign(
        label=names[labels], group=np.arange(300) // 2, site=["x", "y", "y"] * 100
    )
    thresholds = {"none": 0.5, "mild": 0.3, "bad": None, "mild or worse": 0.4}
    table = diagnostic_table(predictions, Calibration(1, [0, 0, 0], thresholds), graded=True)
    rows, at = table.set_index(["site", "class"]), predictions["site"] == "y"
    ill, risk = labels[at] > 0, chances[at, 1:].sum(axis=1)
    (npv, ppv), (specificity, sensitivity), _, _ = sk.precision_recall_fscore_support(
        ill, risk >= 0.4
    )
    row = rows.loc[("y", "mild or worse")]
    expected = [sensitivity, specificity, ppv, npv, sk.roc_auc_score(ill, risk)]
    assert row[["sensitivity", "specificity", "ppv", "npv", "auc"]].tolist() == pytest.approx(
        expected
    )
    assert row["auc_low"] < row["auc"] < row["auc_high"]
    assert set(in_brackets(table).query("`class` == 'bad'")["sensitivity"]) == {"-"}
