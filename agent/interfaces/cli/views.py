"""`runs`, `show`, `diff` and `ui`."""

import asyncio
import json
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import click

from agent.core.errors import UsageError
from agent.core.run import Run
from agent.core.secrets import known_secrets, masked
from agent.core.text import duration, excerpt
from agent.interfaces.cli.options import run_id_argument
from agent.interfaces.cli.output import MAX_SHOWN, caution, labelled, next_step, say, say_omitted, table
from agent.interfaces.cli.session import Session, command
from gpuexp.signature import as_typed
from gpuexp.units import quantity

if TYPE_CHECKING:
    from agent.workflows.views.table import Table

MAX_PATCH_LINES, VALUE_CHARS = 200, 70
DEFAULT_PORT = 8642
_SECTIONS = {"arguments": "started with", "settings": "setting", "packages": "package", "machine": "machine"}


@command
@click.option("--where", metavar="CONDITION", multiple=True, help="Only runs that meet it: 'val_loss<0.5 and lr=3e-4'.")
@click.option("--sort", metavar="KEY", help="Best first, or else lowest. KEY:max and KEY:min choose.")
@click.option("--search", metavar="TEXT", default="", help="Only runs with these words in their name or settings.")
@click.option("--columns", metavar="A,B", help="Show these settings and findings, not those that differ.")
@click.option("--limit", metavar="N", type=click.IntRange(min=1), help="Default: 20; 200 with --json; all with --csv.")
@click.option("--csv", "as_csv", is_flag=True, help="Print one row for each finding, for a spreadsheet.")
@click.option("--wide", is_flag=True, help="With --csv: one row for each run, with all its settings and findings.")
async def runs_command(
    session: Session, limit: int | None, as_csv: bool, wide: bool, columns: str | None, **query: Any
) -> None:
    """List runs, newest first, with the settings that differ and their headline figures.

    This does not connect to a host, so a state may be out of date.

    \b
      runs --where 'val_loss<0.5' --sort val_loss
      runs --where 'state=failed and age<2d'
      runs --csv --wide > runs.csv
    """
    if as_csv and session.json:
        raise click.UsageError("Give either --csv or --json.")
    if wide and not as_csv:
        raise click.UsageError("--wide needs --csv. To choose the columns here, use --columns.")
    limit = limit or (None if as_csv else 200 if session.json else 20)
    chosen = columns and [name.strip() for name in columns.replace("，", ",").split(",") if name.strip()]
    query |= {"where": list(query["where"]), "columns": chosen, "limit": limit, "count": False, "damaged": False}
    found = await session.service.table(**query, progress=session.progress)
    if wide:
        click.echo(found.as_csv(session.workspace), nl=False)
    elif as_csv:
        from agent.notes.export import findings_csv

        click.echo(findings_csv(await _whole(session, found), session.workspace), nl=False)
    else:
        session.show(await _whole(session, found) if session.json else None, lambda: _show_table(session, found))
    if found.total > len(found.lines) and not as_csv:
        which = "first" if query["sort"] else "newest"
        session.progress.notice(f"These are the {which} {limit} runs. Raise --limit to see more.")


async def _whole(session: Session, found: "Table") -> list[Run]:
    runs = []
    for row in found.rows:
        try:
            runs.append(await session.service.stored(row.id))
        except UsageError as error:
            session.progress.notice(error.message)
    return runs


def _age(seconds: float) -> str:
    size, unit = next((it for it in ((86400, "d"), (3600, "h"), (60, "min")) if seconds >= it[0]), (1, "s"))
    return f"{max(seconds, 0) // size:.0f} {unit}"


def _length(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}" if minutes else duration(seconds)


def _pairs(cells: Mapping[str, str]) -> str | None:
    return " ".join(f"{name}={text}" for name, text in cells.items()) or None


def _show_table(session: Session, found: "Table") -> None:
    if not found.lines:
        return say("No run matches." if found.stored else "No runs yet.")
    rows = []
    for line in found.lines:
        row = line.rows[0]
        facts = [
            row.id,
            row.name,
            row.shown_state,
            _age(row.age),
            None if row.duration is None else _length(row.duration),
        ]
        others = _pairs(line.other_settings), _pairs(line.other_figures)
        rows.append([*facts, *(line.cells.get(column.key) for column in found.columns), *others])
    header = ["id", "name", "state", "age", "duration", *(one.label for one in found.columns), "settings", "figures"]
    header, *rows = masked([header, *rows], known_secrets(session.workspace))
    table(header, rows)


@command
@run_id_argument
async def show_command(session: Session, run_id: str) -> None:
    """Print a run's note, with your own words on it. ID may also be a study's."""
    try:
        note = await session.service.note(run_id)
    except UsageError as error:
        if error.kind != "not_ended":
            raise
        note = await session.service.note((await session.service.status(run_id)).id)  # It may have ended unseen.
    session.show(note, lambda: _show_note(note))


