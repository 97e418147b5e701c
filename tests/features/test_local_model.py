"""Opt-in: `chat` with a real model through llama.cpp. See docs/development.md."""

import json
import os
import subprocess

import httpx2
import pytest

from support import eventually
from support.sshd import free_port

pytestmark = pytest.mark.local_model


def test_a_real_model_answers_from_a_tool(user):
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    command = ["llama-server", "-m", os.environ["GPU_EXPERIMENT_TEST_GGUF"], "--port", str(port), "--jinja"]
    user.env |= {"ANTHROPIC_API_KEY": "none", "ANTHROPIC_BASE_URL": url}
    user.write("gpu-experiment.toml", "max_turns = 3")

    def is_ready():
        try:
            return httpx2.get(f"{url}/health", trust_env=False).is_success
        except httpx2.TransportError:
            return False

    with subprocess.Popen([*command, "-c", "8192", "-n", "200", "--temp", "0"], stderr=subprocess.DEVNULL) as server:
        try:
            eventually(is_ready, 120)
            chat = user.start("chat", "Use the check_gpu tool to check the host named local.", "--json")
            stdout, stderr = chat.communicate(timeout=900)
        finally:
            server.terminate()

    print(stderr.decode())
    assert "→ check_gpu" in stderr.decode()
    assert json.loads(stdout)["reply"]
