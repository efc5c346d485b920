"""Paper 2 from end to end: two views, cross-attention, a grade and boxes, and perhaps a swarm."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np
import pandas as pd
import torch
from flwr.serverapp.strategy import Strategy
from torch import Tensor, nn

from eyelib import box_losses
from eyelib.box_metrics import blind_boxes, score_boxes, suppress, voted
from eyelib.data.batches import Eyes, Targets
from eyelib.data.boxes import EDGES, PLAIN, Merging, out_of_window
from eyelib.data.manifest import Manifest
from eyelib.data.views import Views, load_views
from eyelib.devices import seeded
from eyelib.errors import EyelibError
from eyelib.experiments.cohort import cohort_table, rows_of
from eyelib.experiments.common_settings import CommonSettings
from eyelib.experiments.fitting import fit
from eyelib.experiments.frozen_cache import cached_early_layers
from eyelib.experiments.method import Facts, Method
from eyelib.experiments.mixing import SwarmLearner, held_out_rows
from eyelib.experiments.running import Trained, on_this_machine
from eyelib.experiments.two_view_settings import TwoViewSettings
from eyelib.losses import Loss
from eyelib.metrics import labels_and_chances, mean_entropy, score, score_grades
from eyelib.models import lora, mvcavit, pretrained
from eyelib.models.box_head import Proposals
from eyelib.models.outputs import predict_outputs
from eyelib.models.view_encoder import ViewEncoder
from eyelib.training import Learner, Task, trainable_weights

MIX_RATE = 20  # two lone numbers need longer steps than a layer's weights, or they barely move


class TwoView(Method[TwoViewSettings]):
    """Paper 2's method, in the variants M1 to M4."""

    head = "grade_head"

    def select(self, manifest: Manifest) -> Manifest:
        return two_views_of(manifest)

    def trunks(self) -> dict[str, str | None]:
        return {self.settings.cnn: None, self.settings.vit: self.settings.checkpoint}

    def build_model(self, classes: int, kinds: int = 0) -> mvcavit.MVCAViT:
        settings = self.settings
        mixed = "attention" if settings.cross_attention else "sum"
        fusion = {"m1": "macula", "m2": "concatenation"}.get(settings.variant, mixed)
        count = 1 if settings.share_encoders or fusion == "macula" else 2
        with seeded(settings.seed):
            encoders = [self._build_encoder(for_boxes=kinds > 0) for _ in range(count)]
            model = mvcavit.MVCAViT(encoders, fusion, classes, kinds, settings.image_size)
        model.only_network = settings.only_network
        return model.eval()

    def _build_encoder(self, for_boxes: bool) -> ViewEncoder:
        settings = self.settings
        side = settings.image_size // 2 if settings.halve_for_vit else settings.image_size
        cnn = pretrained.load_cnn(settings.cnn, settings.pretrained)
        vit = pretrained.load_vit(settings.vit, side, settings.pretrained, settings.checkpoint)
        cnn.requires_grad_(settings.trained_layers != "heads")
        vit.requires_grad_(settings.trained_layers == "all")
        if settings.lora_rank:
            lora.add_lora(vit, settings.lora_rank, lora_alpha=settings.lora_alpha)
        encoder = ViewEncoder(cnn, vit, settings.cnn_stages, for_boxes)
        for layer in encoder.stages()[0].values():
            layer.requires_grad_(settings.trained_layers == "all")
        return encoder

    def untrained(
        self, model: nn.Module, manifest: Manifest, cohort: pd.DataFrame, loss: Loss | None
    ) -> "TrainedTwoView":
        settings, loss = self.settings, loss or self.named_loss()
        if settings.variant == "m4" and "mix_logits" not in trainable_weights(model):
            raise EyelibError("m4's swarm sets the trainable `mix_logits` of an MVCAViT. Use m3.")
        views = load_views(manifest, settings.image_size, settings.enhance, settings.single_view)
        copies = settings.copies if settings.caches_lower_layers else None
        source = views.images, manifest.labels, settings.device
        data = Eyes(*source, copies=copies, lesions=views.lesions, views=settings.views)
        weights = settings.grade_weight, settings.box_weight, settings.penalty_weight

        def criterion(outputs: mvcavit.Outputs | Tensor, targets: Targets) -> Tensor:
            return box_losses.composite_loss(outputs, targets, model.parameters(), weights, loss)

        def rate_factor(name: str) -> float:
            if name.endswith("mix_logits"):  # in m4 the swarm sets them
                return 0 if settings.fixed_weights or settings.variant == "m4" else MIX_RATE
            in_trunk = "encoders." in name and (".cnn." in name or ".vit." in name)
            return settings.encoder_rate if in_trunk and "lora_" not in name else 1

        task = Task(model.to(settings.device), data, criterion, rate_factor, box_losses.TERMS)
        if settings.caches_lower_layers:
            task = replace(task, caching=partial(cached_early_layers, model, manifest.owner))
        about = manifest.classes, pd.DataFrame(), manifest, views, settings
        return TrainedTwoView(task, cohort, *about, graded=bool(manifest.grades))

    def learner(self, plain: Learner, cohort: pd.DataFrame, folder: Path | None) -> Learner:
        settings = self.settings
        searches = settings.variant == "m4" and not settings.fixed_weights
        if not (searches or settings.hold_out):
            return plain
        held_out = held_out_rows(
            plain.training_rows, np.asarray(cohort["group"]), settings.split_seed
        )
        rest = replace(plain, training_rows=np.setdiff1d(plain.training_rows, held_out))
        if not searches:
            return rest
        swarm: dict[str, Any] = {"particles": settings.particles, "iterations": settings.iterations}
        return SwarmLearner(**vars(rest), held_out=held_out, **swarm)

    def facts(self, model: nn.Module, learners: list[Learner]) -> Facts:
        if not isinstance(model, mvcavit.MVCAViT):
            return {}
        return {"mix": dict(zip(("macula", "cnn"), model.mix.tolist(), strict=True))}


