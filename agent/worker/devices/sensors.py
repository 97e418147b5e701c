"""Follows the sensors of a run's GPUs, without starting a process for each reading."""

from __future__ import annotations

import contextlib
import importlib.util
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

from agent.worker.devices import gpus, smi
from agent.worker.devices.amd import Amd
from agent.worker.devices.smi import Gpu, Reading

_NVML = "agent.worker.devices.nvml"
FRESH_S, SILENCE_S, LONGEST_PAUSE_S = 2.5, 10, 300


class Nvidia:
    """One long-lived child: NVML if it loads, else nvidia-smi's loop with as many fields as this driver takes."""

    def __init__(self, chosen: list[Gpu]) -> None:
        self._chosen = chosen
        spec: Any = importlib.util.find_spec(_NVML)
        source = spec.loader.get_source(_NVML)
        self._ways: list[tuple[list[str], Callable[[str], dict[int, Reading]]]] = [
            ([sys.executable, "-ISc", source, *(str(gpu["uuid"]) for gpu in chosen)], _from_nvml),
            *(self._by_smi(fields) for fields in smi.SENSOR_QUERIES),
        ]
        self._child: subprocess.Popen[bytes] | None = None
        self._latest: dict[int, tuple[float, Reading]] = {}
        self._rest, self._heard_at, self._start_at, self._pause_s = b"", 0.0, 0.0, 1.0

    def _by_smi(self, fields: tuple[str, ...]) -> tuple[list[str], Callable[[str], dict[int, Reading]]]:
        def parse(line: str) -> dict[int, Reading]:
            row = smi.parse_nvidia_sensors(line, fields)
            return {at: row for at, gpu in enumerate(self._chosen) if row and row["index"] == gpu["index"]}

        query = ["--query-gpu=" + ",".join(fields), "--format=csv,noheader,nounits", "-lms", "1000"]
        return [gpus.nvidia_smi() or "nvidia-smi", *query], parse

    def read(self) -> list[Reading]:
        """Return the latest readings, without blocking. A GPU with no fresh reading gets an empty one."""
        now = time.monotonic()
        if self._child:
            self._listen(self._child, now)
        if self._child is None and self._ways and now >= self._start_at:
            self._start(now)
        latest = (self._latest.get(at, (0.0, {})) for at in range(len(self._chosen)))
        return [reading if now - heard_at < FRESH_S else {} for heard_at, reading in latest]

    def _start(self, now: float) -> None:
        try:
            pipes: Any = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
            self._child = child = subprocess.Popen(self._ways[0][0], **pipes)
        except OSError:
            del self._ways[0]
        else:
            assert child.stdout is not None
            os.set_blocking(child.stdout.fileno(), False)
            self._rest, self._heard_at = b"", now

    def _listen(self, child: subprocess.Popen[bytes], now: float) -> None:
        assert child.stdout is not None
        status = child.poll()
        *lines, self._rest = (self._rest[-4096:] + (child.stdout.read() or b"")).split(b"\n")
        for line in lines:
            for at, reading in self._ways[0][1](line.decode(errors="replace")).items():
                self._latest[at] = now, self._latest.get(at, (0, {}))[1] | reading
                self._heard_at, self._pause_s = now, 1.0
        if status is None:
            # It stays ours until it has died, so that a second is never started beside one that is stuck.
            if now - self._heard_at > SILENCE_S:
                child.kill()
            return
        child.stdout.close()
        self._child = None
        if status >= 0 and not self._latest:
            del self._ways[0]
        else:
            self._start_at, self._pause_s = now + self._pause_s, min(2 * self._pause_s, LONGEST_PAUSE_S)

    def close(self) -> None:
        if self._child:
            self._child.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._child.wait(1)


def _from_nvml(line: str) -> dict[int, Reading]:
    try:
        return dict(enumerate(json.loads(line)))
    except ValueError:
        return {}


def follow(chosen: list[Gpu]) -> Nvidia | Amd:
    return Nvidia(chosen) if chosen and chosen[0]["vendor"] == "nvidia" else Amd(chosen)
