"""Command lines for Nsight Systems and Nsight Compute on a host, and what their errors mean."""

import re
from collections.abc import Sequence
from typing import Literal

from agent.core.messages import Message, message

Tool = Literal["nsys", "ncu"]
MAX_LAUNCHES = 40  # ncu replays each launch dozens of times.
_PLAIN_NUMBERS = ("env", "LC_ALL=C")  # For exports only: the program keeps its locale.
_ERRORS = {
    "profiling.counters_restricted": "ERR_NVGPUCTRPERM",
    "profiling.counters_busy": "driver resource was unavailable",
    "profiling.unsupported": (
        "Profiling is not supported on|failed to connect to the CUDA driver|driver is not compatible|LibraryNotLoaded"
    ),
    "profiling.no_kernels": "No kernels were profiled",
}


def run_command(tool: Tool, report: str, program: Sequence[str]) -> list[str]:
    """Return the command that profiles `program`. `report` is a path with no suffix, in a folder that exists."""
    output = report.replace("%", "%%")  # Both tools expand %p and the like.
    if tool == "nsys":
        # Sampling the CPU needs rights that a container lacks; a graph's kernels are hidden unless asked for.
        options = ["--trace=cuda,nvtx", "--sample=none", "--cpuctxsw=none", "--cuda-graph-trace=node"]
        return ["nsys", "profile", *options, "--force-overwrite=true", f"--output={output}", *program]
    # Each kernel's second launch is warm. Without --clock-control none, ncu would lock the GPU's clocks.
    options = ["--set", "full", "--clock-control", "none", "--target-processes", "all", "--kernel-id", ":::2"]
    return ["ncu", *options, "--launch-count", str(MAX_LAUNCHES), "--force-overwrite", "--export", output, *program]


def export_commands(tool: Tool, report: str) -> dict[str, list[str]]:
    """Return the files that `analyze` reads, each with the command that writes it. They need no GPU."""
    if tool == "nsys":
        options = ["--type=sqlite", "--force-overwrite=true", f"--output={report}.sqlite"]
        return {f"{report}.sqlite": [*_PLAIN_NUMBERS, "nsys", "export", *options, f"{report}.nsys-rep"]}
    pages = {"raw": ["--print-units", "base"], "source": ["--print-source", "sass"]}
    export = [*_PLAIN_NUMBERS, "ncu", "--import", f"{report}.ncu-rep", "--csv"]
    commands = {}
    for page, options in pages.items():
        file = f"{report}-{page}.csv"
        commands[file] = [*export, "--page", page, *options, "--log-file", file.replace("%", "%%")]
    return commands


def explain_error(tool: Tool, output: str) -> Message | None:
    """Return why the tool made no profile, with the next step. Return None if its output shows no known error."""
    missing = rf"\b{tool}: (command )?not found|\b{tool}'?: No such file|No such file or directory: '{tool}'"
    if re.search(missing, output, re.IGNORECASE):
        return message("profiling.not_installed", tool=tool)
    return next((message(code) for code, pattern in _ERRORS.items() if re.search(pattern, output)), None)
