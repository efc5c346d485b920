"""Paper 1's teacher: a linear head on a frozen ViT's features, and its logits for the student."""

from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, interpolate

from eyelib.data.batches import Examples, Scans
from eyelib.data.images import load_images
from eyelib.data.manifest import Manifest
from eyelib.devices import seeded
from eyelib.experiments.cohort import cohort_table
from eyelib.experiments.frozen_cache import cached_features
from eyelib.experiments.settings import Settings
from eyelib.models import pretrained
from eyelib.models.teacher import TeacherTrunk, teacher_head
from eyelib.training import Recipe, Task


def build_teacher(settings: Settings) -> TeacherTrunk:
    """The teacher's frozen network, on the run's device."""
    with seeded(0):  # without pretraining, the cache needs the same weights every time
        vit = pretrained.load_vit(
            settings.teacher, settings.teacher_image_size, settings.pretrained
        )
    return TeacherTrunk(vit).to(settings.device).eval()


@dataclass(frozen=True)
class TeacherFeatures:
    """The frozen teacher's features of unaugmented images: `features[rows]`.

    They are made a fold at a time, so that runs on other folds share the cache, and training never
    pays for its test fold.
    """

    manifest: Manifest
    settings: Settings
    folds: np.ndarray
    known: dict[int, Tensor] = field(default_factory=dict)

    def __getitem__(self, rows: np.ndarray) -> Tensor:
        if missing := {self.folds[row] for row in rows if row not in self.known}:
            images = load_images(self.manifest, self.settings.teacher_image_size)
            trunk, how = (
                build_teacher(self.settings),
                (self.settings.device, self.settings.precision),
            )
            for own in (np.flatnonzero(self.folds == fold) for fold in missing):
                features = cached_features(images, trunk, *how, own, self.manifest.owner)
                self.known.update(zip(own, features, strict=True))
        return torch.stack([self.known[row] for row in rows])


def teacher_task(manifest: Manifest, settings: Settings, folds: np.ndarray | None = None) -> Task:
    """Fit the teacher's head, which is small enough for the CPU. A real site gives its `folds`."""
    if folds is None:  # one cache serves both splits of a public set
        usual = settings if manifest.own else settings.but(split_by="group")
        folds = cohort_table(manifest, usual)["fold"].to_numpy()
    features = TeacherFeatures(manifest, settings, folds)
    width = features[np.flatnonzero(folds != settings.fold)].shape[1]
    return Task(
        teacher_head(width, len(manifest.classes)),
        Examples(features, manifest.labels),
        criterion=lambda logits, targets: cross_entropy(logits, targets.labels),
    )


def teacher_recipe(settings: Settings) -> Recipe:
    """How the teacher's head is fitted."""
    return Recipe(
        rounds=settings.teacher_rounds,
        local_epochs=2,
        batch_size=32,
        learning_rate=5e-3,
        weight_decay=1,
        weighted_sampling=settings.weighted_sampling,
        seed=settings.seed,
    )


def taught(student: Task, teacher: Task, settings: Settings) -> Task:
    """The `student`'s task, with the fitted `teacher`'s logits among each batch's targets."""
    trunk = None if settings.cache_teacher else build_teacher(settings)

    @torch.no_grad()
    def teacher_logits(rows: np.ndarray, augmented: Tensor) -> Tensor:
        if trunk is None:  # it saw each image once, unaugmented: an approximation that saves most
            return teacher.logits(rows)
        images = interpolate(
            augmented, settings.teacher_image_size, mode="bilinear", antialias=True
        )
        return teacher.model(trunk(images).float().cpu())

    assert isinstance(student.data, Scans)
    return replace(student, data=replace(student.data, teacher=teacher_logits))
