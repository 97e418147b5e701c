"""Data sets: which of them a run wants and where, and `push`, which sends only what the host lacks."""

import asyncio
import hashlib
import io
import json
import os
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from agent.core.catalog import Script
from agent.core.errors import HostError, UsageError
from agent.core.events import Progress
from agent.core.files import file_digest
from agent.core.profile import Profile
from agent.core.replies import OWN, DataSet, Holdings
from agent.core.run import Data
from agent.core.text import counted
from agent.core.workspace import Workspace, place_id
from agent.hosts.client import OF_A_PROJECT, DataPlace, HostClient
from agent.runs.context import Context
from agent.runs.upload.listing import Listing, list_folder, stamp_of, unreadable
from agent.runs.upload.withheld import Withheld, told
from gpuexp.units import quantity

FRAME_BYTES, FRAME_FILES, FRAMES_IN_FLIGHT = 2**20, 500, 16
TRIES = 3


def folder_at(workspace: Workspace, typed: str) -> Path:
    folder = workspace.locate(typed) if typed else None
    if folder is None or not folder.is_dir():
        hint = "Give the folder that holds the data: gpu-experiment push HOST DIR"
        raise UsageError("data", f"There is no folder {typed!r}.", hint)
    return folder


def set_name(folder: Path, given: str | None = None) -> str:
    name = folder.name.lstrip(".") if given is None else given
    if not name or name[0] == "." or "/" in name or len(name) > 80 or not name.isprintable():
        hint = "Use up to 80 characters, with no slash and no leading dot: push HOST DIR --name corpus"
        raise UsageError("data", f"{name[:80]!r} cannot name a data set.", hint)
    return name


def digest_of(file_digests: dict[str, str]) -> str:
    """Return the SHA-256 of a whole data set."""
    return hashlib.sha256(json.dumps(sorted(file_digests.items())).encode()).hexdigest()


async def push(
    context: Context, profile: Profile, name: str, folder: Path, listing: Listing | None = None
) -> dict[str, Any]:
    """Return what `Service.push_data` does. Without a `listing`, the folder is listed here."""
    withheld: Withheld = {}
    where = DataPlace(profile.workdir, name, context.workspace.project)

    def describe() -> tuple[Listing, str]:
        files = listing or list_folder(folder, context.workspace, (), withheld)
        return files, hashlib.sha256(json.dumps(files).encode()).hexdigest()

    async def attempt(client: HostClient) -> dict[str, Any]:
        held = await client.data_look(where, own=True)
        files, fingerprint = await described
        upload = _Upload(client, where, folder, files, fingerprint, context.progress)
        if not (held and held.intact and held.fingerprint == upload.fingerprint):
            held = await upload.run()
        counts = {"sent_files": len(upload.queue), "sent_bytes": upload.to_send, "removed_files": upload.removed}
        return {"host": client.name, **held.model_dump(exclude={"intact", "fingerprint"}), **counts}

    # The folder is listed while the connection opens, and while the host looks at its own files.
    described = asyncio.ensure_future(asyncio.to_thread(describe))
    try:
        for _ in range(TRIES - 1):
            try:
                return await context.on_host(profile, attempt, patient=True)
            except HostError as error:
                if error.kind != "raced":
                    raise
        return await context.on_host(profile, attempt, patient=True)
    finally:
        await described  # An error about the folder matters more than a host that is off.
        if withheld:
            context.progress.notice(told(withheld))


