"""A container as a host. The pipe is an exec, so the engine may be remote and no folder is shared."""

import asyncio
import socket
import struct
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from docker.errors import DockerException

from agent.core.errors import LinkLost
from agent.core.profile import Profile
from agent.hosts.transports.base import LoginState, Notice, Pipe, Transport
from agent.hosts.transports.docker import client, containers

T = TypeVar("T")
_HEADER = struct.Struct(">BxxxI")  # Docker's own framing: which stream, and how many bytes.


class Docker(Transport):
    def __init__(self, profile: Profile, notice: Callable[[str], object]) -> None:
        """Find or create the container. This blocks, so `open` calls it in a thread."""
        self._profile, self._api = profile, client.connect(profile)
        try:
            image = containers.find_image(self._api, profile, notice)
            self._container = containers.running_container(self._api, profile, image)
        except BaseException:
            self._api.close()
            raise
        self._user = image["Config"].get("User") or ""
        digest = (image.get("RepoDigests") or [image["Id"]])[0].rpartition("@")[2]
        self.facts = {"image": str(profile.image), "image_digest": digest}

    @classmethod
    async def open(cls, profile: Profile, state: LoginState, notice: Notice) -> Transport:
        loop = asyncio.get_running_loop()
        return await _in_thread(profile, lambda: cls(profile, lambda text: loop.call_soon_threadsafe(notice, text)))

    async def start(self, script: str) -> Pipe:
        def attach() -> Any:
            # It waits for a line before it prints anything, since the SDK loses what comes with the HTTP headers.
            command = ["bash", "-c", f"read -r _\n{script}"]
            made = self._api.exec_create(self._container, command, stdin=True, user=self._user)
            return self._api.exec_start(made["Id"], socket=True)

        wrapper = await _in_thread(self._profile, attach)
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


async def _in_thread(profile: Profile, work: Callable[[], T]) -> T:
    try:
        return await asyncio.to_thread(work)
    except (DockerException, OSError) as error:  # Most often the container has just exited, and a retry recreates it.
        raise LinkLost("docker", f"Host {profile.name}: Docker failed: {error}", "Try again.") from error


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
