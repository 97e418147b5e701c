"""Makes one account of a run from its files: checkpoints become series, and two sources of a series give one."""

import math
import re
from array import array
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from pathlib import PurePosixPath

from agent.core.messages import message
from agent.results import keys
from agent.results.keys import joined
from agent.results.model import Figure, Results, Series, Table, number_in

_NUMBERED = re.compile(r"(?i)(?<![a-z])(checkpoint|ckpt|global_step|step|iter|iteration|epoch|ep)[-_=]?(\d{1,15})")
_FIRST_RANK = re.compile(r"(?i)(?!.*(?:seed|fold|trial|run|version))\D*0+\D*")
_OVERRIDES = "/.hydra/overrides.yaml"
_COPIES = ("all_results", "wandb-summary")  # These repeat other files.
MAX_COMPARED_COLUMNS = 12


def natural_order(name: str) -> list[str]:
    """Sort checkpoint-500 before checkpoint-1000."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", name)]


def family_of(name: str) -> str:
    """Return what the files of one writer share: TensorBoard's in a folder, or one for each checkpoint."""
    return re.sub(r"[^/]*tfevents[^/]*$", "events", _NUMBERED.sub(r"\1", name))


def merged(sources: list[Results], is_kept: Callable[[str], bool], ranks: int) -> Results:
    """Merge the sources, of which the earlier get the plain keys. None of them is changed."""
    families: defaultdict[str, list[Results]] = defaultdict(list)
    for source in sources:
        families[f"{source.is_printed} {bool(source.asked)} {family_of(source.source)}"].append(source)
    sources, compared = _labelled([_stitched(family) for family in families.values()], ranks)
    merger = _Merger(is_kept)
    for source in sources:
        merger.add(source)
    results = merger.results
    results.tables += compared
    clocks = [source.clock for source in sources if source.clock and source.clock.axis]
    results.clock = max(clocks, key=lambda it: (bool(it.steps or it.epochs), it.step or 0), default=None)
    ends = max((clock.ends for clock in clocks), key=len, default={})
    for key, series in results.series.items():
        if series.axis == "epoch" and all(epoch in ends for epoch in series.steps):
            steps = [ends[epoch] for epoch in series.steps]
            if steps == sorted(steps):
                results.series[key] = replace(series, axis="step", steps=array("d", steps))
        elif len(series) > 2 and series.steps[0] == series.steps[-1]:  # It was logged with no step.
            results.series[key] = replace(series, axis="", steps=array("d", range(1, len(series) + 1)))
    return results


def _stitched(family: list[Results]) -> Results:
    """Join one writer's files in step order. A number in a file named by its step is a point at that step."""
    family = sorted(family, key=lambda source: natural_order(source.source))
    whole = replace(family[-1], settings={}, series={}, figures={}, skipped=[])
    points: dict[str, Series] = {}
    for source in family:
        whole.settings |= source.settings
        whole.skipped += source.skipped
        for key, series in source.series.items():
            earlier = whole.series.get(key)
            whole.series[key] = earlier.followed_by(series) if earlier and series.axis else series
            if earlier and series.axis and len(earlier) > 1 and series.steps[0] <= earlier.steps[0]:
                whole.series[key].rewinds += "tfevents" in source.source
        if not (numbered := _NUMBERED.findall(source.source)):
            whole.figures |= source.figures
        for key, figure in source.figures.items() if numbered else ():
            word, step = numbered[-1]
            if keys.is_setting(key) or keys.is_counter(key) or figure.label:
                whole.figures[key] = figure
            else:
                series = points.setdefault(key, Series("epoch" if word.lower().startswith("ep") else "step"))
                series.add(int(step), figure)
                series.source = source.source
    whole.series = points | whole.series
    return whole


def _labelled(sources: list[Results], ranks: int) -> tuple[list[Results], list[Table]]:
    """Start the keys of files that are alike with what tells them apart: a folder, or a Hydra job's overrides.

    Where each rank wrote a file, the first rank's keys stay plain, so that they are the same for any number of GPUs.
    """
    jobs = {
        source.source.removesuffix(_OVERRIDES): ",".join(f"{name}={it}" for name, it in source.settings.items())
        for source in sources
        if source.source.endswith(_OVERRIDES)
    }
    jobs = jobs if len(set(jobs.values())) == len(jobs) > 1 else {}
    alike: defaultdict[str, list[int]] = defaultdict(list)
    for at, source in enumerate(sources):
        if source.source not in ("log.txt", "log-end.txt") or not source.is_printed:
            alike[re.sub(r"\d+", "0", PurePosixPath(family_of(source.source)).name)].append(at)
    sources, tables = list(sources), []
    for group in alike.values():
        paths = [PurePosixPath(family_of(sources[at].source)).with_suffix("").parts for at in group]
        common = set(paths[0]).intersection(*paths)
        shared = _shared_keys([sources[at] for at in group])
        rows: dict[str, dict[str, Figure]] = {}
        for at, parts in zip(group, paths, strict=True):
            source = sources[at]
            job = next((label for folder, label in jobs.items() if source.source.startswith(f"{folder}/")), None)
            label = job or ".".join(part for part in parts if part not in common)
            own = (source.series.keys() | source.figures.keys()) if job else shared
            start = "" if not job and len(group) == ranks and _FIRST_RANK.fullmatch(label) else label
            sources[at] = replace(
                source,
                series={joined(start, key) if key in own else key: it for key, it in source.series.items()},
                figures={joined(start, key) if key in own else key: it for key, it in source.figures.items()},
                settings={} if job and not source.source.endswith("config.yaml") else source.settings,
            )
            last = {key: series.figure() for key, series in source.series.items()} | source.figures
            rows[label] = {key: it for key, it in last.items() if key in own and not keys.is_counter(key)}
        if jobs and sources[group[0]].source.endswith("/.hydra/config.yaml"):
            first, values = sources[group[0]], [sources[at].settings for at in group]
            listed = {name: list(dict.fromkeys(str(one.get(name)) for one in values)) for name in first.settings}
            first.settings = first.settings | {name: ",".join(it) for name, it in listed.items() if len(it) > 1}
        if sum(map(bool, rows.values())) > 1:
            tables.append(_side_by_side(rows, PurePosixPath(family_of(sources[group[0]].source)).name))
    return sources, tables


