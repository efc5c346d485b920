"""The papers' metrics of classes and grades, and the part of them that sites can add up."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.stats import entropy
from sklearn.metrics import precision_recall_fscore_support, roc_auc_score

SMALLEST_PROBABILITY = 1e-12
LOWEST_GRADE = {"disease": 1, "referable": 2}  # any retinopathy, and moderate or worse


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
        images = self.confusion.sum()
        scores = {"loss": self.loss_sum / images, "accuracy": self.confusion.trace() / images}
        true, predicted = self.confusion.nonzero()
        counts = self.confusion[true, predicted]
        for average in ("macro", "weighted"):
            precision, recall, f1, _ = precision_recall_fscore_support(
                true, predicted, average=average, sample_weight=counts, zero_division=0
            )
            named = {"precision": precision, "recall": recall, "f1": f1}
            scores |= {f"{average}_{name}": score for name, score in named.items()}
        return {name: float(score) for name, score in scores.items()}

    def kappa(self) -> float:
        """Quadratic weighted kappa, for classes that are grades in order: 0 is chance."""
        grades = np.arange(len(self.confusion))
        penalty = (grades[:, None] - grades) ** 2
        by_chance = np.outer(self.confusion.sum(axis=1), self.confusion.sum(axis=0))
        expected = (penalty * by_chance).sum() / self.confusion.sum()
        return float(1 - (penalty * self.confusion).sum() / expected) if expected else float("nan")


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
        **({"kappa": counts.kappa()} if graded else {}),
    }


def score_grades(labels: np.ndarray, probabilities: np.ndarray) -> dict[str, float]:
    """`score` for retinopathy's five grades, with the questions that a screening clinic asks."""
    scores = score(labels, probabilities, graded=True)
    del scores["top5_accuracy"]  # there are only five grades
    for question, lowest in LOWEST_GRADE.items():
        truth, chance = labels >= lowest, probabilities[:, lowest:].sum(axis=1)
        said, both = chance >= 0.5, truth.any() and not truth.all()
        scores |= {
            f"{question}_auc": float(roc_auc_score(truth, chance)) if both else np.nan,
            f"{question}_sensitivity": float(said[truth].mean()) if truth.any() else np.nan,
            f"{question}_specificity": float((~said[~truth]).mean()) if both else np.nan,
        }
    return scores


def commonest_class_scores(training_labels: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    """The scores on `labels` of always answering with the commonest of `training_labels`."""
    classes, counts = np.unique(training_labels, return_counts=True)
    chances = np.tile(counts / counts.sum(), (len(labels), 1))
    return score(np.searchsorted(classes, labels), chances, graded=True)


def mean_entropy(probabilities: np.ndarray) -> float:
    """How unsure predictions are, in bits: 0 is certain, log2(classes) knows nothing."""
    return float(entropy(probabilities, base=2, axis=1).mean())


def labels_and_chances(predictions: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """Class indices, and probabilities (images, classes), from the columns of `predictions.csv`."""
    chances = predictions.filter(regex="^p_")
    classes = chances.columns.str.removeprefix("p_")
    labels = classes.get_indexer(pd.Index(predictions["label"]))
    return labels, np.ascontiguousarray(chances, float)


def confusion_table(predictions: pd.DataFrame, classes: Sequence[str]) -> pd.DataFrame:
    """Counts from a table with `label` and `predicted`: true classes down, predicted across."""
    counts = pd.crosstab(predictions["label"], predictions["predicted"])
    return counts.reindex(index=classes, columns=classes, fill_value=0)


def recall_by_class(predictions: pd.DataFrame) -> pd.Series:
    """The share of each class's images that were recognised."""
    return (predictions["predicted"] == predictions["label"]).groupby(predictions["label"]).mean()
