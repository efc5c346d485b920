"""A kept run's model, with the preprocessing that it trained with, for images that it never saw."""

from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from PIL import Image
from torch import Tensor, nn

from eyelib.box_metrics import CONFIDENT
from eyelib.data.fundus import cropped_fundus, isolate_fundus
from eyelib.data.images import as_square, open_image
from eyelib.data.manifest import Manifest
from eyelib.data.own.columns import VIEWS
from eyelib.data.own.screening import Objection, image_objection, pair_objection
from eyelib.data.transforms import to_tensor
from eyelib.data.views import cut_views, framed_views, placed_views
from eyelib.errors import EyelibError
from eyelib.experiments.frozen_cache import cached_early_layers
from eyelib.experiments.method import Method
from eyelib.experiments.reopen import method_of, model_of
from eyelib.experiments.two_view import boxes_of_eye
from eyelib.models.outputs import logits_of, predict_logits, predict_outputs
from eyelib.runs import Run

NO_BAND = Objection("no band of retina was found, so it was used whole", fatal=False)
LARGEST_MAP = 1024  # pixels


class Prepared(NamedTuple):
    """One image, or one eye, as the model takes it."""

    pixels: np.ndarray
    pictures: list[Image.Image]  # each view in its own colours and proportions
    windows: dict[int, np.ndarray]  # of the views whose boxes can be placed
    objections: list[Objection]


class Predictor:
    """For a model of one image. Nothing that it sees is cached."""

    def __init__(self, run: Run, method: Method, model: nn.Module | None) -> None:
        self.run, self.stored = run, run.record["input"]
        self.settings: Any = method.settings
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
        pixels, band = self.settings.framing.apply(image)
        if self.settings.framing.band and not band and not objections:
            objections.append(NO_BAND)
        return Prepared(pixels, [image], {}, objections)

    @torch.no_grad()
    def answer(self, batch: list[Prepared]) -> tuple[np.ndarray, list[pd.DataFrame]]:
        """Probabilities (batch, classes), and each eye's confident boxes if it draws any."""
        images = to_tensor(np.stack([one.pixels for one in batch]), self.settings.device)
        logits, boxes = self._forward(images, batch)
        return logits.cpu().double().softmax(dim=1).numpy(), boxes

    def underlay(self, one: Prepared, heat: np.ndarray) -> tuple[Any, np.ndarray]:
        """The picture to lay a map of `one.pixels` over, and that map in the picture's shape."""
        heat = self.settings.framing.undo(heat, picture := one.pictures[0].copy())
        picture.thumbnail((LARGEST_MAP, LARGEST_MAP))
        return picture, heat

    def _forward(self, images: Tensor, batch: list[Prepared]) -> tuple[Tensor, list[pd.DataFrame]]:
        return predict_logits(self.model, images), []

    def _open(self, row: pd.Series) -> tuple[list[Image.Image], list[Objection]]:
        """Each of a row's files, once."""
        files = dict.fromkeys(row[[view for view in VIEWS if view in row]])
        if "" in files:
            raise ValueError("a file's cell is empty")
        bits, frame = int(row.get("bits", self.stored["bits"])), row.get("frame")
        opened = [open_image(Path(at), bits, frame, self.settings.framing.draft) for at in files]
        known = self.stored | self.stored.get("reading", {}) | row.filter(["surround"]).to_dict()
        found = dict.fromkeys(image_objection(image, known) for image in opened)
        return opened, [one for one in found if one]


class EyePredictor(Predictor):
    """For a model of two views."""

    def as_in_training(self, table: pd.DataFrame) -> pd.DataFrame:
        settings, views = self.settings, self.stored["views"]
        single = "image" in table and table["image"].notna().all()
        if single and (views != "two photographs" or settings.views == 1):
            table = table.assign(macula=table["image"], disc=table["image"])
        if not {"macula", "disc"} <= set(table) or table["disc"].isna().any():
            raise EyelibError(
                "This run reads two photographs of each eye. Name one eye's two files, the "
                "macula's first, or give a table with the columns `macula` and `disc`."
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
        cut = cut_views(row, [isolate_fundus(one) for one in photographs])
        pictures = [picture for picture, _ in cut]
        paired = self.stored["views"] == "two photographs" and row.get("views") != "checked"
        alone = settings.views == 1 and len(photographs) == 1
        if paired and not alone and not any(one.fatal for one in objections):
            # A mean over the views doesn't depend on their order, though a box's place does.
            any_order = settings.recipe == "improved" and settings.views == 2 and not self.kinds
            objections += filter(None, [pair_objection(pictures, any_order)])
        pixels, windows = framed_views(cut, settings.image_size, settings.enhance)
        order = [1, 0] if settings.single_view == "disc" else [0, 1]
        known = placed_views(Manifest("table", Path(), row.to_frame().T), 0)
        placed = {n: windows[v] for n, v in enumerate(order) if v in known}
        return Prepared(pixels[order], [pictures[view] for view in order], placed, objections)

    def underlay(self, one: Prepared, heat: np.ndarray) -> tuple[Any, np.ndarray]:
        shown = one.pictures[: self.settings.views]
        return np.stack([as_square(view, LARGEST_MAP // 2) for view in shown]), heat[: len(shown)]

    def _forward(self, images: Tensor, batch: list[Prepared]) -> tuple[Tensor, list[pd.DataFrame]]:
        rounded = getattr(self.settings, "caches_lower_layers", False)
        with cached_early_layers(self.model, store=False) if rounded else nullcontext():
            outputs = predict_outputs(self.model, images)
        if not (proposals := getattr(outputs, "proposals", None)):
            return logits_of(outputs), []
        merging = self.settings.merging
        boxes = [boxes_of_eye(proposals, n, one.windows, merging) for n, one in enumerate(batch)]
        return logits_of(outputs), [found[found["score"] >= CONFIDENT] for found in boxes]


def predictor_for(
    run: Run, device: str = "auto", model: nn.Module | None = None, checkpoint: Path | None = None
) -> Predictor:
    """A run's predictor. `model` and `checkpoint` are as in `open_run`."""
    method = method_of(run, device, checkpoint)
    return (EyePredictor if method.settings.by_eye else Predictor)(run, method, model)
