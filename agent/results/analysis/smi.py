"""Reads a machine's GPUs, and any signs of a fault, from the saved output of nvidia-smi, rocm-smi or amd-smi."""

import re
from collections.abc import Iterator, Mapping
from datetime import datetime
from itertools import pairwise
from typing import Any
from xml.etree import ElementTree

from agent.core.messages import Message, message
from agent.results.analysis.report import Analysis, AnalysisTable, Tip, Unreadable, cut_off, labels
from agent.worker.devices import smi
from agent.worker.devices.smi import COLUMN, READINGS, Row, number

_OWN_COLUMN = (
    r"(?:driver_version|gpu_name|vbios_version|compute_cap|pstate|(?:name|index)(?=, (?:name|index|uuid)\b)|"
    r"name(?=\n *(?:NVIDIA|Tesla|GeForce|Quadro) )|"
    r"(?:memory|utilization|temperature|power|clocks\w*|pcie?|ecc|fan|mig)\.[\w.]+|"
    r"(?:remapped_rows|retired_pages|reset_status)\.[\w.]+|gpu_recovery_action)"
)
CSV_HEADER = rf"^(?!.*\bpid\b) *(?:{COLUMN}, ?){{0,500}}{_OWN_COLUMN}(?: \[\S+\])?(?:, ?{COLUMN}){{0,500}}$"
_IDENTITY = ("uuid", "index", "pci.bus_id", "serial")
_ROUND_S = 0.05  # One round of a loop stamps its GPUs within milliseconds of each other.
WORST_FIRST = ("gpu_lost", "worn_memory", "memory_errors", "needs_reset", "throttled", "held_back")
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
_AMD_ERRORS = ("ecc.total_uncorrectable_count", "ecc.total_uncorrectable", "double_bit_ecc")
_UNCORRECTED = "ecc.errors.uncorrected.volatile."
# The field of a query that each element of the XML stands for.
_XML_FIELDS = {
    "product_name": "name",
    "fb_memory_usage/total": "memory.total",
    "fb_memory_usage/used": "memory.used",
    "utilization/gpu_util": "utilization.gpu",
    "temperature/gpu_temp": "temperature.gpu",
    "power_readings/power_draw": "power.draw",
    "gpu_power_readings/power_draw": "power.draw",
    "gpu_power_readings/average_power_draw": "power.draw.average",
    "gpu_power_readings/instant_power_draw": "power.draw.instant",
    "mig_mode/current_mig": "mig.mode.current",
}


def read_nvidia_xml(text: str) -> Analysis:
    # Starting at the root leaves out the DTD, and with it any entities. With -l, more reports follow the first.
    report, end, _ = text[text.index("<nvidia_smi_log") :].partition("</nvidia_smi_log>")
    try:
        root = ElementTree.fromstring(report + end)
    except ElementTree.ParseError as error:
        raise cut_off(f"its XML is not valid ({error})") from error
    driver = {"driver_version": root.findtext("driver_version", "")}
    rows = [_as_query(gpu) | driver | {"index": str(index)} for index, gpu in enumerate(root.findall("gpu"))]
    return _analysis("nvidia_smi_xml", rows, text)


def _as_query(gpu: ElementTree.Element) -> Row:
    """Return a GPU's element as the row that a query would give, with every flag under its own tag."""
    row = {element.tag: (element.text or "").strip() for element in gpu.iter()}
    row |= {field: text for path, field in _XML_FIELDS.items() if (text := gpu.findtext(path, "N/A")) != "N/A"}
    counts = [count for count in gpu.findall("ecc_errors/volatile/*") if "_uncorrectable" in count.tag]
    counts += gpu.findall("ecc_errors/volatile/double_bit/*")
    errors = _uncorrected({count.tag.replace("_uncorrectable", ""): count.text for count in counts})
    of_slices = sum(number(count.text) or 0 for count in gpu.findall("mig_devices//sram_uncorrectable"))
    return row | {f"{_UNCORRECTED}total": str(errors or of_slices)}


def read_nvidia_csv(text: str) -> Analysis:
    start = re.search(CSV_HEADER, text, re.MULTILINE)
    assert start
    text = text[start.start() :]
    doubts = _check_end(text)
    rows, guesses = _last_readings(smi.query_rows(text))
    return _analysis("nvidia_smi_csv", rows, text, *doubts, *guesses)


def _check_end(text: str) -> list[Message]:
    """Return a caution if the last value may be cut short. A pasted file can lack its last line feed and be whole."""
    *_, header = re.finditer(CSV_HEADER, text, re.MULTILINE)
    rows = text[header.end() :]
    last = rows.rpartition("\n")[2]
    if not last or smi.MESSAGE.match(last):
        return []
    column, value = (line.rpartition(",")[2].strip() for line in (header[0], last))
    if last.count(",") < header[0].count(",") or not value:
        raise cut_off("its last row is shorter than the header")
    unit = column.partition("[")[2].rstrip("]")
    if value.endswith(("]", "N/A", f" {unit}")):
        return []
    if unit and re.search(r"\d (MiB|MHz|%|W)", rows):
        raise cut_off("its last value has no unit, though others have")
    return [message("analysis.last_value_may_be_cut", column=column, value=value[:80])]


