"""Follows a run, and downloads its log, records and files.

Log bytes are written at the offset that they have on the host. So any number of clients can follow one
run, or take over from one that was killed, and no byte is lost or doubled.
"""

import asyncio
import errno
import fcntl
import json
import os
import shutil
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from agent.core import secrets
from agent.core.files import is_named, list_files, write_atomically
from agent.core.replies import (
    ENDED,
    MAX_LISTED,
    OVER_LOG_LIMIT,
    STREAMS,
    Fetched,
    LeftFile,
    ProtocolError,
    Status,
    streams,
)
from agent.core.run import Run
from agent.core.settings import Settings
from agent.core.text import END_BYTES, END_NAME
from agent.hosts.client import HostClient
from agent.results.telemetry import MAX_BYTES as TELEMETRY_BYTES

Call = Callable[[], Awaitable[None]]
SPARE_BYTES, MOST_FILES = 2**28, 100_000
_BAD_NAME = (errno.EEXIST, errno.ENOTDIR, errno.EISDIR, errno.ENAMETOOLONG, errno.EINVAL, errno.EILSEQ)
_ASKED_FOR = ".fetched.json"  # The bytes and the count of the local files after the last `fetch`.
_CUT = b"\ngpu-experiment: the log has reached max_log_mib. The run continues, and its last lines come when it ends.\n"


def stays_inside(name: str) -> bool:
    """Return whether a path that a host gave stays below the folder that it starts in."""
    return not {"", ".", ".."} & set(name.split("/"))


def offsets(folder: Path, nodes: int) -> dict[str, int]:
    return {name: (folder / name).stat().st_size if (folder / name).exists() else 0 for name in streams(nodes)}


