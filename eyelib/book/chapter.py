"""What every notebook starts with, and the few helpers that its cells share."""

import ast
import inspect
import json
from collections.abc import Callable, Collection, Iterator, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pandas as pd
from IPython.core.getipython import get_ipython
from IPython.display import Code

from eyelib import plots
from eyelib.book.project import results_folder
from eyelib.data.catalogue import load_dataset
from eyelib.data.manifest import Manifest
from eyelib.devices import describe_hardware
from eyelib.errors import EyelibError, suggest
from eyelib.experiments.cohort import cohort_table
from eyelib.experiments.common_settings import CommonSettings, Kind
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
# A build may give these to every chapter, even one that has no use for some of them.
SHARED = ("dataset", "size", "seed", "fold", "device")
MAIN_SCORES = ("accuracy", "macro_f1", "auc")
TITLES = {
    "phantom": "OCT phantom (drawn)",
    "octdl": "OCTDL",
    "eye_disease": "Eye Disease Image Dataset",
    "fundus_phantom": "Fundus phantom (drawn)",
    "deepdrid": "DeepDRiD",
    "idrid": "IDRiD (two crops of one photograph)",
    "drtid": "DRTiD",
    "folder": "Your folder",
}


def start(dataset: object, size: str, **parameters: object) -> tuple[Manifest, Settings]:
    """Check the parameters of a chapter on one image at a time, load its data, print its banner.

    A chapter passes all its parameters here, so any other name that papermill set is a mistake.
    With `run`, the settings are those of that folder, and so is the data unless it is named.
    """
    settings = on_this_machine(settings_for(size, **_settings_among(parameters)))
    if run := parameters.get("run"):
        if parameters.get("out"):
            raise EyelibError("`run` opens a model and `out` keeps a new one. Give only one.")
        manifest, settings = _as_in_run(str(run), dataset, settings)
    else:
        manifest = load_dataset(as_path("dataset", dataset), size == "smoke").photographs
    rival = [BASELINES[settings.baseline].weights] if settings.baseline else []
    networks = [settings.student, *rival]
    _open_chapter(manifest, settings, networks, settings.pretrained, settings.image_size)
    return manifest, settings


def start_two_view(
    dataset: object, size: str, real: str, **parameters: object
) -> tuple[Manifest, TwoViewSettings]:
    """`start`, for a chapter on two views. `real` is its own data set, which `auto` looks for."""
    boxes = real == "idrid"
    settings = on_this_machine(two_view_settings(size, boxes, **_settings_among(parameters)))
    manifest = load_dataset(as_path("dataset", dataset), size == "smoke", real)
    if len(manifest.views) < 2 or (boxes and manifest.boxes is None):
        needs = "lesion boxes" if boxes else "two views of each eye"
        raise EyelibError(f"This chapter needs {needs}. Set `dataset` to {real} or phantom.")
    networks = [settings.cnn, settings.vit]
    _open_chapter(manifest, settings, networks, settings.pretrained, settings.image_size)
    return manifest, settings


def add_two_views(
    dataset: object, size: str, run: str | None, **parameters: object
) -> tuple[Manifest, TwoViewSettings]:
    """After `start`, the data, the settings and the banner of a second, two-view model."""
    settings = on_this_machine(two_view_settings(size, True, **parameters))
    if run:
        manifest, settings = _as_in_run(run, dataset, settings)
    else:
        manifest = load_dataset(as_path("fundus_dataset", dataset), size == "smoke", "idrid")
    if len(manifest.views) < 2:
        raise EyelibError("`fundus_dataset` needs two views: use idrid, deepdrid or phantom.")
    print()
    networks = [settings.cnn, settings.vit]
    _open_chapter(manifest, settings, networks, settings.pretrained, settings.image_size)
    return manifest, settings


def _as_in_run(folder: str, dataset: object, like: Kind) -> tuple[Manifest, Kind]:
    run = load_run(folder)
    settings, name = settings_of(run, like.device), run.record["data"]["name"]
    if not isinstance(settings, type(like)):
        right = "fundus_run" if isinstance(settings, TwoViewSettings) else "run"
        raise EyelibError(f"{folder} holds the other paper's model. Give it as `{right}`.")
    if baseline := getattr(settings, "baseline", None):
        raise EyelibError(f"{folder} holds the baseline {baseline}. Name a run of a paper's model.")
    if dataset == "auto":
        if name == "folder":  # a run keeps no path
            raise EyelibError(f"{folder} trained on a folder of yours. Name that as `dataset`.")
        dataset = name.removeprefix("fundus_")
    real = "idrid" if isinstance(settings, TwoViewSettings) else "octdl"
    manifest = load_dataset(as_path("dataset", dataset), settings.size == "smoke", real)
    manifest = manifest if real == "idrid" else manifest.photographs
    check_data(run, manifest, settings)
    return manifest, settings


