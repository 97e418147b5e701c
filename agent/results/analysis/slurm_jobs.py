"""Reads a Slurm job's use of its resources from the saved output of seff or jobstats."""

import math
import re
from dataclasses import asdict, replace
from itertools import pairwise

from agent.core.messages import Message, message
from agent.results.analysis.report import Analysis, cut_off, too_large
from agent.results.analysis.usage import GIB, GpuUsage, JobUsage, NodeUsage, advise_job, usage_remarks, usage_table
from agent.results.numbers import parse_reading, slurm_seconds

MAX_CHARS, MAX_NODES = 4 * 2**20, 20_000
_NUMBER = r"(?<![\d.])\d{1,15}(?:\.\d{1,15})?"
_TITLE = "Slurm Job Statistics"
# A report may follow one that lacks its last line feed. `Array Job ID` starts none.
_START = re.compile(rf"{_TITLE}(?:(?:.{{0,200}}\n){{1,4}}?[ \t]*Job ID: )?|(?:^[ \t]*|(?<=\S))Job ID: ", re.MULTILINE)


def _last_report(text: str, title: str = "") -> tuple[str, list[Message]]:
    """Return the last report in the text, so that figures never mix jobs, and a caution if there are others."""
    if len(text) > MAX_CHARS:
        raise too_large(f"a job's report has over {MAX_CHARS >> 20} MiB")
    parts = (text[start:end] for start, end in pairwise([*(mark.start() for mark in _START.finditer(text)), None]))
    reports = [part for part in parts if part.startswith(_TITLE) or "State" in _fields(part)]  # Logs print ids too.
    report = next((part for part in reversed(reports) if part.startswith(title)), "")
    if len(reports) > 1:
        return report, [message("analysis.several_reports", count=len(reports), job=_fields(report).get("Job ID"))]
    return report, []


def _fields(text: str) -> dict[str, str]:
    pairs = (line.strip().partition(": ") for line in reversed(text.splitlines()))
    return {key: value.strip() for key, colon, value in pairs if colon}


def _number(text: str | None, then: str = "") -> float | None:
    found = re.search(f"({_NUMBER}){then}", text or "")
    return parse_reading(found[1]) if found else None


def _sizes(text: str) -> list[float | None]:
    """Return the sizes in bytes, padded with None to at least two. Slurm's GB are powers of two."""
    found = re.findall(rf"({_NUMBER}) ?([kKMGTP]?)i?B", text)
    return [*(float(value) * 1024 ** " KMGTP".index(prefix.upper() or " ") for value, prefix in found), None, None]


def _seconds(text: str | None) -> float | None:
    found = re.search(r"(\d{1,6}-)?\d{1,6}(:\d\d?){1,2}", text or "")
    return slurm_seconds(found[0]) if found else None


def read_seff(text: str) -> Analysis:
    """Read seff's totals, and share them equally between the nodes. NeSI's seff has its own names for the lines."""
    text, remarks = _last_report(text)
    fields = _fields(text)
    memory, _, allowed = _line(fields, "Memory Efficiency", "Mem Efficiency", "Peak Mem Utilisation").partition(" of ")
    used, requested = _sizes(fields.get("Memory Utilized", memory))[0], _sizes(allowed)[0]
    unfinished = "fficiency not available" in text or "statistics can only be obtained" in text
    if not unfinished and requested is None:
        raise cut_off("seff's report ends before its memory efficiency")
    count = min(int(_number(fields.get("Nodes")) or 1), MAX_NODES) or 1
    cores = _number(fields.get("Cores"))
    running = fields.get("State", "").startswith(("RUNNING", "PENDING"))  # Slurm counts a step only when it ends.
    node = NodeUsage(
        "each node" if count > 1 else "",
        _number(fields.get("Cores per node")) or (cores and cores / count),
        None if running else _number(_line(fields, "CPU Efficiency", "Avg CPU Utilisation"), "%"),
        None if running else used and used / count,
        requested and requested / count,
        _gpu_lines(fields, count),
    )
    elapsed, _, limit = _line(fields, "Job Wall-clock time", "Job Wall-time").partition(" of ")
    named = [replace(node, name=host, gpus=gpus) for host, gpus in _gpu_tables(text).items()]
    job = JobUsage(named + [node] * (count - len(named)), _seconds(elapsed), _seconds(limit))
    if "Peak GPU Utilisation" in fields:
        remarks.append(message("analysis.peak_not_mean"))
    return _analysis("seff", fields, job, JobUsage(named or [node]), remarks)


def _line(fields: dict[str, str], *names: str) -> str:
    return next((fields[name] for name in names if name in fields), "")


