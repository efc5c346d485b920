"""The one training loop, and the learner that runs it on one site's images."""

import math
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from eyelib import losses
from eyelib.data import samplers
from eyelib.data.batches import Examples, Targets
from eyelib.devices import mixed_precision, seeded
from eyelib.metrics import Tally, tally
from eyelib.models.outputs import predict_logits

Weights = dict[str, Tensor]
WARM_UP = 0.1
GRADIENT_NORM = 1.0
PREDICTION_BATCH = 32
STATISTICS = ("running_mean", "running_var")  # batch-norm's, which travel with the weights
RESIDUAL = "lora_residual"  # only the server changes these, so sites don't send them back


@dataclass(frozen=True)
class Task:
    """What to learn: a `model`, its `data`, and a `criterion(outputs, targets)` to minimise.

    The criterion gives one number, or one for each of `terms`, whose sum is the loss.
    """

    model: nn.Module
    data: Examples
    criterion: Callable[[Any, Targets], Tensor]
    rate_factor: Callable[[str], float] = lambda name: 1.0  # by the name of the parameter
    terms: tuple[str, ...] = ()
    caching: Callable[[], AbstractContextManager] = nullcontext  # of frozen layers' outputs

    @property
    def labels(self) -> np.ndarray:
        """The class index of each row of the data set."""
        return self.data.labels

    @torch.no_grad()
    def logits(self, rows: np.ndarray) -> Tensor:
        """The model's logits (rows, classes) for those rows of the data set, unaugmented."""
        inputs = map(self.data.inputs, in_batches(rows, PREDICTION_BATCH))
        with self.caching():
            return torch.cat([predict_logits(self.model.eval(), batch) for batch in inputs])


@dataclass(frozen=True)
class Recipe:
    """The numbers that the training loop needs."""

    rounds: int
    local_epochs: int
    batch_size: int
    learning_rate: float
    weight_decay: float = 0.01
    weighted_sampling: bool = True
    seed: int = 0
    epoch_share: float = 1.0  # an epoch makes this many draws for each image held
    precision: str = "float32"
    balance: float = 1.0  # how far weighted sampling evens the classes


def run_epochs(
    learner: "Learner", optimiser: "Optimiser", epochs: Iterable[int], proximal_mu: float = 0
) -> np.ndarray:
    """Train the learner's model for those `epochs`, and return the mean of each term of its loss.

    `proximal_mu` is FedProx's pull towards the weights that the model has at the start.
    """
    task, recipe, model = learner.task, learner.recipe, learner.task.model.train()
    parameters = list(optimiser.named.values())
    start = [weights.detach().clone() for weights in parameters if proximal_mu]
    history, sizes = [], []
    for epoch in epochs:
        with seeded(recipe.seed, learner.number, epoch) as random:
            batches = learner.draw_batches(random)
            for step, rows in enumerate(batches):
                with mixed_precision(optimiser.device, recipe.precision):
                    inputs, targets = task.data.batch(rows)  # load and augment
                    terms = task.criterion(model(inputs), targets)
                loss = terms.sum()
                if proximal_mu:
                    loss = loss + losses.proximal_term(parameters, start, proximal_mu)
                optimiser.backward(loss)
                nn.utils.clip_grad_norm_(parameters, GRADIENT_NORM)
                done = (epoch + (step + 0.5) / len(batches)) / (recipe.rounds * recipe.local_epochs)
                optimiser.step(recipe.learning_rate * schedule(done))
                history.append(terms.reshape(-1).tolist())
                sizes.append(len(rows))
    return np.average(history, axis=0, weights=sizes)


def schedule(done: float) -> float:
    """The share of the peak learning rate when `done` of the run has passed: a ramp, a cosine."""
    if done < WARM_UP:
        return done / WARM_UP
    return (1 + math.cos(math.pi * (done - WARM_UP) / (1 - WARM_UP))) / 2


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
    private: ClassVar[bool] = False  # whether it keeps its losses and scores to itself

    @property
    def weight(self) -> int:
        """This site's weight in the server's mean: n_c, its number of training images."""
        return len(self.training_rows)

    def train_round(
        self, round_: int, weights: Weights, state: Weights, proximal_mu: float = 0
    ) -> tuple[Weights, Weights, dict[str, float]]:
        """Train for round `round_` (from 1): the new weights, the optimiser's state, the losses."""
        load_trainable(self.task.model, weights)
        optimiser = Optimiser(self.task, self.recipe, state)
        epochs = range((round_ - 1) * self.recipe.local_epochs, round_ * self.recipe.local_epochs)
        with self.task.caching():
            means = run_epochs(self, optimiser, epochs, proximal_mu).tolist()
        named = {"loss": sum(means), **dict(zip(self.task.terms, means, strict=False))}
        return trainable_weights(self.task.model), optimiser.state(), named

    def validate(self, weights: Weights) -> Tally:
        """How `weights` do on this learner's validation images."""
        load_trainable(self.task.model, weights)
        if not len(self.validation_rows):  # a small site may have none
            classes = probabilities(self.task, self.training_rows[:1]).shape[1]
            return tally(np.empty(0, dtype=int), np.empty((0, classes)))
        labels = self.task.labels[self.validation_rows]
        return tally(labels, probabilities(self.task, self.validation_rows))

    def draw_batches(self, random: np.random.Generator) -> list[np.ndarray]:
        """One epoch's batches, each as rows of the data set."""
        labels, recipe = self.task.labels[self.training_rows], self.recipe
        draws = max(1, round(len(labels) * recipe.epoch_share))
        drawn = samplers.draw_epoch(labels, draws, recipe.weighted_sampling, random, recipe.balance)
        return in_batches(self.training_rows[drawn], recipe.batch_size)


