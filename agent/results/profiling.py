"""`run --profile`: puts the profiler in the command line, and analyses its files once the run has ended."""

import functools
import re
import shlex
from pathlib import Path

from agent.core.errors import UsageError
from agent.core.messages import Message, message
from agent.core.run import Advice, Remark, Run, State
from agent.core.settings import settings_of_run
from agent.core.text import decode, tail
from agent.results.analysis import Analysis, Limits, analyze
from agent.results.analysis.source import SourceFile
from agent.worker.folder import OWN

_ERRORS = {
    "profiling.counters_restricted": "ERR_NVGPUCTRPERM",
    "profiling.counters_busy": "driver resource was unavailable",
    "profiling.unsupported": (
        "Profiling is not supported on|failed to connect to the CUDA driver|driver is not compatible|LibraryNotLoaded"
    ),
}
_NOTHING_TO_PROFILE = {
    "ncu": ("profiling.no_kernels", "No kernels were profiled"),
    "stalls": ("profiling.no_launches", "No kernels were profiled"),
    "accesses": ("profiling.no_triton_kernel", "The script launched no Triton kernel"),
}
IN_PYTHON = ("torch", "values", "accesses")  # The modes that gpuexp/capture.py records.
UNDER_NSIGHT = {"nsys": "nsys", "ncu": "ncu", "stalls": "ncu"}  # The others, with their programs.
WITH_KIT = (*IN_PYTHON, "stalls")
WITH_SOURCE = ("stalls", "accesses")  # Those whose analysis has annotated source.

FOLDER = "profile"  # Beside the script's working folder, so that it comes back as files/profile/.
_READ = {
    "torch": ["trace*.json"],
    "values": ["values*.json"],
    "nsys": ["*.sqlite"],
    "ncu": ["*-raw.csv", "*-source.csv"],
    "stalls": ["stalls*.json"],
    "accesses": ["accesses*.json"],
}
# In the name of their report, both tools expand macros such as %p.
_RECORD = {
    # Sampling the CPU needs rights that a container lacks; a graph's kernels are hidden unless asked for.
    "nsys": "nsys profile --trace=cuda,nvtx --sample=none --cpuctxsw=none --cuda-graph-trace=node "
    '--force-overwrite=true --output="${{report//%/%%}}"',
    # Each kernel's second launch is warm, and is replayed dozens of times. By default ncu would lock the GPU's clocks.
    "ncu": "ncu --set full --clock-control none --target-processes all --kernel-id :::2 --launch-count 40 "
    '--force-overwrite --export "${{report//%/%%}}"',
    # The variables make nvcc and Triton keep source lines, and torch.compile name its kernels. The source itself is
    # not imported, since a script may hold a secret. An older ncu has no Python stacks.
    "stalls": 'NVCC_APPEND_FLAGS="$NVCC_APPEND_FLAGS -lineinfo" TRITON_DISABLE_LINE_INFO=0 '
    "TORCHINDUCTOR_UNIQUE_KERNEL_NAMES=1 ncu --section SourceCounters --section SpeedOfLight --section LaunchStats "
    "--section Occupancy --section SchedulerStats --section WarpStateStats --section MemoryWorkloadAnalysis "
    "$(ncu --help | grep -q call-stack-type && echo --call-stack-type python) "
    "--clock-control none --target-processes all --kernel-id ':::{invocations}' --launch-count {launches} "
    '--force-overwrite --export "${{report//%/%%}}"',
}
# These run in the profile's folder, where no module of the project can hide one of Python's.
_EXPORT = {
    "nsys": 'nsys export --type=sqlite --force-overwrite=true --output="$name.sqlite" "$name.nsys-rep"',
    "ncu": 'ncu --import "$name.ncu-rep" --csv --page raw --print-units base --log-file "$name-raw.csv"\n'
    'ncu --import "$name.ncu-rep" --csv --page source --print-source sass --log-file "$name-source.csv"',
    "stalls": f'[ -f "$name.ncu-rep" ] && PYTHONPATH=../{OWN}/kit "$GPU_EXPERIMENT_PYTHON" '
    '-m gpuexp.capture_stalls "$name.ncu-rep" "$name.json" ../source 2>&3',
}
# The report is named for the rank. The script keeps its locale, and its status whatever becomes of the exports.
_NSIGHT = """command -v {tool} >/dev/null || {{ echo '{tool}: command not found' >&2; exit 127; }}
name={mode}${{RANK:+-rank$RANK}}
mkdir -p {top}/{folder} && report=$(cd {top} && pwd)/{folder}/$name
kept=$PYTHONPATH && unset PYTHONPATH
GPU_EXPERIMENT_PATH=$kept {record} bash -c {start} gpu-experiment "$@"
status=$?
(cd {top}/{folder} || exit; export LC_ALL=C; {export}) 3>&2 >>"$report.log" 2>&1
exit $status"""
# ncu has a Python of its own, which must not load the script's modules.
_RESTORE = "export PYTHONPATH=$GPU_EXPERIMENT_PATH; "


