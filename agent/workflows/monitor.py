"""What is being used of the hardware: `watch` for a host now, and `report` for one run, also packed for a help desk."""

import asyncio
import io
import json
import os
import re
import tarfile
import time
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import Any

from agent.core.errors import LabError, UsageError
from agent.core.files import write_atomically
from agent.core.run import Run
from agent.core.secrets import known_secrets, masked
from agent.core.store import RunStore
from agent.core.text import decode, tail
from agent.core.workspace import Workspace
from agent.results.analysis.usage import usage_remarks
from agent.results.profiling import annotated_source
from agent.results.telemetry import Node, read_telemetry
from agent.results.usage import diagnose_use, job_usage, summarise
from agent.runs import check
from agent.runs.context import Context
from agent.runs.handle import RunHandle
from agent.workflows.publish import on_runs_ended, publish
from gpuexp.units import quantity

RECENT_RUNS = 200

BAR, LOG_LINES, MAX_SCRIPT_BYTES = 20, 200, 2**20
# A bundle goes to strangers, so mask anything with a token's prefix, even a name like hf_hub_download_timeout.
_LIKE_A_TOKEN = re.compile(
    r"\b(hf_|sk-|gh[pousr]_|github_pat_|glpat-|xox[abp]-|AKIA)[\w-]{16,}|(?<=Bearer )[\w.~+/=-]{8,}"
)


async def look(context: Context, host: str) -> dict[str, Any]:
    """A host that cannot be asked has an `error`, and its runs as last seen."""
    store = context.store
    recent = await asyncio.to_thread(lambda: list(islice(store.newest_first(), RECENT_RUNS)))
    handles = [RunHandle(context, run) for run in recent if run.host == host and not run.ended]
    seen: dict[str, Any] = {"host": host, "state": "unusable", "gpus": [], "cluster": None, "error": None}
    try:
        profile = context.profile(host)
        found = await context.on_host(profile, lambda client: client.survey())
        seen |= found.model_dump(include={"state", "gpus", "cluster"})
        seen["error"] = found.problem.message if found.problem and found.state != "busy" else None
        for handle in handles:
            await handle.refresh()
            await publish(handle)
        await on_runs_ended(context, [handle.run for handle in handles])
    except LabError as error:
        seen |= {"error": error.message, "kind": error.kind}
        seen["state"] = "offline" if check.state_after(error) == "offline" else seen["state"]
    return seen | {"runs": [await asyncio.to_thread(_now, handle.run, store) for handle in handles]}


def _now(run: Run, store: RunStore) -> dict[str, Any]:
    folder = store.folder(run.id)
    return {
        **run.model_dump(mode="json", include={"id", "experiment", "state", "reason", "job_id"}),
        "last_line": "".join(tail(folder / "log.txt", 1)),
        "nodes": [_latest(node) for node in read_telemetry(folder, only_latest=True)],
    }


def _latest(node: Node) -> dict[str, Any]:
    gpus = [
        {"index": gpu.about["index"], "memory_total_mib": gpu.fact("memory_total_mib")}
        | {key: gpu.latest(key) for key in ("utilization_pct", "memory_used_mib", "power_w", "temperature_c")}
        for gpu in node.gpus
    ]
    own = {key: node.latest(key) for key in ("cpu_cores", "memory_mib")}
    return {"node": node.name, "seconds": node.elapsed_s, "cores": node.cores, **own, "gpus": gpus}


def report_usage(run: Run, workspace: Workspace, bundle: str | os.PathLike[str] | None) -> dict[str, Any]:
    """Return a run whose `usage` and `advice` are as of now, even if it is still running."""
    folder = workspace.runs / run.id
    nodes = read_telemetry(folder)
    job = job_usage(run, nodes)
    run = run.model_copy(update={"usage": list(map(summarise, nodes)), "advice": diagnose_use(run, nodes, folder)})
    remarks = [remark.in_lang(run.lang) for remark in reversed(usage_remarks(job))]
    limit_s = job.time_limit_s or run.timeout_s
    sources = [asdict(file) for file in annotated_source(run, folder)]
    made = run.as_json() | {"time_limit_s": limit_s and float(limit_s), "remarks": remarks}
    made["sources"] = masked(sources, known_secrets(workspace)) if sources else []
    if bundle is not None:
        _write_bundle(run, made, workspace, Path(bundle))
        made["bundle"] = os.fspath(bundle)
    return made


