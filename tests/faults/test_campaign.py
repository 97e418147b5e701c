"""No run is lost: faults at random moments over real SSH, silent links, and many clients at once.

`GPU_EXPERIMENT_TEST_RUNS=390 pytest -m slow -s -k campaign_loses` runs the whole campaign.
"""

import json
import os
import random
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from itertools import pairwise, product

import pytest

from agent.notes.blocks import BEGIN, END
from support import eventually
from support.proxy import Proxy
from support.sshd import PASSWORD, USER, Sshd

pytestmark = pytest.mark.slow

FAULTS = ("cut", "stall", "client", "worker", "sshd")
# Each step, with what the client prints when the step before it is over.
STEPS = {"check": "", "push": "[1/6]", "run": "[2/6]", "fetch": "the end", "note": "[4/6]", "memory": "[5/6]"}
LANES = 6
JOB = """
    import json, os, sys, time
    with open(sys.argv[1], "a") as starts:
        starts.write(os.environ["GPU_EXPERIMENT_RUN"] + "\\n")
    for line in range(30):
        print(line, os.urandom(500).hex(), flush=True)
        time.sleep(0.01)
    os.mkdir("out")
    for name, size in {"empty": 0, "small": 100, "large": 2_000_000}.items():
        open(f"out/{name}", "wb").write(os.urandom(size))
    json.dump({"answer": 42}, open("result.json", "w"))
    print("the end")
"""


class Lane:
    """A box behind a link of its own, so that a fault strikes one run. All lanes share a workspace."""

    def __init__(self, user, name, stack):
        self.user, self.name, self.box = user, name, Sshd(user.shared / name).start()
        stack.callback(self.box.stop)
        self.box.write(".bashrc", "echo Welcome >&2")
        self.proxy = stack.enter_context(closing(Proxy(self.box.port, round_trip_s=0.02)))
        user.profile(name, **self.box.profile | {"port": self.proxy.port})
        user.write(f"{name}/{name}.py", JOB)
        self.lasts_s = dict.fromkeys(STEPS, 0.0)
        began = self.run(f"{name}-calm", None, None, 0)["began"]
        self.lasts_s = {step: end - start for step, (start, end) in zip(STEPS, pairwise(began), strict=True)}

    def strike(self, fault, client):
        if fault in ("cut", "stall"):
            return getattr(self.proxy, fault)()
        if fault == "client":
            return client.kill()
        for pid in self.box.processes({"worker": "<worker>", "sshd": f"sshd: {USER}"}[fault]):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    def run(self, token, fault, step, fraction):
        """One `run`, struck that far into that step. Returns when each step began, and which one was struck."""
        user, starts, before = self.user, self.user.shared / token, self.proxy.connections
        user.write(f"{self.name}/weights.bin", os.urandom(500_000))
        client = user.start("run", f"{self.name}/{self.name}.py", "--host", self.name, "--", starts)
        began, said, struck = [], [], []

        def strike():
            struck.append(list(STEPS)[len(began) - 1] if len(began) <= len(STEPS) else "after")
            self.strike(fault, client)

        timer = threading.Timer(fraction * self.lasts_s.get(step, 0), strike)

        def begin():
            began.append(time.monotonic())
            if fault and len(began) == list(STEPS).index(step) + 1:
                timer.start()

        eventually(lambda: self.proxy.connections > before)
        begin()
        cues = [*list(STEPS.values())[1:], "[6/6]"]
        for line in client.stderr:
            said.append(line.decode())
            while len(began) <= len(cues) and any(cue in said[-1] for cue in cues[len(began) - 1 :]):
                begin()
        if timer.ident:
            timer.join()
        status = user.finish(client, None).returncode
        assert "Traceback" not in "".join(said), "".join(said)
        # Only before there is a run may a client give up by itself.
        assert status == 0 or fault == "client" or (status == 3 and "[1/6]" not in "".join(said)), "".join(said)[-999:]
        return {"began": began, "struck": struck[0] if struck else None, "stored": self.finish(starts)}

    def finish(self, starts):
        user = self.user
        stored = user.root.glob(f"notebook/runs/*-{self.name}-*/run.json")
        ids = [path.parent.name for path in stored if json.loads(path.read_text())["arguments"] == [str(starts)]]
        if not ids:
            assert not starts.exists()
            return False
        run = user.json("wait", *ids)
        assert run["state"] == "succeeded" and starts.read_text().split() == ids
        here, there = user.root / run["dir"], self.box.home / ".gpu-experiment/runs" / run["id"]
        assert (here / "log.txt").read_bytes() == (there / ".run/log.txt").read_bytes()
        fetched = {path.relative_to(here / "files"): path for path in (here / "files").rglob("*") if path.is_file()}
        assert sorted(map(str, fetched)) == ["out/empty", "out/large", "out/small", "result.json"]
        assert all(path.read_bytes() == (there / "source" / name).read_bytes() for name, path in fetched.items())
        for page in (user.root / run["note"], here / "note.md", user.root / "MEMORY.md"):
            text = page.read_bytes()
            assert text.count(BEGIN) == text.count(END) == 1 and run["id"][-8:].encode() in text and b"answer" in text
        return True


