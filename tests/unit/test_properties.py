"""Real replies, records and lines with one part changed: each gives a result or a `LabError`, never a traceback."""

import asyncio
import contextlib
import copy
import json
import math
import shutil
import tomllib
from types import SimpleNamespace

import pytest
import tomlkit
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from agent import LabError, Service
from agent.core import sbatch
from agent.core.profile import Profile, parse_profile
from agent.core.replies import Status
from agent.core.run import State
from agent.core.settings import read_toml
from agent.core.store import RunStore
from agent.hosts.client import HostClient
from agent.hosts.ssh_line import parse_ssh_line
from agent.interfaces.cli.hosts import show_check
from agent.interfaces.cli.runs import show_run
from agent.interfaces.cli.session import Session
from agent.notes.notebook import Notebook
from agent.runs import check
from agent.runs.outcome import conclude
from agent.worker.devices import smi
from agent.worker.slurm import commands as slurm
from agent.workflows import monitor
from support.telemetry import write_telemetry
from support.user import User

brief = settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
ODD = [None, True, 0, -1, 1e-320, 9e99, -9e99, 1e308, 10**400, float("nan"), "", "\ud800\0\n|{{", "../x", "9" * 5000]
ODD += [[], {}, [None], ["x"], {"a": {}}, json.loads("[" * 300 + "]" * 300)]
(GPU,) = smi.gpus_of([{"index": "0", "name": "Test GPU"}], "nvidia")
STATUS = Status(state="succeeded", started_at=1, ended_at=2, wall_s=1, exit_code=0, gpus=[GPU]).model_dump() | {
    "machine": {"cpu": "a", "node": "n"},
    "versions": {"torch": "2", "cpu": "b"},
    "left_on_host": [{"path": "p", "bytes": 1, "reason": "r"}],
}
CELL = {"value": 2.0, "unit": "s", "low": 1.0, "high": 3.0}
RECORDS = [
    {"type": "environment", "facts": {"torch": "2", "device": "d", "memory_bytes": 1, "used_gpu": True, "cpu": "c"}},
    {"type": "finding", "key": "k", **CELL, "basis": "measured", "n": 3, "better": "lower", "en": "e", "zh": "z"},
    {"type": "gate", "name": "g", "passed": True, "detail": "d"},
    {"type": "skip", "name": "s", "reason": "r", "zh": "z"},
    {"type": "conclusion", "en": "e", "zh": "z"},
    {"type": "table", "table": "t", "en": "e"},
    *({"type": "row", "table": "t", "cells": {"x": {"value": x}, "y": dict(CELL)}} for x in (1, 100)),
    {"type": "timing", "clock": "c"},
    {"type": "observation", "part": "plan", "card": 0, "at": 1, "device": "d", "facts": {"cards": 1}},
]
PLOT = {"type": "plot", "table": "t", "x": "x", "y": ["y"], "by": None, "log": "xy"}


def places(value, path=()):
    yield path
    parts = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, part in parts:
        yield from places(part, (*path, key))


def changed(value, path, new):
    if not path:
        return new
    value = copy.copy(value)
    value[path[0]] = changed(value[path[0]], path[1:], new)
    return value


@pytest.fixture(scope="module")
def finish(tmp_path_factory):
    """Takes a stored run from a host's last words to its note, its line in MEMORY.md and its report."""
    user = User(tmp_path_factory.mktemp("fuzz"), None)
    user.profile("local", workdir=str(user.home / "work"), price_per_hour=1)
    service = Service(user.root)

    async def once():
        async with service:
            return await service.run(command="true", root=str(user.root))

    start, store, notebook = asyncio.run(once()), RunStore(service.workspace), Notebook(service.workspace)
    start.state, start.source.uses_kit, start.started_at, start.device.kind = State.RUNNING, True, None, "cuda"
    start.note, start.remembered, folder = None, False, store.folder(start.id)

    def finish(status, records, telemetry):
        store.save(start)
        shutil.rmtree(folder / "plots", ignore_errors=True)
        for name, lines in {"records.jsonl": records, "telemetry/0.jsonl": telemetry}.items():
            (folder / name).write_text("".join(json.dumps(line) + "\n" for line in lines))
        status = Status.parse(status, "host")
        run = store.update(start.id, lambda run: conclude(run, status, folder))
        if not run.is_published:
            run = notebook.update_memory(notebook.write_note(run))
        show_run(Session(json=False, workspace_option=str(user.root)), run)
        json.dumps([monitor.report_usage(run, service.workspace, None), store.load(run.id).as_json()], allow_nan=False)
        assert run.ended
        assert run.is_published
        assert run.started_at is None or run.id in user.read(run.note)
        return run

    (folder / "telemetry").mkdir(exist_ok=True)
    finish.telemetry = [json.loads(line) for line in write_telemetry(folder, 2).read_text().splitlines()]
    return finish


