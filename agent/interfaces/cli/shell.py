"""Commands for working on a host: `push`, `exec` and `shell`."""

import os
import shlex
from contextlib import closing

import click

from agent.interfaces.cli.session import Session, command, print_json


@command("push")
@click.argument("host")
@click.argument("folder", metavar="DIR")
@click.option("--name", help="Its name on the host. Default: the folder's.")
def push(session: Session, host: str, folder: str, name: str | None) -> None:
    """Keep a data set on a host, sending only what has changed."""
    from agent.interfaces.cli.output import Terminal, say
    from agent.runs.upload.datasets import summary

    session.go_on = "The host's earlier data is whole. Type the same command to go on from there."
    pushed = session.serve(lambda service: service.push_data(folder, host, name=name, progress=Terminal(session)))
    found = (
        f"Runs find it in $GPU_EXPERIMENT_DATA/{pushed['name']}, or link it with --data {shlex.quote(pushed['name'])}."
    )
    session.show(pushed, lambda: say(f"{summary(pushed)}.\n{found}"))


@command("exec")
@click.argument("host")
@click.argument("words", metavar="-- CMD", nargs=-1, required=True)
def execute(session: Session, host: str, words: tuple[str, ...]) -> int:
    """Run a command on a host, and exit with its status. One quoted word is read by bash."""
    return _attach(session, host, words[0] if len(words) == 1 else shlex.join(words))


@command("shell")
@click.argument("host", required=False)
def shell(session: Session, host: str | None) -> int:
    """Open bash on a host, with the profile's login and set-up."""
    return _attach(session, host, None)


def _attach(session: Session, host: str | None, line: str | None) -> int:
    from agent.interfaces.cli.console import Stdio

    session.go_on = "The command was sent SIGHUP. For work that outlives the connection, use `run --command`."
    with closing(Stdio(line is None and os.isatty(0) and not session.json, capture=session.json)) as console:
        done = session.serve(lambda service: service.exec(line, host, console=console))
    if session.json:
        print_json(done)
    return int(done["exit_code"])


COMMANDS = (push, execute, shell)
