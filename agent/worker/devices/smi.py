"""Parsers for what nvidia-smi, rocm-smi and amd-smi print.

Each tool's report of a GPU becomes a flat row of text, which `gpus_of` reads. A missing reading is None, never 0.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

# index, uuid, vendor, name, driver, memory_total_mib, memory_used_mib, utilization_pct, temperature_c,
# power_w, mig and processes. A plain dict, because it crosses the channel as it is.
Gpu = dict[str, Any]
Reading = dict[str, Any]  # Of one GPU's sensors, at one moment.
Row = dict[str, str]

# Each reading's names in nvidia-smi, rocm-smi and amd-smi. The first that has a value counts.
READINGS = {
    "memory_total_mib": ("memory.total", "vram total memory (b)", "mem_usage.total_vram", "vram.size", "vram_total"),
    "memory_used_mib": ("memory.used", "vram total used memory (b)", "mem_usage.used_vram", "vram_used"),
    "utilization_pct": ("utilization.gpu", "gpu use (%)", "usage.gfx_activity", "gfx"),
    "temperature_c": (
        "temperature.gpu",
        *(f"temperature (sensor {sensor}) (c)" for sensor in ("edge", "junction")),
        "temperature.edge",
        "temperature.hotspot",
        "hotspot_temperature",
    ),
    "power_w": (
        *(f"power.draw{kind}" for kind in ("", ".average", ".instant")),
        *(f"{kind} graphics package power (w)" for kind in ("average", "current socket")),
        "power.socket_power",
        "power.average_socket_power",
        "power_usage",
    ),
}
_BASIC_FIELDS = tuple(names[0] for names in READINGS.values())
GPU_FIELDS = ("index", "uuid", "name", "driver_version", *_BASIC_FIELDS, "mig.mode.current")
PROCESS_FIELDS = ("gpu_uuid", "pid", "used_memory", "process_name")
_SENSORS = {
    "index": "index",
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
    (*_SENSORS, *_BASIC_FIELDS, *_FLAGS, "clocks_event_reasons.active"),
    (*_SENSORS, *_BASIC_FIELDS, "ecc.mode.current", "clocks_event_reasons.active"),
    (*_SENSORS, *_BASIC_FIELDS, "ecc.mode.current", "clocks_throttle_reasons.active"),
    ("index", *_BASIC_FIELDS),
)
_ALIASES = {"gpu_name": "name", "gpu_uuid": "uuid", "gpu_bus_id": "pci.bus_id", "gpu_serial": "serial"}
COLUMN = r"[A-Za-z][\w.-]*(?: \[[^],\n]*\])?"
_HEADER = re.compile(rf"\s*{COLUMN}(?:, ?{COLUMN})*\s*")
_FIELD = re.compile(r"index|name|uuid|pstate|[a-z]+[._].+")
# What the driver says between rows.
MESSAGE = re.compile(r"\s*(WARNING|Warning|ERROR|Unable to|Failed to|No devices|NVIDIA-SMI)\b")
_NUMBER = re.compile(r"\s*(-?\d{1,20}(?:\.\d{1,20})?)\s*(?:%|[A-Za-z°]{1,4})?\s*")


def number(text: str | None) -> float | None:
    """The number in `19818 MiB`; None for any form of N/A."""
    match = _NUMBER.fullmatch(text or "")
    if match is None:
        return None
    return float(match[1]) if "." in match[1] else int(match[1])


def _reading(row: Row, names: Sequence[str]) -> float | None:
    """Sizes are given in MiB, which is what amd-smi means by MB."""
    for name in names:
        if (value := number(row.get(name))) is not None:
            scale = 2**-20 if name.endswith("(b)") else 1024 if row[name].endswith("GB") else 1
            return round(value * scale, 2)
    return None


def _text(row: Row, *names: str) -> str | None:
    """An error comes in brackets, and rocm-smi gives a hexadecimal id for a name that it does not know."""
    text = next((row[name].strip() for name in names if name in row), "")
    return None if text in ("", "N/A", "Unknown Error") or text.startswith(("[", "0x")) else text


def gpus_of(rows: list[Row], vendor: str) -> list[Gpu]:
    return [_gpu(row, position, vendor) for position, row in enumerate(rows)]


def _gpu(row: Row, position: int, vendor: str) -> Gpu:
    index, serial = number(row.get("index")), row.get("unique id") or row.get("asic.asic_serial")
    return {
        "index": position if index is None else index,
        "uuid": _text(row, "uuid") if vendor == "nvidia" else amd_uuid(serial),
        "vendor": vendor,
        "name": _text(row, "name", "card series", "asic.market_name"),
        "driver": _text(row, "driver_version", "driver version", "driver.version"),
        **{key: _reading(row, names) for key, names in READINGS.items()},
        "mig": _TRUTH.get(row.get("mig.mode.current", "")),
        "processes": [],
    }


def query_rows(text: str, fields: Sequence[str] = ()) -> list[Row]:
    """Rows of a query's CSV by field name: those of its header if it has one, else `fields`."""
    rows = []
    for line in text.splitlines():
        names = [cell.partition("[")[0].strip() for cell in line.split(",")]
        if _HEADER.fullmatch(line) and any(map(_FIELD.fullmatch, names)):
            fields = [name if name in fields else _ALIASES.get(name, name) for name in names]
        elif fields and line.strip() and len(names) >= len(fields) and not MESSAGE.match(line):
            rows.append(dict(zip(fields, (cell.strip() for cell in line.split(",", len(fields) - 1)))))
    return rows


