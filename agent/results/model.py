"""The one model that every reader fills: settings, series, tables and single figures."""

import math
from array import array
from bisect import bisect_left, bisect_right
from dataclasses import dataclass, field, replace
from typing import Self

from agent.core.messages import Message
from agent.core.run import Stored

Number = int | float
Setting = bool | int | float | str | None
MAX_KEYS = 20_000  # Of one file.
MAX_SERIES = 2000
_SCALES = (
    {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1.0, "min": 60.0, "h": 3600.0},
    {"B": 1.0, "KB": 1e3, "MB": 1e6, "GB": 1e9, "TB": 1e12, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30},
)


def converted(value: Number, unit: str, wanted: str) -> Number:
    """Return a time or a size in another unit. Any other value stays as it is."""
    for scale in _SCALES:
        if unit != wanted and unit in scale and wanted in scale:
            return float(f"{value * scale[unit] / scale[wanted]:.15g}")
    return value


@dataclass(frozen=True)
class Figure:
    value: Number
    unit: str = ""
    text: str = ""  # As it was written. With a value of NaN, a word such as OOM.
    line: int | None = None
    label: str | None = None  # The row that it is from.
    source: str = ""


Cell = Number | Figure | str | None  # None is an empty cell, and a `str` is no number.


def figure_of(cell: Number | Figure | str) -> Figure:
    if isinstance(cell, Figure):
        return cell
    return Figure(math.nan, text=cell) if isinstance(cell, str) else Figure(cell)


def number_in(cell: Cell) -> Number | None:
    """Return a cell's number if it has a finite one."""
    value = cell.value if isinstance(cell, Figure) else cell
    return value if isinstance(value, int | float) and abs(value) < 1e308 else None


def _floats() -> "array[float]":
    return array("d")


@dataclass
class Series:
    """A value over steps, which never fall. It keeps every point, NaN included."""

    axis: str = ""  # `step`, `epoch`, a column's name, or empty if the points are only counted.
    source: str = ""
    unit: str = ""
    steps: "array[float]" = field(default_factory=_floats)
    values: "array[float]" = field(default_factory=_floats)
    seconds: "array[float]" = field(default_factory=_floats)  # Since its file began. Empty if no point has a time.
    lines: "array[int]" = field(default_factory=lambda: array("q"))  # Empty if it is not from text.
    exact: Number | None = None  # The last value, where a float would not hold it.
    text: str = ""  # The word that stands for the last value, such as OOM.
    rewinds: int = 0  # How often its steps went back.
    is_float32: bool = False
    lacks_start: bool = False  # Only the end of its log was read, so its best is not known.

    def __len__(self) -> int:
        return len(self.values)

    def add(
        self, step: Number | None, cell: Number | Figure | str, line: int | None = None, seconds: float | None = None
    ) -> None:
        """Add a point. A step that goes back, as after a restart, replaces the points from there on."""
        value, self.text = cell, ""
        if not isinstance(value, int | float):
            figure = figure_of(value)
            self.unit, self.text = self.unit or figure.unit, figure.text
            value = converted(figure.value, figure.unit, self.unit)
        if step is None:
            step = self.steps[-1] + (not self.axis) if self.steps else int(not self.axis)
        elif self.steps and step < self.steps[-1]:
            self.rewind(step)
        if seconds is not None or self.seconds:
            self.seconds.extend([math.nan] * (len(self.values) - len(self.seconds)))
            self.seconds.append(math.nan if seconds is None else seconds)
        if line is not None:
            self.lines.append(line)
        self.exact = value if abs(value) < 1e308 else None
        self.steps.append(step)
        self.values.append(value if isinstance(value, float) or self.exact is not None else math.inf)

    def rewind(self, step: float) -> None:
        self.rewinds += 1
        self.cut(bisect_left(self.steps, step))

    def cut(self, count: int) -> None:
        for column in (self.steps, self.values, self.seconds, self.lines):
            del column[count:]

    def figure(self, at: int = -1) -> Figure:
        is_last, value = at in (-1, len(self) - 1), self.values[at]
        if is_last and self.exact is not None:
            value = self.exact
        elif self.is_float32:  # Give the digits that were logged, and not 0.8500000238418579.
            short = (float(f"{value:.{digits}g}") for digits in range(1, 10))
            value = next((one for one in short if abs(one) < 3e38 and array("f", [one])[0] == value), value)
        line = self.lines[at] if len(self.lines) == len(self) else None
        return Figure(value, self.unit, self.text if is_last else "", line or None, source=self.source)

    def at_step(self, step: float) -> float | None:
        at = bisect_right(self.steps, step) - 1
        return self.values[at] if at >= 0 and self.steps[at] == step else None

    def followed_by(self, later: Self, start: int = 0) -> Self:
        """Return a new series with the points of `later` from its `start`th on, which replace any at their steps."""
        kept = bisect_left(self.steps, later.steps[start])
        added = len(later) - start

        def joined(ours: "array[float]", theirs: "array[float]") -> "array[float]":
            unknown = array("d", [math.nan])
            return (ours[:kept] or unknown * kept) + (theirs[start:] or unknown * added) if ours or theirs else ours[:0]

        lines = array("q", [0]) * kept + later.lines[start:] if later.lines else array("q")
        return replace(
            later,
            steps=self.steps[:kept] + later.steps[start:],
            values=self.values[:kept] + later.values[start:],
            seconds=joined(self.seconds, later.seconds),
            lines=lines,
            rewinds=self.rewinds + later.rewinds,
            lacks_start=self.lacks_start,
        )


