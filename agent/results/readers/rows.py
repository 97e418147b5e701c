"""Decides what rows of named cells are: series over steps, or a table whose rows have labels or sizes."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import pairwise, takewhile

from agent.core.messages import message
from agent.results import keys
from agent.results.keys import joined
from agent.results.model import (
    MAX_KEYS,
    MAX_SERIES,
    Cell,
    Clock,
    Figure,
    Number,
    Results,
    Series,
    Table,
    figure_of,
    number_in,
)
from agent.results.numbers import is_not_finite
from agent.worker.secrets import is_secret

Row = dict[str, Cell]
MAX_ROWS, MAX_COLUMNS = 1000, 40  # Of a table. More rows are series.
MAX_CELLS = 200_000
MAX_LABELS = 100
_SUMMARY = re.compile(
    r"(?i)(mean|avg|average|geomean|median|std|stdev|stddev|std dev|min|max|total|sum|overall|best|final)"
    r"( ?± ?std)?[.:]?|平均值?|均值|标准差|合计|总计"
)
_CENTRE = re.compile(r"(?i)mean|avg|average|geomean|median|overall|平均|均值")
_GROUP = re.compile(r"(?i)fold|seed|trial|run|rank|split|phase|mode|stage|model|method|name|variant|模型|方法")
_LABEL = re.compile(r"(?i)model|method|name|variant|kernel|benchmark|config|dtype|tasks?|模型|方法|名称")
_METRIC = re.compile(r"(?i)(\w+ )?metrics?|key|tag|name|指标|项目")
_VALUE = re.compile(r"(?i)values?|result|数?值|结果")
_UNIT = re.compile(r"(?i)(time_)?units?|单位")
_MOMENT = re.compile(r"\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[/.]\d\d?[/.]\d{4}|\d\d?:\d\d:\d\d|\d{8}-\d{6}")
_TIMES = ("_timestamp", "timestamp", "Wall time")


def text_of(cell: Cell) -> str:
    if isinstance(cell, Figure):
        return cell.text or text_of(cell.value)
    return "" if cell is None else f"{cell:.12g}" if isinstance(cell, float) else str(cell)


def secret_places(names: Sequence[str], cells: Sequence[Cell]) -> set[int]:
    """Return which cells of a row are secrets, by their column's name or by the cell before, as in `key,value`."""
    found = set()
    for at, (name, cell) in enumerate(zip(names, cells, strict=True)):
        for label in (name, cells[at - 1] if at else None):
            if isinstance(label, str) and _may_name_a_secret(label) and is_secret(label, text_of(cell)):
                found.add(at)
    return found


@lru_cache(2**12)
def _may_name_a_secret(name: str) -> bool:
    return not name[:1].isdigit() and is_secret(name, "a1" * 12)