def _show_note(note: dict[str, Any]) -> None:
    text = note["text"] + (f"\n\n## From {note['shared_path']}\n\n{note['own_words']}" if note["own_words"] else "")
    if not sys.stdout.isatty():
        return say(text)
    from rich.console import Console
    from rich.markdown import Markdown

    Console().print(Markdown(text, hyperlinks=False))


@command
@click.argument("a")
@click.argument("b")
@click.option("--confirm", is_flag=True, help="Run both again in turns, 6 or 18 times each, to test if it is real.")
async def diff_command(session: Session, a: str, b: str, confirm: bool) -> int:
    """Show what differs between two runs: code, config files, arguments, packages and device, then the findings.

    A and B are runs' ids, their starts or ends, or `last`.
    """
    if confirm:
        from agent.interfaces.cli.studies import follow_comparison

        return await follow_comparison(session, session.service.confirm(a, b, progress=session.progress))
    found = await session.service.diff(a, b)
    session.show(found, lambda: _show_diff(found))
    return 0


def _show_diff(found: dict[str, Any]) -> None:
    for name, run in (("A", found["a"]), ("B", found["b"])):
        say(f"{name}: {run['id']}  {run['experiment']} on {run['device']['name']}: {run['state']}", bold=True)
    for file in found["files"][:MAX_SHOWN]:
        _show_file(file)
    say_omitted(found["files"])
    for section, title in _SECTIONS.items():
        if changes := found[section]:
            say()
            table((title, "A", "B"), [[one["what"], *_both(one)] for one in changes[:MAX_SHOWN]])
            say_omitted(changes)
    if not any(found[section] for section in ("files", *_SECTIONS)):
        say("\nNo difference was found in code, configuration, arguments, packages or device.")
    if findings := found["findings"]:
        say()
        rows = [
            (f["key"], *f["shown"], None if f["ratio"] is None else quantity(f["ratio"], "x"), f["basis"])
            for f in findings[:MAX_SHOWN]
        ]
        table(("finding", "A", "B", "B / A", "basis"), rows)
        say_omitted(findings)
    say()
    for warning in found["warnings"]:
        caution(warning["text"])
    if found["a"]["has_results"] and found["b"]["has_results"] and found["a"]["id"] != found["b"]["id"]:
        ids = f"{found['a']['id'][-8:]} {found['b']['id'][-8:]}"
        next_step(f"One run of each may differ by chance. For a verdict: gpu-experiment diff {ids} --confirm")


def _both(change: dict[str, Any]) -> Iterable[str]:
    """Of long values, show the part where they begin to differ."""
    texts = ["–" if change[side] is None else as_typed(change[side]) for side in "ab"]
    shared = next((at for at, (x, y) in enumerate(zip(*texts, strict=False)) if x != y), min(map(len, texts)))
    start = max(shared - VALUE_CHARS // 2, 0) if max(map(len, texts)) > VALUE_CHARS else 0
    return [excerpt(text, start, VALUE_CHARS) for text in texts]


def _show_file(file: dict[str, Any]) -> None:
    say()
    labelled(file["kind"].title(), f"{file['path']} ({file['status']})", bold=True)
    lines = file["patch"].splitlines()[2:] if file["patch"] else ["It is binary, large or private, so it is not shown."]
    for line in lines[:MAX_PATCH_LINES]:
        say(line, fg={"+": "green", "-": "red", "@": "cyan"}.get(line[:1]))
    if lines[MAX_PATCH_LINES:]:
        say("... --json has more of it.")


@command
@click.option("--port", type=click.IntRange(0, 65535), help=f"0 takes any. Default: {DEFAULT_PORT}, if it is free.")
@click.option("--no-open", is_flag=True, help="Only print the address.")
def ui_command(session: Session, port: int | None, no_open: bool) -> None:
    """Open the workspace in your browser. Until Ctrl-C, this follows running jobs and finishes those that end.

    Only this machine can connect, and only with the token in the printed address.
    """
    from agent.interfaces.web.server import Dashboard

    dashboard = Dashboard(port, DEFAULT_PORT)

    def announce() -> None:
        if session.json:
            print(json.dumps({"url": dashboard.url}), flush=True)
        else:
            say(f"The runs of {session.workspace.root} are at\n\n  {dashboard.url}\n\nPress Ctrl-C to stop.")
        if not no_open:
            asyncio.get_running_loop().run_in_executor(None, dashboard.open_in_browser)

    # A question about a password would wait unseen, and hold up every page.
    with suppress(KeyboardInterrupt):  # It is how this command ends.
        session.serve(lambda: dashboard.serve(session.service, announce), interactive=False)
