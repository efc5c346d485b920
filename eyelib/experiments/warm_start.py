"""Start from an earlier run's weights, unless they learnt from this run's held-out patients."""

import pandas as pd
from torch import nn

from eyelib import lineage
from eyelib.data.manifest import Manifest
from eyelib.errors import EyelibError
from eyelib.experiments.method import Method
from eyelib.experiments.records import listed_cohort, refuse_other_trunk
from eyelib.migrations import split_weights
from eyelib.runs import COHORT, load_run
from eyelib.training import load_trainable, trainable_weights


def warm_start(
    model: nn.Module, method: Method, manifest: Manifest, cohort: pd.DataFrame
) -> lineage.Seen:
    """Load any `init` into `model`, and return all that its weights have seen before this run."""
    folder, listed = method.settings.init, listed_cohort(manifest, cohort)
    seen = _load(folder, model, method, manifest.classes) if folder else lineage.seen_by(model)
    lineage.refuse_leak(seen, f"`init` ({folder})" if folder else "`model`", listed, manifest.name)
    lineage.mark(model, seen | lineage.seen_in(listed, manifest.name))
    return seen


def _load(folder: str, model: nn.Module, method: Method, classes: list[str]) -> lineage.Seen:
    """Layers that the run didn't train start afresh, and so does a head for other `classes`."""
    run, weights = load_run(folder), trainable_weights(model)
    if not (run.folder / COHORT).exists():
        raise EyelibError(
            f"`init` ({folder}) doesn't list its images, so it may leak. Use another."
        )
    if run.record["passed"].get("model"):
        raise EyelibError(f"`init` ({folder}) is your own model. Pass `open_run`'s as `model`.")
    refuse_other_trunk(run, method)
    for name, tensor in split_weights(run.record, run.weights())[0].items():
        if name.startswith(method.head) and run.record["data"]["classes"] != classes:
            continue
        if name not in weights or weights[name].shape != tensor.shape:
            raise EyelibError(
                f"`init` ({folder}) trained {name}, which this model lacks, keeps frozen, or has "
                "in another shape. Give that run's `trains`, `rank`, `image_size` and the like."
            )
        weights[name] = tensor
    load_trainable(model, weights)
    return run.seen()
