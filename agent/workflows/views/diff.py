"""What differs between two stored runs: code, configuration, settings, packages and machine; then their findings."""

import difflib
import json
import shlex
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from agent.core.catalog import SETTINGS_SUFFIXES, SUFFIXES
from agent.core.errors import UsageError
from agent.core.files import file_digest, list_files
from agent.core.messages import message
from agent.core.packages import changed_packages, read_packages
from agent.core.placeholders import line_without_secrets, without_secrets
from agent.core.replies import EMPTY_FOLDER
from agent.core.run import Finding, Remark, Run
from agent.core.secrets import masked
from agent.core.store import RunStore
from agent.notes.render import figure, spread
from agent.results.findings import direction
from agent.results.model import converted
from agent.workflows.views.files import MAX_TEXT_BYTES, inside, safe_text, secrets_of
from agent.workflows.views.rows import Rows

MAX_PATCHES, MAX_LINES, MAX_PATCH_LINES = 200, 20_000, 2000
Kind = Literal["code", "config", "other"]
_KINDS: dict[str, Kind] = dict.fromkeys([*SUFFIXES, ".c", ".cc", ".cpp", ".h", ".hpp", ".cuh", ".pyx"], "code")
_KINDS |= dict.fromkeys([*SETTINGS_SUFFIXES, ".json"], "config")


@dataclass(frozen=True)
class Change:
    what: str
    a: Any
    b: Any


@dataclass(frozen=True)
class FileChange:
    path: str
    kind: Kind
    status: Literal["changed", "added", "removed"]
    patch: str | None  # None for a file that is binary, too large or private.
    truncated: bool = False


@dataclass(frozen=True)
class FindingChange:
    key: str
    unit: str
    a: float | None
    b: float | None  # In A's unit.
    ratio: float | None
    better: str | None
    basis: str
    shown: list[str]  # Both values as people read them, with any quartiles.


@dataclass(frozen=True)
class Diff:
    a: dict[str, Any]
    b: dict[str, Any]
    files: list[FileChange]
    arguments: list[Change]
    settings: list[Change]
    packages: list[Change]
    machine: list[Change]
    findings: list[FindingChange]
    warnings: list[dict[str, Any]]


