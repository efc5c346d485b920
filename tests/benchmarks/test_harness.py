import pytest

from benchmarks.harness import side_by_side


def test_an_interrupted_search_repeats_no_finished_trial():
    calls = []

    def first():
        calls.append("first")
        return {"score": 1}

    with pytest.raises(ZeroDivisionError):
        side_by_side({"first": first, "second": lambda: 1 / 0}, jobs=1)
    again = side_by_side({"first": first, "second": lambda: {"score": 2}}, jobs=1)
    assert (again, calls) == ([{"score": 1}, {"score": 2}], ["first"])
