"""One PSO search on DeepDRiD's held-out eyes: on features, or by calling the whole model."""

from functools import partial

import numpy as np
import torch
from torch.nn.functional import cross_entropy

from benchmarks.harness import Clock, Result, race
from eyelib.data.catalogue import load_dataset
from eyelib.data.transforms import to_tensor
from eyelib.experiments.cohort import rows_of
from eyelib.experiments.mixing import EYES_PER_BATCH, Fitness, held_out_rows
from eyelib.experiments.running import on_this_machine
from eyelib.experiments.two_view import TrainedTwoView, untrained_two_view
from eyelib.experiments.two_view_settings import two_view_settings
from eyelib.swarm import swarm_search

TIMED_PARTICLES = {"cpu": 2, "cuda": 6}  # the plain way's slice: one step of this many


def measure(device: str) -> Result:
    """A run's first search fills the cache of frozen layers. `seconds` is any later search."""
    return race({"eyelib": partial(_on_features, device), "plain": partial(_on_images, device)})


def _held_out(device: str) -> tuple[TrainedTwoView, np.ndarray]:
    settings = on_this_machine(two_view_settings("full", device=device, variant="m4"))
    untrained = untrained_two_view(load_dataset("deepdrid"), settings)
    groups = untrained.cohort["group"].to_numpy()
    swarm_search(np.sum, 2, 1, 0)  # imports pyswarms
    return untrained, held_out_rows(rows_of(untrained.cohort, "train"), groups, 0)


def _on_features(device: str, clock: Clock) -> Result:
    run, rows = _held_out(device)
    times = [clock()]
    for seed in range(4):
        fitness = Fitness(run.task, rows)
        swarm_search(fitness, run.settings.particles, run.settings.iterations, seed)
        times.append(clock())
    first, *later = np.diff(times)
    return {"seconds": np.median(later), "first_seconds": first, "eyes": len(rows)}


@torch.no_grad()
def _on_images(device: str, clock: Clock) -> Result:
    run, rows = _held_out(device)
    eyes = to_tensor(run.views.images[rows], device).split(EYES_PER_BATCH)
    labels = torch.tensor(run.task.labels[rows], device=device)

    def fitness(mix: np.ndarray) -> float:
        run.model.mix_logits.copy_(torch.tensor(mix).logit())
        return cross_entropy(torch.cat([run.model(batch).grades for batch in eyes]), labels).item()

    if device == "cuda":  # it loads kernels on first use
        fitness(np.full(2, 0.5))
    began, timed = clock(), TIMED_PARTICLES[device]
    swarm_search(fitness, timed, 1, 0)
    evaluations = run.settings.particles * run.settings.iterations
    return {"seconds": (clock() - began) / timed * evaluations, "timed": timed, "of": evaluations}
