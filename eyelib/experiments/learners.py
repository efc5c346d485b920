"""The recipes that tasks are trained by, and a learner for each holder of images."""

import pandas as pd

from eyelib.devices import pick_precision
from eyelib.experiments.cohort import rows_of
from eyelib.experiments.common_settings import CommonSettings
from eyelib.rounds import POOL
from eyelib.training import Learner, Recipe, Task

TEACHER_RECIPE = Recipe(
    rounds=20, local_epochs=2, batch_size=32, learning_rate=5e-3, weight_decay=1
)
PROBE_RECIPE = Recipe(rounds=10, local_epochs=3, batch_size=64, learning_rate=1e-2)


def student_recipe(settings: CommonSettings, cohort: pd.DataFrame) -> Recipe:
    """The part of `settings` that the training loop needs."""
    held = len(rows_of(cohort, "train"))
    return Recipe(
        rounds=settings.rounds,
        local_epochs=settings.local_epochs,
        batch_size=settings.batch_size,
        learning_rate=settings.peak_rate,
        weight_decay=settings.weight_decay,
        weighted_sampling=settings.weighted_sampling,
        seed=settings.seed,
        epoch_share=min(1, (settings.images_per_epoch or held) / held),
        precision=pick_precision(settings.precision, settings.device),
    )


def site_learners(task: Task, recipe: Recipe, cohort: pd.DataFrame) -> dict[str, Learner]:
    """A learner for each site, by name, that holds that site's rows and no others."""
    return {
        f"site {site}": Learner(
            task, recipe, rows_of(cohort, "train", site), rows_of(cohort, "validation", site), site
        )
        for site in range(1, cohort["site"].max() + 1)
    }


def learners_for(
    task: Task, recipe: Recipe, cohort: pd.DataFrame, settings: CommonSettings
) -> dict[str, Learner]:
    """The sites' learners in a federation, and otherwise the pool's alone."""
    if settings.federated:
        return site_learners(task, recipe, cohort)
    # A site alone is judged on everyone's validation images, so that scores compare.
    rows = rows_of(cohort, "train", settings.only_site), rows_of(cohort, "validation")
    return {POOL: Learner(task, recipe, *rows)}
