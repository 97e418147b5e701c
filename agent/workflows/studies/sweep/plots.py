"""The plots that only a sweep has: its points' curves on one axis, and the course of a search."""

from itertools import accumulate
from statistics import median
from typing import Any

from agent.core.figures import figure, png
from agent.core.store import RunStore
from agent.notes.plots import COLOURS, OFF_SCALE, WIDTH_IN, is_number, style_axes
from agent.results.curves import Curve, load_curves
from agent.results.keys import BEST
from agent.workflows.studies.axes import set_log_scale
from agent.workflows.studies.sweep.results import Sweep
from gpuexp.signature import as_typed

MAX_CURVES, NAMED_CURVES, MAX_PANELS = 100, 4, 5
_GREY = "#b5b5b5"


def curves_of(sweep: Sweep, store: RunStore) -> dict[str, Curve]:
    """By label, best first: the series that ranks the points, or else the first that they have."""
    wanted = sweep.objective.key.removesuffix(BEST) if sweep.objective else None
    found: dict[str, Curve] = {}
    for point, run in sweep.sorted_rows[:MAX_CURVES]:
        curves = [one for one in load_curves(store.folder(run.id)) if len(one.points) > 1] if run and run.ended else []
        if curves and not found and wanted not in [one.key for one in curves]:
            wanted = curves[0].key
        if run and not run.retracted and (curve := next((one for one in curves if one.key == wanted), None)):
            found[point.label] = curve
    return found if len(found) > 1 else {}


def _scale_y(axes: Any, values: list[float]) -> None:
    """A point that ran away must not flatten the rest."""
    low, usual = min(values), median(map(abs, values))
    shown = [value for value in values if abs(value) <= OFF_SCALE * usual] or values
    is_wide = 0 < 10 * low < max(shown)
    if len(shown) < len(values) and min(shown) < max(shown):
        room = 0.08 * (max(shown) - min(shown))
        axes.set_ylim((low / 1.3, max(shown) * 1.3) if is_wide else (min(shown) - room, max(shown) + room))
    if is_wide:
        set_log_scale(axes, "y")


def draw_curves(curves: dict[str, Curve], ranked: int) -> bytes:
    """The first `ranked` have a place in the ranking, and only the best of those get a colour."""
    with figure(WIDTH_IN, 3.9) as drawn:
        drawn.set_layout_engine("constrained")
        axes, values = drawn.subplots(), list[float]()
        for number, (label, curve) in enumerate(curves.items()):
            xs, ys = zip(*((x, max(min(y, 1e100), -1e100)) for x, y in curve.points), strict=True)
            values += ys
            if number < min(ranked or NAMED_CURVES, NAMED_CURVES):
                axes.plot(xs, ys, label=label[:45], color=COLOURS[number], linewidth=1.6, zorder=10 - number)
            else:
                axes.plot(xs, ys, color=_GREY, linewidth=0.8)
        _scale_y(axes, values)
        axes.set(xlabel=curve.x[:40], ylabel=curve.key[:40])
        axes.locator_params(axis="x", integer=True)
        style_axes(axes)
        drawn.legend(loc="outside upper center", ncols=2, frameon=False, fontsize=9)
        return png(drawn)


def draw_search(sweep: Sweep) -> bytes:
    """The objective by trial, with the best so far, and then against each setting."""
    best, order = sweep.ranking[0], {point.label: number for number, point in enumerate(sweep.record.points, 1)}
    ranked = sorted(sweep.ranking, key=lambda one: order[one.point.label])
    numbers, values = [order[one.point.label] for one in ranked], [float(one.finding.value) for one in ranked]
    names = list(best.point.settings)[:MAX_PANELS]
    with figure(WIDTH_IN, 5.2) as drawn:
        drawn.set_layout_engine("constrained")
        top, bottom = drawn.subfigures(2, squeeze=False)[:, 0]
        course, panels = top.subplots(), bottom.subplots(1, len(names), sharey=True, squeeze=False)[0]
        choose = max if sweep.objective and sweep.objective.better == "higher" else min
        course.plot(numbers, values, "o", color=_GREY, markersize=4)
        bests = list(accumulate(values, choose))
        course.step([*numbers, len(order)], [*bests, bests[-1]], where="post", color=COLOURS[0], label="best so far")
        course.set(xlabel="trial", ylabel=best.finding.key[:40])
        course.locator_params(axis="x", integer=True)
        # Points that were stopped, failed or diverged have no value, so they go along the top edge.
        others = [point for point, run in sweep.sorted_rows[len(ranked) :] if run and run.ended]
        _mark_top(course, [order[point.label] for point in others], "stopped, failed or diverged")
        for axes, name in zip(panels, names, strict=True):
            xs = _positions([point.settings[name] for point in (*(one.point for one in ranked), *others)])
            axes.plot(xs[: len(ranked)], values, "o", color=_GREY, markersize=4)
            axes.plot(xs[ranked.index(best)], best.finding.value, "o", color=COLOURS[0])
            _mark_top(axes, xs[len(ranked) :], "")
            if all(map(is_number, xs)) and 0 < 20 * min(xs) <= max(xs):
                set_log_scale(axes, "x")
            axes.set(xlabel=name[:30])
        top.legend(loc="outside upper center", ncols=2, frameon=False, fontsize=9)
        panels[0].set(ylabel=best.finding.key[:40])
        for axes in (course, *panels):
            _scale_y(axes, values)
            style_axes(axes)
        return png(drawn)


def _mark_top(axes: Any, xs: list[Any], label: str) -> None:
    if xs:
        edge = {"transform": axes.get_xaxis_transform(), "clip_on": False}
        axes.plot(xs, [1] * len(xs), "x", color=COLOURS[1], markersize=5, label=label, **edge)


def _positions(values: list[Any]) -> list[Any]:
    try:
        return [float(as_typed(value)) for value in values]
    except ValueError:
        return [as_typed(value)[:15] for value in values]
