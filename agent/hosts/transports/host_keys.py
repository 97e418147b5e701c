"""Host keys: trusted on first use, and refused once they change or are revoked.

They are kept in the workspace's `hosts/known_hosts`. The user's own known_hosts is read, never written.
"""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, Final, Literal

import asyncssh

from agent.core.files import locked, write_atomically
from agent.core.workspace import Workspace

# Places in what asyncssh's `match` returns.
_TRUSTED: Final = 0
_REVOKED: Final = 2


def _label(server: asyncssh.SSHClientConnectionOptions) -> str:
    host = server.host_key_alias or server.host
    return host if server.port == 22 else f"[{host}]:{server.port}"


def _lines(path: Path) -> list[str]:
    return path.read_text("utf-8", errors="replace").splitlines() if path.is_file() else []


def _keys(
    lines: Iterable[str], server: asyncssh.SSHClientConnectionOptions, which: Literal[0, 2]
) -> list[asyncssh.SSHKey]:
    keys: list[asyncssh.SSHKey] = []
    for line in lines:
        with suppress(ValueError):  # One damaged line must not hide the rest.
            # By label, since asyncssh would fall back from a rental's port to port 22's key.
            keys += asyncssh.import_known_hosts(line).match(_label(server), "", None)[which]
    return keys


class HostKeys:
    def __init__(self, workspace: Workspace) -> None:
        self._path = workspace.hosts / "known_hosts"

    def trusted(self, server: asyncssh.SSHClientConnectionOptions) -> list[asyncssh.SSHKey]:
        """Ours win, so that `host trust` is enough even when the user's file has an older rental's key."""
        for path in self._files(server):
            if keys := _keys(_lines(path), server, _TRUSTED):
                return keys
        return []

    def revoked(self, server: asyncssh.SSHClientConnectionOptions) -> list[asyncssh.SSHKey]:
        """From every file: a key that was trusted here may since have been stolen."""
        lines = (line for path in self._files(server) for line in _lines(path))
        return _keys((line for line in lines if line.lstrip().startswith("@revoked")), server, _REVOKED)

    def _files(self, server: asyncssh.SSHClientConnectionOptions) -> list[Path]:
        user_files: Any = server.config.get("UserKnownHostsFile", ["~/.ssh/known_hosts"])
        return [self._path, *(Path(name).expanduser() for name in user_files)]

    def remember(self, server: asyncssh.SSHClientConnectionOptions, key: asyncssh.SSHKey) -> None:
        label = _label(server)
        with locked(self._path.parent):
            others = [line for line in _lines(self._path) if line.split()[:1] != [label]]
            entry = f"{label} {' '.join(key.export_public_key().decode().split()[:2])}"
            write_atomically(self._path, "\n".join([*others, entry]) + "\n")
