"""Atomic writes, locks and listings, on which every stored file relies."""

import os
import re
import shutil
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from agent.core.errors import HostError, LabError
from agent.worker.files.download import download as download
from agent.worker.files.listing import file_digest as file_digest
from agent.worker.files.listing import is_named as is_named
from agent.worker.files.listing import walk

T = TypeVar("T")
list_files = walk  # Both ends must agree on a folder's files, so they share the worker's code.
LOCK_TIMEOUT_S = 120
_TURNS: "WeakValueDictionary[Path, threading.Lock]" = WeakValueDictionary()


def write_atomically(path: Path, content: bytes | str) -> None:
    """Readers see the old file or the new one, never a part. A link, and the file's mode, are kept."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    part = path.with_name(f".{os.urandom(6).hex()}.part")
    try:
        with part.open("xb") as file:
            file.write(content if isinstance(content, bytes) else content.encode(errors="replace"))
            file.flush()
            os.fsync(file.fileno())
        with suppress(FileNotFoundError):
            shutil.copymode(path, part)
        part.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        with suppress(OSError):
            part.unlink()


def ignore_in_git(folder: Path, names: Iterable[str]) -> None:
    """Add files below `folder` to its .gitignore."""
    lines = ["/" + re.sub(r"([\\*?\[ ])", r"\\\1", name).replace("\n", "?") + "\n" for name in names]
    if lines:
        with (folder / ".gitignore").open("ab") as file:
            file.write(os.fsencode("".join(lines)))


@contextmanager
def locked(folder: Path, instead_of_waiting: LabError | None = None) -> Iterator[None]:
    """Exclude other threads and processes from `folder`'s files. Not re-entrant."""
    from filelock import FileLock, Timeout

    folder.mkdir(parents=True, exist_ok=True)
    timeout_s = 0 if instead_of_waiting else LOCK_TIMEOUT_S
    # Threads queue here first. Polling the file, they would starve the one that holds it of the GIL.
    turn = _TURNS.setdefault(folder, threading.Lock())
    try:
        if not turn.acquire(timeout=timeout_s):
            raise Timeout(str(folder))
        try:
            with FileLock(folder / ".lock", timeout=timeout_s, poll_interval=0.02):
                yield
        finally:
            turn.release()
    except Timeout as error:
        if instead_of_waiting:
            raise instead_of_waiting from error
        message = f"Another process has held {folder / '.lock'} for {LOCK_TIMEOUT_S} s."
        raise HostError("locked", message, "Resume or end that process, then run the command again.") from error


async def uninterrupted(function: Callable[..., T], *arguments: Any) -> T:
    """Call `function` in a thread. A cancellation waits until it has returned, so the caller knows what was written."""
    import asyncio

    future, cancelled = asyncio.get_running_loop().run_in_executor(None, function, *arguments), None
    while not future.done():
        try:
            await asyncio.wait([future])
        except asyncio.CancelledError as error:
            cancelled = error
    result = future.result()
    if cancelled:
        raise cancelled
    return result
