"""Reads the kernel's files about processes and devices. One that is gone or forbidden reads as empty."""

from __future__ import annotations

import contextlib
import os
import platform
import subprocess
from pathlib import Path
from typing import NamedTuple

_TICKS_PER_S = os.sysconf("SC_CLK_TCK")
EXISTS = os.path.isdir("/proc/self")  # macOS has none.


class ProcessStat(NamedTuple):
    name: bytes
    state: bytes
    parent: int
    session: int
    cpu_s: float  # With that of the children that it has reaped.
    started: bytes  # Tells it from a later process with the same pid.


def read_file(path: Path | str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read()
    except OSError:
        return b""


def read(pid: int, name: str) -> bytes:
    return read_file(f"/proc/{pid}/{name}")


def pids() -> set[int]:
    return {int(name) for name in os.listdir("/proc") if name.isdigit()} if EXISTS else set()


def stat(pid: int) -> ProcessStat | None:
    name, _, rest = read(pid, "stat").partition(b" (")[2].rpartition(b") ")
    fields = rest.split()
    if len(fields) < 20:
        return None
    cpu_s = sum(map(int, fields[11:15])) / _TICKS_PER_S
    return ProcessStat(name, fields[0], int(fields[1]), int(fields[3]), cpu_s, fields[19])


def cpu_s(pid: int) -> float:
    return process.cpu_s if (process := stat(pid)) else 0


def open_file(pid: int, descriptor: int | str) -> str:
    try:
        return os.readlink(f"/proc/{pid}/fd/{descriptor}")
    except OSError:
        return ""


def open_files(pid: int, most: int | None = None) -> list[str]:
    try:
        return [open_file(pid, descriptor) for descriptor in os.listdir(f"/proc/{pid}/fd")[:most]]
    except OSError:
        return []


def cpu_name() -> str:
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        if platform.system() == "Darwin":
            return subprocess.check_output(["sysctl", "-n", "machdep.cpu.brand_string"], text=True).strip()
        with open("/proc/cpuinfo") as file:
            for line in file:
                if line.startswith("model name"):
                    return " ".join(line.partition(":")[2].split())
    return platform.machine()
