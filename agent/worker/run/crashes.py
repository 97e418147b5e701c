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
_SAYS = re.compile(r"\s*(echo|printf)\b")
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


class Crash(NamedTuple):
    program: str
    what: str
    caught: bool  # The script says what to do if this program fails.


class Record(NamedTuple):
    """What `witness` wrote of one process."""

    pid: int
    program: str
    began_s: float
    ended_s: float  # Or when it last wrote.
    status: str | None  # None while it runs, and if it was killed.


def records(folder: Path) -> list[Record]:
    found: list[Record] = []
    for path in folder.glob("[0-9]*-*[0-9]"):
        with contextlib.suppress(OSError, ValueError):
            found += _records_in(path)
    return found


def _records_in(path: Path) -> list[Record]:
    """Of a process and its forks."""
    first, began_ns = map(int, path.name.split("-"))
    text, times, found = path.read_text(errors="replace"), (began_ns / 1e9, path.stat().st_mtime), {}
    for pid, program, status in re.findall(r"(?m)^(?:began|ended)\t(\d+)\t([^\t\n]*)\t?(.*)", text):
        found[int(pid)] = Record(int(pid), program, *times, status or None)
    exits = path.with_suffix(".status")
    if first in found and exits.exists() and (codes := exits.read_bytes()):
        status = found[first].status  # An exception says more than its status.
        found[first] = found[first]._replace(
            status=status if codes[-1] and status not in (None, "0") else str(codes[-1])
        )
    for fatal, frames in re.findall(r"(?m)^(Fatal Python error.*)\n((?:(?!Fatal|began|ended|wrote).*\n)*)", text):
        files = [name for name in re.findall(r'File "([^<"].*?)", line', frames) if "/lib/python" not in name]
        program = os.path.join(os.path.dirname(found[first].program), files[-1]) if files else found[first].program
        found[-len(found)] = Record(0, os.path.normpath(program), *times, fatal)  # It may be any of them.
    return list(found.values())


def written(folder: RunFolder) -> dict[str, list[int]]:
    """When the run's Python processes opened each file outside its folder for writing."""
    times: dict[str, list[int]] = {}
    for path in folder.path.glob("witness/*/[0-9]*[0-9]"):
        with contextlib.suppress(OSError):
            for name, at_ns in re.findall(r"^wrote\t\d+\t(.*)\t(\d+)$", path.read_text(errors="replace"), re.MULTILINE):
                times.setdefault(name, []).append(int(at_ns))
    return times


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

    def crashes(self, known: Collection[int], must_end: Collection[int], out_of_memory: bool) -> list[Crash]:
        """`known` are processes that are alive, or whose status is known. Those in `must_end` may not just vanish."""
        ended = [record for record in records(self.path) if record.pid not in known]
        failed = [*self._of_python(ended, must_end, out_of_memory), *self._of_bash()]
        text = self.scripts() if failed else ""
        found: dict[str, Crash] = {}
        for name, what, is_users in failed:
            if (is_users or name in text) and not _HOUSEKEEPING.fullmatch(name):
                found.setdefault(name, Crash(name, what, _is_caught(name, text)))
        return list(found.values())

    def is_users(self, program: str) -> bool:
        return program.startswith(f"{self._folder.source.resolve()}/") and "/site-packages/" not in program

    def _of_python(self, ended: list[Record], must_end: Collection[int], oom: bool) -> Iterator[tuple[str, str, bool]]:
        for pid, program, _, _, status in sorted(ended, key=lambda record: -record.began_s):  # Children first.
            if status is None and (pid in must_end or (oom and self.is_users(program))):
                status = "it was killed" + " for using too much memory" * oom
            if status is None or _STOPPED.match(status) or (program.startswith("-c") and _PROBE.match(status)):
                continue
            name = program[3:23].partition(" ")[0] if program.startswith("-m") else os.path.basename(program)
            name = program[3:23] if program.startswith("-c") else name
            if name:
                yield name, f"it exited with {status}" if status.isdigit() else status, self.is_users(program)

    def _of_bash(self) -> Iterator[tuple[str, str, bool]]:
        path = self.path / "bash"
        fields = path.read_text(errors="replace").split("\0") if path.exists() else []
        for at in range(0, len(fields) - _TRAP_FIELDS, _TRAP_FIELDS):
            statuses, *commands = fields[at : at + _TRAP_FIELDS]
            for status, command in zip(reversed(re.findall(r"\d+", statuses)), reversed(commands)):
                word = "".join(re.sub(f"^{_WRAPPERS}", "", command).split()[:1]).strip("\"'")
                is_program = re.match(r"[\w.][^$]*/|.*\.(py|sh)$", word) and " -c " not in command
                is_stopped = _STOPPED.match(status) or (
                    status == "137" and re.search(r"\btimeout .*(KILL|-s ?9)", command)
                )
                if word and not is_stopped and (is_program or int(status) in _FATAL):
                    how = f"was ended by {_FATAL[int(status)]}" if int(status) in _FATAL else f"exited with {status}"
                    yield os.path.basename(word), f"it {how}", True

    def scripts(self) -> str:
        """The script, and the shell scripts that it may call, less their comments."""
        names = [self._script, *(name for name in self._folder.read("pushed.json") or () if name.endswith(".sh"))]
        texts = []
        for name in dict.fromkeys(names):
            with contextlib.suppress(OSError), open(self._folder.source / name, errors="replace") as file:
                texts.append(re.sub(r"(?m)^\s*#.*", "", file.read(MAX_SCRIPT_BYTES)))
        return "\n".join(texts).replace("\\\n", " ")


def _is_caught(name: str, text: str) -> bool:
    """Whether the script tests each call of the program, as in `PROGRAM || fallback`."""
    unchecked = len(re.findall(r"subprocess\.(run|call|Popen)\(|os\.system\(", text)) - len(
        re.findall(r"check ?= ?True", text)
    )
    if re.search(r"except\b.*CalledProcessError", text) and unchecked <= 0:
        return True
    statements = [statement for statement in re.split(r"[;\n]", text) if statement.strip()]
    call = re.escape(name) + (".*" if "pipefail" in text else "[^|]*")  # A pipe after it hides its status.
    tested = rf"{call}(\|\|(?! *\{{? *(exit|return|false)\b)|&& *(export )?\w+=)|^\s*(if|elif|until|while)\b.*{call}$"
    calls = [
        re.search(tested, statement) or (re.search(f"{call}$", statement) and "$?" in then and not _SAYS.match(then))
        for statement, then in zip(statements, [*statements[1:], ""])
        if name in statement and not _SAYS.match(statement)
    ]
    return bool(calls) and all(calls)
