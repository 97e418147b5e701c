"""The socket of the MCP server and of the dashboard."""

import socket

from agent.core.errors import UsageError


def listen(address: str, port: int, hint: str = "Choose another --http port or --bind address.") -> socket.socket:
    try:
        return socket.create_server((address, port), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
    except OSError as error:
        raise UsageError("listen", f"Cannot listen on {address}, port {port}: {error.strerror}.", hint) from error
