"""Makes a container through Podman's own API.

Its Docker API turns a mistyped mount into an empty folder, and in Podman 4 it drops every request for a GPU.
"""

from typing import Any

from docker.utils import parse_bytes

from agent.hosts.engine_client import Client


def create_container(api: Client, options: dict[str, Any], settings: dict[str, Any]) -> None:
    """`options` and `settings` are as for the SDK's `create_container` and `create_host_config`."""
    # Only the Docker API makes the missing source of a bind, so a container that never starts does that.
    binds = api.create_host_config(binds=settings["binds"])
    api.remove_container(api.create_container(options["image"], entrypoint="true", host_config=binds)["Id"], v=True)
    volume, *folders = settings["mounts"]
    mounts = [[mount["Source"], mount["Target"], "ro"] for mount in folders]
    mounts += [[*bind.split(":"), "rw"] for bind in settings["binds"]]
    cdi_names = [name for request in settings.get("device_requests", ()) for name in request.device_ids]
    spec = {
        **{key: options[key] for key in ("name", "image", "entrypoint", "user", "labels")},
        "env": dict(variable.split("=", 1) for variable in options["environment"]),
        "healthconfig": {"Test": options["healthcheck"]["test"]},
        "init": settings["init"],
        "remove": settings["auto_remove"],
        "shm_size": parse_bytes(settings["shm_size"]),
        "selinux_opts": ["disable"],  # A label would shut it out of the GPUs, the locks and `mounts`.
        "volumes": [{"Name": volume["Source"], "Dest": volume["Target"]}],
        "mounts": [
            {"type": "bind", "source": source, "destination": target, "options": ["rbind", mode]}
            for source, target, mode in mounts
        ],
        "devices": [{"path": name} for name in (*cdi_names, *settings.get("devices", ()))],
        "groups": settings.get("group_add", []),
    }
    response = api.post(f"{api.base_url}/v4.0.0/libpod/containers/create", json=spec, timeout=api.timeout)
    api._raise_for_status(response)  # type: ignore[attr-defined]
