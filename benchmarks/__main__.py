"""Run some or all benchmarks, record each as it ends, and bring the manual's tables up to date."""

import argparse
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from filelock import FileLock

from benchmarks import (
    approximations,
    checks,
    commands,
    epoch,
    federated,
    growth,
    report,
    swarm,
    target,
)
from benchmarks.harness import Result
from eyelib.devices import describe_hardware, pick_device, pick_precision
from eyelib.errors import EyelibError, suggest
from eyelib.storage import cache_folder, write_bytes

ROOT = Path(__file__).parents[1]
RECORD = ROOT / "results/benchmarks.json"
PAGES = [ROOT / "book/manual/speed.md", ROOT / "book/manual/checks.md"]
TIMINGS: dict[str, Callable[[str], Result]] = {
    "epoch": epoch.measure,
    "target": partial(target.measure, "octdl"),
    "grading": partial(target.measure, "deepdrid"),
    "predict": commands.predict,
    "teacher": federated.with_teacher,
    "swarm": swarm.measure,
    "federation": federated.overhead,
    "growth": growth.measure,
    "startup": commands.startup,
    "book": commands.book,
}
# These count epochs or compare scores, so any device gives the answer. They run only by name.
SCORES: dict[str, Callable[[str, int], Result]] = {
    "octdl": approximations.on_octdl,
    "deepdrid": approximations.on_deepdrid,
    "checks": checks.measure,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of: {', '.join(TIMINGS | SCORES)}")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--jobs", type=int, default=1, help="untimed runs to do at once")
    chosen = parser.parse_args()
    for name in set(chosen.names) - set(TIMINGS | SCORES):
        parser.error(f"There is no benchmark '{name}'. {suggest(name, TIMINGS | SCORES)}")
    device = pick_device(chosen.device)
    for name in chosen.names or TIMINGS:
        print(f"Running {name}", flush=True)
        result = TIMINGS[name](device) if name in TIMINGS else SCORES[name](device, chosen.jobs)
        machine = f"{describe_hardware(device)}, torch {torch.__version__}"
        about = {"hardware": machine, "precision": pick_precision("auto", device)}
        _record(device if name in TIMINGS else "scores", name, result | about)
    print(*report.tables(_recorded()).values(), sep="\n\n")


def _recorded() -> Result:
    return json.loads(RECORD.read_bytes())


def _record(section: str, name: str, result: Result) -> None:
    # Rounded, and with null for "never", because Infinity isn't JSON.
    portable = json.loads(
        json.dumps(result),
        parse_float=lambda x: float(f"{float(x):.4g}"),
        parse_constant=lambda _: None,
    )
    with FileLock(cache_folder("locks") / "benchmarks"):
        record = _recorded()
        record.setdefault(section, {})[name] = portable
        write_bytes(RECORD, (json.dumps(record, indent=1) + "\n").encode())
        for page in PAGES:
            write_bytes(page, report.fill(page.read_text(encoding="utf-8"), record).encode())


if __name__ == "__main__":
    try:
        main()
    except EyelibError as error:
        raise SystemExit(f"benchmarks: {error}") from None
