"""Show what the recorded studies found, and say plainly which have not been run."""

from pathlib import Path

import pandas as pd
from pandas.io.formats.style import Styler

from eyelib import plots
from eyelib.book.banner import TITLES
from eyelib.book.chapter import as_path, refuse_unknown_parameters
from eyelib.book.project import results_folder
from eyelib.errors import EyelibError
from eyelib.recorded import recorded_folds
from eyelib.reproduction.listing import folds_left, listing
from eyelib.reproduction.studies import STUDIES
from eyelib.reproduction.tables import contrast_rows, score_rows
from eyelib.runs import load_run


def chosen_results(results: object) -> Path:
    """The folder that a chapter's parameter `results` names. None is the book's own."""
    folder = results_folder() if results is None else Path(as_path("results", results)).expanduser()
    if not any(folder.glob("*/*/run.json")):
        raise EyelibError(f"{folder} holds no recorded run. Name the folder called `results`.")
    return folder


def start_report(results: object) -> Path:
    """Check chapter 15's parameter, print how much of each study is there, and return it."""
    refuse_unknown_parameters(["results"])
    folder = chosen_results(results)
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
    if waiting := sum(map(bool, left.values())):
        print(f"{waiting} of its {len(left)} variants lack folds. Run: eyelib reproduce {name}")
    scores = score_rows(folder, name, study.measures[0])
    if scores.empty:
        return None
    data = recorded_folds(folder / name / scores.index[0])[0].record["data"]
    title = f"Recorded on {TITLES[study.dataset]}, {sum(data['images'].values()):,} out of fold"
    gaps = {f"gain in {m}": contrast_rows(folder, name, m) for m in study.measures}
    if len(next(iter(gaps.values()))):
        plots.gaps(gaps, title)
    return scores.rename_axis(columns=f"{study.measures[0]}. {title}")


def in_words(table: pd.DataFrame) -> Styler:
    """A table of sentences, set flush left and shown whole."""
    look = "text-align: left; vertical-align: top; padding: 0.3em 0.5em; font-size: 0.85em"
    cells = {"selector": "th, td", "props": f"{look}; border-bottom: 1px solid #8885"}
    return table.style.hide().format(escape="html").set_table_styles([cells]).set_uuid("words")
