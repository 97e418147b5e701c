"""A machine's GPUs, from the saved output of nvidia-smi, rocm-smi or amd-smi."""

import re
from collections.abc import Iterable
from datetime import datetime
from itertools import pairwise
from typing import Any
from xml.etree import ElementTree

from agent.results.analysis import faults
from agent.results.analysis.report import Analysis, Table, Tip, Unreadable, Words, cut_off
from agent.worker import smi
from agent.worker.smi import COLUMN, Gpu, number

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
_SNAPSHOT = Words(
    "This is one moment. Utilisation is the share of time in which any kernel ran, not how well it used the GPU.",
    "这只是某一时刻的读数。利用率是有内核在运行的时间占比，并不代表 GPU 的使用效率。",
)
_NO_IDENTITY = Words(
    "Each row is counted as a GPU. If they are a loop's readings, add `index` to the query.",
    "每一行都按一块 GPU 计。如果它们是循环采样的读数，请在查询中加上 `index`。",
)
_BY_TIME = Words(
    "No column tells the GPUs apart, so their number is guessed from the timestamps. Add `index` to the query.",
    "没有任何一列能区分各块 GPU，因此 GPU 数量是根据时间戳推测的。请在查询中加上 `index`。",
)


def read_nvidia_xml(text: str) -> Analysis:
    # Starting at the root leaves out the DTD, and with it any entities. With -l, more reports follow the first.
    report, end, _ = text[text.index("<nvidia_smi_log") :].partition("</nvidia_smi_log>")
    try:
        root = ElementTree.fromstring(report + end)
    except ElementTree.ParseError as error:
        raise cut_off(f"its XML is not valid ({error})") from error
    gpus = [_from_xml(gpu, index, root.findtext("driver_version")) for index, gpu in enumerate(root.findall("gpu"))]
    return _analysis("nvidia_smi_xml", gpus, faults.unlisted(text))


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
        "reasons": faults.clock_reasons(fields),
        "faults": list(faults.nvidia_faults(fields, _xml_errors(gpu), f"GPU {index}")),
    }


def _xml_errors(gpu: ElementTree.Element) -> float:
    counts = [count for count in gpu.findall("ecc_errors/volatile/*") if "_uncorrectable" in count.tag]
    counts += gpu.findall("ecc_errors/volatile/double_bit/*")
    of_slices = sum(number(count.text) or 0 for count in gpu.findall("mig_devices//sram_uncorrectable"))
    return faults.uncorrected({count.tag.replace("_uncorrectable", ""): count.text for count in counts}) or of_slices


def read_nvidia_csv(text: str) -> Analysis:
    start = re.search(CSV_HEADER, text, re.MULTILINE)
    assert start
    text = text[start.start() :]
    doubts, rows = _check_end(text), smi.query_rows(text)
    latest, guess = _last_readings(rows)
    gpus = [_from_csv(row, position) for position, row in enumerate(latest)]
    analysis = _analysis("nvidia_smi_csv", gpus, faults.unlisted(text))
    analysis.remarks[:0] = [*doubts, guess] if guess and len(rows) > 1 else doubts
    return analysis


def _check_end(text: str) -> list[Words]:
    """nvidia-smi ends each row with a line feed, but a pasted file may lack the last one and still be whole."""
    *_, header = re.finditer(CSV_HEADER, text, re.MULTILINE)
    rows = text[header.end() :]
    last = rows.rpartition("\n")[2]
    if not last or smi.MESSAGE.match(last):
        return []
    column, value = (line.rpartition(",")[2].strip() for line in (header[0], last))
    if last.count(",") < header[0].count(",") or not value:
        raise cut_off("its last row is shorter than the header")
    unit = column.partition("[")[2].rstrip("]")
    if value.endswith(("]", "N/A")) or (unit and value.endswith(f" {unit}")):
        return []
    shape = r"\d+\.\d\d" if unit == "W" else r"0x\w{16}" if "_reasons.active" in column else None
    unit_lost = unit and re.search(r"\d (MiB|MHz|%|W)", rows)
    if unit_lost or value.startswith("[") or (shape and not re.fullmatch(shape, value)):
        raise cut_off("it ends inside its last value")
    doubt = Words(
        f"The file has no final line feed, so its last value may be cut short: {column} = {value[:80]}.",
        f"文件末尾没有换行，最后一个值可能不完整：{column} = {value[:80]}。",
    )
    return [] if shape else [doubt]


def _last_readings(rows: list[dict[str, str]]) -> tuple[list[dict[str, str]], Words | None]:
    """A loop (-l) prints each GPU again and again, and a file may hold several queries. A guess has its caveat."""
    for key in _IDENTITY:
        if not any(row.get(key, "N/A").startswith(("N/A", "[")) for row in rows):  # Errors come in brackets.
            latest: dict[str, dict[str, str]] = {}
            for row in rows:
                latest.setdefault(row[key], {}).update(row)
            return list(latest.values()), None
    try:
        times = [datetime.strptime(row["timestamp"], "%Y/%m/%d %H:%M:%S.%f") for row in rows[:1000]]
    except (KeyError, ValueError):
        return rows, _NO_IDENTITY
    gaps = [(later - earlier).total_seconds() for earlier, later in pairwise(times)]
    count = next((n for n, gap in enumerate(gaps, 1) if gap > max(_ROUND_S, max(gaps) / 2)), len(rows))
    return rows[: len(rows) // count * count][-count:], _BY_TIME


def _from_csv(row: dict[str, str], position: int) -> Gpu:
    gpu = smi.nvidia_gpu(row, position)
    prefix = "ecc.errors.uncorrected.volatile."
    errors = faults.uncorrected({key.removeprefix(prefix): row[key] for key in row if key.startswith(prefix)})
    found = list(faults.nvidia_faults(row, errors, f"GPU {gpu['index']}"))
    return gpu | {"reasons": faults.clock_reasons(row), "faults": found}


def read_rocm_smi(text: str) -> Analysis:
    return _amd("rocm_smi", smi.parse_rocm_smi(text))


def read_amd_smi(text: str) -> Analysis:
    cards = smi.amd_cards(text)
    found = (tip for card in cards for tip in faults.amd_faults(card, f"GPU {card['gpu']}"))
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
    rows: list[list[str | Words]] = [
        [str(gpu["index"]), gpu["name"] or "–", *("–" if gpu[k] is None else f"{gpu[k]:,.0f}" for k in _READINGS)]
        for gpu in gpus
    ]
    columns = [Words("gpu", "GPU"), Words("name", "型号"), Words("MiB", "显存 MiB"), Words("used", "已用")]
    columns += [Words("load %", "利用率 %"), Words("°C", "°C"), Words("W", "W")]
    driver = facts["driver"]
    headline = Words(
        f"GPUs: {len(gpus)}. Driver: {driver or 'unknown'}.", f"GPU：{len(gpus)} 块。驱动：{driver or '未知'}。"
    )
    advice = [*found, *(tip for gpu in gpus for tip in gpu.get("faults", ()))]
    advice.sort(key=lambda tip: faults.GRAVEST_FIRST.index(tip.rule))
    return Analysis(kind, headline, facts, advice, [Table(Words("Readings", "读数"), columns, rows)], [_SNAPSHOT])
