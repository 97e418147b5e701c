"""The checks of one GPU, each a function of its stored measurements. What was not measured never passes."""

import re
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from agent.core.run import CheckStatus
from agent.results.telemetry import THERMAL_BITS, Part
from gpuexp.datasheet import datasheet
from gpuexp.units import quantity

Judged = tuple[CheckStatus, str, str]  # With the evidence in English and Chinese.
SHORTEST_LOAD_S, SETTLING_S, SLOPE_S, MIN_READINGS = 59, 10, 30, 20
# An A16's four GPUs share the board's sixteen lanes, and clouds often give these others eight.
NARROW_BY_DESIGN = {"NVIDIA A16": 4, "Tesla T4": 8, "NVIDIA A10G": 8, "NVIDIA L4": 8}
LEAST_SHARE_OF_PEAK = 0.3  # Well under what a healthy card holds, even one that is bound by its power limit.
NOT_RUN: Judged = ("UNKNOWN", "Its part did not finish.", "对应的测试没有完成。")
NO_SENSOR: Judged = ("UNKNOWN", "The driver gave too few readings.", "驱动给出的读数太少。")
NOT_A_GPU: Judged = ("SKIP", "This device has no such sensor.", "该设备没有这类传感器。")
DISTURBED: Judged = ("UNKNOWN", "Another process was using the device.", "设备同时被其他进程使用。")


@dataclass
class Card:
    name: str
    is_gpu: bool  # CUDA or ROCm, which have sensors.
    disturbed: bool
    seen: dict[str, dict[str, Any]]  # Each part's last observation.
    crashes: dict[str, str]
    sensors: Part | None
    began_at: float  # When the telemetry did.
    last_at: float

    @property
    def is_slice(self) -> bool:
        return bool(self.sensors and self.sensors.about.get("mig"))

    @property
    def load(self) -> tuple[float, float]:
        """The sustained product's start and end, in the telemetry's seconds."""
        return self.seen["gemm"]["began_at"] - self.began_at, self.seen["gemm"]["ended_at"] - self.began_at


def preflight(card: Card) -> Judged:
    if card.crashes and not card.seen.keys() - {"plan"}:
        return _crashed(card, *card.crashes)
    if card.sensors and card.sensors.fact("remap_failed"):
        return "FAIL", "A memory row could not be remapped.", "有显存行重映射失败。"
    if card.sensors and card.sensors.fact("remap_pending"):
        return "WARN", "A memory row waits to be remapped.", "有显存行在等待重映射。"
    return ("PASS", "Kernels run.", "kernel 可以运行。") if card.seen.keys() - {"plan"} else NOT_RUN


def pcie(card: Card) -> Judged:
    if not card.is_gpu:
        return NOT_A_GPU
    if not card.sensors or not (most := card.sensors.fact("pcie_max_width")) or not card.sensors.history("pcie_width"):
        return NO_SENSOR
    # An idle link may narrow to save power, so the widest reading counts.
    width = max(width for _, width in card.sensors.history("pcie_width"))
    status: CheckStatus = "PASS" if width >= NARROW_BY_DESIGN.get(card.name, most) else "WARN"
    return status, f"The link has {width:g} of {most:g} lanes.", f"链路宽度为 x{width:g}，最大 x{most:g}。"


def gemm_result(card: Card) -> Judged:
    if card.seen["gemm"]["right"]:
        return "PASS", "The product matches float64 and its own first result.", "乘积与 float64 及其首次结果一致。"
    return "FAIL", "The sustained product is wrong.", "持续运行的矩阵乘结果有误。"


def throttling(card: Card) -> Judged:
    rates, (start_s, end_s) = card.seen["gemm"]["rates"], card.load
    early = [rate for second, rate in rates if 2 <= second <= 7]
    late = [rate for second, rate in rates if second >= max(2 * (end_s - start_s) / 3, 8)]
    short: Judged = (
        "UNKNOWN",
        f"The load lasted {end_s - start_s:.0f} s; 60 are needed.",
        f"负载只持续了 {end_s - start_s:.0f} 秒，需要 60 秒。",
    )
    if card.disturbed or not (early and late):
        return DISTURBED if card.disturbed else short
    before, after = statistics.median(early), statistics.median(late)
    faults = card.sensors.faults() if card.sensors else []  # In the other parts too: the soak may last for days.
    sheet = datasheet(card.name) if card.seen["gemm"]["half"] and not card.is_slice else None
    en = f"{before:.4g} TFLOPS became {after:.4g} ({after / before - 1:+.0%})."
    zh = f"算力从 {before:.4g} TFLOPS 变为 {after:.4g}（{after / before - 1:+.0%}）。"
    if faults:
        en, zh = (
            f"{en} The driver says: {', '.join(f[0] for f in faults)}.",
            f"{zh}驱动报告：{'、'.join(f[1] for f in faults)}。",
        )
    if after < 0.85 * before:
        return "FAIL" if card.sensors and card.sensors.faults(start_s, end_s) else "WARN", en, zh
    if sheet and (share := after / sheet.half_tflops) < LEAST_SHARE_OF_PEAK:
        return "WARN", f"{en} That is {share:.0%} of the datasheet.", f"{zh}仅为规格的 {share:.0%}。"
    if faults:  # A card that is throttled from the start shows no drop.
        return "WARN", en, zh
    return ("PASS", en, zh) if end_s - start_s >= SHORTEST_LOAD_S else ("UNKNOWN", f"{en} {short[1]}", zh + short[2])


