"""The MCP server: it lists the registry's tools, and calls them as a model that is not trusted."""

import asyncio
import hmac
import itertools
import json
import logging
import socket
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any
from urllib.parse import quote

import uvicorn
from mcp import types
from mcp.server import Server, ServerRequestContext
from mcp.server.stdio import stdio_server
from mcp.server.transport_security import TransportSecuritySettings
from mcp.shared.exceptions import MCPError
from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from agent.core.errors import TRANSIENT_KINDS, LabError
from agent.core.events import Progress, Step
from agent.core.run import Run
from agent.interfaces.tools import TOOLS, Caller, Effect, briefing
from agent.interfaces.tools.files import read_lines
from agent.service import Service

# Clients commonly give up on a call after 60 s.
DEADLINE_S = 40
PROGRESS_S = 5
MAX_CHARS = 3600  # A reply travels twice, as text and as structure, and both together stay under 8,000.
MAX_RESOURCE_BYTES = 256 * 2**10
LOOK_BACK_RUNS = 1000
FIRST_RETRY_S, LONGEST_RETRY_S = 5, 300
Request = ServerRequestContext[Any]
# A hint that is left out is at its most cautious: not idempotent, and reaching beyond this machine.
_HINTS = {
    Effect.READS: types.ToolAnnotations(read_only_hint=True, open_world_hint=False),
    Effect.SYNCS: types.ToolAnnotations(read_only_hint=False, destructive_hint=False, idempotent_hint=True),
    Effect.REPLACES: types.ToolAnnotations(read_only_hint=False, destructive_hint=True, idempotent_hint=True),
    Effect.RUNS: types.ToolAnnotations(read_only_hint=False, destructive_hint=True),
}


async def _finish(service: Service, run_id: str) -> None:
    """Follow a run in the background, so that it gets its note even if no client asks again."""
    for attempt in itertools.count():
        try:
            await service.wait(run_id)
            return
        except LabError as error:
            logging.getLogger("gpu-experiment").warning("Run %s: %s", run_id, error)
            if error.kind not in TRANSIENT_KINDS:
                return
        await asyncio.sleep(min(FIRST_RETRY_S * 2**attempt, LONGEST_RETRY_S))


class _Steps(Progress):
    def __init__(self) -> None:
        self.queue: asyncio.Queue[str] = asyncio.Queue()

    def step(self, step: Step, detail: str) -> None:
        self.queue.put_nowait(f"{step}: {detail}")

    async def report(self, context: Request) -> None:
        """Send each step, and repeat the last one now and then, which keeps a client's timer from running out."""
        message = "working"
        for count in itertools.count(1):
            with suppress(TimeoutError):
                async with asyncio.timeout(PROGRESS_S):
                    message = await self.queue.get()
            await context.session.report_progress(count, message=message)


