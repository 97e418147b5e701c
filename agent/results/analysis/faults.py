"""Signs of a sick GPU, in the fields that nvidia-smi and amd-smi print."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from agent.results.analysis.report import Tip
from agent.worker.smi import at, number

GRAVEST_FIRST = ("gpu_lost", "worn_memory", "memory_errors", "needs_reset", "throttled", "held_back")
# NVML's bits from the lowest, named as in nvidia-smi's report.
_REASONS = (
    "gpu_idle",
    "applications_clocks_setting",
    "sw_power_cap",
    "hw_slowdown",
    "sync_boost",
    "sw_thermal_slowdown",
    "hw_thermal_slowdown",
    "hw_power_brake_slowdown",
    "display_clocks_setting",
)
# These stand in the place of any reading.
_ERRORS = {"GPU is lost": "gpu_lost", "GPU requires reset": "needs_reset"}
# Each flag by its names in a query and in the XML.
_FLAGS = {
    "worn_memory": r"remapped_rows?[._]failure|.*sram[._]threshold_?[Ee]xceeded",
    "needs_reset": r"remapped_rows?[._]pending|retired_pages\.pending|pending_(retirement|blacklist)|"
    r"(reset_status\.)?(reset_required|drain_and_reset_recommended)|gpu_recovery_action",
}
_RAISED = re.compile(r"Yes|1|Drain.{0,20}|.{0,20}(Reset|Reboot)")
_AMD_HEAT = ("prochot", "socket_thermal", "vr_thermal", "hbm_thermal")


def clock_reasons(fields: Mapping[str, str]) -> list[str] | None:
    """The active ones, from their own fields or from the mask. None if neither is there."""
    named = ((re.fullmatch(r"clocks_(?:event|throttle)_reason(?:s\.|_)(\w+)", key), key) for key in fields)
    states = {match[1]: fields[key] for match, key in named if match}
    states.pop("supported", None)
    if re.fullmatch(r"0x[0-9a-fA-F]{1,16}", mask := states.pop("active", "")):
        states = dict.fromkeys(_REASONS, "") | states
        states |= {name: "Active" for bit, name in enumerate(_REASONS) if int(mask, 16) >> bit & 1}
    return sorted(name for name, state in states.items() if state == "Active") if states else None


def uncorrected(by_part: Mapping[str, str | None]) -> float:
    """The counts overlap: `dram` is `device_memory`, and `sram` holds the other parts."""
    counts = {part: number(text) or 0 for part, text in by_part.items()}
    total, dram, memory, sram = (counts.pop(part, 0) for part in ("total", "dram", "device_memory", "sram"))
    return max(total, max(dram, memory) + max(sram, sum(counts.values())))


def nvidia_faults(fields: Mapping[str, str], errors: float, place: str) -> Iterator[Tip]:
    signs = {rule: error for error, rule in _ERRORS.items() if any(error in value for value in fields.values())}
    for key, value in fields.items():
        if _RAISED.fullmatch(value):
            signs |= {rule: f"{key} = {value}" for rule, names in _FLAGS.items() if re.fullmatch(names, key)}
    for rule, sign in signs.items():
        yield Tip(rule, f"The driver reports: {sign}.", f"驱动报告：{sign}。", place)
    # A card at its power limit, or idle, is doing as it should.
    yield from _common(errors, [name for name in clock_reasons(fields) or () if name.endswith("_slowdown")], place)


def unlisted(text: str) -> Iterator[Tip]:
    """nvidia-smi prints a message, and no readings, for a GPU that it cannot open."""
    if lost := re.search(r"^[ \t]*(Unable to determine the device handle.{0,200})", text, re.MULTILINE):
        yield Tip("gpu_lost", f"A GPU is missing here: {lost[1]}", f"有 GPU 未被列出：{lost[1]}")


def amd_faults(card: dict[str, Any], place: str) -> Iterator[Tip]:
    counts = at(card, "ecc.total_uncorrectable_count ecc.total_uncorrectable double_bit_ecc")
    active = [cause for cause in (*_AMD_HEAT, "ppt") if "ACTIVE" in at(card, f"throttle.{cause}_violation_status")]
    yield from _common(max(number(n) or 0 for n in counts), [cause for cause in active if cause in _AMD_HEAT], place)
    # This flag is also up at the power limit (ppt), and always on some Radeons.
    if not active and "THROTTLED" in at(card, "power.throttle_status"):
        yield Tip("held_back", "amd-smi says THROTTLED, but not why.", "amd-smi 显示 THROTTLED，但未给出原因。", place)


def _common(errors: float, slowdowns: list[str], place: str) -> Iterator[Tip]:
    if errors:
        en = f"Uncorrected memory errors since the driver loaded: {errors}."
        yield Tip("memory_errors", en, f"驱动加载以来出现了 {errors} 个无法纠正的显存错误。", place)
    if reasons := ", ".join(slowdowns):
        yield Tip("throttled", f"The driver is slowing it down: {reasons}.", f"驱动正在对它降频：{reasons}。", place)
