"""Give each image its place in an experiment: a group, a fold, a part and a site."""

import numpy as np
import pandas as pd

from eyelib.data.groups import find_groups
from eyelib.data.manifest import Manifest
from eyelib.data.sites import assign_sites
from eyelib.data.splits import reunited, split_rows, with_validation
from eyelib.errors import EyelibError, suggest
from eyelib.experiments.common_settings import CommonSettings, Kind

SHAPE_THE_MODEL = ("train", "validation")


def cohort_table(
    manifest: Manifest, settings: CommonSettings, groups: np.ndarray | None = None
) -> pd.DataFrame:
    """`id`, `label`, `group`, `fold`, `part` and `site`, in the manifest's order.

    A held-out site's part is "external". Its patients' images at other sites are "unused".
    `groups` takes the place of `find_groups`.
    """
    by_group = settings.split_by == "group"
    if groups is None:
        groups = find_groups(manifest) if by_group else np.arange(len(manifest))
    labels = manifest.table["label"].to_numpy()
    external = _at_holdout_site(manifest, settings)
    table = pd.DataFrame({"id": manifest.ids, "label": labels, "group": groups, "fold": -1})
    table["part"] = np.where(external, "external", "unused")
    inside = ~np.isin(groups, groups[external])
    if "split" in manifest.table:
        split = _own_split(table[inside], manifest.table["split"][inside].to_numpy(), settings)
    elif manifest.own or not by_group:
        split = split_rows(labels[inside], groups[inside], settings.fold, settings.split_seed)
    else:
        # One more link would deal every group afresh. So that a public set's folds stay those of
        # its recorded runs, only the few groups that an altered copy links are moved.
        dealt = find_groups(manifest, altered=False)
        split = reunited(split_rows(labels, dealt, settings.fold, settings.split_seed), groups)
    for column in split:
        table.loc[inside, column] = split[column].to_numpy()
    lacking = [
        f"no {part} part" for part in ("validation", "test") if part not in set(table["part"])
    ]
    trained = set(labels[table["part"] == "train"])
    if lacking := lacking + [f"no {c} to train on" for c in manifest.classes if c not in trained]:
        raise EyelibError(
            f"This split has {', and '.join(lacking)}. Add images from more patients. If a site "
            "is held out, it may have all of those: hold out another."
        )
    return table.assign(site=sites_of(manifest, table, settings))


def rows_of(cohort: pd.DataFrame, part: str, site: int | None = None) -> np.ndarray:
    """The row numbers of one part, such as "train", at one site or at all."""
    return np.flatnonzero((cohort["part"] == part) & (site is None or cohort["site"] == site))


def with_own_sites(manifest: Manifest, settings: Kind) -> Kind:
    """Where the data names its sites, `clients` is the number of them that train."""
    if not manifest.sites:
        return settings
    cohort = cohort_table(manifest, settings)
    return settings.but(clients=len(_training_sites(manifest, cohort)))


def _at_holdout_site(manifest: Manifest, settings: CommonSettings) -> np.ndarray:
    if (site := settings.holdout_site) is None:
        return np.zeros(len(manifest), dtype=bool)
    if len(manifest.sites) < 2:
        raise EyelibError("`holdout_site` needs a table whose `site` column names two or more.")
    if site not in manifest.sites:
        raise EyelibError(f"`holdout_site` can't be '{site}'. {suggest(site, manifest.sites)}")
    return (manifest.table["site"] == site).to_numpy()


def _own_split(table: pd.DataFrame, parts: np.ndarray, settings: CommonSettings) -> pd.DataFrame:
    if settings.fold:
        raise EyelibError(
            f"`fold` is {settings.fold}, but this data has its own split. Leave `fold` at 0, or "
            'set the split aside with `columns: {split: ""}` in the description.'
        )
    if "validation" not in parts:
        labels, groups = table["label"].to_numpy(), table["group"].to_numpy()
        parts = with_validation(parts, labels, groups, settings.split_seed)
    return pd.DataFrame({"fold": (parts != "test").astype(int), "part": parts})


def sites_of(manifest: Manifest, table: pd.DataFrame, settings: CommonSettings) -> pd.Series:
    """Each row's site, from 1. A row that no site trains or validates on has 0."""
    used, apart = table["part"].isin(SHAPE_THE_MODEL), settings.federated or settings.only_site
    if manifest.sites and settings.partition != "iid":
        raise EyelibError("`partition` deals images among simulated sites, and yours are real.")
    if manifest.sites and apart:
        numbers = {name: n for n, name in enumerate(_training_sites(manifest, table), 1)}
        # A site that only validates has no learner. Counts add up, so the first does it for it.
        return manifest.table["site"].map(numbers).fillna(1).where(used, 0).astype(int)
    concentration = settings.concentration if settings.partition == "dirichlet" else None
    sites = settings.clients if apart else 1
    dealt = assign_sites(table[used], sites, concentration, settings.split_seed)
    return dealt.reindex(table.index, fill_value=0)


def _training_sites(manifest: Manifest, cohort: pd.DataFrame) -> list[str]:
    return sorted(set(manifest.table["site"][cohort["part"] == "train"]))
