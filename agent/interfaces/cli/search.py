"""The `search` command."""

import gc
import os
from typing import Any

import click

from agent.interfaces.cli.session import Session, command


@command("search")
@click.argument("words", metavar="TEXT", nargs=-1, required=True)
@click.option("--limit", type=click.IntRange(1, 200), default=10, help="Default: 10.")
def search(session: Session, words: tuple[str, ...], limit: int) -> None:
    """Search the notes and findings, in English or Chinese, before spending GPU time."""
    from agent.notes.search import search_notebook  # Without the service, whose imports take longer than a search.

    gc.disable()  # It would scan every run many times over, in a process that is about to end.
    found = search_notebook(session.workspace, " ".join(words), limit).as_json()
    session.show(found, lambda: _show(session, found))


def _show(session: Session, found: dict[str, Any]) -> None:
    from agent.core.text import printable

    for hit in found["hits"]:
        click.secho(printable(hit["title"]), bold=True)
        lines = [*hit["text"].splitlines()]
        lines += [f"Caution: {hit['caution']}"] if hit["caution"] else []
        lines += [f"Without: {', '.join(hit['missing'])}"] if hit["missing"] else []
        where = os.path.relpath(session.workspace.root / hit["path"])
        if hit["kind"] == "run":
            latest = f", one of {hit['runs']} such runs" * (hit["runs"] > 1)
            where = f"{hit['device']} · {hit['created_at'][:10]}{latest} · {where}"
        else:
            where += f":{hit['line']}"
        click.echo(printable("".join(f"  {line}\n" for line in [*lines, where])))
    more = found["total"] - len(found["hits"])
    if more or not found["hits"]:
        click.echo(f"{more} more; --limit shows them." if more else "Nothing in the notebook matches.")


COMMANDS = (search,)
