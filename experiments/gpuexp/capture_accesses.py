"""Runs a script's Triton kernels in Triton's interpreter, and watches their loads, stores and atomics.

Each pointer carries the argument that it was derived from. So an access is checked against its own tensor, wherever
the address falls, and one that is out of bounds is left out before it can harm the process.
"""

from __future__ import annotations

import json
import os
import sys
from collections import defaultdict
from collections.abc import Callable
from dataclasses import asdict, dataclass
from importlib import import_module
from types import FrameType
from typing import Any

import numpy as np

from .capture_launches import Allowance, Kernel, Site
from .capture_source import excerpt, is_library, read_source
from .values_accesses import Array, History, as_bits

FORMAT = 1
# The builder's methods that make a pointer from another, and where that other is among their arguments.
_DERIVING = {"addptr": 0, "splat": -1, "broadcast": 0, "expand_dims": 0, "reshape": 0, "trans": 0, "bitcast": 0}


@dataclass(eq=False)
class _Buffer:
    start: int  # Of its storage.
    end: int
    first: int  # Where the argument points.
    name: str = "(a pointer)"


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Make `wrapper` stand for a function. It gets that function as its first argument."""
    original = getattr(owner, name)
    setattr(owner, name, lambda *arguments, **named: wrapper(original, *arguments, **named))


def _from_base(original: Any, descriptor: Any, *arguments: Any) -> Any:
    pointers, mask = original(descriptor, *arguments)
    pointers.buffer = getattr(descriptor.base, "buffer", None)
    return pointers, mask


class AccessRecorder:
    def __init__(self, seconds: float) -> None:
        self._allowance, self._root = Allowance(seconds), os.getcwd()
        self._kernels: dict[object, Kernel] = {}
        self._unchecked = 0
        # Of the launch and the program that are running.
        self._kernel = Kernel("", "")
        self._executor: Any = None
        self._code: Any = None
        self._buffers: list[_Buffer] = []
        self._histories: dict[int, History] = defaultdict(History)
        self._recording = self._inputs_whole = self._addresses_sound = False

    def attach(self) -> None:
        self._interpreter: Any = import_module("triton.runtime.interpreter")
        builder = self._interpreter.interpreter_builder
        self._triton = import_module("triton").__path__[0] + os.sep
        _wrap(self._interpreter.GridExecutor, "__call__", self._on_launch)
        _wrap(self._interpreter, "_implicit_cvt", self._on_argument)
        _wrap(builder, "set_grid_dim", self._on_grid)
        _wrap(builder, "create_masked_load", self._on_load)
        _wrap(builder, "create_masked_store", self._on_store)
        _wrap(builder, "create_atomic_rmw", self._on_atomic)
        _wrap(builder, "create_atomic_cas", self._on_swap)
        for name, position in _DERIVING.items():

            def derive(original: Any, *arguments: Any, position: int = position) -> Any:
                result = original(*arguments)
                # In older Triton, a splat's value came first.
                result.buffer = getattr(arguments[position], "buffer", None) or getattr(arguments[0], "buffer", None)
                return result

            _wrap(builder, f"create_{name}", derive)
        for name in {"TensorDescHandle", "BlockPointerHandle"} & vars(self._interpreter).keys():  # By its release.
            _wrap(getattr(self._interpreter, name), "materialize_pointers", _from_base)

    # Launches

    def _on_launch(self, original: Any, executor: Any, *arguments: Any, **named: Any) -> Any:
        self._code = code = executor.fn.__code__
        key = code.co_filename, code.co_firstlineno
        if key not in self._kernels:
            frame: FrameType | None = sys._getframe()
            while frame and is_library(frame.f_code.co_filename):
                frame = frame.f_back
            caller = f"{self._named(frame.f_code.co_filename)}:{frame.f_lineno}" if frame else ""
            self._kernels[key] = Kernel(code.co_name, caller)
        self._kernel, self._executor, self._buffers = self._kernels[key], executor, []
        self._inputs_whole = self._allowance.spent_in is None
        return original(executor, *arguments, **named)

    def _on_argument(self, original: Any, argument: Any) -> Any:
        converted = original(argument)
        if hasattr(argument, "data_ptr"):
            tensor = argument if hasattr(argument, "untyped_storage") else argument.base  # triton.reinterpret
            storage = tensor.untyped_storage()
            buffer = _Buffer(storage.data_ptr(), storage.data_ptr() + storage.nbytes(), tensor.data_ptr())
            converted.handle.buffer = buffer
            self._buffers.append(buffer)
        return converted

    def _on_grid(self, original: Any, *grid: int) -> None:
        """The executor calls this last, and then calls its function once for each program."""
        original(*grid)
        kernel, program, constants = self._kernel, self._executor.fn, self._executor.constexprs
        sample: set[int] = set()
        position = -1

        def run(**arguments: Any) -> None:
            nonlocal position, sample
            position += 1
            if position == 0:
                sample = kernel.launch(grid, {name: arguments[name] for name in constants})
                for name, argument in arguments.items():
                    if buffer := getattr(getattr(argument, "handle", None), "buffer", None):
                        buffer.name = name
            self._recording, self._addresses_sound = position in sample, True
            try:
                if self._recording:
                    kernel.recorded += 1
                    program(**arguments)
                else:
                    self._allowance.run(kernel, program, arguments)
            except Exception as error:
                kernel.error = kernel.error or self._described(error)
                raise
            finally:
                self._settle()

        self._executor.fn = run

    def _described(self, error: BaseException) -> tuple[str, str]:
        while error.__cause__:
            error = error.__cause__
        place, trace = self._kernel.name, error.__traceback__
        while trace:
            if not is_library(file := trace.tb_frame.f_code.co_filename):
                place = f"{self._named(file)}:{trace.tb_lineno}"
            trace = trace.tb_next
        return place, f"{type(error).__name__}: {error}"[:300]

    def _named(self, file: str) -> str:
        return os.path.normpath(file).removeprefix(self._root + os.sep)

    # Accesses

    def _on_load(self, original: Any, pointers: Any, mask: Any, *rest: Any, **named: Any) -> Any:
        site, mask, buffer = self._checked("load", pointers, mask)
        result = original(pointers, mask, *rest, **named)
        if named.get("is_volatile", rest[-1] if rest else False) is True:  # It waits for another program.
            self._settle()
        elif site:
            self._count(site, buffer, pointers, mask, result.data)
        # After programs were left out, a tensor of indices may hold anything.
        self._addresses_sound &= self._inputs_whole or not result.dtype.is_int()
        return result

    def _on_store(self, original: Any, pointers: Any, value: Any, mask: Any, *rest: Any, **named: Any) -> Any:
        site, mask, buffer = self._checked("store", pointers, mask)
        if site:
            self._count(site, buffer, pointers, mask, value.data)
            # A later launch is often a benchmark's, which writes the same results again.
            if self._inputs_whole and self._kernel.launches == 1:
                new = np.ascontiguousarray(np.broadcast_to(value.data, pointers.data.shape))
                old = self._interpreter._interpreter.load(pointers.data, mask.data, new, new.dtype)
                site.counts.compared += int(np.count_nonzero(mask.data))
                site.counts.unchanged += int(np.count_nonzero((as_bits(old) == as_bits(new)) & mask.data))
        return original(pointers, value, mask, *rest, **named)

    def _on_atomic(self, original: Any, operation: Any, pointers: Any, value: Any, mask: Any, *rest: Any) -> Any:
        self._settle()  # Other programs may see this one's stores from here, and change what it has loaded.
        return original(operation, pointers, value, self._checked("atomic", pointers, mask)[1], *rest)

    def _on_swap(self, original: Any, pointers: Any, *rest: Any) -> Any:
        self._settle()
        inside = self._checked("atomic", pointers, self._as_mask(np.ones(pointers.data.shape)))[1].data
        if not inside.all():  # It takes no mask, so those lanes are sent to spare memory.
            spare = np.zeros(1, np.uint64)
            pointers = type(pointers)(np.where(inside, pointers.data, np.uint64(spare.ctypes.data)), pointers.dtype)
        return original(pointers, *rest)

    def _checked(self, access: str, pointers: Any, mask: Any) -> tuple[Site | None, Any, _Buffer | None]:
        """Return the site if the access is recorded, the mask less any lane that is out of bounds, and the tensor."""
        addresses, element_bytes = pointers.data, max(pointers.get_element_ty().primitive_bitwidth // 8, 1)
        if isinstance(mask, np.ndarray) or mask.data.shape != addresses.shape or mask.data.dtype != bool:
            mask = self._as_mask(np.broadcast_to(np.asarray(mask.data), addresses.shape))  # A block pointer's is bare.
        buffer = getattr(pointers, "buffer", None) or self._holding(addresses[mask.data])
        if buffer is None:
            self._unchecked += bool(mask.data.any())
        elif int(addresses.min()) < buffer.start or int(addresses.max()) + element_bytes > buffer.end:
            outside = mask.data & ((addresses < buffer.start) | (addresses + element_bytes > buffer.end))
            if outside.any():
                if self._addresses_sound:
                    self._count_outside(self._site(access, pointers, buffer), addresses[outside], buffer)
                return None, self._as_mask(mask.data & ~outside), buffer
        is_recorded = self._recording and self._addresses_sound and access != "atomic"
        return self._site(access, pointers, buffer) if is_recorded else None, mask, buffer

    def _as_mask(self, lanes: Array) -> Any:
        return self._interpreter.TensorHandle(lanes.astype(bool), self._interpreter.tl.int1)

    def _holding(self, active: Array) -> _Buffer | None:
        """For a pointer of unknown descent, such as one from a table: the tensor in which all its lanes fall."""
        low, high = (int(active.min()), int(active.max())) if active.size else (0, 0)
        return next((buffer for buffer in self._buffers if buffer.start <= low and high < buffer.end), None)

    def _count_outside(self, site: Site, addresses: Array, buffer: _Buffer) -> None:
        site.counts.outside += addresses.size
        if not site.counts.first_outside:
            index = (int(addresses[:1].view(np.int64)[0]) - buffer.first) // site.element_bytes
            program = ", ".join(map(str, self._interpreter.interpreter_builder.grid_idx))
            site.counts.first_outside = f"{buffer.name}[{index}], program ({program})"

    def _site(self, access: str, pointers: Any, buffer: _Buffer | None) -> Site:
        frames = []
        frame: FrameType | None = sys._getframe()
        while frame:
            if (file := frame.f_code.co_filename) != __file__ and not file.startswith(self._triton):
                frames.append((file, frame.f_lineno, frame.f_lasti))
            frame = None if frame.f_code is self._code else frame.f_back
        element, name = pointers.get_element_ty(), buffer.name if buffer else _Buffer.name
        key = *frames, access, name, element.name
        if key not in self._kernel.sites:
            calls = [(file, line) for file, line, _ in reversed(frames)]
            self._kernel.sites[key] = Site(calls, access, name, element.name, max(element.primitive_bitwidth // 8, 1))
        return self._kernel.sites[key]

    def _count(self, site: Site, buffer: _Buffer | None, pointers: Any, mask: Any, values: Array) -> None:
        addresses, values = pointers.data, np.broadcast_to(values, pointers.data.shape)
        if mask.data.all():
            active, values = addresses.ravel(), values.ravel()
        else:
            active, values = addresses[mask.data], values[mask.data]
        distinct = site.counts.count_addresses(active, addresses.size, site.element_bytes)
        self._histories[buffer.start if buffer else 0].add(site.counts, site.access == "store", distinct)
        if self._inputs_whole:
            site.counts.count_values(values, distinct.size, site.dtype)

    def _settle(self) -> None:
        while self._histories:
            self._histories.popitem()[1].settle()

    def save(self, path: str, remarks: list[str]) -> bool:
        """Return False, and write nothing, if no kernel was launched."""
        kernels, numbers = [], defaultdict(set)
        for kernel in (kernel for kernel in self._kernels.values() if kernel.launches):
            saved = {key: value for key, value in vars(kernel).items() if key != "shapes"}
            kernels.append(saved | {"sites": [asdict(site) for site in kernel.sites.values()]})
            for file, line in (place for site in kernel.sites.values() for place in site.calls):
                numbers[file].add(line)
        if not kernels:
            return False
        report = {
            "kernel_accesses": FORMAT,
            "root": self._root,
            "spent_in": self._allowance.spent_in,
            "unchecked": self._unchecked,
            "remarks": remarks,
            "kernels": kernels,
            "files": {file: excerpt(file, read_source(file), numbers[file]) for file in numbers},
        }
        with open(f"{path}.part", "w") as out:
            json.dump(report, out)
        os.replace(f"{path}.part", path)
        return True
