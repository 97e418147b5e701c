"""The MCP server: it lists the registry's tools, and calls them as a model that is not trusted."""

import asyncio
import itertools
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any
from urllib.parse import quote

from mcp import types
from mcp.server import Server, ServerRequestContext
from mcp.shared.exceptions import MCPError

from agent.errors import LabError
from agent.guard import Guard
from agent.masking import known_secrets, masked
from agent.progress import Progress, Step
from agent.server.finisher import Finisher
from agent.service import Service
from agent.tools import TOOLS, Caller, Effect, briefing

# Clients commonly give up on a call after 60 s.
DEADLINE_S = 40
PROGRESS_S = 5
MAX_CHARS = 3600  # A reply travels twice, as text and as structure, and both together stay under 8,000.
MAX_RESOURCE_BYTES = 256 * 2**10
Context = ServerRequestContext[Any]
# A hint that is left out is at its most cautious: not idempotent, and reaching beyond this machine.
_HINTS = {
    Effect.READS: types.ToolAnnotations(read_only_hint=True, open_world_hint=False),
    Effect.SYNCS: types.ToolAnnotations(read_only_hint=False, destructive_hint=False, idempotent_hint=True),
    Effect.REPLACES: types.ToolAnnotations(read_only_hint=False, destructive_hint=True, idempotent_hint=True),
    Effect.RUNS: types.ToolAnnotations(read_only_hint=False, destructive_hint=True),
}


class _Steps(Progress):
    def __init__(self) -> None:
        self.queue: asyncio.Queue[str] = asyncio.Queue()

    def step(self, step: Step, detail: str) -> None:
        self.queue.put_nowait(f"{step}: {detail}")

    async def report(self, context: Context) -> None:
        """Each step, and the last one again now and then, which keeps a client's timer from running out."""
        message = "working"
        for count in itertools.count(1):
            with suppress(TimeoutError):
                async with asyncio.timeout(PROGRESS_S):
                    message = await self.queue.get()
            await context.session.report_progress(count, message=message)


class Handlers:
    def __init__(self, service: Service) -> None:
        self._service, self._guard, self.finisher = service, Guard(service.workspace), Finisher(service)

    async def list_tools(self, context: Context, params: object) -> types.ListToolsResult:
        tools = [
            types.Tool(
                name=tool.name, description=tool.description, input_schema=tool.schema, annotations=_HINTS[tool.effect]
            )
            for tool in TOOLS.values()
        ]
        return types.ListToolsResult(tools=tools)

    async def call_tool(self, context: Context, params: types.CallToolRequestParams) -> types.CallToolResult:
        steps = _Steps()
        reporter = asyncio.create_task(steps.report(context))
        try:
            caller = Caller(self._service, self._guard, steps, DEADLINE_S, MAX_CHARS)
            reply, failed = await TOOLS.answer(caller, params.name, params.arguments or {})
        finally:
            reporter.cancel()
            if steps.run and params.name != "fetch_results":  # Also when the client has cancelled the call.
                self.finisher.follow(steps.run, may_start=params.name in ("run_experiment", "compare_runs"))
        text = types.TextContent(type="text", text=json.dumps(reply, ensure_ascii=False, separators=(",", ":")))
        return types.CallToolResult(content=[text], structured_content=reply, is_error=failed)

    def _resources(self) -> dict[str, Path]:
        workspace = self._service.workspace
        notes = sorted(workspace.notebook.glob("experiments/*.md"))
        found = {"gpu-experiment://memory": workspace.memory} if workspace.memory.exists() else {}
        return found | {f"gpu-experiment://notes/{quote(note.name)}": note for note in notes}

    async def list_resources(self, context: Context, params: object) -> types.ListResourcesResult:
        found = self._resources().items()
        return types.ListResourcesResult(
            resources=[types.Resource(uri=uri, name=path.name, mime_type="text/markdown") for uri, path in found]
        )

    async def list_resource_templates(self, context: Context, params: object) -> types.ListResourceTemplatesResult:
        note = types.ResourceTemplate(
            uri_template="gpu-experiment://notes/{file}",
            name="note",
            description="An experiment's lab note. `file` is its name in notebook/experiments, as in gpu-train.md.",
            mime_type="text/markdown",
        )
        return types.ListResourceTemplatesResult(resource_templates=[note])

    async def read_resource(
        self, context: Context, params: types.ReadResourceRequestParams
    ) -> types.ReadResourceResult:
        try:
            path = self._resources()[str(params.uri)]
            with self._guard.inside(path).open("rb") as file:
                text = file.read(MAX_RESOURCE_BYTES).decode("utf-8-sig", errors="replace")
                is_cut = bool(file.read(1))
        except (KeyError, OSError, LabError) as error:
            raise MCPError(types.INVALID_PARAMS, "There is no such resource; list them first.") from error
        text = masked(text, known_secrets(self._service.workspace))
        if is_cut:
            name = self._service.workspace.relative(path)
            text += f'\n(Cut here. For the rest, call read with path="{name}" and offset={MAX_RESOURCE_BYTES}.)'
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
    await handlers.finisher.pick_up()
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
        await handlers.finisher.close()


async def serve_stdio(service: Service) -> None:
    from mcp.server.stdio import stdio_server

    async with serving(service) as server, stdio_server() as (reader, writer):
        await server.run(reader, writer, server.create_initialization_options())
