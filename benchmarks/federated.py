"""Twenty federated rounds with the large teacher, and what federation itself costs."""

from functools import partial

import numpy as np
import pandas as pd
import torch

from benchmarks.harness import Clock, Result, race
from benchmarks.plain_deit import PlainTraining
from benchmarks.sides import pooled_octdl
from eyelib.data.batches import Examples
from eyelib.data.images import load_images
from eyelib.data.manifest import Manifest
from eyelib.experiments.cohort import cohort_table, rows_of
from eyelib.experiments.federated_deit import untrained_student
from eyelib.experiments.frozen_cache import cached_features
from eyelib.experiments.learners import learners_for, recipe_for
from eyelib.experiments.running import run_rounds
from eyelib.experiments.settings import Settings
from eyelib.experiments.teaching import build_teacher, taught, teacher_recipe
from eyelib.models.pretrained import load_vit
from eyelib.models.teacher import teacher_head
from eyelib.rounds import Progress
from eyelib.training import Task, trainable_weights

ROUNDS = 20
SLICE = {"cpu": 16, "cuda": 512}  # images that the teacher is timed on
DRAWS = {"cpu": 200, "cuda": None}  # of eyelib's timed round


def with_teacher(device: str) -> Result:
    """Each stage is timed on a slice and scaled up, since the plain way would take most of a day.

    Time doesn't depend on the weights' values, so they are random, which saves a 1.2 GB download.
    """
    manifest, _, pooled = pooled_octdl(device)
    settings = pooled.but(federated=True, alpha=0.8, pretrained=False)
    shared = manifest, cohort_table(manifest, settings), settings
    results = race({"eyelib": partial(_cached, *shared), "plain": partial(_asked, *shared)})
    for result in results.values():
        result["seconds"] = result["before_rounds"] + ROUNDS * result["each_round"]
    return results | {"slice": SLICE[device], "draws": DRAWS[device]}


def overhead(device: str) -> Result:
    """Two whole rounds at five sites, beside two on the pooled images."""
    manifest, _, pooled = pooled_octdl(device)
    pooled = pooled.but(image_size=128, rounds=2)  # cheap steps make overhead show most
    ways = {"federated": pooled.but(federated=True), "pooled": pooled}
    return race({name: partial(_rounds, manifest, own) for name, own in ways.items()})


def _rounds(manifest: Manifest, settings: Settings, clock: Clock) -> Result:
    student = untrained_student(manifest, settings)
    _timed_rounds(student.task, student.cohort, settings.but(rounds=1, images_per_epoch=40), clock)
    return {"seconds": _timed_rounds(student.task, student.cohort, settings, clock)}


def _timed_rounds(task: Task, cohort: pd.DataFrame, settings: Settings, clock: Clock) -> float:
    began = clock()
    learners = learners_for(task, recipe_for(settings, cohort), cohort, settings)
    run_rounds(learners, Progress(settings.rounds, trainable_weights(task.model), "last"))
    return clock() - began


def _cached(manifest: Manifest, cohort: pd.DataFrame, settings: Settings, clock: Clock) -> Result:
    count, held = SLICE[settings.device], len(rows_of(cohort, "train"))
    began = clock()
    images = load_images(manifest, settings.image_size)
    before = clock() - began
    describe = partial(
        cached_features, images, build_teacher(settings), settings.device, settings.precision
    )
    describe(np.array([count]))  # warms up
    began = clock()
    some = describe(np.arange(count))
    before += (clock() - began) / count * (cohort["part"] != "test").sum()
    del describe

    # The slice's features stand in for everyone's, which changes no timing.
    teacher = Task(
        teacher_head(some.shape[1], len(manifest.classes)),
        Examples(some[np.arange(len(manifest)) % count], manifest.labels),
        lambda logits, targets: torch.nn.functional.cross_entropy(logits, targets.labels),
    )
    fitting = {
        name: getattr(teacher_recipe(settings), name) for name in ("local_epochs", "batch_size")
    }
    before += _timed_rounds(teacher, cohort, settings.but(rounds=20, **fitting), clock)

    task = taught(untrained_student(manifest, settings, cohort).task, teacher, settings)
    draws, few = DRAWS[settings.device] or held, settings.clients * settings.batch_size
    # Two sizes of round part the cost of a draw from that of validating and averaging.
    _, small, large = (
        _timed_rounds(task, cohort, settings.but(rounds=1, images_per_epoch=size), clock)
        for size in (few, few, draws)  # the first warms up
    )
    each_round = small + (large - small) / (draws - few) * (held - few)
    return {"before_rounds": before, "each_round": each_round}


def _asked(manifest: Manifest, cohort: pd.DataFrame, settings: Settings, clock: Clock) -> Result:
    """The plain way isn't charged for averaging, or for more than one pass to fit its teacher."""
    count = SLICE[settings.device]
    plain = PlainTraining(manifest.root, cohort, settings.but(images_per_epoch=count))
    teacher = load_vit(settings.teacher, settings.image_size, pretrained=False)
    teacher.reset_classifier(len(manifest.classes))
    teacher.to(settings.device).eval()
    plain.epoch(teacher)  # warms up
    if settings.device == "cuda":  # starts its workers
        plain.macro_f1()
    times = [clock()]
    for stage in (partial(plain.epoch, teacher), partial(plain.describe, teacher), plain.macro_f1):
        stage()
        times.append(clock())
    trained, described, validated = np.diff(times)
    return {
        "before_rounds": described / count * (cohort["part"] != "test").sum(),
        "each_round": trained / count * len(rows_of(cohort, "train")) + validated,
    }
