"""`HostClient`: a typed method for each operation of the worker. Every reply is validated here.

Calls that are awaited together, as with `asyncio.gather`, share one round trip. So does a method that returns a future
with the calls after it, since it has sent its request by the time it returns.
"""

import asyncio
import hashlib
import json
import os
import time
from collections.abc import Awaitable, Callable, Iterable
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypedDict

from agent.core.profile import Profile
from agent.core.replies import (
    Cluster,
    DataSet,
    Distribution,
    Distributions,
    Fetched,
    Freed,
    Gpu,
    Holdings,
    HostPython,
    Inventory,
    Names,
    ProtocolError,
    Removal,
    RunIds,
    Status,
    Survey,
    Torch,
)
from agent.core.run import Run
from agent.core.slurm import Slurm
from agent.hosts.channel import Channel, OnEvent
from agent.hosts.slurm import DEFINE_MODULE
from agent.worker.folder import OF_A_PROJECT as OF_A_PROJECT
from agent.worker.protocol import CHUNK_BYTES, MAX_HEADER_BYTES, most_values
from agent.worker.protocol import BuildOrder as BuildOrder
from agent.worker.protocol import HookOrder as HookOrder
from agent.worker.protocol import JobOrder as JobOrder
from agent.worker.protocol import RunOrder as RunOrder
from agent.worker.protocol import WantedFile as WantedFile
from agent.worker.secrets import WITHHELD as WITHHELD

# A larger script is named by its digest first, since the host may have it from an earlier run.
INLINE_SCRIPT_BYTES = 2**16


class SentFile(TypedDict):
    digest: str
    bytes: int
    executable: bool
    age_s: float  # How much older it is than the newest file that is carried over from a resumed run.


class DataPlace(NamedTuple):
    """Identifies a data set on a host."""

    workdir: str
    name: str
    project: str


class FileReceiver(Protocol):
    """Takes a run's files as they arrive, and says how many more it has room for."""

    bytes_left: int
    files_left: int

    def receive(self, name: str, chunk: bytes, first: bool, last: bool, modified_us: int | None) -> None: ...


