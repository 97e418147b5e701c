"""The graph experiment and the benchmark on the CUDA stand-in, and planted faults that their gates must catch."""

import inspect

import pytest
import torch

from gpuexp import buckets, graphs, roofline
from gpuexp.backend import Cuda

SMALL = {"ops": (1, 7), "crossover_log2": (4,), "model": "tiny", "context": 8, "buckets": (1, 4), "segments": (1, 2, 5)}


def test_padding_waste():
    assert buckets.padding_waste_pct((1, 2, 4, 8, 16, 32, 64)) == pytest.approx(23.84, abs=0.005)
    assert buckets.padding_waste_pct((4, 4)) == 37.5 and buckets.padding_waste_pct((3, 1, 2)) == 0


def test_a_capture_is_warmed_on_a_side_stream_that_joins_at_both_ends(cuda):
    graphs.Graph(lambda: cuda.calls.append("work"))

    warm_up = ["side waits for current", "on side", "work", "work", "work", "current waits for side"]
    assert cuda.calls == [*warm_up, "capture on side", "work"]


@pytest.mark.slow
def test_the_graph_experiment_runs_all_five_parts(bench, cuda, hurry):
    bench.run("gpu_cuda_graph_deep", bench.lab(cuda.backend), **SMALL)

    assert not bench.failed_gates and len(bench.records("gate")) == 7
    # These two depend on how the timings fall; each is a finding or a skip.
    assert {*bench.findings, *(skip["name"] for skip in bench.records("skip"))} == {
        *("graph_speedup", "graph_saved_us_per_op", "graph_decode_speedup", "graph_break_us", "graph_capture_ms"),
        *("graph_pool_bytes", "padding_waste_pct", "graph_crossover_elements", "graph_payback_replays"),
    }
    assert {row["table"] for row in bench.records("row")} == {"chain", "crossover", "pools", "decode", "breaks"}


@pytest.mark.slow
def test_a_graph_that_is_not_replayed_fails_every_gate(bench, cuda, hurry, monkeypatch):
    monkeypatch.setattr(graphs.Graph, "__call__", lambda graph: graph.output)

    bench.run("gpu_cuda_graph_deep", bench.lab(cuda.backend), **SMALL)

    assert len(bench.failed_gates) == len(bench.records("gate"))


def test_a_rebound_position_fails_the_decode_gate(bench, cuda, hurry, monkeypatch):
    def feed(decoder, tokens, position):
        decoder.tokens[: len(tokens)].copy_(tokens)
        decoder.position = torch.tensor([position])

    monkeypatch.setattr(buckets.BucketedDecoder, "_feed", feed)

    bench.run("gpu_cuda_graph_deep", bench.lab(cuda.backend), **SMALL)

    assert bench.failed_gates == ["padded decode equals eager over 8 steps"]


@pytest.mark.slow
def test_a_bucket_that_does_not_fit_is_the_only_one_skipped(bench, cuda, hurry):
    bench.run("gpu_cuda_graph_deep", bench.lab(cuda.backend), **{**SMALL, "buckets": (1, 2, 2**44)})

    assert [row["cells"]["batch"]["value"] for row in bench.records("row") if row["table"] == "decode"] == [1, 2]
    assert f"decode at batch {2**44}" in [skip["name"] for skip in bench.records("skip")]


def test_the_sustained_rate_shows_throttling(bench, cuda, monkeypatch):
    def throttling(a, b, out):
        cuda.launch(0.001 if cuda.host_s < 6 else 0.002, launch_s=0)
        return torch.matmul(a, b, out=out)

    cuda.simulate_time()
    monkeypatch.setattr(torch, "mm", throttling)

    assert roofline.gemm_tflops(bench.lab(cuda.backend), 10, "fp32", seconds=10).median == pytest.approx(1e-6)


