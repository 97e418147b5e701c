"""The worker's loop: reads requests from the channel and answers each as soon as it can."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable
from typing import Any

from agent.worker import frames, inventory, probe
from agent.worker import shell as commands
from agent.worker.files import blobs, carry, cleaning, datasets, outputs, stream
from agent.worker.protocol import Call, as_worker_error
from agent.worker.run import hooks, launcher

READ_FD, WRITE_FD = 3, 4


def _configure(call: Call, env: dict[str, str]) -> None:
    os.environ.update(env)


OPERATIONS: dict[str, Callable[..., Any]] = {
    "configure": _configure,
    "survey": probe.survey,
    "probe_torch": probe.probe_torch,
    "compile": probe.check_syntax,
    "lacking": blobs.lacking,
    "missing": blobs.missing,
    "put": blobs.put,
    "start": launcher.start,
    "cancel": launcher.cancel,
    "sync": stream.sync,
    "list_runs": cleaning.list_runs,
    "remove": cleaning.remove,
    "list_jobs": probe.list_jobs,
    "fetch": stream.fetch,
    "end_of_log": outputs.end_of_log,
    "unfetched": hooks.unfetched,
    "fetched": hooks.mark_fetched,
    "carried": carry.count,
    "inventory": inventory.inventory,
    "find_nvcc": inventory.find_nvcc,
    "missing_imports": inventory.missing_imports,
    "data_look": datasets.look,
    "data_begin": datasets.begin,
    "data_put": datasets.put,
    "data_commit": datasets.commit,
    "data_remove": datasets.remove,
    "data_exists": datasets.exists,
    "exec": commands.execute,
    "exec_feed": commands.feed,
    "exec_resize": commands.resize,
}
# These finish before the next request is read, so a client can send what depends on them without waiting.
IN_ORDER = {"configure", "put", "data_put"}


def _leave() -> None:
    """The client is gone. Runs belong to their supervisors and go on."""
    commands.hang_up_all()
    os._exit(0)


class Server:
    def __init__(self, program: bytes) -> None:
        self.program = program
        self.calls: dict[int, Call] = {}
        self.writing = threading.Lock()

    def send(self, header: dict[str, Any], body: bytes = b"") -> None:
        data = memoryview(frames.encode(header, body))
        with self.writing:
            try:
                while data:
                    data = data[os.write(WRITE_FD, data) :]
            except OSError:
                _leave()

    def answer(self, call: Call, operation: str, arguments: dict[str, Any]) -> None:
        try:
            self.send({"id": call.number, "result": OPERATIONS[operation](call, **arguments)})
        except Exception as error:
            self.send({"id": call.number, "error": as_worker_error(error).as_json()})
        finally:
            del self.calls[call.number]

    def receive(self, header: dict[str, Any], body: bytes) -> None:
        if "stop" in header:
            stopping = self.calls.get(header["stop"])
            if stopping:
                stopping.stopped.set()
            return
        call = self.calls[header["id"]] = Call(header["id"], body, self.program, self.send)
        request = (call, header["op"], header["args"])
        if header["op"] in IN_ORDER:
            self.answer(*request)
        else:
            threading.Thread(target=self.answer, args=request, daemon=True).start()

    def beat(self) -> None:
        while True:
            time.sleep(frames.HEARTBEAT_S)
            self.send({})


def main(program: bytes) -> None:
    server, decoder = Server(program), frames.Decoder()
    threading.Thread(target=server.beat, daemon=True).start()
    while data := os.read(READ_FD, frames.CHUNK_BYTES):
        for header, body in decoder.feed(data):
            server.receive(header, body)
    _leave()
