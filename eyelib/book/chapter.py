"""What every notebook starts with, and the few helpers that its cells share."""

import inspect
import json
import textwrap
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
from IPython.display import Code

from eyelib import plots
from eyelib.book.banner import TITLES, caption, print_banner
from eyelib.book.parameters import SHARED, as_path, read_parameters
from eyelib.book.privacy import load_discreetly
from eyelib.book.project import results_folder
from eyelib.data.manifest import OWN, Manifest
from eyelib.errors import EyelibError
from eyelib.experiments.cohort import with_own_sites
from eyelib.experiments.improved_settings import ImprovedSettings
from eyelib.experiments.method import method_for
from eyelib.experiments.reopen import check_data, method_of
from eyelib.experiments.running import on_this_machine
from eyelib.experiments.settings import Settings, settings_for
from eyelib.experiments.two_view_settings import TwoViewSettings, two_view_settings
from eyelib.metrics import commonest_class_scores
from eyelib.recorded import recorded_folds
from eyelib.runs import RECORD, Run, load_run, read_record

PATHS = ("dataset", "out", "run", "results", "fundus_dataset", "fundus_run", "scan")
OPTIONS = (*PATHS, "size", "images", "show_images", "score_test")  # parameters that aren't settings
UNLIMITED = ("copies", "images_per_epoch", "blocks")  # for these None is "no limit", not "as usual"
MAIN_SCORES = ("accuracy", "macro_f1", "auc")


def start(
    namespace: dict[str, Any],
    real: str | None = "octdl",
    *,
    prefix: str = "",
    shows: Sequence[str] = (),
    without: Sequence[str] = (),
    **usual: object,
) -> tuple[Manifest, Any]:
    """Check the parameters in a chapter's `globals()`, load its data, and print its banner.

    `real` is the chapter's data set, and so says which paper's settings these are. None leaves that
    to the data. A second model's parameters begin with `prefix`. The chapter's `usual` settings
    yield to the reader's. It `shows` some even where the run ignores them, and it can only be
    taught `without` some others.
    """
    if not isinstance(namespace, dict):
        raise EyelibError("`start` takes `globals()`. `eyelib init` copies today's notebooks.")
    given = _parameters(namespace, real, prefix, "recipe" in usual)
    dataset, size, show = given["dataset"], given["size"], given.get("show_images", False)
    changes = {n: v for n, v in given.items() if n not in OPTIONS and v is not None}
    if refused := sorted(set(without) & set(changes)):
        raise EyelibError(f"This chapter's lesson has no place for `{refused[0]}`. Use chapter 14.")
    if not prefix:
        plots.showing_images = True
    if given.get("run"):
        return _as_in_run(given, changes, real, prefix)
    if changes.get("recipe") == "improved" and "recipe" not in usual:
        raise EyelibError(
            "This chapter teaches a paper's own method. For the improved `recipe`, use chapter 14."
        )
    if real is None:
        manifest = load_discreetly(dataset, size, "octdl", show)
        usual["federated"] = len(manifest.sites) > 1 + bool(changes.get("holdout_site"))
        if "recipe" in usual:
            usual["recipe"] = changes.get("recipe") or _recipe_for(given, changes)
        real = "idrid" if manifest.boxed_kinds else "deepdrid" if manifest.views[1:] else "octdl"
    if real != "octdl" or usual.get("recipe") == "improved":
        usual.pop("alpha", None)  # only paper 1 has a teacher
    if "epsilon" in changes:  # privacy has usual settings of its own
        usual = {}
    if real == "octdl":
        settings = settings_for(size, **usual | changes)
    else:
        settings = two_view_settings(size, real == "idrid", **usual | changes)
    manifest = method_for(settings).select(load_discreetly(dataset, size, real, show))
    unlimited = [name for name in UNLIMITED if given.get(name, 0) is None]
    settings = settings.for_data(manifest).but(**dict.fromkeys(unlimited))
    settings = on_this_machine(settings.refusing_idle(set(changes) - set(shows), changes))
    if real == "idrid" and not (prefix or manifest.boxed_kinds):
        raise EyelibError(
            "This chapter needs lesion boxes. Use idrid, phantom, or a table with them."
        )
    settings = with_own_sites(manifest, settings)
    if int(changes.get("clients", settings.clients)) != settings.clients:
        raise EyelibError(
            f"{settings.clients} of your table's sites train, so leave `clients` out."
        )
    print_banner(manifest, settings)
    return manifest, settings


def _recipe_for(given: dict[str, Any], changes: dict[str, Any]) -> str:
    """The improved one, unless `out` holds a paper's run, or a setting is only a paper's."""
    if given.get("out") and ((folder := Path(given["out"]).expanduser()) / RECORD).exists():
        return read_record(folder)["settings"]["recipe"]
    papers_only = set(changes) - set(ImprovedSettings.model_fields) or given["size"] == "paper"
    return "published" if papers_only else "improved"


