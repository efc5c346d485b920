"""Apply a kept run to new images, a batch at a time."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import cast

import numpy as np
import pandas as pd
from tqdm.auto import tqdm

from eyelib.calibration import questions
from eyelib.commands.export import check_free
from eyelib.commands.inputs import VIEWS, read_inputs
from eyelib.commands.report import calibration_of
from eyelib.data.boxes import EDGES
from eyelib.data.images import DECODING_ERRORS
from eyelib.data.manifest import checksum
from eyelib.data.transforms import to_tensor
from eyelib.errors import EyelibError
from eyelib.experiments.cohort import SHAPE_THE_MODEL
from eyelib.experiments.predictor import Predictor, Prepared
from eyelib.experiments.settings import Settings
from eyelib.metrics import labels_and_chances, score
from eyelib.runs import COHORT, as_csv, load_run
from eyelib.storage import atomic_write, make_private, refuse_filled, write_bytes

BATCH = 16
BOX_COLUMNS = ["id", "lesion", "score", *EDGES]


@dataclass
class Predicted:
    """What became of the input. `scores` is of labelled images that the run never trained on."""

    table: pd.DataFrame = field(default_factory=pd.DataFrame)
    unreadable: list[str] = field(default_factory=list)
    scores: dict[str, float] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def predict(
    folder: str | Path,
    inputs: Sequence[str],
    out: Path,
    maps: Path | None = None,
    calibrated: bool = False,
    device: str = "auto",
    replace: bool = False,
) -> Predicted:
    """Write a row to `out` for each input. One that can't be read gets a row with no answer."""
    predictor, result = Predictor(load_run(folder), device), Predicted()
    two_views = not isinstance(predictor.settings, Settings)
    rows = predictor.as_in_training(read_inputs(inputs, predictor.classes, two_views))
    outs = [out, *[out.with_name(f"{out.stem}-boxes.csv")] * bool(predictor.kinds)]
    for file in outs:
        check_free(file, [".csv"], replace)
        if file.exists() and not file.read_bytes().startswith((b"id,predicted,", b"id,lesion,")):
            raise EyelibError(f"{file} holds no predictions, so it stays. Choose another `--out`.")
    if calibrated:
        calibration_of(predictor.run)
    if maps:
        _claim_for_maps(maps, predictor)
    tables: list[pd.DataFrame] = []
    with ExitStack() as stack:
        files = [stack.enter_context(atomic_write(file, private=True)) for file in outs]
        for batch in _batches(predictor, rows, result.unreadable):
            parts = _answers(predictor, rows.loc[batch.keys()], batch, calibrated, maps)
            for stream, part in zip(files, parts, strict=False):
                stream.write(as_csv(part, header=not tables))
            tables.append(parts[0])
    result.table = pd.concat(tables)
    _score(predictor, rows, result)
    return result


def _batches(
    predictor: Predictor, rows: pd.DataFrame, unreadable: list[str]
) -> Iterator[dict[int, Prepared | None]]:
    batch: dict[int, Prepared | None] = {}
    for number in tqdm(rows.index, "Predicting", leave=False, unit="image"):
        try:
            batch[number] = predictor.prepare(rows.loc[number])
        except DECODING_ERRORS as error:
            batch[number] = None
            unreadable.append(f"{rows['id'][number] or f'input {number + 1}'}: {error}")
        if len(batch) == BATCH or number == rows.index[-1]:
            yield batch
            batch = {}


def _answers(
    predictor: Predictor,
    rows: pd.DataFrame,
    batch: dict[int, Prepared | None],
    calibrated: bool,
    maps: Path | None,
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """A batch's rows of the predictions, and of the boxes."""
    read, classes = {n: one for n, one in batch.items() if one}, predictor.classes
    nothing: tuple[np.ndarray, list[pd.DataFrame]] = np.empty((0, len(classes))), []
    chances, boxes = predictor.answer(list(read.values())) if read else nothing
    table = pd.DataFrame(chances, list(read), classes).add_prefix("p_")
    table.insert(0, "predicted", [classes[best] for best in chances.argmax(axis=1)])
    if calibrated:
        calibration = calibration_of(predictor.run)
        risks = calibration.apply(chances)
        for question, yes in questions(classes, predictor.run.record["input"]["graded"]).items():
            risk, threshold = risks[:, yes].sum(axis=1), calibration.thresholds[question]
            flags = "" if threshold is None else np.where(risk >= threshold, "yes", "no")
            table[f"calibrated_{question}"], table[f"positive_{question}"] = risk, flags
    if maps:
        table["heat_map"] = [_draw_map(predictor, one, maps, n + 1) for n, one in read.items()]
    found = [
        own.assign(id=rows["id"][n], lesion=own["kind"].map(predictor.kinds.__getitem__))
        for n, own in zip(read, boxes, strict=False)
    ]
    listed = pd.concat(found) if found else pd.DataFrame(columns=BOX_COLUMNS)
    return rows[["id"]].join(table), listed[BOX_COLUMNS]


def _claim_for_maps(maps: Path, predictor: Predictor) -> None:
    if getattr(predictor.settings, "baseline", None):
        raise EyelibError("Heat maps are for the papers' models. Leave `--maps` out.")
    refuse_filled(maps, "Give `--maps` a new folder.")
    make_private(maps)


def _draw_map(predictor: Predictor, one: Prepared, folder: Path, number: int) -> str:
    """Save a map under its row's number, since a file's own name may be a patient's."""
    from eyelib.explain.gradcam import grad_cam  # slow to import, and only `--maps` needs them
    from eyelib.explain.watching import Model
    from eyelib.plots import heat_map_file

    model = cast(Model, predictor.model)
    heat = grad_cam(model, to_tensor(one.pixels), allow_constant=True).popitem()[1]
    if not heat.any():
        return "none: the map is constant"
    write_bytes(folder / f"{number:06d}.png", heat_map_file(one.shown, heat))
    return (folder / f"{number:06d}.png").as_posix()


def _score(predictor: Predictor, rows: pd.DataFrame, result: Predicted) -> None:
    table, run = result.table.assign(label=rows["label"]), predictor.run
    table = table[table["predicted"].notna() & (table["label"] != "")]
    if unlabelled := (rows["label"] == "").sum():
        result.notes.append(f"Not scored: {unlabelled:,} with no `label` or class folder.")
    if strangers := sorted(set(table["label"]) - set(predictor.classes)):
        result.notes.append(f"Not scored, as the run has no such class: {', '.join(strangers)}.")
        table = table[table["label"].isin(predictor.classes)]
    if len(table) and (run.folder / COHORT).exists():
        cohort, files = run.table(COHORT), rows.filter(VIEWS).iloc[:, 0][table.index]
        known = cohort["checksum"][cohort["part"].isin(SHAPE_THE_MODEL)]
        if (seen := files.map(lambda name: checksum(Path(name))).isin(known)).any():
            result.notes.append(f"Not scored: {seen.sum():,} that trained or validated this run.")
            table = table[~seen]
    elif len(table):
        result.notes.append(
            "This run doesn't list its training images, so any here are scored too."
        )
    if len(table):
        scores = score(*labels_and_chances(table), graded=run.record["input"]["graded"])
        result.scores = {"images": len(table), **scores}
