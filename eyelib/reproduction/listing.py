"""Which recorded runs a name stands for, and how much of each is done."""

from collections.abc import Sequence
from pathlib import Path

from eyelib.errors import EyelibError, suggest
from eyelib.recorded import recorded_folds
from eyelib.reproduction.studies import COST, DEMO_MAPS, STEPS, STUDIES, TIMES, Variant
from eyelib.storage import data_folder

EVERYTHING = "all"
# Work that isn't five folds of a variant: by name, its file in `results/` and what it is
EXTRAS = {
    "cost": (COST, "Paper 2's size, memory and speed"),
    "steps": (STEPS, "From each paper's method to the improved recipe"),
    "times": (TIMES, "The processor time of each recorded model"),
    "demos": (DEMO_MAPS, "The trained models that come with eyelib"),
}
SEARCH_IN_FOLDS = 2  # about four trials of half a run
CAVEAT = """Hours are rough, for 2 cores in float32. A shared run is made once.
The teacher's features add about an hour for each data set."""
VARIANTS = {f"{n}/{v}": one for n, study in STUDIES.items() for v, one in study.variants.items()}


def variants_of(names: Sequence[str]) -> dict[str, Variant]:
    """Each "study/variant" that `names` need. `all` leaves out absent data sets."""
    found: dict[str, Variant] = {}
    for name in names:
        study = name.split("/")[0]
        own = {key: one for key, one in VARIANTS.items() if key.startswith(f"{study}/")}
        if name == EVERYTHING:
            found |= variants_of([n for n in STUDIES if n not in without_data()])
        elif name in STUDIES or name in own:
            needed = [*own, *STUDIES[name].compared] if name in STUDIES else [name]
            found |= {key: VARIANTS[key] for key in needed}
        elif name not in EXTRAS:
            choices = list(own) or [EVERYTHING, *STUDIES, *EXTRAS]
            raise EyelibError(f"There is no study '{name}'. {suggest(name, choices)}")
    return found


def without_data() -> list[str]:
    """The studies whose data set isn't in the data folder."""
    return [name for name, study in STUDIES.items() if not (data_folder() / study.dataset).is_dir()]


def folds_left(results: Path, name: str) -> dict[str, int]:
    """How many folds each variant of `name` still lacks."""
    return {
        key: sum(
            len(set(variant.folds) - set(recorded_folds(results / key, seed)))
            for seed in variant.seeds
        )
        for key, variant in variants_of([name]).items()
    }


def listing(results: Path, names: Sequence[str] = (), questions: bool = True) -> str:
    """Each study, or each variant of the named ones: the folds that are done, and the cost left."""
    rows = [("", "data", "folds done", "hours left", "")]
    for name in variants_of(names) if names else STUDIES:
        study, left = STUDIES[name.split("/")[0]], folds_left(results, name)
        folds = sum(len(VARIANTS[key].folds) * len(VARIANTS[key].seeds) for key in left)
        hours = sum(_minutes(VARIANTS[key], count) for key, count in left.items()) / 60
        done, about = f"{folds - sum(left.values())} of {folds}", study.question * (name in STUDIES)
        rows.append((name, study.dataset, done, f"{hours:.1f}", about))
    for name, (file, about) in EXTRAS.items():
        if not names or name in names:
            rows.append((name, "", f"{int((results / file).exists())} of 1", "", about))
    rows = [(*row[:-1], row[-1] if questions else "") for row in rows]
    width = max(len(row[0]) for row in rows)
    lines = [f"{a:{width}}  {b:11}  {c:>10}  {d:>10}  {e}".rstrip() for a, b, c, d, e in rows]
    return "\n".join([*lines, "", CAVEAT])


def _minutes(variant: Variant, folds: int) -> float:
    searching = variant.searches_rate and folds == len(variant.folds)
    return variant.minutes * (folds + SEARCH_IN_FOLDS * searching)
