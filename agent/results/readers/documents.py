"""Reads every number in a JSON file."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from agent.core.text import decode
from agent.results.readers.base import MAX_KEY_CHARS, FileResults, ReadOptions

MAX_DEPTH = 32
MAX_LIST_ITEMS = 100  # A longer list is a curve or raw data, and only its last item is a result.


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
