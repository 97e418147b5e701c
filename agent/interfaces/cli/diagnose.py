"""Commands about the hardware and its use: `validate`, `report` and `watch`."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from agent.interfaces.cli.session import Session, command

if TYPE_CHECKING:
    from agent.service import Service


@command("validate")
@click.option("--host", metavar="NAME", help="Default: the one chosen with `host use`, else local.")
@click.option("--minutes", type=float, help="About how long, up to 4320. Default: 5 on a GPU, 0.5 on a CPU.")
@click.option("--gpus", metavar="N", type=int, help="Default: all of the host's; on Slurm, the profile's.")
@click.option("--gpu-type", metavar="TYPE", help="Slurm: such as h100.")
@click.option("--lang", type=click.Choice(["en", "zh"]), help="The note's language.")
@click.option("--allow-busy", is_flag=True, help="Start on a GPU in use; its speed is then not judged.")
@click.option("--detach", is_flag=True, help="Return once started; `wait` picks it up.")
def validate(session: Session, **typed: Any) -> int:
    """Test each GPU's speed, power, cooling and memory. A verdict of FAIL exits with 1."""
    from agent.interfaces.cli.output import Terminal
    from agent.interfaces.cli.runs import report

    given = {name: value for name, value in typed.items() if value is not None}
    return report(session, session.serve(lambda service: service.validate(**given, progress=Terminal(session))))


@command("report")
@click.argument("run_id", metavar="ID")
@click.option(
    "--bundle", metavar="[FILE]", is_flag=False, flag_value="", help="Pack it for a help desk. Default: ID.tar.gz."
)
def report_use(session: Session, run_id: str, bundle: str | None) -> None:
    """Show what a run used of its CPUs, memory and GPUs, and what to change."""
    from agent.interfaces.cli.output import say
    from agent.workflows.report import as_text

    async def make(service: "Service") -> dict[str, Any]:
        name = bundle or f"{(await service.stored(run_id)).id}.tar.gz"
        return await service.report(run_id, bundle=None if bundle is None else Path(name).expanduser())

    made = session.serve(make)
    packed = (
        f"\n\nPacked in {made['bundle']}. Known secrets are masked; look through it before you send it."
        if bundle is not None
        else ""
    )
    session.show(made, lambda: say(as_text(made) + packed))


@command("watch")
@click.argument("host", required=False)
@click.option("--interval", metavar="SECONDS", type=click.FloatRange(0.5, 3600), default=2, help="Default: 2.")
@click.option("--once", is_flag=True, help="Print one view, as --json and a pipe do.")
def watch(session: Session, host: str | None, interval: float, once: bool) -> None:
    """Show the GPUs and runs of one host, or of all, until Ctrl-C."""
    import asyncio

    from agent.core.profile import load_profile
    from agent.interfaces.cli.board import board, follow
    from agent.interfaces.cli.output import say

    async def look(service: "Service") -> list[dict[str, Any]]:
        names = [load_profile(session.workspace, host).name] if host else [e["name"] for e in await service.hosts()]
        if once or session.json or not sys.stdout.isatty() or os.environ.get("TERM") == "dumb":
            return await asyncio.gather(*map(service.look, names))
        return await follow(service, names, interval)

    try:
        seen = session.serve(look)
    except KeyboardInterrupt:
        return
    session.show(seen, lambda: say(board(seen)))


COMMANDS = (validate, watch, report_use)
