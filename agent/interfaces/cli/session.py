"""What every command shares: `--json`, `--workspace`, the service, and questions at the terminal."""

import functools
import json
import signal
import sys
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

import click

from agent.core.errors import LabError
from agent.core.workspace import Workspace

if TYPE_CHECKING:
    from agent.core.run import Run
    from agent.service import Service

T = TypeVar("T")


class Interrupted(LabError):
    exit_status = 130


@dataclass
class Session:
    """One invocation of the command line."""

    json: bool
    passed_on: list[str] = field(default_factory=list)  # The words after two dashes.
    workspace_option: str | None = None
    run: "Run | None" = None  # The run being followed, which Ctrl-C leaves alive.
    go_on: str | None = None  # How to go on after Ctrl-C, where there is more than one run.

    @functools.cached_property
    def workspace(self) -> Workspace:
        return Workspace.find(self.workspace_option)

    def serve(self, call: "Callable[[Service], Awaitable[T]]", interactive: bool = True) -> T:
        import asyncio

        from agent.service import Service

        async def with_service() -> T:
            async with Service(self.workspace.root, ask=terminal() if interactive else None) as service:
                return await call(service)

        return asyncio.run(with_service())

    def show(self, value: object, for_people: Callable[[], object]) -> None:
        if self.json:
            print_json(value)
        else:
            for_people()

    def interruption(self) -> LabError:
        if self.go_on:
            going = f" Run {self.run.id} goes on." if self.run and not self.run.ended else ""
            return Interrupted("interrupted", f"Interrupted.{going}", self.go_on)
        if self.run is None:
            return Interrupted("interrupted", "Interrupted.", "Any run that had started goes on: gpu-experiment runs")
        hint = f"Pick it up: `gpu-experiment wait {self.run.id}`. End it: `gpu-experiment cancel {self.run.id}`."
        message = f"Detached. The run goes on, on host {self.run.host}."
        if not self.run.placement.accepted:
            message = "Interrupted, perhaps before the run reached its host. It is stored, and `wait` starts it."
        error = Interrupted("interrupted", message, hint)
        error.context = {"id": self.run.id}
        return error


def command(name: str) -> Callable[[Callable[..., int | None]], click.Command]:
    """A command with the shared options. It gets the session first, and returns its exit status."""

    def decorate(function: Callable[..., int | None]) -> click.Command:
        @functools.wraps(function)
        def invoke(workspace: str | None, as_json: bool, **options: Any) -> int | None:
            session: Session = click.get_current_context().obj
            session.workspace_option = workspace or session.workspace_option
            session.json = as_json
            return function(session, **options)

        made = click.command(name)(invoke)
        made.params.append(click.Option(["--workspace"], metavar="DIR", help="Default: the nearest one upward."))
        made.params.append(click.Option(["--json", "as_json"], is_flag=True, help="Print one JSON value."))
        return made

    return decorate


def settings(context: click.Context, option: click.Parameter, pairs: tuple[str, ...]) -> dict[str, str]:
    """The callback of an option that takes K=V, any number of times."""
    split = [(pair if "=" in pair else pair.replace("＝", "=", 1)).partition("=") for pair in pairs]
    if not all(name.strip() and equals for name, equals, _ in split):
        examples = {"env": "SEED=1", "metrics": r"'loss=loss: (\S+)'", "better": "score=higher"}
        example = examples.get(str(option.name).partition("_")[0], "ops=[1,10]")
        raise click.BadParameter(f"write it as NAME=VALUE, such as {option.opts[0]} {example}.")
    return {name.strip(): value for name, _, value in split}


def print_json(value: object) -> None:
    readable = (sys.stdout.encoding or "").lower().replace("-", "") == "utf8"
    print(json.dumps(value, indent=2, ensure_ascii=not readable, allow_nan=False))


def terminal() -> Callable[[str, bool], str] | None:
    """A way to ask the person, if there is one."""
    return _ask if sys.stdin and sys.stdin.isatty() else None


def _ask(prompt: str, secret: bool) -> str:
    import getpass

    # asyncio's own handler would leave Ctrl-C unanswered until the line is finished.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        if secret:
            return getpass.getpass(prompt)
        print(prompt, end="", file=sys.stderr, flush=True)
        return input()
    except EOFError:
        raise KeyboardInterrupt from None
    finally:
        signal.signal(signal.SIGINT, handler)
