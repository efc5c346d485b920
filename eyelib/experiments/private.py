"""Paper 1's model under differential privacy: all in which such a run differs from the paper's."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import pandas as pd
from torch import nn

from eyelib.data.batches import Examples, Images
from eyelib.data.manifest import Manifest
from eyelib.experiments.federated_deit import FederatedDeiT, probe_task
from eyelib.experiments.frozen_cache import overriding
from eyelib.experiments.method import Facts
from eyelib.losses import Loss
from eyelib.models.deit import MultiscaleDeiT
from eyelib.privacy import Budget, Ledger, PrivateLearner
from eyelib.rounds import Progress
from eyelib.training import Learner, Task, Weights


class PrivateDeiT(FederatedDeiT):
    """Each site trains by DP-SGD, and sends nothing but noised weights."""

    repeatable = False

    def build_model(self, classes: int, kinds: int = 0) -> MultiscaleDeiT:
        model = super().build_model(classes)
        assert isinstance(model, MultiscaleDeiT)
        model.scales.requires_grad_(False)  # so many weights would take most of the clipped length
        return model

    def task(self, model: nn.Module, manifest: Manifest, loss: Loss | None = None) -> Task:
        task, device = super().task(model, manifest, loss), self.settings.device
        # No augmentation: seeded turns would tie each image's gradient to the others drawn.
        if self.settings.trains != "heads":
            return replace(task, data=Images(task.data.source, task.labels, device))
        # Neither the images nor the encoder ever change, so its cached tokens are the inputs.
        tokens = Examples(probe_task(manifest, self.settings).data.source, task.labels, device)
        return replace(task, data=tokens, caching=partial(overriding, model, encode=lambda x: x))

    def learner(self, plain: Learner, cohort: pd.DataFrame | None, folder: Path | None) -> Learner:
        ledger = Ledger(folder / f"ledger-{plain.number}.json" if folder else None)
        return PrivateLearner(**vars(plain), budget=Budget(**self.settings.budget), ledger=ledger)

    def progress(self, weights: Weights, graded: bool) -> Progress:
        return Progress(self.settings.rounds, weights, "last", validates=False)

    def facts(self, model: nn.Module, learners: list[Learner]) -> Facts:
        """The guarantee. Without the sites' learners and their ledgers, it gives their cap."""
        budget = Budget(**self.settings.budget)
        paid = [one.ledger.steps for one in learners if isinstance(one, PrivateLearner)]
        spent = budget.epsilon_after(max(paid, default=budget.most_steps))
        guarantee = {"epsilon": spent, "delta": budget.delta, "noise": budget.noise}
        return {"privacy": {"unit": "one training image", **guarantee}}
