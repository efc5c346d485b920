"""A recorded run under `results/`: the folds that have been run, in one table, without weights."""

import gzip
import math
from collections import defaultdict
from pathlib import Path
from statistics import fmean
from typing import Any

import pandas as pd

from eyelib.metrics import labels_and_chances, score, score_grades
from eyelib.resampling import BOX_MEASURES, Outcomes, observed
from eyelib.runs import (
    FORMAT_VERSION,
    HISTORY,
    PREDICTIONS,
    RECORD,
    Run,
    load_run,
    rows_of_fold,
    write_record,
    write_table,
)
from eyelib.storage import write_bytes

BOXES = "boxes.csv.gz"
DIGITS = 5  # of a probability: enough for any score, and a third of the size


def recorded_seeds(folder: Path) -> dict[int, dict[int, Run]]:
    """By seed and then by fold, all that `folder` holds, each as a run of its own."""
    if not (folder / RECORD).exists():
        return {}
    run, seeds = load_run(folder), defaultdict[int, dict[int, Run]](dict)
    for record in run.record.get("folds", [run.record]):
        history, predictions = (
            rows_of_fold(record, table).drop(columns="seed", errors="ignore").reset_index(drop=True)
            for table in (run.history, run.predictions)
        )
        own = Run(folder, record, history.filter(regex="^(?!fold$)"), predictions)
        seeds[record["settings"]["seed"]][record["settings"]["fold"]] = own
    return dict(seeds)


def recorded_folds(folder: Path, seed: int | None = None) -> dict[int, Run]:
    """Each fold of one `seed`, by default the first. An empty folder holds none."""
    seeds = recorded_seeds(folder)
    return seeds.get(min(seeds, default=0) if seed is None else seed, {})


def recorded_outcomes(folder: Path, seed: int | None = None) -> Outcomes:
    """One seed's out-of-fold predictions in `folder`, and its boxes if it has any."""
    folds = list(recorded_folds(folder, seed).values())
    predictions = pd.concat([run.predictions for run in folds], ignore_index=True)
    if not (folder / BOXES).exists():
        return Outcomes(predictions)
    boxes = rows_of_fold(folds[0].record, pd.read_csv(folder / BOXES, dtype={"id": str}))
    return Outcomes(predictions, boxes[boxes["id"].isin(predictions["id"])])


def add_fold(folder: Path, run: Run, boxes: pd.DataFrame | None = None) -> None:
    """Add a finished fold. `run.json` goes last, and readers trust only the folds that it lists."""
    before, seed = recorded_seeds(folder), run.record["settings"]["seed"]
    runs = {(own, fold): one for own, folds in before.items() for fold, one in folds.items()}
    runs = dict(sorted((runs | {(seed, run.record["settings"]["fold"]): run}).items()))
    predictions = pd.concat(
        [one.predictions.assign(seed=own) for (own, _), one in runs.items()], ignore_index=True
    )
    graded = run.record["input"]["graded"]
    predictions = predictions.assign(**_compact(predictions.filter(regex="^p_"), graded))
    folder.mkdir(parents=True, exist_ok=True)
    if boxes is not None:
        kept = [(own, recorded_outcomes(folder, own).boxes) for own in before] + [(seed, boxes)]
        boxes = pd.concat(table.assign(seed=own) for own, table in kept if table is not None)
        text = boxes.to_csv(index=False, lineterminator="\n")
        write_bytes(folder / BOXES, gzip.compress(text.encode(), mtime=0))
    write_table(folder / PREDICTIONS, predictions)
    histories = [one.history.assign(fold=fold, seed=own) for (own, fold), one in runs.items()]
    write_table(folder / HISTORY, pd.concat(histories).round(6))
    write_record(folder, _summary([one.record for one in runs.values()], predictions, boxes))


def _compact(probs: pd.DataFrame, graded: bool) -> pd.DataFrame:
    """Fewer digits, except in rows where the likeliest class would then tie with another.

    Grades' probabilities are added up, so a row also stays whole if rounding would drown one.
    """
    short = probs.map(_shortened)
    tied = short.eq(short.max(axis=1), axis=0).sum(axis=1) > 1
    return short.mask(tied | (graded & (probs.min(axis=1) < 10**-DIGITS)), probs, axis=0)


def _shortened(prob: float) -> float:
    """Keep the digits of its distance from 0 or 1, or very sure answers would tie in an AUC."""
    distance = min(prob, 1 - prob)
    return round(prob, DIGITS - 1 - math.floor(math.log10(distance))) if distance > 0 else prob


def _summary(
    records: list[dict[str, Any]], predictions: pd.DataFrame, boxes: pd.DataFrame | None
) -> dict[str, Any]:
    first = records[0]
    labels, probs = labels_and_chances(predictions)
    scorer = score_grades if "referable_auc" in first["metrics"]["test"] else score
    test = {"images": len(labels), **scorer(labels, probs)}
    if boxes is not None:
        seeds = [Outcomes(own, boxes[boxes["seed"] == n]) for n, own in predictions.groupby("seed")]
        test |= {name: fmean(observed(one, name) for one in seeds) for name in BOX_MEASURES}
    validation = pd.DataFrame([record["metrics"]["validation"] for record in records], dtype=float)
    return {
        "format_version": FORMAT_VERSION,
        "status": "finished",
        **{name: first[name] for name in ("method", "passed", "code", "input")},
        "settings": {name: value for name, value in first["settings"].items() if name != "fold"},
        "data": {name: first["data"][name] for name in ("name", "fingerprint", "classes")},
        "seconds": round(sum(record["seconds"] for record in records), 1),
        "metrics": {"validation": validation.mean().to_dict(), "test": test},
        "folds": records,
    }
