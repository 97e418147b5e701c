"""Lists the files that a run wrote, under the names that the client gives them."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterable
from pathlib import Path

from agent.worker.files.listing import Stamps, stamp, walk
from agent.worker.folder import UNSURE, RunFolder

_HALF_WRITTEN = re.compile(r"([0-9a-f]{8}|reserve-\d+|scratch-\w+)\.part")


def _changed(files: Iterable[tuple[str, Path]], before: Stamps) -> dict[str, Path]:
    changed = {}
    for name, path in files:
        with contextlib.suppress(FileNotFoundError):  # The run may still be running.
            if before.get(name) != stamp(path):
                changed[name] = path
    return changed


def outside(folder: RunFolder) -> dict[str, Path]:
    """Return the files that were written as ../NAME."""
    files = walk(folder.top, skip={"source", *folder.own_names})
    files = (file for file in files if not (folder.is_flat and _HALF_WRITTEN.match(file[0])))
    return _changed(files, folder.read("outside.json") or {})


def written(folder: RunFolder) -> dict[str, Path]:
    pushed = folder.read("pushed.json") or {}
    files = _changed(walk(folder.source), pushed)
    for name, path in outside(folder).items():
        files[f"parent/{name}" if name in files else name] = path
    for name, path in walk(folder.collected):
        files[f"collected/{name}" if path.name in files else path.name] = path
    return files | {f"{UNSURE}/{name}": path for name, path in walk(folder.path / UNSURE)}


def links(folder: RunFolder, files: dict[str, Path]) -> dict[str, str]:
    """Return the links among the run's files, by their paths in its folder. One that stays inside is made relative."""
    found = {}
    for path in (path for path in files.values() if path.is_symlink()):
        target = os.readlink(path)
        for top in (folder.top, folder.top.resolve()):
            if Path(target).is_relative_to(top):
                target = os.path.relpath(folder.top / Path(target).relative_to(top), path.parent)
        found[_decoded(os.fsencode(path.relative_to(folder.top)))] = _decoded(os.fsencode(target))
    return found


def readable(files: dict[str, Path]) -> dict[str, Path]:
    """Return the files by their names on the client. A name in GBK is decoded, and never replaces another."""
    named = {name: path for name, path in files.items() if name.encode(errors="replace").decode() == name}
    for name in sorted(files.keys() - named.keys()):
        text = "/".join(map(_decoded, os.fsencode(name).split(b"/")))
        while text in named:
            text = f"gbk/{text}"
        named[text] = files[name]
    return named


def _decoded(name: bytes) -> str:
    try:
        return name.decode()
    except UnicodeDecodeError:
        return name.decode("gbk", "backslashreplace")
