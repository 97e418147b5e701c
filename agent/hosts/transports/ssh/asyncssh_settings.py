"""Turns a host's SSH settings and key files into asyncssh's options."""

import getpass
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import asyncssh
from asyncssh.config import SSHClientConfig
from asyncssh.encryption import get_encryption_algs
from asyncssh.kex import get_kex_algs
from asyncssh.mac import get_mac_algs

from agent.core.errors import LabError, UsageError
from agent.core.profile import Profile
from agent.hosts.transports.ssh.config import Hop, has_ssh
from agent.hosts.transports.ssh.errors import unusable_settings
from agent.hosts.transports.ssh.host_keys import HostKeys

# Four unanswered keepalives end a silent link. They matter only until the worker's heartbeats begin.
KEEPALIVE_S = 6
# These go before the usual ones: asyncssh's ChaCha20 sets up several contexts in Python for every packet.
_CIPHERS = ["aes256-gcm@openssh.com", "aes128-gcm@openssh.com"]
_KEY_TYPES = ["ssh-ed25519", *(f"ecdsa-sha2-nistp{n}" for n in (256, 384, 521)), "rsa-sha2-512", "rsa-sha2-256"]


def address_of(hop: Hop) -> str:
    return hop.settings["hostname"] if has_ssh() else str(hop.profile.address)


def _config_files() -> list[Path]:
    return [path for path in [Path.home() / ".ssh/config"] if path.is_file()]


class _Config(SSHClientConfig):
    """Also reads the settings on host keys that asyncssh would skip."""

    _handlers = SSHClientConfig._handlers | {
        name.lower(): (name, SSHClientConfig._set_string_list)
        for name in ("StrictHostKeyChecking", "RevokedHostKeys", "KnownHostsCommand")
    }


def read_config(profile: Profile) -> Hop:
    """Read ~/.ssh/config with asyncssh's own reader, on a machine that has no ssh."""
    try:
        local_user = "" if profile.user and not _config_files() else getpass.getuser()
        alias, jump = (), profile.jump or ()
        given = local_user, profile.user or (), profile.address, profile.port or (), alias, jump
        config = _Config.load(None, _config_files(), False, False, False, *given)
        if config.has_match_final():
            config = _Config.load(config, _config_files(), True, False, True, *given)
    except (OSError, ValueError, KeyError) as error:
        raise unusable_settings(profile, f"{error}. This machine has no ssh, which may read them") from error
    found = {}
    for name, value in config.get_options(False).items():
        parts = value if isinstance(value, list) else [value]
        found[name.lower()] = ("\n" if name == "IdentityFile" else " ").join(map(str, parts))
    if found.get("revokedhostkeys") or found.get("knownhostscommand"):
        raise unusable_settings(profile, "RevokedHostKeys and KnownHostsCommand need ssh, which this machine lacks")
    settings = {
        "hostname": str(profile.address),
        "port": "22",
        "user": local_user,
        "userknownhostsfile": "~/.ssh/known_hosts ~/.ssh/known_hosts2",
        "globalknownhostsfile": "/etc/ssh/ssh_known_hosts /etc/ssh/ssh_known_hosts2",
        **found,
        "stricthostkeychecking": found.get("stricthostkeychecking", "ask").lower(),
        "proxyjump": profile.jump or found.get("proxyjump", "none"),
    }
    return Hop(profile, settings, frozenset(found))


def locked_keys(hop: Hop) -> list[Path]:
    """Return the encrypted keys that asyncssh should ask a passphrase for."""
    if hop.profile.key:
        return [path for path in [Path(hop.profile.key)] if is_encrypted(path)]
    if has_ssh() or hop.profile.password_env or hop.profile.password_command:
        return []  # The system's ssh asks for them instead, or there is a password to try.
    locked = []
    for path in hop.identities:
        with suppress(LabError):
            if is_encrypted(path):
                locked.append(path)
    return locked


def options_for(hop: Hop, keys: HostKeys) -> asyncssh.SSHClientConnectionOptions:
    profile, settings = hop.profile, hop.settings
    chosen: dict[str, Any] = {}
    if profile.key and not is_encrypted(Path(profile.key)):
        chosen["client_keys"] = [profile.key]
    elif "identityfile" in hop.configured:
        chosen["client_keys"] = [path for path in hop.identities if os.path.exists(path)]
    if (profile.password_env or profile.password_command) and not profile.key:
        # An agent with many keys would use up the server's MaxAuthTries first.
        chosen["preferred_auth"] = ["keyboard-interactive", "password", "publickey"]
    key_types = [*_KEY_TYPES, "ssh-rsa"]
    if has_ssh():
        chosen |= {
            "config": None,
            "kex_algs": _allowed(get_kex_algs(), settings["kexalgorithms"]),
            "encryption_algs": _allowed([*map(str.encode, _CIPHERS), *get_encryption_algs()], settings["ciphers"]),
            "mac_algs": _allowed(get_mac_algs(), settings["macs"]),
        }
        key_types = _allowed([*map(str.encode, key_types)], settings["hostkeyalgorithms"])
        if settings["identitiesonly"] == "yes":
            chosen["agent_path"] = None
    else:
        faster = "^" + ",".join(_CIPHERS)
        chosen |= {"config": _config_files(), "encryption_algs": () if "ciphers" in settings else faster}
    try:
        return asyncssh.SSHClientConnectionOptions(
            host=address_of(hop),
            port=int(settings["port"]),
            username=settings["user"],
            # `_Login` judges the key. Given the known ones, asyncssh would offer only their types.
            known_hosts=([], [], []),
            server_host_key_algs=keys.in_order(key_types),
            ignore_encrypted=True,
            agent_forwarding=False,
            x11_forwarding=False,
            gss_host=None,
            login_timeout=0,
            keepalive_interval=KEEPALIVE_S,
            keepalive_count_max=3,
            **chosen,
        )
    except (OSError, ValueError) as error:
        raise unusable_settings(profile, error) from error


def _allowed(ours: list[bytes], setting: str) -> list[str]:
    """Return those of our algorithms that the setting allows. With none left, asyncssh would allow all."""
    common = [name for name in dict.fromkeys(map(bytes.decode, ours)) if name in setting.split(",")]
    if not common:
        raise UsageError("profile", f"asyncssh has none of {setting}.", 'Set client = "openssh".')
    return common


def public_text(key: asyncssh.SSHKey) -> str:
    """Return a public key as known_hosts and authorized_keys hold it."""
    return " ".join(key.export_public_key().decode().split()[:2])


def is_encrypted(path: Path) -> bool:
    try:
        asyncssh.read_private_key(path)
    except OSError as error:
        hint = "Correct `key` in the profile."
        raise UsageError("profile", f"The key {path} cannot be read: {error.strerror}.", hint) from error
    except ValueError as error:
        if "Passphrase" in str(error):
            return True
        hint = "Point `key` at the private key, not at its .pub file."
        raise UsageError("profile", f"{path} is not a private key.", hint) from error
    return False
