"""`host add`: from a rental site's SSH line to a profile that works without a password."""

import os
import re
import shlex
import tomllib
from dataclasses import asdict
from pathlib import Path
from typing import Any

import asyncssh
import tomlkit

from agent.core.errors import HostError, UsageError, suggest
from agent.core.files import locked, write_atomically
from agent.core.profile import Profile, parse_profile, profile_path
from agent.core.settings import edit_toml, read_text
from agent.core.workspace import Workspace, asset
from agent.hosts.conda import Environment, environments_with_torch
from agent.hosts.ssh_line import parse_ssh_line
from agent.hosts.transports.base import Ask, LoginState, Transport, agrees, output_of
from agent.hosts.transports.ssh.asyncssh_settings import is_encrypted, public_text
from agent.hosts.transports.ssh.errors import UntrustedKey
from agent.hosts.transports.ssh.transport import Ssh, trust_host

OUR_KEY = "~/.ssh/gpu-experiment"
_OFFER = "Install a key on the host, so that the password is not needed again?"
_AUTHORIZE = """
umask 077
mkdir -p ~/.ssh && touch ~/.ssh/authorized_keys
grep -qF -- {key} ~/.ssh/authorized_keys || printf '\\n%s gpu-experiment\\n' {key} >> ~/.ssh/authorized_keys
"""
# RunPod's variables reach only interactive shells. /proc/mounts writes a space in a path as \\040.
_DISKS = r"""
[ -e /etc/rp_environment ] || [ -n "${{RUNPOD_POD_ID-}}" ] || grep -qsa RUNPOD_POD_ID= /proc/1/environ &&
    printf 'runpod\t\n'
printf 'home\t%s\n' "$(cd ~ && pwd -P)"
while read -r _ place type _; do
    printf -v place %b "$place"
    printf 'mount\t%s\t%s\t%s\n' "$place" "$type" "$([ -d "$place" ] && [ -w "$place" ] && echo writable)"
done < /proc/mounts
workdir={workdir}
for run in "${{workdir/#\~/$HOME}}"/runs/*/; do [ -d "$run" ] && printf 'runs\t\n' && break; done
"""
_SYSTEM = re.compile(r"/$|/(proc|sys|dev|run|etc|usr|var|boot)(/|$)|/tmp$")
_CHOSEN = "`host add` chose {}, which outlives a stop."


