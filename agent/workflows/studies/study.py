"""What a study is: a strategy that proposes runs and says what they mean. `runner.py` does the running.

A study never mixes results from before and after an edit of its inputs. Nothing shows what a script read, and a
needless rerun costs less than a wrong result. So every file that was sent counts, except for logs, documents and
code that nothing mentions.
"""

import asyncio
import hashlib
import json
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from agent.core.catalog import SETTINGS_SUFFIXES, SUFFIXES, Script
from agent.core.errors import HostError, LabError, UsageError
from agent.core.files import file_digest, list_files
from agent.core.replies import EMPTY_FOLDER
from agent.core.run import Data, Run, State
from agent.core.spec import RunSpec
from agent.core.store import RunStore
from agent.core.text import counted
from agent.notes.changes import changed_since, is_same_file
from agent.runs.context import Context
from agent.runs.prepare import Prepared, Program, find_script, gather_files, prepare
from agent.runs.upload import datasets
from agent.runs.upload.bundle import NOTHING, Bundle
from agent.runs.upload.datasets import digest_of

MAX_TEXT_BYTES = 2**20
_LOGS = (".log", ".out", ".err")
_DOCUMENTS = (".txt", ".json", ".md", ".rst", ".ipynb", ".html", ".pdf", ".png")  # `sweep --json > out.json`, too.
_NAMING = re.compile(r"""import[ \t]*\([^)]*|^[ \t]*(?:from|import)[ \t].*|"[^"\n]*"|'[^'\n]*'""", re.MULTILINE)
_NAME = re.compile(r"[\w.+-]++(?!/\w)")  # Of a path, the last part: conf/a.yaml says nothing of the rest of conf.

Edits = dict[str, list[str]]  # By a trial's key, the files, data folders and options that have changed.

RESUME_HINT = "Type the same command to resume."
# A stored batch or sweep is found by a hash of these options, so the set can never change.
FOLDER_OPTIONS = {"size", "seed", "parameters", "gpus", "torchrun", "nodes", "gpu_type", "env", "setup"}


class Inputs:
    """Compares stored runs with what a new run would be given. It lists each script's files and data once."""

    def __init__(self, context: Context) -> None:
        self._context = context.silent()
        self._listed: dict[Path, tuple[Bundle, list[datasets.Wanted]]] = {}
        self._digests: dict[str, str] = {}

    async def edited_since(self, run: Run, program: Program, spec: RunSpec) -> list[str]:
        try:
            script = find_script(self._context, program, spec)
        except UsageError:  # It is gone, or no longer parses.
            return [run.source.script]
        if script.path not in self._listed:
            data = datasets.wanted(spec.data, script, self._context.workspace)
            self._listed[script.path] = await gather_files(self._context, script, data), data
        bundle, data = self._listed[script.path]
        names = await asyncio.to_thread(edited_files, run, script, bundle, self._context.store)
        # The other options are part of a study's id, or are stored in another form than they were typed in.
        today = spec.model_copy(update={"data": [one.origin for one in data]})
        differing = RunSpec.from_run(run).diff(today)
        names += [RunSpec.options()[name].flag for name in ("data", "metrics", "profile") if name in differing]
        if "data" not in differing:
            names += [had.name for had, one in zip(run.data, data, strict=True) if await self._differs(had, one, run)]
        return names

    async def _differs(self, had: Data, today: datasets.Wanted, run: Run) -> bool:
        """Local data is read only if one of its files was touched after the run, and then once."""
        if today.folder is None or today.listing is None:
            return await self._differs_on_host(had, today, run.host)
        folder, listing = today.folder, today.listing
        if (had.files, had.bytes) != (len(listing), sum(stamp[0] for stamp in listing.values())):
            return True
        if max(stamp[2] for stamp in listing.values()) < run.created_at.timestamp() * 1e9:
            return False
        if today.origin not in self._digests:
            digests = await asyncio.to_thread(lambda: {name: file_digest(folder / name) for name in listing})
            self._digests[today.origin] = digest_of(digests)
        return self._digests[today.origin] != had.digest

    async def _differs_on_host(self, had: Data, today: datasets.Wanted, host: str) -> bool:
        """A data set that was pushed under its name. If its host cannot say, it counts as unchanged."""
        context, key = self._context, f"{host}:{today.origin}"
        if had.digest and key not in self._digests:
            self._digests[key] = ""
            with suppress(LabError):
                profile, project = context.profile(host), context.workspace.project
                found = await context.on_host(profile, lambda to: datasets.find_on_host(to, profile, today, project))
                self._digests[key] = found.digest or ""
        return self._digests.get(key, "") not in ("", had.digest)


