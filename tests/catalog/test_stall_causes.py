"""Stalls traced in real SASS, where the cause is known by construction. Only the samples are planted."""

import importlib.util
import subprocess
import sys

import pytest

from agent.results.analysis.nsight.sass import Unit, parse
from support import CHECKOUT, need
from support.nsight import ENABLED, Kernel, compile_cubin, shares

SOURCE = CHECKOUT / "tests/data/kernels/stalls.cu"
EXECUTED = "Instructions Executed"
LATER_CARDS = [pytest.param(arch, marks=pytest.mark.slow) for arch in ("sm_90", "sm_120")]
both_ways = pytest.mark.parametrize("scoreboards", [True, False], ids=["scoreboards", "registers"])


@pytest.fixture(scope="module", params=["sm_80", *LATER_CARDS])
def kernel(request, tmp_path_factory):
    cubin = compile_cubin(SOURCE, request.param, tmp_path_factory.mktemp("cubin"))
    return lambda name: Kernel(cubin, name, SOURCE)


def plant(rows, **samples):
    rows[0].counts |= {f"stall_{reason}": count for reason, count in samples.items()}


def advice(analysis):
    return [(tip.rule, int(tip.place.rpartition(":")[2])) for tip in analysis.advice]


@both_ways
def test_the_loads_of_two_branches_share_a_wait_by_how_often_each_ran(kernel, tmp_path, scoreboards):
    k = kernel("either_branch")
    plant(k.on("waits", "FMUL"), long_sb=1000)
    k.on("first", "LDG")[0].counts[EXECUTED], k.on("second", "LDG")[0].counts[EXECUTED] = 25, 75

    found = shares(k.analyze(tmp_path, scoreboards))

    assert found == pytest.approx({k.line("first"): 0.25, k.line("second"): 0.75}, abs=0.01)


@both_ways
@pytest.mark.parametrize("never", [None, "otherwise"])
def test_guarded_loads_share_a_wait_unless_one_was_never_enabled(kernel, tmp_path, scoreboards, never):
    k = kernel("guarded")
    plant(k.on("waits", "FMUL"), long_sb=1000)
    if never:
        k.on(never, "LDG")[0].counts[ENABLED] = 0

    found = shares(k.analyze(tmp_path, scoreboards))

    expected = {k.line("then"): 1} if never else {k.line("then"): 0.5, k.line("otherwise"): 0.5}
    assert found == pytest.approx(expected, abs=0.01)


@both_ways
def test_a_wait_in_a_loop_goes_to_the_later_line_of_the_pass_before(kernel, tmp_path, scoreboards):
    k = kernel("pass_before")
    plant(k.on("waits", "FMUL"), long_sb=1000)
    k.on("before", "LDG")[0].counts[EXECUTED] = 1

    analysis = k.analyze(tmp_path, scoreboards)

    assert shares(analysis) == pytest.approx({k.line("before"): 0.01, k.line("later"): 0.99}, abs=0.005)
    assert advice(analysis) == [("unroll_loop", k.line("later"))]
    assert analysis.advice[0].max_speedup == pytest.approx(1 / (1 - 0.99 / 2), abs=0.005)


@both_ways
def test_a_load_that_was_awaited_earlier_is_not_blamed_again(kernel, tmp_path, scoreboards):
    k = kernel("arrived")
    plant(k.on("waits", "LOP3"), long_sb=1000)

    analysis = k.analyze(tmp_path, scoreboards)

    assert shares(analysis) == {k.line("late"): 1}
    assert advice(analysis) == [("memory_latency", k.line("late"))]