def _last_readings(rows: list[Row]) -> tuple[list[Row], list[Message]]:
    """Return each GPU's last row, since a loop (-l) repeats them, and a caution if telling them apart is a guess."""
    if len(rows) == 1:
        return rows, []
    for key in _IDENTITY:
        if not any(row.get(key, "N/A").startswith(("N/A", "[")) for row in rows):  # Errors come in brackets.
            latest: dict[str, Row] = {}
            for row in rows:
                latest.setdefault(row[key], {}).update(row)
            return list(latest.values()), []
    try:
        times = [datetime.strptime(row["timestamp"], "%Y/%m/%d %H:%M:%S.%f") for row in rows[:1000]]
    except (KeyError, ValueError):
        return rows, [message("analysis.each_row_a_gpu")]
    gaps = [(later - earlier).total_seconds() for earlier, later in pairwise(times)]
    count = next((n for n, gap in enumerate(gaps, 1) if gap > max(_ROUND_S, max(gaps) / 2)), len(rows))
    return rows[: len(rows) // count * count][-count:], [message("analysis.gpus_by_time")]


def read_rocm_smi(text: str) -> Analysis:
    return _analysis("rocm_smi", smi.rocm_smi_rows(text), text)


def read_amd_smi(text: str) -> Analysis:
    return _analysis("amd_smi", smi.amd_smi_rows(text), text)


def _analysis(kind: str, rows: list[Row], text: str, *remarks: Message) -> Analysis:
    vendor = "nvidia" if kind.startswith("nvidia") else "amd"
    if not rows and vendor == "amd":
        raise cut_off("its JSON is incomplete or not valid")
    if not rows:
        raise Unreadable("empty", "is nvidia-smi's output, but lists no GPU", "Run `nvidia-smi` there to see why.")
    gpus = smi.gpus_of(rows, vendor)
    facts: dict[str, Any] = {"gpu_count": len(gpus), "driver": gpus[0]["driver"], "names": [g["name"] for g in gpus]}
    facts |= {key: [gpu[key] for gpu in gpus] for key in READINGS}
    facts |= {"active_clock_reasons": list(map(_clock_reasons, rows)), "mig_enabled": [gpu["mig"] for gpu in gpus]}
    cells = [
        [str(gpu["index"]), gpu["name"] or "–", *("–" if gpu[k] is None else f"{gpu[k]:,.0f}" for k in READINGS)]
        for gpu in gpus
    ]
    table = AnalysisTable(message("analysis.readings"), labels("gpu", "model", *READINGS), cells)
    headline = message("analysis.gpus", count=len(gpus), driver=facts["driver"] or message("analysis.unknown"))
    advice = [tip for row, gpu in zip(rows, gpus, strict=True) for tip in _faults(row, f"GPU {gpu['index']}")]
    # For a GPU that it cannot open, nvidia-smi prints a message and no readings.
    if lost := re.search(r"^[ \t]*(Unable to determine the device handle.{0,200})", text, re.MULTILINE):
        advice.insert(0, Tip("gpu_lost", message("analysis.gpu_unlisted", line=lost[1])))
    advice.sort(key=lambda tip: WORST_FIRST.index(tip.rule))
    return Analysis(kind, headline, facts, advice, [table], [*remarks, message("analysis.snapshot")])


def _clock_reasons(fields: Mapping[str, str]) -> list[str] | None:
    """Return the active reasons for a lowered clock, from their fields or the mask. None if neither is there."""
    named = ((re.fullmatch(r"clocks_(?:event|throttle)_reason(?:s\.|_)(\w+)", key), key) for key in fields)
    states = {match[1]: fields[key] for match, key in named if match}
    states.pop("supported", None)
    if re.fullmatch(r"0x[0-9a-fA-F]{1,16}", mask := states.pop("active", "")):
        states = dict.fromkeys(_REASONS, "") | states
        states |= {name: "Active" for bit, name in enumerate(_REASONS) if int(mask, 16) >> bit & 1}
    return sorted(name for name, state in states.items() if state == "Active") if states else None


def _uncorrected(by_part: Mapping[str, str | None]) -> float:
    """Count uncorrected errors. The parts overlap: `dram` is `device_memory`, and `sram` includes the others."""
    counts = {part: number(text) or 0 for part, text in by_part.items()}
    total, dram, memory, sram = (counts.pop(part, 0) for part in ("total", "dram", "device_memory", "sram"))
    return max(total, max(dram, memory) + max(sram, sum(counts.values())))


def _faults(row: Row, place: str) -> Iterator[Tip]:
    signs = {rule: error for error, rule in _ERRORS.items() if any(error in value for value in row.values())}
    for key, value in row.items():
        if _RAISED.fullmatch(value):
            signs |= {rule: f"{key} = {value}" for rule, names in _FLAGS.items() if re.fullmatch(names, key)}
    for rule, sign in signs.items():
        yield Tip(rule, message("analysis.driver_reports", sign=sign), place)
    by_part = {key.removeprefix(_UNCORRECTED): row[key] for key in row if key.startswith(_UNCORRECTED)}
    if errors := max(_uncorrected(by_part), *(number(row.get(key)) or 0 for key in _AMD_ERRORS)):
        yield Tip("memory_errors", message("analysis.memory_errors", count=errors), place)
    # A card at its power limit (AMD's ppt), or idle, is doing as it should.
    slowdowns = [name for name in _clock_reasons(row) or () if name.endswith("_slowdown")]
    slowdowns += [cause for cause in _AMD_HEAT if row.get(f"throttle.{cause}_violation_status") == "ACTIVE"]
    if slowdowns:
        yield Tip("throttled", message("analysis.slowed_down", reasons=", ".join(slowdowns)), place)
    elif row.get("power.throttle_status") == "THROTTLED" and row.get("throttle.ppt_violation_status") != "ACTIVE":
        yield Tip("held_back", message("analysis.amd_throttled"), place)  # Some Radeons always say so.
