"""A small summary of each stored run, which is read again only when its `run.json` changes.

Runs are decoded with msgspec into only these fields, and alike runs share their keys. 10,000 of them then take a few
megabytes.
"""

import os
import sys
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import lru_cache
from itertools import groupby
from pathlib import Path
from typing import Any, Literal, NamedTuple

import msgspec

from agent.core.errors import UsageError
from agent.core.placeholders import without_secrets
from agent.core.run import FORMAT, PATCH_PREFIX, VERIFY_PREFIX
from agent.core.store import RunStore
from agent.core.workspace import Workspace
from agent.results.keys import BEST
from gpuexp.signature import as_typed

Value = bool | int | float | str | None
DAMAGED = "damaged"
_PATCHED = "+patch"  # Ends the `code` of a run whose files are not the user's.
SETTING, RESULT = "set.", "result."
FACTS = {"id": "", "name": "", "state": "", "age": "s", "duration": "s", "host": "", "device": "", "cost": ""}
FACTS |= {"code": "", "why": "", "part_of": ""}
_SECOND = len("20261225-041500")  # Of an id.


class Column(NamedTuple):
    key: str  # A fact's name, `set.NAME`, or a finding's key; `result.KEY` if that is one of the former.
    label: str
    kind: Literal["fact", "setting", "figure"]
    unit: str = ""
    better: str | None = None
    host_bound: bool = False


@dataclass(frozen=True, eq=False)
class Shape:
    """The settings and figures that a row has, in the order of its values."""

    columns: tuple[Column, ...]
    places: dict[str, int]
    headlines: list[Column]


@lru_cache(2**12)
def _shape(columns: tuple[Column, ...]) -> Shape:
    figures = [one for one in columns if one.kind == "figure"]
    headlines = [one for one in figures if not one.key.endswith(BEST) and one.key != "wall_time"]
    return Shape(columns, {one.key: place for place, one in enumerate(columns)}, headlines)


@lru_cache(2**14)
def _setting(name: str) -> Column:
    return Column(SETTING + name, name, "setting")


@lru_cache(2**14)
def _figure(key: str, unit: str = "", better: str | None = None, host_bound: bool = False) -> Column:
    is_taken = key in FACTS or key.startswith((SETTING, RESULT))
    return Column(RESULT + key if is_taken else key, key, "figure", unit, better, host_bound)


def study_folders(workspace: Workspace) -> dict[str, Path]:
    """A study is kept in `notebook/KIND/ID/`."""
    kinds = (kind for kind in workspace.notebook.glob("*/") if kind.name not in ("runs", "experiments"))
    return {folder.name: folder for kind in kinds for folder in kind.glob("*/")}


def kind_of(study_id: str, folder: Path | None) -> str:
    return folder.parent.name if folder else "verify" if study_id.startswith(VERIFY_PREFIX) else "study"


class Row(msgspec.Struct, frozen=True, gc=False):
    id: str
    name: str
    state: str
    created_at: datetime
    shape: Shape
    values: tuple[Value, ...] = ()  # A run that has no valid findings has only its settings here.
    origin: str = ""
    host: str = ""
    device: str = ""
    code: str | None = None
    why: str | None = None
    part_of: str | None = None
    reason: str | None = None
    started_at: datetime | None = None
    wall_s: float | None = None
    cost: float | None = None
    price_per_hour: float | None = None
    job_id: str | None = None
    retracted: bool = False
    profile: str | None = None
    unfinished: bool = False  # Its host has had it, and its note or its line in MEMORY.md is still to be written.

    @property
    def ended(self) -> bool:
        return self.state not in ("queued", "running")

    @property
    def study(self) -> str | None:
        """A run with a patch has a `part_of` too, but stands alone."""
        return None if self.part_of is None or self.part_of.startswith(PATCH_PREFIX) else self.part_of

    @property
    def is_patched(self) -> bool:
        return (self.code or "").endswith(_PATCHED)

    @property
    def shown_state(self) -> str:
        """This says why a run that succeeded has no figures."""
        return (
            "retracted" if self.retracted else "profiled" if self.profile and self.state == "succeeded" else self.state
        )

    @property
    def age(self) -> float:
        return (datetime.now(UTC) - self.created_at).total_seconds()

    @property
    def duration(self) -> float | None:
        if self.state == "running" and self.started_at:
            return max((datetime.now(UTC) - self.started_at).total_seconds(), 0)
        return self.wall_s

    @property
    def settings(self) -> dict[str, Value]:
        return {one.label: it for one, it in zip(self.shape.columns, self.values, strict=True) if one.kind == "setting"}

    def with_latest(self, values: Mapping[str, float | None]) -> "Row":
        """Return a running run with its latest values as its figures."""
        shape = _shape((*self.shape.columns, *map(_figure, values)))
        return msgspec.structs.replace(self, shape=shape, values=(*self.values, *values.values()))


