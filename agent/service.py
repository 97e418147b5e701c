"""`Service`: everything that the CLI, the tools and a user's own program can do."""

import asyncio
import copy
import functools
import inspect
import os
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar

from agent.core import catalog
from agent.core.errors import storage_errors
from agent.core.events import Progress
from agent.core.profile import describe_hosts
from agent.core.run import Run
from agent.core.secrets import known_secrets
from agent.core.settings import Lang, validate
from agent.core.spec import RunSpec
from agent.core.workspace import Workspace
from agent.hosts.pool import Pool
from agent.hosts.shell import Console, execute
from agent.hosts.transports.base import Ask
from agent.results import analysis
from agent.runs.context import Context
from agent.runs.live import Followed
from agent.runs.policy import ModelPolicy, Policy
from agent.runs.prepare import Program
from agent.workflows import host as hosts
from agent.workflows import run as runs

if TYPE_CHECKING:  # A single run needs none of the studies, so each method imports its own.
    from agent.results.curves import Points
    from agent.workflows.studies.batch import Batch
    from agent.workflows.studies.compare.record import Comparison
    from agent.workflows.studies.optimize.record import Optimization
    from agent.workflows.studies.sweep.results import Sweep
    from agent.workflows.views.following import Follower
    from agent.workflows.views.rows import Rows
    from agent.workflows.views.table import Table

T = TypeVar("T")
Parameters = Mapping[str, Any] | None
Json = dict[str, Any]


def _naming_disk_errors(cls: type[T]) -> type[T]:
    """Make a failure of this machine's disk a `LabError` in every public operation, like every other failure."""

    def guarded(method: Callable[..., Awaitable[object]]) -> Callable[..., Awaitable[object]]:
        @functools.wraps(method)
        async def wrapped(*arguments: object, **keywords: object) -> object:
            with storage_errors():
                return await method(*arguments, **keywords)

        return wrapped

    for name, method in list(vars(cls).items()):
        if inspect.iscoroutinefunction(method) and not name.startswith("_"):
            setattr(cls, name, guarded(method))
    return cls


def _spec(parameters: Parameters, options: Json) -> RunSpec:
    return validate(RunSpec, options | ({"parameters": parameters} if parameters else {}), "usage", "run")