def power(card: Card) -> Judged:
    if not card.is_gpu:
        return NOT_A_GPU
    if card.is_slice:
        return "UNKNOWN", "The power is the whole card's, not this MIG slice's.", "功耗属于整张卡，而非此 MIG 切片。"
    start_s, end_s = card.load
    watts = card.sensors.values("power_w", start_s + SETTLING_S, end_s) if card.sensors else []
    if card.disturbed or not card.sensors or len(watts) < MIN_READINGS:
        return DISTURBED if card.disturbed else NO_SENSOR
    median, limit, peak = statistics.median(watts), card.sensors.fact("power_limit_w"), max(watts)
    steady = sum(abs(each - median) <= 0.1 * median for each in watts) / len(watts)
    en = f"{steady:.0%} of readings lie within 10% of {median:.0f} W; the peak is {peak:.0f} W"
    zh = f"{steady:.0%} 的读数在 {median:.0f} W 的 ±10% 以内，峰值 {peak:.0f} W"
    if not limit:
        return "WARN" if steady < 0.95 else "UNKNOWN", f"{en}, and the limit unknown.", f"{zh}，功耗上限未知。"
    good = steady >= 0.95 and median <= 1.1 * limit and peak >= 0.75 * limit
    light = (" The load was light.", "负载偏轻。") if peak < 0.75 * limit else ("", "")
    return (
        "PASS" if good else "WARN",
        f"{en}, and the limit {limit:.0f} W.{light[0]}",
        f"{zh}，上限 {limit:.0f} W。{light[1]}",
    )


def temperature(card: Card) -> Judged:
    if not card.is_gpu:
        return NOT_A_GPU
    start_s, end_s = card.load
    last = list(card.sensors.rows("temperature_c", max(end_s - SLOPE_S, start_s), end_s)) if card.sensors else []
    if not card.sensors or len(last) < MIN_READINGS:
        return NO_SENSOR
    slope = 60 * statistics.linear_regression([row[0] for row in last], [row[2] for row in last]).slope
    peak, limit = card.sensors.peak("temperature_c") or 0, card.sensors.fact("slowdown_c")
    thermal = card.sensors.throttled_s(THERMAL_BITS)
    en = f"The peak is {peak:.0f} °C, and it ended the load at {slope:+.1f} °C a minute. "
    zh = f"峰值 {peak:.0f} °C，负载结束时每分钟变化 {slope:+.1f} °C。"
    en += f"It slows down at {limit:.0f} °C." if limit else "Its threshold is unknown."
    zh += f"降频温度为 {limit:.0f} °C。" if limit else "降频温度未知。"
    if thermal:
        return "WARN", f"{en} Heat throttled it for {thermal:.0f} s.", f"{zh}因过热降频 {thermal:.0f} 秒。"
    # Readings are whole degrees, so a single step is no trend.
    if (slope > 2 and last[-1][2] - last[0][2] >= 2) or (limit and peak >= limit - 5):
        return "WARN", en, zh
    return "PASS" if limit else "UNKNOWN", en, zh


def bandwidth(card: Card) -> Judged:
    if not card.seen["bandwidth"]["right"]:
        return "FAIL", "A copy differed from its source.", "拷贝的结果与源数据不一致。"
    rates = card.seen["bandwidth"]["rates"]
    large = [rate for mib, rate in rates if mib >= 1024] or [rate for mib, rate in rates if mib >= 256]
    if card.disturbed or not large:
        return (
            DISTURBED
            if card.disturbed
            else ("UNKNOWN", "Only cache-sized buffers were timed.", "只测了缓存大小的缓冲区。")
        )
    rate, sheet = statistics.median(large), datasheet(card.name)
    if sheet is None or card.is_slice:
        return (
            "UNKNOWN",
            f"{rate:.4g} GB/s, with no datasheet for {card.name}.",
            f"{rate:.4g} GB/s；没有 {card.name} 的规格数据。",
        )
    share = rate / sheet.bandwidth_gb_s
    status: CheckStatus = "UNKNOWN" if share > 1.05 else "PASS" if share >= 0.7 else "WARN" if share >= 0.5 else "FAIL"
    en = f"{rate:.4g} GB/s is {share:.0%} of the datasheet's {sheet.bandwidth_gb_s:g}."
    return status, en, f"{rate:.4g} GB/s，为规格 {sheet.bandwidth_gb_s:g} 的 {share:.0%}。"


