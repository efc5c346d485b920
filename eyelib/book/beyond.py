"""Chapter 16's recorded evidence: each step's gain and cost, and score against time."""

from pathlib import Path

import pandas as pd

from eyelib import plots
from eyelib.book.banner import TITLES
from eyelib.book.project import results_folder
from eyelib.recorded import recorded_seeds
from eyelib.reproduction.steps import LADDERS
from eyelib.reproduction.studies import STEPS, STUDIES, TIMES
from eyelib.reproduction.tables import finished
from eyelib.resampling import observed

MEASURES = {"octdl": "macro_f1", "deepdrid": "kappa", "idrid": "ap50"}
WORDS = {"macro_f1": "macro-F1", "kappa": "kappa", "ap50": "AP50", "accuracy": "accuracy"}
TUNED = "tune it"  # the last step, which is the recorded run itself
NAMED = ("improved", "federated", "m3", "swin", "dinov2", "resnet", "vit_base", "heads_only")


def validation_scores(name: str) -> pd.DataFrame:
    """A recorded run's validation scores, with a row for each `seed` and `fold`."""
    scores = {
        (seed, fold): run.record["metrics"]["validation"]
        for seed, folds in recorded_seeds(results_folder() / name).items()
        for fold, run in folds.items()
    }
    return pd.DataFrame(scores, dtype=float).T.rename_axis(["seed", "fold"])


def step_table(data: str, *names: str) -> pd.DataFrame:
    """The score, gain and cost of the named steps, or of all. A gain is on the last kept step."""
    measure, steps = MEASURES[data], pd.read_csv(results_folder() / STEPS).query("data == @data")
    scores = {name: own.set_index("fold")[measure] for name, own in steps.groupby("step")}
    tuned = validation_scores(f"{data}/improved").groupby("fold").mean()
    seconds, accuracy = (steps.groupby("step")[name].mean() for name in ("seconds", "accuracy"))
    scores[TUNED], accuracy[TUNED] = tuned[measure], tuned["accuracy"].mean()
    seconds[TUNED] = _times(results_folder())[f"{data}/improved"]
    rows: dict[str, dict[str, object]] = {}
    before: pd.Series | None = None
    for name, kept in [*((step.name, step.kept) for step in LADDERS[data]), (TUNED, True)]:
        gain = None if before is None else (scores[name] - before).mean()  # on the folds of both
        rows[name] = {
            WORDS[measure]: f"{scores[name].mean():.3f}",
            "gain": "" if gain is None else f"{gain:+.3f}",
            "accuracy": f"{accuracy[name]:.3f}",
            "seconds": f"{seconds[name]:.0f}",
            "folds": len(scores[name]),
            "kept": "yes" if kept else "no",
        }
        before = scores[name] if kept else before
    table = pd.DataFrame(rows).T.rename_axis(columns=f"Recorded on {TITLES[data]}, validation")
    return table.loc[list(names or rows)]


def show_score_against_time() -> None:
    """Each run that has five folds: its out-of-fold score against one fold's processor time."""
    results = results_folder()
    axes = plots.panels("Recorded: each dot is a model's five test folds", rows=3, height=8)
    by_data = dict(zip(MEASURES, axes, strict=True))
    for name, seconds in _times(results).items():
        study, variant = str(name).split("/")
        data = STUDIES[study].dataset
        if data not in by_data or study == "split" or not (models := finished(results, str(name))):
            continue
        score = sum(observed(model, MEASURES[data]) for model in models) / len(models)
        rival = study == "baselines" and variant not in ("proposed", "untaught")
        kind = "improved recipe" if variant == "improved" else "baseline" if rival else "a paper's"
        look = {"improved recipe": "*C3", "baseline": "sC2", "a paper's": "oC0"}[kind]
        ax, size = by_data[data], 14 if variant == "improved" else 5
        ax.plot(seconds / 60, score, look, markersize=size, alpha=0.8, label=kind)
        if variant in NAMED and study != "crops":
            place = {"xytext": (6, 3), "textcoords": "offset points", "fontsize": 8}
            ax.annotate(variant.replace("_", " "), (seconds / 60, score), **place)  # type: ignore[arg-type]
    for data, ax in by_data.items():
        ax.set(xscale="log", ylabel=f"{TITLES[data].split()[0]} {WORDS[MEASURES[data]]}")
        ax.margins(0.12)
        ax.xaxis.set_major_formatter("{x:g}")
    ends = [end for ax in axes for end in ax.get_xlim()]
    for ax in axes:
        ax.set_xlim(min(ends), max(ends))
    axes[-1].set_xlabel("minutes of one processor core, for one fold")
    handles = {line.get_label(): line for line in axes[0].lines}
    axes[0].figure.legend(handles=list(handles.values()), loc="outside upper center", ncols=3)


def _times(results: Path) -> pd.Series:
    return pd.read_csv(results / TIMES, index_col="run")["seconds"]
