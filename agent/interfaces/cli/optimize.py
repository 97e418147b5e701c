"""`optimize`."""

from typing import Any

import click

from agent.core.messages import in_lang
from agent.core.run import money
from agent.core.text import counted, duration
from agent.interfaces.cli.options import given, host_option, spec_options
from agent.interfaces.cli.output import caution, labelled, next_step, say, table
from agent.interfaces.cli.session import Session, command
from agent.interfaces.cli.studies import follow
from agent.workflows.studies.optimize.note import apply_command
from agent.workflows.studies.optimize.record import Optimization


@command
@click.argument("experiment", metavar="[NAME|FILE]", required=False)
@click.argument("arguments", metavar="[-- ARGS]", nargs=-1)
@click.option("--edit", metavar="PATH", multiple=True, help="A file, folder or glob that may be changed.")
@click.option("--goal", metavar="KEY[:min|max]", help="The finding to improve: a speed or a quality.")
@click.option("--same", metavar="KEY[=TOLERANCE]", multiple=True, help="A result that must not change; as 0.01 or 1%.")
@click.option("--check", metavar="CMD", help="A bash command that must still succeed, on the host.")
@click.option("--trials", metavar="N", type=int, help="How many changes to try. With no other budget: 30.")
@click.option("--hours", metavar="H", type=float, help="The most time to spend, the last comparison included.")
@click.option("--cost", metavar="AMOUNT", type=float, help="The most that the runs may cost, at the host's price.")
@click.option(
    "--margin", "margin_pct", metavar="PERCENT", help="Ignore smaller gains. Default: 2, or 0.2 of a quality."
)
@click.option("--proposer", metavar="CMD", help="A program that edits a scratch copy, instead of the model.")
@click.option("--proposer-timeout", "proposer_timeout_s", metavar="SECONDS", type=float, help="Default: 1800.")
@click.option("--model", metavar="NAME", help="The model that proposes. Default: `model` in gpu-experiment.toml.")
@click.option("--fresh", is_flag=True, help="Start over instead of resuming.")
@host_option
@spec_options(
    without="resume why keep profile seed",
    timeout_s="The time limit of each run. Default: five times the baseline's, plus a minute.",
)
async def optimize_command(session: Session, **typed: Any) -> None:
    """Let a model change your code, keep only the gains that are real, and get them as a patch.

    Your files stay as they are. Repeat the command to resume, or with a larger budget to search further. The script
    gets each seed as GPU_EXPERIMENT_SEED, and in place of {seed} in its arguments.

    \b
      optimize bench.py --edit model.py --goal step_ms:min --same checksum --trials 30
      optimize train.py --edit net/ --goal val_loss:min --check 'pytest -q' --hours 8
    """
    if list(typed["arguments"]) != session.after_dashes:  # Most often a glob that the shell has expanded.
        raise click.UsageError("Give each file its own --edit, quote globs, and put the script's arguments after --.")
    typed["margin_pct"] = typed["margin_pct"] and typed["margin_pct"].removesuffix("%")
    study = session.service.optimize(**given(typed), progress=session.progress)
    await follow(session, "optimisation", study, _show, typed["fresh"])


def _show(session: Session, found: Optimization) -> None:
    say()
    rows = [
        [one.number, one.verdict, one.idea[:50] or None, in_lang(found.lang, one.reason, one.reason_zh)[:150]]
        for one in found.trials
    ]
    if rows:
        table(("trial", "verdict", "idea", "reason"), rows)
        say()
    for warning in found.warnings:
        caution(in_lang(found.lang, warning.text, warning.text_zh))
    spent = f"{counted(len(found.runs), 'run')} and {duration(found.elapsed_s)}"
    say(f"Kept {len(found.kept)} of {counted(len(found.trials), 'change')}, in {spent} on {found.device.name}.")
    if found.stopped_by in ("hours", "cost"):
        say(f"--{found.stopped_by} ended the search. To search further, raise it and type the command again.")
    elif found.stopped_by == "proposer":
        say("The search ended because the proposer kept failing. To resume it, type the command again.")
    if found.gain:
        before, after, change, interval = found.gain.cells_in(found.lang)
        labelled("Gain", f"{found.goal.key} from {before} to {after}: {change} ({interval})", fg="green", bold=True)
    else:
        labelled("Gain", "none confirmed")
    if found.cost is not None:
        labelled("Cost", money(found.cost))
    labelled("Note", session.path(str(found.note)))
    if found.patch:
        next_step(f"Read the patch, then: {apply_command(found, session.path)}")