def edited_files(run: Run, script: Script, bundle: Bundle, store: RunStore) -> list[str]:
    """Return the files that a run may have read, and that differ in the `bundle` of a new run."""
    sent = {
        name.removeprefix("source/") for name, path in bundle.items() if name.startswith("source/") and path != NOTHING
    }
    files = _edited(run, {name: script.folder / name for name in sent | _source(run, store).keys()}, store)
    return files + [name for name in changed_since(run, store.workspace) if name.startswith("gpuexp/")]


def superseded(runs: Mapping[str, Run], store: RunStore) -> Edits:
    """Compare the successful runs with the newest of them, to find an edit in the middle of a study."""
    done = {key: run for key, run in runs.items() if run.has_results}
    newest = max(done.values(), key=lambda run: run.created_at, default=None)
    if newest is None:
        return {}
    edits, later = {}, _source(newest, store)
    for key, run in done.items():
        # A file that only one run has may have been sent because that run's arguments name it.
        edits[key] = _edited(run, {name: later.get(name, path) for name, path in _source(run, store).items()}, store)
        for had, now in zip(run.data, newest.data, strict=False):
            # Each host may have a data set of its own under one name.
            is_one = run.host == newest.host or (store.workspace.root / had.origin.partition(":")[0]).is_dir()
            if is_one and had.digest != now.digest:
                edits[key].append(had.name)
    return {key: names for key, names in edits.items() if names}


def _source(run: Run, store: RunStore) -> dict[str, Path]:
    return {name: path for name, path in list_files(store.folder(run.id) / "source") if path.name != EMPTY_FOLDER}


def _edited(run: Run, now: Mapping[str, Path], store: RunStore) -> list[str]:
    then, written = _source(run, store), store.folder(run.id) / "files"
    changed = [name for name, path in now.items() if name not in then or not is_same_file(then[name], path)]
    # A command differs from point to point. What a run writes is its output, unless it is its settings.
    changed = [name for name in changed if run.source.command is None or name != run.source.script]
    changed = [name for name in changed if not os.path.exists(written / name) or _is_settings(Path(name))]
    if not changed:
        return []
    inputs, names = _inputs(run, then)
    return sorted(name for name in changed if name in inputs or (name not in then and _is_asked_for(Path(name), names)))


def _inputs(run: Run, files: Mapping[str, Path]) -> tuple[set[str], set[str]]:
    """Those of its files that it may have read, and every name that they or its command line mention."""
    names = set(
        _NAME.findall(" ".join([*run.arguments, *run.env.values(), run.setup or "", json.dumps(run.parameters)]))
    )
    inputs = set[str]()
    found = {run.source.script} | {name for name in files if Path(name).suffix not in (*SUFFIXES, *_LOGS, *_DOCUMENTS)}
    while found:
        inputs |= found
        for path in (files[name] for name in found if name in files):
            if (path.suffix in SUFFIXES or _is_settings(path)) and path.stat().st_size <= MAX_TEXT_BYTES:
                text = path.read_text("utf-8", errors="replace")
                names.update(_NAME.findall(" ".join(_NAMING.findall(text)) if path.suffix == ".py" else text))
        # Hydra's `_target_` and importlib name a module in a string.
        names |= {f"{part}.py" for name in names for part in name.split(".")}
        found = {name for name in files.keys() - inputs if _is_asked_for(Path(name), names)}
    return inputs, names


