"""Commands for the catalog and the tools: `list`, `new` and `tool`."""

import json
import os
import sys
from itertools import groupby
from typing import Any

import click

from agent.core.errors import UsageError
from agent.interfaces.cli.session import Session, command, print_json


@command("list")
@click.argument("name", required=False)
def list_experiments(session: Session, name: str | None) -> None:
    """List the experiments, or one experiment's parameters."""
    from agent.core.catalog import describe

    entries = describe(session.workspace, name)
    session.show(entries, lambda: _show_parameters(entries) if name else _show_groups(entries))


def _show_groups(entries: list[dict[str, Any]]) -> None:
    width = max(len(entry["name"]) for entry in entries)
    for number, (group, members) in enumerate(groupby(entries, key=lambda entry: entry["group"])):
        click.secho("\n" * bool(number) + group, bold=True)
        for entry in members:
            click.echo(f"  {entry['name']:<{width}}  {entry.get('error') or entry['question']}".rstrip())


def _show_parameters(entries: list[dict[str, Any]]) -> None:
    from gpuexp.signature import as_typed

    for entry in entries:
        click.secho(f"{entry['name']} ({entry['group']})", bold=True)
        click.echo(entry.get("error") or entry["question"])
        click.echo("\nParameters:" if entry["parameters"] else "\nIt has no parameters.")
        for key, p in entry["parameters"].items():
            quick = "" if p["quick"] == p["default"] else f"; quick: {as_typed(p['quick'])}"
            default = "VALUE" if p["default"] is None else as_typed(p["default"])
            click.echo(f"  --set {key}={default}  ({p['type']}{quick})")


@command("new")
@click.argument("name")
def new(session: Session, name: str) -> None:
    """Start an experiment of your own from a template, as experiments/NAME.py."""
    from agent.core.scaffold import new_experiment

    path = new_experiment(session.workspace, name)
    said = f"Wrote {os.path.relpath(path)}. Run it with: gpu-experiment run {path.stem}"
    session.show({"name": path.stem, "path": session.workspace.relative(path)}, lambda: click.echo(said))


@command("tool")
@click.argument("name")
@click.argument("arguments", metavar="[JSON]", default="{}")
def tool(session: Session, name: str, arguments: str) -> int:
    """Call one tool and print its JSON reply. With - as JSON, read standard input."""
    from agent.interfaces.tools import TOOLS, Caller

    session.json = True
    chosen = TOOLS[name]
    try:
        values = json.loads(sys.stdin.read() if arguments == "-" else arguments)
    except (ValueError, RecursionError) as error:
        hint = """Quote it like: gpu-experiment tool run_status '{"run_id": "last"}'"""
        raise UsageError("arguments", f"The arguments are not JSON: {error}.", hint) from error
    reply = session.serve(lambda service: chosen.call(Caller(service), values))
    print_json(reply)
    return int(name == "run_experiment" and reply["state"] not in ("queued", "running", "succeeded"))


COMMANDS = (list_experiments, new, tool)