def test_an_unchanged_run_gives_its_finding(finish):
    run = finish(STATUS, RECORDS, finish.telemetry)

    assert (run.state, run.remembered) == (State.SUCCEEDED, True)
    assert [(finding.key, finding.value) for finding in run.findings] == [("k", 2)]


@pytest.mark.parametrize("shift", [0, *(pytest.param(shift, marks=pytest.mark.slow) for shift in (7, 14))])
@pytest.mark.slow
def test_a_run_is_finished_whatever_one_value_from_its_host_is(finish, monkeypatch, shift):
    """Every place gets one odd value for each `shift`. Only a malformed status may be refused."""
    monkeypatch.setattr("agent.notes.notebook.PLOTTED_FROM_S", math.inf)
    whole = [STATUS, RECORDS, finish.telemetry]

    for number, path in enumerate(path for path in places(whole) if len(path) > 1):
        try:
            run = finish(*changed(whole, path, ODD[(number + shift) % len(ODD)]))
        except LabError as error:
            assert (error.kind, path[0]) == ("protocol", 0), path
        else:
            assert run.state is State.SUCCEEDED or "passed" in path, path


@pytest.mark.parametrize(
    ("path", "odd"),
    [
        ((0, "job_id"), "7"),
        ((0, "wall_s"), 1e308),
        ((0, "left_on_host", 0, "reason"), None),
        ((1, 1, "value"), "9" * 4000),
        ((1, 6, "cells", "y", "value"), 10**400),
        pytest.param((1, 6, "cells", "x", "value"), 10**99, marks=pytest.mark.slow),
    ],
    ids=lambda value: str(value)[:20],
)
def test_an_extreme_value_gives_a_note_or_a_protocol_error(finish, path, odd):
    records = [*RECORDS, PLOT] if "x" in path else RECORDS

    try:
        assert finish(*changed([STATUS, records, finish.telemetry], path, odd)).state is State.SUCCEEDED
    except LabError as error:
        assert (error.kind, path[1]) in {("protocol", "wall_s"), ("protocol", "left_on_host")}


SURVEY = {"state": "free", "problem": None, "device": "cuda", "gpus": [GPU | {"power_w": 1}], "cluster": None}
DATA = {"name": "d", "path": "p", "files": 1, "bytes": 1, "digest": "d", "fingerprint": "f"}
REPLIES = {
    "survey": SURVEY | dict.fromkeys(("workdir", "python", "os", "cpu"), "x"),
    "probe_torch": {"torch": "2", "cuda": "12", "problem": "p"},
    "inventory": {"disk_free_bytes": 1, "nvcc": "n", "modules": ["m"], "loaded_modules": ["m"], "data": [DATA]}
    | {"failed_hooks": [{"hook": "h", "run": "r", "exit_code": 1, "said": "s"}]},
    "missing_imports": {"names": ["a"]},
}


@brief
@given(st.sampled_from([path for path in places(REPLIES) if path]), st.sampled_from(ODD))
@example(("survey", "cpu"), "x")
def test_check_reports_or_refuses_whatever_one_value_from_its_host_is(path, odd):
    async def answer(operation, **_):
        return changed(REPLIES, path, odd)[operation]

    host = SimpleNamespace(facts={}, call=answer, send=lambda *a, **k: asyncio.ensure_future(answer(*a, **k)))
    try:
        report = asyncio.run(
            check.report(HostClient(host, parse_profile("local", {})), "project", {"a": "a.py"})
        ).as_json()
    except LabError as error:
        assert error.kind == "protocol"
        assert odd != "x"
    else:
        show_check(report)
        assert json.dumps(report, ensure_ascii=False, allow_nan=False).encode()


def text_of(*pieces):
    return st.lists(st.sampled_from(pieces) | st.characters(), max_size=12).map("".join)