def memory_integrity(card: Card) -> Judged:
    seen = card.seen["integrity"]
    if seen["wrong_words"]:
        count, at, bits = seen["wrong_words"], seen["first"]["offset"], seen["first"]["xor"]
        return (
            "FAIL",
            f"{count} wrong words; the first at byte {at}, XOR {bits}.",
            f"{count} 个字出错；首个在第 {at} 字节，XOR {bits}。",
        )
    share, size = seen["covered_bytes"] / seen["free_bytes"], quantity(seen["covered_bytes"], "bytes")
    en, zh = f"No error in {size}, {share:.0%} of the free memory.", f"{size}（空闲内存的 {share:.0%}）中没有错误。"
    return ("PASS", en, zh) if share >= 0.75 else ("UNKNOWN", f"{en} A pass needs 75%.", f"{zh}通过需覆盖 75%。")


def ecc(card: Card) -> Judged:
    if not card.is_gpu:
        return NOT_A_GPU
    if card.sensors and card.sensors.fact("ecc") is False:
        return "SKIP", "ECC is off, or the card has none.", "ECC 未开启，或该卡不支持。"
    counts = [card.sensors.history(f"ecc_{kind}") for kind in ("uncorrected", "corrected")] if card.sensors else [[]]
    if not card.sensors or not all(counts):
        return NO_SENSOR
    (bad, old), (mended, _) = ((each[-1][1] - each[0][1], each[0][1]) for each in counts)
    en = f"{bad:g} new uncorrected and {mended:g} new corrected errors; {old:g} uncorrected before."
    zh = f"新增不可纠正错误 {bad:g} 个、已纠正错误 {mended:g} 个；此前有 {old:g} 个不可纠正错误。"
    if bad or mended or old:
        return "FAIL" if bad > 0 else "WARN", en, zh
    followed = card.sensors.values("memory_used_mib", card.last_at - card.began_at - 2)
    return ("PASS", en, zh) if followed else NO_SENSOR


def soak(card: Card) -> Judged:
    seen = card.seen["soak"]
    count, seconds, wrong, broken = (seen[key] for key in ("products", "seconds", "wrong", "not_finite"))
    en = f"{count:,} products in {seconds:.0f} s: {wrong} wrong, {broken} NaN or Inf."
    zh = f"{seconds:.0f} 秒内 {count:,} 个乘积：{wrong} 个出错，{broken} 次 NaN 或 Inf。"
    if wrong or broken:
        return "FAIL", en, zh
    return ("PASS", en, zh) if seen["over"] else ("UNKNOWN", f"{en} It was cut short.", f"{zh}测试被中断。")


def leak(card: Card) -> Judged:
    seen = card.seen["soak"]
    grown = quantity(seen["grown_bytes"], "bytes")
    en, zh = f"Memory grew by {grown} over {seen['cycles']:,} cycles.", f"{seen['cycles']:,} 轮中内存增长了 {grown}。"
    return (
        "WARN" if seen["grown_bytes"] > 10e6 else "PASS" if seen["over"] and seen["cycles"] >= 3 else "UNKNOWN",
        en,
        zh,
    )


# Each check with the part that it needs.
CHECKS: dict[Callable[[Card], Judged], str | None] = {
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
_SOURCES = {
    "gemm": "gpu_sustained_gemm",
    "bandwidth": "gpu_bandwidth_sweep",
    "integrity": "gpu_memory_integrity",
    "soak": "gpu_soak",
}
_ANSWERS_FOR_A_CRASH = (gemm_result, bandwidth, memory_integrity, soak)


def _crashed(card: Card, source: str, *_: str) -> Judged:
    # Neither a neighbour's memory nor a gap in torch is the hardware's fault.
    innocent = re.search(
        "(?i)out of memory|NotImplementedError|not (currently )?(implemented|supported)", card.crashes[source]
    )
    return (
        "UNKNOWN" if innocent else "FAIL",
        f"{source} failed: {card.crashes[source]}.",
        f"{source} 出错：{card.crashes[source]}。",
    )


def judge(check: Callable[[Card], Judged], part: str | None, card: Card) -> Judged:
    if part and _SOURCES[part] in card.crashes and check in _ANSWERS_FOR_A_CRASH:
        return _crashed(card, _SOURCES[part])
    try:
        return check(card)
    except (LookupError, TypeError, ValueError, ArithmeticError):  # Its observation is missing, or malformed.
        return NOT_RUN
