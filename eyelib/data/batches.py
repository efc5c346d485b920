"""From row numbers of a data set to one batch: a model's inputs, and its loss's targets."""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from eyelib.data import transforms
from eyelib.data.boxes import into_window
from eyelib.data.views import Lesions
from eyelib.devices import seeded

Truth = tuple[Tensor, Tensor]  # one view's boxes (n, 4) and their kinds (n,)
NO_BOXES = np.empty((0, 4))


class Targets(NamedTuple):
    """What a batch's outputs are compared with."""

    labels: Tensor  # class indices (B,)
    teacher_logits: Tensor | None = None  # (B, classes)
    lesions: Sequence[Truth | None] = ()  # for each view of each eye in turn; None if unannotated


@dataclass(frozen=True)
class Examples:
    """A data set whose inputs are tensors already, such as features: `source[rows]` gives them."""

    source: Any
    labels: np.ndarray
    device: str = "cpu"

    def inputs(self, rows: np.ndarray) -> Tensor:
        """The model's inputs for some `rows`, unaugmented, as for a prediction."""
        return self.source[rows].to(self.device)

    def targets(self, rows: np.ndarray) -> Targets:
        return Targets(torch.from_numpy(self.labels[rows]).to(self.device))

    def batch(self, rows: np.ndarray) -> tuple[Tensor, Targets]:
        """The model's inputs for some `rows`, augmented for a training step, and their targets."""
        return self.inputs(rows), self.targets(rows)


@dataclass(frozen=True)
class Images(Examples):
    """uint8 images (rows, 3, H, W), which training doesn't augment."""

    def inputs(self, rows: np.ndarray) -> Tensor:
        return transforms.to_tensor(self.source[rows], self.device)


@dataclass(frozen=True)
class Scans(Images):
    """Paper 1's images, mirrored and turned. `teacher(rows, images)` gives a teacher's logits."""

    rotation: float = 0
    teacher: Callable[[np.ndarray, Tensor], Tensor] | None = None

    def batch(self, rows: np.ndarray) -> tuple[Tensor, Targets]:
        images, targets = transforms.augment(self.inputs(rows), self.rotation), self.targets(rows)
        if self.teacher:
            targets = targets._replace(teacher_logits=self.teacher(rows, images).to(self.device))
        return images, targets


@dataclass(frozen=True)
class Augmented(Images):
    """Images that are augmented one at a time, by `jitter` or else as in paper 2."""

    jitter: transforms.Jitter | None = None
    copies: int | None = None  # a fixed set of versions of each, so that a cache can know them
    copy: int | None = None  # always that version; 0 is the image as it is

    def batch(self, rows: np.ndarray) -> tuple[Tensor, Targets]:
        pairs = zip(self.inputs(rows), rows, strict=True)
        images = [self._augment(image, NO_BOXES, row, 0)[0] for image, row in pairs]
        return torch.stack(images), self.targets(rows)

    def _augment(
        self, image: Tensor, boxes: np.ndarray, row: int, view: int
    ) -> tuple[Tensor, np.ndarray]:
        augment = self.jitter or transforms.augment_view
        if self.copies is None:
            return augment(image, boxes)
        copy = int(torch.randint(self.copies, ())) if self.copy is None else self.copy
        if copy == 0:
            return image, boxes
        # Without the run's seed, so that all runs share the cache. A site numbers its rows in its
        # own way, so the improved recipe, which sites share, goes by the pixels.
        name = zlib.crc32(self.source[row].tobytes()) if self.jitter else row
        with seeded(name, view, copy):
            return augment(image, boxes)


@dataclass(frozen=True)
class Eyes(Augmented):
    """uint8 eyes (rows, 2, 3, H, W), whose boxes move with each augmented view."""

    lesions: Sequence[Sequence[Lesions | None]] = ()  # by row, then by view
    views: int = 2  # how many of them the model reads

    def targets(self, rows: np.ndarray) -> Targets:
        lesions = [view for row in rows for view in self.lesions[row][: self.views]]
        return super().targets(rows)._replace(lesions=list(map(self._as_truth, lesions)))

    def batch(self, rows: np.ndarray) -> tuple[Tensor, Targets]:
        eyes, truths = transforms.to_tensor(self.source[rows]), []
        for eye, row in zip(eyes, rows, strict=True):
            for view, lesions in enumerate(self.lesions[row][: self.views]):
                boxes = lesions.boxes if lesions else NO_BOXES
                eye[view], boxes = self._augment(eye[view], boxes, row, view)
                boxes, seen = into_window(boxes, np.array([0, 0, 1, 1]))
                truths.append(self._as_truth(lesions and Lesions(boxes[seen], lesions.kinds[seen])))
        return eyes.to(self.device), super().targets(rows)._replace(lesions=truths)

    def _as_truth(self, lesions: Lesions | None) -> Truth | None:
        if lesions is None:
            return None
        boxes, kinds = torch.tensor(lesions.boxes).float(), torch.tensor(lesions.kinds)
        return boxes.to(self.device), kinds.to(self.device)
