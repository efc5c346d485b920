"""Rank the runs of a sweep by a validation score."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from eyelib.commands.cautions import no_better_than_commonest
from eyelib.errors import EyelibError, bullet_list, suggest
from eyelib.runs import RECORD, Run, Unfinished, load_run
from eyelib.storage import digest, run_folder_of

SHOWN = ("accuracy", "macro_f1", "auc", "kappa", "ap50")
OF_THE_SPLIT = ("fold", "split_seed", "split_by", "holdout_site")


def compare(
    folders: Sequence[str | Path], by: str | None = None, test: bool = False
) -> tuple[pd.DataFrame, list[str]]:
    """The finished runs, best first, with what differs between them; and the unfinished ones."""
    runs, unfinished = {}, []
    for folder in dict.fromkeys(run_folder_of(name) for name in folders):
        if folder.is_file():  # `runs/*` also finds notebooks and tables
            continue
        if not folder.is_dir():
            raise EyelibError(f"There is no folder {folder}. Name the runs' `out` folders.")
        if not (folder / RECORD).exists():
            unfinished.append(f"{folder}: it holds no run")
            continue
        try:
            runs[folder.as_posix()] = load_run(folder)
        except Unfinished:
            unfinished.append(f"{folder}: run its command again to resume")
    if unscored := [name for name, run in runs.items() if not run.record["metrics"]]:
        raise EyelibError(f"{unscored[0]} is a private deployment, with no scores. Leave it out.")
    if not runs:
        raise EyelibError(f"None of these runs is finished.{bullet_list(unfinished)}")
    _refuse_unlike(runs)
    scores = _scores(runs, "validation")
    by = by or ("kappa" if "kappa" in scores else "macro_f1")
    if by not in (choices := [name for name in scores if name in SHOWN]):
        raise EyelibError(f"`--by` can't be '{by}'. {suggest(by, choices)}")
    settings = pd.DataFrame({name: _choices(run) for name, run in runs.items()}).T
    settings = settings.map(str).replace("nan", "-")
    parts = [settings.loc[:, settings.nunique() > 1], scores[choices].add_prefix("validation_")]
    if test:
        parts.append(_scores(runs, "test").filter(choices).add_prefix("test_"))
    unskilled = pd.Series({name: bool(no_better_than_commonest(run)) for name, run in runs.items()})
    if unskilled.any():
        said = {True: "no better than the commonest class", False: ""}
        parts.append(unskilled.map(said).to_frame("warning"))
    table = pd.concat(parts, axis=1).rename_axis("run").reset_index()
    table = table.sort_values(f"validation_{by}", ascending=False, kind="stable")
    ranks = table[f"validation_{by}"].rank(ascending=False, method="min", na_option="bottom")
    table.insert(0, "rank", ranks.astype(int))
    return table, unfinished


def _choices(run: Run) -> dict[str, object]:
    """A run's settings, with whatever was passed in their place, and the digest of its code."""
    record = run.record
    passed = {name: given for name, given in record["passed"].items() if given and name != "init"}
    return record["settings"] | passed | {"code": record["code"].get("source")}


def _scores(runs: dict[str, Run], part: str) -> pd.DataFrame:
    scores = {name: run.record["metrics"].get(part, {}) for name, run in runs.items()}
    return pd.DataFrame(scores, dtype=float).T


def _refuse_unlike(runs: dict[str, Run]) -> None:
    """Scores on other images can't be ranked. Sites may differ, since they share one split."""
    (first, like), *others = ((name, _ground(run)) for name, run in runs.items())
    differences = [
        f"{name} differs in {', '.join(own)}"
        for name, ground in others
        if (own := [what for what in like if ground[what] != like[what]])
    ]
    if differences:
        raise EyelibError(
            f"Only runs on the same data and split can be ranked. Leave out those that are unlike "
            f"{first}:{bullet_list(differences)}"
        )


def _ground(run: Run) -> dict[str, object]:
    settings, data = run.record["settings"], run.record["data"]
    return {
        "its data": data["fingerprint"],
        **{f"`{name}`": settings.get(name) for name in OF_THE_SPLIT},
        "its test images": digest(*sorted(run.predictions["id"])),
    }
