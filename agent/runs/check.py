"""Checks whether a host can be used, on which device, and whether it can take a script."""

import asyncio
import os
from collections import Counter
from typing import Any

from pydantic import BaseModel, ConfigDict

from agent.core.catalog import Script
from agent.core.errors import HostError, LabError
from agent.core.replies import Cluster, DataSet, DeviceKind, Gpu, Survey
from agent.core.slurm import Slurm
from agent.hosts.client import HostClient
from agent.runs.command import is_bash


class HostReport(BaseModel):
    """What `check` prints. A Docker host adds `image` and `image_digest`."""

    model_config = ConfigDict(extra="allow", defer_build=True)

    host: str
    reachable: bool
    state: str
    gpus: list[Gpu] = []
    modules: list[str] = []
    loaded_modules: list[str] = []
    data: list[DataSet] = []
    device: DeviceKind | None = None
    python: str | None = None
    torch: str | None = None
    cuda: str | None = None
    hip: str | None = None
    cpu: str | None = None
    os: str | None = None
    workdir: str | None = None
    cluster: Cluster | None = None
    disk_free_bytes: int | None = None
    nvcc: str | None = None
    missing_imports: list[dict[str, str]] | None = None  # Each has a `name`, and the `file` that imports it.
    constraints: list[str]
    warnings: list[str] = []

    def as_json(self) -> dict[str, Any]:
        return self.model_dump(exclude={"data": {"__all__": {"intact", "fingerprint", "rescued"}}})


def require_usable(found: Survey, host: str, allow_busy: bool = False, gpus: int = 1) -> None:
    if found.problem and not (allow_busy and found.state == "busy"):
        raise HostError(found.problem.kind, f"Host {host}: {found.problem.message}", found.problem.hint)
    if 0 < len(found.gpus) < gpus:
        raise HostError("absent", f"The run needs {gpus} GPUs, but host {host} has {len(found.gpus)}.", "Lower --gpus.")
    usable = sum(gpu.state != "busy" for gpu in found.gpus)
    if 0 < usable < gpus and not allow_busy:
        message = f"The run needs {gpus} GPUs, but all but {usable} of host {host}'s are busy."
        raise HostError("busy", message, "Lower --gpus, wait for the other jobs, or add --allow-busy.")


async def preflight(host: HostClient, script: Script, request: Slurm | None = None, own_setup: bool = False) -> Survey:
    """Survey the host. In the same round trip, check that its Python, bash or nvcc can take the script."""
    # A run's own set-up, like an Apptainer image, may bring other tools than those that the worker sees.
    has_own_tools = own_setup or bool(request and request.image)
    is_python = script.kind == "python"
    if script.kind == "notebook":
        return await host.survey(request)
    if script.kind == "cuda":
        if has_own_tools or request:
            return await host.survey(request)
        found, has_nvcc = await asyncio.gather(host.survey(request), host.has_nvcc())
        if not has_nvcc:
            hint = "Add its folder to PATH with `setup` or --setup, or build it here and use --command."
            raise HostError("no_nvcc", f"Host {host.name} has no nvcc to build {script.path.name}.", hint)
        return found

    host_can_check = not has_own_tools if is_python else is_bash(script.source)
    if host_can_check:
        checking = host.syntax_error(script.path.name, script.source, shell=not is_python)
        found, problem = await asyncio.gather(host.survey(request), checking)
    else:
        found, problem = await host.survey(request), script.syntax_error
    if problem:
        raise script.refuse_syntax(f"{problem} (Python {found.python})" if is_python else problem)
    return found


def state_after(error: LabError) -> str:
    """Return the state of a host that could not be asked."""
    return "offline" if error.kind in ("offline", "no_ssh", "link_lost") else "unusable"


async def report(host: HostClient, project: str, imports: dict[str, str] | None = None) -> HostReport:
    """Describe a host. If it cannot be used, the report is the error's context. `imports` maps modules to files."""
    profile, found = host.profile, await host.survey()
    free_gpu = next((gpu for gpu in found.gpus if gpu.state == "free"), None)
    inventory, torch = await asyncio.gather(
        host.inventory(found.workdir, project), host.probe_torch("cpu" if profile.slurm else found.device, free_gpu)
    )
    if found.cluster:
        found.cluster = await host.with_jobs(found.cluster)
    facts = {**dict(found), **dict(torch), **dict(inventory), **host.facts}
    del facts["problem"], facts["failed_hooks"]
    result = HostReport(host=host.name, reachable=True, constraints=profile.constraints, **facts)

    warn = result.warnings.append
    if torch.problem and not profile.slurm:  # A login node needs no torch.
        what = "cannot use the device" if torch.torch else "cannot be imported"
        warn(f"torch {what} ({torch.problem}). Choose another environment with `setup` or `python`.")
    for hook in inventory.failed_hooks:
        warn(f"{hook.hook} exited with {hook.exit_code} after run {hook.run}. {hook.said[-300:]}".strip())
    for name in profile.secret_env:
        if not os.environ.get(name):
            warn(f"The secret {name} is not set in this shell, so no run can start.")
    if imports is not None and profile.slurm and profile.slurm.image:
        warn("Imports were not checked: they come from the image, which only a job can open.")
    elif imports is not None:
        missing = imports.keys() & await host.missing_imports(imports)
        result.missing_imports = [{"name": name, "file": imports[name]} for name in sorted(missing)]
    try:
        require_usable(found, host.name)
    except HostError as error:
        error.context = result.as_json()
        raise
    return result


def summary(found: Survey, host: str) -> str:
    """Describe a host's devices in one line."""
    if cluster := found.cluster:
        free = ", ".join(f"{gpus.type or 'GPUs'} {gpus.free}/{gpus.total} free" for gpus in cluster.gpu_types)
        scheduler = f"Slurm on {cluster.name}" if cluster.name else "Slurm"
        return f"{host}: {scheduler}, {free or 'no GPUs listed'}"
    gpus = Counter(f"{gpu.name or 'GPU'} {gpu.state}" for gpu in found.gpus)
    devices = ", ".join(what if count == 1 else f"{count} x {what}" for what, count in gpus.items())
    return f"{host}: {devices or f'{found.device.upper()} {found.state}'}, Python {found.python}"
