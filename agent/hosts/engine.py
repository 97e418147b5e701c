"""Which container engine a profile means: the one that it names, or else the one that `docker ps` uses.

The Docker SDK has its own reading of contexts, which is not the CLI's: it takes the default engine for a context that
does not exist, and drops TLS for one that has no client certificate.
"""

import hashlib
import json
import os
import re
from dataclasses import dataclass
from pathlib import Path

from agent.errors import UsageError


@dataclass(frozen=True)
class Engine:
    address: str
    chosen_by: str  # What a person would change to get another.
    certificates: Path | None = None  # With TLS, the folder of ca.pem, cert.pem and key.pem. Each may be absent.
    verify: bool = True

    def __str__(self) -> str:
        return f"{self.address} ({self.chosen_by})"


def engine_name(named: str | None) -> str:
    """The engine's address or context. Runs store it, to tell a changed engine from a lost run."""
    name = _choose(named)[0]
    return "Docker" if name == "default" else name


def find_engine(named: str | None) -> Engine:
    name, chosen_by, is_context = _choose(named)
    if not is_context:
        return _with_variables(name, chosen_by)
    if name == "default":
        return _with_variables(os.environ.get("DOCKER_HOST"), chosen_by)
    store, key = _config_folder() / "contexts", hashlib.sha256(os.fsencode(name)).hexdigest()
    try:
        endpoint = json.loads((store / "meta" / key / "meta.json").read_bytes())["Endpoints"]["docker"]
        address, verify = str(endpoint["Host"]), not endpoint.get("SkipTLSVerify")
    except (OSError, ValueError, LookupError, TypeError) as error:
        fault = "does not exist" if isinstance(error, FileNotFoundError) else f"cannot be read: {error}"
        message = f"The Docker context {name!r}, chosen by {chosen_by}, {fault}."
        raise UsageError("docker_context", message, "Choose one that `docker context ls` shows.") from error
    folder = store / "tls" / key / "docker"
    uses_tls = not verify or any(folder.glob("*.pem"))
    return Engine(_complete(address), f"context {name}", folder if uses_tls else None, verify)


def _choose(named: str | None) -> tuple[str, str, bool]:
    """An address or a context's name, what chose it, and whether it is a context."""
    if named:
        return named, "`engine` in the profile", bool(re.fullmatch(r"[\w.+-]+", named))
    for variable in ("DOCKER_HOST", "DOCKER_CONTEXT"):
        if os.environ.get(variable):
            return os.environ[variable], variable, variable == "DOCKER_CONTEXT"
    try:
        current = json.loads((_config_folder() / "config.json").read_bytes()).get("currentContext")
    except (OSError, ValueError, AttributeError):  # The CLI warns, and goes on.
        current = None
    return (str(current), "`docker context use`", True) if current else ("default", "the default context", True)


def _with_variables(address: str | None, chosen_by: str) -> Engine:
    verify = bool(os.environ.get("DOCKER_TLS_VERIFY"))
    if not (verify or os.environ.get("DOCKER_TLS")):
        return Engine(_complete(address or "unix:///var/run/docker.sock"), chosen_by)
    folder = Path(os.environ.get("DOCKER_CERT_PATH") or _config_folder())
    return Engine(_complete(address or "tcp://localhost:2376"), chosen_by, folder, verify)


def _complete(address: str) -> str:
    address = address.strip() if "://" in address else f"tcp://{address.strip()}"
    return f"{address}:2375" if re.fullmatch(r"tcp://([\w.-]+|\[.*\])", address) else address


def _config_folder() -> Path:
    return Path(os.environ.get("DOCKER_CONFIG") or os.path.expanduser("~/.docker"))
