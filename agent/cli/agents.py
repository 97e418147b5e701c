"""An agent's ways in: `chat`, `serve` and `skill install`."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from agent.cli.common import Session, command, print_json, terminal
from agent.errors import LabError, UsageError
from agent.workspace import is_workspace

if TYPE_CHECKING:
    from agent.chat.session import Chat
    from agent.service import Service

TOKEN_VARIABLE = "GPU_EXPERIMENT_TOKEN"


@command("chat")
@click.argument("words", metavar="[MESSAGE]", nargs=-1)
@click.option("--continue", "resume", is_flag=True, help="Go on with the last conversation.")
@click.option("--model", metavar="NAME", help="Default: `model` in gpu-experiment.toml.")
def chat(session: Session, words: tuple[str, ...], resume: bool, model: str | None) -> int:
    """Say what you want, in one message or a conversation. "跑GPU实验 cuda graph" needs no API key."""
    from agent.chat.session import Chat
    from agent.cli.display import Terminal

    if session.json and not words:
        raise UsageError("usage", "--json needs a message.", 'Try: gpu-experiment chat "gpu test" --json')

    async def talk(service: "Service") -> int:
        conversation = Chat(service, Terminal(session), terminal(), resume, model)
        if not words:
            return await _converse(conversation)
        answer = await conversation.send(" ".join(words))
        if session.json:
            print_json(answer.as_json())
        return int(answer.failed)

    return session.serve(talk)


async def _converse(conversation: "Chat") -> int:
    import asyncio
    import threading

    def read_line(loop: asyncio.AbstractEventLoop, line: "asyncio.Future[bytes]") -> None:
        with open(sys.stdin.fileno(), "rb", buffering=0, closefd=False) as stdin:
            loop.call_soon_threadsafe(line.set_result, stdin.readline())

    while True:
        print("> " if terminal() else "", end="", file=sys.stderr, flush=True)
        # In a thread, so that connections stay alive; a daemon, so that Ctrl-C need not wait for Enter.
        loop = asyncio.get_running_loop()
        line = loop.create_future()
        threading.Thread(target=read_line, args=(loop, line), daemon=True).start()
        message = (await line).decode(errors="replace")
        if message.strip().lower() in ("exit", "quit", "退出") or not message:
            return 0
        try:
            if message.strip():
                await conversation.send(message.strip())
        except LabError as error:
            print(error.message, error.hint, sep="\n", file=sys.stderr)


@command("serve")
@click.option("--http", "port", metavar="PORT", type=click.IntRange(0, 65535), help="Serve HTTP instead of stdio.")
@click.option("--bind", metavar="ADDRESS", default="127.0.0.1", help="Default: 127.0.0.1.")
@click.option("--allow-host", "hosts", metavar="NAME", multiple=True, help="A name by which clients reach it.")
def serve(session: Session, port: int | None, bind: str, hosts: tuple[str, ...]) -> None:
    """Serve the tools over MCP. HTTP needs the bearer token in GPU_EXPERIMENT_TOKEN, or prints a new one."""
    if port is None:
        from agent.server.app import serve_stdio

        return session.serve(serve_stdio, interactive=False)
    import secrets

    from agent.server.http import listen, serve_http

    listener = listen(bind, port)
    print(
        f"Serving MCP at http://{f'[{bind}]' if ':' in bind else bind}:{listener.getsockname()[1]}/mcp", file=sys.stderr
    )
    token = os.environ.get(TOKEN_VARIABLE) or secrets.token_urlsafe(32)
    if not os.environ.get(TOKEN_VARIABLE):
        print(f"Bearer token, until this server stops: {token}", file=sys.stderr)
    session.serve(lambda service: serve_http(service, listener, token, hosts), interactive=False)


@command("install")
@click.option("--dir", "folder", metavar="DIR", help="A skills folder. Default: .claude/skills in the workspace.")
@click.option("--force", is_flag=True, help="Replace a SKILL.md that differs.")
def install(session: Session, folder: str | None, force: bool) -> None:
    """Teach a coding agent the triggers, and have Claude Code load MEMORY.md."""
    from agent.skill import install_rule, install_skill

    root = session.workspace.root
    path = install_skill(Path(folder).expanduser().absolute() if folder else root / ".claude/skills", force)
    if folder and not is_workspace(root):  # A skill for every project is installed from anywhere.
        rule, said = None, "To have MEMORY.md loaded too, run `gpu-experiment skill install` in your workspace."
    else:
        rule = str(install_rule(session.workspace))
        said = f"Wrote {rule}, which has Claude Code load MEMORY.md when it starts in {root}."
    session.show({"path": str(path), "rule": rule}, lambda: click.echo(f"Wrote {path}\n{said}"))


COMMANDS = (chat, serve, click.Group("skill", [install], help="Install the agent skill."))
