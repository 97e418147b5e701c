"""The `sweep` command."""

import os
from typing import TYPE_CHECKING, Any

import click

from agent.interfaces.cli import run as start
from agent.interfaces.cli.session import Session, command, settings

if TYPE_CHECKING:
    from agent.workflows.studies.sweep.record import Sweep

_NOT_FOR_A_SWEEP = ("experiment", "arguments", "resume", "everything", "group", "profile", "repeat", "margin_pct")


def _axes(context: click.Context, option: click.Parameter, pairs: tuple[str, ...]) -> dict[str, str]:
    """Unlike in `run`, a name that is given again gains values."""
    axes: dict[str, str] = {}
    for pair in pairs:
        for name, values in settings(context, option, (pair,)).items():
            axes[name] = f"{axes[name]},{values}" if name in axes else values
    return axes


@command("sweep")
@click.argument("experiment", metavar="[NAME|FILE]", required=False)
@click.argument("arguments", metavar="[-- ARGS]", nargs=-1)
@click.option("--set", "parameters", metavar="K=V1,V2", multiple=True, callback=_axes, help="An axis of the grid.")
@click.option("--host", metavar="H1,H2", help="Each point runs on whichever of these is free.")
@click.option("--each-host", is_flag=True, help="Run every point on every host instead.")
@click.option("--gpus", metavar="1,2,4", help="Counts of GPUs, for the scaling efficiency and its knee.")
@click.option("--best", metavar="KEY[:min|max]", help="The finding that ranks the points.")
@click.option("--fresh", is_flag=True, help="Run finished points again too.")
@click.option("--cancel", is_flag=True, help="End the points that this sweep has queued or running.")
@click.option("--dry-run", is_flag=True, help="Check and list the points, without connecting.")
@click.option("--detach", is_flag=True, help="Queue the points and return; the same command collects them.")
def sweep(session: Session, **typed: Any) -> int:
    """Run a grid of settings, and write one note with its best point.

    The same command goes on from where it stopped. A plain script gets --set lr=0.1 as --lr 0.1, or wherever {lr}
    stands in its arguments, --env or --command.
    """
    from agent.interfaces.cli.output import Terminal
    from agent.workflows.studies.study import RESUME_HINT, StudyStopped

    if list(typed["arguments"]) != session.passed_on:  # Most often `--set lr=1, 2`.
        raise click.UsageError("Write values with no spaces between them, and a script's arguments after two dashes.")
    go_on = RESUME_HINT.replace("command", "command without --fresh") if typed["fresh"] else RESUME_HINT
    session.go_on = f"Points that have started go on; --cancel ends them. {go_on}"
    try:
        found = session.serve(lambda service: service.sweep(**start.given(typed), progress=Terminal(session)))
    except StudyStopped as stop:
        stop.resume_hint = f"The sweep is not finished. {go_on}"
        if not session.json:
            _show(session, stop.result)
        raise
    session.show(found.as_json(), lambda: _show_plan(found) if typed["dry_run"] else _show(session, found))
    return int(bool(found.failed) and not (typed["dry_run"] or typed["cancel"]))


_own = {option.name for option in sweep.params}
sweep.params[-2:-2] = [option for option in start.run.params if option.name not in (*_own, *_NOT_FOR_A_SWEEP)]


def _show_points(found: "Sweep") -> None:
    from agent.interfaces.cli.output import say, table_with_costs
    from agent.notes.figures import figure
    from agent.workflows.studies.sweep.note import columns
    from agent.workflows.studies.sweep.results import finding_of
    from gpuexp.signature import as_typed

    keys, rows = [finding.key for finding in columns(found)[:3]], []
    for point, run in found.rows:
        findings = [finding_of(run, key) if run and run.has_results else None for key in keys]
        where = [run.state, run.device.name, run.id[-8:]] if run else ["not run", None, None]
        rows.append([*map(as_typed, point.axes.values()), *(one and figure(one) for one in findings), *where])
    say("")
    header = [*found.record.points[0].axes, *keys, "state", "device", "run"]
    table_with_costs(header, rows, [run for _, run in found.rows])
    say("")


def _show_plan(found: "Sweep") -> None:
    from agent.interfaces.cli.output import say

    _show_points(found)
    count, going = len(found.rows), sum(not run.ended for run in found.runs.values())
    say(f"Would start {count - len(found.done) - going} of {count} point(s) on {', '.join(found.record.hosts)}.")
    for host, price in found.prices.items():
        say(f"Cost:    {price:g} an hour on {host}")
    say("`run --dry-run` shows what one point sends, and whether it fits.")


def _show(session: Session, found: "Sweep") -> None:
    from agent.core.costs import money
    from agent.core.marks import marked
    from agent.interfaces.cli.output import say
    from agent.notes.figures import figure

    _show_points(found)
    for label, error in found.errors.items():
        say(f"{label}: {error}", fg="red")
    earlier = f", {len(found.earlier)} of them earlier" if found.earlier else ""
    say(f"{len(found.done)} of {len(found.rows)} points succeeded{earlier}.")
    for gap in found.gaps[:10]:
        what = "is NaN or infinite" if gap.not_finite else "was not reported"
        say(f"Caution: At {gap.point.label}, {gap.key} {what}.", fg="yellow")
    if (best := found.best) and (by := found.objective):
        extreme = "highest" if by.better == "higher" else "lowest"
        say(f"Best:    {best.point.label}, with the {extreme} {by.key}: {figure(best.finding)}", fg="green", bold=True)
        if len(found.best_by_device) > 1:
            say("Caution: The points ran on unlike devices; the note has the best on each.", fg="yellow")
        say(f"It is unconfirmed, since each point ran once. To check: {found.confirm or 'add --fresh'}")
    elif found.done and not found.objective:
        say("No finding ranks the points; name one with --best KEY:max or --best KEY:min.")
    for curve in found.scaling:
        shares = ", ".join(marked(f"{s.efficiency:.0%} at {s.run.total_gpus}", s.host_bound) for s in curve.steps[1:])
        knee = f"knee at {curve.knee}" if curve.knee else "no knee yet"
        say(f"Scaling: {curve.series} {curve.steps[0].finding.key}: efficiency {shares}; {knee}".replace(":  ", ": "))
    if found.cost is not None:
        say(f"Cost:    {money(found.cost)}")
    if found.note:
        say(f"Note:    {os.path.relpath(session.workspace.root / found.note)}")
    if any(not run.ended for run in found.runs.values()):
        say("The same command, without --detach or --fresh, follows the others.")
    elif len(found.done) < len(found.rows):
        say("The same command, without --cancel or --fresh, runs the others.")
    elif len(found.earlier) == len(found.rows):
        say("Nothing was left to run; --fresh runs it all again.")


COMMANDS = (sweep,)
