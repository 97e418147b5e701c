"""Sends the client what it lacks of a run: new log and records, changes of state, and at the end its files."""

from __future__ import annotations

import contextlib
import os
import re
import stat
import time
import zlib
from collections import Counter
from itertools import islice
from pathlib import Path
from typing import Any

from agent.worker.files import outputs
from agent.worker.files.listing import Stamps, is_named, stamp
from agent.worker.folder import (
    BEAT_S,
    ENDED,
    EXCLUDED,
    MAX_LISTED,
    NOT_A_FILE,
    STARTING,
    RunFolder,
    read_end,
    status_of,
)
from agent.worker.locks import Pulse
from agent.worker.protocol import CHUNK_BYTES, Call

TICK_S, FIRST_TICK_S = 0.02, 0.005  # In its first second, a run is short enough for a tick to matter.
MAX_DELETED = 1000
RESULT_WORDS = "(?i)result|metric|summary|score|结果"
DATA_FILE = r"(?i)predictions?|submission|vocab|tokeni[sz]er|(special|added)_tokens|^samples_|\.index\.json$"
APPENDED_SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".log", ".txt", ".md", ".out")
_EVENTS = r"tfevents[^/]*$|\.wandb$"
_RESULTS = r"(?i)\.(jsonl?|ndjson|[ct]sv)$|(hparams|config|args|overrides)\.yaml$|(^|/)training\.log$"
LARGEST_RESULT_BYTES, LARGEST_LIVE_JSON_BYTES = 64 * 2**20, 32 * 2**20
FINGERPRINT_BYTES = 2**15
SLOW_TICK_S = 0.25  # A cluster's file system is everyone's, and a queue may hold hundreds of runs.


def sync(
    call: Call,
    workdir: str,
    run_id: str,
    offsets: dict[str, int],
    have: Stamps,
    follow: bool,
    max_bytes: int,
    max_files: int,
) -> dict[str, Any]:
    """Return the run's status: at once, or with `follow` when it has ended."""
    folder, told, began = RunFolder.of(workdir, run_id), None, time.monotonic()
    sender = _Sender(call, folder, have, max_bytes, max_files)
    while True:
        # Read before the streams, so that a run which has ended has no bytes still to come.
        status = status_of(folder)
        if status != told:
            call.emit("status", status=status)
            told = status
        if follow:
            sender.beat()
        for name in offsets:
            offsets[name] = sender.tail(folder.path, name, offsets[name])
        if status["state"] in ENDED:
            return _send_files(folder, status, sender, have)
        waits = status["state"] == "queued" and status.get("reason") != STARTING
        tick_s = TICK_S if time.monotonic() - began > 1 else FIRST_TICK_S
        pause_s = SLOW_TICK_S if folder.is_job or waits else tick_s
        if not follow or status["state"] not in ("queued", "running") or call.stopped.wait(pause_s):
            return status


def _send_files(folder: RunFolder, status: dict[str, Any], sender: _Sender, have: Stamps) -> dict[str, Any]:
    """Send the files of a run that has ended, and return its status with a list of those that stay."""
    if "ended_at" not in status and (folder.path / "before.json").exists():  # No supervisor saw it end.
        died_ns = stamp(folder.path / ("exit.json" if folder.is_job else "alive"))[0]
        status["left_on_host"] = outputs.copy_changed(folder, died_ns + 2e9 * BEAT_S)
    files = outputs.readable(outputs.written(folder))
    deleted = _deleted(folder, have.keys() - files.keys() - outputs.uncollected(folder, status).keys())
    left = status.get("left_on_host", []) + sender.files(files, _excluded(folder))
    return status | {
        "left_on_host": _listed(left),
        "left_count": len(left),
        "outside": sorted({name.partition("/")[0] for name in outputs.outside(folder)})[:MAX_LISTED],
        "deleted": deleted,
        "appended": _appended(folder, files),
        "links": dict(islice(outputs.links(folder, files).items(), MAX_DELETED)),
    }


def fingerprint(path: Path, size: int) -> int:
    """Return a checksum of both ends of a file's first `size` bytes, which tells an addition from a rewrite."""
    with path.open("rb") as file:
        start = file.read(min(size, FINGERPRINT_BYTES))
        file.seek(max(size - FINGERPRINT_BYTES, 0))
        return zlib.crc32(start + file.read(min(size, FINGERPRINT_BYTES)))


