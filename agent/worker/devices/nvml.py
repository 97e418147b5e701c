"""Prints one JSON list of readings a second, for the GPUs whose UUIDs it is given. It exits if NVML is not there.

It is a program of its own, because a call into a stuck driver cannot be interrupted.
"""

from __future__ import annotations

import ctypes
import itertools
import json
import sys
import time
from ctypes import byref, c_int, c_uint, c_ulonglong, c_void_p
from typing import Any

NOT_SUPPORTED = 3
NO_SUCH_FUNCTION = (-1, 13, 25)  # Not in the library; FUNCTION_NOT_FOUND; ARGUMENT_VERSION_MISMATCH.
SLOW_EVERY = 5  # Seconds between readings of what seldom changes, and may be slow to read.
SM, MEMORY, SLOWDOWN, VOLATILE = 1, 2, 1, 0


class _Memory(ctypes.Structure):
    _fields_ = (("version", c_uint), *((name, c_ulonglong) for name in ("total", "reserved", "free", "used")))


class _Margin(ctypes.Structure):
    _fields_ = (("version", c_uint), ("degrees", c_int))


def _versioned(kind: Any, version: int) -> Any:
    return kind(version=ctypes.sizeof(kind) | version << 24)


class NvmlDevice:
    def __init__(self, library: Any, uuid: str) -> None:
        self._library, self._own, self._card = library, c_void_p(), c_void_p()
        if library.nvmlDeviceGetHandleByUUID(uuid.encode(), byref(self._own)):
            sys.exit(1)
        # A MIG slice has its own memory, but its sensors are its card's.
        if not uuid.startswith("MIG-") or self._call("DeviceHandleFromMigDeviceHandle", self._own, byref(self._card)):
            self._card = self._own

    def _call(self, name: str, *arguments: object) -> int:
        function = getattr(self._library, f"nvmlDeviceGet{name}", None)
        return -1 if function is None else int(function(*arguments))

    def _get(self, name: str, *selectors: int, kind: Any = c_uint, per: int = 1) -> float | None:
        """The first field of the answer. There is room for a second, which the utilisation has."""
        answer = (kind * 2)()
        if self._call(name, self._card, *selectors, answer):
            return None
        return int(answer[0]) if per == 1 else round(int(answer[0]) / per, 1)

    def _memory_mib(self) -> tuple[int | None, int | None]:
        """The total and the used, as nvidia-smi shows them. Version 1 counts the driver's reserve as used."""
        memory, old = _versioned(_Memory, 2), (c_ulonglong * 3)()
        error = self._call("MemoryInfo_v2", self._own, byref(memory))
        if not error:
            return memory.total // 2**20, memory.used // 2**20
        if error in NO_SUCH_FUNCTION and not self._call("MemoryInfo", self._own, old):
            return old[0] // 2**20, old[2] // 2**20
        return None, None

    def _slowdown_c(self) -> float | None:
        """From Ada on, a driver may give only the distance to the nearest threshold."""
        if threshold := self._get("TemperatureThreshold", SLOWDOWN):
            return threshold
        margin, now = _versioned(_Margin, 1), self._get("Temperature", 0)
        if now is None or self._call("MarginTemperature", self._card, byref(margin)):
            return None
        return now + int(margin.degrees)

    def read(self, slow_too: bool) -> dict[str, Any]:
        total, used = self._memory_mib()
        throttle = self._get("CurrentClocksEventReasons", kind=c_ulonglong)
        reading = {
            "utilization_pct": self._get("UtilizationRates") if self._card is self._own else None,
            "memory_used_mib": used,
            "power_w": self._get("PowerUsage", per=1000),
            "temperature_c": self._get("Temperature", 0),
            "clock_mhz": self._get("ClockInfo", SM),
            "memory_clock_mhz": self._get("ClockInfo", MEMORY),
            "throttle": self._get("CurrentClocksThrottleReasons", kind=c_ulonglong) if throttle is None else throttle,
        }
        return reading | {"memory_total_mib": total} | self._facts() if slow_too else reading

    def _facts(self) -> dict[str, Any]:
        mode, pending, failed = c_uint(), c_uint(), c_uint()
        ecc = self._call("EccMode", self._card, byref(mode), byref(c_uint()))
        remap = self._call("RemappedRows", self._card, byref(c_uint()), byref(c_uint()), byref(pending), byref(failed))
        return {
            "power_limit_w": self._get("EnforcedPowerLimit", per=1000),
            "slowdown_c": self._slowdown_c(),
            "ecc": {0: bool(mode.value), NOT_SUPPORTED: False}.get(ecc),
            "ecc_corrected": self._get("TotalEccErrors", 0, VOLATILE, kind=c_ulonglong),
            "ecc_uncorrected": self._get("TotalEccErrors", 1, VOLATILE, kind=c_ulonglong),
            "remap_pending": None if remap else bool(pending.value),
            "remap_failed": None if remap else bool(failed.value),
            "pcie_width": self._get("CurrPcieLinkWidth"),
            "pcie_max_width": self._get("MaxPcieLinkWidth"),
        }


def main(uuids: list[str]) -> None:
    library = ctypes.CDLL("libnvidia-ml.so.1")
    if library.nvmlInit_v2():
        sys.exit(1)
    devices, started = [NvmlDevice(library, uuid) for uuid in uuids], time.monotonic()
    for tick in itertools.count():
        print(json.dumps([device.read(tick % SLOW_EVERY == 0) for device in devices]), flush=True)
        time.sleep(1 - (time.monotonic() - started) % 1)


if __name__ == "__main__":
    main(sys.argv[1:])
