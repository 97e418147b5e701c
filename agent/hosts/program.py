"""Packs the worker's modules into the one program that is sent to a host."""

import functools
import zlib
from pathlib import Path

from agent import worker

_ROOT = Path(worker.__file__).parent
_INJECTED = _ROOT / "injected"
# These go with each run instead, by the names under which its Python loads them.
INJECTED_FILES = {
    "sitecustomize.py": _INJECTED / "sitecustomize.py",
    "_gpu_experiment_witness.py": _INJECTED / "witness.py",
    "_gpu_experiment_packages.py": _INJECTED / "packages.py",
}
NOTEBOOK_RUNNER = {"_gpu_experiment_notebook.py": _INJECTED / "notebook.py"}
GUARD_FILES = {f"_gpu_experiment_{name}.py": _INJECTED / f"{name}.py" for name in ("guard", "leftovers", "calls")}


@functools.cache
def worker_program() -> bytes:
    """Return the loader, with the source of every other module inside it, compressed."""
    sources = {"agent": ""}
    for path in sorted(_ROOT.rglob("*.py")):
        if path.parent != _INJECTED or path.stem in ("__init__", "packages"):
            name = ".".join(path.relative_to(_ROOT).with_suffix("").parts)
            sources[f"agent.worker.{name}".removesuffix(".__init__")] = path.read_text("utf-8")
    loader = sources.pop("agent.worker.loader")
    return zlib.compress(loader.replace("SOURCES: dict[str, str] = {}", f"SOURCES = {sources!r}").encode())
