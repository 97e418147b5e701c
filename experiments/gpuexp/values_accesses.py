"""Counts what one line of a Triton kernel loads or stores. numpy comes with Triton's interpreter, which runs on it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

SECTOR_BYTES, WARP_LANES = 32, 32
MAX_REMEMBERED = 2**22  # Addresses of one program. Past that, its history starts again.
_NARROWER = {
    "fp64": ("uint8", "float16", "float32"),
    "fp32": ("uint8", "float16", "bfloat16"),
    "int64": ("uint8", "int16", "int32"),
    "int32": ("uint8", "int16"),
}
Array = Any


@dataclass(eq=False)
class Counts:
    """Of one load or store in the source, with one tensor."""

    accesses: int = 0
    lanes: int = 0  # In accesses of at least a warp, with those that are masked off.
    masked: int = 0
    elements: int = 0  # Distinct within each access.
    sectors: int = 0
    needed_sectors: int = 0
    repeated: int = 0
    overwritten: int = 0
    compared: int = 0
    unchanged: int = 0
    outside: int = 0
    first_outside: str = ""
    examined: int = 0  # The elements behind `value` and `fits`.
    value: str | None = None  # The one value that they all had.
    fits: list[str] = field(default_factory=list)

    def count_addresses(self, active: Array, lanes: int, element_bytes: int) -> Array:
        """Return the distinct addresses, in order."""
        self.accesses += 1
        if lanes >= WARP_LANES:
            self.lanes += lanes
            self.masked += lanes - active.size
        if active.size > 1 and not (active[1:] > active[:-1]).all():
            active = np.sort(active)
            active = active[np.concatenate(([True], active[1:] != active[:-1]))]
        if active.size:
            sectors = active // SECTOR_BYTES
            self.elements += active.size
            self.sectors += 1 + int(np.count_nonzero(sectors[1:] != sectors[:-1]))
            self.needed_sectors += -(-active.size * element_bytes // SECTOR_BYTES)
        return active

    def count_values(self, values: Array, distinct: int, dtype: str) -> None:
        if distinct < 2:  # A scalar is one value by nature, and no cheaper in a narrower type.
            return
        if not self.examined:
            self.value, self.fits = _shown(values[:1], dtype), list(_NARROWER.get(dtype, ()))
        self.examined += distinct
        if self.value is not None:
            bits = as_bits(values)
            if _shown(values[:1], dtype) != self.value or not (bits == bits[0]).all():
                self.value = None
        self.fits = [name for name in self.fits if _fits(values, name)]


def as_bits(values: Array) -> Array:
    return values.view(f"u{values.itemsize}")


def from_bfloat16(bits: Array) -> Array:
    return (np.asarray(bits, np.uint32) << np.uint32(16)).view(np.float32)


def to_bfloat16(values: Array) -> Array:
    """Return the bits of the nearest value, or at a tie, of the even one."""
    values = np.asarray(values, np.float32)
    bits = values.view(np.uint32).astype(np.int64)
    return np.where(np.isnan(values), 0x7FFF, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)


def _shown(one: Array, dtype: str) -> str:
    if dtype == "bf16":
        one = from_bfloat16(one)
    return f"{int(one[0]):#x}" if dtype.startswith("fp8") and one[0] else str(one[0])


def _fits(values: Array, name: str) -> bool:
    if name == "bfloat16":
        return not (as_bits(values) & 0xFFFF).any()
    with np.errstate(all="ignore"):
        return bool((values.astype(name) == values).all())


class History:
    """One program's accesses to one tensor, from which each address's sequence of loads and stores is read."""

    def __init__(self) -> None:
        self._accesses: list[tuple[Counts, bool, Array, int]] = []
        self._size = 0

    def add(self, counts: Counts, is_store: bool, addresses: Array) -> None:
        self._accesses.append((counts, is_store, addresses, counts.accesses))
        self._size += addresses.size
        if self._size > MAX_REMEMBERED:
            self.settle()

    def settle(self) -> None:
        """Count each load that follows a load of its address, and each store that a store follows."""
        accesses, self._accesses, self._size = self._accesses, [], 0
        if len(accesses) < 2:
            return
        addresses = np.concatenate([access[2] for access in accesses])
        order = np.argsort(addresses, kind="stable")
        ordered = addresses[order]
        again = np.flatnonzero(ordered[1:] == ordered[:-1])
        if not again.size:
            return
        owners = np.repeat(np.arange(len(accesses)), [access[2].size for access in accesses])
        earlier, later = owners[order[again]], owners[order[again + 1]]
        stores = np.array([access[1] for access in accesses])
        sites, passes = np.array([(id(access[0]), access[3]) for access in accesses]).T
        # A line that comes back to a tile after others, as in a persistent matmul, could not have kept them all.
        avoidable = (sites[earlier] != sites[later]) | (passes[later] - passes[earlier] == 1)
        repeated = np.bincount(later[avoidable & ~stores[earlier] & ~stores[later]], minlength=len(accesses))
        overwritten = np.bincount(earlier[stores[earlier] & stores[later]], minlength=len(accesses))
        for (counts, *_), loads, writes in zip(accesses, repeated.tolist(), overwritten.tolist()):
            counts.repeated += loads
            counts.overwritten += writes
