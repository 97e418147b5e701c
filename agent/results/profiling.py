"""`run --profile`: the profiler's place in the command line, and what it says once the run has ended."""

import functools
import shlex
from pathlib import Path

from agent.core.errors import UsageError
from agent.core.run import Advice, Remark, Run, State
from agent.core.settings import settings_of_run
from agent.core.text import tail
from agent.results.analysis import Analysis, Limits, analyze
from agent.results.analysis.nsight import commands
from agent.worker.folder import OWN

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


def capture_words(run: Run) -> list[str]:
    """What goes between Python and the script."""
    if run.profile not in ("torch", "values"):
        return []
    return [f"../{OWN}/kit/gpuexp/capture.py", "--mode", run.profile, "--out", f"../{FOLDER}", "--"]


def under_nsight(run: Run, start: str) -> str:
    """`start` is the bash that ends by executing the program, whose words are its arguments."""
    if run.profile != "nsys" and run.profile != "ncu":
        return start

    def line(words: list[str]) -> str:
        return shlex.join(words).replace(_REPORT, '"$report"')

    command = commands.run_command(run.profile, _REPORT, ["bash", "-c", _RESTORE + start, "gpu-experiment"])
    exports = [
        f'{line(words)} >>"$report.log" 2>&1' for words in commands.export_commands(run.profile, _REPORT).values()
    ]
    return _NSIGHT.format(tool=run.profile, folder=FOLDER, run=line(command), exports="\n".join(exports))


@functools.lru_cache(maxsize=2)  # The run's end and its note both ask.
def _analysed(path: Path, modified_ns: int, limits: Limits) -> Analysis:
    return analyze(path, limits)


def analyses(run: Run, folder: Path) -> tuple[list[Analysis], list[str]]:
    """Of the first rank's files; and why any could not be read."""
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
    text = "This ran under a profiler, so its timings are no benchmark and stay out of MEMORY.md."
    run.warnings.insert(
        0, Remark(text=text, text_zh="本次运行开启了性能分析器，其计时不能当作基准数据，也不会写入 MEMORY.md。")
    )
    read, problems = analyses(run, folder)
    run.advice += [tip.as_advice() for analysis in read for tip in analysis.advice]
    if read and not any(analysis.advice for analysis in read):
        run.conclusions.append(
            Remark(text="No rule found anything to change.", text_zh="各项规则均未发现需要修改之处。")
        )
    said = "\n".join(tail(folder / "log.txt", 200))
    refusal = commands.explain_refusal(run.profile, said) if run.profile == "nsys" or run.profile == "ncu" else None
    if refusal and not read:
        run.reason = f"{run.profile} made no profile"
        run.advice = [Advice(rule="profiler_refused", evidence=run.reason, action=refusal.en, action_zh=refusal.zh)]
        run.state = State.FAILED if run.state is State.SUCCEEDED else run.state
    elif any(f"/{FOLDER}/" in left.path for left in run.unfetched) and not read:
        text = f"The profile is over the fetch limit. Get it with `fetch {run.id[-8:]} {FOLDER}`, and `analyze` it."
        run.warnings.append(
            Remark(text=text, text_zh=f"性能数据超过了取回上限。请先 `fetch {run.id[-8:]} {FOLDER}`，再用 `analyze`。")
        )
    elif problems or not read:
        text = " ".join(problems) or "No profile was written; the end of the log says why."
        run.warnings.append(Remark(text=text, text_zh=None if problems else "没有生成性能数据，原因见日志末尾。"))