def two_views_of(manifest: Manifest) -> Manifest:
    """The data set with a row for each eye, or an error if it has none."""
    if len(manifest.eyes.views) < 2:
        raise EyelibError(
            f"{manifest.name} has one view. Use deepdrid, idrid, drtid, phantom, or fundus "
            "photographs of your own."
        )
    return manifest.eyes


@dataclass(frozen=True)
class TrainedTwoView(Trained):
    """A trained two-view model, which can also be asked for boxes."""

    manifest: Manifest
    views: Views
    settings: CommonSettings

    def scores_of(self, predictions: pd.DataFrame, part: str) -> dict[str, float]:
        """Every metric of grades, and of boxes if the data has them. `images` counts eyes."""
        labels, probs = labels_and_chances(predictions)
        # Which of a user's grades is referable isn't ours to guess.
        own = self.manifest.own
        scores = score(labels, probs, self.graded) if own else score_grades(labels, probs)
        scores = {"images": len(labels), **scores}
        if self.manifest.boxes is not None:
            found, truth = self.found_boxes(part), self.true_boxes(part)
            blind = blind_boxes(self.true_boxes("train"), found["id"].drop_duplicates())
            scores |= score_boxes(found, truth) | {"blind_ap50": score_boxes(blind, truth)["ap50"]}
        return scores | {"entropy": mean_entropy(probs)}

    def true_boxes(self, part: str = "validation") -> pd.DataFrame:
        """The annotated lesions of `part`, whether or not a view shows them."""
        if (boxes := self.manifest.boxes) is None:
            raise EyelibError(f"{self.manifest.name} has no boxes. Use `idrid` or `phantom`.")
        return boxes[boxes["id"].isin(self.cohort["id"][rows_of(self.cohort, part)])]

    @torch.no_grad()
    def found_boxes(self, part: str = "validation") -> pd.DataFrame:
        """The model's boxes and their `score` for the annotated eyes, in the true boxes' frame."""
        rows, eyes = rows_of(self.cohort, part), []
        with self.task.caching():
            for row in rows[[self.views.lesions[row][0] is not None for row in rows]]:
                outputs = predict_outputs(self.model.eval(), self.task.data.inputs(np.array([row])))
                marked = [view for view, own in enumerate(self.views.lesions[row]) if own]
                windows = {view: self.views.windows[row, view] for view in marked}
                proposals = getattr(outputs, "proposals", None)
                found = boxes_of_eye(proposals, 0, windows, self.settings.merging)
                eyes.append(found.assign(id=self.cohort["id"][row]))
        columns = ["id", "kind", *EDGES, "score"]
        return (
            pd.concat(eyes, ignore_index=True)[columns] if eyes else pd.DataFrame(columns=columns)
        )


def boxes_of_eye(
    proposals: Proposals | None, eye: int, windows: dict[int, np.ndarray], merging: Merging = PLAIN
) -> pd.DataFrame:
    """The boxes that one eye of a batch gets from the views in `windows`, in one frame."""
    if proposals is None or not (shown := set(windows) & set(range(proposals.logits.shape[1]))):
        return pd.DataFrame(columns=[*EDGES, "kind", "score"], dtype=float)
    (logits, boxes), views = proposals, []
    for view in shown:
        scores, kinds = logits[eye, view].sigmoid().cpu().max(dim=1)
        best = scores.argsort(descending=True, stable=True)[: merging.candidates]
        drawn = boxes[eye, view].cpu()[best]
        if merging.votes:
            drawn = voted(drawn, logits[eye, view].sigmoid().cpu()[best])
        inside = drawn.clamp(0, 1).numpy()
        placed = pd.DataFrame(out_of_window(inside, windows[view]), columns=EDGES)
        views.append(placed.assign(kind=kinds[best].numpy(), score=scores[best].numpy()))
    return suppress(pd.concat(views), merging.overlap)


def untrained_two_view(
    manifest: Manifest, settings: TwoViewSettings, cohort: pd.DataFrame | None = None
) -> TrainedTwoView:
    """A variant before its first round, with its views and the split that it would train on."""
    method, manifest = TwoView(on_this_machine(settings)), two_views_of(manifest)
    cohort = cohort_table(manifest, settings) if cohort is None else cohort
    model = method.model(len(manifest.classes), len(manifest.boxed_kinds))
    return method.untrained(model, manifest, cohort, None)


def train_two_view(
    manifest: Manifest,
    settings: TwoViewSettings,
    out: str | Path | None = None,
    reuse: bool = False,
    *,
    model: nn.Module | None = None,
    loss: Loss | None = None,
    strategy: Strategy | None = None,
) -> TrainedTwoView:
    """Train one of paper 2's variants. The arguments are `fit`'s."""
    if not settings.by_eye:
        raise EyelibError("These are paper 1's settings. Make them with `two_view_settings`.")
    trained = fit(manifest, settings, out, reuse, model=model, loss=loss, strategy=strategy)
    return cast(TrainedTwoView, trained)
