"""Step 1: can the host be used, and on which device?"""

import hashlib
import os
import sys
import warnings
from collections import Counter
from functools import partial
from typing import Any

from agent.catalog import Script
from agent.errors import HostError, LabError
from agent.hosts.channel import Channel
from agent.hosts.profile import Profile
from agent.hosts.replies import Cluster, Inventory, Names, Survey, Torch
from agent.hosts.slurm import DEFINE_MODULE, Slurm
from agent.sending.programs import is_bash
from agent.worker.probe import syntax_error


async def survey(channel: Channel, profile: Profile, request: Slurm | None = None) -> Survey:
    request = request or profile.slurm
    device = "cpu" if request and not request.gpus else profile.device
    on_slurm = request and request.model_dump(include={"partition", "cluster"})
    found = await channel.call("survey", workdir=profile.workdir, device=device, on_slurm=on_slurm)
    return Survey.parse(found, profile.name)


def require_usable(found: Survey, host: str, allow_busy: bool = False, gpus: int = 1) -> None:
    if found.problem and not (allow_busy and found.state == "busy"):
        raise HostError(found.problem.kind, f"Host {host}: {found.problem.message}", found.problem.hint)
    if 0 < len(found.gpus) < gpus:
        raise HostError("absent", f"The run needs {gpus} GPUs, but host {host} has {len(found.gpus)}.", "Lower --gpus.")
    usable = sum(gpu.state != "busy" for gpu in found.gpus)
    if 0 < usable < gpus and not allow_busy:
        message = f"The run needs {gpus} GPUs, but all but {usable} of host {host}'s are busy."
        raise HostError("busy", message, "Lower --gpus, wait for the other jobs, or add --allow-busy.")


async def preflight(
    channel: Channel, profile: Profile, script: Script, request: Slurm | None = None, own_setup: bool = False
) -> Survey:
    """The survey, and whether the host's own Python, bash or nvcc can take the script."""
    # A run's own set-up, like an Apptainer image, may bring another Python than the one that can be asked.
    elsewhere, is_python, asked = own_setup or (request and request.image), script.kind == "python", None
    ask = partial(channel.send, "compile", name=script.path.name, shell=not is_python, workdir=profile.workdir)
    if script.kind == "cuda":
        asked = None if elsewhere or request else channel.send("find_nvcc")
    elif not elsewhere if is_python else is_bash(script.source):
        asked = ask(digest=hashlib.sha256(script.source).hexdigest())
    found = await survey(channel, profile, request)
    if script.kind == "cuda":
        if asked and not await asked:
            hint = "Add its folder to PATH with `setup` or --setup, or build it here and use --command."
            raise HostError("no_nvcc", f"Host {profile.name} has no nvcc to build {script.path.name}.", hint)
        return found
    problem = await asked if asked else script.syntax_error
    if problem is False:  # It is new there. A Python like ours would say what ours did, a round trip later.
        alike = is_python and found.python.startswith("{}.{}.".format(*sys.version_info))
        problem = _compiled_here(script) if alike else await ask(script.source, digest=None)
    if problem:
        raise script.refuse_syntax(str(problem)[:300] + f" (Python {found.python})" * is_python)
    return found


def _compiled_here(script: Script) -> str | None:
    """Parsing alone lets a stray `return` or `await` through."""
    with warnings.catch_warnings(action="ignore"):
        return syntax_error(script.source, script.path.name)


def state_after(error: LabError) -> str:
    """The state of a host that could not be asked."""
    return "offline" if error.kind in ("offline", "no_ssh", "link_lost") else "unusable"


def blank_report(profile: Profile) -> dict[str, Any]:
    facts = dict.fromkeys(("device", "python", "torch", "cuda", "hip", "cpu", "os", "workdir", "cluster"))
    facts |= dict.fromkeys(("disk_free_bytes", "nvcc", "missing_imports"))
    return {
        "host": profile.name,
        "reachable": False,
        "state": "offline",
        **{key: [] for key in ("gpus", "modules", "loaded_modules", "data")},
        **facts,
        "constraints": profile.constraints,
        "warnings": [],
    }


async def report(
    channel: Channel, profile: Profile, project: str, imports: dict[str, str] | None = None
) -> dict[str, Any]:
    """What `check` prints; for a host that cannot be used, the error's context. `imports` name their files."""
    found = await survey(channel, profile)
    listing = channel.send("inventory", workdir=found.workdir, project=project, define_module=DEFINE_MODULE)
    free = next((gpu.model_dump() for gpu in found.gpus if gpu.state == "free"), None)
    device = "cpu" if profile.slurm else found.device
    torch = Torch.parse(await channel.call("probe_torch", device=device, gpu=free), profile.name)
    if found.cluster:
        jobs = await channel.call("list_jobs", cluster=found.cluster.name)
        found.cluster = Cluster.parse(found.cluster.model_dump() | {"jobs": jobs}, profile.name)
    facts = blank_report(profile) | found.model_dump(exclude={"problem"}) | torch.model_dump(exclude={"problem"})
    facts |= {"reachable": True, **channel.facts}
    if torch.problem and not profile.slurm:  # A login node needs none.
        what = "cannot use the device" if torch.torch else "cannot be imported"
        facts["warnings"] = [f"torch {what} ({torch.problem}). Choose another environment with `setup` or `python`."]
    inventory = Inventory.parse(await listing, profile.name)
    facts |= inventory.model_dump(
        exclude={"failed_hooks": True, "data": {"__all__": {"intact", "fingerprint", "rescued"}}}
    )
    for hook in inventory.failed_hooks:
        facts["warnings"].append(
            f"{hook.hook} exited with {hook.exit_code} after run {hook.run}. {hook.said[-300:]}".strip()
        )
    unset = [name for name in profile.secret_env if not os.environ.get(name)]
    facts["warnings"] += [f"The secret {name} is not set in this shell, so no run can start." for name in unset]
    if imports is not None and profile.slurm and profile.slurm.image:
        facts["warnings"].append("Imports were not checked: they are the image's, which only a job can open.")
    elif imports is not None:
        lacking = Names.parse(await channel.call("missing_imports", names=list(imports)), profile.name).names
        facts["missing_imports"] = [
            {"name": name, "file": imports[name]} for name in sorted(imports) if name in lacking
        ]
    try:
        require_usable(found, profile.name)
    except HostError as error:
        error.context = facts
        raise
    return facts


def summary(found: Survey, host: str) -> str:
    if found.cluster:
        free = ", ".join(f"{t.type or 'GPUs'} {t.free}/{t.total} free" for t in found.cluster.gpu_types)
        return f"{host}: Slurm{f' on {found.cluster.name}' * bool(found.cluster.name)}, {free or 'no GPUs listed'}"
    gpus = Counter(f"{gpu.name or 'GPU'} {gpu.state}" for gpu in found.gpus)
    devices = ", ".join(what if count == 1 else f"{count} x {what}" for what, count in gpus.items())
    return f"{host}: {devices or f'{found.device.upper()} {found.state}'}, Python {found.python}"
