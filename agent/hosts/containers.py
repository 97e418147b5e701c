"""Finds or makes a profile's container. Everything here blocks, and is called in a thread."""

import hashlib
import json
import os
import re
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Literal

from docker import APIClient
from docker.errors import APIError, ImageNotFound, NotFound
from docker.types import DeviceRequest, Mount
from docker.utils import version_lt

from agent.errors import HostError, UsageError
from agent.hosts import podman
from agent.hosts.engine_client import Client
from agent.hosts.profile import Profile
from agent.worker.locks import GPU_LOCKS

LABEL = "gpu-experiment"
PROGRESS_S = 2
# How GPUs are asked for: as `--gpus` does, as `--device nvidia.com/gpu=all` does, or as AMD's device files.
GpuRequest = Literal["gpus", "cdi", "amd"]
_FIRST_CDI_API = "1.44"  # Docker 25.
_NO_RUNTIME = "could not select device driver|no known GPU vendor|CDI spec not found"
_NO_DRIVER = "nvidia-container-cli: initialization error: .*(driver not loaded|load library failed|no adapters)"
# The container's only task: to last until no worker or supervisor has been seen for a while.
_KEEPER = """
chmod 1777 "$1" "$2"
idle=0
while [ $idle -lt "$3" ]; do
    sleep 1
    if grep -qsaE '<worke[r]>|/superviso[r][.]py' /proc/[0-9]*/cmdline; then idle=0; else idle=$((idle + 1)); fi
done
"""


def find_image(api: APIClient, profile: Profile, notice: Callable[[str], None]) -> dict[str, Any]:
    name = str(profile.image)
    try:
        with suppress(ImageNotFound):
            return dict(api.inspect_image(name))
        _pull(api, name, notice)
        return dict(api.inspect_image(name))
    except APIError as error:
        message = f"Host {profile.name} has no image {name}, and cannot pull it: {error.explanation or error}"
        raise HostError("no_image", message, "Check its name and tag; a private one needs `docker login`.") from error


def _pull(api: APIClient, name: str, notice: Callable[[str], None]) -> None:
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


def settings_for(profile: Profile, image: dict[str, Any], gpus: GpuRequest | None) -> tuple[dict[str, Any], list[str]]:
    """The container's host settings, and its extra variables."""
    account = hashlib.sha256((image["Config"].get("User") or "").encode()).hexdigest()[:8]
    # One volume for every image of an account, so that a new image still finds the runs.
    mounts = [Mount(profile.workdir, f"{LABEL}-work-{account}", labels={LABEL: "workdir"})]
    for source, _, target in (mount.removesuffix(":ro").partition(":") for mount in profile.mounts):
        mounts.append(Mount(target or os.path.expanduser(source), os.path.expanduser(source), "bind", read_only=True))
    settings: dict[str, Any] = {"init": True, "auto_remove": True, "shm_size": profile.shm_size, "mounts": mounts}
    settings["binds"] = [f"{GPU_LOCKS}:{GPU_LOCKS}"]  # Unlike a mount, this makes the folder if need be.
    indices = [] if profile.gpus == "all" else list(map(str, profile.gpus))
    if gpus == "amd":
        settings |= {"devices": ["/dev/kfd", "/dev/dri"], "group_add": ["video"]}
        return settings, [f"ROCR_VISIBLE_DEVICES={','.join(indices)}"] if indices else []
    if gpus == "gpus":
        request = DeviceRequest(count=0 if indices else -1, device_ids=indices, capabilities=[["gpu"]])
        settings["device_requests"] = [request]
    if gpus == "cdi":
        names = [f"nvidia.com/gpu={index}" for index in indices or ["all"]]
        settings["device_requests"] = [DeviceRequest(driver="cdi", device_ids=names)]
    return settings, []


def gpu_requests(api: Client, profile: Profile, image: dict[str, Any]) -> list[GpuRequest]:
    """The ways to ask this engine for GPUs, in the order to try them."""
    is_rocm = "rocm" in f"{profile.image} {image['Config'].get('Env')}".lower()
    if profile.device == "cpu":
        return []
    if profile.vendor == "amd" or (profile.vendor is None and is_rocm):
        return ["amd"]
    if api.is_podman:  # It accepts the other request, and ignores it.
        return ["cdi"]
    return ["gpus"] if version_lt(api.api_version, _FIRST_CDI_API) else ["gpus", "cdi"]


