"""Connects to a container engine, and names the cause when that fails. It blocks, so it is called in a thread."""

import re
import ssl
import warnings
from pathlib import Path
from typing import Any

import docker
from docker.errors import APIError, DockerException
from docker.tls import TLSConfig

from agent.core.engine import Engine, find_engine
from agent.core.errors import ErrorKind, HostError, LabError, UsageError
from agent.core.profile import Profile
from agent.hosts.transports.docker.ssh_adapter import LOGIN_TIMEOUT_S, SshAdapter

FIRST_ANSWER_S, API_TIMEOUT_S = 7, 60
_UNREACHABLE = (
    r"refused|timed out|No route|unreachable|not resolve|Connection (closed|reset)|Cannot connect|No such file"
)


class EngineClient(docker.APIClient):
    is_podman = False

    def __init__(self, engine: Engine) -> None:
        self.ssh = SshAdapter(engine.address) if engine.address.startswith("ssh://") else None
        # Given no version, the SDK would connect before the adapter is in place.
        address = "unix:///ssh" if self.ssh else engine.address
        super().__init__(address, version="1.40", timeout=FIRST_ANSWER_S, tls=_tls(engine))
        if self.ssh:
            self.mount("http+docker://", self.ssh)
            self.timeout += LOGIN_TIMEOUT_S

    def read_version(self) -> None:
        about = self.version(api_version=False)
        self._version, self.timeout = about["ApiVersion"], API_TIMEOUT_S
        self.is_podman = any("Podman" in part["Name"] for part in about.get("Components") or ())

    def merge_environment_settings(self, *args: Any, **kwargs: Any) -> Any:
        # REQUESTS_CA_BUNDLE would take the place of the engine's own authority.
        return {**super().merge_environment_settings(*args, **kwargs), "verify": self.verify}


def connect(profile: Profile) -> EngineClient:
    engine, host = find_engine(profile.engine), f"Host {profile.name}"
    try:
        client = EngineClient(engine)
    except (DockerException, ValueError) as error:
        hint = "An address starts with unix://, tcp:// or ssh://."
        raise UsageError("docker_context", f"{host}: {engine} cannot be used: {error}", hint) from error
    try:
        client.read_version()
    except (DockerException, OSError, LookupError, TypeError) as error:
        with client:
            raise _explain(host, engine, error, client.ssh) from error
    return client


def _tls(engine: Engine) -> TLSConfig | bool:
    if engine.certificates is None or not engine.address.startswith(("tcp://", "https://")):
        return False
    authority, cert, key = (engine.certificates / f"{name}.pem" for name in ("ca", "cert", "key"))
    if not engine.verify:  # The user's own setting, which urllib3 would warn of at each request.
        warnings.filterwarnings("ignore", "Unverified HTTPS request")
    pair = (str(cert), str(key)) if cert.is_file() and key.is_file() else None
    return TLSConfig(pair, str(authority) if authority.is_file() else None, engine.verify)


def _explain(host: str, engine: Engine, error: Exception, ssh: SshAdapter | None) -> LabError:
    cause: BaseException = error
    while not isinstance(cause, APIError) and (earlier := cause.__cause__ or cause.__context__):
        cause = earlier
    said = str(getattr(cause, "explanation", None) or getattr(cause, "strerror", None) or cause).strip(" .\n")[:500]
    if ssh:
        said = ssh.stderr_tail() or f"ssh: {said}"
        hint = "Check that ssh logs in there with no prompt, and that `docker ps` works in that account."
        is_offline = re.search(_UNREACHABLE, said) and not isinstance(cause, FileNotFoundError)
        kind: ErrorKind = "offline" if is_offline else "docker"
        return HostError(kind, f"{host}: the Docker engine at {engine} cannot be reached: {said}", hint)
    if isinstance(cause, PermissionError) and engine.address.startswith("unix://"):
        message = f"{host}: this user has no permission on the Docker engine's socket, {engine}."
        return HostError("docker_permission", message, "Run `sudo usermod -aG docker $USER`, and log in again.")
    # urllib3 passes on an error from sending as its own error's argument, not as its cause.
    if any(isinstance(one, ssl.SSLError) for one in (cause, *cause.args)) or "HTTPS server" in said:
        folder = engine.certificates or Path("DOCKER_CERT_PATH")
        hint = f"Check ca.pem, cert.pem and key.pem in {folder}, and DOCKER_TLS_VERIFY or the context's TLS settings."
        return HostError("docker_tls", f"{host}: TLS failed with the Docker engine at {engine}: {said}.", hint)
    hint = "Start Docker or Podman's socket, or choose another engine with `docker context use` or `engine`."
    # TLS 1.3 rejects a client after the handshake, so the hang-up can arrive before the alert that explains it.
    if isinstance(cause, ConnectionResetError | BrokenPipeError) and engine.address.startswith(("tcp://", "https://")):
        hint = "It hung up. If it uses TLS, check DOCKER_TLS_VERIFY or the context, and your client certificate."
    return HostError("offline", f"{host}: no Docker engine answers at {engine}: {said}.", hint)