def _local_files(folder: Path) -> dict[str, list[int]]:
    """Return the date, which is the host's, and the size of each downloaded file."""
    stats = {name: path.lstat() for name, path in list_files(folder / "files")}
    return {name: [stat.st_mtime_ns // 1000, stat.st_size] for name, stat in stats.items()}


def _local_totals(folder: Path) -> tuple[int, int]:
    files = _local_files(folder)
    return sum(size for _, size in files.values()), len(files)


def _allowance(folder: Path, settings: Settings) -> list[int]:
    """Return the bytes and files that may still arrive, so that reconnecting does not give a host a new budget."""
    limits = settings.max_fetch_mib * 2**20, settings.max_fetch_files
    try:
        asked_for = json.loads((folder / _ASKED_FOR).read_bytes())
    except (OSError, ValueError):
        asked_for = 0, 0
    # An honest host counts what it has sent already, so it never reaches twice the limit.
    each = zip(limits, asked_for, _local_totals(folder), strict=True)
    return [max(min(limit, 2 * limit + asked - local), 0) for limit, asked, local in each]


async def sync(
    host: HostClient,
    run: Run,
    folder: Path,
    settings: Settings,
    follow: bool,
    on_status: Callable[[Status], None],
    on_log: Callable[[bytes], None],
    passwords: Sequence[str] = (),
    beside: Call | None = None,
) -> Status:
    """Bring `folder` up to date. If the status says that the run has ended, all has arrived or is `left_on_host`.

    The call `beside` shares the round trip.
    """
    max_bytes, max_files = await asyncio.to_thread(_allowance, folder, settings)
    files = _Files(folder, max_bytes, max_files, host.name)
    growing = _Streams(host, run, folder, settings.max_log_mib * 2**20, on_log, passwords)
    with _receiving(folder):
        status = await growing.sync(files, follow, on_status, beside)
    left = growing.left + files.left
    status.left_on_host[:0] = left[:MAX_LISTED]
    status.left_count += len(left)
    return status


async def fetch(
    host: HostClient, run: Run, folder: Path, pattern: str | None, limits: Settings | None, passwords: Sequence[str]
) -> Fetched:
    """Download the files that match, also in mid-run. With no limits, take whatever this disk has room for."""
    if limits:
        files = _Files(folder, limits.max_fetch_mib * 2**20, limits.max_fetch_files, host.name)
    else:
        files = _Files(folder, max(shutil.disk_usage(folder).free - SPARE_BYTES, 0), MOST_FILES, host.name)
    try:
        with _receiving(folder):
            fetched = await host.fetch(run, pattern, await asyncio.to_thread(_local_files, folder), files)
    finally:
        files.discard()
    await asyncio.to_thread(lambda: write_atomically(folder / _ASKED_FOR, json.dumps(_local_totals(folder))))
    cut_short = [file for file in run.left_on_host if file.reason == OVER_LOG_LIMIT]
    if limits and not fetched.absent and any(is_named(pattern or "*", file.path) for file in cut_short):
        growing = _Streams(host, run, folder, limits.max_log_mib * 2**20, lambda _: None, passwords)
        await growing.sync(_Files(folder, 0, 0, host.name), False, lambda _: None)
        cut_short = growing.left
    left = cut_short + files.left
    fetched.left += left[:MAX_LISTED]
    fetched.remaining[:0] = left[:MAX_LISTED]
    fetched.remaining_count += len(left)
    return fetched


@contextmanager
def _receiving(folder: Path) -> Iterator[None]:
    """Share the folder with other clients. The last to leave removes the partial files of any that were killed."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):  # Where a folder cannot be locked, they stay.
            fcntl.flock(descriptor, fcntl.LOCK_SH)
        yield
    finally:
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            for part in folder.glob(".file-*.part"):
                part.unlink()
        os.close(descriptor)


class _OverLimit(Exception):
    """Stops a call, which is then made again without that stream."""


class _Streams:
    """The log, records and telemetry. One that reaches its limit is no longer followed, and the rest continue."""

    def __init__(
        self,
        host: HostClient,
        run: Run,
        folder: Path,
        max_bytes: int,
        on_log: Callable[[bytes], None],
        passwords: Sequence[str],
    ) -> None:
        self._host, self._run, self._folder, self._on_log = host, run, folder, on_log
        self._passwords = [os.fsencode(word) for word in passwords]
        self._offsets = offsets(folder, run.nodes)
        self._limits = {name: max_bytes if name in STREAMS else TELEMETRY_BYTES // run.nodes for name in self._offsets}
        self.left: list[LeftFile] = []

    async def sync(
        self, files: "_Files", follow: bool, on_status: Callable[[Status], None], beside: Call | None = None
    ) -> Status:
        while True:
            have = await asyncio.to_thread(_local_files, self._folder)
            try:
                call = self._host.sync(self._run, self._offsets, have, files, self._receive, on_status, follow)
                status = (await asyncio.gather(call, beside()))[0] if beside else await call
                break
            except _OverLimit:
                beside = None
            finally:
                files.discard()
        if "log.txt" in self._offsets:
            (self._folder / END_NAME).unlink(missing_ok=True)
        elif status.state in ENDED and (end := await self._host.end_of_log(self._run, END_BYTES)) is not None:
            await asyncio.to_thread(write_atomically, self._folder / END_NAME, self._starred(end))
        return status

    def _receive(self, name: str, offset: object, body: bytes) -> None:
        if name not in self._offsets or offset != self._offsets[name]:
            raise ProtocolError(self._host.name, "data out of order")
        kept = body[: max(self._limits[name] - self._offsets[name], 0)]
        (self._folder / name).parent.mkdir(exist_ok=True)
        with open(os.open(self._folder / name, os.O_RDWR | os.O_CREAT, 0o666), "r+b") as file:
            if name == "log.txt":
                kept = self._hide_passwords(file, kept)
            file.seek(self._offsets[name])
            file.write(kept)
        self._offsets[name] += len(kept)
        if name == "log.txt":
            self._on_log(kept if len(kept) == len(body) else kept + _CUT)
        if len(kept) < len(body):
            del self._offsets[name]
            if name in STREAMS:  # Telemetry keeps to a smaller budget of its own.
                self.left.append(LeftFile(path=name, bytes=None, reason=OVER_LOG_LIMIT))
            raise _OverLimit

    def _hide_passwords(self, log: IO[bytes], piece: bytes) -> bytes:
        """Mask the passwords in `piece`. If one began in the stored part of the log, mask that part too."""
        offset = self._offsets["log.txt"]
        start = log.seek(max(offset - max(map(len, self._passwords), default=0) - 1, 0))
        before = log.read(offset - start)
        hidden = self._starred(before + piece)
        if not hidden.startswith(before):
            log.seek(start)
            log.write(hidden[: len(before)])
        return hidden[len(before) :]

    def _starred(self, data: bytes) -> bytes:
        """Replace each byte of a password with a star, so that offsets stay the same as on the host."""
        spans = secrets.find(data, self._passwords) if any(word in data for word in self._passwords) else ()
        return secrets.hide(data, spans, keep_length=True)


class _Files:
    """Files that arrive one after another. Each appears under `files/` only when it is whole."""

    def __init__(self, folder: Path, max_bytes: int, max_files: int, host: str) -> None:
        self._root, self._host = folder / "files", host
        self._part = folder / f".file-{os.urandom(4).hex()}.part"
        self._file: IO[bytes] | None = None
        self.bytes_left, self.files_left = max_bytes, max_files
        self.left: list[LeftFile] = []

    def receive(self, name: str, chunk: bytes, first: bool, last: bool, modified_us: int | None) -> None:
        if first:
            self.discard()
            self._file = self._part.open("wb")
        self.bytes_left -= len(chunk)
        self.files_left -= first
        if self._file is None or self.bytes_left < 0 or self.files_left < 0:
            raise ProtocolError(self._host, "more files than were asked for")
        self._file.write(chunk)
        if last:
            self._file.close()
            if modified_us is not None:
                with suppress(OverflowError, OSError):  # It would only be sent again.
                    os.utime(self._part, ns=(modified_us * 1000,) * 2)
            self._place(name)
            self.discard()

    def _place(self, name: str) -> None:
        try:
            name.encode()  # The worker has made it readable.
            if not stays_inside(name) or name.count("/") > 64 or len(name) > 1024:
                raise ValueError(name)
            (self._root / name).parent.mkdir(parents=True, exist_ok=True)
            self._part.replace(self._root / name)
        except (ValueError, OSError) as error:
            if isinstance(error, OSError) and error.errno not in _BAD_NAME:
                raise
            self.left.append(LeftFile(path=ascii(name[:200]), bytes=None, reason="its name cannot be used here"))

    def discard(self) -> None:
        if self._file:
            file, self._file = self._file, None
            self._part.unlink(missing_ok=True)
            file.close()
