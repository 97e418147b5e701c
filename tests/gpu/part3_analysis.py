"""Part 3: what the service concludes from a GPU: profiles, comparisons, memory plans, and what bounds a timing."""

import json
import os

import pytest
from host_bound import BY_NATURE
from tester import values

from agent.workflows.plan import EXTRA_POINTS_FROM_BYTES, MARGIN
from support import CHECKOUT

PEAKS = json.loads((CHECKOUT / "agent/workflows/peaks.json").read_bytes())["experiments"]
WORKSPACE_BYTES = 2**28  # The plan counts tensors, and not the workspace that cuBLAS takes for each stream.
# Timed eagerly on a fast card, the first three would measure Python. None resets torch's count of the peak.
PLANNED = {
    "gpu_prefix_caching": {"time_saving_pct": 0},
    "gpu_inference_sim": {"batching_ratio": 1},
    "gpu_model_distillation": {"student_speedup": 1},
    "gpu_moe_sim": {},
}


def facts(user, run, pattern):
    (path,) = (user.root / run["dir"]).glob(f"files/profile/{pattern}")
    return user.json("analyze", path)["facts"]


def test_torchs_profiler_sees_kernels(user, show):
    run = user.script("train.py", "--profile=torch")

    found = facts(user, run, "trace.json")
    show(kernels=found["kernel_count"], advice=[tip["rule"] for tip in run["advice"]])
    assert "flame.png" in user.read(run["note"]) and not run["remembered"]
    user.from_here_needs_a_gpu()
    assert found["kernel_count"] > 0 and 0 < found["gpu_busy_share"] <= 1


def test_the_value_profiler_finds_added_zeros(user):
    run = user.script("train.py", "--profile=values")

    assert any(tip["rule"] == "all_zero" and "train.py" in tip["place"] for tip in run["advice"]), run["advice"]
    assert run["device"]["kind"] == user.device


@pytest.mark.parametrize(
    ("tool", "pattern", "key"),
    [("nsys", "*.sqlite", "top_kernel"), ("ncu", "*-raw.csv", "kernel_names")],
    ids=("nsys", "ncu"),
)
def test_nsight_sees_kernels(user, show, tool, pattern, key):
    run = user.script("products.py", f"--profile={tool}", arguments=[4], status=None)

    for tip in run["advice"]:
        if tip["rule"] == "profiler_refused" and "saw none" not in tip["action"]:
            pytest.skip(tip["action"])
    user.from_here_needs_a_gpu()
    assert run["state"] == "succeeded", user.log(run)
    found = facts(user, run, pattern)[key]
    show({key: str(found)[:200]})
    assert found and "## Profile" in user.read(run["note"])


def marked_line(user, script, mark):
    lines = user.read(f"scripts/{script}").splitlines()
    return f"{script}:{next(number for number, line in enumerate(lines, 1) if line.endswith(f' {mark}'))}"


def sampled(user, script):
    run = user.script(script, "--profile=stalls", status=None)
    for tip in run["advice"]:
        if tip["rule"] == "profiler_refused" and "saw no kernel" not in tip["action"]:
            pytest.skip(tip["action"])
    user.from_here_needs_a_gpu()
    assert run["state"] == "succeeded", user.log(run)
    return run, user.json("analyze", f"{run['dir']}/files/profile/stalls.json")


def test_stalls_of_a_cuda_file_are_traced_to_the_planted_line(user, show):
    run, found = sampled(user, "conflicts.cu")

    tip = run["advice"][0]
    plain = values(user.script("conflicts.cu", "--metric=gain=gain: (\\S+)"))
    show(rule=tip["rule"], estimated=tip["max_speedup"], measured=plain["gain"], remarks=found["remarks"])
    assert tip["rule"] == "bank_conflicts"
    assert "column_sum" in tip["place"]
    assert tip["place"].endswith(marked_line(user, "conflicts.cu", "bank_conflicts"))
    assert "// bank_conflicts" in user.read(run["note"])


