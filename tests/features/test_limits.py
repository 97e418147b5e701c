"""Each limit is refused in little memory, names its setting, and gives way when that is raised."""

import gzip
import json
import re

import pytest

from agent import LabError
from agent.core.settings import Settings
from agent.results.analysis import Limits
from agent.results.records import read_records
from support import CHECKOUT, on_hosts
from support.liar import capped

LONG_LOG = (
    "echo loss 1; head -c 3000000 /dev/zero | tr '\\0' '\\n'; echo loss 2; echo 7 > r.json; echo 'KeyError: x'; false"
)
EVENT = b'{"ph":"X","cat":"cpu_op","name":"aten::mm","ts":1,"dur":1},'


def test_the_manual_states_every_limit_as_it_is():
    stated = dict(
        re.findall(r"`(max_\w+)` \| integer \| `(\d+)`", (CHECKOUT / "docs/reference/settings.md").read_text())
    )
    limits = {name: str(value) for name, value in Settings() if name.startswith("max_")}

    assert stated == limits
    assert Limits() == (Settings().max_trace_mib, Settings().max_trace_events)


@on_hosts("local", slow=["box"])
@pytest.mark.slow
async def test_a_log_over_its_limit_keeps_its_start_and_end_and_the_rest_can_be_fetched(user, host, service):
    user.write("gpu-experiment.toml", "max_log_mib = 1")

    run = await service.run(host=host, command=LONG_LOG, metrics={"loss": r"loss (\d)"})

    log = user.root / run.dir / "log.txt"
    assert log.stat().st_size == 2**20
    assert run.reason == "KeyError: x"
    assert "KeyError" in user.read(run.note)
    assert [(finding.key, finding.value) for finding in run.findings[:2]] == [("loss", 2), ("r", 7)]
    assert "raise max_log_mib" in run.warnings[0].text
    assert (await service.clean(host))["removed"] == []

    user.write("gpu-experiment.toml", "max_log_mib = 3")
    assert (await service.fetch_files(run.id))["warnings"] == []
    assert log.read_bytes() == b"loss 1\n" + b"\n" * 3_000_000 + b"loss 2\nKeyError: x\n"
    assert not log.with_name("log-end.txt").exists()
    assert (await service.clean(host))["removed"] == [run.id]


@pytest.mark.slow
async def test_a_result_over_its_limit_is_fetched_and_read_once_that_is_raised(user, service):
    command = "printf '%5000000s' 7 > r.json"

    assert "max_result_mib" in (await service.run(command=command)).skipped[0].reason

    user.write("gpu-experiment.toml", "max_result_mib = 5")
    assert (await service.run(command=command)).findings[0].value == 7


def test_rows_and_passed_gates_never_crowd_out_a_finding_or_a_failed_gate(user):
    row = '{"type": "row", "table": "t", "cells": {"a": {"value": "%s"}}}\n' % ("x" * 1000)
    gate = '{"type": "gate", "name": "g", "passed": %s}\n'
    finding = '{"type": "finding", "key": "k", "value": 1, "basis": "measured"}\n'
    path = user.write("notebook/runs/x/records.jsonl", row * 1100 + gate % "true" * 1100 + finding + gate % "false")
    user.write("gpu-experiment.toml", "max_records_mib = 1")

    records = read_records(path.parent)

    assert len(records.tables["t"].rows) < 1100 > len(records.gates)
    assert records.left_out
    assert len(records.findings) == 1
    assert not records.gates[-1].passed
    user.write("gpu-experiment.toml", "max_records_mib = 2")
    assert not read_records(path.parent).left_out


def test_the_rates_of_a_whole_days_burn_in_are_all_read(user):
    facts = {"rates": [[second, 123.456789012345] for second in range(86_400)]}
    record = {"type": "observation", "part": "gemm", "card": 0, "at": 1, "device": "d", "facts": facts}

    assert read_records(user.write("x/records.jsonl", json.dumps(record)).parent).observations[0].facts == facts


@pytest.mark.parametrize(("setting", "small"), [("max_trace_events", 100), ("max_trace_mib", 1)])
async def test_a_trace_over_its_limit_is_read_once_that_is_raised(user, service, setting, small):
    user.write("trace.gz", gzip.compress(b"[" + (EVENT + b" " * 2**13) * 150 + b"{}]"))
    user.write("gpu-experiment.toml", f"{setting} = {small}")
    with pytest.raises(LabError, match=f"raise {setting}"):
        await service.analyze("trace.gz")

    user.write("gpu-experiment.toml", f"{setting} = {2 * small}")
    assert (await service.analyze("trace.gz"))["kind"] == "torch_trace"


def sparse(user, name, gib):
    with user.write(name, "").open("wb") as file:
        file.truncate(gib * 2**30)


@pytest.mark.slow
def test_what_is_far_over_a_default_limit_is_refused_in_little_memory(user):
    capped(user, 400)
    sparse(user, "big/data.bin", 50)
    for number in range(10_001):
        user.write(f"many/{number}", b"")
    user.write("events.gz", gzip.compress(b"[") + gzip.compress(EVENT * 100_000) * 100)
    user.write("text.gz", gzip.compress(b"<nvidia_smi_log>") + gzip.compress(b" " * 2**24) * 100)

    for setting, words in [
        ("max_push_mib", ("run", "--command", "true", "--root", "big")),
        ("max_push_files", ("run", "--command", "true", "--root", "many")),
        ("max_trace_mib", ("analyze", "big/data.bin")),
        ("max_trace_mib", ("analyze", "text.gz")),
        ("max_trace_events", ("analyze", "events.gz")),
    ]:
        assert f"raise {setting} in gpu-experiment.toml" in user.error(*words)["hint"]


@pytest.mark.slow
def test_outputs_far_over_the_fetch_limits_stay_on_the_host_and_a_long_log_takes_no_memory(user):
    capped(user, 400)
    user.write("gpu-experiment.toml", "max_fetch_files = 10")
    command = "truncate -s 50G big; seq 200 | xargs touch; head -c 1G /dev/zero"
    with open("/dev/null", "wb") as nowhere:
        user.start("run", "--command", command, stderr=nowhere, stdout=nowhere).wait(200)

    run = user.json("status", "last")

    log = user.root / run["dir"] / "log.txt"
    assert (run["state"], log.stat().st_size, len(list(log.with_name("files").iterdir()))) == ("succeeded", 2**30, 10)
    assert "191 files" in run["warnings"][0]["text"]
    assert "max_fetch_files" in run["warnings"][0]["text"]
    for path in (log, *user.home.glob(".gpu-experiment/runs/*/.run/log.txt")):
        path.unlink()
