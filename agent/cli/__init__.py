"""The command line: parse, call, print. Commands import what they need, so `--help` and `list` start fast."""

import gc
import os
import sys
from typing import NoReturn

import click

from agent import require_unix
from agent.cli import agents, analyze, box, compare, health, hosts, lab, notebook, runs, search, start, sweep
from agent.cli.common import Session, print_json
from agent.errors import LabError, UsageError, storage_errors

TOPICS = {
    "Run": "list run sweep new",
    "Follow a run": "runs status logs wait fetch cancel",
    "Weigh the results": "search compare verify audit forget",
    "Find what is slow or unhealthy": "report analyze validate watch",
    "Hosts": "host check push exec shell clean",
    "Agents": "chat serve skill tool",
}


class _ByTopic(click.Group):
    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for topic, names in TOPICS.items():
            with formatter.section(topic):
                formatter.write_dl(
                    [(f"{name:8}", self.commands[name].get_short_help_str(120)) for name in names.split()]
                )


@click.group(cls=_ByTopic, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.option("--workspace", metavar="DIR", help="The folder with your hosts, notes and MEMORY.md.")
@click.version_option(package_name="gpu-experiment")
@click.pass_obj
def cli(session: Session, workspace: str | None) -> None:
    """Run a GPU experiment on any host, and get a lab note whose figures can be trusted.

    Start with: gpu-experiment run gpu_cuda_graph_deep
    """
    require_unix()
    session.workspace_option = workspace


for _module in (lab, start, sweep, runs, compare, notebook, search, health, analyze, box, hosts, agents):
    for _command in _module.COMMANDS:
        cli.add_command(_command)


def main() -> NoReturn:
    gc.set_threshold(50_000)  # Imports make many objects and no garbage.
    words = sys.argv[1:]
    ours = words[: words.index("--")] if "--" in words else words
    session = Session(json="--json" in ours, passed_on=words[len(ours) + 1 :])
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with storage_errors():
            status = cli.main(words or ["--help"], "gpu-experiment", standalone_mode=False, obj=session)
    except click.UsageError as error:
        status = _fail(session, _as_lab_error(error, words))
    except LabError as error:
        status = _fail(session, error)
    except (click.Abort, KeyboardInterrupt):
        status = _fail(session, session.interruption())
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Or the flush at exit fails too.
        status = 141
    gc.freeze()  # Or the exit would walk them all, several times.
    sys.exit(status or 0)


def _as_lab_error(error: click.UsageError, words: list[str]) -> LabError:
    hint = f"See: {error.ctx.command_path if error.ctx else 'gpu-experiment'} --help"
    if isinstance(error, click.exceptions.NoArgsIsHelpError):
        return UsageError("usage", "A command is missing.", hint)
    if isinstance(error, click.NoSuchOption) and {"run", "sweep"} & set(words):
        hint = f"A script's own arguments go after two dashes: run train.py -- --epochs 3. {hint}"
    if isinstance(error, click.NoSuchOption) and "exec" in words:
        hint = f"The command goes after two dashes: exec HOST -- ls -l. {hint}"
    return UsageError("usage", error.format_message(), hint)


def _fail(session: Session, error: LabError) -> int:
    if session.json:
        print_json(error.as_json())
    else:
        print(error.message, error.hint, sep=" " if error.kind == "platform" else "\n", file=sys.stderr)
    return error.exit_status
