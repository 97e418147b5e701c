"""Turns a Slurm request into one that the cluster can meet, and into a job script."""

import hashlib
import re
import shlex

from agent.core import sbatch
from agent.core.errors import UsageError, suggest
from agent.core.replies import Cluster
from agent.core.slurm import Slurm
from agent.worker.folder import OWN, SIGNALS
from agent.worker.protocol import JobOrder

CPUS_PER_GPU = 8
_SHARING = r"--(exclusive|oversubscribe|gpus|gres)|-[sG]"  # Flags that say how a node or its GPUs are shared.

# `module` is a shell function, which only a login shell defines.
DEFINE_MODULE = """\
type module >/dev/null 2>&1 || for init in /etc/profile.d/{*lmod*,*modules}.sh /usr/share/[Mm]odules/init/bash; do
    [ -f "$init" ] && . "$init"
done"""
# bash runs a trap only between commands, so it must be in `wait`, which each signal cuts short.
_AWAIT_STEP = """\
while caught=; wait $! && code=0 || code=$?; [ -n "$caught" ]; do :; done
[ $code = 0 ] || fail srun"""


def resolve(request: Slurm, cluster: Cluster, host: str, own: list[str] | None = None) -> Slurm:
    """Return the request with the site's own names, or raise an error if it cannot be met. `own` is as for `job`."""
    for name in (request.partition or "").split(","):
        if name and name not in cluster.partitions:
            hint = f"{suggest(name, cluster.partitions)}Its partitions: {', '.join(cluster.partitions)}."
            raise UsageError("slurm", f"Host {host} has no partition {name!r}.", hint)
    request = request.model_copy(update={"cluster": cluster.name})
    if own is not None and "gpus" in sbatch.covered(own):
        return request
    # A job script may start any number of tasks, so it gets the site's default for their CPUs.
    cpus = request.cpus
    if cpus is None and own is None:
        cpus = max(CPUS_PER_GPU * request.gpus, 1)
    gres = cluster.gres if request.gres is None else request.gres
    changes: dict[str, object] = {"cpus": cpus, "gpu_type": None, "gres": gres}
    if request.gpus and request.gpu_type and not gres:
        message = f"Host {host} takes no --gres, so it cannot be asked for the GPU type {request.gpu_type!r}."
        raise UsageError("gpu_type", message, "Leave out --gpu-type and `gpu_type`, and choose GPUs by `partition`.")
    if request.gpus and gres:
        per_node = {found.type: found.per_node for found in cluster.gpu_types}
        name = changes["gpu_type"] = _gpu_type(request.gpu_type, list(per_node), host)
        if request.gpus > per_node[name]:
            message = f"No node of host {host} has {request.gpus} {name} GPUs; the most is {per_node[name]}."
            raise UsageError("slurm", message, "Lower --gpus, which is per node, and use --nodes with --torchrun.")
    return request.model_copy(update=changes)


def _gpu_type(wanted: str | None, types: list[str], host: str) -> str:
    if not types:
        hint = "Choose another. If its nodes do have GPUs, set gres = false in [slurm]. For a CPU run, add --gpus 0."
        raise UsageError("slurm", f"Slurm lists no GPUs in that partition of host {host}.", hint)
    if wanted is None and types == [""]:
        return ""

    def words(name: str) -> list[str]:
        return [word for word in re.findall(r"[a-z0-9]+", name.lower()) if word not in ("nvidia", "tesla", "amd")]

    asked = words(wanted or "")
    fitting = [name for name in types if asked and set(asked) <= set(words(name))]
    # `h100` means nvidia_h100 rather than its MIG slice nvidia_h100_1g.10gb.
    matches = (
        [name for name in types if name == wanted] or [name for name in fitting if words(name) == asked] or fitting
    )
    if len(matches) == 1:
        return matches[0]
    problem = f"has several GPU types like {wanted!r}" if matches else f"has no GPU type {wanted!r}"
    if wanted is None:
        problem = "needs a GPU type"
    listing = ", ".join(filter(None, types)) or "none; leave the type out"
    raise UsageError("gpu_type", f"Host {host} {problem}.", f"Set --gpu-type or `gpu_type` to one of: {listing}.")


