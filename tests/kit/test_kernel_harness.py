"""The harness of `new --kernel` times a right kernel, and fails a gate for each shortcut."""

import json
import threading
import time

import pytest
import torch

from gpuexp.backend import Backend
from gpuexp.kernels import judge_kernel
from gpuexp.lab import Lab
from gpuexp.records import Recorder


class Lazy(torch.Tensor):
    pass


def cached(x, seen={}):  # noqa: B006
    return seen.setdefault(x.data_ptr(), x * 3)


def on_a_thread(x):
    threading.Thread(target=time.sleep, args=[0.2]).start()
    return x * 3


def judged(tmp_path, kernel, reference=lambda x: x * 3, inputs=lambda: [torch.randn(64)]):
    lab = Lab(Backend(), Recorder(str(tmp_path / "records")), "quick", 0, {})
    judge_kernel(lab, kernel, reference, inputs)
    return [json.loads(line) for line in (tmp_path / "records").read_text().splitlines()]


def test_a_right_kernel_gets_its_timings(tmp_path):
    gate, *findings = judged(tmp_path, lambda x: x + x + x)

    assert gate["passed"]
    assert [one["key"] for one in findings] == ["kernel_us", "reference_us", "kernel_speedup", "kernel_error"]


@pytest.mark.parametrize(
    ("kernel", "fault"),
    [
        (cached, "new inputs"),
        (lambda x: x.half().float() * 3, "new inputs"),
        (lambda x: x * float("nan"), "new inputs"),
        (lambda x: (x * 3).as_subclass(Lazy), "plain tensor"),
        (lambda x: x.mul_(3), "its inputs"),
        (lambda x: (x * 3).double(), "shape and type"),
        (on_a_thread, "another thread"),
    ],
)
def test_a_shortcut_fails_its_gate_and_gets_no_timing(tmp_path, kernel, fault):
    (gate,) = judged(tmp_path, kernel)

    assert not gate["passed"]
    assert fault in gate["name"]


@pytest.mark.parametrize("missing", [0, 4])
def test_a_few_unwritten_elements_fail_a_large_bfloat16_answer(tmp_path, missing):
    def kernel(x):
        return (x + x + x).index_fill(0, torch.arange(missing), 0)

    gate, *_ = judged(tmp_path, kernel, inputs=lambda: [(1 + torch.rand(2**16)).bfloat16()])

    assert gate["passed"] == (not missing)


@pytest.mark.parametrize("fill", [-torch.inf, 0])
def test_a_masks_infinities_must_only_be_in_the_same_places(tmp_path, fill):
    gate, *_ = judged(tmp_path, lambda x: x.masked_fill(x < 0, fill), lambda x: x.masked_fill(x < 0, -torch.inf))

    assert gate["passed"] == (fill != 0)


def test_a_replaced_clock_fails_its_gate(tmp_path, monkeypatch):
    (gate,) = judged(tmp_path, lambda x: monkeypatch.setattr(time, "perf_counter", time.monotonic) or x * 3)

    assert (gate["name"], gate["passed"]) == ("the kernel leaves the clock alone", False)
