"""GPU states, the per-GPU queue, and the parsers on real tools' output."""

import json
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent.worker import locks
from agent.worker.devices import gpus as gpu_tools
from agent.worker.devices import smi
from agent.worker.devices.watch import strangers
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
COLUMNS = {key: key for key in ("memory_total_mib", "memory_used_mib", "utilization_pct", "temperature_c", "power_w")}


def test_parsers_agree_with_the_corpus(corpus):
    parsers = {"nvidia-smi/csv": smi.parse_nvidia_gpus, "rocm-smi": smi.parse_rocm_smi, "amd-smi": smi.parse_amd_smi}
    checked = 0
    for name, expected in json.loads((corpus / "expected.json").read_text())["files"].items():
        parse = parsers.get(os.path.dirname(name))
        if parse is None or name.endswith(".txt"):
            continue
        text, checked = (corpus / name).read_text(), checked + 1
        if "processes" in expected:
            found = [{key: row[key] for key in expected["processes"][0]} for row in smi.parse_nvidia_processes(text)]
            assert found == expected["processes"], name
            continue
        for key, field in (COLUMNS | {"names": "name"}).items():
            assert [gpu[field] for gpu in parse(text)] == expected[key], (name, key)
        assert parse(text)[0]["driver"] == expected["driver"], name
    assert checked >= 16


def test_a_header_of_any_fields_is_no_gpu_and_power_falls_back():
    assert [gpu["power_w"] for gpu in smi.parse_nvidia_gpus("power.draw.instant [W]\n9.5 W\n")] == [9.5]


JSON = st.recursive(
    st.none() | st.integers() | st.text(max_size=8),
    lambda inner: (
        st.lists(inner) | st.dictionaries(st.sampled_from(["card0", "gpu", "gpu_data", "asic", "value"]), inner)
    ),
)


@given(st.text() | st.text(",[] 1.N/A\nuuidname") | JSON.map(json.dumps))
def test_parsers_give_numbers_or_unknown_for_any_text(text):
    for gpu in smi.parse_nvidia_gpus(text) + smi.parse_rocm_smi(text) + smi.parse_amd_smi(text):
        assert all(gpu[key] is None or type(gpu[key]) in (int, float) for key in COLUMNS)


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
    assert busy["state"] == "busy" and "9000 MiB" in busy["reason"]
    assert report["torch"].startswith("2.") and "cannot use the device" in report["warnings"][0]


@pytest.mark.parametrize(
    ("cards", "state", "kind", "said"),
    [
        ([], {"exit": 18, "says": "Failed to initialize NVML: Driver/library version mismatch"}, "broken", "Reboot"),
        ([], {"exit": 6, "says": "No devices were found"}, "absent", 'device = "cpu"'),
        ([{}], {"processes": [(0, 4_000_000)]}, "busy", "--allow-busy"),
    ],
)
def test_a_gpu_that_cannot_be_used_is_refused_with_no_cpu_fallback(user, gpus, cards, state, kind, said):
    gpus.show(*cards, **state)
    if kind != "absent":
        user.profile("local", device="auto")

    error = user.error("run", "gpu_benchmark", status=3)

    assert error["kind"] == kind and said in error["hint"]
    assert user.json("check", status=3)["state"] == kind and user.json("runs") == []


def test_a_hanging_nvidia_smi_is_given_up_on(gpus, monkeypatch):
    gpus.show(hang=600)
    monkeypatch.setenv("PATH", str(gpus.folder))
    monkeypatch.setattr(gpu_tools, "TOOL_TIMEOUT_S", 0.5)

    with pytest.raises(WorkerError, match="hangs"):
        gpu_tools.read_gpus()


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
    assert third["device"] == {"kind": "cuda", "name": "Test GPU"} and not any(run["disturbed"] for run in runs)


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
    assert set(log.split()[-1].split(",")) == set(gpus.uuids) and user.json("wait", single)["state"] == "succeeded"


@pytest.mark.slow
def test_a_queued_run_waits_out_a_foreign_job_that_took_the_gpu(user, gpus):
    first, second = (user.start_gated(gate=gate, script=ON_GPU) for gate in ("first", "gate"))
    gpus.show({}, processes=[(0, 4_000_000)])
    gpus.await_looks()
    user.open_gate("first")

    disturbed = user.json("wait", first)
    assert disturbed["disturbed"] and "Timings were disturbed" in user.read(disturbed["note"])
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


def test_a_script_that_ignores_its_gpu_is_not_stored_as_a_gpu_finding(user, gpus):
    user.write("job.py", "import sys, torch; torch.ones(3).sum(); sys.modules['cuda'] = sys.modules['jax'] = sys")

    run = user.json("run", "job.py")

    assert (run["device"]["kind"], run["advice"][0]["rule"]) == ("cpu", "ran_on_cpu")
    assert run["environment"]["torch"].startswith("2.")
    assert "ran on the CPU" in user.read(run["note"]) and "Test GPU" not in user.read("MEMORY.md")


@pytest.mark.parametrize(
    ("listed", "ours_on_gpu", "disturbed"),
    [([7], 1, False), ([7, 900], 3, True), ([900], 1, False), ([900, 901], 1, True), ([900], 0, True)],
)
def test_the_runs_own_process_is_no_stranger_even_under_another_pid(listed, ours_on_gpu, disturbed):
    assert bool(strangers([{"pid": pid} for pid in listed], {7, 8}, ours_on_gpu)) is disturbed


def test_a_lock_that_is_a_link_is_not_followed(tmp_path, monkeypatch):
    monkeypatch.setattr(locks, "GPU_LOCKS", str(tmp_path / "locks"))
    os.close(locks.Locks("cuda", "").take("GPU-a"))
    assert (tmp_path / "locks").stat().st_mode & 0o7777 == 0o1777
    (tmp_path / "locks/GPU-b").symlink_to(tmp_path / "target")

    with pytest.raises(WorkerError):
        locks.Locks("cuda", "").take("GPU-b")
    assert not (tmp_path / "target").exists()