def explain_error(mode: str, output: str) -> Message | None:
    """Return why the mode made no profile, with the next step. Return None if its output shows no known error."""
    errors = [_NOTHING_TO_PROFILE[mode]] if mode in _NOTHING_TO_PROFILE else []
    if tool := UNDER_NSIGHT.get(mode):
        missing = rf"\b{tool}: (command )?not found|\b{tool}'?: No such file|No such file or directory: '{tool}'"
        if re.search(missing, output, re.IGNORECASE):
            return message("profiling.not_installed", tool=tool)
        errors[:0] = _ERRORS.items()
    return next((message(code) for code, pattern in errors if re.search(pattern, output)), None)


def capture_words(run: Run, top: str) -> list[str]:
    """Return the words that go between Python and the script. `top` leads to the run's folder on the host."""
    if run.profile not in IN_PYTHON:
        return []
    options = ["--mode", str(run.profile), "--out", f"{top}/{FOLDER}", "--root", f"{top}/source"]
    return [f"{top}/{OWN}/kit/gpuexp/capture.py", *options, "--"]


def under_nsight(run: Run, start: str, top: str) -> str:
    """Wrap `start`, the bash that executes the program given as its arguments, in nsys or ncu if the run asks."""
    if (mode := run.profile or "") not in UNDER_NSIGHT:
        return start
    from gpuexp.capture_stalls import INVOCATIONS, MAX_LAUNCHES

    record = _RECORD[mode].format(invocations=INVOCATIONS, launches=MAX_LAUNCHES)
    export, start = _EXPORT[mode], shlex.quote(_RESTORE + start)
    names = {"top": top, "tool": UNDER_NSIGHT[mode], "mode": mode, "folder": FOLDER}
    return _NSIGHT.format(**names, record=record, start=start, export=export)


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


def annotated_source(run: Run, folder: Path) -> list[SourceFile]:
    read = analyses(run, folder)[0] if run.profile in WITH_SOURCE else []
    return [file for analysis in read for file in analysis.sources]


def _both_ends(log: Path) -> str:
    """ncu complains at the first kernel, and lets the script print on."""
    if not log.is_file():
        return ""
    with log.open("rb") as file:
        return "\n".join([decode(file.read(2**20)), *tail(log, 200)])


def _discredit(run: Run, skipped: int) -> None:
    """A script that went on with missing results has not succeeded. If it failed, that may be why."""
    why, action = message("profiling.programs_skipped", count=skipped), message("profiling.use_smaller_inputs")
    advice = Advice(rule="programs_skipped", evidence=why.en, evidence_zh=why.zh, action=action.en, action_zh=action.zh)
    run.advice.insert(0, advice)
    if run.state is State.SUCCEEDED:
        run.state, run.reason = State.INVALID, why.en


def conclude_profile(run: Run, folder: Path) -> None:
    """Add the profile's advice to the run, or say why there is none."""
    run.warnings.insert(0, Remark.of(message("profiling.not_a_benchmark")))
    read, problems = analyses(run, folder)
    run.advice += [tip.as_advice() for analysis in read for tip in analysis.advice]
    if read and not any(analysis.advice or analysis.facts.get("complete") is False for analysis in read):
        run.conclusions.append(Remark.of(message("profiling.no_advice")))
    if skipped := sum(count for analysis in read for count in analysis.facts.get("skipped_programs", ())):
        _discredit(run, skipped)
    error = None
    if not read and run.profile:
        error = explain_error(run.profile, _both_ends(folder / "log.txt"))
    # A script that failed before its first kernel keeps its own reason.
    if error and (run.state is State.SUCCEEDED or error.code not in dict(_NOTHING_TO_PROFILE.values())):
        run.reason = f"{UNDER_NSIGHT.get(run.profile or '', f'--profile {run.profile}')} made no profile"
        run.advice = [Advice(rule="profiler_refused", evidence=run.reason, action=error.en, action_zh=error.zh)]
        run.state = State.FAILED if run.state is State.SUCCEEDED else run.state
    elif not read and any(f"/{FOLDER}/" in left.path for left in run.unfetched):
        run.warnings.append(Remark.of(message("profiling.not_fetched", run=run.id[-8:], folder=FOLDER)))
    elif problems:
        run.warnings.append(Remark.of(message("profiling.unreadable", problems=" ".join(problems))))
    elif not read:
        run.warnings.append(Remark.of(message("profiling.not_written")))
