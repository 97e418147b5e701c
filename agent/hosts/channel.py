"""The client's end of the framed channel: any number of calls at once over one pipe."""

import asyncio
import itertools
from collections.abc import Callable
from typing import Any, cast

from agent.core.errors import ErrorKind, HostError, LinkLost
from agent.hosts.transports.base import Pipe
from agent.worker import protocol

SILENCE_S = 4 * protocol.HEARTBEAT_S
CALL_TIMEOUT_S = 300

# Runs before the next frame is read, so a slow disk holds the host back instead of filling memory.
OnEvent = Callable[[dict[str, Any], bytes], None]


class Channel:
    def __init__(self, pipe: Pipe, host: str) -> None:
        self.host = host
        self._pipe = pipe
        self._numbers = itertools.count()
        self._calls: dict[int, tuple[asyncio.Future[Any], OnEvent | None]] = {}
        self._reader = asyncio.create_task(self._read())

    @property
    def is_open(self) -> bool:
        return not self._reader.done()

    def send(
        self, operation: str, body: bytes = b"", on_event: OnEvent | None = None, **arguments: Any
    ) -> "asyncio.Future[Any]":
        """Send a request without waiting, so that several share a round trip. Cancelling stops it."""
        if not self.is_open:
            raise self._lost("it had closed")
        number, reply = next(self._numbers), asyncio.get_running_loop().create_future()
        self._pipe.write(protocol.encode({"id": number, "op": operation, "args": arguments}, body))
        self._calls[number] = reply, on_event
        reply.add_done_callback(lambda _: self._forget(number, reply))
        return reply

    async def call(self, operation: str, body: bytes = b"", **arguments: Any) -> Any:
        """Make a request that should be brief. It has a time limit, since heartbeats do not reveal a stuck disk."""
        try:
            async with asyncio.timeout(CALL_TIMEOUT_S):
                return await self.send(operation, body, **arguments)
        except TimeoutError as error:
            message = f"Host {self.host} is reachable, but did not finish `{operation}` in {CALL_TIMEOUT_S} s."
            raise HostError("stuck", message, "Check its load and the disk that holds `workdir`.") from error

    async def drain(self) -> None:
        """Wait until there is room to send more, or the link is lost."""
        draining = asyncio.ensure_future(self._pipe.drain())
        try:
            await asyncio.wait([draining, self._reader], return_when=asyncio.FIRST_COMPLETED)
        finally:
            draining.cancel()

    def _forget(self, number: int, reply: "asyncio.Future[Any]") -> None:
        if not reply.cancelled():
            reply.exception()  # A pipelined call may fail after its caller has given up.
        if self._calls.pop(number, None) and self.is_open:
            self._pipe.write(protocol.encode({"stop": number}))

    async def _read(self) -> None:
        decoder, why = protocol.Decoder(), "it was closed"
        try:
            while True:
                async with asyncio.timeout(SILENCE_S):
                    data = await self._pipe.read()
                if not data:
                    break
                for header, body in decoder.feed(data):
                    self._deliver(header, body)
        except TimeoutError:
            why, self._pipe.went_silent = f"it was silent for {SILENCE_S} s", True
        except protocol.FrameError as error:
            why = str(error)
        finally:
            for reply, _ in self._calls.values():
                if not reply.done():
                    reply.set_exception(self._lost(why))

    def _deliver(self, header: dict[str, Any], body: bytes) -> None:
        number = header.get("id")
        if not isinstance(number, int) or number not in self._calls or self._calls[number][0].done():
            return
        reply, on_event = self._calls[number]
        if "event" in header:
            try:
                if on_event:
                    on_event(header, body)
            except Exception as error:
                reply.set_exception(error)
            return
        del self._calls[number]
        if isinstance(problem := header.get("error"), dict):
            kind, message, hint = (str(problem.get(key))[:2000] for key in ("kind", "message", "hint"))
            reply.set_exception(HostError(cast(ErrorKind, kind), f"Host {self.host}: {message}", hint))
        else:
            reply.set_result(header.get("result"))

    def _lost(self, why: str) -> LinkLost:
        return LinkLost("link_lost", f"The connection to host {self.host} was lost: {why}.", "Try again.")

    async def close(self) -> None:
        self._reader.cancel()
        await asyncio.wait([self._reader])
        await self._pipe.close()
