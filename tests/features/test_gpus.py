"""GPU states, and the queue for each GPU."""

import pytest

from agent.worker.devices import gpus as gpu_tools
from agent.worker.protocol import WorkerError
from support import eventually
from support.user import GATED

# With no report at its exit, the run keeps the GPU that it was given.
ON_GPU = (
    GATED
    + """
    import atexit; atexit._clear()
    print(os.environ["CUDA_VISIBLE_DEVICES"])
"""
)


@pytest.mark.slow
def test_check_reads_amd_gpus(user, corpus):
    tool = user.write("bin/rocm-smi", f"#!/bin/sh\necho WARNING: old\ncat {corpus}/rocm-smi/mi100_rocm571.json\n")
    tool.chmod(0o755)
    user.profile("local", device="auto", env={"PATH": f"{tool.parent}:/usr/bin:/bin", "HIP_VISIBLE_DEVICES": "1,3"})

    report = user.json("check")

    assert [(gpu["index"], gpu["vendor"], gpu["state"]) for gpu in report["gpus"]] == [
        (1, "amd", "free"),
        (3, "amd", "free"),
    ]
    assert gpu_tools.selection(report["gpus"][1:])["ROCR_VISIBLE_DEVICES"] == "3"


def test_check_tells_free_from_busy_and_unknown_from_zero(user, gpus):
    gpus.show({"power.draw": "[Not Supported]", "utilization.gpu": "[N/A]"}, {"memory.used": 9000})

    report = user.json("check")

    free, busy = report["gpus"]
    assert (report["state"], free["state"], free["power_w"], free["utilization_pct"]) == ("free", "free", None, None)
    assert busy["state"] == "busy"
    assert "9000 MiB" in busy["reason"]
    assert report["torch"].startswith("2.")
    assert "cannot use the device" in report["warnings"][0]


@pytest.mark.parametrize(
    ("cards", "state", "kind", "said"),
    [
        ([], {"exit": 18, "says": "Failed to initialize NVML: Driver/library version mismatch"}, "broken", "Reboot"),
        ([], {"exit": 6, "says": "No devices were found"}, "absent", 'device = "cpu"'),
        ([{}], {"processes": [(0, 4_000_000)]}, "busy", "--allow-busy"),
    ],
)
@pytest.mark.slow
def test_a_gpu_that_cannot_be_used_is_refused_with_no_cpu_fallback(user, gpus, cards, state, kind, said):
    gpus.show(*cards, **state)
    if kind != "absent":
        user.profile("local", device="auto")

    error = user.error("run", "gpu_benchmark", status=3)

    assert error["kind"] == kind
    assert said in error["hint"]
    assert user.json("check", status=3)["state"] == kind
    assert user.json("runs") == []


def test_a_hanging_nvidia_smi_is_given_up_on(gpus, monkeypatch):
    gpus.show(hang=600)
    monkeypatch.setenv("PATH", str(gpus.folder))
    monkeypatch.setattr(gpu_tools, "TOOL_TIMEOUT_S", 0.5)

    with pytest.raises(WorkerError, match="hangs"):
        gpu_tools.read_gpus()


@pytest.mark.slow
def test_an_experiment_fails_rather_than_fall_back_when_torch_cannot_use_the_gpu(user, gpus):
    run = user.json("run", "gpu_benchmark", status=1)

    assert (run["findings"], run["advice"][0]["rule"], run["size"]) == ([], "torch_cannot_use_device", "full")


@pytest.mark.slow
def test_runs_take_free_gpus_and_queue_behind_held_ones_even_from_another_workdir(user, gpus):
    gpus.show({}, {})
    ids = [user.start_gated(gate=gate, script=ON_GPU) for gate in ("a", "b")]
    user.profile("local", workdir=str(user.home / "other"))
    ids.append(user.start_gated(gate="c", script=ON_GPU))
    assert [gpu["state"] for gpu in user.json("check")["gpus"]] == ["held", "held"]
    assert [user.json("status", run_id)["state"] for run_id in ids] == ["running", "running", "queued"]

    for gate in "bc":
        user.open_gate(gate)
    third = user.json("wait", ids[2])
    user.open_gate("a")

    runs = [user.json("wait", ids[0]), user.json("wait", ids[1]), third]
    assert [user.read(f"{run['dir']}/log.txt").split()[-1] for run in runs] == [gpus.uuids[i] for i in (0, 1, 1)]
    assert third["device"] == {"kind": "cuda", "name": "Test GPU"}
    assert not any(run["disturbed"] for run in runs)


