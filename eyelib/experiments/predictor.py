"""A kept run's model, with the preprocessing that it trained with, for images that it never saw."""

from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from PIL import Image
from torch import Tensor, nn

from eyelib.box_metrics import CONFIDENT
from eyelib.data.fundus import cropped_fundus
from eyelib.data.images import as_square, open_image
from eyelib.data.manifest import Manifest
from eyelib.data.own.columns import VIEWS
from eyelib.data.own.screening import Objection, image_objection, pair_objection
from eyelib.data.transforms import to_tensor
from eyelib.data.views import placed_views, prepare_eye
from eyelib.errors import EyelibError
from eyelib.experiments.frozen_cache import cached_early_layers
from eyelib.experiments.reopen import method_of, model_of
from eyelib.experiments.two_view import boxes_of_eye
from eyelib.models.outputs import logits_of, predict_logits, predict_outputs
from eyelib.runs import Run


class Prepared(NamedTuple):
    """One image, or one eye, as the model takes it."""

    pixels: np.ndarray
    shown: Image.Image | np.ndarray  # what a heat map is laid over
    windows: dict[int, np.ndarray]  # of the views whose boxes can be placed
    objections: list[Objection]


class Predictor:
    """For a model of one image. Nothing that it sees is cached."""

    two_views = False

    def __init__(
        self, run: Run, device: str, model: nn.Module | None, checkpoint: Path | None
    ) -> None:
        method = method_of(run, device, checkpoint)
        self.run, self.settings, self.stored = run, method.settings, run.record["input"]
        self.classes: list[str] = run.record["data"]["classes"]
        self.kinds: list[str] = self.stored["lesions"]  # those that it draws boxes for
        self.model = model_of(run, method, model).to(self.settings.device)

    def as_in_training(self, table: pd.DataFrame) -> pd.DataFrame:
        """`table`, with the columns of files that this model reads, or an error that names them."""
        if "image" not in table or table["image"].isna().any():
            raise EyelibError("This run reads one image at a time. List them under `image`.")
        return table.drop(columns=["macula", "disc"], errors="ignore")

    def prepare(self, row: pd.Series) -> Prepared:
        """Decode and screen a row of `as_in_training`. An unreadable file raises as Pillow does."""
        (image,), objections = self._open(row.dropna())
        image = cropped_fundus(image) if self.stored["fundus"] else image
        pixels = as_square(image, self.settings.image_size)
        image.thumbnail((1024, 1024))
        return Prepared(pixels, image, {}, objections)

    @torch.no_grad()
    def answer(self, batch: list[Prepared]) -> tuple[np.ndarray, list[pd.DataFrame]]:
        """Probabilities (batch, classes), and each eye's confident boxes if it draws any."""
        images = to_tensor(np.stack([one.pixels for one in batch]), self.settings.device)
        logits, boxes = self._forward(images, batch)
        return logits.cpu().double().softmax(dim=1).numpy(), boxes

    def _forward(self, images: Tensor, batch: list[Prepared]) -> tuple[Tensor, list[pd.DataFrame]]:
        return predict_logits(self.model, images), []

    def _open(self, row: pd.Series) -> tuple[list[Image.Image], list[Objection]]:
        files = row[[view for view in VIEWS if view in row]]
        if "" in files.to_numpy():
            raise ValueError("a file's cell is empty")
        bits, frame = int(row.get("bits", self.stored["bits"])), row.get("frame")
        opened = {file: open_image(Path(file), bits, frame) for file in dict.fromkeys(files)}
        known = self.stored | self.stored.get("reading", {}) | row.filter(["surround"]).to_dict()
        found = dict.fromkeys(image_objection(image, known) for image in opened.values())
        return [opened[file] for file in files], [one for one in found if one]


class EyePredictor(Predictor):
    """For a model of two views."""

    two_views = True

    def as_in_training(self, table: pd.DataFrame) -> pd.DataFrame:
        settings, views = self.settings, self.stored["views"]
        single = "image" in table and table["image"].notna().all()
        if single and (views != "two photographs" or settings.variant == "m1"):
            table = table.assign(macula=table["image"], disc=table["image"])
        if not {"macula", "disc"} <= set(table) or table["disc"].isna().any():
            raise EyelibError(
                "This run reads two photographs of each eye. Give a table with the columns "
                "`macula` and `disc`."
            )
        table = table.drop(columns="image", errors="ignore")
        if views != "two crops" or settings.single_view == "whole":
            return table.drop(columns=["disc_x", "disc_y"], errors="ignore")
        places = table.reindex(columns=["disc_x", "disc_y"])
        if places.isna().all().any() or ((places < 0) | (places > 1)).any(axis=None):
            raise EyelibError(
                "This run trained on two crops, placed by the optic disc. Give a table with the "
                "disc's centre in `disc_x` and `disc_y`, as shares of the photograph from 0 to 1."
            )
        return table

    def prepare(self, row: pd.Series) -> Prepared:
        settings, row = self.settings, row.dropna()
        photographs, objections = self._open(row)
        paired = self.stored["views"] == "two photographs" and row.get("views") != "checked"
        alone = settings.variant == "m1" and row["macula"] == row["disc"]
        if paired and not alone and not any(one.fatal for one in objections):
            objections += filter(None, [pair_objection(photographs)])
        eye = Manifest("table", Path(), row.to_frame().T, fundus=True)
        pixels, windows = prepare_eye(eye, 0, settings.image_size, settings.enhance, photographs)
        order = [1, 0] if settings.single_view == "disc" else [0, 1]
        placed = {n: windows[v] for n, v in enumerate(order) if v in placed_views(eye, 0)}
        return Prepared(pixels[order], pixels[order], placed, objections)

    def _forward(self, images: Tensor, batch: list[Prepared]) -> tuple[Tensor, list[pd.DataFrame]]:
        rounded = self.settings.caches_lower_layers
        with cached_early_layers(self.model, store=False) if rounded else nullcontext():
            outputs = predict_outputs(self.model, images)
        proposals = getattr(outputs, "proposals", None)
        boxes = [boxes_of_eye(proposals, eye, one.windows) for eye, one in enumerate(batch)]
        return logits_of(outputs), [found[found["score"] >= CONFIDENT] for found in boxes]


def predictor_for(
    run: Run, device: str = "auto", model: nn.Module | None = None, checkpoint: Path | None = None
) -> Predictor:
    """A run's predictor. `model` and `checkpoint` are as in `open_run`."""
    kind = EyePredictor if run.record["method"] == "two_view" else Predictor
    return kind(run, device, model, checkpoint)