def test_the_campaign_loses_no_run_and_starts_none_twice(user):
    user.env["BOX_PASSWORD"] = PASSWORD
    user.write("MEMORY.md", "My own words.\n")
    count, chance = int(os.environ.get("GPU_EXPERIMENT_TEST_RUNS", 30)), random.Random(9)
    kinds = list(product(FAULTS, STEPS))
    plan = [(f"run-{n}", *kinds[n % len(kinds)], chance.random()) for n in range(count)]
    chance.shuffle(plan)

    def drive(number):
        with ExitStack() as stack:
            lane = Lane(user, f"lane{number}", stack)
            return [lane.run(*trial) for trial in plan[number::LANES]]

    with ThreadPoolExecutor(LANES) as lanes:
        results = [result for lane in lanes.map(drive, range(LANES)) for result in lane]

    struck, stored = Counter(result["struck"] for result in results), sum(result["stored"] for result in results)
    print(f"{count} faults, by the step struck: {dict(struck)}. {stored} runs were stored, and all are whole.")
    assert stored >= count * 0.8 and len(struck.keys() & STEPS.keys()) >= 5
    assert user.read("MEMORY.md").endswith("My own words.\n")


def test_a_silent_link_is_noticed_and_reopened(user, box):
    """With either client, before the worker is up and in mid-run; all at once, since each takes 20 s or more."""
    gate, proxies, clients = user.shared / "gate", [], []
    with ExitStack() as stack:
        for client, moment in product(["asyncssh", "openssh"], ["set-up", "run"]):
            name, proxy = f"{client}-{moment}", stack.enter_context(closing(Proxy(box.port)))
            wait = f"echo waiting; touch {user.shared / name}; until test -e {gate}; do sleep 0.1; done"
            keys = {"port": proxy.port, "client": client, "workdir": f"~/{name}", "setup": wait * (moment == "set-up")}
            user.profile(name, **box.profile | keys)
            user.write(f"{name}/job.sh", wait if moment == "run" else "echo waiting")
            clients.append(user.start("run", f"{name}/job.sh", "--host", name, "--json"))
            proxies.append(proxy)
            eventually((user.shared / name).exists)

        for proxy in proxies:
            proxy.stall()
        gate.touch()

        eventually(lambda: all(proxy.connections > 1 for proxy in proxies), seconds=30)
        runs = [json.loads(user.finish(client).stdout) for client in clients]
    assert [user.read(f"{run['dir']}/log.txt") for run in runs] == ["waiting\n"] * 4


CLIENT = """
import asyncio, sys
from agent import Service

async def main():
    async with Service() as service:
        runs = (service.run("job/job.sh", name=f"job-{sys.argv[1]}-{n % 2}") for n in range(10))
        assert {run.state for run in await asyncio.gather(*runs)} == {"succeeded"}

asyncio.run(main())
"""


def test_a_hundred_runs_from_ten_processes_are_all_recorded_and_never_share_a_gpu(user, gpus):
    gpus.show({}, {})
    seat = f"{user.shared}/$CUDA_VISIBLE_DEVICES"
    user.write("job/job.sh", f"mkdir {seat} || exit 1\necho $GPU_EXPERIMENT_RUN >>{seat}.runs\nsleep 0.1\nrmdir {seat}")
    user.write("client.py", CLIENT)
    program, user.program = user.program, [user.program[0], "client.py"]

    for client in [user.start(n) for n in range(10)]:
        user.finish(client)

    user.program = program
    runs = user.json("runs", "--limit", "200")
    by_gpu = [(user.shared / f"{uuid}.runs").read_text().split() for uuid in gpus.uuids]
    assert len(runs) == 100 and sorted(run["id"] for run in runs) == sorted(by_gpu[0] + by_gpu[1])
    assert all(run["note"] and run["remembered"] and not run["disturbed"] for run in runs)
    latest = {run["experiment"]: run["id"] for run in sorted(runs, key=lambda run: run["started_at"])}
    assert len(latest) == 20 and all(run_id in user.read("MEMORY.md") for run_id in latest.values())
