"""Commands for hosts: `check`, `clean`, `push`, `exec`, `shell`, and `host` with its subcommands."""

import os
import re
import shlex
from contextlib import closing
from typing import Any

import click

from agent.core.errors import HostError, UsageError
from agent.core.profile import describe_hosts, load_profile, set_default_host
from agent.core.text import counted
from agent.hosts.transports.base import LoginState
from agent.interfaces.cli.output import caution, labelled, next_step, say, table
from agent.interfaces.cli.session import Session, asker, command, print_json
from agent.interfaces.cli.terminal import Stdio
from agent.runs.upload.datasets import summary
from gpuexp.units import quantity

_STATES = {
    "held": "in use by another run, so a new run will queue",
    "busy": "in use by another program",
    "absent": "no GPU found",
    "broken": "not usable",
}


def state_in_words(state: str) -> str:
    return _STATES.get(state, state)


@command
@click.argument("name", metavar="[HOST]", required=False)
@click.option("--host", hidden=True)
@click.option(
    "--script", metavar="FILE", help="Also check that the host has this script's imports. Exit with 1 if not."
)
@click.option("--root", metavar="DIR", help="With --script: the project's folder, as for `run`.")
async def check_command(session: Session, name: str | None, host: str | None, **of_script: Any) -> int:
    """Show a host's GPUs, free disk space, Python, torch and nvcc. Exit with 3 if it cannot be used now."""
    try:
        report = await session.service.check(name or host, **of_script, progress=session.progress)
    except HostError as error:
        if error.context.get("python") and not session.json:
            show_check(error.context)
        raise
    session.show(report, lambda: show_check(report))
    return int(bool(report["missing_imports"]))


def show_check(report: dict[str, Any]) -> None:
    say(f"Host {report['host']}: {state_in_words(report['state'])}", bold=True)
    if report["cluster"]:
        _show_cluster(report["cluster"])
    elif report["gpus"]:
        table(("gpu", "name", "state", "memory used", "load", "temp", "power", ""), map(_gpu_row, report["gpus"]))
    elif report["device"] != "cuda":
        labelled("Device", f"{report['device']} ({report['cpu']})")
    driver = report["gpus"][0]["driver"] if report["gpus"] else None
    versions = {"torch": report["torch"], "CUDA": report["cuda"], "ROCm": report["hip"], "driver": driver}
    labelled("Python", report["python"] + "".join(f", {name} {one}" for name, one in versions.items() if one))
    labelled("nvcc", report["nvcc"] or "not found")
    labelled("Disk", f"{quantity(report['disk_free_bytes'], 'bytes')} free for {report['workdir']}")
    if modules := report["modules"]:
        shown = sorted(modules, key=lambda name: not re.search("cud|nv|rocm|torch|python|conda", name.lower()))[:12]
        more = f", and {len(modules) - len(shown)} more (--json lists them)" if len(modules) > len(shown) else ""
        labelled(
            "Modules",
            f"for `module load`: {', '.join(shown)}{more}; loaded: {', '.join(report['loaded_modules']) or 'none'}",
        )
    for data in report["data"]:
        labelled("Data", f"{data['name']}, {counted(data['files'], 'file')}, {quantity(data['bytes'], 'bytes')}")
    if missing := report["missing_imports"]:
        labelled("Imports", "missing " + ", ".join(f"{one['name']} (in {one['file']})" for one in missing), fg="red")
    elif missing is not None:
        labelled("Imports", "all are installed")
    for constraint in report["constraints"]:
        labelled("Limit", constraint)
    for warning in report["warnings"]:
        caution(warning)


def _show_cluster(cluster: dict[str, Any]) -> None:
    if cluster["name"]:
        labelled("Cluster", cluster["name"])
    if types := cluster["gpu_types"]:
        table(("gpu type", "free", "total"), ((one["type"] or None, one["free"], one["total"]) for one in types))
    elif cluster["gres"]:
        labelled("GPUs", "Slurm lists none in this partition")
    else:
        labelled("GPUs", "Slurm does not count GPUs here, so a GPU run takes whole nodes")
    columns = ("id", "state", "nodes", "reason", "name")
    table(columns, ([job[column] or None for column in columns] for job in cluster["jobs"]))


def _gpu_row(gpu: dict[str, Any]) -> list[object]:
    def reading(key: str, unit: str) -> str:
        return "unknown" if gpu[key] is None else quantity(round(gpu[key]), unit)

    memory = f"{reading('memory_used_mib', '')} / {reading('memory_total_mib', 'MiB')}"
    sensors = (reading("utilization_pct", "%"), reading("temperature_c", "°C"), reading("power_w", "W"))
    return [gpu["index"], gpu["name"], gpu["state"], memory, *sensors, gpu["reason"] or ""]


@command
@click.argument("name", metavar="[HOST]", required=False)
@click.option("--data", metavar="NAME", help="Remove this data set instead.")
async def clean_command(session: Session, name: str | None, data: str | None) -> None:
    """Free disk space on a host, by removing fully downloaded runs and the environments that no run is using."""
    done = await session.service.clean(name, data=data)
    lines = [f"Kept {run['id']}: {run['reason']}" for run in done["kept"]]
    what = data or counted(len(done["removed"]), "run")
    if done["environments"]:
        what += f" and {counted(done['environments'], 'environment')}"
    lines.append(f"Removed {what} from host {done['host']}, which freed {quantity(done['freed_bytes'], 'bytes')}.")
    session.show(done, lambda: say("\n".join(lines)))


