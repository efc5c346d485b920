"""The papers' metrics of classes and grades, and the part of them that sites can add up."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.stats import entropy
from sklearn.metrics import roc_auc_score

SMALLEST_PROBABILITY = 1e-12
LOWEST_GRADE = {"disease": 1, "referable": 2}  # any retinopathy, and moderate or worse
SCREENING = 0.85  # the specificity at which `screening_sensitivity` is read


@dataclass(frozen=True)
class Tally:
    """A confusion matrix (true class by predicted class) and a summed cross-entropy.

    Sites' tallies add up to exactly the tally of all their images. Their F1 scores would not.
    """

    confusion: np.ndarray
    loss_sum: float

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(self.confusion + other.confusion, self.loss_sum + other.loss_sum)

    def scores(self) -> dict[str, float]:
        """Loss and accuracy; precision, recall and F1 as macro and as weighted averages."""
        scores = {name: float(one) for name, one in confusion_scores(self.confusion).items()}
        del scores["kappa"]
        return {"loss": float(self.loss_sum / self.confusion.sum()), **scores}

    def kappa(self) -> float:
        """Quadratic weighted kappa, for classes that are grades in order: 0 is chance."""
        return float(confusion_scores(self.confusion)["kappa"])

    @np.errstate(invalid="ignore")
    def recall_by_grade(self) -> dict[str, float]:
        """The share of each grade's images that got that grade: NaN where there are none."""
        shares = self.confusion.diagonal() / self.confusion.sum(axis=1)
        return {f"grade_{grade}_recall": float(share) for grade, share in enumerate(shares)}


@np.errstate(divide="ignore", invalid="ignore")  # a class may be absent, or never predicted
def confusion_scores(confusion: np.ndarray) -> dict[str, np.ndarray]:
    """Every score of a confusion matrix (true, predicted), or of a stack (..., true, predicted)."""
    right, true, predicted = confusion.diagonal(0, -2, -1), confusion.sum(-1), confusion.sum(-2)
    scores = {"accuracy": right.sum(-1) / true.sum(-1)}
    out_of = {"precision": predicted, "recall": true, "f1": (true + predicted) / 2}
    for average, weights in {"macro": true + predicted > 0, "weighted": true}.items():
        for name, total in out_of.items():
            by_class = np.nan_to_num(right / total)
            scores[f"{average}_{name}"] = (by_class * weights).sum(-1) / weights.sum(-1)
    grades = np.arange(true.shape[-1])
    penalty = (grades[:, None] - grades) ** 2
    by_chance = ((true @ penalty) * predicted).sum(-1) / true.sum(-1)
    return scores | {"kappa": 1 - (penalty * confusion).sum((-2, -1)) / by_chance}


def summed_precision(hits: np.ndarray, found: np.ndarray) -> np.ndarray:
    """Average precision times the true boxes, with each dip of the curve filled in as VOC does.

    Down a ranking (..., ranks), `hits` counts each rank's right boxes, and `found` all so far.
    """
    precision = hits.cumsum(-1) / np.maximum(found, 1)
    return (hits * np.maximum.accumulate(precision[..., ::-1], axis=-1)[..., ::-1]).sum(-1)


def tally(labels: np.ndarray, probabilities: np.ndarray) -> Tally:
    """Count the predictions (images, classes) against class indices `labels`."""
    confusion = np.zeros((probabilities.shape[1],) * 2, dtype=np.int64)
    np.add.at(confusion, (labels, probabilities.argmax(axis=1)), 1)
    of_truth = probabilities[np.arange(len(labels)), labels].astype(np.float64)
    return Tally(confusion, float(-np.log(of_truth.clip(SMALLEST_PROBABILITY)).sum()))


def score(labels: np.ndarray, probabilities: np.ndarray, graded: bool = False) -> dict[str, float]:
    """Every metric. AUC is one class against the rest, averaged over the classes present."""
    present = np.unique(labels)
    aucs = [roc_auc_score(labels == c, probabilities[:, c]) for c in present if len(present) > 1]
    top_five = np.argsort(-probabilities, axis=1, kind="stable")[:, :5]
    counts = tally(labels, probabilities)
    return counts.scores() | {
        "auc": float(np.mean(aucs)) if aucs else float("nan"),
        "top5_accuracy": float((top_five == labels[:, None]).any(axis=1).mean()),
        **({"kappa": counts.kappa(), **counts.recall_by_grade()} if graded else {}),
    }


def score_grades(labels: np.ndarray, probabilities: np.ndarray) -> dict[str, float]:
    """`score` for retinopathy's five grades, with the questions that a screening clinic asks."""
    scores = score(labels, probabilities, graded=True)
    del scores["top5_accuracy"]  # there are only five grades
    for question, lowest in LOWEST_GRADE.items():
        truth, prob = labels >= lowest, probabilities[:, lowest:].sum(axis=1)
        said, both = prob >= 0.5, truth.any() and not truth.all()
        scores |= {
            f"{question}_auc": float(roc_auc_score(truth, prob)) if both else np.nan,
            f"{question}_sensitivity": float(said[truth].mean()) if truth.any() else np.nan,
            f"{question}_specificity": float((~said[~truth]).mean()) if both else np.nan,
        }
    referable = LOWEST_GRADE["referable"]
    risk = probabilities[:, referable:].sum(axis=1)
    return scores | {"screening_sensitivity": sensitivity_at(labels >= referable, risk)}


def sensitivity_at(cases: np.ndarray, risks: np.ndarray, specificity: float = SCREENING) -> float:
    """The share of `cases` whose risk is above that of the share `specificity` of the others."""
    if cases.all() or not cases.any():
        return np.nan
    threshold = np.quantile(risks[~cases], specificity, method="inverted_cdf")
    return float((risks[cases] > threshold).mean())


def commonest_class_scores(training_labels: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    """The scores on `labels` of always answering with the commonest of `training_labels`."""
    classes, counts = np.unique(training_labels, return_counts=True)
    probs = np.tile(counts / counts.sum(), (len(labels), 1))
    return score(np.searchsorted(classes, labels), probs, graded=True)


def mean_entropy(probabilities: np.ndarray) -> float:
    """How unsure predictions are, in bits: 0 is certain, log2(classes) knows nothing."""
    return float(entropy(probabilities, base=2, axis=1).mean())


def labels_and_chances(predictions: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """Class indices, and probabilities (images, classes), from the columns of `predictions.csv`."""
    probs = predictions.filter(regex="^p_")
    classes = probs.columns.str.removeprefix("p_")
    labels = classes.get_indexer(pd.Index(predictions["label"]))
    return labels, np.ascontiguousarray(probs, float)


def confusion_table(predictions: pd.DataFrame, classes: Sequence[str]) -> pd.DataFrame:
    """Counts from a table with `label` and `predicted`: true classes down, predicted across."""
    counts = pd.crosstab(predictions["label"], predictions["predicted"])
    return counts.reindex(index=classes, columns=classes, fill_value=0)


def recall_by_class(predictions: pd.DataFrame) -> pd.Series:
    """The share of each class's images that were recognised."""
    return (predictions["predicted"] == predictions["label"]).groupby(predictions["label"]).mean()
