"""One `flock` per device, and a first-come queue in front of them. The kernel frees both on any death."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from .calls import Refusal

GPU_LOCKS = "/tmp/gpu-experiment-locks"
_TICKET = "ticket-"


def lock(fd: int, mode: int) -> None:
    """On NFS, an exclusive lock needs a descriptor that is open for writing, and a shared one for reading."""
    try:
        fcntl.flock(fd, mode)
    except OSError as error:
        if error.errno in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
            message = f"The workdir's file system cannot lock files: {error.strerror}."
            raise Refusal("locks", message, "Set `workdir` in the profile to a folder on a local disk.") from error
        raise


def try_lock(fd: int, mode: int = fcntl.LOCK_EX) -> bool:
    try:
        lock(fd, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@contextlib.contextmanager
def exclusive(path: Path) -> Iterator[None]:
    with path.open("a") as file:
        with contextlib.suppress(OSError):  # Some shared file systems have no locks.
            fcntl.flock(file, fcntl.LOCK_EX)
        yield


class Locks:
    """The machine-wide folder for GPUs, or the workdir's own for the CPU and MPS."""

    def __init__(self, kind: str, workdir: str) -> None:
        self.path = GPU_LOCKS if kind == "cuda" else os.path.join(workdir, "runs", ".locks")
        self._ticket: tuple[str, int] | None = None

    def _open(self, name: str, create: bool) -> int:
        """Anyone may write in the folder, so no link is followed and no FIFO waited for."""
        flags = os.O_NOFOLLOW | os.O_NONBLOCK
        if create:
            with contextlib.suppress(FileExistsError):
                os.mkdir(self.path)
                os.chmod(self.path, 0o1777)
        folder = None
        try:
            folder = os.open(self.path, flags | os.O_RDONLY | os.O_DIRECTORY)
            if create:
                # Linux refuses a plain O_CREAT on another user's file in a sticky folder.
                with contextlib.suppress(FileExistsError):
                    fd = os.open(name, os.O_RDWR | os.O_CREAT | os.O_EXCL, dir_fd=folder)
                    os.fchmod(fd, 0o666)
                    return fd
                with contextlib.suppress(PermissionError):  # Off NFS, another user's file can be locked all the same.
                    return os.open(name, flags | os.O_RDWR, dir_fd=folder)
            return os.open(name, flags | os.O_RDONLY, dir_fd=folder)
        except FileNotFoundError:
            raise
        except OSError as error:
            message = f"The lock {self.path}/{name} cannot be opened: {error.strerror}."
            raise Refusal("locks", message, "It must be a plain file in a real folder. Remove it.") from error
        finally:
            if folder is not None:
                os.close(folder)

    def is_held(self, name: str) -> bool:
        try:
            fd = self._open(name, create=False)
        except FileNotFoundError:
            return False
        try:
            return not try_lock(fd, fcntl.LOCK_SH)
        finally:
            os.close(fd)

    def take(self, name: str) -> int | None:
        """A descriptor that holds the lock, or None if it is held."""
        fd = self._open(name, create=True)
        if try_lock(fd):
            return fd
        os.close(fd)
        return None

    def intrude(self, name: str) -> None:
        """Tell the holder, through the file's time stamp, that it no longer has the device to itself."""
        fd = self._open(name, create=True)
        with contextlib.suppress(OSError):
            os.utime(fd)
        os.close(fd)

    def join_queue(self, submitted_ns: int, wanted: Sequence[str]) -> None:
        name = f"{_TICKET}{submitted_ns:020d}-{os.urandom(4).hex()}"
        # Renamed once locked, or another waiter could clear it away as dead.
        fd = self._open(f".{name}", create=True)
        lock(fd, fcntl.LOCK_EX)
        os.write(fd, "\n".join(wanted).encode())
        os.rename(os.path.join(self.path, f".{name}"), os.path.join(self.path, name))
        self._ticket = name, fd

    def leave_queue(self) -> None:
        if self._ticket:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(os.path.join(self.path, self._ticket[0]))
            os.close(self._ticket[1])
            self._ticket = None

    def ahead(self) -> list[str]:
        """The tickets of the runs before this one in the queue."""
        assert self._ticket
        return sorted(name for name in os.listdir(self.path) if name.startswith(_TICKET) and name < self._ticket[0])

    def unspoken(self, names: Sequence[str], ahead: Sequence[str]) -> list[str]:
        """Those of the locks that no run ahead is waiting for."""
        left = list(names)
        for name in ahead:
            if left:  # In a long queue the first ticket settles it.
                with contextlib.suppress(OSError, Refusal), open(self._open(name, create=False), "rb") as ticket:
                    if try_lock(ticket.fileno(), fcntl.LOCK_SH):
                        os.unlink(os.path.join(self.path, name))
                    else:
                        wanted = ticket.read(2**16).decode(errors="replace").split("\n")
                        left = [one for one in left if one not in wanted]
        return left
