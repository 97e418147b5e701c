"""Finds why a run did not succeed, and says what to do about it."""

import re
import signal

from agent.core.messages import Message, message
from agent.core.replies import Status
from agent.core.run import Advice, Run, State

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
_LOSS = re.compile(
    r"(?i)^(?!.*(best|min|max)[^a-z]).*(loss(es)?|损失)(_step|_epoch|\.\d+|[/_](train|val|valid|test|eval))?$"
)
_PRINTED_LOSS = re.compile(r"""(?i)(?<![\w/])([\w/]{1,40})["']? ?[:=： ] *["']?(?:tensor\()?-?(nan\b|inf\b|\.?\d)""")
# bash 5.2 no longer shows the CR that it finds on a #! line.
_CRLF = (
    r"\\r['’]?: (command not found|No such file)|token `\$'.*\\r''|\^M: bad interp|\.sh: cannot execute: required file"
)


def advise(rule: str, evidence: str, action: Message | None = None) -> Advice:
    action = action or message(f"failures.{rule}")
    return Advice(rule=rule, evidence=evidence, action=action.en, action_zh=action.zh)


def divergence(run: Run, log_tail: list[str]) -> Advice | None:
    """Return advice if a loss ended as NaN or infinite, in the results or else in the log."""
    keys = [finding.key for finding in run.findings]
    for name in (skip.name for skip in run.skipped if skip.not_finite and _LOSS.search(skip.name)):
        # In a list, such as one loss for each epoch, only the last item shows how the training ended.
        later = re.sub(r"(?<![^.])\d+(?![^.])", lambda index: str(int(index[0]) + 1), name)
        if later not in keys:
            return advise("diverged", f"{name} ended as NaN or infinite")
    lines = [re.sub(r"(?i)\b(best|lowest|min)( \w+)? loss", "", line) for line in log_tail]
    printed = {name: value for line in lines for name, value in _PRINTED_LOSS.findall(line) if _LOSS.search(name)}
    for name, value in printed.items():
        if value.isalpha():
            return advise("diverged", f"the last {name} in the log is {value}")
    return None


def diagnose(run: Run, status: Status, log_tail: list[str]) -> Advice | None:
    """Return the main cause of a failure. A run that succeeded or was cancelled has none."""
    if run.state is State.INVALID:
        return _failed_gates(run)
    if run.state is State.TIMED_OUT and status.stalled:
        return advise("stalled", f"it neither printed nor used its GPU for {run.stall_minutes or 0:g} min")
    if run.state is State.TIMED_OUT:
        return advise("time_limit", status.reason or f"it reached its time limit of {run.timeout_s or 0:g} s")
    if run.state is State.LOST:
        return advise("lost", status.reason or "")
    if run.state is State.FAILED and status.oom_killed:
        return advise("killed_for_memory", status.reason or "the kernel killed it for using too much memory")
    if run.state is State.FAILED and status.exit_code is not None:
        return _failed_script(status, log_tail)
    return None


def _failed_gates(run: Run) -> Advice:
    failed = [f"{gate.name} ({gate.detail})" if gate.detail else gate.name for gate in run.gates if not gate.passed]
    evidence = f"{len(failed)} of {len(run.gates)} gates failed: {'; '.join(failed[:3])}"
    if run.overrides:  # Too few steps can fail a gate even when the code is right.
        return advise("gate_failed", evidence, message("failures.try_defaults", names=", ".join(run.overrides)))
    return advise("gate_failed", evidence)


def _matching_rule(line: str) -> str | None:
    return next((rule for rule, pattern in _LOG_RULES.items() if re.search(pattern, line)), None)


def _failed_script(status: Status, log_tail: list[str]) -> Advice:
    if crash := next((crash for crash in status.crashes if not crash.caught), None):
        cause = _matching_rule(crash.what) or "script_error"
        action = message("failures.hidden_crash", action=message(f"failures.{cause}"))
        return advise(cause, f"{crash.program} crashed, though the script exited with 0: {crash.what}", action)
    if status.disk_full and status.exit_code == 0:
        return advise("disk_full", "no space was left in the workdir, so the log and files may be cut short")
    if status.exit_code == 128 + signal.SIGKILL:
        return advise("killed", "it was killed by SIGKILL")
    if crlf := next((line for line in log_tail if re.search(_CRLF, line)), None):
        return advise("windows_line_endings", crlf)
    if status.exit_code == 127 and log_tail:  # The shell's status for a program that is not there.
        return advise("missing_program", log_tail[-1])
    # Search from the end: the exception that ended the script matters more than one that it recovered from.
    for line in (re.sub(r"^(\[rank ?\d+\]:? )+", "", line) for line in reversed(log_tail)):
        if rule := _matching_rule(line):
            return advise(rule, line)
        if re.match(r"[\w.]*(Error|Exception)\b", line):
            return advise("script_error", line)
    if status.disk_full:
        return advise("disk_full", "no space was left in the workdir")
    ending = f"it was ended by signal {status.signal}" if status.signal else f"it exited with {status.exit_code}"
    return advise("script_error", ending)
