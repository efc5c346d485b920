"""Differentially private training at one site: DP-SGD (Abadi et al., 2016), through Opacus.

The guarantee is for adding or removing one of the site's training images. So nothing here may
depend on the images except through the noised sums: not even how many there are.
"""

import json
import logging
import os
import warnings
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

import numpy as np
import torch
from scipy.special import ndtri

from eyelib.errors import BUDGET_SPENT, EyelibError, Refusal
from eyelib.metrics import Tally
from eyelib.storage import write_bytes
from eyelib.training import Learner, Optimiser, Weights, load_trainable, schedule, trainable_weights

_handlers = logging.root.handlers[:]
from opacus import GradSampleModule  # noqa: E402
from opacus.accountants import RDPAccountant  # noqa: E402
from opacus.accountants.utils import get_noise_multiplier  # noqa: E402
from opacus.optimizers import DPOptimizer  # noqa: E402

logging.root.handlers[:] = _handlers  # Opacus adds one, which would repeat every library's log

SPARE_ROUNDS = 1  # in the budget, because a round that is interrupted has to be paid for again
CHUNK = 32  # images whose gradients are held at once
ORDERS = [*RDPAccountant.DEFAULT_ALPHAS, 128, 256, 512]  # a small epsilon needs the high ones


@dataclass(frozen=True)
class Budget:
    """A promise of (`epsilon`, `delta`), and the plan of steps that must keep it."""

    epsilon: float
    delta: float
    sampling_rate: float
    clip: float
    rounds: int
    local_epochs: int

    @property
    def steps_in_a_round(self) -> int:
        return max(1, round(self.local_epochs / self.sampling_rate))

    @property
    def most_steps(self) -> int:
        return (self.rounds + SPARE_ROUNDS) * self.steps_in_a_round

    @property
    def noise(self) -> float:
        """The noise's standard deviation, in units of `clip`."""
        return _noise_for(self.epsilon, self.delta, self.sampling_rate, self.most_steps)

    def epsilon_after(self, steps: int) -> float:
        """The epsilon that so many `steps` spend, by Opacus's Rényi accountant."""
        accountant = RDPAccountant()
        accountant.history = [(self.noise, self.sampling_rate, steps)] if steps else []
        with warnings.catch_warnings(action="ignore"):  # that another order might give less
            return float(accountant.get_epsilon(self.delta, ORDERS))


@dataclass
class Ledger:
    """The steps that a site has paid for. With a `path`, it outlives the process."""

    path: Path | None = None
    steps: int = field(init=False, default=0)

    def __post_init__(self) -> None:
        if self.path and self.path.exists():
            self.steps = json.loads(self.path.read_bytes())["steps"]

    def pay(self, round_: int, budget: Budget) -> None:
        """Count a round before it runs, so that no result can leave unpaid."""
        if self.steps < (round_ - 1) * budget.steps_in_a_round:
            raise Refusal("its privacy ledger is missing earlier rounds. Restore that file")
        if self.steps + budget.steps_in_a_round > budget.most_steps:
            raise Refusal(BUDGET_SPENT, "A new run would spend a second budget on the same images.")
        self.steps += budget.steps_in_a_round
        if self.path:
            write_bytes(self.path, json.dumps({"steps": self.steps}).encode())


def secret_uniform(count: int) -> np.ndarray:
    """Numbers between 0 and 1 from the operating system. Whoever knew a seed could undo them."""
    return ((np.frombuffer(os.urandom(8 * count), np.uint64) >> 12) + 0.5) / 2**52


class SecretNoise(DPOptimizer):
    """Opacus's clipping, with noise that doesn't come from PyTorch's 32-bit seeded generator."""

    def add_noise(self) -> None:
        for weights in self.params:
            normal = torch.from_numpy(ndtri(secret_uniform(weights.numel()))).view_as(weights)
            noise = self.noise_multiplier * self.max_grad_norm * normal.float()
            total = 0 if weights.summed_grad is None else weights.summed_grad  # a draw may be empty
            weights.grad = total + noise.to(weights.device)


@dataclass(frozen=True, kw_only=True)
class PrivateLearner(Learner):
    """A learner that gives out noised weights, and nothing else."""

    budget: Budget
    ledger: Ledger
    private = True

    @property
    def weight(self) -> int:
        return 1  # its number of images is private too

    def train_round(
        self, round_: int, weights: Weights, state: Weights, proximal_mu: float = 0
    ) -> tuple[Weights, Weights, dict[str, float]]:
        budget, model, steps = self.budget, self.task.model, self.budget.steps_in_a_round
        if proximal_mu:
            raise Refusal("private training has no proximal term. Use another strategy")
        self.ledger.pay(round_, budget)
        load_trainable(model, weights)
        optimiser = Optimiser(self.task, replace(self.recipe, precision="float32"), state)
        private = SecretNoise(
            optimiser.adam,
            noise_multiplier=budget.noise,
            max_grad_norm=budget.clip,
            expected_batch_size=None,
            loss_reduction="sum",  # Adam needs no mean, which would bring in the number of images
        )
        hooked = GradSampleModule(model.train())  # keeps a gradient for each image
        with ExitStack() as stack, self.task.caching(), warnings.catch_warnings():
            stack.callback(hooked.to_standard_module)
            warnings.filterwarnings("ignore", "Full backward hook")  # images take no gradient
            for step in range((round_ - 1) * steps, round_ * steps):
                self.private_step(private)
                done = (step + 0.5) / (budget.rounds * steps)
                optimiser.step(self.recipe.learning_rate * schedule(done))
                private.zero_grad(set_to_none=True)
        return trainable_weights(model), optimiser.state(), {}

    def private_step(self, private: SecretNoise) -> None:
        """Draw each image by a coin of its own, clip each gradient, add them up, and add noise."""
        rows = self.training_rows
        drawn = rows[secret_uniform(len(rows)) < self.budget.sampling_rate]  # Poisson sampling
        for start in range(0, len(drawn), CHUNK):
            inputs, targets = self.task.data.batch(drawn[start : start + CHUNK])
            self.task.criterion(self.task.model(inputs), targets).backward()
            private.clip_and_accumulate()
            for weights in private.params:
                weights.grad_sample = None
        private.add_noise()

    def validate(self, weights: Weights) -> Tally:
        raise Refusal("a private site gives out no scores")


@cache
def _noise_for(epsilon: float, delta: float, rate: float, steps: int) -> float:
    try:
        with warnings.catch_warnings(action="ignore"):
            return get_noise_multiplier(
                target_epsilon=epsilon,
                target_delta=delta,
                sample_rate=rate,
                steps=steps,
                accountant="rdp",
                epsilon_tolerance=epsilon / 200,
                alphas=ORDERS,
            )
    except ValueError:
        raise EyelibError(f"No noise gives an `epsilon` as low as {epsilon:g}. Raise it.") from None
