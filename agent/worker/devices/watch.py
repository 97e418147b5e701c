"""Watches a run's GPUs for other jobs, and for signs that the run itself uses them."""

from __future__ import annotations

import contextlib
import json
import math
import threading
import time
from collections.abc import Collection
from pathlib import Path
from typing import Any

from agent.worker.devices import gpus
from agent.worker.devices.smi import Gpu
from agent.worker.protocol import WorkerError
from agent.worker.run import processes

FIRST_S, LONGEST_S = 0.5, 10
MOST_FAILURES = 3  # In a row. Asking a stuck driver for ever would pile up stuck processes.
CONTEXT_MIB = 100  # Less than any CUDA context takes.


def strangers(listed: list[dict[str, Any]], ours: Collection[int], ours_on_gpu: int) -> list[dict[str, Any]]:
    """The listed compute processes that are not the run's."""
    unknown = [process for process in listed if process["pid"] not in ours]
    # In a container the driver lists the run's own processes under the host's pids, so only a surplus counts.
    return unknown if len(unknown) < len(listed) or len(unknown) > ours_on_gpu else []


class Watch(threading.Thread):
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


def usage(path: Path, seen: set[int], only_python: bool) -> dict[str, Any]:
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
