"""The table of runs: which rows, in what order, and with the columns that tell them apart."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from pydantic import Field, field_validator

from agent.core.errors import UsageError
from agent.core.events import Progress
from agent.core.messages import marked
from agent.core.run import Latest, money
from agent.core.settings import Lang, Strict
from agent.core.workspace import Workspace
from agent.results.keys import is_setting
from agent.workflows.views import conditions
from agent.workflows.views.conditions import is_number
from agent.workflows.views.rows import (
    DAMAGED,
    RESULT,
    SETTING,
    Column,
    Row,
    Rows,
    Shape,
    Value,
    columns_of,
    kind_of,
    name_of,
    study_folders,
    value_of,
)
from gpuexp.units import quantity

MAX_SETTINGS, MAX_FIGURES, MAX_OTHERS, MAX_MEMBERS, CELL_CHARS = 4, 3, 2, 100, 40
ALWAYS_SHOWN = ("id", "name", "state", "age", "duration")
_OF_ONE_RUN = ("why", "reason", "shown_state", "is_patched")
_INCIDENTAL = re.compile(r"(dir|path|file|name|out|output|_id)$")  # These differ in every run, and explain nothing.

# Each column of the CSV that is not a setting or a figure, and its field of a row.
_EXPORTED = {"id": "id", "experiment": "name", "host": "host", "device": "device", "state": "state"}
_EXPORTED |= {"started_utc": "started_at", "run_wall_s": "wall_s", "run_cost": "cost"}
_EXPORTED |= {name: name for name in ("why", "part_of", "retracted", "profile")}


class Query(Strict):
    where: list[str] = []
    sort: str | None = None
    search: str = Field(default="", max_length=1000)
    columns: list[str] | None = Field(default=None, max_length=100)  # Default: those that tell the rows apart.
    part_of: str | None = None
    fold: bool = False
    offset: int = Field(default=0, ge=0)
    limit: int | None = Field(default=None, ge=1)
    count: bool = True  # Without it, only as many runs as are shown may be read.
    damaged: bool = True  # Whether a run that cannot be read has a row. It is always reported as a notice.
    lenient: bool = False  # Whether to pass over a column or sort key that no run has, as a saved address may.
    lang: Lang = "en"

    @field_validator("where", mode="before")
    @classmethod
    def _listed(cls, where: object) -> object:
        return [where] if isinstance(where, str) else where or []


@dataclass(frozen=True)
class Line:
    """What one row of the table shows: a run, or the runs of a study."""

    rows: list[Row]
    study: str | None
    kind: str | None  # The study's.
    cells: dict[str, str]
    # What a run has to show where the columns belong to other scripts.
    other_settings: dict[str, str]
    other_figures: dict[str, str]

    def as_json(self, columns: Sequence[Column], live: Mapping[str, Latest]) -> dict[str, Any]:
        row, latest = self.rows[0], None if self.study else live.get(self.rows[0].id)
        going = next((one.state for one in self.rows if not one.ended), None)
        return {
            "id": self.study or row.id,
            "study": self.study,
            "kind": self.kind,
            "runs": [one.id for one in self.rows[:MAX_MEMBERS] if one.state != DAMAGED],
            "count": len(self.rows),
            "name": name_of(self.rows, self.kind),
            "state": going or Counter(one.state for one in self.rows).most_common(1)[0][0],
            "states": dict(Counter(one.state for one in self.rows)),
            "created_at": max(one.created_at for one in self.rows).isoformat(),
            "started_at": None if self.study or not row.started_at else row.started_at.isoformat(),
            "wall_s": sum(one.wall_s or 0 for one in self.rows) or None,
            **{name: None if self.study else getattr(row, name) for name in _OF_ONE_RUN},
            "progress": latest and _share_done(latest),
            "cells": self.cells,
            "values": {} if self.study else {one.key: value_of(row, one) for one in columns},
            "other_settings": self.other_settings,
            "other_figures": self.other_figures,
        }


@dataclass(frozen=True)
class Table:
    lines: list[Line]
    columns: list[Column]
    known: dict[str, Column]  # All that could be shown, filtered or sorted by.
    total: int  # Lines, before `offset` and `limit`; without `count`, at least that many.
    matching: int
    stored: int
    order: tuple[str, bool] | None  # The key, and whether it descends.
    live: Mapping[str, Latest]

    @property
    def rows(self) -> list[Row]:
        return [row for line in self.lines for row in line.rows]

    def as_csv(self, workspace: Workspace) -> bytes:
        """Return a row for each run, with every setting and figure. A figure's unit follows its name, as `KEY (s)`."""
        from agent.notes.export import records_csv

        rows = [row for row in self.rows if row.state != DAMAGED]
        own = sorted(
            (one for one in columns_of(rows).values() if one.kind != "fact"), key=lambda it: it.kind != "setting"
        )
        names = {
            one: (RESULT * (one.key in _EXPORTED) + one.key + (f" ({one.unit})" if one.unit else "")) for one in own
        }

        def record(row: Row) -> dict[str, object]:
            bound = " ".join(one.label for one in row.shape.columns if one.host_bound)
            facts = {name: getattr(row, field) for name, field in _EXPORTED.items()} | {"host_bound": bound}
            # A running run's latest values are no findings.
            return facts | {names[one]: value_of(row, one) for one in own if row.ended or one.kind == "setting"}

        return records_csv([*_EXPORTED, *names.values(), "host_bound"], map(record, rows), workspace)

    def as_json(self) -> dict[str, Any]:
        return {
            "rows": [line.as_json(self.columns, self.live) for line in self.lines],
            "columns": [column._asdict() for column in self.columns],
            "order": self.order,
            **{name: getattr(self, name) for name in ("total", "matching", "stored")},
        }


