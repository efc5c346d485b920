"""M4: after each round of Adam, a swarm sets the two mixing weights on eyes that Adam never saw."""

from dataclasses import dataclass
from typing import cast

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from eyelib.devices import seeded
from eyelib.errors import EyelibError
from eyelib.experiments.frozen_cache import overriding
from eyelib.models.mvcavit import MVCAViT, Outputs
from eyelib.swarm import swarm_search
from eyelib.training import Learner, Task, Weights, in_batches

HELD_OUT_ONE_IN = 6
EYES_PER_BATCH = 8


class Fitness:
    """The task's loss on some eyes, by mixing weights (Eq. 4). The encoders run only once."""

    def __init__(self, task: Task, rows: np.ndarray) -> None:
        self.task, self.model = task, cast(MVCAViT, task.model).eval()
        self.batches, self.targets = in_batches(rows, EYES_PER_BATCH), task.data.targets(rows)
        with torch.no_grad(), task.caching():
            self.features = [self.model.encode(task.data.inputs(own)) for own in self.batches]

    def terms(self, mix: Tensor) -> Tensor:
        """Eq. 16's three terms, when the macula's weight and the CNN's are `mix`."""
        weights = {"mix_logits": mix.logit().to(self.model.mix_logits)}
        outputs = [self._forward(batch, weights) for batch in range(len(self.batches))]
        joined = tree_map(lambda *parts: None if parts[0] is None else torch.cat(parts), *outputs)
        return self.task.criterion(joined, self.targets)

    @torch.no_grad()
    def __call__(self, mix: np.ndarray) -> float:
        return float(self.terms(torch.tensor(mix)).sum())

    def _forward(self, batch: int, weights: Weights) -> Outputs:
        eyes, encode = self.task.data.inputs(self.batches[batch]), self.model.encode
        # A `forward` that alters its input gets no cached features.
        with overriding(
            self.model, encode=lambda x: self.features[batch] if x is eyes else encode(x)
        ):
            return torch.func.functional_call(self.model, weights, eyes)


def held_out_rows(rows: np.ndarray, groups: np.ndarray, seed: int) -> np.ndarray:
    """The part of some training `rows` that is kept for the swarm: a sixth of their groups."""
    own = np.unique(groups[rows])
    if len(own) < 2:
        raise EyelibError("m4 needs two training groups or more at each site. Lower `clients`.")
    chosen = np.random.default_rng(seed).permutation(own)[::HELD_OUT_ONE_IN]
    return rows[np.isin(groups[rows], chosen)]


@dataclass(frozen=True, kw_only=True)
class SwarmLearner(Learner):
    """A learner that ends each round with a search. In a federation, each site has its own."""

    held_out: np.ndarray  # the rows that the swarm is judged on
    particles: int
    iterations: int

    def train_round(
        self, round_: int, weights: Weights, state: Weights, proximal_mu: float = 0
    ) -> tuple[Weights, Weights, dict[str, float]]:
        weights, state, losses = super().train_round(round_, weights, state, proximal_mu)
        fitness = Fitness(self.task, self.held_out)
        with seeded(self.recipe.seed, self.number, round_, 1) as random:
            seed, now = int(random.integers(2**32)), weights["mix_logits"].sigmoid().numpy()
        search = swarm_search(fitness, self.particles, self.iterations, seed, now)
        return weights | {"mix_logits": torch.tensor(search.best).float().logit()}, state, losses
