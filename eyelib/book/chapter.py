"""What every notebook starts with, and the few helpers that its cells share."""

import ast
import inspect
import json
import textwrap
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
from IPython.core.getipython import get_ipython
from IPython.display import Code

from eyelib import plots
from eyelib.book.banner import TITLES, caption, print_banner
from eyelib.book.privacy import load_discreetly
from eyelib.book.project import results_folder
from eyelib.data.manifest import OWN, Manifest
from eyelib.data.own.description import Description
from eyelib.errors import EyelibError, suggest
from eyelib.experiments.cohort import with_own_sites
from eyelib.experiments.common_settings import Kind
from eyelib.experiments.reopen import check_data, settings_of
from eyelib.experiments.running import on_this_machine
from eyelib.experiments.settings import Settings, settings_for
from eyelib.experiments.two_view_settings import TwoViewSettings, two_view_settings
from eyelib.metrics import commonest_class_scores
from eyelib.models.baselines import BASELINES
from eyelib.recorded import recorded_folds
from eyelib.runs import Run, load_run

INJECTED_CELL = "# Parameters\n"  # how papermill begins the cell that it adds
PATHS = ("out", "fundus_dataset", "run", "fundus_run", "results")  # parameters that aren't settings
SWITCHES = ("images", "show_images", "score_test")  # nor are these
# A build may give these to every chapter, even one that has no use for some of them.
SHARED = ("dataset", "size", "seed", "fold", "device", "show_images")
MAIN_SCORES = ("accuracy", "macro_f1", "auc")


def start(dataset: object, size: str, **parameters: object) -> tuple[Manifest, Settings]:
    """Check the parameters of a chapter on one image at a time, load its data, print its banner.

    A chapter passes all its parameters here, so any other name that papermill set is a mistake.
    With `run`, the settings are those of that folder, and so is the data unless it is named.
    """
    settings = on_this_machine(settings_for(size, **_settings_among(parameters)))
    plots.showing_images, show = True, parameters.get("show_images", False)
    if run := parameters.get("run"):
        if parameters.get("out"):
            raise EyelibError("`run` opens a model and `out` keeps a new one. Give only one.")
        manifest, settings = _as_in_run(str(run), dataset, settings, show)
    else:
        manifest = load_discreetly(as_path("dataset", dataset), size, "octdl", show).photographs
        settings = _at_its_sites(manifest, settings, parameters)
    rival = [BASELINES[settings.baseline].weights] if settings.baseline else []
    networks = [settings.student, *rival]
    print_banner(manifest, settings, networks)
    return manifest, settings


def start_two_view(
    dataset: object, size: str, real: str, **parameters: object
) -> tuple[Manifest, TwoViewSettings]:
    """`start`, for a chapter on two views. `real` is its own data set, which `auto` looks for."""
    boxes = real == "idrid"
    settings = on_this_machine(two_view_settings(size, boxes, **_settings_among(parameters)))
    plots.showing_images, show = True, parameters.get("show_images", False)
    manifest = load_discreetly(as_path("dataset", dataset), size, real, show).eyes
    if len(manifest.views) < 2 or (boxes and manifest.boxes is None):
        needs = "lesion boxes" if boxes else "fundus photographs"
        raise EyelibError(
            f"This chapter needs {needs}. Set `dataset` to {real}, phantom, or a table with them."
        )
    settings = _at_its_sites(manifest, settings, parameters)
    print_banner(manifest, settings, [settings.cnn, settings.vit])
    return manifest, settings


def start_either(
    dataset: object, size: str, alpha: object, **parameters: object
) -> tuple[Manifest, Settings | TwoViewSettings]:
    """`start` for one view, and `start_two_view` for two views or boxes. Real sites federate."""
    refuse_unknown_parameters(["alpha", *parameters])
    show = parameters.get("show_images", False)
    manifest = load_discreetly(as_path("dataset", dataset), size, "octdl", show)
    if parameters.get("federated") is None:
        parameters["federated"] = len(manifest.sites) > 1 + bool(parameters.get("holdout_site"))
    if len(manifest.views) == 1 and manifest.boxes is None:
        return start(dataset, size, alpha=1 if alpha is None else alpha, **parameters)
    if alpha is not None:
        raise EyelibError("The two-view model has no teacher, so leave `alpha` out.")
    real = "deepdrid" if manifest.boxes is None else "idrid"
    return start_two_view(dataset, size, real, alpha=None, **parameters)


