"""A study's scores and contrasts, from the out-of-fold predictions of its finished variants."""

from pathlib import Path

import pandas as pd

from eyelib.errors import EyelibError
from eyelib.fold_tests import by_fold, mcnemar, t_interval, wilcoxon
from eyelib.recorded import recorded_folds, recorded_outcomes, recorded_seeds
from eyelib.reproduction.listing import variants_of
from eyelib.reproduction.studies import ALL_FOLDS, STUDIES, Side, runs_of
from eyelib.resampling import BOX_MEASURES, Outcomes, difference, interval


def finished(results: Path, side: Side) -> list[Outcomes]:
    """One side of a contrast, or none until each has five folds. A seed is a model."""
    models = []
    for name in [side] if isinstance(side, str) else side:
        folders = [results / part for part in name.split("+")]
        seeds = [
            [seed for seed, folds in recorded_seeds(folder).items() if tuple(folds) == ALL_FOLDS]
            for folder in folders
        ]
        if not all(seeds):
            return []
        for own in zip(*seeds, strict=False):
            models.append(_averaged(list(map(recorded_outcomes, folders, own))))
    return models


def score_rows(results: Path, study: str, measure: str) -> pd.DataFrame:
    """Each finished run's `mean`, `low`, `high` and `late_gain`, with other studies' rivals."""
    rows = {}
    for run in variants_of([study]):
        if models := finished(results, run):
            gain = {"late gain": late_gain(results / run)}
            rows[run.removeprefix(f"{study}/")] = interval(models, measure) | gain
    return pd.DataFrame.from_dict(rows, "index", columns=["mean", "low", "high", "late gain"])


def late_gain(folder: Path) -> float:
    """What validation accuracy, if it was tracked, gained in the last quarter of the rounds."""
    histories = (run.history for run in recorded_folds(folder).values())
    curves = [own.reindex(columns=["validation_accuracy"]).iloc[:, 0] for own in histories]
    return sum(c.iloc[-1] - c.iloc[max(0, len(c) * 3 // 4 - 1)] for c in curves) / len(curves)


def contrast(results: Path, study: str, name: str, measure: str) -> dict[str, float] | None:
    """A paired difference, corrected for all of the study's contrasts. None if unfinished."""
    planned = STUDIES[study]
    first, second = (finished(results, side) for side in planned.contrasts[name])
    if not (first and second):
        return None
    _refuse_unlike(results, [run for side in planned.contrasts[name] for run in runs_of(side)])
    return difference(first, second, measure, len(planned.contrasts))


def contrast_rows(results: Path, study: str, measure: str) -> pd.DataFrame:
    """`contrast`, for each of a study's that is finished."""
    rows = {name: contrast(results, study, name, measure) for name in STUDIES[study].contrasts}
    found = {name: row for name, row in rows.items() if row}
    return pd.DataFrame.from_dict(found, "index", columns=["mean", "low", "high"])


def usual_tests(first: Outcomes, second: Outcomes, measure: str) -> dict[str, float]:
    """The t-interval of the folds' differences, and two p-values, all uncorrected."""
    gaps = by_fold(first, measure) - by_fold(second, measure)
    ends = {f"t-interval, {end}": t_interval(gaps)[end] for end in ("low", "high")}
    of_labels = float("nan") if measure in BOX_MEASURES else mcnemar(first, second)["p"]
    return ends | {"Wilcoxon's p": wilcoxon(gaps), "McNemar's p": of_labels}


def usual_test_rows(results: Path) -> pd.DataFrame:
    """`usual_tests`, for each finished contrast of two models, by its study's first measure."""
    rows = {}
    for name, study in STUDIES.items():
        for title, sides in study.contrasts.items():
            first, second = (finished(results, side) for side in sides)
            # A split by image has other folds, so its folds can't be paired.
            if name != "split" and len(first) == len(second) == 1:
                measure = study.measures[0]
                rows[f"{name}: {title}, {measure}"] = usual_tests(first[0], second[0], measure)
    return pd.DataFrame(rows).T


def _refuse_unlike(results: Path, runs: list[str]) -> None:
    records = [recorded_folds(results / run)[0].record for run in runs]
    if len({(one["data"]["fingerprint"], one["settings"]["size"]) for one in records}) > 1:
        raise EyelibError(
            f"In {results}, {' and '.join(runs)} differ in their data or their size, so they can't "
            "be compared. Record them all with one `eyelib reproduce --into NEW_FOLDER`."
        )


def _averaged(models: list[Outcomes]) -> Outcomes:
    if len(models) == 1:
        return models[0]
    tables = [model.predictions.set_index("id") for model in models]
    probs = pd.concat(table.filter(regex="^p_") for table in tables).groupby("id").mean()
    answers = probs.idxmax(axis=1).str.removeprefix("p_")
    return Outcomes(tables[0].assign(**probs, predicted=answers).reset_index())
