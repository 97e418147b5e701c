"""Reads the scalars and hyperparameters in a TensorBoard event file."""

import json
import struct
from contextlib import suppress
from pathlib import Path

from agent.core.messages import message
from agent.results import keys
from agent.results.model import MAX_SERIES, Results, Series, Setting
from agent.results.readers.base import CHUNK_BYTES, Reader, Source
from agent.results.readers.libraries import with_trainer_names
from agent.results.settings import settings_in
from gpuexp.protobuf import fields, inside, integer

MAX_RECORD_BYTES = 2**20  # A larger one is an image or a graph.
_FLOAT, _DOUBLE, _UINT = struct.Struct("<f"), struct.Struct("<d"), struct.Struct("<I")
_TRAINER_SETTINGS = ("args/text_summary", "model_config/text_summary")


def _masked(crc: int) -> int:
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


class TensorBoardReader(Reader):
    max_files, is_binary = 1000, True

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self._series: dict[str, Series] = {}
        self._settings: dict[str, Setting] = {}
        self._others: dict[str, None] = {}  # The tags of what is not a scalar.
        self._lengths: dict[bytes, int] = {}  # By each record's header that has been checked.
        self._known: dict[bytes, Series] = {}  # By all that lies between a plain scalar's step and its value.
        self._began: float | None = None
        self._damaged = 0
        self._is_full = False

    @classmethod
    def accepts(cls, name: str, path: Path) -> bool:
        return "tfevents" in path.name and not name.endswith(".profile-empty")

    def advance(self, final: bool) -> None:
        with self.source.path.open("rb") as file:
            size = file.seek(0, 2)
            while self.offset < size:
                file.seek(self.offset)
                if not (used := self._read_records(file.read(2 * CHUNK_BYTES), size - self.offset)):
                    break
                self.offset += used
        if final and self.offset < size:
            raise ValueError(f"it is cut off at byte {self.offset:,}")

    def _read_records(self, data: bytes, available: int) -> int:
        """Read the whole records in `data`, and return their bytes. This loop sets the speed of the reader."""
        from google_crc32c import value as crc32c

        lengths, known, size, at = self._lengths, self._known, len(data), 0
        as_float, as_double, as_uint = _FLOAT.unpack_from, _DOUBLE.unpack_from, _UINT.unpack_from
        while at + 12 <= size:
            if (length := lengths.get(header := data[at : at + 12])) is None:
                if _masked(crc32c(header[:8])) != as_uint(header, 8)[0]:
                    raise ValueError(f"it is damaged at byte {self.offset + at:,}")
                length = lengths[header] = int.from_bytes(header[:8], "little")
            end = at + 12 + length
            if end + 4 > size:
                return end + 4 if length > MAX_RECORD_BYTES and end + 4 <= available else at
            event, at = data[at + 12 : end], end + 4
            crc = crc32c(event)
            if ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF != as_uint(data, end)[0]:
                self._damaged += 1
                continue
            series, step, place = None, 0, 9
            if 20 < length < 400 and event[0] == 9:
                if event[9] == 16:
                    shift, place = 0, 10
                    while (byte := event[place]) > 127 and place < 18:
                        step, shift, place = step | (byte & 127) << shift, shift + 7, place + 1
                    step, place = step | byte << shift, place + 1
                series = known.get(event[place:-4])
            if series is None or step < series.steps[-1]:
                self._read_event(event, place)
            else:
                series.steps.append(step)
                series.values.append(as_float(event, length - 4)[0])
                series.seconds.append(as_double(event, 1)[0] - (self._began or 0))
        return at

    def _read_event(self, event: bytes, after_step: int) -> None:
        try:
            parts = dict(fields(event))
            moment = _DOUBLE.unpack(parts[1])[0] if 1 in parts else 0.0
            self._began = self._began or moment
            values = [dict(fields(value)) for _, value in fields(parts.get(5, b""))]
            for value in values:
                tag = value.get(1, b"").decode(errors="replace")[: keys.MAX_KEY_CHARS]
                if (scalar := self._scalar(tag, value)) is None:
                    continue
                if tag not in self._series and len(self._series) == MAX_SERIES:
                    self._is_full = True
                    continue
                series = self._series.setdefault(tag, Series("step", self.source.name, is_float32=len(scalar) == 4))
                number = (_FLOAT if len(scalar) == 4 else _DOUBLE).unpack(scalar)[0]
                series.add(integer(parts.get(2, b"")), number, seconds=moment - self._began)
                series.exact = None
                if len(values) == 1 and list(value) == [1, 2] and event[after_step] == 42 and event.endswith(scalar):
                    self._known[event[after_step:-4]] = series
        except (ValueError, IndexError, struct.error):
            self._damaged += 1

    def _scalar(self, tag: str, value: dict[int, bytes]) -> bytes | None:
        """Return the bytes of a value's one float, in the old form or as a tensor. Take settings from the others."""
        if 2 in value:
            return value[2]
        tensor = dict(fields(value.get(8, b"")))
        width = {1: 4, 2: 8}.get(integer(tensor.get(1, b"")))
        number = tensor.get(4) or tensor.get(5) or tensor.get(6) or b""
        if len(number) == width and tag not in self._others:
            return number
        if tag in _TRAINER_SETTINGS:
            with suppress(ValueError, RecursionError):
                self._settings = settings_in(json.loads(tensor.get(8, b""))) | self._settings
        elif tag == "_hparams_/session_start_info":
            for number_of_field, entry in fields(inside(value.get(9, b""), 1, 2, 3)):
                if number_of_field == 1:
                    self._settings |= settings_in(
                        {inside(entry, 1).decode(errors="replace"): _hparam(inside(entry, 2))}
                    )
        elif not tag.startswith("_hparams_") and len(self._others) < MAX_SERIES:
            self._others[tag] = None
        return None

    def results(self) -> Results:
        results = Results(self.source.name, dict(self._settings), dict(self._series))
        if self._others:
            results.skipped.append((", ".join(list(self._others)[:5]), message("readers.no_scalars")))
        if self._damaged:
            results.skipped.append((self.source.name, message("readers.damaged_records", count=self._damaged)))
        if self._is_full:
            results.skipped.append((self.source.name, message("readers.too_many_series", count=MAX_SERIES)))
        return with_trainer_names(results)


def _hparam(value: bytes) -> Setting:
    kinds = dict(fields(value))
    if 2 in kinds:
        number: float = _DOUBLE.unpack(kinds[2])[0]
        return int(number) if number.is_integer() else number
    return kinds[3].decode(errors="replace") if 3 in kinds else bool(integer(kinds[4])) if 4 in kinds else None
