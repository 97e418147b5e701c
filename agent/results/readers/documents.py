"""The numbers in a JSON document, and the rows of a CSV or JSON Lines file."""

import csv
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from agent.core.text import decode
from agent.results.series import MAX_LINE_BYTES, axis_among, last_lines, parse_number

MAX_DEPTH, MAX_KEY_CHARS = 32, 200
# A longer list is a curve or raw data, and only its last item is a result.
MAX_LIST_ITEMS = 100

Row = dict[str, int | float | None]  # None for a cell that is empty or null.


def axis_of(rows: list[Row]) -> str | None:
    """A column named like a step; else the first, if it is whole numbers that rise, as a swept size does."""
    names = list(dict.fromkeys(name for row in rows for name, value in row.items() if value is not None))
    first = [0.0 if (value := row.get(names[0])) is None else value for row in rows] if len(names) > 1 else []
    rises = len(first) > 1 and all(type(value) is int for value in first) and first == sorted(set(first))
    return axis_among(names) or (names[0] if rises else None)


def json_rows(path: Path, max_bytes: int) -> Iterator[Row]:
    for line in last_lines(path, max_bytes):
        with suppress(ValueError, RecursionError):  # As the last line is, of a run that was killed.
            row = json.loads(decode(line).removeprefix("\ufeff"), strict=False)
            nulls = [key for key, value in row.items() if value is None] if isinstance(row, dict) else []
            yield {**dict(numbers_in(row, ())), **dict.fromkeys(nulls)}


def _title(lines: list[str]) -> str:
    """The first line that is no comment; but numpy.savetxt writes the names as the last comment."""
    first = next((number for number, line in enumerate(lines) if not line.startswith("#")), None)
    if first is None:
        return ""
    is_data = any(parse_number(cell) is not None for cell in re.split("[,\t;]", lines[first]))
    return lines[first - 1 if first and is_data else first]


def csv_rows(path: Path, max_bytes: int) -> Iterator[Row]:
    with path.open("rb") as file:
        lines = [decode(line).removeprefix("\ufeff") for line in file.read(MAX_LINE_BYTES).splitlines()]
    title = _title([line for line in lines if line.strip()])
    delimiter = max(",\t;", key=title.count)
    try:
        names = [name.strip() for name in next(csv.reader([title], delimiter=delimiter), [])]
        header = [name.removeprefix("# ") for name in names]
        if header and all(parse_number(name) is not None for name in header):
            raise ValueError("its first line names no columns")
        for cells in csv.reader(map(decode, last_lines(path, max_bytes)), delimiter=delimiter):
            if len(cells) == len(header) + 1 and not cells[-1].strip():  # Each cell was written with a comma after it.
                cells.pop()
            if len(cells) == len(header) and [cell.strip().removeprefix("\ufeff") for cell in cells] != names:
                # Where semicolons part the cells, a comma is the decimal point.
                numbers = (parse_number(cell.replace(",", ".") if delimiter == ";" else cell) for cell in cells)
                each = zip(header, cells, numbers, strict=True)
                yield {name: value for name, cell, value in each if name and (value is not None or not cell.strip())}
    except csv.Error as error:
        raise ValueError(error) from error


def load_json(path: Path, max_mib: int) -> Any:
    if path.stat().st_size > max_mib * 2**20:
        raise ValueError(f"larger than {max_mib} MiB (max_result_mib)")
    data = path.read_bytes()
    try:
        return json.loads(data, strict=False)
    except UnicodeDecodeError:
        return json.loads(decode(data), strict=False)


def numbers_in(value: Any, path: tuple[str, ...]) -> Iterator[tuple[str, int | float]]:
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
