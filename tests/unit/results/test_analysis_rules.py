"""Each rule, on a made-up case that has its fault and on one that does not."""

import csv
import io
import json
from dataclasses import replace

import pytest

from agent.results.analysis import analyze
from agent.results.analysis.nsight.stalls import Launch, analyze_launches
from agent.results.analysis.usage import GIB, GpuUsage, JobUsage, NodeUsage, advise_job
from agent.results.profiling import explain_error

STEP = "train.py(7): step"


class Program:
    """A host that calls operators, and one stream that runs their kernels in turn."""

    def __init__(self):
        self.events, self.host, self.gpu = [], 0, 0

    def event(self, cat, name, ts, dur, tid=1, **args):
        self.events.append(
            {"ph": "X", "cat": cat, "name": name, "pid": 1, "tid": tid, "ts": ts, "dur": dur, "args": args}
        )

    def call(self, name, us, cat="cpu_op", **args):
        self.event(cat, name, self.host, us, **args)
        self.host += us

    def launch(self, operator="aten::mm", kernel="hgemm", us=1000, cat="kernel", tid=1, autograd=None, **args):
        start, key = max(self.gpu, self.host + 8), len(self.events)
        self.event("cuda_runtime", "cudaLaunchKernel", self.host + 2, 5, tid, correlation=key)
        self.event(cat, kernel, start, us, tid=7, correlation=key, **args)
        self.call(operator, 10, tid=tid, **autograd or {})
        self.gpu = start + us

    def item(self):
        waited = max(self.gpu - self.host, 0) + 5
        self.event("cuda_runtime", "cudaStreamSynchronize", self.host + 1, waited - 1)
        self.call("aten::item", waited)

    def analyze(self, folder, major=8):
        self.event("python_function", "torch/profiler/profiler.py(9): start", -1, 0)
        self.event("python_function", STEP, -0.5, self.host + 1.5)
        trace = {"traceEvents": self.events, "deviceProperties": [{"id": 1, "computeMajor": major}]}
        (folder / "trace.json").write_text(json.dumps(trace))
        return analyze(folder / "trace.json")


def times(count, action):
    return [action() for _ in range(count)]


def optimizer(p, bad):
    p.event("user_annotation", "Optimizer.step#SGD.step", p.host, 200 if bad else 10)
    times(20 if bad else 1, lambda: p.launch("aten::add_" if bad else "aten::_foreach_add_", "add", 30))


PAGEABLE, PINNED = "Memcpy HtoD (Pageable -> Device)", "Memcpy HtoD (Pinned -> Device)"
# What each step does besides one healthy product, with the fault and without.
FAULTS = {
    "input_pipeline": lambda p, bad: p.call("enumerate(DataLoader)#next", 2000 if bad else 900, "user_annotation"),
    "launch_bound": lambda p, bad: times(30, lambda: (p.call("aten::view", 90), p.launch(us=5 if bad else 100))),
    "host_sync": lambda p, bad: (bad and p.item(), p.call("aten::view", 200)),
    "allocator_churn": lambda p, bad: p.call("cudaFree", 2000 if bad else 10, "cuda_runtime"),
    "host_code": lambda p, bad: p.call("train.py(2): log", 3000 if bad else 500, "python_function"),
    "pageable_copies": lambda p, bad: p.launch("aten::to", PAGEABLE if bad else PINNED, 100, "gpu_memcpy"),
    "exposed_transfers": lambda p, bad: p.launch("aten::to", PINNED, 900 if bad else 20, "gpu_memcpy"),
    "exposed_communication": lambda p, bad: (
        p.event("kernel", "ncclDevKernel_AllReduce", p.gpu - 1000, 1000)
        if not bad
        else p.launch("nccl:all_reduce", "ncclDevKernel_AllReduce")
    ),
    "tensor_cores": lambda p, bad: p.launch(kernel="ampere_sgemm_128x64_nn" if bad else "cutlass_tensorop_s1688gemm"),
    "unaligned_gemm": lambda p, bad: p.launch(kernel=f"cutlass_75_tensorop_f16_s1688gemm_align{1 if bad else 8}"),
    "low_occupancy": lambda p, bad: p.launch(**{"blocks per SM": 0.1 if bad else 4}),
    "fusion": lambda p, bad: times(
        4 if bad else 2, lambda: p.launch("aten::mul", "vectorized_elementwise_kernel", 200)
    ),
    "unfused_attention": lambda p, bad: [
        p.launch(f"aten::{op}") for op in ("bmm", "softmax", "bmm" if bad else "relu")
    ],
    "copy_churn": lambda p, bad: p.launch("aten::contiguous", "copy", 500 if bad else 20),
    "repeated_cat": lambda p, bad: p.launch("aten::cat", "copy", 500 if bad else 20),
    "unfused_optimizer": optimizer,
}


