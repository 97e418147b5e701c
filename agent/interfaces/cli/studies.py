"""Commands that make many runs: `sweep`, `compare`, `verify`, and `run` with `--all`, `--group` or `--repeat`."""

from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import click

from agent.core.errors import LabError
from agent.core.messages import in_lang, marked
from agent.core.run import Agreement, Finding, State, money
from agent.core.text import counted
from agent.interfaces.cli.options import given, host_option, pairs, run_id_argument, spec_options
from agent.interfaces.cli.output import MAX_SHOWN, caution, labelled, next_step, say, say_omitted, table
from agent.interfaces.cli.runs import cost_of, show_summary
from agent.interfaces.cli.session import Session, command
from agent.notes.render import both_figures, figure
from agent.workflows.studies.batch import Batch
from agent.workflows.studies.compare.record import Comparison
from agent.workflows.studies.study import RESUME_HINT, StudyStopped
from agent.workflows.studies.sweep.grid import Point
from agent.workflows.studies.sweep.note import columns
from agent.workflows.studies.sweep.ranking import finding_of
from agent.workflows.studies.sweep.results import Sweep
from gpuexp.signature import as_typed
from gpuexp.units import quantity

T = TypeVar("T")
_STILL_RUNNING = "{} queued or running. To wait for the results, type the same command without --detach or --fresh."


async def follow(
    session: Session, kind: str, study: Awaitable[T], show: Callable[[Session, T], None], fresh: bool = False
) -> T:
    """Run a study and print its result. If it stops early, print what it has so far, and say how to resume."""
    hint = "Type the same command without --fresh to resume." if fresh else RESUME_HINT
    session.resume_hint = f"{hint} Started points keep running; --cancel stops them." if kind == "sweep" else hint
    try:
        result = await study
    except LabError as error:
        if error.resume_hint:
            error.resume_hint = f"The {kind} is not finished. {hint}"
        if isinstance(error, StudyStopped) and error.result.runs and not session.json:
            show(session, error.result)
        raise
    session.show(result, lambda: show(session, result))
    return result


def _show_cost_and_note(session: Session, result: Sweep | Comparison) -> None:
    if result.cost is not None:
        labelled("Cost", money(result.cost))
    if result.note:
        labelled("Note", session.path(result.note))


async def run_batch(session: Session, options: dict[str, Any], detach: bool) -> int:
    study = session.service.run_group(**options, detach=detach, progress=session.progress)
    batch = await follow(session, "batch", study, _show_batch, "fresh" in options)
    return int(bool(batch.failed))


def _show_batch(session: Session, batch: Batch) -> None:
    show_summary(session, [(name, batch.runs.get(name)) for name in batch.experiments])
    for name, error in batch.errors.items():
        say(f"{name}: {error}", fg="red")
    good = [run for run in batch.runs.values() if run.state is State.SUCCEEDED]
    devices = ", ".join(sorted({run.device.name for run in good})) or batch.host
    earlier = f", {len(batch.earlier)} of them earlier" if batch.earlier else ""
    if batch.errors or any(run.ended for run in batch.runs.values()):
        say(f"\n{len(good)} of {len(batch.experiments)} succeeded on {devices}{earlier}.")
    if running := sum(not run.ended for run in batch.runs.values()):
        say(_STILL_RUNNING.format(running))
    elif batch.failed:
        say("To retry the others, type the same command. To start over, add --fresh.")


def _axes(context: click.Context, option: click.Parameter, typed: tuple[str, ...]) -> dict[str, str]:
    """Parse a sweep's --set. Unlike in `run`, a name that is repeated gains values."""
    axes: dict[str, str] = {}
    for pair in typed:
        for name, values in pairs(context, option, (pair,)).items():
            axes[name] = f"{axes[name]},{values}" if name in axes else values
    return axes


