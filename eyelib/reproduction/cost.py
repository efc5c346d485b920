"""The size, arithmetic, memory and speed of paper 2's variants. Random weights will do."""

import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import pandas as pd
import torch

from eyelib.devices import describe_hardware, pick_device
from eyelib.experiments.two_view import TwoView
from eyelib.experiments.two_view_settings import TwoViewSettings, two_view_settings
from eyelib.models.cost import TensorMemory, count_cost
from eyelib.reproduction.studies import COST
from eyelib.runs import write_table

REPEATS = 3


def measure_costs(results: Path, size: str, device: str) -> str:
    """Write a row for each of M1 to M3, at `size` and at the paper's. M4 is M3 once trained."""
    if (results / COST).exists():
        return "cost: recorded already"
    device = pick_device(device)
    rows = [
        {"size": own, "variant": variant}
        | _costs(two_view_settings(own, variant=variant, pretrained=False), device)
        for own in dict.fromkeys([size] if size == "smoke" else ["paper", size])
        for variant in ("m1", "m2", "m3")
    ]
    (results / COST).parent.mkdir(parents=True, exist_ok=True)
    table = pd.DataFrame(rows).round(2).assign(hardware=describe_hardware(device))
    write_table(results / COST, table)
    return f"cost: recorded in {results / COST}"


def _costs(settings: TwoViewSettings, device: str) -> dict[str, float]:
    model = TwoView(settings).build_model(classes=5, kinds=2)
    counted = count_cost(model, settings.image_size)
    eye = torch.rand(1, 2, 3, settings.image_size, settings.image_size).to(device)
    model.to(device)

    @torch.no_grad()
    def predict() -> None:
        model(eye).grades.cpu()  # waits for a GPU

    def learn() -> None:
        outputs = model(eye)
        torch.stack([part.sum() for part in (outputs.grades, *outputs.proposals)]).sum().backward()
        model.mix_logits.cpu()

    with TensorMemory() as memory:
        predict()
    return counted | {
        "MB to predict": (sum(w.nbytes for w in model.parameters()) + memory.peak) / 1e6,
        "ms to predict": _milliseconds(predict),
        "ms to learn": _milliseconds(learn),
    }


def _milliseconds(work: Callable[[], None]) -> float:
    ends = []
    for _ in range(REPEATS + 1):  # the first call warms up, and only starts the clock
        work()
        ends.append(time.perf_counter())
    return 1000 * median(later - earlier for earlier, later in zip(ends, ends[1:], strict=False))
