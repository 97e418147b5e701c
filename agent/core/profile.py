"""Host profiles: `hosts/NAME.toml`, read afresh at each call."""

import os
import re
import shlex
import unicodedata
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from agent.core.engine import engine_name
from agent.core.errors import UsageError, suggest
from agent.core.files import locked, write_atomically
from agent.core.settings import Strict, edit_toml, load_settings, read_toml, validate
from agent.core.slurm import Slurm
from agent.core.workspace import Workspace

Install = Literal["auto", "always", "never"]
Variable = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]
_DESTINATION = re.compile(
    r"(?:ssh://)?(?:(?P<user>[^\s:]+)@)?(?:\[(?P<v6>[^\]\s]+)\]|(?P<host>[\w.-]+))(?::(?P<port>\d+))?/?"
)
# The variable of `printenv NAME`, or of `$NAME` if it is named like a password: $HOME and $PWD must stay.
_READS_A_PASSWORD = r"(?:\bprintenv\s+|\$\{?(?=\w*(?i:pass(?!word_store)|secret|_pwd?\b)))(\w+)"
_WORD_KEYS = {"kind", "client", "address", "port", "user", "jump", "password_env", "device", "shm_size"}
_PATH_KEYS = {"key", "python", "workdir", "collect", "mounts"}
_DOCKER_KEYS = {"image", "engine", "gpus", "vendor", "mounts", "shm_size", "idle_s"}