def diff(store: RunStore, rows: Rows, first: str, second: str) -> Diff:
    """This asks no host, and blocks."""
    a, b = runs = store.find(first), store.find(second)
    folders = [store.folder(run.id) for run in runs]
    secrets = secrets_of(store.workspace, a) + secrets_of(store.workspace, b)
    warnings, packages = [], list(map(read_packages, folders))
    has_source = [(folder / "source").is_dir() for folder in folders]
    for side, run, is_there, versions in zip("AB", runs, has_source, packages, strict=True):
        warnings += [] if run.has_results else [message("diff.no_findings", side=side)]
        warnings += [] if is_there else [message("diff.no_source", side=side)]
        warnings += [message("diff.no_packages", side=side)] if any(packages) and not versions else []
        warnings += [message("diff.disturbed", side=side)] if run.disturbed else []

    def changes(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> list[Change]:
        pairs = {what: [ours.get(what), theirs.get(what)] for what in {**ours, **theirs}}
        return [Change(*masked([what, x, y], secrets)) for what, (x, y) in pairs.items() if x != y]

    return Diff(
        a=_side(a),
        b=_side(b),
        files=list(_files(store, a, b, secrets)) if all(has_source) else [],
        arguments=changes(_arguments(a), _arguments(b)),
        settings=changes(*(row.settings for row in rows.each([a.id, b.id]))),
        packages=[Change(name, *versions) for name, versions in changed_packages(*packages).items()],
        machine=changes(_machine(a), _machine(b)),
        findings=list(_findings(a, b)),
        warnings=[Remark.of(warning).model_dump() for warning in warnings],
    )


def _side(run: Run) -> dict[str, Any]:
    shown = {"id", "experiment", "state", "host", "device", "created_at", "wall_s", "cost"}
    return run.model_dump(mode="json", include=shown) | {"has_results": run.has_results}


def _arguments(run: Run) -> dict[str, Any]:
    return {
        "program": run.source.origin,
        "command": run.source.command and line_without_secrets(run.source.command),
        "arguments": shlex.join(without_secrets(run.arguments)) or None,
        "setup": run.setup and line_without_secrets(run.setup),
        "with": " ".join(run.packages) or None,
        "cwd": run.source.cwd or None,
        "git_commit": run.source.git_commit and run.source.git_commit[:12],
        **{f"data.{data.name}": (data.digest or "")[:12] or data.path for data in run.data},
        **run.model_dump(include={"torchrun", "profile", "resumed_from"}),
    }


def _machine(run: Run) -> dict[str, Any]:
    facts = {name: value for name, value in run.environment.items() if name != "gpu_uuids"}
    return {"device": run.device.name, "host": run.host, **facts}


def _findings(a: Run, b: Run) -> Iterator[FindingChange]:
    ours, theirs = ({one.key: one for one in run.findings} if run.has_results else {} for run in (a, b))
    for key in ours | theirs:
        x, y, first = ours.get(key), theirs.get(key), ours.get(key) or theirs[key]
        value = converted(y.value, y.unit, first.unit) if y else None
        is_alike = y is not None and (y.unit == first.unit or converted(1, y.unit, first.unit) != 1)
        ratio = value / x.value if x and value is not None and is_alike and x.value > 0 and value >= 0 else None
        yield FindingChange(
            key, first.unit, x.value if x else None, value, ratio, direction(first), first.basis, [_shown(x), _shown(y)]
        )


def _shown(finding: Finding | None) -> str:
    if finding is None:
        return "–"
    return f"{figure(finding)} ({spread(finding)})" if spread(finding) else figure(finding)


def _sent(store: RunStore, run: Run) -> dict[str, Path]:
    folder = store.folder(run.id)
    files = dict(list_files(folder / "source"))
    if run.source.command is not None:  # It is compared as an argument.
        files.pop(run.source.script, None)
    return {name: path for name, path in files.items() if path.name != EMPTY_FOLDER and not path.is_symlink()}


def _files(store: RunStore, a: Run, b: Run, secrets: list[str]) -> Iterator[FileChange]:
    ours, theirs = _sent(store, a), _sent(store, b)
    if a.source.uses_kit and b.source.uses_kit:
        kits = [dict(list_files(store.folder(run.id) / "kit")) for run in (a, b)]
        for files, kit in zip((ours, theirs), kits, strict=True):
            files |= {name: kit[name] for name in kits[0].keys() & kits[1].keys()}
    pairs: dict[tuple[str, str], tuple[Path | None, Path | None]] = {}
    scripts = a.source.script, b.source.script
    if scripts[0] != scripts[1] and scripts[0] in ours and scripts[1] in theirs:  # As with old.py and new.py.
        pairs[scripts] = ours[scripts[0]], theirs[scripts[1]]
    kinds = {name: _KINDS.get(Path(name).suffix, "other") for name in ours | theirs}
    for name in sorted(kinds, key=lambda name: (name not in scripts, kinds[name], name)):
        if not (scripts in pairs and name in scripts):
            pairs[name, name] = ours.get(name), theirs.get(name)
    count = 0
    for names, (x, y) in pairs.items():
        if x and y and _is_same(x, y):
            continue
        count += 1
        lines = _patch(store, names, (x, y), secrets) if count <= MAX_PATCHES else None
        yield FileChange(
            masked(" → ".join(dict.fromkeys(names)), secrets),
            kinds[names[1]],
            "changed" if x and y else "removed" if x else "added",
            None if lines is None else "".join(f"{line}\n" for line in lines[:MAX_PATCH_LINES]),
            len(lines or ()) > MAX_PATCH_LINES,
        )


def _is_same(a: Path, b: Path) -> bool:
    if max(a.stat().st_size, b.stat().st_size) > MAX_TEXT_BYTES:
        return file_digest(a) == file_digest(b)
    return _content(a) == _content(b)


def _content(path: Path) -> bytes:
    """Other line endings, or none at the end, are no change, and nor are a Jupyter notebook's outputs."""
    data = path.read_bytes()
    if path.suffix == ".ipynb":
        with suppress(ValueError, KeyError, TypeError, RecursionError):
            return "\n# %%\n".join("".join(cell["source"]) for cell in json.loads(data)["cells"]).encode()
    return data.replace(b"\r\n", b"\n").removesuffix(b"\n")


def _patch(
    store: RunStore, names: tuple[str, str], paths: tuple[Path | None, Path | None], secrets: list[str]
) -> list[str] | None:
    sides = []
    for path in paths:
        try:
            if path and inside(store.workspace, path).stat().st_size > MAX_TEXT_BYTES:
                return None
        except UsageError:
            return None
        text = safe_text(_content(path), path.name, secrets) if path else ""
        if text is None or text.count("\n") > MAX_LINES:
            return None
        sides.append(text.splitlines())
    old, new = (f"{side}/{name}" if path else "/dev/null" for side, name, path in zip("ab", names, paths, strict=True))
    return list(difflib.unified_diff(sides[0], sides[1], old, new, lineterm="")) or None
