"""The one training loop, and the learner that runs it on one holder's images."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from eyelib.data.samplers import draw_epoch
from eyelib.devices import mixed_precision, seeded
from eyelib.metrics import Tally, tally

Weights = dict[str, Tensor]
WARM_UP = 0.1
GRADIENT_NORM = 1.0
PREDICTION_BATCH = 32


@dataclass(frozen=True)
class Task:
    """What to learn. The two functions take rows of the data set.

    With `terms`, `loss` gives one number for each of them, and their sum is minimised.
    """

    model: nn.Module
    labels: np.ndarray
    loss: Callable[[np.ndarray], Tensor]
    logits: Callable[[np.ndarray], Tensor]
    rate_factor: Callable[[str], float] = lambda name: 1.0  # by the name of the parameter
    terms: tuple[str, ...] = ()


@dataclass(frozen=True)
class Recipe:
    """How to learn it."""

    rounds: int
    local_epochs: int
    batch_size: int
    learning_rate: float
    weight_decay: float = 0.01
    weighted_sampling: bool = True
    seed: int = 0
    epoch_share: float = 1.0  # an epoch makes this many draws for each image held
    precision: str = "float32"


def run_epochs(
    epochs: Iterable[int],
    draw_batches: Callable[[np.random.Generator], list[np.ndarray]],
    step: Callable[[np.ndarray, float], np.ndarray],
    end_of_epoch: Callable[[np.ndarray], None],
    key: tuple[int, ...],
) -> None:
    """Call `step(rows, epochs done)` on each batch, and `end_of_epoch(mean loss)` after them."""
    for epoch in epochs:
        with seeded(*key, epoch) as random:
            batches = draw_batches(random)
            losses = [
                step(rows, epoch + (i + 0.5) / len(batches)) for i, rows in enumerate(batches)
            ]
        end_of_epoch(np.average(losses, axis=0, weights=[len(rows) for rows in batches]))


def schedule(done: float) -> float:
    """The share of the peak learning rate when `done` of the run has passed: a ramp, a cosine."""
    if done < WARM_UP:
        return done / WARM_UP
    return (1 + math.cos(math.pi * (done - WARM_UP) / (1 - WARM_UP))) / 2


def trainable_weights(model: nn.Module) -> Weights:
    """A copy, on the CPU, of the parameters that training changes."""
    return {name: _plain_copy(weights) for name, weights in _trainable(model).items()}


def load_trainable(model: nn.Module, weights: Weights) -> None:
    """Put back what `trainable_weights` took. Anything missing or extra is an error."""
    if unmatched := set(weights) ^ set(_trainable(model)):
        raise ValueError(f"These weights are for another model: see {sorted(unmatched)[:3]}.")
    model.load_state_dict(weights, strict=False)


@torch.no_grad()
def probabilities(task: Task, rows: np.ndarray) -> np.ndarray:
    """Class probabilities (rows, classes) from the model as it stands."""
    task.model.eval()
    logits = torch.cat([task.logits(batch) for batch in _batches(rows, PREDICTION_BATCH)])
    return logits.cpu().double().softmax(dim=1).numpy()


@dataclass(frozen=True)
class Learner:
    """One holder of images: a site, or the pool of all of them.

    Weights and optimiser state come in and go out as arguments, so many sites can share one model.
    """

    task: Task
    recipe: Recipe
    training_rows: np.ndarray
    validation_rows: np.ndarray
    number: int = 1  # gives each site its own random stream

    @property
    def weight(self) -> int:
        """What its update counts for in the server's mean: n_c."""
        return len(self.training_rows)

    def train_round(
        self, round_: int, weights: Weights, state: Weights
    ) -> tuple[Weights, Weights, dict[str, float]]:
        """Train for round `round_` (from 1): the new weights, the optimiser's state, the losses."""
        recipe, model = self.recipe, self.task.model
        load_trainable(model, weights)
        model.train()
        optimiser = Optimiser(self.task, recipe, state)

        def step(rows: np.ndarray, epochs_done: float) -> np.ndarray:
            rate = schedule(epochs_done / (recipe.rounds * recipe.local_epochs))
            return optimiser.step(rows, recipe.learning_rate * rate)

        losses: list[np.ndarray] = []
        epochs = range((round_ - 1) * recipe.local_epochs, round_ * recipe.local_epochs)
        run_epochs(epochs, self._draw_batches, step, losses.append, (recipe.seed, self.number))
        means = np.mean(losses, axis=0).tolist()
        named = {"loss": sum(means), **dict(zip(self.task.terms, means, strict=False))}
        return trainable_weights(model), optimiser.state(), named

    def validate(self, weights: Weights) -> Tally:
        """How `weights` do on this learner's validation images."""
        load_trainable(self.task.model, weights)
        if not len(self.validation_rows):  # a small site may have none
            classes = probabilities(self.task, self.training_rows[:1]).shape[1]
            return tally(np.empty(0, dtype=int), np.empty((0, classes)))
        labels = self.task.labels[self.validation_rows]
        return tally(labels, probabilities(self.task, self.validation_rows))

    def _draw_batches(self, random: np.random.Generator) -> list[np.ndarray]:
        labels = self.task.labels[self.training_rows]
        draws = max(1, round(len(labels) * self.recipe.epoch_share))
        drawn = draw_epoch(labels, draws, self.recipe.weighted_sampling, random)
        return _batches(self.training_rows[drawn], self.recipe.batch_size)