class Profile(Strict):
    name: str = Field(default="local", exclude=True)
    kind: Literal["local", "ssh", "docker"] = Field(description="Default: inferred from `address` or `image`.")
    client: Literal["asyncssh", "openssh"] = Field(default="asyncssh", description="`openssh` shares one login.")
    address: str | None = Field(default=None, description="A host name, an SSH alias or `user@host:port`.")
    port: Annotated[int, Field(ge=1, le=65535)] | None = Field(default=None, description="Default: SSH's.")
    user: str | None = Field(default=None, description="Default: from your SSH config.")
    jump: str | None = Field(default=None, description="Jump hosts, as for `ssh -J`.")
    password_env: Variable | None = Field(
        default=None, examples=["A16_PASSWORD"], description="The variable that holds the password."
    )
    password_command: str | None = Field(default=None, description="A command that prints the password.")
    key: str | None = Field(default=None, description="A private key's path. Default: SSH's own keys.")
    setup: str = Field(default="", max_length=20_000, description="bash to run first; join steps with `&&`.")
    python: str | None = Field(default=None, description="Default: `python3`. Use `python` after `conda activate`.")
    device: Literal["cuda", "mps", "cpu", "auto"] = Field(
        default="cuda", description="Default: `cuda` (or ROCm); locally `auto`."
    )
    install: Install = Field(
        default="auto", description="When to [build an environment](../guides/environments.md) for a project."
    )
    driver: str | None = Field(
        default=None, pattern=r"^\d{3}(\.\d+)*$", examples=["550.54"], description="Slurm: the nodes' NVIDIA driver."
    )
    workdir: str = Field(
        default="~/.gpu-experiment",
        min_length=1,
        description="Where the host keeps runs and data. In Docker, the default is `/gpu-experiment`.",
    )
    collect: list[str] = Field(default=[], description="More folders or globs to fetch, relative to the home folder.")
    constraints: list[str] = Field(default=[], description="Remarks for `check`, notes and agents.")
    price_per_hour: NonNegativeFloat | None = Field(default=None, description="The price, in any currency.")
    agent_code: bool = Field(default=False, description="Whether a model may run its own code here.")
    agent_max_gpus: NonNegativeInt | None = Field(default=None, description="The most GPUs that a model holds at once.")
    agent_max_minutes: NonNegativeFloat | None = Field(default=None, description="The longest run by a model.")
    agent_gpu_hours_per_day: NonNegativeFloat | None = Field(default=None, description="A model's budget for 24 hours.")
    env: dict[Variable, str] = Field(default={}, description="Variables for every run, taken literally.")
    secret_env: list[Variable] = Field(
        default=[], examples=["HF_TOKEN"], description="Variables to forward as secrets."
    )
    grace_s: float = Field(default=30, ge=0, le=3600, description="Seconds from SIGTERM to SIGKILL.")
    on_finish: str | None = Field(default=None, max_length=20_000, description="bash to run when a run ends.")
    on_idle: str | None = Field(default=None, max_length=20_000, description="bash to run when the host is idle.")
    idle_minutes: PositiveFloat = Field(default=30, description="How long `on_idle` waits.")
    disk_outlives_stop: bool = Field(default=False, description="Whether `on_idle` may run before results are fetched.")
    image: str | None = Field(default=None, description="Docker: any image with bash, grep and Python 3.9.")
    engine: str | None = Field(default=None, description="Docker: an address or a context's name.")
    gpus: Literal["all"] | Annotated[list[NonNegativeInt], Field(min_length=1)] = Field(
        default="all", description="Docker: the GPUs' indices."
    )
    vendor: Literal["nvidia", "amd"] | None = Field(
        default=None, description="Docker: by default, guessed from the image."
    )
    mounts: list[Annotated[str, Field(pattern=r"^[/~][^:]*(:/[^:]*)?(:ro)?$")]] = Field(
        default=[],
        examples=["/source:/target"],
        description="Docker: read-only mounts, as `/source:/target` or `/source`.",
    )
    shm_size: str = Field(
        default="8g", examples=["8g"], pattern=r"^\d+[kmgKMG]?[bB]?$", description="Docker: shared memory."
    )
    idle_s: PositiveInt = Field(default=300, description="Docker: seconds until an unused container exits.")
    slurm: Slurm | None = Field(default=None, description="Submits runs as Slurm jobs.")

    @model_validator(mode="before")
    @classmethod
    def _fill_in(cls, values: dict[str, Any]) -> dict[str, Any]:
        values = {key: _normalised(key, value) for key, value in values.items()}
        kind = values.get("kind", "ssh" if "address" in values else "docker" if "image" in values else "local")
        filled = {"kind": kind, **values}
        if kind == "local":
            filled.setdefault("device", "auto")
        if kind == "docker":
            filled.setdefault("workdir", "/gpu-experiment")
        if isinstance(values.get("address"), str):
            for key, part in split_destination(values["address"]).items():
                if key != "address" and str(values.get(key, part)) != str(part):
                    raise ValueError(f"`address` and `{key}` name different {key}s")
                filled[key] = part
        return filled

    @field_validator("collect", "constraints", "mounts", "secret_env", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @field_validator("env", mode="before")
    @classmethod
    def _numbers_as_text(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        return {name: str(item) if type(item) in (int, float) else item for name, item in value.items()}

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.kind == "ssh" and not self.address:
            raise ValueError('kind = "ssh" needs an `address`')
        if self.kind != "ssh" and (self.address or self.port or self.user):
            raise ValueError('`address`, `port` and `user` need kind = "ssh"')
        if self.kind == "docker" and (not self.image or self.slurm or not self.workdir.startswith("/")):
            raise ValueError('kind = "docker" needs an `image` and an absolute `workdir`, and takes no [slurm]')
        if self.kind != "docker" and (keys := self.model_fields_set & _DOCKER_KEYS):
            or_slurm = ", or belongs under [slurm]" if self.slurm else ""
            raise ValueError(f'`{min(keys)}` needs kind = "docker"{or_slurm}')
        if self.on_idle and self.slurm:
            raise ValueError("`on_idle` has no meaning with [slurm], where a job gives back its node when it ends")
        if "idle_minutes" in self.model_fields_set and not self.on_idle:
            raise ValueError("`idle_minutes` needs an `on_idle` command")
        if names := [name for name in self.secret_env if name in self.env or name == self.password_env]:
            raise ValueError(f"{names[0]} is in `secret_env`, so it cannot be in `env` or be the `password_env` too")
        return self

    @property
    def endpoint(self) -> str:
        """Which machine this is, as people write it."""
        if self.kind == "local":
            return "this machine"
        if self.kind == "docker":
            # The image and the workdir decide which volume is seen, and where.
            return f"{self.image} with {self.workdir} on {engine_name(self.engine)}"
        address = f"[{self.address}]" if ":" in str(self.address) else self.address
        return f"{self.user + '@' if self.user else ''}{address}{f':{self.port}' if self.port else ''}"


def _normalised(key: str, value: Any) -> Any:
    """Clean up a value that was pasted, or typed on a Chinese keyboard. Raise an error for an impossible one."""
    if isinstance(value, bool) and key not in ("agent_code", "disk_outlives_stop"):
        raise ValueError(f"`{key}` cannot be true or false")
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else [value]
    for text in (item for item in items if isinstance(item, str)):
        if "\0" in text or (key in _PATH_KEYS | _WORD_KEYS and re.search(r"[\x00-\x1f]", text.strip())):
            raise ValueError(f"`{key}` holds a control character; in double quotes, \\n and \\t are escapes")
        if key in _PATH_KEYS and re.match(r"[A-Za-z]:[\\/]|[~.]\\|\\\\|%\w+%", text):
            raise ValueError(f"`{key}` is a Windows path; use forward slashes, and under WSL /mnt/c/ for C:\\")
        if key == "key" and os.path.expanduser(text).startswith("~"):
            raise ValueError("`key` starts in the home of an unknown user; your own is ~/")
    if isinstance(value, str) and key in _WORD_KEYS:
        return unicodedata.normalize("NFKC", value).replace("。", ".").replace("\u200b", "").strip()
    if isinstance(value, list) and key in _PATH_KEYS:
        return [_normalised(key, item) for item in value]
    if isinstance(value, str) and key in _PATH_KEYS:
        return re.sub(r"^[~～]/", "~/", value.strip())
    return value


def split_destination(text: str) -> dict[str, Any]:
    """Return the `address`, and the `user` and `port` if given, of `[ssh://][user@]host[:port]`."""
    user, _, host = text.strip().rpartition("@")
    if host.count(":") > 1 and re.fullmatch(r"[0-9A-Fa-f:.]+", host):  # A bare IPv6 address.
        text = f"{user}@[{host}]".lstrip("@")
    match = _DESTINATION.fullmatch(text.strip())
    if re.match(r"\s*ssh\s", text):
        raise ValueError("the address is a whole ssh command, which `gpu-experiment host add NAME 'LINE'` takes")
    if match is None or not _is_host_name(match["v6"] or match["host"]):
        raise ValueError("the address must look like gpu.example.com or root@gpu.example.com:2222")
    parts = {
        "address": match["v6"] or match["host"],
        "user": match["user"],
        "port": match["port"] and int(match["port"]),
    }
    return {key: part for key, part in parts.items() if part is not None}


def _is_host_name(name: str) -> bool:
    with suppress(UnicodeError):  # As the resolver would raise, for an empty or overlong label.
        return name.isprintable() and not name.encode("idna").startswith(b"-")
    return False


def host_names(workspace: Workspace) -> list[str]:
    return sorted({"local", *(path.stem for path in workspace.profile_files if path.name[0] != ".")})


def profile_path(workspace: Workspace, name: str) -> Path:
    if not re.fullmatch(r"\w[\w.-]{0,63}", name):
        hint = "A name is up to 64 letters, digits, dots, dashes or underscores: host add a16 'ssh root@ADDRESS'"
        raise UsageError("unknown_host", "That is not a host's name.", hint)
    return workspace.owner_of(name).hosts / f"{name}.toml"


def load_profile(workspace: Workspace, name: str | None) -> Profile:
    """Load the named host, or the default one."""
    name = name or load_settings(workspace).host
    path = profile_path(workspace, name)
    if path.is_file():
        return parse_profile(name, read_toml(path))
    if name == "local":
        return parse_profile(name, {})
    names = host_names(workspace)
    hint = f"Hosts: {', '.join(names)}. Add one with: gpu-experiment host add {name} 'ssh -p PORT USER@ADDRESS'"
    raise UsageError("unknown_host", f"There is no host named {name!r}.", suggest(name, names) + hint)


def parse_profile(name: str, values: dict[str, Any]) -> Profile:
    where = f"hosts/{name}.toml"
    if any(key.lower() in ("password", "passwd", "pass", "pwd", "密码") for key in values):
        variable = re.sub(r"^[^A-Z]+|[^A-Z0-9]", "", name.upper()) or "HOST"
        hint = f'Replace it with password_env = "{variable}_PASSWORD" and export that variable, or use a key.'
        raise UsageError("profile", f"{where} holds a password, which must never be in a file.", hint)
    if not values and name != "local":  # It would otherwise mean this machine, and run here under that name.
        raise UsageError("profile", f"{where} is empty.", f"Fill it in with: gpu-experiment host add {name} 'ssh ...'")
    if "name" in values:
        raise UsageError("profile", f"{where}: unknown key 'name'.", "Remove it: the file's name is the host's.")
    if isinstance(values.get("slurm"), dict):  # On its own, so that a misspelt key gets its own suggestions.
        validate(Slurm, values["slurm"], "profile", f"{where}, [slurm]")
    return validate(Profile, {**values, "name": name}, "profile", where)


def describe_hosts(workspace: Workspace) -> list[dict[str, Any]]:
    """Return what `host list` prints. A profile that cannot be read is listed with its `error`."""
    shown = {"kind", "address", "port", "user", "device", "constraints", "image", "slurm"}
    shown |= {key for key in Profile.model_fields if key.startswith("agent_")}
    default, entries = load_settings(workspace).host, []
    for name in host_names(workspace):
        try:
            profile = load_profile(workspace, name)
            facts = profile.model_dump(include=shown) | {"endpoint": profile.endpoint}
        except UsageError as error:
            facts = {"error": f"{error.message} {error.hint}"}
        entries.append(
            {"name": name, "default": name == default, "global": workspace.owner_of(name) is not workspace, **facts}
        )
    return entries


def set_default_host(workspace: Workspace, name: str) -> None:
    load_profile(workspace, name)
    workspace.create_hosts()
    with locked(workspace.hosts):
        write_atomically(workspace.settings_file, edit_toml(workspace.settings_file, {"host": name}))


class DeclaredSecrets(NamedTuple):
    """Where the profiles say that secrets are."""

    password_variables: set[str]
    forwarded_variables: set[str]
    env_tables: list[dict[str, str]]
    file_names: list[str]  # Each `key`, and the words of each `password_command`.


def declared_secrets(workspace: Workspace) -> DeclaredSecrets:
    """Scan every profile as plain TOML, so that one with other faults still has its secrets protected."""
    found = DeclaredSecrets(set(), set(), [], [])
    for path in workspace.profile_files:
        try:
            values = {key.lower(): value for key, value in read_toml(path).items()}
        except (UsageError, OSError):
            continue
        command, forwarded = str(values.get("password_command", "")), values.get("secret_env", [])
        found.password_variables.add(unicodedata.normalize("NFKC", str(values.get("password_env", ""))).strip(" $"))
        found.password_variables.update(re.findall(_READS_A_PASSWORD, command))
        found.forwarded_variables.update(map(str, forwarded if isinstance(forwarded, list) else [forwarded]))
        if isinstance(env := values.get("env"), dict):
            found.env_tables.append({name: str(value) for name, value in env.items()})
        with suppress(ValueError):
            found.file_names.append(str(_normalised("key", values.get("key", ""))))
        with suppress(ValueError):
            found.file_names.extend(shlex.split(command))
    return found


def credential_files(workspace: Workspace) -> set[Path]:
    """Return the files that any profile names as its key, or in its `password_command`."""
    names = declared_secrets(workspace).file_names
    paths = (workspace.root / os.path.expanduser(name.lstrip("<")) for name in names)
    return {path.resolve() for path in paths if os.path.isfile(path)}
