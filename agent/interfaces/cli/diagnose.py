"""Commands about the hardware and its use: `validate`, `report` and `watch`."""

import asyncio
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import click
from rich.live import Live
from rich.text import Text

from agent.core.profile import load_profile
from agent.core.text import printable
from agent.interfaces.cli.hosts import state_in_words
from agent.interfaces.cli.options import detach_option, given, host_option, run_id_argument, spec_options
from agent.interfaces.cli.output import say
from agent.interfaces.cli.runs import report_run
from agent.interfaces.cli.session import Session, command
from agent.service import Service
from agent.workflows.monitor import as_text, bar
from gpuexp.units import quantity

SLURM_INTERVAL_S, RETRY_S = 10, 15
# Trying again after one of these could lock the account.
LOGIN_REFUSED_KINDS = frozenset(
    {"login", "password", "algorithms", "terminal_only", "host_key_unknown", "host_key_changed", "host_key_revoked"}
)


@command
@host_option
@click.option("--minutes", metavar="N", type=float, help="How long to test. Default: 5 on a GPU, 0.5 on a CPU.")
@spec_options(
    only="gpus gpu_type lang allow_busy",
    gpus="How many GPUs to test. Default: all; on Slurm, the profile's number.",
    allow_busy="Start even on a busy GPU. Its speed is then not judged.",
)
@detach_option
async def validate_command(session: Session, **typed: Any) -> int:
    """Test each GPU's speed, power, cooling and memory. Exit with 1 if the verdict is FAIL."""
    return report_run(session, await session.service.validate(**given(typed), progress=session.progress))


@command
@run_id_argument
@click.option(
    "--bundle", metavar="[FILE]", is_flag=False, flag_value="", help="Pack it for a help desk. Default: ID.tar.gz."
)
async def report_command(session: Session, run_id: str, bundle: str | None) -> None:
    """Show how much CPU, memory and GPU a run used, and what to change."""
    if bundle == "":
        bundle = f"{(await session.service.stored(run_id)).id}.tar.gz"
    made = await session.service.report(run_id, bundle=bundle and Path(bundle).expanduser())
    packed = f"\n\nWrote {bundle}. Known secrets are masked, but read it before you send it." if bundle else ""
    session.show(made, lambda: say(as_text(made) + packed))


@command
@click.argument("host", required=False)
@click.option(
    "--interval", metavar="SECONDS", type=click.FloatRange(0.5, 3600), default=2, help="Between updates. Default: 2."
)
@click.option("--once", is_flag=True, help="Print the view once and exit.")
def watch_command(session: Session, host: str | None, interval: float, once: bool) -> None:
    """Show a live view of the GPUs and runs on one host, or on all, until Ctrl-C."""

    async def watch() -> None:
        service = session.service
        names = [load_profile(session.workspace, host).name] if host else [one["name"] for one in await service.hosts()]
        if not (once or session.json) and sys.stdout.isatty() and os.environ.get("TERM") != "dumb":
            return await _watch_live(service, names, interval)
        seen = await asyncio.gather(*map(service.look, names))
        session.show(seen, lambda: say(_board(seen)))

    with suppress(KeyboardInterrupt):
        session.serve(watch)


async def _watch_live(service: Service, names: list[str], interval_s: float) -> None:
    """Ask each host at its own pace, so that one that is switched off does not hold up the rest."""
    seen = {name: await service.look(name) for name in names}  # One by one, since a login may ask a question.

    def view() -> Text:
        return Text(
            f"{printable(_board(list(seen.values())))}\n\nCtrl-C closes this view. Runs continue.", no_wrap=True
        )

    async def poll(name: str) -> None:
        while seen[name].get("kind") not in LOGIN_REFUSED_KINDS:
            least_s = RETRY_S if seen[name].get("kind") else SLURM_INTERVAL_S if seen[name]["cluster"] else 0
            await asyncio.sleep(max(interval_s, least_s))
            seen[name] = await service.look(name)
            live.update(view(), refresh=True)

    with Live(view(), auto_refresh=False) as live:
        await asyncio.gather(*map(poll, names))
        await asyncio.Event().wait()


def _board(hosts: list[dict[str, Any]]) -> str:
    return "\n\n".join("\n".join(_host_lines(host)) for host in hosts)


def _host_lines(host: dict[str, Any]) -> Iterator[str]:
    yield f"Host {host['host']}: {state_in_words(host['state'])}" + (f". {host['error']}" if host["error"] else "")
    yield from map(_gpu_line, host["gpus"])
    for kind in (host["cluster"] or {}).get("gpu_types", []):
        yield f"  {kind['type'] or 'GPUs'}: {kind['free']} of {kind['total']} free"
    for run in host["runs"]:
        facts = [run["state"], run["job_id"] and f"job {run['job_id']}", run["reason"]]
        yield f"  {run['id']}: {', '.join(filter(None, facts))}"
        for node in run["nodes"]:
            used = f"{node['node']}: {node['cpu_cores']} cores, {node['memory_mib'] or 0:,.0f} MiB"
            yield "  " + bar("CPU", node["cpu_cores"], node["cores"], used)
            if host["cluster"]:  # A cluster's GPUs are seen only from inside the job.
                yield from (f"  {_gpu_line(gpu)}" for gpu in node["gpus"])
        if run["last_line"]:
            yield f"    > {run['last_line'][:150]}"


def _gpu_line(gpu: dict[str, Any]) -> str:
    sizes = [mib for mib in (gpu["memory_used_mib"], gpu["memory_total_mib"]) if mib is not None]
    memory = " of ".join(quantity(mib * 2**20, "bytes") for mib in sizes)
    sensors = [f"{gpu[key]:.0f} {unit}" for key, unit in (("temperature_c", "°C"), ("power_w", "W")) if gpu[key]]
    detail = ", ".join(filter(None, [gpu.get("name"), gpu.get("state"), memory, *sensors]))
    line = bar(f"GPU {gpu['index']}", gpu["utilization_pct"], 100, detail)
    return line if gpu["utilization_pct"] is not None else f"{line} load; {detail}"
