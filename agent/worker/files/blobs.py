"""Pushed files, stored by content hash so that nothing is sent twice."""

from __future__ import annotations

import contextlib
import errno
import functools
import hashlib
import os
import time
from pathlib import Path

from agent.worker.files.listing import file_digest
from agent.worker.locks import Pulse
from agent.worker.protocol import Call, WorkerError, expand

_FOLDERS = ("blobs", "runs", "data")
_pulse = functools.lru_cache(Pulse.of_host)


def make_workdir(workdir: str) -> None:
    try:
        Path(workdir).mkdir(mode=0o700, parents=True, exist_ok=True)
    except FileNotFoundError as error:  # As under /proc.
        raise PermissionError(errno.EPERM, "it cannot be made", workdir) from error
    for name in _FOLDERS:
        Path(workdir, name).mkdir(mode=0o700, exist_ok=True)
    # A local workdir may lie inside a project, and must not be committed or pushed with it.
    for ignore in (Path(workdir, name, ".gitignore") for name in _FOLDERS):
        if not ignore.exists():
            ignore.write_text("*\n")


def blob_path(workdir: str, digest: str) -> Path:
    return Path(workdir, "blobs", digest)


def lacking(call: Call, workdir: str, sizes: dict[str, int]) -> list[str]:
    """Return the digests that the host lacks or has damaged copies of. Nothing is created."""
    return [digest for digest, size in sizes.items() if not _is_whole(blob_path(expand(workdir), digest), size)]


def _is_whole(blob: Path, size: int) -> bool:
    """Check a blob's size, and once after each boot its content: a power cut can leave it full of zeros."""
    if not blob.is_file() or (status := blob.stat()).st_size != size:
        return False
    if status.st_mtime < time.time() - time.monotonic():
        if file_digest(blob) != blob.name:
            return False
        with contextlib.suppress(OSError):
            os.utime(blob)
    return True


def missing(call: Call, workdir: str, sizes: dict[str, int]) -> list[str]:
    """Return what `lacking` does, and prepare the workdir for those files."""
    make_workdir(workdir)
    _pulse(workdir).beat()
    for part in Path(workdir, "blobs").glob("*.part"):  # Left by an upload that was cut.
        with contextlib.suppress(OSError):
            if part.stat().st_mtime < time.time() - 3600:
                part.unlink()
    return lacking(call, workdir, sizes)


def put(call: Call, workdir: str, digest: str, upload: str, offset: int, last: bool) -> None:
    """Store one chunk. The blob appears only when it is whole."""
    _pulse(workdir).beat()  # A resumed run's checkpoints can take longer to send than `idle_minutes`.
    part = blob_path(workdir, f"{digest}.{upload}.part")
    if not os.path.isdir(os.path.dirname(part)):
        make_workdir(workdir)
    try:
        with part.open("r+b" if offset else "wb") as file:
            file.seek(offset)
            file.write(call.body)
        if last:
            if (file_digest(part) if offset else hashlib.sha256(call.body).hexdigest()) != digest:
                raise WorkerError("changed", "A file changed while it was being sent.", "Run the command again.")
            os.replace(part, blob_path(workdir, digest))
    except Exception:
        part.unlink(missing_ok=True)
        raise