@command
@click.argument("experiment", metavar="[NAME|FILE]", required=False)
@click.argument("arguments", metavar="[-- ARGS]", nargs=-1)
@click.option(
    "--set", "parameters", metavar="K=V1,V2", multiple=True, callback=_axes, help="Values, or a range to search."
)
@click.option("--host", metavar="H1,H2", help="Run each point on whichever of these hosts is free.")
@click.option("--each-host", is_flag=True, help="Run every point on every host instead.")
@click.option("--gpus", metavar="1,2,4", help="Numbers of GPUs to try, to see how well it scales.")
@click.option("--best", metavar="KEY[:min|max]", help="The finding by which to rank the points.")
@click.option("--trials", metavar="N", type=int, help="Search this many points instead of running them all.")
@click.option("--sampler", type=click.Choice(["tpe", "random"]), help="Optuna's sampler for a search. Default: tpe.")
@click.option("--seeds", metavar="N", type=int, help="Run each point with N seeds, and rank by the mean.")
@click.option("--stop-early", is_flag=True, help="Stop a point whose series is behind most finished ones.")
@click.option("--at-once", metavar="N", type=int, help="Slurm: the most jobs at a time. Default: 64; 4 in a search.")
@click.option("--fresh", is_flag=True, help="Also rerun the points that have already succeeded.")
@click.option("--cancel", is_flag=True, help="Stop this sweep's queued and running points.")
@click.option("--dry-run", is_flag=True, help="Only list the points, without connecting.")
@click.option("--detach", is_flag=True, help="Queue the points and return. Repeat without it to collect them.")
@spec_options(without="parameters gpus resume profile")
async def sweep_command(session: Session, **typed: Any) -> int:
    """Run every combination of some settings, or search among them, and write one note with the best point.

    Repeat the command to resume a sweep. A plain script gets --set lr=0.1 as --lr 0.1, or in place of {lr} in its
    arguments, --env or --command. A search also takes the ranges float(A,B), log(A,B), int(A,B) and logint(A,B).

    \b
      sweep train.py --set lr=1e-4,3e-4 --set batch=16,32 --best val_loss:min
      sweep train.py --set 'lr=log(1e-5,1e-1)' --set 'layers=int(2,12)' --trials 40
    """
    if list(typed["arguments"]) != session.after_dashes:  # Most often `--set lr=1, 2`.
        raise click.UsageError("Write values with no spaces between them, and a script's arguments after two dashes.")
    study = session.service.sweep(**given(typed), progress=session.progress)
    show = _show_sweep_plan if typed["dry_run"] else _show_sweep
    sweep = await follow(session, "sweep", study, show, typed["fresh"])
    is_answered = typed["trials"] and sweep.best and not sweep.points_left  # A search expects some points to fail.
    return int(bool(sweep.failed) and not (typed["dry_run"] or typed["cancel"] or is_answered))


def _with_spread(sweep: Sweep, point: Point, finding: Finding) -> str:
    spread = sweep.spread(point, finding)
    return figure(finding) + ("" if spread is None else f" ± {quantity(spread, finding.unit)}")


def _show_points(sweep: Sweep) -> None:
    keys, rows = [finding.key for finding in columns(sweep)[:3]], []
    for point, run in sweep.sorted_rows:
        findings = [finding_of(run, key) if run and run.has_results else None for key in keys]
        values = [*map(as_typed, point.axes.values()), *(one and _with_spread(sweep, point, one) for one in findings)]
        where = [sweep.state_of(run), run.device.name, run.id[-8:]] if run else ["not run", None, None]
        rows.append([*values, *where, cost_of(run)])
    say()
    table([*sweep.record.points[0].axes, *keys, "state", "device", "run", "cost"], rows)
    say()


def _show_sweep_plan(session: Session, sweep: Sweep) -> None:
    _show_points(sweep)
    record = sweep.record
    total, each = max(len(record.points), record.trials or 0), f", {len(record.seeds)} runs each" * bool(record.seeds)
    left = total - sum(bool(run and (record.has_answer(run) or not run.ended)) for _, run in sweep.rows)
    say(f"This would start {left} of {counted(total, 'point')}{each} on {', '.join(record.hosts)}.")
    for host, price in sweep.prices.items():
        labelled("Cost", f"{price:g} an hour on {host}")
    say("To see what one point sends, and whether it fits, use `run --dry-run`.")


def _show_sweep(session: Session, sweep: Sweep) -> None:
    _show_points(sweep)
    for label, error in sweep.errors.items():
        say(f"{label}: {error}", fg="red")
    before = sum(set(sweep.record.keys(point)) <= set(sweep.earlier) for point in sweep.record.points)
    earlier = f", {before} of them earlier" if before else ""
    if stopped := sum(map(sweep.record.was_stopped, sweep.runs.values())):
        earlier += f", and {stopped} stopped early"
    if sweep.errors or any(run.ended for run in sweep.runs.values()):
        say(f"{len(sweep.done)} of {counted(len(sweep.rows), 'point')} succeeded{earlier}.")
    for gap in sweep.gaps[:10]:
        what = "is NaN or infinite" if gap.not_finite else "diverged" if gap.ran_away else "was not reported"
        caution(f"At {gap.point.label}, {gap.key} {what}.")
    if sweep.ignores_seed:
        caution("Every seed gave the same value. Read GPU_EXPERIMENT_SEED, or put {seed} in the script's arguments.")
    _show_best(sweep)
    for curve in sweep.scaling:
        shares = (marked(f"{s.efficiency:.0%} at {s.run.total_gpus}", s.host_bound) for s in curve.steps[1:])
        knee = f"; adding GPUs stops paying off at {curve.knee}" if curve.knee else ""
        name = f"{curve.series} {curve.steps[0].finding.key}".strip()
        labelled("Scaling", f"{name}: efficiency by number of GPUs is {', '.join(shares)}{knee}")
    _show_cost_and_note(session, sweep)
    if running := sum(not run.ended for run in sweep.runs.values()):
        say(_STILL_RUNNING.format(running))
    elif sweep.record.trials and sweep.failed and not sweep.done:
        next_step("The search has stopped, since no point succeeds. To see why: gpu-experiment logs last")
    elif sweep.failed and not sweep.points_left and not sweep.is_complete:
        say("The same command, without --cancel or --fresh, tries again the points that did not succeed.")
    elif not sweep.is_complete:
        say("To run the others, type the same command without --cancel or --fresh.")
    elif before == len(sweep.rows):
        say("Every point had already succeeded. To run them again, add --fresh.")


