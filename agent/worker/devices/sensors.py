"""Follows the sensors of a run's GPUs, without starting a process for each reading.

Why an AMD GPU is throttled comes from the driver's binary `gpu_metrics` table, and is given as NVML's bits. The
layouts are in Linux's kgd_pp_interface.h, and the flags in amdgpu_smu.h. What a card lacks reads as all ones.
"""

from __future__ import annotations

import functools
import importlib.util
import json
import struct
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from agent.worker.devices import gpus, smi
from agent.worker.devices.smi import Gpu, Reading
from agent.worker.proc import read_file

_NVML = "agent.worker.devices.nvml"
FRESH_S, SILENCE_S, LONGEST_PAUSE_S = 2.5, 10, 300

POWER_CAP, SLOWDOWN, THERMAL = 0x4, 0x8, 0x20
# `gpu_metrics` 1.3, of the MI200 and Radeons: flags for power and current, for heat, and for the board's alarm lines.
_FLAGS_AT = 112
_FLAGS = {POWER_CAP: 2**32 - 1, THERMAL: 0xFFF << 32, SLOWDOWN: 0xF << 44}
_JUNCTION_FLAG = 1 << 36
# From 1.6, of the MI300: a count of ticks, then of those under PROCHOT, the power cap, and three kinds of heat.
_COUNTS_AT = {6: 32, 7: 40, 8: 40}
_COUNT_IDS = range(9, 15)
_COUNTED = (SLOWDOWN, POWER_CAP, THERMAL, THERMAL, THERMAL)
LEAST_SHARE = 0.01  # Of the time between two readings. A single tick disturbs no timing.

DRM = Path("/sys/class/drm")
NEAR_C = 5


class Nvidia:
    """One long-lived child: NVML if it loads, else nvidia-smi's loop with as many fields as this driver takes."""

    def __init__(self, chosen: list[Gpu]) -> None:
        self._chosen, self._closed = chosen, threading.Event()
        self._child: subprocess.Popen[bytes] | None = None
        self._latest: dict[int, tuple[float, Reading]] = {}
        self._heard_at = time.monotonic()
        self._thread = threading.Thread(target=self._follow, daemon=True)
        self._thread.start()

    def _follow(self) -> None:
        spec: Any = importlib.util.find_spec(_NVML)
        uuids = [str(gpu["uuid"]) for gpu in self._chosen]
        self._listen([sys.executable, "-ISc", spec.loader.get_source(_NVML), *uuids], _from_nvml)
        for fields in smi.SENSOR_QUERIES:
            query = ["--query-gpu=" + ",".join(fields), "--format=csv,noheader,nounits", "-lms", "1000"]
            self._listen([gpus.nvidia_smi() or "nvidia-smi", *query], functools.partial(self._from_smi, fields))

    def _from_smi(self, fields: Sequence[str], line: str) -> dict[int, Reading]:
        row = smi.parse_nvidia_sensors(line, fields)
        return {at: row for at, gpu in enumerate(self._chosen) if row and row["index"] == gpu["index"]}

    def _listen(self, command: list[str], parse: Callable[[str], dict[int, Reading]]) -> None:
        """Keep the command running until closed, or return if it exits without ever giving a reading."""
        pause_s = 0
        while not self._closed.wait(pause_s):
            self._heard_at, pause_s = time.monotonic(), min(2 * pause_s or 1, LONGEST_PAUSE_S)
            try:
                pipes: Any = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
                self._child = child = subprocess.Popen(command, **pipes)
            except OSError:
                return
            with child:  # This waits for its death, so that a second is never started beside one that is stuck.
                if self._closed.is_set():
                    child.kill()
                for line in child.stdout or ():
                    for at, reading in parse(line.decode(errors="replace")).items():
                        self._heard_at, pause_s = time.monotonic(), 1
                        self._latest[at] = self._heard_at, self._latest.get(at, (0, {}))[1] | reading
            if child.returncode >= 0 and not self._latest:
                return

    def read(self) -> list[Reading]:
        """Return the latest readings, without blocking. A GPU with no fresh reading gets an empty one."""
        now = time.monotonic()
        if self._child and now - self._heard_at > SILENCE_S:
            self._child.kill()
        latest = (self._latest.get(at, (0.0, {})) for at in range(len(self._chosen)))
        return [reading if now - heard_at < FRESH_S else {} for heard_at, reading in latest]

    def close(self) -> None:
        self._closed.set()
        if self._child:
            self._child.kill()
        self._thread.join(1)


def _from_nvml(line: str) -> dict[int, Reading]:
    try:
        return dict(enumerate(json.loads(line)))
    except ValueError:
        return {}


def follow(chosen: list[Gpu]) -> Nvidia | Amd:
    return Nvidia(chosen) if chosen and chosen[0]["vendor"] == "nvidia" else Amd(chosen)


