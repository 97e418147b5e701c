"""Recognises printed tables line by line: Markdown, boxes, and columns that are only aligned."""

import re
import unicodedata
from collections import Counter
from dataclasses import dataclass, field

from agent.results import keys
from agent.results.cells import UNIT, parse_cell
from agent.results.model import Results, Table
from agent.results.readers.rows import MAX_COLUMNS, MAX_ROWS, Rows, secret_places

MAX_TABLES = 100
MAX_GAP = 3  # Lines of other text, such as a warning, that a table outlasts.
_BARS = re.compile("[|│┃║｜]")
RULE = re.compile(r"(?=.*(?:[-=─━═_]{2}|\|:?-:?\|))[-=+:|_~*\s\u2500-\u257f]+$")
_WIDE = re.compile(r"\S+(?: \S+)*")
_COUNTERS = " UserCounters..."  # Google Benchmark's heading for any number of cells.
# The headings of what measures nothing: summaries of a model, curl, df and free.
_NO_RESULTS = ({"Name", "Type", "Params"}, {"Output Shape"}, {"Dload"}, {"Filesystem"}, {"buff/cache"})
Span = tuple[str, int, int]


def _is_number(cell: str) -> bool:
    """Return whether the cell is a number, or a word that stands for one."""
    return not isinstance(parse_cell(cell), str | None)


def _spans(line: str) -> list[Span]:
    """Return the cells that two spaces or a tab set apart, with their columns on a terminal."""

    def column(at: int) -> int:
        return at if line.isascii() else sum(1 + (unicodedata.east_asian_width(c) in "WF") for c in line[:at])

    return [(match[0], column(match.start()), column(match.end())) for match in _WIDE.finditer(line)]


def _words(line: str) -> list[str]:
    """Split at every space, but leave a unit or a spread with what it follows."""
    cells: list[str] = []
    for word in line.split():
        is_unit = cells and UNIT.fullmatch(word) and cells[-1][-1].isdigit() and _is_number(cells[-1])
        if cells and (is_unit or word[0] in "(（[±" or cells[-1][-1] == "±"):
            cells[-1] += f" {word}"
        else:
            cells.append(word)
    return cells


def _between_bars(line: str) -> list[str]:
    cells = [cell.strip() for cell in _BARS.split(line.strip())]
    return cells[bool(_BARS.match(line.strip())) : -1 if _BARS.match(line.strip()[-1]) else None]


def _is_heading(cells: list[str]) -> bool:
    """Sizes may head the columns after the first."""
    sizes = len(cells) > 2 and not _is_number(cells[0]) and all(cell.isdigit() for cell in cells[1:])
    is_pair = any(re.search(r"[:=：]\s*-?\d*\.\d|[:：]$|^\d+\.\d+[.a-z]", cell) for cell in cells)
    return 1 < len(cells) <= MAX_COLUMNS and not is_pair and (sizes or not any(map(_is_number, cells)))


