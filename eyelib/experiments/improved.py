"""The improved recipe from end to end: half a trunk, a head in closed form, then a short tuning."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from tqdm.auto import tqdm

from eyelib import box_losses
from eyelib.data import transforms
from eyelib.data.batches import Augmented, Eyes, Targets
from eyelib.data.framing import load_framed
from eyelib.data.manifest import Manifest
from eyelib.data.views import Views, load_views
from eyelib.devices import mixed_precision, seeded
from eyelib.errors import EyelibError, bullet_list
from eyelib.experiments.frozen_cache import cached_descriptions, overriding
from eyelib.experiments.improved_settings import FLIPS, ImprovedSettings
from eyelib.experiments.learners import learners_for, recipe_for
from eyelib.experiments.method import Facts, Method
from eyelib.experiments.running import Trained
from eyelib.experiments.two_view import TrainedTwoView, two_views_of
from eyelib.losses import Loss
from eyelib.metrics import Tally
from eyelib.models import lora, pretrained
from eyelib.models.linear_heads import DiscriminantHead, LinearHead, OrdinalHead, Sums, added
from eyelib.models.mvcavit import Outputs
from eyelib.models.outputs import logits_of
from eyelib.models.pooled_net import PooledNet, in_pieces
from eyelib.training import PREDICTION_BATCH, Learner, Task, Weights, in_batches


class Improved(Method[ImprovedSettings]):
    """Chapter 16's method, for one image or for an eye's two views."""

    head = "head."

    def select(self, manifest: Manifest) -> Manifest:
        return two_views_of(manifest) if self.settings.eyes else manifest.photographs

    def trunks(self) -> dict[str, str | None]:
        return {self.settings.trunk: self.settings.checkpoint}

    def build_model(self, classes: int, kinds: int = 0) -> PooledNet:
        settings = self.settings
        source = settings.pretrained, settings.checkpoint

        def head(width: int) -> LinearHead:
            if settings.ordinal:
                return OrdinalHead(width, classes, settings.per_grade)
            return DiscriminantHead(width, classes)

        with seeded(settings.seed):
            if is_vit := pretrained.is_vit(settings.trunk):
                trunk: nn.Module = pretrained.load_vit(settings.trunk, settings.shape[-2:], *source)
            else:
                trunk = pretrained.load_network(settings.trunk, *source)
            model = PooledNet(
                *(trunk, settings.layers, settings.shape, head),
                kinds=kinds if settings.eyes else 0,
                views=settings.views,
                deviation=settings.deviation,
                flips=FLIPS[: settings.flips],
            )
            if settings.rank:
                if not is_vit:
                    raise EyelibError("LoRA needs a ViT as `trunk`. Leave `rank` at 0.")
                blocks = trunk.requires_grad_(False).get_submodule("blocks")
                lora.add_lora(blocks, settings.rank, lora.LINEARS, lora_alpha=settings.lora_alpha)
            pretrained.freeze_first(trunk, settings.frozen)
        return model.eval()

    def untrained(
        self, model: nn.Module, manifest: Manifest, cohort: pd.DataFrame, loss: Loss | None
    ) -> Trained:
        about = self.task(model, manifest, loss), cohort, manifest.classes, pd.DataFrame()
        graded = bool(manifest.grades)
        if self.settings.eyes:
            views = self._views(manifest)
            return TrainedTwoView(*about, manifest, views, self.settings, graded=graded)
        return Trained(*about, graded=graded, framing=self.settings.framing)

    def task(self, model: nn.Module, manifest: Manifest, loss: Loss | None = None) -> Task:
        """Train `model` on jittered images by cross-entropy, and on any boxes."""
        settings = self.settings
        smoothed = partial(cross_entropy, label_smoothing=settings.label_smoothing)
        label_loss = loss or self.named_loss() or smoothed
        boxed = settings.eyes and bool(manifest.boxed_kinds)
        jitter = transforms.Jitter(
            settings.jitter, settings.rotation, relights=settings.enhance == "none", boxed=boxed
        )

        def criterion(outputs: Outputs | Tensor, targets: Targets) -> Tensor:
            if not boxed:
                return label_loss(logits_of(outputs).float(), targets.labels)
            weights = 1, settings.box_weight, 0
            return box_losses.composite_loss(outputs, targets, [], weights, label_loss)[:2]

        def rate_factor(name: str) -> float:
            return settings.head_rate if name.startswith(("head.", "box_head.")) else 1

        how: dict[str, Any] = settings.model_dump(include={"device", "copies"}) | {"jitter": jitter}
        if settings.eyes:
            views = self._views(manifest)
            how |= {"lesions": views.lesions, "views": settings.views}
            data: Augmented = Eyes(views.images, manifest.labels, **how)
        else:
            data = Augmented(load_framed(manifest, settings.framing)[0], manifest.labels, **how)
        terms = box_losses.TERMS[:2] if boxed else ()
        task = Task(model.to(settings.device), data, criterion, rate_factor, terms)
        if settings.copies and isinstance(model, PooledNet):
            return replace(task, caching=partial(cached_descriptions, model, manifest.owner))
        return task

    def _views(self, manifest: Manifest) -> Views:
        settings = self.settings  # one photograph is read whole, and not as two crops
        first = "whole" if "disc_x" in manifest.table else "macula"
        size, draft = settings.image_size, settings.framing.draft
        return load_views(manifest, size, settings.enhance, first, draft)

    def prepare(self, run: Trained, manifest: Manifest) -> tuple[Task, Facts]:
        """Fit the head to the sums of each site's training images."""
        settings = self.settings
        name_scans_without_a_band(manifest, settings)
        if not self.awaits_closed_form(run.model):
            return run.task, {}
        sites = learners_for(run.task, recipe_for(settings), run.cohort, settings).values()
        sums = [feature_sums(site, len(run.classes)) for site in sites]
        return run.task, self.fit_head(run.model, sums)

    def fit_head(self, model: nn.Module, sums: list[Sums]) -> Facts:
        """Fit the closed form to each site's `sums`, and say how many bytes they came to."""
        cast(PooledNet, model).head.fit(added(sums), self.settings.shrinkage)
        sent = sum(part.nbytes for own in sums for part in own) if self.settings.federated else 0
        return {"bytes": {"closed form": {"down": 0, "up": sent}}}

    def awaits_closed_form(self, model: nn.Module) -> bool:
        """A head that came with `init` stays, and so does that of a reader's own network."""
        unfitted = isinstance(model, PooledNet) and not model.head.weight.any()
        return self.settings.closed_form and unfitted

    def learner(self, plain: Learner, cohort: pd.DataFrame, folder: Path | None) -> Learner:
        return HastyLearner(**vars(plain))


