"""Why an SSH host cannot be used, in the same words whichever client found it out."""

from agent.core.errors import HostError, UsageError
from agent.core.profile import Profile
from agent.hosts.transports.base import LoginDropped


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
    hint = f"The machine may still be starting, or the port is wrong. {_new_rental(profile)}"
    return (LoginDropped if hung_up else HostError)("no_ssh", message, hint)


def no_common_algorithm(profile: Profile, why: str) -> HostError:
    hint = "To allow one of the host's, set HostKeyAlgorithms, KexAlgorithms, Ciphers or MACs for it in ~/.ssh/config."
    return HostError("algorithms", f"{title(profile)} has no algorithm in common with this machine: {why}", hint)


def revoked_key(profile: Profile) -> HostError:
    hint = "Its key may have been stolen. Ask the host's owner for a new one; `host trust` does not accept this one."
    message = f"{title(profile)}: its host key is revoked, by @revoked in known_hosts or by RevokedHostKeys."
    return HostError("host_key_revoked", message, hint)


def unusable_settings(profile: Profile, why: object) -> UsageError:
    message = f"The SSH settings for {profile.endpoint} cannot be used: {str(why).rstrip('.')}."
    return UsageError("profile", message, "Check its entry in ~/.ssh/config.")