class _Finding(msgspec.Struct, gc=False):
    key: str
    value: int | float
    unit: str = ""
    better: str | None = None
    host_bound: bool = False


class _Source(msgspec.Struct):
    origin: str
    sha256: str
    uses_kit: bool
    command: str | None = None
    patched: list[str] = []


class _Device(msgspec.Struct):
    name: str


class _Placement(msgspec.Struct):
    accepted: bool = False


class _Run(msgspec.Struct):
    format: int
    id: str
    experiment: str
    host: str
    state: str
    device: _Device
    source: _Source
    placement: _Placement
    created_at: datetime
    findings: list[_Finding] = []
    parameters: dict[str, Any] = {}
    point: dict[str, Any] = {}
    arguments: list[str] = []
    env: dict[str, str] = {}
    seed: int | None = None
    size: str | None = None
    gpus: int = 1
    nodes: int = 1
    why: str | None = None
    part_of: str | None = None
    reason: str | None = None
    started_at: datetime | None = None
    wall_s: float | None = None
    cost: float | None = None
    price_per_hour: float | None = None
    job_id: str | None = None
    retracted: bool = False
    profile: str | None = None
    note: str | None = None
    remembered: bool = False


class _Results(msgspec.Struct):
    settings: dict[str, Value] = {}


_RUN, _RESULTS = msgspec.json.Decoder(_Run), msgspec.json.Decoder(_Results)


