"""A finished run's table of diagnostic accuracy, from its folder alone."""

import pandas as pd

from eyelib.calibration import Calibration
from eyelib.diagnostic import diagnostic_table
from eyelib.errors import EyelibError
from eyelib.runs import COHORT, EXTERNAL, Run


def calibration_of(run: Run) -> Calibration:
    """The calibration and thresholds that were fitted on a run's validation images."""
    if not run.record.get("calibration"):
        raise EyelibError(
            f"{run.folder} holds no calibration. Runs from before eyelib 0.3, recorded runs and "
            "deployed runs have none. Train again with a new `out`."
        )
    return Calibration(**run.record["calibration"])


def report(run: Run) -> pd.DataFrame:
    """`diagnostic_table` of the test part, and of the held-out site if there is one."""
    calibration, graded = calibration_of(run), run.record["input"]["graded"]
    parts = {"test": run.predictions}
    if "external" in run.record["metrics"]:
        parts["external"] = run.table(EXTERNAL)
    sites = run.table(COHORT).filter(["id", "site"])
    tables = {
        part: diagnostic_table(own.merge(sites, on="id"), calibration, graded)
        for part, own in parts.items()
    }
    return pd.concat(tables, names=["part"]).reset_index("part").reset_index(drop=True)
