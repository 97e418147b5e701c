"""Lets a script that was written for a GPU run unchanged with Triton's interpreter, with or without a GPU."""

from __future__ import annotations

import contextlib
import math
import os
import re
import sys
import weakref
from functools import partial
from importlib import import_module
from types import SimpleNamespace
from typing import Any

from .capture_window import after_import, output_path, say, wrap

# New memory may hold an earlier result, which would make a store look as if it changed nothing. As a float of any
# width, these bytes are close to zero, like fresh pages.
_UNSET_BYTE = 3
_EMPTY = {"empty", "empty_like", "empty_strided", "new_empty"}
_CAPABILITY = 80
_WITHOUT_GPU = {
    "device": contextlib.nullcontext,
    "current_device": lambda: 0,
    "set_device": lambda device: None,
    "synchronize": lambda device=None: None,
    "get_device_capability": lambda device=None: divmod(_CAPABILITY, 10),
}


class Interpreted:
    def __init__(self, folder: str, seconds: float, root: str = ".") -> None:
        self._path, self._seconds, self._process = output_path(folder, "accesses"), seconds, os.getpid()
        self._root = os.path.realpath(root)
        self._storages = weakref.WeakValueDictionary[int, Any]()  # Those that a kernel may reach through a table.
        self._recorder: Any = None
        self._remarks: set[str] = set()

    def arm(self) -> None:
        # torch.compile would try to compile the kernels that it finds.
        os.environ.update(TRITON_INTERPRET="1", TORCHDYNAMO_DISABLE="1")
        after_import("torch", self._attach_torch)
        after_import("triton", self._attach_triton)

    def _attach_triton(self) -> None:
        from .capture_accesses import AccessRecorder

        triton: Any = import_module("triton")
        try:
            recorder = AccessRecorder(self._seconds, self._root, self._storages)
            recorder.attach()
        except (AttributeError, NotImplementedError) as error:
            sys.exit(f"[profile] The interpreter of Triton {triton.__version__} cannot be watched: {error}")
        self._recorder = recorder

        def first_is_best(*_: Any, **__: Any) -> list[float]:
            self._remarks.add("autotuned")
            return [0.0, 0.0, 0.0]

        triton.runtime.Autotuner._bench = first_is_best
        triton.testing.do_bench = triton.testing.do_bench_cudagraph = _untimed
        if not any(backend.driver.is_active() for backend in triton.backends.backends.values()):
            target = import_module("triton.backends.compiler").GPUTarget("cuda", _CAPABILITY, 32)
            driver = SimpleNamespace(
                get_current_target=lambda: target,
                get_current_device=lambda: 0,
                get_active_torch_device=lambda: import_module("torch").device("cuda"),
                get_benchmarker=lambda: _untimed,
            )
            triton.runtime.driver.set_active(driver)

    def _attach_torch(self) -> None:
        import torch
        from torch.overrides import TorchFunctionMode

        has_gpu, remarks, storages = torch.cuda.device_count() > 0, self._remarks, self._storages

        def on_cpu(value: Any) -> Any:
            if isinstance(value, (str, torch.device)) and re.fullmatch(r"cuda(:\d+)?", str(value)):
                remarks.add("on_cpu")
                return "cpu"
            return value

        class Mode(TorchFunctionMode):
            def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
                kwargs, name = kwargs or {}, getattr(func, "__name__", "")
                if not has_gpu:
                    if name == "cuda":
                        return args[0].to(on_cpu(name))
                    if getattr(getattr(func, "__self__", None), "__name__", "") == "is_cuda":
                        return not sys._getframe(1).f_code.co_filename.startswith(torch.__path__[0] + os.sep)
                    args, kwargs = tuple(map(on_cpu, args)), {key: on_cpu(value) for key, value in kwargs.items()}
                    if isinstance(kwargs.get("device"), int):
                        kwargs["device"] = on_cpu("cuda")
                result = func(*args, **kwargs)
                if name in ("data_ptr", "untyped_storage"):
                    storage = args[0].untyped_storage()
                    storages[id(storage)] = storage
                if name in _EMPTY and result.layout == torch.strided and result.numel() and not result.is_meta:
                    result.untyped_storage().fill_(_UNSET_BYTE)
                return result

        def in_mode(function: Any, *arguments: Any, **named: Any) -> Any:
            with Mode():
                return function(*arguments, **named)

        def register(original: Any, operator: Any, devices: Any, function: Any = None) -> Any:
            if function is None:  # As a decorator.
                return partial(register, original, operator, devices)
            original(operator, "cpu" if devices == "cuda" and not has_gpu else devices, partial(in_mode, function))
            return function

        Mode().__enter__()  # type: ignore[no-untyped-call]
        # torch leaves the mode while it runs a backward pass or a custom operator, where many kernels are launched.
        wrap(torch.autograd.function.BackwardCFunction, "apply", in_mode)
        wrap(torch._library.custom_ops.CustomOpDef, "register_kernel", register)
        if not has_gpu:
            vars(torch.cuda).update(_WITHOUT_GPU)

    def finish(self) -> None:
        if os.getpid() != self._process:
            return
        if self._recorder and self._recorder.save(self._path, sorted(self._remarks)):
            say(f"Recorded the kernels' accesses: {self._path}")
        else:
            say("The script launched no Triton kernel.")


def _untimed(function: Any, *_: Any, quantiles: Any = None, **__: Any) -> Any:
    """Stands for `do_bench`, since the interpreter's time says nothing of a GPU's."""
    function()
    return [math.nan] * len(quantiles) if quantiles and len(quantiles) > 1 else math.nan
