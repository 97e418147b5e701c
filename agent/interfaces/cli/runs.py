"""`run`, the commands for runs that exist, and how a run is shown."""

import sys
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any, get_args

import click

from agent.core.messages import in_lang, legend
from agent.core.replies import NOT_A_FILE
from agent.core.run import Latest, ProfileMode, Run, State, money, total_cost
from agent.core.text import counted, decode, duration
from agent.interfaces.cli.options import detach_option, given, host_option, run_id_argument, spec_options
from agent.interfaces.cli.output import MAX_SHOWN, caution, labelled, next_step, say, say_omitted, table
from agent.interfaces.cli.session import Session, command, print_json
from agent.notes.render import doubt, figure, reached, spread
from agent.results.findings import better_bests, headlines
from agent.results.stored import load_results
from gpuexp.signature import as_typed
from gpuexp.units import digits, quantity

MAX_FILES_SHOWN = 12
_FITS = {"fits": "Fits", "tight": "May not fit", "too_large": "Too large", "unknown": "Unknown"}
_DRY_RUN = "This was a dry run: nothing was sent or started."

JSON_LOG_BYTES = 2**20


@command
@click.argument("experiment", metavar="[NAME|FILE]", required=False)
@click.argument("arguments", metavar="[-- ARGS]", nargs=-1)
@host_option
@click.option("--dry-run", is_flag=True, help="Only show what would be sent and run, whether it fits, and its cost.")
@detach_option
@spec_options()
@click.option("--all", "everything", is_flag=True, help="Run the whole catalog. Repeat the command to resume.")
@click.option("--group", metavar="NAME", help="Run one group of the catalog, or a folder in experiments/.")
@click.option("--repeat", is_flag=True, help="Run an experiment 6 or 18 times, to test if its speed-ups are real.")
@click.option(
    "--margin", "margin_pct", metavar="PCT", type=float, help="With --repeat: ignore smaller gains. Default: 2."
)
@click.option("--fresh", is_flag=True, help="With --all, --group or --repeat: start over instead of resuming.")
async def run_command(
    session: Session, dry_run: bool, detach: bool, everything: bool, repeat: bool, **typed: Any
) -> int:
    """Run an experiment or your own program, and write its note.

    \b
      run gpu_benchmark --host a16
      run train.py --data datasets/mnist -- --epochs 3
      run --command 'make && ./bench'
    """
    options = given(_untangled(typed, session.after_dashes))
    is_batch = everything or "group" in options
    if "margin_pct" in options and not repeat:
        raise click.UsageError("--margin needs --repeat.")
    if repeat and (dry_run or detach or is_batch or "arguments" in options or "experiment" not in options):
        raise click.UsageError("--repeat takes one experiment, and no count, --all, --group, --detach or --dry-run.")
    if is_batch and ("experiment" in options or (everything and "group" in options)):
        raise click.UsageError("Give only one of --all, --group and an experiment's name.")
    if is_batch and dry_run:
        options.pop("fresh", None)
        plans = await session.service.plan_group(**options)
        session.show(plans, lambda: _show_plans(plans))
        return 0
    if is_batch or repeat:
        from agent.interfaces.cli.studies import run_batch, run_repeatedly  # A single run needs none of their imports.

        return await (run_repeatedly(session, options) if repeat else run_batch(session, options, detach))
    if "fresh" in options:
        raise click.UsageError("--fresh needs --all, --group or --repeat.")
    if not options.keys() & {"experiment", "command", "resume"}:
        raise click.UsageError("Name an experiment or a file to run, or give --command, --resume, --all or --group.")
    if not dry_run:
        return report_run(session, await session.service.run(**options, detach=detach, progress=session.progress))
    plan = await session.service.plan(**options, progress=session.progress)
    session.show(plan, lambda: _show_plan(plan))
    return 0


def _untangled(typed: dict[str, Any], after_dashes: list[str]) -> dict[str, Any]:
    """Correct click's reading of `run --profile train.py` and of `run --resume ID -- ARGS`."""
    positional = [word for word in (typed["experiment"], *typed["arguments"]) if word is not None]
    if positional != after_dashes:  # An experiment was named.
        return typed
    if typed["profile"] not in (None, *get_args(ProfileMode)) and not typed["command"]:
        return typed | {"profile": "torch", "experiment": typed["profile"], "arguments": after_dashes}
    return typed | {"experiment": None, "arguments": after_dashes} if typed["resume"] else typed


