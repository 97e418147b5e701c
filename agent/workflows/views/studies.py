"""Any study as a whole: its runs and its note, and for the kinds in `VIEWS` what they add up to."""

import json
import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from statistics import median
from typing import Any

from agent.core.errors import UsageError
from agent.core.run import VERIFY_PREFIX
from agent.core.store import RunStore, read_stored
from agent.core.workspace import Workspace
from agent.notes.render import figure
from agent.results.model import converted
from agent.workflows.studies.compare.record import RECORD, Comparison
from agent.workflows.studies.sweep.results import Record, Sweep
from agent.workflows.views.conditions import is_number
from agent.workflows.views.rows import Row, Rows
from gpuexp.signature import as_typed
from gpuexp.units import quantity

MAX_LEVELS, BINS = 8, 4  # A setting with more values than the first is shown in so many ranges.


def _folders(workspace: Workspace) -> dict[str, Path]:
    """A study is kept in `notebook/KIND/ID/`."""
    kinds = (kind for kind in workspace.notebook.glob("*/") if kind.name not in ("runs", "experiments"))
    return {folder.name: folder for kind in kinds for folder in kind.glob("*/")}


def note_of(workspace: Workspace, study_id: str) -> str | None:
    """Return the path of a study's note: `note.md` in its folder, or the `note` that its record names."""
    if (folder := _folders(workspace).get(study_id)) is None:
        return None
    if (folder / "note.md").is_file():
        return workspace.relative(folder / "note.md")
    for path in sorted(folder.glob("*.json")):
        with suppress(ValueError, KeyError, TypeError):
            if (workspace.root / (note := json.loads(path.read_bytes())["note"])).is_file():
                return str(note)
    return None


def _summary(study_id: str, folder: Path | None, members: Sequence[Row]) -> dict[str, Any]:
    kind = folder.parent.name if folder else "verify" if study_id.startswith(VERIFY_PREFIX) else "study"
    created_at = min((row.created_at for row in members), default=None)
    if folder and not created_at:
        created_at = datetime.fromtimestamp(folder.stat().st_mtime, UTC)
    return {
        "id": study_id,
        "kind": kind,
        "name": " · ".join(list(dict.fromkeys(row.name for row in members))[:3]) or study_id,
        "count": len(members),
        "states": dict(Counter(row.state for row in members)),
        "created_at": created_at and created_at.isoformat(),
    }


def studies(workspace: Workspace, rows: Rows) -> list[dict[str, Any]]:
    """List the studies, newest first."""
    folders, members = _folders(workspace), defaultdict[str, list[Row]](list)
    for row in rows.newest_first():
        if row.part_of:
            members[row.part_of].append(row)
    for record in workspace.comparisons.glob(f"*/{RECORD}"):  # One of two stored runs has no runs of its own.
        members.setdefault(record.parent.name, [])
    found = [_summary(study_id, folders.get(study_id), own) for study_id, own in members.items()]
    return sorted(found, key=lambda study: study["created_at"], reverse=True)


def study(store: RunStore, rows: Rows, study_id: str, lang: str) -> dict[str, Any]:
    """`view` is None for a kind that has none, and for a record that cannot be read, which sets `error`."""
    folder = _folders(store.workspace).get(study_id)
    members = [row for row in rows.newest_first() if row.part_of == study_id][::-1]
    if not (folder or members):
        raise UsageError("not_found", f"There is no study {study_id!r}.", "`gpu-experiment ui` lists them.")
    found = _summary(study_id, folder, members)
    found |= {"runs": [row.id for row in members], "note": note_of(store.workspace, study_id)}
    try:
        view = VIEWS[found["kind"]](store, folder, lang) if folder and found["kind"] in VIEWS else None
    except (UsageError, OSError) as error:
        return found | {"view": None, "error": str(error)}
    return found | {"view": view, "error": None}


def _sweep(store: RunStore, folder: Path, lang: str) -> dict[str, Any]:
    sweep = Sweep.of(read_stored(folder / "sweep.json", Record), store)
    ranking, objective = sweep.ranking, sweep.objective
    unit = ranking[0].finding.unit if ranking else ""
    scored = [(one.point.axes, converted(one.finding.value, one.finding.unit, unit)) for one in ranking]
    ranked = [
        {"label": one.point.label, "run": one.run.id, "state": one.run.state, "device": one.run.device.name}
        | {"value": value, "shown": figure(one.finding, lang)}
        for one, (_, value) in zip(ranking, scored, strict=True)
    ]
    ids = {one["run"] for one in ranked}
    unranked = [
        {"label": point.label, "run": run and run.id, "state": run.state if run else "not_run"}
        for point, run in sweep.rows
        if not (run and run.id in ids)
    ]
    return {
        "objective": objective and {"key": objective.key, "better": objective.better},
        "ranked": ranked,
        "unranked": unranked,
        "effects": effects(scored, unit),
        "confirm": sweep.confirm,
    }


def effects(scored: Sequence[tuple[dict[str, Any], float]], unit: str) -> list[dict[str, Any]]:
    """For each setting, the objective at each of its values. The one whose medians lie furthest apart comes first."""
    found = []
    for name in dict.fromkeys(name for axes, _ in scored for name in axes):
        levels = _levels([(_position(axes[name]), value) for axes, value in scored if name in axes])
        medians = {label: median(values) for label, values in levels.items()}
        if len(levels) > 1:
            span = max(medians.values()) - min(medians.values())
            shown = [
                {"label": label, "values": values, "median": medians[label], "shown": quantity(medians[label], unit)}
                for label, values in levels.items()
            ]
            found.append((span, {"setting": name, "span": quantity(span, unit), "levels": shown}))
    return [effect for _, effect in sorted(found, key=lambda pair: -pair[0])]


def _position(value: Any) -> float | str:
    """A plain script's values are text, even where they read as numbers."""
    with suppress(ValueError):
        if math.isfinite(number := float(as_typed(value))):
            return number
    return as_typed(value)


def _levels(pairs: list[tuple[Any, float]]) -> dict[str, list[float]]:
    settings = list(dict.fromkeys(setting for setting, _ in pairs))
    is_numeric = all(map(is_number, settings))
    settings.sort(key=None if is_numeric else lambda it: [part.zfill(20) for part in re.split(r"(\d+)", str(it))])
    labels = {setting: str(setting).removesuffix(".0") for setting in settings}
    for part in range(BINS) if is_numeric and len(settings) > MAX_LEVELS else ():
        own = settings[part * len(settings) // BINS : (part + 1) * len(settings) // BINS]
        labels |= dict.fromkeys(own, f"{own[0]:.3g} … {own[-1]:.3g}")
    levels: dict[str, list[float]] = {label: [] for label in labels.values()}
    for setting, value in pairs:
        levels[labels[setting]].append(value)
    return levels


def _comparison(store: RunStore, folder: Path, lang: str) -> dict[str, Any]:
    record = read_stored(folder / RECORD, Comparison)
    return record.model_dump(mode="json", include={"kind", "state", "n", "sides", "warnings", "terms"}) | {
        "findings": [one.model_dump() | {"shown": one.cells_in(lang)} for one in record.findings]
    }


# By the name of the folder under notebook/. The dashboard's `pages/study.js` has the same keys.
VIEWS: dict[str, Callable[[RunStore, Path, str], dict[str, Any]]] = {"sweeps": _sweep, "comparisons": _comparison}
