"""Serves the page, its two libraries and its routes on loopback, and follows the runs meanwhile."""

import asyncio
import gc
import os
import webbrowser
from collections.abc import Awaitable, Callable
from contextlib import suppress
from importlib.metadata import distribution
from pathlib import Path

import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from agent.core.errors import UsageError
from agent.interfaces.listening import listen
from agent.interfaces.web.guard import Guard
from agent.interfaces.web.routes import Routes
from agent.service import Service

ADDRESS = "127.0.0.1"
STATIC = Path(__file__).with_name("static")
# Each file under /lib/, and where it is among the installed packages. Their Python is never imported.
LIBRARIES = {
    "bokeh.js": "bokeh/server/static/js/bokeh.min.js",
    "bokeh-api.js": "bokeh/server/static/js/bokeh-api.min.js",
    "datatables.js": "itables/html/dt_bundle.js",
}


def _library(path: str) -> Callable[[Request], Awaitable[Response]]:
    file = Path(str(distribution(path.partition("/")[0]).locate_file(path)))
    files = StaticFiles(directory=file.parent, follow_symlink=True)

    async def answer(request: Request) -> Response:
        return await files.get_response(file.name, request.scope)

    return answer


def _page(request: Request) -> Response:
    """The page gets the token only from a request that had it."""
    return HTMLResponse((STATIC / "index.html").read_text("utf-8").replace("{token}", request.state.token))


class Dashboard:
    def __init__(self, port: int | None, default_port: int) -> None:
        hint = "Choose another --port, or 0 for any."
        try:
            self._listener = listen(ADDRESS, default_port if port is None else port, hint)
        except UsageError:
            if port is not None:
                raise
            self._listener = listen(ADDRESS, 0, hint)
        self._origin = f"http://{ADDRESS}:{self._listener.getsockname()[1]}"
        self._guard = Guard(self._listener.getsockname()[1])
        self.url = f"{self._origin}/?token={self._guard.token}"

    def open_in_browser(self) -> None:
        webbrowser.open(f"{self._origin}/?token={self._guard.ticket()}")

    async def serve(self, service: Service, announce: Callable[[], None]) -> None:
        os.chdir(service.workspace.root)  # A script's arguments then mean the same wherever `ui` was typed.
        gc.freeze()
        gc.set_threshold(20_000)  # The command line's setting suits a process that soon ends.
        routes = Routes(service)
        files = [Route(f"/lib/{name}", _library(path)) for name, path in LIBRARIES.items()]
        app = Starlette(
            routes=[Route("/", _page), Mount("/static", StaticFiles(directory=STATIC)), *files, *routes.all]
        )
        config = uvicorn.Config(
            self._guard.around(app), log_level="warning", ws="none", lifespan="off", timeout_graceful_shutdown=2
        )
        following = asyncio.create_task(service.follower.follow())
        try:
            announce()
            await uvicorn.Server(config).serve([self._listener])
        finally:
            following.cancel()
            await routes.jobs.close()
            with suppress(asyncio.CancelledError):
                await following