@dataclass
class Steps:
    """Adds rows to series.

    A column that was filled in every row, and then stays empty, ends as NaN. pandas writes NaN as an empty cell, but
    so does a logger that fills other columns in other rows.
    """

    source: str
    step: str | None = None  # The columns that count.
    epoch: str | None = None
    size: str | None = None
    series: dict[str, Series] = field(default_factory=dict)
    clock: Clock = field(default_factory=Clock)
    is_full: bool = False
    _sparse: set[str] = field(default_factory=set)  # Known to have gaps.
    _ended: set[str] = field(default_factory=set)  # Others that are now empty.
    _began: Number | None = None

    def add(self, row: Row, line: int | None) -> None:
        before, seen, clock = self.clock.on(self.clock.axis), bool(self.series), self.clock
        clock.move(number_in(row.get(self.step or "")), number_in(row.get(self.epoch or "")))
        axis = self.size or ("step" if self.step else "epoch" if self.epoch else "")
        at = number_in(row.get(self.size)) if self.size else clock.on(axis)
        seconds, filled, empty = self._seconds(row), set(), set()
        for name, cell in row.items():
            series = self.series.get(name)
            if cell is None:
                empty.add(name)
            elif series is not None:
                series.add(at, cell, line, seconds)
                filled.add(name)
            elif name and not isinstance(cell, str) and name != self.size and not keys.is_counter(name):
                self.is_full |= len(self.series) == MAX_SERIES
                if not self.is_full:
                    self.series[name] = Series(axis, self.source)
                    self.series[name].add(at, cell, line, seconds)
                    filled.add(name)
                    self._sparse |= {name} if seen else set()
        if empty or self._ended:
            # A further step of the same kind, as opposed to an evaluation's row.
            is_next = self._sparse.isdisjoint(filled) and (clock.on(clock.axis) != before if axis else bool(filled))
            empty &= self.series.keys()
            self._sparse |= (self._ended & filled) | (set() if is_next else empty - self._ended)
            self._ended = (self._ended | empty) - self._sparse

    def _seconds(self, row: Row) -> float | None:
        for name in _TIMES:
            if name in row and (moment := number_in(row[name])) is not None and 1e9 < moment < 1e10:
                self._began = self._began or moment
                return moment - self._began
        return None

    def finished(self) -> Iterator[tuple[str, Series]]:
        # A column with one value may just be logged rarely. But the first column is usually the loss.
        for number, (name, series) in enumerate(self.series.items()):
            if name in self._ended and (len(series) > 1 or number == 0):
                end = Series(series.axis, self.source)
                end.add(max(self.clock.on(series.axis) or 0, series.steps[-1] + 1), math.nan)
                series = series.followed_by(end)
            if name != "Wall time":
                yield name, series


@dataclass
class _Groups:
    """Series for each value of the columns that tell several runs, folds or phases in one file apart."""

    blank: Steps
    by: list[str]
    pivot: tuple[str, str] | None  # In a long table, the columns with a number's name and with the number.
    groups: dict[tuple[str, ...], Steps] = field(default_factory=dict)
    is_full: bool = False

    def add(self, row: Row, line: int | None) -> None:
        label = tuple(_named(name, row.get(name)) for name in self.by)
        if label not in self.groups:
            if len(self.groups) == MAX_LABELS:
                self.is_full = True
                return
            self.groups[label] = Steps(self.blank.source, self.blank.step, self.blank.epoch, self.blank.size)
        if self.by or self.pivot:
            pair = {text_of(row.get(self.pivot[0])): row.get(self.pivot[1])} if self.pivot else {}
            row = {name: cell for name, cell in row.items() if name not in (*self.by, *(self.pivot or ()))} | pair
        self.groups[label].add(row, line)

    def fill(self, results: Results, prefix: str) -> None:
        varying = [at for at in range(len(self.by)) if len({label[at] for label in self.groups}) > 1]
        for label, steps in self.groups.items():
            for name, series in steps.finished():
                results.series[joined(prefix, *(label[at] for at in varying), name)] = series
            results.clock = steps.clock if steps.clock.axis else results.clock
        if self.is_full or any(steps.is_full for steps in self.groups.values()):
            results.skipped.append((results.source, message("readers.too_many_series", count=MAX_SERIES)))


def _named(column: str, cell: Cell) -> str:
    """Return a cell as part of a label. A number alone would not say what it is."""
    return text_of(cell) if cell is None or isinstance(cell, str | Figure) else f"{column}={text_of(cell)}"