@command
@click.argument("host")
@click.argument("folder", metavar="DIR")
@click.option("--name", metavar="NAME", help="The data set's name on the host. Default: the folder's name.")
async def push_command(session: Session, host: str, folder: str, name: str | None) -> None:
    """Upload a folder to a host as a data set. Only files that have changed are sent."""
    session.resume_hint = "The data already on the host is intact. Type the same command to resume."
    pushed = await session.service.push_data(folder, host, name=name, progress=session.progress)
    usage = f"To use it, add --data {shlex.quote(pushed['name'])} to `run`, or look in $GPU_EXPERIMENT_DATA."
    session.show(pushed, lambda: say(f"{summary(pushed)}.\n{usage}"))


@command
@click.argument("host")
@click.argument("words", metavar="-- CMD", nargs=-1, required=True)
async def exec_command(session: Session, host: str, words: tuple[str, ...]) -> int:
    """Run one command on a host, and exit with its status. To use pipes or variables, put all of CMD in quotes."""
    return await _attach(session, host, words[0] if len(words) == 1 else shlex.join(words))


@command
@click.argument("host", required=False)
async def shell_command(session: Session, host: str | None) -> int:
    """Open bash on a host, after the `setup` in its profile."""
    return await _attach(session, host, None)


async def _attach(session: Session, host: str | None, line: str | None) -> int:
    session.resume_hint = "The command was sent SIGHUP. For work that must outlive the connection, use `run --command`."
    with closing(Stdio(line is None and os.isatty(0) and not session.json, capture=session.json)) as console:
        done = await session.service.exec(line, host, console=console)
    if session.json:
        print_json(done)
    return int(done["exit_code"])


def _refuse_more(context: click.Context, argument: click.Parameter, words: tuple[str, ...]) -> None:
    """Refuse extra words without repeating them, as click would. Rental sites show the password beside the line."""
    if words:
        hint = "Put the whole line in quotes. A password is asked for separately, or named with --password-env."
        raise UsageError("usage", "`host add` takes only a name and one SSH line.", hint)


@command
@click.argument("name")
@click.argument("line", metavar="'ssh -p PORT USER@ADDRESS'")
@click.argument("rest", nargs=-1, metavar="", callback=_refuse_more, expose_value=False)
@click.option("--global", "for_all", is_flag=True, help="Make the host known in every project.")
@click.option("--like", metavar="EXAMPLE", help="Start from an example profile, such as a16.")
@click.option("--conda", metavar="ENV", help="Run in this conda environment.")
@click.option("--device", type=click.Choice(["cuda", "mps", "cpu", "auto"]), help="What to run on. Default: cuda.")
@click.option("--client", type=click.Choice(["asyncssh", "openssh"]), help="With openssh, commands share one login.")
@click.option("--password-env", metavar="VAR", help="The environment variable that holds the password.")
@click.option("--install-key/--no-install-key", default=None, help="Install an SSH key on the host. Default: ask.")
async def add_command(
    session: Session,
    name: str,
    line: str,
    like: str | None,
    conda: str | None,
    install_key: bool | None,
    for_all: bool,
    **keys: Any,
) -> None:
    """Add a host from the ssh command that logs in to it, or update a host whose address has changed."""
    from agent.hosts.add import HostSetup  # asyncssh is slow to load.

    settings = {key: value for key, value in keys.items() if value is not None}
    added = await HostSetup(session.workspace, name, asker(), for_all).add(line, settings, like, conda, install_key)
    for warning in added["warnings"]:
        session.progress.notice(warning)
    session.show(added, lambda: _show_added(name, added))


def _show_added(name: str, added: dict[str, Any]) -> None:
    say(f"Saved {added['path']}.")
    for environment in added["environments"]:
        used = " (in use)" if environment["setup"] == added["setup"] else ""
        say(f"  conda environment {environment['name']}: torch {environment['torch']}{used}")
    if added["key"]:
        say(f"  key: {added['key']}")
    say(f"  workdir: {added['workdir']}")
    next_step(f"gpu-experiment check {name}")


@command
def list_command(session: Session) -> None:
    """List the hosts, and show which is the default."""
    hosts, rows = describe_hosts(session.workspace), []
    for host in hosts:
        where = host.get("error") or host["endpoint"]
        marks = " ".join(f"({mark})" for mark in ("default", "global") if host[mark])
        rows.append([host["name"], host.get("device"), where, marks])
    session.show(hosts, lambda: table(("name", "device", "where", ""), rows))


@command
@click.argument("name")
def use_command(session: Session, name: str) -> None:
    """Make a host the default."""
    set_default_host(session.workspace, name)
    session.show({"name": name, "default": True}, lambda: say(f"The default host is now {name}."))


@command
@click.argument("name")
async def trust_command(session: Session, name: str) -> None:
    """Accept a host's new SSH key, for example after you rent it again."""
    from agent.hosts.transports.ssh.transport import trust_host  # asyncssh is slow to load.

    profile = load_profile(session.workspace, name)
    if profile.kind != "ssh":
        raise UsageError("profile", f"Host {name} does not use SSH, so it has no key to trust.", "Name an SSH host.")
    key = await trust_host(profile, LoginState(session.workspace, asker()))
    session.show({"name": name, "fingerprint": key}, lambda: say(f"The key of host {name} is now trusted: {key}"))


host_command = click.Group(
    "host", [add_command, list_command, use_command, trust_command], help="Add, list, choose and trust hosts."
)
