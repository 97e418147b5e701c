"""Which files a data folder holds, and the stamps by which a later push knows them unchanged."""

import hashlib
import os
import re
import stat
from array import array
from collections.abc import Collection
from contextlib import suppress
from operator import attrgetter
from pathlib import Path

from agent.core.errors import UsageError
from agent.core.files import write_atomically
from agent.core.profile import credential_files
from agent.core.settings import load_settings
from agent.core.workspace import SETTINGS_FILE, Workspace, cache_folder
from agent.runs.upload import credentials
from agent.runs.upload.withheld import NEVER_WITH_DATA, Excludes, Reason, Withheld, told, top_of

MAX_DEPTH = 64
# git is told to ignore data because it is large. These are data whichever rule ignores them.
_LARGE_BYTES, _MANY_FILES = 2**20, 1000
_FORMATS = re.compile(
    r"\.([ct]sv|jsonl|parquet|arrow|feather|np[yz]|h5|hdf5|nc|mat|pkl|pickle|pth?|ckpt|safetensors|bin|onnx|gguf|model"
    r"|tfrecords?|idx|mdb|db|sqlite|xlsx?|jpe?g|png|webp|tiff?|wav|flac|mp[34]|zip|tar|t?gz|bz2|xz|zst)$"
)
# In a rule, these show that it is about something else.
_NOT_DATA = re.compile(r"secret|private|personal|\.local\b|__pycache__|\.ipynb_|\.(log|bak|tmp|swp|orig|pyc)$|~$")

# Size, times of modification and of change, whether it is executable, and its inode, which tells apart files that
# were made in one tick of the clock. A file that keeps these is not read.
Stamp = list[int]
Listing = dict[str, Stamp]


def stamp_of(status: os.stat_result) -> Stamp:
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_mode >> 6 & 1, status.st_ino]


def list_folder(
    folder: Path, workspace: Workspace, named: Collection[str] = (), withheld: Withheld | None = None
) -> Listing:
    """Return the files of a data folder that may be sent, and add the others to `withheld`.

    `named` are paths in it that the user gave, which are always sent.
    """
    try:
        listing, held = _walk(folder, workspace, named)
    except OSError as error:
        raise unreadable(error) from error
    held |= dict.fromkeys(set(_holding_credentials(folder, listing)).difference(named), Reason.CREDENTIAL)
    excluded = set(_excluded(folder, listing, workspace)).difference(named, held)
    # If git ignores all that there is, that is what the user means.
    if excluded and any(name not in excluded and name not in held and name[0] != "." for name in listing):
        held |= dict.fromkeys(excluded, Reason.EXCLUDED)
    for name in held:
        listing.pop(name, None)
    if not listing:  # Most often a drive that is not mounted, which must not empty the host's copy.
        message = f"The data folder {folder} has no files" + (f" to send. {told(held)}" if held else ".")
        raise UsageError("data", message, "Check the path. Nothing was changed.")
    if withheld is not None:
        withheld |= {f"{folder.name}/{name}": reason for name, reason in held.items()}
    return listing


def _walk(folder: Path, workspace: Workspace, named: Collection[str]) -> tuple[Listing, Withheld]:
    """List the files, and apart from them those named like credentials. Links are followed, as a hub's cache needs."""
    listing: Listing = {}
    held: Withheld = {}
    limit = load_settings(workspace).max_data_files
    private = [
        *credential_files(workspace),
        workspace.hosts,
        workspace.notebook,
        workspace.memory,
        workspace.settings_file,
    ]
    hidden = {(status.st_dev, status.st_ino) for status in map(os.stat, filter(os.path.exists, private))}
    # Each folder with those above it, which a link must not lead back to.
    pending = [(str(folder), "", [(folder.stat().st_dev, folder.stat().st_ino)])]
    while pending:
        path, prefix, above = pending.pop()
        if len(above) > MAX_DEPTH:
            raise UsageError("data", f"{path} is nested over {MAX_DEPTH} deep.", "Push an archive of it.")
        for entry in sorted(os.scandir(path), key=attrgetter("name")):
            name = prefix + entry.name
            if entry.name in NEVER_WITH_DATA:
                continue
            if name not in named and _is_named_like_a_credential(path, entry):
                held[f"{name}/" if entry.is_dir() else name] = Reason.CREDENTIAL
                continue
            status = entry.stat()
            if (key := (status.st_dev, status.st_ino)) in hidden:
                continue
            if stat.S_ISREG(status.st_mode):
                listing[name] = stamp_of(status)
            elif stat.S_ISDIR(status.st_mode) and key not in above:
                pending.append((entry.path, f"{name}/", [*above, key]))
            if len(listing) > limit:
                hint = f"Push an archive of it, or raise max_data_files in {SETTINGS_FILE}."
                raise UsageError("too_large", f"{folder} holds more than {limit:,} files.", hint)
    return listing, held


def _is_named_like_a_credential(folder: str, entry: os.DirEntry[str]) -> bool:
    if credentials.named_like_one(folder, entry.name):
        return True
    return entry.is_symlink() and credentials.named_like_one(*os.path.split(os.path.realpath(entry)))


def _holding_credentials(folder: Path, listing: Listing) -> list[str]:
    """Name the files with a credential in them. A cache of the others' stamps saves reading those again."""
    key = hashlib.sha256(os.fsencode(folder) + credentials.CONTENT_RULES).hexdigest()[:32]
    cache = cache_folder() / "checked" / key
    known = set[int]()
    with suppress(OSError, ValueError):
        known = set(array("q", cache.read_bytes()))
    small = {name: hash(tuple(stamp)) for name, stamp in listing.items() if stamp[0] <= credentials.MAX_BYTES}
    found = [name for name, mark in small.items() if mark not in known and credentials.holds_one(f"{folder}/{name}")]
    clean = set(small.values()).difference(map(small.get, found))
    if clean != known:
        with suppress(OSError):
            write_atomically(cache, array("q", clean).tobytes())
    return found


def _excluded(folder: Path, listing: Listing, workspace: Workspace) -> list[str]:
    """Name the files that git ignores and that are not data: those that a rule singles out, and leftovers."""
    excludes = Excludes(top_of(folder, workspace), opened=folder)
    with_rules = {name.rpartition("/")[0] for name in listing if name.endswith(".gitignore")}
    lines = excludes.lines([folder, *(folder / name for name in with_rules)])
    if not lines:
        return []
    singled_out, found = {line.rpartition("/")[2].lower() for line in lines}, []
    # Trying each rule on each of half a million files would take too long.
    scraps = [name for name in listing if _NOT_DATA.search(name.lower())]
    suspects = [name for name in listing if name.rpartition("/")[2].lower() in singled_out]
    for name in {*suspects, *(scraps if len(scraps) < _MANY_FILES else ())}:
        last = name.rpartition("/")[2].lower()
        if listing[name][0] < _LARGE_BYTES and not _FORMATS.search(last) and f"{name}.dvc" not in listing:
            rule = (excludes.rule(folder / name) or "").lower()
            if rule.rpartition("/")[2] == last or _NOT_DATA.search(rule):
                found.append(name)
    return found


def unreadable(error: OSError) -> UsageError:
    message = f"{error.filename} cannot be read: {error.strerror}."
    return UsageError("data", message, "Fix or remove it, and push again. The host's copy is as it was.")
