"""Command lines for Nsight Systems and Nsight Compute on a host, and what their refusals mean."""

import re
from collections.abc import Sequence
from typing import Literal

from agent.results.analysis.report import Words

Tool = Literal["nsys", "ncu"]
MAX_LAUNCHES = 40  # ncu replays each launch dozens of times.
_PLAIN_NUMBERS = ("env", "LC_ALL=C")  # For exports only: the program keeps its locale.
_REFUSALS = {
    r"ERR_NVGPUCTRPERM": Words(
        "The driver lets only administrators read the GPU's counters. The host's owner can allow it with the module "
        "option NVreg_RestrictProfilingToAdminUsers=0; a container needs --cap-add SYS_ADMIN. "
        "`--profile` and `--profile nsys` need no counters.",
        "驱动只允许管理员读取 GPU 计数器。主机所有者可用模块参数 NVreg_RestrictProfilingToAdminUsers=0 放开；"
        "容器需要 --cap-add SYS_ADMIN。`--profile` 和 `--profile nsys` 不需要计数器。",
    ),
    r"driver resource was unavailable": Words(
        "Another program, often DCGM, holds the GPU's counters. Ask the host's owner to pause it, or use `--profile`.",
        "另一个程序（多为 DCGM）占用着 GPU 计数器。请让主机所有者暂停它，或改用 `--profile`。",
    ),
    r"Profiling is not supported on|failed to connect to the CUDA driver|driver is not compatible"
    r"|LibraryNotLoaded": Words(
        "This Nsight does not work with the host's GPU or driver. Use the one of the driver's CUDA, or `--profile`.",
        "此版本的 Nsight 不支持该主机的 GPU 或驱动。请使用与驱动的 CUDA 版本配套的 Nsight，或改用 `--profile`。",
    ),
    r"No kernels were profiled": Words(
        "ncu measures each kernel's second launch, and saw none. Check that the script repeats its work on the GPU.",
        "ncu 测量每个内核的第二次启动，但没有遇到。请确认脚本在 GPU 上重复执行其工作。",
    ),
}


def run_command(tool: Tool, report: str, program: Sequence[str]) -> list[str]:
    """Runs `program` under the tool. `report` is a path with no ending, in a folder that exists."""
    output = report.replace("%", "%%")  # Both tools expand %p and the like.
    if tool == "nsys":
        # Sampling the CPU needs rights that a container lacks; a graph's kernels are hidden unless asked for.
        options = ["--trace=cuda,nvtx", "--sample=none", "--cpuctxsw=none", "--cuda-graph-trace=node"]
        return ["nsys", "profile", *options, "--force-overwrite=true", f"--output={output}", *program]
    # Each kernel's second launch is warm. Without --clock-control none, ncu would lock the GPU's clocks.
    options = ["--set", "full", "--clock-control", "none", "--target-processes", "all", "--kernel-id", ":::2"]
    return ["ncu", *options, "--launch-count", str(MAX_LAUNCHES), "--force-overwrite", "--export", output, *program]


def export_commands(tool: Tool, report: str) -> dict[str, list[str]]:
    """The files that `analyze` reads, each with the command that writes it. They need no GPU."""
    if tool == "nsys":
        options = ["--type=sqlite", "--force-overwrite=true", f"--output={report}.sqlite"]
        return {f"{report}.sqlite": [*_PLAIN_NUMBERS, "nsys", "export", *options, f"{report}.nsys-rep"]}
    pages = {"raw": ["--print-units", "base"], "source": ["--print-source", "sass"]}
    export = [*_PLAIN_NUMBERS, "ncu", "--import", f"{report}.ncu-rep", "--csv"]
    return {
        f"{report}-{page}.csv": [
            *export,
            "--page",
            page,
            *options,
            "--log-file",
            f"{report}-{page}.csv".replace("%", "%%"),
        ]
        for page, options in pages.items()
    }


def explain_refusal(tool: Tool, output: str) -> Words | None:
    """Why the tool made no profile, with the next step; None if its output shows no refusal."""
    missing = rf"\b{tool}: (command )?not found|\b{tool}'?: No such file|No such file or directory: '{tool}'"
    if re.search(missing, output, re.IGNORECASE):
        return Words(
            f"The host has no {tool} on its PATH. Add CUDA's bin folder in the profile's `setup` (on a cluster, load "
            "the CUDA module), or use `--profile`, which needs only torch.",
            f"主机的 PATH 中没有 {tool}。请在主机配置的 `setup` 中加入 CUDA 的 bin 目录（集群上请加载 CUDA 模块），"
            "或改用只需要 torch 的 `--profile`。",
        )
    return next((words for mark, words in _REFUSALS.items() if re.search(mark, output)), None)
