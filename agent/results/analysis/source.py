"""A kernel's source, with each line's share of its stalls or wasted bytes."""

import posixpath
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

import msgspec

from agent.core.messages import Message, message

MAX_LINES, MAX_LINE_CHARS, MAX_FILES = 60, 160, 3
AROUND = 2  # Lines shown on each side of one that counts, where the source is too long to show whole.

Measure = Literal["stalls", "wasted_bytes"]


class Place(NamedTuple):
    file: str
    line: int


class SavedLine(msgspec.Struct):
    """A line as gpuexp/capture_source.py keeps it."""

    number: int
    text: str
    function: str = ""


@dataclass
class SourceLine:
    number: int
    text: str
    share: float  # Of the kernel's whole, from 0 to 1.


@dataclass
class SourceFile:
    file: str
    kernel: str
    measure: Measure
    lines: list[SourceLine]

    @property
    def title(self) -> Message:
        return message(f"analysis.source_{self.measure}", file=self.file, kernel=self.kernel)

    @property
    def listing(self) -> str:
        rows: list[str] = []
        for before, line in zip([None, *self.lines], self.lines, strict=False):
            if before and line.number > before.number + 1:
                rows.append(f"{'…':>12}")
            share = f"{line.share:.1%}" if line.share >= 0.0005 else ""
            rows.append(f"{share:>6} {line.number:>5}  {line.text}".rstrip())
        return "\n".join(rows)


class Sources:
    """The lines that a profile kept. `root` is the project's folder on the machine where it was made."""

    def __init__(self, files: Mapping[str, list[SavedLine]], root: str = "") -> None:
        self._files = {file: {line.number: line for line in lines} for file, lines in files.items()}
        self._root = f"{root}/" if root else None

    def line(self, place: Place) -> SavedLine:
        return self._files.get(place.file, {}).get(place.line) or SavedLine(place.line, "")

    def name(self, file: str) -> str:
        file = posixpath.normpath(file)
        return file.removeprefix(self._root) if self._root and file.startswith(self._root) else posixpath.basename(file)

    def label(self, place: Place) -> str:
        return f"{self.name(place.file)}:{place.line}"

    def annotate(self, kernel: str, measure: Measure, amounts: Mapping[Place, float], total: float) -> list[SourceFile]:
        """Return the functions that hold those places, starting with the file that has the largest share."""
        by_file: dict[str, dict[int, float]] = {}
        for place, amount in amounts.items():
            by_file.setdefault(place.file, {})[place.line] = round(amount / total, 4) if total else 0.0
        listed = []
        for file in sorted(by_file, key=lambda file: -sum(by_file[file].values()))[:MAX_FILES]:
            shares, saved = by_file[file], self._files.get(file, {})
            functions = {saved[number].function for number in shares if number in saved}
            numbers = {*shares, *(number for number, line in saved.items() if line.function in functions)}
            if len(numbers) > MAX_LINES:
                largest = sorted(shares, key=lambda number: -shares[number])[: MAX_LINES // (2 * AROUND + 1)]
                numbers &= {number + step for number in largest for step in range(-AROUND, AROUND + 1)}
            texts = {number: self.line(Place(file, number)).text.expandtabs(4)[:MAX_LINE_CHARS] for number in numbers}
            lines = [SourceLine(number, texts[number], shares.get(number, 0.0)) for number in sorted(numbers)]
            listed.append(SourceFile(self.name(file), kernel, measure, lines))
        return listed
