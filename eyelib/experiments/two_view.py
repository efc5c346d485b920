"""Paper 2 from end to end: prepare the views, train a variant, score it, and keep the run."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import cast

import numpy as np
import pandas as pd
import torch

from eyelib.box_metrics import blind_boxes, score_boxes, suppress
from eyelib.data.boxes import EDGES, out_of_window
from eyelib.data.manifest import Manifest
from eyelib.data.transforms import to_tensor
from eyelib.data.views import Views, load_views
from eyelib.errors import EyelibError
from eyelib.experiments.cohort import cohort_table, rows_of, with_own_sites
from eyelib.experiments.learners import learners_for, student_recipe
from eyelib.experiments.lower_cache import encoding
from eyelib.experiments.mixing import with_swarm, without_held_out
from eyelib.experiments.running import (
    Trained,
    cached_rounds,
    cohort_for,
    finish_run,
    on_this_machine,
    restored,
    run_facts,
    run_folder,
    run_rounds,
    traffic,
)
from eyelib.experiments.two_view_settings import TwoViewSettings
from eyelib.experiments.two_view_task import build_model, two_view_task
from eyelib.metrics import labels_and_chances, mean_entropy, score, score_grades
from eyelib.models.box_head import Proposals
from eyelib.models.mvcavit import MVCAViT
from eyelib.rounds import Progress
from eyelib.runs import load_run
from eyelib.training import trainable_weights

CANDIDATES = 300  # the surest proposals of each view, before repeats are suppressed


@dataclass(frozen=True)
class TrainedTwoView(Trained):
    """A trained two-view model, which can also be asked for boxes."""

    manifest: Manifest
    views: Views
    settings: TwoViewSettings

    @property
    def model(self) -> MVCAViT:
        return cast(MVCAViT, self.task.model)

    def scores_of(self, predictions: pd.DataFrame, part: str) -> dict[str, float]:
        """Every metric of grades, and of boxes if the data has them. `images` counts eyes."""
        labels, chances = labels_and_chances(predictions)
        # Which of a user's grades is referable isn't ours to guess.
        own = self.manifest.own
        scores = score(labels, chances, self.graded) if own else score_grades(labels, chances)
        scores = {"images": len(labels), **scores}
        if self.manifest.boxes is not None:
            found, truth = self.found_boxes(part), self.true_boxes(part)
            blind = blind_boxes(self.true_boxes("train"), found["id"].drop_duplicates())
            scores |= score_boxes(found, truth) | {"blind_ap50": score_boxes(blind, truth)["ap50"]}
        return scores | {"entropy": mean_entropy(chances)}

    def true_boxes(self, part: str = "validation") -> pd.DataFrame:
        """The annotated lesions of `part`, whether or not a view shows them."""
        if (boxes := self.manifest.boxes) is None:
            raise EyelibError(f"{self.manifest.name} has no boxes. Use `idrid` or `phantom`.")
        return boxes[boxes["id"].isin(self.cohort["id"][rows_of(self.cohort, part)])]

    @torch.no_grad()
    def found_boxes(self, part: str = "validation") -> pd.DataFrame:
        """The model's boxes and their `score` for the annotated eyes, in the true boxes' frame."""
        self.model.eval()
        rows = rows_of(self.cohort, part)
        encode, eyes = encoding(self.model, self.settings, owner=self.views.owner), []
        for row in rows[[self.views.lesions[row][0] is not None for row in rows]]:
            features = encode(to_tensor(self.views.images[[row]]))
            proposals = self.model.decode(features, self.model.mix).proposals
            marked = [view for view, own in enumerate(self.views.lesions[row]) if own]
            windows = {view: self.views.windows[row, view] for view in marked}
            eyes.append(boxes_of_eye(proposals, 0, windows).assign(id=self.cohort["id"][row]))
        columns = ["id", "kind", *EDGES, "score"]
        return (
            pd.concat(eyes, ignore_index=True)[columns] if eyes else pd.DataFrame(columns=columns)
        )


def boxes_of_eye(
    proposals: Proposals | None, eye: int, windows: dict[int, np.ndarray]
) -> pd.DataFrame:
    """The boxes that one eye of a batch gets from the views in `windows`, in one frame."""
    logits, boxes = cast(Proposals, proposals)
    views = []
    for view in set(windows) & set(range(logits.shape[1])):
        scores, kinds = logits[eye, view].sigmoid().cpu().max(dim=1)
        best = scores.argsort(descending=True, stable=True)[:CANDIDATES]
        inside = boxes[eye, view].cpu()[best].clamp(0, 1).numpy()
        placed = pd.DataFrame(out_of_window(inside, windows[view]), columns=EDGES)
        views.append(placed.assign(kind=kinds[best].numpy(), score=scores[best].numpy()))
    return suppress(pd.concat(views)) if views else pd.DataFrame(columns=[*EDGES, "kind", "score"])


def untrained_two_view(
    manifest: Manifest, settings: TwoViewSettings, cohort: pd.DataFrame | None = None
) -> TrainedTwoView:
    """A variant before its first round, with its views and the split that it would train on."""
    if len((manifest := manifest.eyes).views) < 2:
        raise EyelibError(
            f"{manifest.name} has one view. Use deepdrid, idrid, drtid, phantom, or fundus "
            "photographs of your own."
        )
    cohort = cohort_table(manifest, settings) if cohort is None else cohort
    views = load_views(manifest, settings.image_size, settings.enhance, settings.single_view)
    classes, graded = manifest.classes, bool(manifest.grades)
    model = build_model(settings, manifest.boxes is not None, len(classes), len(manifest.kinds))
    task = two_view_task(model, views, manifest.labels, settings)
    return TrainedTwoView(
        task, cohort, classes, pd.DataFrame(), manifest, views, settings, graded=graded
    )


def train_two_view(
    manifest: Manifest,
    settings: TwoViewSettings,
    out: str | Path | None = None,
    reuse: bool = False,
) -> TrainedTwoView:
    """Train one variant. `out` and `reuse` work as they do in `federated_deit.train`."""
    manifest = manifest.eyes
    settings = with_own_sites(manifest, on_this_machine(settings))
    untrained = untrained_two_view(manifest, settings, cohort_for(manifest, settings, out))
    task, cohort, model, views = untrained.task, untrained.cohort, untrained.model, untrained.views
    with run_folder(out, manifest, cohort, settings) as writer:
        if writer and writer.record["status"] == "finished":
            return restored(untrained, load_run(writer.folder))
        learners = learners_for(task, student_recipe(settings, cohort), cohort, settings)
        groups, seed = np.asarray(cohort["group"]), settings.split_seed
        if settings.variant == "m4" and not settings.fixed_weights:
            learners = {n: with_swarm(one, views, groups, settings) for n, one in learners.items()}
        elif settings.hold_out:
            learners = {n: without_held_out(one, groups, seed) for n, one in learners.items()}
        progress = Progress(settings.rounds, None, trainable_weights(model))
        progress.tracked += ("kappa",) * untrained.graded
        keeper = writer or (cached_rounds(manifest, cohort, settings) if reuse else None)
        seconds = run_rounds(learners, progress, settings.variant.upper(), keeper)
        trained = replace(untrained, history=pd.DataFrame(progress.history))
        if writer:
            facts = run_facts(model, progress, settings.device, seconds) | {
                "bytes": {"model": traffic(trained)},
                "mix": dict(zip(("macula", "cnn"), model.mix.tolist(), strict=True)),
            }
            finish_run(writer, trained, manifest, progress, facts)
        return trained
