"""`list` and `new`."""

import os
from itertools import groupby
from typing import Any

import click

from agent.core.catalog import describe, new_experiment
from agent.interfaces.cli.session import Session, command
from gpuexp.signature import as_typed


@command
@click.argument("name", required=False)
def list_command(session: Session, name: str | None) -> None:
    """List the experiments that you can run by name. With NAME, show that experiment's parameters."""
    entries = describe(session.workspace, name)
    session.show(entries, lambda: _show_parameters(entries) if name else _show_groups(entries))


def _show_groups(entries: list[dict[str, Any]]) -> None:
    width = max(len(entry["name"]) for entry in entries)
    for group, members in groupby(entries, key=lambda entry: entry["group"]):
        click.secho(group, bold=True)
        for entry in members:
            click.echo(f"  {entry['name']:<{width}}  {entry.get('error') or entry['question']}".rstrip())
        click.echo()
    click.echo("To run one: gpu-experiment run NAME. For its parameters: gpu-experiment list NAME")


def _show_parameters(entries: list[dict[str, Any]]) -> None:
    for entry in entries:
        click.secho(f"{entry['name']} ({entry['group']})", bold=True)
        click.echo(entry.get("error") or entry["question"])
        click.echo("\nParameters, with their defaults:" if entry["parameters"] else "\nIt has no parameters.")
        for key, one in entry["parameters"].items():
            quick = "" if one["quick"] == one["default"] else f"; with --size quick: {as_typed(one['quick'])}"
            default = "VALUE" if one["default"] is None else as_typed(one["default"])
            click.echo(f"  --set {key}={default}  ({one['type']}{quick})")


@command
@click.argument("name")
@click.option("--kernel", is_flag=True, help="Write a kernel, and a harness that checks and times it safely.")
def new_command(session: Session, name: str, kernel: bool) -> None:
    """Create experiments/NAME.py from a template, as a start for an experiment of your own."""
    path = new_experiment(session.workspace, name, kernel)
    text = f"Wrote {os.path.relpath(path)}. Run it with: gpu-experiment run {path.stem}"
    wrote = {"name": path.stem, "path": session.workspace.relative(path)}
    if kernel:
        wrote["kernel"] = session.workspace.relative(path.with_stem(f"{path.stem}_kernel"))
        terms = f"--edit {session.path(wrote['kernel'])} --goal kernel_us --same kernel_error=1e-5"
        text += f"\nTo have its kernel improved: gpu-experiment optimize {path.stem} {terms}"
    session.show(wrote, lambda: click.echo(text))