def fingerprints(stamps: Stamps) -> Stamps:
    """Return the size and fingerprint of each of these files that a run may add rows to."""
    found = {}
    for name in islice((name for name in stamps if name.lower().endswith(APPENDED_SUFFIXES)), MAX_DELETED):
        with contextlib.suppress(OSError):
            found[name] = [stamps[name][1], fingerprint(Path(name), stamps[name][1])]
    return found


def _appended(folder: RunFolder, files: dict[str, Path]) -> dict[str, int]:
    """Return the earlier size of each collected file that the run only added to."""
    before, found = folder.read("fingerprints.json") or {}, {}
    for name, path in files.items() if before else ():
        if path.is_relative_to(folder.collected):
            size, checksum = before.get(f"/{path.relative_to(folder.collected)}", (0, 0))
            if 0 < size < path.stat().st_size and fingerprint(path, size) == checksum:
                found[name] = size
    return found


def grown(call: Call, workdir: str, run_id: str, have: Stamps, max_bytes: int, max_files: int) -> None:
    """Send what a running script's result files have gained. `have` has the size and fingerprint of each copy."""
    folder = RunFolder.of(workdir, run_id)
    if not folder.find_order() or (folder.path / "exit.json").exists():  # Then `sync` sends the files.
        return
    files = outputs.readable({**outputs.uncollected(folder, {"state": "running"}), **outputs.written(folder)})
    found, states = [], set()
    for name, path in files.items():
        if re.search(f"{_RESULTS}|{_EVENTS}", name) and not re.search(DATA_FILE, path.name):
            with contextlib.suppress(OSError):
                found.append((path.lstat(), name, path))
    for status, name, path in sorted(found, key=lambda file: -file[0].st_mtime_ns):
        is_large = name.endswith(".json") and status.st_size > LARGEST_LIVE_JSON_BYTES
        if not stat.S_ISREG(status.st_mode) or is_large or _pattern(name) in states:
            continue
        if path.name == "trainer_state.json":  # The newest has the whole history.
            states.add(_pattern(name))
        max_files -= name not in have
        with contextlib.suppress(OSError):
            size, checksum = have.get(name, (0, 0))
            offset = size if size <= status.st_size and fingerprint(path, size) == checksum else 0
            with path.open("rb") as file:
                file.seek(offset)
                while name in have or max_files >= 0:
                    chunk = file.read(min(CHUNK_BYTES, status.st_size - offset, max_bytes))
                    if not chunk or call.stopped.is_set():
                        break
                    call.emit("grown", chunk, name=name, offset=offset)
                    offset, max_bytes = offset + len(chunk), max_bytes - len(chunk)


def end_of_log(call: Call, workdir: str, run_id: str, most_bytes: int) -> None:
    """Send the end of a log that is too long to be fetched whole."""
    with contextlib.suppress(FileNotFoundError):
        call.emit("end", read_end(RunFolder.of(workdir, run_id).path / "log.txt", most_bytes))


def fetch(
    call: Call, workdir: str, run_id: str, pattern: str | None, have: Stamps, max_bytes: int, max_files: int
) -> dict[str, Any]:
    """Send the files that match, or else all but those that the run excludes, whether or not it has ended."""
    folder = RunFolder.of(workdir, run_id)
    status = status_of(folder)
    files = outputs.readable({**outputs.uncollected(folder, status), **outputs.written(folder)})
    wanted = {name: path for name, path in files.items() if is_named(pattern or "*", name) or pattern == str(path)}
    sender = _Sender(call, folder, have, max_bytes, max_files)
    left = _listed(sender.files(wanted, [] if pattern else _excluded(folder)))
    # With no room for any, it only lists those that the client still lacks.
    remaining = _Sender(call, folder, have, 0, 0).files(files, _excluded(folder))
    return {
        "absent": status["state"] == "absent",
        "examples": [] if wanted else list(files)[:20],
        "changing": sender.changing,
        "left": left,
        "remaining": _listed(remaining),
        "remaining_count": len(remaining),
    }


def _excluded(folder: RunFolder) -> list[str]:
    """A pattern may also start in the script's working directory."""
    order = folder.find_order()
    return [os.path.join(top, glob) for glob in order["exclude"] for top in ("", order["cwd"])] if order else []