def test_the_peak_is_taken_before_the_power_cap_bites_and_the_sustained_rate_after(bench, cuda, monkeypatch):
    loaded_since = [0]

    def capped(a, b, out):
        if cuda.host_s - cuda.device_s > 0.1:
            loaded_since[0] = cuda.host_s
        cuda.launch(0.001 if cuda.device_s - loaded_since[0] < 0.03 else 0.00125, launch_s=0)
        return torch.matmul(a, b, out=out)

    cuda.simulate_time()
    monkeypatch.setattr(torch, "mm", capped)
    lab = bench.lab(cuda.backend)

    assert roofline.gemm_tflops(lab, 10, "fp32").low == pytest.approx(2e-6)
    assert roofline.gemm_tflops(lab, 10, "fp32", seconds=1).high == pytest.approx(1.6e-6)


def test_the_stand_in_takes_no_real_key(bench, hurry):
    bench.run("gpu_cuda_graph_deep", bench.lab(), ops=(1, 5))

    assert set(bench.findings) == {"trace_speedup", "trace_saved_us_per_op", "padding_waste_pct"}


@pytest.fixture
def gpu_lab(bench, cuda, hurry, monkeypatch):
    monkeypatch.setitem(roofline.DTYPES, "fp16", torch.bfloat16)  # torch 2.0 has no FP16 matmul on a CPU.
    cuda.properties.name, cuda.properties.total_memory = "NVIDIA A16", 80e9
    return bench.lab(cuda.backend, "full", {"sizes": (16,)})


def test_the_benchmark_counts_flops_and_both_directions_of_a_copy(bench, gpu_lab, monkeypatch):
    monkeypatch.setattr(Cuda, "queue_between_events", lambda *_: lambda: 1e-3)

    bench.run("gpu_benchmark", gpu_lab, sizes=(16,), buffer_mib=(1,), sustain_s=0)

    value = {key: finding["value"] for key, finding in bench.findings.items()}
    assert value == pytest.approx(
        {
            **dict.fromkeys(("peak_tflops", "sustained_tflops"), 2 * 64**3 / 1e9),
            **dict.fromkeys(("fp32_tflops", "fp16_tflops", "bf16_tflops"), 2 * 16**3 / 1e9),
            "bandwidth_gb_s": 2 * 2**20 / 1e6,
            "ridge_point": 0.25,
        }
    )
    assert not bench.failed_gates and not torch.backends.cuda.matmul.allow_tf32


def test_a_missing_synchronisation_fails_the_datasheet_gate(bench, gpu_lab, monkeypatch):
    monkeypatch.setattr(Cuda, "queue_between_events", lambda *_: lambda: 1e-9)

    bench.run("gpu_benchmark", gpu_lab, sizes=(16,), buffer_mib=(1,), sustain_s=0)

    assert bench.failed_gates == ["peak rate is under 1.2x the datasheet"]


def test_a_wrong_product_or_copy_fails_its_gate(bench, hurry, monkeypatch):
    monkeypatch.setattr(torch, "mm", lambda a, b, out: torch.matmul(a, b.t(), out=out))
    monkeypatch.setattr(torch.Tensor, "copy_", lambda out, source: out)

    bench.run("gpu_benchmark", bench.lab(), sizes=(16,), buffer_mib=(1,))

    assert bench.failed_gates == ["fp32 GEMM equals float64 at n=16", "copy equals its source at 1 MiB"]


def test_this_version_of_torch_still_has_the_cuda_calls_that_the_stand_in_replaces():
    inspect.signature(torch.cuda.graph).bind(None, pool=None, stream=None)
    inspect.signature(torch.cuda.Event.__new__).bind(None, enable_timing=True)
    assert all(map(callable, (torch.cuda.Stream.wait_stream, torch.cuda.CUDAGraph.replay, torch.cuda.Event.record)))
    assert all(map(callable, (torch.cuda.reset_peak_memory_stats, torch.cuda.max_memory_allocated)))
    assert all(map(callable, (torch.cuda._sleep, torch.cuda.set_sync_debug_mode, torch.cuda.get_sync_debug_mode)))
    assert all(map(callable, (torch.cuda.mem_get_info, torch.mps.current_allocated_memory)))
    assert "self.cuda_stream" in inspect.getsource(torch.cuda.Stream) and callable(torch.distributed.is_nccl_available)
    assert all(map(callable, (torch.cuda.memory_stats, torch.mps.empty_cache, torch.mps.driver_allocated_memory)))
