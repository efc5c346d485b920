"""One `fit` for every method: split the data, build the task, run the rounds, and keep the run."""

from copy import deepcopy
from dataclasses import replace
from pathlib import Path

import pandas as pd
from flwr.serverapp.strategy import Strategy
from torch import nn

from eyelib.data.manifest import Manifest
from eyelib.experiments import records
from eyelib.experiments.cohort import with_own_sites
from eyelib.experiments.common_settings import CommonSettings
from eyelib.experiments.learners import learners_for, recipe_for, strategy_for
from eyelib.experiments.method import method_for
from eyelib.experiments.own_parts import OwnParts
from eyelib.experiments.running import Trained, on_this_machine, run_rounds
from eyelib.experiments.warm_start import warm_start
from eyelib.fingerprint import Fingerprint
from eyelib.losses import Loss
from eyelib.runs import load_run
from eyelib.training import trainable_weights


def fit(
    manifest: Manifest,
    settings: CommonSettings,
    out: str | Path | None = None,
    reuse: bool = False,
    *,
    model: nn.Module | None = None,
    loss: Loss | None = None,
    strategy: Strategy | None = None,
) -> Trained:
    """Train the method that `settings` describe.

    With `out`, the run is kept in that folder, and resumed or reopened there. Only such a run is
    scored on its test fold, once, after training. Without `out`, `reuse` keeps the rounds in the
    cache, so that the same call is quick again.

    `model` replaces the method's network, `loss(logits, labels)` its cross-entropy, and Flower's
    `strategy` its FedAvg. A copy of your model is trained, so yours stays as it was.
    """
    manifest = method_for(settings).select(manifest)
    settings = with_own_sites(manifest, on_this_machine(settings).for_data(manifest))
    settings = settings.but(learning_rate=settings.peak_rate)  # now nothing is left to `auto`
    method, cohort = method_for(settings), records.cohort_for(manifest, settings, out)
    own = OwnParts(model, loss, strategy)
    own.check(settings)

    network = method.model(len(manifest.classes), len(manifest.boxed_kinds), own=model)
    run = method.untrained(network, manifest, cohort, own.loss_on(settings.device))
    own.try_out(run, settings.seed)
    inherited = warm_start(network, method, manifest, cohort)
    data = records.describe_data(manifest, cohort)
    code = Fingerprint(fit, type(method), type(settings))
    identity = records.identity(method, data, own.described(network), code)

    with records.run_folder(out, manifest, identity) as writer:
        if writer and writer.record["status"] == "finished":
            (finished := load_run(writer.folder)).load_into(network)
            return replace(run, history=finished.history)
        task, facts = method.prepare(run, manifest)
        plain = learners_for(task, recipe_for(settings, cohort), cohort, settings)
        folder = writer.folder if writer else None
        learners = {name: method.learner(one, cohort, folder) for name, one in plain.items()}
        checkpoints = writer
        if reuse and method.repeatable and not writer:
            checkpoints = records.cached_rounds(identity)
        progress = method.progress(trainable_weights(network), run.graded)
        run_rounds(learners, progress, deepcopy(strategy) or strategy_for(settings), checkpoints)
        run = replace(run, history=pd.DataFrame(progress.history))
        if writer:
            facts |= method.facts(network, list(learners.values()))
            records.finish(writer, settings, run, manifest, progress, facts, inherited)
        return run
