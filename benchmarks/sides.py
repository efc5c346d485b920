"""eyelib's training behind the plain version's two methods, so that one loop can drive either."""

import pandas as pd

from benchmarks.plain_deit import PlainTraining
from eyelib.data.catalogue import load_dataset
from eyelib.data.manifest import Manifest
from eyelib.experiments.cohort import cohort_table
from eyelib.experiments.federated_deit import untrained_student
from eyelib.experiments.learners import learners_for, recipe_for
from eyelib.experiments.running import on_this_machine
from eyelib.experiments.settings import Settings, settings_for
from eyelib.rounds import POOL
from eyelib.training import Weights, trainable_weights

SIDES = ("eyelib", "plain")


class EyelibTraining:
    """Pooled training without a teacher, a round at a time."""

    def __init__(self, manifest: Manifest, cohort: pd.DataFrame, settings: Settings) -> None:
        task = untrained_student(manifest, settings, cohort).task
        self.learner = learners_for(task, recipe_for(settings, cohort), cohort, settings)[POOL]
        self.weights, self.rounds = trainable_weights(task.model), 0
        self.state: Weights = {}

    def epoch(self) -> float:
        """One pass of weighted draws. It returns the loss."""
        self.rounds += 1
        self.weights, self.state, losses = self.learner.train_round(
            self.rounds, self.weights, self.state
        )
        return losses["loss"]

    def macro_f1(self) -> float:
        """On the validation images."""
        return self.learner.validate(self.weights).scores()["macro_f1"]


def pooled_octdl(device: str) -> tuple[Manifest, pd.DataFrame, Settings]:
    """OCTDL, its split, and the `full` settings with neither sites nor a teacher."""
    settings = on_this_machine(settings_for("full", device=device, federated=False, alpha=1))
    manifest = load_dataset("octdl")
    return manifest, cohort_table(manifest, settings), settings


def training(
    side: str, manifest: Manifest, cohort: pd.DataFrame, settings: Settings
) -> EyelibTraining | PlainTraining:
    """One side's training, ready for its first epoch."""
    if side == "plain":
        return PlainTraining(manifest.root, cohort, settings)
    return EyelibTraining(manifest, cohort, settings)
