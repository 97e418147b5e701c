"""The worker's loop: reads requests from the channel and answers each as soon as it can."""

from __future__ import annotations

import hashlib
import importlib
import os
import sys
import threading
import time
from typing import Any

from agent.worker import protocol
from agent.worker.protocol import Call, as_worker_error

READ_FD, WRITE_FD = 3, 4
# Each is a module and a function in it. A module is compiled and loaded on first use.
OPERATIONS = {
    "configure": "serve.configure",
    "survey": "probe.survey",
    "probe_torch": "probe.probe_torch",
    "compile": "probe.check_syntax",
    "lacking": "files.blobs.lacking",
    "missing": "files.blobs.missing",
    "put": "files.blobs.put",
    "start": "run.launcher.start",
    "cancel": "run.launcher.cancel",
    "sync": "files.stream.sync",
    "fetch": "files.stream.fetch",
    "grown": "files.stream.grown",
    "end_of_log": "files.stream.end_of_log",
    "list_runs": "files.cleaning.list_runs",
    "remove": "files.cleaning.remove",
    "list_jobs": "slurm.jobs.list_unfinished",
    "unfetched": "run.hooks.unfetched",
    "fetched": "run.hooks.mark_fetched",
    "carried": "files.carry.count",
    "inventory": "inventory.inventory",
    "find_nvcc": "inventory.find_nvcc",
    "missing_imports": "inventory.missing_imports",
    "python": "environment.look",
    "describe_packages": "environment.describe",
    "download_wheels": "environment.download_wheels",
    "build_environment": "environment.build",
    "remove_environments": "environment.remove_unused",
    "data_look": "files.datasets.look",
    "data_begin": "files.datasets.begin",
    "data_put": "files.datasets.put",
    "data_commit": "files.datasets.commit",
    "data_remove": "files.datasets.remove",
    "data_exists": "files.datasets.exists",
    "exec": "shell.execute",
    "exec_feed": "shell.feed",
    "exec_resize": "shell.resize",
}
# These finish before the next request is read, so a client can send what depends on them without waiting.
IN_ORDER = {"configure", "put", "data_put"}


def configure(call: Call, env: dict[str, str], workdir: str | None = None) -> None:
    os.environ.update(env)
    if workdir:
        version = hashlib.sha256(call.program + sys.version.encode()).hexdigest()[:16]
        globals()["__loader__"].use_cache(os.path.join(protocol.expand(workdir), "blobs", f"worker-{version}"))


def load(operation: str) -> Any:
    module, _, function = OPERATIONS[operation].rpartition(".")
    return getattr(importlib.import_module(f"agent.worker.{module}"), function)


def _leave() -> None:
    """Exit, since the client is gone. Runs belong to their supervisors and continue."""
    if hang_up := getattr(sys.modules.get("agent.worker.shell"), "hang_up_all", None):
        hang_up()
    os._exit(0)


class Server:
    def __init__(self, program: bytes) -> None:
        self.program = program
        self.calls: dict[int, Call] = {}
        self.writing = threading.Lock()

    def send(self, header: dict[str, Any], body: bytes = b"") -> None:
        data = memoryview(protocol.encode(header, body))
        with self.writing:
            try:
                while data:
                    data = data[os.write(WRITE_FD, data) :]
            except OSError:
                _leave()

    def answer(self, call: Call, operation: str, arguments: dict[str, Any]) -> None:
        try:
            self.send({"id": call.number, "result": load(operation)(call, **arguments)})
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
            time.sleep(protocol.HEARTBEAT_S)
            self.send({})


def main(program: bytes) -> None:
    server, decoder = Server(program), protocol.Decoder()
    threading.Thread(target=server.beat, daemon=True).start()
    while data := os.read(READ_FD, protocol.CHUNK_BYTES):
        for header, body in decoder.feed(data):
            server.receive(header, body)
    _leave()
