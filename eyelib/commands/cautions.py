"""What a reader of a run's numbers must be told: that it learnt nothing, or may have leaked."""

import numpy as np

from eyelib.runs import COHORT, Run

BEYOND_CHANCE = 1.645  # standard errors: one side of a test at 5%


def no_better_than_commonest(run: Run) -> str:
    """A sentence if the run's validation scores show no skill, and otherwise ""."""
    scores = run.record["metrics"].get("validation")
    if not scores:  # a private deployment has none
        return ""
    counts = _validation_counts(run)
    chance, commonest = 1 / len(counts), counts.max() / counts.sum()
    # Any guess that ignores the image has a mean recall of `chance`, give or take this.
    error = np.sqrt(chance * (1 - chance) * (1 / counts).sum()) / len(counts)
    recall, accuracy = scores["macro_recall"], scores["accuracy"]
    # A model may give up some accuracy on a common class to find a rare one, if it does find it.
    useful = accuracy > commonest or recall > (1 + chance) / 2
    if useful and recall > chance + BEYOND_CHANCE * error:
        return ""
    return (
        "This run is no better than always naming the commonest class, as far as its "
        f"{counts.sum():,.0f} validation images show: accuracy {accuracy:.2f} against "
        f"{commonest:.2f}, and mean recall {recall:.2f} against {chance:.2f}."
    )


def what_intervals_assume(run: Run) -> str:
    """A sentence on which images the run's intervals take to be independent."""
    known = run.record["input"].get("patients")
    if run.record["settings"]["split_by"] == "image":
        return (
            "This run was split by image. Its intervals take every image for a different person's, "
            "and its scores are too high wherever that is false."
        )
    if known:
        return "They keep each patient's images together, and take patients to be independent."
    lack = (
        "The data had no patient ids, so" if known is False else "If the data had no patient ids,"
    )
    return (
        f"{lack} the intervals assume that each image or eye, copies aside, is a different "
        "person's. Where that is false, they are too narrow and the scores too high."
    )


def _validation_counts(run: Run) -> np.ndarray:
    """The validation images of each class that has any."""
    if (run.folder / COHORT).exists():
        cohort = run.table(COHORT)
        return cohort["label"][cohort["part"] == "validation"].value_counts().to_numpy(float)
    # A recorded run keeps only its test labels, and a deployment only its counts. Folds are
    # stratified, so the test labels have the same mix.
    counts = np.array(
        run.record.get("validation_counts") or run.predictions["label"].value_counts()
    )
    counts = counts[counts > 0] if counts.size else np.ones(len(run.record["data"]["classes"]))
    return counts / counts.sum() * run.record["metrics"]["validation"]["images"]
