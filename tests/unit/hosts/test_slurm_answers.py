"""What the worker makes of the output of sinfo, and of a job that Slurm has forgotten."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent.worker.folder import RunFolder
from agent.worker.slurm import commands as tools
from agent.worker.slurm import jobs


def test_a_real_sites_sinfo_is_counted_by_node(corpus):
    expected = json.loads((corpus / "expected.json").read_text())["files"]["slurm/sinfo-gres.txt"]

    types, _ = tools.parse_gpu_types((corpus / "slurm/sinfo-gres.txt").read_text(), None)

    assert sum(found["total"] for found in types) == expected["gpu_total"]
    assert 0 < sum(found["free"] for found in types) <= expected["gpu_total"] - expected["gpu_used"]


@given(st.text() | st.text("gpu:a1(),S \nidle"))
def test_any_sinfo_output_gives_sane_counts(text):
    assert all(0 <= found["free"] <= found["total"] for found in tools.parse_gpu_types(text, None)[0])


@pytest.mark.parametrize(
    ("said", "state"),
    [
        ("gpu-experiment: done", "cancelled"),
        ("srun: Job step aborted", "lost"),
        ("srun: error: Node failure on node3\ngpu-experiment: srun failed", "lost"),
        ("*** JOB 7 ON n CANCELLED AT 2026-01-01T00:00:00 DUE TO PREEMPTION ***", "cancelled"),
        ("slurmstepd: error: Detected 1 oom_kill event in StepId=7.0", "failed"),
    ],
)
def test_a_stopped_job_that_slurm_has_forgotten_is_judged_by_its_last_attempts_output(
    tmp_path, monkeypatch, said, state
):
    """Endings that the test bed cannot make on demand."""
    monkeypatch.setattr(tools, "output", lambda *words: "")
    folder = RunFolder.of(str(tmp_path), "run")
    folder.path.mkdir(parents=True)
    folder.write("job.json", {"id": "7", "at": 0})
    folder.write("stopped.json", {"attempt": 2, "ended_at": 1})
    (folder.path / "slurm.log").write_text(f"DUE TO TIME LIMIT\ngpu-experiment: attempt\n{said}\n")

    assert jobs.status(folder)["state"] == state


@pytest.mark.parametrize(
    ("accounted", "state", "reason"),
    [("", "lost", "no longer knows why"), ("CANCELLED by 1", "cancelled", "in Slurm"), ("FAILED", "failed", "workdir")],
)
def test_a_job_that_left_no_output_is_cancelled_only_if_slurm_says_so(tmp_path, monkeypatch, accounted, state, reason):
    monkeypatch.setattr(tools, "output", lambda program, *_: accounted * (program == "sacct"))
    folder = RunFolder.of(str(tmp_path), "run")
    folder.path.mkdir(parents=True)
    folder.write("job.json", {"id": "7", "at": 0})

    status = jobs.status(folder)

    assert status["state"] == state
    assert reason in status["reason"]
