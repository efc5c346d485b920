"""A reader's own model, loss and strategy: check them before training, and name them in a run."""

from collections.abc import Callable
from copy import deepcopy
from inspect import signature
from typing import Any, NamedTuple

import torch
from flwr.serverapp.strategy import Strategy
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from eyelib.data.batches import Targets
from eyelib.devices import seeded
from eyelib.errors import EyelibError
from eyelib.experiments.cohort import rows_of
from eyelib.experiments.common_settings import CommonSettings
from eyelib.experiments.running import Trained
from eyelib.fingerprint import fingerprint
from eyelib.losses import Loss
from eyelib.models.outputs import logits_of, predict_outputs
from eyelib.training import Task, trainable_weights

EXPECTED: dict[str, tuple[Any, str]] = {
    "model": (nn.Module, "an instance of torch.nn.Module"),
    "loss": (Callable, "a function of logits and labels; a name goes in the settings"),
    "strategy": (Strategy, "an instance from flwr.serverapp.strategy; a name goes in the settings"),
}


class OwnParts(NamedTuple):
    """What was passed to `fit`. None keeps the method's own."""

    model: nn.Module | None = None
    loss: Loss | None = None
    strategy: Strategy | None = None

    def check(self, settings: CommonSettings) -> None:
        """Refuse a part of the wrong kind, or one that would have no effect under `settings`."""
        for name, part in self._given().items():
            kind, wanted = EXPECTED[name]
            if isinstance(part, type) or not isinstance(part, kind):
                raise EyelibError(f"`{name}` can't be {part!r}. Give {wanted}.")
            if reason := settings.conflicts().get(name):
                raise EyelibError(f"`{name}=` can't be used here, because {reason}.")
        if isinstance(self.loss, nn.Module) and trainable_weights(self.loss):
            raise EyelibError("`loss` has parameters, which won't train. Move them to the model.")

    def loss_on(self, device: str) -> Loss | None:
        """The loss, with any class weights of its own in float32 on `device`."""
        loss = self.loss
        return deepcopy(loss).to(device, torch.float32) if isinstance(loss, nn.Module) else loss

    def try_out(self, run: Trained, seed: int) -> None:
        """Call the loss and the model once, so that a mistake shows now, with its traceback."""
        if self.model is None and self.loss is None:
            return
        with seeded(seed):
            inputs, targets = run.task.data.batch(rows_of(run.cohort, "train")[:2])
            logits = inputs.new_zeros(2, len(run.classes), requires_grad=True)
            if loss := self.loss_on(inputs.device.type):
                value = loss(logits, targets.labels)
                if not (isinstance(value, Tensor) and value.ndim == 0 and value.requires_grad):
                    raise EyelibError(
                        f"`loss` must give one number with a gradient, not {value!r}."
                    )
            if self.model is not None:
                _try_model(run.task, inputs, targets, tuple(logits.shape))

    def described(self, network: nn.Module) -> dict[str, str | None]:
        """Each part's name and digest. `network` is the model's copy, with any lazy layer built."""
        parts = self._given() | ({} if self.model is None else {"model": network})
        named = {name: f"{_named(part)} {fingerprint(part)[:8]}" for name, part in parts.items()}
        return dict.fromkeys(self._fields) | named

    def _given(self) -> dict[str, object]:
        return {name: part for name, part in self._asdict().items() if part is not None}


def _try_model(task: Task, inputs: Tensor, targets: Targets, shape: tuple[int, ...]) -> None:
    with torch.no_grad():
        answer = predict_outputs(task.model, inputs)
    outputs = (trial := deepcopy(task.model).train())(inputs)
    try:
        if (given := tuple(logits_of(answer).shape)) != shape:
            raise ValueError(f"they have the shape {given}")
        task.criterion(outputs, targets)
    except (TypeError, ValueError, RuntimeError) as error:
        raise EyelibError(
            f"`model`'s outputs don't fit these settings ({error}). For inputs of the shape "
            f"{tuple(inputs.shape)}, it should give logits of the shape {shape}."
        ) from error
    if not (sums := [one.sum() for one in tree_leaves(outputs) if getattr(one, "grad_fn", None)]):
        raise EyelibError("`model` has nothing to train. Unfreeze a layer that `forward` calls.")
    torch.stack(sums).sum().backward()
    if idle := [n for n, w in trial.named_parameters() if w.requires_grad and w.grad is None]:
        raise EyelibError(f"`model`'s `forward` never uses {idle[0]}. Call it there, or freeze it.")
    before, kept = dict(task.model.named_buffers()), trainable_weights(trial)
    for name, buffer in trial.named_buffers():
        if buffer.is_floating_point() and name not in kept and not buffer.equal(before[name]):
            raise EyelibError(
                f"`model` changes its buffer {name} as it trains. Only parameters, `running_mean` "
                "and `running_var` are averaged and saved, so keep its state in those."
            )


def _named(part: object) -> str:
    """Such as "FedProx(proximal_mu=0.1)", or "focal_loss(gamma=3)" for a `functools.partial`."""
    if isinstance(part, Strategy):
        defaults = signature(type(part)).parameters
        options = {
            n: v for n, v in vars(part).items() if n in defaults and v != defaults[n].default
        }
    else:
        part, options = getattr(part, "func", part), getattr(part, "keywords", {})
    shown = ", ".join(f"{n}={v}" for n, v in options.items() if isinstance(v, int | float))
    return getattr(part, "__name__", type(part).__name__) + (f"({shown})" if shown else "")
