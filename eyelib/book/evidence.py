"""Show what the recorded studies found, and say plainly which have not been run."""

from pathlib import Path

import pandas as pd
from pandas.io.formats.style import Styler

from eyelib import plots
from eyelib.book.chapter import TITLES, as_path, refuse_unknown_parameters
from eyelib.book.project import results_folder
from eyelib.errors import EyelibError
from eyelib.recorded import recorded_folds
from eyelib.reproduction.listing import folds_left, listing
from eyelib.reproduction.studies import STUDIES
from eyelib.reproduction.tables import contrast_rows, score_rows


def start_report(results: object) -> Path:
    """Check chapter 15's parameter, print how much of each study is there, and return it."""
    refuse_unknown_parameters(["results"])
    folder = results_folder() if results is None else Path(as_path("results", results)).expanduser()
    if not any(folder.glob("*/*/run.json")):
        raise EyelibError(f"{folder} holds no recorded run. Name the folder called `results`.")
    plots.use_style()
    print(listing(folder, questions=False))
    return folder


def show_study(name: str, results: Path | None = None) -> pd.DataFrame | None:
    """Draw a study's finished contrasts, and return its finished variants' scores."""
    study, results = STUDIES[name], results or results_folder()
    if waiting := [key.split("/")[1] for key, left in folds_left(results, name).items() if left]:
        print(f"Not run on all five folds: {', '.join(waiting)}.\nRun: eyelib reproduce {name}")
    scores = score_rows(results, name, study.measures[0])
    if scores.empty:
        return None
    data = recorded_folds(results / name / scores.index[0])[0].record["data"]
    title = f"Recorded on {TITLES[study.dataset]}, {sum(data['images'].values()):,} out of fold"
    gaps = {f"gain in {m}": contrast_rows(results, name, m) for m in study.measures}
    if len(next(iter(gaps.values()))):
        plots.gaps(gaps, title)
    return scores.rename_axis(columns=f"{study.measures[0]}. {title}")


def in_words(table: pd.DataFrame) -> Styler:
    """A table of sentences, set flush left and shown whole."""
    cells = {"selector": "th, td", "props": "text-align: left; vertical-align: top"}
    return table.style.hide().format(escape="html").set_table_styles([cells]).set_uuid("words")  # type: ignore[list-item]
