"""What every command shares: `--json`, `--workspace`, the service, and questions at the terminal."""

import functools
import getpass
import inspect
import json
import os
import signal
import sys
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

import click

from agent.core.errors import LabError
from agent.core.workspace import Workspace

if TYPE_CHECKING:
    from agent.core.events import Progress
    from agent.core.run import Run
    from agent.service import Service

T = TypeVar("T")


class Interrupted(LabError):
    exit_status = 130


@dataclass
class Session:
    """One invocation of the command line. `service` and `progress` exist only inside `serve`."""

    json: bool
    after_dashes: list[str] = field(default_factory=list)
    workspace_option: str | None = None
    run: "Run | None" = None  # The run being followed, which Ctrl-C leaves running.
    resume_hint: str | None = None  # What to do after Ctrl-C, for a command that is more than one run.
    service: "Service" = field(init=False, repr=False)
    progress: "Progress" = field(init=False, repr=False)

    @functools.cached_property
    def workspace(self) -> Workspace:
        return Workspace.find(self.workspace_option)

    def serve(self, work: Callable[[], Awaitable[T]], interactive: bool = True) -> T:
        """Run `work` with an open service. These imports take longer than all of `list` or `search`."""
        import asyncio

        from agent.interfaces.cli.terminal import Terminal
        from agent.service import Service

        async def with_service() -> T:
            self.progress = Terminal(self)
            async with Service(self.workspace.root, ask=asker() if interactive else None) as self.service:
                return await work()

        return asyncio.run(with_service())

    def show(self, result: Any, as_text: Callable[[], object]) -> None:
        if self.json:
            print_json(result)
        else:
            as_text()

    def path(self, stored: str) -> str:
        """Return a path in the workspace as seen from the current folder."""
        return os.path.relpath(self.workspace.root / stored)

    def interruption(self) -> LabError:
        """Return the error for Ctrl-C, which says what is still running."""
        run = self.run
        if self.resume_hint:
            running = f" Run {run.id} is still running." if run and not run.ended else ""
            return Interrupted("interrupted", f"Interrupted.{running}", self.resume_hint)
        if run is None:
            return Interrupted("interrupted", "Interrupted.", "Runs that had started continue: gpu-experiment runs")
        message = f"Interrupted. The run continues on host {run.host}."
        hint = f"To follow it: `gpu-experiment wait {run.id}`. To stop it: `gpu-experiment cancel {run.id}`."
        if run.ended:
            message, hint = "Interrupted. The run has ended.", f"For its results: gpu-experiment wait {run.id}"
        elif not run.placement.accepted:
            message = "Interrupted. The run may not have reached its host; if so, `wait` starts it."
        error = Interrupted("interrupted", message, hint)
        error.context = {"id": run.id}
        return error


def command(function: Callable[..., Any]) -> click.Command:
    """Make a command from `NAME_command`, which takes the session first and returns its exit status.

    An async function runs inside `Session.serve`.
    """

    @functools.wraps(function)
    def invoke(workspace: str | None, as_json: bool, **options: Any) -> Any:
        session: Session = click.get_current_context().obj
        session.workspace_option = workspace or session.workspace_option
        session.json = as_json
        call = functools.partial(function, session, **options)
        return session.serve(call) if inspect.iscoroutinefunction(function) else call()

    made = click.command(invoke)
    made.params += [
        click.Option(["--workspace"], metavar="DIR", help="The folder with your notes. Default: the nearest one."),
        click.Option(["--json", "as_json"], is_flag=True, help="Print the result as JSON."),
    ]
    return made


def print_json(value: object) -> None:
    """Print a value as JSON, and any result in it by its `as_json`."""
    is_utf8 = (sys.stdout.encoding or "").lower().replace("-", "") == "utf8"
    print(json.dumps(value, indent=2, ensure_ascii=not is_utf8, allow_nan=False, default=lambda it: it.as_json()))


def asker() -> Callable[[str, bool], str] | None:
    """Return a function that asks the user a question, or None without a terminal."""
    return _ask if sys.stdin and sys.stdin.isatty() else None


def _ask(prompt: str, secret: bool) -> str:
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
