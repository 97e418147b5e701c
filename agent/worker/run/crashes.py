"""Finds the crashes that a script's own exit status hides: under `tee`, in mid-script, or in a child process."""

from __future__ import annotations

import contextlib
import os
import re
import signal
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from agent.worker.folder import RunFolder

MAX_SCRIPT_BYTES = 2**20
_FATAL = {128 + signal.Signals[f"SIG{name}"]: f"SIG{name}" for name in ("SEGV", "ABRT", "BUS", "FPE", "ILL", "KILL")}
# Stopped on purpose: by `timeout`, Ctrl-C, a closed pipe or `kill`.
_STOPPED = re.compile(r"(0|124|130|141|143|15)$|KeyboardInterrupt|BrokenPipeError")
_PROBE = re.compile(r"\d+$|ImportError|ModuleNotFoundError|AssertionError")  # How `python -c` answers no.
_HOUSEKEEPING = re.compile(r"pip[\d.]*|conda|hf|huggingface-cli|wandb|tensorboard|gpustat|nvitop|wait")
_PRINTS = re.compile(r"\s*(echo|printf)\b")
_WRAPPERS = (
    r"(?:(?:\w+=\S*|-\S*|\d\S*|time|env|nohup|stdbuf|timeout|numactl|taskset|[sm]\w*run|(?:ba)?sh|python\S*) +)*"
)

# bash reads this before the script. The trap sees each pipeline's statuses, and leaves $?, $_ and `set -x` as they are.
_TRAP = r"""[ -z "${GPU_EXPERIMENT_BASH_ENV-}" ] || . "$GPU_EXPERIMENT_BASH_ENV"
[ "$0" = "$GPU_EXPERIMENT_SCRIPT" ] || return 0
BASH_ENV=$GPU_EXPERIMENT_BASH_ENV _gpu_experiment_seen=0 _gpu_experiment_ran=('' '' '' '' '' '' '' '')
_gpu_experiment_look() {
    if [[ $1 != "$_gpu_experiment_seen" && $1 == *[1-9]* ]]; then
        printf '%s\0' "$1" "${_gpu_experiment_ran[@]}" >>"$GPU_EXPERIMENT_WITNESS/bash" || :
    fi
    _gpu_experiment_seen=$1 _gpu_experiment_ran=("${_gpu_experiment_ran[@]:1}" "$2")
}
trap '{ _gpu_experiment_look "${PIPESTATUS[*]}" "$BASH_COMMAND" "$_"; } 2>/dev/null' DEBUG
trap '{ :; } 2>/dev/null' EXIT
"""
_TRAP_FIELDS = 9


class HiddenCrash(NamedTuple):
    program: str
    what: str
    caught: bool  # The script says what to do if this program fails.


class ProcessRecord(NamedTuple):
    """What `witness` wrote of one process."""

    pid: int
    program: str
    began_s: float
    ended_s: float  # Or when it last wrote.
    status: str | None  # None while it runs, and if it was killed.


def records(folder: Path) -> list[ProcessRecord]:
    found: list[ProcessRecord] = []
    for path in folder.glob("[0-9]*-*[0-9]"):
        with contextlib.suppress(OSError, ValueError):
            found += _records_in(path)
    return found


def _records_in(path: Path) -> list[ProcessRecord]:
    """Read the records of one process and its forks."""
    first, began_ns = map(int, path.name.split("-"))
    text, times, found = path.read_text(errors="replace"), (began_ns / 1e9, path.stat().st_mtime), {}
    for pid, program, status in re.findall(r"(?m)^(?:began|ended)\t(\d+)\t([^\t\n]*)\t?(.*)", text):
        found[int(pid)] = ProcessRecord(int(pid), program, *times, status or None)
    exits = path.with_suffix(".status")
    if first in found and exits.exists() and (codes := exits.read_bytes()):
        status = found[first].status  # An exception says more than its status.
        if not codes[-1] or status in (None, "0"):
            found[first] = found[first]._replace(status=str(codes[-1]))
    for fatal, frames in re.findall(r"(?m)^(Fatal Python error.*)\n((?:(?!Fatal|began|ended|wrote).*\n)*)", text):
        files = [name for name in re.findall(r'File "([^<"].*?)", line', frames) if "/lib/python" not in name]
        program = os.path.join(os.path.dirname(found[first].program), files[-1]) if files else found[first].program
        found[-len(found)] = ProcessRecord(0, os.path.normpath(program), *times, fatal)  # It may be any of them.
    return list(found.values())


