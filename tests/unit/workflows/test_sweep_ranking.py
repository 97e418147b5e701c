"""Which finding ranks a sweep, and how its points scale over GPU counts."""

import pytest

from agent import LabError
from agent.core.run import Finding, Run
from agent.workflows.studies.sweep.grid import Point
from agent.workflows.studies.sweep.ranking import objective
from agent.workflows.studies.sweep.scaling import scaling, speed


def done(key, values, unit="", device=lambda gpus: "Test GPU", **finding):
    """Points that succeeded, with `values` by their counts of GPUs."""
    return [
        (
            Point(gpus=gpus),
            Run.model_construct(
                gpus=gpus,
                device=Point.model_construct(name=device(gpus)),
                findings=[Finding(key=key, value=value, unit=unit, **{"basis": "reported", **finding})],
            ),
        )
        for gpus, value in values.items()
    ]


@pytest.mark.parametrize(
    ("key", "values", "efficiencies", "knee"),
    [
        ("samples_per_s", {1: 100, 2: 190, 4: 360, 8: 400}, [1, 0.95, 0.9, 0.5], 4),
        ("step_ms", {2: 80, 4: 40, 8: 25}, [1, 1, 0.8], None),
        ("tok_s", {1: 100, 2: 90}, [1, 0.45], 1),
    ],
)
def test_the_knee_is_where_an_added_gpu_brings_less_than_half(key, values, efficiencies, knee):
    points = done(key, values)

    (curve,) = scaling(points, speed(points, None))

    assert [step.efficiency for step in curve.steps] == pytest.approx(efficiencies) and curve.knee == knee


def test_scaling_is_never_of_a_loss_nor_across_devices():
    losses = done("val_loss", {1: 2.0, 2: 1.0})
    unlike = done("tok_s", {1: 100, 2: 900}, device=str)

    assert speed(losses, objective(losses, None)) is None
    assert scaling(unlike, speed(unlike, None)) == []


def test_a_direction_is_the_users_or_the_findings_or_plain_from_its_name():
    def better(key, wanted=None, **finding):
        found = objective(done(key, {1: 1}, **finding), wanted)
        return found and found.better

    names = ("eval.accuracy", "tokens_per_ms", "p99_latency", "frames_s", "items", "lossless")
    assert list(map(better, names)) == ["higher", "higher", "lower", None, None, None]
    assert better("loss", "loss:max") == "higher" and better("a:b", "a:b:min") == "lower"
    assert better("loss", basis="measured") is None
    with pytest.raises(LabError, match="score:max"):
        better("score", "score")
