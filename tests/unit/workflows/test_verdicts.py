"""The rule behind a verdict: its error rates by simulation, and awkward findings."""

import json
import math
import random
import statistics
from types import SimpleNamespace

import pytest

from agent.core.run import Finding, State
from agent.results.records import Race
from agent.workflows.studies.compare.record import Terms
from agent.workflows.studies.compare.statistics import estimate, judge_pairs, judge_races, judge_rounds
from agent.workflows.studies.compare.study import Turns, trial_key

MARGIN = math.log(1.02)


def plain_run(findings):
    source = SimpleNamespace(uses_kit=False, command=None)
    return SimpleNamespace(
        id="run", ended=True, state=State.SUCCEEDED, findings=findings, skipped=[], source=source, arguments=[], env={}
    )


def simulate(count, sd, slowdown=1.0, trials=400, sides=2, noise=random.Random.gauss, store=None):
    """Each trial's verdicts, with the product's own order of runs and stopping rule. B is slower in finding 0."""
    draw, terms = random.Random(1), Terms()
    about = {"basis": "measured", "better": "lower", "unit": "x", "n": 20, "host_bound": False}

    def run(first):
        values = [math.exp(noise(draw, 0, sd / math.sqrt(sides))) * (1 if at else first) for at in range(count)]
        return plain_run([SimpleNamespace(key=f"k{at}", value=value, **about) for at, value in enumerate(values)])

    for trial in range(trials):
        turns, runs = Turns(str(trial), sides, terms, store), {}
        while (side := turns.next_side(runs)) is not None:
            runs[trial_key(len(turns.rounds), side)] = run(slowdown if side == sides - 1 else 1)
        yield [entry.verdict for entry in judge_rounds(turns.rounds, store, terms, final=True)]


def share(trials, verdicts, among=None):
    return statistics.fmean(not verdicts.isdisjoint(trial[:among]) for trial in trials)


def two_speeds(draw, mean, sd):
    return draw.choice([-sd, sd]) + draw.gauss(mean, sd / 20)


@pytest.mark.parametrize(
    ("count", "sd", "more"),
    [
        (2, 0.3, {"trials": 1000}),
        (10, 0.1, {}),
        (20, 0.1, {}),
        (10, 0.1, {"sides": 1}),
        pytest.param(20, 0.1, {"noise": two_speeds}, marks=pytest.mark.slow),
        pytest.param(100, 0.1, {}, marks=pytest.mark.slow),
    ],
)
def test_equal_sides_get_any_false_verdict_in_at_most_one_comparison_of_twenty(tmp_path, count, sd, more):
    trials = simulate(count, sd, store=SimpleNamespace(folder=lambda _: tmp_path), **more)

    assert share(trials, {"better", "worse"}) <= 0.05


def test_a_true_slowdown_is_found_and_one_at_the_margin_is_rarely_called_the_same():
    assert share(simulate(1, 0.08, 1.10), {"worse"}) >= 0.9
    assert share(simulate(10, 0.15, 1.25, trials=100), {"worse"}, among=1) >= 0.9
    assert share(simulate(1, 0.005), {"same"}) >= 0.99
    assert share(simulate(1, 0.01, 1.02), {"same"}) <= 0.035


def test_there_is_no_look_between_the_two_and_more_findings_widen_the_interval():
    assert [n for n in range(1, 25) if judge([1] * n, [2] * n).change] == [6, 18]
    # Student's t from the tables: 97.5% and 99.9% with 5 degrees of freedom, and 99.9% with 17.
    for d, findings, t in (([-1, 1] * 3, 1, 3.163), ([-1, 1] * 3, 25, 6.869), ([-1, 1] * 9, 25, 3.965)):
        assert estimate(d, MARGIN, findings).high * math.sqrt(len(d) - 1) == pytest.approx(t, abs=1e-3)


def test_findings_that_never_vary_cost_the_others_nothing():
    def interval(constants):
        fixed = [Finding(key=f"size{at}", value=7, basis="reported") for at in range(constants)]
        runs = [plain_run([Finding(key="x", value=value, basis="reported"), *fixed]) for value in range(1, 13)]
        return judge_pairs(list(zip(runs[:6], runs[6:], strict=True)), Terms(), final=True)[0].high

    assert interval(50) == interval(0) > 1


def judge(a, b, key="x", terms=(), **about):
    def run(value):
        found = [] if value is None else [Finding(key=key, value=value, **{"basis": "reported", **about})]
        return plain_run(found)

    a, b = (side if isinstance(side, list) else [side] * 6 for side in (a, b))
    (entry,) = judge_pairs([(run(x), run(y)) for x, y in zip(a, b, strict=True)], Terms(**dict(terms)), final=True)
    json.dumps(entry.model_dump(), allow_nan=False)
    return entry


@pytest.mark.parametrize(
    ("a", "b", "better", "ratio", "verdict"),
    [
        (3, 6, "lower", 2, "worse"),
        (3, 6, "higher", 2, "better"),
        (100, 101, "lower", 1.01, "same"),
        (7, 7, None, 1, "same"),
        (3, 6, None, 2, "unclear"),
        (0, 0, "lower", None, "same"),
        (0, 1, "lower", None, "worse"),
        (1, 0, "lower", 0, "better"),
        (-4, -2, "higher", None, "better"),
        (-1, 1, "lower", None, "worse"),
        (1e-300, 1e300, "lower", None, "worse"),
        (-1.7e308, 1.7e308, "lower", None, "worse"),
        (1, [1, 9, 0.2, 5, 1, 0.5], "lower", 4.5 ** (1 / 6), "unclear"),
        (1, None, "lower", None, "unclear"),
        (1, [2, 2, 2, 2, 2, None], "lower", 2, "unclear"),
    ],
)
def test_every_kind_of_value_has_a_sensible_verdict(a, b, better, ratio, verdict):
    entry = judge(a, b, better=better)

    assert (entry.ratio, entry.verdict) == (pytest.approx(ratio), verdict)


def test_a_direction_or_a_margin_can_be_given_and_a_key_can_imply_one():
    assert (judge(1, 2).change, judge(None, 2).reason) == ("higher", "only B has it")
    assert judge(1, 2, terms={"better": {"*": "higher"}}, better="lower").verdict == "better"
    assert judge(100, 104, terms={"margin_pct": 5}).verdict == "same"
    loss = judge(0.010, 0.015, "loss", terms={"margins": {"loss": 0.01}})
    assert (loss.verdict, loss.difference) == ("same", pytest.approx(0.005))
    keys = {"val.loss": "lower", "step_ms": "lower", "images_per_s": "higher", "frames_s": None, "items": None}
    assert {key: judge(1, 2, key).better for key in keys} == keys
    assert judge(1, 2, "step_ms", basis="measured").better is None  # The experiment chose to give none.


def test_races_keep_their_names_apart():
    races = [
        Race(point="n=1", names=["<lambda>"] * 2, d=[0.5]),
        *(Race(point="", names=["f", "g"], d=[d]) for d in (0, -1)),
    ]

    judged = judge_races([SimpleNamespace(findings=[])] * 6, [races] * 6, Terms(), final=True)

    verdicts = {"n=1: lambda#2 / lambda#1": "worse", "g / f": "same", "g / f (race 2)": "better"}
    assert {entry.key: entry.verdict for entry in judged} == verdicts
