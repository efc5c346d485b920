"""One real site's data, checked against the study and split, with no PyTorch needed yet."""

import json
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from eyelib.data.catalogue import load_dataset
from eyelib.data.groups import find_groups
from eyelib.data.manifest import Manifest
from eyelib.data.splits import FEWEST_GROUPS, split_rows, with_validation
from eyelib.deployment.study import Study
from eyelib.errors import EyelibError, Refusal
from eyelib.migrations import updated_settings
from eyelib.storage import make_private, write_bytes


@dataclass(frozen=True)
class Site:
    """`folder` is the site's own, where it keeps what it must remember of each run."""

    folder: Path
    data: Path
    study: Study
    settings: Any  # of either recipe

    @cached_property
    def manifest(self) -> Manifest:
        """Its images, with the agreed classes in the agreed order. It may lack some of them."""
        own = load_dataset(self.data).photographs
        # A mistaken layout can make labels of patients' ids, so the labels aren't sent.
        if strangers := [label for label in own.classes if label not in self.study.labels]:
            raise Refusal(
                f"{len(strangers)} of its labels aren't among the study's classes",
                f"Rename these, or add them to `leave_out`: {', '.join(strangers)}. The study "
                f"has: {', '.join(self.study.labels)}.",
            )
        if own.fundus != (self.study.modality == "fundus"):
            raise Refusal(f"its description doesn't say `modality: {self.study.modality}`")
        return replace(own, grades=tuple(self.study.labels))

    @cached_property
    def parts(self) -> np.ndarray:
        """Each row's part. A class with too few patients here to split is all for training."""
        manifest, settings = self.manifest, self.settings
        labels, given = manifest.table["label"].to_numpy(), manifest.table.get("split")
        parts = np.full(len(labels), "train", object) if given is None else given.to_numpy(object)
        # A split that we made would move with each image, which the guarantee doesn't allow for.
        if settings.epsilon or "validation" in parts:
            return parts
        groups = find_groups(manifest)
        few = pd.Series(groups).groupby(labels).transform("nunique") < FEWEST_GROUPS
        rest, parts = ~np.isin(groups, groups[few]), parts.copy()
        try:
            if given is None:
                split = split_rows(labels[rest], groups[rest], settings.fold, settings.split_seed)
                parts[rest] = split["part"]
            else:
                seed = settings.split_seed
                parts[rest] = with_validation(parts[rest], labels[rest], groups[rest], seed)
        except EyelibError as error:
            raise Refusal("it has too few patients to split", str(error)) from error
        return parts

    def rows(self, part: str) -> np.ndarray:
        return np.flatnonzero(self.parts == part)

    def memory(self, run: str) -> Path:
        """The folder for one run. The data must stay as it was when that run began."""
        if not run.isalnum():
            raise Refusal("the run's id isn't one that eyelib makes")
        make_private(folder := self.folder / "runs" / run)
        agreed = self.settings.model_dump(mode="json", exclude={"device", "precision"})
        if not (seen := folder / "data.txt").exists():
            write_bytes(seen, (self.manifest.fingerprint + json.dumps(agreed)).encode())
        stored = seen.read_text(encoding="utf-8")
        data, settings = stored[:64], updated_settings(json.loads(stored[64:]))
        if (data, settings) != (self.manifest.fingerprint, agreed):
            raise Refusal("its data or the settings have changed since the run began")
        return folder
