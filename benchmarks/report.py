"""The recorded benchmarks as Markdown tables, for the terminal and for the manual."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from statistics import mean

from benchmarks.harness import Result

RACES = {
    "epoch": ("A training epoch", 1.3),
    "target": ("Time to an OCTDL macro-F1 of 0.80", 10),
    "grading": ("Time to a DeepDRiD kappa of 0.78", 10),
    "predict": ("Predicting for 1,000 full-size photographs", 2),
    "teacher": ("Twenty rounds with the teacher, from slices", 8),
    "swarm": ("A PSO search after the first, against calling the whole model", 100),
}
SLICE_ERROR = 0.05
Row = Sequence[object]


def fill(page: str, record: Result) -> str:
    """`page`, with each table put between its `<!-- name -->` and the next `<!-- end -->`."""
    for name, table in tables(record).items():
        start = f"<!-- {name} -->"
        page = re.sub(
            f"{start}.*?<!-- end -->", f"{start}\n\n{table}\n\n<!-- end -->", page, flags=re.S
        )
    return page


def tables(record: Result) -> dict[str, str]:
    """Each table that `record` has numbers for, by name."""
    found = {}
    for device in ("cpu", "cuda"):
        if timings := record.get(device):
            machines = {f"{one['hardware']}, {one['precision']}" for one in timings.values()}
            races = ["Work", "eyelib", "Plain", "Ratio", "Target", "Peak GB, eyelib / plain"]
            found[device] = "\n\n".join(
                [
                    f"Measured on {'; '.join(sorted(machines))}.",
                    _table(races, _races(timings)),
                    _table(["Measure", "Result", "Target"], _limits(timings)),
                ]
            )
    scores = record.get("scores", {})
    if curves := list(_curves(record.get("cpu", {}))):
        found["curves"] = _table(["Data", "Side", "Seed", "Each validation score", "Time"], curves)
    header = ["Validation score", "Approximation", "Seeds 0, 1 and 2", "Mean", "Mean AUC"]
    if effects := list(_approximations(scores)):
        found["approximations"] = _table(header, effects)
    return found | (_checks(scores["checks"]) if "checks" in scores else {})


def _checks(checks: Result) -> dict[str, str]:
    copies, crops, pages = checks["copies"], checks["crops"], checks["pages"]
    sets = copies.values()
    found = [[name, *(f"{own['found'][name]:.0%}" for own in sets)] for name in [*sets][0]["found"]]
    found.append(["**False joins**, in all these searches", *(own["false"] for own in sets)])
    header = ["The copy was", *(f"{name} ({own['images']:,})" for name, own in copies.items())]
    on_pages = (
        f"One scan from each of OCTDL's {pages['scans']} groups, printed on each of "
        f"{pages['layouts']} report pages, gave {pages['false']} joins in all."
    )
    lost = [[name, *(f"{own[name]:.1%}" for own in crops.values())] for name in crops["IDRiD"]]
    faults = {"swapped": "Swapped", "different eyes": "Different eyes"}
    faults |= {"same picture": "Same field", "nothing": "Nothing"}
    kinds = {"oct": "OCT", "fundus": "Fundus", "other": "Other"}
    return {
        "copies": f"{_table(header, found)}\n\n{on_pages}",
        "recorded": _recorded_folds(checks["recorded"]),
        "crops": _table(["Framing", *crops], lost),
        "views": _counts("DeepDRiD's pairs", faults, checks["views"]),
        "kinds": _counts("Images", kinds, checks["kinds"]),
    }


def _recorded_folds(sets: Result) -> str:
    titles = {
        "new": "Pairs that the recorded runs' groups didn't link",
        "crossing": "Those that crossed their folds",
        "moved": "Images that have changed folds",
        "left_out": "Images in the groups that crossed",
    }
    rows = [[title, *(own[key] for own in sets.values())] for key, title in titles.items()]
    for key, title in {"accuracy": "accuracy", "macro_f1": "macro-F1"}.items():
        both = (_listed(own[key]) for own in sets.values())
        rows.append([f"The README's test {title}, with and without those images", *both])
    return _table(["", *sets], rows)


def _counts(title: str, headers: dict[str, str], rows: Result) -> str:
    counts = ([name, *(f"{own.get(key, 0):,}" for key in headers)] for name, own in rows.items())
    return _table([title, *headers.values()], counts)


def _races(timings: Result) -> Iterator[Row]:
    for name, (work, wanted) in RACES.items():
        if name in timings:
            sides = [timings[name][side] for side in ("eyelib", "plain")]
            ours, plain = (side["seconds"] or math.inf for side in sides)
            if math.isinf(plain):  # it was stopped short of the target
                spent = sides[1]["spent"]
                verdict = f"{wanted}×: {'met' if spent / ours >= wanted else 'not shown'}"
                over = f"over {_duration(spent)}", f"over {_times(spent / ours)}"
                yield work, _duration(ours), *over, verdict, ""
                continue
            memory = " / ".join(f"{s['peak_mb'] / 1000:.1f}" for s in sides if "peak_mb" in s)
            verdict = _verdict(f"{wanted}×", plain / ours >= wanted)
            if name == "teacher" and abs(plain / ours / wanted - 1) < SLICE_ERROR:
                verdict = f"{wanted}×: too close to call"
            yield work, _duration(ours), _duration(plain), _times(plain / ours), verdict, memory


def _limits(timings: Result) -> Iterator[Row]:
    if epoch := timings.get("epoch"):
        shares = f"{epoch['eyelib']['share']:.1%} / {epoch['plain']['share']:.1%}"
        rate = f"{epoch['matrix_gflops']:,.0f} GFLOP/s"
        yield f"An epoch's share of the matrix rate ({rate}), eyelib / plain", shares, ""
    if swarm := timings.get("swarm"):
        ratio = swarm["plain"]["seconds"] / swarm["eyelib"]["first_seconds"]
        yield "A run's first PSO search, with a cold cache", f"{_times(ratio)} as fast as plain", ""
    if ways := timings.get("federation"):
        extra = ways["federated"]["seconds"] / ways["pooled"]["seconds"] - 1
        yield "Federation's overhead, 5 sites", f"{extra:.1%}", _verdict("under 5%", extra < 0.05)
    if growth := timings.get("growth"):
        for what, key, most in [("time", "seconds", 12), ("peak memory", "peak_mb", 1.5)]:
            ratio = growth["tenfold"][key] / growth["once"][key]
            work = f"{growth['tenfold']['images']:,} images against a tenth of that: {what}"
            yield work, f"{ratio:.2f}×", _verdict(f"at most {most}×", ratio <= most)
    if startup := timings.get("startup"):
        for line, key in [("import eyelib", "import"), ("eyelib --help", "help")]:
            yield f"`{line}`", _duration(startup[key]), _verdict("under 0.5 s", startup[key] < 0.5)
    if predict := timings.get("predict"):
        yield "`eyelib predict` for one scan, from a cold start", _duration(predict["one"]), ""
    if book := timings.get("book"):
        seconds, gigabytes = book["seconds"], book["peak_mb"] / 1000
        yield "The `quick` book, cold", _duration(seconds), _verdict("under 15 min", seconds < 900)
        yield "Its peak memory", f"{gigabytes:.1f} GB", _verdict("under 4 GB", gigabytes < 4)


def _curves(timings: Result) -> Iterator[Row]:
    """Every timed run towards a target score."""
    for name, data in {"target": "OCTDL", "grading": "DeepDRiD"}.items():
        for side in ("eyelib", "plain") if name in timings else ():
            for seed, run in enumerate(timings[name][side]["seeds"]):
                yield (
                    data,
                    side,
                    seed,
                    _listed(run["scores"]),
                    _duration(run["seconds"] or math.inf),
                )


def _approximations(scores: Result) -> Iterator[Row]:
    for data, key, title in [
        ("octdl", "macro_f1", "OCTDL macro-F1"),
        ("deepdrid", "kappa", "DeepDRiD kappa"),
    ]:
        for variant, runs in scores.get(data, {}).get("runs", {}).items():
            seeds, auc = [run[key] for run in runs], mean(run["auc"] for run in runs)
            yield title, variant, _listed(seeds), f"{mean(seeds):.3f}", f"{auc:.3f}"


def _listed(scores: Iterable[float]) -> str:
    return ", ".join(f"{score:.3f}" for score in scores)


def _verdict(target: str, met: bool) -> str:
    return f"{target}: {'met' if met else '**missed**'}"


def _times(ratio: float) -> str:
    return f"{ratio:.{2 if ratio < 10 else 0}f}×"


def _duration(seconds: float) -> str:
    if math.isinf(seconds):
        return "never"
    if seconds < 120:
        return f"{seconds:.{2 if seconds < 10 else 0}f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def _table(header: Row, rows: Iterable[Row]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)
