"""Observes a run on this node: what it uses of the CPUs, memory and GPUs, and who else uses those GPUs."""

from __future__ import annotations

import contextlib
import functools
import json
import math
import operator
import os
import platform
import subprocess
import threading
import time
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from agent.worker import proc
from agent.worker.devices import gpus
from agent.worker.devices.smi import Gpu, number
from agent.worker.protocol import WorkerError
from agent.worker.run import processes

PAGE_MIB = os.sysconf("SC_PAGE_SIZE") / 2**20
BUSY_CORES = 0.7
NETWORK_FILE_SYSTEMS = ("nfs", "nfs4", "cifs", "smb3", "lustre", "gpfs", "beegfs", "ceph", "panfs", "fuse.sshfs")

FORMAT = 1
BUDGET_BYTES = 48 * 10**6  # For all of a run's nodes.
TRIVIAL_S, FILES_EVERY = 0.2, 15

FIRST_S, LONGEST_S = 0.5, 10
MOST_FAILURES = 3  # In a row. Asking a stuck driver for ever would pile up stuck processes.
CONTEXT_MIB = 100  # Less than any CUDA context takes.


class Tree:
    """The CPU and memory that a run's processes use, read cheaply enough to ask every second."""

    def __init__(self, leaders: Collection[int], now: Callable[[], float] = time.monotonic) -> None:
        self._leaders, self._now = set(leaders), now
        self._at, self._cpu_s = now(), 0.0
        self._members: dict[int, proc.ProcessStat] = {}
        self._others: set[int] = set()  # Each is read once, since a host may have thousands.

    def read(self) -> dict[str, Any]:
        """Return the use since the last reading. A worker is a fork of one of the processes, or a DataLoader's."""
        before, elapsed_s, self._at = self._members, self._now() - self._at, self._now()
        if not proc.EXISTS:
            return self._by_ps(elapsed_s)
        pids = proc.pids()
        found = {pid: process for pid in pids - self._others if (process := proc.stat(pid))}
        self._members = members = {p: one for p, one in found.items() if p in before or one.session in self._leaders}
        while joined := {p: one for p, one in found.items() if p not in members and one.parent in members}:
            members.update(joined)
        self._others = (self._others & pids) | (found.keys() - members.keys())
        parents = {pid: members[one.parent].name for pid, one in members.items() if one.parent in members}
        workers = [pid for pid, parent in parents.items() if members[pid].name in (parent, b"pt_data_worker")]
        spent = [members[pid].cpu_s - (before[pid].cpu_s if pid in before else 0) for pid in workers]
        pages = [[int(n) for n in proc.read(pid, "statm").split()[1:3]] or [0, 0] for pid in members]
        # Libraries and shared memory are mapped by every process, and count once.
        held = sum(resident - shared for resident, shared in pages) + max((shared for _, shared in pages), default=0)
        return {
            "cpu_cores": self._cores(sum(one.cpu_s for one in members.values()), elapsed_s),
            "memory_mib": round(held * PAGE_MIB),
            "workers": len(workers),
            "busy_workers": sum(seconds >= BUSY_CORES * elapsed_s for seconds in spent),
            # A step's tasks are children of Slurm's daemon, so this tree is not the job.
            "partial": any(one.name == b"srun" for one in members.values()) or None,
            "io_wait": int(any(one.state == b"D" for one in members.values())),
        }

    def _cores(self, cpu_s: float, elapsed_s: float) -> float:
        spent_s, self._cpu_s = max(cpu_s - self._cpu_s, 0), cpu_s  # An orphan takes its time away with it.
        return spent_s / elapsed_s

    def _by_ps(self, elapsed_s: float) -> dict[str, Any]:
        """Ask `ps`, where there is no /proc, as on macOS."""
        try:
            listed = subprocess.run(["ps", "-Ao", "pgid=,rss=,time="], capture_output=True, text=True, timeout=5).stdout
            rows = [row for row in map(str.split, listed.splitlines()) if int(row[0]) in self._leaders]
            cpu_s = sum(float(n) * 60**at for row in rows for at, n in enumerate(row[2].split(":")[::-1]))
            return {"cpu_cores": self._cores(cpu_s, elapsed_s), "memory_mib": sum(int(row[1]) for row in rows) // 1024}
        except (OSError, ValueError, IndexError, subprocess.TimeoutExpired):
            return {}

    def network_file(self, own_folder: str) -> str | None:
        """Name the folder of a data file that the processes have open on a network file system."""
        rows = map(str.split, os.fsdecode(proc.read_file("/proc/mounts")).splitlines())
        mounts = {row[1]: row[2] for row in rows}
        if set(mounts.values()).isdisjoint(NETWORK_FILE_SYSTEMS):
            return None
        for path in (Path(name) for pid in list(self._members)[:16] for name in proc.open_files(pid, 256)):
            kind = next((mounts[str(parent)] for parent in path.parents if str(parent) in mounts), None)
            is_code = path.suffix in (".py", ".pyc", ".so") or path.is_relative_to(own_folder)
            if kind in NETWORK_FILE_SYSTEMS and not is_code:
                return f"{path.parent} ({kind})"
        return None


def allowance() -> dict[str, Any]:
    """The cores and memory that the run may use: its Slurm job's, else its container's, else the machine's."""
    cores: float = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    memory_mib = os.sysconf("SC_PHYS_PAGES") * PAGE_MIB

    def limit(*names: str) -> list[float]:
        words = b" ".join(proc.read_file(f"/sys/fs/cgroup/{name}") for name in names).split()
        return [float(word) for word in words] if all(word.isdigit() for word in words) else []

    if len(quota := limit("cpu.max") or limit("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")) == 2:
        cores = min(cores, quota[0] / quota[1])
    memory_mib = min([memory_mib, *(size / 2**20 for size in limit("memory.max", "memory/memory.limit_in_bytes"))])
    given = {name: number(os.environ.get(f"SLURM_{name}")) for name in ("CPUS_ON_NODE", "MEM_PER_NODE", "MEM_PER_CPU")}
    cores = given["CPUS_ON_NODE"] or cores
    requested_mib = given["MEM_PER_NODE"] or (given["MEM_PER_CPU"] or 0) * cores
    return {"cores": cores, "memory_total_mib": round(requested_mib or memory_mib), "requested": bool(requested_mib)}


def _mean(digits: int | None) -> Callable[[list[Any]], float]:
    return lambda values: round(sum(values) / len(values), digits)


# A row's columns, each with how its samples are merged once the file is large.
NODE_COLUMNS = {"cpu_cores": _mean(2), "memory_mib": max, "workers": max, "busy_workers": _mean(1), "io_wait": _mean(2)}
GPU_COLUMNS = {
    "utilization_pct": _mean(None),
    "memory_used_mib": lambda values: round(max(values)),
    "power_w": _mean(None),
    "temperature_c": lambda values: round(max(values)),
    "clock_mhz": _mean(None),
    "memory_clock_mhz": _mean(None),
    "throttle": lambda values: functools.reduce(operator.or_, values),
}


class Journal:
    """Half the budget is kept at one row a second. After that, each further sixteenth doubles a row's span."""

    def __init__(self, path: Path, budget_bytes: int, start: dict[str, Any]) -> None:
        self._path, self._budget, self._start = path, budget_bytes, start
        self._size = path.stat().st_size if path.exists() else 0  # A requeued job adds to the same file.
        self._samples: list[list[dict[str, Any]]] = []
        self._facts: dict[int, dict[str, Any]] = {}
        self._at_s = 0.0

    def add(self, at_s: float, node: dict[str, Any], gpus: list[dict[str, Any]]) -> None:
        self._at_s = at_s
        self._samples.append([node, *gpus])
        if len(self._samples) >= 2 ** max(16 * self._size // self._budget - 7, 0):
            self.flush()

    def flush(self) -> None:
        if not self._samples:
            return
        lines: list[Any] = [self._start] if self._start else []
        row: list[Any] = [round(self._at_s), len(self._samples)]
        for part, samples in enumerate(zip(*self._samples)):
            columns: dict[str, Any] = GPU_COLUMNS if part else NODE_COLUMNS
            for name, merge in columns.items():
                values = [sample[name] for sample in samples if sample.get(name) is not None]
                row.append(merge(values) if values else None)
            known = self._facts.setdefault(part, {})
            facts = {key: value for sample in samples for key, value in sample.items() if key not in columns}
            if changed := {key: value for key, value in facts.items() if value is not None and known.get(key) != value}:
                known |= changed
                lines.append({"type": "facts", "at_s": row[0], "gpu": part - 1 if part else None, **changed})
        text = "".join(json.dumps(line, separators=(",", ":")) + "\n" for line in [*lines, row])
        self._samples = []
        with contextlib.suppress(OSError):  # A full disk should cost the telemetry, not the run.
            self._path.parent.mkdir(exist_ok=True)
            with self._path.open("a") as file:
                self._size += file.write(text)
            self._start = {}


class Telemetry:
    """Samples a run's GPUs and processes every second, into a file of bounded size."""

    def __init__(self, path: Path, nodes: int, gpus: list[Gpu], now: Callable[[], float] = time.monotonic) -> None:
        self._path, self._nodes, self._gpus, self._now = path, nodes, gpus, now
        self._done, self._began, self._began_at = threading.Event(), now(), time.time()
        self._thread: threading.Thread | None = None

    def follow(self, leaders: Collection[int]) -> None:
        self._thread = threading.Thread(target=self._sample, args=(Tree(leaders, self._now),), daemon=True)
        self._thread.start()

    def _sample(self, tree: Tree) -> None:
        if self._done.wait(TRIVIAL_S):  # A trivial run is spared all the rest.
            return
        from agent.worker.devices import sensors

        start = {"format": FORMAT, "type": "start", "at": self._began_at, "node": platform.node(), **allowance()}
        start["gpus"] = [{key: gpu[key] for key in ("index", "uuid", "name", "mig")} for gpu in self._gpus]
        start |= {"columns": list(NODE_COLUMNS), "gpu_columns": list(GPU_COLUMNS)}
        journal, second = Journal(self._path, BUDGET_BYTES // self._nodes, start), 0
        with contextlib.closing(sensors.follow(self._gpus)) as source:
            while not self._done.wait(second + 1 - self._elapsed_s):
                if self._elapsed_s < second + 0.95:  # The job was suspended, and its clock with it.
                    continue
                second, node = max(round(self._elapsed_s), second + 1), tree.read()
                if node.get("io_wait") and second % FILES_EVERY < 2:
                    node["network_data"] = tree.network_file(str(self._path.parents[1]))
                journal.add(second, node, source.read())
            journal.flush()

    @property
    def _elapsed_s(self) -> float:
        return self._now() - self._began

    def stop(self) -> None:
        self._done.set()
        if self._thread:
            self._thread.join(3)


def strangers(listed: list[dict[str, Any]], ours: Collection[int], ours_on_gpu: int) -> list[dict[str, Any]]:
    """The listed compute processes that are not the run's."""
    unknown = [process for process in listed if process["pid"] not in ours]
    # In a container the driver lists the run's own processes under the host's pids, so only a surplus counts.
    return unknown if len(unknown) < len(listed) or len(unknown) > ours_on_gpu else []


class Watch(threading.Thread):
    """Watches a run's GPUs for other jobs, and for signs that the run itself uses them."""

    def __init__(self, mark: str, chosen: list[Gpu], stall_s: float | None = None) -> None:
        super().__init__(daemon=True)
        self.mark, self.at_start = mark, {gpus.lock_name(gpu): gpu for gpu in chosen}
        self.disturbed: str | None = None
        self.users: set[int] = set()  # The run's processes that were seen on the GPU.
        self.done = threading.Event()
        self.worked_at = time.monotonic()  # When a GPU was last seen at work.
        self._longest_s = min(LONGEST_S, (stall_s or math.inf) / 20)

    def run(self) -> None:
        pause_s, failures = FIRST_S, 0
        while self.at_start and failures < MOST_FAILURES and not self.done.wait(pause_s):
            pause_s = min(pause_s * 1.3, self._longest_s)
            try:
                self._look()
                failures = 0
            except WorkerError:  # One lost reading must not leave a working run looking stalled.
                failures += 1
                pause_s = self._longest_s

    def _ours(self) -> dict[int, bool]:
        return {pid: processes.has_gpu_open(pid) for pid in processes.family(self.mark, None, {})}

    def _look(self) -> None:
        # Both before and after, since the run's processes come and go while the driver is asked.
        before, current, after = self._ours(), gpus.read_gpus(), self._ours()
        on_gpu = {pid for ours in (before, after) for pid, is_open in ours.items() if is_open}
        for gpu in current:
            at_start = self.at_start.get(gpus.lock_name(gpu))
            if at_start is None:
                continue
            if gpu["utilization_pct"] != 0:  # A MIG slice reports none, and must not be taken for idle.
                self.worked_at = time.monotonic()
            others = strangers(gpu["processes"], {*before, *after}, len(on_gpu))
            grown_mib = (gpu["memory_used_mib"] or 0) - (at_start["memory_used_mib"] or 0)
            listed = {process["pid"] for process in gpu["processes"]} & {*before, *after}
            if others or (grown_mib > gpus.BUSY_MIB and not (on_gpu or listed)):
                self.disturbed = self.disturbed or f"the GPU was also {gpus.why_busy({**gpu, 'processes': others})}"
            elif not listed and (gpu["processes"] or grown_mib > CONTEXT_MIB):
                self.users |= on_gpu  # In a container, where the driver lists other pids or none.
            self.users |= listed


def reported_use(path: Path, seen: set[int], only_python: bool) -> dict[str, Any]:
    """Whether the run used a GPU (None if unknown), and its libraries' versions, from what `sitecustomize` wrote."""
    reports = []
    with contextlib.suppress(OSError, ValueError), path.open() as file:
        for line in file:
            reports.append(json.loads(line))
    verdicts = {report["used_gpu"] for report in reports if "used_gpu" in report}
    versions = {name: version for report in reports for name, version in report.get("versions", {}).items()}
    # A synchronize(), or a fork after one, is enough to be seen on the GPU, so torch's own word outranks the driver's.
    idle = {report["pid"] for report in reports if report.get("idle")}
    used = True if seen - idle or True in verdicts else False if verdicts == {False} else None
    if used is False and not only_python:  # A command's Python may only have plotted what its CUDA program did.
        used = None
    return {"used_gpu": used, "versions": versions}
