"""Finds which of the files that a run used have changed."""

import re
from collections.abc import Iterator
from pathlib import Path

import gpuexp
from agent.core import catalog
from agent.core.errors import UsageError
from agent.core.files import list_files
from agent.core.run import Run
from agent.core.store import RunStore
from agent.core.workspace import Workspace

_IMPORT = re.compile(
    r"^[ \t]*(?:from[ \t]+\S+[ \t]+import[ \t]*\([^)]*|(?:from|import)[ \t].*)|-m[ \t]+\S+", re.MULTILINE
)


def changed_since(run: Run, workspace: Workspace) -> list[str]:
    folder = RunStore(workspace).folder(run.id)
    try:
        script = _script_today(run, workspace)
    except UsageError:  # It is gone, or no longer parses.
        return [run.source.script]
    root = script.parent if run.source.root is None and script else workspace.root / (run.source.root or "")
    stored, kit = _stored(folder), Path(gpuexp.__file__).parent

    def today(name: str) -> Path:
        return kit / stored[name].name if stored[name].is_relative_to(folder / "kit") else root / name

    used = (name for name in _used(run, stored) if script or name != run.source.script)
    return [name for name in used if not _is_same(stored[name], today(name))]


def changed_between(earlier: Run, run: Run, store: RunStore) -> list[str]:
    """Return the files that `run` used, besides its script, that differ from those of `earlier`."""
    then, now = (_stored(store.folder(one.id)) for one in (earlier, run))
    used = (name for name in _used(run, now) if name != run.source.script and name in then)
    return [name for name in used if not _is_same(then[name], now[name])]


def _stored(folder: Path) -> dict[str, Path]:
    """Return a run's stored source files, by the names that a script would use for them."""
    # Without __init__.py, only the building blocks that a script imports by name count, and not all of the harness.
    kit = {f"gpuexp/{name}": path for name, path in list_files(folder / "kit/gpuexp") if name != "__init__.py"}
    return dict(list_files(folder / "source")) | kit


def _script_today(run: Run, workspace: Workspace) -> Path | None:
    """Return where the script is now; or None for a command, which has no file."""
    if run.source.command is not None:
        return None
    path = workspace.root / run.source.origin
    if path.is_file() or catalog.is_path(run.source.origin):
        return path
    return catalog.find(workspace, run.source.origin).path


def _used(run: Run, stored: dict[str, Path]) -> Iterator[str]:
    """Yield the script and, recursively, the files that it imports or names. Other uploaded files do not count."""
    pending = [run.source.script] if run.source.script in stored else []
    rest = stored.keys() - {run.source.script}
    while pending:
        yield (name := pending.pop(0))
        if name != run.source.script and Path(name).suffix not in catalog.SUFFIXES:
            continue
        text = stored[name].read_text("utf-8", errors="replace")
        imported = set(re.findall(r"\w+", " ".join(_IMPORT.findall(text))))
        named = set(re.findall(r"[\w.+-]+", " ".join([text, *run.arguments, run.setup or ""])))
        imported |= {"gpuexp"} if name.startswith("gpuexp/") else set()
        found = sorted(other for other in rest if _is_asked_for(Path(other), imported, named))
        pending, rest = pending + found, rest - set(found)


def _is_asked_for(path: Path, imported: set[str], named: set[str]) -> bool:
    if path.parts[0] == "gpuexp":
        return {"gpuexp", path.stem} <= imported
    module = path.parent.name if path.name == "__init__.py" else path.stem
    return path.name in named or (path.suffix == ".py" and module in imported)


def _is_same(stored: Path, today: Path) -> bool:
    """Compare two files, ignoring line endings."""
    return today.is_file() and stored.read_bytes().replace(b"\r\n", b"\n") == today.read_bytes().replace(b"\r\n", b"\n")
