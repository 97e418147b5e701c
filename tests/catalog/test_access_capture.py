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
    assert remarks(analysis) == ["unchecked", "only_the_sample"]
    assert (analysis.facts["programs"], analysis.facts["recorded_programs"]) == ([1, 1, 1, 100], [1, 1, 1, 15])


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
