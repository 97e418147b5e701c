"""Samples a run's GPUs and processes on this node every second, into a file of bounded size."""

from __future__ import annotations

import contextlib
import functools
import json
import operator
import platform
import threading
import time
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from agent.worker.devices.smi import Gpu
from agent.worker.devices.tree import Tree, allowance

FORMAT = 1
BUDGET_BYTES = 48 * 10**6  # For all of a run's nodes.
POLL_S, FILES_EVERY = 0.1, 15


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
    def __init__(self, path: Path, nodes: int, gpus: list[Gpu], now: Callable[[], float] = time.monotonic) -> None:
        self._path, self._nodes, self._gpus, self._now = path, nodes, gpus, now
        self._done, self._began, self._began_at = threading.Event(), now(), time.time()
        self._thread: threading.Thread | None = None

    def follow(self, leaders: Collection[int]) -> None:
        self._thread = threading.Thread(target=self._sample, args=(Tree(leaders, self._now),), daemon=True)
        self._thread.start()

    def _sample(self, tree: Tree) -> None:
        if self._done.wait(2 * POLL_S):  # A trivial run is spared all the rest.
            return
        from agent.worker.devices import sensors

        start = {"format": FORMAT, "type": "start", "at": self._began_at, "node": platform.node(), **allowance()}
        start["gpus"] = [{key: gpu[key] for key in ("index", "uuid", "name", "mig")} for gpu in self._gpus]
        start |= {"columns": list(NODE_COLUMNS), "gpu_columns": list(GPU_COLUMNS)}
        journal, second = Journal(self._path, BUDGET_BYTES // self._nodes, start), 0
        heard = not self._gpus
        with contextlib.closing(sensors.follow(self._gpus)) as source:
            while not self._done.wait(second + 1 - self._elapsed_s if heard else POLL_S):
                # Asked more often at first, until a way to ask the driver has been found.
                readings = source.read()
                heard = heard or any(readings) or self._elapsed_s > sensors.SILENCE_S
                if self._elapsed_s < second + 1 - POLL_S / 2:
                    continue
                second, node = max(round(self._elapsed_s), second + 1), tree.read()
                if node.get("io_wait") and second % FILES_EVERY < 2:
                    node["network_data"] = tree.network_file(str(self._path.parents[1]))
                journal.add(second, node, readings)
            journal.flush()

    @property
    def _elapsed_s(self) -> float:
        return self._now() - self._began

    def stop(self) -> None:
        self._done.set()
        if self._thread:
            self._thread.join(3)
