"""Reads a machine's GPUs, and any signs of a fault, from the saved output of nvidia-smi, rocm-smi or amd-smi."""

import re
from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime
from itertools import pairwise
from typing import Any
from xml.etree import ElementTree

from agent.core.messages import Message, message
from agent.results.analysis.report import Analysis, AnalysisTable, Tip, Unreadable, cut_off, labels
from agent.worker.devices import smi
from agent.worker.devices.smi import COLUMN, Gpu, at, number

_OWN_COLUMN = (
    r"(?:driver_version|gpu_name|vbios_version|compute_cap|pstate|(?:name|index)(?=, (?:name|index|uuid)\b)|"
    r"name(?=\n *(?:NVIDIA|Tesla|GeForce|Quadro) )|"
    r"(?:memory|utilization|temperature|power|clocks\w*|pcie?|ecc|fan|mig)\.[\w.]+|"
    r"(?:remapped_rows|retired_pages|reset_status)\.[\w.]+|gpu_recovery_action)"
)
CSV_HEADER = rf"^(?!.*\bpid\b) *(?:{COLUMN}, ?){{0,500}}{_OWN_COLUMN}(?: \[\S+\])?(?:, ?{COLUMN}){{0,500}}$"
_IDENTITY = ("uuid", "index", "pci.bus_id", "serial")
_ROUND_S = 0.05  # One round of a loop stamps its GPUs within milliseconds of each other.
_READINGS = ("memory_total_mib", "memory_used_mib", "utilization_pct", "temperature_c", "power_w")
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


def read_nvidia_xml(text: str) -> Analysis:
    # Starting at the root leaves out the DTD, and with it any entities. With -l, more reports follow the first.
    report, end, _ = text[text.index("<nvidia_smi_log") :].partition("</nvidia_smi_log>")
    try:
        root = ElementTree.fromstring(report + end)
    except ElementTree.ParseError as error:
        raise cut_off(f"its XML is not valid ({error})") from error
    gpus = [_from_xml(gpu, index, root.findtext("driver_version")) for index, gpu in enumerate(root.findall("gpu"))]
    return _analysis("nvidia_smi_xml", gpus, _unlisted(text))


def _from_xml(gpu: ElementTree.Element, index: int, driver: str | None) -> Gpu:
    def reading(*paths: str) -> float | None:
        return next((value for path in paths if (value := number(gpu.findtext(path))) is not None), None)

    draws = ("power_draw", "average_power_draw", "instant_power_draw")
    fields = {element.tag: (element.text or "").strip() for element in gpu.iter()}
    return {
        "index": index,
        "name": (gpu.findtext("product_name") or "").strip() or None,
        "driver": driver,
        "memory_total_mib": reading("fb_memory_usage/total"),
        "memory_used_mib": reading("fb_memory_usage/used"),
        "utilization_pct": reading("utilization/gpu_util"),
        "temperature_c": reading("temperature/gpu_temp"),
        "power_w": reading(
            *(f"{group}/{draw}" for draw in draws for group in ("gpu_power_readings", "power_readings"))
        ),
        "mig": {"Enabled": True, "Disabled": False}.get(gpu.findtext("mig_mode/current_mig", "")),
        "reasons": _clock_reasons(fields),
        "faults": list(_nvidia_faults(fields, _xml_errors(gpu), f"GPU {index}")),
    }


def _xml_errors(gpu: ElementTree.Element) -> float:
    counts = [count for count in gpu.findall("ecc_errors/volatile/*") if "_uncorrectable" in count.tag]
    counts += gpu.findall("ecc_errors/volatile/double_bit/*")
    of_slices = sum(number(count.text) or 0 for count in gpu.findall("mig_devices//sram_uncorrectable"))
    return _uncorrected({count.tag.replace("_uncorrectable", ""): count.text for count in counts}) or of_slices


def read_nvidia_csv(text: str) -> Analysis:
    start = re.search(CSV_HEADER, text, re.MULTILINE)
    assert start
    text = text[start.start() :]
    remarks, rows = _check_end(text), smi.query_rows(text)
    latest, guess = _last_readings(rows)
    if guess and len(rows) > 1:
        remarks.append(guess)
    gpus = [_from_csv(row, position) for position, row in enumerate(latest)]
    analysis = _analysis("nvidia_smi_csv", gpus, _unlisted(text))
    analysis.remarks[:0] = remarks
    return analysis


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


