"""Commands that keep the notebook true: `verify`, `audit` and `forget`."""

import os
from typing import Any

import click

from agent.interfaces.cli.session import Session, command

MAX_SHOWN = 50
_run_id = click.argument("run_id", metavar="ID")


@command("verify")
@_run_id
@click.option("--host", metavar="NAME", help="Default: the run's own.")
@click.option("--tolerance", "tolerance_pct", metavar="PCT", type=float, help="For timings. Default: 25.")
@click.option("--varies", metavar="KEY", multiple=True, help="Judge these findings as timings, too. Takes a glob.")
@click.option("--allow-busy", is_flag=True, help="Start on a GPU in use; a timing that is off is then unclear.")
def verify(session: Session, run_id: str, **options: Any) -> int:
    """Rerun a run's stored source and settings. Exits with 1 if a finding did not reproduce."""
    from agent.interfaces.cli.output import Terminal

    session.go_on = "Type the same command to go on from there."
    done = session.serve(lambda service: service.verify(run_id, **options, progress=Terminal(session)))
    session.show(done, lambda: _show_verification(session, done))
    return int(done["verdict"] == "differs" or done["state"] != "succeeded")


def _show_verification(session: Session, done: dict[str, Any]) -> None:
    from agent.core.run import Agreement
    from agent.interfaces.cli.output import say, table
    from agent.notes.figures import both_figures

    words = {"reproduced": "reproduced", "differs": "not reproduced", "unclear": "unclear"}
    colour = {"reproduced": "green", "differs": "red"}.get(done["verdict"], "yellow")
    findings = sorted(done["findings"], key=lambda finding: finding["verdict"] == "reproduced")

    def row(f: dict[str, Any]) -> list[str | None]:
        return [f["key"], *both_figures(Agreement(**f)), f"{words[f['verdict']]}: {f['reason']}"]

    say(f"\n{done['experiment']} on {done['device']['name']}: {words[done['verdict']]}\n", fg=colour, bold=True)
    table(("finding", "stored", "rerun", "verdict"), map(row, findings[:MAX_SHOWN]))
    say(f"... and {len(findings) - MAX_SHOWN} more\n" if len(findings) > MAX_SHOWN else "")
    for difference in done["differences"]:
        say(f"Caution: {difference['text']}", fg="yellow")
    if done["state"] != "succeeded":
        say(f"Next:    gpu-experiment logs {done['reruns'][-1]}", fg="yellow")
    elif done["verdict"] == "differs":
        say(f"Next:    To retract it: gpu-experiment forget {done['id']}", fg="yellow")
        if any(f["verdict"] == "differs" and not f["tolerance"] and f["rerun"] is not None for f in findings):
            say("         If a finding varies by nature, name it with --varies KEY.", fg="yellow")
    say(f"Note:    {os.path.relpath(session.workspace.root / done['note'])}")


@command("audit")
@click.option("--fix", is_flag=True, help="Write what is wrong again from the runs; the old text is kept.")
@click.option("--check", is_flag=True, help="Write nothing, not even the marks of stale findings.")
def audit(session: Session, fix: bool, check: bool) -> int:
    """Check every generated figure and link against the runs. Exits with 1 on a mismatch."""
    found = session.serve(lambda service: service.audit(fix=fix, check=check))
    session.show(found, lambda: _show_audit(found))
    return int(not found["ok"])


def _show_audit(found: dict[str, Any]) -> None:
    from agent.interfaces.cli.output import say

    problems = found["problems"]
    for name in found["fixed"][:MAX_SHOWN]:
        say(f"Mended:  {name}")
    if found["replaced"]:
        say(f"What they said before is in {found['replaced']}.")
    for problem in problems[:MAX_SHOWN]:
        line = f":{problem['line']}" if problem["line"] else ""
        say(f"{problem['file']}{line}: {problem['message']}", fg="red")
    if len(problems) > MAX_SHOWN:
        say(f"... and {len(problems) - MAX_SHOWN} more; --json lists them.")
    alike: dict[tuple[str, str], list[str]] = {}  # A sweep's points go stale together.
    for stale in found["stale"]:
        alike.setdefault((stale["experiment"], ", ".join(stale["changed"][:5])), []).append(stale["id"][-8:])
    for (experiment, changed), (first, *others) in list(alike.items())[:MAX_SHOWN]:
        more = f" and {len(others)} more" * bool(others)
        say(f"Stale:   {experiment}; changed since run {first}{more}: {changed}", fg="yellow")
    if outdated := len(found["outdated"]):
        say(f"{outdated} block(s) came from other templates, so only their figures were checked; --fix renews them.")
    if unchecked := len(found["unchecked"]):
        say(f"In {unchecked} block(s) only the links were checked; --json names them.")
    said = f"{len(problems)} problem(s)" if problems else "no problem"
    say(f"{found['blocks']:,} block(s) and {found['runs']:,} run(s): {said}.", fg="red" if problems else "green")
    for hint in list(dict.fromkeys(problem["hint"] for problem in problems))[:5]:
        say(f"Next:    {hint}", fg="yellow")


@command("forget")
@_run_id
@click.option("--undo", is_flag=True, help="Let its findings count again.")
def forget(session: Session, run_id: str, undo: bool) -> None:
    """Retract a run's findings, or give up on a run whose host is gone. Nothing is deleted."""
    from agent.interfaces.cli.output import Terminal, say

    run = session.serve(lambda service: service.forget(run_id, undo=undo, progress=Terminal(session)))
    if undo:
        said = f"Run {run.id} is no longer retracted."
    elif run.fetched:
        said = f"Run {run.id} is retracted; its files stay. To undo: gpu-experiment forget {run.id[-8:]} --undo"
    else:
        said = f"Run {run.id} is {run.state}: {run.reason}"
    if original := run.verifies:
        wish, verb = ("have its verdict again", "verify") if undo else ("retract the findings themselves", "forget")
        said += f"\nIt was only a rerun. To {wish}: gpu-experiment {verb} {original}"
    elif run.part_of and not undo:
        said += f"\nIt was one run of {run.part_of}, whose others stand."
    session.show(run.as_json(), lambda: say(said))


COMMANDS = (verify, audit, forget)
