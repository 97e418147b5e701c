"""Lists, matches and hashes files. The client uses this too, since both ends must agree."""

from __future__ import annotations

import fnmatch
import hashlib
import os
from collections.abc import Collection, Iterator
from pathlib import Path

from agent.worker.protocol import CHUNK_BYTES

Stamps = dict[str, list[int]]


def stamp(path: Path) -> list[int]:
    status = path.lstat()
    return [status.st_mtime_ns, status.st_size]


def walk(root: Path, skip: Collection[str] = ()) -> Iterator[tuple[str, Path]]:
    """Yield everything under `root` but folders, by relative name, shallow first. No link is followed."""
    for parent, folders, files in os.walk(root):
        folder = Path(parent)
        here, prefix = (skip, "") if folder == root else ((), f"{folder.relative_to(root).as_posix()}/")
        folders[:] = sorted(name for name in folders if name not in ("__pycache__", *here))
        files = [name for name in files if name not in here]
        links = [name for name in folders if os.path.islink(os.path.join(parent, name))]
        for name in sorted(files + links):
            yield prefix + name, folder / name


def file_digest(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(CHUNK_BYTES):
            digest.update(chunk)
    return digest.hexdigest()


def is_named(pattern: str, name: str) -> bool:
    """Whether the pattern matches a file's whole name, its last part, or a folder that holds it."""
    pattern, path = pattern.removeprefix("./").rstrip("/"), Path(name)
    forms = {name, path.name, *map(str, path.parents)}
    return pattern in forms or any(
        fnmatch.fnmatchcase(form, glob) for form in forms for glob in (pattern, pattern.replace("**/", ""))
    )
