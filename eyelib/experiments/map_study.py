"""Score a trained model's heat maps, image by image, beside maps that never look."""

from collections.abc import Callable
from pathlib import Path
from typing import cast

import numpy as np
import pandas as pd
from PIL import Image
from torch import Tensor
from tqdm.auto import tqdm

from eyelib.data.band import find_band, flattened
from eyelib.data.batches import NO_BOXES
from eyelib.data.boxes import covered
from eyelib.data.framing import load_framed
from eyelib.data.images import load_images, picture
from eyelib.data.manifest import Manifest
from eyelib.data.transforms import to_tensor
from eyelib.errors import EyelibError
from eyelib.experiments.cohort import rows_of
from eyelib.experiments.running import Trained
from eyelib.experiments.two_view import TrainedTwoView
from eyelib.explain.attention import rollout
from eyelib.explain.gradcam import grad_cam
from eyelib.explain.heat import Maps, is_constant
from eyelib.explain.scores import (
    DELETED,
    centred_blob,
    deletion_curves,
    likeness,
    mass_on,
    peak_on,
    random_maps,
    shuffled,
)
from eyelib.explain.watching import Model
from eyelib.models.pooled_net import PooledNet
from eyelib.resampling import mean_interval
from eyelib.runs import write_table

BLOB, RANDOM, ROLLOUT = "centred blob", "random", "rollout"
KEYS = ["id", "group", "map"]
SCORES, INTERVALS = "map_scores.csv", "map_intervals.csv"
MEASURES = ("peak", "mass", "constant", "deletion", "head_shuffled", "all_shuffled")
BATCH = 8
Measured = dict[str, dict[str, np.ndarray]]  # by map, then by measure: a number for each image


def inputs(trained: Trained, manifest: Manifest, rows: np.ndarray | int) -> Tensor:
    """The model's input tensor for some `rows` of the data set, or for one row."""
    if isinstance(trained, TrainedTwoView):
        return to_tensor(trained.views.images[rows])
    if trained.framing:
        return to_tensor(load_framed(manifest, trained.framing)[0][rows])
    return to_tensor(load_images(manifest, cast(Model, trained.model).shape[-1])[rows])


def on_picture(trained: Trained, manifest: Manifest, row: int, heat: np.ndarray) -> np.ndarray:
    """A map of one row's `inputs`, ready to lay over its `picture`: a band is bent back."""
    return trained.framing.undo(heat, picture(manifest, row)) if trained.framing else heat


def lesion_masks(trained: Trained, manifest: Manifest, rows: np.ndarray) -> np.ndarray:
    """Where those rows' known lesions are, in the shape of their maps."""
    height, width = cast(Model, trained.model).shape[-2:]
    if isinstance(trained, TrainedTwoView):
        views = [view for row in rows for view in trained.views.lesions[row]]
        masks = np.array([covered(view.boxes if view else NO_BOXES, width) for view in views])
        return masks.reshape(len(rows), 2, height, width)
    masks = np.zeros((len(rows), height, width), dtype=bool)
    if manifest.outline is None:
        return masks
    banded = bool(trained.framing and trained.framing.band)
    for mask, row in zip(masks, rows, strict=True):
        outline = Image.fromarray(manifest.outline(manifest.ids[row]))
        if band := banded and find_band(picture(manifest, row)):
            mask[:] = flattened(outline, band, height, width)[0] > 127
        else:
            mask[:] = outline.resize((width, height))
    return masks


def with_lesions(trained: Trained, manifest: Manifest, rows: np.ndarray) -> np.ndarray:
    """Those of `rows` in which a lesion is marked."""
    return rows[[lesion_masks(trained, manifest, np.array([row])).any() for row in rows]]


def lesion_scores(trained: Trained, manifest: Manifest, rows: np.ndarray) -> pd.DataFrame:
    """`peak`, `mass` and `constant`, for each map of each row that has a lesion."""

    def measure(model: Model, images: Tensor, batch: np.ndarray) -> Measured:
        lesions = lesion_masks(trained, manifest, batch)
        return {
            name: {
                "peak": peak_on(heat, lesions),
                "mass": mass_on(heat, lesions),
                "constant": is_constant(heat).astype(float),
            }
            for name, heat in _with_rivals(model_maps(model, images), batch).items()
        }

    return _by_batch(trained, manifest, _batches(with_lesions(trained, manifest, rows)), measure)


def deletion_scores(trained: Trained, manifest: Manifest, rows: np.ndarray) -> pd.DataFrame:
    """The answer's probability after each share is deleted, and `deletion`, that curve's mean."""

    def measure(model: Model, images: Tensor, batch: np.ndarray) -> Measured:
        curves = deletion_curves(model, images, _with_rivals(model_maps(model, images), batch))
        return {
            name: {
                "deletion": np.trapezoid(curve, DELETED) / DELETED[-1],
                **{f"after_{share:.0%}": curve[:, step] for step, share in enumerate(DELETED)},
            }
            for name, curve in curves.items()
        }

    return _by_batch(trained, manifest, _batches(rows), measure)


