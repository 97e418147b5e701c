"""A real Podman as the engine. Its GPUs are CDI devices that each add one file to the container."""

import json
import shutil

import pytest

from support import need
from support.servers import Engine, public_folder, recipe

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("docker")]
LOOK = """
    import glob, os, shutil
    print(*sorted(glob.glob("/card-*")), shutil.disk_usage("/dev/shm").total // 2**30, os.access("/data", os.W_OK))
    print("init" in open("/proc/1/cmdline").read())
"""


@pytest.fixture(scope="module")
def podman(engine):  # A kernel that will not let Docker start is excused here too.
    need(shutil.which("podman") and shutil.which("catatonit"), "podman and catatonit")
    with public_folder() as folder:
        try:
            service = Engine(recipe("podman-up", folder / "podman"), folder)
            service.spec = folder / "podman/cdi/nvidia.json"
            yield service
        finally:
            recipe("podman-down", folder / "podman")


@pytest.fixture
def pod(user, podman):
    mounts = [*podman.profile["mounts"], f"{user.shared}:/data"]
    user.profile("pod", **podman.profile | {"device": "auto", "mounts": mounts})
    user.write("look.py", LOOK)
    yield podman
    podman.spec.unlink(missing_ok=True)
    for container in podman.docker("ps", "--all", "--quiet").split():
        podman.docker("rm", "--force", container)


def write_spec(path, **edits):
    def device(name):
        mount = {"hostPath": str(path), "containerPath": f"/card-{name}", "options": ["ro", "bind"]}
        return {"name": name, "containerEdits": {"mounts": [mount], **edits}}

    devices = [device(name) for name in ("all", "0", "1", "2")]
    path.write_text(json.dumps({"cdiVersion": "0.5.0", "kind": "nvidia.com/gpu", "devices": devices}))


def printed(user):
    return user.read(f"{user.json('run', 'look.py', '--host', 'pod')['dir']}/log.txt").split()


@pytest.mark.parametrize(("gpus", "files"), [("all", ["/card-all"]), ([0, 2], ["/card-0", "/card-2"])])
def test_podman_gives_the_gpus_that_the_profile_names(user, pod, gpus, files):
    write_spec(pod.spec)
    user.profile("pod", gpus=gpus)

    assert printed(user) == [*files, "8", "False", "True"]
    assert len(pod.docker("ps", "--all", "--quiet").split()) == 1


def test_with_no_specification_auto_takes_the_cpu_and_cuda_names_the_cause(user, pod):
    assert printed(user) == ["8", "False", "True"]

    user.profile("pod", device="cuda")
    error = user.error("check", "pod", status=3)

    assert error["kind"] == "no_gpu_runtime" and "nvidia-ctk cdi generate" in error["hint"]
    assert len(pod.docker("ps", "--all", "--quiet").split()) == 1


def test_each_way_in_which_podman_fails_has_its_own_message(user, pod):
    write_spec(pod.spec, deviceNodes=[{"path": "/dev/dri/card99"}])
    assert "driver or the cards have changed" in user.error("check", "pod", status=3)["hint"]

    user.profile("pod", device="cuda", vendor="amd")
    assert "no AMD GPU" in user.error("check", "pod", status=3)["message"]

    user.profile("pod", device="cpu", mounts=[f"{user.shared}/none:/data"])
    assert "`mounts`" in user.error("check", "pod")["hint"] and not (user.shared / "none").exists()


def test_clients_that_come_at_once_share_one_container(user, pod):
    write_spec(pod.spec)

    for client in [user.start("exec", "pod", "--", "test", "-f", "/card-all") for _ in range(3)]:
        user.finish(client)

    assert len(pod.docker("ps", "--all", "--quiet").split()) == 1
