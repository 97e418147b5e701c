"""What `watch` draws."""

import asyncio
from typing import Any, NoReturn

from agent.logs import printable
from agent.results.reporting import bar, memory_bar
from agent.service import Service

SLURM_INTERVAL_S, RETRY_S = 10, 15
# Asking again after one of these could lock the account.
_REFUSALS = (
    "host_key_unknown",
    "algorithms",
    "terminal_only",
    "password",
    "login",
    "host_key_changed",
    "host_key_revoked",
)


def _gpu(gpu: dict[str, Any], *words: object) -> str:
    sensors = [f"{gpu[key]:.0f} {unit}" for key, unit in (("temperature_c", "°C"), ("power_w", "W")) if gpu[key]]
    memory = memory_bar("", gpu["memory_used_mib"], gpu["memory_total_mib"]).rpartition("  ")[2]
    detail = ", ".join(map(str, filter(None, [*words, memory, *sensors])))
    line = bar(f"GPU {gpu['index']}", gpu["utilization_pct"], 100, detail)
    return line if gpu["utilization_pct"] is not None else f"{line} load; {detail}"


def board(hosts: list[dict[str, Any]]) -> str:
    lines = []
    for host in hosts:
        lines += ["", f"{host['host']}: {host['state']}" + (f". {host['error']}" if host["error"] else "")]
        lines += [_gpu(gpu, gpu["name"], gpu["state"]) for gpu in host["gpus"]]
        for kind in (host["cluster"] or {}).get("gpu_types", []):
            lines += [f"  {kind['type'] or 'GPUs'}: {kind['free']} of {kind['total']} free"]
        for run in host["runs"]:
            notes = [run["state"], run["job_id"] and f"job {run['job_id']}", run["reason"]]
            lines += [f"  {run['id']}: {', '.join(filter(None, notes))}"]
            for node in run["nodes"]:
                used = f"{node['node']}: {node['cpu_cores']} cores, {node['memory_mib'] or 0:,.0f} MiB"
                lines += ["  " + bar("CPU", node["cpu_cores"], node["cores"], used)]
                # A cluster's GPUs are seen only from inside the job.
                lines += ["  " + _gpu(gpu) for gpu in node["gpus"] if host["cluster"]]
            lines += [f"    > {run['last_line'][:150]}"] * bool(run["last_line"])
    return "\n".join(lines[1:])


async def follow(service: Service, names: list[str], interval_s: float) -> NoReturn:
    """Each host is asked at its own pace, so that one that is switched off does not hold up the rest."""
    from rich.live import Live
    from rich.text import Text

    # One by one at first, since a login may ask a question.
    seen = {name: await service.look(name) for name in names}

    def view() -> Text:
        return Text(printable(board(list(seen.values()))) + "\n\nCtrl-C ends this view, and no run.", no_wrap=True)

    async def ask(name: str) -> None:
        while seen[name].get("kind") not in _REFUSALS:
            slowest = RETRY_S if seen[name].get("kind") else SLURM_INTERVAL_S if seen[name]["cluster"] else 0
            await asyncio.sleep(max(interval_s, slowest))
            seen[name] = await service.look(name)
            live.update(view(), refresh=True)

    with Live(view(), auto_refresh=False) as live:
        await asyncio.gather(*map(ask, names))
        await asyncio.Event().wait()
    raise AssertionError("only Ctrl-C ends the view")
