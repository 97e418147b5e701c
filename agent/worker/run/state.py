"""What a supervisor knows about its run, on one node."""

from __future__ import annotations

import json
import os
import time
from typing import Any

from agent.worker import masker
from agent.worker.folder import RunFolder
from agent.worker.run.nodes import Nodes
from agent.worker.secrets import in_variables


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
        self.secrets = masker.unpack()
        self.has_its_secrets = self.secrets.keys() >= set(self.order["secret_env"])
        withheld = json.loads(self.secrets.pop(masker.WITHHELD, "{}"))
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
        return masker.Masker(self.hidden).whole(text.encode(errors="replace")).decode(errors="replace")[:500]
