"""Turns a validation's records and telemetry into checks and a verdict. What was not measured never passes."""

import math
import re
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from agent.core.files import write_atomically
from agent.core.messages import Message, joined, message
from agent.core.run import Check, CheckStatus, Run
from agent.results.records import Observation
from agent.results.telemetry import THERMAL_BITS, Node, Part
from gpuexp.datasheet import datasheet
from gpuexp.units import quantity

WORST_FIRST: tuple[CheckStatus, ...] = ("FAIL", "UNKNOWN", "WARN", "PASS")
CheckResult = tuple[CheckStatus, Message]  # With the evidence.
SHORTEST_LOAD_S, SETTLING_S, SLOPE_S, MIN_READINGS = 59, 10, 30, 20
# An A16's four GPUs share the board's sixteen lanes, and clouds often give these others eight.
NARROW_BY_DESIGN = {"NVIDIA A16": 4, "Tesla T4": 8, "NVIDIA A10G": 8, "NVIDIA L4": 8}
LEAST_SHARE_OF_PEAK = 0.3  # Well under what a healthy card holds, even one that is bound by its power limit.


def run_checks(observations: list[Observation], node: Node | None, is_gpu: bool, disturbed: bool) -> list[Check]:
    """Return every check for every GPU, or only its own checks for a test that ran alone."""
    planned = next((one.facts.get("cards") for one in observations if one.part == "plan"), None)
    count, checks = min(planned, 64) if isinstance(planned, int) else 1, []
    for index in range(count):
        own = [one for one in observations if one.card == index]
        card = Card(
            name=next((one.device for one in reversed(own) if one.device), ""),
            is_gpu=is_gpu,
            disturbed=disturbed,
            seen={one.part: one.facts for one in own if one.part != "crash"},
            crashes={str(one.facts.get("source")): str(one.facts.get("problem")) for one in own if one.part == "crash"},
            sensors=node.gpus[index] if node and index < len(node.gpus) else Part(),
            began_at=node.began_at if node else 0,
            last_at=max((one.at for one in own), default=math.inf),
        )
        for check, part in CHECKS.items():
            if planned or part in card.seen:
                status, evidence = _judge(check, card)
                name = f"gpu{index}_{check.__name__}" if count > 1 else check.__name__
                result = Check(name=name, status=status, evidence=evidence.en, evidence_zh=evidence.zh)
                if status in ("WARN", "FAIL"):
                    action = message(f"health.fix_{check.__name__}")
                    result.action, result.action_zh = action.en, action.zh
                checks.append(result)
    return checks


def record_verdict(run: Run, folder: Path) -> None:
    """Set the run's verdict from its checks, and write `validation.json`."""
    statuses = {check.status for check in run.checks}
    run.verdict = next((status for status in WORST_FIRST if status in statuses), "UNKNOWN")
    # Here a failed gate is the hardware's fault, and its check says what to do.
    run.advice = [advice for advice in run.advice if advice.rule != "gate_failed"]
    fields = {"format", "id", "host", "device", "verdict", "checks", "findings", "usage", "environment", "started_at"}
    write_atomically(folder / "validation.json", run.model_dump_json(include=fields, indent=1) + "\n")


@dataclass
class Card:
    name: str
    is_gpu: bool  # CUDA or ROCm, which have sensors.
    disturbed: bool
    seen: dict[str, dict[str, Any]]  # Each part's last observation.
    crashes: dict[str, str]
    sensors: Part  # Empty if there is no telemetry.
    began_at: float  # When the telemetry began.
    last_at: float

    @property
    def is_slice(self) -> bool:
        return bool(self.sensors.about.get("mig"))

    @property
    def load(self) -> tuple[float, float]:
        """The sustained product's start and end, in the telemetry's seconds."""
        return self.seen["gemm"]["began_at"] - self.began_at, self.seen["gemm"]["ended_at"] - self.began_at


def _result(status: CheckStatus, *evidence: Message) -> CheckResult:
    return status, joined(list(evidence), " ", "")


def preflight(card: Card) -> CheckResult:
    has_run = bool(card.seen.keys() - {"plan"})
    if card.crashes and not has_run:
        return _crashed(card, next(iter(card.crashes)))
    if card.sensors.fact("remap_failed"):
        return "FAIL", message("health.remap_failed")
    if card.sensors.fact("remap_pending"):
        return "WARN", message("health.remap_pending")
    return ("PASS", message("health.kernels_run")) if has_run else ("UNKNOWN", message("health.not_run"))