def running_container(api: Client, profile: Profile, image: dict[str, Any]) -> str:
    refusals = []
    for gpus in gpu_requests(api, profile, image):
        try:
            return _ensure(api, profile, image, gpus)
        except HostError as error:
            if error.kind != "no_gpu_runtime":
                raise
            refusals.append(error)
    if refusals and profile.device != "auto":
        raise refusals[0]
    return _ensure(api, profile, image, None)


def _ensure(api: Client, profile: Profile, image: dict[str, Any], gpus: GpuRequest | None) -> str:
    settings, variables = settings_for(profile, image, gpus)
    identity = json.dumps([image["Id"], settings, variables, profile.idle_s])
    name = f"{LABEL}-{hashlib.sha256(identity.encode()).hexdigest()[:12]}"
    options: dict[str, Any] = {
        "image": image["Id"],
        "name": name,
        "entrypoint": ["sh", "-c", _KEEPER, "keeper", profile.workdir, GPU_LOCKS, str(profile.idle_s)],
        "user": "0",
        "environment": variables,
        "labels": {LABEL: profile.name},
        "healthcheck": {"test": ["NONE"]},
    }
    for _ in range(50):
        try:
            with suppress(NotFound):
                if not api.inspect_container(name)["State"]["Running"]:
                    api.start(name)
                return name
            if api.is_podman:
                podman.create_container(api, options, settings)
            else:
                api.create_container(**options, host_config=api.create_host_config(**settings))
        except APIError as error:
            said = str(error.explanation)
            if error.status_code != 409 and not re.search("already in use|state improper", said):  # Podman's 409.
                with suppress(APIError):
                    api.remove_container(name)
                raise explain(profile, said) from error
            time.sleep(0.2)  # Another client is making it, or it is just leaving.
    raise HostError("docker", f"The container {name} neither starts nor goes away.", f"Run: docker rm -f {name}")


def explain(profile: Profile, said: str) -> HostError | UsageError:
    """Why a container did not start. Only `no_gpu_runtime` lets device = "auto" take the CPU."""
    host, or_cpu = f"Host {profile.name}", 'To use the CPU, set device = "cpu".'
    generate = "`sudo nvidia-ctk cdi generate --output=/etc/cdi/nvidia.yaml` on the engine's machine"
    if re.search(_NO_RUNTIME, said):
        message = f"{host}: Docker has no NVIDIA runtime, so it cannot give out GPUs. It said: {said}"
        hint = f"Install the NVIDIA Container Toolkit and restart Docker. {or_cpu}"
        return HostError("no_gpu_runtime", message, hint)
    if re.search(_NO_DRIVER, said):
        message = f"{host}: the engine's machine has no NVIDIA GPU, or its driver is not loaded. It said: {said}"
        return HostError("no_gpu_runtime", message, f"Check that `nvidia-smi` works there. {or_cpu}")
    if "unresolvable CDI devices" in said:
        hint = f"Install the NVIDIA Container Toolkit, run {generate}, and check `gpus`. {or_cpu}"
        return HostError("no_gpu_runtime", f"{host}: no CDI specification lists these GPUs. It said: {said}", hint)
    if "CDI" in said:
        hint = f"If the driver or the cards have changed, run {generate}."
        return HostError("docker", f"{host}: the GPUs could not be added to the container: {said}", hint)
    if "/dev/kfd" in said or "/dev/dri" in said:
        return HostError("no_gpu_runtime", f"{host} has no AMD GPU device: {said}", "Load the amdgpu driver.")
    if re.search("mount config|statfs ", said):
        return UsageError("profile", f"{host}: {said}", "`mounts` are paths on the engine's machine.")
    if re.search("catatonit|init binary", said):
        return HostError("docker", f"{host}: Podman has no init program: {said}", "Install catatonit there.")
    return HostError("docker", f"{host}: the container did not start: {said}", "Check the profile and the driver.")
