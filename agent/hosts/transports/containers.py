"""Finds or makes a profile's container. Everything here blocks, and is called in a thread."""

import hashlib
import json
import os
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import docker
from docker.errors import APIError, DockerException, ImageNotFound, NotFound
from docker.types import DeviceRequest, Mount
from docker.utils import kwargs_from_env

from agent.core.errors import HostError, UsageError
from agent.core.profile import Profile
from agent.worker.locks import GPU_LOCKS

LABEL = "gpu-experiment"
API_TIMEOUT_S = 60
PROGRESS_S = 2
# The container's only task: to last until no worker or supervisor has been seen for a while.
_KEEPER = """
chmod 1777 "$1" "$2"
idle=0
while [ $idle -lt "$3" ]; do
    sleep 1
    if grep -qsaE '<worke[r]>|/superviso[r][.]py' /proc/[0-9]*/cmdline; then idle=0; else idle=$((idle + 1)); fi
done
"""


def connect(profile: Profile) -> docker.APIClient:
    environment = {**os.environ, **({"DOCKER_HOST": profile.engine} if profile.engine else {})}
    where = environment.get("DOCKER_HOST") or "/var/run/docker.sock"
    try:
        # A short limit at first: the version is asked at once, and an engine that is off should say so soon.
        api = docker.APIClient(timeout=7, **kwargs_from_env(environment=environment))
    except (DockerException, OSError) as error:
        if "Permission denied" in str(error):
            message = f"Host {profile.name}: this user has no permission on the Docker engine's socket, {where}."
            hint = "Run `sudo usermod -aG docker $USER`, and log in again."
            raise HostError("docker_permission", message, hint) from error
        message = f"Host {profile.name}: no Docker engine answers at {where}."
        hint = "Start Docker, or set `engine` or DOCKER_HOST to a unix:// or tcp:// address."
        raise HostError("offline", message, hint) from error
    api.timeout = API_TIMEOUT_S
    return api


def find_image(api: docker.APIClient, profile: Profile, notice: Callable[[str], None]) -> dict[str, Any]:
    name = str(profile.image)
    try:
        with suppress(ImageNotFound):
            return dict(api.inspect_image(name))
        _pull(api, name, notice)
        return dict(api.inspect_image(name))
    except APIError as error:
        message = f"Host {profile.name} has no image {name}, and cannot pull it: {error.explanation or error}"
        raise HostError("no_image", message, "Check its name and tag; a private one needs `docker login`.") from error


def _pull(api: docker.APIClient, name: str, notice: Callable[[str], None]) -> None:
    notice(f"Pulling {name}.")
    layers: dict[str, dict[str, int]] = {}
    told_at = 0.0
    for event in api.pull(name, stream=True, decode=True):
        if "error" in event:
            raise APIError(event["error"])
        if event.get("status") == "Downloading" and "total" in event.get("progressDetail", ()):
            layers[event["id"]] = event["progressDetail"]
            if time.monotonic() > told_at + PROGRESS_S:
                done, total = (
                    sum(layer.get(key, 0) for layer in layers.values()) / 1e6 for key in ("current", "total")
                )
                notice(f"Pulling {name}: {done:,.0f} of {total:,.0f} MB.")
                told_at = time.monotonic()


def settings_for(profile: Profile, image: dict[str, Any], with_gpus: bool) -> tuple[dict[str, Any], list[str]]:
    """The container's host settings, and its extra variables."""
    account = hashlib.sha256((image["Config"].get("User") or "").encode()).hexdigest()[:8]
    # One volume for every image of an account, so that a new image still finds the runs.
    mounts = [Mount(profile.workdir, f"{LABEL}-work-{account}", labels={LABEL: "workdir"})]
    for source, _, target in (mount.removesuffix(":ro").partition(":") for mount in profile.mounts):
        mounts.append(Mount(target or os.path.expanduser(source), os.path.expanduser(source), "bind", read_only=True))
    settings: dict[str, Any] = {"init": True, "auto_remove": True, "shm_size": profile.shm_size, "mounts": mounts}
    settings["binds"] = [f"{GPU_LOCKS}:{GPU_LOCKS}"]  # Unlike a mount, this makes the folder if need be.
    indices = [] if profile.gpus == "all" else list(map(str, profile.gpus))
    is_rocm = "rocm" in f"{profile.image} {image['Config'].get('Env')}".lower()
    if with_gpus and (profile.vendor == "amd" or (profile.vendor is None and is_rocm)):
        settings |= {"devices": ["/dev/kfd", "/dev/dri"], "group_add": ["video"]}
        return settings, [f"ROCR_VISIBLE_DEVICES={','.join(indices)}"] if indices else []
    if with_gpus:
        settings["device_requests"] = [
            DeviceRequest(count=0 if indices else -1, device_ids=indices, capabilities=[["gpu"]])
        ]
    return settings, []


def running_container(api: docker.APIClient, profile: Profile, image: dict[str, Any]) -> str:
    try:
        return _ensure(api, profile, image, with_gpus=profile.device != "cpu")
    except HostError as error:
        if profile.device != "auto" or error.kind != "no_gpu_runtime":
            raise
    return _ensure(api, profile, image, with_gpus=False)


def _ensure(api: docker.APIClient, profile: Profile, image: dict[str, Any], with_gpus: bool) -> str:
    settings, variables = settings_for(profile, image, with_gpus)
    identity = json.dumps([image["Id"], settings, variables, profile.idle_s])
    name = f"{LABEL}-{hashlib.sha256(identity.encode()).hexdigest()[:12]}"
    for _ in range(50):
        try:
            with suppress(NotFound):
                if api.inspect_container(name)["State"]["Running"]:
                    return name
                api.start(name)
                return name
            api.create_container(
                image["Id"],
                name=name,
                entrypoint=["sh", "-c", _KEEPER, "keeper", profile.workdir, GPU_LOCKS, str(profile.idle_s)],
                user="0",
                environment=variables,
                labels={LABEL: profile.name},
                healthcheck={"test": ["NONE"]},
                host_config=api.create_host_config(**settings),
            )
        except APIError as error:
            if error.status_code != 409:
                with suppress(APIError):
                    api.remove_container(name)
                raise _explain(profile, str(error.explanation)) from error
            time.sleep(0.2)  # Another client is making it, or it is just leaving.
    raise HostError("docker", f"The container {name} neither starts nor goes away.", f"Run: docker rm -f {name}")


def _explain(profile: Profile, said: str) -> HostError | UsageError:
    host = f"Host {profile.name}"
    if "could not select device driver" in said or "no known GPU vendor" in said:
        hint = 'Install the NVIDIA Container Toolkit and restart Docker. To use the CPU, set device = "cpu".'
        return HostError("no_gpu_runtime", f"{host}: Docker has no NVIDIA runtime, so it cannot give out GPUs.", hint)
    if "/dev/kfd" in said or "/dev/dri" in said:
        return HostError("no_gpu_runtime", f"{host} has no AMD GPU device: {said}", "Load the amdgpu driver.")
    if "mount config" in said:
        return UsageError("profile", f"{host}: {said}", "`mounts` are paths on the engine's machine.")
    return HostError("docker", f"{host}: the container did not start: {said}", "Check the profile and the driver.")
