"""An aggregation rule that Flower lacks, and a checkpoint for any rule's state, without pickle."""

from ast import literal_eval
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg, Strategy

from eyelib.errors import EyelibError
from eyelib.fingerprint import fingerprint
from eyelib.training import RESIDUAL, Weights

ANY_SITES: dict[str, Any] = {"min_train_nodes": 1, "min_available_nodes": 1}  # Flower wants two


class ExactLoRA(FedAvg):
    """FedEx-LoRA (arXiv:2410.09432): the mean of the sites' products AB, exactly.

    A and B are averaged as in FedAvg. What their product then lacks is added to a full matrix
    beside it, which the setting `strategy="exact_lora"` gives the model.
    """

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self.residuals = {name: arrays[name].numpy() for name in arrays if name.endswith(RESIDUAL)}
        if not self.residuals:
            raise EyelibError(
                "ExactLoRA needs its matrices. Use the setting strategy='exact_lora'."
            )
        return super().configure_train(server_round, arrays, config, grid)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        mean, metrics = super().aggregate_train(server_round, replies := list(replies))
        updates: list[Any] = [reply.content for reply in replies]
        counts = [update["metrics"][self.weighted_by_key] for update in updates]
        assert mean is not None
        for name, residual in self.residuals.items():
            a, b = (name.replace(RESIDUAL, f"lora_{factor}.default.weight") for factor in "AB")
            if a in mean:  # where A is frozen, the mean is exact already
                products = [one["arrays"][b].numpy() @ one["arrays"][a].numpy() for one in updates]
                wanted = np.average(products, axis=0, weights=counts)
                residual = residual + wanted - mean[b].numpy() @ mean[a].numpy()
            mean[name] = Array(residual)
        return mean, metrics


def state_of(strategy: Strategy) -> Weights:
    """A strategy's lists, dicts and records of arrays, and a digest of its other attributes."""
    state = {}
    for attribute, value in vars(strategy).items():
        named = dict(enumerate(value)) if isinstance(value, list) else value
        if isinstance(named, ArrayRecord):
            named = {name: array.numpy() for name, array in named.items()}
        if isinstance(named, dict) and all(isinstance(v, np.ndarray) for v in named.values()):
            for place, (name, array) in enumerate(named.items()):
                state[f"{attribute}/{type(value).__name__}/{place:06}/{name!r}"] = torch.tensor(
                    array
                )
    return state | {"rest": _digest_of_rest(strategy, state)}


def restore(strategy: Strategy, state: Weights) -> None:
    """Put `state_of` back into a new strategy, as when FedAdam resumes with its moments."""
    found: dict[tuple[str, str], dict[str, np.ndarray]] = {}
    for key in sorted(set(state) - {"rest"}):
        attribute, kind, _, name = key.split("/", 3)
        found.setdefault((attribute, kind), {})[literal_eval(name)] = state[key].numpy()
    for (attribute, kind), arrays in found.items():
        value: Any = list(arrays.values()) if kind == "list" else arrays
        if kind == "ArrayRecord":
            value = ArrayRecord({name: Array(array) for name, array in arrays.items()})
        setattr(strategy, attribute, value)
    if not torch.equal(state["rest"], _digest_of_rest(strategy, state)):
        raise EyelibError(
            f"This run can't resume, because {type(strategy).__name__} changes as it runs, in more "
            "than lists and dicts of NumPy arrays. Start again, with a new `out` or no `reuse`."
        )


def _digest_of_rest(strategy: Strategy, state: Weights) -> torch.Tensor:
    saved = {key.split("/")[0] for key in state}
    rest = {name: v for name, v in vars(strategy).items() if name not in saved and not callable(v)}
    return torch.tensor(list(bytes.fromhex(fingerprint(rest))))
