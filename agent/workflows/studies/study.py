"""What a study is: a strategy that proposes runs and says what they mean. `runner.py` does the running."""

import asyncio
import hashlib
import json
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, ClassVar

from agent.core.errors import HostError, LabError
from agent.core.run import Run, State
from agent.core.spec import RunSpec
from agent.core.text import counted
from agent.runs.context import Context
from agent.runs.handle import RunHandle
from agent.runs.prepare import Prepared, Program, prepare
from agent.workflows.studies.inputs import Edits, Inputs

RESUME_HINT = "Type the same command to resume."
# A stored batch or sweep is found by a hash of these options, so the set can never change.
FOLDER_OPTIONS = {"size", "seed", "parameters", "gpus", "torchrun", "nodes", "gpu_type", "env", "setup"}


def folder_key(*identity: object) -> str:
    return hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:16]


@dataclass(frozen=True, eq=False)
class Trial:
    """A run that a study wants."""

    key: str  # Such as "gpu_benchmark" or "lr=0.1". The study's record maps it to a run.
    title: str  # Its name in progress lines.
    program: Program
    spec: RunSpec
    hosts: tuple[str, ...]  # It may run on any of these.
    series: str | None = None  # The trials of one series stay on one host, if they can.


class Study(ABC):
    parallel: ClassVar[bool] = False  # Whether trials may run side by side.
    shows_logs: ClassVar[bool] = False
    # Whether the other trials continue when one cannot be run. If not, its error ends the call.
    tolerant: ClassVar[bool] = False

    def __init__(self, context: Context) -> None:
        self.context = context
        self.runs: dict[str, Run] = {}  # By trial key. The runner keeps this and the next two current.
        self.errors: dict[str, LabError] = {}  # Why a trial has no run, or its run no note.
        self.stopped: HostError | None = None  # Why trials are left, if a host is the reason.

    @abstractmethod
    def lock(self) -> AbstractContextManager[None]:
        """Keep other processes out of this study, or raise an error if one is in it."""

    @abstractmethod
    async def load(self, fresh: bool) -> None:
        """Fill `runs` with the runs of earlier calls that still count."""

    @abstractmethod
    async def next_trials(self) -> list[Trial]:
        """Return the trials to run now. One whose run is unfinished is resumed. An empty list ends the study."""

    async def further_trials(self) -> list[Trial]:
        """Return trials that depend on the results so far. A parallel study is asked whenever a host has room."""
        return []

    @property
    def has_further_trials(self) -> bool:
        return False

    @property
    def most_queued(self) -> int | None:
        """How many trials may be sent to one cluster at a time, if fewer than it would take."""
        return None

    async def review(self) -> None:
        """Called before further trials start. Raise an error to start none."""
        return

    async def follow(self, handle: RunHandle) -> None:
        """Wait for a run's end."""
        await handle.wait()

    def hosts_of_series(self) -> dict[str, str]:
        """Return the host on which each series has run so far."""
        return {}

    async def prepare(self, context: Context, trial: Trial, host: str) -> Prepared:
        return await prepare(context, trial.program, host, trial.spec)

    @abstractmethod
    def save_member(self, key: str, run_id: str) -> None:
        """Record which run stands for a trial, in this kind's own file."""

    @abstractmethod
    def conclude(self) -> None:
        """Write what the runs add up to. This is called in a thread."""


class Checklist(Study):
    """A study whose trials are known from the start. Each call tries those that have not succeeded yet."""

    tolerant = True

    def __init__(self, context: Context, trials: list[Trial]) -> None:
        super().__init__(context)
        self.trials = trials
        self.members: dict[str, str] = {}  # The id of each trial's latest run.
        self.earlier: list[str] = []  # The trials that had succeeded before this call.
        self._resumed: set[str] = set()
        self._passes = 0

    @abstractmethod
    def stored_members(self) -> dict[str, str]: ...

    def is_done(self, key: str) -> bool:
        """Whether a trial need not run again."""
        return succeeded(self.runs.get(key))

    async def edited_meanwhile(self) -> Edits:
        """Return the trials whose inputs were edited after they started, of those that an earlier call left running."""
        return await self._edited(among=self._resumed)

    def hosts_of_series(self) -> dict[str, str]:
        return {t.series: self.runs[t.key].host for t in self.trials if t.series is not None and t.key in self.runs}

    def load_members(self, fresh: bool = False) -> None:
        self.members = self.stored_members()
        if fresh:  # An unfinished run is kept even so, or it would hold its GPU with nobody to collect it.
            stored = self.context.store.load_each(self.members)
            for key in [key for key in self.members if key not in stored or stored[key].ended]:
                del self.members[key]
        wanted = {trial.key: self.members[trial.key] for trial in self.trials if trial.key in self.members}
        self.runs = self.context.store.load_each(wanted)
        self._resumed = {run.id for run in self.runs.values() if not run.ended}

    async def load(self, fresh: bool) -> None:
        await asyncio.to_thread(self.load_members, fresh)
        self._drop_edited(await self._edited(among={run.id for run in self.runs.values()}), again=True)
        self.earlier = [key for key, run in self.runs.items() if succeeded(run)]
        if self.earlier:
            self.context.progress.heading(f"{len(self.earlier)} of {len(self.trials)} succeeded earlier")

    async def next_trials(self) -> list[Trial]:
        """After an edit there is a second pass, but no third, since a file may change all the time."""
        self._passes += 1
        if self._passes == 1:
            return [trial for trial in self.trials if not self.is_done(trial.key)]
        edits = await self.edited_meanwhile()
        cancelled = any(run.state is State.CANCELLED and not self.is_done(key) for key, run in self.runs.items())
        again = self._passes == 2 and not self.stopped and not cancelled
        self._drop_edited(edits, again)
        return [trial for trial in self.trials if again and trial.key in edits]

    async def _edited(self, among: set[str]) -> Edits:
        """Compare the finished runs among these ids with what a new run would be given."""
        inputs = Inputs(self.context)
        done = [one for one in self.trials if self.is_done(one.key) and self.runs[one.key].id in among]
        edits = {one.key: await inputs.edited_since(self.runs[one.key], one.program, one.spec) for one in done}
        return {key: names for key, names in edits.items() if names}

    def _drop_edited(self, edits: Edits, again: bool) -> None:
        for key in edits:
            del self.members[key], self.runs[key]
            self.errors.pop(key, None)
        self.earlier = [key for key in self.earlier if key not in edits]
        if names := sorted({name for own in edits.values() for name in own}):
            listed = ", ".join(names if len(names) <= 10 else [*names[:10], "..."])
            count = counted(len(edits), "run")
            outcome = f"Repeating {count}." if again else f"Leaving out {count}. {RESUME_HINT}"
            self.context.progress.notice(f"{listed} changed since the run started. {outcome}")


def succeeded(run: Run | None) -> bool:
    return run is not None and run.state is State.SUCCEEDED and not run.retracted


class StudyStopped(HostError):
    """Trials are left that no host can take. `result` has what was done until then."""

    def __init__(self, cause: HostError, result: Any) -> None:
        super().__init__(cause.kind, cause.message, cause.advice)
        self.result, self.context, self.resume_hint = result, result.as_json(), RESUME_HINT