def _parameters(
    namespace: dict[str, Any], real: str | None, prefix: str, improved: bool
) -> dict[str, Any]:
    one, two = list(Settings.model_fields), list(TwoViewSettings.model_fields)
    names = one + two if real is None else one if real == "octdl" or prefix else two
    if improved:
        names = [*(names if real is None else []), *ImprovedSettings.model_fields]
    second = [f"fundus_{name}" for name in two] if "fundus_run" in namespace else []
    given = read_parameters(namespace, OPTIONS, names + second)
    for name in [name for name in PATHS if given.get(name) is not None]:
        as_path(name, given[name])
    if type(images := given.get("images", 1)) is not int or images < 1:
        raise EyelibError(f"`images` can't be {images!r}. Give a whole number, 1 or more.")
    if not prefix:
        return {name: value for name, value in given.items() if name not in second}
    own = {name.removeprefix(prefix): given[name] for name in given if name.startswith(prefix)}
    return {name: given[name] for name in SHARED if name in given} | own


def _as_in_run(
    given: dict[str, Any], changes: dict[str, Any], real: str | None, prefix: str
) -> tuple[Manifest, Any]:
    """A finished run's settings, and its data unless that is named."""
    run, dataset = load_run(given["run"]), given["dataset"]
    if clash := [name for name in [*changes, "out"] if name not in SHARED and given.get(name)]:
        raise EyelibError(
            f"`{prefix}run` opens a trained model, so leave `{prefix}{clash[0]}` out."
        )
    method, name = method_of(run, given.get("device", "auto")), run.record["data"]["name"]
    if method.settings.by_eye != bool(prefix):
        right = "run" if prefix else "fundus_run"
        raise EyelibError(f"{run.folder} holds the other paper's model. Give it as `{right}`.")
    if method.settings.recipe == "improved":
        raise EyelibError(
            f"{run.folder} holds the improved recipe. `eyelib predict --maps` draws its maps."
        )
    if baseline := run.record["settings"].get("baseline"):
        raise EyelibError(f"{run.folder} holds the baseline {baseline}. Name a paper's model.")
    if dataset == "auto":
        if name in OWN:  # a run keeps no path
            raise EyelibError(f"{run.folder} trained on a {name} of yours. Name that as `dataset`.")
        dataset = name.removeprefix("fundus_")
    loaded = load_discreetly(
        dataset, method.settings.size, str(real), given.get("show_images", False)
    )
    check_data(run, manifest := method.select(loaded), method.settings)
    print_banner(manifest, method.settings)
    return manifest, method.settings


def show_source(code: Callable[..., object]) -> Code:
    """The real source of a function or a class, highlighted."""
    return Code(textwrap.dedent(inspect.getsource(code)), language="python")


def score_table(
    manifest: Manifest, cohort: pd.DataFrame, scores: dict[str, dict[str, float]]
) -> pd.DataFrame:
    """Validation scores by model, under those of always guessing the commonest training class."""
    labels = {part: rows.to_numpy() for part, rows in cohort["label"].groupby(cohort["part"])}
    guess = commonest_class_scores(labels["train"], labels["validation"])
    table = pd.DataFrame({"always the commonest class": guess, **scores}).T
    title = caption(manifest, len(labels["validation"]), "validation")
    columns = ["kappa", *MAIN_SCORES] if manifest.grades else [*MAIN_SCORES]
    return table[columns].rename_axis(columns=title)


def recorded_run(name: str = "octdl/federated") -> Run:
    """Fold 0 of a run on real data. It is kept under `results/`, so it needs no data to show."""
    if 0 not in (folds := recorded_folds(results_folder() / name)):
        raise EyelibError(f"results/{name} lacks fold 0. Restore it, or `eyelib reproduce {name}`.")
    return folds[0]


def recorded_caption(run: Run, part: str) -> str:
    """`caption`, for a recorded run."""
    data = run.record["data"]
    unit = "images" if run.record["input"]["views"] == "one image" else "eyes"
    return f"Recorded on reduced {TITLES[data['name']]}, {data['images'][part]:,} {part} {unit}"


def recorded_parts(run: Run, scores: Sequence[str]) -> pd.DataFrame:
    """Some `scores` of a recorded run, on its validation part and on its test fold."""
    record = run.record
    table = pd.DataFrame(record["metrics"]).loc[["images", *scores]].rename({"images": "eyes"})
    table = table.map(lambda number: f"{number:.0f}" if number > 1 else f"{number:.3f}")
    title = f"Recorded on reduced {TITLES[record['data']['name']]}"
    return table.rename_axis(columns=f"{title}, test fold {record['settings']['fold']}")


def recorded_table(
    run: Run,
    scores: dict[str, dict[str, float]],
    columns: Sequence[str] = MAIN_SCORES,
) -> pd.DataFrame:
    """Scores by name, under the caption of a recorded run's validation part."""
    title = recorded_caption(run, "validation")
    return pd.DataFrame(scores).T[list(columns)].rename_axis(columns=title)


def recorded_audit(name: str = "octdl") -> dict[str, Any]:
    """What `eyelib audit --json` found in a real data set."""
    return json.loads((results_folder() / name / "audit.json").read_bytes())
