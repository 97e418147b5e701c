"""Data sets that stay on the host. `data/NAME@PROJECT` is a link to one whole version, and a push swaps it last.

Versions share their unchanged files as hard links. What a cut push had sent waits in `incoming/` for the next.
"""

from __future__ import annotations

import json
import os
import shutil
from pathlib import Path
from typing import Any

from agent.worker.files import blobs, views
from agent.worker.files.listing import file_digest, stamp, walk
from agent.worker.folder import ENDED, OF_A_PROJECT, RunFolder, data_root, read_json, status_of, write_json
from agent.worker.locks import Pulse, exclusive
from agent.worker.protocol import CHUNK_BYTES, Call, WorkerError, expand


def _raced() -> WorkerError:
    return WorkerError("raced", "The data set changed on the host during the push.", "Push it again.")


def _version(link: Path) -> Path | None:
    """The folder that has the version's `tree`, `manifest.json` and `about.json`."""
    return (link.parent / os.readlink(link)).parent if link.is_symlink() else None


class _Store:
    def __init__(self, workdir: str, name: str, project: str, or_any: bool = False) -> None:
        """With `or_any`, a project that has no such set starts from another's, so that equal files are not sent."""
        self.workdir, qualified = os.path.abspath(expand(workdir)), OF_A_PROJECT.fullmatch(name)
        self.name = qualified["name"] if qualified else name
        self.own = data_root(self.workdir) / (name if qualified else f"{name}@{project}")
        self.link = views.link_for(self.workdir, name, project)
        self.link = self.links[0] if or_any and not self.link.is_symlink() else self.link
        self.path = self.link.with_name(".store") / self.name
        self.incoming = self.path / "incoming"

    @property
    def links(self) -> list[Path]:
        return views.links_of(self.workdir, self.name)

    @property
    def current(self) -> Path | None:
        return _version(self.link)

    def about(self) -> dict[str, Any] | None:
        current = self.current
        about = read_json(current / "about.json") if current else None
        return {**about, "path": str(current / "tree")} if current and about else None

    def intact(self) -> dict[str, list[Any]]:
        """Return the files that are as they were pushed, each with the client's stamp, its digest and our stamp."""
        current = self.current
        if current is None:
            return {}
        found, tree = {}, f"{current}/tree/"
        for name, entry in (read_json(current / "manifest.json") or {}).items():
            try:
                status = os.lstat(tree + name)
            except OSError:
                continue
            if [status.st_mtime_ns, status.st_size] == entry[2]:
                found[name] = entry
        return found


def look(call: Call, workdir: str, name: str, project: str, own: bool = False) -> dict[str, Any] | None:
    """Describe the data set that the name means to the project, if any, and say whether it is undamaged."""
    store = _Store(workdir, name, project)
    about = store.about() if store.link == store.own or not own else None
    return about and {**about, "intact": len(store.intact()) == about["files"]}


def begin(call: Call, workdir: str, name: str, project: str) -> int:
    """Tell the client which files the host has already, and return the free bytes."""
    store = _Store(workdir, name, project, or_any=True)
    blobs.make_workdir(store.workdir)
    if (latest := store.links[0]).exists() and not latest.is_symlink():
        raise WorkerError("data", f"{latest} was not made by a push.", "Move it away, or choose another --name.")
    store.incoming.mkdir(parents=True, exist_ok=True)
    files = {file: entry[:2] for file, entry in store.intact().items()}
    staged = {entry.name: entry.stat().st_size for entry in os.scandir(store.incoming)}
    text = json.dumps({"files": files, "staged": staged}).encode()
    for at in range(0, len(text), CHUNK_BYTES):
        call.emit("holdings", text[at : at + CHUNK_BYTES])
    return shutil.disk_usage(store.incoming).free


def put(call: Call, workdir: str, name: str, project: str, pieces: list[list[Any]]) -> None:
    """Stage the body, which holds pieces of any number of files."""
    store, body = _Store(workdir, name, project), memoryview(call.body)
    Pulse.of_host(store.workdir).beat()
    for key, offset, length in pieces:
        try:
            descriptor = os.open(f"{store.incoming}/{key}", os.O_WRONLY | os.O_CREAT, 0o644)
        except FileNotFoundError:
            raise _raced() from None
        with open(descriptor, "wb") as file:
            if file.seek(0, os.SEEK_END) < offset:
                raise _raced()
            file.seek(offset)
            file.write(body[:length])
        body = body[length:]


