"""A profile's [slurm] table, and the job script that it becomes."""

import hashlib
import re
import shlex
import unicodedata
from datetime import time
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import BeforeValidator, Field, field_validator

from agent.config import Strict
from agent.errors import UsageError, suggest
from agent.hosts import sbatch
from agent.worker.folder import OWN, SIGNALS

if TYPE_CHECKING:
    from agent.hosts.replies import Cluster

# These go into #SBATCH lines, which have no quoting to speak of.
Word = Annotated[str, Field(pattern=r"^[\w][\w.,:+/@-]*$", max_length=200)]


def _as_text(value: Any) -> Any:
    """Without quotes, TOML reads 4096 as a number and 01:00:00 as a time of day."""
    if type(value) not in (int, str, time):
        return value
    return re.sub(r" (?=[A-Za-z])", "", unicodedata.normalize("NFKC", str(value)).strip())


_AS_TEXT = BeforeValidator(_as_text)
Memory = Annotated[str, Field(pattern=r"^[0-9]{1,12}([KMGTkmgt][Bb]?)?$"), _AS_TEXT]
Duration = Annotated[str, Field(pattern=r"^([0-9]{1,9}-)?[0-9]{1,9}(:[0-9]{1,9}){0,2}$"), _AS_TEXT]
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


class Slurm(Strict):
    cluster: Word | None = None
    partition: Word | None = None
    gpu_type: str | None = None
    gpus: int = Field(default=1, ge=0, le=1024)
    gres: bool | None = None  # Whether GPUs are asked for with --gres. By default, if the cluster has any as GRES.
    nodes: int = Field(default=1, ge=1, le=1024)
    cpus: int | None = Field(default=None, ge=1)
    memory: Memory | None = Field(default=None, examples=["32G"])
    time: Duration | None = Field(default=None, examples=["01:00:00"])
    account: Word | None = None
    qos: Word | None = None
    modules: list[Word] = Field(default=[], examples=["cuda/12.0"])
    image: str | None = Field(default=None, pattern=r"^[^\n-][^\n]*$")
    extra: list[Annotated[str, Field(pattern=r"^-[^\n]+$")]] = Field(default=[], examples=["--exclusive"])

    @field_validator("modules", "extra", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @field_validator("extra")
    @classmethod
    def _not_ours(cls, flags: list[str]) -> list[str]:
        for flag in flags:
            if match := re.match(r"--clusters?(?![\w-])|-M", flag):
                raise ValueError(f'write {match[0]} as cluster = "NAME" in [slurm]')
            if match := re.match(r"--(output|error|job-name|chdir|array|wait|wrap)(?![\w-])|-[oeJDaW]", flag):
                raise ValueError(f"{match[0]} would keep the job from being followed")
        return flags


def resolve(request: Slurm, cluster: "Cluster", host: str, own: list[str] | None = None) -> Slurm:
    """The request in the site's own words, or the reason that it cannot be met. `own` is as for `job`."""
    for name in (request.partition or "").split(","):
        if name and name not in cluster.partitions:
            hint = f"{suggest(name, cluster.partitions)}Its partitions: {', '.join(cluster.partitions)}."
            raise UsageError("slurm", f"Host {host} has no partition {name!r}.", hint)
    request = request.model_copy(update={"cluster": cluster.name})
    if own is not None and "gpus" in sbatch.covered(own):
        return request
    # A job script may start any number of tasks, so it gets the site's default for their CPUs.
    cpus = request.cpus or (CPUS_PER_GPU * request.gpus or 1 if own is None else None)
    gres = cluster.gres if request.gres is None else request.gres
    changes: dict[str, Any] = {"cpus": cpus, "gpu_type": None, "gres": gres}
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
    problem = (
        "needs a GPU type"
        if wanted is None
        else f"has {'several GPU types like' if matches else 'no GPU type'} {wanted!r}"
    )
    listing = ", ".join(filter(None, types)) or "none; leave the type out"
    raise UsageError("gpu_type", f"Host {host} {problem}.", f"Set --gpu-type or `gpu_type` to one of: {listing}.")


def job(
    request: Slurm, run_id: str, workdir: str, setup: str, python: str, loaded: list[str], own: list[str] | None
) -> dict[str, Any]:
    """What the worker submits. `setup` and `python` are bash; `loaded` are the modules that it inherits.

    `own` are the directives of a user's job script, which starts its own steps and so must not be inside one.
    """
    folder, image = f"{workdir}/runs/{run_id}", request.image
    pull = image if image and "://" in image else None
    if pull:
        image = f"{workdir}/images/{hashlib.sha256(pull.encode()).hexdigest()[:16]}.sif"
    without_gres = bool(request.gpus) and request.gres is False and "gpus" not in sbatch.covered(own or [])
    gres = ":".join(filter(None, ["gpu", request.gpu_type, str(request.gpus)]))
    directives = {
        "job-name": run_id,
        "clusters": request.cluster,
        "partition": request.partition,
        "account": request.account,
        "qos": request.qos,
        "nodes": request.nodes,
        "ntasks-per-node": 1,
        "cpus-per-task": request.cpus,
        "gres": request.gpus and not without_gres and gres,
        "mem": request.memory,
        "time": request.time,
        "output": "slurm.log",
        "open-mode": "append",
    }
    if own is not None:
        theirs = {"ntasks-per-node", *(name for key in sbatch.covered(own) for name in sbatch.FAMILIES[key])}
        theirs |= {"nodes"} if request.nodes == 1 else set()
        directives = {name: value for name, value in directives.items() if name not in theirs}
    flags = [f"--{name}={value}" for name, value in directives.items() if value]
    # Nothing else would keep other jobs off its GPUs.
    if without_gres and own is None and not any(re.match(_SHARING, flag) for flag in request.extra):
        flags.insert(-2, "--exclusive")
    lines = [
        "#!/bin/bash",
        *(f"#SBATCH {flag}" for flag in flags + request.extra + list(map(sbatch.as_line, own or []))),
        "",
        "echo 'gpu-experiment: attempt'",
    ]
    lines += ['fail() { echo "gpu-experiment: $1 failed"; exit 1; }']
    if own is None:
        lines += _traps(request.extra, f"{folder}/{OWN}/{SIGNALS}")
    if unwanted := [name for name in reversed(loaded) if name not in request.modules]:
        lines += [DEFINE_MODULE, f"module unload {shlex.join(unwanted)}"]
    if request.modules:
        lines += [DEFINE_MODULE] * (not unwanted) + [f"module load {shlex.join(request.modules)} || fail 'module load'"]
    if setup.strip():
        lines += [f"{{\n{setup.strip()}\n}} || fail setup"]
    if request.cluster:  # Or srun would look for this job in the cluster that `setup` names.
        lines += ["unset SLURM_CLUSTERS"]
    # srun has not inherited the CPU count since Slurm 22.05.
    words = ["srun", f"--cpus-per-task={request.cpus}", "--export=ALL", "--kill-on-bad-exit=1"]
    words = words if own is None else ["exec"]
    if image:
        gpu_flag = ["--rocm" if "rocm" in str(request.image).lower() else "--nv"] if request.gpus else []
        words += ["apptainer", "exec", *gpu_flag, "--bind", shlex.quote(workdir), quoted_path(image)]
    words += [python, "-S", shlex.quote(f"{folder}/{OWN}/supervisor.py"), shlex.quote(folder)]
    lines += [f"{' '.join(words)} &", _AWAIT_STEP, "echo 'gpu-experiment: done'"] if own is None else [" ".join(words)]
    return {
        "script": "\n".join([*lines, ""]),
        "cluster": request.cluster,
        "without_gres": without_gres,
        "flags": flags,
        "pull": pull,
        "image": image,
        "own": own,
    }


def _traps(extra: list[str], path: str) -> list[str]:
    """`--signal=B:` signals the batch shell alone, which leaves word for the supervisors."""
    asked = re.findall(r"--SIGNAL[= ]+R?BR?:(?:SIG)?(\w+)", " ".join(extra).upper())
    # The file is there from the start, since NFS may go on telling other nodes that a new one is absent.
    lines = [f'pass_on() {{ caught=1; echo "$1" >>{shlex.quote(path)}; }}', f"touch {shlex.quote(path)}"]
    return lines + [f"trap 'pass_on {name}' {name}" for name in sorted({"USR1", "USR2", *asked})]


def quoted_path(path: str) -> str:
    """For bash, with a leading ~ left to expand."""
    return f"~/{shlex.quote(path[2:])}" if path.startswith("~/") else shlex.quote(path)
