"""Makes Triton's interpreter calculate in bfloat16.

numpy lacks that type, so the interpreter holds its bits as integers, and would add and compare them as integers.
Here each operation is done in float32, and its result is rounded as a GPU rounds it.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from .capture_window import wrap
from .values_accesses import from_bfloat16, to_bfloat16


def add_bfloat16(interpreter: Any) -> None:
    handle, tl = interpreter.TensorHandle, interpreter.tl

    def is_bfloat16(value: Any) -> bool:
        return type(value) is handle and value.data.dtype == np.uint16 and value.dtype.scalar.is_bf16()

    def widened(value: Any) -> Any:
        return handle(from_bfloat16(value.data), tl.float32) if is_bfloat16(value) else value

    def rounded(value: Any) -> Any:
        return handle(to_bfloat16(value.data), tl.bfloat16)

    def calculate(original: Any, *arguments: Any) -> Any:
        if not any(map(is_bfloat16, arguments)):
            return original(*arguments)
        result = original(*map(widened, arguments))
        last = [each for each in arguments if type(each) is handle][-1]  # Only a comparison's type is not this one's.
        return rounded(result) if is_bfloat16(last) and result.data.dtype != bool else result

    def cast(original: Any, value: Any, target: Any) -> Any:
        if target.scalar.is_bf16():
            return rounded(widened(value))
        return original(widened(value), target)

    def combine(original: Any, operation: Any, inputs: Any) -> Any:
        if not any(each.dtype.is_bf16() for each in inputs):
            return original(operation, inputs)
        results = original(operation, tuple(each.to(tl.float32) if each.dtype.is_bf16() else each for each in inputs))
        if isinstance(results, tl.tensor):
            return results.to(inputs[0].dtype)
        return tuple(result.to(each.dtype) for result, each in zip(results, inputs))

    for name in ("unary_op", "binary_op", "ternary_op", "create_fma", "create_dot"):
        wrap(interpreter.interpreter_builder, name, calculate)
    wrap(interpreter.interpreter_builder, "cast_impl", cast)
    wrap(interpreter.ReduceOps, "apply_impl", combine)
    wrap(interpreter.ScanOps, "apply_impl", combine)