def _show_best(sweep: Sweep) -> None:
    best, by = sweep.best, sweep.objective
    if best and by:
        extreme = "highest" if by.better == "higher" else "lowest"
        text = f"{best.point.label}, with the {extreme} {by.key}: {_with_spread(sweep, best.point, best.finding)}"
        labelled("Best", text, fg="green", bold=True)
        if len(sweep.best_by_device) > 1:
            caution("The points ran on different devices. The note has the best point on each.")
        evidence = f"had {len(sweep.record.seeds)} seeds" if sweep.record.seeds else "ran only once"
        say(f"Each point {evidence}, so this may be noise. To check: {sweep.confirm or 'add --fresh'}")
    elif by and len(sweep.ranking) > 1:
        say(f"No point is best: all have the same {by.key}.")
    elif sweep.done and not by:
        say("To rank the points, name a finding with --best KEY:max or --best KEY:min.")


def _pairs_option(flag: str, name: str, text: str, metavar: str = "K=V") -> Callable[[Any], Any]:
    return click.option(flag, name, metavar=metavar, multiple=True, callback=pairs, help=text)


@command
@click.argument("words", metavar="A [B] [-- ARGS]", nargs=-1)
@click.option("--commands", is_flag=True, help="Read A and B as bash commands.")
@click.option("--finding", "findings", metavar="KEY", multiple=True, help="Compare only these; globs work.")
@click.option("--margin", metavar="PERCENT|KEY=SIZE", multiple=True, help="Ignore smaller differences. Default: 2%.")
@_pairs_option("--better", "better", "Say which way is better for a finding.", "KEY=higher|lower")
@click.option("--fresh", is_flag=True, help="Start over instead of resuming an interrupted comparison.")
@host_option
@click.option("--host-a", metavar="NAME", help="Where to run A.")
@click.option("--host-b", metavar="NAME", help="Where to run B.")
@_pairs_option("--set-a", "parameters_a", "Set a parameter of A only.")
@_pairs_option("--set-b", "parameters_b", "Set a parameter of B only.")
@_pairs_option("--env-a", "env_a", "Set an environment variable for A only.")
@_pairs_option("--env-b", "env_b", "Set an environment variable for B only.")
@spec_options(
    without="command resume name why keep profile stall_minutes",
    seed="The first pair's seed; each later pair adds 1. It replaces {seed} in the arguments.",
    timeout_s="The time limit of each run.",
)
async def compare_command(session: Session, words: tuple[str, ...], margin: tuple[str, ...], **typed: Any) -> int:
    """Test whether B is really better or worse than A. Exit with 1 if B is worse, or its checksum differs.

    A and B run in turn, 6 times each, or 18 if the answer is still unclear. Two stored runs are not rerun, so they
    give a ratio but no verdict.

    \b
      compare old.py new.py
      compare 'train.py --batch 32' 'train.py --batch 64'
      compare 'NAME n=1' 'NAME n=2'
      compare NAME --set-a n=1 --set-b n=2
      compare 3fa19c07 last
    """
    sides = words[: len(words) - len(session.after_dashes)]
    if len(sides) not in (1, 2):
        raise click.UsageError("Name A and B. Quote each with its own settings: compare 'NAME n=1' 'NAME n=2'.")
    margins = {key: value for key, _, value in (word.rpartition("=") for word in margin)}
    margin_pct = margins.pop("").removesuffix("%") if "" in margins else None
    options = given(typed | {"arguments": session.after_dashes, "margin_pct": margin_pct, "margins": margins})
    study = session.service.compare(*sides, **options, progress=session.progress)
    return await follow_comparison(session, study, typed["fresh"])


async def follow_comparison(session: Session, study: Awaitable[Comparison], fresh: bool = False) -> int:
    """Return the exit status, which is 1 if the comparison failed or B is worse."""
    found = await follow(session, "comparison", study, _show_comparison, fresh)
    return int(found.state is not State.SUCCEEDED or any(entry.regressed for entry in found.findings))