class Rows:
    """Collects rows. The first `MAX_ROWS` decide what they are, and later ones only extend the series."""

    def __init__(self, source: str, title: str = "", prefix: str = "", by_index: bool = False) -> None:
        """Keys start with `prefix`. With `by_index`, a row with no label is named by its index, as in a JSON list."""
        self._source, self._title, self._prefix, self._by_index = source, title, prefix, by_index
        self._rows: list[tuple[Row, int | None]] = []
        self._cells = 0
        self._long: _Groups | None = None

    def __bool__(self) -> bool:
        return bool(self._rows or self._long)

    def add(self, row: Row, line: int | None = None) -> None:
        if self._long and not _summary_label(row):
            return self._long.add(row, line)
        if len(self._rows) <= MAX_ROWS:
            names = list(row)
            self._rows.append((row | {names[at]: "***" for at in secret_places(names, list(row.values()))}, line))
        self._cells += len(row)
        if not self._long and (len(self._rows) > MAX_ROWS or self._cells > MAX_CELLS):
            layout = _Layout([row for row, _ in self._rows if not _summary_label(row)])
            self._long = self._series(layout)
            self._rows = [(row, line) for row, line in self._rows if _summary_label(row)]

    def _series(self, layout: "_Layout") -> _Groups:
        size = layout.sizes[0] if not layout.counter and layout.sizes and layout.rises(layout.sizes[0]) else None
        groups = _Groups(Steps(self._source, layout.step, layout.epoch, size), layout.groups, layout.pivot)
        rows = [(row, line) for row, line in self._rows if not _summary_label(row)]
        steps = [number_in(row.get(layout.counter or "")) for row, _ in rows]
        if None not in steps and len(set(steps)) == len(steps):  # It may be sorted by something else.
            rows = [rows[at] for at in sorted(range(len(rows)), key=lambda at: steps[at] or 0)]
        for row, line in rows:
            groups.add(row, line)
        return groups

    def fill(self, results: Results) -> Table | None:
        """Add the series and figures to `results`. Return the table, unless the rows are series or only one."""
        measured = [(row, line) for row, line in self._rows if not _summary_label(row)]
        summaries = [(row, line) for row, line in self._rows if _summary_label(row)]
        if not measured and not self._long:
            measured, summaries = summaries, []
        layout = _Layout([row for row, _ in measured], self._by_index)
        self._add_summaries(results, summaries, layout, central=True)
        is_table = bool(layout.labels or layout.sizes or self._by_index) or len(measured) == 1
        if self._long or layout.counter or not is_table:
            (self._long or self._series(layout)).fill(results, self._prefix)
            is_table = False
        else:
            self._add_rows(results, measured, layout)
        self._add_summaries(results, summaries, layout, central=False)
        return self._table(layout) if is_table and len(self._rows) > 1 else None

    def _add_summaries(
        self, results: Results, rows: list[tuple[Row, int | None]], layout: "_Layout", central: bool
    ) -> None:
        for row, line in rows:
            if bool(_CENTRE.match(label := _summary_label(row))) == central:
                for name, cell in row.items():
                    if cell is not None and number_in(cell) is not None and name not in layout.sizes:
                        self._put(results, joined(self._prefix, label, name), replace(figure_of(cell), line=line))

    def _add_rows(self, results: Results, rows: list[tuple[Row, int | None]], layout: "_Layout") -> None:
        """Each label gives its last row, so a table of sizes gives its last size."""
        last: dict[str, tuple[Row, int | None]] = {}
        above: Row = {}
        for index, (row, line) in enumerate(rows):
            above = {name: row.get(name) or above.get(name) for name in layout.labels}  # A label may span rows.
            parts = (text_of(cell).removeprefix("- ") for cell in above.values())
            label = joined(*(part for part in parts if part != "none" or not layout.pivot))  # lm-eval's usual filter
            last[label or (str(index) if self._by_index else "")] = row, line
        last = _medians_of_repetitions(last)
        if len(last) > MAX_LABELS:
            results.skipped.append((self._source, message("readers.too_many_rows", count=MAX_LABELS)))
            return
        alone = layout.pivot[1] if layout.pivot else None
        if layout.labels and len(layout.measured) == 1 and any(map(keys.is_measure, last)):
            alone = None if keys.is_measure(layout.measured[0]) else layout.measured[0]
        are_trials = not layout.pivot and (len(last) > 1 or any(map(keys.is_setting, layout.sizes)))
        for label, (row, line) in last.items():
            at = ", ".join(f"{name}={text_of(row[name])}" for name in layout.sizes if row.get(name) is not None) or None
            unit = next((text_of(row.get(name)) for name in layout.columns if _UNIT.fullmatch(name)), "")
            for name in layout.measured:
                if name in row and (row[name] is not None or not layout.labels):
                    figure = figure_of("–" if (cell := row[name]) is None and len(rows) > 1 else cell or 0)
                    if cell is None and len(rows) == 1:
                        continue
                    has_unit = name == alone or keys.meaning(name)[0] is keys.Kind.TIME
                    figure = replace(figure, unit=figure.unit or (unit if has_unit else ""), line=line, label=at)
                    if are_trials and number_in(figure) is None and is_not_finite(figure.text):
                        figure = replace(figure, text="–")  # One row of many that failed does not void the run.
                    self._put(results, joined(self._prefix, label, "" if name == alone else name), figure)

    def _put(self, results: Results, key: str, figure: Figure) -> None:
        if key and len(results.figures) < MAX_KEYS:
            results.figures[key] = replace(figure, source=self._source)

    def _table(self, layout: "_Layout") -> Table:
        columns = [name for name in layout.columns if name or name in layout.labels][:MAX_COLUMNS]

        def shown(cell: Cell) -> int | float | str | None:
            is_plain = cell is None or (isinstance(cell, int | float) and number_in(cell) is not None)
            return cell if is_plain and not isinstance(cell, Figure) else text_of(cell)

        rows = [[shown(row.get(name)) for name in columns] for row, _ in self._rows]
        return Table(
            title=self._title, source=self._source, columns=columns, rows=rows, labels=layout.labels, sizes=layout.sizes
        )


