"""Which engine a Docker profile means, how it asks for GPUs, and what the engine's errors mean."""

import os
from types import SimpleNamespace

import pytest

from agent.core.engine import Engine, find_engine
from agent.core.profile import parse_profile
from agent.hosts.transports.docker.containers import explain, gpu_requests, settings_for


@pytest.mark.parametrize(
    ("keys", "expected"),
    [({}, {"Count": -1, "DeviceIDs": []}), ({"gpus": [0, 2]}, {"Count": 0, "DeviceIDs": ["0", "2"]})],
)
def test_gpus_are_requested_all_or_by_index_and_amd_by_device(keys, expected):
    image = {"Config": {"Env": []}}

    (request,) = settings_for(parse_profile("d", {"image": "ngc", **keys}), image, "gpus")[0]["device_requests"]
    amd, variables = settings_for(parse_profile("d", {"image": "rocm/pytorch", **keys}), image, "amd")

    assert request.items() >= expected.items()
    assert request["Capabilities"] == [["gpu"]]
    assert amd["devices"] == ["/dev/kfd", "/dev/dri"]
    assert variables == (["ROCR_VISIBLE_DEVICES=0,2"] if keys else [])


@pytest.mark.parametrize(
    ("api_version", "keys", "expected"),
    [
        ("1.43", {}, ["gpus"]),
        ("1.44", {}, ["gpus", "cdi"]),
        ("1.44", {"image": "rocm/pytorch"}, ["amd"]),
        ("1.44", {"device": "cpu"}, []),
    ],
)
def test_a_docker_that_knows_cdi_is_asked_that_way_too(api_version, keys, expected):
    api, profile = SimpleNamespace(api_version=api_version, is_podman=False), parse_profile("d", {"image": "x", **keys})

    assert gpu_requests(api, profile, {"Config": {}}) == expected


HOOK = "error running hook #0: exit status 1, stderr: Auto-detected mode as 'legacy'\nnvidia-container-cli:"


@pytest.mark.parametrize(
    ("said", "falls_back", "step"),
    [
        ('could not select device driver "" with capabilities: [[gpu]]', True, "Toolkit"),
        ("failed to discover GPU vendor from CDI: no known GPU vendor found", True, "Toolkit"),
        ("AMD CDI spec not found", True, "Toolkit"),
        ("CDI device injection failed: unresolvable CDI devices nvidia.com/gpu=all", True, "cdi generate"),
        (f"{HOOK} initialization error: nvml error: driver not loaded: unknown", True, "nvidia-smi"),
        (f"{HOOK} initialization error: load library failed: libnvidia-ml.so.1", True, "nvidia-smi"),
        (f"{HOOK} initialization error: WSL environment detected but no adapters were found", True, "nvidia-smi"),
        (f"{HOOK} initialization error: nvml error: driver/library version mismatch", False, "driver"),
        (f"{HOOK} device error: 7: unknown device", False, "profile"),
        ('CDI device injection failed: failed to stat CDI host device "/dev/dri/card1"', False, "cdi generate"),
    ],
)
def test_only_an_engine_with_no_gpu_lets_auto_take_the_cpu(said, falls_back, step):
    error = explain(parse_profile("d", {"image": "x"}), said)

    assert (error.kind == "no_gpu_runtime") == falls_back
    assert said in error.message
    assert step in error.hint


def test_the_default_engine_and_port_are_the_clis(monkeypatch, tmp_path):
    monkeypatch.setattr(os, "environ", {"HOME": str(tmp_path)})

    assert find_engine(None) == Engine("unix:///var/run/docker.sock", "the default context")
    assert find_engine("tcp://box").address == "tcp://box:2375"
    os.environ["DOCKER_TLS_VERIFY"] = "1"
    assert find_engine(None) == Engine("tcp://localhost:2376", "the default context", tmp_path / ".docker")


def test_a_run_is_not_lost_when_the_context_changes(user, monkeypatch):
    monkeypatch.setattr(os, "environ", {"HOME": str(user.home)})
    profile = parse_profile("d", {"image": "any"})
    assert profile.endpoint == "any with /gpu-experiment on Docker"  # As stored runs have it.

    os.environ["DOCKER_CONTEXT"] = "other"

    assert profile.endpoint == "any with /gpu-experiment on other"
