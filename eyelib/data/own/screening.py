"""Decide whether a model may answer for an image, by what the model was trained on."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from PIL import Image

from eyelib.data.copies import for_comparing
from eyelib.data.fundus import surround_of
from eyelib.data.own.kinds import IN_WORDS, kind_of
from eyelib.data.own.view_pairs import FAULTS, view_fault


class Objection(NamedTuple):
    """Something wrong with an input. If it is `fatal`, an answer would mean nothing."""

    reason: str
    fatal: bool = True


def image_objection(image: Image.Image, trained_on: dict[str, Any]) -> Objection | None:
    """What is wrong with an image, for a run whose record's `input` is `trained_on`."""
    kind, known = kind_of(image), trained_on["image_kinds"]
    if kind == "other" and not known:
        reason = f"it is {IN_WORDS[kind]}, and the run doesn't record what it trained on"
        return Objection(reason, fatal=False)
    if kind not in (known or ["oct"]):
        return Objection(f"it seems to be {IN_WORDS[kind]}, unlike this model's training images")
    surround = surround_of(image) if trained_on["fundus"] else "blank"
    if surround == "coloured" and trained_on.get("surround") != "any":
        return Objection("its surround isn't black or white, so its colours may be mislabelled")
    if surround != "blank":
        return Objection("no surround was found, so it was used whole", fatal=False)
    return None


def pair_objection(cropped: Sequence[Image.Image], any_order: bool = False) -> Objection | None:
    """What is wrong with an eye's `cropped` macula and disc photographs, as a pair."""
    if cropped[0] == cropped[1]:
        return Objection("the two views are the same picture")
    fault = view_fault(*(for_comparing(one)[0] for one in cropped))
    if not fault or (any_order and fault == "swapped"):
        return None
    # Training sets hold eyes whose one field was photographed twice, so models have met those.
    return Objection(FAULTS[fault], fatal=fault != "same picture")
