"""How the supervisors of one Slurm job, one a node, agree through the shared file system."""

from __future__ import annotations

import os
import socket
import time
from collections.abc import Callable
from typing import Any

from .folder import RunFolder

POLL_S = 0.25


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("", 0))
        return int(probe.getsockname()[1])


class Nodes:
    """Outside Slurm there is one node, and no file is needed."""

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
        """Where the ranks meet. The port is one that the first node's kernel has just found free."""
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
