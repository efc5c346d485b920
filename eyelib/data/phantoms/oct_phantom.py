"""The OCT phantom: a drawn data set with OCTDL's classes, and its faults planted on purpose."""

import io
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from eyelib.cache import cached_drawings
from eyelib.data.manifest import Manifest
from eyelib.data.phantoms.oct_drawing import Scanner, draw_scan, lesion_mask
from eyelib.fingerprint import fingerprint

SHARES = {"AMD": 0.42, "DME": 0.1, "ERM": 0.1, "NO": 0.2, "RAO": 0.04, "RVO": 0.08, "VID": 0.06}
SCANNERS = {
    "scanner A": Scanner(gain=0.90, floor=0.05, speckle=0.35, blur=0.6),
    "scanner B": Scanner(gain=0.75, floor=0.10, speckle=0.45, blur=0.7),
    "scanner C": Scanner(gain=0.85, floor=0.03, speckle=0.40, blur=0.9),
}
REGISTERED_TWICE = 0.04  # the share of patients with a scan filed again under a second id


def oct_phantom(patients: int = 400, seed: int = 0) -> Manifest:
    """Draw about `patients` patients into the cache. The column `copy_of` names planted copies."""
    table = _plan(patients, seed)
    drawings = {scan["image"]: partial(_as_filed, scan) for scan in table.to_dict("records")}
    root = cached_drawings(fingerprint(oct_phantom, patients, seed), drawings)
    drawn = table.set_index("image")[["label", "anatomy", "number"]]
    listed = table[["image", "label", "patient", "site", "copy_of"]]
    return Manifest("phantom", root, listed, outline=partial(_outline, drawn))


def _as_filed(scan: dict[str, Any]) -> bytes:
    pixels = draw_scan(scan["label"], scan["anatomy"], scan["number"], SCANNERS[scan["site"]])
    encoded = io.BytesIO()
    Image.fromarray(pixels).save(encoded, "JPEG", quality=scan["quality"])
    return encoded.getvalue()


def _outline(drawn: pd.DataFrame, name: str) -> np.ndarray:
    return lesion_mask(*drawn.loc[name])


def _plan(patients: int, seed: int) -> pd.DataFrame:
    """One row for each scan: whose it is, and all that is needed to draw it."""
    random = np.random.default_rng(seed)
    labels = [name for name, share in SHARES.items() for _ in range(max(4, int(share * patients)))]
    scans: list[dict[str, object]] = []
    for patient, label in enumerate(labels):
        person = {
            "label": label,
            "patient": f"{patient:04d}",
            "site": str(random.choice(list(SCANNERS))),
            "anatomy": int(random.integers(2**31)),
            "quality": 92,
            "copy_of": "",
        }
        scans += [{**person, "number": number} for number in range(1, random.integers(2, 6))]
        if random.random() < REGISTERED_TWICE:
            again = {"patient": f"{patient:04d}b", "copy_of": _file_name(scans[-1])}
            scans.append({**scans[-1], **again, "quality": int(random.choice([92, 70]))})
    return pd.DataFrame([{**scan, "image": _file_name(scan)} for scan in scans])


def _file_name(scan: dict[str, object]) -> str:
    return f"{scan['label']}/{str(scan['label']).lower()}_{scan['patient']}_{scan['number']}.jpg"
