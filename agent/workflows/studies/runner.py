"""What lets a batch or a sweep go on from where it stopped: the latest run of each of its parts."""

import asyncio
import hashlib
import json
from contextlib import suppress
from pathlib import Path

from agent.core.errors import UsageError
from agent.core.files import write_atomically
from agent.core.run import FORMAT, Run, Stored
from agent.core.store import RunStore
from agent.runs.prepare import Prepared

RESUME_HINT = "Type the same command to go on from there."
# The options that change a result. A longer time limit, or --allow-busy, is a way to get through the same work.
IDENTITY = {"size", "seed", "parameters", "gpus", "torchrun", "nodes", "gpu_type", "env", "setup"}
OF_THE_COMMAND = ("usage", "data", "secret")  # Refusals that each part would meet in turn.


def key_of(*identity: object) -> str:
    return hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:16]


class Ledger(Stored):
    """Whoever writes it holds its folder's lock."""

    format: int = FORMAT
    runs: dict[str, str] = {}

    def run_of(self, part: str, store: RunStore) -> Run | None:
        """None too if the run's folder has been deleted or damaged."""
        with suppress(KeyError, FileNotFoundError, UsageError):
            return store.load(self.runs[part])
        return None

    def save(self, path: Path) -> None:
        write_atomically(path, self.model_dump_json(indent=1) + "\n")

    async def enter(self, part: str, prepared: Prepared, path: Path, store: RunStore) -> None:
        # The ledger first: a kill in between then leaves an id with no run, and never a run that it lacks.
        self.runs[part] = prepared.run.id
        self.save(path)
        await asyncio.to_thread(prepared.store, store.workspace)
