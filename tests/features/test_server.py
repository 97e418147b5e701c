"""`serve` with the official MCP client, over stdio and HTTP; and the skill."""

import asyncio
import json
import re
import subprocess
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import httpx2
import pytest
from mcp import Client, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import MCPError

from agent.interfaces import mcp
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
        tools = (await client.list_tools()).tools
        ran = await client.call_tool("run_experiment", {"experiment": "job.py"}, progress_callback=on_progress)
        log = await client.call_tool("read", {"run_id": "last"})
        wrong = await client.call_tool("run_status", {"run": "last"})
        outside = await client.call_tool("read", {"path": "hosts/local.toml"})
        resources = (await client.list_resources()).resources
        texts = [(await client.read_resource(resource.uri)).contents[0].text for resource in resources]
        with pytest.raises(MCPError):
            await client.read_resource("gpu-experiment://notes/../../hosts/local.toml")

    assert sum(len(tool.model_dump_json(exclude_none=True)) for tool in tools) < 14_000
    assert [tool.name for tool in tools if tool.annotations.destructive_hint] == ["cancel_run"]
    assert {tool.name: tool.annotations.read_only_hint for tool in tools}.items() >= {
        "read": True,
        "write_note": False,
    }.items()
    assert ran.structured_content == json.loads(ran.content[0].text) and not ran.is_error
    assert ran.structured_content["findings"][0]["value"] == 7 and steps[0].startswith("check: ")
    assert '"x"' in log.structured_content["text"] and len(log.model_dump_json()) < 8000
    assert wrong.is_error and "'run_id'" in wrong.content[0].text and outside.is_error
    assert texts == [user.read("MEMORY.md"), user.read("notebook/experiments/gpu-job.md")]


async def test_a_long_run_returns_its_id_and_the_server_finishes_it_unasked(user, service, monkeypatch):
    monkeypatch.setattr(mcp, "DEADLINE_S", 3)
    user.write("gated.py", GATED)

    async with mcp.serving(service) as server, Client(server) as client:
        arguments = {"experiment": "gated.py", "arguments": [str(user.shared / "gate")], "wait_s": 600}
        run = (await client.call_tool("run_experiment", arguments)).structured_content
        assert run["state"] in ("queued", "running") and "run_status" in run["next"]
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

        assert url.startswith("http://127.0.0.1:") and http.get(url.replace("/mcp", "/health")).json() == {
            "status": "ok"
        }
        assert [status({}), status({"Authorization": "Bearer wrong"}), status(token)] == [401, 401, 200]
        assert [status(token | {"Host": "other.example"}), status(token | {"Origin": "http://other.example"})] == [
            421,
            403,
        ]
    assert user.error("serve", "--http", re.search(r":(\d+)/", url)[1])["kind"] == "listen"


def test_the_skill_is_valid_has_the_six_triggers_and_keeps_the_users_edits(user):
    path = Path(user.json("skill", "install")["path"])

    subprocess.run([Path(sys.executable).with_name("agentskills"), "validate", path.parent], check=True)
    description = " ".join(path.read_text().partition("license:")[0].split())
    for phrase in ("run gpu experiment", "gpu benchmark", "gpu test", "跑GPU实验", "GPU benchmark", "A16 benchmark"):
        assert f'"{phrase}"' in description

    path.write_text("mine")
    assert user.error("skill", "install")["kind"] == "exists" and path.read_text() == "mine"