def parse_nvidia_sensors(line: str, fields: Sequence[str]) -> dict[str, Any]:
    """One row of a looping query. Empty for the events that the driver prints between rows."""
    cells = [cell.strip() for cell in line.split(",")]
    if len(cells) != len(fields) or not cells[0].isdecimal():
        return {}
    row = dict(zip(fields, cells))
    mask = re.fullmatch(r"0x[0-9a-fA-F]{1,16}", cells[-1])
    reading: Reading = {key: _reading(row, names) for key, names in READINGS.items()}
    reading |= {key: number(row.get(field)) for field, key in _SENSORS.items()}
    reading |= {key: _TRUTH.get(row.get(field, "")) for field, key in _FLAGS.items()}
    if row.get("ecc.mode.current", "").strip("[]") in ("N/A", "Not Supported"):
        reading["ecc"] = False
    return reading | {"throttle": int(mask[0], 16) if mask else None}


def parse_nvidia_processes(text: str) -> list[dict[str, Any]]:
    return [
        {
            "gpu": row.get("gpu_uuid"),
            "pid": number(row.get("pid")),
            "name": _text(row, "process_name"),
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


def _flat(section: dict[str, Any], prefix: str = "") -> Row:
    """`{"power": {"socket_power": {"value": 9, "unit": "W"}}}` becomes `{"power.socket_power": "9 W"}`."""
    row: Row = {}
    for key, value in section.items():
        name = prefix + key.lower()  # ROCm 6.1 changed the case.
        if isinstance(value, (str, int, float)):
            row[name] = str(value)
        elif isinstance(value, dict) and "value" in value:
            row[name] = f"{value['value']} {value.get('unit', '')}"
        elif isinstance(value, dict) and not prefix:
            row |= _flat(value, f"{name}.")
    return row


def amd_uuid(serial: object) -> str | None:
    """The id that ROCR_VISIBLE_DEVICES accepts. Consumer cards have none."""
    match = re.fullmatch(r"0x([0-9a-f]{1,16})", str(serial).lower())
    return f"GPU-{int(match[1], 16):016x}" if match and int(match[1], 16) else None


def rocm_smi_rows(text: str) -> list[Row]:
    sections: dict[str, Row] = {}
    for document in _documents(text):
        for key, section in document.items() if isinstance(document, dict) else ():
            if isinstance(section, dict):
                sections.setdefault(key, {}).update(_flat(section))
    cards = (key for key in sections if re.fullmatch(r"card\d{1,4}", key))
    return [sections.get("system", {}) | sections[key] | {"index": key[4:]} for key in cards]


def amd_smi_rows(text: str) -> list[Row]:
    """Merge the JSON of `amd-smi static`, `metric` and `monitor`, any of which may be missing."""
    cards: dict[int, dict[str, Any]] = {}
    for report in _documents(text):
        entries = report.get("gpu_data", [report]) if isinstance(report, dict) else report
        for entry in entries if isinstance(entries, list) else ():
            if isinstance(entry, dict) and isinstance(entry.get("gpu"), int):
                cards.setdefault(entry["gpu"], {}).update(entry)
    return [_flat(cards[index]) | {"index": str(index)} for index in sorted(cards)]
