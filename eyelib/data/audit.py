"""What a data set holds, and how much a careless split of it would leak."""

import json
from dataclasses import dataclass

import numpy as np
import pandas as pd

from eyelib.data.copies import linked
from eyelib.data.groups import duplicate_pairs, find_groups, patient_numbers
from eyelib.data.manifest import Manifest
from eyelib.data.own.picture_checks import used_whole
from eyelib.data.problems import Problem, summed_up
from eyelib.data.splits import FEWEST_GROUPS, FOLDS, stratified_folds
from eyelib.errors import EyelibError, bullet_list


@dataclass(frozen=True)
class Audit:
    """The findings about one data set. `print` it for a report."""

    totals: dict[str, int]
    classes: pd.DataFrame  # images, patients and groups of each class
    duplicates: pd.DataFrame  # one row for each pair of copies
    leakage: pd.DataFrame | None  # None if there are too few images to split
    places: tuple[pd.DataFrame, ...] = ()  # each class's images by a user's sites, and by parts
    examples: pd.Series | None = None  # the patients of a few of a user's files
    notes: tuple[Problem, ...] = ()  # what was passed over, or deserves a second look

    def to_json(self) -> str:
        """The numbers alone, with no file name or patient id."""
        leakage = (
            None if self.leakage is None else self.leakage.replace(np.nan, None).to_dict("index")
        )
        numbers = {
            "totals": self.totals,
            "classes": self.classes.to_dict("index"),
            "leakage": leakage,
        }
        return json.dumps(numbers, indent=2)

    def __str__(self) -> str:
        return self.report()

    def report(self, most: int = 20) -> str:
        """The findings in words and tables, with up to `most` names for each."""
        width = max(map(len, self.totals))
        totals = "\n".join(f"{name:<{width}} {count:>6}" for name, count in self.totals.items())
        sections = [totals, *(table.to_string() for table in (self.classes, *self.places))]
        if small := list(self.classes.index[self.classes["groups"] < FEWEST_GROUPS]):
            sections.append(
                f"These classes have under {FEWEST_GROUPS} groups, too few for eyelib to split. "
                f"Add images, or name them in `leave_out`:{bullet_list(small)}"
            )
        if "patients" not in self.totals:
            sections.append(
                "There are no patient ids, so how many patients cross a split is unknown.\n"
                "Copies of an image are kept together, but two different images of one person can\n"
                "fall on both sides and flatter the scores. If paths name them, state a `pattern`."
            )
        if self.examples is not None:
            read = [f"{file} is of patient {patient}" for file, patient in self.examples.items()]
            sections.append(f"Check that these were read rightly:{bullet_list(read)}")
        sections += summed_up(self.notes, most=most)
        conflicts = self.duplicates.query("conflicting_labels")
        if names := [f"{pair.first} and {pair.second}" for pair in conflicts.itertuples()]:
            sections.append(f"Copies with conflicting labels:{bullet_list(names, most)}")
        if self.leakage is None:
            sections.append(f"There are too few images to split into {FOLDS} folds.")
        else:
            table = self.leakage.to_string(float_format="{:.1%}".format, na_rep="unknown")
            sections.append(f"Leakage: test images with a relative in another fold\n{table}")
        return "\n\n".join(sections)


def audit(manifest: Manifest, split_seed: int = 0) -> Audit:
    """Count classes, patients, copies and conflicting labels, and measure each split's leakage."""
    manifest = manifest.photographs
    patients, groups = patient_numbers(manifest), find_groups(manifest)
    pairs = duplicate_pairs(manifest)
    first, second = pairs["first"].to_numpy(), pairs["second"].to_numpy()
    names = manifest.table["image"].to_numpy()
    duplicates = pairs.assign(
        first=names[first],
        second=names[second],
        different_patients=patients[first] != patients[second],
        conflicting_labels=manifest.labels[first] != manifest.labels[second],
    )
    units = pd.DataFrame({"images": range(len(manifest)), "patients": patients, "groups": groups})
    classes_of_patient = manifest.table["label"].groupby(patients).nunique()
    findings = {
        "identical pairs": pairs["identical"].sum(),
        "near-identical pairs": (~pairs["identical"]).sum(),
        "pairs with conflicting labels": duplicates["conflicting_labels"].sum(),
    }
    if "patient" in manifest.table:
        findings["pairs under different patient ids"] = duplicates["different_patients"].sum()
        findings["patients in several classes"] = (classes_of_patient > 1).sum()
    else:
        units = units.drop(columns="patients")
    if manifest.left_out:
        findings["rows left out"] = manifest.left_out
    totals = {str(name): int(count) for name, count in {**units.nunique(), **findings}.items()}
    try:
        leakage = _leakage(manifest, units, linked(len(manifest), np.c_[first, second]), split_seed)
    except EyelibError:
        leakage = None
    labels, given = manifest.table["label"], manifest.table.filter(["site", "split"] * manifest.own)
    places = tuple(pd.crosstab(labels, given[name]).loc[manifest.classes] for name in given)
    classes = units.groupby(labels).nunique().loc[manifest.classes]
    notes = manifest.notes if manifest.own else tuple(used_whole(manifest))
    return Audit(totals, classes, duplicates, leakage, places, _examples(manifest), notes)


def _examples(manifest: Manifest) -> pd.Series | None:
    """Two files each of a few patients, from all through a user's data."""
    if not (manifest.own and "patient" in manifest.table):
        return None
    patients = manifest.table.set_index("image")["patient"].str.replace("\t", " ")
    chosen = patients.iloc[np.linspace(0, len(patients) - 1, 3, dtype=int)]
    theirs = patients[patients.isin(chosen)]
    return theirs[theirs.groupby(theirs).cumcount() < 2]


def _leakage(
    manifest: Manifest, units: pd.DataFrame, copies: np.ndarray, seed: int
) -> pd.DataFrame:
    """Split by each column of `units` in turn, and see what crosses between the folds."""
    table = {}
    relatives = {"a copy": copies, "the same patient": units.get("patients")}
    for unit in units:
        folds = pd.Series(stratified_folds(manifest.labels, units[unit].to_numpy(), FOLDS, seed))
        table[f"split by {str(unit).removesuffix('s')}"] = {
            name: np.nan if own is None else (folds.groupby(own).transform("nunique") > 1).mean()
            for name, own in relatives.items()
        }
    return pd.DataFrame(table).T
