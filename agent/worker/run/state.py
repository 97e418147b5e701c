"""What a supervisor knows about its run: its status on this node, the other nodes, and the time."""

from __future__ import annotations

import json
import math
import os
import signal
import socket
import threading
import time
from collections.abc import Callable
from typing import Any

from agent.worker import secrets
from agent.worker.folder import RunFolder
from agent.worker.secrets import in_variables

POLL_S = 0.25

TICK_S = 0.05
LEAST_PAUSE_S = 0.5


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("", 0))
        return int(probe.getsockname()[1])


class Nodes:
    """How a job's supervisors, one on each node, agree through shared files. Outside Slurm there is one node."""

    def __init__(self, folder: RunFolder, count: int, in_job: bool) -> None:
        self._folder, self.count = folder, count
        self.index = int(os.environ.get("SLURM_NODEID", 0)) if in_job else 0
        self.attempt = int(os.environ.get("SLURM_RESTART_COUNT", 0)) + 1 if in_job else 1
        self._looked_at = 0.0

    def _name(self, what: object) -> str:
        return f"nodes/{self.attempt}-{what}.json"  # A requeued job must not read its last attempt's.

    def _await(self, what: object, interrupted: Callable[[], object]) -> Any:
        while (value := self._folder.read_fresh(self._name(what))) is None and not interrupted():
            time.sleep(POLL_S)
        return value

    def master(self, interrupted: Callable[[], object]) -> dict[str, Any] | None:
        """Return where the ranks meet. The port is one that the first node's kernel has just found free."""
        if self.index:
            found: dict[str, Any] | None = self._await("master", lambda: interrupted() or self.any_failed())
            return found
        master = {"address": socket.gethostname() if self.count > 1 else "127.0.0.1", "port": free_port()}
        self._write("master", master)
        return master

    def _write(self, what: object, value: dict[str, Any]) -> None:
        if self.count > 1:
            (self._folder.path / "nodes").mkdir(exist_ok=True)
            self._folder.write(self._name(what), value)

    def report(self, outcome: dict[str, Any]) -> None:
        self._write(self.index, outcome)

    def any_failed(self) -> bool:
        if self.count == 1 or time.monotonic() < self._looked_at + 1:
            return False
        self._looked_at = time.monotonic()
        reports = (self._folder.read_fresh(self._name(node)) for node in range(self.count))
        return any(report and (report["failures"] or report["problem"] or report["stopped"]) for report in reports)

    def others(self, interrupted: Callable[[], object]) -> list[dict[str, Any]]:
        """Wait for the other nodes' reports. If one has died, Slurm ends the job, which interrupts this."""
        return list(filter(None, (self._await(node, interrupted) for node in range(1, self.count))))


class Clock:
    """Measures a run's time, less the time for which Slurm had suspended its job.

    A suspension stops the supervisor too, so it shows only afterwards: as a gap in the ticks, ended by SIGCONT.

    Only the main thread sees that signal, so other threads may call `now` and nothing else.
    """

    def __init__(self, in_job: bool) -> None:
        self._lock = threading.Lock()
        self._gaps: list[tuple[float, float]] = []  # Not judged yet. A busy node makes gaps too.
        self._pauses: list[tuple[float, float]] = []
        self._continued_at = -math.inf
        self.started = self._ticked_at = time.monotonic()
        self._least_gap_s = LEAST_PAUSE_S if in_job else math.inf
        if in_job:
            # SIGTSTP comes some seconds before the stop. The script runs on until then, and so must this clock.
            signal.signal(signal.SIGTSTP, lambda *_: None)
            signal.signal(signal.SIGCONT, lambda *_: setattr(self, "_continued_at", time.monotonic()))
            threading.Thread(target=self._keep_ticking, daemon=True).start()

    def _keep_ticking(self) -> None:
        while True:
            time.sleep(TICK_S)
            self._tick()

    def _tick(self) -> float:
        with self._lock:
            before, self._ticked_at = self._ticked_at, time.monotonic()
            if self._ticked_at - before >= self._least_gap_s:
                self._gaps.append((before, self._ticked_at))
            return self._ticked_at

    def now(self) -> float:
        """Return `time.monotonic`, less the pauses. A gap counts as one until the main thread has judged it."""
        now = self._tick()
        with self._lock:
            return now - sum(end - start for start, end in self._pauses + self._gaps if end <= now)

    def since(self, moment: float) -> float:
        """Return the running time since a reading of `time.monotonic`."""
        now = self._tick()
        while self._gaps:
            time.sleep(TICK_S)  # For the signal's handler.
            with self._lock:
                if self._continued_at >= (gap := self._gaps.pop(0))[0]:
                    self._pauses.append(gap)
        return now - moment - sum(max(min(end, now) - max(start, moment), 0) for start, end in self._pauses)

    @property
    def elapsed_s(self) -> float:
        return self.since(self.started)

    @property
    def suspended_s(self) -> float:
        """The length of the pauses, as of the last reading."""
        return sum(end - start for start, end in self._pauses)


class NodeState:
    def __init__(self, folder: RunFolder) -> None:
        self.folder, self.order = folder, folder.order
        job = self.order["job"]
        self.in_step = job is not None and job["own"] is None  # Started by our srun.
        self.nodes = Nodes(folder, self.order["nodes"], folder.is_job)
        self.is_first = self.nodes.index == 0  # The first node writes the status, for all of them.
        self.status: dict[str, Any] = {"attempt": self.nodes.attempt}
        self.outcome: dict[str, Any] = {"failures": [], "stopped": None, "problem": None, "oom_killed": False}
        self.signalled = False  # By Slurm's SIGTERM.
        self.secrets = secrets.unpack()
        self.has_its_secrets = self.secrets.keys() >= set(self.order["secret_env"])
        withheld = json.loads(self.secrets.pop(secrets.WITHHELD, "{}"))
        self.argv: list[str] = withheld.get("argv", self.order["argv"])
        self.env: dict[str, str] = self.order["env"] | withheld.get("env", {})
        self.hidden = {*self.secrets.values(), *withheld.get("values", ()), *in_variables(os.environ)}

    def now(self) -> float:
        """Return the time on the client's clock."""
        return time.time() + self.order["clock_offset_s"]

    def publish(self, **changes: Any) -> None:
        if any(self.status.get(key) != value for key, value in changes.items()):
            self.status.update(changes)
            if self.is_first:
                self.folder.write("state.json", self.status)

    def interrupted(self) -> bool:
        return self.signalled or self.folder.cancel_marker.exists()

    @property
    def undecided(self) -> bool:
        """Whether Slurm stopped the run. Only Slurm knows if that was a time limit, a cancel or a requeue."""
        return self.signalled and not self.folder.cancel_marker.exists()

    def masked(self, text: str) -> str:
        return secrets.Masker(self.hidden).whole(text.encode(errors="replace")).decode(errors="replace")[:500]
