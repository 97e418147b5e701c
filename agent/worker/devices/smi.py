"""Parsers for what nvidia-smi, rocm-smi and amd-smi print. A reading that is missing is None, never 0."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

# index, uuid, vendor, name, driver, memory_total_mib, memory_used_mib, utilization_pct, temperature_c,
# power_w, mig and processes. A plain dict, because it crosses the channel as it is.
Gpu = dict[str, Any]
Reading = dict[str, Any]  # Of one GPU's sensors, at one moment.

GPU_FIELDS = (
    "index",
    "uuid",
    "name",
    "driver_version",
    "memory.total",
    "memory.used",
    "utilization.gpu",
    "temperature.gpu",
    "power.draw",
    "mig.mode.current",
)
PROCESS_FIELDS = ("gpu_uuid", "pid", "used_memory", "process_name")
_SENSORS = {
    "index": "index",
    "utilization.gpu": "utilization_pct",
    "memory.used": "memory_used_mib",
    "memory.total": "memory_total_mib",
    "power.draw": "power_w",
    "temperature.gpu": "temperature_c",
    "clocks.sm": "clock_mhz",
    "clocks.mem": "memory_clock_mhz",
    "enforced.power.limit": "power_limit_w",
    "ecc.errors.corrected.volatile.total": "ecc_corrected",
    "ecc.errors.uncorrected.volatile.total": "ecc_uncorrected",
    "pcie.link.width.current": "pcie_width",
    "pcie.link.width.max": "pcie_max_width",
}
_FLAGS = {"ecc.mode.current": "ecc", "remapped_rows.pending": "remap_pending", "remapped_rows.failure": "remap_failed"}
_TRUTH = {"Enabled": True, "Yes": True, "1": True, "Disabled": False, "No": False, "0": False}
# The richest first, since one field that the driver does not know fails the whole query.
SENSOR_QUERIES = (
    (*_SENSORS, *_FLAGS, "clocks_event_reasons.active"),
    (*_SENSORS, "ecc.mode.current", "clocks_event_reasons.active"),
    (*_SENSORS, "ecc.mode.current", "clocks_throttle_reasons.active"),
    tuple(_SENSORS)[:6],
)
_POWER_DRAWS = ("power.draw", "power.draw.average", "power.draw.instant")
_ALIASES = {"gpu_name": "name", "gpu_uuid": "uuid", "gpu_bus_id": "pci.bus_id", "gpu_serial": "serial"}
COLUMN = r"[A-Za-z][\w.-]*(?: \[[^],\n]*\])?"
_HEADER = re.compile(rf"\s*{COLUMN}(?:, ?{COLUMN})*\s*")
_FIELD = re.compile(r"index|name|uuid|pstate|[a-z]+[._].+")
# What the driver says between rows.
MESSAGE = re.compile(r"\s*(WARNING|Warning|ERROR|Unable to|Failed to|No devices|NVIDIA-SMI)\b")
_NUMBER = re.compile(r"\s*(-?\d{1,20}(?:\.\d{1,20})?)\s*(?:%|[A-Za-z°]{1,4})?\s*")


def number(value: object) -> float | None:
    """The number in `19818 MiB` or amd-smi's `{"value": 10, "unit": "W"}`; None for any form of N/A."""
    match = _NUMBER.fullmatch(str(value.get("value") if isinstance(value, dict) else value))
    if match is None:
        return None
    return float(match[1]) if "." in match[1] else int(match[1])


def _text(value: object) -> str | None:
    text = value.strip() if isinstance(value, str) else ""
    return None if text in ("", "N/A", "Unknown Error") or text.startswith("[") else text


def query_rows(text: str, fields: Sequence[str] = ()) -> list[dict[str, str]]:
    """Rows of a query's CSV by field name: those of its header if it has one, else `fields`."""
    rows = []
    for line in text.splitlines():
        names = [cell.partition("[")[0].strip() for cell in line.split(",")]
        if _HEADER.fullmatch(line) and any(map(_FIELD.fullmatch, names)):
            fields = [name if name in fields else _ALIASES.get(name, name) for name in names]
        elif fields and line.strip() and len(names) >= len(fields) and not MESSAGE.match(line):
            rows.append(dict(zip(fields, (cell.strip() for cell in line.split(",", len(fields) - 1)))))
    return rows


def nvidia_gpu(row: dict[str, str], position: int) -> Gpu:
    return {
        "index": _first(row.get("index"), position),
        "uuid": _text(row.get("uuid")),
        "vendor": "nvidia",
        "name": _text(row.get("name")),
        "driver": _text(row.get("driver_version")),
        "memory_total_mib": number(row.get("memory.total")),
        "memory_used_mib": number(row.get("memory.used")),
        "utilization_pct": number(row.get("utilization.gpu")),
        "temperature_c": number(row.get("temperature.gpu")),
        "power_w": _first(*map(row.get, _POWER_DRAWS)),
        "mig": {"Enabled": True, "Disabled": False}.get(row.get("mig.mode.current", "")),
        "processes": [],
    }


def parse_nvidia_gpus(text: str) -> list[Gpu]:
    return [nvidia_gpu(row, position) for position, row in enumerate(query_rows(text, GPU_FIELDS))]