def _medians_of_repetitions(rows: dict[str, tuple[Row, int | None]]) -> dict[str, tuple[Row, int | None]]:
    """Google Benchmark ends NAME's repetitions with `NAME_mean` and the like. Its median is NAME's result."""
    found = {}
    for label, row in rows.items():
        name = re.sub(r"_(mean|median|stddev|cv)$", "", label)
        if {f"{name}_mean", f"{name}_median", f"{name}_stddev"} <= rows.keys():
            label, row = name, rows[f"{name}_median"]
        found[label] = row
    return found


def is_long_heading(names: list[str]) -> bool:
    """Return whether these head a column of names and one of their values."""
    return len(names) == 2 and bool(_METRIC.fullmatch(names[0]) and _VALUE.fullmatch(names[1]))


def _summary_label(row: Row) -> str:
    """Return `mean` or the like, if the row sums up the others."""
    for cell in row.values():
        if cell is not None:
            return cell.rstrip(".:") if isinstance(cell, str) and _SUMMARY.fullmatch(cell) else ""
    return ""


class _Layout:
    """Which columns count steps, name a row, give its size, or hold what was measured."""

    def __init__(self, rows: list[Row], is_listed: bool = False) -> None:
        self._rows = rows
        self._cells: dict[str, list[Cell]] = {}
        for row in rows:
            for name, cell in row.items():
                cells = self._cells.setdefault(name, [])
                if cell is not None:
                    cells.append(cell)
        self.columns = list(self._cells)
        texts = [name for name in self.columns if self._is_text(name)]
        numeric = [name for name in self.columns if name and name not in texts and self._cells[name]]
        texts = [name for name in texts if not _UNIT.fullmatch(name) and not _MOMENT.search(self._first(name))]
        metric = next((name for name in texts if _METRIC.fullmatch(name)), None)
        value = next((name for name in numeric if _VALUE.fullmatch(name)), None)
        self.pivot = (metric, value) if metric is not None and value else None
        varying = [name for name in texts if self._distinct([name]) > 1 or (self.pivot and name == metric)]
        if len(rows) == 1 and len(numeric) == 1 and metric is not None and keys.is_measure(self._first(metric)):
            varying = [metric]
        elif len(rows) == 1 and is_listed and "name" in texts:
            varying = ["name"]
        counters = [name for name in numeric if self._counts(name, varying)]
        self.step, self.epoch = keys.axis_among(counters, "step"), keys.axis_among(counters, "epoch")
        self.counter = self.step or self.epoch
        self.sizes, fixed = self._sizes(numeric)
        self.labels = self._labels(varying)
        self.measured = [name for name in numeric if name not in (*self.sizes, *fixed) and not keys.is_counter(name)]
        self.measured = [name for name in self.measured if len(rows) == 1 or not keys.is_setting(name)]
        repeats = self.counter and self._distinct([name for name in (self.step, self.epoch) if name]) < len(rows)
        apart = [name for name in varying if repeats and 2 * self._distinct([name]) <= len(rows)]
        groups = [name for name in self.columns if name in apart or (self.counter and _GROUP.fullmatch(name))]
        self.groups = [name for name in groups if not (self.pivot and name == metric)]

    def _first(self, name: str) -> str:
        return text_of(self._cells[name][0])

    def _is_text(self, name: str) -> bool:
        cells = self._cells[name]
        count = sum(isinstance(cell, str) for cell in cells)
        if count and name == self.columns[0] and not keys.axis_of(name) and not keys.is_measure(name):
            return True
        is_named = _LABEL.fullmatch(name) and all(isinstance(cell, str | Figure) for cell in cells)
        return bool(cells) and (bool(is_named) or (count > 0 and all(number_in(cell) is None for cell in cells)))

    def _distinct(self, names: list[str]) -> int:
        return len({tuple(text_of(row.get(name)) for name in names) for row in self._rows})

    def rises(self, name: str) -> bool:
        numbers = [number_in(cell) for cell in self._cells[name]]
        return all(a is not None and b is not None and a < b for a, b in pairwise(numbers))

    def _counts(self, name: str, labels: list[str]) -> bool:
        """In `model,epochs,accuracy`, each row is a model, and `epochs` is no axis."""
        if not keys.axis_of(name) or any(isinstance(cell, Figure) and cell.unit for cell in self._cells[name]):
            return False
        before = [label for label in labels if self.columns.index(label) < self.columns.index(name)]
        if before and not self.pivot and self._distinct(before) == len(self._rows):
            return False
        return not keys.is_total(name) or (len(self._rows) > 1 and self.rises(name))

    def _sizes(self, numeric: list[str]) -> tuple[list[str], list[str]]:
        """Return the leading columns that are named like sizes, or else a first one of rising whole numbers.

        Those that are the same in every row come apart.
        """
        numeric = [name for name in numeric if not keys.is_counter(name) or keys.is_size(name)]
        leading = list(takewhile(keys.is_size, numeric[:-1]))
        if len(self._rows) < 2 or len(numeric) < 2:
            return [name for name in leading if not keys.is_setting(name)], []
        first = numeric[0]
        is_whole = all((number := number_in(cell)) is not None and number % 1 == 0 for cell in self._cells[first])
        if not leading and first in self.columns[:2] and is_whole and self.rises(first) and not keys.is_measure(first):
            return [first] if not self._is_text(self.columns[0]) else [], []
        fixed = [name for name in leading if self._distinct([name]) == 1]
        return [name for name in leading if name not in fixed], fixed

    def _labels(self, varying: list[str]) -> list[str]:
        """Return the fewest text columns that tell the rows apart. A remark after the numbers is not one."""
        first = next((at for at, name in enumerate(self.columns) if name in self.sizes), None)
        if first is not None and self._distinct(self.sizes) == len(self._rows):
            varying = [name for name in varying if self.columns.index(name) < first]
        labels: list[str] = []
        for name in varying:
            tells_apart = self._distinct([*labels, *self.sizes, name]) > self._distinct([*labels, *self.sizes])
            if not labels or tells_apart or (self.pivot and name == "Filter"):  # lm-eval names a task only once.
                labels.append(name)
        if self.pivot:
            tasks = [name for name in self.columns if re.fullmatch("(?i)tasks?|groups?", name)]
            labels = list(dict.fromkeys([*tasks, *(name for name in labels if name != self.pivot[0]), self.pivot[0]]))
        return labels
