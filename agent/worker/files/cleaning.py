"""Removes runs from the host, but only those of which the client proves that it has every byte."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import time
from pathlib import Path
from typing import Any

from agent.worker.files import outputs
from agent.worker.files.listing import file_digest, walk
from agent.worker.folder import ENDED, STREAMS, RunFolder, status_of
from agent.worker.locks import Pulse
from agent.worker.protocol import Call
from agent.worker.run.launcher import DRAFT


def list_runs(call: Call, workdir: str) -> list[str]:
    # An interrupted start leaves a draft, perhaps with copies of checkpoints.
    for draft in Path(workdir).glob(f"runs/{DRAFT}*"):
        with contextlib.suppress(OSError):
            if draft.is_dir() and draft.stat().st_mtime < time.time() - 24 * 3600:
                shutil.rmtree(draft)
    return sorted(path.name for path in Path(workdir).glob("runs/[!.]*"))


def remove(call: Call, workdir: str, run_id: str, offsets: dict[str, int]) -> dict[str, Any]:
    """Remove a run that the client has whole. The body is the JSON of the `digests` and `links` that it has."""
    folder, theirs, kept = RunFolder.of(workdir, run_id), json.loads(call.body), {"removed": False, "bytes": 0}
    if status_of(folder)["state"] not in (*ENDED, "unstarted"):
        return kept
    _make_writable(folder.top)
    streams = {name: (folder.path / name).stat().st_size for name in STREAMS if (folder.path / name).exists()}
    if not streams.items() <= offsets.items():
        return kept
    pulse, files = Pulse.of_host(workdir), outputs.readable(outputs.written(folder))
    for name, path in files.items():
        pulse.beat()
        if path.is_file() and not path.is_symlink():
            if name not in theirs["digests"] or not os.access(path, os.R_OK):
                return kept
            if file_digest(path) != theirs["digests"][name]:
                return {**kept, "problem": f"{path} differs from the fetched copy"}
    if not (links := outputs.links(folder, files)).items() <= theirs["links"].items():
        return {**kept, "links": links}
    freed = sum(path.lstat().st_size for _, path in walk(folder.top))
    try:
        shutil.rmtree(folder.top)
    except OSError as error:
        return {**kept, "problem": f"{error.filename} cannot be removed: {error.strerror}"}
    return {"removed": True, "bytes": freed}


def _make_writable(root: Path) -> None:
    """Undo what caches such as Go's do, which make their folders read-only."""
    for parent, folders, _ in os.walk(root):
        for path in (Path(parent, name) for name in folders):
            if not (path.is_symlink() or os.access(path, os.R_OK | os.W_OK | os.X_OK)):
                with contextlib.suppress(OSError):
                    path.chmod(path.stat().st_mode | 0o700)
