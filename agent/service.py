"""`Service`: everything that the CLI, the tools and a user's own program can do."""

import asyncio
import functools
import os
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from agent.core import catalog
from agent.core.errors import HostError, LabError, UsageError, storage_errors
from agent.core.events import Progress
from agent.core.profile import describe_hosts, load_profile
from agent.core.run import Remark, Run
from agent.core.secrets import known_secrets
from agent.core.settings import Lang, validate
from agent.core.spec import RunSpec
from agent.core.store import RunStore
from agent.core.workspace import Workspace
from agent.hosts.channel import Channel
from agent.hosts.pool import Pool
from agent.hosts.shell import Console, execute
from agent.hosts.transports.base import Ask
from agent.notes import Notebook
from agent.results import analysis
from agent.runs import check as checks
from agent.runs import launch
from agent.runs.handle import RunHandle
from agent.runs.policy import ModelPolicy
from agent.runs.prepare import Program, admit, files_of, find_script, prepare
from agent.runs.upload import datasets, imports
from agent.worker.outputs import walk
from agent.workflows import clean as cleaning
from agent.workflows import monitor
from agent.workflows import plan as planning
from agent.workflows import report as reporting
from agent.workflows import run as collecting
from agent.workflows import validate as validating
from agent.workflows.studies import compare as comparing
from agent.workflows.studies import sweep as sweeps
from agent.workflows.studies.batch import Batch, BatchRunner, options_of_each
from agent.workflows.studies.compare.summary import first_process

P = ParamSpec("P")
T = TypeVar("T")


def _operation(
    method: Callable[Concatenate["Service", P], Awaitable[T]],
) -> Callable[Concatenate["Service", P], Coroutine[Any, Any, T]]:
    """Callers see a `LabError`, even when it is this machine's disk that fails."""

    @functools.wraps(method)
    async def wrapped(service: "Service", /, *arguments: P.args, **keywords: P.kwargs) -> T:
        with storage_errors():
            return await method(service, *arguments, **keywords)

    return wrapped


def _options(parameters: Mapping[str, Any] | None, options: dict[str, Any]) -> RunSpec:
    return validate(RunSpec, options | ({"parameters": parameters} if parameters else {}), "usage", "run")


