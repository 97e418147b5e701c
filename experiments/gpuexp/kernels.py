"""Checks a kernel against a reference, and times it so that only finished, correct work on new inputs counts."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .lab import Lab
from .measure import Measure

WARM_CALLS, SAMPLES = 5, 50
ONE_ELEMENT = 10  # Tolerances. In a large FP16 or BF16 answer, a wrong last row hardly moves the L2 error.
_TOLERANCES = {torch.float16: 2e-3, torch.bfloat16: 2e-2}
# Taken now, before the kernel's module is imported.
_CLOCK, _SYNCHRONIZE = time.perf_counter, torch.cuda.synchronize


def judge_kernel(
    lab: Lab,
    kernel: Callable[..., torch.Tensor],
    reference: Callable[..., torch.Tensor],
    inputs: Callable[[], Sequence[torch.Tensor]],
    tolerance: float | None = None,
) -> None:
    """Record `kernel_us`, `reference_us`, `kernel_speedup` and `kernel_error`, or fail a gate.

    `inputs` must return new random tensors at each call, always of the same shapes. Every timed call is checked against
    the reference in float64. `tolerance` is a relative L2 error: by default 1e-5, 2e-3 for FP16, or 2e-2 for BF16.
    No single element may be off by more than ten times that share of the largest.
    """
    # The same tensors are refilled for each call, so an answer that is cached by address is wrong the next time.
    given = [tensor.clone() for tensor in inputs()]
    seconds: tuple[list[float], list[float]] = [], []
    worst, threads = 0.0, set(threading.enumerate())
    for call in range(WARM_CALLS + SAMPLES):
        fresh = inputs()
        answer, kernel_s = _timed(lab, kernel, given, fresh)
        kept = all(torch.equal(ours, theirs) for ours, theirs in zip(given, fresh))
        started = set(threading.enumerate()) - threads if call >= WARM_CALLS else set()  # A compiler may start some.
        threads = set(threading.enumerate())
        # Only now, so that the kernel cannot find the right answer in memory that was freed.
        usual, reference_s = _timed(lab, reference, given, fresh)
        assert usual is not None, "The reference must return a plain tensor."
        limit = _TOLERANCES.get(usual.dtype, 1e-5) if tolerance is None else tolerance
        faults = {
            "leaves the clock alone": time.perf_counter is not _CLOCK or torch.cuda.synchronize is not _SYNCHRONIZE,
            "returns a plain tensor, and not one that is computed later": answer is None,
            "leaves no work on another thread": bool(started),
            "leaves its inputs as they were": not kept,
            "returns the reference's shape and type": _form(answer) != _form(usual),
        }
        if fault := next((name for name, found in faults.items() if found), None):
            lab.gate(f"the kernel {fault}", False)
            return
        error, largest = _errors(answer, reference(*map(_exact, fresh)))
        if not (error <= limit and largest <= ONE_ELEMENT * limit):
            detail = (
                f"relative error {error:.2g}, and {largest:.2g} in one element, at call {call + 1}; limit {limit:g}"
            )
            lab.gate("the kernel agrees with the reference on new inputs", False, detail)
            return
        worst = max(worst, error)
        seconds[0].append(kernel_s)
        seconds[1].append(reference_s)
    lab.gate("the kernel agrees with the reference on new inputs", True, f"relative error {worst:.2g}, limit {limit:g}")
    ours, theirs = (Measure(samples[WARM_CALLS:], "wall") for samples in seconds)
    lab.finding("kernel_us", ours, en="One call of the kernel", zh="内核单次调用耗时")
    lab.finding("reference_us", theirs, en="One call of the reference", zh="参考实现单次调用耗时")
    lab.finding("kernel_speedup", theirs / ours, en="Speed-up over the reference", zh="相对参考实现的加速比")
    lab.finding("kernel_error", worst, en="The largest error of any call", zh="各次调用中的最大误差")


def _timed(
    lab: Lab, work: Callable[..., torch.Tensor], given: Sequence[torch.Tensor], fresh: Sequence[torch.Tensor]
) -> tuple[torch.Tensor | None, float]:
    """Return the answer as it was when the clock stopped, or None if it is no plain tensor; and the seconds."""
    for ours, theirs in zip(given, fresh):
        ours.copy_(theirs)
    if lab.cuda:
        lab._backend.flush_cache()
    wait = _SYNCHRONIZE if lab.cuda else lab._backend.synchronize  # For every stream of the device.
    wait()
    started = _CLOCK()
    answer = work(*given)
    wait()
    seconds = _CLOCK() - started
    return answer.detach().clone() if type(answer) is torch.Tensor else None, seconds


def _form(tensor: torch.Tensor | None) -> object:
    return tensor is not None and (tensor.shape, tensor.dtype, tensor.device)


def _exact(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.cpu() if tensor.device.type == "mps" else tensor  # MPS has no float64.
    return tensor.double() if tensor.is_floating_point() else tensor


def _errors(answer: Any, expected: torch.Tensor) -> tuple[float, float]:
    """Return the relative errors in the L2 and the maximum norm. An infinity that both have, as a mask's, is right."""
    wide = torch.complex128 if expected.is_complex() else torch.float64
    answer, expected = answer.to(expected.device).to(wide), expected.to(wide)
    off, size = torch.where(answer == expected, 0, answer - expected).abs(), expected.abs().nan_to_num(posinf=0)
    return float(off.norm() / size.norm().clamp_min(1e-300)), float(off.max() / size.max().clamp_min(1e-300))
