"""The `run` command: one experiment or program, or a batch of experiments."""

from typing import TYPE_CHECKING, Any

import click

from agent.interfaces.cli.session import Session, command, settings

if TYPE_CHECKING:
    from agent.workflows.studies.batch import Batch


def given(typed: dict[str, Any]) -> dict[str, Any]:
    """The options that were typed, as the service takes them."""
    typed = typed | {"modules": [name for word in typed["modules"] for name in word.split(",")]}
    return {key: value for key, value in typed.items() if value is not False and value not in (None, (), [], {})}


@command("run")
@click.argument("experiment", metavar="[NAME|FILE]", required=False)
@click.argument("arguments", metavar="[-- ARGS]", nargs=-1)
@click.option("--command", metavar="CMD", help="A bash command, run in a copy of the current folder.")
@click.option("--resume", metavar="ID", help="Start with an ended run's files, and its options.")
@click.option("--all", "everything", is_flag=True, help="The whole catalog; type it again to go on.")
@click.option("--group", metavar="NAME", help="One group of the catalog, or a folder in experiments/.")
@click.option("--fresh", is_flag=True, help="With --all, --group or --repeat: start over.")
@click.option("--host", metavar="NAME", help="Default: the one chosen with `host use`, else local.")
@click.option("--set", "parameters", metavar="K=V", multiple=True, callback=settings, help="Set a parameter.")
@click.option("--size", type=click.Choice(["quick", "full"]), help="Default: full on a GPU, quick on a CPU.")
@click.option("--timeout", "timeout_s", metavar="SECONDS", type=float, help="Time limit, not counting the queue.")
@click.option(
    "--stall", "stall_minutes", metavar="MINUTES", type=float, help="End it after this long with no output or GPU use."
)
@click.option("--root", metavar="DIR", help="The folder to send and start in. Default: the script's.")
@click.option(
    "--data", metavar="DIR[:PATH]", multiple=True, help="Keep a folder on the host, and link it into the run."
)
@click.option("--env", metavar="K=V", multiple=True, callback=settings, help="Set a variable.")
@click.option("--setup", metavar="BASH", help="Run this first, after the profile's set-up.")
@click.option(
    "--metric",
    "metrics",
    metavar="NAME=REGEX",
    multiple=True,
    callback=settings,
    help="Read a number and its curve from the log.",
)
@click.option("--keep", metavar="KEY", multiple=True, help="Choose a finding for MEMORY.md; globs work.")
@click.option("--name", help="Give this variant a note and a line of its own.")
@click.option("--why", metavar="TEXT", help="Record what the run is for.")
@click.option(
    "--profile", metavar="[torch|values|nsys|ncu]", is_flag=False, flag_value="torch", help="Find out why it is slow."
)
@click.option("--lang", type=click.Choice(["en", "zh"]), help="The note's language.")
@click.option("--seed", type=int, help="An experiment's seed; a script's GPU_EXPERIMENT_SEED.")
@click.option("--allow-busy", is_flag=True, help="Start at once on a GPU in use; timings are disturbed.")
@click.option("--allow-crashes", is_flag=True, help="Succeed even if a child process crashes or a loss is NaN.")
@click.option("--gpus", metavar="N", type=int, help="GPUs on each node, all for one process. Default: 1.")
@click.option("--torchrun", is_flag=True, help="Start one process for each GPU, as torchrun does.")
@click.option("--nodes", metavar="N", type=int, help="Slurm: nodes; needs --torchrun.")
@click.option("--gpu-type", metavar="TYPE", help="Slurm: such as h100.")
@click.option("--cpus", metavar="N", type=int, help="Slurm: CPUs on each node. Default: 8 a GPU.")
@click.option("--memory", metavar="SIZE", help="Slurm: memory on each node, such as 32G.")
@click.option("--time", metavar="H:MM:SS", help="Slurm: the job's time limit.")
@click.option(
    "--module", "--modules", "modules", metavar="NAME", multiple=True, help="Slurm: instead of the profile's."
)
@click.option("--repeat", is_flag=True, help="Judge its races over 6 fresh processes, or 18 if need be.")
@click.option("--margin", "margin_pct", metavar="PERCENT", type=float, help="With --repeat. Default: 2.")
@click.option("--dry-run", is_flag=True, help="Show what would be sent and run, whether it fits, and its cost.")
@click.option("--detach", is_flag=True, help="Return once started; `wait` picks it up.")
def run(session: Session, dry_run: bool, detach: bool, everything: bool, **typed: Any) -> int:
    """Run an experiment or your own program, and write its note."""
    from agent.interfaces.cli.compare import repeat
    from agent.interfaces.cli.output import Terminal
    from agent.interfaces.cli.plan import show_plan
    from agent.interfaces.cli.runs import report

    if typed["profile"] not in (None, "torch", "values", "nsys", "ncu") and not typed["command"]:
        rest = [word for word in (typed["experiment"], *typed["arguments"]) if word is not None]
        if rest == (session.passed_on or []):  # `run --profile train.py`
            typed |= {"profile": "torch", "experiment": typed["profile"], "arguments": session.passed_on or []}
    if typed["resume"] and [typed["experiment"], *typed["arguments"]] == session.passed_on:
        typed |= {"experiment": None, "arguments": session.passed_on}
    options = given(typed)
    options["progress"] = Terminal(session)
    if options.pop("repeat", False):
        if dry_run or detach or everything or options.keys() & {"group", "arguments"} or "experiment" not in options:
            raise click.UsageError("--repeat takes one experiment: no count, --all, --group, --detach or --dry-run.")
        return repeat(session, options)
    if "margin_pct" in options:
        raise click.UsageError("--margin goes with --repeat.")
    if everything or "group" in options:
        if "experiment" in options or (everything and "group" in options):
            raise click.UsageError("--all and --group each go alone: with no name and no arguments.")
        return _plan_batch(session, options) if dry_run else _run_batch(session, {**options, "detach": detach})
    if "fresh" in options:
        raise click.UsageError("--fresh goes with --all, --group or --repeat.")
    if not options.keys() & {"experiment", "command", "resume"}:
        raise click.UsageError("Name an experiment or a file to run, or give --command, --resume, --all or --group.")
    if not dry_run:
        return report(session, session.serve(lambda service: service.run(**options, detach=detach)))
    plan = session.serve(lambda service: service.plan(**options))
    session.show(plan, lambda: show_plan(plan))
    return 0


