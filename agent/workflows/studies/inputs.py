"""Which of a point's inputs were edited. Points from before and after an edit are never ranked together.

Nothing shows what a script read, and a point that is run again in vain costs less than a wrong winner. So any file
that was sent counts, but for logs, documents and code that nothing mentions.
"""

import asyncio
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path

from agent.core.catalog import SETTINGS_SUFFIXES, SUFFIXES, Script
from agent.core.run import Data, Run
from agent.core.store import RunStore
from agent.core.workspace import Workspace
from agent.notes.changes import changed_since
from agent.runs.prepare import files_of
from agent.runs.upload import links
from agent.runs.upload.bundle import NOTHING
from agent.runs.upload.datasets import digest_of
from agent.worker.blobs import file_digest
from agent.worker.folder import EMPTY_FOLDER
from agent.worker.outputs import walk
from agent.workflows.studies.sweep.record import Sweep

MAX_TEXT_BYTES = 2**20
_LOGS = (".log", ".out", ".err")
_DOCUMENTS = (".txt", ".json", ".md", ".rst", ".ipynb", ".html", ".pdf", ".png")  # `sweep --json > out.json`, too.
_NAMING = re.compile(r"""import[ \t]*\([^)]*|^[ \t]*(?:from|import)[ \t].*|"[^"\n]*"|'[^'\n]*'""", re.MULTILINE)
_NAME = re.compile(r"[\w.+-]++(?!/\w)")  # Of a path, the last part: conf/a.yaml says nothing of the rest of conf.

Edits = dict[str, list[str]]  # By a point's label, the files and data folders that are no longer as it had them.


async def edited_today(sweep: Sweep, script: Script, data: list[str], workspace: Workspace) -> Edits:
    """The points that are done, against what a new one would get. The host is not asked."""
    if not sweep.done:
        return {}
    wanted, store = links.wanted(data, script, workspace), RunStore(workspace)
    bundle = await files_of(workspace, script, None, wanted)
    sent = {
        name.removeprefix("source/") for name, path in bundle.items() if name.startswith("source/") and path != NOTHING
    }
    digests: dict[str, str] = {}

    def edited(run: Run) -> list[str]:
        files = _edited(run, {name: script.folder / name for name in sent | _source(run, store).keys()}, store)
        kit = [name for name in changed_since(run, workspace) if name.startswith("gpuexp/")]
        pairs = zip(run.data, wanted, strict=False)
        return files + kit + [had.name for had, one in pairs if _has_changed(had, one, run, digests)]

    return {point.label: names for point, run in sweep.done if (names := await asyncio.to_thread(edited, run))}


def superseded(sweep: Sweep, store: RunStore) -> Edits:
    """The points that are done, against the newest of them: for an edit while the sweep was going."""
    newest = max((run for _, run in sweep.done), key=lambda run: run.created_at, default=None)
    if newest is None:
        return {}
    edits, later = {}, _source(newest, store)
    for point, run in sweep.done:
        # A file that only one has may have been sent because its own arguments name it.
        edits[point.label] = _edited(
            run, {name: later.get(name, path) for name, path in _source(run, store).items()}, store
        )
        for had, now in zip(run.data, newest.data, strict=False):
            # Each host may have a data set of its own under one name.
            is_one = run.host == newest.host or (store.workspace.root / had.origin.partition(":")[0]).is_dir()
            edits[point.label] += [had.name] * (is_one and had.digest != now.digest)
    return {label: names for label, names in edits.items() if names}


def drop(sweep: Sweep, edits: Edits) -> None:
    for label in edits:
        del sweep.runs[label], sweep.record.runs[label]
    sweep.earlier = [label for label in sweep.earlier if label not in edits]


def _source(run: Run, store: RunStore) -> dict[str, Path]:
    return {name: path for name, path in walk(store.folder(run.id) / "source") if path.name != EMPTY_FOLDER}


def _edited(run: Run, now: Mapping[str, Path], store: RunStore) -> list[str]:
    then, written = _source(run, store), store.folder(run.id) / "files"
    changed = [name for name, path in now.items() if name not in then or not _is_same(then[name], path)]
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


def _is_same(stored: Path, other: Path) -> bool:
    """A checkout with other line endings is no change."""
    return stored == other or (
        other.is_file() and stored.read_bytes().replace(b"\r\n", b"\n") == other.read_bytes().replace(b"\r\n", b"\n")
    )


def _has_changed(had: Data, today: links.Wanted, run: Run, digests: dict[str, str]) -> bool:
    """The data is read only if a file of it has been touched since the run, and then once."""
    if today.folder is None or today.listing is None:
        return False
    stamps = today.listing.values()
    if (had.files, had.bytes) != (len(stamps), sum(stamp[0] for stamp in stamps)):
        return True
    if max(stamp[2] for stamp in stamps) < run.created_at.timestamp() * 1e9:
        return False
    if today.origin not in digests:
        digests[today.origin] = digest_of({name: file_digest(today.folder / name) for name in today.listing})
    return digests[today.origin] != had.digest