def add_two_views(
    dataset: object, size: str, run: str | None, show_images: object = False, **parameters: object
) -> tuple[Manifest, TwoViewSettings]:
    """After `start`, the data, the settings and the banner of a second, two-view model."""
    settings = on_this_machine(two_view_settings(size, True, **parameters))
    if run:
        manifest, settings = _as_in_run(run, dataset, settings, show_images)
    else:
        manifest = load_discreetly(
            as_path("fundus_dataset", dataset), size, "idrid", show_images
        ).eyes
    if len(manifest.views) < 2:
        raise EyelibError("`fundus_dataset` needs two views: use idrid, deepdrid or phantom.")
    print()
    print_banner(manifest, settings, [settings.cnn, settings.vit])
    return manifest, settings


def _at_its_sites(manifest: Manifest, settings: Kind, parameters: dict[str, object]) -> Kind:
    own = with_own_sites(manifest, settings)
    if parameters.get("clients") and own.clients != settings.clients:
        raise EyelibError(f"{own.clients} of your table's sites train, so leave `clients` out.")
    return own


def _as_in_run(folder: str, dataset: object, like: Kind, show: object) -> tuple[Manifest, Kind]:
    run = load_run(folder)
    settings, name = settings_of(run, like.device), run.record["data"]["name"]
    if not isinstance(settings, type(like)):
        right = "fundus_run" if isinstance(settings, TwoViewSettings) else "run"
        raise EyelibError(f"{folder} holds the other paper's model. Give it as `{right}`.")
    if baseline := getattr(settings, "baseline", None):
        raise EyelibError(f"{folder} holds the baseline {baseline}. Name a run of a paper's model.")
    if dataset == "auto":
        if name in OWN:  # a run keeps no path
            raise EyelibError(f"{folder} trained on a {name} of yours. Name that as `dataset`.")
        dataset = name.removeprefix("fundus_")
    real = "idrid" if isinstance(settings, TwoViewSettings) else "octdl"
    manifest = load_discreetly(as_path("dataset", dataset), settings.size, real, show)
    manifest = manifest.eyes if real == "idrid" else manifest.photographs
    check_data(run, manifest, settings)
    return manifest, settings


def _settings_among(parameters: dict[str, object]) -> dict[str, object]:
    refuse_unknown_parameters(parameters)
    for name in PATHS:
        if parameters.get(name) is not None:
            as_path(name, parameters[name])
    if type(images := parameters.get("images", 1)) is not int or images < 1:
        raise EyelibError(f"`images` can't be {images!r}. Give a whole number, 1 or more.")
    return {name: value for name, value in parameters.items() if name not in PATHS + SWITCHES}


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
    columns = ["kappa"] * bool(manifest.grades) + [*MAIN_SCORES]
    return table[columns].rename_axis(columns=title)


def recorded_run(name: str = "octdl/federated") -> Run:
    """Fold 0 of a run on real data. It is kept under `results/`, so it needs no data to show."""
    if 0 not in (folds := recorded_folds(results_folder() / name)):
        raise EyelibError(f"results/{name} lacks fold 0. Restore it, or `eyelib reproduce {name}`.")
    return folds[0]


def recorded_caption(run: Run, part: str) -> str:
    """`caption`, for a recorded run."""
    data = run.record["data"]
    unit = "eyes" if "variant" in run.record["settings"] else "images"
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


def refuse_unknown_parameters(known: Collection[str]) -> None:
    """papermill only warns about a misspelt name, then runs the notebook with the default."""
    known = list(dict.fromkeys([*SHARED, *known]))
    shell = get_ipython()
    injected = (
        [cell for cell in shell.user_ns["In"] if cell.startswith(INJECTED_CELL)] if shell else []
    )
    for cell in injected[-1:]:
        for line in ast.parse(cell).body:
            # `-p learning-rate 1` is a syntax error before this runs, so every target is a name.
            if isinstance(line, ast.Assign) and (name := ast.unparse(line.targets[0])) not in known:
                hint = suggest(name, known)
                if name in Description.model_fields:
                    hint = f"State it in a .yml file beside your data: `{name}: ...`. {hint}"
                raise EyelibError(f"This chapter has no parameter `{name}`. {hint}")


def as_path(name: str, value: object) -> str | Path:
    """`value`, unless papermill has turned the parameter `name` into a number."""
    if not isinstance(value, str | Path) or not value:
        raise EyelibError(
            f"`{name}` can't be {value!r}: it must be a name or a path. If a folder's name looks "
            f"like a number, pass it as text with `-r {name} NAME`."
        )
    return value
