"""A real site's part in a round. What it must remember goes to its disk, so that a run resumes."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np
import pandas as pd
import safetensors.torch
from flwr.app import Context, Message, MessageType, MetricRecord, RecordDict

from eyelib.deployment.node import SPOKEN
from eyelib.deployment.site import Site
from eyelib.errors import Refusal
from eyelib.experiments import teaching
from eyelib.experiments.federated_deit import FederatedDeiT
from eyelib.experiments.improved import Improved, feature_sums, name_scans_without_a_band
from eyelib.experiments.learners import recipe_for
from eyelib.experiments.method import method_for
from eyelib.experiments.running import on_this_machine
from eyelib.federation.apps import OPTIMISER, client_app, pack, unpack
from eyelib.metrics import score, tally
from eyelib.storage import write_bytes
from eyelib.training import Learner, Weights, load_trainable, probabilities

TEACHER_HEAD, CLOSED_FORM = "teacher-head", "closed form"  # stages outside the rounds


def work(site: Site, number: int, message: Message, context: Context) -> Message:
    """Answer any message but the first. `number` is the site's place in the study, from 1."""
    config: Any = message.content["config"]
    stage, memory, kind = config["stage"], site.memory(config["run"]), message.metadata.message_type
    if site.settings.epsilon and (stage, kind) != ("student", MessageType.TRAIN):
        raise Refusal("under differential privacy it gives out nothing but noised weights")
    if stage == TEACHER_HEAD:
        _save(memory, TEACHER_HEAD, unpack(message.content, "arrays"))
        return Message(RecordDict(), reply_to=message)
    learner = _learner(site, number, config, memory, taught=kind == MessageType.TRAIN)
    if stage == CLOSED_FORM:
        name_scans_without_a_band(site.manifest, site.settings, partial(print, SPOKEN, sep=""))
        sums = feature_sums(learner, len(site.study.labels))
        return Message(RecordDict({"arrays": pack(sums._asdict())}), reply_to=message)
    if kind == MessageType.QUERY:
        load_trainable(learner.task.model, unpack(message.content, "arrays"))
        return Message(RecordDict({"metrics": _final_counts(site, learner)}), reply_to=message)
    if kind == MessageType.EVALUATE:
        return client_app(lambda _: learner)(message, context)
    round_ = config["server-round"]
    context.state[OPTIMISER] = pack(_load(memory, f"{stage}-{round_ - 1}") if round_ > 1 else {})
    reply = client_app(lambda _: learner)(message, context)
    # The round before stays too, because the coordinator may never get this one.
    _save(memory, f"{stage}-{round_}", unpack(context.state, OPTIMISER))
    del context.state[OPTIMISER]
    (memory / f"{stage}-{round_ - 2}.safetensors").unlink(missing_ok=True)
    print(f"{SPOKEN}Trained the {stage}'s round {round_}, in the run {memory.name}.", flush=True)
    return reply


def _learner(
    site: Site, number: int, config: dict[str, Any], memory: Path, taught: bool
) -> Learner:
    manifest, settings = site.manifest, on_this_machine(site.settings)
    method, rows = (
        cast(FederatedDeiT | Improved, method_for(settings)),
        (site.rows("train"), site.rows("validation")),
    )
    folds = np.where(site.parts == "test", settings.fold, -1)
    if config["stage"] == "teacher":
        teacher = teaching.teacher_task(manifest, settings, folds)
        return Learner(teacher, teaching.teacher_recipe(settings), *rows, number)
    task = method.task(method.model(len(manifest.classes)), manifest)
    if taught and settings.has_teacher:
        teacher = teaching.teacher_task(manifest, settings, folds)
        load_trainable(teacher.model, _load(memory, TEACHER_HEAD))
        task = teaching.taught(task, teacher, settings)
    recipe = replace(recipe_for(settings), epoch_share=config.get("epoch-share", 1))
    return method.learner(Learner(task, recipe, *rows, number), pd.DataFrame(), memory)


def _final_counts(site: Site, learner: Learner) -> MetricRecord:
    """For each part, a confusion matrix, a summed loss, and an AUC or -1."""
    counts, classes = MetricRecord(), len(site.study.labels)
    for part in ("validation", "test"):
        labels = site.manifest.labels[rows := site.rows(part)]
        probs = probabilities(learner.task, rows) if len(rows) else np.empty((0, classes))
        found = tally(labels, probs)
        counts[f"{part}-confusion"] = found.confusion.ravel().tolist()
        counts[f"{part}-loss-sum"] = found.loss_sum
        counts[f"{part}-auc"] = score(labels, probs)["auc"] if len(set(labels)) > 1 else -1.0
    return counts


def _save(memory: Path, name: str, weights: Weights) -> None:
    write_bytes(memory / f"{name}.safetensors", safetensors.torch.save(weights))


def _load(memory: Path, name: str) -> Weights:
    if not (path := memory / f"{name}.safetensors").exists():
        raise Refusal("it has lost what it kept of this run", f"Restore {path}.")
    return safetensors.torch.load(path.read_bytes())
