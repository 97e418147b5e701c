"""Each check passes on a healthy card, and changes on a planted fault."""

import pytest

from agent.results.health import run_checks
from agent.results.records import Observation
from agent.results.telemetry import read_telemetry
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
    assert len(checks) == 11
    assert all(bool(check.action) == (check.status in ("WARN", "FAIL")) for check in checks)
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
def test_a_fault_changes_only_its_own_checks(tmp_path, fault, expected):
    assert not_passed(tmp_path, **fault) == expected
