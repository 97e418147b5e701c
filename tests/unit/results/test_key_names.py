"""A key's name means the same from an experiment and from a plain script."""

import pytest

from agent.core.run import Finding
from agent.results.findings import implied_by, is_speed, sounds_timed
from gpuexp.units import unit_of


@pytest.mark.parametrize(("key", "unit"), [("tokens_s", "tok/s"), ("train_samples_s", "samples/s"), ("img_s", "img/s")])
def test_a_count_per_second_is_a_rate(key, unit):
    assert unit_of(key) == (unit, "higher")
    assert implied_by(key) == "higher"


def test_a_measured_time_is_in_seconds_whatever_it_counts():
    assert unit_of("decode_tokens_s", is_time=True) == ("s", "lower")


def test_only_an_experiments_bare_s_has_a_direction():
    assert unit_of("warmup_s") == ("s", "lower")
    assert implied_by("warmup_s") is None


@pytest.mark.parametrize(
    ("key", "timed", "speed"),
    [
        ("stepTime", True, True),
        ("tokens_per_s", True, True),
        ("平均耗时", True, True),
        ("speedup", True, False),
        ("val.loss", False, False),
        ("s3_accuracy", False, False),
    ],
)
def test_a_name_tells_a_timing_from_a_score(key, timed, speed):
    finding = Finding(key=key, value=1, basis="reported")

    assert (sounds_timed(finding), is_speed(finding)) == (timed, speed)


def test_the_kit_stores_a_rate_as_a_rate_and_a_timing_as_a_time():
    from gpuexp.measure import Seconds
    from gpuexp.records import cell

    assert cell("tokens_s", 1200.0)["unit"] == "tok/s"
    assert cell("tokens_s", Seconds(2.0))["unit"] == "s"
