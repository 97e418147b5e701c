"""What is particular to Docker hosts, against a real engine. The shared stories are in test_runs.py."""

import json
import os
import subprocess
import threading
from types import SimpleNamespace

import pytest

from agent.hosts.containers import explain, gpu_requests, settings_for
from agent.hosts.profile import parse_profile
from support import eventually
from support.registry import make_server
from support.servers import base_rootfs
from support.sshd import free_port

LOOK = """
    import os, shutil
    gib = shutil.disk_usage("/dev/shm").total // 2**30
    print(gib, "init" in open("/proc/1/cmdline").read(), open("/data/x").read())
    open("result.txt", "w")
    open("/data/y", "w")
"""


def test_a_container_has_shared_memory_an_init_and_read_only_data(user, container):
    user.profile("container", mounts=[f"{user.write('../data/x', 'data').parent.resolve()}:/data"], python=None)
    user.write("look.py", LOOK)

    run = user.json("run", "look.py", "--host", "container", status=1)

    assert user.read(f"{run['dir']}/log.txt").startswith("8 True data\n") and "Read-only" in run["reason"]
    assert container.docker("inspect", "--format={{.Id}}", container.image) in user.read(run["note"])
    # Files come through the channel, so they are the user's own, whoever the container runs as.
    mounts = container.docker("inspect", "--format={{json .Mounts}}", container.docker("ps", "--latest", "--quiet"))
    assert str(user.root) + "/" not in mounts and (user.root / run["dir"] / "files/result.txt").is_file()


@pytest.mark.slow
def test_a_container_stays_for_its_run_leaves_when_idle_and_keeps_the_results(user, container):
    user.profile("idle", **container.profile, idle_s=1)
    run_id = user.start_gated("--host", "idle")
    (name,) = container.docker("ps", "--quiet", "--filter", "label=gpu-experiment=idle").split()
    container.docker("exec", name, "sleep", "3")

    user.open_gate()
    eventually(lambda: not container.docker("ps", "--all", "--quiet", "--filter", f"id={name}"))

    assert user.json("wait", run_id)["findings"][0]["key"] == "early"


def test_a_container_that_is_removed_in_mid_run_leaves_it_lost(user, container):
    user.profile("doomed", **container.profile, idle_s=77)
    run_id = user.start_gated("--host", "doomed")
    user.await_start()

    container.docker("rm", "--force", container.docker("ps", "--quiet", "--filter", "label=gpu-experiment=doomed"))

    assert user.json("wait", run_id, status=1)["state"] == "lost"


def test_each_way_in_which_docker_fails_has_its_own_message(user, container):
    def error(**keys):
        user.profile("container", **container.profile | keys)
        return user.error("check", "container", status=3)

    assert "no Docker engine" in error(engine=f"unix://{user.shared}/none.sock")["message"]
    assert error(image=f"127.0.0.1:{free_port()}/none:v1")["kind"] == "no_image"
    assert "Container Toolkit" in error(device="cuda")["hint"]
    assert "AMD" in error(device="cuda", vendor="amd")["message"]
    assert container.docker("ps", "--all", "--quiet", "--filter", "status=created") == ""

    # Root, but without the right to pass over permissions, and no longer the socket's owner or in its group.
    path = container.profile["engine"].removeprefix("unix://")
    os.chown(path, 54321, 54321)
    user.program = ["setpriv", "--bounding-set=-dac_override", *user.program]
    assert "usermod" in error()["hint"]


@pytest.mark.parametrize(
    ("keys", "expected"),
    [({}, {"Count": -1, "DeviceIDs": []}), ({"gpus": [0, 2]}, {"Count": 0, "DeviceIDs": ["0", "2"]})],
)
def test_gpus_are_requested_all_or_by_index_and_amd_by_device(keys, expected):
    image = {"Config": {"Env": []}}

    (request,) = settings_for(parse_profile("d", {"image": "ngc", **keys}), image, "gpus")[0]["device_requests"]
    amd, variables = settings_for(parse_profile("d", {"image": "rocm/pytorch", **keys}), image, "amd")

    assert request.items() >= expected.items() and request["Capabilities"] == [["gpu"]]
    assert amd["devices"] == ["/dev/kfd", "/dev/dri"] and variables == ["ROCR_VISIBLE_DEVICES=0,2"] * bool(keys)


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

    assert (error.kind == "no_gpu_runtime") == falls_back and said in error.message and step in error.hint


@pytest.mark.slow
def test_an_image_is_pulled_with_progress_through_a_remote_engine(user, container):
    layer = subprocess.check_output(f"tar -C {base_rootfs()} -c . | gzip -1", shell=True)
    port = free_port()
    relay = [f"TCP-LISTEN:{port},bind=127.0.0.1,fork", container.profile["engine"].replace("unix://", "UNIX-CONNECT:")]
    with make_server(0, layer) as registry, subprocess.Popen(["socat", *relay]) as socat:
        threading.Thread(target=registry.serve_forever, daemon=True).start()
        image = f"127.0.0.1:{registry.server_port}/base:v1"
        user.profile("far", image=image, engine=f"tcp://127.0.0.1:{port}", device="auto")
        user.write("job.py", "open('big', 'wb').write(bytes(range(256)) * 200_000)")
        try:
            done = user.type("run", "job.py", "--host", "far", "--json")
        finally:
            socat.terminate()
            registry.shutdown()

    run = json.loads(done.stdout)
    container.docker("rmi", "--force", image)
    assert f"Pulling {image}" in done.stderr and run["environment"]["image_digest"] == registry.digest
    assert (user.root / run["dir"] / "files/big").read_bytes() == bytes(range(256)) * 200_000