def _show_plan(plan: dict[str, Any]) -> None:
    """Print a plan. A job script gets standard output to itself, so that it can be saved or piped."""
    for label, text in _plan_lines(plan):
        labelled(label, text, err=bool(plan["script"]))
    say(_DRY_RUN, err=bool(plan["script"]))
    click.echo(plan["script"] or "", nl=False)


def _plan_lines(plan: dict[str, Any]) -> Iterator[tuple[str, str]]:
    yield "Host", f"{plan['host']} ({plan['endpoint']}), in {plan['workdir']}"
    if problem := plan["problem"]:
        yield "Caution", f"The run could not start now. {problem['message']} {problem['hint']}"
    count = plan["gpus"] * plan["nodes"]
    yield "Device", f"{count} x {plan['device']['name']}" if count > 1 else plan["device"]["name"]
    if plan["slurm"] and not plan["script"]:
        yield "Slurm", " ".join(f"{key}={as_typed(value)}" for key, value in plan["slurm"].items() if value)
    settings = "".join(f", {name}={as_typed(value)}" for name, value in plan["parameters"].items())
    yield "Run", f"{plan['experiment']} at {plan['size']} size{settings}" if plan["size"] else plan["program"]
    if plan["environment"] != "host":
        yield "Python", f"an environment for the project's requirements ({plan['environment']})"
    yield "Send", _files_to_send(plan)
    for data in plan["data"]:
        size = _size(data) if data["files"] else "already on the host, so nothing is sent"
        yield "Data", f"{data['name']} at {data['at']}: {size}"
    yield "Memory", f"{_FITS[plan['memory']['verdict']]}. {plan['memory']['reason']}"
    if cost := plan["cost"]:
        estimate = cost["estimate"] and f"about {money(cost['estimate'])} if it takes as long as run {cost['from_run']}"
        most = cost["at_timeout"] and f"{money(cost['at_timeout'])} if it reaches --timeout"
        yield "Cost", "; ".join(filter(None, [f"{plan['price_per_hour']:g} an hour", estimate, most]))


def _size(files: dict[str, Any]) -> str:
    return f"{counted(files['files'], 'file')}, {quantity(files['bytes'], 'bytes')}"


def _files_to_send(plan: dict[str, Any]) -> str:
    own = sorted((file for file in plan["bundle"] if not file["path"].startswith("kit/")), key=lambda f: -f["bytes"])
    lines = [f"{_size(plan)} (files that the host already has are skipped)"]
    for file in own[:MAX_FILES_SHOWN]:
        lines.append(f"{file['path'].removeprefix('source/')} ({quantity(file['bytes'], 'bytes')})")
    if len(own) > MAX_FILES_SHOWN:
        lines.append(counted(len(own) - MAX_FILES_SHOWN, "smaller file"))
    lines.append(f"{counted(plan['files'] - len(own), 'helper file')} of gpu-experiment")
    return "\n           ".join(lines)


def _show_plans(found: dict[str, Any]) -> None:
    plans, rows = found["plans"], []
    for plan in plans:
        peak, cost = plan["memory"]["peak_bytes"], plan["cost"] and plan["cost"]["estimate"]
        row = [plan["experiment"], plan["size"], plan["device"]["name"], _FITS[plan["memory"]["verdict"]].lower()]
        rows.append([*row, peak and quantity(peak, "bytes"), cost and money(cost)])
    table(["experiment", "size", "device", "memory", "peak memory", "cost last time"], rows)
    say()
    for text in dict.fromkeys(f"{p['problem']['message']} {p['problem']['hint']}" for p in plans if p["problem"]):
        caution(text)
    for error in found["errors"]:
        say(f"{error['experiment']}: {error['message']} {error['hint']}", fg="red")
    if plans:
        price = f", at {plans[0]['price_per_hour']:g} an hour" if plans[0]["cost"] else ""
        labelled("Host", f"{plans[0]['host']} ({plans[0]['endpoint']}){price}")
    say(f"{_DRY_RUN} For one experiment's details: gpu-experiment run NAME --dry-run")


@command
@run_id_argument
async def status_command(session: Session, run_id: str) -> None:
    """Show a run's state and findings, or its step, latest values and time left.

    ID is a run's id, its start or its end, or `last`.
    """
    report_run(session, await session.service.status(run_id))


@command
@run_id_argument
@spec_options(only="metrics keep")
async def reread_command(session: Session, run_id: str, metrics: dict[str, str], keep: tuple[str, ...]) -> None:
    """Read a stored run's log and files again, and update its note and MEMORY.md. Nothing is run.

    For a run of a sweep or a comparison, its other runs are read again too.
    """
    report_run(session, await session.service.reread(run_id, metrics, keep=keep))


