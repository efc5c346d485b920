"""Stratified folds, and training, validation and test parts, that never divide a group."""

import re
import warnings

import numpy as np
import pandas as pd
from sklearn.model_selection import StratifiedGroupKFold

from eyelib.errors import EyelibError, bullet_list

FOLDS = 5
VALIDATION_ONE_IN = 6  # of the images outside the test fold
FEWEST_GROUPS = 3  # of each class: one to train on, one to validate and one to test
PART_OF_NAME = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation"], "validation"),
    **dict.fromkeys(["test", "testing"], "test"),
}


def part_named(name: str) -> str | None:
    """The part that a cell or a folder names, such as "train" for `a. Training Set`, if any."""
    words = set(re.findall(r"[^\W\d_]{2,}", name.lower())) - {"set", "data", "images", "part"}
    return PART_OF_NAME.get(words.pop()) if len(words) == 1 else None


def stratified_folds(labels: np.ndarray, groups: np.ndarray, folds: int, seed: int) -> np.ndarray:
    """A fold number for each row. Groups stay whole, and each class is spread evenly."""
    splitter = StratifiedGroupKFold(folds, shuffle=True, random_state=seed)
    fold_of_row = np.empty(len(labels), dtype=np.int64)
    with warnings.catch_warnings():
        # A rare class may miss a fold. `split_rows` refuses a class that is too rare to use.
        warnings.filterwarnings("ignore", "The least populated class")
        try:
            for fold, (_, rows) in enumerate(splitter.split(labels, labels, groups)):
                fold_of_row[rows] = fold
        except ValueError as error:
            raise EyelibError(
                f"{len(labels)} images in {len(set(groups))} groups are too few to deal into "
                f"{folds} folds. Add images from more patients."
            ) from error
    return fold_of_row


def split_rows(labels: np.ndarray, groups: np.ndarray, fold: int, seed: int) -> pd.DataFrame:
    """Each row's `fold` and `part`. Fold `fold` is the test part; the rest gives validation."""
    refuse_small_classes(labels, groups)
    folds = stratified_folds(labels, groups, FOLDS, seed)
    parts = with_validation(np.where(folds == fold, "test", "train"), labels, groups, seed)
    return pd.DataFrame({"fold": folds, "part": parts})


def reunited(split: pd.DataFrame, groups: np.ndarray) -> pd.DataFrame:
    """`split`, with all of each group moved to the `fold` and `part` that hold most of it."""
    rows = split.assign(group=groups)
    rows["size"] = rows.groupby(["group", "fold"])["fold"].transform("size")
    # The fold comes first, and alone, so that it is the same whichever fold is the test.
    rows["within"] = rows.groupby(["group", "fold", "part"])["fold"].transform("size")
    rows = rows.sort_values(["size", "fold", "within"], ascending=False, kind="stable")
    return rows.groupby("group")[["fold", "part"]].transform("first").sort_index()


def refuse_small_classes(labels: np.ndarray, groups: np.ndarray) -> None:
    """A class must have enough groups for each part to get one."""
    counts = pd.Series(groups).groupby(labels).nunique()
    if rare := [f"{name}: {count}" for name, count in counts.items() if count < FEWEST_GROUPS]:
        raise EyelibError(
            f"A class needs {FEWEST_GROUPS} groups (unrelated patients) or more to be split. Add "
            f"images to these classes, or name them in `leave_out`:{bullet_list(rare)}"
        )


def with_validation(
    parts: np.ndarray, labels: np.ndarray, groups: np.ndarray, seed: int
) -> np.ndarray:
    """`parts`, with some of its training groups set aside for validation."""
    rest = np.flatnonzero(parts == "train")
    inner = stratified_folds(labels[rest], groups[rest], VALIDATION_ONE_IN, seed)
    # The inner fold with most classes validates, unless it would take all of a class.
    kept = [len(set(labels[rest][inner != number])) for number in range(VALIDATION_ONE_IN)]
    held = [len(set(labels[rest][inner == number])) for number in range(VALIDATION_ONE_IN)]
    chosen = max(range(VALIDATION_ONE_IN), key=lambda number: (kept[number], held[number]))
    parts = parts.astype(object)
    parts[rest] = np.where(inner == chosen, "validation", "train")
    if untrained := sorted(map(str, set(labels) - set(labels[parts == "train"]))):
        raise EyelibError(
            f"This split leaves no training image of {', '.join(untrained)}. "
            "Add images from more patients, or try another `split_seed`."
        )
    return parts