async def run_repeatedly(session: Session, options: dict[str, Any]) -> int:
    """Run `run --repeat`, for which a slower variant is an answer and not a failure."""
    study = session.service.repeat(**options, progress=session.progress)
    found = await follow(session, "comparison", study, _show_comparison, "fresh" in options)
    return int(found.state is not State.SUCCEEDED)


def _show_comparison(session: Session, found: Comparison) -> None:
    paired = found.kind != "repeat"
    say()
    for prefix, side in zip(("A: ", "B: ") if paired else ("",), found.sides, strict=False):
        say(f"{prefix}{side.label} on {side.device.name}", bold=True)
    if found.n > 1:
        margin = f"Results within {found.terms['margin_pct']:g}% of each other count as the same."
        say(f"{'Each' if paired else 'It'} ran {found.n} times. {margin}")
    rows = []
    for entry in found.findings[:MAX_SHOWN]:
        a, b, ratio, interval = entry.cells_in(found.lang)
        reason = in_lang(found.lang, entry.reason, entry.reason_zh)
        rows.append([entry.key, a if paired else None, b if paired else None, ratio, interval, entry.verdict, reason])
    say()
    table(("finding", "A", "B", "B vs A" if paired else "ratio", "interval", "verdict", ""), rows)
    say_omitted(found.findings)
    say()
    if found.differences:
        rows = [[d.what, *(None if v is None else as_typed(v)[:60] for v in (d.a, d.b))] for d in found.differences]
        table(("what differs", "A", "B"), rows)
        say()
    _show_comparison_advice(found)
    _show_cost_and_note(session, found)


def _show_comparison_advice(found: Comparison) -> None:
    for warning in found.warnings:
        caution(in_lang(found.lang, warning.text, warning.text_zh))
    if changed := [entry.key for entry in found.findings if entry.verdict == "changed"]:
        caution(f"A and B give different results for {', '.join(changed[:MAX_SHOWN])}.")
    if any(entry.is_other_checksum for entry in found.findings):
        next_step("If rounding explains the difference, allow for it with --margin KEY=SIZE.")
    if any("compare.one_seed_only" in entry.reason_codes for entry in found.findings):
        next_step("To vary the seed, put {seed} in the script's arguments, or have it read GPU_EXPERIMENT_SEED.")
    if found.kind != "repeat" and any(f.change in ("higher", "lower") and not f.better for f in found.findings):
        next_step("To get a verdict, say which way is better: --better KEY=higher or --better KEY=lower.")


@command
@run_id_argument
@click.option("--host", metavar="NAME", help="Where to run. Default: where it first ran.")
@click.option("--tolerance", "tolerance_pct", metavar="PCT", type=float, help="How far timings may move. Default: 25.")
@click.option("--varies", metavar="KEY", multiple=True, help="Give these findings the tolerance too; globs work.")
@spec_options(only="allow_busy", allow_busy="Start even on a busy GPU. A timing that differs is then `unclear`.")
async def verify_command(session: Session, run_id: str, **options: Any) -> int:
    """Repeat a run with its stored code and settings. Exit with 1 if a finding does not reproduce."""
    study = session.service.verify(run_id, **options, progress=session.progress)
    done = await follow(session, "verification", study, _show_verification)
    return int(done["verdict"] == "differs" or done["state"] != State.SUCCEEDED)


def _show_verification(session: Session, done: dict[str, Any]) -> None:
    words = {"reproduced": "reproduced", "differs": "not reproduced", "unclear": "unclear"}
    colour = {"reproduced": "green", "differs": "red"}.get(done["verdict"], "yellow")
    findings = sorted((Agreement(**one) for one in done["findings"]), key=lambda one: one.verdict == "reproduced")
    say(f"\n{done['experiment']} on {done['device']['name']}: {words[done['verdict']]}\n", fg=colour, bold=True)
    rows = [[one.key, *both_figures(one), f"{words[one.verdict]}: {one.reason}"] for one in findings[:MAX_SHOWN]]
    table(("finding", "original", "rerun", "verdict"), rows)
    say_omitted(findings)
    say()
    for difference in done["differences"]:
        caution(difference["text"])
    if done["state"] != State.SUCCEEDED:
        next_step(f"To see why the rerun did not succeed: gpu-experiment logs {done['reruns'][-1]}")
    elif done["verdict"] == "differs":
        next_step(f"To retract the original findings: gpu-experiment forget {done['id']}")
        if any(one.verdict == "differs" and not one.tolerance and one.rerun is not None for one in findings):
            next_step("If a finding is expected to vary from run to run, name it with --varies KEY.")
    labelled("Note", session.path(done["note"]))
