"""A search's ranges, its sampler, and its rule for stopping a point."""

import math
from array import array

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent import LabError
from agent.results.curves import Curve, Points
from agent.workflows.studies.sweep.ranges import Range, range_of
from agent.workflows.studies.sweep.sampler import Tried, next_point
from agent.workflows.studies.sweep.stopping import is_hopeless

MISTYPED = """lg(1e-5,1e-1) loguniform(1e-5,1e-1) log(1e-1,1e-5) log(0,1) log(1e-5) log(1e-5,1e-1 log[1,2] int(2.5,12)
    log(1,2,3) 1e-5..1e-1 2:12 log(a,b) log(1,2),5 5,log(1,2)"""


@pytest.mark.parametrize("text", MISTYPED.split())
def test_a_mistyped_range_is_refused(text):
    with pytest.raises(LabError) as refusal:
        range_of("lr", text, searching=True)

    assert refusal.value.kind == "parameter"


def test_a_range_is_read_as_people_type_it_and_other_values_stay_values():
    assert range_of("lr", " Log（1E-5， 0.1）", True) == Range("log", 1e-5, 0.1)
    assert [range_of("x", text, False) for text in ("1,2", "conv(3,3)", '"log(1,2)"', "1:3", "log")] == [None] * 5
    with pytest.raises(LabError, match="--trials"):
        range_of("lr", "log(1,2)", False)


@given(st.text("logint(),.e-019 ", max_size=16))
def test_any_text_is_a_range_a_list_or_a_clear_error(text):
    try:
        found = range_of("x", text, True)
    except LabError as error:
        assert error.kind == "parameter"
    else:
        assert found is None or all(found.low <= value <= found.high for value in found.samples)


def search(space, loss, count):
    tried = []
    while len(tried) < count and (point := next_point(space, tried, "lower", "tpe", 0)):
        tried.append(Tried(point, True, loss(**point)))
    return tried


def test_the_search_closes_in_and_keeps_away_from_where_points_diverge():
    tried = search({"lr": Range("log", 1e-6, 1e2)}, lambda lr: None if lr > 0.1 else abs(math.log10(lr) + 3), 30)

    assert min(one.value for one in tried if one.value is not None) < 0.1
    assert sum(one.value is None for one in tried[15:]) <= 3


def test_a_small_space_is_tried_whole_and_no_point_twice():
    tried = search({"n": Range("int", 1, 3), "kind": ["a", "b"]}, lambda n, kind: n, 20)

    assert sorted(tuple(one.settings.values()) for one in tried) == [(n, kind) for n in (1, 2, 3) for kind in "ab"]


@pytest.mark.parametrize(
    ("values", "finished", "hopeless"),
    [
        ([9] * 5, 4, True),
        ([9] * 2, 4, False),
        ([9] * 5, 3, False),
        ([9, 9, 9, 1, 9], 4, False),
        ([math.nan] * 2, 0, True),
    ],
)
def test_a_point_is_hopeless_only_behind_enough_finished_ones_and_far_enough_in(values, finished, hopeless):
    curves = [Curve(key="loss", source="", x="step", points=[(at, 10 - at) for at in range(10)])] * finished
    live = Points("loss", "", "step", "", len(values), 0, 0, array("d", range(len(values))), array("d", values), None)

    assert is_hopeless(live, curves, "lower") == hopeless
