"""Puts an earlier run's files in place for the run that resumes it."""

from __future__ import annotations

import os
import shutil
from pathlib import Path

from agent.worker.files import outputs
from agent.worker.files.listing import walk
from agent.worker.folder import OWN, RunFolder
from agent.worker.protocol import Call, StoredOrder, WorkerError


def _files(earlier: RunFolder) -> dict[str, Path]:
    """Return what a run wrote and what it was itself resumed with, by their paths in its folder."""
    names = {path.relative_to(earlier.top).as_posix() for path in outputs.written(earlier).values()}
    names |= set(earlier.read("carried.json") or ())
    files = {name: earlier.top / name for name in names if name.partition("/")[0] not in ("ranks", *earlier.own_names)}
    if earlier.is_flat:  # It wrote into its data sets, and has copies of those files.
        for place, tree in earlier.order["links"].items():
            copies = () if place.startswith("../") else walk(earlier.collected / tree.lstrip("/"))
            files |= {f"source/{place}/{name}": path for name, path in copies}
    return {name: path for name, path in sorted(files.items()) if path.is_file() or path.is_symlink()}


def count(call: Call, workdir: str, run_id: str) -> int | None:
    """Count the files that a resumed run would start with. None if the host no longer has the run."""
    earlier = RunFolder.of(workdir, run_id)
    return len(_files(earlier)) if earlier.source.is_dir() else None


def place(draft: RunFolder, earlier: RunFolder, run_id: str, order: StoredOrder) -> None:
    """Copy the earlier run's files, or move them from `carried/` if the client has sent them instead."""
    sent = draft.path / "carried"
    if not (sent.is_dir() or earlier.source.is_dir()):
        raise WorkerError("rejected", f"Run {earlier.run_id} has just been removed from the host.", "Resume it again.")
    for name, leads_to in order["carried_links"].items() if sent.is_dir() else ():
        link = sent.resolve() / name
        if link.parent.resolve() == link.parent and not os.path.lexists(link):  # Never by way of another link.
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(leads_to)
    files = dict(walk(sent)) if sent.is_dir() else _files(earlier)
    users = {f"source/{name}" for name in (order["script"], *order["edited"])}
    names = [name for name in files if name not in users and name.partition("/")[0] != OWN]
    for name in names:
        source, target = files[name], draft.top / name
        target.parent.mkdir(parents=True, exist_ok=True)
        target.unlink(missing_ok=True)
        if source.is_symlink():  # Such as latest.pt, which should lead to this run's copy.
            os.symlink(os.readlink(source).replace(earlier.run_id, run_id), target)
        elif sent.is_dir():
            os.replace(source, target)
        else:
            # A copy: the script may rewrite it in place. Its date stays, since scripts pick the newest checkpoint.
            shutil.copy2(source, target)
    shutil.rmtree(sent, ignore_errors=True)
    draft.write("carried.json", names)
