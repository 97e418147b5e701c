"""`audit` and `forget`."""

from typing import Any

import click

from agent.core.text import counted
from agent.interfaces.cli.options import run_id_argument
from agent.interfaces.cli.output import MAX_SHOWN, labelled, next_step, say, say_omitted
from agent.interfaces.cli.session import Session, command


@command
@click.option("--fix", is_flag=True, help="Rewrite what is wrong from the stored runs. The old text is saved.")
@click.option("--check", is_flag=True, help="Change no file. Otherwise, findings whose code has changed are marked.")
async def audit_command(session: Session, fix: bool, check: bool) -> int:
    """Check the figures and links in the notes and MEMORY.md against the stored runs. Exit with 1 on a mismatch."""
    found = await session.service.audit(fix=fix, check=check)
    session.show(found, lambda: _show_audit(found))
    return int(not found["ok"])


def _show_audit(found: dict[str, Any]) -> None:
    problems = found["problems"]
    for name in found["fixed"][:MAX_SHOWN]:
        labelled("Fixed", name)
    say_omitted(found["fixed"])
    if found["replaced"]:
        say(f"The old text is saved in {found['replaced']}.")
    for problem in problems[:MAX_SHOWN]:
        line = f":{problem['line']}" if problem["line"] else ""
        say(f"{problem['file']}{line}: {problem['message']}", fg="red")
    say_omitted(problems)
    alike: dict[tuple[str, str], list[str]] = {}  # A sweep's points go stale together.
    for stale in found["stale"]:
        alike.setdefault((stale["experiment"], ", ".join(stale["changed"][:5])), []).append(stale["id"][-8:])
    for (experiment, changed), ids in list(alike.items())[:MAX_SHOWN]:
        more = f" and {len(ids) - 1} more" if len(ids) > 1 else ""
        labelled("Stale", f"{experiment}: {changed} changed since run {ids[0]}{more}", fg="yellow")
    if outdated := len(found["outdated"]):
        say(f"In {counted(outdated, 'file')} from an older template, only figures were checked. --fix updates those.")
    if unchecked := len(found["unchecked"]):
        say(f"In {counted(unchecked, 'file')}, only the links were checked. --json lists those.")
    checked = f"Checked {counted(found['blocks'], 'generated section')} against {counted(found['runs'], 'run')}"
    say(f"{checked}: {counted(len(problems), 'problem')}.", fg="red" if problems else "green")
    for hint in list(dict.fromkeys(problem["hint"] for problem in problems))[:5]:
        next_step(hint)


@command
@run_id_argument
@click.option("--undo", is_flag=True, help="Restore a retracted run's findings.")
async def forget_command(session: Session, run_id: str, undo: bool) -> None:
    """Retract a run's findings, or give up on a run whose host is gone. No files are deleted."""
    run = await session.service.forget(run_id, undo=undo, progress=session.progress)
    if undo:
        text = f"Run {run.id} is no longer retracted."
    elif run.fetched:
        text = f"Retracted run {run.id}. Its files are kept. To undo: gpu-experiment forget {run.id[-8:]} --undo"
    else:
        text = f"Run {run.id} is now marked as {run.state}: {run.reason}"
    if original := run.verifies:
        aim, verb = ("verify the original again", "verify") if undo else ("retract the original findings", "forget")
        text += f"\nThis run was only a rerun. To {aim}: gpu-experiment {verb} {original}"
    elif run.part_of and not undo:
        text += f"\nIt was part of {run.part_of}, whose other runs are not retracted."
    session.show(run, lambda: say(text))
