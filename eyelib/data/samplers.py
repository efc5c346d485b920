"""Which images an epoch draws: paper 1's weighted sampling (Eq. 1-3), or a plain shuffle."""

import numpy as np


def class_proportions(labels: np.ndarray) -> np.ndarray:
    """Eq. 1: P_c = N_c / N, for each class that is present, in order."""
    counts = np.unique(labels, return_counts=True)[1]
    return counts / len(labels)


def class_weights(labels: np.ndarray) -> np.ndarray:
    """Eq. 2: w_c = N / (C N_c), which is 1 / (C P_c)."""
    proportions = class_proportions(labels)
    return 1 / (len(proportions) * proportions)


def sample_probabilities(labels: np.ndarray, balance: float = 1) -> np.ndarray:
    """Eq. 3: each image's class weight, over the sum of all the images' weights.

    The weights are raised to the power `balance`. Under 1, it evens the classes only in part.
    """
    class_of_image = np.unique(labels, return_inverse=True)[1]
    weights = class_weights(labels)[class_of_image] ** balance
    return weights / weights.sum()


def draw_epoch(
    labels: np.ndarray, draws: int, weighted: bool, random: np.random.Generator, balance: float = 1
) -> np.ndarray:
    """Positions in `labels`: by Eq. 3 with replacement if `weighted`, else without replacement."""
    if weighted:
        return random.choice(len(labels), draws, p=sample_probabilities(labels, balance))
    return random.permutation(len(labels))[:draws]
