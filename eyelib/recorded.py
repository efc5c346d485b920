"""A recorded run under `results/`: the folds that have been run, in one table, without weights."""

import gzip
import math
from pathlib import Path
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
    write_record,
    write_table,
)
from eyelib.storage import write_bytes

BOXES = "boxes.csv.gz"
DIGITS = 5  # of a probability: enough for any score, and a third of the size


def recorded_folds(folder: Path) -> dict[int, Run]:
    """Each fold that `folder` holds, as a run of its own. An empty folder holds none."""
    if not (folder / RECORD).exists():
        return {}
    run, folds = load_run(folder), {}
    for record in run.record.get("folds", [run.record]):
        fold = record["settings"]["fold"]
        history, predictions = (
            (table[table["fold"] == fold] if "fold" in table else table).reset_index(drop=True)
            for table in (run.history, run.predictions)
        )
        folds[fold] = Run(folder, record, history.filter(regex="^(?!fold$)"), predictions)
    return folds


def recorded_outcomes(folder: Path) -> Outcomes:
    """The out-of-fold predictions in `folder`, and its boxes if it has any."""
    tables = [run.predictions for run in recorded_folds(folder).values()]
    predictions = pd.concat(tables, ignore_index=True)
    if not (folder / BOXES).exists():
        return Outcomes(predictions)
    boxes = pd.read_csv(folder / BOXES, dtype={"id": str})
    return Outcomes(predictions, boxes[boxes["id"].isin(predictions["id"])])


def add_fold(folder: Path, run: Run, boxes: pd.DataFrame | None = None) -> None:
    """Add a finished fold. `run.json` goes last, and readers trust only the folds that it lists."""
    before = recorded_folds(folder)
    folds = dict(sorted((before | {run.record["settings"]["fold"]: run}).items()))
    predictions = pd.concat([one.predictions for one in folds.values()], ignore_index=True)
    predictions = predictions.assign(**_compact(predictions.filter(regex="^p_")))
    folder.mkdir(parents=True, exist_ok=True)
    if boxes is not None:
        boxes = pd.concat([recorded_outcomes(folder).boxes if before else None, boxes])
        text = boxes.to_csv(index=False, lineterminator="\n")
        write_bytes(folder / BOXES, gzip.compress(text.encode(), mtime=0))
    write_table(folder / PREDICTIONS, predictions)
    histories = [one.history.assign(fold=fold) for fold, one in folds.items()]
    write_table(folder / HISTORY, pd.concat(histories).round(6))
    write_record(folder, _summary([one.record for one in folds.values()], predictions, boxes))


def _compact(probs: pd.DataFrame) -> pd.DataFrame:
    """Fewer digits, except in rows where the likeliest class would then tie with another."""
    short = probs.map(_shortened)
    tied = short.eq(short.max(axis=1), axis=0).sum(axis=1) > 1
    return short.mask(tied, probs, axis=0)


def _shortened(prob: float) -> float:
    """Keep the digits of its distance from 0 or 1, or very sure answers would tie in an AUC."""
    distance = min(prob, 1 - prob)
    return round(prob, DIGITS - 1 - math.floor(math.log10(distance))) if distance > 0 else prob


def _summary(
    records: list[dict[str, Any]], predictions: pd.DataFrame, boxes: pd.DataFrame | None
) -> dict[str, Any]:
    first = records[0]
    labels, probs = labels_and_chances(predictions)
    scorer = score_grades if first["method"] == "two_view" else score
    test = {"images": len(labels), **scorer(labels, probs)}
    if boxes is not None:
        test |= {name: observed(Outcomes(predictions, boxes), name) for name in BOX_MEASURES}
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
