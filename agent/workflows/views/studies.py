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
from agent.core.run import Run, money
from agent.core.store import RunStore, read_stored
from agent.core.workspace import Workspace
from agent.notes.memory import OPTIMIZATION
from agent.notes.render import figure
from agent.results.failures import divergence
from agent.results.keys import BEST
from agent.results.model import converted
from agent.workflows.studies.compare.record import RECORD, Comparison, Judged
from agent.workflows.studies.optimize.note import apply_command
from agent.workflows.studies.optimize.record import Idea, Optimization
from agent.workflows.studies.sweep.grid import Point
from agent.workflows.studies.sweep.ranking import Objective
from agent.workflows.studies.sweep.results import Record, Sweep
from agent.workflows.studies.sweep.seeds import values_of
from agent.workflows.views.conditions import is_number
from agent.workflows.views.rows import Row, Rows, kind_of, name_of, study_folders
from gpuexp.signature import as_typed
from gpuexp.units import quantity

# A grid's setting with more values than the first is shown in so many ranges. A search's always is, since its values
# have a point or two each, and single points lie furthest apart.
MAX_LEVELS, BINS = 8, 4
_NO_ANSWER_YET = ("not_run", "unfinished", "queued", "running", "retracted", "cancelled", "lost")


def note_of(workspace: Workspace, study_id: str) -> str | None:
    """Return the path of a study's note: `note.md` in its folder, or the `note` that its record names."""
    if (folder := study_folders(workspace).get(study_id)) is None:
        return None
    if (folder / "note.md").is_file():
        return workspace.relative(folder / "note.md")
    for path in sorted(folder.glob("*.json")):
        with suppress(ValueError, KeyError, TypeError):
            if (workspace.root / (note := json.loads(path.read_bytes())["note"])).is_file():
                return str(note)
    return None


def _summary(study_id: str, folder: Path | None, members: Sequence[Row]) -> dict[str, Any]:
    created_at = min((row.created_at for row in members), default=None)
    if folder and not created_at:
        created_at = datetime.fromtimestamp(folder.stat().st_mtime, UTC)
    return {
        "id": study_id,
        "kind": (kind := kind_of(study_id, folder)),
        "name": name_of(members, kind) or study_id,
        "count": len(members),
        "states": dict(Counter(row.state for row in members)),
        "created_at": created_at and created_at.isoformat(),
    }


def studies(workspace: Workspace, rows: Rows) -> list[dict[str, Any]]:
    """List the studies, newest first."""
    folders, members = study_folders(workspace), defaultdict[str, list[Row]](list)
    for row in rows.newest_first():
        if row.study:
            members[row.study].append(row)
    for record in workspace.comparisons.glob(f"*/{RECORD}"):  # One of two stored runs has no runs of its own.
        members.setdefault(record.parent.name, [])
    found = [_summary(study_id, folders.get(study_id), own) for study_id, own in members.items()]
    return sorted(found, key=lambda study: study["created_at"], reverse=True)


def study(store: RunStore, rows: Rows, study_id: str, lang: str) -> dict[str, Any]:
    """`view` is None for a kind that has none, and for a record that cannot be read, which sets `error`."""
    folder = study_folders(store.workspace).get(study_id)
    members = [row for row in rows.newest_first() if row.study == study_id][::-1]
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
    record, ranking, objective = sweep.record, sweep.ranking, sweep.objective
    findings, unit = {one.point.label: one.finding for one in ranking}, ranking[0].finding.unit if ranking else ""

    def shown(point: Point, run: Run | None) -> dict[str, Any]:
        own, finding = sweep.runs_of(point), findings.get(point.label)
        found = {"label": point.label, "runs": [one.id for one in own], "device": run and run.device.name}
        if finding is None:
            return found | {"value": None, "state": _why_unranked(sweep, objective, point, run)}
        spread = sweep.spread(point, finding)
        return found | {
            "value": converted(finding.value, finding.unit, unit),
            "values": [converted(value, finding.unit, unit) for value in values_of(own, finding)],
            "shown": figure(finding, lang) + ("" if spread is None else f" ± {quantity(spread, finding.unit)}"),
        }

    points = [(point, shown(point, run)) for point, run in sweep.sorted_rows]
    scored = [(point.axes, it["value"]) for point, it in points if it.get("state") not in _NO_ANSWER_YET]
    return {
        "objective": objective and {"key": objective.key, "better": objective.better},
        "ranked": [it for _, it in points if it["value"] is not None],
        "unranked": [it for _, it in points if it["value"] is None],
        "effects": effects(scored, unit, BINS if record.trials else MAX_LEVELS),
        "confirm": sweep.confirm,
        "has_best": sweep.best is not None,
        "seeds": len(record.seeds),
        "ignores_seed": sweep.ignores_seed,
        "points_left": sweep.points_left,
        # A curve that ran away would flatten all the others.
        "groups": [
            {"label": it["label"], "runs": it["runs"], "hidden": bool(ranking) and it.get("state") == "diverged"}
            for _, it in points
        ],
    }


def _why_unranked(sweep: Sweep, objective: Objective | None, point: Point, run: Run | None) -> str:
    """`run` stands for all of the point's runs, and is None until every seed has one."""
    if run is None:
        return "unfinished" if sweep.runs_of(point) else "not_run"
    if run.retracted:
        return "retracted"
    state, lost = sweep.state_of(run), [skip.name for skip in run.skipped if skip.not_finite]
    is_lost = objective is not None and objective.key.removesuffix(BEST) in lost
    if state in ("succeeded", "invalid", "stopped") and (is_lost or divergence(run, []) or sweep.blown_up_at(point)):
        return "diverged"
    return "no_value" if run.has_results and objective else state


