"""Score an idea on five folds in seconds: describe each image once, and fit only a closed form."""

from copy import deepcopy

import numpy as np
import pandas as pd
import torch

from eyelib.data.manifest import Manifest
from eyelib.data.splits import FOLDS
from eyelib.errors import EyelibError
from eyelib.experiments.cohort import cohort_table, rows_of
from eyelib.experiments.improved import Improved, features_of
from eyelib.experiments.improved_settings import ImprovedSettings
from eyelib.experiments.running import on_this_machine
from eyelib.metrics import score
from eyelib.models.linear_heads import Sums, added


def screen(manifest: Manifest, settings: ImprovedSettings) -> pd.DataFrame:
    """A row of validation scores for each fold, with the trunk frozen and no flips.

    Data that has its own split has one row.
    """
    if not isinstance(settings, ImprovedSettings):
        raise EyelibError('Only the improved recipe has a closed form. Give `recipe="improved"`.')
    manifest = Improved(settings).select(manifest)
    settings = on_this_machine(settings).for_data(manifest)
    method, classes, scores = Improved(settings), len(manifest.classes), {}
    model = method.build_model(classes)
    rows, labels = np.arange(len(manifest)), torch.from_numpy(manifest.labels)
    features = features_of(method.task(model, manifest), rows, settings.precision)
    for fold in range(1 if "split" in manifest.table else FOLDS):
        cohort, head = cohort_table(manifest, settings.but(fold=fold)), deepcopy(model.head).cpu()
        train, validation = rows_of(cohort, "train"), rows_of(cohort, "validation")
        sums = [Sums.of(copy[train], labels[train], classes) for copy in features]
        head.fit(added(sums), settings.shrinkage)
        probs = head(features[0, validation]).detach().double().softmax(dim=1).numpy()
        scores[fold] = score(manifest.labels[validation], probs, bool(manifest.grades))
    return pd.DataFrame(scores).T.rename_axis("fold")