def bar(name: str, used: float | None, total: float | None, detail: str = "") -> str:
    if used is None or not total:
        return f"  {name:<14}{'unknown' if used is None else detail}"
    filled = round(BAR * min(used / total, 1))
    return f"  {name:<14}[{'|' * filled:<{BAR}}] {used / total:4.0%}  {detail}".rstrip()


def memory_bar(name: str, used_mib: float | None, total_mib: float | None) -> str:
    sizes = (quantity(mib * 2**20, "bytes") for mib in (used_mib, total_mib) if mib is not None)
    return bar(name, used_mib, total_mib, " of ".join(sizes))


def as_text(made: dict[str, Any]) -> str:
    job = f", Slurm job {made['job_id']}" if made["job_id"] else ""
    lines = [f"{made['id']}: {made['state']} on {made['host']}{job}"]
    for node in made["usage"]:
        lines += ["", f"{node['node']}, {node['seconds']:,.0f} s (mean use, and peak memory)"]
        lines += [bar("CPU", node["cpu_cores"], node["cores"], f"{node['cpu_cores']} of {node['cores']:g} cores")]
        lines += [memory_bar("Memory", node["peak_memory_mib"], node["memory_total_mib"])]
        for gpu in node["gpus"]:
            power = " of ".join(
                f"{gpu[key]:.0f} W" for key in ("power_w", "power_limit_w") if gpu["power_w"] and gpu[key]
            )
            hottest = gpu["peak_temperature_c"] and f"up to {gpu['peak_temperature_c']:.0f} °C"
            detail = ", ".join(map(str, filter(None, [gpu["name"], power, hottest, *(gpu["throttle_reasons"] or [])])))
            lines += [bar(f"GPU {gpu['index']}", gpu["utilization_pct"], 100, detail)]
            lines += [memory_bar(f"GPU {gpu['index']} memory", gpu["peak_memory_used_mib"], gpu["memory_total_mib"])]
    if made["usage"] and made["time_limit_s"]:
        limit_s = made["time_limit_s"]
        lines += ["", bar("Time", made["usage"][0]["seconds"], limit_s, f"of the {limit_s:,.0f} s limit")]
    zh = "_zh" if made["lang"] == "zh" else ""
    for advice in made["advice"]:
        place = f" ({advice['place']})" if advice.get("place") else ""
        evidence, action = (advice.get(key + zh) or advice[key] for key in ("evidence", "action"))
        lines += ["", f"{advice['rule']}{place}: {evidence}", f"  {action}"]
    stale = [f"These figures may be out of date. {made['unreachable']}"] if made.get("unreachable") else []
    return "\n".join([*lines, *(line for remark in made["remarks"] + stale for line in ("", remark))])


def _text(path: Path) -> str:
    return decode(path.read_bytes()[:MAX_SCRIPT_BYTES]) if path.is_file() else ""


def _write_bundle(run: Run, made: dict[str, Any], workspace: Workspace, path: Path) -> None:
    """Pack a report for a help desk, with secrets masked. The host's profile, variables and data are left out."""
    if path.exists():
        raise UsageError("exists", f"{path} exists already.", "Remove it, or give --bundle another name.")
    folder, secrets = workspace.root / run.dir, known_secrets(workspace)
    shared = ["id", "job_id", "state", "reason", "exit_code", "device", "gpus", "nodes", "slurm", "directives"]
    shared += ("started_at", "ended_at", "environment", "usage", "advice")
    script = folder / "source" / run.source.script
    texts = {
        "report.txt": as_text(made),
        "job.json": json.dumps(masked({key: made[key] for key in shared}, secrets), indent=1, ensure_ascii=False),
        "modules.txt": "\n".join((run.slurm or {}).get("modules", [])),
        "job.sh": _text(folder / "job.sh"),
        f"script/{script.name}": _text(script),
        "log-end.txt": "\n".join(tail(folder / "log.txt", LOG_LINES)),
    }
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        for name, text in texts.items():
            if text:
                text = _LIKE_A_TOKEN.sub("***", masked(masked(text, secrets), [], typed=True))
                content = (text + "\n").encode(errors="replace")
                member = tarfile.TarInfo(f"{run.id}/{name}")
                member.size, member.mtime = len(content), int(time.time())
                archive.addfile(member, io.BytesIO(content))
    write_atomically(path, packed.getvalue())
