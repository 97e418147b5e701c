"""Reads the history, summary and configuration in the `.wandb` file that W&B writes, online or offline."""

import json
import struct
import zlib
from pathlib import Path
from typing import Any

from agent.core.messages import message
from agent.results import keys
from agent.results.model import MAX_KEYS, MAX_SERIES, Results, Series, Setting
from agent.results.readers.base import Reader, Source
from agent.results.readers.documents import read_document
from agent.results.readers.libraries import with_trainer_names
from agent.results.settings import leaves, settings_in
from gpuexp.protobuf import fields, inside, integer

BLOCK_BYTES, MAX_RECORD_BYTES = 2**15, 2**24
_MAGIC = b":W&B\xe1\xbe\x00"
_HEADER = struct.Struct("<IHB")  # As in LevelDB's log: a checksum, a length, and which piece of a record this is.
_WHOLE, _FIRST, _LAST = 1, 2, 4
_HISTORY, _SUMMARY, _CONFIG, _RUN = 2, 3, 5, 17


def _items(record: bytes) -> dict[str, Any]:
    """Return the values of a history row, or of an update, by dotted path."""
    found: dict[str, Any] = {}
    for number, item in fields(record):
        if number == 1:
            parts = list(fields(item))
            name = ".".join(part.decode(errors="replace") for at, part in parts if at in (1, 2))
            if text := next((part for at, part in parts if at == 16), None):
                found.update(leaves(json.loads(text), name[: keys.MAX_KEY_CHARS]))
    media = tuple(name.removesuffix("_type") for name in found if name.endswith("._type"))
    return {name: value for name, value in found.items() if not name.startswith(media)}


class WandbReader(Reader):
    is_binary = True

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self._series: dict[str, Series] = {}
        self._settings: dict[str, Setting] = {}
        self._summary: dict[str, Any] = {}
        self._pieces: bytearray | None = None
        self._own_step: float | None = None
        self._damaged = 0

    @classmethod
    def accepts(cls, name: str, path: Path) -> bool:
        return name.endswith(".wandb")

    def advance(self, final: bool) -> None:
        with self.source.path.open("rb") as file:
            size = file.seek(0, 2)
            file.seek(0)
            if size >= len(_MAGIC) and file.read(len(_MAGIC)) != _MAGIC:
                raise ValueError("it is not a W&B log of a known version")
            self.offset = self.offset or min(len(_MAGIC), size - size % len(_MAGIC))
            while self.offset:
                file.seek(self.offset)
                room = BLOCK_BYTES - self.offset % BLOCK_BYTES
                used = self._read_block(block := file.read(room), is_whole=len(block) == room)
                self.offset += used
                if used < room:
                    break
        if final and (self.offset < size or self._pieces is not None):
            raise ValueError(f"it is cut off at byte {self.offset:,}")

    def _read_block(self, block: bytes, is_whole: bool) -> int:
        at = 0
        while at + _HEADER.size <= len(block):
            checksum, length, kind = _HEADER.unpack_from(block, at)
            end = at + _HEADER.size + length
            if end > len(block) and not is_whole:
                return at
            if zlib.crc32(block[at + _HEADER.size - 1 : end]) != checksum:
                self._damaged, self._pieces = self._damaged + any(block[at:]), None
                return len(block)
            if kind in (_WHOLE, _FIRST):
                self._pieces = bytearray()
            if self._pieces is not None:
                self._pieces += block[at + _HEADER.size : end] if len(self._pieces) < MAX_RECORD_BYTES else b""
                if kind in (_WHOLE, _LAST):
                    self._read_record(bytes(self._pieces))
                    self._pieces = None
            at = end
        return len(block) if is_whole else at

    def _read_record(self, record: bytes) -> None:
        try:
            for kind, body in fields(record):
                if kind == _HISTORY:
                    self._add_row({"_step": integer(inside(body, 2, 1))} | _items(body))
                elif kind == _SUMMARY and b"_timestamp" not in body and len(self._summary) < MAX_KEYS:
                    self._summary |= _items(body)  # One with a timestamp only repeats the history.
                elif kind in (_CONFIG, _RUN):
                    given = _items(inside(body, 4) if kind == _RUN else body)
                    self._settings |= settings_in({key: it for key, it in given.items() if not key.startswith("_")})
        except (ValueError, IndexError, RecursionError):
            self._damaged += 1

    def _add_row(self, row: dict[str, Any]) -> None:
        row = {
            name: float("nan") if value in ("NaN", "Infinity", "-Infinity") else value for name, value in row.items()
        }
        numbers = {name: value for name, value in row.items() if type(value) in (int, float)}
        counters = {name: it for name, it in numbers.items() if abs(it) < 1e18 and not keys.is_total(name)}
        if (axis := keys.axis_among(list(counters), "step")) and axis != "_step":
            self._own_step = counters[axis]
        step = counters.get("_step") if self._own_step is None else self._own_step
        for name, value in numbers.items():
            if not name.startswith("_") and (name in self._series or len(self._series) < MAX_SERIES):
                series = self._series.get(name) or self._series.setdefault(name, Series("step", self.source.name))
                series.add(step, value, seconds=counters.get("_runtime"))
                self._summary.pop(name, None)

    def results(self) -> Results:
        results = Results(self.source.name, dict(self._settings), dict(self._series))
        read_document({name: value for name, value in self._summary.items() if not name.startswith("_")}, results)
        if self._damaged:
            results.skipped.append((self.source.name, message("readers.damaged_records", count=self._damaged)))
        if len(self._series) == MAX_SERIES:
            results.skipped.append((self.source.name, message("readers.too_many_series", count=MAX_SERIES)))
        return with_trainer_names(results)
