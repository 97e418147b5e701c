"""Part 1: the main job, and what the service says about a real card."""

import json
import select
import shutil
import statistics
import subprocess
import sys
import time

import pytest
from tester import settings, values

from agent.results.telemetry import read_telemetry
from support import CHECKOUT, eventually

H100, H100_AIMS = "NVIDIA H100 80GB HBM3", {"bf16_tflops": 780, "bandwidth_gb_s": 2900}
HELD_MIB = 2048
# Each sensor's name in nvidia-smi, and how far the two may differ. The driver's reserve is several hundred MiB.
SENSORS = {
    "memory_used_mib": ("memory.used", {"abs": 64}),
    "utilization_pct": ("utilization.gpu", {"abs": 10}),
    "power_w": ("power.draw", {"rel": 0.15}),
    "temperature_c": ("temperature.gpu", {"abs": 5}),
    "clock_mhz": ("clocks.sm", {"rel": 0.15}),
}


def smi(user, field):
    """A reading of each card, by its UUID."""
    query = "nvidia-smi", f"--query-gpu=uuid,{field}", "--format=csv,noheader,nounits"
    return dict(line.split(", ") for line in user.keep(f"smi-{field}.csv", *query).splitlines())


def start_load(user, name):
    """Detach a run that holds memory and works until its gate opens. Returns once it does."""
    gate = user.shared / name
    run = user.script("load.py", "--detach", arguments=(HELD_MIB if user.cuda else 16, gate))
    eventually(lambda: user.starts(name), seconds=min(user.patience_s(), 60))
    return run["id"]


def first_nvml_reading(user, uuid):
    """Telemetry falls back on nvidia-smi, which would agree with itself."""
    command = [sys.executable, "-IS", CHECKOUT / "agent/worker/devices/nvml.py", uuid]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        line = process.stdout.readline() if select.select([process.stdout], [], [], 10)[0] else b""
        process.kill()
    (user.raw / "nvml.json").write_bytes(line)
    assert line, "NVML gave no reading"
    return json.loads(line)[0]


def test_the_main_job_ends_in_a_note_and_in_memory(user, show):
    run = user.experiment("gpu_cuda_graph_deep")
    show(run=run["id"], **values(run))

    note = user.root / run["note"]
    assert not run["disturbed"], run["warnings"]
    assert run["remembered"] and ".png)" in note.read_text("utf-8")
    assert all(run["device"]["name"] in text for text in (user.read("MEMORY.md"), user.read(run["note"])))
    user.from_here_needs_a_gpu()
    assert run["size"] == "full" and not run["overrides"] and "out of memory" not in str(run["skipped"])
    assert values(run)["graph_speedup"] > 1 and values(run)["graph_decode_speedup"] > 1
    # Eager launches of tiny kernels are the known case, so this shows that the detector can fire.
    assert "graph_speedup" in [each["key"] for each in run["findings"] if each["host_bound"]]


def test_check_sees_the_machine(user, show):
    found = user.json("check")
    (user.raw / "check.json").write_text(json.dumps(found, indent=1))
    show(**{key: found[key] for key in ("state", "torch", "cuda", "nvcc", "warnings")})

    assert (found["state"], found["device"]) == ("free", user.device) and found["torch"]
    user.from_here_needs_a_gpu()
    names = smi(user, "name")
    assert found["gpus"] and all(gpu["name"] == names[gpu["uuid"]] for gpu in found["gpus"])
    user.keep("smi-idle.xml", "nvidia-smi", "-q", "-x")
    assert user.json("analyze", user.raw / "smi-idle.xml")["facts"]["gpu_count"] == len(names)


def test_telemetry_agrees_with_nvidia_smi(user, show):
    run_id, theirs = start_load(user, "telemetry"), []
    time.sleep(3)  # The sensors settle.
    for _ in range(6 * user.cuda):
        theirs.append({key: smi(user, field) for key, (field, _) in SENSORS.items()})
        time.sleep(0.7)
    if user.cuda:
        user.keep("smi-loaded.xml", "nvidia-smi", "-q", "-x")
    user.open_gate("telemetry")
    run = user.json("wait", run_id)

    (node,) = read_telemetry(user.root / run["dir"])
    assert node.peak("cpu_cores") > 0
    user.from_here_needs_a_gpu()
    (gpu,), (uuid,) = node.gpus, run["environment"]["gpu_uuids"]
    apart = []
    for key, (_, within) in SENSORS.items():
        if readings := [float(each[key][uuid]) for each in theirs if not each[key][uuid].startswith("[")]:
            ours, reference = statistics.median(gpu.values(key)[-7:] or [-1]), statistics.median(readings)
            show({key: f"{ours:g} against {reference:g}"})
            apart += [key] * (ours != pytest.approx(reference, **within))
    assert not apart and gpu.peak("memory_used_mib") > HELD_MIB and gpu.peak("utilization_pct") > 80
    assert first_nvml_reading(user, uuid)["memory_used_mib"] is not None
    assert not run["disturbed"], run["warnings"]