def _is_asked_for(path: Path, names: set[str]) -> bool:
    """By its name, by its ending as in *.csv, or with its folder or package. Settings are picked one by one."""
    if path.name in names or path.suffix in _LOGS:
        return path.name in names
    folders = [f"{part}.py" if path.suffix == ".py" else part for part in path.parts[:-1]]
    return path.suffix in names or (path.suffix not in SETTINGS_SUFFIXES and not names.isdisjoint(folders))


def _is_settings(path: Path) -> bool:
    return path.suffix in SETTINGS_SUFFIXES or (
        path.suffix == ".json" and bool(re.search("conf|cfg|param|arg", path.name))
    )


def folder_key(*identity: object) -> str:
    return hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:16]


@dataclass(frozen=True)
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
        self._passes = 0

    @abstractmethod
    def stored_members(self) -> dict[str, str]: ...

    @abstractmethod
    async def edited_meanwhile(self) -> Edits:
        """Return the trials whose inputs were edited after they started."""

    def hosts_of_series(self) -> dict[str, str]:
        return {t.series: self.runs[t.key].host for t in self.trials if t.series is not None and t.key in self.runs}

    def load_members(self, fresh: bool = False) -> None:
        self.members = self.stored_members()
        self.runs |= self.context.store.load_each(
            {trial.key: self.members[trial.key] for trial in self.trials if trial.key in self.members}
        )
        # An unfinished run is kept even so, or it would hold its GPU with nobody to collect it.
        for key in list(self.members) if fresh else ():
            if key not in self.runs or self.runs[key].ended:
                self._drop(key)

    async def load(self, fresh: bool) -> None:
        self.load_members(fresh)
        self._drop_edited(await self._edited(self.trials), again=True)
        self.earlier = [key for key, run in self.runs.items() if succeeded(run)]
        if self.earlier:
            self.context.progress.heading(f"{len(self.earlier)} of {len(self.trials)} succeeded earlier")

    async def next_trials(self) -> list[Trial]:
        """After an edit there is a second pass, but no third, since a file may change all the time."""
        self._passes += 1
        if self._passes > 1:
            edits, cancelled = await self.edited_meanwhile(), State.CANCELLED in (r.state for r in self.runs.values())
            again = bool(edits) and self._passes == 2 and not self.stopped and not cancelled
            self._drop_edited(edits, again)
            if not again:
                return []
            self.errors.clear()
        return [trial for trial in self.trials if not succeeded(self.runs.get(trial.key))]

    async def _edited(self, trials: list[Trial]) -> Edits:
        """Compare the trials that have succeeded with what a new run would be given."""
        inputs = Inputs(self.context)
        done = [trial for trial in trials if succeeded(self.runs.get(trial.key))]
        edits = {one.key: await inputs.edited_since(self.runs[one.key], one.program, one.spec) for one in done}
        return {key: names for key, names in edits.items() if names}

    def _drop_edited(self, edits: Edits, again: bool) -> None:
        for key in edits:
            self._drop(key)
        if names := sorted({name for own in edits.values() for name in own}):
            listed = ", ".join(names if len(names) <= 10 else [*names[:10], "..."])
            outcome = "they run again." if again else f"their results are left out. {RESUME_HINT}"
            self.context.progress.notice(f"{listed} changed since {counted(len(edits), 'run')} started, so {outcome}")

    def _drop(self, key: str) -> None:
        del self.members[key]
        self.runs.pop(key, None)
        self.earlier = [other for other in self.earlier if other != key]


def succeeded(run: Run | None) -> bool:
    return run is not None and run.state is State.SUCCEEDED and not run.retracted


class StudyStopped(HostError):
    """Trials are left that no host can take. `result` has what was done until then."""

    def __init__(self, cause: HostError, result: Any) -> None:
        super().__init__(cause.kind, cause.message, cause.advice)
        self.result, self.context, self.resume_hint = result, result.as_json(), RESUME_HINT