class Rows:
    """The rows of one workspace. Any thread may use it."""

    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self._store, self._root = RunStore(workspace), str(workspace.runs)
        self._known: dict[str, tuple[tuple[int, int, int], Row]] = {}
        self._lock = threading.Lock()

    def newest_first(self) -> Iterator[Row]:
        """Reads only as many runs as are taken."""
        names = sorted(os.listdir(self._root), reverse=True) if os.path.isdir(self._root) else []
        for _, together in groupby(names, key=lambda name: name[:_SECOND]):
            yield from sorted(self.each(together), key=lambda row: row.created_at, reverse=True)

    def each(self, ids: Iterable[str]) -> Iterator[Row]:
        """Leaves out any id that has no run."""
        for run_id in ids:
            try:
                status = os.stat(f"{self._root}/{run_id}/run.json")
            except (OSError, ValueError):
                continue
            stamp = status.st_ino, status.st_mtime_ns, status.st_size
            with self._lock:
                if run_id not in self._known or self._known[run_id][0] != stamp:
                    self._known[run_id] = stamp, self._read(run_id, status.st_mtime)
                row = self._known[run_id][1]
            yield row

    def _read(self, run_id: str, modified_at: float) -> Row:
        try:
            return self._row(self._decoded(run_id))
        except (UsageError, OSError, ValueError) as error:
            reason = error.message if isinstance(error, UsageError) else f"Run {run_id} cannot be read: {error}."
            return Row(run_id, run_id, DAMAGED, datetime.fromtimestamp(modified_at, UTC), _shape(()), reason=reason)

    def _decoded(self, run_id: str) -> _Run:
        with suppress(ValueError, RecursionError), open(f"{self._root}/{run_id}/run.json", "rb") as file:
            run = _RUN.decode(file.read())
            if run.format <= FORMAT and run.id == run_id:
                return run
        return _RUN.decode(self._store.load(run_id).model_dump_json())  # It says what is wrong.

    def _row(self, run: _Run) -> Row:
        if not all(moment.tzinfo for moment in (run.created_at, run.started_at) if moment):
            raise ValueError("a time has no zone")
        has_results = run.state == "succeeded" and run.profile is None and not run.retracted
        findings, settings = run.findings if has_results else [], self._settings(run)
        columns = (*map(_setting, settings), *(_figure(f.key, f.unit, f.better, f.host_bound) for f in findings))
        is_written = run.note is not None and (run.remembered or not has_results or run.part_of is not None)
        is_going = run.state in ("queued", "running")
        copied = ("why", "part_of", "reason", "started_at", "wall_s", "cost", "price_per_hour", "job_id", "profile")
        return Row(
            id=run.id,
            name=run.experiment,
            state=run.state,
            created_at=run.created_at,
            shape=_shape(columns),
            values=(*map(_plain, settings.values()), *(finding.value for finding in findings)),
            origin=run.source.origin,
            host=run.host,
            device=run.device.name,
            code=("" if run.source.command else run.source.sha256[:7]) + _PATCHED * bool(run.source.patched) or None,
            retracted=run.retracted,
            unfinished=run.placement.accepted if is_going else run.started_at is not None and not is_written,
            **{name: getattr(run, name) for name in copied},
        )

    def _settings(self, run: _Run) -> dict[str, Any]:
        found: dict[str, Any] = {}
        with suppress(OSError, ValueError, RecursionError), open(f"{self._root}/{run.id}/results.json", "rb") as file:
            found = _RESULTS.decode(file.read()).settings
        if not found and (run.arguments or run.source.command):  # It is running, or is from an earlier release.
            from agent.results.settings import given_settings

            found = given_settings(self._store.load(run.id), self._store.folder(run.id))
        if run.point.keys() - found.keys() - run.parameters.keys():  # A command's {placeholder}, or a variable.
            from agent.results.settings import typed

            axes = {name: it for name, it in run.point.items() if name.replace("-", "_") not in found}
            found = {name: typed(it) if isinstance(it, str) else it for name, it in axes.items()} | found
        variables = (word.partition("=") for word in without_secrets([f"{k}={v}" for k, v in run.env.items()]))
        options = {"size": run.size, "seed": run.seed, "gpus": run.gpus * run.nodes}
        options = {name: it for name, it in options.items() if it is not None and (name, it) != ("gpus", 1)}
        found = (run.parameters or found) if run.source.uses_kit else found | run.parameters
        return found | {f"env.{name}": value for name, _, value in variables} | options | found


def _plain(value: Any) -> Value:
    if isinstance(value, str | list | dict):
        return sys.intern(as_typed(value))
    return value  # type: ignore[no-any-return]


def name_of(rows: Iterable[Row], kind: str | None) -> str:
    """Name a study by its first runs. An optimisation's other names are those of its check."""
    names = dict.fromkeys(row.name for row in sorted(rows, key=lambda row: row.created_at))
    return " · ".join(list(names)[: 1 if kind == "optimizations" else 3])


def value_of(row: Row, column: Column) -> Value:
    """Return a row's value in the column's unit, or None if it has none."""
    if column.kind == "fact":
        return getattr(row, column.key)  # type: ignore[no-any-return]
    if (place := row.shape.places.get(column.key)) is None:
        return None
    value, unit = row.values[place], row.shape.columns[place].unit
    if unit != column.unit and isinstance(value, int | float):
        from agent.results.model import converted

        return converted(value, unit, column.unit)
    return value


def columns_of(rows: Iterable[Row]) -> dict[str, Column]:
    """Return every column that any of the rows has. The first row with a figure sets its unit."""
    found = {key: Column(key, key, "fact", unit) for key, unit in FACTS.items()}
    shapes = dict.fromkeys(row.shape for row in sorted(rows, key=lambda row: not row.ended))
    for column in (column for shape in shapes for column in shape.columns):
        found.setdefault(column.key, column)
    return found