class Throttle:
    def __init__(self) -> None:
        self._counts: Sequence[int | None] = ()

    def read(self, table: bytes, junction_is_hot: bool) -> int | None:
        """None if the table does not say. Counts need two readings."""
        try:
            major, minor = struct.unpack_from("<2xBB", table)
            if (major, minor) == (1, 3):
                return _from_flags(_number(table, _FLAGS_AT, 8), junction_is_hot)
            before, self._counts = self._counts, _counts(table, minor) if major == 1 else ()
        except struct.error:
            return None
        grown = [None if old is None or new is None else new - old for old, new in zip(before, self._counts)]
        ticks, *spent = grown or [None]
        if not ticks or ticks < 0 or all(count is None for count in spent):
            return None
        return sum({bit for bit, count in zip(_COUNTED, spent) if count and count >= LEAST_SHARE * ticks})


def _number(table: bytes, at: int, size: int) -> int | None:
    (raw,) = struct.unpack_from(f"{size}s", table, at)
    return None if raw == b"\xff" * size else int.from_bytes(raw, "little")


def _from_flags(flags: int | None, junction_is_hot: bool) -> int | None:
    if flags is None:
        return None
    if not junction_is_hot:  # RDNA 3 and 4 raise this flag even when idle.
        flags &= ~_JUNCTION_FLAG
    return sum(bit for bit, mask in _FLAGS.items() if flags & mask)


def _counts(table: bytes, minor: int) -> list[int | None]:
    if minor in _COUNTS_AT:
        return [_number(table, _COUNTS_AT[minor] + 4 * place, 4) for place in range(len(_COUNT_IDS))]
    if minor != 9:
        return []
    # In 1.9 each field follows a word that gives its type, its id and its number of values.
    fields, at = {}, 8
    for _ in range(struct.unpack_from("<4xI", table)[0]):
        (word,) = struct.unpack_from("<Q", table, at)
        size = 1 << (word >> 21 & 3)
        fields[word >> 10 & 0x3FF] = _number(table, at + 8, size)
        at += 8 + size * (word & 0x3FF)
    return [fields.get(key) for key in _COUNT_IDS] if at == len(table) else []


class Amd:
    """Reads sysfs: rocm-smi is a Python program, and would cost a good part of a core."""

    def __init__(self, chosen: list[Gpu]) -> None:
        cards = sorted({path.parent.resolve() for path in DRM.glob("card*/device/gpu_busy_percent")})
        named = {smi.amd_uuid(f"0x{_text(card / 'unique_id')}"): card for card in cards}
        by_place = dict(enumerate(cards))
        found = (named.get(gpu["uuid"]) if gpu["uuid"] else by_place.get(gpu["index"]) for gpu in chosen)
        self._cards = [card and (card, next(card.glob("hwmon/hwmon*"), None), Throttle()) for card in found]

    def read(self) -> list[Reading]:
        return [_read_card(*card) if card else {} for card in self._cards]

    def close(self) -> None:
        pass


def _text(path: Path) -> str:
    return read_file(path).decode(errors="replace").strip()


def _read_card(card: Path, monitor: Path | None, throttle: Throttle) -> Reading:
    def first(folder: Path | None, per: float, *names: str) -> float | None:
        texts = (_text(folder / name) for name in names) if folder else ()
        return next((round(int(text) / per, 1) for text in texts if text.isdecimal()), None)

    errors = dict(line.partition(":")[::2] for line in _text(card / "ras/umc_err_count").splitlines())
    sensor = "temp1" if first(monitor, 1, "temp1_input") is not None else "temp2"  # The edge, else the junction.
    junction_c, critical_c = (first(monitor, 1e3, f"temp2_{name}") for name in ("input", "crit"))
    is_hot = bool(junction_c and critical_c and junction_c >= critical_c - NEAR_C)
    return {
        "utilization_pct": first(card, 1, "gpu_busy_percent"),
        "memory_used_mib": first(card, 2**20, "mem_info_vram_used"),
        "memory_total_mib": first(card, 2**20, "mem_info_vram_total"),
        "power_w": first(monitor, 1e6, "power1_average", "power1_input"),
        "power_limit_w": first(monitor, 1e6, "power1_cap"),
        "temperature_c": first(monitor, 1e3, f"{sensor}_input"),
        "slowdown_c": first(monitor, 1e3, f"{sensor}_crit"),
        "clock_mhz": first(monitor, 1e6, "freq1_input"),
        "memory_clock_mhz": first(monitor, 1e6, "freq2_input"),
        "throttle": throttle.read(read_file(card / "gpu_metrics"), is_hot),
        "ecc": bool(errors) or None,
        "ecc_corrected": smi.number(errors.get("ce")),
        "ecc_uncorrected": smi.number(errors.get("ue")),
        "pcie_width": first(card, 1, "current_link_width"),
        "pcie_max_width": first(card, 1, "max_link_width"),
    }
