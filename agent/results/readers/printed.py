"""Reads what a script printed: lines of names and numbers, dicts, progress bars and tables.

What could mean several things stays unread, and comes back with the pattern that would read it.
"""

import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from agent.core.messages import message
from agent.core.text import decode, printable, read_end
from agent.results import keys
from agent.results.cells import TOKEN, scaled, to_number, with_seconds
from agent.results.keys import joined
from agent.results.model import MAX_SERIES, Clock, Figure, Number, Results, Series, Setting, number_in
from agent.results.readers import bars
from agent.results.readers.base import LineReader, Source
from agent.results.readers.documents import SETTINGS_PART, row_of
from agent.results.readers.grids import MAX_TABLES, RULE, Grids
from agent.results.readers.lines import MAX_KINDS, Shape, Shapes, Slot, parse_dict
from agent.results.readers.offers import Offers
from agent.results.readers.patterns import Patterns
from agent.results.readers.prefixes import Prefixes
from agent.results.readers.rows import Row, Rows, text_of
from agent.results.settings import settings_in
from agent.worker.files.stream import RESULT_WORDS

MAX_LOG_BYTES, MAX_LINES = 32 * 2**20, 400_000  # Up to these, the log is read whole.
FILE_SHARE = 8  # Another text file may be an eighth of that.
MAX_MATCHED_BYTES = 64 * 2**20  # By --metric.
MAX_LINE_CHARS, MAX_DICT_LINES = 4000, 200
_HEADING = re.compile(r"\s*(\w+)(?: \w+)?(?::|：|\.\.\.)\s*(?:$|\[)")  # As in `Test Error:` or `Test: [1/20]`.
_DICT = re.compile(r"([^{}(]{0,60}?)(\{\s*(?:['\"].*)?|Namespace\(.*\))")
_RUNS = ("fold", "seed", "trial", "rank")  # A counter starts again for each.


@dataclass
class _Seen:
    """How a name was printed, which says whether its values are one series."""

    series: Series
    is_sure: bool = False  # It was beside a counter, in a dict or in a progress bar.
    breaks: int = 0  # How often other text, and no new step, came between two of its values.
    at_break: int = 0
    text: str = ""


