"""Tells work from what is merely running: among the processes that a script leaves behind, and on an idle host."""

from __future__ import annotations

import os
import re
import signal
import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from agent.worker import proc
from agent.worker.run.crashes import ProcessRecord
from agent.worker.run.processes import Family

SETTLE_S = 0.3  # For `nohup python train.py &` to become Python.
LOOK_S, BUSY_CORES = 2, 0.05
BUSY_BYTES_PER_S, LEAST_CPU_S = 50_000, 0.05
_UTILITY = re.compile(
    r"sleep|tail|tee|cat|ts|grep|sed|awk|watch|h?top|[a-z]+stat|(nvidia|rocm|amd)-smi|dcgmi|nvitop|nvidia-cuda-mps.*"
    r"|ssh(-agent)?|gpg-agent|dbus.*|Xvfb|socat|wandb.*|torch_shm_manager|git.*|tmux.*|screen|SCREEN"
)
_SERVICE = re.compile(
    r"(?<![a-z])(serve|server|monitor|watcher|daemon|tensorboard|jupyter|ollama|resource_tracker)(?![a-z])"
)
SUBSHELL = "a subshell of the script"  # Between two programs, or in a loop of utilities.
_ENDLESS = re.compile(r"while +(true|:|sleep|kill|ps|nvidia-smi *[>;-]|\[+ *(1|true))|\| *while|sleep[^\n]*\bkill")
_LAUNCHER = re.compile(r"torchrun|torch\.distributed|deepspeed|accelerate|mpirun")


class BackgroundJob(NamedTuple):
    root: int
    pids: list[int]
    name: str


def _read(pid: int, name: str) -> str:
    return proc.read(pid, name).decode(errors="replace")


def _words(pid: int) -> list[str]:
    """The program and what it was told to run, such as `python train.py` or `vllm serve`, without their folders."""
    words = [word for word in _read(pid, "cmdline").split("\0") if word and word not in ("-u", "-m", "-c")]
    leading = next((at for at, word in enumerate(words) if word.startswith("-")), len(words))
    return [os.path.basename(word) for word in words[: min(leading, 3)]] or [""]


def _jobs(members: Family, script: str) -> Iterator[BackgroundJob]:
    """Each tree of processes that has more in it than utilities."""
    parents = {pid: process.parent if (process := proc.stat(pid)) else 0 for pid in members}
    trees: dict[int, list[int]] = {}
    for pid in members:
        root = pid
        while parents[root] in members:
            root = parents[root]
        trees.setdefault(root, []).append(pid)
    for root, pids in trees.items():
        programs = [words for words in map(_words, sorted(pids, key=lambda pid: pid != root)) if words[0]]
        subshells = [words for words in programs if words[0].endswith("sh") and os.path.basename(script) in words]
        work = [words for words in programs if words not in subshells and not _UTILITY.fullmatch(words[0])]
        if work or subshells:
            yield BackgroundJob(root, pids, " ".join(work[0])[:100] if work else SUBSHELL)


def _listens(job: BackgroundJob) -> bool:
    rows = [row.split() for table in ("tcp", "tcp6") for row in _read(job.root, f"net/{table}").splitlines()[1:]]
    listening = {f"socket:[{row[9]}]" for row in rows if row[3] == "0A"}
    return any(not listening.isdisjoint(proc.open_files(pid)) for pid in job.pids)


def _is_accessory(job: BackgroundJob, records: list[ProcessRecord]) -> bool:
    """Whether the script did other work in Python while the job ran, and did not shield the job with `nohup`."""
    ignored = re.search(r"SigIgn:\s*(\w+)", _read(job.root, "status"))
    if ignored and int(ignored[1], 16) >> (signal.SIGHUP - 1) & 1:
        return False
    own = {record.program for record in records if record.pid in job.pids}
    began_s = min((record.began_s for record in records if record.pid in job.pids), default=0)
    others = (record for record in records if record.status is not None and record.program not in own)
    return any(record.ended_s > began_s for record in others)


def have_ended(pids: Iterable[int]) -> bool:
    return not any(_read(pid, "cmdline") for pid in pids)


def classify(
    members: Family, script: str, text: str, records: list[ProcessRecord]
) -> tuple[list[BackgroundJob], list[BackgroundJob]]:
    """Return the jobs to wait for, and those to end. A job that may be either is work if it keeps a CPU busy."""
    work, doubtful, others = [], [], []
    for job in _jobs(members, script):
        if _SERVICE.search(job.name) or (job.name == SUBSHELL and _ENDLESS.search(text)):
            others.append(job)
        elif not _LAUNCHER.search(job.name) and (_listens(job) or _is_accessory(job, records)):
            doubtful.append(job)
        else:
            work.append(job)
    before = [sum(map(proc.cpu_s, job.pids)) for job in doubtful]
    time.sleep(LOOK_S if doubtful else 0)
    for job, spent_s in zip(doubtful, before):
        is_busy = sum(map(proc.cpu_s, job.pids)) - spent_s > BUSY_CORES * LOOK_S
        (work if is_busy or have_ended([job.root]) else others).append(job)
    return work, [job for job in others if "resource_tracker" not in job.name]


class Activity:
    """Whether any process with the user's HOME, as their own jobs have, has been computing or writing."""

    def __init__(self) -> None:
        self._at, self._before = time.monotonic(), self._readings()

    def _readings(self) -> dict[int, tuple[float, int]]:
        home, found = f"\0HOME={os.environ.get('HOME')}\0", {}
        for pid in proc.pids():
            if home in f"\0{_read(pid, 'environ')}" and "/supervisor.py\0" not in _read(pid, "cmdline"):
                written = re.search(r"^write_bytes: (\d+)", _read(pid, "io"), re.MULTILINE)
                found[pid] = proc.cpu_s(pid), int(written[1]) if written else 0
        return found

    def seen(self) -> bool:
        """Whether there has been activity since the last call."""
        before, elapsed_s = self._before, time.monotonic() - self._at
        self._at, self._before = time.monotonic(), self._readings()
        for pid, (spent_s, written) in self._before.items():
            earlier_s, earlier = before.get(pid, (0, 0))
            if spent_s - earlier_s >= max(BUSY_CORES * elapsed_s, LEAST_CPU_S):
                return True
            if written - earlier > BUSY_BYTES_PER_S * elapsed_s:
                return True
        return False