@command
@click.argument("run_id", metavar="[ID]", required=False)
@click.option("--all", "everything", is_flag=True, help="Wait for every unfinished run, on every host.")
async def wait_command(session: Session, run_id: str | None, everything: bool) -> int:
    """Wait for a run to end, then download its results and write its note."""
    if everything == (run_id is not None):
        raise click.UsageError("Give either a run's ID or --all.")
    if run_id is not None:
        return report_run(session, await session.service.wait(run_id, progress=session.progress))
    found = await session.service.wait_all(progress=session.progress)
    rows = [(f"{run.experiment} ({run.id[-8:]})", run) for run in found]
    session.show(found, lambda: show_summary(session, rows) if rows else say("There are no runs to wait for."))
    if any(run.unreachable for run in found):
        return 3
    return int(any(_has_failed(run) or not run.is_published for run in found))


@command
@run_id_argument
@click.argument("pattern", metavar="[GLOB]", required=False)
async def fetch_command(session: Session, run_id: str, pattern: str | None) -> None:
    """Download a run's files, even while it is running. With GLOB, download those files whatever their size."""
    fetched = await session.service.fetch_files(run_id, pattern)
    if fetched["state"] not in (State.QUEUED, State.RUNNING):
        fetched |= (await session.service.status(fetched["id"])).as_json()
    session.show(fetched, lambda: _show_fetched(session, fetched, pattern))


def _show_fetched(session: Session, fetched: dict[str, Any], pattern: str | None) -> None:
    say(f"{counted(len(fetched['files']), 'file')} in {session.path(fetched['dir'])}/files (run {fetched['state']})")
    for name in fetched["files"][:MAX_SHOWN]:
        say(f"  {name}")
    say_omitted(fetched["files"])
    for name in fetched["changing"]:
        caution(f"{name} changed during the download, so it may be incomplete. Fetch it again.")
    for left in fetched["left"][:MAX_SHOWN]:
        say(f"Not downloaded: {left['path']} ({left['reason']})", fg="yellow")
    if pattern is None and any(left["reason"] != NOT_A_FILE for left in fetched["left"]):
        next_step(f"To download without a size limit: gpu-experiment fetch {fetched['id']} '*'")


@command
@run_id_argument
async def cancel_command(session: Session, run_id: str) -> None:
    """Stop a run and all its processes. Its log and files are kept."""
    report_run(session, await session.service.cancel(run_id))


@command
@run_id_argument
@click.option("-f", "--follow", is_flag=True, help="Keep printing until the run ends.")
async def logs_command(session: Session, run_id: str, follow: bool) -> None:
    """Print a run's output."""
    end, total = bytearray(), 0

    def write(data: bytes) -> None:
        nonlocal total
        total += len(data)
        if session.json:
            end[:] = (end + data)[-JSON_LOG_BYTES:]
        else:
            sys.stdout.buffer.write(data)
            sys.stdout.buffer.flush()

    run = await session.service.copy_log(run_id, write, follow)
    if run.unreachable:
        session.progress.notice(f"The host may have more of this log. {run.unreachable}")
    if session.json:
        text = "\n".join(decode(line) for line in bytes(end).split(b"\n"))
        print_json({"id": run.id, "state": run.state, "log": text, "bytes": total, "truncated": total > len(end)})


def _has_failed(run: Run) -> bool:
    return run.ended and (run.state is not State.SUCCEEDED or run.verdict == "FAIL")


def cost_of(run: Run | None) -> str | None:
    return money(run.cost) if run and run.cost is not None else None


def report_run(session: Session, run: Run) -> int:
    """Print a run, and return the exit status for its state."""
    session.show(run, lambda: show_run(session, run))
    return int(_has_failed(run))


