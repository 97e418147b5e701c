"""A container as a host. The pipe is an exec, so the engine may be remote and no folder is shared."""

import asyncio
import socket
import struct
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from docker.errors import DockerException

from agent.errors import LinkLost
from agent.hosts import containers, engine_client
from agent.hosts.profile import Profile
from agent.hosts.transport import Pipe

_HEADER = struct.Struct(">BxxxI")  # Docker's own framing: which stream, and how many bytes.


class Docker:
    def __init__(self, profile: Profile) -> None:
        self._profile = profile
        self.facts: dict[str, str] = {}

    async def connect(self, notice: Callable[[str], None]) -> None:
        loop = asyncio.get_running_loop()
        await self._in_thread(partial(self._connect, lambda text: loop.call_soon_threadsafe(notice, text)))

    def _connect(self, notice: Callable[[str], Any]) -> None:
        self._api = engine_client.connect(self._profile)
        try:
            image = containers.find_image(self._api, self._profile, notice)
            self._container = containers.running_container(self._api, self._profile, image)
        except BaseException:
            self._api.close()
            raise
        self._user = image["Config"].get("User") or ""
        digest = (image.get("RepoDigests") or [image["Id"]])[0].rpartition("@")[2]
        self.facts = {"image": str(self._profile.image), "image_digest": digest}

    async def _in_thread(self, work: Callable[[], Any]) -> Any:
        try:
            return await asyncio.to_thread(work)
        except (DockerException, OSError) as error:  # Most often the container has just left; trying again makes it.
            raise LinkLost("docker", f"Host {self._profile.name}: Docker failed: {error}", "Try again.") from error

    async def start(self, script: str) -> Pipe:
        def attach() -> Any:
            # Silent until it is spoken to: the SDK loses whatever arrives together with the HTTP headers.
            command = ["bash", "-c", f"read -r _\n{script}"]
            made = self._api.exec_create(self._container, command, stdin=True, user=self._user)
            return self._api.exec_start(made["Id"], socket=True)

        wrapper = await self._in_thread(attach)
        engine: socket.socket = getattr(wrapper, "_sock", wrapper)
        engine.settimeout(None)
        # The SDK's socket blocks and may be TLS, so two threads relay it to sockets that asyncio can use.
        (ours, theirs), (our_errors, their_errors) = socket.socketpair(), socket.socketpair()
        threading.Thread(target=_send, args=(theirs, engine), daemon=True).start()
        threading.Thread(target=_receive, args=(engine, theirs, their_errors), daemon=True).start()
        stdout, stdin = await asyncio.open_connection(sock=ours, limit=2**20)
        stderr, errors = await asyncio.open_connection(sock=our_errors)
        stdin.write(b"\n")

        async def close() -> None:
            with suppress(OSError):
                engine.shutdown(socket.SHUT_RDWR)
            stdin.transport.abort()
            errors.transport.abort()
            wrapper.close()

        return Pipe(stdin, stdout, stderr, close)

    async def close(self) -> None:
        await asyncio.to_thread(self._api.close)


def _send(source: socket.socket, engine: socket.socket) -> None:
    with suppress(OSError), source:
        while data := source.recv(2**18):
            engine.sendall(data)


def _receive(engine: socket.socket, stdout: socket.socket, stderr: socket.socket) -> None:
    with suppress(OSError, ValueError), stderr, engine.makefile("rb") as frames:
        while len(header := frames.read(_HEADER.size)) == _HEADER.size:
            stream, size = _HEADER.unpack(header)
            while size and (data := frames.read(min(size, 2**18))):
                (stdout if stream == 1 else stderr).sendall(data)
                size -= len(data)
    with suppress(OSError):
        stdout.shutdown(socket.SHUT_WR)