def effects(scored: Sequence[tuple[dict[str, Any], float | None]], unit: str, most_levels: int) -> list[dict[str, Any]]:
    """For each setting, the objective at each of its values. The one whose medians lie furthest apart comes first.

    A point with None was tried and gave no value. It is counted, or a setting that mostly diverges would look good.
    """
    found = []
    for name in dict.fromkeys(name for axes, _ in scored for name in axes):
        levels: list[dict[str, Any]] = []
        pairs = [(_position(axes[name]), value) for axes, value in scored if name in axes]
        for label, all_values in _levels(pairs, most_levels).items():
            values = [value for value in all_values if value is not None]
            middle = median(values) if values else None
            level = {"label": label, "values": values, "unranked": len(all_values) - len(values), "median": middle}
            levels.append(level | {"shown": None if middle is None else quantity(middle, unit)})
        medians = [level["median"] for level in levels if level["values"]]
        if medians and len(levels) > 1:
            span = max(medians) - min(medians)
            found.append(
                (span, {"setting": name, "span": quantity(span, unit) if medians[1:] else None, "levels": levels})
            )
    return [effect for _, effect in sorted(found, key=lambda pair: -pair[0])]


def _position(value: Any) -> float | str:
    """A plain script's values are text, even where they read as numbers."""
    with suppress(ValueError):
        if math.isfinite(number := float(as_typed(value))):
            return number
    return as_typed(value)


def _levels(pairs: list[tuple[Any, float | None]], most: int) -> dict[str, list[float | None]]:
    settings = list(dict.fromkeys(setting for setting, _ in pairs))
    is_numeric = all(map(is_number, settings))
    settings.sort(key=None if is_numeric else lambda it: [part.zfill(20) for part in re.split(r"(\d+)", str(it))])
    labels = {setting: str(setting).removesuffix(".0") for setting in settings}
    for part in range(BINS) if is_numeric and len(settings) > most else ():
        own = settings[part * len(settings) // BINS : (part + 1) * len(settings) // BINS]
        labels |= dict.fromkeys(own, " … ".join(dict.fromkeys(f"{end:.6g}" for end in (own[0], own[-1]))))
    levels: dict[str, list[float | None]] = {label: [] for label in labels.values()}
    for setting, value in pairs:
        levels[labels[setting]].append(value)
    return levels


def _comparison(store: RunStore, folder: Path, lang: str) -> dict[str, Any]:
    record = read_stored(folder / RECORD, Comparison)
    return record.model_dump(mode="json", include={"kind", "state", "n", "sides", "warnings", "terms"}) | {
        "findings": [_judged(one, lang) for one in record.findings],
        "groups": [{"label": side.label, "runs": side.runs} for side in record.sides],
    }


def _judged(entry: Judged | None, lang: str) -> dict[str, Any] | None:
    return None if entry is None else entry.model_dump() | {"shown": entry.cells_in(lang)}


def _optimization(store: RunStore, folder: Path, lang: str) -> dict[str, Any]:
    record = read_stored(folder / OPTIMIZATION, Optimization)
    baseline, runs = record.baseline, record.runs

    def runs_in(part: object, *ends: str) -> list[str]:
        return [run_id for key, run_id in runs.items() if key.startswith(f"{part}/") and key.endswith(ends or "")]

    def trial(one: Idea) -> dict[str, Any]:
        # The figure of a change that cheated or crashed counts for nothing.
        measured = one.measured if one.verdict not in ("rejected", "failed") else None
        return one.model_dump(include={"number", "idea", "files", "diff", "verdict", "reason", "reason_zh"}) | {
            "measured": _judged(measured, lang),
            "runs": runs_in(one.number),  # The trial's own list is filled only when it ends.
            "cost": None if one.cost is None else money(one.cost),
        }

    last = [runs_in(f"last/{record.best}", f"/{side}") for side in (0, 1)]
    original, best = last if all(last) else (runs_in("baseline"), runs_in(record.best, "/1"))
    tried = runs_in(record.open_trial.number, "/screen", "/1") if record.open_trial else []
    groups = {"original": original, "best": best, "open": tried}
    as_stored = {"state", "goal", "budget", "stopped_by", "warnings", "elapsed_s"}
    return record.model_dump(mode="json", include=as_stored) | {
        "baseline": baseline and {"shown": quantity(baseline.value, record.goal.unit), "noise_pct": baseline.noise_pct},
        "trials": list(map(trial, record.trials)),
        "gain": _judged(record.gain, lang),
        "patch": record.patch,
        "apply": record.patch and apply_command(record),
        "cost": None if record.cost is None else money(record.cost),
        "tokens": sum(record.tokens.values()),
        "groups": [{"label": name, "runs": ids} for name, ids in groups.items()],
    }


# By the name of the folder under notebook/. The dashboard's `pages/study.js` has the same keys. A view's
# `groups` choose the curves that are overlaid, and which of them share a colour.
VIEWS: dict[str, Callable[[RunStore, Path, str], dict[str, Any]]] = {
    "sweeps": _sweep,
    "comparisons": _comparison,
    "optimizations": _optimization,
}