def table(rows: Rows, query: Query, live: Mapping[str, Latest], progress: Progress) -> Table:
    """`live` has the latest values of running runs, which stand in for their findings. This blocks."""
    is_plain = not (query.count or query.where or query.sort or query.search or query.part_of or query.fold)
    is_plain &= query.columns is None

    def readable() -> Iterator[Row]:
        for row in rows.newest_first():
            if row.state == DAMAGED:
                progress.notice(str(row.reason))
            if row.state != DAMAGED or query.damaged:
                yield row

    stored = list(islice(readable(), query.offset + query.limit + 1 if is_plain and query.limit else None))
    stored = [row.with_latest(live[row.id].values) if row.id in live and not row.ended else row for row in stored]
    known = columns_of(stored)
    found, asked = _matching(stored, query, known)
    order = None
    with suppress(UsageError) if query.lenient else nullcontext():
        order = conditions.order_of(query.sort, known) if query.sort and stored else None
    found = conditions.in_order(found, *order) if order else found
    groups: dict[tuple[bool, str], list[Row]] = defaultdict(list)
    for row in found:
        groups[(True, row.study) if query.fold and row.study else (False, row.id)].append(row)
    shown = list(groups.items())[query.offset :][: query.limit]
    basis = list(groups.values()) if query.count else [members for _, members in shown]
    differing = _differing([row for members in basis for row in members])
    if query.fold:  # A study has many seeds, and their range says nothing.
        alone = _differing([members[0] for members in basis if not members[0].study])
        for origin, own in differing.items():
            differing[origin] = [one for one in own if one.key != f"{SETTING}seed" or one in alone.get(origin, ())]
    if query.columns is None:
        columns = _telling(basis, differing, known, [*asked, *(order[:1] if order else ())])
    else:
        names = [name for name in query.columns if name in known or (stored and not query.lenient)]
        columns = list(dict.fromkeys(conditions.column_named(name, known) for name in names))
        columns = [one for one in columns if one.key not in ALWAYS_SHOWN]
    folders = study_folders(rows.workspace) if query.fold else {}
    lines = [
        _line(members, key if is_study else None, folders, columns, differing, query)
        for (is_study, key), members in shown
    ]
    return Table(lines, columns, known, len(groups), len(found), len(stored), order and (order[0].key, order[1]), live)


def _matching(rows: list[Row], query: Query, known: Mapping[str, Column]) -> tuple[list[Row], list[Column]]:
    """Return the rows, and the columns that the conditions name."""
    wanted, words = conditions.parse(query.where, known) if rows else [], query.search.casefold().split()
    rows = [row for row in rows if row.part_of == query.part_of] if query.part_of else rows
    rows = [row for row in rows if all(one.holds(row) for one in wanted)] if wanted else rows
    rows = [row for row in rows if all(map(_searched(row).__contains__, words))] if words else rows
    return rows, [one.column for one in wanted]


def _searched(row: Row) -> str:
    pairs = zip(row.shape.columns, row.values, strict=True)
    named = (f"{one.label}={value}" if one.kind == "setting" else one.label for one, value in pairs)
    facts = (row.id, row.name, row.origin, row.state, row.host, row.device, row.why, row.part_of)
    return "\n".join([*filter(None, facts), *named]).casefold()


