"""What the command line passes to the service, and how it prints."""

import sys

import pytest

from agent import LabError, Service
from agent.interfaces.cli.main import cli
from agent.interfaces.cli.output import table
from agent.interfaces.cli.session import Session


def typed(user, line):
    words = line.split()
    session = Session(json=False, after_dashes=line.partition(" -- ")[2].split())
    return cli.main(["--workspace", str(user.root), *words], standalone_mode=False, obj=session)


@pytest.fixture(autouse=True)
def failing_service(monkeypatch):
    """Each call fails with the options that it was given, as a study that can be resumed."""

    async def fail(service, *sides, progress, detach=False, **options):
        error = LabError("offline", "The host is off.", "Switch it on.")
        error.context, error.resume_hint = options, "Resume it."
        raise error

    monkeypatch.setattr(sys, "stdin", None)
    for name in ("run", "run_group", "repeat", "sweep", "compare", "validate"):
        monkeypatch.setattr(Service, name, fail)


@pytest.mark.parametrize(
    ("line", "options"),
    [
        ("run a.py --gpus 0 --seed 0 --timeout 1.5", {"experiment": "a.py", "gpus": 0, "seed": 0, "timeout_s": 1.5}),
        ("run a.py --module a,b --modules c", {"experiment": "a.py", "modules": ["a", "b", "c"]}),
        ("run a.py --set n=1 --env A＝b", {"experiment": "a.py", "parameters": {"n": "1"}, "env": {"A": "b"}}),
        ("run a.py --profile", {"experiment": "a.py", "profile": "torch"}),
        ("run --profile ncu a.py", {"experiment": "a.py", "profile": "ncu"}),
        ("run --profile a.py -- -n 1", {"experiment": "a.py", "profile": "torch", "arguments": ["-n", "1"]}),
        ("run --resume last -- -n 1", {"resume": "last", "arguments": ["-n", "1"]}),
        ("sweep a.py --set n=1 --set n=2", {"experiment": "a.py", "parameters": {"n": "1,2"}}),
        ("compare a b --margin 5% --margin x=1", {"margin_pct": "5", "margins": {"x": "1"}}),
        ("validate --gpus 2 --allow-busy", {"gpus": 2, "allow_busy": True}),
    ],
)
def test_the_service_gets_just_the_options_that_were_typed(user, line, options):
    with pytest.raises(LabError) as caught:
        typed(user, line)

    assert caught.value.context == options


@pytest.mark.parametrize("line", ["run --all", "run x --repeat", "sweep a.py", "compare a b"])
@pytest.mark.parametrize("fresh", [True, False])
def test_a_stopped_study_is_to_be_resumed_without_fresh(user, line, fresh):
    with pytest.raises(LabError) as caught:
        typed(user, f"{line} --fresh" if fresh else line)

    assert ("without --fresh" in caught.value.hint) is fresh


def test_a_table_keeps_ids_whole_in_a_narrow_terminal_and_drops_empty_columns(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "10")

    table(("id", "cost", "host"), [("20260101-000000-job-3fa19c07", None, "显卡"), ("x", None, None)])

    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert lines == [["id", "host"], ["20260101-000000-job-3fa19c07", "显卡"], ["x", "–"]]
