"""What recording a Triton kernel's accesses does to the script, and what it can tell in hard cases."""

import importlib.util
import subprocess
import sys
import textwrap

import pytest

from agent.results.analysis import analyze
from support import CHECKOUT, need

pytestmark = pytest.mark.slow
HEAD = """
import torch, triton, triton.language as tl

@triton.jit
def copy(x, out, shift):
    at = tl.program_id(0) * 256 + tl.arange(0, 256)
    tl.store(out + at, tl.load(x + at + shift))
"""


@pytest.fixture
def record(tmp_path):
    need(importlib.util.find_spec("triton"), "Triton")

    def record(script, *options, status=0):
        (tmp_path / "k.py").write_text(HEAD + textwrap.dedent(script))
        capture = [CHECKOUT / "experiments/gpuexp/capture.py", "--mode=accesses", "--out=.", *options]
        done = subprocess.run([sys.executable, *capture, "--", "k.py"], cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == status, done.stderr
        return analyze(tmp_path / "accesses.json")

    return record


def found(analysis):
    return [(each["pattern"], each["operator"], each["hits"]) for each in analysis.facts["patterns"]]


def remarks(analysis):
    return [remark.code.partition(".")[2] for remark in analysis.remarks]


def test_an_access_far_outside_or_inside_another_tensor_is_caught_and_harms_nothing(record):
    analysis = record("""
        @triton.jit
        def wild(out, far):
            tl.store(out + far + tl.arange(0, 4), 7.0, mask=tl.program_id(0) == 1)  # A program outside the sample.
            tl.atomic_add(out - far, 1.0, mask=tl.program_id(0) == 0)
            if tl.program_id(0) == 0:
                tl.atomic_cas(out + far, 0.0, 1.0)
                tl.make_tensor_descriptor(out, [9, 32], [32, 1], [16, 32]).load([0, 0])

        x, out = torch.randn(256), torch.randn(256)
        copy[(1,)](x, out, (out.data_ptr() - x.data_ptr()) // 4)
        wild[(500,)](out, 2**40)
        assert not out.any()
    """)

    assert sorted(found(analysis)) == [
        ("out_of_bounds", *each) for each in (("atomic", 1), ("atomic", 1), ("load", 32), ("load", 256), ("store", 4))
    ]


def test_pointer_tables_descriptors_and_a_benchmarks_loop_raise_nothing(record):
    analysis = record("""
        @triton.jit
        def through_table(table, out):
            x = tl.load(table).to(tl.pointer_type(tl.float32))
            tl.store(out + tl.arange(0, 1024), tl.load(x + tl.arange(0, 1024)))

        @triton.jit
        def described(x, out):
            tiles = [tl.make_tensor_descriptor(each, [40, 32], [32, 1], [64, 32]) for each in (x, out)]
            tiles[1].store([0, 0], tiles[0].load([0, 0]))

        @triton.jit
        def doubled_twice(x):
            at = x + tl.arange(0, 1024)
            for _ in range(2):
                tl.store(at, tl.load(at) * 2)

        x, out = torch.randn(1280), torch.randn(1280)
        through_table[(1,)](torch.tensor([x.data_ptr()]), out)
        assert torch.equal(out[:1024], x[:1024])
        described[(1,)](x, torch.empty(1280))
        doubled_twice[(1,)](x)
        for _ in range(20):
            copy[(5,)](x, out, 0)
    """)

    assert found(analysis) == []
    assert remarks(analysis) == ["only_the_sample"]
    assert (analysis.facts["programs"], analysis.facts["recorded_programs"]) == ([1, 1, 1, 100], [1, 1, 1, 15])


def test_pointers_from_tables_choices_and_tuples_are_checked_and_named(record):
    analysis = record("""
        @triton.jit
        def through_table(table):
            x = tl.load(table).to(tl.pointer_type(tl.float32))
            tl.store(x + tl.arange(0, 256), 1.0)
            tl.store(x + 2**40, 1.0)

        @triton.jit
        def joined(pair, out):
            at = tl.arange(0, 512)
            stray = (at // 500).to(tl.int64) * 2**40
            tl.store(out + at, tl.load(tl.where(at < 256, pair[0] + at, pair[1] + at - 256 + stray)))
            tl.load(pair[1] + 256)

        @triton.jit
        def largest(x, out):
            tl.atomic_max(out + tl.arange(0, 8), tl.load(x + tl.arange(0, 8)))

        x = torch.zeros(250)
        through_table[(1,)](torch.tensor([x.data_ptr()]))
        joined[(1,)]((torch.randn(256), torch.randn(256)), torch.empty(512))
        largest[(1,)](torch.tensor([1.0, -1.0] * 4), torch.zeros(6))
    """)

    assert sorted((each["pattern"], each["tensor"], each["hits"]) for each in analysis.facts["patterns"]) == [
        ("out_of_bounds", f"{name} (fp32)", lanes)
        for name, lanes in (("(a pointer)", 12), ("out", 2), ("pair[1]", 1), ("table[*]", 1), ("table[*]", 6))
    ]


def test_a_strided_atomic_is_caught_and_a_persistent_kernels_tiles_are_not_repeated_loads(record):
    analysis = record("""
        @triton.jit
        def persistent(x, out):
            at = tl.arange(0, 256)
            for tile in range(4):
                total = tl.zeros([256], tl.float32)
                for k in range(3):
                    total += tl.load(x + k * 256 + at)
                tl.atomic_add(out + at * 8 + tile, total)

        persistent[(1,)](torch.randn(768), torch.zeros(2048))
    """)

    assert found(analysis) == [("uncoalesced_access", "atomic", 4 * (256 - 32))]


def test_bfloat16_gives_the_results_that_torch_gives(record):
    record("""
        @triton.jit
        def calculate(x, out):
            at = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
            v = tl.load(x + at)
            tl.store(out + at, tl.where(v > -0.5, v * v + v, -v))
            tl.store(out + 256 + at, tl.dot(v, v))
            tl.store(out + 512 + at, tl.sum(v, 1, keep_dims=True) + at.to(tl.bfloat16))

        x, out = (torch.randint(-99, 99, (16, 16)) / 64).bfloat16(), torch.empty(3, 16, 16, dtype=torch.bfloat16)
        calculate[(1,)](x, out)
        assert torch.equal(out[0], torch.where(x > -0.5, x * x + x, -x))
        assert torch.equal(out[1], (x.float() @ x.float()).bfloat16())
        assert torch.equal(out[2], x.sum(1, keepdim=True) + torch.arange(256).view(16, 16).bfloat16())
    """)


def test_a_backward_pass_and_a_custom_operator_may_ask_for_cuda_too(record):
    analysis = record("""
        def copied(x):
            assert x.is_cuda
            with torch.cuda.device(x.device):
                out = torch.empty(256, device=torch.cuda.current_device())
                copy[(1,)](x, out, 0)
            return out

        class Copy(torch.autograd.Function):
            forward = backward = staticmethod(lambda context, x: copied(x))

        @torch.library.custom_op("mine::copy", mutates_args=(), device_types="cuda")
        def operator(x: torch.Tensor) -> torch.Tensor:
            return copied(x)

        x = torch.randn(256, device="cuda", requires_grad=True)
        Copy.apply(x).backward(operator(x.detach()))
        assert torch.equal(x.grad, x)
    """)

    assert analysis.facts["programs"] == [3]


def test_once_programs_are_left_out_their_missing_results_are_not_judged(record):
    analysis = record(
        """
        @triton.jit
        def gather(x, index, out):
            at = tl.program_id(0) * 256 + tl.arange(0, 256)
            tl.store(out + at, tl.load(x + tl.load(index + at)))

        n = 256 * 4000
        x, middle, index = torch.randn(n), torch.zeros(n), torch.empty(n, dtype=torch.int32)
        copy[(4000,)](x, middle, 0)
        copy[(4000,)](torch.arange(n, dtype=torch.int32), index, 0)
        gather[(8,)](middle[256:], index[256:], torch.empty(n))
        copy[(8,)](middle[256:], x, 0)
        """,
        "--seconds=0.000001",
    )

    assert found(analysis) == []
    assert remarks(analysis) == ["incomplete", "only_the_sample"]
    assert analysis.facts["complete"] is False


def test_an_interpreter_that_loads_wrong_values_is_refused(monkeypatch):
    need(importlib.util.find_spec("triton"), "Triton")
    from triton.runtime import interpreter

    from gpuexp.capture_accesses import AccessRecorder

    # As Triton 3.1 does under numpy 2.
    monkeypatch.setattr(interpreter._interpreter, "load", lambda addresses, mask, other, dtype: other[[-1, -1]])

    with pytest.raises(NotImplementedError, match="Upgrade Triton"):
        AccessRecorder(60, ".", {}).attach()


def test_what_the_interpreter_cannot_run_is_named_with_its_line(record):
    analysis = record(
        """
        @triton.jit
        def assembled(x):
            tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [tl.load(x)], tl.float32, True, 1)

        assembled[(1,)](torch.ones(1))
        """,
        status=1,
    )

    assert remarks(analysis)[0] == "failed"
    assert "k.py:11: NotImplementedError" in analysis.remarks[0].en
