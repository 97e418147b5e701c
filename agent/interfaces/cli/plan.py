"""What `run --dry-run` shows."""

from collections.abc import Iterator
from typing import Any

import click

from agent.core.costs import money
from agent.core.text import printable
from gpuexp.signature import as_typed
from gpuexp.units import quantity

MAX_LISTED = 12
_VERDICTS = {"fits": "Fits", "tight": "Tight", "too_large": "Too large", "unknown": "Unknown"}


def show_plan(plan: dict[str, Any]) -> None:
    """A job script has standard output to itself, so that it can be saved or piped."""
    for label, text in _lines(plan):
        click.echo(printable(f"{label + ':' if label else '':<9}{text}"), err=bool(plan["script"]))
    click.echo(plan["script"] or "", nl=False)


def show_plans(found: dict[str, Any]) -> None:
    from agent.interfaces.cli.output import say, table

    plans, rows = found["plans"], []
    priced = any(plan["cost"] for plan in plans)
    for plan in plans:
        peak, cost = plan["memory"]["peak_bytes"], plan["cost"] and plan["cost"]["estimate"]
        row = [plan["experiment"], plan["size"], plan["device"]["name"], _VERDICTS[plan["memory"]["verdict"]].lower()]
        rows.append([*row, peak and quantity(peak, "bytes"), *[cost and money(cost)] * priced])
    table(["experiment", "size", "device", "memory", "peak", *["cost last time"] * priced], rows)
    say("")
    for text in dict.fromkeys(f"{p['problem']['message']} {p['problem']['hint']}" for p in plans if p["problem"]):
        say(f"Caution: {text}", fg="yellow")
    for error in found["errors"]:
        say(f"{error['experiment']}: {error['message']} {error['hint']}", fg="red")
    for plan in plans[:1]:
        say(
            f"Host:    {plan['host']} ({plan['endpoint']})"
            + (f", at {plan['price_per_hour']:g} an hour" if priced else "")
        )
    say("This was a dry run: nothing was sent or started. `run NAME --dry-run` has the details of one.")


def _lines(plan: dict[str, Any]) -> Iterator[tuple[str, str]]:
    count = plan["gpus"] * plan["nodes"]
    yield "Host", f"{plan['host']} ({plan['endpoint']}), in {plan['workdir']}"
    if problem := plan["problem"]:
        yield "Caution", f"It could not start now. {problem['message']} {problem['hint']}"
    yield "Device", f"{count} x " * (count > 1) + plan["device"]["name"]
    if plan["slurm"] and not plan["script"]:
        yield "Slurm", " ".join(f"{key}={as_typed(value)}" for key, value in plan["slurm"].items() if value)
    if plan["size"]:
        settings = "".join(f" {name}={as_typed(value)}" for name, value in plan["parameters"].items())
        yield "Run", f"{plan['experiment']} at {plan['size']} size" + (settings and f", with{settings}")
    else:
        yield "Run", plan["program"]
    yield "Send", f"{plan['files']:,} file(s), {quantity(plan['bytes'], 'bytes')}, less any that the host has"
    own = sorted((file for file in plan["bundle"] if not file["path"].startswith("kit/")), key=lambda f: -f["bytes"])
    for file in own[:MAX_LISTED]:
        yield "", f"  {file['path'].removeprefix('source/')} ({quantity(file['bytes'], 'bytes')})"
    smaller = f"{len(own) - MAX_LISTED:,} smaller, and " * (len(own) > MAX_LISTED)
    yield "", f"  and {smaller}{plan['files'] - len(own)} of gpu-experiment's own"
    for data in plan["data"]:
        size = data["files"] and f"{data['files']:,} file(s), {quantity(data['bytes'], 'bytes')}"
        yield "Data", f"{data['name']} at {data['at']}: " + (size or "the host's own, so nothing is sent")
    yield "Memory", f"{_VERDICTS[plan['memory']['verdict']]}. {plan['memory']['reason']}"
    if cost := plan["cost"]:
        parts = [f"{plan['price_per_hour']:g} an hour"]
        parts += [f"about {money(cost['estimate'])}, going by run {cost['from_run']}"] if cost["estimate"] else []
        parts += [f"{money(cost['at_timeout'])} if it reaches --timeout"] if cost["at_timeout"] else []
        yield "Cost", "; ".join(parts)
    yield "", "This was a dry run: nothing was sent or started."
