"""The service's own image, built on a base that is made here, so that no registry is needed."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from support import CHECKOUT, eventually

BASE = """
FROM {image}
COPY wheels /wheels
ENV PIP_NO_INDEX=1 PIP_FIND_LINKS=/wheels
"""
LIST_TOOLS = """
import asyncio, httpx2
from mcp import Client
from mcp.client.streamable_http import streamable_http_client as connect

async def main():
    http = httpx2.AsyncClient(headers={"Authorization": "Bearer token"})
    async with Client(connect("http://127.0.0.1:8000/mcp", http_client=http)) as client:
        print((await client.call_tool("list_runs", {})).structured_content["runs"][0]["state"])

asyncio.run(main())
"""


@pytest.mark.slow
def test_the_image_does_the_main_job_and_serves_mcp(engine, public):
    wheels = [sys.executable, "-m", "pip", "wheel", "-q", "--wheel-dir", public / "base/wheels"]
    subprocess.run([*wheels, "torch==2.13.0", "hatchling", CHECKOUT], check=True)
    (public / "base/Dockerfile").write_text(BASE.format(image=engine.image))
    (workspace := public / "workspace").mkdir()
    os.chown(workspace, 1000, 1000)
    volume = f"--volume={workspace}:/workspace"
    try:
        engine.docker("build", "--tag=gpu-experiment-base", public / "base")
        engine.docker("build", "--tag=gpu-experiment", "--build-arg=BASE_IMAGE=gpu-experiment-base", CHECKOUT)

        run = json.loads(engine.docker("run", "--rm", volume, "gpu-experiment", "run", "gpu_cuda_graph_deep", "--json"))
        server = engine.docker("run", "--detach", volume, "--env=GPU_EXPERIMENT_TOKEN=token", "gpu-experiment")
        eventually(lambda: engine.docker("inspect", "--format={{.State.Health.Status}}", server) == "healthy", 90)

        assert engine.docker("exec", server, "python3", "-c", LIST_TOOLS) == run["state"] == "succeeded"
        assert (workspace / run["note"]).is_file() and {path.stat().st_uid for path in workspace.rglob("*")} == {1000}
        engine.docker("rm", "--force", server)

        # From inside its container, the service uses a sibling container as its host.
        socket = Path(engine.profile["engine"].removeprefix("unix://"))
        (workspace / "hosts").mkdir()
        (workspace / "hosts/sibling.toml").write_text(f'image = "{engine.image}"\ndevice = "cpu"')
        (workspace / "job.py").write_text("open('r.json', 'w').write('5')")
        access = [f"--volume={socket}:/var/run/docker.sock", f"--group-add={socket.stat().st_gid}"]
        printed = engine.docker(
            "run", "--rm", volume, *access, "gpu-experiment", "run", "job.py", "--host=sibling", "--json"
        )
        assert json.loads(printed)["findings"][0]["value"] == 5
    finally:
        subprocess.run(["docker", "rmi", "--force", "gpu-experiment", "gpu-experiment-base"], env=engine.env)