def _deleted(folder: RunFolder, only_on_client: set[str]) -> list[str]:
    """Return what the run removed, of the files that were fetched while it ran and those that it was resumed with."""
    carried = {name: folder.top / name for name in folder.read("carried.json") or ()}
    gone = {
        name.removeprefix("source/") for name, path in outputs.readable(carried).items() if not os.path.lexists(path)
    }
    return sorted(only_on_client | gone)[:MAX_DELETED]


def _listed(left: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Shorten the list. Links go last, or they could crowd out the files that would be lost with the host."""
    return sorted(left, key=lambda file: (file["reason"] == NOT_A_FILE, file["reason"] == EXCLUDED))[:MAX_LISTED]


def _pattern(name: str) -> str:
    return re.sub(r"[0-9a-f-]*\d[0-9a-f-]*", "0", name)


def _rank(name: str, size: int, alike: Counter[str]) -> tuple[int, ...]:
    """Files that can give findings come first, those with few like them before the rest. Then the small ones."""
    if (re.search(_RESULTS, name) and size <= LARGEST_RESULT_BYTES) or re.search(_EVENTS, name):
        return 0, alike[_pattern(name)], not re.search(RESULT_WORDS, name), name.count("/"), size
    return 1, size


class _Sender:
    """Sends files within limits. `have` holds the stamps of the client's files, and gains those that are sent."""

    def __init__(self, call: Call, folder: RunFolder, have: Stamps, max_bytes: int, max_files: int):
        self._call, self._have, self._bytes_left, self._files_left = call, have, max_bytes, max_files
        has_hooks = folder.find_order() and folder.order["hooks"]
        self._pulses = [Pulse(folder.path / "followed"), Pulse.of_host(folder.workdir)] if has_hooks else []
        self.changing: list[str] = []

    def beat(self) -> None:
        for pulse in self._pulses:
            pulse.beat()

    def tail(self, root: Path, name: str, offset: int) -> int:
        path = root / name
        size = path.stat().st_size if path.exists() else 0
        if offset < size:
            with path.open("rb") as file:
                file.seek(offset)
                while offset < size and not self._call.stopped.is_set() and (chunk := file.read(CHUNK_BYTES)):
                    self.beat()
                    self._call.emit("stream", chunk, name=name, offset=offset)
                    offset += len(chunk)
        return offset

    def files(self, paths: dict[str, Path], excluded: list[str]) -> list[dict[str, Any]]:
        """Send the files that fit in the limits, and return the others."""
        files, left = [], []
        for name, path in paths.items():
            with contextlib.suppress(FileNotFoundError):
                files.append((path.lstat(), name, path))
        alike = Counter(map(_pattern, paths))
        for status, name, path in sorted(files, key=lambda file: _rank(file[1], file[0].st_size, alike)):
            # By date too: a checkpoint that was fetched in mid-run is rewritten at the same size.
            is_fetched = self._have.get(name) == [status.st_mtime_ns // 1000, status.st_size]
            if not stat.S_ISREG(status.st_mode):
                reason = NOT_A_FILE
            elif not is_fetched and any(is_named(pattern, name) for pattern in excluded):
                reason = EXCLUDED
            elif not is_fetched and (status.st_size > self._bytes_left or self._files_left <= 0):
                reason = "over the fetch limit"
            elif not os.access(path, os.R_OK):
                reason = "not readable"
            else:
                self._bytes_left, self._files_left = self._bytes_left - status.st_size, self._files_left - 1
                with contextlib.suppress(FileNotFoundError):
                    if not is_fetched:
                        self._file(name, path, status)
                continue
            left.append({"path": str(path), "bytes": status.st_size, "reason": reason})
        return left

    def _file(self, name: str, path: Path, status: os.stat_result) -> None:
        size, modified_us = status.st_size, status.st_mtime_ns // 1000
        with path.open("rb") as file:
            for offset in range(0, max(size, 1), CHUNK_BYTES):
                if self._call.stopped.is_set():
                    return
                self.beat()
                chunk, ends = file.read(min(CHUNK_BYTES, size - offset)), offset + CHUNK_BYTES >= size
                self._call.emit("file", chunk, name=name, first=offset == 0, last=ends, modified_us=modified_us)
            if os.fstat(file.fileno()).st_mtime_ns != status.st_mtime_ns:
                self.changing.append(name)
        self._have[name] = [modified_us, size]
