"""Knows which tensor each pointer in Triton's interpreter belongs to.

A pointer carries the argument that it was derived from, so it is checked against its own tensor wherever it points.
One that is made from an integer, as from a table, belongs to the tensor in which it starts.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from .capture_window import wrap
from .values_accesses import Array

UNNAMED = "(a pointer)"
# The builder's methods that make a pointer from another, and where that other is among their arguments.
_DERIVING = {"addptr": 0, "splat": -1, "broadcast": 0, "expand_dims": 0, "reshape": 0, "trans": 0, "bitcast": 0}


@dataclass(eq=False)
class Buffer:
    start: int  # Of its storage.
    end: int
    first: int  # Where the argument points.
    name: str = UNNAMED
    element: Any = None  # The argument's type in Triton.

    @classmethod
    def of(cls, storage: Any, offset: int = 0) -> Buffer:
        start = storage.data_ptr()
        return cls(start, start + storage.nbytes(), start + offset)

    def holds(self, addresses: Array, width: int) -> Array:
        return (addresses >= self.start) & (addresses < max(self.end - width + 1, 0))


def buffer_of(handle: Any) -> Buffer | None:
    return getattr(handle, "buffer", None)


def _derived(position: int, original: Any, *arguments: Any) -> Any:
    result = original(*arguments)
    result.buffer = buffer_of(arguments[position]) or buffer_of(arguments[0])  # An older splat's value came first.
    return result


def _from_base(original: Any, descriptor: Any, *arguments: Any) -> Any:
    pointers, mask = original(descriptor, *arguments)
    pointers.buffer = buffer_of(descriptor.base)
    return pointers, mask


def name_buffers(name: str, argument: Any) -> None:
    """Name the tensors of a kernel's argument, which may be a tuple or a descriptor."""
    if isinstance(argument, tuple):
        for position, member in enumerate(argument):
            name_buffers(f"{name}[{position}]", member)
    handle = getattr(argument, "handle", None)
    if buffer := buffer_of(getattr(handle, "base", handle)):
        buffer.name = name


class Pointers:
    """`storages` are those that are alive and whose address the script has taken."""

    def __init__(self, interpreter: Any, storages: Mapping[int, Any]) -> None:
        self._storages = storages
        self._arguments: list[Buffer] = []
        self._others: list[Buffer] | None = None
        builder = interpreter.interpreter_builder
        wrap(interpreter, "_implicit_cvt", self._on_argument)
        wrap(builder, "create_int_to_ptr", self._on_integer)
        for name, position in _DERIVING.items():
            wrap(builder, f"create_{name}", partial(_derived, position))
        for name in {"TensorDescHandle", "BlockPointerHandle"} & vars(interpreter).keys():  # By its release.
            wrap(getattr(interpreter, name), "materialize_pointers", _from_base)

    def begin_launch(self) -> None:
        self._arguments, self._others = [], None

    def _on_argument(self, original: Any, argument: Any) -> Any:
        converted = original(argument)
        if hasattr(argument, "data_ptr"):
            tensor = argument if hasattr(argument, "untyped_storage") else argument.base  # triton.reinterpret
            buffer = Buffer.of(tensor.untyped_storage(), tensor.storage_offset() * tensor.itemsize)
            buffer.element, converted.handle.buffer = converted.handle.get_element_ty(), buffer
            self._arguments.append(buffer)
        return converted

    def _on_integer(self, original: Any, integer: Any, target: Any) -> Any:
        pointers = original(integer, target)
        if buffer := self.holding(pointers.data):
            table = getattr(integer, "loaded_from", None)
            pointers.buffer = replace(buffer, name=f"{table.name}[*]") if table else buffer
        return pointers

    def _buffers(self) -> list[Buffer]:
        if self._others is None:
            self._others = [Buffer.of(storage) for storage in self._storages.values() if storage.device.type == "cpu"]
        return self._arguments + self._others

    def holding(self, addresses: Array) -> Buffer | None:
        """Return the tensor in which all those addresses fall."""
        if not addresses.size:
            return None
        low, high = int(addresses.min()), int(addresses.max())
        return next((buffer for buffer in self._buffers() if buffer.start <= low and high < buffer.end), None)

    def in_any(self, addresses: Array, width: int) -> Array:
        """For lanes of several tensors or of none, as `tl.where` can give: which are inside a tensor."""
        for storage in self._storages.values():
            if storage.device.type == "cuda" and Buffer.of(storage).holds(addresses, width).any():
                raise NotImplementedError("this pointer leads to the GPU's memory; run it on a host with no GPU")
        return np.logical_or.reduce([buffer.holds(addresses, width) for buffer in self._buffers()])
