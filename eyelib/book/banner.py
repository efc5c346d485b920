"""Say which data a chapter, a figure or a table uses, and what its split can't promise."""

from collections.abc import Iterator
from importlib.metadata import version

import pandas as pd

from eyelib import __version__, plots
from eyelib.data.manifest import Manifest
from eyelib.data.problems import summed_up
from eyelib.devices import describe_hardware
from eyelib.experiments.cohort import cohort_table
from eyelib.experiments.common_settings import CommonSettings
from eyelib.experiments.method import method_for

TITLES = {
    "phantom": "OCT phantom (drawn)",
    "octdl": "OCTDL",
    "eye_disease": "Eye Disease Image Dataset",
    "fundus_phantom": "Fundus phantom (drawn)",
    "deepdrid": "DeepDRiD",
    "idrid": "IDRiD (two crops of one photograph)",
    "drtid": "DRTiD",
    "clinic_phantom": "Three clinics' phantom (drawn)",
    "folder": "Your folder",
    "table": "Your table",
}


def caption(manifest: Manifest, images: int, part: str = "") -> str:
    """The line that says which data, and how much of it, a figure or a table used."""
    unit = "image" if len(manifest.views) == 1 else "eye"
    what = f"{part} {unit}{'s' * (images != 1)}".strip()
    return f"{TITLES[manifest.name]}, {images:,} {what}"


def print_banner(manifest: Manifest, settings: CommonSettings) -> None:
    """Set the style of figures and tables, and print what the chapter will run on."""
    plots.use_style()
    pd.set_option("display.precision", 3)
    data = f"{caption(manifest, len(manifest))}, {len(manifest.classes)} classes"
    if "patient" in manifest.table:
        data += f", {manifest.table['patient'].nunique():,} patient ids"
    split = f"by {settings.split_by}, test fold {settings.fold}"
    weights = "pretrained" if settings.pretrained else "random"
    trunks = method_for(settings).trunks()
    libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "timm", "peft", "flwr"))
    lines = [
        ("Data", data),
        *(_about_own_data(manifest, settings) if manifest.own else []),
        ("Split", "your own" if "split" in manifest.table else split),
        ("Recipe", settings.recipe),
        ("Size", f"{settings.size}, {settings.image_size} px, seed {settings.seed}"),
        *(("Model", f"{name} ({file or weights})") for name, file in trunks.items()),
        (
            "Device",
            f"{settings.device} ({describe_hardware(settings.device)}), {settings.precision}",
        ),
        # An editable install's metadata keeps the version that was installed, even after a pull.
        ("Versions", f"eyelib {__version__}, {libraries}"),
        *(("Note", note) for note in _cautions(manifest, settings)),
    ]
    print("\n".join(f"{name:<9} {text}" for name, text in lines))


def _about_own_data(manifest: Manifest, settings: CommonSettings) -> Iterator[tuple[str, str]]:
    holdout, part = settings.holdout_site, "their bands" if settings.framing.band else "whole"
    classes = " < ".join(manifest.grades) or f"{', '.join(manifest.classes)} (in no order)"
    yield (
        "Classes",
        classes + (f"; {manifest.left_out:,} rows left out" if manifest.left_out else ""),
    )
    yield (
        "Images",
        "cut out of their surround" if manifest.fundus else f"{part}, with any text in them",
    )
    if manifest.sites:
        yield "Sites", ", ".join(f"{s} (held out)" if s == holdout else s for s in manifest.sites)


def _cautions(manifest: Manifest, settings: CommonSettings) -> Iterator[str]:
    if manifest.name.endswith("phantom"):
        yield "Scores on drawn images are no evidence about the paper."
    if "patient" not in manifest.table:
        yield "No patient ids: two images of one person may fall on both sides of the split."
    yield from summed_up(manifest.notes, most=0)
    if manifest.notes:
        yield "`eyelib audit` on the same path names those files."
    if settings.split_by == "image":
        yield "A split by image leaks patients and copies, so its scores are too high."
    cohort = cohort_table(manifest, settings.model_copy(update={"federated": False}))
    if unused := (cohort["part"] == "unused").sum():
        yield f"{unused:,} rows are unused, because their patients are also at the held-out site."
    for part in ("validation", "test"):
        if absent := sorted(set(manifest.classes) - set(cohort["label"][cohort["part"] == part])):
            yield f"The {part} part has no {', '.join(absent)}, so its scores say nothing of that."
