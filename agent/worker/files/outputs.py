"""Finds and names the files that a run wrote, in its folder or where the profile's `collect` points."""

from __future__ import annotations

import contextlib
import functools
import glob
import math
import os
import re
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from agent.worker.files.listing import Stamps, stamp, walk
from agent.worker.folder import UNSURE, RunFolder
from agent.worker.protocol import expand

_HALF_WRITTEN = re.compile(r"([0-9a-f]{8}|reserve-\d+|scratch-\w+)\.part")


def _changed(files: Iterable[tuple[str, Path]], before: Stamps) -> dict[str, Path]:
    changed = {}
    for name, path in files:
        with contextlib.suppress(FileNotFoundError):  # The run may still be running.
            if before.get(name) != stamp(path):
                changed[name] = path
    return changed


def outside(folder: RunFolder) -> dict[str, Path]:
    """Return the files that were written as ../NAME."""
    files = walk(folder.top, skip={"source", *folder.own_names})
    files = (file for file in files if not (folder.is_flat and _HALF_WRITTEN.match(file[0])))
    return _changed(files, folder.read("outside.json") or {})


def written(folder: RunFolder) -> dict[str, Path]:
    pushed = folder.read("pushed.json") or {}
    files = _changed(walk(folder.source), pushed)
    for name, path in outside(folder).items():
        files[f"parent/{name}" if name in files else name] = path
    for name, path in walk(folder.collected):
        files[f"collected/{name}" if path.name in files else path.name] = path
    return files | {f"{UNSURE}/{name}": path for name, path in walk(folder.path / UNSURE)}


def links(folder: RunFolder, files: dict[str, Path]) -> dict[str, str]:
    """Return the links among the run's files, by their paths in its folder. One that stays inside is made relative."""
    found = {}
    for path in (path for path in files.values() if path.is_symlink()):
        target = os.readlink(path)
        for top in (folder.top, folder.top.resolve()):
            if Path(target).is_relative_to(top):
                target = os.path.relpath(folder.top / Path(target).relative_to(top), path.parent)
        found[_decoded(os.fsencode(path.relative_to(folder.top)))] = _decoded(os.fsencode(target))
    return found


def readable(files: dict[str, Path]) -> dict[str, Path]:
    """Return the files by their names on the client. A name in GBK is decoded, and never replaces another."""
    named = {name: path for name, path in files.items() if name.encode(errors="replace").decode() == name}
    for name in sorted(files.keys() - named.keys()):
        text = "/".join(map(_decoded, os.fsencode(name).split(b"/")))
        while text in named:
            text = f"gbk/{text}"
        named[text] = files[name]
    return named


def _decoded(name: bytes) -> str:
    try:
        return name.decode()
    except UnicodeDecodeError:
        return name.decode("gbk", "backslashreplace")


def matching(patterns: Sequence[str]) -> Stamps:
    """Stamp the files that match. A relative pattern starts in the home folder, and a folder means all in it."""
    stamps = {}
    for pattern in patterns:
        is_folder = pattern.endswith("/") or (pattern and os.path.isdir(os.path.join(expand("~"), expand(pattern))))
        whole = os.path.join(glob.escape(expand("~")), expand(pattern))
        for name in glob.iglob(os.path.join(whole, "**") if is_folder else whole, recursive=True):
            with contextlib.suppress(OSError):
                if os.path.isfile(name) and not os.path.islink(name):
                    stamps[os.path.abspath(name)] = stamp(Path(name))
    return stamps


class Neighbours:
    """The other runs in a run's workdir. Each is looked at once, however many files are asked about."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder, self._opened = folder, functools.cache(_opened_files)

    @functools.cached_property
    def _spans(self) -> list[tuple[RunFolder, int, float]]:
        spans = []
        for run in RunFolder.all_in(self._folder.workdir):
            with contextlib.suppress(OSError):
                if run.top != self._folder.top:
                    spans.append((run, stamp(run.path / "before.json")[0], _ended_ns(run)))
        return spans

    def running_at(self, moment_ns: int) -> list[RunFolder]:
        return [run for run, began_ns, ended_ns in self._spans if began_ns <= moment_ns <= ended_ns]

    def is_own(self, name: str, modified_ns: int) -> bool | None:
        """Whether this run, of those that overlap, opened the file last. None if a shell may have, unseen."""
        if not (others := self.running_at(modified_ns)):
            return True
        runs, real = (self._folder, *others), os.path.realpath(name)
        latest_ns = modified_ns + 10**9  # A rename comes after the last write.
        opened = [(at, run) for run in runs for at in self._opened(run).get(real, ()) if at <= latest_ns]
        if not opened:
            return None
        at_ns, opener = max(opened, key=lambda pair: pair[0])
        unseen = any(not run.order["only_python"] for run in runs if run is not opener)
        return None if unseen and modified_ns - at_ns > 10**8 else opener is self._folder


def _opened_files(folder: RunFolder) -> dict[str, list[int]]:
    """Return when the run's Python processes opened each file outside its folder for writing."""
    times: dict[str, list[int]] = {}
    for path in folder.path.glob("witness/*/[0-9]*[0-9]"):
        with contextlib.suppress(OSError):
            for name, at_ns in re.findall(r"^wrote\t\d+\t(.*)\t(\d+)$", path.read_text(errors="replace"), re.MULTILINE):
                times.setdefault(name, []).append(int(at_ns))
    return times


def _ended_ns(run: RunFolder) -> float:
    for record in (run.path / "exit.json", run.path / "stopped.json"):
        if record.exists():
            return stamp(record)[0]
    return stamp(run.path / "alive")[0] if run.direct_status()["state"] == "lost" else math.inf


def _changed_elsewhere(folder: RunFolder) -> Stamps:
    """Return the files that `collect` matches and that have changed since the run began."""
    before = folder.read("before.json")
    if before is None:
        return {}
    found = {name: now for name, now in matching(folder.order["collect"]).items() if before.get(name) != now}
    return {name: now for name, now in found.items() if not Path(name).is_relative_to(folder.top.parent)}


def uncollected(folder: RunFolder, status: dict[str, Any]) -> dict[str, Path]:
    """Return what `collect` has not copied: so far, or because it was too large."""
    if "ended_at" in status:
        names = [left["path"] for left in status.get("left_on_host", ())]
    else:
        changed = _changed_elsewhere(folder) if status["state"] == "running" else {}
        neighbours = Neighbours(folder)
        names = [name for name, (modified, _) in changed.items() if neighbours.is_own(name, modified)]
    taken = written(folder) if names else {}
    files: dict[str, Path] = {}
    for path in map(Path, sorted(names)):
        files[f"collected{path}" if path.name in taken or path.name in files else path.name] = path
    return files


def copy_changed(folder: RunFolder, until_ns: float = math.inf) -> list[dict[str, Any]]:
    """Copy what has changed since the run began, since the next run may overwrite it. Returns what was left."""
    left: list[dict[str, Any]] = []
    max_bytes, neighbours = folder.order["max_bytes"], Neighbours(folder)
    for name, (modified, size) in _changed_elsewhere(folder).items():
        if modified > until_ns or (is_own := neighbours.is_own(name, modified)) is False:
            continue
        copy = (folder.collected if is_own else folder.path / UNSURE) / name.lstrip("/")
        try:
            if size > max_bytes:
                raise OSError(0, "over the fetch limit")
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(name, copy)
            max_bytes -= size
        except OSError as error:
            copy.unlink(missing_ok=True)
            left.append({"path": name, "bytes": size, "reason": error.strerror})
    return left
