"""The CPU and memory that a run's processes use on this node, cheaply enough to ask every second."""

from __future__ import annotations

import os
import subprocess
import time
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from agent.worker import proc
from agent.worker.devices.smi import number

PAGE_MIB = os.sysconf("SC_PAGE_SIZE") / 2**20
BUSY_CORES = 0.7
NETWORK_FILE_SYSTEMS = ("nfs", "nfs4", "cifs", "smb3", "lustre", "gpfs", "beegfs", "ceph", "panfs", "fuse.sshfs")


class Tree:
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
