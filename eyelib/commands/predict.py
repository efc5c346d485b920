"""Apply a kept run to new images, a batch at a time."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
import pandas as pd
from torch import nn

from eyelib.calibration import questions
from eyelib.commands.cautions import no_better_than_commonest
from eyelib.commands.export import check_free
from eyelib.commands.inputs import as_one_eye, read_inputs
from eyelib.commands.report import calibration_of
from eyelib.data.boxes import EDGES
from eyelib.data.images import DECODING_ERRORS
from eyelib.data.manifest import checksum
from eyelib.data.own.columns import VIEWS
from eyelib.data.problems import summed_up
from eyelib.data.transforms import to_tensor
from eyelib.errors import EyelibError, bullet_list
from eyelib.experiments.cohort import SHAPE_THE_MODEL
from eyelib.experiments.predictor import Predictor, Prepared, predictor_for
from eyelib.explain.watching import Model
from eyelib.metrics import labels_and_chances, score
from eyelib.runs import COHORT, as_csv, load_run
from eyelib.storage import atomic_write, make_private, refuse_filled, write_bytes
from eyelib.threads import in_threads

BATCH = 16
UNSKILLED = "this run is no better than always naming the commonest class"
BOX_COLUMNS = ["id", "lesion", "score", *EDGES]


@dataclass
class Predicted:
    """What became of the input. `scores` is of labelled images that the run never trained on.

    `unreadable` and `refused` name the rows that have no answer, with the reason for each.
    """

    table: pd.DataFrame = field(default_factory=pd.DataFrame)
    unreadable: list[str] = field(default_factory=list)
    scores: dict[str, float] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    refused: list[str] = field(default_factory=list)
    boxes: pd.DataFrame = field(default_factory=pd.DataFrame)


class Screened(NamedTuple):
    """One row's input as the model takes it, or None if it gets no answer; and its warning."""

    prepared: Prepared | None
    warning: str


def predict(
    folder: str | Path,
    inputs: Sequence[str | Path] | str | Path,
    out: Path | None = None,
    maps: Path | None = None,
    calibrated: bool = False,
    device: str = "auto",
    replace: bool = False,
    answer_all: bool = False,
    *,
    model: nn.Module | None = None,
    checkpoint: Path | None = None,
) -> Predicted:
    """Make a row for each image, each scan of a volume, or each eye, and write them to any `out`.

    One that can't be read gets a `warning` and no answer. So does one that is unlike the training
    images, unless `answer_all` is set. `model` and `checkpoint` are as in `open_run`.
    """
    predictor, result = predictor_for(load_run(folder), device, model, checkpoint), Predicted()
    names = [str(inputs)] if isinstance(inputs, str | Path) else list(map(str, inputs))
    given, passed_over = read_inputs(names, predictor.run, predictor.settings.by_eye)
    if predictor.settings.by_eye and predictor.stored["views"] == "two photographs":
        given = as_one_eye(given, names) if predictor.settings.views == 2 else given
    rows, maps = predictor.as_in_training(given), Path(maps) if maps else None
    outs = [Path(out)] if out else []
    outs += [file.with_name(f"{file.stem}-boxes.csv") for file in outs if predictor.kinds]
    for file in outs:
        check_free(file, [".csv"], replace)
        if file.exists() and not file.read_bytes().startswith((b"id,predicted,", b"id,lesion,")):
            raise EyelibError(f"{file} holds no predictions, so it stays. Choose another `--out`.")
    if calibrated:
        calibration_of(predictor.run)
    unskilled = no_better_than_commonest(predictor.run)
    result.notes = [*filter(None, [unskilled]), *summed_up(passed_over, most=5)]
    if maps:
        if not isinstance(predictor.model, Model):
            raise EyelibError("A baseline or your own model has no heat maps. Leave `--maps` out.")
        refuse_filled(maps, "Give `--maps` a new folder.")
        make_private(maps)
    tables: list[pd.DataFrame] = []
    found: list[pd.DataFrame] = []
    with ExitStack() as stack:
        files = [stack.enter_context(atomic_write(file, private=True)) for file in outs]
        for batch in _batches(predictor, rows, answer_all, result):
            table, boxes = _answers(predictor, rows.loc[batch.keys()], batch, calibrated, maps)
            always = [UNSKILLED] if unskilled else []
            table["warning"] = [
                "; ".join(filter(None, [one.warning, *always])) for one in batch.values()
            ]
            for stream, part in zip(files, (table, boxes), strict=False):
                stream.write(as_csv(part, header=not tables))
            tables.append(table)
            found.append(boxes)
    result.table, result.boxes = pd.concat(tables), pd.concat(found, ignore_index=True)
    _score(predictor, rows, result, calibrated)
    return result