@brief
@given(
    text_of("ssh ", "-p", "-l ", "-i ", "-o ", "-J ", "Port=", " ", "22", "²", "a", ".", "@", ":", "[", "]", "'", "“")
)
@example("ssh a..b")
@example("ssh " + "a" * 64)
def test_any_ssh_line_gives_a_profile_that_can_be_dialled_or_an_error(line):
    with contextlib.suppress(LabError):
        profile = parse_profile("far", parse_ssh_line(line))
        assert profile.address.encode("idna")
        assert "\0" not in f"{profile.endpoint}{profile.key}{profile.jump}"


@brief
@given(st.from_regex(r"[a-z]{1,8}", fullmatch=True), st.sampled_from(["a.example", "10.0.0.7"]), st.integers(1, 65535))
def test_a_valid_ssh_line_gives_its_user_address_and_port(name, address, port):
    for line in (f"ssh -p {port} {name}@{address}", f"ssh {address} -l {name} -o Port={port}"):
        assert parse_ssh_line(line) == {"user": name, "address": address, "port": port}


@brief
@given(st.dictionaries(st.from_regex(r"[a-z_]{1,8}", fullmatch=True), st.integers(0, 10**9) | st.text('a"\\ #显')))
def test_valid_settings_are_read_back(tmp_path, values):
    (tmp_path / "a.toml").write_text(tomlkit.dumps(values), "utf-8")

    assert read_toml(tmp_path / "a.toml") == values


@brief
@given(text_of("port", "[slurm]", " = ", "=", '"', "'", "\\", "\n", "\r", "1", "9" * 5000, "[", "{", "#", "＝"))
def test_any_settings_file_is_read_or_refused(tmp_path, text):
    (tmp_path / "a.toml").write_bytes(text.encode(errors="surrogatepass"))

    with contextlib.suppress(LabError):
        assert read_toml(tmp_path / "a.toml") == tomllib.loads(text.removeprefix("\ufeff"))


@brief
@given(st.sampled_from(list(Profile.model_fields)), st.sampled_from([*ODD, "\0"]))
def test_any_value_in_a_profile_is_taken_or_refused_by_its_key(key, odd):
    try:
        assert r"\x00" not in repr(parse_profile("far", {"address": "a", key: odd}))
    except LabError as error:
        assert key in error.message


@brief
@given(text_of("--gres", "--gpus", "--nodes", "-N", "-G", "--", "=", " ", "gpu:", ",", "2", "٣", '"', "#", "\\", "-x"))
def test_any_directive_is_refused_or_counted_and_written_out_again(line):
    with contextlib.suppress(LabError):
        directives = sbatch.read_directives(f"#SBATCH {line}".encode(errors="replace"), "job.sbatch")
        assert sbatch.as_request(directives)["nodes"] >= 1
        assert all("\n" not in sbatch.as_line(directive) for directive in directives)


@brief
@given(st.integers(1, 64), st.integers(1, 8), st.text("ab #'", min_size=1))
def test_valid_directives_are_counted_and_read_back(nodes, gpus, comment):
    directives = [f"--nodes={nodes}", f"--gres=gpu:{gpus}", f"--comment={comment}"]
    script = "".join(f"#SBATCH {sbatch.as_line(directive)}\n" for directive in directives)

    assert sbatch.read_directives(script.encode(), "job.sbatch") == directives
    assert {"nodes": nodes, "gpus": gpus}.items() <= sbatch.as_request(directives).items()


@brief
@given(text_of("0, ", "[N/A], ", "1.5, ", "²", "0x1", "Yes, ", "9" * 5000))
def test_any_row_of_sensors_gives_numbers_or_unknown(line):
    for fields in smi.SENSOR_QUERIES:
        padded = ",".join([*line.split(","), *["1"] * len(fields)][: len(fields)])
        reading = smi.parse_nvidia_sensors(padded, fields)
        assert bool(reading) == padded.partition(",")[0].strip().isdecimal()
        assert all(value is None or isinstance(value, int | float) for value in reading.values())


@brief
@given(
    st.lists(st.sampled_from(["", "NOTICE: 42 jobs ahead", "Balance: 1200", "sbatch: warning: 7", "=" * 9])), st.data()
)
def test_a_job_id_is_found_among_any_notices(notices, data):
    notices.insert(
        data.draw(st.integers(0, len(notices))), data.draw(st.sampled_from(["81", "81;gpu", "Submitted batch job 81"]))
    )

    assert slurm.parse_job_id(data.draw(st.sampled_from(["\n", "\r\n"])).join(notices)) == "81"
