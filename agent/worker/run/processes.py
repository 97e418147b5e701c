"""Finds and ends all of a run's processes, including those that left its session or lost their parent."""

from __future__ import annotations

import contextlib
import os
import resource
import signal
import sys
import time
import zlib
from collections.abc import Iterator
from pathlib import Path

MARK_VARIABLE = "GPU_EXPERIMENT_MARK"
# A daemon may overwrite its environment, as redis does. So the mark is also kept in this limit, which every
# descendant inherits and Linux has ignored since 2.4.25.
_RLIMIT_LOCKS = 10
GRACE_S = 10

# Each pid with its start time, because pids are recycled.
Family = dict[int, bytes]


def _as_limit(mark: str) -> int:
    return 2**40 + zlib.crc32(os.fsencode(mark))


def _limit_of(pid: int) -> int | None:
    with contextlib.suppress(OSError):
        return resource.prlimit(pid, _RLIMIT_LOCKS)[0]
    return None


@contextlib.contextmanager
def marking(mark: str) -> Iterator[None]:
    """Whatever is started meanwhile, by any thread, belongs to the run."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError, ValueError):  # Under a lower hard limit, only the variable marks it.
            if sys.platform == "linux":
                before = resource.getrlimit(_RLIMIT_LOCKS)
                resource.setrlimit(_RLIMIT_LOCKS, (_as_limit(mark), before[1]))
                stack.callback(resource.setrlimit, _RLIMIT_LOCKS, before)
        yield


def family(mark: str, leader: int | None, known: Family) -> Family:
    """The live processes of a run. Empty where there is no /proc."""
    marker, limit = f"{MARK_VARIABLE}={mark}\0".encode(), _as_limit(mark)
    members: Family = {}
    others: dict[int, tuple[int, bytes]] = {}
    for folder in Path("/proc").glob("[0-9]*"):
        try:
            fields = (folder / "stat").read_bytes().rpartition(b") ")[2].split()
            pid, parent, session, started = int(folder.name), int(fields[1]), int(fields[3]), fields[19]
        except (OSError, IndexError):
            continue
        if fields[0] == b"Z":
            continue
        if session == leader or known.get(pid) == started or _limit_of(pid) == limit or marker in _environment(folder):
            members[pid] = started
        else:
            others[pid] = parent, started
    while children := [pid for pid, (parent, _) in others.items() if parent in members]:
        members.update({pid: others.pop(pid)[1] for pid in children})
    return members


def _environment(folder: Path) -> bytes:
    try:
        return (folder / "environ").read_bytes()
    except OSError:
        return b""


def _is_spared(pid: int, members: Family) -> bool:
    """A script saves its checkpoint on SIGTERM, and must not be brought down meanwhile by a helper's death.

    A fork of a live process, as a DataLoader's workers are, waits for its parent, and the reader of a pipe, as `tee`
    is, for its writer. srun would kill its tasks.
    """
    with contextlib.suppress(OSError, IndexError):
        name, _, rest = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")
        parent = int(rest.split()[1])
        if name.endswith(b"(srun"):
            return True
        own, parents = (Path(f"/proc/{number}/cmdline").read_bytes() for number in (pid, parent))
        return (parent in members and own == parents) or _reads_from(pid, members)
    return False


def _reads_from(pid: int, members: Family) -> bool:
    source = _opened(pid, 0)
    others = (other for other in members if other != pid)
    return source.startswith("pipe:") and any(_opened(other, end) == source for other in others for end in (1, 2))


def _opened(pid: int, descriptor: int) -> str:
    try:
        return os.readlink(f"/proc/{pid}/fd/{descriptor}")
    except OSError:
        return ""


def end(mark: str, leader: int | None, grace_s: float = GRACE_S) -> None:
    """Send SIGTERM to each process once, then SIGKILL to what is left after the grace period."""
    members = family(mark, leader, {})
    # What a script starts while it saves, such as a tar, is left to finish.
    untold, deadline = set(members), time.monotonic() + grace_s
    if not os.path.isdir("/proc/self"):
        untold = {-leader} if leader else set()
    while time.monotonic() < deadline + GRACE_S:
        reached, late = False, time.monotonic() > deadline
        due = {pid for pid in untold if not _is_spared(pid, members)}
        for target in members if os.path.isdir("/proc/self") else [-leader] if leader else []:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(target, signal.SIGTERM if target in due else signal.SIGKILL if late else 0)
                reached = True
        if not reached:
            return
        untold -= due
        time.sleep(0.05)
        members = family(mark, leader, members)


def has_gpu_open(pid: int) -> bool:
    with contextlib.suppress(OSError):
        for descriptor in Path(f"/proc/{pid}/fd").iterdir():
            with contextlib.suppress(OSError):
                if os.readlink(descriptor).startswith(("/dev/nvidia", "/dev/kfd", "/dev/dxg")):
                    return True
    return False


def oom_kills() -> int:
    """How many processes the kernel has killed for memory since it booted."""
    with contextlib.suppress(OSError):
        for line in Path("/proc/vmstat").read_text().splitlines():
            if line.startswith("oom_kill "):
                return int(line.split()[1])
    return 0