@dataclass(frozen=True)
class HastyLearner(Learner):
    """It validates without flips, and in training's precision: those scores choose nothing."""

    def validate(self, weights: Weights) -> Tally:
        model, device = self.task.model, self.task.data.device
        with mixed_precision(device, self.recipe.precision):
            if not isinstance(model, PooledNet):
                return super().validate(weights)
            with overriding(model, flips=FLIPS[:1]):
                return super().validate(weights)


@torch.no_grad()
def features_of(task: Task, rows: np.ndarray, precision: str) -> Tensor:
    """What the head of the task's `PooledNet` reads (copies, rows, width).

    The first copy is of the images as they are. Any others are the task's fixed augmented ones.
    """
    model, data = cast(PooledNet, task.model.eval()), cast(Augmented, task.data)
    features = []
    with task.caching(), mixed_precision(data.device, precision):
        for copy in range(data.copies or 1):
            fixed = replace(data, copies=copy + 1, copy=copy)
            for batch in tqdm(in_batches(rows, PREDICTION_BATCH), "Features", leave=False, delay=2):
                pieces = in_pieces(fixed.batch(batch)[0])
                features += [model.encode(piece)[0].cpu() for piece in pieces]
    return torch.cat(features).unflatten(0, (-1, len(rows)))


def feature_sums(site: Learner, classes: int) -> Sums:
    """All that a site sends for the closed form."""
    features = features_of(site.task, site.training_rows, site.recipe.precision)
    labels = torch.from_numpy(site.task.labels[site.training_rows])
    return added([Sums.of(copy, labels, classes) for copy in features])


def name_scans_without_a_band(
    manifest: Manifest, settings: ImprovedSettings, say: Callable[[str], None] = print
) -> None:
    """Say which scans are used whole, though `settings` ask for their band."""
    if settings.band and (whole := list(manifest.ids[~load_framed(manifest, settings.framing)[1]])):
        # What is printed may stay in a notebook, where a user's file names mustn't.
        names = " `eyelib audit` names them." if manifest.own else bullet_list(whole)
        say(f"{len(whole):,} scan(s) show no band of retina, and are used whole.{names}")