def job(
    request: Slurm, run_id: str, workdir: str, setup: str, python: str, loaded: list[str], own: list[str] | None
) -> JobOrder:
    """Build the job that the worker submits. `setup` and `python` are bash; `loaded` are the modules that it inherits.

    `own` are the directives of a user's job script, which starts its own steps and so must not be inside one.
    """
    folder, image = f"{workdir}/runs/{run_id}", request.image
    pull = image if image and "://" in image else None
    if pull:
        image = f"{workdir}/images/{hashlib.sha256(pull.encode()).hexdigest()[:16]}.sif"
    without_gres = bool(request.gpus) and request.gres is False and "gpus" not in sbatch.covered(own or [])
    flags = _flags(request, run_id, without_gres, own)

    supervisor = [python, "-S", shlex.quote(f"{folder}/{OWN}/supervisor.py"), shlex.quote(folder)]
    if image:
        gpu_flag = ["--rocm" if "rocm" in str(request.image).lower() else "--nv"] if request.gpus else []
        supervisor[:0] = ["apptainer", "exec", *gpu_flag, "--bind", shlex.quote(workdir), quoted_path(image)]
    lines = [
        "#!/bin/bash",
        *(f"#SBATCH {flag}" for flag in (*flags, *request.extra, *map(sbatch.as_line, own or []))),
        "",
        "echo 'gpu-experiment: attempt'",
        'fail() { echo "gpu-experiment: $1 failed"; exit 1; }',
    ]
    if own is None:
        lines += _traps(request.extra, f"{folder}/{OWN}/{SIGNALS}")
        lines += _environment(request, setup, loaded)
        # srun has not inherited the CPU count since Slurm 22.05.
        srun = f"srun --cpus-per-task={request.cpus} --export=ALL --kill-on-bad-exit=1"
        lines += [f"{srun} {' '.join(supervisor)} &", _AWAIT_STEP, "echo 'gpu-experiment: done'"]
    else:
        lines += [*_environment(request, setup, loaded), f"exec {' '.join(supervisor)}"]
    script = "\n".join([*lines, ""])
    return JobOrder(
        script=script, flags=flags, cluster=request.cluster, without_gres=without_gres, pull=pull, image=image, own=own
    )


def _flags(request: Slurm, run_id: str, without_gres: bool, own: list[str] | None) -> list[str]:
    """Return our options for sbatch, less those that the user's job script sets."""
    gres = ":".join(filter(None, ["gpu", request.gpu_type, str(request.gpus)]))
    values = {
        "job-name": run_id,
        "clusters": request.cluster,
        "partition": request.partition,
        "account": request.account,
        "qos": request.qos,
        "nodes": request.nodes,
        "ntasks-per-node": 1,
        "cpus-per-task": request.cpus,
        "gres": gres if request.gpus and not without_gres else None,
        "mem": request.memory,
        "time": request.time,
    }
    left_out: set[str] = set()
    if own is not None:
        left_out = {"ntasks-per-node", *(name for key in sbatch.covered(own) for name in sbatch.FAMILIES[key])}
        if request.nodes == 1:
            left_out.add("nodes")
    flags = [f"--{name}={value}" for name, value in values.items() if value and name not in left_out]
    # Without GRES, nothing else would keep other jobs off its GPUs.
    if without_gres and own is None and not any(re.match(_SHARING, flag) for flag in request.extra):
        flags.append("--exclusive")
    return [*flags, "--output=slurm.log", "--open-mode=append"]


def _environment(request: Slurm, setup: str, loaded: list[str]) -> list[str]:
    """Return the lines that load the job's modules and run its set-up."""
    unwanted = [name for name in reversed(loaded) if name not in request.modules]
    lines = [DEFINE_MODULE] if unwanted or request.modules else []
    if unwanted:
        lines.append(f"module unload {shlex.join(unwanted)}")
    if request.modules:
        lines.append(f"module load {shlex.join(request.modules)} || fail 'module load'")
    if setup.strip():
        lines.append(f"{{\n{setup.strip()}\n}} || fail setup")
    if request.cluster:  # Otherwise srun would look for this job in the cluster that `setup` names.
        lines.append("unset SLURM_CLUSTERS")
    return lines


def _traps(extra: list[str], path: str) -> list[str]:
    """Return traps that write signals to a file for the supervisors, since `--signal=B:` reaches only this shell."""
    asked = re.findall(r"--SIGNAL[= ]+R?BR?:(?:SIG)?(\w+)", " ".join(extra).upper())
    # The file is there from the start, since NFS may keep telling other nodes that a new one is absent.
    lines = [f'pass_on() {{ caught=1; echo "$1" >>{shlex.quote(path)}; }}', f"touch {shlex.quote(path)}"]
    return lines + [f"trap 'pass_on {name}' {name}" for name in sorted({"USR1", "USR2", *asked})]


def quoted_path(path: str) -> str:
    """Quote a path for bash, leaving a leading ~ to be expanded."""
    return f"~/{shlex.quote(path[2:])}" if path.startswith("~/") else shlex.quote(path)
