"""`search`. It does without the service, whose imports take longer than a search."""

import gc

import click

from agent.interfaces.cli.output import say
from agent.interfaces.cli.session import Session, command
from agent.notes.search import MAX_HITS, SearchResult, search_notebook
from agent.notes.search.documents import NoteHit, RunHit


@command
@click.argument("words", metavar="TEXT", nargs=-1, required=True)
@click.option("--limit", metavar="N", type=click.IntRange(1, MAX_HITS), default=10, help="Results. Default: 10.")
def search_command(session: Session, words: tuple[str, ...], limit: int) -> None:
    """Search your notes and findings, in English or Chinese. The answer may be there without another run."""
    gc.disable()  # It would scan every run many times over, in a process that is about to end.
    found = search_notebook(session.workspace, " ".join(words), limit)
    session.show(found, lambda: _show(session, found))


def _show(session: Session, found: SearchResult) -> None:
    for hit in found.hits:
        say(hit.title, bold=True)
        for line in hit.text.splitlines():
            say(f"  {line}")
        if hit.caution:
            say(f"  Caution: {hit.caution}")
        if hit.missing:
            say(f"  Does not mention: {', '.join(hit.missing)}")
        if isinstance(hit, RunHit):
            others = f", one of {hit.runs} such runs" if hit.runs > 1 else ""
            say(f"  {hit.device} · {hit.created_at[:10]}{others} · {session.path(hit.path)}\n")
        elif isinstance(hit, NoteHit):
            say(f"  {session.path(hit.path)}:{hit.line}\n")
    if more := found.total - len(found.hits):
        say(f"... and {more:,} more. Raise --limit to see them.")
    elif not found.hits:
        say("No note or finding matches.")
