"""Reads AMD's sensors from sysfs: rocm-smi is a Python program, and would cost a good part of a core."""

from __future__ import annotations

from pathlib import Path

from agent.worker.devices import smi
from agent.worker.devices.amd_throttle import Throttle
from agent.worker.devices.smi import Gpu, Reading
from agent.worker.proc import read_file

DRM = Path("/sys/class/drm")
NEAR_C = 5


class Amd:
    def __init__(self, chosen: list[Gpu]) -> None:
        cards = sorted({path.parent.resolve() for path in DRM.glob("card*/device/gpu_busy_percent")})
        named = {smi.amd_uuid(f"0x{_text(card / 'unique_id')}"): card for card in cards}
        by_place = dict(enumerate(cards))
        found = (named.get(gpu["uuid"]) if gpu["uuid"] else by_place.get(gpu["index"]) for gpu in chosen)
        self._cards = [card and (card, next(card.glob("hwmon/hwmon*"), None), Throttle()) for card in found]

    def read(self) -> list[Reading]:
        return [_read(*card) if card else {} for card in self._cards]

    def close(self) -> None:
        pass


def _text(path: Path) -> str:
    return read_file(path).decode(errors="replace").strip()


def _read(card: Path, monitor: Path | None, throttle: Throttle) -> Reading:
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