class PrintedReader(LineReader):
    max_files = 20

    def __init__(self, source: Source, patterns: dict[str, str] | None = None, recognises: bool = True) -> None:
        """`patterns` are those of `--metric`, and are given only for the run's own log."""
        super().__init__(source)
        self._patterns = Patterns(patterns, source.name) if patterns else None
        self._is_log, self._recognises = patterns is not None, recognises
        self._seen: dict[str, _Seen] = {}
        self._settings: dict[str, Setting] = {}
        self._records: dict[tuple[str, ...], tuple[Rows, int]] = {}  # Lines with labels or sizes, by their names.
        self._clock, self._grids, self._offers = Clock(), Grids(source.name), Offers()
        self._bars, self._shapes = bars.Bars(self._clock), Shapes()
        self._open_dict: list[str] = []
        self._prefixes = Prefixes()
        self._text = self._phase = ""  # This line, and the word such as `test` that headed the one before.
        self._breaks = 0
        self._smi_width = 0  # Of the boxes that nvidia-smi is printing.
        self._end_bytes: int | None = None  # How much was read, if not all.
        self.skip_to(source.earlier)

    @classmethod
    def accepts(cls, name: str, path: Path) -> bool:
        file = PurePosixPath(name.lower())
        is_named = re.search(RESULT_WORDS, file.stem) or re.search(r"(\b|_)(logs?|bench\w*|report)(\b|_)", file.stem)
        is_text = file.suffix == ".log" or (file.suffix in (".txt", ".md", ".out") and bool(is_named))
        return is_text and not path.with_name(".hydra").is_dir()  # Hydra's file repeats what was printed.

    def is_whole(self, line: bytes) -> bool:
        return bars.is_whole(line)

    def advance(self, final: bool) -> None:
        start = self._skip_excess()
        for data, _ in self.lines(final):
            raw = data.decode() if data.isascii() else decode(data)
            text = raw if raw.isprintable() else printable(raw)
            if self._recognises and self.offset >= start and len(text) <= MAX_LINE_CHARS:
                self._read_line(text.rstrip(), raw)
            if self._patterns and text:
                self._patterns.read(text, self.line, self._clock, self._prefixes.seconds)

    def _skip_excess(self) -> int:
        """Pass over the start of too much new text. Return the offset from which lines are recognised."""
        size, sample = self.source.path.stat().st_size, read_end(self.source.path, 2**16)
        line_bytes = len(sample) // max(len(sample.splitlines()), 1)
        whole = min(MAX_LINES * max(line_bytes, 1), MAX_LOG_BYTES) // (1 if self._is_log else FILE_SHARE)
        # The further over the limit, the more it is noise: a gigabyte should take no longer to read than to fetch.
        new = max(size - self.offset, 1)
        end = max(whole**3 // new**2, whole // 128) if self._recognises else MAX_MATCHED_BYTES
        if end < new:
            self._end_bytes = end
            self.skip_to(size - (MAX_MATCHED_BYTES if self._patterns else end))
        return size - end

    def _read_line(self, text: str, raw: str) -> None:
        if not text:
            return self._grids.blank() if not raw and not self._bars.was_last else None
        self._smi_width = len(text) if text.startswith("| NVIDIA-SMI") or len(text) == self._smi_width else 0
        if self._smi_width or not (text := self._prefixes.message_of(text)):
            return
        self._text = text
        if bar := self._bars.read(text, raw):
            self._read_bar(bar)
        elif text.startswith("wandb: ") or self._read_dict(text):
            pass
        elif RULE.match(text):
            self._grids.rule()
        elif not (self._grids.is_watching and self._grids.takes(text, self.line)):
            self._read_pairs(text)

    def _read_bar(self, bar: bars.Bar) -> None:
        parts = TOKEN.split(bar.postfix)
        for name, cell in _values(self._shapes.of(parts), parts[1::2]).items():
            self._add(keys.in_phase(bar.phase, name), cell, is_sure=True, replaces=True)
        if bar.rest.strip():  # What was printed while the bar was showing.
            self._read_line(bar.rest.strip(), bar.rest)

    def _read_pairs(self, text: str) -> None:
        plain = with_seconds(text)
        parts = TOKEN.split(plain)
        numbers, shape = parts[1::2], self._shapes.of(parts)
        values = _values(shape, numbers)
        if self._phase and not shape.counts:
            values = {keys.in_phase(self._phase, name): cell for name, cell in values.items()}
        heading = None if values else _HEADING.match(text)
        self._phase = heading[1].lower() if heading and keys.is_held_out(heading[1]) else ""
        is_record = shape.counts or any(map(keys.is_measure, values))
        if not shape.counts:
            may_head = any(bar in text for bar in "│┃|") or (not is_record and any(map(str.isalpha, text)))
            self._grids.other(text, self.line, may_head)
            self._breaks += not is_record
        if numbers and shape.has_prose and plain == text:
            self._offers.add(parts, {slot.at for slot in shape.values}, self.line, is_counted=shape.counts)
        is_aside = shape.counts and not self._count(shape, numbers, bool(values))
        prefix = "best" if is_aside and not (shape.step and shape.is_held_out) else shape.prefix
        if is_aside and prefix != "best":  # An evaluation's time is no point of the training's.
            values = {name if keys.phase_of(name) else f"{shape.phase}_{name}": it for name, it in values.items()}
        if values:
            is_sure = shape.counts and (not shape.has_prose or any(map(keys.is_measure, values)))
            self._record({**shape.labels, **values}, shape.counts, prefix, is_sure, replaces=is_aside)

    def _count(self, shape: Shape, numbers: list[str], has_values: bool) -> bool:
        """Move the clock. Return false if the line counts an evaluation's own batches, or looks back at the best."""

        def read(slot: Slot | None) -> tuple[Number | None, Number | None]:
            if slot is None:
                return None, None
            total = None if slot.total is None else number_in(to_number(numbers[slot.total]))
            return number_in(scaled(to_number(numbers[slot.at]), slot.magnitude)), total

        clock, (step, steps), (epoch, epochs) = self._clock, read(shape.step), read(shape.epoch)
        is_earlier = step is not None and clock.step is not None and step < clock.own_step
        has_other_total = bool(steps and clock.steps and steps != clock.steps)
        if (is_earlier or has_other_total) and shape.is_held_out:
            return False
        is_earlier = is_earlier if epoch is None else clock.epoch is not None and epoch < clock.epoch
        if shape.mentions_best and is_earlier and not any("best" in slot.name for slot in shape.values):
            return False
        clock.move(step, epoch, steps)
        if epoch is not None:
            clock.epochs, clock.epoch_is_over = epochs or clock.epochs, has_values and step is None
        return True

    def _read_dict(self, text: str) -> bool:
        """Read a dict, which may take many lines. Return whether this line is part of one."""
        if not self._open_dict and not (("{" in text or "Namespace(" in text) and _DICT.fullmatch(text)):
            return False
        if self._open_dict and not re.match(r"""\s|['"\]}]""", text):
            self._open_dict = []
            return self._read_dict(text)
        self._open_dict.append(text)
        whole = " ".join(self._open_dict)
        if whole.count("{") > whole.count("}") and len(self._open_dict) < MAX_DICT_LINES:
            return True
        self._open_dict = []
        match = _DICT.fullmatch(whole)
        if not match or (record := parse_dict(match[2])) is None:
            return False
        with suppress(ValueError):
            self._take_dict(match[1], record, is_given=match[2].startswith("Namespace"))
        return True

    def _take_dict(self, lead: str, record: dict[str, object], is_given: bool) -> None:
        row, words = row_of(record), keys.words(lead)
        names = [name for name, cell in row.items() if number_in(cell) is not None and not keys.is_total(name)]
        step, epoch = keys.axis_among(names, "step"), keys.axis_among(names, "epoch")
        is_plain = not step and not epoch and not any(map(keys.is_measure, names))
        if is_given or any(map(SETTINGS_PART.fullmatch, words)) or (is_plain and any(map(keys.is_setting, row))):
            self._settings |= settings_in(record) if len(self._settings) < MAX_SERIES else {}
            return
        parts = TOKEN.split(lead)
        if len(parts) > 1 and (shape := self._shapes.of([*parts[:-1], ""])).counts:  # As in `epoch 3: {...}`.
            self._count(shape, parts[1::2], True)
        elif step or epoch:
            self._clock.move(number_in(row.get(step or "")), number_in(row.get(epoch or "")))
        phase = next((word for word in words if keys.phase_of_word(word)), "")
        row = {f"{phase}_{name}" if phase and not keys.phase_of(name) else name: cell for name, cell in row.items()}
        row = {name: cell for name, cell in row.items() if cell is not None and name not in (step, epoch)}
        has_bar = bool(epoch and not step) and self._bars.count_steps()
        added = self._record(row, bool(step or epoch or len(parts) > 1), "", is_sure=True)
        self._bars.waiting += added if has_bar else []

    def _record(self, row: Row, counts: bool, prefix: str, is_sure: bool, replaces: bool = False) -> list[Series]:
        """Add a line's values to their series; or, if it has a label or a size and no counter, to a table."""
        labels = [name for name, cell in row.items() if isinstance(cell, str)]
        first = next(iter(row), "")
        is_sized = keys.is_size(first) and not keys.is_measure("", getattr(row[first], "unit", ""))
        if not counts and (labels or is_sized):
            measured = [name for name, cell in row.items() if name not in labels and not keys.is_size(name)]
            names = (prefix, *row)
            is_known = is_sure or any(keys.is_measure(name, getattr(row[name], "unit", "")) for name in measured)
            if measured and is_known and (names in self._records or len(self._records) < MAX_TABLES):
                rows, _ = self._records.setdefault(names, (Rows(self.source.name, prefix, prefix), self.line))
                rows.add(row, self.line)
                return []
        if counts:
            runs = [f"{name}={text_of(row[name])}" for name in _RUNS if name in row and name not in labels]
            phases = [str(row[name]) for name in labels if keys.phase_of_word(str(row[name])) or name == "model"]
            prefix = joined(prefix, *runs, *phases)
        added = (
            self._add(joined(prefix, name) if prefix else name, cell, is_sure, replaces)
            for name, cell in row.items()
            if cell is not None and not isinstance(cell, str)
        )
        return [series for series in added if series is not None]

    def _add(self, key: str, cell: Number | Figure, is_sure: bool, replaces: bool = False) -> Series | None:
        key, clock = joined(self._prefixes.job, key) if self._prefixes.job else key, self._clock
        if (seen := self._seen.get(key)) is None:
            if keys.is_counter(key) and not keys.is_total(key) and not isinstance(cell, Figure):
                return None
            if len(self._seen) == MAX_SERIES:
                return None
            seen = self._seen[key] = _Seen(Series(clock.axis, self.source.name))
        series = seen.series
        if series.axis != clock.axis and len(series) == 1 and clock.axis:  # A first value, from before the loop.
            series.axis, series.steps[0] = clock.axis, 0
        step = clock.on(series.axis)
        if series.values and (step is None or step == series.steps[-1]):
            seen.breaks += seen.at_break != self._breaks
            if replaces and step is not None:
                series.cut(len(series) - 1)
        series.add(step, cell, self.line, self._prefixes.seconds)
        seen.is_sure, seen.at_break, seen.text = seen.is_sure or is_sure, self._breaks, self._text
        return series

    def results(self) -> Results:
        name = self.source.name
        results = Results(name, dict(self._settings), clock=self._clock, is_printed=True)
        unsure: list[tuple[str, _Seen]] = []
        for key, seen in self._seen.items():
            series, count = seen.series, len(seen.series)
            is_known = keys.is_measure(key, series.unit) or series.unit == "x"
            is_many = count >= 20 and keys.is_quality(key)
            is_broken = 2 * seen.breaks >= count > 1 and len(set(series.values)) > 1 and not is_many
            if keys.is_setting(key) or keys.is_total(key):
                is_known, is_broken = True, False
            if is_broken or not (seen.is_sure or is_known or count > 2):
                unsure.append((key, seen))
            elif count == 1 and not (seen.is_sure and series.axis):
                results.figures[key] = series.figure()
            else:
                results.series[key] = series
        _excuse_early_nans(results)
        self._add_tables(results)
        if self._is_log:
            lines = [(key, seen.text, seen.series.figure()) for key, seen in unsure]
            results.unread = self._offers.best(lines)
        if self._patterns:
            self._patterns.fill(results)
        if self._end_bytes:
            for key, series in results.series.items():
                series.lacks_start = key not in results.asked or self.source.path.stat().st_size > MAX_MATCHED_BYTES
            results.skipped.append((name, message("readers.log_cut", mib=self._end_bytes / 2**20)))
        if self._prefixes.has_other_ranks:
            results.skipped.append((name, message("readers.other_ranks")))
        if len(self._seen) == MAX_SERIES:
            results.skipped.append((name, message("readers.too_many_series", count=MAX_SERIES)))
        if self._shapes.is_choosy:
            results.skipped.append((name, message("readers.too_many_kinds", count=MAX_KINDS)))
        if self._grids.left_out:
            results.skipped.append((name, message("readers.too_many_tables", count=MAX_TABLES)))
        return results

    def _add_tables(self, results: Results) -> None:
        """Where two tables would give one key, each table's keys start with its title."""
        parts: list[tuple[str, Results]] = []
        for grid in self._grids.found:
            printed, found = grid.read(results.source)
            if found.figures or found.series or found.skipped:
                results.tables.append(printed)
                parts.append((grid.title, found))
        for rows, line in self._records.values():
            if table := rows.fill(found := Results(results.source)):
                results.tables.append(table.model_copy(update={"line": line}))
            parts.append(("", found))
        counts = Counter(key for _, found in [*parts, ("", results)] for key in (*found.figures, *found.series))
        titles = Counter("_".join(keys.words(title))[:40] for title, _ in parts)
        for number, (title, found) in enumerate(parts, 1):
            own = "_".join(keys.words(title))[:40]
            is_shared = any(counts[key] > 1 for key in (*found.figures, *found.series))
            prefix = (own if own and titles[own] == 1 else f"table{number}") if is_shared else ""
            for key, figure in found.figures.items():
                text = figure.text or "–"  # NaN in a table is that row's failure, and not the run's.
                results.figures[joined(prefix, key)] = replace(figure, text=text)
            results.series |= {joined(prefix, key): series for key, series in found.series.items()}
            results.skipped += found.skipped
        results.tables.sort(key=lambda table: table.line or 0)


def _excuse_early_nans(results: Results) -> None:
    """A NaN that was printed once, before a loop that ended well, is a placeholder and no divergence."""
    ends = (series.figure() for key, series in results.series.items() if keys.is_quality(key))
    last = max((end.line or 0 for end in ends if number_in(end) is not None), default=0)
    for key, figure in results.figures.items():
        if number_in(figure) is None and (figure.line or 0) < last:
            results.figures[key] = replace(figure, text="–")


def _values(shape: Shape, numbers: list[str]) -> dict[str, Number | Figure]:
    values: dict[str, Number | Figure] = {}
    for slot in shape.values:
        value = to_number(text := numbers[slot.at])
        value = scaled(value, slot.magnitude) if slot.magnitude else value
        if value != value:
            values.setdefault(slot.name, Figure(value, slot.unit, text))
        else:
            values.setdefault(slot.name, Figure(value, slot.unit, f"{text} {slot.unit}") if slot.unit else value)
    return values
