"""All that reads the run folders of earlier releases. Format 1 is that of eyelib 0.1 to 0.7."""

from typing import Any, TypeVar

import numpy as np
import pandas as pd

from eyelib.data.boxes import KINDS
from eyelib.data.groups import find_groups
from eyelib.data.manifest import Manifest

Record = dict[str, Any]
Tensor = TypeVar("Tensor")  # a site greets the coordinator without importing PyTorch
# Settings that format 1 may lack, with the values that describe its runs
LATER = {
    **dict.fromkeys(["holdout_site", "lora_alpha", "checkpoint", "init"]),
    **{"recipe": "published", "loss": "cross_entropy", "focal_gamma": 2.0},
    **{"strategy": "fedavg", "proximal_mu": 0.01, "server_rate": 0.01},
}
LATER_FOR_PAPER_1 = {
    **{"cache_teacher": True, "baseline": None, "trains": "adapters", "encoder_rate": 0.05},
    **{"label_smoothing": 0.0, "epsilon": None, "delta": 1e-5, "sampling_rate": 0.25, "clip": 1.0},
}
LATER_FOR_PAPER_2 = {"single_view": "macula", "only_network": None, "hold_out": False}
HAD_PATIENTS = dict.fromkeys(["octdl", "deepdrid", "phantom", "fundus_phantom"], True)
HAD_PATIENTS |= {"clinic_phantom": True, "idrid": False, "drtid": False, "eye_disease": False}
# The DINOv2 baseline's runs hold these, though no gradient reached them from 0.5 on.
NEVER_TRAINED = ("encoder.embeddings.position_embeddings", "encoder.embeddings.mask_token")


def update_record(record: Record) -> None:
    """Fill in all that format 1 didn't write. Its trunk and its reference logits stay unknown."""
    if record["format_version"] > 1:
        return
    settings = record["settings"] = updated_settings(record["settings"])
    name, paired = record["data"]["name"], "variant" in settings
    paper_1 = "private" if settings.get("epsilon") else "federated_deit"
    record.setdefault("method", "two_view" if paired else paper_1)
    record.setdefault("passed", {})
    record.setdefault("code", {})  # it was written only at the end
    # Before 0.3, the preprocessing followed from the data set's name.
    fundus = name not in ("octdl", "phantom", "folder")
    by_name = {
        "fundus": fundus,
        "bits": 16,
        "graded": fundus and name != "eye_disease",
        "views": ("two crops" if name == "idrid" else "two photographs") if paired else "one image",
        "lesions": KINDS if paired and name in ("idrid", "fundus_phantom") else [],
    }
    read = record.setdefault("input", by_name)
    kinds = ["oct"] if name in ("octdl", "phantom", "clinic_phantom") else []
    if read["fundus"]:
        kinds = ["fundus", "other"] if name == "eye_disease" else ["fundus"]  # it has outer eyes
    read.setdefault("image_kinds", kinds)
    read.setdefault("patients", HAD_PATIENTS.get(name))


def updated_settings(settings: Record) -> Record:
    """A run's or a site's stored settings, with those that came later."""
    if settings.get("recipe") == "improved":
        return settings
    return LATER | (LATER_FOR_PAPER_2 if "variant" in settings else LATER_FOR_PAPER_1) | settings


def split_weights(record: Record, weights: dict[str, Tensor]) -> tuple[dict[str, Tensor], ...]:
    """Stored `weights` as those that today's model trains, and those that it keeps frozen."""
    if record.get("format_version") != 1 or record["settings"].get("baseline") != "dinov2":
        return weights, {}
    frozen = {name: weights[name] for name in NEVER_TRAINED if name in weights}
    return {name: weights[name] for name in weights if name not in frozen}, frozen


def groups_then(record: Record, manifest: Manifest) -> np.ndarray | None:
    """A public set's groups up to 0.6, which left altered copies unlinked. None for other runs."""
    if record["format_version"] > 1 or manifest.own or record["settings"]["split_by"] != "group":
        return None
    return find_groups(manifest, altered=False)


def read_otherwise(record: Record, cohort: pd.DataFrame, manifest: Manifest, read: Record) -> bool:
    """Whether 0.6 trained on a user's same files, `read` alike, but found other patients there."""
    if not manifest.own or record["input"].get("patients") is not None:
        return False
    now = zip(manifest.ids, manifest.table["label"], manifest.checksums, strict=True)
    same_files = cohort[["id", "label", "checksum"]].to_numpy().tolist() == [*map(list, now)]
    return same_files and all(read[k] == record["input"][k] for k in ("fundus", "bits", "views"))