class Optimiser:
    """AdamW with loss scaling for float16. Its state is plain tensors, so it needs no pickle."""

    def __init__(self, task: Task, recipe: Recipe, state: Weights) -> None:
        self.named = {name: w for name, w in task.model.named_parameters() if w.requires_grad}
        self.device = next(task.model.parameters()).device.type
        by_factor: dict[float, list[nn.Parameter]] = {}  # a group is updated in one call
        for name, weights in self.named.items():
            by_factor.setdefault(task.rate_factor(name), []).append(weights)
        groups = [{"params": group, "factor": factor} for factor, group in by_factor.items()]
        self.adam = torch.optim.AdamW(groups, weight_decay=recipe.weight_decay, fused=True)
        # float16 gradients underflow unless the loss is scaled up first.
        self.scaler = torch.amp.GradScaler(self.device, enabled=recipe.precision == "float16")
        scaling = self.scaler.state_dict()
        for key, value in state.items():
            name, kind = key.rsplit("/", 1)
            if name == "scaler":
                scaling[kind] = value.item()
            else:  # fused Adam pairs numbers by their place in memory, so the layouts must agree
                like = value.to(self.device) if kind == "step" else self.named[name]
                self.adam.state[self.named[name]][kind] = torch.empty_like(like).copy_(value)
        self.scaler.load_state_dict(scaling)

    def backward(self, loss: Tensor) -> None:
        """Give each parameter its gradient, with float16's scaling undone before any clipping."""
        self.scaler.scale(loss).backward()
        self.scaler.unscale_(self.adam)

    def step(self, learning_rate: float) -> None:
        """Update each parameter at its share of `learning_rate`, and clear its gradient."""
        for group in self.adam.param_groups:
            group["lr"] = learning_rate * group["factor"]
        self.scaler.step(self.adam)
        self.scaler.update()
        self.adam.zero_grad()

    def state(self) -> Weights:
        scaling = self.scaler.state_dict()
        kept = [kind for kind in ("scale", "_growth_tracker") if kind in scaling]
        return {f"scaler/{kind}": torch.tensor(scaling[kind]) for kind in kept} | {
            f"{name}/{kind}": value.cpu().contiguous()
            for name, weights in self.named.items()
            for kind, value in self.adam.state[weights].items()
        }


def probabilities(task: Task, rows: np.ndarray) -> np.ndarray:
    """Class probabilities (rows, classes) from the model as it stands."""
    return task.logits(rows).cpu().double().softmax(dim=1).numpy()


def trainable_weights(model: nn.Module) -> Weights:
    """A copy, on the CPU, of the parameters and running statistics that training changes."""
    return {
        name: weights.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, weights in _trainable(model).items()
    }


def load_trainable(model: nn.Module, weights: Weights) -> None:
    """Put back what `trainable_weights` took. Anything missing or extra is an error."""
    if unmatched := set(weights) ^ set(_trainable(model)):
        raise ValueError(f"These weights are for another model: see {sorted(unmatched)[:3]}.")
    model.load_state_dict(weights, strict=False)


def in_batches(rows: np.ndarray, most: int) -> list[np.ndarray]:
    """Nearly equal batches: a last batch of one image would take a full-sized, noisy step."""
    return np.array_split(rows, math.ceil(len(rows) / most))


def _trainable(model: nn.Module) -> dict[str, Tensor]:
    found: dict[str, Tensor] = {n: w for n, w in model.named_parameters() if w.requires_grad}
    was_training = model.training
    for prefix, layer in model.train().named_modules():  # a frozen batch-norm stays in eval mode
        for name, buffer in layer.named_buffers(prefix, recurse=False):
            if layer.training and name.endswith((*STATISTICS, RESIDUAL)):
                found[name] = buffer
    model.train(was_training)
    return found