class Service:
    """Use it with `async with`, which keeps connections open between calls.

    Methods raise `LabError` for bad input and for a host that cannot be used. A script that fails is not
    an error: its run comes back with that state. Cancelling a call leaves its run going.
    """

    def __init__(self, workspace: str | os.PathLike[str] | None = None, *, ask: Ask | None = None) -> None:
        self.workspace = Workspace.find(workspace)
        self._pool = Pool(self.workspace, ask)
        self._store = RunStore(self.workspace)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._pool.close()

    @_operation
    async def experiments(self, name: str | None = None) -> list[dict[str, Any]]:
        return await asyncio.to_thread(catalog.describe, self.workspace, name)

    @_operation
    async def hosts(self) -> list[dict[str, Any]]:
        return describe_hosts(self.workspace)

    @_operation
    async def runs(self, limit: int | None = None, *, progress: Progress | None = None) -> list[Run]:
        """Stored runs, newest first, as last seen. No host is asked."""
        found = self._store.newest_first(damaged=lambda error: (progress or Progress()).notice(error.message))
        return await asyncio.to_thread(lambda: list(islice(found, limit)))

    @_operation
    async def stored(self, run_id: str) -> Run:
        """One run as last seen. No host is asked."""
        return self._store.find(run_id)

    @_operation
    async def files(self, run_id: str) -> list[str]:
        """The names of the run's fetched files."""
        return [name for name, _ in walk(self._store.folder(self._store.find(run_id).id) / "files")]

    @_operation
    async def copy_log(self, run_id: str, write: Callable[[bytes], object], follow: bool = False) -> Run:
        """Pass the whole log to `write`; with `follow`, go on until the run ends, and finish it."""
        run = self._store.find(run_id)
        with (self._store.folder(run.id) / "log.txt").open("rb") as log:

            class Copier(Progress):
                # From the file, not from the event: another client may have fetched the bytes before it.
                def log(self, data: bytes) -> None:
                    while chunk := log.read(2**20):
                        write(chunk)

            Copier().log(b"")
            run = await (self.wait(run.id, progress=Copier()) if follow else self.status(run.id))
            Copier().log(b"")
        return run

    @_operation
    async def check(
        self,
        host: str | None = None,
        *,
        script: Program = None,
        root: str | None = None,
        progress: Progress | None = None,
    ) -> dict[str, Any]:
        """What the host has, and which of a script's imports it lacks. An error's `context` is the report."""
        profile, needed = load_profile(self.workspace, host), None
        if script is not None:
            found = find_script(self.workspace, script, _options(None, {"root": root}), None)
            needed = await asyncio.to_thread(imports.needed, found, self.workspace)
        try:
            return await self._pool.use(
                profile,
                lambda channel: checks.report(channel, profile, self.workspace.project, needed),
                notice=(progress or Progress()).notice,
            )
        except HostError as error:
            state = checks.state_after(error)
            error.context = error.context or checks.blank_report(profile) | {
                "state": state,
                "reachable": state != "offline",
            }
            raise

    @_operation
    async def push(
        self, experiment: Program, host: str | None = None, *, guard: ModelPolicy | None = None
    ) -> dict[str, Any]:
        """Send a script and its files ahead of a run, without starting it."""
        profile = load_profile(self.workspace, host)
        script = find_script(self.workspace, experiment, RunSpec(), guard)
        files = await files_of(self.workspace, script, guard, [])

        async def push(channel: Channel) -> launch.Pushed:
            return await launch.push(channel, (await checks.preflight(channel, profile, script)).workdir, files)

        return {"experiment": script.name, "host": profile.name, **asdict(await self._pool.use(profile, push))}

    @_operation
    async def push_data(
        self,
        folder: str | os.PathLike[str],
        host: str | None = None,
        *,
        name: str | None = None,
        progress: Progress | None = None,
    ) -> dict[str, Any]:
        """Make the host's data set equal to `folder`. Until that is done, the earlier one stays whole."""
        profile, path = load_profile(self.workspace, host), datasets.folder_at(self.workspace, os.fspath(folder))
        return await datasets.push(self._pool, profile, datasets.set_name(path, name), path, progress or Progress())

    @_operation
    async def exec(
        self, command: str | None, host: str | None = None, *, console: Console | None = None
    ) -> dict[str, Any]:
        """Run bash on the host, outside any run. Returns its `exit_code`, and the ends of its `stdout` and `stderr`."""
        return await execute(self._pool, load_profile(self.workspace, host), command, console or Console())

    @_operation
    async def run(
        self,
        /,
        experiment: Program = None,
        host: str | None = None,
        parameters: Mapping[str, Any] | None = None,
        *,
        detach: bool = False,
        progress: Progress | None = None,
        guard: ModelPolicy | None = None,
        **options: Any,
    ) -> Run:
        """All six steps for an experiment's name or a script's path; with `detach`, up to the start.

        `options` are the fields of `RunSpec`, such as size, timeout_s, arguments, command and resume.
        """
        progress = progress or Progress()
        prepared = await prepare(self._pool, experiment, host, _options(parameters, options), progress, guard)
        if guard:
            await admit(self._pool, prepared, guard)
        else:
            storing = asyncio.ensure_future(asyncio.to_thread(prepared.store, self.workspace))
            try:
                await asyncio.shield(storing)
            except asyncio.CancelledError:
                await storing
                RunHandle(self._pool, prepared.run, progress).note_interruption()
                raise
        driver = RunHandle(self._pool, prepared.run, progress)
        await driver.carry_on(detach, prepared.found)
        return driver.run

    @_operation
    async def run_group(
        self,
        /,
        group: str | None = None,
        host: str | None = None,
        parameters: Mapping[str, Any] | None = None,
        *,
        fresh: bool = False,
        detach: bool = False,
        progress: Progress | None = None,
        **options: Any,
    ) -> Batch:
        """A group's experiments in turn, or the whole catalog. The same call goes on from where it stopped."""
        profile, given = load_profile(self.workspace, host), _options(parameters, options)
        return await BatchRunner(self._pool, profile, group, given, progress or Progress()).run(fresh, detach)

    @_operation
    async def compare(
        self,
        /,
        a: Program,
        b: Program = None,
        *,
        progress: Progress | None = None,
        guard: ModelPolicy | None = None,
        **options: Any,
    ) -> comparing.Comparison:
        """B against A: a ratio for two stored runs, and a verdict for two experiments, scripts or parameter sets."""
        return await comparing.compare(self._pool, a, b, options, progress, guard)

    @_operation
    async def repeat(
        self, /, experiment: Program, *, progress: Progress | None = None, **options: Any
    ) -> comparing.Comparison:
        """A verdict for each race inside an experiment, from 6 or 18 fresh processes."""
        return await comparing.repeat(self._pool, experiment, options, progress)

    @_operation
    async def search(self, text: str, limit: int = 10, *, guard: ModelPolicy | None = None) -> dict[str, Any]:
        """The notes and findings that match best, as `hits`, and their `total`."""
        from agent.notes.search import search

        limits = (known_secrets(self.workspace), guard.inside) if guard else ()
        return await asyncio.to_thread(search, self.workspace, text, limit, *limits)

    @_operation
    async def sweep(
        self,
        /,
        experiment: Program = None,
        host: str | Sequence[str] | None = None,
        parameters: Mapping[str, Any] | None = None,
        *,
        progress: Progress | None = None,
        **options: Any,
    ) -> sweeps.Sweep:
        """Run a grid, with a list of values for each parameter and for `gpus`. The same call goes on where it stopped.

        `options` are those of `run`, and best, each_host, fresh, detach, cancel and dry_run.
        """
        return await sweeps.sweep(self._pool, experiment, host, parameters or {}, options, progress or Progress())

    @_operation
    async def validate(
        self,
        /,
        host: str | None = None,
        *,
        minutes: float | None = None,
        progress: Progress | None = None,
        **options: Any,
    ) -> Run:
        """Test every GPU of a host. The run has `verdict` and `checks`; `options` are those of `run`."""
        options = await validating.options_for(self._pool, host, minutes, options, progress or Progress())
        return await self.run(validating.EXPERIMENT, host, progress=progress, **options)

    @_operation
    async def report(self, run_id: str, *, bundle: str | os.PathLike[str] | None = None) -> dict[str, Any]:
        """A running or ended run with its `usage` and `advice`. With `bundle`, also packs them in that .tar.gz."""
        return await asyncio.to_thread(reporting.report, await self.status(run_id), self.workspace, bundle)

    @_operation
    async def analyze(self, path: str | os.PathLike[str]) -> dict[str, Any]:
        """The `kind`, `facts` and `advice` of a profiler's or a GPU tool's saved output."""
        return (await asyncio.to_thread(analysis.analyze, Path(path), analysis.Limits.of(self.workspace))).as_json()

    @_operation
    async def look(self, host: str) -> dict[str, Any]:
        """What `watch` shows of one host."""
        return await monitor.look(self._pool, host)

    @_operation
    async def plan(
        self,
        /,
        experiment: Program = None,
        host: str | None = None,
        parameters: Mapping[str, Any] | None = None,
        *,
        progress: Progress | None = None,
        **options: Any,
    ) -> dict[str, Any]:
        """What `run` would send and start, whether it fits, and its cost. Nothing is stored; the host may be off."""
        return await planning.plan(self._pool, experiment, host, _options(parameters, options), progress or Progress())

    @_operation
    async def plan_group(
        self,
        /,
        group: str | None = None,
        host: str | None = None,
        parameters: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> dict[str, Any]:
        """The `plans` of a group's experiments, or of the whole catalog, and the `errors` of those that have none."""
        each = options_of_each(self.workspace, group, _options(parameters, options))
        return await planning.plan_each(self._pool, each, host)

    @_operation
    async def clean(self, host: str | None = None, *, data: str | None = None) -> dict[str, Any]:
        """Remove from a host the runs that have been fetched whole, and no others; or one data set."""
        profile = load_profile(self.workspace, host)
        if data is not None:
            return await self._pool.use(
                profile, lambda channel: datasets.remove(channel, profile, data, self.workspace.project)
            )
        return await self._pool.use(profile, lambda channel: cleaning.clean(channel, profile, self._store))

    def _driver(self, run_id: str, progress: Progress | None = None) -> RunHandle:
        return RunHandle(self._pool, self._store.find(run_id), progress or Progress())

    @_operation
    async def wait(self, run_id: str, *, progress: Progress | None = None) -> Run:
        """Follow a run to its end and finish it, whatever step it had reached."""
        driver = self._driver(run_id, progress)
        await driver.carry_on(detach=False)
        await self._settle_sweeps([driver.run], progress)
        return driver.run

    @_operation
    async def wait_all(self, *, progress: Progress | None = None) -> list[Run]:
        """Finish every unfinished run. One whose host cannot be used comes back with `unreachable`."""
        runs = await collecting.wait_all(self._pool, progress or Progress())
        await self._settle_sweeps(runs, progress)
        return runs

    async def _settle_sweeps(self, runs: list[Run], progress: Progress | None) -> None:
        if points := [run for run in runs if run.part_of and run.finished]:
            try:
                await asyncio.to_thread(sweeps.settle, self._store, points)
            except UsageError as error:  # A note that cannot be written must not hide the runs.
                (progress or Progress()).notice(str(error))

    @_operation
    async def status(self, run_id: str, *, progress: Progress | None = None) -> Run:
        """The run as it is now, finished if it has ended. A host that cannot be asked sets `unreachable`."""
        driver = self._driver(run_id, progress)
        try:
            await driver.refresh()
        except HostError as error:
            return driver.run.model_copy(update={"unreachable": f"{error.message} {error.hint}"})
        try:
            await driver.finish()
        except LabError as error:  # A note that cannot be written must not hide the run.
            driver.run.warnings.append(Remark(text=f"{error.message} {error.hint}"))
        await self._settle_sweeps([driver.run], progress)
        return driver.run

    @_operation
    async def cancel(self, run_id: str, *, progress: Progress | None = None) -> Run:
        """End a run and all its processes, and keep what it has written. An ended run stays as it is."""
        driver = self._driver(run_id, progress)
        await driver.cancel()
        await driver.finish()
        return driver.run

    @_operation
    async def fetch(self, run_id: str, *, progress: Progress | None = None) -> Run:
        """Bring back the log so far, and the files if the run has ended. Writes no note."""
        driver = self._driver(run_id, progress)
        await driver.refresh()
        return driver.run

    @_operation
    async def fetch_files(self, run_id: str, pattern: str | None = None, *, limited: bool = False) -> dict[str, Any]:
        """Bring back files, in mid-run too. A `pattern` lifts the size limits, unless `limited`."""
        return await collecting.fetch_files(self._driver(run_id), self._store, pattern, limited)

    @_operation
    async def write_note(self, run_id: str, lang: Lang | None = None, *, commentary: str | None = None) -> Run:
        """Write an ended run's note, or write it again. A model's `commentary` may cite only the run's figures."""
        run = await self._commented(await self._ended(run_id), "commentary", commentary)
        return await asyncio.to_thread(Notebook(self.workspace).write_note, run, lang)

    @_operation
    async def update_memory(self, run_id: str, *, commentary: str | None = None) -> Run:
        """Put an ended run's findings in MEMORY.md, if it succeeded. Its note is written if need be."""
        notebook, run = Notebook(self.workspace), await self._ended(run_id)
        if commentary and not run.counts:
            why = "retracted" if run.retracted else "profiled" if run.profile else run.state
            raise UsageError("no_findings", f"Run {run.id} is {why}, so MEMORY.md omits it.", "Use write_note.")
        run = await self._commented(run, "memory_commentary", commentary)
        if run.note is None:
            run = await asyncio.to_thread(notebook.write_note, run)
        return await asyncio.to_thread(notebook.update_memory, run)

    @_operation
    async def verify(
        self, /, run_id: str, host: str | None = None, *, progress: Progress | None = None, **options: Any
    ) -> dict[str, Any]:
        """Rerun a run's stored source, and judge each finding. `options` are tolerance_pct, varies and allow_busy."""
        from agent.workflows.studies.verify import verify

        done = await verify(self._pool, self._meant(run_id), host, progress or Progress(), **options)
        await asyncio.to_thread(sweeps.renew, self._store, [self._store.load(done["id"])])
        return done

    @_operation
    async def audit(self, *, fix: bool = False, check: bool = False) -> dict[str, Any]:
        """Check the notes and MEMORY.md against the runs. Stale findings are marked, unless `check`."""
        from agent.workflows.audit import audit

        return await asyncio.to_thread(audit, self.workspace, fix, check)

    @_operation
    async def forget(self, run_id: str, *, undo: bool = False, progress: Progress | None = None) -> Run:
        """Retract a run's findings, or give up on a run whose host is gone. Nothing is deleted."""
        from agent.workflows.retract import forget

        return await forget(self._pool, self._meant(run_id), undo, progress or Progress())

    def _meant(self, run_id: str) -> str:
        """After `verify` or `run --repeat`, the newest run is a mere rerun, and `last` is the one in the note."""
        from agent.workflows.studies.verify import repeated_by

        if run_id != "last" or not (run := self._store.find(run_id)).finished or run.retracted:
            return run_id
        return repeated_by(run) or first_process(self._store, run) or run.id

    async def _commented(self, run: Run, field: str, commentary: str | None) -> Run:
        """Commentary is stored in the run itself, so it can never appear beside another run's figures."""
        if commentary is None:
            return run
        from agent.notes.commentary import require_grounded

        await asyncio.to_thread(require_grounded, commentary, run, self._store.folder(run.id))
        return self._store.update(run.id, lambda stored: setattr(stored, field, commentary.strip() or None))

    async def _ended(self, run_id: str) -> Run:
        run = await self.fetch(run_id)
        if not run.ended:
            raise UsageError("not_ended", f"Run {run.id} is still {run.state}.", "Wait for it to end first.")
        if run.started_at is None:
            raise UsageError("not_started", f"Run {run.id} never started, so it has no results.", "Run it again.")
        return run