def as_text(done: Predicted) -> str:
    """The answers for a terminal, with a paragraph for each row."""
    paragraphs = []
    for _, row in done.table.iterrows():
        lines = [f"{row['id']}: {'no answer' if pd.isna(row['predicted']) else row['predicted']}"]
        if len(probs := row.filter(regex="^p_").dropna()):
            lines.append(", ".join(f"{name[2:]}: {prob:.1%}" for name, prob in probs.items()))
        for name, value in row.drop(["id", "predicted", *probs.index]).dropna().items():
            if value != "":
                lines.append(f"{name}: {f'{value:.3f}' if isinstance(value, float) else value}")
        lesions = done.boxes["lesion"][done.boxes["id"] == row["id"]].value_counts()
        lines += [f"boxes of {kind}: {count}" for kind, count in lesions.items()]
        paragraphs.append("\n  ".join(lines))
    return "\n".join(paragraphs)


def _batches(
    predictor: Predictor, rows: pd.DataFrame, answer_all: bool, result: Predicted
) -> Iterator[dict[int, Screened]]:
    def attempt(number: int) -> Prepared | str:
        try:
            return predictor.prepare(rows.loc[number])
        except DECODING_ERRORS as error:
            return str(error)

    batch: dict[int, Screened] = {}
    attempts = in_threads(attempt, rows.index, "Predicting")
    for number, prepared in zip(rows.index, attempts, strict=True):
        name = rows["id"][number] or f"input {number + 1}"
        if isinstance(prepared, str):
            batch[number] = Screened(None, f"it can't be read: {prepared}")
            result.unreadable.append(f"{name}: {prepared}")
        else:
            warning = "; ".join(one.reason for one in prepared.objections)
            refused = any(one.fatal for one in prepared.objections) and not answer_all
            batch[number] = Screened(None if refused else prepared, warning)
            if refused:
                result.refused.append(f"{name}: {warning}")
        if len(batch) == BATCH or number == rows.index[-1]:
            yield batch
            batch = {}


def _answers(
    predictor: Predictor,
    rows: pd.DataFrame,
    batch: dict[int, Screened],
    calibrated: bool,
    maps: Path | None,
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """A batch's rows of the predictions, and of the boxes."""
    read, classes = {n: one for n, (one, _) in batch.items() if one}, predictor.classes
    nothing: tuple[np.ndarray, list[pd.DataFrame]] = np.empty((0, len(classes))), []
    probs, boxes = predictor.answer(list(read.values())) if read else nothing
    table = pd.DataFrame(probs, list(read), classes).add_prefix("p_")
    if calibrated:
        calibration = calibration_of(predictor.run)
        probs = calibration.apply(probs)
        for question, yes in questions(classes, predictor.run.record["input"]["graded"]).items():
            risk, threshold = probs[:, yes].sum(axis=1), calibration.thresholds[question]
            flags = "" if threshold is None else np.where(risk >= threshold, "yes", "no")
            table[f"calibrated_{question}"], table[f"positive_{question}"] = risk, flags
    likeliest = probs.argmax(axis=1).tolist()
    if calibrated and getattr(predictor.settings, "ordinal", False):  # shifts would undo the order
        likeliest = (probs @ np.arange(len(classes))).round().astype(int).tolist()
    table.insert(0, "predicted", [classes[best] for best in likeliest])
    if maps:
        table["heat_map"] = [
            _draw_map(predictor, one, best, maps, n + 1)
            for (n, one), best in zip(read.items(), likeliest, strict=True)
        ]
    found = [
        own.assign(id=rows["id"][n], lesion=own["kind"].map(predictor.kinds.__getitem__))
        for n, own in zip(read, boxes, strict=False)
    ]
    listed = pd.concat(found) if found else pd.DataFrame(columns=BOX_COLUMNS)
    return rows[["id"]].join(table), listed[BOX_COLUMNS]


def _draw_map(predictor: Predictor, one: Prepared, answer: int, folder: Path, number: int) -> str:
    """Save a map under its row's number, since a file's own name may be a patient's."""
    from eyelib.explain.gradcam import grad_cam  # slow to import, and only `--maps` needs them
    from eyelib.plots import heat_map_file

    model = cast(Model, predictor.model)
    heat = grad_cam(model, to_tensor(one.pixels), answer, allow_constant=True).popitem()[1]
    if not heat.any():
        return "none: the map is constant"
    write_bytes(folder / f"{number:06d}.png", heat_map_file(*predictor.underlay(one, heat)))
    return (folder / f"{number:06d}.png").as_posix()


def _score(predictor: Predictor, rows: pd.DataFrame, result: Predicted, calibrated: bool) -> None:
    table, run = result.table.assign(label=rows["label"]), predictor.run
    table = table[table["predicted"].notna() & (table["label"] != "")]
    if 0 < (unlabelled := (rows["label"] == "").sum()) < len(rows):
        result.notes.append(f"Not scored: {unlabelled:,} with no `label` or class folder.")
    if strangers := sorted(set(table["label"]) - set(predictor.classes)):
        result.notes.append(f"Not scored, as the run has no such class:{bullet_list(strangers)}")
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
        labels, probs = labels_and_chances(table)
        probs = calibration_of(run).apply(probs) if calibrated else probs
        scores = score(labels, probs, graded=run.record["input"]["graded"])
        result.scores = {"images": len(table), **scores}