class _Upload:
    def __init__(
        self, client: HostClient, where: DataPlace, folder: Path, listing: Listing, fingerprint: str, progress: Progress
    ):
        self._client, self._where, self._name = client, where, where.name
        self._folder, self._listing, self._progress = folder, listing, progress
        self._plan: dict[str, list[Any]] = {}  # By file: its stamp, digest, staged name, and whether it was resumed.
        self._plan_key = os.urandom(8).hex()
        self.fingerprint = fingerprint
        self.queue: list[tuple[str, str, int]] = []  # Each file, its staged name, and how much of it is there.
        self.to_send = self.removed = 0

    async def run(self) -> DataSet:
        holdings, free_bytes = await self._client.data_begin(self._where, len(self._listing))
        await asyncio.to_thread(self._choose, holdings)
        if self.to_send > free_bytes:
            need, have = quantity(self.to_send, "bytes"), quantity(free_bytes, "bytes")
            message = f"Host {self._client.name} has {have} free, and {self._name} needs {need} more."
            raise HostError("disk_full", message, "Free some space with `clean`, or set `workdir` to a larger disk.")
        await self._send()
        about = {
            "name": self._name,
            "files": len(self._listing),
            "bytes": sum(stamp[0] for stamp in self._listing.values()),
            "digest": await asyncio.to_thread(digest_of, {name: entry[1] for name, entry in self._plan.items()}),
            "fingerprint": self.fingerprint,
            "origin": place_id(self._folder),
        }
        return await self._client.data_commit(self._where, self._plan_key, about)

    def _choose(self, holdings: Holdings) -> None:
        """Queue the files that the host lacks. Only one whose size it has is hashed, to see if it was renamed."""
        sizes = {stamp[0] for stamp, _ in holdings.files.values() if stamp}
        digests = {digest for _, digest in holdings.files.values()}
        self.removed = len(holdings.files.keys() - self._listing.keys())
        for name, stamp in self._listing.items():
            known, digest = holdings.files.get(name, (None, None))
            if known != stamp:
                try:
                    digest = file_digest(self._folder / name) if stamp[0] in sizes else None
                except OSError as error:
                    raise unreadable(error) from error
            if digest in digests:
                self._plan[name] = [stamp, digest, None, False]
            else:
                key = hashlib.sha256(json.dumps([name, stamp]).encode()).hexdigest()[:32]
                self.queue.append((name, key, min(holdings.staged.get(key, 0), stamp[0])))
                self.to_send += stamp[0] - self.queue[-1][2]

    async def _send(self) -> None:
        frames, started, done = self._frames(), time.monotonic(), 0
        in_flight: deque[tuple[asyncio.Future[Any], int]] = deque()
        # The next frame is read and hashed in a thread while this one is encrypted.
        loop = asyncio.get_running_loop()
        coming = loop.run_in_executor(None, next, frames, None)
        try:
            while frame := await coming:
                coming = loop.run_in_executor(None, next, frames, None)
                pieces, body = frame
                in_flight.append((self._client.data_put(self._where, pieces, body), len(body)))
                await self._client.drain()
                while in_flight and (in_flight[0][0].done() or len(in_flight) >= FRAMES_IN_FLIGHT):
                    await in_flight[0][0]
                    done += in_flight.popleft()[1]
                    self._progress.transfer(
                        self._name, min(done, self.to_send), self.to_send, time.monotonic() - started
                    )
            await asyncio.gather(*(sent for sent, _ in in_flight))
        finally:
            coming.cancel()

    def _frames(self) -> Iterator[tuple[list[tuple[str, int, int]], bytes]]:
        """Yield the data in frames, which small files share: the list of a frame's pieces, and their bytes."""
        pieces, body = [], io.BytesIO()
        for key, offset, data in self._pieces():
            pieces.append((key, offset, body.write(data)))
            if body.tell() >= FRAME_BYTES or len(pieces) == FRAME_FILES:
                yield pieces, body.getvalue()
                pieces, body = [], io.BytesIO()
        yield pieces, body.getvalue()

    def _pieces(self) -> Iterator[tuple[str, int, bytes]]:
        for name, key, there in self.queue:
            digest, stamp, offset = hashlib.sha256(), self._listing[name], 0
            try:
                with open(self._folder / name, "rb", buffering=0) as file:
                    while data := file.read(min(FRAME_BYTES, stamp[0] - offset)):
                        digest.update(data)
                        if offset + len(data) > there:
                            yield key, max(offset, there), data[max(there - offset, 0) :]
                        offset += len(data)
                    unchanged = stamp_of(os.fstat(file.fileno()))[:-1] == stamp[:-1]  # FAT makes its inodes up.
            except OSError as error:
                raise unreadable(error) from error
            if not unchanged:
                hint = "Push again when it is no longer being written. The host's copy is as it was."
                raise UsageError("changed", f"{self._folder / name} changed while it was being sent.", hint)
            if not offset:
                yield key, 0, b""
            self._plan[name] = [stamp, digest.hexdigest(), key, there > 0]
        plan = json.dumps(self._plan).encode()
        for offset in range(0, len(plan), FRAME_BYTES):
            yield self._plan_key, offset, plan[offset : offset + FRAME_BYTES]


