"""Check a run folder's files against its record, so that damage is never read as a result."""

import hashlib
import math
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
from pydantic import BaseModel, Field, FiniteFloat, ValidationError
from torch.utils._pytree import tree_leaves

from eyelib.calibration import questions
from eyelib.data.own.description import Description
from eyelib.data.own.kinds import ImageKind
from eyelib.devices import seeded
from eyelib.errors import EyelibError
from eyelib.models.outputs import predict_outputs
from eyelib.training import Weights

SCORES = ("images", "accuracy", "macro_recall", "macro_f1")  # which every scored part has


class Damaged(EyelibError):
    """A file of a run isn't as the run wrote it."""

    def __init__(self, path: Path, fault: str) -> None:
        super().__init__(path, fault)

    def __str__(self) -> str:
        path, fault = self.args
        return (
            f"{path} isn't as its run wrote it: {fault}. Restore the file, or train again with "
            "another `out`."
        )


class _Data(BaseModel):
    name: str
    fingerprint: str
    classes: list[str] = Field(min_length=2)
    images: dict[str, int] = {}


class _Input(BaseModel):
    fundus: bool
    bits: int = Field(ge=8, le=16)
    graded: bool
    views: Literal["one image", "two photographs", "two crops"]
    lesions: list[str]
    image_kinds: list[ImageKind]
    reading: Description = Description()


class _Calibration(BaseModel, extra="forbid"):
    temperature: FiniteFloat = Field(gt=0)
    shifts: list[FiniteFloat]
    thresholds: dict[str, FiniteFloat | None]


class _Reference(BaseModel):
    shape: list[int]
    logits: list[float]


class _Record(BaseModel):
    status: Literal["finished"]
    method: str
    passed: dict[str, str | None]
    code: dict[str, Any]
    settings: dict[str, Any]
    data: _Data
    input: _Input
    metrics: dict[str, dict[str, float | None]]
    calibration: _Calibration | None = None
    reference: _Reference | None = None
    best_round: int = 0
    parameters: dict[str, int] = {}
    checksums: dict[str, str] = {}


def check_record(path: Path, record: dict[str, Any]) -> None:
    """Refuse a `run.json` that lacks a part, or whose parts contradict each other."""
    if record["status"] == "unfinished":  # resuming compares all of it with the new run's
        return
    try:
        known = _Record.model_validate(record, strict=True)
    except ValidationError as error:
        place = ".".join(map(str, error.errors()[0]["loc"]))
        raise Damaged(path, f"`{place}` is missing or has a wrong value") from None
    if "split_by" not in known.settings:
        raise Damaged(path, "settings are missing")
    private = known.settings.get("epsilon") and not known.metrics  # a deployment then has none
    for part in [] if private else {"validation", "test", *known.metrics}:
        if any(known.metrics.get(part, {}).get(name) is None for name in SCORES):
            raise Damaged(path, f"its {part} scores are missing")
    if fitted := known.calibration:
        asked = questions(known.data.classes, known.input.graded)
        if len(fitted.shifts) != len(known.data.classes) or set(asked) != set(fitted.thresholds):
            raise Damaged(path, "its calibration is for other classes")


def file_checksum(path: Path) -> str:
    """A file's SHA-256. A table's line ends don't count, because git changes them on Windows."""
    content = path.read_bytes()
    if path.suffix == ".csv":
        content = content.replace(b"\r\n", b"\n")
    return hashlib.sha256(content).hexdigest()


def check_checksum(path: Path, record: dict[str, Any]) -> None:
    """Refuse a file that differs from the one that the record lists, if it lists one."""
    expected = record.get("checksums", {}).get(path.name)
    if expected and file_checksum(path) != expected:
        raise Damaged(path, "it was edited, cut short, or replaced by another run's")


def check_predictions(path: Path, table: pd.DataFrame, record: dict[str, Any], part: str) -> None:
    """Refuse a table of predictions that doesn't give the scores that the record has for `part`."""
    classes, probs = record["data"]["classes"], table.filter(regex="^p_")
    if list(probs) != [f"p_{name}" for name in classes] or "group" not in table:
        raise Damaged(path, "its columns aren't those of the run's classes")
    if record["data"]["name"] == "deployment":  # its predictions stay at the sites
        return
    scores = record["metrics"][part]
    if len(table) != scores["images"]:
        raise Damaged(path, f"it has {len(table):,} rows, and the run scored {scores['images']:,}")
    if not np.allclose(probs.to_numpy(float).sum(axis=1), 1, atol=1e-3):
        raise Damaged(path, "a row's probabilities don't add up to 1")
    accuracy = (table["predicted"] == table["label"]).mean()
    if not table["label"].isin(classes).all() or abs(accuracy - scores["accuracy"]) > 1e-6:
        raise Damaged(path, "its rows don't give the accuracy that the run recorded")


def check_cohort(path: Path, table: pd.DataFrame, record: dict[str, Any]) -> None:
    """Refuse a cohort whose parts aren't of the recorded sizes."""
    sizes = record["data"]["images"] | {
        part: scores["images"] for part, scores in record["metrics"].items()
    }
    for part, size in sizes.items():
        if (rows := (table["part"] == part).sum()) != size:
            raise Damaged(path, f"it has {rows:,} {part} rows, and the run had {size:,}")
    if not {"group", "fold", "checksum"} <= set(table):
        raise Damaged(path, "a column is missing")


def check_history(path: Path, table: pd.DataFrame, record: dict[str, Any]) -> None:
    """Refuse a history that skips a round, or ends before the round that was kept."""
    rounds = table["round"].tolist()
    if rounds != list(range(1, len(rounds) + 1)) or len(rounds) < record.get("best_round", 0):
        raise Damaged(path, "rounds are missing")


def check_weights(path: Path, weights: Weights, record: dict[str, Any]) -> None:
    """Refuse weights that no training could have left, or that are too many or too few."""
    if not all(tensor.isfinite().all() for tensor in weights.values()):
        raise Damaged(path, "some weights aren't finite")
    if not any(tensor.any() for tensor in weights.values()):
        raise Damaged(path, "every weight is zero")
    if sum(tensor.numel() for tensor in weights.values()) != record["parameters"]["trained"]:
        raise Damaged(path, "it holds another model's weights")


@torch.no_grad()
def reference_logits(model: torch.nn.Module, shape: list[int]) -> list[float]:
    """The first numbers of each output for a fixed pattern, on the CPU so that machines agree."""
    device, pattern = next(model.parameters()).device, torch.arange(math.prod(shape)) % 251 / 251
    with seeded(0):  # some models keep their dropout on
        outputs = predict_outputs(model.cpu().eval(), pattern.view(1, *shape))
    model.to(device)
    tensors = [one for one in tree_leaves(outputs) if one is not None]
    return [number for tensor in tensors for number in tensor.flatten()[:16].tolist()]


def check_reference(folder: Path, model: torch.nn.Module, record: dict[str, Any]) -> None:
    """Refuse a model whose trunk or code makes it answer otherwise than the run's did."""
    if not (then := record.get("reference")):
        return
    now = reference_logits(model, then["shape"])
    if len(now) != len(then["logits"]) or not np.allclose(now, then["logits"], 1e-3, 1e-3):
        raise EyelibError(
            f"With the weights in {folder}, this model doesn't answer as the run's did. "
            "Its trunk or its code differs: open it with the same edits as it was trained with."
        )
