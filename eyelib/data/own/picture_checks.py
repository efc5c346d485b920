"""What a user's pictures show that would give a wrong result, or that deserves a second look."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from scipy.stats import binom

from eyelib.cache import cached_array
from eyelib.data.images import decoding_key
from eyelib.data.manifest import Manifest
from eyelib.data.own.description import Description
from eyelib.data.own.patients import eye_marks
from eyelib.data.own.view_pairs import FAULTS, view_fault
from eyelib.data.problems import Problem
from eyelib.data.survey import glance, modality_of, survey, usual_kinds

SOME_PHOTOGRAPHS = 0.1  # the share of images that makes an unstated modality matter
# The share of each verdict in a sound table: somewhat over that in DeepDRiD as published
USUAL_ALARMS = {"swapped": 0.025, "different eyes": 0.025, "same picture": 0.06}
TRUST_THEM = "Mend them, or once you have looked, say `views: checked` in the description."


def of_pictures(manifest: Manifest, stated: Description) -> tuple[list[Problem], list[Problem]]:
    """The faults that stop a run, and the doubts that the audit and a chapter's banner name."""
    seen, files = survey(manifest), manifest.photographs.ids
    photographs = (seen["kind"] == "fundus").mean()
    faults, doubts = [], []

    def each(kind: str, chosen: np.ndarray) -> list[Problem]:
        return [Problem(kind, detail=name) for name in files[chosen]]

    if not (stated.modality or manifest.fundus) and photographs >= SOME_PHOTOGRAPHS:
        kind = (
            "Some images look like fundus photographs. Write a description beside the data, with "
            "the same name and the extension .yml. `modality: fundus` in it removes their "
            "surround and any text there, and `modality: other` keeps them whole."
        )
        faults.append(Problem(kind))
    elif stated.modality == "oct" and photographs > 0.5:
        faults.append(Problem("These are fundus photographs, not OCT scans. Correct `modality`."))
    elif manifest.fundus and (seen["kind"] == "oct").mean() > 0.5:
        faults.append(
            Problem("These are OCT scans, which cropping would spoil. Correct `modality`.")
        )
    if stated.surround != "any":
        kind = (
            "No black or white surround was found in these photographs, but one of another colour, "
            "as when a DICOM file mislabels its colours. Export them again, or say `surround: any` "
            "in the description to use them whole, with any text in them."
        )
        faults += each(kind, seen["surround"] == "coloured")
    doubts += used_whole(manifest)
    odd = ~np.isin(seen["kind"], usual_kinds(manifest))
    doubts += each("Some images are blank, or look unlike the rest. They are used.", odd)
    if modality_of(manifest) == "oct":
        kind = "No band of retina was found in some scans, so the improved recipe uses them whole."
        doubts += each(kind, ~seen["band"])
    if len(manifest.views) == 2 and stated.views != "checked":
        faults += _of_names(manifest)
        for fault, found in _of_pairs(manifest, seen).items():
            # A few alarms may be false ones. More than those explain is a mistake in the table.
            too_many = binom.sf(len(found) - 1, len(manifest), USUAL_ALARMS[fault]) < 0.01
            kind = f"In some rows, {FAULTS[fault]}. " + (
                TRUST_THEM if too_many else "Look at them."
            )
            (faults if too_many else doubts).extend(Problem(kind, *place) for place in found)
    return faults, doubts


def used_whole(manifest: Manifest) -> list[Problem]:
    """The fundus photographs that have no black or white surround to remove."""
    whole = np.isin(survey(manifest)["surround"], ["none", "coloured"])
    kind = "No surround was found in some photographs, so any text in them stays."
    return [Problem(kind, detail=name) for name in manifest.photographs.ids[whole]]


def _of_names(manifest: Manifest) -> Iterator[Problem]:
    """Pairs of views that their files, or the files' names, show to be wrong."""
    table, files = manifest.table, manifest.photographs
    contents = table[manifest.views].map(dict(zip(files.ids, files.checksums, strict=True)).get)
    names = pd.concat([table["macula"], table["disc"]], keys=manifest.views)
    eyes = eye_marks(names.str.rsplit("/", n=1).str[-1])[1]
    says = {view: names.str.contains(view, case=False) for view in manifest.views}
    says = {"macula": says["macula"] & ~says["disc"], "disc": says["disc"] & ~says["macula"]}
    faulty = {
        "the two views are the same file. With one photograph of each eye, list it under `image`": (
            contents["macula"] == contents["disc"]
        ),
        "one view is named as a left eye's, and the other as a right eye's": (
            (eyes["macula"] != eyes["disc"]) & (eyes["macula"] != "") & (eyes["disc"] != "")
        ),
        "the files' names say that the views are swapped": (
            says["disc"]["macula"] & says["macula"]["disc"]
        ),
    }
    for fault, rows in faulty.items():
        for where, macula, disc in table[rows][["where", *manifest.views]].to_numpy():
            yield Problem(f"In these rows, {fault}. {TRUST_THEM}", where, f"{macula} and {disc}")


def _of_pairs(manifest: Manifest, seen: np.ndarray) -> dict[str, list[tuple[str, str]]]:
    """Where each kind of fault is, by what the two photographs show."""
    rows = manifest.table[manifest.views].apply(pd.Index(manifest.photographs.ids).get_indexer)

    def judge() -> np.ndarray:
        return np.array([view_fault(*seen["grey"][pair]) or "" for pair in rows.to_numpy()])

    key = decoding_key(manifest, glance, view_fault, rows.to_csv())
    verdicts = cached_array("duplicates", key, judge, manifest.owner)
    table = manifest.table.assign(files=manifest.table["macula"] + " and " + manifest.table["disc"])
    judged = (table["macula"] != table["disc"]) & (seen["kind"][rows] == "fundus").all(axis=1)
    return {
        fault: list(table[(verdicts == fault) & judged][["where", "files"]].itertuples(index=False))
        for fault in FAULTS
    }