@_naming_disk_errors
class Service:
    """Use it with `async with`, which keeps connections open between calls.

    Methods raise `LabError` for bad input and for a host that cannot be used. A script that fails is not
    an error: its run comes back with that state. Cancelling a call leaves its run running.
    """

    def __init__(self, workspace: str | os.PathLike[str] | None = None, *, ask: Ask | None = None) -> None:
        self.workspace = Workspace.find(workspace)
        self.policy = Policy(self.workspace)
        self._ask = ask
        self._pool = Pool(self.workspace, ask)
        self._followed = Followed()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._pool.close()

    def for_model(self, ask: Ask | None = None, may_run: bool = True) -> Self:
        """The same service and connections, limited to what a model may do. `ask` reaches the person, if any."""
        limited = copy.copy(self)
        limited.policy, limited._ask = ModelPolicy(self.workspace, ask, may_run), ask
        return limited

    def _context(self, progress: Progress | None = None) -> Context:
        return Context(self.workspace, self._pool, self.policy, progress or Progress())

    # One run

    async def run(
        self,
        /,
        experiment: Program = None,
        host: str | None = None,
        parameters: Parameters = None,
        *,
        detach: bool = False,
        progress: Progress | None = None,
        **options: Any,
    ) -> Run:
        """Run an experiment or a script and write its note. With `detach`, return once it has started.

        `options` are the run options, such as size, timeout_s, arguments, command and resume.
        """
        return await runs.start(self._context(progress), experiment, host, _spec(parameters, options), detach)

    async def plan(
        self,
        /,
        experiment: Program = None,
        host: str | None = None,
        parameters: Parameters = None,
        *,
        progress: Progress | None = None,
        **options: Any,
    ) -> Json:
        """Say what `run` would send and start, whether it fits, and its cost. The host may be off."""
        from agent.workflows.plan import Planner

        return await Planner(self._context(progress), host).plan(experiment, _spec(parameters, options))

    async def validate(
        self,
        /,
        host: str | None = None,
        *,
        minutes: float | None = None,
        progress: Progress | None = None,
        **options: Any,
    ) -> Run:
        """Test every GPU of a host. The run has `verdict` and `checks`."""
        options = await runs.validation_options(self._context(progress), host, minutes, options)
        return await self.run(runs.VALIDATION, host, progress=progress, **options)

    async def wait(self, run_id: str, *, progress: Progress | None = None) -> Run:
        """Follow a run to its end and write its note, whatever step it had reached."""
        return await runs.wait(self._context(progress), run_id)

    async def wait_all(self, *, progress: Progress | None = None) -> list[Run]:
        """Wait for every unfinished run. One whose host cannot be used comes back with `unreachable`."""
        return await runs.wait_all(self._context(progress))

    async def status(self, run_id: str, *, progress: Progress | None = None) -> Run:
        """Return the run as it is now, and write its note if it has ended. It has `unreachable` if its host is.

        While it is running, `latest` has its step, its latest values and the time left.
        """
        return await runs.status(self._context(progress), self._followed, run_id)

    async def series(
        self,
        run_id: str,
        keys: Sequence[str] | None = None,
        *,
        after: Mapping[str, int] | None = None,
        between: tuple[float, float] | None = None,
        points: int | None = None,
        refresh: bool = True,
    ) -> "dict[str, Points]":
        """Return a run's series, the headline first, also while it is running.

        `after` skips so many points of each key, `between` is a range of steps, and `points` thins what is left to at
        most so many, keeping spikes. Without `refresh`, no host is asked.
        """
        from agent.workflows.results import series

        return await series(self._context(), self._followed, run_id, keys, after or {}, between, points, refresh)

    async def results(self, run_id: str, *, refresh: bool = True) -> Json:
        """Return a run's `settings`, its `tables`, and the printed lines that stayed `unread`."""
        from agent.workflows.results import results

        return await results(self._context(), self._followed, run_id, refresh)

    async def cancel(self, run_id: str, *, progress: Progress | None = None) -> Run:
        """Stop a run and all its processes, and keep what it has written. An ended run stays as it is."""
        return await runs.cancel(self._context(progress), run_id)

    async def fetch(self, run_id: str, *, progress: Progress | None = None) -> Run:
        """Download the log so far, and the files if the run has ended. This writes no note."""
        return await runs.fetch(self._context(progress), run_id)

    async def fetch_files(self, run_id: str, pattern: str | None = None) -> Json:
        """Download a run's files, also while it is running. A `pattern` lifts the size limits."""
        return await runs.fetch_files(self._context(), run_id, pattern)

    async def copy_log(self, run_id: str, write: Callable[[bytes], object], follow: bool = False) -> Run:
        """Pass the whole log to `write`. With `follow`, continue until the run ends."""
        return await runs.copy_log(self._context(), run_id, write, follow)

    async def report(self, run_id: str, *, bundle: str | os.PathLike[str] | None = None) -> Json:
        """Return a run with its `usage` and `advice`. With `bundle`, also pack them in that .tar.gz."""
        from agent.workflows.monitor import report_usage

        return await asyncio.to_thread(report_usage, await self.status(run_id), self.workspace, bundle)

    # Studies

    async def run_group(
        self,
        /,
        group: str | None = None,
        host: str | None = None,
        parameters: Parameters = None,
        *,
        fresh: bool = False,
        detach: bool = False,
        progress: Progress | None = None,
        **options: Any,
    ) -> "Batch":
        """Run a group's experiments in turn, or the whole catalog. The same call resumes it."""
        from agent.workflows.studies.batch import run_group

        return await run_group(self._context(progress), group, host, _spec(parameters, options), fresh, detach)

    async def plan_group(
        self, /, group: str | None = None, host: str | None = None, parameters: Parameters = None, **options: Any
    ) -> Json:
        """Return the `plans` of a group's experiments, and the `errors` of those that cannot run."""
        from agent.workflows.plan import plan_group

        return await plan_group(self._context(), group, host, _spec(parameters, options))

    async def sweep(
        self,
        /,
        experiment: Program = None,
        host: str | Sequence[str] | None = None,
        parameters: Parameters = None,
        *,
        progress: Progress | None = None,
        **options: Any,
    ) -> "Sweep":
        """Run a grid, with a list of values for each parameter and for `gpus`. The same call resumes it.

        `options` are those of `run`, and of the command `sweep`. With `trials`, it searches.
        """
        from agent.workflows.studies.sweep.study import sweep

        return await sweep(self._context(progress), experiment, host, parameters or {}, options)

    async def compare(
        self, /, a: Program, b: Program = None, *, progress: Progress | None = None, **options: Any
    ) -> "Comparison":
        """Compare B with A. Two stored runs give a ratio; two things to run give a verdict."""
        from agent.workflows.studies.compare.request import compare

        return await compare(self._context(progress), a, b, options)

    async def repeat(self, /, experiment: Program, *, progress: Progress | None = None, **options: Any) -> "Comparison":
        """Give a verdict for each race inside an experiment, from 6 or 18 fresh processes."""
        from agent.workflows.studies.compare.request import repeat

        return await repeat(self._context(progress), experiment, options)

    async def try_patch(
        self,
        /,
        experiment: Program,
        patch: str,
        host: str | None = None,
        *,
        detach: bool = False,
        progress: Progress | None = None,
        **options: Any,
    ) -> Run:
        """Run a script with a unified diff applied to the run's copy of its project. MEMORY.md is not changed."""
        from agent.workflows.studies.patches import try_patch

        return await try_patch(self._context(progress), experiment, patch, host, _spec(None, options), detach)

    async def optimize(
        self, /, experiment: Program = None, *, progress: Progress | None = None, **options: Any
    ) -> "Optimization":
        """Try changes to the files in `edit`, and keep those that surely improve `goal`. The same call resumes it."""
        from agent.workflows.studies.optimize.study import optimize

        return await optimize(self._context(progress), experiment, options, self._ask)

    async def optimization(self, optimization_id: str) -> Json:
        """Return a stored optimisation, as `optimize --json` prints it. Its id is the `part_of` of its runs."""
        from agent.workflows.studies.optimize.record import find

        return (await asyncio.to_thread(find, self.workspace, optimization_id)).as_json()

    async def verify(
        self, /, run_id: str, host: str | None = None, *, progress: Progress | None = None, **options: Any
    ) -> Json:
        """Rerun a run's stored source, and judge each finding. `options` are tolerance_pct, varies and allow_busy."""
        from agent.workflows.studies.verify import verify

        return (await verify(self._context(progress), run_id, host, options)).model_dump(mode="json")

    # The notebook. None of these asks a host about a run that has ended.

    async def experiments(self, name: str | None = None) -> list[Json]:
        """List the catalog and the workspace's own experiments, or describe one."""
        return await asyncio.to_thread(catalog.describe, self.workspace, name)

    async def runs(self, limit: int | None = None, *, progress: Progress | None = None) -> list[Run]:
        """List the stored runs as last seen, newest first."""
        return await runs.newest(self._context(progress), limit)

    async def stored(self, run_id: str) -> Run:
        """Return one run as last seen."""
        return self._context().store.find(run_id)

    async def files(self, run_id: str) -> list[str]:
        """List the files of a run that have been downloaded."""
        return runs.local_files(self._context(), run_id)

    async def write_note(self, run_id: str, lang: Lang | None = None, *, commentary: str | None = None) -> Run:
        """Write an ended run's note, or write it again. A model's `commentary` may cite only the run's figures."""
        return await runs.write_note(self._context(), run_id, lang, commentary)

    async def reread(
        self, run_id: str, metrics: Mapping[str, str] | None = None, *, keep: Sequence[str] | None = None
    ) -> Run:
        """Read an ended run's stored log and files again, with further `metrics`, and update its notes."""
        from agent.workflows.results import reread

        return await asyncio.to_thread(reread, self._context(), run_id, metrics or {}, keep)

    async def update_memory(self, run_id: str, *, commentary: str | None = None) -> Run:
        """Put an ended run's findings in MEMORY.md, if it succeeded. This writes its note if there is none."""
        return await runs.update_memory(self._context(), run_id, commentary)

    async def search(self, text: str, limit: int = 10) -> Json:
        """Return the notes and findings that match best, as `hits`, and their `total`."""
        from agent.notes.search import search_notebook

        secrets = known_secrets(self.workspace) if self.policy.is_model else ()
        found = await asyncio.to_thread(search_notebook, self.workspace, text, limit, secrets, self.policy.inside)
        return found.as_json()

    async def audit(self, *, fix: bool = False, check: bool = False) -> Json:
        """Check the notes and MEMORY.md against the runs. Mark stale findings, unless `check`."""
        from agent.workflows.audit import audit_notebook

        return asdict(await asyncio.to_thread(audit_notebook, self.workspace, fix, check))

    async def forget(self, run_id: str, *, undo: bool = False, progress: Progress | None = None) -> Run:
        """Retract a run's findings, or give up on a run whose host is gone. Nothing is deleted."""
        return await runs.forget(self._context(progress), run_id, undo)

    async def analyze(self, path: str | os.PathLike[str]) -> Json:
        """Return the `kind`, `facts` and `advice` of a profiler's or a GPU tool's saved output."""
        return (await asyncio.to_thread(analysis.analyze, Path(path), analysis.Limits.of(self.workspace))).as_json()

    # Views of many runs. None of these waits for a host.

    @functools.cached_property
    def _rows(self) -> "Rows":
        from agent.workflows.views.rows import Rows

        return Rows(self.workspace)

    @functools.cached_property
    def follower(self) -> "Follower":
        """While its `follow` is awaited, it finishes every run that ends, and keeps the views up to date."""
        from agent.workflows.views.following import Follower

        return Follower(self._context, self._rows, self._followed)

    async def table(self, /, *, progress: Progress | None = None, **query: Any) -> "Table":
        """Return the runs with their settings and figures. `query` has where, sort, search, columns and limit."""
        from agent.workflows.views.table import Query, table

        wanted = validate(Query, query, "usage", "runs")
        return await asyncio.to_thread(table, self._rows, wanted, self.follower.latest(), progress or Progress())

    async def diff(self, a: str, b: str) -> Json:
        """Return what differs between two runs: files, arguments, settings, packages, machine and findings."""
        from agent.workflows.views.diff import diff

        return asdict(await asyncio.to_thread(diff, self._context().store, self._rows, a, b))

    async def curves(self, /, **request: Any) -> Json:
        """Return several runs' series, or one run's telemetry, as lines for charts."""
        from agent.workflows.views.curves import Request, curves

        wanted = validate(Request, request, "usage", "curves")
        return await asyncio.to_thread(curves, self._context().store, self._rows, self._followed, wanted)

    def curves_csv(self, /, **request: Any) -> Iterator[bytes]:
        """Yield every point of the series `match` as CSV. Each step blocks."""
        from agent.workflows.views.curves import Request, as_csv

        return as_csv(self._context().store, self._rows, self._followed, validate(Request, request, "usage", "curves"))

    async def details(self, run_id: str, lang: str = "en") -> Json:
        """Return a run as last seen, with its settings, packages and files, and its figures as text."""
        from agent.workflows.views.details import details

        return await asyncio.to_thread(details, self._context().store, self._rows, run_id, lang)

    async def read_log(self, run_id: str, *, after: int | None = None, before: int | None = None) -> Json:
        """Return a piece of the log as last downloaded, in lines. By default it is the end."""
        from agent.workflows.views.files import read_log

        return asdict(await asyncio.to_thread(read_log, self._context().store, run_id, after, before))

    async def read_file(self, path: str) -> Json:
        """Return the `text` or the `image` of a file under notebook/, without secrets."""
        from agent.workflows.views.files import read_file

        return asdict(await asyncio.to_thread(read_file, self.workspace, path))

    async def studies(self) -> list[Json]:
        """List the sweeps, comparisons and other studies, newest first."""
        from agent.workflows.views.studies import studies

        return await asyncio.to_thread(studies, self.workspace, self._rows)

    async def study(self, study_id: str, lang: str = "en") -> Json:
        """Return a study's `runs`, its `note`, and the `view` of its kind."""
        from agent.workflows.views.studies import study

        return await asyncio.to_thread(study, self._context().store, self._rows, study_id, lang)

    async def notes(self) -> list[Json]:
        """List MEMORY.md and the notes under notebook/."""
        from agent.notes.pages import list_notes

        return await asyncio.to_thread(list_notes, self.workspace)

    async def note(self, wanted: str) -> Json:
        """Return the `path` and `text` of a note, by a run's id, a study's id or its path."""
        from agent.workflows.views.notes import find_note

        return asdict(await asyncio.to_thread(find_note, self._context().store, wanted))

    async def add_to_note(self, wanted: str, words: str) -> Json:
        """Append the user's own words to a note, outside its generated block."""
        from agent.workflows.views.notes import add_to_note

        self.policy.require_person("add_to_note")
        return asdict(await asyncio.to_thread(add_to_note, self._context().store, wanted, words))

    # New runs from stored ones

    async def rerun(
        self,
        /,
        run_id: str,
        host: str | None = None,
        parameters: Parameters = None,
        *,
        detach: bool = False,
        progress: Progress | None = None,
        **options: Any,
    ) -> Run:
        """Run today's script with a stored run's options, under the `options` of `run` that are given."""
        from agent.workflows.again import rerun

        return await rerun(self._context(progress), run_id, host, _spec(parameters, options), detach)

    async def confirm(self, /, a: str, b: str, *, progress: Progress | None = None, **terms: Any) -> "Comparison":
        """Run two stored runs' sources in turns, for a verdict. `terms` are margin_pct, margins, better, findings."""
        from agent.workflows.again import confirm

        return await confirm(self._context(progress), a, b, terms)

    # Hosts

    async def hosts(self) -> list[Json]:
        """List the host profiles."""
        return describe_hosts(self.workspace)

    async def check(
        self,
        host: str | None = None,
        *,
        script: Program = None,
        root: str | None = None,
        progress: Progress | None = None,
    ) -> Json:
        """Report what a host has, and which of a script's imports it lacks. An error's `context` is the report."""
        return (await hosts.check_host(self._context(progress), host, script, _spec(None, {"root": root}))).as_json()

    async def look(self, host: str) -> Json:
        """Return what `watch` shows of one host."""
        from agent.workflows.monitor import look

        return await look(self._context(), host)

    async def push(self, experiment: Program, host: str | None = None) -> Json:
        """Send a script and its files ahead of a run, without starting it."""
        return asdict(await hosts.push_script(self._context(), experiment, host))

    async def push_data(
        self,
        folder: str | os.PathLike[str],
        host: str | None = None,
        *,
        name: str | None = None,
        progress: Progress | None = None,
    ) -> Json:
        """Make the host's data set equal to `folder`. The earlier version stays whole until that is done."""
        return await hosts.push_data(self._context(progress), os.fspath(folder), host, name)

    async def exec(self, command: str | None, host: str | None = None, *, console: Console | None = None) -> Json:
        """Run bash on a host, outside any run. Return its `exit_code`, and the ends of `stdout` and `stderr`."""
        self.policy.require_person("exec")
        return asdict(await execute(self._pool, self._context().profile(host), command, console or Console()))

    async def clean(self, host: str | None = None, *, data: str | None = None) -> Json:
        """Remove from a host the runs that are fully downloaded, or one data set."""
        return asdict(await hosts.clean(self._context(), host, data))