def test_a_script_that_forgets_its_gpu_is_a_cpu_run(user):
    run = user.script("forgetful.py")

    assert run["device"]["kind"] == "cpu" and run["remembered"]
    user.from_here_needs_a_gpu()
    assert [tip["rule"] for tip in run["advice"]] == ["ran_on_cpu"]
    assert "ran on the CPU" in user.read(run["note"])


def test_running_out_of_memory_is_named(user):
    run = user.script("too_large.py", status=1)

    assert run["state"] == "failed" and not run["remembered"] and "allocate" in user.log(run)
    user.from_here_needs_a_gpu()
    assert run["advice"][0]["rule"] == "cuda_out_of_memory"


def test_cancel_frees_the_card(user, show):
    run_id = start_load(user, "never")
    held = smi(user, "memory.used") if user.cuda else {}

    user.json("cancel", run_id)

    run = user.json("status", run_id)
    assert run["state"] == "cancelled"
    user.from_here_needs_a_gpu()
    (uuid,) = run["environment"]["gpu_uuids"]
    show(held_mib=held[uuid])
    eventually(lambda: float(smi(user, "memory.used")[uuid]) < float(held[uuid]) - HELD_MIB, seconds=10)
    assert user.json("check")["state"] == "free"


def test_a_cuda_source_is_built_and_its_kernel_runs(user, show):
    if not user.cuda and not shutil.which("nvcc"):
        pytest.skip("there is no nvcc")

    run = user.script("squares.cu", "--metric", r"right=right: (\d+)", status=None)

    assert "built" in user.log(run).split(), user.log(run)
    user.from_here_needs_a_gpu()
    show(**values(run))
    assert run["state"] == "succeeded" and values(run)["right"] == 2**20
    assert run["device"]["kind"] == "cuda"


def test_the_fused_kernel_is_right_and_faster(user, show):
    run = user.experiment("gpu_kernel_tuning", *settings(f"widths={4096 if user.cuda else 128} lengths=128"))
    show(**values(run))

    user.from_here_needs_a_gpu()
    assert [skip for skip in run["skipped"] if skip["name"] == "extension"] == []
    assert any("extension" in gate["name"] for gate in run["gates"]) and values(run)["extension_speedup"] > 1


@pytest.fixture(scope="module")
def benchmark(user):
    cut = "sizes=4096,8192 buffer_mib=1024" if user.cuda else "sizes=128 buffer_mib=1"
    return cut, user.experiment("gpu_benchmark", *settings(cut))


def test_the_benchmark_tells_peak_from_sustained(user, show, benchmark):
    cut, run = benchmark
    found = values(run)
    show(cut=cut, **found)

    assert found["peak_tflops"] >= found["fp32_tflops"] > 0 and found["bandwidth_gb_s"] > 0
    user.from_here_needs_a_gpu()
    assert 0.5 < found["sustained_tflops"] / found["peak_tflops"] < 1.05


def test_an_h100_reaches_its_aims(benchmark):
    _, run = benchmark
    if run["device"]["name"] != H100:
        pytest.skip(f"the aims are those of an {H100}")

    assert {key: values(run)[key] for key, aim in H100_AIMS.items() if values(run)[key] < aim} == {}


def test_the_timer_is_within_3_percent_of_do_bench(user, show):
    user.from_here_needs_a_gpu()
    user.write("timer/timer.py", (CHECKOUT / "benchmarks/timer.py").read_bytes())

    ratios = values(user.experiment("timer/timer.py"))

    show(**ratios)
    assert {key: ratio for key, ratio in ratios.items() if abs(ratio - 1) > 0.03} == {}


def test_validate_finds_no_fault(user, show):
    run = user.json("validate", "--minutes", 0.5 if user.cuda else 0.2, status=None)
    assert "error" not in run, run["error"]
    show(verdict=run["verdict"], **{check["name"]: check["status"] for check in run["checks"]})

    assert run["state"] == "succeeded" and [check for check in run["checks"] if check["status"] == "FAIL"] == []
    for name in ("preflight", "gemm_result", "soak"):
        assert {check["status"] for check in run["checks"] if check["name"].endswith(name)} == {"PASS"}, name