def commit(
    call: Call, workdir: str, name: str, project: str, plan: str, about: dict[str, Any]
) -> dict[str, Any] | None:
    """Build the version that the staged file `plan` describes, and make it the current one."""
    with exclusive(_Store(workdir, name, project).path / ".lock"):
        store, held = _Store(workdir, name, project, or_any=True), look(call, workdir, name, project, own=True)
        if held and held["intact"] and held["fingerprint"] == about["fingerprint"]:
            return held  # Another push came first, and its run may be about to link that version.
        version = store.path / os.urandom(6).hex()
        try:
            manifest = _build(store, version / "tree", json.loads((store.incoming / plan).read_bytes()))
            write_json(version / "manifest.json", manifest)
            write_json(version / "about.json", about)
            # Projects that were given the same folder all get its new contents.
            alike = [link for link in store.links[1:] if _origin(link) == about["origin"]]
            for link in (store.links[0], *alike, store.own):
                os.symlink(os.path.relpath(version / "tree", link.parent), version / "link")
                os.replace(version / "link", link)
        except Exception as error:
            shutil.rmtree(version, ignore_errors=True)
            if isinstance(error, (FileNotFoundError, KeyError)):
                raise _raced() from error
            raise
        shutil.rmtree(store.incoming, ignore_errors=True)
        return {**about, "path": str(version / "tree"), "rescued": _sweep(store)[1]}


def _origin(link: Path) -> str | None:
    version = _version(link)
    return (read_json(version / "about.json") or {}).get("origin") if version else None


def _build(store: _Store, tree: Path, plan: dict[str, list[Any]]) -> dict[str, list[Any]]:
    current, manifest, pulse = store.current, {}, Pulse.of_host(store.workdir)
    held = {entry[1]: f"{current}/tree/{name}" for name, entry in store.intact().items()}
    for folder in {os.path.dirname(name) for name in plan}:
        (tree / folder).mkdir(parents=True, exist_ok=True)
    for name, (theirs, digest, key, resumed) in plan.items():
        pulse.beat()
        source, target = f"{store.incoming}/{key}" if key else held[digest], tree / name
        # A part from an earlier push may have been through a power cut.
        if os.path.getsize(source) != theirs[0] or (resumed and file_digest(Path(source)) != digest):
            os.unlink(source)
            raise _raced()
        try:
            os.link(source, target)
        except OSError:  # Some network and FUSE file systems have no hard links.
            shutil.copy2(source, target)
        if theirs[3]:
            target.chmod(0o755)
        manifest[name] = [theirs, digest, stamp(target)]
    return manifest


def _sweep(store: _Store) -> tuple[int, list[str]]:
    """Remove the versions that no link and no unfinished run has. Returns how many stay, and what was rescued."""
    old = set(store.path.glob("[!.]*")) - {store.incoming, *map(_version, store.links)}
    kept: set[Path] = set()
    for run in RunFolder.all_in(store.workdir) if old else ():
        if not (run.path / "exit.json").exists():
            pinned = run.order["pinned"] if run.find_order() else []
            used = {path for path in old if os.path.realpath(path / "tree") in pinned}
            if used and status_of(run)["state"] not in ENDED:
                kept |= used
    rescued = []
    for version in old - kept:
        rescued += _rescue(version, Path(store.workdir, "rescued", f"{store.name}-{version.name}"))
        shutil.rmtree(version, ignore_errors=True)
    return len(kept), rescued


def _rescue(version: Path, place: Path) -> list[str]:
    """Move to `place` what a script wrote into the data set, since that may be the only copy."""
    pushed = read_json(version / "manifest.json")
    for name, path in list(walk(version / "tree")) if pushed else ():
        if stamp(path) not in pushed.get(name, ()) and path.lstat().st_nlink == 1:
            (place / name).parent.mkdir(parents=True, exist_ok=True)
            os.rename(path, place / name)
    return [str(place)] if place.exists() else []


def remove(call: Call, workdir: str, name: str, project: str) -> dict[str, Any]:
    store = _Store(workdir, name, project)
    about, version = store.about(), store.current
    if not store.path.is_dir() or (version is None and store.links[1:]):
        return {"removed": False, "bytes": 0}
    with exclusive(store.path / ".lock"):
        for link in store.links if store.link != store.own else [store.own]:
            link.unlink(missing_ok=True)
        latest, *others = store.links
        if _version(latest) == version:
            latest.unlink(missing_ok=True)
            if others:
                latest.symlink_to(os.readlink(others[0]))
        shutil.rmtree(store.incoming, ignore_errors=True)
        in_use, rescued = _sweep(store)
    if not (in_use or others):
        shutil.rmtree(store.path, ignore_errors=True)
    freed = about["bytes"] if about and version and not version.exists() else 0
    return {"removed": True, "bytes": freed, "rescued": rescued}


def listing(workdir: str, project: str) -> list[dict[str, Any]]:
    """Describe each data set under the name that this project must use, which may be NAME@PROJECT."""
    links = views.visible(workdir, project)
    seen = set(map(_version, links.values()))
    links |= {link.name: link for link in sorted(data_root(workdir).glob("[!.]*@*")) if _version(link) not in seen}
    return [{**about, "name": name} for name in links if (about := _Store(workdir, name, project).about())]


def exists(call: Call, path: str) -> bool:
    """Whether the host has a folder of its own at this path, such as a cluster's /scratch."""
    return os.path.isdir(path)
