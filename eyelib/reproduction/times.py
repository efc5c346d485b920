"""One fold's processor time for each recorded model, all on one machine.

The recorded runs' own `seconds` are from many machines, mostly GPUs. So each model is timed here on
a few drawn images, with random weights, and that is scaled by the work that its record shows.
"""

import time
import timeit
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from eyelib.data.catalogue import load_dataset
from eyelib.devices import describe_hardware, mixed_precision
from eyelib.experiments.common_settings import checked
from eyelib.experiments.learners import epoch_share, recipe_for
from eyelib.experiments.method import method_for
from eyelib.experiments.reopen import SETTINGS
from eyelib.experiments.running import on_this_machine
from eyelib.experiments.teaching import build_teacher
from eyelib.models.view_encoder import ViewEncoder
from eyelib.recorded import recorded_folds
from eyelib.reproduction.listing import VARIANTS
from eyelib.reproduction.studies import STUDIES, TIMES
from eyelib.runs import write_table
from eyelib.training import Learner, trainable_weights

HERE = {"device": "cpu", "precision": "auto", "pretrained": False}
# These change no step's cost, so models that differ only in them are timed once.
ALIKE: dict[str, Any] = {
    "federated": True,
    "only_site": None,
    "partition": "iid",
    "split_by": "group",
    "seed": 0,
}
ALIKE |= {"learning_rate": 1e-4, "rounds": 1, "local_epochs": 1, "weighted_sampling": False}
ALIKE |= {"images_per_epoch": None, "concentration": 0.5}


def measure_times(results: Path) -> str:
    """Write a row for each recorded run that `results` has no time for."""
    known = pd.read_csv(results / TIMES).to_dict("records") if (results / TIMES).exists() else []
    for name in [name for name in VARIANTS if name not in {row["run"] for row in known}]:
        if folds := recorded_folds(results / name):
            run = next(iter(folds.values()))
            stored = run.record["settings"] | HERE
            settings = on_this_machine(checked(SETTINGS[run.record["method"]], stored))
            data = STUDIES[name.split("/")[0]].dataset
            seconds = fold_seconds(settings, data, run.record["data"]["images"], len(run.history))
            about = {"hardware": describe_hardware("cpu"), "precision": settings.precision}
            known.append({"run": name, "seconds": round(seconds, 1)} | about)
            (results / TIMES).parent.mkdir(parents=True, exist_ok=True)
            write_table(results / TIMES, pd.DataFrame(known))
    return f"times: recorded in {results / TIMES}"


def fold_seconds(settings: Any, data: str, images: dict[str, int], rounds: int) -> float:  # noqa: ANN401
    """A teacher's or a closed form's pass, the steps, and the validation of each round.

    With no rounds, the model is validated once. Nothing is cached at the start.
    """
    held = images["train"] / (settings.clients if settings.only_site else 1)
    alike = ALIKE | {"federated": settings.federated or not settings.by_eye} | HERE
    described, kind = held + images["validation"], type(settings)
    alike |= {"epsilon": None} if settings.method == "private" else {}
    alike |= {"single_view": "macula"} if settings.method == "two_view" else {}
    costs = _costs(on_this_machine(kind(**settings.model_dump() | alike)), data)
    if settings.method == "private":  # its heads learn from features that are made once
        return described * costs["describe"]
    copies = getattr(settings, "copies", None) or 1
    total = held * copies * costs["describe"] if getattr(settings, "closed_form", False) else 0
    if not rounds or getattr(settings, "frozen", 0) == 1 and settings.copies:
        return total + images["validation"] * costs["describe"]
    draws = held * epoch_share(settings, images["train"]) * settings.local_epochs
    total += rounds * (draws * costs["learn"] + images["validation"] * costs["validate"])
    if getattr(settings, "caches_lower_layers", False):
        total += (held * copies + images["validation"]) * costs["fill"]
    if getattr(settings, "has_teacher", False):
        teacher = settings.model_dump(include={"teacher", "teacher_image_size"})
        total += described * _teaching(on_this_machine(kind(**teacher, **HERE)))
    return total


@cache
def _costs(settings: Any, data: str) -> dict[str, float]:  # noqa: ANN401
    """The seconds that one image or eye takes for each kind of work."""
    method, count = method_for(settings), settings.batch_size
    manifest = method.select(load_dataset("phantom", small_phantom=True, real=data))
    model = method.model(len(manifest.classes), len(manifest.boxed_kinds) * (data == "idrid"))
    task = method.untrained(model, manifest, pd.DataFrame(), None).task
    weights, rows = trainable_weights(model), np.arange(count)
    learner = Learner(task, recipe_for(settings), rows, rows)
    if settings.recipe == "improved":
        learner = method.learner(learner, pd.DataFrame(), None)

    @torch.no_grad()
    def describe() -> None:
        with mixed_precision("cpu", settings.precision):
            model(task.data.inputs(rows))

    costs = {
        "learn": _seconds(lambda: learner.train_round(1, weights, {})),
        "validate": _seconds(lambda: learner.validate(weights)),
        "describe": _seconds(describe),
    }
    if encoders := [layer for layer in model.modules() if isinstance(layer, ViewEncoder)]:
        views = task.data.inputs(rows)[:, : settings.views].flatten(0, 1)
        costs["fill"] = _seconds(torch.no_grad()(lambda: encoders[0].forward_early(views)))
    return {work: seconds / count for work, seconds in costs.items()}


@cache
def _teaching(settings: Any) -> float:  # noqa: ANN401
    teacher, images = build_teacher(settings), torch.rand(4, 3, *[settings.teacher_image_size] * 2)
    with torch.no_grad(), mixed_precision("cpu", settings.precision):
        return _seconds(lambda: teacher(images)) / len(images)


def _seconds(work: Callable[[], object]) -> float:
    """The faster of two calls, after one that warms up and fills any cache."""
    work()
    return min(timeit.repeat(work, timer=time.process_time, repeat=2, number=1))