def _differing(rows: Sequence[Row]) -> dict[str, list[Column]]:
    """By script, the settings that vary among its runs. Hyperparameters come first."""
    scripts: dict[str, dict[Shape, list[tuple[Value, ...]]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        scripts[row.origin][row.shape].append(row.values)
    found = {}
    for origin, shapes in scripts.items():
        seen: dict[Column, set[Value]] = defaultdict(set)
        for shape, each in shapes.items():
            for column, values in zip(shape.columns, zip(*each, strict=True), strict=True):
                if column.kind == "setting":
                    seen[column].update(values)
        # What a script prints of its settings is missing until it has ended well, which is no difference.
        whole = [shape for shape in shapes if shape.headlines and "wall_time" in shape.places] or list(shapes)
        varying = [one for one in seen if len(seen[one]) > 1 or any(one.key not in it.places for it in whole)]
        found[origin] = sorted(varying, key=lambda one: (bool(_INCIDENTAL.search(one.key)), not is_setting(one.label)))
    return found


def _telling(
    lines: list[list[Row]], differing: Mapping[str, list[Column]], known: Mapping[str, Column], asked: list[Column]
) -> list[Column]:
    """Choose the settings that differ and the headline figures, of those that many of the lines have."""
    rows = [next((row for row in members if row.shape.headlines), members[0]) for members in lines]
    settings, figures = Counter[str](), Counter[str]()
    for (origin, shape), count in Counter((row.origin, row.shape) for row in rows).items():
        settings.update({one.key: count for one in differing[origin][:MAX_SETTINGS]})
        figures.update({one.key: count for one in shape.headlines[:MAX_FIGURES]})

    def common(counts: Counter[str], most: int) -> list[str]:
        top = {key for key, count in counts.most_common(most) if 3 * count >= len(rows)}
        return [key for key in counts if key in top]

    is_edited = len({(row.origin, row.code) for row in rows}) > len({row.origin for row in rows})
    is_edited |= any(len(members) == 1 and members[0].is_patched for members in lines)
    keys = ["host", "device", *(["code"] if is_edited else []), *common(settings, MAX_SETTINGS)]
    keys += common(figures, MAX_FIGURES) + [one.key for one in asked if one.kind != "fact"]
    keys += ["cost"] if any(row.cost is not None for row in rows) else []
    place = {"fact": 0, "setting": 1, "figure": 2}
    return sorted(
        (known[key] for key in dict.fromkeys(keys)), key=lambda one: place[one.kind] + 3 * (one.key == "cost")
    )


def _line(
    rows: list[Row],
    study: str | None,
    folders: Mapping[str, Path],
    columns: Sequence[Column],
    differing: Mapping[str, list[Column]],
    query: Query,
) -> Line:
    study_kind = study and kind_of(study, folders.get(study))

    def cells(chosen: Sequence[Column]) -> dict[Column, str]:
        # The range of an optimisation's figures would end at a change that was rejected for cheating.
        chosen = [one for one in chosen if (one.kind, study_kind) != ("figure", "optimizations")]
        return {one: text for one in chosen if (text := _cell(rows, one, query.lang))}

    shown, others = cells(columns), list[dict[str, str]]()
    headlines = next((row.shape.headlines for row in rows if row.shape.headlines), [])
    for kind, own in (("setting", differing.get(rows[0].origin, [])), ("figure", headlines)):
        is_left_out = query.columns is None and not any(one.kind == kind for one in shown)
        others.append({one.label: text for one, text in cells(own[:MAX_OTHERS] if is_left_out else []).items()})
    return Line(rows, study, study_kind, {one.key: text for one, text in shown.items()}, *others)


def _cell(rows: Sequence[Row], column: Column, lang: str) -> str | None:
    """A study shows the range of its runs' values, since its best is for its own page to say."""
    having = [row for row in rows if column.kind == "fact" or column.key in row.shape.places]
    values: list[Any] = list(dict.fromkeys(value_of(row, column) for row in having))
    if column.kind == "figure" and values == [None]:
        return "NaN"
    if not (values := [value for value in values if value is not None]):
        return None
    if column.key == "cost":
        return money(sum(row.cost or 0 for row in rows))
    if column.key == "device":
        values = list(dict.fromkeys(re.sub(r"^(CPU|MPS) \(.*", r"\1", name) for name in values))
    if not all(map(is_number, values)):
        text = ", ".join(map(str, values))
        return text if len(text) <= CELL_CHARS else f"{text[: CELL_CHARS // 2]}…{text[-CELL_CHARS // 2 :]}"
    ends = list(dict.fromkeys([min(values), max(values)]))
    if column.kind != "figure":
        return " … ".join(f"{end:.6g}" if isinstance(end, float) else str(end) for end in ends)
    is_bound = any(row.shape.columns[row.shape.places[column.key]].host_bound for row in having)
    return marked(" … ".join(quantity(end, column.unit) for end in ends), is_bound, lang)


def _share_done(latest: Latest) -> float | None:
    done, total = (latest.step, latest.steps) if latest.steps else (latest.epoch, latest.epochs)
    return round(min(done / total, 1), 2) if done is not None and total else None


def labels_of(rows: Sequence[Row]) -> list[str]:
    """Name each run by what tells it from the others."""
    differing, has_names, labels = _differing(rows), len({row.name for row in rows}) > 1, []
    for row in rows:
        cells = ((one, _cell([row], one, "en")) for one in differing[row.origin][:3])
        settings = [f"{one.label}={text}" for one, text in cells if text]
        labels.append(" ".join([row.name, *settings] if has_names or not settings else settings))
    counts = Counter(labels)
    return [f"{text} {row.id[-8:]}" if counts[text] > 1 else text for row, text in zip(rows, labels, strict=True)]