def show_run(session: Session, run: Run) -> None:
    colour = "green" if run.state is State.SUCCEEDED else "red" if run.ended else "yellow"
    reason = f" ({run.reason})" if run.reason else ""
    say(f"\n{run.experiment} on {run.device.name}: {run.state}{reason}", fg=colour, bold=True)
    if run.retracted:
        say("This run was retracted, so do not rely on its findings.", fg="yellow")
    if run.latest:
        _show_latest(run.latest)
    _show_findings(run)
    _show_advice(run)
    if run.verdict:
        say(f"\nVerdict: {run.verdict}", fg={"PASS": "green", "FAIL": "red"}.get(run.verdict, "yellow"), bold=True)
        rows = [
            (check.name, check.status, in_lang(run.lang, check.evidence, check.evidence_zh)) for check in run.checks
        ]
        table(("check", "status", "evidence"), rows)
        for check in run.checks:
            if check.action:
                say(f"{check.name}: {in_lang(run.lang, check.action, check.action_zh)}", fg="yellow")
        say()
    if run.unreachable:
        caution(f"This state may be out of date. {run.unreachable}")
    if run.cost is not None:
        length = duration(run.wall_s or 0)
        labelled("Cost", f"{money(run.cost)} ({length} at {run.price_per_hour:g} an hour)")
    if run.note and (unread := load_results(session.workspace.root / run.dir).unread):
        labelled(
            "Unread", f"{counted(len(unread), 'printed line')} may hold results. The note has a --metric for each."
        )
    if run.note:
        labelled("Note", session.path(run.note))
    say(f"Run:     {run.id}" if run.ended else f"Follow it with: gpu-experiment wait {run.id}")


def _show_latest(latest: Latest) -> None:
    counters = {"step": (latest.step, latest.steps), "epoch": (latest.epoch, latest.epochs)}
    parts = [
        f"{name} {digits(at)}" + (f" of {digits(total)}" if total else "")
        for name, (at, total) in counters.items()
        if at is not None
    ]
    if latest.seconds_left is not None:
        parts.append(f"about {timedelta(seconds=round(min(latest.seconds_left, 1e9)))} left")
    if parts:
        labelled("At", ", ".join(parts))
    if values := [f"{key} {'NaN' if value is None else digits(value)}" for key, value in latest.values.items()]:
        labelled("Latest", ", ".join(values))


def _show_findings(run: Run) -> None:
    if run.state is State.SUCCEEDED:
        for sentence in run.conclusions:
            say(in_lang(run.lang, sentence.text, sentence.text_zh))
    findings, bests = headlines(run.findings, run.keep), better_bests(run.findings)
    if shown := findings[:MAX_SHOWN]:
        say("" if run.state is State.SUCCEEDED else "\nThe run did not succeed, so these values stay out of MEMORY.md:")
        rows = [
            (
                f"{f.key} ({reached(f)})" if f.is_best else f"{f.key} ({f.label})" if f.label else f.key,
                figure(f, run.lang),
                f"{figure(bests[f.key])} {reached(bests[f.key])}" if f.key in bests else None,
                f"{spread(f)} {doubt(f)}".strip() or None,
                f.basis,
            )
            for f in shown
        ]
        table(("finding", "value", "best", "quartiles", "basis"), rows)
        say_omitted(findings)
        say()
    if any(finding.host_bound for finding in shown):
        say(legend(run.lang), fg="yellow")
    if run.gates:
        labelled("Gates", f"{sum(gate.passed for gate in run.gates)} of {len(run.gates)} correctness checks passed")


def _show_advice(run: Run) -> None:
    skipped: dict[str, list[str]] = {}
    for skip in run.skipped[:MAX_SHOWN]:
        skipped.setdefault(in_lang(run.lang, skip.reason, skip.reason_zh), []).append(skip.name)
    for reason, names in skipped.items():
        labelled("Skipped", f"{', '.join(names)} ({reason})")
    for warning in run.warnings:
        caution(in_lang(run.lang, warning.text, warning.text_zh))
    for advice in run.advice:
        if advice.place or advice.gain:
            say("\n" + " · ".join(filter(None, (advice.rule, advice.place, advice.gain))), fg="yellow", bold=True)
        if advice.evidence != run.reason:  # The first line has the reason.
            labelled("Why", in_lang(run.lang, advice.evidence, advice.evidence_zh))
        next_step(in_lang(run.lang, advice.action, advice.action_zh))


def show_summary(session: Session, rows: Sequence[tuple[str, Run | None]]) -> None:
    """Print one line for each of many runs."""

    def cells(run: Run | None) -> list[str | None]:
        if run is None:
            return ["not run", None, None, None]
        first = run.findings[0] if run.findings and run.state is State.SUCCEEDED else None
        return [
            f"{run.state} when last seen" if run.unreachable else run.state,
            None if run.wall_s is None else duration(run.wall_s),
            f"{first.key} {figure(first)} ({first.basis})" if first else run.reason and run.reason[:60],
            run.note and session.path(run.note),
        ]

    say()
    lines = [[name, *cells(run), cost_of(run)] for name, run in rows]
    table(("experiment", "state", "time", "result", "note", "cost"), lines)
    if (cost := total_cost(run for _, run in rows if run)) is not None:
        labelled("Cost", money(cost))
