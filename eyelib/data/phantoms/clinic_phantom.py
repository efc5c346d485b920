"""Part of the OCT phantom as three clinics might keep it: their folders, a table and its notes."""

from pathlib import Path

import pandas as pd

from eyelib.cache import cached_drawings
from eyelib.data.manifest import Manifest
from eyelib.fingerprint import fingerprint

CLINICS = {"scanner A": "North", "scanner B": "Harbour", "scanner C": "Valley"}
DIAGNOSES = {"AMD": "AMD", "DME": "oedema", "NO": "healthy", "RAO": "ungradable"}
MOST_PATIENTS = 50  # of each class
DESCRIPTION = """\
modality: oct
leave_out: [ungradable]
columns: {image: File, label: Diagnosis, site: Clinic}
"""


def clinic_phantom(phantom: Manifest) -> Path:
    """Write the example into the cache, and return the path of its table."""
    key = fingerprint(clinic_phantom, phantom.fingerprint)
    scans = phantom.table
    place = scans.groupby("label")["patient"].rank(method="dense")
    scans = scans[scans["label"].isin(DIAGNOSES) & (place <= MOST_PATIENTS)]
    clinics = scans["site"].map(CLINICS)
    files = clinics + "/" + scans["image"].str.split("_", n=1).str[1]
    columns = {
        "File": files.str.replace("/", "\\"),
        "Diagnosis": scans["label"].map(DIAGNOSES),
        "Patient ID": scans["patient"],
        "Clinic": clinics,
    }
    rows = pd.DataFrame(columns).sample(frac=1, random_state=0)
    text = "Macula audit;;;\r\n" + rows.to_csv(sep=";", index=False, lineterminator="\r\n")
    drawings = {name: phantom.paths[row].read_bytes for row, name in files.items()}
    drawings |= {"scans.yml": DESCRIPTION.encode, "scans.csv": lambda: text.encode("utf-8-sig")}
    return cached_drawings(key, drawings) / "scans.csv"
