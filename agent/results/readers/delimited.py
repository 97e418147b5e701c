"""Reads CSV and TSV as people save them: under a title, with two header rows, in a fence, or with decimal commas."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice, pairwise, zip_longest
from pathlib import Path

from agent.core.messages import message
from agent.core.text import decode, printable
from agent.results import keys
from agent.results.cells import UNIT, Mark, mark_of, parse_cell
from agent.results.model import Results
from agent.results.readers.base import LineReader, Source
from agent.results.readers.rows import Rows, is_long_heading

HEAD_LINES = 200
MAX_QUOTED_LINES = 100
_NOT_DATA = re.compile(r"\s*(```|~~~|[-=+:|\s]*$|[,;\s\"\x1a]*$)")
_SEPARATOR = re.compile(r'(?i)"?sep=(.)"?[,;\s]*$')
Line = tuple[str, int, bool]  # Its text, its number, and whether it has its ending.


def _cells(text: str, delimiter: str) -> list[str]:
    if delimiter == " ":
        return text.split()
    if delimiter == "|":
        text = text.strip().removeprefix("|").removesuffix("|")
    try:
        cells = next(csv.reader([text], delimiter=delimiter, skipinitialspace=True)) if '"' in text else None
    except csv.Error as error:
        raise ValueError(error) from error
    return [cell.strip() for cell in cells or text.split(delimiter)]


def _is_data(cells: list[str]) -> bool:
    return any(not isinstance(parse_cell(cell), str | None) for cell in cells)


def _filled(cells: list[str]) -> int:
    return sum(map(bool, cells))


def _delimiter(lines: list[str]) -> str:
    """Return the first that most lines have. A comma comes late, since it may be a decimal mark."""
    for delimiter in "\t;|,":
        if 2 * sum(len(_cells(line, delimiter)) > 1 for line in lines) >= len(lines):
            return delimiter
    spaced = [line.split() for line in lines if len(line.split()) > 1 and all(_is_data([it]) for it in line.split())]
    return " " if 2 * len(spaced) >= len(lines) else ","


def _header_row(rows: list[list[str]]) -> int | None:
    """Return the fullest row of words that has data under it."""
    found: int | None = None
    for at, (row, below) in enumerate(pairwise(rows)):
        if not _is_data(row) and _is_data(below) and (found is None or _filled(row) > _filled(rows[found])):
            found = at
        elif found is not None and at > found + 1 and _filled(rows[found]) >= max(len(row) - 1, 2):
            break
    return None if found is None else _above_text_rows(rows, found)


def _above_text_rows(rows: list[list[str]], at: int) -> int:
    """Return the real header if the row `at` is data that has only words, as `model,resnet` under `metric,value`."""
    top = at
    while top and len(set(filter(None, rows[top - 1]))) == len(rows[at]) > 1 and not _is_data(rows[top - 1]):
        top -= 1
    is_known = any(keys.is_measure(name) or keys.is_counter(name) or keys.is_size(name) for name in rows[at])
    return top if is_long_heading(rows[top]) or not is_known else at


def _is_units(cells: list[str]) -> bool:
    units = [cell.strip("()[]") for cell in cells if cell.strip("-–#")]
    is_unit = ((UNIT.fullmatch(unit) and len(unit) > 1) or unit in ("s", "%", "x", "W") for unit in units)
    return bool(units) and (all(is_unit) or all(re.fullmatch(r"[(\[]\D*[)\]]|-?", cell) for cell in cells))


def _names(upper: list[str], lower: list[str]) -> list[str]:
    """Join a header of two rows, where the lower row alone does not name the columns."""
    counts, names, group = Counter(lower), [], ""
    for above, name in zip_longest(upper, lower, fillvalue=""):
        group = above or group
        is_needed = counts[name] > 1 or (keys.phase_of_word(group) and not keys.axis_of(name))
        names.append(f"{group}.{name}" if name and group and is_needed else name or above)
    return names


class DelimitedReader(LineReader):
    has_rows = True

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self._rows = Rows(source.name)
        self._names: list[str] = []
        self._delimiter = ","
        self._marks: list[Mark | None] = []  # For each column. None where `1,200` could mean either.
        self._quoted: list[Line] = []
        self._problems: dict[str, tuple[str, dict[str, object]]] = {}
        self._first_line = 0

    @classmethod
    def accepts(cls, name: str, path: Path) -> bool:
        if name.lower().endswith((".csv", ".tsv")):
            return True
        if not name.lower().endswith((".log", ".txt")):
            return False
        with path.open("rb") as file:  # Keras's CSVLogger is often given such a name.
            return bool(re.match(rb"(epoch|step|iter\w*)([,;\t])[\w/@. -]+(\2[\w/@. -]+)*\r?\n\d+\2", file.read(4096)))

    def advance(self, final: bool) -> None:
        lines = self._lines(final)
        if not self._names:
            head = list(islice(lines, HEAD_LINES))
            data = self._read_head(head, final)
            if not self._names:
                self.offset, self.line, self._quoted = 0, 1, []
                return
            lines = chain(data, lines)
        for text, number, ended in lines:
            if number >= self._first_line and not text.startswith("#"):
                self._add(_cells(text, self._delimiter), number, ended)

    def _lines(self, final: bool) -> Iterator[Line]:
        """Yield the lines that may hold cells. A quoted cell may have line breaks."""
        for line, ended in self.lines(final):
            if b"\0" in line:
                raise ValueError(f"line {self.line} is binary, or UTF-16 with no byte-order mark; write it as UTF-8")
            if not self._first_line and (self.offset > self.source.earlier or not self.source.earlier):
                self._first_line = self.line
            text = printable(decode(line)) if b"\x1b" in line else decode(line)
            if self._quoted or (text.count('"') % 2 and re.search(r'(^|[,;\t])"', text)):
                self._quoted.append((text, self.line, ended))
                text = " ".join(part for part, _, _ in self._quoted)
                if len(self._quoted) > MAX_QUOTED_LINES:
                    raise ValueError(f"a quote that opens on line {self._quoted[0][1]} never closes")
                if text.count('"') % 2:
                    continue
                self._quoted = []
            if not _NOT_DATA.match(text):
                yield text, self.line if self._first_line else -1, ended
        if final and self._quoted:
            raise ValueError(f"a quote that opens on line {self._quoted[0][1]} never closes")

    def _read_head(self, head: list[Line], final: bool) -> list[Line]:
        """Find the delimiter, the header and the decimal mark. Return the lines under the header."""
        stated = next((match[1] for text, _, _ in head[:3] if (match := _SEPARATOR.match(text))), None)
        head = [line for line in head if not _SEPARATOR.match(line[0])]
        plain = [text for text, _, _ in head if not text.startswith("#")]
        if not plain:
            return []
        self._delimiter = stated or _delimiter(plain)
        # numpy writes the header as the last comment.
        first = next(at for at, line in enumerate(head) if not line[0].startswith("#"))
        is_commented = first > 0 and _is_data(_cells(plain[0], self._delimiter))
        head = [
            line for at, line in enumerate(head) if not line[0].startswith("#") or (is_commented and at == first - 1)
        ]
        rows = [_cells(text.lstrip("# "), self._delimiter) for text, _, _ in head]
        under_names = (at for at, row in enumerate(rows[:10]) if at and _is_units(row) and not _is_data(rows[at - 1]))
        if units := next(under_names, None):
            del rows[units], head[units]
        if not any(map(_is_data, rows)):
            return []
        at = _header_row(rows)
        if at is not None and (_filled(rows[at]) > 1 or _filled(rows[at + 1]) == 1 or len(rows[at]) < 3):
            is_double = at > 0 and len(rows[at - 1]) >= len(rows[at]) > 1 and not _is_data(rows[at - 1])
            is_double = is_double and (_filled(rows[at - 1]) > 1 or not rows[at - 1][0])
            names = _names(rows[at - 1], rows[at]) if is_double else rows[at]
            if at > is_double:
                self._rows = Rows(self.source.name, " ".join(filter(None, rows[0]))[:200])
        elif all(len(row) == 2 and not _is_data(row[:1]) for row in rows):
            at, names = -1, ["metric", "value"]
        elif len(rows) > 1 and not _is_data(rows[0][:1]) and not any("." in cell for cell in rows[0][1:]):
            at, names = 0, rows[0]  # Sizes may name the columns.
        elif final:
            raise ValueError("its first line has no column names")
        else:
            return []
        self._use_header(names, rows[at + 1 :])
        return head[at + 1 :]

    def _use_header(self, names: list[str], rows: list[list[str]]) -> None:
        seen = Counter[str]()
        self._names = []
        for name in names:
            name = name.strip("*`")[: keys.MAX_KEY_CHARS]
            seen[name] += 1
            self._names.append(f"{name} ({seen[name]})" if name and seen[name] > 1 else name)
        shown = [{mark_of(row[at]) for row in rows if at < len(row)} for at in range(len(names))]
        everywhere = set().union(*shown)
        usual: dict[str, Mark] = {",": ".", ";": ","}
        self._marks = []
        for at, marks in enumerate(shown):
            sure = next((it for it in (marks & {".", ","}, everywhere & {".", ","}) if len(it) == 1), None)
            has_comma = any("," in row[at] for row in rows if at < len(row))
            guess = usual.get(self._delimiter) if has_comma and "either" in marks else "."
            self._marks.append(("," if sure == {","} else ".") if sure else guess)

    def _add(self, cells: list[str], line: int, ended: bool) -> None:
        names = self._names
        while len(cells) > len(names) and not cells[-1]:
            cells.pop()
        if len(cells) < len(names) and not ended:
            return self._note("cut_off", self.source.name, line=line)
        if cells[0] in names and not _is_data(cells) and _filled(cells) > min(len(names) - 1, 1):  # A further header.
            return self._use_header(cells, []) if cells != names else None
        if len(cells) > len(names):
            for left, right in zip(cells[len(names) > 1 : len(names)], cells[1 + (len(names) > 1) :], strict=False):
                if self._delimiter == "," and re.fullmatch(r"-?\d+,(\d+|\d{3}\.\d+)", f"{left},{right}"):
                    self._rows = Rows(self.source.name)
                    raise ValueError(
                        f"line {line} has more cells than the header, and {left},{right} may be one number or two; "
                        "quote such numbers, or name every column"
                    )
            self._note("unnamed_cells", self.source.name, line=line)
        row = {}
        for name, text, mark in zip(names, cells, self._marks, strict=False):
            if mark is None and mark_of(text) == "either" and "," in text:
                self._note("either_mark", name, line=line, text=text, source=self.source.name)
            elif name or name not in row:
                row[name] = parse_cell(text, mark or ".")
        if len(cells) == 1 and len(names) > 1 and not _is_data(cells):  # A footer.
            return self._note("no_row", self.source.name, line=line)
        self._rows.add(row, line)

    def _note(self, code: str, name: str, **values: object) -> None:
        self._problems.setdefault(f"{code} {name}", (name, values))

    def results(self) -> Results:
        results = Results(self.source.name)
        if self._rows and (table := self._rows.fill(results)):
            results.tables.append(table)
        for problem, (name, values) in self._problems.items():
            results.skipped.append((name, message(f"readers.{problem.partition(' ')[0]}", **values)))
            if problem.startswith("either_mark"):
                results.series.pop(name, None)
                results.figures.pop(name, None)
        if self.too_long:
            results.skipped.append((self.source.name, message("readers.long_lines", count=self.too_long)))
        return results
