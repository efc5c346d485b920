"""From settings to the loop's recipe, the server's strategy, and a learner for each site."""

import pandas as pd
from flwr.serverapp.strategy import FedAdam, FedAvg, FedProx, Strategy

from eyelib.devices import pick_precision
from eyelib.experiments.cohort import rows_of
from eyelib.experiments.common_settings import CommonSettings
from eyelib.federation.rules import ANY_SITES, ExactLoRA
from eyelib.rounds import POOL
from eyelib.training import Learner, Recipe, Task


def epoch_share(settings: CommonSettings, held: int) -> float:
    """The draws in an epoch for each of the `held` training images of all the sites."""
    return min(settings.sampling["epoch_share"], (settings.images_per_epoch or held) / held)


def recipe_for(settings: CommonSettings, cohort: pd.DataFrame | None = None) -> Recipe:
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
        balance=settings.sampling["balance"],
    )


def strategy_for(settings: CommonSettings) -> Strategy:
    """The Flower strategy that the setting `strategy` names."""
    if settings.strategy == "fedprox":
        return FedProx(proximal_mu=settings.proximal_mu, **ANY_SITES)
    if settings.strategy == "fedadam":
        return FedAdam(eta=settings.server_rate, **ANY_SITES)
    return ExactLoRA(**ANY_SITES) if settings.strategy == "exact_lora" else FedAvg(**ANY_SITES)


def learners_for(
    task: Task, recipe: Recipe, cohort: pd.DataFrame, settings: CommonSettings
) -> dict[str, Learner]:
    """By name, a learner that holds each site's rows and no others; or else the pool's alone."""
    if not settings.federated:
        # A site alone is judged on everyone's validation images, so that scores compare.
        rows = rows_of(cohort, "train", settings.only_site), rows_of(cohort, "validation")
        return {POOL: Learner(task, recipe, *rows)}
    return {
        f"site {site}": Learner(
            task, recipe, rows_of(cohort, "train", site), rows_of(cohort, "validation", site), site
        )
        for site in range(1, cohort["site"].max() + 1)
    }