@both_ways
def test_each_kind_of_wait_goes_to_the_memory_that_can_cause_it(kernel, tmp_path, scoreboards):
    k = kernel("two_memories")
    plant(k.on("waits", "FMUL"), long_sb=500, short_sb=300)
    plant([k.rows[k.rows.index(k.on("barrier", "BAR")[0]) + 1]], barrier=200)
    k.on("global", "LDG")[0].counts |= {
        "L2 Theoretical Sectors Global": 3200,
        "L2 Theoretical Sectors Global Excessive": 2800,
    }
    k.on("shared", "LDS")[0].counts |= {"L1 Wavefronts Shared": 3200, "L1 Wavefronts Shared Excessive": 3100}

    analysis = k.analyze(tmp_path, scoreboards)

    lines = [k.line(mark) for mark in ("global", "shared", "barrier")]
    assert shares(analysis) == dict(zip(lines, (0.5, 0.3, 0.2), strict=True))
    assert advice(analysis) == list(zip(("uncoalesced_access", "bank_conflicts", "barriers"), lines, strict=True))
    gains = [1 / (1 - 0.5 * 7 / 8), 1 / (1 - 0.3 * 31 / 32), 1 / (1 - 0.2 / 2)]
    assert [tip.max_speedup for tip in analysis.advice] == pytest.approx(gains, abs=0.001)


@both_ways
@pytest.mark.parametrize(
    ("name", "opcode", "reason", "rule", "cause"),
    [
        ("copied_ahead", "DEPBAR", "long_sb", "memory_latency", "copy"),
        ("lost_suffix", "STG", "short_sb", "double_precision", "widened"),
        ("spilled", "FMUL", "long_sb", "register_spills", "local"),
    ],
)
def test_a_cause_gets_its_advice(kernel, tmp_path, scoreboards, name, opcode, reason, rule, cause):
    k = kernel(name)
    plant(k.on("waits", opcode), **{reason: 1000})

    assert advice(k.analyze(tmp_path, scoreboards)) == [(rule, k.line(cause))]


def test_exact_division_is_slow_math_with_its_subroutine_and_a_fast_function_is_not(kernel, tmp_path):
    k = kernel("divided")
    end = k.rows.index(k.on("exact", "CALL")[0])
    plant(k.on("exact", "FFMA"), math=300)
    plant([next(row for row in reversed(k.rows[end:]) if row.text.startswith("FFMA"))], math=300)
    plant(k.on("fast", "MUFU"), math=400)

    analysis = k.analyze(tmp_path)

    assert shares(analysis) == {k.line("exact"): 0.6, k.line("fast"): 0.4}
    assert advice(analysis) == [("slow_math", k.line("exact")), ("math_pipe", k.line("fast"))]


def test_a_fast_function_on_a_long_line_is_not_slow_math_and_an_exact_root_is(kernel, tmp_path):
    k = kernel("already_fast")
    plant(k.on("fast", "FFMA"), math=400)
    plant(k.on("exact", "MUFU"), math=600)

    assert advice(k.analyze(tmp_path)) == [("slow_math", k.line("exact")), ("math_pipe", k.line("fast"))]


def test_a_coalesced_copy_that_conflicts_in_shared_memory_is_called_a_bank_conflict(kernel, tmp_path):
    k = kernel("copied_ahead")
    plant(k.on("waits", "DEPBAR"), long_sb=1000)
    counts = {"L2 Theoretical Sectors Global": 1600, "L1 Wavefronts Shared": 3200}
    k.on("copy", "LDGSTS")[0].counts |= counts | {"L1 Wavefronts Shared Excessive": 2800}

    tip = k.analyze(tmp_path).advice[0]

    assert tip.rule == "bank_conflicts"
    assert "8.0 times" in tip.evidence


def test_a_stall_is_shown_under_its_python_line_loops_and_inlined_calls(kernel, tmp_path):
    k = kernel("nested")
    plant(k.on("product", "FMUL"), long_sb=1000)
    stack = [("/lib/python3.11/site-packages/torch/_ops.py", 7), (f"{SOURCE.parent}/train.py", 12), ("main.py", 3)]

    analysis = k.analyze(tmp_path, stack=stack)

    rows, call, columns, product, fetch = (
        f"stalls.cu:{k.line(mark)}" for mark in ("rows", "call", "columns", "product", "fetch")
    )
    steps = ["train.py:12", "nested", f"loop {rows}", call, "row_product", f"loop {columns}", product, "fetch", fetch]
    assert analysis.facts["stall_contexts"][0][0]["context"] == steps
    assert shares(analysis) == {k.line("fetch"): 1}