@pytest.mark.parametrize("bad", [True, False])
@pytest.mark.parametrize("rule", FAULTS)
def test_a_trace_rule_finds_its_fault_and_only_then(tmp_path, rule, bad):
    program = Program()
    for _ in range(12):
        program.launch()
        FAULTS[rule](program, bad)

    advice = program.analyze(tmp_path).advice

    assert [tip.rule for tip in advice][:1] == [rule] * bad
    for tip in advice:
        assert "train.py" in tip.place
        assert tip.max_speedup > 1.03
        assert tip.action.zh


@pytest.mark.parametrize(("rule", "operator"), [("small_operators", "aten::add"), ("scalar_reads", "aten::item")])
@pytest.mark.parametrize("us", [3, 300])
def test_many_operators_on_a_cpu_are_a_fault_only_when_small(tmp_path, rule, operator, us):
    program = Program()
    times(600, lambda: program.call(operator, us))

    assert [tip.rule for tip in program.analyze(tmp_path).advice] == [rule] * (us == 3)


def test_a_card_without_tensor_cores_is_not_told_to_use_them(tmp_path):
    program = Program()
    program.launch(kernel="maxwell_sgemm_128x64_nn")

    assert program.analyze(tmp_path, major=6).advice == []


def test_a_backward_kernel_is_filed_under_its_forward_operator_and_totals_reconcile(tmp_path):
    program = Program()
    program.launch("aten::conv2d", "forward", 100, autograd={"Sequence number": 4, "Fwd thread id": 0})
    program.launch("ConvolutionBackward0", "dgrad", 300, tid=2, autograd={"Sequence number": 4, "Fwd thread id": 1})
    program.event("kernel", "orphan", program.gpu, 50)

    analysis = program.analyze(tmp_path)

    places = {row["name"]: row["callers"][0]["place"] for row in analysis.facts["bottom_up"]}
    assert places == {"dgrad": f"{STEP} → aten::conv2d (backward)", "forward": f"{STEP} → aten::conv2d", "orphan": None}
    assert analysis.tree.total_us == analysis.facts["kernel_total_us"] == 450


HEALTHY = Launch("k", 100, 70, 50, 40, 80, blocks=800, sms=80, issue_rate=0.5, warp_latency=10, stalls={"selected": 1})


@pytest.mark.parametrize(
    ("changes", "rule", "gain"),
    [
        ({}, None, None),
        ({"stalls": {"long_scoreboard": 5}}, "memory_latency", 2),
        ({"stalls": {"long_scoreboard": 2}}, None, None),
        ({"stalls": {"long_scoreboard": 5}, "issue_rate": 0.9}, None, None),
        ({"stalls": {"not_selected": 8}}, None, None),
        ({"stalls": {"mio_throttle": 9}}, "shared_memory", 2.5),
        ({"stalls": {"lg_throttle": 5}}, "memory_queue", 2),
        ({"stalls": {"tex_throttle": 5}}, "texture_queue", 2),
        ({"stalls": {"tex_throttle": 5}, "fp64_pct": 85}, "double_precision", 2),
        ({"stalls": {"math_pipe_throttle": 5}}, "math_pipe", 2),
        ({"stalls": {"barrier": 5}}, "barriers", 2),
        ({"stalls": {"wait": 5}}, "dependencies", 2),
        ({"stalls": {"no_instruction": 5}}, "instruction_fetch", 2),
        ({"stalls": {"long_scoreboard": 9}, "dram_pct": 90}, "bandwidth_bound", 1.111),
        ({"blocks": 40}, "low_occupancy", 2),
        ({"occupancy_pct": 20, "compute_pct": 30}, "occupancy_limit", 2),
        ({"occupancy_pct": 20}, None, None),
    ],
)
def test_a_kernels_limit_gets_its_optimisation_and_estimate(changes, rule, gain):
    advice = analyze_launches("ncu_raw", [replace(HEALTHY, **changes)]).advice

    assert [(tip.rule, tip.max_speedup) for tip in advice if tip.action.zh] == [(rule, gain)] * bool(rule)


def test_a_stall_is_traced_to_the_load_that_it_waits_for(tmp_path):
    page = io.StringIO()
    csv.writer(page, quoting=csv.QUOTE_ALL).writerows(
        [
            ["Kernel Name", "scale(float *, int)", ""],
            ["Address", "Source", "stall_long_sb", "stall_selected", "stall_long_sb (Not Issued)"],
            ["0x0", "  LDG.E.64 R4, [R2.64]", "0", "900", "0"],
            ["0x10", "  LDG.E R8, [R2.64+0x8]", "0", "0", "0"],
            ["0x20", "  MOV R6, 0x1", "0", "0", "0"],
            ["0x30", "@P0 FMUL R7, R5, R6", "800", "0", "700"],
        ]
    )
    (tmp_path / "source.csv").write_text(page.getvalue())

    analysis = analyze(tmp_path / "source.csv")

    assert analysis.facts["kernel_names"] == ["scale(float *, int)"]
    assert analysis.facts["top_stall_reason"] == ["long_sb"]
    assert "#1 LDG.E.64 R4, [R2.64], awaited at #4 @P0 FMUL" in analysis.advice[0].evidence