def _shared_keys(group: list[Results]) -> set[str]:
    """Return the keys that several have, except for a series that one takes up where another left it."""
    holders: defaultdict[str, list[Series | None]] = defaultdict(list)
    for source in sorted(group, key=lambda source: natural_order(source.source)) if len(group) > 1 else ():
        for key in (*source.series, *source.figures):
            holders[key].append(source.series.get(key))
    return {key for key, each in holders.items() if not all(map(_continues, each, each[1:]))}


def _continues(earlier: Series | None, later: Series | None) -> bool:
    if not earlier or not later or not earlier.axis or earlier.axis != later.axis or len(earlier) < 2:
        return False
    is_alike = re.sub(r"\d+", "0", earlier.source) == re.sub(r"\d+", "0", later.source)
    return is_alike and later.steps[0] > earlier.steps[-1]


def _side_by_side(rows: dict[str, dict[str, Figure]], source: str) -> Table:
    columns = sorted({key: None for row in rows.values() for key in row}, key=keys.rank)[:MAX_COMPARED_COLUMNS]
    cells: list[list[int | float | str | None]] = [
        [label, *(number_in(row[key]) if key in row else None for key in columns)] for label, row in rows.items()
    ]
    return Table(source=source, columns=["", *columns], rows=cells, labels=[""])


def _is_same(exact: float, other: float, is_rounded: bool) -> bool:
    """Return whether `other` is the same number: as a float32, or as it was rounded for printing."""
    if not (abs(exact) < 1e308 and abs(other) < 1e308):
        return not (abs(exact) < 1e308 or abs(other) < 1e308)
    if math.isclose(exact, other, rel_tol=1e-6):
        return True
    digits, _, exponent = f"{other:.12g}".partition("e")
    place = 10.0 ** (int(exponent or 0) - len(digits.partition(".")[2]))
    return is_rounded and abs(exact - other) <= min(0.51 * place, max(0.05 * abs(exact), 0.0051))


def _agree(ours: Series, theirs: Series, is_rounded: bool) -> tuple[bool, bool]:
    """Return whether two series are one, and whether they also count their steps alike."""
    if ours.axis == theirs.axis != "":
        end = bisect_right(theirs.steps, ours.steps[-1])
        pairs = [(ours.at_step(theirs.steps[at]), theirs.values[at]) for at in range(max(end - 500, 0), end)]
        same = [_is_same(a, b, is_rounded) for a, b in pairs if a is not None][-20:]
        if same and sum(same) >= 0.8 * len(same):
            return True, True
    count = min(len(ours), len(theirs), 2) if len(ours) == len(theirs) else 1
    return all(_is_same(ours.values[-at], theirs.values[-at], is_rounded) for at in range(1, count + 1)), False


