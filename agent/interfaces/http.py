"""MCP over streamable HTTP: a bearer token always, Host and Origin checked, and an open health route."""

import hmac
import socket
from collections.abc import Sequence

import uvicorn
from mcp.server.transport_security import TransportSecuritySettings
from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from agent.core.errors import UsageError
from agent.interfaces.mcp import serving
from agent.service import Service


def listen(address: str, port: int) -> socket.socket:
    try:
        return socket.create_server((address, port), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
    except OSError as error:
        message = f"Cannot listen on {address}, port {port}: {error.strerror}."
        raise UsageError("listen", message, "Choose another --http port or --bind address.") from error


def _with_token(app: ASGIApp, token: str) -> ASGIApp:
    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        answer = app
        if scope["type"] != "lifespan":
            scheme, _, given = Headers(scope=scope).get("authorization", "").partition(" ")
            if scope["path"] == "/health":
                answer = JSONResponse({"status": "ok"})
            elif scheme.lower() != "bearer" or not hmac.compare_digest(given.encode(), token.encode()):
                answer = JSONResponse({"error": "A bearer token is needed."}, 401, {"WWW-Authenticate": "Bearer"})
        await answer(scope, receive, send)

    return guarded


async def serve_http(service: Service, listener: socket.socket, token: str, allowed_hosts: Sequence[str]) -> None:
    # Always given: left to itself, the SDK turns these checks off for any address but loopback.
    hosts = [name + port for name in ("127.0.0.1", "localhost", "[::1]", *allowed_hosts) for port in ("", ":*")]
    origins = [f"{scheme}://{host}" for scheme in ("http", "https") for host in hosts]
    security = TransportSecuritySettings(allowed_hosts=hosts, allowed_origins=origins)
    async with serving(service) as server:
        # Stateless, so that a restart does not end its clients' sessions.
        app = _with_token(server.streamable_http_app(stateless_http=True, transport_security=security), token)
        config = uvicorn.Config(app, log_level="warning", ws="none", timeout_graceful_shutdown=2)
        await uvicorn.Server(config).serve([listener])
