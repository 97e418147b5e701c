"""What the host is and whether it can be used. Nothing here writes to the workdir."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import platform
import subprocess
import sys
from pathlib import Path
from typing import Any

from . import gpus, slurm
from .blobs import blob_path
from .calls import Call, Refusal, expand
from .jobs import ENDINGS
from .locks import Locks
from .smi import Gpu
from .waiting import CPU_LOCK

TORCH_TIMEOUT_S = 120
_TORCH_PROBE = """
import json, sys
del sys.path[0]
facts = {}
try:
    import torch
    facts = {"torch": torch.__version__, "cuda": torch.version.cuda, "hip": torch.version.hip}
    (torch.ones(8, device=sys.argv[1]) * 2).sum().item()
except Exception as error:
    facts["problem"] = f"{type(error).__name__}: {error}"[:300]
print("\\n" + json.dumps(facts))
"""


def survey(call: Call, workdir: str, device: str, on_slurm: dict[str, Any] | None) -> dict[str, Any]:
    """The host's facts and its state: free, held, busy, absent or broken. A login node needs no GPU."""
    workdir = os.path.abspath(expand(workdir))
    found: list[Gpu] = []
    problem = cluster = None
    try:
        _require_folder(Path(workdir))
        if on_slurm:
            cluster = slurm.survey(**on_slurm)
        else:
            found = _gpus_with_states(workdir) if device in ("cuda", "auto") else []
            if device == "auto":
                device = "cuda" if found else "mps" if _is_apple_silicon() else "cpu"
            _require(device, found)
        if found:
            state = "free" if any(gpu["state"] == "free" for gpu in found) else "held"
        else:
            state = "held" if not on_slurm and Locks(device, workdir).is_held(CPU_LOCK) else "free"
    except Refusal as refusal:
        problem = refusal.as_json()
        state = refusal.kind if refusal.kind in ("busy", "absent") else "broken"
    return {
        "state": state,
        "problem": problem,
        "device": "cuda" if device == "auto" else device,
        "gpus": found,
        "cluster": cluster,
        "workdir": workdir,
        "python": platform.python_version(),
        "os": f"{platform.system()} {platform.release()} {platform.machine()}",
        "cpu": cpu_name(),
    }


def list_jobs(call: Call, cluster: str | None) -> list[dict[str, Any]]:
    return [job for job in slurm.jobs(cluster) if job["state"] not in ENDINGS]


def _gpus_with_states(workdir: str) -> list[Gpu]:
    found, locks = gpus.read_gpus(), Locks("cuda", workdir)
    held = {name for name in map(gpus.lock_name, found) if locks.is_held(name)}
    if any(gpus.why_busy(gpu) and gpus.lock_name(gpu) not in held for gpu in found):
        # It may have been a run of ours, which ended between the reading and the look at its lock.
        found = gpus.read_gpus()
        held |= {name for name in map(gpus.lock_name, found) if locks.is_held(name)}
    for gpu in found:
        if gpus.lock_name(gpu) in held:
            gpu.update(state="held", reason="in use by a gpu-experiment run")
        else:
            gpu.update(state="busy" if gpus.why_busy(gpu) else "free", reason=gpus.why_busy(gpu))
    return found


def _require_folder(workdir: Path) -> None:
    nearest = next(path for path in (workdir, *workdir.parents) if os.path.lexists(path))
    if not os.path.isdir(nearest) or (nearest != workdir and not os.access(nearest, os.W_OK)):
        message = f"The workdir {workdir} cannot be made: {nearest} is not a writable folder."
        raise Refusal("read_only", message, "Set `workdir` in the profile to a writable folder.")


def _require(device: str, found: list[Gpu]) -> None:
    to_cpu = 'To use its CPU, set device = "cpu" in the profile.'
    if device == "mps" and not _is_apple_silicon():
        raise Refusal("absent", "The host is not an Apple-silicon Mac, so it has no MPS device.", to_cpu)
    if device == "cuda" and not found:
        hidden = os.environ.get("CUDA_VISIBLE_DEVICES")
        why = "nvidia-smi and rocm-smi are missing, or list none"
        why = why if hidden is None else f"{why}, or CUDA_VISIBLE_DEVICES={hidden!r} hides them"
        raise Refusal("absent", f"No GPU was found: {why}.", f"Start the box with its GPU and driver. {to_cpu}")
    if found and all(gpu["state"] == "busy" for gpu in found):
        reasons = "; ".join(f"GPU {gpu['index']} is busy: {gpu['reason']}" for gpu in found)
        raise Refusal("busy", f"{reasons}.", "Wait for that job, or add --allow-busy and accept disturbed timings.")


def _is_apple_silicon() -> bool:
    return (platform.system(), platform.machine()) == ("Darwin", "arm64")


def cpu_name() -> str:
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        if platform.system() == "Darwin":
            return subprocess.check_output(["sysctl", "-n", "machdep.cpu.brand_string"], text=True).strip()
        with open("/proc/cpuinfo") as file:
            for line in file:
                if line.startswith("model name"):
                    return " ".join(line.partition(":")[2].split())
    return platform.machine()


def probe_torch(call: Call, device: str, gpu: Gpu | None) -> dict[str, Any]:
    """torch's versions. A kernel runs on a GPU only if it is free, and under its lock."""
    lock = Locks("cuda", "").take(gpus.lock_name(gpu)) if gpu else None
    target = "cpu" if device == "cuda" and lock is None else device
    try:
        child = subprocess.run(
            [sys.executable, "-c", _TORCH_PROBE, target],
            env={**os.environ, **(gpus.selection([gpu]) if gpu else {})},
            capture_output=True,
            timeout=TORCH_TIMEOUT_S,
        )
        return dict(json.loads(child.stdout.splitlines()[-1]))
    except subprocess.TimeoutExpired:
        return {"problem": f"no answer in {TORCH_TIMEOUT_S} s"}
    except (ValueError, IndexError):
        return {"problem": f"Python died with status {child.returncode}"}
    finally:
        if lock is not None:
            os.close(lock)


def check_syntax(call: Call, name: str, shell: bool, workdir: str, digest: str | None) -> str | bool | None:
    """The script's first syntax error under the host's own Python or bash, if it has one.

    Given a digest, the script is a pushed file; False says that it is not there whole.
    """
    try:
        source = blob_path(expand(workdir), digest).read_bytes() if digest else call.body
    except OSError:
        return False
    if digest and hashlib.sha256(source).hexdigest() != digest:
        return False
    if not shell:
        return syntax_error(source, name)
    # The script may turn extglob on for itself, which a mere reading would not notice.
    done = subprocess.run(["bash", "-O", "extglob", "-n"], input=source, capture_output=True)
    said = done.stderr.decode(errors="replace").partition("\n")[0].removeprefix("bash: ")
    return said if done.returncode else None


def syntax_error(source: bytes, name: str) -> str | None:
    try:
        compile(source, name, "exec", dont_inherit=True)
    except SyntaxError as error:
        return f"line {error.lineno}: {error.msg}" if error.lineno else error.msg
    except (ValueError, RecursionError, MemoryError) as error:
        return str(error) or "it is nested too deeply"
    return None
