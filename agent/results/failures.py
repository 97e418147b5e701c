"""Why a run did not succeed, and what to do about it."""

import re
import signal

from agent.core.replies import Status
from agent.core.run import Advice, Run, State

_ACTIONS = {
    "gate_failed": (
        "The experiment computed a wrong result, so its figures do not count. Mend the code under test.",
        "实验算出了错误的结果，因此数据无效。请修正被测代码。",
    ),
    "diverged": (
        "The training diverged, so its figures do not count. Lower the learning rate, or find the first NaN with "
        "--profile values. If NaN is an expected result, add --allow-crashes.",
        "训练已发散，因此数据无效。请调低学习率，或用 --profile values 查找第一个 NaN。"
        "若 NaN 是预期的结果，请加上 --allow-crashes。",
    ),
    "time_limit": (
        "Raise --timeout (or --time on Slurm), or make the run smaller. From a checkpoint, `run --resume` goes on.",
        "调大 --timeout（Slurm 上为 --time），或减小实验规模。若已保存检查点，可用 `run --resume` 继续。",
    ),
    "stalled": (
        "It may have hung, or be waiting for input or data. Read the end of the log, or raise --stall.",
        "程序可能已卡住，或在等待输入或数据。请查看日志末尾，或调大 --stall。",
    ),
    "build_failed": (
        "Mend the source. More flags and files for nvcc go in --env NVCCFLAGS=...",
        "请修正源码。nvcc 的其他参数和文件可写在 --env NVCCFLAGS=... 中。",
    ),
    "setup_failed": ("Read the end of the log, and mend --setup.", "请查看日志末尾，并修正 --setup。"),
    "windows_line_endings": (
        "A shell script beside the one that was named has CRLF line ends. Save it with LF, or run dos2unix on it.",
        "所调用的某个 shell 脚本使用了 CRLF 换行。请改用 LF 保存，或用 dos2unix 转换。",
    ),
    "missing_program": (
        "Put it on PATH with --setup. Hidden and git-ignored files are not sent, unless --command calls one as ./NAME.",
        "请用 --setup 把它加入 PATH。隐藏文件和被 git 忽略的文件不会发送，除非 --command 以 ./NAME 的形式调用。",
    ),
    "lost": (
        "What the run had written was kept. Check that the host is stable, and run it again.",
        "已写出的内容均已保留。请确认主机稳定后重新运行。",
    ),
    "disk_full": (
        "The host's disk is full. Free some space, or set `workdir` to a larger disk.",
        "主机磁盘已满。请清理空间，或把 `workdir` 设到更大的磁盘上。",
    ),
    "killed_for_memory": (
        "The host ran out of memory (RAM, not the GPU's). Load less at once, or on Slurm raise --memory.",
        "主机内存（不是显存）耗尽。请减少一次加载的数据量，在 Slurm 上可调大 --memory。",
    ),
    "killed": (
        "SIGKILL most often comes from the kernel when memory (RAM) runs out. Check dmesg, and load less at once.",
        "SIGKILL 多半是内核在内存耗尽时发出的。请查看 dmesg，并减少一次加载的数据量。",
    ),
    "cuda_out_of_memory": (
        "The GPU ran out of memory. Use a smaller batch, half precision or gradient checkpointing; "
        "in an experiment, put each size in `with lab.point(...)`.",
        "显存不足。请减小批大小、改用半精度或梯度检查点；在实验中可把每个规模放进 `with lab.point(...)`。",
    ),
    "tensorflow_out_of_memory": (
        "The GPU ran out of memory. Use a smaller batch or mixed_float16, and turn on set_memory_growth.",
        "显存不足。请减小批大小或使用 mixed_float16，并开启 set_memory_growth。",
    ),
    "bad_parameter": (
        "Change it with --set; `gpu-experiment list NAME` shows the parameters.",
        "请用 --set 修改；`gpu-experiment list NAME` 可查看全部参数。",
    ),
    "torch_cannot_use_device": (
        "This torch cannot use the device. Run `gpu-experiment check`, and choose a matching build in `setup`.",
        "此 torch 无法使用该设备。请运行 `gpu-experiment check`，并在 `setup` 中选择匹配的环境。",
    ),
    "missing_module": (
        "Activate an environment that has it in the profile's `setup`. A module of your own must lie in the script's "
        "folder or under --root, and is not sent if git ignores it; `run --dry-run` lists what is.",
        "请在主机配置的 `setup` 中激活含该模块的环境。自己的模块须位于脚本目录或 --root 之下，"
        "且被 git 忽略时不会发送；`run --dry-run` 可列出将发送的文件。",
    ),
    "missing_file": (
        "The script runs in a copy of its folder, without credentials and hidden or git-ignored files. Name such a "
        "file in its arguments, and give data with --data DIR.",
        "脚本在其目录的副本中运行，不含凭据、隐藏文件和被 git 忽略的文件。"
        "这类文件请在参数中指明，数据请用 --data DIR 提供。",
    ),
    "script_error": (
        "Read the end of the log, mend the script and run it again.",
        "请查看日志末尾，修正脚本后重新运行。",
    ),
    "ran_on_cpu": (
        'Move the model and its inputs to the GPU with .to("cuda"); `gpu-experiment check` tests torch there.',
        '请用 .to("cuda") 把模型和输入移到 GPU；`gpu-experiment check` 可查看 torch 能否使用 GPU。',
    ),
}
_LOG_RULES = {
    "bad_parameter": r"^ParameterError: |Choose smaller sizes with --set",
    "tensorflow_out_of_memory": r"ResourceExhaustedError|OOM when allocating tensor",
    "disk_full": r"No space left on device|Disk quota exceeded",
    "cuda_out_of_memory": r"(CUDA|HIP|MPS backend)( error:)? out of memory|BLAS_STATUS_ALLOC_FAILED",
    "killed_for_memory": r"^MemoryError|can't allocate memory|killed for using too much memory",
    "torch_cannot_use_device": r"cannot run a kernel on|not compiled with CUDA|no kernel image|no NVIDIA driver",
    "setup_failed": r"^gpu-experiment: --setup failed",
    "build_failed": r"\.(cu|cuh|h)[(:]\d.*\berror\b|^nvcc fatal|undefined reference to",
    "missing_module": r"^ModuleNotFoundError",
    "missing_file": r"^FileNotFoundError|Parent directory .* does not exist",
}
_LOSS = re.compile(r"(?i)^(?!.*(best|min|max)[^a-z]).*(loss(es)?|损失)(_step|_epoch|\.\d+)?$")
_PRINTED_LOSS = re.compile(r"""(?i)(?<![\w/])([\w/]{1,40})["']? ?[:=： ] *["']?(?:tensor\()?-?(nan\b|inf\b|\.?\d)""")
# bash 5.2 no longer shows the CR that it finds on a #! line.
_CRLF = (
    r"\\r['’]?: (command not found|No such file)|token `\$'.*\\r''|\^M: bad interp|\.sh: cannot execute: required file"
)


