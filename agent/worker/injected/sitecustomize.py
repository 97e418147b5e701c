"""Put on a script's path under this name, so that Python loads it. The script itself must stay unchanged.

It completes the import path, and notes the packages and whether a GPU was used. Sampling from outside would miss a
short script.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
from collections.abc import Sequence
from functools import partial
from importlib.machinery import ExtensionFileLoader, ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

# Importing one proves nothing: transformers may import tensorflow, and torch imports cuda.bindings.
_SHARE_A_CONTEXT = ("cupy", "jax", "tensorflow", "paddle", "onnxruntime", "warp", "mlx")
_MAY_OWN_A_CONTEXT = ("pycuda", "numba.cuda", "cuda.core", "cuda.bindings.nvrtc")  # And destroy it before the exit.
_NOT_INITIALIZED = 3
_KIT = os.path.dirname(__file__)
_SOURCE = os.path.normpath(f"{_KIT}/../../source")


def _imported(names: tuple[str, ...]) -> bool:
    return any(sys.modules.get(name) is not None for name in names)


def _holds_bindings() -> bool:
    """Whether a module other than torch's has imported from the package `cuda`."""
    if not _imported(("cuda",)) or not _imported(("torch",)):
        return _imported(("cuda",))
    # Only exact types are looked into, since a lazy module or a proxy runs code when it is touched.
    for name, module in list(sys.modules.items()):
        if type(module) is ModuleType and name.partition(".")[0] not in ("torch", "cuda"):
            for value in list(vars(module).values()):
                field = {"module": "__name__", "cython_function_or_method": "__module__"}.get(type(value).__name__)
                if field and str(getattr(value, field, "")).partition(".")[0] == "cuda":
                    return True
    return False


def _libraries() -> str | None:
    """The files that the process has loaded; None where there is no /proc."""
    with contextlib.suppress(OSError), open("/proc/self/maps", errors="replace") as file:
        return file.read()
    return None


def _has_context() -> bool | None:
    """Whether a GPU has its primary context; None if CUDA was never started. Asking does not start it."""
    import ctypes

    driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    count, flags, active = ctypes.c_int(), ctypes.c_uint(), ctypes.c_int()
    if error := driver.cuDeviceGetCount(ctypes.byref(count)):
        return None if error == _NOT_INITIALIZED else True
    state = driver.cuDevicePrimaryCtxGetState
    return any(state(at, ctypes.byref(flags), ctypes.byref(active)) or active.value for at in range(count.value))


def _others_may_have(torch_started: bool) -> bool:
    """Whether anything but torch may have used a GPU."""
    loaded = _libraries()
    if loaded is None or "/libamdhip64" in loaded:  # Only NVIDIA's driver can be asked.
        return _imported(_SHARE_A_CONTEXT + _MAY_OWN_A_CONTEXT)
    if "/libcuda.so" not in loaded or (has_context := _has_context()) is None:
        return False
    # torch makes a context for a mere synchronize(). One that torch did not make is some other library's.
    if has_context and (not torch_started or _imported(_SHARE_A_CONTEXT)):
        return True
    return _imported(_MAY_OWN_A_CONTEXT) or _holds_bindings()


def _used_gpu(torch: Any) -> bool | None:
    # Asking for the GPU's name initialises CUDA too, so only an allocation counts.
    started = bool(torch and torch.cuda.is_initialized())
    for device in range(torch.cuda.device_count() if started else 0):
        stats = torch.cuda.memory_stats(device)
        if stats.get("allocation.all.allocated") or stats.get("allocated_bytes.all.peak"):
            return True
    uncounted = started and os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING")
    if uncounted or _others_may_have(started):
        return None
    if torch and torch.backends.mps.is_available():
        return bool(torch.mps.driver_allocated_memory() > 2**20)
    return False


def _write(path: str, **report: object) -> None:
    import json

    with open(path, "a") as file:
        file.write(json.dumps({"pid": os.getpid(), **report}) + "\n")


def _report(path: str) -> None:
    with contextlib.suppress(Exception):
        torch = sys.modules.get("torch")
        versions = {"torch": torch.__version__, "cuda": torch.version.cuda, "hip": torch.version.hip} if torch else {}
        used = _used_gpu(torch)
        # `idle` outranks the driver's list, so it needs torch to be all that can have put the process there.
        idle = used is False and bool(torch) and not _imported(_SHARE_A_CONTEXT)
        _write(path, used_gpu=used, idle=idle, versions=versions)


