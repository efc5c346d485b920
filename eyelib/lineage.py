"""Which images and patients a model's weights have learnt from, so that none is later a test."""

import pandas as pd
from torch import nn

from eyelib.data.manifest import OWN
from eyelib.errors import EyelibError
from eyelib.storage import digest

Seen = frozenset[tuple[str, str]]  # a part, and an image's checksum or a digest of a patient's id
# A model that saw a patient in the first of these parts can't be scored on them in the others.
LEAKS = {"train": ["validation", "test", "external"], "validation": ["test", "external"]}


def seen_in(cohort: pd.DataFrame, data: str) -> Seen:
    """What shapes a model that trains on `cohort`, a `cohort.csv` of the data set named `data`."""
    identifiers = _identifiers(cohort[cohort["part"].isin(LEAKS)], data)
    return frozenset(zip(cohort["part"][identifiers.index], identifiers, strict=True))


def mark(model: nn.Module, seen: Seen) -> None:
    """Note on each layer that trains what it has `seen`, as it may become part of another model."""
    note = {"seen": seen}
    for layer in model.modules():
        if any(weights.requires_grad for weights in layer.parameters(recurse=False)):
            vars(layer)["_eyelib"] = note


def seen_by(model: nn.Module) -> Seen:
    """All that `mark` has noted on a model's layers."""
    notes = {
        vars(layer)["_eyelib"]["seen"] for layer in model.modules() if "_eyelib" in vars(layer)
    }
    return frozenset().union(*notes)


def refuse_leak(seen: Seen, source: str, cohort: pd.DataFrame, data: str) -> None:
    """Stop if the weights from `source` have `seen` any patient whom `cohort` holds out."""
    identifiers = _identifiers(cohort, data)
    for then, now in LEAKS.items():
        known = identifiers[identifiers.isin({one for part, one in seen if part == then})]
        leaked = cohort["group"].isin(cohort["group"][known.index]) & cohort["part"].isin(now)
        if leaked.any():
            raise EyelibError(
                f"{source} had in its {then} part the patients of {leaked.sum():,} of this run's "
                "validation or test images, so the scores would leak. Use the same `fold` and "
                "split, or other patients. If strangers merely share ids, give yours a prefix."
            )


def _identifiers(cohort: pd.DataFrame, data: str) -> pd.Series:
    """Each row's checksum, and then its patient. Any two tables of a user's may share patients."""
    scope, patients = "own" if data in OWN else data, cohort.get("patient", pd.Series(dtype=str))
    return pd.concat([cohort["checksum"], patients.map(lambda one: digest(scope, str(one)))])