class HostClient:
    def __init__(self, channel: Channel, profile: Profile, facts: dict[str, str] | None = None) -> None:
        self.profile, self.name = profile, profile.name
        self.facts = facts or {}  # What the transport knows of the host, for a run's record.
        self.lacking: set[str] = set()  # The digests of files that the host lacked when it was last asked.
        self._channel = channel

    async def ping(self) -> None:
        await self._channel.call("configure", env={})

    async def drain(self) -> None:
        """Wait until there is room to send more."""
        await self._channel.drain()

    # What the host has

    async def survey(self, request: Slurm | None = None) -> Survey:
        """Return the host's devices and their state. On a cluster, `request` overrides the profile's [slurm]."""
        request = request or self.profile.slurm
        device = "cpu" if request and not request.gpus else self.profile.device
        on_slurm = request.model_dump(include={"partition", "cluster"}) if request else None
        reply = await self._channel.call("survey", workdir=self.profile.workdir, device=device, on_slurm=on_slurm)
        return Survey.parse(reply, self.name)

    async def inventory(self, workdir: str, project: str) -> Inventory:
        reply = await self._channel.send("inventory", workdir=workdir, project=project, define_module=DEFINE_MODULE)
        return Inventory.parse(reply, self.name)

    async def probe_torch(self, device: str, gpu: Gpu | None) -> Torch:
        reply = await self._channel.call("probe_torch", device=device, gpu=gpu.model_dump() if gpu else None)
        return Torch.parse(reply, self.name)

    async def with_jobs(self, cluster: Cluster) -> Cluster:
        """Return `cluster` with the user's jobs filled in."""
        jobs = await self._channel.call("list_jobs", cluster=cluster.name)
        return Cluster.parse(cluster.model_dump() | {"jobs": jobs}, self.name)

    async def missing_imports(self, names: Iterable[str]) -> list[str]:
        return Names.parse(await self._channel.call("missing_imports", names=list(names)), self.name).names

    async def has_nvcc(self) -> bool:
        return bool(await self._channel.call("find_nvcc"))

    async def syntax_error(self, name: str, source: bytes, shell: bool) -> str | None:
        """Return the first syntax error that the host's own Python or bash finds in a script."""
        script = {"name": name, "shell": shell, "workdir": self.profile.workdir}
        problem = False  # The worker's answer to a digest that it does not have.
        if len(source) > INLINE_SCRIPT_BYTES:
            problem = await self._channel.call("compile", b"", **script, digest=hashlib.sha256(source).hexdigest())
        if problem is False:
            problem = await self._channel.call("compile", source, **script, digest=None)
        return str(problem)[:300] if problem else None

    # Environments

    async def python(self, key: str) -> HostPython:
        """Describe the host's Python, with the environments that were built over it for these requirements."""
        return HostPython.parse(await self._channel.call("python", workdir=self.profile.workdir, key=key), self.name)

    async def describe_packages(self, names: list[str] | None) -> dict[str, Distribution]:
        return Distributions.parse(await self._channel.call("describe_packages", names=names), self.name).packages

    async def download_wheels(self, workdir: str, files: list[WantedFile], notice: Callable[[str], None]) -> set[str]:
        """Have the host download what it can. Return the digests that it still lacks."""
        reply = await self._channel.send("download_wheels", b"", _passing(notice), workdir=workdir, files=files)
        return self._offered(reply, (file["digest"] for file in files))

    async def build_environment(self, workdir: str, order: BuildOrder, notice: Callable[[str], None]) -> None:
        await self._channel.send("build_environment", b"", _passing(notice), workdir=workdir, order=order)

    async def remove_environments(self, workdir: str) -> Freed:
        return Freed.parse(await self._channel.send("remove_environments", workdir=workdir), self.name)

    # Starting a run

    async def note_lacking(self, sizes: dict[str, int]) -> None:
        """Add to `lacking` those of these digests that the host does not have."""
        reply = await self._channel.call("lacking", workdir=self.profile.workdir, sizes=sizes)
        self.lacking.update(self._offered(reply, sizes))

    async def missing(self, workdir: str, sizes: dict[str, int]) -> set[str]:
        """Return the digests that the host does not have. It raises an error if it has no room for them."""
        return self._offered(await self._channel.call("missing", workdir=workdir, sizes=sizes), sizes)

    def _offered(self, reply: object, digests: Iterable[str]) -> set[str]:
        offered = set(digests)
        if not isinstance(reply, list) or not all(isinstance(digest, str) and digest in offered for digest in reply):
            raise ProtocolError(self.name, "a request for files that were not offered")
        return set(reply)

    async def put(
        self, workdir: str, paths: dict[str, Path], on_sent: Callable[[int], None] = lambda _: None
    ) -> Awaitable[object]:
        """Send files, by digest. The result has the host's replies, which a later call need not wait for."""
        self.lacking.difference_update(paths)
        replies, sent, drained, upload = [], 0, 0, os.urandom(4).hex()
        for digest, path in paths.items():
            size = path.stat().st_size
            with path.open("rb") as file:
                for offset in range(0, max(size, 1), CHUNK_BYTES):
                    chunk = await asyncio.to_thread(file.read, CHUNK_BYTES) if size > CHUNK_BYTES else file.read(size)
                    piece: dict[str, Any] = {"digest": digest, "offset": offset, "last": offset + CHUNK_BYTES >= size}
                    replies.append(self._channel.send("put", chunk, workdir=workdir, upload=upload, **piece))
                    sent += len(chunk)
                    on_sent(sent)
                    if sent - drained >= CHUNK_BYTES:
                        drained = sent
                        await self.drain()
        return asyncio.gather(*replies)

    async def start(
        self,
        run: Run,
        order: RunOrder,
        files: dict[str, SentFile],
        secrets: dict[str, str],
        confirm: bool,
        notice: Callable[[str], None],
    ) -> Status | set[str]:
        """Start a run, unless it has started already. If the host lacks some of its files, return their digests."""
        reply = await self._channel.send(
            "start",
            on_event=_passing(notice),
            **_place(run),
            spec={**order, "client_time": time.time()},
            files=files,
            secrets=secrets,
            confirm=confirm,
        )
        reply = reply if isinstance(reply, dict) else {}
        if "missing" in reply:
            return self._offered(reply["missing"], (file["digest"] for file in files.values()))
        return Status.parse(reply.get("status"), self.name)

    async def count_carried(self, workdir: str, run_id: str) -> int | None:
        """Return how many files a resumed run would take over from this one, or None if the host has lost it."""
        count = await self._channel.call("carried", workdir=workdir, run_id=run_id)
        if count is not None and not isinstance(count, int):
            raise ProtocolError(self.name, "a malformed count of files")
        return count

    # Following a run

    async def sync(
        self,
        run: Run,
        offsets: dict[str, int],
        have: dict[str, list[int]],
        files: FileReceiver,
        on_stream: Callable[[str, object, bytes], None],
        on_status: Callable[[Status], None],
        follow: bool,
    ) -> Status:
        """Receive what follows `offsets` in the log and records, and at the run's end the files not in `have`."""

        def on_event(event: dict[str, Any], body: bytes) -> None:
            if event["event"] == "status":
                on_status(Status.parse(event.get("status"), self.name))
            elif event["event"] == "file":
                _pass_file(files, event, body)
            else:
                on_stream(str(event.get("name")), event.get("offset"), body)

        wanted = _wanted_files(have, files)
        reply = await self._channel.send("sync", b"", on_event, **_place(run), **wanted, offsets=offsets, follow=follow)
        return Status.parse(reply, self.name)

    async def fetch(self, run: Run, pattern: str | None, have: dict[str, list[int]], files: FileReceiver) -> Fetched:
        def on_event(event: dict[str, Any], body: bytes) -> None:
            _pass_file(files, event, body)

        wanted = _wanted_files(have, files)
        reply = await self._channel.send("fetch", b"", on_event, **_place(run), **wanted, pattern=pattern)
        return Fetched.parse(reply, self.name)

    async def grown(self, run: Run, have: dict[str, list[int]], max_bytes: int, max_files: int, on: OnEvent) -> None:
        """Receive what a running script's result files have gained over the copies in `have`."""
        await self._channel.send("grown", b"", on, **_place(run), have=have, max_bytes=max_bytes, max_files=max_files)

    async def end_of_log(self, run: Run, most_bytes: int) -> bytes | None:
        end = None

        def keep(_: object, body: bytes) -> None:
            nonlocal end
            end = body[-most_bytes:]

        await self._channel.send("end_of_log", b"", keep, **_place(run), most_bytes=most_bytes)
        return end

    async def cancel(self, run: Run) -> None:
        await self._channel.call("cancel", **_place(run))

    async def unfetched(self, workdir: str) -> list[str]:
        """Return the ids of the ended runs that the host does not know to be downloaded."""
        return RunIds.parse({"ids": await self._channel.call("unfetched", workdir=workdir)}, self.name).ids

    async def mark_fetched(self, workdir: str, whole: dict[str, bool]) -> None:
        """Tell the host, for each of these runs, whether all of it has been downloaded."""
        await self._channel.call("fetched", workdir=workdir, whole=whole)

    # Freeing the disk

    async def list_runs(self, workdir: str) -> list[str]:
        return RunIds.parse({"ids": await self._channel.call("list_runs", workdir=workdir)}, self.name).ids

    async def remove_run(
        self, workdir: str, run_id: str, offsets: dict[str, int], digests: dict[str, str], links: dict[str, str]
    ) -> Removal:
        """Remove a run, if these describe a complete copy of it."""
        body = json.dumps({"digests": digests, "links": links}).encode()
        reply = await self._channel.send("remove", body, workdir=workdir, run_id=run_id, offsets=offsets)
        return Removal.parse(reply, self.name)

    # Data sets

    async def path_exists(self, path: str) -> bool:
        return bool(await self._channel.call("data_exists", path=path))

    async def data_look(self, place: DataPlace, own: bool = False) -> DataSet | None:
        reply = await self._channel.send("data_look", **place._asdict(), own=own)
        return None if reply is None else DataSet.parse(reply, self.name)

    async def data_begin(self, place: DataPlace, local_files: int) -> tuple[Holdings, int]:
        """Return what the host holds of a data set, and its free bytes. `local_files` bounds the reply's size."""
        text, files_left = bytearray(), max(2.0 * local_files, 600_000)

        def receive(_: object, body: bytes) -> None:
            nonlocal files_left
            text.extend(body)
            files_left -= max(len(body) / 256, most_values(body) / 8)
            if files_left < 0:
                raise ProtocolError(self.name, "an endless list of files")

        free_bytes = await self._channel.send("data_begin", b"", receive, **place._asdict())
        try:
            return await asyncio.to_thread(lambda: Holdings.model_validate(json.loads(text))), int(free_bytes)
        except (ValueError, TypeError, OverflowError, RecursionError) as error:
            raise ProtocolError(self.name, "a malformed list of files") from error

    def data_put(self, place: DataPlace, pieces: list[tuple[str, int, int]], data: bytes) -> "asyncio.Future[Any]":
        """Send pieces of staged files, each as its key, offset and length. `data` has their bytes in order."""
        return self._channel.send("data_put", data, **place._asdict(), pieces=pieces)

    async def data_commit(self, place: DataPlace, plan: str, about: dict[str, Any]) -> DataSet:
        reply = await self._channel.send("data_commit", **place._asdict(), plan=plan, about=about)
        return DataSet.parse(reply, self.name)

    async def data_remove(self, place: DataPlace) -> Removal:
        return Removal.parse(await self._channel.call("data_remove", **place._asdict()), self.name)

    # Commands outside any run

    async def execute(
        self, argv: list[str], secrets: dict[str, str], size: tuple[int, int] | None, on_event: OnEvent
    ) -> int:
        """Run a command, in a terminal of that `size` if one is given, and return its exit code."""
        terminal = {"size": size, "term": os.environ.get("TERM", "xterm")} if size else None
        code = await self._channel.send(
            "exec", b"", on_event, workdir=self.profile.workdir, argv=argv, secrets=secrets, terminal=terminal
        )
        if type(code) is not int:
            raise ProtocolError(self.name, "a malformed exit status")
        return code

    async def feed(self, pid: object, data: bytes) -> None:
        """Write to a command's standard input. No data closes it."""
        await self._channel.send("exec_feed", data, pid=pid)

    async def resize(self, pid: object, size: tuple[int, int] | None) -> None:
        await self._channel.send("exec_resize", pid=pid, size=size)


def _passing(notice: Callable[[str], None]) -> OnEvent:
    return lambda event, _: notice(str(event.get("text"))[:500])


def _place(run: Run) -> dict[str, Any]:
    return {"workdir": run.placement.workdir, "run_id": run.id}


def _wanted_files(have: dict[str, list[int]], files: FileReceiver) -> dict[str, Any]:
    """Name as many of the local files as fit in a request. The others are only sent again."""
    totals = accumulate(len(json.dumps(name)) + 40 for name in have)
    fitting = {name: have[name] for name, total in zip(have, totals, strict=True) if total < MAX_HEADER_BYTES // 2}
    return {"have": fitting, "max_bytes": files.bytes_left, "max_files": files.files_left}


def _pass_file(files: FileReceiver, event: dict[str, Any], body: bytes) -> None:
    modified_us = event.get("modified_us")
    if not isinstance(modified_us, int):
        modified_us = None
    files.receive(str(event.get("name")), body, bool(event.get("first")), bool(event.get("last")), modified_us)