def _last_readings(rows: list[dict[str, str]]) -> tuple[list[dict[str, str]], Message | None]:
    """Return each GPU's last row, since a loop (-l) repeats them, and a caution if telling them apart is a guess."""
    for key in _IDENTITY:
        if not any(row.get(key, "N/A").startswith(("N/A", "[")) for row in rows):  # Errors come in brackets.
            latest: dict[str, dict[str, str]] = {}
            for row in rows:
                latest.setdefault(row[key], {}).update(row)
            return list(latest.values()), None
    try:
        times = [datetime.strptime(row["timestamp"], "%Y/%m/%d %H:%M:%S.%f") for row in rows[:1000]]
    except (KeyError, ValueError):
        return rows, message("analysis.each_row_a_gpu")
    gaps = [(later - earlier).total_seconds() for earlier, later in pairwise(times)]
    count = next((n for n, gap in enumerate(gaps, 1) if gap > max(_ROUND_S, max(gaps) / 2)), len(rows))
    return rows[: len(rows) // count * count][-count:], message("analysis.gpus_by_time")


def _from_csv(row: dict[str, str], position: int) -> Gpu:
    gpu = smi.nvidia_gpu(row, position)
    prefix = "ecc.errors.uncorrected.volatile."
    errors = _uncorrected({key.removeprefix(prefix): row[key] for key in row if key.startswith(prefix)})
    found = list(_nvidia_faults(row, errors, f"GPU {gpu['index']}"))
    return gpu | {"reasons": _clock_reasons(row), "faults": found}


def read_rocm_smi(text: str) -> Analysis:
    return _amd("rocm_smi", smi.parse_rocm_smi(text))


def read_amd_smi(text: str) -> Analysis:
    cards = smi.amd_cards(text)
    found = (tip for card in cards for tip in _amd_faults(card, f"GPU {card['gpu']}"))
    return _amd("amd_smi", [smi.amd_gpu(card) for card in cards], found)


def _amd(kind: str, gpus: list[Gpu], found: Iterable[Tip] = ()) -> Analysis:
    if not gpus:
        raise cut_off("its JSON is incomplete or not valid")
    return _analysis(kind, gpus, found)


def _analysis(kind: str, gpus: list[Gpu], found: Iterable[Tip]) -> Analysis:
    if not gpus:
        raise Unreadable("empty", "is nvidia-smi's output, but lists no GPU", "Run `nvidia-smi` there to see why.")
    facts: dict[str, Any] = {"gpu_count": len(gpus), "driver": gpus[0]["driver"], "names": [g["name"] for g in gpus]}
    facts |= {key: [gpu[key] for gpu in gpus] for key in _READINGS}
    facts |= {"active_clock_reasons": [gpu.get("reasons") for gpu in gpus], "mig_enabled": [gpu["mig"] for gpu in gpus]}
    rows = [
        [str(gpu["index"]), gpu["name"] or "–", *("–" if gpu[k] is None else f"{gpu[k]:,.0f}" for k in _READINGS)]
        for gpu in gpus
    ]
    table = AnalysisTable(message("analysis.readings"), labels("gpu", "model", *_READINGS), rows)
    headline = message("analysis.gpus", count=len(gpus), driver=facts["driver"] or message("analysis.unknown"))
    advice = [*found, *(tip for gpu in gpus for tip in gpu.get("faults", ()))]
    advice.sort(key=lambda tip: WORST_FIRST.index(tip.rule))
    return Analysis(kind, headline, facts, advice, [table], [message("analysis.snapshot")])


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


def _nvidia_faults(fields: Mapping[str, str], errors: float, place: str) -> Iterator[Tip]:
    signs = {rule: error for error, rule in _ERRORS.items() if any(error in value for value in fields.values())}
    for key, value in fields.items():
        if _RAISED.fullmatch(value):
            signs |= {rule: f"{key} = {value}" for rule, names in _FLAGS.items() if re.fullmatch(names, key)}
    for rule, sign in signs.items():
        yield Tip(rule, message("analysis.driver_reports", sign=sign), place)
    # A card at its power limit, or idle, is doing as it should.
    yield from _errors_and_slowdowns(
        errors, [name for name in _clock_reasons(fields) or () if name.endswith("_slowdown")], place
    )


def _unlisted(text: str) -> Iterator[Tip]:
    """Report a GPU that nvidia-smi could not open, for which it prints a message and no readings."""
    if lost := re.search(r"^[ \t]*(Unable to determine the device handle.{0,200})", text, re.MULTILINE):
        yield Tip("gpu_lost", message("analysis.gpu_unlisted", line=lost[1]))


def _amd_faults(card: dict[str, Any], place: str) -> Iterator[Tip]:
    counts = at(card, "ecc.total_uncorrectable_count ecc.total_uncorrectable double_bit_ecc")
    active = [cause for cause in (*_AMD_HEAT, "ppt") if "ACTIVE" in at(card, f"throttle.{cause}_violation_status")]
    yield from _errors_and_slowdowns(
        max(number(n) or 0 for n in counts), [cause for cause in active if cause in _AMD_HEAT], place
    )
    # This flag is also up at the power limit (ppt), and always on some Radeons.
    if not active and "THROTTLED" in at(card, "power.throttle_status"):
        yield Tip("held_back", message("analysis.amd_throttled"), place)


def _errors_and_slowdowns(errors: float, slowdowns: list[str], place: str) -> Iterator[Tip]:
    if errors:
        yield Tip("memory_errors", message("analysis.memory_errors", count=errors), place)
    if reasons := ", ".join(slowdowns):
        yield Tip("throttled", message("analysis.slowed_down", reasons=reasons), place)