def _report_worker(path: str) -> None:
    """A worker that multiprocessing forks runs no exit handler, so it says what it can at its start."""
    with contextlib.suppress(Exception):
        if sys._getframe(1).f_globals["__name__"] != "multiprocessing.popen_fork":
            return  # Any other fork may later start a CUDA program under the same pid.
        torch = sys.modules.get("torch")
        if torch and torch.cuda._is_in_bad_fork():  # It has its parent's device files open, but cannot use CUDA.
            _write(path, idle=True)
        elif _imported(_SHARE_A_CONTEXT + _MAY_OWN_A_CONTEXT):
            _write(path, used_gpu=None)


def _record_packages(own: str) -> None:
    """Write them in the run's `own` folder. Of several Pythons, the last one that runs the user's code counts."""
    path, top = f"{own}/packages.txt", os.path.realpath(os.path.dirname(own)) + "/"
    with contextlib.suppress(OSError):
        is_users = sys.argv[0] == "-m" or (
            sys.argv[0].endswith(".py") and os.path.realpath(sys.argv[0]).startswith(top)
        )
        if is_users or not os.path.exists(path):
            outside = [entry for entry in sys.path if entry and not os.path.realpath(entry).startswith(top)]
            found = __import__("_gpu_experiment_packages").installed(outside)
            with open(f"{path}.{os.getpid()}", "w", encoding="utf-8") as file:
                file.writelines(f"{name}=={version}\n" for name, (version, _) in found.items())
            os.replace(file.name, path)


class _CompiledParts:
    """Finds a compiled module that the run's copy of a package lacks, in the copy that is installed on the host."""

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        if not any(os.path.realpath(folder).startswith(os.path.realpath(_SOURCE)) for folder in path or ()):
            return None
        specs = (PathFinder.find_spec(name, [os.path.join(entry, *name.split(".")[:-1])]) for entry in sys.path)
        return next((spec for spec in specs if spec and isinstance(spec.loader, ExtensionFileLoader)), None)


def _complete_the_path() -> None:
    site, *prefixes = os.environ.get("GPU_EXPERIMENT_SITE", "").split(os.pathsep)
    if site and sys.prefix not in prefixes:  # The environment was not built for this Python.
        sys.path[:] = [entry for entry in sys.path if entry != site]
    with contextlib.suppress(OSError, ValueError), open(f"{_KIT}/import_last.txt", "rb") as file:
        at = sys.path.index(os.path.dirname(os.__file__)) + 1
        while at < len(sys.path) and sys.path[at].endswith(("lib-dynload", "site-packages", "dist-packages")):
            at += 1
        sys.path[at:at] = [os.path.normpath(f"{_SOURCE}/{name}") for name in os.fsdecode(file.read()).split("\n")]
    sys.path += filter(os.path.isdir, [f"{_KIT}/.metadata"])  # Last, since an installed project's is fuller.
    sys.meta_path.append(_CompiledParts)


def _load_the_hidden_one() -> None:
    """The environment may have a sitecustomize of its own."""
    later = sys.path[sys.path.index(_KIT) + 1 :] if _KIT in sys.path else []
    spec = PathFinder.find_spec(__name__, [entry for entry in later if entry != _KIT])
    if spec and spec.loader:
        from importlib.util import module_from_spec

        module = sys.modules[__name__] = module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize" and "GPU_EXPERIMENT_USAGE" in os.environ:
    _complete_the_path()
    if _path := os.environ["GPU_EXPERIMENT_USAGE"]:
        _record_packages(os.path.dirname(_path))
        atexit.register(_report, _path)
        os.register_at_fork(after_in_child=partial(_report_worker, _path))
    if _folder := os.environ.get("GPU_EXPERIMENT_WITNESS"):
        __import__("_gpu_experiment_witness").install(_folder)
    if os.path.exists(_orders := os.path.join(os.path.dirname(__file__), "_gpu_experiment_guard.json")):
        __import__("_gpu_experiment_guard").install(_orders)
    _load_the_hidden_one()