def advise(rule: str, evidence: str) -> Advice:
    action, action_zh = _ACTIONS[rule]
    return Advice(rule=rule, evidence=evidence, action=action, action_zh=action_zh)


def divergence(run: Run, log_tail: list[str]) -> Advice | None:
    """A loss whose last value, in the results or else in the log, is NaN or infinite."""
    keys = [finding.key for finding in run.findings]
    for name in (skip.name for skip in run.skipped if skip.not_finite and _LOSS.search(skip.name)):
        # In a list, as of epochs, only the last item is how the training ended.
        later = re.sub(r"(?<![^.])\d+(?![^.])", lambda index: str(int(index[0]) + 1), name)
        if later not in keys:
            return advise("diverged", f"{name} ended as NaN or infinite")
    lines = [re.sub(r"(?i)\b(best|lowest|min)( \w+)? loss", "", line) for line in log_tail]
    printed = {name: value for line in lines for name, value in _PRINTED_LOSS.findall(line) if _LOSS.search(name)}
    for name, value in printed.items():
        if value.isalpha():
            return advise("diverged", f"the log's last {name} is {value}")
    return None


def diagnose(run: Run, status: Status, log_tail: list[str]) -> Advice | None:
    """The one cause of a bad end. A run that succeeded or was cancelled has none."""
    if run.state is State.INVALID:
        failed = [f"{gate.name} ({gate.detail})" if gate.detail else gate.name for gate in run.gates if not gate.passed]
        advice = advise("gate_failed", f"{len(failed)} of {len(run.gates)} gates failed: {'; '.join(failed[:3])}")
        if changed := ", ".join(run.overrides):  # Too few steps fail a gate as surely as wrong code does.
            advice.action = f"Its figures do not count. Try the default {changed}; if it still fails, mend the code."
            advice.action_zh = f"数据无效。请先让 {changed} 取默认值再试；若仍失败，请修正被测代码。"
        return advice
    if run.state is State.TIMED_OUT and status.stalled:
        return advise("stalled", f"it neither printed nor used its GPU for {run.stall_minutes or 0:g} min")
    if run.state is State.TIMED_OUT:
        return advise("time_limit", status.reason or f"it reached its time limit of {run.timeout_s or 0:g} s")
    if run.state is State.LOST:
        return advise("lost", status.reason or "")
    if run.state is State.FAILED and status.oom_killed:
        return advise("killed_for_memory", status.reason or "the kernel killed it for using too much memory")
    if run.state is not State.FAILED or status.exit_code is None:
        return None
    for crash in (crash for crash in status.crashes if not crash.caught):
        rule = next((rule for rule, pattern in _LOG_RULES.items() if re.search(pattern, crash.what)), "script_error")
        advice = advise(rule, f"{crash.program} crashed, though the script exited with 0: {crash.what}")
        advice.action += " If you expect crashes, add --allow-crashes."
        advice.action_zh = f"{advice.action_zh}若崩溃在预期之内，请加上 --allow-crashes。"
        return advice
    if status.disk_full and status.exit_code == 0:
        return advise("disk_full", "no space was left in the workdir, so the log and files may be cut short")
    if status.exit_code == 128 + signal.SIGKILL:
        return advise("killed", "it was killed by SIGKILL")
    for line in (line for line in log_tail if re.search(_CRLF, line)):
        return advise("windows_line_endings", line)
    if status.exit_code == 127 and log_tail:  # The shell's status for a program that is not there.
        return advise("missing_program", log_tail[-1])
    # From the end: the exception that ended the script outranks one that it recovered from.
    for line in (re.sub(r"^(\[rank ?\d+\]:? )+", "", line) for line in reversed(log_tail)):
        for rule, pattern in _LOG_RULES.items():
            if re.search(pattern, line):
                return advise(rule, line)
        if re.match(r"[\w.]*(Error|Exception)\b", line):
            return advise("script_error", line)
    if status.disk_full:
        return advise("disk_full", "no space was left in the workdir")
    ending = f"it was ended by signal {status.signal}" if status.signal else f"it exited with {status.exit_code}"
    return advise("script_error", ending)
