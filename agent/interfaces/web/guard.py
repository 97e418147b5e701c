"""Keeps the dashboard closed to other users of this machine, and to other sites in the user's browser.

Browsers send a cookie to every port of a host, so any other local server could collect ours. The cookie therefore opens
only the page's own files, and lets it be reloaded. All data needs the token itself, which the page keeps in storage
that is private to its port.
"""

import hmac
import re
import secrets

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_LOOPBACK = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?")  # Any port, since `ssh -L` may change it.
_HEADERS = {
    # BokehJS writes its own style sheets.
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; "
    "img-src 'self' data:; connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cross-Origin-Opener-Policy": "same-origin",
}
_NO_TOKEN = (
    "Open the address that `gpu-experiment ui` printed, with its token.\n请打开 `gpu-experiment ui` 输出的完整地址。\n"
)


def _equal(given: str, wanted: str) -> bool:
    return hmac.compare_digest(given.encode(errors="replace"), wanted.encode())


class Guard:
    def __init__(self, port: int) -> None:
        self.token = secrets.token_urlsafe(32)
        self._cookie_name, self._cookie = f"gpu-experiment-{port}", secrets.token_urlsafe(32)
        self._tickets: list[str] = []

    def ticket(self) -> str:
        """Return a token that works once. Other users can read a browser's command line."""
        self._tickets.append(secrets.token_urlsafe(32))
        return self._tickets[-1]

    def _has_token(self, request: Request) -> bool:
        given = request.query_params.get("token", "")
        ticket = next((one for one in self._tickets if _equal(given, one)), None)
        if ticket:
            self._tickets.remove(ticket)
        return bool(ticket) or _equal(given, self.token)

    def _refusal(self, request: Request) -> Response | None:
        host, origin = request.headers.get("host", ""), request.headers.get("origin")
        if not _LOOPBACK.fullmatch(host) or origin not in (None, f"http://{host}"):
            return PlainTextResponse("Only this machine's own page may call this server.\n", 403)
        request.state.token = self.token if request.scope["path"] == "/" and self._has_token(request) else ""
        if request.state.token or _equal(request.headers.get("authorization", ""), f"Bearer {self.token}"):
            return None
        has_cookie = _equal(request.cookies.get(self._cookie_name, ""), self._cookie)
        if has_cookie and re.match(r"/$|/static/|/lib/", request.scope["path"]):
            return None
        return PlainTextResponse(_NO_TOKEN, 401, {"WWW-Authenticate": "Bearer"})

    def around(self, app: ASGIApp) -> ASGIApp:
        async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
            request = Request(scope)
            refusal = self._refusal(request)

            async def with_headers(message: Message) -> None:
                if message["type"] == "http.response.start":
                    headers = MutableHeaders(scope=message)
                    headers.update(_HEADERS)
                    # The page's files are revalidated. Its data and its token stay out of the browser's cache.
                    headers["Cache-Control"] = "no-cache" if re.match("/static/|/lib/", scope["path"]) else "no-store"
                    if not refusal and request.state.token:
                        headers.append("Set-Cookie", f"{self._cookie_name}={self._cookie}; HttpOnly; SameSite=Strict")
                await send(message)

            await (refusal or app)(scope, receive, with_headers)

        return guarded
