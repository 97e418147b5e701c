"""The version of a data set that a name means to a project, and a run's own view of it.

A view is real folders of hard links, so that what a run adds there stays with the run. Small files are copied instead,
and `witness` unshares a file that Python is about to write. Another program can still write through a link, so the
links are checked before and after each run.
"""

from __future__ import annotations

import contextlib
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from agent.worker.files.listing import stamp
from agent.worker.files.outputs import Neighbours
from agent.worker.folder import OF_A_PROJECT, RunFolder, data_root, read_json
from agent.worker.protocol import StoredOrder, WorkerError

# Under such a name, another project's data set is not the one that is meant.
_GENERIC = re.compile(r"(?i)_?(data|data_?sets?|inputs?|raw|files|assets|cache|models?|weights|checkpoints?|数据集?)")

COPIED_BYTES, COPIED_FILES = 4 * 2**20, 200
DATA = ".data"  # The run's $GPU_EXPERIMENT_DATA: beside `source`, so that a new file in it is an output.


def link_for(workdir: str, name: str, project: str) -> Path:
    """Return `data/NAME@PROJECT` if the project has pushed it. Else `data/NAME`, unless that could be the wrong one."""
    root = data_root(workdir)
    own = root / (name if OF_A_PROJECT.fullmatch(name) else f"{name}@{project}")
    versions = {os.readlink(link) for link in links_of(workdir, name)[1:]}
    is_unclear = len(versions) > 1 or (versions and _GENERIC.fullmatch(name))
    return own if own.is_symlink() or is_unclear or own.name == name else root / name


def links_of(workdir: str, name: str) -> list[Path]:
    """Return `data/NAME`, which leads to the latest push from any project, and then each project's link."""
    named = (link for link in data_root(workdir).glob("*@*") if link.name.rpartition("@")[0] == name)
    return [data_root(workdir) / name, *(link for link in named if OF_A_PROJECT.fullmatch(link.name))]


def visible(workdir: str, project: str) -> dict[str, Path]:
    """Return the data sets that the project reaches by a plain name."""
    names = [link.name for link in data_root(workdir).glob("[!.]*")]
    names = [match["name"] if (match := OF_A_PROJECT.fullmatch(name)) else name for name in names]
    return {name: link for name in sorted(set(names)) if (link := link_for(workdir, name, project)).exists()}


def manifest_of(tree: str) -> dict[str, list[Any]] | None:
    """Return a pushed data set's manifest. None for a folder of the host's own, which is linked as it is."""
    return read_json(Path(tree).with_name("manifest.json")) if Path(tree).match(".store/*/*/tree") else None


def lay_out(draft: RunFolder, order: StoredOrder) -> None:
    """Put the run's data sets in its folder, and record them in the order's `views` and `pinned`."""
    views: dict[str, str] = {}
    for name, target in order["links"].items():
        place, manifest = draft.source / name, manifest_of(target)
        if not os.path.isdir(target):
            raise WorkerError("rejected", f"The data for {name} was replaced before the run started.", "Run it again.")
        is_view = manifest is not None and target not in views
        if os.path.lexists(place) and not (is_view and place.is_dir() and not place.is_symlink()):
            raise WorkerError("rejected", f"The resumed run wrote {name}, where data is to go.", "Use --data DIR:PATH.")
        place.parent.mkdir(parents=True, exist_ok=True)
        if manifest is not None and is_view:
            _mirror(target, manifest, place)
            views[target] = name
        else:
            place.symlink_to(os.path.relpath(draft.source / views[target], place.parent) if target in views else target)
    trees = {name: os.path.realpath(link) for name, link in visible(draft.workdir, order["project"]).items()}
    viewed = {os.path.realpath(tree): f"../source/{name}" for tree, name in views.items()}
    (draft.top / DATA).mkdir(exist_ok=True)
    for name, tree in trees.items():
        with contextlib.suppress(FileExistsError):  # The resumed run made a folder of that name.
            (draft.top / DATA / name).symlink_to(viewed.get(tree, tree))
    order["views"] = {name: tree for tree, name in views.items()}
    order["pinned"] = [*trees.values(), *viewed]


def _mirror(tree: str, manifest: dict[str, list[Any]], place: Path) -> None:
    """Link or copy a data set's files into `place`. What a resumed run has there already stays."""
    for folder in {os.path.dirname(name) for name in manifest}:
        (place / folder).mkdir(parents=True, exist_ok=True)
    room = COPIED_BYTES
    for number, (name, entry) in enumerate(sorted(manifest.items(), key=lambda item: item[1][2][1])):
        source, target, room = f"{tree}/{name}", f"{place}/{name}", room - entry[2][1]
        if room >= 0 and number < COPIED_FILES and not os.path.lexists(target):
            shutil.copy2(source, target)
            if stamp(Path(source)) != entry[2]:
                raise _changed(f"{place.name}/{name}")
            continue
        with contextlib.suppress(FileExistsError):
            try:
                os.link(source, target)
            except FileNotFoundError:
                raise _changed(f"{place.name}/{name}") from None
            except OSError:  # Some network and FUSE file systems have no hard links.
                os.symlink(source, target)


def _changed(name: str) -> WorkerError:
    message = f"Another run changed {name} in place, so this run's data is not what was pushed."
    return WorkerError("rejected", message, "Run it again: the push restores the file.")


class _ViewedFile(NamedTuple):
    name: str
    original: str  # In the data set.
    digest: str  # As it was pushed.
    status: os.stat_result
    is_intact: bool

    @property
    def is_shared(self) -> bool:
        return os.path.exists(self.original) and os.path.samestat(self.status, os.stat(self.original))


def _files(folder: RunFolder) -> Iterator[_ViewedFile]:
    for place, tree in folder.order["views"].items():
        for name, (_, digest, pushed) in (manifest_of(tree) or {}).items():
            with contextlib.suppress(OSError):
                status = os.stat(f"{folder.source}/{place}/{name}")
                is_intact = [status.st_mtime_ns, status.st_size] == pushed
                yield _ViewedFile(f"{place}/{name}", f"{tree}/{name}", digest, status, is_intact)


def require_intact(folder: RunFolder) -> None:
    for file in _files(folder):
        if not file.is_intact and file.is_shared:
            raise _changed(file.name)


def release(folder: RunFolder, has_run: bool) -> tuple[dict[str, str], str | None]:
    """Remove what is not the run's output. Returns the pushed digests of the rest, and any conflict between runs."""
    overwritten, conflict, neighbours = {}, None, Neighbours(folder)
    for file in _files(folder):
        if file.is_intact or (not has_run and file.is_shared):
            os.unlink(folder.source / file.name)
            continue
        overwritten[file.name] = file.digest
        for other in neighbours.running_at(file.status.st_mtime_ns) if file.is_shared else ():
            if any(os.path.samestat(file.status, theirs.status) for theirs in _files(other)):
                conflict = f"{file.name} was changed in place while two runs were using it. Let each write a new file."
    return overwritten, conflict
