"""`run --profile`: puts the profiler in the command line, and analyses its files once the run has ended."""

import functools
import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from agent.core.errors import UsageError
from agent.core.messages import Message, message
from agent.core.run import Advice, Remark, Run, State
from agent.core.settings import settings_of_run
from agent.core.text import tail
from agent.results.analysis import Analysis, Limits, analyze
from agent.worker.folder import OWN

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

FOLDER = "profile"  # Beside the script's working folder, so that it comes back as files/profile/.
_READ = {
    "torch": ["trace*.json"],
    "values": ["values*.json"],
    "nsys": ["*.sqlite"],
    "ncu": ["*-raw.csv", "*-source.csv"],
}
# The report is named for the rank. The script's status is kept, whatever becomes of the exports.
_NSIGHT = """command -v {tool} >/dev/null || {{ echo '{tool}: command not found' >&2; exit 127; }}
mkdir -p ../{folder} && report=$(cd .. && pwd)/{folder}/{tool}${{RANK:+-rank$RANK}}
kept=$PYTHONPATH && unset PYTHONPATH
GPU_EXPERIMENT_PATH=$kept {run} "$@"
status=$?
{exports}
exit $status"""
# ncu has a Python of its own, which must not load the script's modules.
_RESTORE = "export PYTHONPATH=$GPU_EXPERIMENT_PATH; "
_REPORT = "REPORT_PATH"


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


def capture_words(run: Run) -> list[str]:
    """Return the words that go between Python and the script."""
    if run.profile not in ("torch", "values"):
        return []
    return [f"../{OWN}/kit/gpuexp/capture.py", "--mode", run.profile, "--out", f"../{FOLDER}", "--"]


def under_nsight(run: Run, start: str) -> str:
    """Wrap `start`, the bash that executes the program given as its arguments, in nsys or ncu if the run asks."""
    if run.profile != "nsys" and run.profile != "ncu":
        return start

    def line(words: list[str]) -> str:
        return shlex.join(words).replace(_REPORT, '"$report"')

    command = run_command(run.profile, _REPORT, ["bash", "-c", _RESTORE + start, "gpu-experiment"])
    exports = [f'{line(words)} >>"$report.log" 2>&1' for words in export_commands(run.profile, _REPORT).values()]
    return _NSIGHT.format(tool=run.profile, folder=FOLDER, run=line(command), exports="\n".join(exports))


@functools.lru_cache(maxsize=2)  # It is needed when the run ends, and again for its note.
def _analysed(path: Path, modified_ns: int, limits: Limits) -> Analysis:
    return analyze(path, limits)


def analyses(run: Run, folder: Path) -> tuple[list[Analysis], list[str]]:
    """Analyse the first rank's files. Also return why any of them could not be read."""
    read, problems, settings = [], [], settings_of_run(folder)
    limits = Limits(settings.max_trace_mib, settings.max_trace_events)
    for pattern in _READ.get(run.profile or "", ()):
        for path in sorted((folder / "files" / FOLDER).glob(pattern))[:1]:
            try:
                read.append(_analysed(path, path.stat().st_mtime_ns, limits))
            except UsageError as error:
                problems.append(f"{error.message} {error.hint}")
    return read, problems


def conclude_profile(run: Run, folder: Path) -> None:
    """Add the profile's advice to the run, or say why there is none."""
    run.warnings.insert(0, Remark.of(message("profiling.not_a_benchmark")))
    read, problems = analyses(run, folder)
    run.advice += [tip.as_advice() for analysis in read for tip in analysis.advice]
    if read and not any(analysis.advice for analysis in read):
        run.conclusions.append(Remark.of(message("profiling.no_advice")))
    error = None
    if not read and (run.profile == "nsys" or run.profile == "ncu"):
        error = explain_error(run.profile, "\n".join(tail(folder / "log.txt", 200)))
    if error:
        run.reason = f"{run.profile} made no profile"
        run.advice = [Advice(rule="profiler_refused", evidence=run.reason, action=error.en, action_zh=error.zh)]
        run.state = State.FAILED if run.state is State.SUCCEEDED else run.state
    elif not read and any(f"/{FOLDER}/" in left.path for left in run.unfetched):
        run.warnings.append(Remark.of(message("profiling.not_fetched", run=run.id[-8:], folder=FOLDER)))
    elif problems:
        run.warnings.append(Remark.of(message("profiling.unreadable", problems=" ".join(problems))))
    elif not read:
        run.warnings.append(Remark.of(message("profiling.not_written")))