def summary(pushed: dict[str, Any]) -> str:
    text = f"{pushed['name']}: {counted(pushed['files'], 'file')} ({quantity(pushed['bytes'], 'bytes')})"
    if pushed["sent_files"]:
        text += f", {pushed['sent_files']:,} sent ({quantity(pushed['sent_bytes'], 'bytes')})"
    else:
        text += ", all there already"
    if pushed["removed_files"]:
        text += f", {pushed['removed_files']:,} removed"
    for path in pushed["rescued"]:
        text += f". What was written into the data set on the host is now in {path}"
    return text


@dataclass
class Wanted:
    origin: str  # As `--data` takes it.
    name: str
    at: list[str]
    folder: Path | None  # None for data that only the host has.
    host_path: str | None = None
    listing: Listing | None = None


def wanted(given: list[str], script: Script, workspace: Workspace) -> list[Wanted]:
    each = [_parse(text, script, workspace) for text in dict.fromkeys(given)]
    for number, one in enumerate(each):
        for other in each[:number]:
            if one.folder and other.folder and one.name == other.name and one.folder != other.folder:
                hint = "Push one with `push HOST DIR --name NAME`, and give --data NAME:PATH."
                raise UsageError("data", f"Two data folders are both named {one.name}.", hint)
            if os.path.commonpath([one.at[0], other.at[0]]) in (one.at[0], other.at[0]):
                message = f"The data at {one.at[0]} and at {other.at[0]} would overlap."
                raise UsageError("data", message, "Give one another place, with --data DIR:PATH.")
    return each


def _parse(text: str, script: Script, workspace: Workspace) -> Wanted:
    source, colon, place = text.rpartition(":") if ":" in text and not workspace.locate(text) else (text, "", "")
    folder = workspace.locate(source) if source else None
    if folder and not folder.is_dir():
        raise UsageError("data", f"{source} is not a folder.", "Give --data the folder that holds it.")
    path = folder or Path(source)
    inside = os.path.relpath(path, script.folder / script.cwd) if path.is_relative_to(script.folder) else path.name
    if folder is None and (qualified := OF_A_PROJECT.fullmatch(source)):
        inside = qualified["name"]
    at = PurePosixPath(os.path.normpath(os.path.join(script.cwd, place or inside)))
    if at.is_absolute() or not at.parts or ".." in at.parts or PurePosixPath(script.entry).is_relative_to(at):
        hint = "Name a folder of data, and a place for it inside the project: --data DIR:PATH"
        raise UsageError("data", f"The data cannot be linked at {str(at)!r}.", hint)
    # A script reaches a folder beside its own as ../NAME.
    is_beside = not place and path.parent == script.folder.parent and path.name not in (OWN, "source")
    return Wanted(
        origin=(workspace.relative(folder) if folder else source) + colon + place,
        name=set_name(path),
        at=[str(at), f"../{path.name}"] if is_beside else [str(at)],
        folder=folder,
        host_path=source if folder is None and source.startswith("/") else None,
    )


async def find_on_host(client: HostClient, profile: Profile, one: Wanted, project: str) -> Data:
    if one.host_path and await client.path_exists(one.host_path):
        return Data(name=one.name, origin=one.origin, at=one.at, path=one.host_path)
    # A mistyped path must not be taken for the data set that has its last part for a name.
    by_name = one.origin.partition(":")[0].removeprefix("./").rstrip("/") == one.name
    held = await client.data_look(DataPlace(profile.workdir, one.name, project)) if by_name else None
    if held is None:
        message = f"There is no data folder {one.origin!r}, here or on host {profile.name}."
        raise UsageError("data", message, f"Check the path; `gpu-experiment check {profile.name}` lists its data sets.")
    if not held.intact:
        message = f"Files of the data set {one.name} on host {profile.name} have been changed or removed there."
        raise UsageError("data", message, "Push it again from its folder.")
    return Data(origin=one.origin, at=one.at, **held.model_dump(exclude={"intact", "fingerprint", "rescued"}))


async def send_data_set(context: Context, profile: Profile, one: Wanted) -> Data:
    assert one.folder
    pushed = await push(context, profile, one.name, one.folder, one.listing)
    context.progress.step("push", summary(pushed))
    return Data(origin=one.origin, at=one.at, **{key: pushed[key] for key in Data.model_fields if key in pushed})