def job(loads=(90,), gpu_gib=30, cores=8, cpu_pct=50, ram_gib=20, requested_gib=32, **changes):
    gpus = [GpuUsage(f"GPU {n}", load, gpu_gib * GIB, 40 * GIB) for n, load in enumerate(loads)]
    node = NodeUsage("node", cores, cpu_pct, ram_gib * GIB, requested_gib * GIB, gpus)
    return JobUsage([node], **{"elapsed_s": 3000, "time_limit_s": 3600} | changes)


@pytest.mark.parametrize(
    ("usage", "rules"),
    [
        (job(), []),
        (job([None]), []),
        (JobUsage([NodeUsage("node")], 3000), []),
        (job([0], samples=10), []),
        (job([0], samples=100, coverage=0.5), []),
        (job([0]), ["zero_gpu_use"]),
        (job([0], cpu_pct=0), ["gpu_held_idle"]),
        (job([90, 0]), ["idle_gpus"]),
        (job([20]), ["low_gpu_use"]),
        (job([10], cpu_pct=98), ["starved_of_cores"]),
        (job([10], gpu_gib=3, cpu_pct=12), ["low_gpu_use", "smaller_gpu"]),
        (job(requested_gib=200), ["too_much_memory"]),
        (job(requested_gib=200, scheduled=False), []),
        (job(cores=64, cpu_pct=5), ["too_many_cores"]),
        (job([], ram_gib=30), ["too_many_cores"]),
        (job(time_limit_s=86400), ["too_much_time"]),
        (job(time_limit_s=86400, completed=False), []),
        (job(elapsed_s=5, out_of_memory=True), ["killed_for_memory"]),
        (job(out_of_memory=True), ["killed_for_memory"]),
    ],
)
def test_a_job_is_told_what_it_wasted(usage, rules):
    assert [tip.rule for tip in advise_job(usage) if tip.action.zh] == rules


@pytest.mark.parametrize("tool", ["nsys", "ncu"])
def test_nsights_own_errors_are_explained(tool):
    assert explain_error(tool, f"bash: line 1: {tool}: command not found").code == "profiling.not_installed"
    assert explain_error(tool, "==ERROR== ERR_NVGPUCTRPERM - No permission").code == "profiling.counters_restricted"
    assert explain_error(tool, "FileNotFoundError: No such file or directory: 'data.csv'") is None


def enter(p, name, us):
    """As `with record_function(name)` is recorded beside Python's frames."""
    p.event("python_function", "torch/autograd/profiler.py(1): __enter__", p.host, 2)
    p.event("user_annotation", name, p.host + 1, us)
    p.host += 3


@pytest.mark.parametrize("closure", [False, True])
def test_an_annotation_holds_its_block_and_a_closure_is_not_the_optimizers(tmp_path, closure):
    p = Program()
    enter(p, "Optimizer.step#SGD.step", 603)
    if closure:
        p.event("python_function", "train.py(9): closure", p.host, 600)
    times(60, lambda: p.launch("aten::add_", "add", 30))
    p.host += 5

    analysis = p.analyze(tmp_path)

    (step,) = (frame for frame in analysis.tree.walk() if frame.name.startswith("Optimizer"))
    assert step.total_us == 1800
    assert step.parent.name == STEP
    assert ("unfused_optimizer" in [tip.rule for tip in analysis.advice]) != closure


def test_the_time_to_stop_the_profiler_is_not_idle_time(tmp_path):
    p = Program()
    p.launch()
    p.event("Trace", "PyTorch Profiler (0)", 0, 1020)
    enter(p, "Optimizer.step#SGD.step", 40_000)

    assert p.analyze(tmp_path).facts["time_split_us"]["idle"] == 20


def test_a_bound_leaves_out_what_the_profiler_adds_to_the_rest_of_the_step(tmp_path):
    p = Program()
    p.call("enumerate(DataLoader)#__next__", 1000)
    times(200, lambda: p.call("aten::add", 5))

    tip = p.analyze(tmp_path).advice[0]

    assert (tip.rule, tip.saving_us) == ("input_pipeline", 1000)
    assert tip.max_speedup == pytest.approx(1600 / 600, 0.01)


def test_a_frame_that_was_already_running_is_not_named_by_the_line_that_it_was_on(tmp_path):
    p = Program()
    frames = [("(40): <module>", 0, 99), ("(33): main", 1, 98), ("(25): step", 2, 20), ("(18): forward", 3, 10)]
    frames += [("(20): step", 30, 20), ("(9): log", 60, 20), ("(3): forward", 61, 10)]  # Another class's `forward`.
    for name, start, us in frames:
        p.event("python_function", f"train.py{name}", start, us)
    p.event("cpu_op", "aten::mm", 4, 1)
    (tmp_path / "trace.json").write_text(json.dumps(p.events))

    tree = analyze(tmp_path / "trace.json").tree

    calls = {frame.name.removeprefix("train.py"): frame.calls for frame in tree.walk() if frame.name == frame.source}
    assert calls == {": <module>": 1, ": main": 1, "(20): step": 2, ": forward": 1, "(9): log": 1, "(3): forward": 1}