class _Merger:
    def __init__(self, is_kept: Callable[[str], bool]) -> None:
        self.results, self._is_kept = Results(), is_kept
        self._by_identity: defaultdict[tuple[str, ...], list[str]] = defaultdict(list)
        self._saved: list[tuple[float, str]] = []  # The files' numbers, each with its key.

    def add(self, source: Results) -> None:
        results = self.results
        results.settings = results.settings | source.settings | results.settings
        results.skipped += source.skipped
        results.unread += source.unread
        results.asked |= source.asked
        self._saved.sort()
        repeated = self._add_tables(source)
        before = {identity: list(names) for identity, names in self._by_identity.items()} if source.series else {}
        for key, series in source.series.items():
            if series and not self._absorb(key, series, source, before.get(keys.identity(key), [])):
                self._add_series(key, series, source)
        for key, figure in source.figures.items():
            is_repeated = figure.line in repeated or self._repeats(key, figure, source)
            if not is_repeated or (key not in results.figures and key not in results.series and self._is_kept(key)):
                self._add_figure(key, figure, source)
        if not source.is_printed:
            last = {key: series.values[-1] for key, series in source.series.items() if series}
            last |= {key: figure.value for key, figure in source.figures.items()}
            self._saved += [(value, key) for key, value in last.items() if abs(value) < 1e308]
        rewound = [key for key, series in source.series.items() if series.rewinds and results.series.get(key) is series]
        if rewound := [key for key in rewound if not keys.is_counter(key)]:
            results.skipped.append((", ".join(rewound[:5]), message("readers.rewound", source=source.source)))

    def _add_tables(self, source: Results) -> set[int | None]:
        """Add the tables. Return the lines of printed ones that only show what a file has, and so give no findings."""
        lines: set[int | None] = set()
        for table in source.tables:
            if source.is_printed and table.line and self._saved:
                end = min((it.line for it in source.tables if it.line and it.line > table.line), default=None)
                inside = range(table.line, min(end or 2**62, table.line + 2 * len(table.rows) + 3))
                own = [it for it in source.figures.values() if it.line in inside and number_in(it)]
                if own and 4 * sum(bool(self._saved_as(it.value)) for it in own) >= len(own) + 1:
                    lines |= {figure.line for figure in source.figures.values() if figure.line in inside}
                    self.results.tables = [other for other in self.results.tables if not _is_shown_by(other, table)]
            if not any((other.columns, other.rows) == (table.columns, table.rows) for other in self.results.tables):
                self.results.tables.append(table)
        return lines

    def _saved_as(self, printed: float) -> list[str]:
        """Return the keys under which a file has the number that was printed as this."""
        at = bisect_left(self._saved, (printed, ""))
        return [key for value, key in self._saved[max(at - 100, 0) : at + 100] if _is_same(value, printed, True)]

    def _absorb(self, key: str, series: Series, source: Results, names: list[str]) -> bool:
        """Merge a series into one that is there already, if they are the same."""
        for name in names if not source.asked else ():
            ours = self.results.series[name]
            if name != key and self._is_kept(key):
                continue
            if name == key and (_continues(ours, series) or _continues(series, ours)):
                first, second = (ours, series) if _continues(ours, series) else (series, ours)
                self.results.series[name] = first.followed_by(second)
                return True
            is_same, is_aligned = _agree(ours, series, source.is_printed or name in self.results.asked)
            if name in self.results.asked and not source.is_printed:
                is_same, is_aligned = _agree(series, ours, True)[0], False
            if is_aligned and series.steps[-1] > ours.steps[-1]:  # One writer flushes later than the other.
                self.results.series[name] = ours.followed_by(series, bisect_right(series.steps, ours.steps[-1]))
            elif (
                is_aligned and len(series) > len(ours) and not source.is_printed and series.steps[-1] == ours.steps[-1]
            ):
                self.results.series[name] = series
            elif is_aligned and series.seconds and not ours.seconds and series.steps == ours.steps:
                self.results.series[name] = replace(ours, seconds=series.seconds)
            if is_same or (source.is_printed and name == key and len(ours) > 1):
                return True
        return False

    def _add_series(self, key: str, series: Series, source: Results) -> None:
        results = self.results
        if key in results.series:
            key = self._free(key, source)
        elif key in results.figures and not _is_same(results.figures[key].value, series.values[-1], source.is_printed):
            # The result file has the last word. The curve and its best stay under the key.
            results.figures[self._free(key, source)] = series.figure()
        results.series[key] = series
        self._by_identity[keys.identity(key)].append(key)

    def _repeats(self, key: str, figure: Figure, source: Results) -> bool:
        results = self.results
        if source.is_printed and number_in(figure) is not None:
            words = set(keys.identity(key))
            if any(words.intersection(keys.identity(other)) for other in self._saved_as(figure.value)):
                return True
        if (other := results.figures.get(key)) is None:
            return key in results.series and _is_same(results.series[key].values[-1], figure.value, source.is_printed)
        is_copy = source.is_printed or any(PurePosixPath(it.source).stem in _COPIES for it in (figure, other))
        return (is_copy or keys.is_setting(key)) and _is_same(other.value, figure.value, source.is_printed)

    def _add_figure(self, key: str, figure: Figure, source: Results) -> None:
        results = self.results
        series = results.series.get(key)
        if key in results.figures or (series and (source.is_printed or key in results.asked)):
            key = self._free(key, source)
        elif series:
            results.figures[self._free(key, Results(series.source))] = series.figure()
        results.figures[key] = figure

    def _free(self, key: str, source: Results) -> str:
        """Return a key that is not in use. A NaN holds its key too, or another number would be mistaken for it."""
        stem = PurePosixPath(family_of(source.source)).stem
        key = f"{stem}.{key}"
        while key in self.results.figures or key in self.results.series:
            key = f"{stem}.{key}"
        return key


def _is_shown_by(saved: Table, printed: Table) -> bool:
    from agent.results.cells import parse_cell

    if saved.line or len(saved.rows) != len(printed.rows):
        return False
    ours, theirs = ([number_in(parse_cell(str(cell))) for cell in table.rows[-1]] for table in (saved, printed))
    shown = [value for value in theirs if value is not None]
    return all(any(_is_same(value, other, True) for other in shown) for value in ours if value is not None)
