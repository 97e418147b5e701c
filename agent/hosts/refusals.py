"""Why an SSH host cannot be used, in the same words whichever client found it out."""

from agent.errors import HostError
from agent.hosts.profile import Profile

TERMINAL_ONLY_ADDRESSES = {"ssh.runpod.io"}


class TurnedAway(HostError):
    """The port hung up before the login, as sshd does at random while many are logging in."""


class UntrustedKey(HostError):
    """A host key that `host trust` can accept."""


def title(profile: Profile) -> str:
    return f"Host {profile.name} ({profile.endpoint})"


def _new_rental(profile: Profile) -> str:
    return f"A new rental has a new port: gpu-experiment host add {profile.name} 'ssh -p PORT USER@ADDRESS'"


def offline(profile: Profile, why: str) -> HostError:
    message = f"{title(profile)} is offline or unreachable: {why.rstrip('.')}."
    return HostError("offline", message, f"Switch it on, and check any VPN. {_new_rental(profile)}")


def no_ssh(profile: Profile, what: str, hung_up: bool) -> HostError:
    message = f"{title(profile)} accepted the connection, but no SSH server answered: {what.rstrip('.')}."
    hint = f"The box may still be starting, or the port is wrong. {_new_rental(profile)}"
    return (TurnedAway if hung_up else HostError)("no_ssh", message, hint)


def no_common_algorithm(profile: Profile, why: str) -> HostError:
    hint = "To allow one of the host's, set HostKeyAlgorithms, KexAlgorithms, Ciphers or MACs for it in ~/.ssh/config."
    return HostError("algorithms", f"{title(profile)} has no algorithm in common with this machine: {why}", hint)


def wrong_password(profile: Profile) -> HostError:
    source = profile.password_env or ("`password_command`" if profile.password_command else "what you typed")
    hint = f"Check the user's name and {source}; each rental has a new password."
    return HostError("password", f"{title(profile)} refused the login: wrong password.", hint)


def no_accepted_key(profile: Profile, detail: str = "") -> HostError:
    hint = f"Set `password_env` or `key` in hosts/{profile.name}.toml, or run `gpu-experiment host add` at a terminal."
    message = f"{title(profile)} refused the login: it accepts none of your keys. {detail}"
    return HostError("login", message.strip(), hint)


def locked_key(path: str) -> HostError:
    hint = f"Run `ssh-add {path}`, or type it at a terminal."
    return HostError("login", f"The key {path} needs its passphrase.", hint)


def revoked_key(profile: Profile) -> HostError:
    hint = "Its key may have been stolen. Ask the host's owner for a new one; `host trust` does not take this one."
    message = f"{title(profile)}: its host key is revoked, by @revoked in known_hosts or by RevokedHostKeys."
    return HostError("host_key_revoked", message, hint)


def terminal_only(host: str, name: str = "NAME", said: str = "") -> HostError:
    message = f"{host} is a proxy that only opens a terminal, and runs no commands."
    hint = (
        'Use the line that reaches the box itself, which RunPod shows as "SSH over exposed TCP" on a pod with a '
        f"public IP and TCP port 22: gpu-experiment host add {name} 'ssh root@IP -p PORT -i KEY'"
    )
    return HostError("terminal_only", f"{message} It said: {said}" if said else message, hint)
