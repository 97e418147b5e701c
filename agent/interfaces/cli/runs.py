"""Commands for runs that exist: `runs`, `status`, `wait`, `fetch`, `logs` and `cancel`."""

import sys
from typing import TYPE_CHECKING, Any

import click

from agent.interfaces.cli.session import Session, command, print_json

if TYPE_CHECKING:
    from agent.core.run import Run
    from agent.service import Service

JSON_LOG_BYTES = 2**20
_run_id = click.argument("run_id", metavar="ID")


def report(session: Session, run: "Run") -> int:
    """Print the run, and return the exit status that its state calls for."""
    from agent.interfaces.cli.output import show_run

    session.show(run.as_json(), lambda: show_run(session, run))
    return int(run.ended and (run.state != "succeeded" or run.verdict == "FAIL"))


@command("runs")
@click.option("--limit", type=click.IntRange(min=1), help="Default: 20; 200 with --json; all with --csv.")
@click.option("--csv", "as_csv", is_flag=True, help="Print every finding, for a spreadsheet.")
def runs(session: Session, limit: int | None, as_csv: bool) -> None:
    """List the newest runs as last seen, without connecting."""
    from agent.interfaces.cli.output import Terminal, say, table_with_costs

    terminal = Terminal(session)
    if as_csv:
        from agent.notes.export import findings_csv

        if session.json:
            raise click.UsageError("Give either --csv or --json.")
        found = session.serve(lambda service: service.runs(limit, progress=terminal))
        return click.echo(findings_csv(found, session.workspace), nl=False)
    limit = limit or (200 if session.json else 20)
    found = session.serve(lambda service: service.runs(limit + 1, progress=terminal))
    shown = found[:limit]
    rows = [(run.id, run.state, run.host, run.device.name) for run in shown]
    session.show(
        [run.as_json() for run in shown],
        lambda: table_with_costs(("id", "state", "host", "device"), rows, shown) if rows else say("No runs yet."),
    )
    if len(found) > limit:
        terminal.notice(f"These are the newest {limit}; --limit shows more.")


@command("status")
@_run_id
def status(session: Session, run_id: str) -> None:
    """Ask how a run is doing. ID may be a unique prefix or suffix, or `last`."""
    report(session, session.serve(lambda service: service.status(run_id)))


@command("wait")
@click.argument("run_id", metavar="[ID]", required=False)
@click.option("--all", "everything", is_flag=True, help="Every unfinished run, on every host.")
def wait(session: Session, run_id: str | None, everything: bool) -> int:
    """Follow a run to its end, then fetch it and write its note."""
    from agent.interfaces.cli.output import Terminal, say, show_summary

    if everything == (run_id is not None):
        raise click.UsageError("Give either a run's ID or --all.")
    if run_id is not None:
        return report(session, session.serve(lambda service: service.wait(run_id, progress=Terminal(session))))
    found = session.serve(lambda service: service.wait_all(progress=Terminal(session)))
    rows = [(f"{run.experiment} ({run.id[-8:]})", run) for run in found]
    session.show(
        [run.as_json() for run in found], lambda: show_summary(session, rows) if rows else say("No run is unfinished.")
    )
    if any(run.unreachable for run in found):
        return 3
    return int(any(run.state != "succeeded" or run.verdict == "FAIL" or not run.is_published for run in found))


@command("fetch")
@_run_id
@click.argument("pattern", metavar="[GLOB]", required=False)
def fetch(session: Session, run_id: str, pattern: str | None) -> None:
    """Bring back a run's files, in mid-run too. Those that GLOB names may be over the size limit."""
    from agent.interfaces.cli.output import show_fetched

    async def fetch_and_finish(service: "Service") -> dict[str, Any]:
        fetched = await service.fetch_files(run_id, pattern)
        is_over = fetched["state"] not in ("queued", "running")
        return fetched | ((await service.status(fetched["id"])).as_json() if is_over else {})

    fetched = session.serve(fetch_and_finish)
    session.show(fetched, lambda: show_fetched(session, fetched))


@command("cancel")
@_run_id
def cancel(session: Session, run_id: str) -> None:
    """End a run and all its processes. What it has written is kept."""
    report(session, session.serve(lambda service: service.cancel(run_id)))


@command("logs")
@_run_id
@click.option("-f", "--follow", is_flag=True, help="Go on until the run ends.")
def logs(session: Session, run_id: str, follow: bool) -> None:
    """Print what a run has printed."""
    from agent.core.text import decode

    end, total = bytearray(), 0

    def write(data: bytes) -> None:
        nonlocal total
        total += len(data)
        if session.json:
            end[:] = (end + data)[-JSON_LOG_BYTES:]
        else:
            sys.stdout.buffer.write(data)
            sys.stdout.buffer.flush()

    run = session.serve(lambda service: service.copy_log(run_id, write, follow))
    if run.unreachable:
        print(f"The log may go further on the host. {run.unreachable}", file=sys.stderr)
    if session.json:
        text = "\n".join(decode(line) for line in bytes(end).split(b"\n"))
        print_json({"id": run.id, "state": run.state, "log": text, "bytes": total, "truncated": total > len(end)})


COMMANDS = (runs, status, wait, fetch, logs, cancel)
