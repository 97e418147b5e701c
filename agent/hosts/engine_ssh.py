"""An ssh:// engine, reached as the docker CLI does: the system's ssh runs `docker system dial-stdio` there.

The SDK's own way needs paramiko, overrides the port in ~/.ssh/config, and loses what ssh says when it fails.
"""

import os
import shlex
import socket
import subprocess
import tempfile
from contextlib import suppress
from typing import Any
from urllib.parse import unquote, urlsplit

from docker.transport.unixconn import UnixHTTPAdapter, UnixHTTPConnection, UnixHTTPConnectionPool

LOGIN_TIMEOUT_S = 30


class SshAdapter(UnixHTTPAdapter):
    """Requests share one login, until an exec takes it over."""

    def __init__(self, address: str) -> None:
        super().__init__("")
        url = urlsplit(address)
        if not url.hostname or url.password:
            raise ValueError("an SSH address is ssh://[USER@]HOST[:PORT][/SOCKET], with no password")
        login = [*(["-l", unquote(url.username)] if url.username else []), *(["-p", str(url.port)] if url.port else [])]
        remote = ["docker", *([f"--host=unix://{url.path}"] if url.path.strip("/") else []), "system", "dial-stdio"]
        options = ["-T", "-o", "BatchMode=yes", "-o", f"ConnectTimeout={LOGIN_TIMEOUT_S}"]
        host = url.netloc.rpartition("@")[2].removesuffix(f":{url.port}").strip("[]")  # `hostname` is in lower case.
        self._command = ["ssh", *options, *login, "--", host, shlex.join(remote)]
        self._processes: list[subprocess.Popen[bytes]] = []
        self._stderr = tempfile.TemporaryFile()  # noqa: SIM115
        self._pool = _Pool(self)

    def get_connection(self, url: Any, proxies: Any = None) -> UnixHTTPConnectionPool:
        return self._pool

    def dial(self) -> socket.socket:
        ours, theirs = socket.socketpair()
        with theirs:
            streams: dict[str, Any] = {"stdin": theirs, "stdout": theirs, "stderr": self._stderr}
            self._processes.append(subprocess.Popen(self._command, **streams, start_new_session=True))
        return ours

    def last_words(self) -> str:
        """What ssh, or docker behind it, said about a connection that failed."""
        with suppress(subprocess.TimeoutExpired):
            for process in self._processes[-1:]:
                process.wait(1)
        return " ".join(os.pread(self._stderr.fileno(), 2**16, 0).decode(errors="replace").split())[-500:]

    def close(self) -> None:
        self._pool.close()
        for process in self._processes:
            process.kill()
            process.wait()
        self._stderr.close()


class _Pool(UnixHTTPConnectionPool):
    def __init__(self, adapter: SshAdapter) -> None:
        super().__init__("", "")
        self._adapter = adapter

    def _new_conn(self) -> Any:
        return _Connection(self._adapter)


class _Connection(UnixHTTPConnection):
    def __init__(self, adapter: SshAdapter) -> None:
        super().__init__("", "")
        self._adapter = adapter

    def connect(self) -> None:
        self.sock = self._adapter.dial()
        self.sock.settimeout(self.timeout)