def _plan_batch(session: Session, options: dict[str, Any]) -> int:
    from agent.interfaces.cli.plan import show_plans

    options = {key: value for key, value in options.items() if key not in ("progress", "fresh")}
    found = session.serve(lambda service: service.plan_group(**options))
    session.show(found, lambda: show_plans(found))
    return 0


def _run_batch(session: Session, options: dict[str, Any]) -> int:
    from agent.workflows.studies.study import RESUME_HINT, StudyStopped

    session.go_on = RESUME_HINT.replace("command", "command without --fresh") if "fresh" in options else RESUME_HINT
    try:
        batch = session.serve(lambda service: service.run_group(**options))
    except StudyStopped as stop:
        stop.resume_hint = f"The batch is not finished. {session.go_on}"
        if stop.result.runs and not session.json:
            _show_batch(session, stop.result)
        raise
    session.show(batch.as_json(), lambda: _show_batch(session, batch))
    return int(bool(batch.failed))


def _show_batch(session: Session, batch: "Batch") -> None:
    from agent.interfaces.cli.output import say, show_summary

    show_summary(session, [(name, batch.runs.get(name)) for name in batch.experiments])
    for name, error in batch.errors.items():
        say(f"{name}: {error}", fg="red")
    good = [run for run in batch.runs.values() if run.state == "succeeded"]
    devices = ", ".join(sorted({run.device.name for run in good})) or batch.host
    earlier = f", {len(batch.earlier)} of them earlier" if batch.earlier else ""
    say(f"\n{len(good)} of {len(batch.experiments)} succeeded on {devices}{earlier}.")
    if any(not run.ended for run in batch.runs.values()):
        say("The same command, without --detach or --fresh, follows the others.")
    elif batch.failed:
        say("The same command tries the others again; with --fresh it starts over.")


COMMANDS = (run,)
