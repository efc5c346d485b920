"""The recipes that tasks are trained by, and a learner for each holder of images."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import pandas as pd

from eyelib.devices import pick_precision
from eyelib.experiments.cohort import rows_of
from eyelib.experiments.common_settings import CommonSettings
from eyelib.experiments.settings import Settings
from eyelib.rounds import POOL, Progress
from eyelib.training import Learner, Recipe, Task, Weights

TEACHER_RECIPE = Recipe(
    rounds=20, local_epochs=2, batch_size=32, learning_rate=5e-3, weight_decay=1
)
PROBE_RECIPE = Recipe(rounds=10, local_epochs=3, batch_size=64, learning_rate=1e-2)


def head_recipe(recipe: Recipe, settings: Settings) -> Recipe:
    """One of those two, with the run's sampler and seed."""
    return replace(recipe, weighted_sampling=settings.weighted_sampling, seed=settings.seed)


def teacher_recipe(settings: Settings) -> Recipe:
    """How the teacher's head is fitted."""
    return replace(head_recipe(TEACHER_RECIPE, settings), rounds=settings.teacher_rounds)


def epoch_share(settings: CommonSettings, held: int) -> float:
    """The draws in an epoch for each of the `held` training images of all the sites."""
    return min(1.0, (settings.images_per_epoch or held) / held)


def student_recipe(settings: CommonSettings, cohort: pd.DataFrame | None = None) -> Recipe:
    """The part of `settings` that the training loop needs."""
    return Recipe(
        rounds=settings.rounds,
        local_epochs=settings.local_epochs,
        batch_size=settings.batch_size,
        learning_rate=settings.peak_rate,
        weight_decay=settings.weight_decay,
        weighted_sampling=settings.weighted_sampling,
        seed=settings.seed,
        epoch_share=1.0 if cohort is None else epoch_share(settings, len(rows_of(cohort, "train"))),
        precision=pick_precision(settings.precision, settings.device),
    )


def student_progress(settings: Settings, weights: Weights) -> Progress:
    """A run before its first round. A private one has no scores, so it runs every round."""
    if settings.epsilon:
        return Progress(settings.rounds, None, weights, tracked=())
    return Progress(settings.rounds, settings.patience, weights)


def private_learner(learner: Learner, settings: Settings, folder: Path | None) -> Learner:
    """The same learner under differential privacy, with its ledger in `folder`."""
    from eyelib.privacy import Budget, Ledger, PrivateLearner  # Opacus is slow to import

    ledger = Ledger(folder and folder / f"ledger-{learner.number}.json")
    return PrivateLearner(**vars(learner), budget=Budget(**settings.budget), ledger=ledger)


def privacy_facts(settings: Settings, learners: Iterable[Learner] = ()) -> dict[str, object]:
    """What `run.json` says of the guarantee. Without the sites' ledgers, it gives their cap."""
    from eyelib.privacy import Budget, PrivateLearner

    budget = Budget(**settings.budget)
    paid = [one.ledger.steps for one in learners if isinstance(one, PrivateLearner)]
    return {
        "unit": "one training image",
        "epsilon": budget.epsilon_after(max(paid, default=budget.most_steps)),
        "delta": budget.delta,
        "noise": budget.noise,
    }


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