@dataclass
class Grid:
    header: str
    line: int
    title: str
    is_ruled: bool = False
    columns: list[str] = field(default_factory=list)
    rows: list[list[str]] = field(default_factory=list)
    count: int = 0
    parsed: Rows | None = None

    def start(self, line: str) -> list[str] | None:
        """Find the columns under which `line` is a row, and return its cells."""
        if _BARS.search(self.header):
            options = [_between_bars(self.header)]
        else:
            words, is_spaced = line.split(), self.is_ruled or "  " in self.header.strip() or "\t" in self.header
            if not is_spaced and not (words and words[-1][-1] in "0123456789%x" and all(map(_is_number, words[1:]))):
                return None  # Most lines of prose end here.
            header = self.header.replace(_COUNTERS, f" {_COUNTERS}")
            options = [[text for text, _, _ in _spans(header)], _words(header)]
            if len(options[0]) < 2 and not (self.is_ruled and len(_spans(line)) > 1):
                is_labelled = 2 < len(options[1]) == len(words) and any(map(keys.is_measure, options[1][1:]))
                if not all(map(_is_number, words[is_labelled:])):
                    return None
        # pandas prints an index, which has no heading.
        for columns in [*options, *(["", *names] for names in options if self.header[0] == " ")]:
            if _is_heading(columns):
                self.columns = columns
                cells = self._exact(line)
                if cells and (any(map(_is_number, cells)) or (self.is_ruled and _BARS.search(line))):
                    return cells
        self.columns = options[0]
        cells = self.cells(line) if (self.is_ruled or len(self.columns) > 2) and _is_heading(self.columns) else None
        self.columns = self.columns if cells else []
        return cells

    def _exact(self, line: str) -> list[str] | None:
        if _BARS.search(self.header):
            options = [_between_bars(line)] if _BARS.search(line) else []
        else:
            options = [[text for text, _, _ in _spans(line)], _words(line)]
            if self.columns[-1] == _COUNTERS.strip():
                count = len(self.columns) - 1
                options = [[*options[1][:count], " ".join(options[1][count:])]]
        for cells in options:
            if len(cells) == len(self.columns) and not any(cell.endswith((":", "：", "=")) for cell in cells):
                return cells
        return None

    def cells(self, line: str) -> list[str] | None:
        """Return the cells of a further row, which may lack some."""
        cells = self._exact(line)
        if _BARS.search(self.header):
            short = _between_bars(line) if _BARS.search(line) else []
            is_short = 1 < len(short) < len(self.columns) and any(map(_is_number, short))
            return cells or ([*short, *[""] * (len(self.columns) - len(short))] if is_short else None)
        if cells and self._is_like_the_last(cells):
            return cells
        spans = _spans(line)
        if not 1 < len(spans) < len(self.columns) or not any(_is_number(text) for text, _, _ in spans[1:]):
            return None
        if not re.search(r"\d", spans[-1][0]):  # One OOM stands for the rest of the row.
            return [*(text for text, _, _ in spans), *[spans[-1][0]] * (len(self.columns) - len(spans))]
        heads = _spans(self.header)
        heads = [("", 0, 0), *heads] if len(heads) < len(self.columns) else heads
        under = [
            [at for at, (_, start, end) in enumerate(heads) if (start < right and left < end) or start == left]
            for _, left, right in spans
        ]
        placed = {columns[0]: span[0] for columns, span in zip(under, spans, strict=True) if len(columns) == 1}
        is_placed = len(placed) == len(spans) and len(heads) == len(self.columns)
        return [placed.get(at, "") for at in range(len(self.columns))] if is_placed else None

    def _is_like_the_last(self, cells: list[str]) -> bool:
        """A sentence may have as many words as the table has columns."""
        above = [at for at, cell in enumerate(self.rows[-1] if self.rows else cells) if at and _is_number(cell)]
        return any(map(_is_number, cells)) and 2 * sum(_is_number(cells[at]) for at in above) >= len(above)

    def add(self, cells: list[str], line: int, source: str) -> None:
        if self.parsed is None:
            seen = Counter[str]()
            for at, name in enumerate(self.columns):
                seen[name] += 1
                self.columns[at] = f"{name} ({seen[name]})" if name and seen[name] > 1 else name.strip("*`")
            self.parsed = Rows(source)
        self.count += 1
        hidden = secret_places(self.columns, cells)
        cells = ["***" if at in hidden else cell for at, cell in enumerate(cells)]
        self.rows[MAX_ROWS - 1 :] = [[cell[: keys.MAX_KEY_CHARS] for cell in cells]]
        row = {name: parse_cell(cell) for name, cell in reversed(list(zip(self.columns, cells, strict=True)))}
        row = {name: it.strip("*`") if isinstance(it := row[name], str) else it for name in self.columns}
        self.parsed.add(row, line)

    def read(self, source: str) -> tuple[Table, Results]:
        results = Results(source)
        layout = self.parsed.fill(results) if self.parsed else None
        if any(names <= set(self.columns) for names in _NO_RESULTS):
            results = Results(source)
        table = Table(
            title=self.title,
            source=source,
            line=self.line,
            columns=self.columns,
            rows=[list(row) for row in self.rows],
            omitted=self.count - len(self.rows),
        )
        if layout:
            table.labels, table.sizes = layout.labels, layout.sizes
        return table, results


class Grids:
    """The tables of one text. Offer it every line, and call `other` for each that is neither a row nor a record."""

    def __init__(self, source: str) -> None:
        self.found: list[Grid] = []
        self.left_out = 0
        self._source = source
        self._open: Grid | None = None
        self._candidate: Grid | None = None  # The last line, if it may head a table.
        self._gap = 0
        self._above: tuple[str, int] = ("", 0)

    @property
    def is_watching(self) -> bool:
        return bool(self._open or self._candidate)

    def rule(self) -> None:
        if self._candidate:
            self._candidate.is_ruled = True

    def blank(self) -> None:
        self._candidate = None
        self._gap += 1 if self._open and any(map(keys.axis_of, self._open.columns[:1])) else MAX_GAP + 1

    def takes(self, text: str, line: int) -> bool:
        """Add the line to a table, if it is a row."""
        new, self._candidate = self._candidate, None
        old = self._open = self._open if self._gap <= MAX_GAP else None
        if new and old and new.header.split() == old.header.split() and keys.axis_of(old.columns[0]):
            new = None  # A training loop repeats its heading.
        if new and (cells := new.start(text)):
            self._open = new
            self.left_out += len(self.found) == MAX_TABLES
            self.found += [new] if len(self.found) < MAX_TABLES else []
        elif not (old and (cells := old.cells(text))) or (_is_heading(cells) and not any(map(_is_number, cells[1:]))):
            self._gap += 1
            return False
        assert self._open
        self._open.add(cells, line, self._source)
        self._gap, self._above = 0, ("", 0)
        return True

    def other(self, text: str, line: int, may_head: bool) -> None:
        title, at = self._above
        if may_head and len(text) < 1000:
            title = title.strip(" \t=-#*:：─━═[]【】") if line - at <= 4 else ""
            self._candidate = Grid(text, line, "" if len(title) > 70 or "warning" in title.lower() else title)
        self._above = (text, line) if may_head else ("", 0)
