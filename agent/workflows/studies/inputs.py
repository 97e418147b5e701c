"""The one rule for whether a run's inputs were edited. A study never mixes results from before and after an edit.

Nothing shows what a script read, and a needless rerun costs less than a wrong result. So every file that was sent
counts, except for logs, documents and code that nothing mentions.
"""

import asyncio
import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from agent.core.catalog import SETTINGS_SUFFIXES, SUFFIXES, Script
from agent.core.errors import LabError, UsageError
from agent.core.files import file_digest, list_files
from agent.core.replies import EMPTY_FOLDER
from agent.core.run import Data, Run
from agent.core.spec import RunSpec
from agent.core.store import RunStore
from agent.notes.changes import changed_since, is_same_file
from agent.runs.context import Context
from agent.runs.prepare import Program, find_script, gather_files
from agent.runs.upload import datasets
from agent.runs.upload.bundle import NOTHING, Bundle
from agent.runs.upload.datasets import digest_of

MAX_TEXT_BYTES = 2**20
_NOT_IN_AN_ID = ("data", "metrics", "profile", "packages", "install", "no_send")
_DECLARES_PACKAGES = re.compile(r"(requirements|constraints).*\.txt|setup\.py")
_LOGS = (".log", ".out", ".err")
_DOCUMENTS = (".txt", ".json", ".md", ".rst", ".ipynb", ".html", ".pdf", ".png")  # `sweep --json > out.json`, too.
_NAMING = re.compile(r"""import[ \t]*\([^)]*|^[ \t]*(?:from|import)[ \t].*|"[^"\n]*"|'[^'\n]*'""", re.MULTILINE)
_NAME = re.compile(r"[\w.+-]++(?!/\w)")  # Of a path, the last part: conf/a.yaml says nothing of the rest of conf.

Edits = dict[str, list[str]]  # By a trial's key, the files, data folders and options that have changed.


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
            typed_by_user = not (self._context.policy.is_model or script.by_model)
            self._listed[script.path] = await gather_files(self._context, script, data, spec, typed_by_user), data
        bundle, data = self._listed[script.path]
        names = await asyncio.to_thread(edited_files, run, script, bundle, self._context.store)
        # The other options are part of a study's id, or are stored in another form than they were typed in.
        today = spec.model_copy(update={"data": [one.origin for one in data]})
        differing = RunSpec.from_run(run).diff(today)
        names += [RunSpec.options()[name].flag for name in _NOT_IN_AN_ID if name in differing]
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
    found |= {name for name in files if _DECLARES_PACKAGES.fullmatch(Path(name).name)}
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