def randomisation_scores(trained: Trained, manifest: Manifest, rows: np.ndarray) -> pd.DataFrame:
    """How like each map is to that of the same class once the head, or all, is shuffled."""

    def measure(model: Model, images: Tensor, batch: np.ndarray) -> Measured:
        answers = trained.task.logits(batch).argmax(dim=1).cpu().numpy()
        others = {
            stage: model_maps(shuffled(model, head_only, batch[0]), images, answers)
            for stage, head_only in {"head_shuffled": True, "all_shuffled": False}.items()
        }
        seen = np.s_[:, : getattr(model, "views", None)]  # M1's blank view would always agree
        return {
            name: {stage: likeness(heat[seen], maps[name][seen]) for stage, maps in others.items()}
            for name, heat in model_maps(model, images, answers).items()
        }

    # Each group has shuffles of its own, so that an interval over groups covers their luck too.
    groups = trained.cohort["group"].to_numpy()[rows]
    batches = [part for group in np.unique(groups) for part in _batches(rows[groups == group])]
    return _by_batch(trained, manifest, batches, measure)


def model_maps(model: Model, images: Tensor, classes: np.ndarray | None = None) -> Maps:
    """Every Grad-CAM++ map, then the whole transformer's raw one and its rollout.

    The improved recipe's network has only its contributions.
    """
    cams = grad_cam(model, images, classes, allow_constant=True)
    if isinstance(model, PooledNet):
        return cams
    raw = grad_cam(model, images, classes, raw_tokens=True, allow_constant=True)
    whole, rolled = rollout(model, images, allow_constant=True).popitem()
    cams[f"{whole}, raw tokens"] = raw[whole]
    return {f"Grad-CAM++, {name}": heat for name, heat in cams.items()} | {ROLLOUT: rolled}


def summarise(scores: pd.DataFrame, measure: str) -> pd.DataFrame:
    """For each map: `images`, the mean and its interval, and the same for its gap to the blob."""
    if measure not in scores:
        raise EyelibError(
            f"These scores have no `{measure}`. `peak` and `mass` need known lesions."
        )
    scores = scores.dropna(subset=measure)
    blob = scores[scores["map"] == BLOB].set_index("id")[measure]
    table = {}
    for name, own in scores.groupby("map", sort=False):
        gap = mean_interval(own[measure] - own["id"].map(blob), own["group"])  # paired, by image
        table[name] = {"images": len(own), **mean_interval(own[measure], own["group"])}
        table[name] |= {f"gap_{part}": number for part, number in gap.items()}
    return pd.DataFrame.from_dict(table, "index").rename_axis("map")


def all_intervals(scores: pd.DataFrame) -> pd.DataFrame:
    """`summarise`, for every measure that `scores` has."""
    tables = {measure: summarise(scores, measure) for measure in MEASURES if measure in scores}
    return pd.concat(tables, names=["measure"]).reset_index()


def record_map_scores(trained: Trained, manifest: Manifest, destination: str | Path) -> None:
    """Put the tests to the maps of the test fold, and write the scores and their intervals."""
    rows, folder = rows_of(trained.cohort, "test"), Path(destination).expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    tests = [lesion_scores, randomisation_scores]
    if manifest.boxes is None:  # boxes give the cheaper and more direct test
        tests.insert(0, deletion_scores)
    tables = [test(trained, manifest, rows).set_index(KEYS) for test in tests]
    scores = pd.concat([table for table in tables if len(table)], axis=1).reset_index().round(4)
    write_table(folder / SCORES, scores)
    write_table(folder / INTERVALS, all_intervals(scores).round(4))


def _with_rivals(maps: Maps, batch: np.ndarray) -> Maps:
    shape = next(iter(maps.values())).shape
    noise = [random_maps((1, *shape[1:]), np.random.default_rng(row)) for row in batch]
    return maps | {BLOB: centred_blob(shape), RANDOM: np.concatenate(noise)}


def _batches(rows: np.ndarray) -> list[np.ndarray]:
    return [rows[start : start + BATCH] for start in range(0, len(rows), BATCH)]


def _by_batch(
    trained: Trained,
    manifest: Manifest,
    batches: list[np.ndarray],
    measure: Callable[[Model, Tensor, np.ndarray], Measured],
) -> pd.DataFrame:
    tables = []
    for batch in tqdm(batches, "Scoring maps", leave=False, delay=2):
        measured = measure(cast(Model, trained.model), inputs(trained, manifest, batch), batch)
        about = trained.cohort.loc[batch, ["id", "group"]]
        tables += [about.assign(map=name, **numbers) for name, numbers in measured.items()]
    return pd.concat(tables) if tables else pd.DataFrame(columns=KEYS)
