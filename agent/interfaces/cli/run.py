"""`run`, and what its `--dry-run` shows."""

from collections.abc import Iterator
from typing import Any

import click

from agent.core.costs import money
from agent.interfaces.cli.options import detach_option, given, host_option, spec_options
from agent.interfaces.cli.output import caution, counted, labelled, say, table
from agent.interfaces.cli.runs import report_run
from agent.interfaces.cli.session import Session, command
from gpuexp.signature import as_typed
from gpuexp.units import quantity

MAX_FILES_SHOWN = 12
_FITS = {"fits": "Fits", "tight": "May not fit", "too_large": "Too large", "unknown": "Unknown"}
_DRY_RUN = "This was a dry run: nothing was sent or started."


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
    if typed["profile"] not in (None, "torch", "values", "nsys", "ncu") and not typed["command"]:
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
