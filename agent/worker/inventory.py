"""What `check` adds to the survey: free disk, nvcc, modules, data sets, and which imports are lacking."""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from agent.worker.files import datasets
from agent.worker.protocol import Call, WorkerError
from agent.worker.run import hooks

TIMEOUT_S = 20
MAX_MODULES = 2000
# In a Python of its own, since the worker runs without site-packages. Nothing is imported.
_FIND = """
import importlib.util, json, sys
del sys.path[0]
lacking = [name for name in sys.argv[1:] if name not in sys.modules and not importlib.util.find_spec(name)]
print("\\n" + json.dumps(lacking))
"""


def _output(*command: str) -> str:
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        pipes: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        return str(subprocess.run(command, errors="replace", timeout=TIMEOUT_S, **pipes).stdout)
    return ""


def find_nvcc(call: Call | None = None) -> str | None:
    """Rented images often have the toolkit, but put it on PATH only in an interactive shell."""
    places = [os.environ.get("PATH", ""), f"{os.environ.get('CUDA_HOME', '/usr/local/cuda')}/bin"]
    return shutil.which("nvcc", path=os.pathsep.join(places))


def parse_modules(text: str) -> list[str]:
    """`module -t avail`, from Lmod or Environment Modules, without its headings and marks."""
    names = (re.sub(r"\s*(\([^)]*\)|<[^>]*>)", "", line).strip() for line in text.splitlines())
    return sorted({name for name in names if re.fullmatch(r"\w[\w.+@/-]*", name) and name[-1] != "/"})


def inventory(call: Call, workdir: str, project: str, define_module: str) -> dict[str, Any]:
    nvcc = find_nvcc()
    release = re.search(r"release (\d+\.\d+)", _output(nvcc, "--version")) if nvcc else None
    disk = shutil.disk_usage(next(path for path in (Path(workdir), *Path(workdir).parents) if os.path.exists(path)))
    modules = _output("bash", "-c", f"{define_module}\ntype module >/dev/null 2>&1 && module -t avail")
    return {
        "disk_free_bytes": disk.free,
        "nvcc": release and release[1],
        "modules": parse_modules(modules)[:MAX_MODULES],
        "loaded_modules": list(filter(None, os.environ.get("LOADEDMODULES", "").split(":"))),
        "data": datasets.listing(workdir, project),
        "failed_hooks": hooks.last_failures(workdir),
    }


def missing_imports(call: Call, names: list[str]) -> dict[str, Any]:
    said = _output(sys.executable, "-c", _FIND, *names)
    try:
        return {"names": json.loads(said.splitlines()[-1])}
    except (ValueError, IndexError) as error:
        message = f"Python could not list its modules. It said: {said[-300:].strip() or 'nothing'}"
        raise WorkerError("python", message, "Check the profile's `python` and `setup`.") from error
