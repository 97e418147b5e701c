"""The command line's entry point. A command's module is imported only when the command is used."""

import gc
import os
import sys
from collections import UserDict
from importlib import import_module
from typing import Any, NoReturn

import click

from agent import require_unix
from agent.core.errors import LabError, UsageError, storage_errors
from agent.interfaces.cli.session import Session, print_json

# By topic, each command's module and its line in `--help`. The module has it as `NAME_command`.
TOPICS = {
    "Start runs": {
        "list": ("catalog", "List the experiments, or one experiment's parameters."),
        "run": ("runs", "Run an experiment or your own program, and write its note."),
        "sweep": ("studies", "Find the best settings, on a grid or by a search."),
        "optimize": ("optimize", "Let a model speed up your code, and keep only real gains."),
        "new": ("catalog", "Create an experiment of your own from a template."),
    },
    "Follow runs": {
        "ui": ("views", "Open the runs in your browser, with live curves."),
        "runs": ("views", "List runs with their settings and figures; filter and sort them."),
        "show": ("views", "Print a run's note."),
        "status": ("runs", "Show a run's state and findings."),
        "logs": ("runs", "Print a run's output."),
        "wait": ("runs", "Wait for a run to end, then write its note."),
        "fetch": ("runs", "Download a run's files."),
        "cancel": ("runs", "Stop a run."),
    },
    "Check results": {
        "search": ("search", "Search your notes and findings."),
        "reread": ("runs", "Read a stored run's output again, with another --metric."),
        "diff": ("views", "Show what differs between two runs."),
        "compare": ("studies", "Test whether B is really better or worse than A."),
        "verify": ("studies", "Repeat a run, and see whether its findings reproduce."),
        "audit": ("notes", "Check the notes and MEMORY.md against the stored runs."),
        "forget": ("notes", "Retract a run's findings."),
    },
    "Find what is slow or faulty": {
        "report": ("diagnose", "Show how much CPU, memory and GPU a run used."),
        "analyze": ("analyze", "Get advice from a profiler's or GPU tool's saved output."),
        "validate": ("diagnose", "Test each GPU's speed, power, cooling and memory."),
        "watch": ("diagnose", "Show a live view of GPUs and runs."),
    },
    "Work with hosts": {
        "host": ("hosts", "Add, list, choose and trust hosts."),
        "check": ("hosts", "Show a host's GPUs, free disk space and software."),
        "push": ("hosts", "Upload a data set to a host."),
        "exec": ("hosts", "Run one shell command on a host."),
        "shell": ("hosts", "Open a shell on a host."),
        "clean": ("hosts", "Free disk space on a host."),
    },
    "Work with AI agents": {
        "chat": ("agents", "Ask for an experiment in plain English or Chinese."),
        "serve": ("agents", "Start the MCP server."),
        "skill": ("agents", "Teach a coding agent to use gpu-experiment."),
        "tool": ("agents", "Call an MCP tool from the shell, with JSON."),
    },
}


class _LazyCommands(UserDict[str, Any]):
    def __getitem__(self, name: str) -> Any:
        module, _ = self.data[name]
        require_unix()  # On Windows the import would fail.
        return getattr(import_module(f"agent.interfaces.cli.{module}"), f"{name}_command")


class _GroupByTopic(click.Group):
    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for topic, commands in TOPICS.items():
            with formatter.section(topic):
                formatter.write_dl([(f"{name:8}", summary) for name, (_, summary) in commands.items()])


@click.group(
    cls=_GroupByTopic,
    commands=_LazyCommands(entry for commands in TOPICS.values() for entry in commands.items()),
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.option("--workspace", metavar="DIR", help="The folder with your hosts, notes and MEMORY.md.")
@click.version_option(package_name="gpu-experiment")
@click.pass_obj
def cli(session: Session, workspace: str | None) -> None:
    """Run a GPU experiment on any host, and get a lab note whose figures can be trusted.

    Start with: gpu-experiment run gpu_cuda_graph_deep
    """
    session.workspace_option = workspace


def main() -> NoReturn:
    gc.set_threshold(500_000)  # Imports make many objects and no garbage.
    words = sys.argv[1:]
    ours = words[: words.index("--")] if "--" in words else words
    session = Session(json="--json" in ours, after_dashes=words[len(ours) + 1 :])
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with storage_errors():
            status = cli.main(words or ["--help"], "gpu-experiment", standalone_mode=False, obj=session)
    except click.UsageError as error:
        status = _fail(session, _as_lab_error(error))
    except LabError as error:
        status = _fail(session, error)
    except (click.Abort, KeyboardInterrupt):
        status = _fail(session, session.interruption())
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Otherwise the flush at exit fails too.
        status = 141
    gc.freeze()  # Otherwise the collector scans every object several times at exit.
    sys.exit(status or 0)


def _as_lab_error(error: click.UsageError) -> LabError:
    name = error.ctx and error.ctx.info_name
    hint = f"See: {error.ctx.command_path if error.ctx else 'gpu-experiment'} --help"
    if isinstance(error, click.exceptions.NoArgsIsHelpError):
        return UsageError("usage", f"`{name}` needs a subcommand.", hint)
    if isinstance(error, click.NoSuchOption) and name in ("run", "sweep", "optimize"):
        hint = f"Put your script's own arguments after two dashes: {name} train.py -- --epochs 3. {hint}"
    if isinstance(error, click.NoSuchOption) and name == "exec":
        hint = f"Put the command after two dashes: exec HOST -- ls -l. {hint}"
    return UsageError("usage", error.format_message(), hint)


def _fail(session: Session, error: LabError) -> int:
    if session.json:
        print_json(error.as_json())
    else:
        print(error.message, error.hint, sep=" " if error.kind == "platform" else "\n", file=sys.stderr)
    return error.exit_status