def test_stalls_of_triton_and_compiled_kernels_have_their_source(user, show):
    run, found = sampled(user, "strided.py")

    launches = dict(zip(found["facts"]["kernel_names"], found["facts"]["launches"], strict=True))
    show(launches=launches, places=[tip["place"] for tip in run["advice"]], remarks=found["remarks"])
    place = next(tip["place"] for tip in run["advice"] if tip["rule"] == "uncoalesced_access")
    assert place.endswith(marked_line(user, "strided.py", "uncoalesced_access"))
    assert launches["column_sums"] == 16  # Launches 1, 4 and 16 of its 20 were measured.
    compiled = [file for file in found["sources"] if file["kernel"].startswith("triton_")]
    assert any("tl.load" in line["text"] for file in compiled for line in file["lines"])
    if "call-stack-type" in user.keep("ncu-help.txt", "ncu", "--help"):
        assert place.partition(" → ")[0].endswith(marked_line(user, "strided.py", "launch"))


def test_the_access_profiler_finds_a_strided_load(user):
    run = user.script("strided.py", "--profile=accesses", arguments=[256])

    (tip,) = run["advice"]
    assert tip["rule"] == "uncoalesced_access"
    assert tip["place"].endswith(marked_line(user, "strided.py", "uncoalesced_access"))


@pytest.mark.parametrize(("products", "verdict"), [(200, "same"), (50, "better")])
def test_compare_finds_what_was_put_there(user, show, products, verdict):
    sides = (f"scripts/products.py {user.device} {count}" for count in (200, products))
    margin_pct = 10 if user.cuda else 100  # A CPU is shared with other work.

    result = user.json("compare", *sides, "--finding=products_ms", "--margin", margin_pct, status=None)

    assert "error" not in result, result["error"]
    (finding,) = result["findings"]
    show(ratio=finding["ratio"], expected=products / 200, verdict=finding["verdict"])
    assert finding["verdict"] == verdict
    user.from_here_needs_a_gpu()
    assert finding["ratio"] == pytest.approx(products / 200, rel=0.2)


@pytest.fixture(scope="module", params=PLANNED)
def planned(user, request):
    """A run at its default sizes, the plan that was made for it, and the most that torch allocated and reserved."""
    if request.param != next(iter(PLANNED)):
        user.from_here_needs_a_gpu()
    plan, peak = user.json("run", request.param, "--dry-run")["memory"], user.raw / f"peak-{request.param}.txt"
    path = os.pathsep.join(filter(None, (f"{user.root}/scripts/peak", os.environ.get("PYTHONPATH"))))
    shorter = ("--set=repeats=2", "--set=temperatures=1,2") if request.param == "gpu_model_distillation" else ()
    run = user.experiment(request.param, f"--env=PYTHONPATH={path}", f"--env=PEAK_FILE={peak}", *shorter)
    return request.param, run, plan, max(tuple(map(int, line.split())) for line in peak.read_text().splitlines())


def test_memory_peaks_as_planned(user, show, planned):
    name, _, plan, (real_bytes, reserved_bytes) = planned
    user.from_here_needs_a_gpu()
    counted = plan["peak_bytes"]
    if plan["device_bytes"] >= EXTRA_POINTS_FROM_BYTES:
        counted = PEAKS[name].get("with_extra_points_bytes", counted)
    show(planned_mib=counted // 2**20, real_mib=real_bytes // 2**20, verdict=plan["verdict"])
    show(reserved_mib=reserved_bytes // 2**20)

    assert plan["fits"] and counted / 2 < real_bytes < counted * MARGIN + WORKSPACE_BYTES


def test_headlines_time_the_gpu(user, show, planned):
    name, run, _, _ = planned
    show(**values(run))

    assert {each["key"] for each in run["findings"] if each.get("host_bound")} <= BY_NATURE.get(name, set())
    assert [key for key, least in PLANNED[name].items() if values(run)[key] <= least] == []
