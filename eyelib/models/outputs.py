"""Read class logits from any network's outputs."""

from typing import Any

import torch
from torch import Tensor, nn


def logits_of(outputs: Any) -> Tensor:  # noqa: ANN401
    """Logits (B, classes): the outputs themselves, their `grades`, or several heads' mean."""
    if isinstance(outputs, Tensor):
        return outputs
    return outputs.grades if hasattr(outputs, "grades") else torch.stack(outputs).mean(dim=0)


def predict_outputs(model: nn.Module, inputs: Tensor) -> Any:  # noqa: ANN401
    """A model's outputs for a prediction: by its `predict` method, if it has one."""
    return getattr(model, "predict", model)(inputs)


def predict_logits(model: nn.Module, inputs: Tensor) -> Tensor:
    """The logits (B, classes) that a model answers with."""
    return logits_of(predict_outputs(model, inputs))
