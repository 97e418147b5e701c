"""Starts a run's processes on one node, and finds and ends them all, even those that left its session or parent."""

from __future__ import annotations

import contextlib
import os
import re
import resource
import select
import shutil
import signal
import subprocess
import sys
import threading
import time
import zlib
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from agent.worker import proc
from agent.worker.folder import RunFolder, read_end
from agent.worker.protocol import CHUNK_BYTES
from agent.worker.secrets import Masker

MARK_VARIABLE = "GPU_EXPERIMENT_MARK"
# A daemon may overwrite its environment, as redis does. So the mark is also kept in this limit, which every
# descendant inherits and Linux has ignored since 2.4.25.
_RLIMIT_LOCKS = 10
GRACE_S = 10

# Each pid with its start time, because pids are recycled.
Family = dict[int, bytes]

QUOTED_BYTES = 32 * 2**10
QUIET_MS = 200


def _as_limit(mark: str) -> int:
    return 2**40 + zlib.crc32(os.fsencode(mark))


def _limit_of(pid: int) -> int | None:
    with contextlib.suppress(OSError):
        return resource.prlimit(pid, _RLIMIT_LOCKS)[0]
    return None


@contextlib.contextmanager
def marking(mark: str) -> Iterator[None]:
    """Mark every process that is started in this block, by any thread, as the run's."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError, ValueError):  # Under a lower hard limit, only the variable marks it.
            if sys.platform == "linux":
                before = resource.getrlimit(_RLIMIT_LOCKS)
                resource.setrlimit(_RLIMIT_LOCKS, (_as_limit(mark), before[1]))
                stack.callback(resource.setrlimit, _RLIMIT_LOCKS, before)
        yield


def family(mark: str, leader: int | None, known: Family) -> Family:
    """Return the live processes of a run. Empty where there is no /proc."""
    marker, limit = f"{MARK_VARIABLE}={mark}\0".encode(), _as_limit(mark)
    members: Family = {}
    others: dict[int, proc.ProcessStat] = {}
    for pid in sorted(proc.pids()):
        process = proc.stat(pid)
        if process is None or process.state == b"Z":
            continue
        is_known = process.session == leader or known.get(pid) == process.started
        if is_known or _limit_of(pid) == limit or marker in proc.read(pid, "environ"):
            members[pid] = process.started
        else:
            others[pid] = process
    while children := [pid for pid, process in others.items() if process.parent in members]:
        members.update({pid: others.pop(pid).started for pid in children})
    return members


def _is_spared(pid: int, members: Family) -> bool:
    """Whether a process must not get SIGTERM yet, since its death could interrupt a script that is saving.

    A fork, such as a DataLoader's worker, waits for its parent to exit. The reader of a pipe, such as `tee`, waits for
    its writer. srun would kill its tasks.
    """
    process = proc.stat(pid)
    if process is None:
        return False
    is_fork = process.parent in members and proc.read(pid, "cmdline") == proc.read(process.parent, "cmdline")
    return process.name == b"srun" or is_fork or _reads_from(pid, members)


def _reads_from(pid: int, members: Family) -> bool:
    source = proc.open_file(pid, 0)
    outputs = (proc.open_file(other, end) for other in members if other != pid for end in (1, 2))
    return source.startswith("pipe:") and source in outputs


def end(mark: str, leader: int | None, grace_s: float = GRACE_S) -> None:
    """Send SIGTERM to each process once, then SIGKILL to what is left after the grace period."""
    members = family(mark, leader, {})
    # What a script starts while it saves, such as a tar, is left to finish.
    group = [-leader] if leader else []  # All that can be reached without /proc.
    untold, deadline = set(members if proc.EXISTS else group), time.monotonic() + grace_s
    while time.monotonic() < deadline + GRACE_S:
        reached, late = False, time.monotonic() > deadline
        due = {pid for pid in untold if not _is_spared(pid, members)}
        for target in members if proc.EXISTS else group:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(target, signal.SIGTERM if target in due else signal.SIGKILL if late else 0)
                reached = True
        if not reached:
            return
        untold -= due
        time.sleep(0.05)
        members = family(mark, leader, members)


def has_gpu_open(pid: int) -> bool:
    return any(path.startswith(("/dev/nvidia", "/dev/kfd", "/dev/dxg")) for path in proc.open_files(pid))


def oom_kills() -> int:
    """Return how many processes the kernel has killed for memory since it booted."""
    count = re.search(rb"(?m)^oom_kill (\d+)", proc.read_file("/proc/vmstat"))
    return int(count[1]) if count else 0


def path_with_python(spare: Path | None = None) -> str:
    """Return a PATH on which a command's `python` is the profile's, even if that was given by its full name.

    `spare` holds stand-ins for programs that the host lacks. Debian has only `python3`, so there it gets a link.
    """
    folders, own = os.environ.get("PATH", os.defpath).split(os.pathsep), os.path.dirname(sys.executable)
    path = os.pathsep.join(folders if own in folders else [own, *folders])
    if spare and not shutil.which("python", path=path):
        with contextlib.suppress(OSError):  # Another node may have come first.
            spare.mkdir(exist_ok=True)
            (spare / "python").symlink_to(sys.executable)
    return f"{path}{os.pathsep}{spare}" if spare and spare.exists() else path


def log_path(folder: RunFolder, rank: int) -> Path:
    """Return a rank's log. Each has one writer, which a shared file system needs."""
    return folder.path / "log.txt" if rank == 0 else folder.top / f"ranks/rank-{rank}.log"


class Ranks:
    """The script alone, or one copy of it for each rank."""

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
            cwd=self._folder.cwd,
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
        end(self._folder.mark, self.children[0].pid if self.children else None, grace_s)
        for pump in self._pumps:
            pump.join(timeout=5)


def quote_logs(folder: RunFolder, ranks: Sequence[int]) -> None:
    """Copy the ends of other ranks' logs into the main one, where a failure is looked for."""
    with log_path(folder, 0).open("ab") as main:
        for rank in filter(None, ranks):
            lines = read_end(log_path(folder, rank), QUOTED_BYTES).splitlines()
            main.writelines(b"[rank %d] %s\n" % (rank, line) for line in lines)
