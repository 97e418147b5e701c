"""A run's processes on one node: the script alone, or one copy of it for each rank."""

from __future__ import annotations

import os
import select
import subprocess
import threading
import time
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import IO, Any

from agent.worker.folder import RunFolder, read_end
from agent.worker.protocol import CHUNK_BYTES
from agent.worker.run import processes
from agent.worker.secrets import Masker

QUOTED_BYTES = 32 * 2**10
QUIET_MS = 200


def log_path(folder: RunFolder, rank: int) -> Path:
    """Return a rank's log. Each has one writer, which a shared file system needs."""
    return folder.path / "log.txt" if rank == 0 else folder.top / f"ranks/rank-{rank}.log"


class Ranks:
    def __init__(
        self, folder: RunFolder, argv: Sequence[str], inherited: Sequence[int], secrets: Collection[str]
    ) -> None:
        self._secrets = secrets
        self._folder, self._argv, self._inherited = folder, argv, inherited
        self._pumps: list[threading.Thread] = []
        self.children: list[subprocess.Popen[bytes]] = []
        self.exits: list[dict[str, Any]] = []  # The rank, its status and the time, as each ends.
        self.changed = threading.Event()
        self.disk_full = False
        self.printed_at = time.monotonic()

    def spawn(self, rank: int, environment: dict[str, str]) -> None:
        path = log_path(self._folder, rank)
        path.parent.mkdir(exist_ok=True)
        log = path.open("ab", buffering=0)
        # A pipe, not the file: `echo x > /dev/stderr` would truncate a file. The script inherits the
        # locks, so they last as long as it does even if the supervisor is killed.
        child = subprocess.Popen(
            self._argv,
            cwd=self._folder.source,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            pass_fds=self._inherited,
            start_new_session=True,
        )
        self.children.append(child)
        self._pumps.append(threading.Thread(target=self._pump, args=(child.stdout, log), daemon=True))
        self._pumps[-1].start()
        threading.Thread(target=self._await_exit, args=(rank, child), daemon=True).start()

    def _pump(self, pipe: IO[bytes], log: IO[bytes]) -> None:
        masker, more, waiting = Masker(self._secrets), True, select.poll()
        waiting.register(pipe, select.POLLIN)
        with log:
            while more:
                if masker.held and not waiting.poll(QUIET_MS):
                    chunk = masker.pause()
                else:
                    chunk = os.read(pipe.fileno(), CHUNK_BYTES)
                    self.printed_at, more, chunk = time.monotonic(), bool(chunk), masker.feed(chunk)
                try:
                    while chunk:
                        chunk = chunk[log.write(chunk) :]
                except OSError:  # Keep reading: a full disk should cost the log, not the run.
                    self.disk_full = True

    def _await_exit(self, rank: int, child: subprocess.Popen[bytes]) -> None:
        self.exits.append({"rank": rank, "code": child.wait(), "at": time.time()})
        self.changed.set()

    @property
    def ended(self) -> bool:
        return len(self.exits) == len(self.children)

    @property
    def failures(self) -> list[dict[str, Any]]:
        return [end for end in self.exits if end["code"]]

    def signal(self, number: int) -> None:
        for child in self.children:
            child.send_signal(number)

    def end(self, grace_s: float) -> None:
        """End whatever is left, including what a finished script left behind."""
        processes.end(self._folder.mark, self.children[0].pid if self.children else None, grace_s)
        for pump in self._pumps:
            pump.join(timeout=5)


def quote_logs(folder: RunFolder, ranks: Sequence[int]) -> None:
    """Copy the ends of other ranks' logs into the main one, where a failure is looked for."""
    with log_path(folder, 0).open("ab") as main:
        for rank in filter(None, ranks):
            lines = read_end(log_path(folder, rank), QUOTED_BYTES).splitlines()
            main.writelines(b"[rank %d] %s\n" % (rank, line) for line in lines)
