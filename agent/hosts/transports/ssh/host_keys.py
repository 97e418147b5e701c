"""Host keys. ssh's own files and settings decide; where ssh would ask about a new host, its key is trusted.

Such keys are kept in the workspace's `hosts/known_hosts`. ssh's files are read, never written.
"""

import base64
import hashlib
import hmac
import os
import re
import shlex
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from agent.core.errors import ErrorKind, HostError
from agent.core.files import locked, write_atomically
from agent.core.workspace import Workspace
from agent.hosts.transports.ssh.config import Hop
from agent.hosts.transports.ssh.errors import UntrustedKey, revoked_key, title

# The comment on a key that the user accepted by name. Only such a key overrules one in ssh's files.
_BY_THE_USER = "host-trust"
_OFF = ("no", "off", "false")
_ENTRY = re.compile(r"\s*(@\S+\s+)?([^#\s]\S*)\s+(\S+)\s+(AAAA[A-Za-z0-9+/]+=*)(?:\s+(.*))?")


class KnownKey(NamedTuple):
    marker: str
    key: str  # "TYPE BASE64"
    comment: str


class HostKeys:
    """What is known of one server's key."""

    def __init__(self, workspace: Workspace, hop: Hop) -> None:
        settings, self._profile = hop.settings, hop.profile
        self._path = workspace.owner_of(hop.profile.name).hosts / "known_hosts"
        name = settings["hostname"] if settings["port"] == "22" else f"[{settings['hostname']}]:{settings['port']}"
        self.label = settings.get("hostkeyalias", name).lower()
        user_files = _paths(settings["userknownhostsfile"])
        theirs = list(entries([*user_files, *_paths(settings["globalknownhostsfile"])], self.label))
        ours = list(entries([self._path], self.label))
        self.revoked = [entry.key for entry in ours + theirs if entry.marker == "@revoked"]
        self.has_authority = any(entry.marker == "@cert-authority" for entry in theirs)

        checking = settings["stricthostkeychecking"]
        self.is_strict = checking in ("yes", "true")
        pinned = [entry.key for entry in theirs if not entry.marker]
        # ssh has a way to verify this host, so a key that fails it is not merely a new one.
        verifiable = checking == "ask" and (self.has_authority or "knownhostscommand" in settings)
        # As SkyPilot and dstack set it for machines that come and go.
        forgets = checking != "ask" and not user_files
        overruled = any(entry.comment == _BY_THE_USER for entry in ours)
        self._uses_ours = not (self.is_strict or forgets) and (overruled or not (pinned or verifiable))

        self.known = pinned + [entry.key for entry in ours if self._uses_ours and not entry.marker]
        self.checking = "no" if checking in _OFF else "accept-new"
        if self.is_strict or verifiable:
            self.checking = "yes"
        # ssh adds a new key to the first of these.
        self.files = [self._path if self._uses_ours else Path(os.devnull), *user_files]

    def accepts(self, key: str) -> bool:
        return key not in self.revoked and (key in self.known or (self.checking != "yes" and not self.known))

    def in_order(self, algorithms: Iterable[str]) -> list[str]:
        """Put the known keys' types first. The rest stay, since a new rental may have no key of the old type."""
        types = {key.split()[0] for key in self.known}
        return sorted(algorithms, key=lambda name: re.sub(r"rsa-sha2-\d+", "ssh-rsa", name) not in types)

    def remember(self, key: str) -> None:
        """Store the key of a host, if it is new."""
        if self._uses_ours and not self.known:
            self._write(key)

    def trust(self, key: str) -> None:
        if key in self.revoked or (self.is_strict and key not in self.known):
            raise self.rejection(key)
        self._write(f"{key} {_BY_THE_USER}")

    def _write(self, entry: str) -> None:
        with locked(self._path.parent):
            others = [line for line in _lines(self._path) if re.split(r"[\s,]", line.lower())[0] != self.label]
            write_atomically(self._path, "\n".join([*others, f"{self.label} {entry}"]) + "\n")

    def rejection(self, key: str | None) -> HostError:
        return revoked_key(self._profile) if key in self.revoked else self.key_error(key and fingerprint(key))

    def key_error(self, shown: str | None, changed: bool = False) -> HostError:
        """Explain why a key was rejected. `shown` is its fingerprint."""
        profile, changed = self._profile, changed or bool(self.known)
        kind: ErrorKind = "host_key_changed" if changed else "host_key_unknown"
        what = "the host key has changed" if changed else "its host key is not known, or its certificate is not valid"
        message = f"{title(profile)}: {what}." + (f" It now shows {shown}." if shown else "")
        if not self.is_strict:
            hint = f"If it is a new rental or was reinstalled, run: gpu-experiment host trust {profile.name}"
            return UntrustedKey(kind, message, hint)
        remove = f"remove the old key with `ssh-keygen -R {shlex.quote(self.label)}`, and " if changed else ""
        add = f"accept this one with `ssh -o StrictHostKeyChecking=ask ssh://{profile.endpoint}`"
        hint = f"Your SSH config has StrictHostKeyChecking yes. Check the key with the host's owner, {remove}{add}."
        return HostError(kind, message, hint)


def fingerprint(key: str) -> str:
    digest = hashlib.sha256(base64.b64decode(key.split()[1])).digest()
    return f"SHA256:{base64.b64encode(digest).decode().rstrip('=')}"


def entries(files: Iterable[Path], label: str) -> Iterator[KnownKey]:
    """Yield the entries for `label` in known_hosts files. A damaged line is skipped."""
    for line in (line for path in files for line in _lines(path)):
        if (entry := _ENTRY.fullmatch(line)) and _matches(entry[2], label):
            yield KnownKey((entry[1] or "").strip(), f"{entry[3]} {entry[4]}", entry[5] or "")


def _matches(names: str, label: str) -> bool:
    if names.startswith("|1|"):
        with suppress(ValueError):
            salt, digest = map(base64.b64decode, names.split("|")[2:])
            return hmac.digest(salt, label.encode(), "sha1") == digest
        return False
    found = [name for name in names.lower().split(",") if _fits(name.removeprefix("!"), label)]
    return bool(found) and not any(name.startswith("!") for name in found)


def _fits(pattern: str, label: str) -> bool:
    """Match a name. Only * and ? are wildcards: brackets are part of a name with a port."""
    if "*" not in pattern and "?" not in pattern:
        return pattern == label
    return bool(re.fullmatch(re.escape(pattern).replace(r"\*", ".*").replace(r"\?", "."), label))


def _paths(setting: str) -> list[Path]:
    """Split a list of files. `ssh -G` joins the names with spaces, and does not quote one that has a space."""
    pieces = [os.path.expanduser(piece) for piece in re.split(r" (?=[/~])", setting)]
    names = [name for piece in pieces for name in ([piece] if os.path.exists(piece) else piece.split())]
    return [Path(name) for name in names if name not in ("none", os.devnull)]


def _lines(path: Path) -> list[str]:
    """Read a file. Like ssh, treat one that cannot be read as empty."""
    try:
        return path.read_text("utf-8", errors="replace").splitlines()
    except OSError:
        return []
