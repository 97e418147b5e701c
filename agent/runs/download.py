"""Steps 3 and 4: follow a run, and fetch its log, records and files.

Log bytes are written at the offset that they have on the host. So any number of clients can follow one
run, or take over from one that was killed, and no byte is lost or doubled.
"""

import errno
import fcntl
import json
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import accumulate
from pathlib import Path
from typing import IO, Any

from agent.core.files import is_named, list_files, write_atomically
from agent.core.replies import OVER_LOG_LIMIT, Fetched, LeftFile, Status, nonsense
from agent.core.run import Run
from agent.core.settings import Settings
from agent.core.text import END_BYTES, END_NAME
from agent.hosts.channel import Channel
from agent.results.telemetry import MAX_BYTES as TELEMETRY_BYTES
from agent.worker import secrets
from agent.worker.folder import ENDED, MAX_LISTED, STREAMS, read_json, streams
from agent.worker.frames import MAX_HEADER_BYTES

SPARE_BYTES, MOST_FILES = 2**28, 100_000
_BAD_NAME = (errno.EEXIST, errno.ENOTDIR, errno.EISDIR, errno.ENAMETOOLONG, errno.EINVAL, errno.EILSEQ)
_ASKED_FOR = ".fetched.json"  # The bytes and the count of the files at home after the last `fetch`.
_CUT = b"\ngpu-experiment: the log has reached max_log_mib. The run goes on, and the log's end comes when it ends.\n"


