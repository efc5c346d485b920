"""Show what the recorded studies found, and say plainly which have not been run."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from pandas.io.formats.style import Styler

from eyelib import plots
from eyelib.book.banner import TITLES
from eyelib.book.parameters import as_path, read_parameters
from eyelib.book.project import results_folder
from eyelib.errors import EyelibError
from eyelib.recorded import recorded_folds
from eyelib.reproduction.listing import folds_left, listing, variants_of
from eyelib.reproduction.studies import STUDIES, WHOLE
from eyelib.reproduction.tables import contrast_rows, finished, score_rows
from eyelib.resampling import Outcomes, interval, observed
from eyelib.runs import load_run


def chosen_results(results: object) -> Path:
    """The folder that a chapter's parameter `results` names. None is the book's own."""
    folder = results_folder() if results is None else Path(as_path("results", results)).expanduser()
    if not any(folder.glob("*/*/run.json")):
        raise EyelibError(f"{folder} holds no recorded run. Name the folder called `results`.")
    return folder


def start_report(namespace: dict[str, Any]) -> Path:
    """The results that chapter 15's `globals()` name. It prints how much of each study is there."""
    folder = chosen_results(read_parameters(namespace, ["results"])["results"])
    sizes = {load_run(at.parent).record["settings"]["size"] for at in folder.glob("*/*/run.json")}
    if "smoke" in sizes:
        raise EyelibError(f"{folder} holds `smoke` runs, whose scores mean nothing. Remove them.")
    if "paper" in sizes:
        print("Some runs are at the size `paper`. The notes on how ours differs describe `full`.\n")
    plots.use_style()
    print(listing(folder, questions=False))
    return folder


def show_study(name: str, results: object = None) -> pd.DataFrame | None:
    """Draw a study's finished contrasts, and return its finished variants' scores."""
    study, folder = STUDIES[name], chosen_results(results)
    left = folds_left(folder, name)
    if waiting := [run.removeprefix(f"{name}/") for run, folds in left.items() if folds]:
        print(f"Not recorded: {', '.join(waiting)}.\nRun: eyelib reproduce {name}")
    scores = score_rows(folder, name, study.measures[0])
    own = scores.index.intersection(list(study.variants))
    if own.empty:
        return None
    data = recorded_folds(folder / name / own[0])[0].record["data"]
    unit = "eyes" if study.two_views else "images"
    title = f"Recorded on {TITLES[study.dataset]}, all {sum(data['images'].values()):,} {unit}"
    gaps = {f"gain in {m}": contrast_rows(folder, name, m) for m in study.measures}
    if len(next(iter(gaps.values()))):
        plots.gaps(gaps, title)
    # Adding 0 turns a negative zero into a plain one.
    return (scores.round(3) + 0).rename_axis(columns=f"{study.measures[0]}. {title}")


def rival_costs(results: object = None, study: str = "baselines") -> pd.DataFrame:
    """For each recorded model of a study: its size, how much of it trains, and its rate."""
    folder, rows = chosen_results(results), {}
    for name in variants_of([study]):
        if run := recorded_folds(folder / name).get(0):
            counts = run.record["parameters"]
            rows[name.removeprefix(f"{study}/")] = {
                "million weights": f"{counts['total'] / 1e6:.1f}",
                "million that train": f"{counts['trained'] / 1e6:.2f}",
                "learning rate": f"{run.record['settings']['learning_rate']:g}",
            }
    return pd.DataFrame(rows).T.rename_axis(columns="Recorded")


def show_mixes() -> None:
    """Each fold's two mixing weights, as Adam learnt them and as the swarm set them."""
    setters = {"m3_fewer_eyes": ("Adam (M3)", "o"), "m4": ("the swarm (M4)", "^")}
    axes = plots.panels("Recorded on five folds", 2, height=4.2)
    for ax, study in zip(axes, ("deepdrid", "lesions"), strict=True):
        for variant, (label, marker) in setters.items():
            runs = recorded_folds(results_folder() / study / variant).values()
            mixes = pd.DataFrame([run.record["mix"] for run in runs])
            ax.plot("macula", "cnn", marker, data=mixes, label=label, alpha=0.8, clip_on=False)
        eyes = sum(len(run.predictions) for run in runs)
        ax.set(title=f"{TITLES[STUDIES[study].dataset]}, {eyes} eyes", xlim=(0, 1), ylim=(0, 1))
        ax.set(xlabel="the macula's weight", ylabel="the CNN's weight")
    ax.figure.legend(handles=ax.lines, loc="outside upper right", ncols=2, frameon=False)


def show_privacy_curve(results: object = None) -> None:
    """Out-of-fold scores against the epsilon that was spent, beside the paper's method."""
    folder, rows = chosen_results(results), {}
    for name in [*(f"privacy/{variant}" for variant in STUDIES["privacy"].variants), WHOLE]:
        if models := finished(folder, name):
            runs = recorded_folds(folder / name).values()
            spent = max(run.record.get("privacy", {}).get("epsilon", np.inf) for run in runs)
            rows[spent] = {m: interval(models, m) for m in STUDIES["privacy"].measures}
            answers = models[0].predictions
    if len(rows) < 2:
        print("This study lacks folds. Run: eyelib reproduce privacy")
        return
    title = f"Recorded on OCTDL, {len(answers):,} images out of fold, with 95% intervals"
    guess = Outcomes(answers.assign(predicted=answers["label"].mode()[0]))
    for ax, measure in zip(plots.panels(title, 2), STUDIES["privacy"].measures, strict=True):
        table = pd.DataFrame({spent: row[measure] for spent, row in rows.items()}).T
        curve = table.drop(index=np.inf, errors="ignore")
        ax.plot(curve["mean"], "o-", label="private, heads alone")
        ax.fill_between(curve.index, curve["low"], curve["high"], alpha=0.2)
        for whole in table["mean"][table.index == np.inf]:
            ax.axhline(whole, color="C1", linestyle="--", label="the whole method, unprotected")
        ax.axhline(observed(guess, measure), color="0.3", ls=":", label="the commonest class")
        ax.set(xscale="log", xlabel="epsilon spent", ylabel=measure, ylim=(0, 1))
        ax.xaxis.set_major_formatter("{x:g}")
    ax.figure.legend(handles=ax.lines, loc="outside upper center", ncols=3, frameon=False)


def in_words(table: pd.DataFrame) -> Styler:
    """A table of sentences, set flush left and shown whole."""
    look = "text-align: left; vertical-align: top; padding: 0.3em 0.35em; font-size: 0.85em"
    cells = {"selector": "th, td", "props": f"{look}; border-bottom: 1px solid #8885"}
    return table.style.hide().format(escape="html").set_table_styles([cells]).set_uuid("words")