def _gpu_lines(fields: dict[str, str], nodes: int) -> list[GpuUsage]:
    """Return one node's GPUs, from the lines that Aalto and NeSI add for the whole job."""
    use = _line(fields, "GPU Utilized", "Peak GPU Utilisation")
    used, total = _sizes(_line(fields, "GPU VRAM Utilized", "Peak GPU Memory Util"))[:2]
    has_gpu = bool(use or _number(fields.get("GPU BU")))  # CSC's bill shows a GPU even where its tables are missing.
    count = sum(map(int, re.findall(r"\(x(\d{1,4})\)", fields.get("GPUs reserved", "")))) or int(has_gpu)
    return [GpuUsage("GPU", _number(use, " ?%"), used, total)] * min(math.ceil(count / nodes), 64)


def _gpu_tables(text: str) -> dict[str, list[GpuUsage]]:
    """Return each node's GPUs, from CSC's tables. A row is a host, a GPU, a mean, a deviation and a maximum."""
    tables: dict[str, dict[tuple[str, str], list[str]]] = {"load": {}, "memory": {}}
    table: dict[tuple[str, str], list[str]] = {}
    for cells in map(str.split, text.splitlines()):
        if len(cells) == 2 and cells[0] == "GPU":
            table = tables.get(cells[1], {})
        elif len(cells) == 5 and cells[1].isdecimal():
            table[cells[0], cells[1]] = cells[2:]
    if tables["load"].keys() - tables["memory"].keys():
        raise cut_off("seff's report ends inside its GPU tables")
    hosts: dict[str, list[GpuUsage]] = {}
    for (host, index), (mean, _, _) in tables["load"].items():
        peak = _number(tables["memory"][host, index][2])
        hosts.setdefault(host, []).append(GpuUsage(f"GPU {index}", _number(mean), peak and peak * GIB))
    return hosts


def read_jobstats(text: str) -> Analysis:
    text, remarks = _last_report(text, _TITLE)
    fields = _fields(text)
    if "Time Limit" not in fields:
        raise cut_off("jobstats' report ends inside its heading")
    nodes: dict[str, NodeUsage] = {}
    gpus: dict[tuple[str, str], GpuUsage] = {}
    section = ""
    for line in map(str.strip, text.partition("Detailed Utilization")[2].splitlines()):
        entry = re.fullmatch(r"([\w.-]+)(?: \((GPU [^)]*)\))?: (.*)", line)
        if not entry:
            section = line if "per node" in line or line == "Notes" else section
            continue
        name, label, value = entry.groups()
        if "per node" not in section:
            continue
        node = nodes.setdefault(name, NodeUsage(name))
        if label:
            if (name, label) not in gpus:
                node.gpus.append(gpus.setdefault((name, label), GpuUsage(label)))
            gpu = gpus[name, label]
            if section.startswith("GPU utilization"):
                gpu.utilization_pct = _number(value, "%")
            elif section.startswith("GPU memory"):
                gpu.memory_used_bytes, gpu.memory_total_bytes = _sizes(value)[:2]
        elif section.startswith("CPU utilization"):
            node.cpu_pct = _number(value, "%")
        elif section.startswith("CPU memory"):
            node.memory_used_bytes, node.memory_requested_bytes = _sizes(value)[:2]
            node.cores = _number(value.partition("per core of")[2])
    if "Detailed Utilization" in text and (not nodes or len(gpus) < (_number(fields.get("GPUs")) or 0)):
        raise cut_off("jobstats' report ends inside its figures for each node")
    job = JobUsage(
        list(nodes.values()) or _overall(text, fields), _seconds(fields.get("Run Time")), _seconds(fields["Time Limit"])
    )
    return _analysis("jobstats", fields, job, job, remarks)


def _overall(text: str, fields: dict[str, str]) -> list[NodeUsage]:
    """Read the bars of a report that has no figures for each node."""
    bars = {name: float(pct) for name, pct in re.findall(r"([CG]PU \w+)[ a-z]*\[[| ]*(\d{1,3})%\]", text)}
    requested, share = _sizes(fields.get("CPU Memory", ""))[0], bars.get("CPU memory")
    used = requested * share / 100 if requested and share is not None else None
    gpus = [GpuUsage("GPU", bars.get("GPU utilization"))] * min(int(_number(fields.get("GPUs")) or 0), MAX_NODES)
    return [NodeUsage("", _number(fields.get("CPU Cores")), bars.get("CPU utilization"), used, requested, gpus)]


def _analysis(kind: str, fields: dict[str, str], job: JobUsage, shown: JobUsage, remarks: list[Message]) -> Analysis:
    job_id, (state, _, ending) = fields.get("Job ID"), fields.get("State", "").partition(" (")
    code = _number(ending.partition("exit code")[2])
    job.completed, job.out_of_memory = state == "COMPLETED", state.startswith("OUT_OF_ME")
    facts = {
        "jobs": [{"job_id": job_id, "state": state, "exit_code": None if code is None else int(code)}],
        "elapsed_s": job.elapsed_s,
        "time_limit_s": job.time_limit_s,
        "nodes": [asdict(node) for node in shown.nodes],
    }
    headline = message("analysis.slurm_job", job=job_id, state=state)
    return Analysis(kind, headline, facts, advise_job(job), [usage_table(shown)], remarks + usage_remarks(job))
