"""Paper 1's learning tasks: the teacher's head, the student's heads alone, and the student."""

from collections.abc import Callable
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, interpolate

from eyelib.data.images import load_images
from eyelib.data.manifest import Manifest
from eyelib.data.transforms import augment, to_tensor
from eyelib.devices import seeded
from eyelib.errors import EyelibError
from eyelib.experiments.cohort import cohort_table
from eyelib.experiments.features import cached_features
from eyelib.experiments.settings import Settings
from eyelib.losses import student_loss
from eyelib.models.baselines import Baseline, build_baseline
from eyelib.models.deit import MultiscaleDeiT, TwoHeads
from eyelib.models.lora import SplitQKV, add_lora
from eyelib.models.pretrained import load_vit
from eyelib.models.teacher import TeacherTrunk, teacher_head
from eyelib.training import Task


def build_student(settings: Settings, classes: int) -> MultiscaleDeiT:
    """The untrained student, on the CPU. The same settings give the same weights."""
    with seeded(settings.seed):
        vit = load_vit(settings.student, settings.image_size, settings.pretrained)
        model = MultiscaleDeiT(vit, classes, settings.patch_sizes, settings.blocks)
        if settings.trains != "adapters":
            model.requires_grad_(settings.trains == "all").heads.requires_grad_(True)
        elif settings.rank:
            add_lora(model.encoder, settings.rank, settings.targets, settings.freeze_a)
    if settings.epsilon:
        model.scales.requires_grad_(False)  # so many weights would take most of the clipped length
        for layer in model.modules():
            if isinstance(layer, SplitQKV):
                layer.folded = False
    return model.eval()


def build_classifier(settings: Settings, classes: int) -> MultiscaleDeiT | Baseline:
    """The student, or the `baseline` that takes its place."""
    if not settings.baseline:
        return build_student(settings, classes)
    shape = settings.image_size, settings.pretrained, settings.rank, settings.targets
    with seeded(settings.seed):
        return build_baseline(settings.baseline, classes, *shape)


def build_teacher(settings: Settings) -> TeacherTrunk:
    """The teacher's frozen network, on the run's device."""
    with seeded(0):  # without pretraining, the cache needs the same weights every time
        vit = load_vit(settings.teacher, settings.teacher_image_size, settings.pretrained)
    return TeacherTrunk(vit).to(settings.device).eval()


def teacher_features(manifest: Manifest, settings: Settings) -> Callable[[np.ndarray], Tensor]:
    """A function from rows to the teacher's description of their unaugmented images."""
    return partial(
        cached_features,
        load_images(manifest, settings.teacher_image_size),
        cache(lambda: build_teacher(settings)),
        f"teacher {settings.teacher} {settings.pretrained}",
        settings.device,
        settings.precision,
        owner=manifest.owner,
    )


def teacher_task(manifest: Manifest, settings: Settings, given: np.ndarray | None = None) -> Task:
    """Fit a linear head to the frozen teacher's features. It is small, so it stays on the CPU.

    A real site has `given` each row its fold.
    """
    # One cache serves both splits of a public set.
    usual = settings if manifest.own else settings.but(split_by="group")
    folds = cohort_table(manifest, usual)["fold"].to_numpy() if given is None else given
    known: dict[int, Tensor] = {}

    def features(rows: np.ndarray) -> Tensor:
        # Fold by fold: runs on other folds share the cache, and training never pays for its test.
        if missing := {folds[row] for row in rows if row not in known}:
            describe = teacher_features(manifest, settings)  # its network is freed on return
            for own in (np.flatnonzero(folds == fold) for fold in missing):
                known.update(zip(own, describe(own), strict=True))
        return torch.stack([known[row] for row in rows])

    width = features(np.flatnonzero(folds != settings.fold)).shape[1]
    head, labels = teacher_head(width, len(manifest.classes)), torch.from_numpy(manifest.labels)
    return Task(
        head,
        manifest.labels,
        loss=lambda rows: cross_entropy(head(features(rows)), labels[rows]),
        logits=lambda rows: head(features(rows)),
    )


def untrained_tokens(manifest: Manifest, settings: Settings) -> Tensor:
    """Each image's class and distillation tokens (rows, 2, width) before the student trains."""
    plain = settings.but(rank=0)  # LoRA starts at zero, so it changes nothing yet
    weights = "pretrained" if settings.pretrained else f"seed {settings.seed}"
    return cached_features(
        load_images(manifest, settings.image_size),
        lambda: build_student(plain, len(manifest.classes)).to(settings.device).encode,
        f"student {settings.student} {weights} {settings.blocks} {settings.patch_sizes}",
        settings.device,
        "float32",
        owner=manifest.owner,
    )


def probe_task(manifest: Manifest, settings: Settings) -> Task:
    """Fit the student's two heads to the labels, and leave its encoder as it is."""
    if settings.baseline:
        raise EyelibError("A probe is of the student's own tokens. Leave `baseline` out.")
    tokens, labels = untrained_tokens(manifest, settings), torch.from_numpy(manifest.labels)
    heads = TwoHeads(tokens.shape[-1], len(manifest.classes))
    return Task(
        heads,
        manifest.labels,
        loss=lambda rows: student_loss(heads(tokens[rows]), labels[rows]),
        logits=lambda rows: heads.vote(tokens[rows]),
    )


def student_task(
    model: MultiscaleDeiT | Baseline, manifest: Manifest, settings: Settings, teacher: Task | None
) -> Task:
    """Train `model` on augmented images, from their labels and from the fitted `teacher`."""
    images, device = load_images(manifest, settings.image_size), settings.device
    labels = torch.from_numpy(manifest.labels)

    if settings.epsilon and settings.trains == "heads":  # neither images nor encoder ever change
        tokens, heads = untrained_tokens(manifest, settings).to(device), model.to(device).heads
        assert isinstance(heads, TwoHeads)
        smoothed = partial(student_loss, smoothing=settings.label_smoothing)
        return Task(
            model,
            manifest.labels,
            loss=lambda rows: smoothed(heads(tokens[rows]), labels[rows].to(device)),
            logits=lambda rows: heads.vote(tokens[rows]),
        )

    # Pretrained weights are small, a patch kernel's most of all: LoRA's rate would erase them.
    factors = {"scales": settings.embedding_rate, "encoder": settings.encoder_rate, "heads": 1.0}

    trunk = build_teacher(settings) if teacher and not settings.cache_teacher else None

    @torch.no_grad()
    def ask(teacher: Task, rows: np.ndarray, augmented: Tensor) -> Tensor:
        if trunk is None:  # it saw each image once, unaugmented: an approximation that saves most
            return teacher.logits(rows)
        resized = interpolate(
            augmented, settings.teacher_image_size, mode="bilinear", antialias=True
        )
        return teacher.model(trunk(resized).float().cpu())

    def loss(rows: np.ndarray) -> Tensor:
        augmented = to_tensor(images[rows], device)
        if not settings.epsilon:  # seeded turns would tie each image's gradient to the others drawn
            augmented = augment(augmented, settings.rotation)
        advice = ask(teacher, rows, augmented).to(device) if teacher else None
        truth = labels[rows].to(device)
        balance = settings.alpha, settings.temperature, settings.label_smoothing
        return student_loss(model(augmented), truth, advice, *balance)

    return Task(
        model.to(device),
        manifest.labels,
        loss,
        logits=lambda rows: model.predict(to_tensor(images[rows], device)),
        rate_factor=lambda name: 1.0 if "lora_" in name else factors[name.split(".")[0]],
    )
