"""Asks the vendor's tool which GPUs this process may use. Having none and failing to answer are told apart."""

from __future__ import annotations

import os
import shutil
import signal
import subprocess
import time
from typing import Any

from agent.worker.devices import smi
from agent.worker.devices.smi import Gpu
from agent.worker.protocol import WorkerError

TOOL_TIMEOUT_S = 15
BUSY_MIB = 1024
_ROCM_SMI_SHOWS = ("productname", "uniqueid", "driverversion", "use", "temp", "power")
_HARDWARE = "This is a hardware fault: reboot the host, or rent another."
# From nvidia-smi's manual, apart from 18, which is NVML's own code.
_NVIDIA_FAULTS = {
    4: ("this user may not use the GPU", "Ask for access to /dev/nvidia*."),
    8: ("a GPU's power cable is not attached", _HARDWARE),
    9: ("the NVIDIA driver is not loaded", "Run `modprobe nvidia` as root, or reinstall the driver."),
    10: ("the kernel found an interrupt fault on a GPU", _HARDWARE),
    12: ("the NVML library is missing", "Reinstall the driver; start a container with --gpus all."),
    14: ("a GPU's InfoROM is corrupt", _HARDWARE),
    15: ("a GPU has fallen off the bus", _HARDWARE),
    18: ("the driver and its library differ in version (mismatch)", "Reboot the host to load the updated driver."),
}


def nvidia_smi() -> str | None:
    return shutil.which("nvidia-smi") or shutil.which("/usr/lib/wsl/lib/nvidia-smi")


def read_gpus(hidden_too: bool = False) -> list[Gpu]:
    """The visible GPUs; none if the host has none. Raises WorkerError if the driver cannot answer."""
    if tool := nvidia_smi():
        return _read_nvidia(tool) if hidden_too else _visible(_read_nvidia(tool), "CUDA_VISIBLE_DEVICES")
    if os.path.exists("/dev/nvidiactl"):
        message = "The host has an NVIDIA driver, but nvidia-smi is missing."
        raise WorkerError("broken", message, "Install the driver's utilities, or add their folder to PATH in `setup`.")
    search = os.environ.get("PATH", "") + os.pathsep + "/opt/rocm/bin"
    if tool := shutil.which("rocm-smi", path=search):
        flags = [f"--show{what}" for what in _ROCM_SMI_SHOWS]
        rows = smi.rocm_smi_rows(_ask_amd([tool, "--json", *flags, "--showmeminfo", "vram"]))
    elif tool := shutil.which("amd-smi", path=search):
        rows = smi.amd_smi_rows(_ask_amd([tool, "static", "--json"], [tool, "metric", "--json"]))
    else:
        return []
    gpus = smi.gpus_of(rows, "amd")
    for variable in () if hidden_too else ("ROCR_VISIBLE_DEVICES", _hip_variable()):
        gpus = _visible(gpus, variable)
    return gpus


def _hip_variable() -> str:
    return "HIP_VISIBLE_DEVICES" if "HIP_VISIBLE_DEVICES" in os.environ else "CUDA_VISIBLE_DEVICES"


def _read_nvidia(tool: str) -> list[Gpu]:
    form = "--format=csv,noheader,nounits"
    (code, text), (_, listed) = _ask(
        [tool, "--query-gpu=" + ",".join(smi.GPU_FIELDS), form],
        [tool, "--query-compute-apps=" + ",".join(smi.PROCESS_FIELDS), form],
    )
    if "No devices were found" in text:
        return []
    gpus = smi.gpus_of(smi.query_rows(text, smi.GPU_FIELDS), "nvidia")
    if code or not gpus:
        cause, hint = _NVIDIA_FAULTS.get(
            code, ("it lists no GPU", "Run nvidia-smi on the host, and fix what it reports.")
        )
        raise WorkerError("broken", f"nvidia-smi exited with {code}: {cause}. It said: {_gist(text)}", hint)
    processes = smi.parse_nvidia_processes(listed)
    return [gpu | {"processes": [one for one in processes if one["gpu"] == gpu["uuid"]]} for gpu in gpus]


def _ask_amd(*commands: list[str]) -> str:
    answers = _ask(*commands)
    code, text = answers[0]
    # Both tools also exit non-zero when just one sensor is unsupported.
    if "{" not in text:
        message = f"{os.path.basename(commands[0][0])} exited with {code} and no report. It said: {_gist(text)}"
        raise WorkerError("broken", message, "Check that amdgpu is loaded and that this user may open /dev/kfd.")
    return "\n".join(text for _, text in answers)


def _gist(text: str) -> str:
    return " ".join(text.split())[:300] or "nothing"


def _ask(*commands: list[str]) -> list[tuple[int, str]]:
    """Run the commands side by side; return the exit status and output of each."""
    try:
        pipes: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        children = [subprocess.Popen(command, start_new_session=True, **pipes) for command in commands]
    except OSError as error:
        message = f"{commands[0][0]} cannot be run: {error.strerror}."
        raise WorkerError("broken", message, "Reinstall the driver; start a container with --gpus all.") from error
    deadline = time.monotonic() + TOOL_TIMEOUT_S
    try:
        outputs = [child.communicate(timeout=max(deadline - time.monotonic(), 0.1))[0] for child in children]
    except subprocess.TimeoutExpired:
        for child in children:
            if child.poll() is None:
                # No wait follows: a process that is stuck inside the driver may never die.
                os.killpg(child.pid, signal.SIGKILL)
        message = f"{os.path.basename(commands[0][0])} hangs: no answer in {TOOL_TIMEOUT_S} s."
        raise WorkerError("broken", message, "The driver is stuck. Look for Xid errors in dmesg, and reboot.") from None
    return [(child.returncode, out.decode(errors="replace")) for child, out in zip(children, outputs)]


def _visible(gpus: list[Gpu], variable: str) -> list[Gpu]:
    """Stay inside an allocation that the environment has already made."""
    if variable not in os.environ:
        return gpus
    allowed = []
    for word in (word.strip() for word in os.environ[variable].split(",")):
        for position, gpu in enumerate(gpus):
            if word.startswith("MIG-") and gpu["mig"]:
                return [{**gpu, "uuid": word}]
            named = word == str(position) or (word.startswith("GPU-") and (gpu["uuid"] or "").startswith(word))
            if named and gpu not in allowed:
                allowed.append(gpu)
    return allowed


def selection(chosen: list[Gpu]) -> dict[str, str]:
    """The environment in which these GPUs are the only ones."""
    names = ",".join(gpu["uuid"] or str(gpu["index"]) for gpu in chosen)
    if chosen and chosen[0]["vendor"] == "amd":
        return {"ROCR_VISIBLE_DEVICES": names, _hip_variable(): ",".join(map(str, range(len(chosen))))}
    return {"CUDA_VISIBLE_DEVICES": names, "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}


def lock_name(gpu: Gpu) -> str:
    return str(gpu["uuid"] or f"{gpu['vendor']}-{gpu['index']}").replace("/", "_")


def why_busy(gpu: Gpu) -> str | None:
    """What else is using a GPU that no run of ours holds, if anything."""
    if gpu["processes"]:
        return "in use by " + ", ".join(f"{p['name'] or 'a process'} (pid {p['pid']})" for p in gpu["processes"][:3])
    if (gpu["memory_used_mib"] or 0) > BUSY_MIB:
        # Inside a container, other tenants' processes are not listed.
        return f"in use by a process that is not listed ({gpu['memory_used_mib']:.0f} MiB)"
    return None
