"""What `optimize` keeps, by simulation of its own search."""

from statistics import fmean

import pytest

from agent.workflows.studies.optimize.rules import risk_of
from support.searching import normal, simulate, two_speeds

slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("studies", "key", "sd", "noise"),
    [
        (60, "step_ms", 0.03, normal),
        pytest.param(200, "step_ms", 0.15, normal, marks=slow),
        pytest.param(200, "step_ms", 0.1, two_speeds, marks=slow),
        pytest.param(60, "val_loss", 0.01, normal, marks=slow),
    ],
)
def test_a_study_of_useless_changes_keeps_any_in_at_most_one_of_twenty(studies, key, sd, noise):
    assert fmean(bool(record.kept) for record, _ in simulate(studies, [1] * 30, sd, key, noise)) <= 0.05


def test_the_risks_of_any_number_of_trials_add_up_to_five_percent():
    assert 0.049 < sum(map(risk_of, range(1, 1001))) < 0.05


@pytest.mark.parametrize(("studies", "before"), [(100, 0), pytest.param(60, 29, marks=slow)])
def test_a_gain_of_ten_percent_under_three_percent_noise_is_kept_nine_times_in_ten(studies, before):
    records = [record for record, _ in simulate(studies, [1] * before + [0.9], 0.03)]

    gains = [record.gain for record in records if record.trials[-1].kept and record.gain]
    assert len(gains) >= 0.9 * studies
    assert fmean(gain.low <= 0.9 <= gain.high for gain in gains) >= 0.9


def test_a_useless_change_takes_under_a_third_of_a_full_comparisons_runs():
    assert fmean(counts["1"] for _, counts in simulate(100, [1], 0.03)) < 12


def test_a_quality_gain_as_small_as_the_seeds_noise_is_mostly_kept():
    assert fmean(bool(record.kept) for record, _ in simulate(50, [0.99], 0.01, "val_loss")) >= 0.6
