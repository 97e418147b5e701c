"""The `compare` command, and what `run --repeat` shares with it."""

import os
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

import click

from agent.interfaces.cli import run
from agent.interfaces.cli.session import Session, command, settings

if TYPE_CHECKING:
    from agent.service import Service
    from agent.workflows.studies.compare.record import Comparison


def _margins(typed: tuple[str, ...]) -> dict[str, Any]:
    margins = {key: value for key, _, value in (word.rpartition("=") for word in typed)}
    return {"margin_pct": margins.pop("").removesuffix("%") if "" in margins else None, "margins": margins}


def _many(flag: str, name: str, metavar: str, text: str) -> Callable[[Callable[..., int]], Callable[..., int]]:
    return click.option(flag, name, metavar=metavar, multiple=True, callback=settings, help=text)


@command("compare")
@click.argument("words", metavar="A [B] [-- ARGS]", nargs=-1)
@_many("--set", "parameters", "K=V", "Set a parameter of both sides.")
@_many("--set-a", "parameters_a", "K=V", "Of A only.")
@_many("--set-b", "parameters_b", "K=V", "Of B only.")
@_many("--env", "env", "K=V", "Set a variable of both sides.")
@_many("--env-a", "env_a", "K=V", "Of A only.")
@_many("--env-b", "env_b", "K=V", "Of B only.")
@click.option("--host", metavar="NAME", help="Where both sides run.")
@click.option("--host-a", metavar="NAME", help="Where A runs.")
@click.option("--host-b", metavar="NAME", help="Where B runs.")
@click.option("--commands", is_flag=True, help="A and B are bash commands.")
@click.option("--margin", metavar="PERCENT|KEY=SIZE", multiple=True, help="What counts as the same. Default: 2.")
@_many("--better", "better", "KEY=higher|lower", "Which way is better, where a finding does not say.")
@click.option("--finding", "findings", metavar="KEY", multiple=True, help="Judge only these; globs work.")
@_many("--metric", "metrics", "NAME=REGEX", "Read a number from the log.")
@click.option("--size", type=click.Choice(["quick", "full"]), help="Default: full on a GPU, quick on a CPU.")
@click.option("--timeout", "timeout_s", metavar="SECONDS", type=float, help="Time limit of each process.")
@click.option("--root", metavar="DIR", help="The folder to send and start in. Default: the script's.")
@click.option("--data", metavar="DIR[:PATH]", multiple=True, help="Keep a folder on the host, and link it in.")
@click.option("--setup", metavar="BASH", help="Run this first, after the profile's set-up.")
@click.option("--gpus", metavar="N", type=int, help="GPUs for each process. Default: 1.")
@click.option("--torchrun", is_flag=True, help="Start one process for each GPU, as torchrun does.")
@click.option("--seed", type=int, help="The first pair's; each has the next. It fills {seed}.")
@click.option("--allow-busy", is_flag=True, help="Start at once on a GPU in use; timings are disturbed.")
@click.option("--lang", type=click.Choice(["en", "zh"]), help="The note's language.")
@click.option("--fresh", is_flag=True, help="Start over, though an earlier call was cut off.")
def compare(session: Session, words: tuple[str, ...], margin: tuple[str, ...], **typed: Any) -> int:
    """Say whether B is really better or worse than A. Exits 1 if it is worse, or has another checksum.

    Two experiments or scripts run in turns: 6 pairs of fresh processes, or 18 if those cannot tell. Two stored runs
    get only a ratio.

    \b
      compare old.py new.py
      compare 'train.py --batch 32' 'train.py --batch 64'
      compare 'NAME n=1' 'NAME n=2'
      compare NAME --set-a n=1 --set-b n=2
      compare 3fa19c07 last
    """
    sides = words[: len(words) - len(session.passed_on)]
    if len(sides) not in (1, 2):
        raise click.UsageError("Name two sides. Quote each with its own settings: compare 'NAME n=1' 'NAME n=2'.")
    typed |= _margins(margin) | {"arguments": session.passed_on}
    options = run.given(typed)
    found = _follow(session, options, lambda service: service.compare(*sides, **options))
    return int(found.state != "succeeded" or any(entry.regressed for entry in found.findings))


_AS_FOR_RUN = ("allow_crashes", "nodes", "gpu_type", "cpus", "memory", "time", "modules")
compare.params[-2:-2] = [option for option in run.run.params if option.name in _AS_FOR_RUN]


def repeat(session: Session, options: dict[str, Any]) -> int:
    """A slower rival is an answer here, and no failure."""
    return int(_follow(session, options, lambda service: service.repeat(**options)).state != "succeeded")


def _follow(
    session: Session, options: dict[str, Any], call: "Callable[[Service], Awaitable[Comparison]]"
) -> "Comparison":
    from agent.interfaces.cli.output import Terminal

    options["progress"] = Terminal(session)
    session.go_on = f"Type the same command{' without --fresh' * ('fresh' in options)} to go on from there."
    found = session.serve(call)
    session.show(found.as_json(), lambda: _show(session, found))
    return found


def _show(session: Session, found: "Comparison") -> None:
    from agent.core.costs import money
    from agent.interfaces.cli.output import MAX_FINDINGS, say, table
    from gpuexp.signature import as_typed

    paired, chinese = found.kind != "repeat", found.lang == "zh"
    say("")
    for name, side in zip("AB", found.sides, strict=False):
        say(f"{name}: " * paired + f"{side.label} · {side.device.name}", bold=True)
    if found.n > 1:
        what = "pairs of fresh processes" if paired else "fresh processes"
        say(f"{found.n} {what}; the same means within {found.terms['margin_pct']:g}%.")
    if found.findings:
        say("")
        rows = (
            [
                f.key,
                *f.cells_in(found.lang)[0 if paired else 2 :],
                f.verdict,
                (f.reason_zh if chinese else f.reason) or "",
            ]
            for f in found.findings[:MAX_FINDINGS]
        )
        table(("finding", *(("A", "B", "B vs A") if paired else ("ratio",)), "interval", "verdict", ""), rows)
        say(f"... and {len(found.findings) - MAX_FINDINGS} more\n" if len(found.findings) > MAX_FINDINGS else "")
    if found.differences:
        cells = ([d.what, *(None if v is None else as_typed(v)[:60] for v in (d.a, d.b))] for d in found.differences)
        table(("differs", "A", "B"), cells)
        say("")
    for warning in found.warnings:
        say(f"Caution: {warning.text_zh if chinese else warning.text}", fg="yellow")
    if changed := [entry.key for entry in found.findings if entry.verdict == "changed"]:
        say(f"Caution: B's results are not A's: {', '.join(changed[:MAX_FINDINGS])}.", fg="yellow")
    if any(entry.is_other_checksum for entry in found.findings):
        say("Next:    If rounding explains it, --margin KEY=SIZE allows for that.", fg="yellow")
    if any("this seed only" in (entry.reason or "") for entry in found.findings):
        say("Next:    To try a seed for each pair, pass {seed}, or read GPU_EXPERIMENT_SEED.", fg="yellow")
    if any(entry.change in ("higher", "lower") and not entry.better for entry in found.findings) and paired:
        say("Next:    --better KEY=higher or KEY=lower gives a finding its direction.", fg="yellow")
    if found.cost is not None:
        say(f"Cost:    {money(found.cost)}")
    say(f"Note:    {os.path.relpath(session.workspace.root / str(found.note))}")


COMMANDS = (compare,)
