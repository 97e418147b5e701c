"""`run --all` and `run --group`: many experiments in turn, going on from where the same command stopped."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from agent.core import catalog
from agent.core.costs import total_cost
from agent.core.errors import HostError, LabError, UsageError, suggest
from agent.core.events import Progress
from agent.core.files import locked
from agent.core.profile import Profile
from agent.core.replies import Survey
from agent.core.run import Run, State
from agent.core.spec import RunSpec
from agent.core.store import RunStore, read_stored
from agent.core.workspace import Workspace
from agent.hosts.pool import Pool
from agent.notes.changes import changed_since
from agent.runs.handle import RunHandle
from agent.runs.prepare import Prepared, prepare
from agent.workflows.studies.runner import IDENTITY, OF_THE_COMMAND, RESUME_HINT, Ledger, key_of


@dataclass
class Batch:
    host: str
    experiments: list[str]
    runs: dict[str, Run] = field(default_factory=dict)
    errors: dict[str, LabError] = field(default_factory=dict)  # Why one has no run, or no note.
    earlier: list[str] = field(default_factory=list)  # Those that had succeeded before this call.

    @property
    def failed(self) -> list[str]:
        ended_badly = {name for name, run in self.runs.items() if run.ended and run.state is not State.SUCCEEDED}
        return [name for name in self.experiments if name in ended_badly or name in self.errors]

    def as_json(self) -> dict[str, Any]:
        return {
            "host": self.host,
            "experiments": self.experiments,
            "runs": [run.as_json() for run in self.runs.values()],
            "earlier": self.earlier,
            "cost": total_cost(self.runs.values()),
            "errors": [{"experiment": name, **error.as_json()["error"]} for name, error in self.errors.items()],
        }


class BatchStopped(HostError):
    """The host became unusable. `batch` has what was done until then."""

    def __init__(self, cause: HostError, batch: Batch, at: str) -> None:
        super().__init__(
            cause.kind, cause.message, f"{cause.hint.rstrip('.')}. The batch stopped at {at}. {RESUME_HINT}"
        )
        self.batch, self.context = batch, batch.as_json()


class BatchRunner:
    def __init__(self, pool: Pool, profile: Profile, group: str | None, options: RunSpec, progress: Progress) -> None:
        self._pool, self._profile, self._progress = pool, profile, progress
        self._store = RunStore(pool.workspace)
        self._options = options_of_each(pool.workspace, group, options)
        key = key_of(profile.name, group and group.casefold(), options.model_dump(mode="json", include=IDENTITY))
        self._path = pool.workspace.notebook / "batches" / key / "batch.json"
        self._ledger, self._batch = Ledger(), Batch(profile.name, list(self._options))

    async def run(self, fresh: bool, detach: bool) -> Batch:
        batch = self._batch
        taken = UsageError("batch_running", "Another process is running this batch.", "Let it finish, or end it.")
        with locked(self._path.parent, instead_of_waiting=taken):
            if fresh:
                self._path.unlink(missing_ok=True)
            with suppress(FileNotFoundError):
                self._ledger = read_stored(self._path, Ledger)
            for number, name in enumerate(batch.experiments, 1):
                try:
                    await self._one(name, f"{number}/{len(batch.experiments)} {name}", detach)
                except UsageError as error:
                    if error.kind in OF_THE_COMMAND:
                        raise
                    batch.errors[name] = error
                    self._progress.notice(f"{name}: {error}")
                except HostError as error:
                    raise BatchStopped(error, batch, name) from error
            if not batch.failed and all(run.ended for run in batch.runs.values()):
                self._path.unlink(missing_ok=True)
        return batch

    async def _one(self, name: str, title: str, detach: bool) -> None:
        earlier = self._ledger.run_of(name, self._store)
        if earlier and _succeeded(earlier) and not await self._is_outdated(name, earlier):
            self._batch.earlier.append(name)
            self._progress.heading(f"{title}: succeeded earlier")
            return await self._drive(name, earlier, detach)
        if earlier and not earlier.ended:
            self._progress.heading(f"{title}: picking up its run")
            try:
                await self._drive(name, earlier, detach)
                if not (_succeeded(run := self._batch.runs[name]) and await self._is_outdated(name, run)):
                    return
            except HostError as error:
                if error.kind != "moved":  # Otherwise it went with an earlier rental.
                    raise
            del self._batch.runs[name]
        self._progress.heading(title)
        prepared = await self._prepare(name)
        await self._ledger.enter(name, prepared, self._path, self._store)
        await self._drive(name, prepared.run, detach, prepared.found)

    async def _prepare(self, name: str) -> Prepared:
        return await prepare(self._pool, name, self._profile.name, self._options[name], self._progress)

    async def _is_outdated(self, name: str, run: Run) -> bool:
        """Whether a file that it used has changed, or its data, which is pushed to find out."""
        data = (await self._prepare(name)).run.data if self._options[name].data else []
        then, now = ({(one.name, one.origin, one.digest) for one in each} for each in (run.data, data))
        files = await asyncio.to_thread(changed_since, run, self._pool.workspace)
        if edited := files + sorted({one[0] for one in then ^ now}):
            self._progress.notice(f"{', '.join(edited)} changed since {name} ran, so it runs again.")
        return bool(edited)

    async def _drive(self, name: str, run: Run, detach: bool, found: Survey | None = None) -> None:
        driver = RunHandle(self._pool, run, self._progress)
        try:
            await driver.carry_on(detach, found)
        finally:
            self._batch.runs[name] = driver.run


def _succeeded(run: Run) -> bool:
    return run.state is State.SUCCEEDED and not run.retracted


def options_of_each(workspace: Workspace, group: str | None, options: RunSpec) -> dict[str, RunSpec]:
    """Each experiment takes the parameters that it has. A wrong value is refused before any of them runs."""
    for key in options.model_dump(include={"arguments", "command", "resume", "name", "root"}, exclude_defaults=True):
        raise UsageError("usage", f"A batch of experiments takes no {key}.", "Leave it out, or run one by its name.")
    each, known = {}, set()
    for name in catalog.group(workspace, group):
        try:
            script = catalog.find(workspace, name)
        except UsageError:  # It is reported in its turn.
            each[name] = options
            continue
        own = script.signature.parameters if script.signature else {}
        given = {key: value for key, value in options.parameters.items() if key in own}
        if given:
            script.resolve(given, options.size or "full")
        each[name] = options.model_copy(update={"parameters": given})
        known |= set(own)
    for key in options.parameters.keys() - known:
        hint = suggest(key, known) + "`gpu-experiment list NAME` shows an experiment's parameters."
        raise UsageError("parameter", f"None of these experiments has a parameter {key!r}.", hint)
    return each