def pcie(card: Card) -> CheckResult:
    most, widths = card.sensors.fact("pcie_max_width"), card.sensors.history("pcie_width")
    if not (most and widths):
        return "UNKNOWN", message("health.no_sensor")
    width = max(width for _, width in widths)  # An idle link may narrow to save power.
    status: CheckStatus = "PASS" if width >= NARROW_BY_DESIGN.get(card.name, most) else "WARN"
    return status, message("health.link_width", width=width, most=most)


def gemm_result(card: Card) -> CheckResult:
    if card.seen["gemm"]["right"]:
        return "PASS", message("health.product_right")
    return "FAIL", message("health.product_wrong")


def throttling(card: Card) -> CheckResult:
    rates, (start_s, end_s) = card.seen["gemm"]["rates"], card.load
    early = [rate for second, rate in rates if 2 <= second <= 7]
    late = [rate for second, rate in rates if second >= max(2 * (end_s - start_s) / 3, 8)]
    too_short = message("health.short_load", seconds=end_s - start_s)
    if card.disturbed:
        return "UNKNOWN", message("health.disturbed")
    if not (early and late):
        return "UNKNOWN", too_short
    before, after = statistics.median(early), statistics.median(late)
    evidence = [message("health.rate_change", before=before, after=after, change=after / before - 1)]
    reasons = card.sensors.throttle_reasons()  # During any test: the soak may last for days.
    if reasons:
        evidence.append(message("health.driver_reports", reasons=joined(reasons, ", ", "、")))
    if after < 0.85 * before:
        return _result("FAIL" if card.sensors.throttle_reasons(start_s, end_s) else "WARN", *evidence)
    rated = datasheet(card.name) if card.seen["gemm"]["half"] and not card.is_slice else None
    if rated and (share := after / rated.half_tflops) < LEAST_SHARE_OF_PEAK:
        return _result("WARN", *evidence, message("health.share_of_peak", share=share))
    if reasons:  # A card that is throttled from the start shows no drop.
        return _result("WARN", *evidence)
    if end_s - start_s < SHORTEST_LOAD_S:
        return _result("UNKNOWN", *evidence, too_short)
    return _result("PASS", *evidence)


def power(card: Card) -> CheckResult:
    if card.is_slice:
        return "UNKNOWN", message("health.slice_power")
    start_s, end_s = card.load
    if card.disturbed:
        return "UNKNOWN", message("health.disturbed")
    if len(watts := card.sensors.values("power_w", start_s + SETTLING_S, end_s)) < MIN_READINGS:
        return "UNKNOWN", message("health.no_sensor")
    median, limit, peak = statistics.median(watts), card.sensors.fact("power_limit_w"), max(watts)
    steady = sum(abs(each - median) <= 0.1 * median for each in watts) / len(watts)
    evidence = [message("health.power_readings", steady=steady, median=median, peak=peak)]
    if not limit:
        return _result("WARN" if steady < 0.95 else "UNKNOWN", *evidence, message("health.power_limit_unknown"))
    evidence.append(message("health.power_limit", limit=limit))
    if peak < 0.75 * limit:
        return _result("WARN", *evidence, message("health.light_load"))
    return _result("PASS" if steady >= 0.95 and median <= 1.1 * limit else "WARN", *evidence)


def temperature(card: Card) -> CheckResult:
    start_s, end_s = card.load
    last = list(card.sensors.rows("temperature_c", max(end_s - SLOPE_S, start_s), end_s))
    if len(last) < MIN_READINGS:
        return "UNKNOWN", message("health.no_sensor")
    times, _, degrees = zip(*last, strict=True)
    slope = 60 * statistics.linear_regression(times, degrees).slope
    peak, limit = card.sensors.peak("temperature_c") or 0, card.sensors.fact("slowdown_c")
    readings = message("health.temperatures", peak=peak, slope=slope)
    threshold = message("health.slowdown_at", limit=limit) if limit else message("health.slowdown_unknown")
    if seconds := card.sensors.throttled_s(THERMAL_BITS):
        return _result("WARN", readings, threshold, message("health.heat_throttled", seconds=seconds))
    is_rising = slope > 2 and degrees[-1] - degrees[0] >= 2  # Readings are whole degrees, so one step is not a trend.
    if is_rising or (limit and peak >= limit - 5):
        return _result("WARN", readings, threshold)
    return _result("PASS" if limit else "UNKNOWN", readings, threshold)