def _have(folder: Path) -> dict[str, list[int]]:
    """The host's dates and the sizes of the fetched files: as many as fit in a request. Others are only sent again."""
    have = _stamps(folder)
    totals = accumulate(len(json.dumps(name)) + 40 for name in have)
    return {name: have[name] for name, total in zip(have, totals, strict=True) if total < MAX_HEADER_BYTES // 2}


def stays_inside(name: str) -> bool:
    """Whether a path that a host gave leads to below the folder that it starts in."""
    return not {"", ".", ".."} & set(name.split("/"))


def offsets(folder: Path, nodes: int) -> dict[str, int]:
    return {name: (folder / name).stat().st_size if (folder / name).exists() else 0 for name in streams(nodes)}


def _stamps(folder: Path) -> dict[str, list[int]]:
    return {name: [(s := path.lstat()).st_mtime_ns // 1000, s.st_size] for name, path in list_files(folder / "files")}


def _held(folder: Path) -> tuple[int, int]:
    stamps = _stamps(folder)
    return sum(size for _, size in stamps.values()), len(stamps)


def _allowance(folder: Path, settings: Settings) -> list[int]:
    """The bytes and files that may come unasked. A host that keeps dropping the link must not get them each time.

    An honest host counts what it has sent already, so with it the second term is never the smaller.
    """
    limits = settings.max_fetch_mib * 2**20, settings.max_fetch_files
    each = zip(limits, read_json(folder / _ASKED_FOR) or (0, 0), _held(folder), strict=True)
    return [max(min(limit, 2 * limit + asked - held), 0) for limit, asked, held in each]


async def sync(
    channel: Channel,
    run: Run,
    folder: Path,
    settings: Settings,
    follow: bool,
    on_status: Callable[[Status], None],
    on_log: Callable[[bytes], None],
    passwords: Sequence[str] = (),
) -> Status:
    """Bring `folder` up to date. If the status says that the run has ended, all has arrived or is `left_on_host`."""
    max_bytes, max_files = _allowance(folder, settings)
    files = _Files(folder, max_bytes, max_files, channel.host)
    growing = _Streams(channel, run, folder, settings.max_log_mib * 2**20, on_log, passwords)
    with _receiving(folder):
        status = await growing.sync(files, follow, on_status)
    refused = growing.left + files.refused
    status.left_on_host[:0] = refused[:MAX_LISTED]
    status.left_count += len(refused)
    return status


async def fetch(
    channel: Channel, run: Run, folder: Path, pattern: str, limits: Settings | None, passwords: Sequence[str]
) -> Fetched:
    """The files that match, in mid-run too. With no limits, whatever this disk can take."""
    room = max(shutil.disk_usage(folder).free - SPARE_BYTES, 0), MOST_FILES
    max_bytes, max_files = (limits.max_fetch_mib * 2**20, limits.max_fetch_files) if limits else room
    files = _Files(folder, max_bytes, max_files, channel.host)
    where: dict[str, Any] = {"workdir": run.placement.workdir, "run_id": run.id, "have": _have(folder)}
    try:
        with _receiving(folder):
            reply = await channel.send(
                "fetch", on_event=files.receive, **where, pattern=pattern, max_bytes=max_bytes, max_files=max_files
            )
    finally:
        files.discard()
    fetched = Fetched.parse(reply, channel.host)
    write_atomically(folder / _ASKED_FOR, json.dumps(_held(folder)))
    cut = [left for left in run.left_on_host if left.reason == OVER_LOG_LIMIT]
    if limits and not fetched.absent and any(is_named(pattern, left.path) for left in cut):
        growing = _Streams(channel, run, folder, limits.max_log_mib * 2**20, lambda _: None, passwords)
        await growing.sync(_Files(folder, 0, 0, channel.host), False, lambda _: None)
        cut = growing.left
    fetched.left += (cut + files.refused)[:MAX_LISTED]
    fetched.remaining[:0] = (cut + files.refused)[:MAX_LISTED]
    fetched.remaining_count += len(cut + files.refused)
    return fetched


@contextmanager
def _receiving(folder: Path) -> Iterator[None]:
    """The last client to leave removes the half-fetched files of any that were killed."""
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
    """The log, records and telemetry. One that reaches its limit is no longer followed, and the rest go on."""

    def __init__(
        self,
        channel: Channel,
        run: Run,
        folder: Path,
        max_bytes: int,
        on_log: Callable[[bytes], None],
        passwords: Sequence[str],
    ) -> None:
        self._channel, self._folder, self._on_log = channel, folder, on_log
        self._passwords = [os.fsencode(word) for word in passwords]
        self._where: dict[str, Any] = {"workdir": run.placement.workdir, "run_id": run.id}
        self._offsets = offsets(folder, run.nodes)
        self._limits = {name: max_bytes if name in STREAMS else TELEMETRY_BYTES // run.nodes for name in self._offsets}
        self.left: list[LeftFile] = []

    async def sync(self, files: "_Files", follow: bool, on_status: Callable[[Status], None]) -> Status:
        def on_event(event: dict[str, Any], body: bytes) -> None:
            if event["event"] == "status":
                on_status(Status.parse(event.get("status"), self._channel.host))
            elif event["event"] == "file":
                files.receive(event, body)
            else:
                self._receive(str(event.get("name")), event.get("offset"), body)

        while True:
            held = {"offsets": self._offsets, "have": _have(self._folder)}
            room = {"max_bytes": files.bytes_left, "max_files": files.files_left}
            try:
                reply = await self._channel.send("sync", b"", on_event, **self._where, **held, **room, follow=follow)
                break
            except _OverLimit:
                continue
            finally:
                files.discard()
        status = Status.parse(reply, self._channel.host)
        if "log.txt" in self._offsets:
            (self._folder / END_NAME).unlink(missing_ok=True)
        elif status.state in ENDED:
            await self._channel.send("end_of_log", b"", self._keep_end, **self._where, most_bytes=END_BYTES)
        return status

    def _receive(self, name: str, offset: object, body: bytes) -> None:
        if name not in self._offsets or offset != self._offsets[name]:
            raise nonsense(self._channel.host, "data out of order")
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
        """One may have begun in what is stored already, which is then mended."""
        offset = self._offsets["log.txt"]
        start = log.seek(max(offset - max(map(len, self._passwords), default=0) - 1, 0))
        before = log.read(offset - start)
        hidden = self._starred(before + piece)
        if not hidden.startswith(before):
            log.seek(start)
            log.write(hidden[: len(before)])
        return hidden[len(before) :]

    def _starred(self, data: bytes) -> bytes:
        """A star for each byte, so that offsets stay the host's."""
        spans = secrets.find(data, self._passwords) if any(word in data for word in self._passwords) else ()
        return secrets.hide(data, spans, keep_length=True)

    def _keep_end(self, _: object, body: bytes) -> None:
        write_atomically(self._folder / END_NAME, self._starred(body[-END_BYTES:]))


class _Files:
    """Files that arrive one after another. Each appears under `files/` only when it is whole."""

    def __init__(self, folder: Path, max_bytes: int, max_files: int, host: str) -> None:
        self._root, self._host = folder / "files", host
        self._part = folder / f".file-{os.urandom(4).hex()}.part"
        self._file: IO[bytes] | None = None
        self.bytes_left, self.files_left = max_bytes, max_files
        self.refused: list[LeftFile] = []

    def receive(self, event: dict[str, Any], chunk: bytes) -> None:
        name, first, last = str(event.get("name")), bool(event.get("first")), bool(event.get("last"))
        if first:
            self.discard()
            self._file = self._part.open("wb")
        self.bytes_left -= len(chunk)
        self.files_left -= first
        if self._file is None or self.bytes_left < 0 or self.files_left < 0:
            raise nonsense(self._host, "more files than were asked for")
        self._file.write(chunk)
        if last:
            self._file.close()
            if isinstance(modified_us := event.get("modified_us"), int):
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
            self.refused.append(LeftFile(path=ascii(name[:200]), bytes=None, reason="its name cannot be used here"))

    def discard(self) -> None:
        if self._file:
            file, self._file = self._file, None
            self._part.unlink(missing_ok=True)
            file.close()