class Optimiser:
    """AdamW with clipping and mixed precision, whose state is plain tensors: no pickle."""

    def __init__(self, task: Task, recipe: Recipe, state: Weights) -> None:
        self.task, self.named = task, _trainable(task.model)
        self.device = next(task.model.parameters()).device.type
        self.precision = recipe.precision
        by_factor: dict[float, list[nn.Parameter]] = {}  # a group is updated in one call
        for name, weights in self.named.items():
            by_factor.setdefault(task.rate_factor(name), []).append(weights)
        groups = [{"params": group, "factor": factor} for factor, group in by_factor.items()]
        self.adam = torch.optim.AdamW(groups, weight_decay=recipe.weight_decay, fused=True)
        # float16 gradients underflow unless the loss is scaled up first.
        self.scaler = torch.amp.GradScaler(self.device, enabled=self.precision == "float16")
        scaling = self.scaler.state_dict()
        for key, value in state.items():
            name, kind = key.rsplit("/", 1)
            if name == "scaler":
                scaling[kind] = value.item()
            else:  # fused Adam pairs numbers by their place in memory, so the layouts must agree
                like = value.to(self.device) if kind == "step" else self.named[name]
                self.adam.state[self.named[name]][kind] = torch.empty_like(like).copy_(value)
        self.scaler.load_state_dict(scaling)

    def set_rate(self, learning_rate: float) -> None:
        for group in self.adam.param_groups:
            group["lr"] = learning_rate * group["factor"]

    def step(self, rows: np.ndarray, learning_rate: float) -> np.ndarray:
        self.set_rate(learning_rate)
        with mixed_precision(self.device, self.precision):
            loss = self.task.loss(rows)
        self.scaler.scale(loss.sum()).backward()
        self.scaler.unscale_(self.adam)
        nn.utils.clip_grad_norm_(self.named.values(), GRADIENT_NORM)
        self.scaler.step(self.adam)
        self.scaler.update()
        self.adam.zero_grad()
        return loss.detach().cpu().double().reshape(-1).numpy()

    def state(self) -> Weights:
        scaling = self.scaler.state_dict()
        kept = [kind for kind in ("scale", "_growth_tracker") if kind in scaling]
        return {f"scaler/{kind}": torch.tensor(scaling[kind]) for kind in kept} | {
            f"{name}/{kind}": value.cpu().contiguous()
            for name, weights in self.named.items()
            for kind, value in self.adam.state[weights].items()
        }


def _trainable(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: weights for name, weights in model.named_parameters() if weights.requires_grad}


def _plain_copy(weights: Tensor) -> Tensor:
    return weights.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)


def _batches(rows: np.ndarray, most: int) -> list[np.ndarray]:
    # Nearly equal batches: a last batch of one image would take a full-sized, noisy step.
    return np.array_split(rows, math.ceil(len(rows) / most))