def test_a_called_functions_stalls_are_shared_among_its_calls(kernel, tmp_path):
    k = kernel("called_twice")
    plant(k.on("square", "FMUL"), long_sb=1000)
    k.on("again", "CALL")[0].counts[EXECUTED] = 300

    contexts = k.analyze(tmp_path).facts["stall_contexts"][0]

    assert [(each["context"][1:4], each["share"]) for each in contexts] == [
        ([f"stalls.cu:{k.line(call)}", "squared", f"stalls.cu:{k.line('inside')}"], share)
        for call, share in (("again", 0.75), ("once", 0.25))
    ]


@both_ways
def test_an_unknown_instruction_is_named_and_gets_no_advice(kernel, tmp_path, scoreboards):
    k = kernel("arrived")
    plant(k.on("waits", "LOP3"), long_sb=1000)
    load = k.on("late", "LDG")[0]
    load.text = load.text.replace("LDG", "LDFUTURE")

    analysis = k.analyze(tmp_path, scoreboards)

    assert analysis.advice == []
    assert "LDFUTURE" in next(remark.en for remark in analysis.remarks if remark.code == "nsight.unknown_instructions")
    assert shares(analysis) == {k.line("late" if scoreboards else "waits"): 1}


TRITON = """
import sys, triton, triton.language as tl
from triton.backends.compiler import GPUTarget

@triton.jit
def fetch(pointers):
    return tl.load(pointers)  # fetch

@triton.jit
def product(x, out, n):
    total = tl.full([128], 1, tl.float32)
    for k in range(n):  # loop
        total *= fetch(x + k * 128 + tl.arange(0, 128))  # waits
    tl.store(out + tl.arange(0, 128), total)

@triton.jit
def attention(x, out, n):
    at = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    total = tl.zeros((64, 64), tl.float32)
    for k in range(n):
        tile = tl.load(x + k * 4096 + at, mask=at < n, other=1.0).to(tl.float16)  # masked
        total = tl.dot(tl.softmax(tl.dot(tile, tile), 1).to(tl.float16), tile, total)
    tl.atomic_add(out + at, total)  # added

for kernel in (product, attention):
    source = triton.compiler.ASTSource(kernel, {"x": "*fp32", "out": "*fp32", "n": "i32"})
    compiled = triton.compile(source, target=GPUTarget("cuda", int(sys.argv[1]), 32))
    open(f"{kernel.__name__}.cubin", "wb").write(compiled.asm["cubin"])
"""


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 90])
def test_a_triton_kernels_stall_is_traced_to_its_python_source(tmp_path, capability, monkeypatch):
    need(importlib.util.find_spec("triton"), "Triton")
    source = tmp_path / "kernels.py"
    source.write_text(TRITON)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    subprocess.run([sys.executable, source, str(capability)], cwd=tmp_path, check=True)
    k, larger = (Kernel(tmp_path / f"{name}.cubin", name, source) for name in ("product", "attention"))
    plant(k.on("waits", "FMUL")[-1:], long_sb=1000)

    (tip,) = k.analyze(tmp_path).advice

    loop, waits, fetch = (f"kernels.py:{k.line(mark)}" for mark in ("loop", "waits", "fetch"))
    assert (tip.rule, tip.place) == ("unroll_loop", f"product → loop {loop} → {waits} → fetch → {fetch}")
    in_memory = {row.lines[-1] for row in larger.rows if parse(row.text).unit is Unit.GLOBAL}
    assert in_memory == {larger.line("masked"), larger.line("added")}
    assert [row.text for row in larger.rows if parse(row.text).unit is Unit.UNKNOWN] == []
