"""`serve` with the official MCP client, over stdio and HTTP."""

import asyncio
import json
import re
import sys
from contextlib import asynccontextmanager
from importlib.metadata import version

import httpx2
import pytest
from mcp import Client, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import MCPError

from agent.interfaces import mcp
from agent.interfaces.tools import TOOLS, Caller
from support import eventually
from support.user import GATED


def over_stdio(user):
    return Client(
        StdioServerParameters(command=sys.executable, args=["-m", "agent", "serve"], env=user.env, cwd=user.root)
    )


def start_http(user):
    server = user.start("serve", "--http", "0")
    url, token = (server.stderr.readline().split()[-1].decode() for _ in range(2))
    return url, {"Authorization": f"Bearer {token}"}


@asynccontextmanager
async def over_http(user):
    url, headers = start_http(user)
    async with (
        httpx2.AsyncClient(headers=headers, timeout=60, trust_env=False) as http,
        Client(streamable_http_client(url, http_client=http)) as client,
    ):
        yield client


@pytest.mark.parametrize("connect", [over_stdio, over_http])
async def test_a_client_runs_an_experiment_and_reads_its_note(user, connect):
    user.write("job.py", "print(('\"x\" ' * 90 + '\\n') * 9000); open('r.json', 'w').write('{\"score\": 7}')")
    steps = []

    async def on_progress(progress, total, message):
        steps.append(message)

    async with connect(user) as client:
        assert client.server_info.version == version("gpu-experiment")
        tools = (await client.list_tools()).tools
        ran = await client.call_tool("run_experiment", {"experiment": "job.py"}, progress_callback=on_progress)
        log = await client.call_tool("read", {"run_id": "last"})
        wrong = await client.call_tool("run_status", {"run": "last"})
        outside = await client.call_tool("read", {"path": "hosts/local.toml"})
        resources = (await client.list_resources()).resources
        texts = [(await client.read_resource(resource.uri)).contents[0].text for resource in resources]
        with pytest.raises(MCPError):
            await client.read_resource("gpu-experiment://notes/../../hosts/local.toml")

    assert sum(len(tool.model_dump_json(exclude_none=True)) for tool in tools) < 20_000
    assert ran.structured_content == json.loads(ran.content[0].text)
    assert not ran.is_error
    assert ran.structured_content["findings"][0]["value"] == 7
    assert steps[0].startswith("check: ")
    assert '"x"' in log.structured_content["text"]
    assert len(log.model_dump_json()) < 8000
    assert wrong.is_error
    assert "'run_id'" in wrong.content[0].text
    assert outside.is_error
    assert texts == [user.read("MEMORY.md"), user.read("notebook/experiments/gpu-job.md")]


async def test_a_long_run_returns_its_id_and_the_server_finishes_it_unasked(user, service, monkeypatch):
    monkeypatch.setattr(mcp, "DEADLINE_S", 3)
    user.write("gated.py", GATED)

    async with mcp.serving(service) as server, Client(server) as client:
        arguments = {"experiment": "gated.py", "arguments": [str(user.shared / "gate")], "wait_s": 600}
        run = (await client.call_tool("run_experiment", arguments)).structured_content
        assert run["state"] in ("queued", "running")
        assert "run_status" in run["next"]
        user.open_gate()
        await asyncio.to_thread(eventually, (user.root / "MEMORY.md").exists)

    assert user.starts() == [run["run_id"]]


async def test_a_restarted_server_finishes_the_runs_that_ended_meanwhile(user):
    user.write("gated.py", GATED)
    async with over_stdio(user) as client:
        arguments = {"experiment": "gated.py", "arguments": [str(user.shared / "gate")], "wait_s": 0}
        run_id = (await client.call_tool("run_experiment", arguments)).structured_content["run_id"]
    user.open_gate()
    eventually((user.home / f".gpu-experiment/runs/{run_id}/.run/exit.json").exists)
    assert not (user.root / "MEMORY.md").exists()

    start_http(user)

    assert run_id in eventually(lambda: (user.root / "MEMORY.md").exists() and user.read("MEMORY.md"))


def test_http_wants_the_token_and_checks_host_and_origin(user):
    url, token = start_http(user)
    accept = {"Accept": "application/json, text/event-stream"}

    with httpx2.Client(headers=accept, timeout=60, trust_env=False) as http:

        def status(headers):
            return http.post(url, headers=headers, json={"jsonrpc": "2.0", "id": 1, "method": "ping"}).status_code

        assert url.startswith("http://127.0.0.1:")
        assert http.get(url.replace("/mcp", "/health")).json() == {"status": "ok"}
        assert [status({}), status({"Authorization": "Bearer wrong"}), status(token)] == [401, 401, 200]
        assert status(token | {"Host": "other.example"}) == 421
        assert status(token | {"Origin": "http://other.example"}) == 403
    assert user.error("serve", "--http", re.search(r":(\d+)/", url)[1])["kind"] == "listen"


async def test_each_tools_hints_say_what_it_can_change(user, service):
    """Each that claims to be read-only is called while a run waits to be finished, which other calls would do."""
    run_id = user.start_gated()
    user.open_gate()
    eventually((user.home / f".gpu-experiment/runs/{run_id}/.run/exit.json").exists)
    values = {"run_id": run_id, "a": run_id, "b": run_id, "text": "gated", "path": "early.json"}

    def files():
        return {path: path.read_bytes() for path in user.root.rglob("*") if path.is_file()}

    tools = (await mcp.Handlers(service).list_tools(None, None)).tools
    before = files()
    for tool in (tool for tool in tools if tool.annotations.read_only_hint):
        arguments = {key: value for key, value in values.items() if key in tool.input_schema["properties"]}
        await TOOLS[tool.name].call(Caller(service), arguments)
        assert files() == before, tool.name
    await TOOLS["read"].call(Caller(service), {"run_id": run_id})
    assert files() != before

    def having(**hints):
        return {tool.name for tool in tools if dict(tool.annotations).items() >= hints.items()}

    scripts = {"run_experiment", "compare_runs", "sweep", "optimize"}
    assert having(read_only_hint=True) == {
        "list_experiments",
        "list_hosts",
        "list_runs",
        "diff_runs",
        "list_files",
        "search_notebook",
    }
    assert having(read_only_hint=False, idempotent_hint=None, open_world_hint=None) == scripts
    assert having(destructive_hint=True) == scripts | {
        "cancel_run",
        "forget_run",
        "push_script",
        "write_note",
        "update_memory",
    }


async def test_a_cut_resource_says_how_to_read_the_rest_and_shows_no_half_of_a_secret(user, service, monkeypatch):
    monkeypatch.setenv("DOOR_PASSWORD", "plum-tree-river")
    start = "line 12\n" * (mcp.MAX_RESOURCE_BYTES // 8 - 1)
    user.write("notebook/experiments/gpu-long.md", f"{start}plum-tree-river is the end")

    async with mcp.serving(service) as server, Client(server) as client:
        (template,) = (await client.list_resource_templates()).resource_templates
        text = (await client.read_resource(template.uri_template.format(file="gpu-long.md"))).contents[0].text
        path, offset = re.search(r'path="(.+)" and offset=(\d+)', text[-200:]).groups()
        rest = await client.call_tool("read", {"path": path, "offset": int(offset)})

    assert text.partition("\n(Cut here")[0] == start
    assert rest.structured_content["text"] == "*************** is the end"
