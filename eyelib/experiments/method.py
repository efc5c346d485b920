"""What `fit` asks of a method: its network, its task, and its rule for rounds."""

from abc import ABC, abstractmethod
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, ClassVar, Generic

import pandas as pd
from torch import nn

from eyelib import losses
from eyelib.data.manifest import Manifest
from eyelib.experiments.common_settings import CommonSettings, Kind
from eyelib.experiments.running import Trained
from eyelib.models.lora import add_residuals
from eyelib.rounds import Progress
from eyelib.training import Learner, Task, Weights

# By the name in `run.json`, which is also that of its module
METHODS = {
    "federated_deit": "FederatedDeiT",
    "private": "PrivateDeiT",
    "two_view": "TwoView",
    "improved": "Improved",
}
Facts = dict[str, Any]  # for `run.json`


@dataclass(frozen=True)
class Method(ABC, Generic[Kind]):
    """One way to train, with its `settings`."""

    settings: Kind
    repeatable: ClassVar[bool] = True  # the same seed gives the same weights
    head: ClassVar[str]  # the name of the layer that scores the classes

    @abstractmethod
    def select(self, manifest: Manifest) -> Manifest:
        """The data set with one row for each of the model's inputs: an image, or an eye."""

    @abstractmethod
    def trunks(self) -> dict[str, str | None]:
        """The names of its pretrained networks, each with the `checkpoint` file that fills it."""

    @abstractmethod
    def build_model(self, classes: int, kinds: int = 0) -> nn.Module:
        """The untrained network, on the CPU. It may draw boxes for that many `kinds` of lesion."""

    @abstractmethod
    def untrained(
        self, model: nn.Module, manifest: Manifest, cohort: pd.DataFrame, loss: losses.Loss | None
    ) -> Trained:
        """`model` with its task, before the first round. `loss` replaces cross-entropy."""

    def progress(self, weights: Weights, graded: bool) -> Progress:
        """When to stop, and which round to keep: by default all run, and the last is kept."""
        progress = Progress(self.settings.rounds, weights, "last")
        if graded:
            progress.scores += ("kappa",)
        return progress

    def prepare(self, run: Trained, manifest: Manifest) -> tuple[Task, Facts]:
        """Whatever is fitted before the rounds, such as a teacher, and the task to train then."""
        return run.task, {}

    def learner(self, plain: Learner, cohort: pd.DataFrame, folder: Path | None) -> Learner:
        """A site's learner, if a round is more than `plain` training. It may write to `folder`."""
        return plain

    def facts(self, model: nn.Module, learners: list[Learner]) -> Facts:
        """What `run.json` should also say, once training has ended."""
        return {}

    def model(self, classes: int, kinds: int = 0, own: nn.Module | None = None) -> nn.Module:
        """The network to train: `build_model`'s, or a copy of the reader's `own`."""
        model = self.build_model(classes, kinds) if own is None else deepcopy(own).cpu()
        if self.settings.strategy == "exact_lora" and self.settings.federated:
            add_residuals(model)
        return model.eval()

    def named_loss(self) -> losses.Loss | None:
        """The loss that the setting `loss` names. None is the method's own cross-entropy."""
        if self.settings.loss == "focal":
            return partial(losses.focal_loss, gamma=self.settings.focal_gamma)
        return None


def method_for(settings: CommonSettings) -> Method:
    """The method that `settings` describe."""
    module = import_module(f"eyelib.experiments.{settings.method}")
    return getattr(module, METHODS[settings.method])(settings)


def build_model(manifest: Manifest, settings: CommonSettings) -> nn.Module:
    """The untrained network that `fit` would build, for you to change and pass as `model`."""
    manifest = method_for(settings).select(manifest)
    method = method_for(settings.for_data(manifest))
    return method.build_model(len(manifest.classes), len(manifest.boxed_kinds))
