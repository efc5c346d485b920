"""A kept run's model, with the preprocessing that it trained with, for images that it never saw."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from PIL import Image

from eyelib.box_metrics import CONFIDENT
from eyelib.data.fundus import cropped_fundus
from eyelib.data.images import as_square, open_image
from eyelib.data.manifest import Manifest
from eyelib.data.own.columns import VIEWS
from eyelib.data.transforms import to_tensor
from eyelib.data.views import placed_views, prepare_eye
from eyelib.errors import EyelibError
from eyelib.experiments.lower_cache import encoding
from eyelib.experiments.reopen import settings_of
from eyelib.experiments.screening import Objection, image_objection, pair_objection
from eyelib.experiments.settings import Settings
from eyelib.experiments.tasks import build_classifier
from eyelib.experiments.two_view import boxes_of_eye
from eyelib.experiments.two_view_settings import TwoViewSettings
from eyelib.experiments.two_view_task import build_model
from eyelib.models.baselines import Baseline
from eyelib.models.deit import MultiscaleDeiT
from eyelib.models.mvcavit import MVCAViT
from eyelib.runs import Run


class Prepared(NamedTuple):
    """One image, or one eye, as the model takes it."""

    pixels: np.ndarray
    shown: Image.Image | np.ndarray  # what a heat map is laid over
    windows: dict[int, np.ndarray]  # of the views whose boxes can be placed
    objections: list[Objection]


@dataclass(frozen=True)
class Predictor:
    """Nothing that it sees is cached."""

    run: Run
    device: str = "auto"

    @cached_property
    def settings(self) -> Settings | TwoViewSettings:
        return settings_of(self.run, self.device)

    @property
    def classes(self) -> list[str]:
        return self.run.record["data"]["classes"]

    @property
    def kinds(self) -> list[str]:
        """The kinds of lesion that it draws boxes for, if any."""
        return self.run.record["input"]["lesions"]

    @cached_property
    def model(self) -> MultiscaleDeiT | Baseline | MVCAViT:
        model: MultiscaleDeiT | Baseline | MVCAViT
        if isinstance(self.settings, Settings):
            model = build_classifier(self.settings, len(self.classes))
        else:
            model = build_model(self.settings, bool(self.kinds), len(self.classes), len(self.kinds))
        self.run.load_into(model)
        return model.to(self.settings.device).eval()

    def as_in_training(self, table: pd.DataFrame) -> pd.DataFrame:
        """`table`, with the columns of files that this model reads, or an error that names them."""
        settings, views = self.settings, self.run.record["input"]["views"]
        single = "image" in table and table["image"].notna().all()
        if isinstance(settings, Settings):
            if not single:
                raise EyelibError("This run reads one image at a time. List them under `image`.")
            return table.drop(columns=["macula", "disc"], errors="ignore")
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
        """Decode and screen a row of `as_in_training`. An unreadable file raises as Pillow does."""
        stored, settings, row = self.run.record["input"], self.settings, row.dropna()
        files = row[[view for view in VIEWS if view in row]]
        if "" in files.to_numpy():
            raise ValueError("a file's cell is empty")
        bits, frame = int(row.get("bits", stored["bits"])), row.get("frame")
        opened = {file: open_image(Path(file), bits, frame) for file in set(files)}
        objections = self._objections([opened[file] for file in files], row)
        if isinstance(settings, Settings):
            image = opened[row["image"]]
            image = cropped_fundus(image) if stored["fundus"] else image
            pixels = as_square(image, settings.image_size)
            image.thumbnail((1024, 1024))
            return Prepared(pixels, image, {}, objections)
        alone = Manifest("table", Path(), row.to_frame().T, fundus=True)
        photographs = [opened[row[view]] for view in alone.views]
        pixels, windows = prepare_eye(alone, 0, settings.image_size, settings.enhance, photographs)
        order = [1, 0] if settings.single_view == "disc" else [0, 1]
        placed = {n: windows[v] for n, v in enumerate(order) if v in placed_views(alone, 0)}
        return Prepared(pixels[order], pixels[order], placed, objections)

    def _objections(self, images: list[Image.Image], row: pd.Series) -> list[Objection]:
        stored = self.run.record["input"]
        stored = stored | stored.get("reading", {}) | row.filter(["surround"]).to_dict()
        found = [image_objection(image, stored) for image in images]
        paired = stored["views"] == "two photographs" and row.get("views") != "checked"
        alone = getattr(self.settings, "variant", "") == "m1" and images[0] is images[-1]
        if paired and not alone and not any(one and one.fatal for one in found):
            found.append(pair_objection([images[0], images[1]]))
        return [one for one in dict.fromkeys(found) if one]

    @torch.no_grad()
    def answer(self, batch: list[Prepared]) -> tuple[np.ndarray, list[pd.DataFrame]]:
        """Probabilities (batch, classes), and each eye's confident boxes if it draws any."""
        model, boxes = self.model, []
        images = to_tensor(np.stack([one.pixels for one in batch]), self.settings.device)
        if isinstance(model, MVCAViT):
            assert isinstance(self.settings, TwoViewSettings)
            encode = encoding(model, self.settings, keep=False)
            logits, proposals = model.decode(encode(images), model.mix)
            for eye, one in enumerate(batch if proposals else []):
                found = boxes_of_eye(proposals, eye, one.windows)
                boxes.append(found[found["score"] >= CONFIDENT])
        else:
            logits = model.predict(images)
        return logits.cpu().double().softmax(dim=1).numpy(), boxes