class Handlers:
    def __init__(self, service: Service) -> None:
        self._service, self._as_user = service.for_model(), service
        self.followers: dict[str, asyncio.Task[None]] = {}

    def follow(self, run: Run, may_start: bool = False) -> None:
        """Follow a run. One that never reached its host is started only for the call that has just asked for it."""
        if not run.is_published and run.id not in self.followers and (run.placement.accepted or may_start):
            self.followers[run.id] = asyncio.create_task(_finish(self._as_user, run.id))
            self.followers[run.id].add_done_callback(lambda _: self.followers.pop(run.id))

    async def list_tools(self, context: Request, params: object) -> types.ListToolsResult:
        tools = [
            types.Tool(
                name=tool.name, description=tool.description, input_schema=tool.schema, annotations=_HINTS[tool.effect]
            )
            for tool in TOOLS.values()
        ]
        return types.ListToolsResult(tools=tools)

    async def call_tool(self, context: Request, params: types.CallToolRequestParams) -> types.CallToolResult:
        steps = _Steps()
        reporter = asyncio.create_task(steps.report(context))
        try:
            caller = Caller(self._service, steps, DEADLINE_S, MAX_CHARS)
            reply, failed = await TOOLS.answer(caller, params.name, params.arguments or {})
        finally:
            reporter.cancel()
            if steps.run and params.name != "fetch_results":  # Also when the client has cancelled the call.
                self.follow(steps.run, may_start=params.name in ("run_experiment", "compare_runs"))
        text = types.TextContent(type="text", text=json.dumps(reply, ensure_ascii=False, separators=(",", ":")))
        return types.CallToolResult(content=[text], structured_content=reply, is_error=failed)

    def _resources(self) -> dict[str, Path]:
        workspace = self._service.workspace
        notes = sorted(workspace.notebook.glob("experiments/*.md"))
        found = {"gpu-experiment://memory": workspace.memory} if workspace.memory.exists() else {}
        return found | {f"gpu-experiment://notes/{quote(note.name)}": note for note in notes}

    async def list_resources(self, context: Request, params: object) -> types.ListResourcesResult:
        found = self._resources().items()
        return types.ListResourcesResult(
            resources=[types.Resource(uri=uri, name=path.name, mime_type="text/markdown") for uri, path in found]
        )

    async def list_resource_templates(self, context: Request, params: object) -> types.ListResourceTemplatesResult:
        note = types.ResourceTemplate(
            uri_template="gpu-experiment://notes/{file}",
            name="note",
            description="An experiment's lab note. `file` is its name in notebook/experiments, as in gpu-train.md.",
            mime_type="text/markdown",
        )
        return types.ListResourceTemplatesResult(resource_templates=[note])

    async def read_resource(
        self, context: Request, params: types.ReadResourceRequestParams
    ) -> types.ReadResourceResult:
        try:
            path, policy = self._resources()[str(params.uri)], self._service.policy
            data = await asyncio.to_thread(read_lines, policy, policy.inside(path), 0, MAX_RESOURCE_BYTES)
        except (KeyError, OSError, LabError) as error:
            raise MCPError(types.INVALID_PARAMS, "There is no such resource; list them first.") from error
        text = data.decode("utf-8-sig", errors="replace")
        if len(data) < path.stat().st_size:
            name = self._service.workspace.relative(path)
            text += f'\n(Cut here. For the rest, call read with path="{name}" and offset={len(data)}.)'
        contents = types.TextResourceContents(uri=params.uri, mime_type="text/markdown", text=text)
        return types.ReadResourceResult(contents=[contents])


def _version() -> str:
    try:
        return version("gpu-experiment")
    except PackageNotFoundError:  # A checkout works without being installed.
        return "unknown"


@asynccontextmanager
async def serving(service: Service) -> AsyncIterator[Server[Any]]:
    handlers = Handlers(service)
    for run in await service.runs(LOOK_BACK_RUNS):
        handlers.follow(run)
    try:
        yield Server(
            "gpu-experiment",
            version=_version(),
            instructions=f"Read the resource gpu-experiment://memory first, if it exists.\n\n{briefing.RULES}",
            on_list_tools=handlers.list_tools,
            on_call_tool=handlers.call_tool,
            on_list_resources=handlers.list_resources,
            on_list_resource_templates=handlers.list_resource_templates,
            on_read_resource=handlers.read_resource,
        )
    finally:
        for follower in handlers.followers.values():
            follower.cancel()
        await asyncio.gather(*handlers.followers.values(), return_exceptions=True)


async def serve_stdio(service: Service) -> None:
    async with serving(service) as server, stdio_server() as (reader, writer):
        await server.run(reader, writer, server.create_initialization_options())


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
    """Serve streamable HTTP: a bearer token always, Host and Origin checked, and an open health route."""
    # Always given: left to itself, the SDK turns these checks off for any address but loopback.
    hosts = [name + port for name in ("127.0.0.1", "localhost", "[::1]", *allowed_hosts) for port in ("", ":*")]
    origins = [f"{scheme}://{host}" for scheme in ("http", "https") for host in hosts]
    security = TransportSecuritySettings(allowed_hosts=hosts, allowed_origins=origins)
    async with serving(service) as server:
        # Stateless, so that a restart does not end its clients' sessions.
        app = _with_token(server.streamable_http_app(stateless_http=True, transport_security=security), token)
        config = uvicorn.Config(app, log_level="warning", ws="none", timeout_graceful_shutdown=2)
        await uvicorn.Server(config).serve([listener])