@dataclass
class Clock:
    """Where a training loop is. Steps that start again in each epoch are counted on."""

    step: Number | None = None
    epoch: Number | None = None
    first_step: Number | None = None
    first_epoch: Number | None = None
    steps: Number | None = None  # The total that came with the last step: of the run, or of one epoch.
    epochs: Number | None = None
    own_step: Number = 0  # As the script counts it.
    per_epoch: bool | None = None  # Unknown until the second epoch.
    epoch_is_over: bool = False
    bar_left_s: float | None = None  # What a progress bar said last.
    ends: dict[Number, Number] = field(default_factory=dict)  # Each epoch's last step.
    _offset: Number = 0
    _turned: bool = False

    def move(self, step: Number | None, epoch: Number | None, steps: Number | None = None, again: bool = False) -> None:
        """With `again`, a step that falls is the next epoch's even if no epoch was named."""
        if epoch is not None:
            if self.epoch is None:
                self.first_epoch = epoch
            elif epoch < self.epoch:
                self._offset, self.step, self._turned = 0, None, False
            elif epoch > self.epoch:
                self._turned = True
            self.epoch = epoch
        if step is not None:
            if self.step is not None and (self._turned or (again and step < self.own_step)):
                self.per_epoch = step < self.own_step or (self._turned and step == self.first_step)
                self._offset += (self.steps or self.own_step + (self.first_step == 0)) if self.per_epoch else 0
            self.first_step = step if self.first_step is None else self.first_step
            self.step, self.own_step, self.steps, self._turned = self._offset + step, step, steps or self.steps, False
            if self.epoch is not None and len(self.ends) < MAX_KEYS:
                self.ends[self.epoch] = self.step

    def count_on(self) -> None:
        """The next step continues the count, even if the epoch has changed."""
        self._turned = False

    @property
    def axis(self) -> str:
        return "step" if self.step is not None else "epoch" if self.epoch is not None else ""

    def on(self, axis: str) -> Number | None:
        return self.step if axis == "step" else self.epoch if axis == "epoch" else None


class Table(Stored):
    """Rows named by labels or sizes. A printed table's cells are text, as they were printed."""

    title: str = ""
    source: str
    line: int | None = None
    columns: list[str]
    rows: list[list[int | float | str | None]]
    omitted: int = 0
    labels: list[str] = []  # The columns that name a row.
    sizes: list[str] = []  # The columns that say what it was measured at.


class Unread(Stored):
    """A printed line that may hold a result, and the `--metric` that would read it."""

    line: int
    text: str
    metric: str


@dataclass
class Results:
    """What one file says, or all of a run's files together."""

    source: str = ""
    settings: dict[str, Setting] = field(default_factory=dict)
    series: dict[str, Series] = field(default_factory=dict)
    figures: dict[str, Figure] = field(default_factory=dict)
    tables: list[Table] = field(default_factory=list)
    skipped: list[tuple[str, Message]] = field(default_factory=list)  # A key or a file, and why.
    unread: list[Unread] = field(default_factory=list)
    clock: Clock | None = None
    is_printed: bool = False  # Then its numbers are rounded, and a file's come first.
    asked: set[str] = field(default_factory=set)  # The keys that --metric names.
