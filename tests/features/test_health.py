"""Each check passes on a healthy card, and changes on a planted fault."""

import json
import shutil

import pytest

from agent.results.health import run_checks
from agent.results.records import Observation
from agent.results.telemetry import read_telemetry
from support import CHECKOUT
from support.telemetry import BEGAN_AT, write_telemetry

HEALTHY = {
    "plan": {"cards": 1},
    "gemm": {
        "began_at": BEGAN_AT,
        "ended_at": BEGAN_AT + 90,
        "rates": [(at, 250) for at in range(90)],
        "right": True,
        "half": True,
    },
    "bandwidth": {"rates": [(16, 5000), (256, 1700), (1024, 1750), (4096, 1760)], "right": True},
    "integrity": {"covered_bytes": 9e9, "free_bytes": 1e10, "wrong_words": 0, "first": None},
    "soak": {"cycles": 9, "products": 99, "wrong": 0, "not_finite": 0, "seconds": 20, "grown_bytes": 0, "over": True},
}
SLOWING = {"gemm": {"rates": [(at, 250 if at < 40 else 210) for at in range(90)]}}


def not_passed(folder, sensor=lambda at: {}, seconds=120, name="NVIDIA A100-SXM4-80GB", disturbed=False, **changes):
    write_telemetry(folder, seconds, gpus=[sensor])
    facts = {part: HEALTHY.get(part, {}) | own for part, own in (HEALTHY | changes).items() if own is not None}
    seen = [Observation(part=part, card=0, at=BEGAN_AT + 113, device=name, facts=own) for part, own in facts.items()]
    checks = run_checks(seen, next(iter(read_telemetry(folder)), None), is_gpu=True, disturbed=disturbed)
    assert len(checks) == 11 and all(bool(check.action) == (check.status in ("WARN", "FAIL")) for check in checks)
    return " ".join(f"{check.name}={check.status}" for check in checks if check.status != "PASS")


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ({}, ""),
        ({"gemm": {"rates": [(at, 100 if at == 80 else 250) for at in range(90)]}}, ""),
        (SLOWING, "throttling=WARN"),
        (SLOWING | {"sensor": lambda at: {"throttle": 0x80 * (at > 40)}}, "throttling=FAIL"),
        ({"sensor": lambda at: {"throttle": 0x20}}, "throttling=WARN temperature=WARN"),
        ({"gemm": {"ended_at": BEGAN_AT + 15}}, "throttling=UNKNOWN power=UNKNOWN temperature=UNKNOWN"),
        ({"gemm": {"rates": [(at, 60) for at in range(90)]}}, "throttling=WARN"),
        ({"sensor": lambda at: {"throttle": 0x88 * (at > 100)}}, "throttling=WARN"),
        ({"sensor": lambda at: {"temperature_c": 60 + (at > 75)}}, ""),
        ({"bandwidth": {"right": False}}, "bandwidth=FAIL"),
        ({"soak": None, "crash": {"source": "gpu_soak", "problem": "CUDA out of memory"}}, "soak=UNKNOWN leak=UNKNOWN"),
        ({"gemm": {"right": False}}, "gemm_result=FAIL"),
        ({"sensor": lambda at: {"power_w": 200 if at % 10 == 0 else 290}}, "power=WARN"),
        ({"sensor": lambda at: {"power_w": 100 if at < 10 else 290}}, ""),
        ({"sensor": lambda at: {"power_w": 340}}, "power=WARN"),
        ({"sensor": lambda at: {"power_w": 200}}, "power=WARN"),
        ({"sensor": lambda at: {"power_w": None}}, "power=UNKNOWN"),
        ({"sensor": lambda at: {"temperature_c": 50 + at // 10}}, "temperature=WARN"),
        ({"sensor": lambda at: {"temperature_c": 86}}, "temperature=WARN"),
        ({"sensor": lambda at: {"temperature_c": 86, "slowdown_c": 95}}, ""),
        ({"sensor": lambda at: {"slowdown_c": None}}, "temperature=UNKNOWN"),
        ({"sensor": lambda at: {"slowdown_c": None, "throttle": 0x20}}, "throttling=WARN temperature=WARN"),
        ({"bandwidth": {"rates": [(16, 5000), (1024, 1400)]}}, "bandwidth=WARN"),
        ({"bandwidth": {"rates": [(16, 5000), (1024, 1000)]}}, "bandwidth=FAIL"),
        ({"bandwidth": {"rates": [(16, 1800), (64, 1800)]}}, "bandwidth=UNKNOWN"),
        ({"bandwidth": {"rates": [(1024, 2200)]}}, "bandwidth=UNKNOWN"),
        ({"name": "NVIDIA A16", "bandwidth": {"rates": [(1024, 164)]}, "sensor": lambda at: {"pcie_width": 4}}, ""),
        ({"name": "NVIDIA H200", "bandwidth": {"rates": [(1024, 350)]}}, "throttling=WARN bandwidth=FAIL"),
        ({"name": "NVIDIA H100"}, "bandwidth=UNKNOWN"),
        ({"name": "NVIDIA A100-SXM4-80GB MIG 1g.10gb"}, "bandwidth=UNKNOWN"),
        ({"integrity": {"wrong_words": 1, "first": {"offset": 8, "xor": "0x4"}}}, "memory_integrity=FAIL"),
        ({"integrity": {"covered_bytes": 7e9}}, "memory_integrity=UNKNOWN"),
        ({"sensor": lambda at: {"ecc_uncorrected": int(at > 100)}}, "ecc=FAIL"),
        ({"sensor": lambda at: {"ecc_corrected": int(at > 100)}}, "ecc=WARN"),
        ({"sensor": lambda at: {"ecc": False}}, "ecc=SKIP"),
        ({"seconds": 100}, "ecc=UNKNOWN"),
        ({"sensor": lambda at: {"remap_pending": True}}, "preflight=WARN"),
        ({"sensor": lambda at: {"remap_failed": True}}, "preflight=FAIL"),
        ({"sensor": lambda at: {"pcie_width": 8}}, "pcie=WARN"),
        ({"soak": {"not_finite": 1}}, "soak=FAIL"),
        ({"soak": {"grown_bytes": 11e6}}, "leak=WARN"),
        ({"soak": {"over": False}}, "soak=UNKNOWN leak=UNKNOWN"),
        ({"soak": None, "crash": {"source": "gpu_soak", "problem": "CUDA error"}}, "soak=FAIL leak=UNKNOWN"),
        ({"integrity": None}, "memory_integrity=UNKNOWN"),
        ({"seconds": 0}, "pcie=UNKNOWN power=UNKNOWN temperature=UNKNOWN ecc=UNKNOWN"),
        ({"disturbed": True}, "throttling=UNKNOWN power=UNKNOWN bandwidth=UNKNOWN"),
    ],
)
def test_checks(tmp_path, fault, expected):
    assert not_passed(tmp_path, **fault) == expected


def statuses(run):
    return {check["name"]: check["status"] for check in run["checks"]}


@pytest.mark.slow
def test_a_cpu_is_validated_and_what_it_cannot_show_is_no_pass(user):
    run = user.json("validate", "--minutes", 0.05, "--lang", "zh")

    assert run["verdict"] == "UNKNOWN" and statuses(run) == {
        **dict.fromkeys(("preflight", "gemm_result", "soak", "leak"), "PASS"),
        **dict.fromkeys(("throttling", "bandwidth", "memory_integrity"), "UNKNOWN"),
        **dict.fromkeys(("pcie", "power", "temperature", "ecc"), "SKIP"),
    }
    assert json.loads(user.read(f"{run['dir']}/validation.json"))["checks"] == run["checks"]
    assert "总评：UNKNOWN" in user.read(run["note"]) and user.read(run["note"]).count(".png)") == 4
    assert "**UNKNOWN**" in user.read("MEMORY.md")


def test_a_duration_out_of_range_is_refused(user):
    assert "--minutes must be" in user.error("validate", "--minutes", 5000)["message"]


SLOWER = "fast, gemm = gemm, lambda: [fast() for _ in range(1 + 9 * (time.time() > began_at + 8))]"
# The part, a statement, what is put before it, and the check that must change.
PLANTED = {
    "a flipped bit": ("memory_integrity", "    faults = []", "pieces[0][5] ^= 1 << 40", "memory_integrity=FAIL"),
    "a wrong address": ("memory_integrity", "    faults = []", "pieces[0].copy_(pieces[1])", "memory_integrity=FAIL"),
    "a wrong copy": ("bandwidth_sweep", "    if not lab.gate", "target[0, 0] = 2", "bandwidth=FAIL"),
    "a slowdown": ("sustained_gemm", "        for at_s,", SLOWER, "throttling=WARN"),
    "a leak": (
        "soak",
        "        held[1:] =",
        "tokens.kept = getattr(tokens, 'kept', 0), torch.ones(2**23)",
        "leak=WARN",
    ),
    "a NaN": ("soak", "        tallies = torch", "self.inputs[0, -1, 0] = torch.nan", "soak=FAIL"),
    "a finite wrong product": ("soak", "        tallies = torch", "self.inputs[0, -1, 0] += 1", "soak=FAIL"),
}


@pytest.mark.slow
@pytest.mark.parametrize("fault", PLANTED)
def test_a_planted_fault_reaches_the_verdict(user, fault):
    name, right, wrong, expected = PLANTED[fault]
    source = (CHECKOUT / f"experiments/validation/gpu_{name}.py").read_text()
    assert source.count(right) == 1
    user.write("faulty.py", source.replace(right, f"{right[: -len(right.lstrip())]}{wrong}\n{right}").encode())
    (check, status), short = expected.split("="), ["--set", "minutes=0.001"] * (name == "soak")

    run = user.json("run", "faulty.py", *short, status=int(status == "FAIL"))

    assert statuses(run)[check] == status == run["verdict"] and not run["advice"]
    assert fault != "a flipped bit" or "byte 40, XOR 0x10000000000" in user.read(run["note"])


@pytest.mark.slow
def test_each_gpu_has_its_own_checks_and_a_crash_or_hang_fails_only_its_own(user):
    folder = shutil.copytree(CHECKOUT / "experiments/validation", user.root / "copy")
    two = "import gpuexp.cards\ngpuexp.cards.selections = lambda lab: [{'CARD': '0'}, {'CARD': '1'}]\n"
    for name, right, wrong in (
        ("validate", "from gpuexp.cards", f"{two}from gpuexp.cards"),
        ("validate", 'sweep.py", SPARE_S', 'sweep.py", 45'),
        ("bandwidth_sweep", "CPU_MIB = 1024", "CPU_MIB = __import__('time').sleep(600 * int(os.environ['CARD']))"),
        ("soak", "ROWS, REPEATS = 40, 8", "ROWS, REPEATS = 40, 8 // int(os.environ['CARD'])"),
    ):
        text = (path := folder / f"gpu_{name}.py").read_text()
        path.write_text(text.replace(right, wrong).replace("annotations\n", "annotations\nimport os\n"))

    run = user.json("run", "copy/gpu_validate.py", "--set", "minutes=0.02", status=1)

    failed = {check["name"]: check["evidence"] for check in run["checks"] if check["status"] == "FAIL"}
    assert "ZeroDivisionError" in failed.pop("gpu0_soak") and "had not ended" in failed.pop("gpu1_bandwidth")
    assert not failed and statuses(run)["gpu1_soak"] == "PASS" and len(run["checks"]) == 22
