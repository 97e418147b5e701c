"""Runs a script's Triton kernels in Triton's interpreter, and watches their loads, stores and atomics.

An access that is out of bounds is left out before it can harm the process.
"""

from __future__ import annotations

import json
import os
import sys
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import asdict
from importlib import import_module
from types import FrameType
from typing import Any

import numpy as np

from .capture_bfloat16 import add_bfloat16
from .capture_launches import Allowance, Kernel, Site
from .capture_pointers import UNNAMED, Buffer, Pointers, buffer_of, name_buffers
from .capture_source import excerpt, is_library, read_source
from .capture_window import wrap
from .values_accesses import Array, History, as_bits

FORMAT = 1
_OWN_FILES = (__file__, wrap.__code__.co_filename)


def _check_loads(interpreter: Any) -> None:
    """Under numpy 2, Triton 3.1 loads the same value into every lane, with no error."""
    values = np.arange(2, dtype=np.uint8)
    addresses = values.astype(np.uint64) + np.uint64(values.ctypes.data)
    if not np.array_equal(interpreter._interpreter.load(addresses, np.ones(2, bool), values, values.dtype), values):
        raise NotImplementedError(f"it loads wrong values with numpy {np.__version__}. Upgrade Triton, or use numpy 1.")


class AccessRecorder:
    def __init__(self, seconds: float, root: str, storages: Mapping[int, Any]) -> None:
        self._allowance, self._root, self._storages = Allowance(seconds), root, storages
        self._kernels: dict[object, Kernel] = {}
        # Of the launch and the program that are running.
        self._kernel = Kernel("", "")
        self._executor: Any = None
        self._code: Any = None
        self._histories: dict[int, History] = defaultdict(History)
        self._recording = self._inputs_whole = self._addresses_sound = False

    def attach(self) -> None:
        self._interpreter: Any = import_module("triton.runtime.interpreter")
        _check_loads(self._interpreter)
        builder = self._interpreter.interpreter_builder
        self._triton = import_module("triton").__path__[0] + os.sep
        self._pointers = Pointers(self._interpreter, self._storages)
        add_bfloat16(self._interpreter)
        wrap(self._interpreter.GridExecutor, "__call__", self._on_launch)
        wrap(builder, "set_grid_dim", self._on_grid)
        wrap(builder, "create_masked_load", self._on_load)
        wrap(builder, "create_masked_store", self._on_store)
        wrap(builder, "create_atomic_rmw", self._on_atomic)
        wrap(builder, "create_atomic_cas", self._on_swap)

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
        self._kernel, self._executor = self._kernels[key], executor
        self._pointers.begin_launch()
        self._inputs_whole = self._allowance.spent_in is None
        return original(executor, *arguments, **named)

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
                    name_buffers(name, argument)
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
        """As the analysis names it: from the project's folder, and never with the rest of this machine's path."""
        file = os.path.realpath(file)
        return os.path.relpath(file, self._root) if file.startswith(self._root + os.sep) else os.path.basename(file)

    # Accesses

    def _on_load(self, original: Any, pointers: Any, mask: Any, *rest: Any, **named: Any) -> Any:
        site, mask, buffer = self._checked("load", pointers, mask)
        result = original(pointers, mask, *rest, **named)
        result.loaded_from = buffer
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
        is_sum = operation.name in ("ADD", "FADD")  # A float's minimum or maximum is two operations, on half each.
        site, mask, _ = self._checked("atomic", pointers, mask, counted=is_sum)
        if site:
            site.counts.count_addresses(pointers.data[mask.data], pointers.data.size, site.element_bytes)
        return original(operation, pointers, value, mask, *rest)

    def _on_swap(self, original: Any, pointers: Any, *rest: Any) -> Any:
        self._settle()
        inside = self._checked("atomic", pointers, self._as_mask(np.ones(pointers.data.shape)), counted=False)[1].data
        if not inside.all():  # It takes no mask, so those lanes are sent to spare memory.
            spare = np.zeros(1, np.uint64)
            pointers = type(pointers)(np.where(inside, pointers.data, np.uint64(spare.ctypes.data)), pointers.dtype)
        return original(pointers, *rest)

    def _checked(
        self, access: str, pointers: Any, mask: Any, counted: bool = True
    ) -> tuple[Site | None, Any, Buffer | None]:
        """Return the site if the access is recorded, the mask less any lane that is out of bounds, and the tensor."""
        addresses, element_bytes = pointers.data, max(pointers.get_element_ty().primitive_bitwidth // 8, 1)
        if isinstance(mask, np.ndarray) or mask.data.shape != addresses.shape or mask.data.dtype != bool:
            mask = self._as_mask(np.broadcast_to(np.asarray(mask.data), addresses.shape))  # A block pointer's is bare.
        buffer = buffer_of(pointers) or self._pointers.holding(addresses[mask.data])
        if not buffer or int(addresses.min()) < buffer.start or int(addresses.max()) + element_bytes > buffer.end:
            outside = mask.data & ~(buffer.holds if buffer else self._pointers.in_any)(addresses, element_bytes)
            if outside.any():
                if self._addresses_sound:
                    self._count_outside(self._site(access, pointers, buffer), addresses[outside], buffer)
                return None, self._as_mask(mask.data & ~outside), buffer
        is_recorded = counted and self._recording and self._addresses_sound
        return self._site(access, pointers, buffer) if is_recorded else None, mask, buffer

    def _as_mask(self, lanes: Array) -> Any:
        return self._interpreter.TensorHandle(lanes.astype(bool), self._interpreter.tl.int1)

    def _count_outside(self, site: Site, addresses: Array, buffer: Buffer | None) -> None:
        site.counts.outside += addresses.size
        if not site.counts.first_outside:
            address = int(addresses[:1].view(np.int64)[0])
            where = f"{buffer.name}[{(address - buffer.first) // site.element_bytes}]" if buffer else f"{address:#x}"
            program = ", ".join(map(str, self._interpreter.interpreter_builder.grid_idx))
            site.counts.first_outside = f"{where}, program ({program})"

    def _site(self, access: str, pointers: Any, buffer: Buffer | None) -> Site:
        frames = []
        frame: FrameType | None = sys._getframe()
        while frame:
            if (file := frame.f_code.co_filename) not in _OWN_FILES and not file.startswith(self._triton):
                frames.append((file, frame.f_lineno, frame.f_lasti))
            frame = None if frame.f_code is self._code else frame.f_back
        element, name = pointers.get_element_ty(), buffer.name if buffer else UNNAMED
        own = buffer and buffer.element
        if access == "atomic" and own and own.primitive_bitwidth == element.primitive_bitwidth:
            element = own  # Triton turns some operations on floats into two on integers.
        key = *frames, access, name, element.name
        if key not in self._kernel.sites:
            calls = [(os.path.realpath(file), line) for file, line, _ in reversed(frames)]
            self._kernel.sites[key] = Site(calls, access, name, element.name, max(element.primitive_bitwidth // 8, 1))
        return self._kernel.sites[key]

    def _count(self, site: Site, buffer: Buffer | None, pointers: Any, mask: Any, values: Array) -> None:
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
            "remarks": remarks,
            "kernels": kernels,
            "files": {file: excerpt(file, read_source(file), numbers[file]) for file in numbers},
        }
        with open(f"{path}.part", "w") as out:
            json.dump(report, out)
        os.replace(f"{path}.part", path)
        return True
