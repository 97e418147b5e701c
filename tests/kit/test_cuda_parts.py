"""The catalog's CUDA-only parts on the stand-in, and the extension under a real nvcc."""

import pytest
import torch
from torch.nn import functional as F

from gpuexp import extension, offload, streams

CUDA_KEYS = {
    "gpu_micro_benchmark": "launch_us sync_us h2d_gb_s d2h_gb_s pinned_speedup",
    "gpu_kernel_tuning": "sdpa_memory_ratio",
    "gpu_cuda_streams": "two_stream_speedup copy_overlap_speedup small_work_speedup",
    "gpu_kv_offload": "offload_overhead_pct prefetch_overhead_pct swap_speedup",
    "gpu_gradient_checkpoint": "peak_saving_pct",
    "gpu_training_practice": "peak_bytes",
}
SMALL = {"gpu_micro_benchmark": {"launches": 3, "transfer_kib": (4,)}, "gpu_training_practice": {"models": ("tiny",)}}
NO_FP16 = torch.__version__ < "2.5"


@pytest.mark.parametrize("name", CUDA_KEYS)
@pytest.mark.slow
def test_cuda_keys_appear_on_cuda_and_nowhere_else(bench, cuda, hurry, name, monkeypatch):
    if name == "gpu_training_practice" and NO_FP16:
        pytest.skip("older torch has no FP16 on a CPU")
    monkeypatch.setattr(extension, "find_nvcc", lambda: None)
    keys = set(CUDA_KEYS[name].split())

    bench.run(name, bench.lab(), **SMALL.get(name, {}))
    assert not keys & bench.findings.keys() and bench.records("skip")

    bench.path.unlink()
    bench.run(name, bench.lab(cuda.backend), **SMALL.get(name, {}))
    assert keys <= bench.findings.keys() and not bench.failed_gates
    reasons = {skip["name"]: skip["reason"] for skip in bench.records("skip")}
    assert reasons.get("extension") == ("there is no nvcc here" if name == "gpu_kernel_tuning" else None)


@pytest.mark.skipif(NO_FP16, reason="older torch has no FP16 on a CPU")
@pytest.mark.slow
def test_a_card_without_bf16_still_counts_its_bytes(bench, cuda, hurry):
    cuda.properties.major = 6

    bench.run("gpu_training_practice", bench.lab(cuda.backend), models=("tiny",))

    assert bench.findings["bf16_bytes_per_param"]["value"] == 8 and not bench.failed_gates


@pytest.mark.slow
def test_a_baseline_that_does_not_fit_keeps_the_rows_that_do(bench, cuda, hurry, monkeypatch):
    peaks = iter([None, 5, 4, 3])
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda: next(peaks) or torch.empty(2**50))

    bench.run("gpu_gradient_checkpoint", bench.lab(cuda.backend), length=8)

    assert [row["cells"]["recomputed_layers"]["value"] for row in bench.records("row")] == [2, 3, 6]
    assert "2 or more layers" in bench.records("conclusion")[0]["en"] and not bench.findings


def test_side_streams_fork_from_the_current_one_and_all_join_it(cuda):
    streams.side_by_side([lambda: cuda.calls.append("a"), lambda: cuda.calls.append("b")])

    fork = ["side waits for current", "on side"]
    assert cuda.calls == [*fork, "a", *fork, "b", "current waits for side", "current waits for side"]


@pytest.mark.slow
def test_a_prefetch_that_never_arrives_fails_its_gate(bench, cuda, hurry, monkeypatch):
    monkeypatch.setattr(offload.streams, "start", lambda work: None)

    bench.run("gpu_kv_offload", bench.lab(cuda.backend), contexts=(8,))

    assert bench.failed_gates == ["offloaded logits are right with prefetch"]


def test_a_failed_build_says_why(tmp_path, monkeypatch):
    nvcc = tmp_path / "nvcc"
    nvcc.write_text("#!/bin/sh\necho 'nvcc fatal : Unsupported gpu architecture' >&2; exit 1")
    nvcc.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))

    with pytest.raises(extension.BuildError, match="Unsupported gpu architecture"):
        extension.build(str(tmp_path), "6.0")


@pytest.mark.slow
@pytest.mark.skipif(extension.find_nvcc() is None, reason="there is no nvcc")
def test_the_kernel_compiles_and_loads_and_its_host_form_is_right(tmp_path):
    extension.build(str(tmp_path), "8.6")
    x, residual, bias = *torch.randn(2, 5, 2056), torch.randn(2056)
    expected = F.gelu(x + bias) + residual

    torch.testing.assert_close(extension.bias_gelu_residual(x, bias, residual), expected)
    halves = extension.bias_gelu_residual(x.half(), bias.half(), residual.half())
    torch.testing.assert_close(halves.float(), expected, atol=0.01, rtol=0.01)
    with pytest.raises(RuntimeError, match="multiple of 16 bytes"):
        extension.bias_gelu_residual(x[:, :3], bias[:3], residual[:, :3])