class HostSetup:
    def __init__(self, workspace: Workspace, name: str, ask: Ask | None, for_all: bool = False) -> None:
        """`for_all` keeps the host in the user's own folder, where it is also updated from then on."""
        if name == "local":
            raise UsageError("profile", "The name 'local' means this machine.", "Choose another, such as a16.")
        self._workspace = Workspace.of_user() if for_all else workspace.owner_of(name)
        self._typed_in, self._name, self._ask = workspace, name, ask
        self._logins = LoginState(self._workspace, ask)
        self._path = profile_path(self._workspace, name)
        self._warnings: list[str] = []
        if (own := profile_path(workspace, name)) != self._path and own.exists():
            self._warnings.append(
                f"In this workspace, {workspace.relative(own)} is used instead. Remove it to share one."
            )

    async def add(
        self, line: str, settings: dict[str, Any], like: str | None, conda: str | None, install_key: bool | None
    ) -> dict[str, Any]:
        """Save the profile, and then complete it from the host. So a host that is switched off can be added too."""
        target = parse_ssh_line(line)
        if "key" in target and not target["key"].startswith("~"):
            target["key"] = os.path.abspath(target["key"])
        # A line with no port means the default one, not the last rental's.
        changes = {"kind": "ssh", "port": None, **target, **settings}
        profile = self._save(changes, _example(like) if like else "")
        environments: list[Environment] = []
        problem = None
        try:
            ssh = await self._connect(profile)
            try:
                profile = await self._choose_workdir(ssh, profile)
                environments = await environments_with_torch(ssh)
                profile = self._choose_environment(profile, environments, conda)
                if install_key or (
                    install_key is None and ssh.used_password and agrees(self._ask, _OFFER, default=True)
                ):
                    profile = await self._install_key(ssh, profile)
                elif ssh.used_password and profile.key:
                    self._warnings.append("The host does not know the profile's key. Add --install-key to fix that.")
            finally:
                await ssh.close()
        except HostError as error:
            if error.kind == "password":
                error.advice += " The profile is saved."
                raise
            problem = error.as_json()["error"]
            self._warnings.append(
                f"The profile is saved, but the host cannot be used yet. {error.message} {error.hint}"
            )
        return {
            "name": self._name,
            "path": self._typed_in.relative(self._path),
            **profile.model_dump(include={"kind", "address", "port", "user", "key", "setup", "workdir"}),
            "reachable": problem is None,
            "problem": problem,
            "environments": [asdict(environment) for environment in environments],
            "warnings": self._warnings,
        }

    def _save(self, changes: dict[str, Any], start: str = "") -> Profile:
        self._workspace.create_hosts()
        with locked(self._path.parent):
            text = edit_toml(self._path, changes, start)
            profile = parse_profile(self._name, tomllib.loads(text))
            write_atomically(self._path, text)
        return profile

    async def _connect(self, profile: Profile) -> Ssh:
        try:
            return await Ssh.open(profile, self._logins)
        except UntrustedKey as error:
            if not agrees(self._ask, f"{error.message} Trust it?"):
                raise
        await trust_host(profile, self._logins)
        return await Ssh.open(profile, self._logins)

    async def _choose_workdir(self, ssh: Transport, profile: Profile) -> Profile:
        """Move the workdir to a disk that outlives a stop, unless the user has set it. Ours is marked by a comment."""
        is_ours = _CHOSEN.format(profile.workdir) in read_text(self._path)
        if profile.slurm or ("workdir" in profile.model_fields_set and not is_ours):
            return profile
        output = await output_of(ssh, _DISKS.format(workdir=shlex.quote(profile.workdir)))
        facts = [line.split("\t") for line in output.splitlines()]
        disk, home_is_erased = _kept_disk(facts)
        # Several hosts may share one network volume.
        workdir = f"{disk}/.gpu-experiment/{self._name}" if disk else None
        if home_is_erased and not disk:
            self._warnings.append(
                "This pod has no volume, so a stop erases its runs and data. Give it one, and add the host again."
            )
        if workdir == (profile.workdir if is_ours else None):
            return profile
        if ["runs", ""] in facts:
            self._warnings.append(
                f"Runs are in {profile.workdir}, so it stays the workdir, though a stop may erase it. To change to "
                f"{workdir or 'the default'}: `wait --all`, `clean {self._name}`, and this command again."
            )
            return profile
        profile = self._save({"workdir": None})  # With its comment.
        return self._save({"workdir": tomlkit.item(workdir).comment(_CHOSEN.format(workdir))}) if workdir else profile

    def _choose_environment(self, profile: Profile, found: list[Environment], wanted: str | None) -> Profile:
        names = [environment.name for environment in found]
        if wanted is None and (profile.setup or profile.python):
            if found and "activate" in profile.setup and not any(e.name in profile.setup for e in found):
                self._warnings.append(f"`setup` was kept, but this host has torch in: {', '.join(names)}. See --conda.")
            return profile
        if wanted is None and len(found) > 1 and self._ask:
            listing = ", ".join(f"{environment.name} (torch {environment.torch})" for environment in found)
            wanted = self._ask(f"Which conda environment? {listing} [{names[0]}] ", False).strip() or None
        chosen = next((e for e in found if wanted in (None, e.name, e.prefix)), None)
        if chosen:
            return self._save({"setup": chosen.setup, "python": "python"})
        if wanted:
            hint = f"{suggest(wanted, names)}Those with torch: {', '.join(names) or 'none'}. The address is saved."
            raise UsageError("conda", f"The host has no conda environment {wanted!r} with torch.", hint)
        return profile

    async def _install_key(self, ssh: Transport, profile: Profile) -> Profile:
        usable = profile.key and not is_encrypted(self._workspace.root / Path(profile.key).expanduser())
        key = profile.key if profile.key and usable else OUR_KEY
        public = _public_key(self._workspace.root / Path(key).expanduser())
        await output_of(ssh, _AUTHORIZE.format(key=shlex.quote(public)))
        # Test the key with a new login, since a shared one would prove nothing.
        alone = {"client": "asyncssh", "password_env": None, "password_command": None}
        keyed = profile.model_copy(update={"key": key, **alone})
        # Jump hosts may still need what was typed for them.
        typed = {where: answer for where, answer in self._logins.typed.items() if where != profile.endpoint}
        try:
            trial = await Ssh.open(keyed, LoginState(self._workspace, None, typed))
        except HostError:
            self._warnings.append("The host does not accept the new key, so the password is still needed.")
            return profile
        await trial.close()
        return self._save({"key": key})


def _kept_disk(facts: list[list[str]]) -> tuple[str | None, bool]:
    """Return the disk to use instead of the home folder, if any, and whether a stop is known to erase that folder."""
    home = next((fact[1] for fact in facts if fact[0] == "home" and fact[1:]), "/")
    mounts = {fact[1]: fact[2:] for fact in facts if fact[0] == "mount" and len(fact) == 4 and fact[1].isprintable()}
    home_mount = max((place for place in mounts if Path(home).is_relative_to(place)), key=len, default="/")
    in_container = mounts.get(home_mount, [""])[0] in ("overlay", "fuse.fuse-overlayfs")
    is_erased = ["runpod", ""] in facts and (in_container or home_mount == "/")
    volumes = [
        place
        for place, (kind, writable) in mounts.items()
        if writable and kind not in ("tmpfs", "ramfs") and place != home_mount and not _SYSTEM.match(place)
    ]
    if "/workspace" in volumes and (is_erased or in_container):
        return "/workspace", is_erased
    # A pod's volume may be mounted anywhere. A Lambda instance has no stop, and only these outlive its end.
    kept = [place for place in volumes if is_erased or place.startswith("/lambda/nfs/")]
    return min(kept, key=lambda place: (len(place), place), default=None), is_erased


def _example(name: str) -> str:
    examples = {path.stem: path for path in asset("hosts/examples").glob("*.toml")}
    if name not in examples:
        raise UsageError("profile", f"There is no example profile {name!r}.", f"Examples: {', '.join(examples)}.")
    return examples[name].read_text("utf-8")


def _public_key(path: Path) -> str:
    """Return the public half of the key at `path`, creating the key if necessary."""
    if not path.exists():
        path.parent.mkdir(mode=0o700, exist_ok=True)
        key = asyncssh.generate_private_key("ssh-ed25519", comment="gpu-experiment")
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(key.export_private_key())
        key.write_public_key(f"{path}.pub")
    return public_text(asyncssh.read_private_key(path))
