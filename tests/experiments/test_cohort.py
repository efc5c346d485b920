from dataclasses import replace

import numpy as np
import pytest

from eyelib.data.catalogue import load_dataset
from eyelib.errors import EyelibError
from eyelib.experiments.cohort import cohort_table, with_own_sites


@pytest.fixture(scope="module")
def own(clinic):
    return load_dataset(clinic)


def test_a_tables_sites_are_the_federations(own, smoke):
    settings = with_own_sites(own, smoke.but(clients=5))
    cohort = cohort_table(own, settings).assign(name=own.table["site"]).query("part != 'test'")
    assert settings.clients == 3
    pairs = set(zip(cohort["site"], cohort["name"], strict=True))
    assert pairs == {(1, "scanner A"), (2, "scanner B"), (3, "scanner C")}


@pytest.mark.parametrize("seed", range(3))
def test_no_patient_of_a_held_out_site_is_used_anywhere_else(own, smoke, seed):
    moved = np.random.default_rng(seed).random(len(own)) < 0.05
    table = own.table.assign(site=own.table["site"].mask(moved, "scanner C"))
    settings = smoke.but(holdout_site="scanner C", fold=seed)
    parts = cohort_table(replace(own, table=table), settings)["part"]
    external = table["site"] == "scanner C"
    assert ((parts == "external") == external).all()
    assert set(parts[table["patient"].isin(table["patient"][external]) & ~external]) == {"unused"}
    assert with_own_sites(own, settings).clients == 2


def test_a_users_split_is_kept_and_validation_comes_from_its_training_part(own, smoke):
    usual = cohort_table(own, smoke.but(fold=2))
    given = usual["part"].replace("validation", "train")
    split = replace(own, table=own.table.assign(split=given))
    cohort = cohort_table(split, smoke)
    assert cohort["part"].replace("validation", "train").tolist() == given.tolist()
    assert (cohort.groupby("group")["part"].nunique() == 1).all()
    assert "validation" in set(cohort["part"])
    with pytest.raises(EyelibError, match="has its own split"):
        cohort_table(split, smoke.but(fold=1))


def test_a_site_that_only_validates_still_counts(own, smoke):
    parts = {"scanner A": "train", "scanner B": "validation", "scanner C": "test"}
    split = replace(own, table=own.table.assign(split=own.table["site"].map(parts)))
    cohort = cohort_table(split, smoke)
    assert set(cohort["site"][cohort["part"] != "test"]) == {1}


def test_settings_that_real_sites_cannot_follow_are_refused(own, phantom, smoke):
    with pytest.raises(EyelibError, match="Choose from: scanner A"):
        cohort_table(own, smoke.but(holdout_site="A"))
    with pytest.raises(EyelibError, match="yours are real"):
        cohort_table(own, smoke.but(partition="dirichlet"))
    with pytest.raises(EyelibError, match="needs a table"):
        cohort_table(phantom, smoke.but(holdout_site="scanner A"))
