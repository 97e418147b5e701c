"""Nothing that a host sends leaves the run's folder, exhausts memory, fills the disk or ends in a traceback."""

import json
import os

import pytest

from agent import LabError
from support.liar import capped, lie

CAP_MIB = 512
# An experiment, as far as the service can tell, which writes its own records and never loads torch.
KIT = """
import sys
sys.modules["gpuexp"] = type("kit", (), {"experiment": lambda main: main})
from gpuexp import experiment
@experiment
def main(lab): pass
"""


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def ending(*lines):
    """A `sync` that does this, and then says that the run has succeeded."""
    body = "".join(f"    {line}\n" for line in lines)
    return (
        f"def sync(call, offsets, **_):\n{body}    return dict(state='succeeded', started_at=1, wall_s=1, **status)\n"
    )


def stream(name, text):
    return (
        f"data, status = {text}, {{}}",
        f"for at in range(offsets.get({name!r}, len(data)), len(data), 2**18):",
        f"    call.emit('stream', data[at : at + 2**18], name={name!r}, offset=at)",
    )


def file(name, text, **fields):
    fields = "".join(f", {key}={value}" for key, value in fields.items())
    return "status = {}", f"call.emit('file', {text}, name={name}, first=True, last=True{fields})"


START = "dict(type='start', at=1, node='n', cores=1, memory_total_mib=1, columns=[], gpu_columns=[], gpus=[])"
WIDE = "dict(gpus=[dict(index=0)] * 2400, gpu_columns=list(range(5000)))"
CHANGE = "(json.dumps(dict(type=0, at_s=1, gpu=None, x=[[]] * 15000)) + '\\n')"
FINISHED = {
    "a date that is a long text": file("'a'", "b''", modified_us="'9' * 2**23"),
    "a long name": file("'a/' * 2**22", "b''"),
    "long keys": file("'a.json'", "json.dumps({'k' * 2**21: dict.fromkeys(range(100_000), 1)}).encode()"),
    "long keys in rows": file("'a.jsonl'", "(json.dumps({'k' * 30000: [[1] * 100] * 90}) + '\\n').encode() * 50"),
    "deep results": file("'a.json'", "b'[' * 2**21"),
    "a long reason": ("status = dict(reason='x' * 2**23, outside=['x'] * 2**19, versions={'torch': 'x' * 2**22})",),
    "ever new facts": (
        "status = {}",
        "for n in range(20):",
        "    call.emit('status', status=dict(state='running', machine={f'{n}.{k}': 'x' * 4000 for k in range(500)}))",
    ),
    "wide telemetry": stream("telemetry/0.jsonl", f"json.dumps({START} | {WIDE}, separators=',:').encode()"),
    "endless changes": stream("telemetry/0.jsonl", f"(json.dumps({START}) + '\\n[1,1]\\n' + {CHANGE} * 600).encode()"),
    "a huge row": stream(
        "records.jsonl", """b'{"type": "row", "table": "t", "cells": {"a": [%b1]}}' % (b'[],' * 2**22)"""
    ),
    "endless gates": stream("records.jsonl", """b'{"type": "gate", "name": "g", "passed": true}\\n' * 500_000"""),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", FINISHED)
def test_a_run_is_finished_in_little_memory_whatever_it_brings(user, case):
    lie(user, ending(*FINISHED[case]))
    user.write("job.py", KIT if "records" in str(FINISHED[case]) else "")
    capped(user, CAP_MIB)

    run = user.json("run", "job.py")

    assert len(user.read(run["note"])) < 2**16 and len(json.dumps(run)) < 2**21


SURVEY = "def survey(call, **arguments): "
REFUSED = [
    ("over the limit", SURVEY + r"os.write(4, b'\x01' * 8)"),
    ("floods it with text", SURVEY + "os.system('yes >&4')"),
    ("over 1048576 values", SURVEY + "raw(call, b'[%b1]' % (b'[],' * 5_000_000))"),
    ("not JSON", SURVEY + "raw(call, b'[' * 500_000)"),
    (
        "malformed",
        SURVEY + "return honest['survey'](call, **arguments) | dict(gpus=[dict(processes=[{}] * 200)] * 2000)",
    ),
    ("more files", ending("for n in itertools.count(): call.emit('file', name=str(n), first=True, last=True)")),
    ("more files", ending("for n in itertools.count(): call.emit('file', bytes(2**16), name='a', first=not n)")),
    ("more files", ending(*file("os.urandom(4).hex()", "bytes(2**20)"), "os._exit(0)")),  # New ones after each cut.
]


@pytest.mark.slow
@pytest.mark.parametrize(("said", "lies"), REFUSED, ids=[said for said, _ in REFUSED])
def test_a_flood_is_refused_in_little_memory_and_disk(user, said, lies):
    lie(user, lies)
    user.write("gpu-experiment.toml", "max_fetch_mib = 1\nmax_fetch_files = 100")
    capped(user, CAP_MIB)

    error = user.error("run", "--command", "true", status=3)

    assert said in error["message"] and size_of(user.root) < 2.5 * 2**20


@pytest.mark.slow
@pytest.mark.parametrize("startup", ["yes", "yes | head -c 300000000 >&2; exit"])
def test_an_endless_banner_is_given_up_on(user, box, startup):
    box.write(".bashrc", startup)
    capped(user, CAP_MIB)

    assert user.error("check", "box", status=3)["kind"] == "setup"


async def test_an_endless_stream_stops_at_its_limit(user, service):
    flood = "while name in offsets and not call.stopped.is_set():"
    emit = "    call.emit('stream', bytes(2**18), name=name, offset=offsets[name]); offsets[name] += 2**18"
    lie(user, ending("status = {}", "for name in ('log.txt', 'records.jsonl'):", f"    {flood}", f"    {emit}"))
    user.write("gpu-experiment.toml", "max_log_mib = 1")

    run = await service.run(command="true")

    assert [left.path for left in run.left_on_host] == ["log.txt", "records.jsonl"] and run.note
    assert 2**21 < size_of(user.root / run.dir) < 2.1 * 2**20


async def test_no_name_in_any_reply_leads_outside_the_runs_folder(user, service):
    names = ["../../../../out", str(user.root.parent / "out"), "a/../../../run.json", "..", "\ud800/\0"]
    lie(
        user,
        f"""
        def sync(call, **arguments):
            for name in {names!r}:
                call.emit("file", b"x", name=name, first=True, last=True)
            name, gpu = {names[0]!r}, dict.fromkeys("uuid driver memory_total_mib memory_used_mib power_w".split())
            gpu |= dict(index=0, vendor=name, name=name, mig=None, processes=[], utilization_pct=0, temperature_c=0)
            return honest["sync"](call, **arguments) | dict(outside={names!r}, job_id=name, gpus=[gpu])
        def list_runs(call, **_):
            return {names!r}
        """,
    )
    before = set(user.root.parent.rglob("*"))

    run = await service.run(command="true")

    written = {path for path in set(user.root.parent.rglob("*")) - before if path.is_file()}
    ours = [
        *(user.root / name for name in ("notebook", "MEMORY.md", "hosts/.gitignore")),
        user.home / ".gpu-experiment",
    ]
    assert [path for path in written if not any(map(path.is_relative_to, ours))] == []
    assert len(run.left_on_host) == len(names) and not os.path.exists(user.root / run.dir / "files")
    with pytest.raises(LabError, match="malformed"):
        await service.clean()