class Witnesses:
    def __init__(self, folder: RunFolder, name: str, script: str) -> None:
        self.path, self._folder, self._script = folder.path / "witness" / name, folder, script
        self.path.mkdir(parents=True, exist_ok=True)

    def variables(self, for_bash: bool) -> dict[str, str]:
        variables = {"GPU_EXPERIMENT_WITNESS": str(self.path)}
        if for_bash:
            (self.path / "trap.sh").write_text(_TRAP)
            earlier, script = os.environ.get("BASH_ENV", ""), f"./{self._script}"
            variables |= {"GPU_EXPERIMENT_BASH_ENV": earlier, "GPU_EXPERIMENT_SCRIPT": script}
            variables |= {"BASH_ENV": str(self.path / "trap.sh")}
        return variables

    def crashes(self, known: Collection[int], must_end: Collection[int], out_of_memory: bool) -> list[HiddenCrash]:
        """Return the programs that failed.

        `known` are processes that are alive, or whose status is known. One in `must_end` with no status was killed.
        """
        ended = [record for record in records(self.path) if record.pid not in known]
        failed = [*self._of_python(ended, must_end, out_of_memory), *self._of_bash()]
        text = self.scripts() if failed else ""
        found: dict[str, HiddenCrash] = {}
        for name, what, is_users in failed:
            if (is_users or name in text) and not _HOUSEKEEPING.fullmatch(name):
                found.setdefault(name, HiddenCrash(name, what, _is_caught(name, text)))
        return list(found.values())

    def is_users(self, program: str) -> bool:
        return program.startswith(f"{self._folder.source.resolve()}/") and "/site-packages/" not in program

    def _of_python(
        self, ended: list[ProcessRecord], must_end: Collection[int], oom: bool
    ) -> Iterator[tuple[str, str, bool]]:
        for pid, program, _, _, status in sorted(ended, key=lambda record: -record.began_s):  # Children first.
            if status is None and (pid in must_end or (oom and self.is_users(program))):
                status = "it was killed for using too much memory" if oom else "it was killed"
            if status is None or _STOPPED.match(status) or (program.startswith("-c") and _PROBE.match(status)):
                continue
            if name := _short_name(program):
                yield name, f"it exited with {status}" if status.isdigit() else status, self.is_users(program)

    def _of_bash(self) -> Iterator[tuple[str, str, bool]]:
        path = self.path / "bash"
        fields = path.read_text(errors="replace").split("\0") if path.exists() else []
        for at in range(0, len(fields) - _TRAP_FIELDS, _TRAP_FIELDS):
            statuses, *commands = fields[at : at + _TRAP_FIELDS]
            for status, command in zip(reversed(re.findall(r"\d+", statuses)), reversed(commands)):
                word = "".join(re.sub(f"^{_WRAPPERS}", "", command).split()[:1]).strip("\"'")
                is_program = re.match(r"[\w.][^$]*/|.*\.(py|sh)$", word) and " -c " not in command
                timed_out = status == "137" and re.search(r"\btimeout .*(KILL|-s ?9)", command)
                is_stopped = _STOPPED.match(status) or timed_out
                if word and not is_stopped and (is_program or int(status) in _FATAL):
                    how = f"was ended by {_FATAL[int(status)]}" if int(status) in _FATAL else f"exited with {status}"
                    yield os.path.basename(word), f"it {how}", True

    def scripts(self) -> str:
        """Return the text of the script and of the shell scripts that it may call, less their comments."""
        names = [self._script, *(name for name in self._folder.read("pushed.json") or () if name.endswith(".sh"))]
        texts = []
        for name in dict.fromkeys(names):
            with contextlib.suppress(OSError), open(self._folder.source / name, errors="replace") as file:
                texts.append(re.sub(r"(?m)^\s*#.*", "", file.read(MAX_SCRIPT_BYTES)))
        return "\n".join(texts).replace("\\\n", " ")


def _short_name(program: str) -> str:
    if program.startswith("-m"):
        return program[3:23].partition(" ")[0]
    return program[3:23] if program.startswith("-c") else os.path.basename(program)


def _is_caught(name: str, text: str) -> bool:
    """Whether the script handles a failure of the program wherever it calls it."""
    if _python_catches_all(text):
        return True
    statements = [statement for statement in re.split(r"[;\n]", text) if statement.strip()]
    # Without pipefail, a pipe after the program hides its status.
    call = re.escape(name) + (".*" if "pipefail" in text else "[^|]*")
    tested = [
        _shell_tests(call, statement, following)
        for statement, following in zip(statements, [*statements[1:], ""])
        if name in statement and not _PRINTS.match(statement)
    ]
    return bool(tested) and all(tested)


def _python_catches_all(text: str) -> bool:
    """Whether every subprocess is started with `check=True`, and the script catches the error that this raises."""
    started = len(re.findall(r"subprocess\.(run|call|Popen)\(|os\.system\(", text))
    checked = len(re.findall(r"check ?= ?True", text))
    return checked >= started and bool(re.search(r"except\b.*CalledProcessError", text))


def _shell_tests(call: str, statement: str, following: str) -> bool:
    """Whether a shell statement, or the one that follows it, acts on the status of the pattern `call`."""
    has_fallback = re.search(rf"{call}\|\|(?! *\{{? *(exit|return|false)\b)", statement)  # PROGRAM || other
    sets_a_flag = re.search(rf"{call}&& *(export )?\w+=", statement)  # PROGRAM && ok=1
    is_a_condition = re.search(rf"^\s*(if|elif|until|while)\b.*{call}$", statement)
    reads_status = re.search(f"{call}$", statement) and "$?" in following and not _PRINTS.match(following)
    return bool(has_fallback or sets_a_flag or is_a_condition or reads_status)