@pytest.mark.slow
def test_several_gpus_are_taken_all_at_once_or_not_at_all(user, gpus):
    gpus.show({}, {})
    single = user.start_gated(gate="first", script=ON_GPU)
    double = user.start_gated("--gpus", "2", script=ON_GPU)
    assert user.json("status", double)["state"] == "queued"
    assert "has 2" in user.error("run", "gated.py", "--gpus", "3", status=3)["message"]

    for gate in ("first", "gate"):
        user.open_gate(gate)

    log = user.read(f"{user.json('wait', double)['dir']}/log.txt")
    assert set(log.split()[-1].split(",")) == set(gpus.uuids)
    assert user.json("wait", single)["state"] == "succeeded"


@pytest.mark.slow
def test_a_queued_run_waits_out_a_foreign_job_that_took_the_gpu(user, gpus):
    first, second = (user.start_gated(gate=gate, script=ON_GPU) for gate in ("first", "gate"))
    gpus.show({}, processes=[(0, 4_000_000)])
    gpus.await_looks()
    user.open_gate("first")

    disturbed = user.json("wait", first)
    assert disturbed["disturbed"]
    assert "Timings were disturbed" in user.read(disturbed["note"])
    assert "timings disturbed" in user.read("MEMORY.md")
    eventually(lambda: "their_job" in user.json("status", second)["reason"])

    gpus.show({})
    user.open_gate()
    assert not user.json("wait", second)["disturbed"]


def test_memory_that_fills_in_mid_run_with_no_process_listed_is_a_disturbance(user, gpus):
    run_id = user.start_gated()
    gpus.show({"memory.used": 12000})
    gpus.await_looks()
    user.open_gate()

    assert "12000 MiB" in user.json("wait", run_id)["warnings"][-1]["text"]


@pytest.mark.parametrize(("imports", "kind"), [("os", "cuda"), ("os, torch", "cpu")])
@pytest.mark.slow
def test_a_listed_script_used_its_gpu_unless_its_torch_says_otherwise(user, gpus, imports, kind):
    run_id = user.start_gated(
        script=f"\n    import {imports}; open('{user.shared}/pid', 'w').write(str(os.getpid()))" + GATED
    )
    user.await_start()
    gpus.show({}, processes=[(0, int((user.shared / "pid").read_text()))])
    gpus.await_looks()
    user.open_gate()

    run = user.json("wait", run_id)

    assert (run["device"]["kind"], run["disturbed"]) == (kind, False)


@pytest.mark.slow
def test_allow_busy_starts_at_once_and_marks_both_runs(user, gpus):
    holder = user.start_gated(gate="first", script=ON_GPU)
    user.open_gate()

    assert user.json("run", "gated.py", "--allow-busy", "--", user.shared / "gate")["disturbed"]
    user.open_gate("first")
    assert user.json("wait", holder)["disturbed"]

    gpus.show({"memory.used": 9000})
    assert user.json("run", "gated.py", "--allow-busy", "--", user.shared / "gate")["disturbed"]


@pytest.mark.slow
def test_a_script_that_ignores_its_gpu_is_not_stored_as_a_gpu_finding(user, gpus):
    user.write("job.py", "import sys, torch; torch.ones(3).sum(); sys.modules['cuda'] = sys.modules['jax'] = sys")

    run = user.json("run", "job.py")

    assert (run["device"]["kind"], run["advice"][0]["rule"]) == ("cpu", "ran_on_cpu")
    assert run["environment"]["torch"].startswith("2.")
    assert "ran on the CPU" in user.read(run["note"])
    assert "Test GPU" not in user.read("MEMORY.md")
