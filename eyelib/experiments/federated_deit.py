"""Paper 1 from end to end: split, fit the teacher, train the student, and keep the run."""

from dataclasses import replace
from pathlib import Path
from typing import cast

import pandas as pd

from eyelib.data.manifest import Manifest
from eyelib.errors import EyelibError
from eyelib.experiments.cohort import cohort_table, with_own_sites
from eyelib.experiments.learners import (
    PROBE_RECIPE,
    head_recipe,
    learners_for,
    privacy_facts,
    private_learner,
    student_progress,
    student_recipe,
    teacher_recipe,
)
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
from eyelib.experiments.settings import Settings
from eyelib.experiments.tasks import build_classifier, probe_task, student_task, teacher_task
from eyelib.models.baselines import Baseline
from eyelib.models.deit import MultiscaleDeiT
from eyelib.rounds import Progress
from eyelib.runs import load_run
from eyelib.training import Recipe, Task, trainable_weights


def fit_teacher(
    manifest: Manifest, settings: Settings, cohort: pd.DataFrame | None = None
) -> Trained:
    """Fit the teacher's head as the student will be trained: by the same sites, or pooled."""
    settings = on_this_machine(settings)
    task = teacher_task(manifest, settings)
    return _fit_head(task, teacher_recipe(settings), manifest, settings, cohort)


def fit_probe(manifest: Manifest, settings: Settings) -> Trained:
    """Fit the student's heads and nothing else. Once its tokens are cached, this takes a moment."""
    settings = on_this_machine(settings)
    return _fit_head(
        probe_task(manifest, settings), head_recipe(PROBE_RECIPE, settings), manifest, settings
    )


def _fit_head(
    task: Task,
    recipe: Recipe,
    manifest: Manifest,
    settings: Settings,
    cohort: pd.DataFrame | None = None,
) -> Trained:
    if settings.epsilon:
        raise EyelibError("Only `train` is differentially private. Use it, or leave `epsilon` out.")
    cohort = cohort_table(manifest, settings) if cohort is None else cohort
    progress = Progress(recipe.rounds, recipe.rounds, trainable_weights(task.model))
    run_rounds(learners_for(task, recipe, cohort, settings), progress, "Heads")
    history = pd.DataFrame(progress.history)
    return Trained(task, cohort, manifest.classes, history, graded=bool(manifest.grades))


def untrained_student(
    manifest: Manifest, settings: Settings, cohort: pd.DataFrame | None = None
) -> Trained:
    """The student before its first round, with the split that it would train on."""
    cohort = cohort_table(manifest, settings) if cohort is None else cohort
    model = build_classifier(settings, len(manifest.classes))
    task = student_task(model, manifest, settings, None)
    return Trained(task, cohort, manifest.classes, pd.DataFrame(), graded=bool(manifest.grades))


def train(
    manifest: Manifest, settings: Settings, out: str | Path | None = None, reuse: bool = False
) -> Trained:
    """Train the student. With `out`, keep the run in that folder, and resume or reopen it there.

    Only a run with a folder is scored on its test fold, once, after training has ended.
    Without a folder, `reuse` keeps the rounds in the cache, so that the same call is quick again.
    """
    settings = with_own_sites(manifest, on_this_machine(settings))
    settings = settings.but(learning_rate=settings.peak_rate)
    untrained = untrained_student(manifest, settings, cohort_for(manifest, settings, out))
    cohort, model = untrained.cohort, cast(MultiscaleDeiT | Baseline, untrained.model)
    with run_folder(out, manifest, cohort, settings) as writer:
        if writer and writer.record["status"] == "finished":
            return restored(untrained, load_run(writer.folder))
        teacher = fit_teacher(manifest, settings, cohort) if settings.alpha < 1 else None
        task = student_task(model, manifest, settings, teacher.task if teacher else None)
        learners = learners_for(task, student_recipe(settings, cohort), cohort, settings)
        if settings.epsilon:
            folder, reuse = writer.folder if writer else None, False  # a cache has no ledger
            learners = {n: private_learner(one, settings, folder) for n, one in learners.items()}
        progress = student_progress(settings, trainable_weights(model))
        keeper = writer or (cached_rounds(manifest, cohort, settings) if reuse else None)
        title = settings.baseline or ("Student" if teacher else "Model")
        seconds = run_rounds(learners, progress, title, keeper)
        trained = replace(untrained, task=task, history=pd.DataFrame(progress.history))
        if writer:
            stages = {"teacher": teacher, "student": trained}
            facts = run_facts(model, progress, settings.device, seconds) | {
                "bytes": {name: traffic(stage) for name, stage in stages.items() if stage},
                "teacher": teacher and {"validation": teacher.scores()},
            }
            if settings.epsilon:
                facts["privacy"] = privacy_facts(settings, learners.values())
            finish_run(writer, trained, manifest, progress, facts)
        return trained
