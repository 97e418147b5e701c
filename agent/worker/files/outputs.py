"""Which files a run wrote: in and beside its working directory, and wherever the profile's `collect` points."""

from __future__ import annotations

import contextlib
import fnmatch
import functools
import glob
import math
import os
import re
import shutil
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from agent.worker.folder import UNSURE, RunFolder
from agent.worker.masker import Masker
from agent.worker.protocol import Call, expand
from agent.worker.run import crashes
from agent.worker.secrets import as_printed, holds

Stamps = dict[str, list[int]]
_HALF_WRITTEN = re.compile(r"([0-9a-f]{8}|reserve-\d+|scratch-\w+)\.part")
MAX_SEARCHED_BYTES = 16 * 2**20  # For secrets, in one output.


def data_root(workdir: str) -> Path:
    return Path(workdir, "data")


def stamp(path: Path) -> list[int]:
    status = path.lstat()
    return [status.st_mtime_ns, status.st_size]


def walk(root: Path, skip: Collection[str] = ()) -> Iterator[tuple[str, Path]]:
    """Everything under `root` but folders, by relative name, shallow first. No link is followed."""
    for parent, folders, files in os.walk(root):
        folder = Path(parent)
        here, prefix = (skip, "") if folder == root else ((), f"{folder.relative_to(root).as_posix()}/")
        folders[:] = sorted(name for name in folders if name not in ("__pycache__", *here))
        files = [name for name in files if name not in here]
        links = [name for name in folders if os.path.islink(os.path.join(parent, name))]
        for name in sorted(files + links):
            yield prefix + name, folder / name


def _changed(files: Iterable[tuple[str, Path]], before: Stamps) -> dict[str, Path]:
    changed = {}
    for name, path in files:
        with contextlib.suppress(FileNotFoundError):  # The run may still be going.
            if before.get(name) != stamp(path):
                changed[name] = path
    return changed


def outside(folder: RunFolder) -> dict[str, Path]:
    """The files that were written as ../NAME."""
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
    """The links among the run's files, by their paths in its folder. One that stays inside is made relative."""
    found = {}
    for path in (path for path in files.values() if path.is_symlink()):
        target = os.readlink(path)
        for top in (folder.top, folder.top.resolve()):
            if Path(target).is_relative_to(top):
                target = os.path.relpath(folder.top / Path(target).relative_to(top), path.parent)
        found[_decoded(os.fsencode(path.relative_to(folder.top)))] = _decoded(os.fsencode(target))
    return found


def readable(files: dict[str, Path]) -> dict[str, Path]:
    """By the names that they get at home, where one in GBK is decoded and must not replace another."""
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


def hide_names(folder: RunFolder, secrets: Collection[str]) -> None:
    """Take secrets out of the outputs' names, since the client that finishes the run may not know them."""
    masker = Masker(secrets)
    for path in written(folder).values() if secrets else ():
        name = os.fsencode(path.relative_to(folder.top))
        hidden = os.fsdecode(masker.whole(name))
        if os.fsencode(hidden) != name:
            while os.path.lexists(folder.top / hidden):
                hidden = hidden.replace("***", "****", 1)
            os.renames(path, folder.top / hidden)


def holding_secrets(folder: RunFolder, secrets: Collection[str]) -> list[str]:
    """The outputs, such as a saved configuration, that hold one of these. Later clients may not know the values."""
    known, names = as_printed(secrets), []
    for name, path in readable(written(folder)).items() if known else ():
        with contextlib.suppress(OSError):
            if path.is_file() and not path.is_symlink() and path.stat().st_size <= MAX_SEARCHED_BYTES:
                names += [name] * holds(path.read_bytes(), known)
    return names


def end_of_log(call: Call, workdir: str, run_id: str, most_bytes: int) -> None:
    """For a log that is too long to be fetched whole."""
    path = RunFolder.of(workdir, run_id).path / "log.txt"
    with contextlib.suppress(FileNotFoundError), path.open("rb") as log:
        log.seek(max(os.fstat(log.fileno()).st_size - most_bytes, 0))
        call.emit("end", log.read(most_bytes))


def is_named(pattern: str, name: str) -> bool:
    """By its whole name, its last part, or any folder that holds it."""
    pattern, path = pattern.removeprefix("./").rstrip("/"), Path(name)
    forms = {name, path.name, *map(str, path.parents)}
    return pattern in forms or any(
        fnmatch.fnmatchcase(form, glob) for form in forms for glob in (pattern, pattern.replace("**/", ""))
    )


def matching(patterns: Sequence[str]) -> Stamps:
    """Stamps of the files that match. A relative pattern starts in the home folder, and a folder means all in it."""
    stamps = {}
    for pattern in patterns:
        is_folder = pattern.endswith("/") or (pattern and os.path.isdir(os.path.join(expand("~"), expand(pattern))))
        whole = os.path.join(glob.escape(expand("~")), expand(pattern), *["**"] * bool(is_folder))
        for name in glob.iglob(whole, recursive=True):
            with contextlib.suppress(OSError):
                if os.path.isfile(name) and not os.path.islink(name):
                    stamps[os.path.abspath(name)] = stamp(Path(name))
    return stamps


class Neighbours:
    """The other runs in a run's workdir. Each is looked at once, however many files are asked about."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder, self._opened = folder, functools.cache(crashes.written)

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
        """Among runs that overlap, a file is the one's that opened it last. None if a shell may have, unseen."""
        if not (others := self.running_at(modified_ns)):
            return True
        runs, real = (self._folder, *others), os.path.realpath(name)
        latest_ns = modified_ns + 10**9  # A rename comes after the last write.
        opened = [(at, run) for run in runs for at in self._opened(run).get(real, ()) if at <= latest_ns]
        if not opened:
            return None
        at_ns, opener = max(opened, key=lambda pair: pair[0])
        unseen = any(not run.read("spec.json")["only_python"] for run in runs if run is not opener)
        return None if unseen and modified_ns - at_ns > 10**8 else opener is self._folder


def _ended_ns(run: RunFolder) -> float:
    for record in (run.path / "exit.json", run.path / "stopped.json"):
        if record.exists():
            return stamp(record)[0]
    return stamp(run.path / "alive")[0] if run.status()["state"] == "lost" else math.inf


def _changed_elsewhere(folder: RunFolder) -> Stamps:
    """What `collect` matches."""
    spec, before = folder.read("spec.json"), folder.read("before.json")
    if before is None:
        return {}
    found = {name: now for name, now in matching(spec["collect"]).items() if before.get(name) != now}
    return {name: now for name, now in found.items() if not Path(name).is_relative_to(folder.top.parent)}


def uncollected(folder: RunFolder, status: dict[str, Any]) -> dict[str, Path]:
    """What `collect` has not copied: so far, or because it was too large."""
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


def collect(folder: RunFolder, until_ns: float = math.inf) -> list[dict[str, Any]]:
    """Copy what has changed since the run began, since the next run may overwrite it. Returns what was left."""
    left: list[dict[str, Any]] = []
    max_bytes, neighbours = folder.read("spec.json")["max_bytes"], Neighbours(folder)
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
