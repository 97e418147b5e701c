"""Reads every number in a JSON file, and a CSV or JSON Lines file as one series for each column."""

import csv
import json
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

from agent.core.messages import message
from agent.core.text import decode
from agent.results.curves import Series, axis_among
from agent.results.numbers import parse_number
from agent.results.readers.base import MAX_KEY_CHARS, MAX_LINE_BYTES, FileResults, ReadOptions, last_lines

MAX_DEPTH = 32
MAX_LIST_ITEMS = 100  # A longer list is a curve or raw data, and only its last item is a result.

MAX_COLUMNS = 64
MIN_BYTES = 2**18  # Read of a table even when earlier ones have used up the limit, to get its final values.

Row = dict[str, int | float | None]  # None for a cell that is empty or null.


@dataclass
class JsonReader:
    options: ReadOptions
    max_files: int = 1000

    def accepts(self, path: Path) -> bool:
        return path.suffix.lower() == ".json"

    def read(self, path: Path) -> FileResults:
        if path.stat().st_size > self.options.max_bytes:
            raise ValueError(f"it is larger than {self.options.max_bytes >> 20} MiB; raise max_result_mib")
        data = path.read_bytes()
        try:
            document = json.loads(data, strict=False)  # This also detects UTF-16 with no BOM.
        except UnicodeDecodeError:
            document = json.loads(decode(data), strict=False)
        return FileResults(numbers_in(document))


def numbers_in(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, int | float]]:
    if len(path) > MAX_DEPTH:
        raise ValueError(f"nested more than {MAX_DEPTH} deep")
    if isinstance(value, dict):
        for key, item in value.items():
            yield from numbers_in(item, (*path, key[:MAX_KEY_CHARS]))
    elif isinstance(value, list):
        for index in range(0 if len(value) <= MAX_LIST_ITEMS else len(value) - 1, len(value)):
            yield from numbers_in(value[index], (*path, str(index)))
    elif type(value) in (int, float):
        yield ".".join(path)[:MAX_KEY_CHARS], value


class TableReader:
    max_files = 20

    def __init__(self, options: ReadOptions) -> None:
        self._bytes_left = 4 * options.max_bytes  # For all tables together. They are streamed, unlike a JSON file.

    def accepts(self, path: Path) -> bool:
        return path.suffix.lower() in (".csv", ".tsv", ".jsonl", ".ndjson")

    def read(self, path: Path) -> FileResults:
        with path.open("rb") as file:
            if b"\0" in file.read(256):
                raise ValueError("it is UTF-16 or binary; write it as UTF-8")
        size, max_bytes = path.stat().st_size, max(self._bytes_left, MIN_BYTES)
        read_rows = csv_rows if path.suffix.lower() in (".csv", ".tsv") else json_rows
        results = _columns(read_rows(path, max_bytes))
        self._bytes_left -= size
        if size > max_bytes:
            results.skipped.append((None, message("readers.table_cut", mib=max_bytes / 2**20)))
        return results


def json_rows(path: Path, max_bytes: int) -> Iterator[Row]:
    for line in last_lines(path, max_bytes):
        with suppress(ValueError, RecursionError):  # A run that was killed leaves half a line.
            row = json.loads(decode(line), strict=False)
            nulls = [key for key, value in row.items() if value is None] if isinstance(row, dict) else []
            yield {**dict(numbers_in(row)), **dict.fromkeys(nulls)}


def _header_line(path: Path) -> str:
    """Return the first line that is not a comment. If that is data, return the last comment, as numpy writes it."""
    with path.open("rb") as file:
        lines = map(decode, file.read(MAX_LINE_BYTES).splitlines())
    comment = ""
    for line in filter(str.strip, lines):
        if not line.startswith("#"):
            is_data = any(parse_number(cell) is not None for cell in re.split("[,\t;]", line))
            return comment if comment and is_data else line
        comment = line
    return ""


def csv_rows(path: Path, max_bytes: int) -> Iterator[Row]:
    first_line = _header_line(path)
    delimiter = max(",\t;", key=first_line.count)
    try:
        header = [name.strip() for name in next(csv.reader([first_line], delimiter=delimiter), [])]
        names = [name.removeprefix("# ") for name in header]
        if names and all(parse_number(name) is not None for name in names):
            raise ValueError("its first line has no column names")
        for row in csv.reader(map(decode, last_lines(path, max_bytes)), delimiter=delimiter):
            cells = [cell.strip() for cell in row]
            if len(cells) == len(names) + 1 and not cells[-1]:  # Each cell was written with a comma after it.
                cells.pop()
            if len(cells) != len(names) or cells == header:
                continue
            if delimiter == ";":  # Then a comma is the decimal point.
                cells = [cell.replace(",", ".") for cell in cells]
            parsed = zip(names, cells, map(parse_number, cells), strict=True)
            yield {name: value for name, cell, value in parsed if name and (value is not None or not cell)}
    except csv.Error as error:
        raise ValueError(error) from error


def _axis(rows: list[Row]) -> str | None:
    """Return the column named like a step. Failing that, return the first if it is rising integers, such as sizes."""
    names = list(dict.fromkeys(name for row in rows for name, value in row.items() if value is not None))
    if (named := axis_among(names)) or len(names) < 2 or len(rows) < 2:
        return named
    integers = [value for row in rows if isinstance(value := row.get(names[0]), int)]
    return names[0] if len(integers) == len(rows) and integers == sorted(set(integers)) else None


def _columns(rows: Iterator[Row]) -> FileResults:
    """Collect the columns. A column that was filled in every row, and then stays empty, ends as NaN.

    pandas writes NaN as an empty cell, but so does a logger that fills other columns in other rows.
    """
    head = list(islice(rows, 50))
    axis, found, x = _axis(head), dict[str, Series](), None
    sparse, ended = set[str](), set[str]()  # Columns known to have gaps, and other columns that are now empty.
    for number, cells in enumerate(chain(head, rows)):
        row = {key: value for key, value in cells.items() if value is not None}
        # A further step of the same kind, as opposed to an evaluation's row.
        is_next = row.keys() <= found.keys() - sparse and (row.get(axis, x) != x if axis else bool(row))
        empty = (cells.keys() - row.keys()) & found.keys()
        sparse |= ended & row.keys()
        if not is_next:
            sparse |= empty - ended
        ended = (ended | empty) - sparse
        x = row.get(axis, x) if axis else None
        for key, value in row.items():
            if key not in found and len(found) < MAX_COLUMNS:
                found[key] = Series(axis or "")
                if number:
                    sparse.add(key)
            if key in found:
                found[key].add(x, value)
    # A column with one value may just be logged rarely, so keep that value. The first column is usually the loss:
    # if it goes empty, report NaN.
    first = next((key for key in found if key != axis), None)
    for key in ended:
        if found[key].count > 1 or key == first:
            found[key].last = math.nan
    return FileResults.of_series(found, axis)