def _settings_among(parameters: dict[str, object]) -> dict[str, object]:
    refuse_unknown_parameters(parameters)
    for name in PATHS:
        if parameters.get(name) is not None:
            as_path(name, parameters[name])
    if type(images := parameters.get("images", 1)) is not int or images < 1:
        raise EyelibError(f"`images` can't be {images!r}. Give a whole number, 1 or more.")
    return {name: value for name, value in parameters.items() if name not in (*PATHS, "images")}


def show_source(code: Callable[..., object]) -> Code:
    """The real source of a function or a class, highlighted."""
    return Code(inspect.getsource(code), language="python")


def caption(manifest: Manifest, images: int, part: str = "") -> str:
    """The line that says which data, and how much of it, a figure or a table used."""
    unit = "image" if len(manifest.views) == 1 else "eye"
    what = f"{part} {unit}{'s' * (images != 1)}".strip()
    return f"{TITLES[manifest.name]}, {images:,} {what}"


def score_table(
    manifest: Manifest, cohort: pd.DataFrame, scores: dict[str, dict[str, float]]
) -> pd.DataFrame:
    """Validation scores by model, under those of always guessing the commonest training class."""
    labels = {part: rows.to_numpy() for part, rows in cohort["label"].groupby(cohort["part"])}
    guess = commonest_class_scores(labels["train"], labels["validation"])
    table = pd.DataFrame({"always the commonest class": guess, **scores}).T
    title = caption(manifest, len(labels["validation"]), "validation")
    columns = [*MAIN_SCORES] if len(manifest.views) == 1 else ["kappa", *MAIN_SCORES]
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
    return table.rename_axis(columns=f"{title}, in {record['seconds'] / 60:.0f} minutes")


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
                raise EyelibError(f"This chapter has no parameter `{name}`. {suggest(name, known)}")


def as_path(name: str, value: object) -> str | Path:
    """`value`, unless papermill has turned the parameter `name` into a number."""
    if not isinstance(value, str | Path) or not value:
        raise EyelibError(
            f"`{name}` can't be {value!r}: it must be a name or a path. If a folder's name looks "
            f"like a number, pass it as text with `-r {name} NAME`."
        )
    return value


def _open_chapter(
    manifest: Manifest, settings: CommonSettings, networks: list[str], pretrained: bool, side: int
) -> None:
    """Set the style of figures and tables, and print the banner."""
    plots.use_style()
    pd.set_option("display.precision", 3)
    data = f"{caption(manifest, len(manifest))}, {len(manifest.classes)} classes"
    if "patient" in manifest.table:
        data += f", {manifest.table['patient'].nunique():,} patient ids"
    hardware = describe_hardware(settings.device)
    packages = ("eyelib", "torch", "timm", "peft", "flwr")
    lines = [
        ("Data", data),
        ("Split", f"by {settings.split_by}, test fold {settings.fold}"),
        ("Size", f"{settings.size}, {side} px, seed {settings.seed}"),
        *(("Model", f"{name} ({'pretrained' if pretrained else 'random'})") for name in networks),
        ("Device", f"{settings.device} ({hardware}), {settings.precision}"),
        ("Versions", ", ".join(f"{name} {version(name)}" for name in packages)),
        *(("Note", note) for note in _cautions(manifest, settings)),
    ]
    print("\n".join(f"{name:<9} {text}" for name, text in lines))


def _cautions(manifest: Manifest, settings: CommonSettings) -> Iterator[str]:
    if manifest.name.endswith("phantom"):
        yield "Scores on drawn images are no evidence about the paper."
    if "patient" not in manifest.table:
        yield "No patient ids: two images of one person may fall on both sides of the split."
    if settings.split_by == "image":
        yield "A split by image leaks patients and copies, so its scores are too high."
    cohort = cohort_table(manifest, settings.but(federated=False))
    for part in ("validation", "test"):
        if absent := sorted(set(manifest.classes) - set(cohort["label"][cohort["part"] == part])):
            yield f"The {part} part has no {', '.join(absent)}, so its scores say nothing of that."
