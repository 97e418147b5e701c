"""Commands for hosts: `check`, `clean` and `host add`, `list`, `use` and `trust`."""

import sys
from typing import Any

import click

from agent.cli.common import Session, command, terminal
from agent.errors import HostError, UsageError


@command("check")
@click.argument("name", metavar="[HOST]", required=False)
@click.option("--host", "option", hidden=True)
@click.option("--script", metavar="FILE", help="Name the imports that the host lacks; exit 1 if any.")
@click.option("--root", metavar="DIR", help="With --script: the project's folder, as for `run`.")
def check(session: Session, name: str | None, option: str | None, **of_script: Any) -> int:
    """Show a host's GPUs, disk, Python, torch and nvcc. Exit 3 if it cannot be used now."""
    from agent.cli.display import Terminal, show_check

    try:
        report = session.serve(lambda service: service.check(name or option, **of_script, progress=Terminal(session)))
    except HostError as error:
        if error.context.get("python") and not session.json:
            show_check(error.context)
        raise
    session.show(report, lambda: show_check(report))
    return int(bool(report["missing_imports"]))


@command("clean")
@click.argument("name", metavar="[HOST]", required=False)
@click.option("--data", metavar="NAME", help="Remove this data set instead.")
def clean(session: Session, name: str | None, data: str | None) -> None:
    """Remove from a host the runs that have been fetched whole."""
    from agent.cli.display import say
    from gpuexp.units import quantity

    done = session.serve(lambda service: service.clean(name, data=data))
    lines = [f"Kept {run['id']}: {run['reason']}" for run in done["kept"]]
    what = data or f"{len(done['removed'])} run(s)"
    lines.append(f"Removed {what} from {done['host']}: {quantity(done['freed_bytes'], 'bytes')}.")
    session.show(done, lambda: say("\n".join(lines)))


def _refuse_more(context: click.Context, argument: click.Parameter, words: tuple[str, ...]) -> None:
    """click's own message would repeat them, and rental sites show the password next to the line."""
    if words:
        hint = "Put the whole line in quotes. A password is asked for separately, or named with --password-env."
        raise UsageError("usage", "`host add` takes a name and one SSH line, and was given more.", hint)


@command("add")
@click.argument("name")
@click.argument("line", metavar="'ssh -p PORT USER@ADDRESS'")
@click.argument("rest", nargs=-1, metavar="", callback=_refuse_more, expose_value=False)
@click.option("--like", metavar="EXAMPLE", help="Start a new profile from a shipped one, such as a16.")
@click.option("--conda", metavar="ENV", help="Use this conda environment.")
@click.option("--device", type=click.Choice(["cuda", "mps", "cpu", "auto"]), help="Default: cuda.")
@click.option("--client", type=click.Choice(["asyncssh", "openssh"]), help="openssh shares one login.")
@click.option("--password-env", metavar="VAR", help="The variable that holds the password.")
@click.option("--install-key/--no-install-key", default=None, help="Default: ask, at a terminal.")
def add(
    session: Session, name: str, line: str, like: str | None, conda: str | None, install_key: bool | None, **keys: Any
) -> None:
    """Add a host from its SSH line, or point a known one at a new rental."""
    import asyncio

    from agent.cli.display import say
    from agent.hosts.enrol import Enrolment

    settings = {key: value for key, value in keys.items() if value is not None}
    added = asyncio.run(Enrolment(session.workspace, name, terminal()).add(line, settings, like, conda, install_key))

    def for_people() -> None:
        say(f"Saved {added['path']}.")
        for environment in added["environments"]:
            used = " (in use)" if environment["setup"] == added["setup"] else ""
            say(f"  conda environment {environment['name']}: torch {environment['torch']}{used}")
        if added["key"]:
            say(f"  key: {added['key']}")
        say(f"  workdir: {added['workdir']}")
        say(f"Next: gpu-experiment check {name}")

    for warning in added["warnings"]:
        print(warning, file=sys.stderr)
    session.show(added, for_people)


@command("list")
def list_hosts(session: Session) -> None:
    """List the hosts; * marks the default."""
    from agent.cli.display import table
    from agent.hosts.profile import describe_hosts

    hosts = describe_hosts(session.workspace)
    rows = [
        ("*" * host["default"], host["name"], host.get("device"), host.get("error") or host["endpoint"])
        for host in hosts
    ]
    session.show(hosts, lambda: table(("", "name", "device", "where"), rows))


@command("use")
@click.argument("name")
def use(session: Session, name: str) -> None:
    """Make a host the default."""
    from agent.hosts.profile import set_default_host

    set_default_host(session.workspace, name)
    session.show({"name": name, "default": True}, lambda: click.echo(f"The default host is now {name}."))


@command("trust")
@click.argument("name")
def trust(session: Session, name: str) -> None:
    """Accept the key that a host shows now, after a new rental."""
    import asyncio

    from agent.hosts.profile import load_profile
    from agent.hosts.ssh_client import trust_host

    profile = load_profile(session.workspace, name)
    if profile.kind != "ssh":
        raise UsageError("profile", f"Host {name} is not reached over SSH, so it has no key.", "Name an SSH host.")
    fingerprint = asyncio.run(trust_host(session.workspace, profile, terminal(), {}))
    session.show({"name": name, "fingerprint": fingerprint}, lambda: click.echo(f"{name} is trusted: {fingerprint}"))


COMMANDS = (check, clean, click.Group("host", [add, list_hosts, use, trust], help="Add, list, choose and trust hosts."))