def bandwidth(card: Card) -> CheckResult:
    if not card.seen["bandwidth"]["right"]:
        return "FAIL", message("health.copy_wrong")
    if card.disturbed:
        return "UNKNOWN", message("health.disturbed")
    rates = card.seen["bandwidth"]["rates"]
    large = [rate for mib, rate in rates if mib >= 1024] or [rate for mib, rate in rates if mib >= 256]
    if not large:
        return "UNKNOWN", message("health.only_cache")
    rate, rated = statistics.median(large), datasheet(card.name)
    if rated is None or card.is_slice:
        return "UNKNOWN", message("health.no_datasheet", rate=rate, name=card.name)
    share = rate / rated.bandwidth_gb_s
    evidence = message("health.bandwidth_share", rate=rate, share=share, peak=rated.bandwidth_gb_s)
    if share > 1.05:
        return "UNKNOWN", evidence
    if share >= 0.7:
        return "PASS", evidence
    return "WARN" if share >= 0.5 else "FAIL", evidence


def memory_integrity(card: Card) -> CheckResult:
    seen = card.seen["integrity"]
    if count := seen["wrong_words"]:
        first = seen["first"]
        return "FAIL", message("health.wrong_words", count=count, offset=first["offset"], bits=first["xor"])
    share = seen["covered_bytes"] / seen["free_bytes"]
    evidence = message("health.memory_right", size=quantity(seen["covered_bytes"], "bytes"), share=share)
    return ("PASS", evidence) if share >= 0.75 else _result("UNKNOWN", evidence, message("health.too_little_covered"))


def ecc(card: Card) -> CheckResult:
    if card.sensors.fact("ecc") is False:
        return "SKIP", message("health.ecc_off")
    if not (card.sensors.history("ecc_uncorrected") and card.sensors.history("ecc_corrected")):
        return "UNKNOWN", message("health.no_sensor")
    old = card.sensors.history("ecc_uncorrected")[0][1]
    uncorrected = card.sensors.fact("ecc_uncorrected") - old
    corrected = card.sensors.fact("ecc_corrected") - card.sensors.history("ecc_corrected")[0][1]
    evidence = message("health.ecc_counts", uncorrected=uncorrected, corrected=corrected, old=old)
    if uncorrected or corrected or old:
        return "FAIL" if uncorrected > 0 else "WARN", evidence
    sampled_to_the_end = card.sensors.values("memory_used_mib", card.last_at - card.began_at - 2)
    return ("PASS", evidence) if sampled_to_the_end else ("UNKNOWN", message("health.no_sensor"))


def soak(card: Card) -> CheckResult:
    seen = card.seen["soak"]
    evidence = message("health.soak_counts", **seen)
    if seen["wrong"] or seen["not_finite"]:
        return "FAIL", evidence
    return ("PASS", evidence) if seen["over"] else _result("UNKNOWN", evidence, message("health.cut_short"))


def leak(card: Card) -> CheckResult:
    seen = card.seen["soak"]
    evidence = message("health.memory_growth", size=quantity(seen["grown_bytes"], "bytes"), cycles=seen["cycles"])
    if seen["grown_bytes"] > 10e6:
        return "WARN", evidence
    return "PASS" if seen["over"] and seen["cycles"] >= 3 else "UNKNOWN", evidence


# Each check with the part that it needs.
CHECKS: dict[Callable[[Card], CheckResult], str | None] = {
    preflight: None,
    pcie: None,
    gemm_result: "gemm",
    throttling: "gemm",
    power: "gemm",
    temperature: "gemm",
    bandwidth: "bandwidth",
    memory_integrity: "integrity",
    ecc: None,
    soak: "soak",
    leak: "soak",
}
# The check that reports each test's crash.
_TESTS: dict[Callable[[Card], CheckResult], str] = {
    gemm_result: "gpu_sustained_gemm",
    bandwidth: "gpu_bandwidth_sweep",
    memory_integrity: "gpu_memory_integrity",
    soak: "gpu_soak",
}
_NEED_SENSORS = (pcie, power, temperature, ecc)
# Neither another process's memory nor a gap in torch is the hardware's fault.
_NOT_THE_HARDWARE = "(?i)out of memory|NotImplementedError|not (currently )?(implemented|supported)"


def _crashed(card: Card, source: str) -> CheckResult:
    problem = card.crashes[source]
    status: CheckStatus = "UNKNOWN" if re.search(_NOT_THE_HARDWARE, problem) else "FAIL"
    return status, message("health.crashed", source=source, problem=problem)


def _judge(check: Callable[[Card], CheckResult], card: Card) -> CheckResult:
    if check in _NEED_SENSORS and not card.is_gpu:
        return "SKIP", message("health.not_a_gpu")
    if _TESTS.get(check) in card.crashes:
        return _crashed(card, _TESTS[check])
    try:
        return check(card)
    except (LookupError, TypeError, ValueError, ArithmeticError):  # Its observation is missing, or malformed.
        return "UNKNOWN", message("health.not_run")