def parse_nvidia_sensors(line: str, fields: Sequence[str]) -> dict[str, Any]:
    """One row of a looping query. Empty for the events that the driver prints between rows."""
    cells = [cell.strip() for cell in line.split(",")]
    if len(cells) != len(fields) or not cells[0].isdecimal():
        return {}
    row = dict(zip(fields, cells))
    mask = re.fullmatch(r"0x[0-9a-fA-F]{1,16}", cells[-1])
    reading: dict[str, Any] = {key: number(row.get(field)) for field, key in _SENSORS.items()}
    reading |= {key: _TRUTH.get(row.get(field, "")) for field, key in _FLAGS.items()}
    if row.get("ecc.mode.current", "").strip("[]") in ("N/A", "Not Supported"):
        reading["ecc"] = False
    return reading | {"throttle": int(mask[0], 16) if mask else None}


def parse_nvidia_processes(text: str) -> list[dict[str, Any]]:
    return [
        {
            "gpu": row.get("gpu_uuid"),
            "pid": number(row.get("pid")),
            "name": _text(row.get("process_name")),
            "memory_used_mib": number(row.get("used_memory", row.get("used_gpu_memory"))),
        }
        for row in query_rows(text, PROCESS_FIELDS)
    ]


def _documents(text: str) -> Iterator[Any]:
    """AMD's tools print warnings around their JSON, and a saved file may hold several commands' or a loop's."""
    reached = failures = 0
    for start in re.finditer(r"^[ \t]*[\[{]", text, re.MULTILINE):
        if start.start() >= reached and failures < 20:
            try:
                document, reached = json.JSONDecoder().raw_decode(text, start.end() - 1)
            except (ValueError, RecursionError) as error:
                # The whole parts of a broken document must not pass for documents.
                reached, failures = getattr(error, "pos", len(text)), failures + 1
            else:
                yield document


def _dig(value: Any, *keys: str) -> Any:
    # A whole section may be the string "N/A".
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def at(card: dict[str, Any], paths: str) -> list[Any]:
    return [_dig(card, *path.split(".")) for path in paths.split()]


def _first(*values: object) -> float | None:
    return next((n for n in map(number, values) if n is not None), None)


def _mib(*sizes: object) -> float | None:
    """amd-smi's MB are MiB. Some versions print GB."""
    for size in sizes:
        if (count := number(size)) is not None:
            return round(count * 1024, 2) if "GB" in str(size) else count
    return None


def amd_uuid(serial: object) -> str | None:
    """The id that ROCR_VISIBLE_DEVICES accepts. Consumer cards have none."""
    match = re.fullmatch(r"0x([0-9a-f]{1,16})", str(serial).lower())
    return f"GPU-{int(match[1], 16):016x}" if match and int(match[1], 16) else None


def parse_rocm_smi(text: str) -> list[Gpu]:
    report: dict[str, dict[str, Any]] = {}
    for document in _documents(text):
        for key, section in document.items() if isinstance(document, dict) else ():
            if isinstance(section, dict):
                report.setdefault(key, {}).update(section)
    gpus: list[Gpu] = []
    for key, card in report.items():
        if not re.fullmatch(r"card\d{1,4}", key):
            continue
        field = {name.lower(): value for name, value in card.items()}.get  # ROCm 6.1 changed the case.
        name = _text(field("card series"))
        total, used = (number(field(f"vram total {part}memory (b)")) for part in ("", "used "))
        gpus.append(
            {
                "index": int(key[4:]),
                "uuid": amd_uuid(field("unique id")),
                "vendor": "amd",
                "name": None if name is None or name.startswith("0x") else name,
                "driver": _text(_dig(report, "system", "Driver version")),
                "memory_total_mib": None if total is None else round(total / 2**20, 2),
                "memory_used_mib": None if used is None else round(used / 2**20, 2),
                "utilization_pct": number(field("gpu use (%)")),
                "temperature_c": _first(*(field(f"temperature (sensor {s}) (c)") for s in ("edge", "junction"))),
                "power_w": _first(*(field(f"{s} graphics package power (w)") for s in ("average", "current socket"))),
                "mig": None,
                "processes": [],
            }
        )
    return gpus


def parse_amd_smi(*texts: str) -> list[Gpu]:
    return [amd_gpu(card) for card in amd_cards(*texts)]


def amd_cards(*texts: str) -> list[dict[str, Any]]:
    """Merge the JSON of `amd-smi static`, `metric` and `monitor`, any of which may be missing."""
    cards: dict[int, dict[str, Any]] = {}
    for report in (document for text in texts for document in _documents(text)):
        entries = report.get("gpu_data", [report]) if isinstance(report, dict) else report
        for entry in entries if isinstance(entries, list) else ():
            if isinstance(_dig(entry, "gpu"), int):
                cards.setdefault(entry["gpu"], {}).update(entry)
    return [cards[index] for index in sorted(cards)]


def amd_gpu(card: dict[str, Any]) -> Gpu:
    return {
        "index": card["gpu"],
        "uuid": amd_uuid(_dig(card, "asic", "asic_serial")),
        "vendor": "amd",
        "name": _text(_dig(card, "asic", "market_name")),
        "driver": _text(_dig(card, "driver", "version")),
        "memory_total_mib": _mib(*at(card, "mem_usage.total_vram vram.size vram_total")),
        "memory_used_mib": _mib(*at(card, "mem_usage.used_vram vram_used")),
        "utilization_pct": _first(*at(card, "usage.gfx_activity gfx")),
        "temperature_c": _first(*at(card, "temperature.edge temperature.hotspot hotspot_temperature")),
        "power_w": _first(*at(card, "power.socket_power power.average_socket_power power_usage")),
        "mig": None,
        "processes": [],
    }
