"""What a reader is given and what it returns."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol, Self

from agent.core.messages import Message
from agent.results.curves import Series

MAX_LINE_BYTES = 2**16
MAX_KEY_CHARS = 200


@dataclass(frozen=True)
class ReadOptions:
    max_bytes: int  # The setting `max_result_mib`.
    patterns: dict[str, str]  # Those of --metric when the log is read, and otherwise empty.


@dataclass
class FileResults:
    values: Iterable[tuple[str, int | float]] = ()  # Each key with its final value.
    curves: dict[str, Series] = field(default_factory=dict)
    skipped: list[tuple[str | None, Message]] = field(default_factory=list)  # A key, or None for the file, and why.

    @classmethod
    def of_series(cls, found: dict[str, Series], axis: str | None) -> Self:
        """Make each series a value and a curve. The axis, such as `step`, is only a value, and comes last."""
        keys = sorted(found, key=lambda key: key == axis)
        return cls([(key, found[key].last) for key in keys], {key: found[key] for key in keys if key != axis})


class Reader(Protocol):
    max_files: int  # Of one run.

    def accepts(self, path: Path) -> bool:
        """Return whether to read this file, which is the run's log or one of its outputs."""

    def read(self, path: Path) -> FileResults:
        """Read the file. Raise `ValueError`, with the reason, if it is malformed."""


def last_lines(path: Path, max_bytes: int) -> Iterator[bytes]:
    """Yield the lines in a file's last `max_bytes`, in flat memory. A carriage return ends a line too."""
    with path.open("rb") as file:
        cut, rest = file.seek(max(path.stat().st_size - max_bytes, 0)) > 0, b""
        while chunk := file.read(2**20):
            *lines, rest = (rest + chunk).replace(b"\r", b"\n").split(b"\n")
            yield from (line for line in lines[cut:] if line and len(line) <= MAX_LINE_BYTES)
            cut = cut and not lines
            if len(rest) > MAX_LINE_BYTES:
                cut, rest = True, b""
        if rest and not cut:
            yield rest
