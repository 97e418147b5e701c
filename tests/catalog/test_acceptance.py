"""The GPU acceptance's driver, against the CPU. test_catalog.py rehearses its part 2."""

import ast
import os
import subprocess
import sys

import pytest

from gpuexp.__main__ import catalog
from gpuexp.signature import read_signature
from support import CHECKOUT, eventually, processes_with
from support.acceptance import make_test_gpu, rehearse, unpack


@pytest.mark.slow
def test_without_a_gpu_it_fails_in_one_line(tmp_path):
    done = make_test_gpu(tmp_path / "out", CUDA_VISIBLE_DEVICES="")

    ours, makes = done.stderr.splitlines()
    assert done.returncode and "sees no CUDA device" in ours and makes.startswith("make")
    assert not done.stdout and not (tmp_path / "out").exists()


def test_the_cuts_of_part_2_are_settings_of_their_experiments(monkeypatch):
    monkeypatch.syspath_prepend(CHECKOUT / "tests/gpu")
    from part2_catalog import CUTS, NAMES

    assert sorted(NAMES) == sorted(catalog())
    for name, cut in CUTS.items():
        signature = read_signature(ast.parse(catalog()[name].read_bytes()))
        assert signature.resolve(dict(pair.split("=") for pair in cut.split()), "full") != signature.resolve({}, "full")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("part", "kept"),
    [
        (1, ["MEMORY.md", "notebook/experiments/gpu-cuda-graph-deep.md", "raw/check.json"]),
        (3, ["**/trace.json"]),
        (4, ["MEMORY.md"]),
    ],
)
def test_a_rehearsal_runs_each_check_and_never_reads_as_a_pass(tmp_path, part, kept):
    done = rehearse(tmp_path, f"PART={part}")

    assert done.status == 0 and {"passed", "rehearsed"} <= set(done.results.values()), done.printed
    assert done.report["verdict"].startswith("REHEARSED on the CPU") and done.report["machine"]["torch"][0] == "2"
    assert all(list(tmp_path.glob(pattern)) for pattern in kept) and not done.report["left_out"]
    assert all(name in (tmp_path / "report.md").read_text() for name in done.results)


@pytest.mark.slow
def test_it_goes_on_past_a_failure(tmp_path, monkeypatch):
    (tmp_path / "nvcc").write_text("#!/bin/sh\necho 'nvcc fatal: release 13.0, broken'; [ $1 = --version ]")
    (tmp_path / "nvcc").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")

    done = rehearse(tmp_path, "ONLY=cuda_source or zeros")

    assert done.status and list(done.results.values()) == ["failed", "passed"]
    assert "nvcc fatal" in (tmp_path / "report.md").read_text().partition("## Failed: a_cuda_source")[2]


@pytest.mark.slow
@pytest.mark.parametrize(("variable", "results"), [("MINUTES=0.01", {"failed"}), ("ONLY=nothing_like_it", set())])
def test_running_out_of_time_or_checks_is_no_pass(tmp_path, variable, results):
    done = rehearse(tmp_path, "PART=2", variable)

    assert done.status and set(done.results.values()) == results and done.report["verdict"].startswith("FAILED")


@pytest.mark.slow
def test_a_signal_leaves_a_report_and_nothing_running(tmp_path):
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    command = [sys.executable, CHECKOUT / "tests/gpu", "--device=cpu", "--only=telemetry or zeros", "--out", tmp_path]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=os.environ | {"TMPDIR": str(scratch)})
    eventually(lambda: list(scratch.glob("*/telemetry.starts")), seconds=120)

    process.terminate()

    printed = process.communicate(timeout=120)[0]
    done = unpack(tmp_path, process.returncode, printed)
    assert done.status == 1 and done.results["the_value_profiler_finds_added_zeros"] == "not reached"
    assert not processes_with(scratch) and not list(scratch.glob("gpu-acceptance-*"))
