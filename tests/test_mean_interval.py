import numpy as np
import pandas as pd
import pytest

from eyelib.resampling import mean_interval

VALUES = pd.Series(np.random.default_rng(0).normal(size=200))


def test_with_one_value_a_group_it_is_the_textbook_interval():
    found, margin = mean_interval(VALUES, VALUES.index.to_series()), 1.96 * VALUES.sem()
    assert found["mean"] == pytest.approx(VALUES.mean())
    assert found["low"] == pytest.approx(VALUES.mean() - margin, abs=0.015)
    assert found["high"] == pytest.approx(VALUES.mean() + margin, abs=0.015)


def test_more_scans_of_the_same_patients_do_not_narrow_it():
    repeated = VALUES.repeat(5)
    once, often = (mean_interval(v, v.index.to_series()) for v in (VALUES, repeated))
    assert often == pytest.approx(once)


def test_one_group_has_no_interval():
    assert np.isnan(mean_interval(VALUES, VALUES * 0)["low"])
