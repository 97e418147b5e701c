"""The ways to reach a host. A transport starts bash there, and returns a byte pipe."""

from pkgutil import resolve_name

from agent.hosts.transports.base import Transport

# By a profile's `kind`. Each is imported at its first use, since their libraries are slow to load.
TRANSPORTS = {
    "local": "agent.hosts.transports.local:Local",
    "ssh": "agent.hosts.transports.ssh.transport:Ssh",
    "docker": "agent.hosts.transports.docker.transport:Docker",
}


def transport_for(kind: str) -> type[Transport]:
    transport: type[Transport] = resolve_name(TRANSPORTS[kind])
    return transport
