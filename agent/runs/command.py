"""The command line that starts a run: for Python, a shell script, a CUDA source or a command, after any `--setup`."""

import json
import os
import re
import shlex
from itertools import groupby, pairwise
from pathlib import Path

from agent.core.catalog import SUFFIXES, Script, shebang
from agent.core.placeholders import PLACEHOLDER, names_in
from agent.core.replies import OWN
from agent.core.run import Run
from agent.hosts.bootstrap import definitions_for
from agent.results.profiling import capture_words, under_nsight

COMMAND_FILE = "gpu-experiment-command.sh"
COMMAND_VARIABLE = "GPU_EXPERIMENT_COMMAND"  # Holds a command with its secrets, whose file has placeholders.
_PREPARING = ("cd", "source", ".", "export", "set", "conda", "module", "mkdir")
_CUDA_LIBRARIES = ("cublas", "cublasLt", "cufft", "curand", "cusparse", "cusolver", "cudnn", "nccl", "nvrtc")

# A set-up that activates another environment also chooses the Python.
_SETUP = """\
_folder=$PWD _kit=${{PYTHONPATH%%:*}} _python=$(command -v python) _python3=$(command -v python3)
_set_up() {{ eval {setup}; }}
_set_up || {{ echo "gpu-experiment: --setup failed" >&2; exit 1; }}
[ "$(command -v python3)" = "$_python3" ] || GPU_EXPERIMENT_PYTHON=$(command -v python3)
[ "$(command -v python)" = "$_python" ] || GPU_EXPERIMENT_PYTHON=$(command -v python)
cd "$_folder"
export PYTHONPATH=$_kit${{PYTHONPATH:+:$PYTHONPATH}}
"""
# Built inside the run, so that the compiler's words are in its log and it sees the GPU that it builds for.
_BUILD = """\
PATH=$PATH:${{CUDA_HOME:-/usr/local/cuda}}/bin
_arch=; case $NVCCFLAGS in *-arch*|*-gencode*) ;; *) nvcc --help 2>&1 | grep -q "'native'" && _arch=-arch=native;; esac
nvcc -O3 $_arch -I. -o "../{own}/kit/program$RANK" {source} {libraries} $NVCCFLAGS || exit
exec "../{own}/kit/program$RANK" "$@"
"""


def of_command(command: str, folder: Path) -> Script:
    """A command, as a script in the folder that goes with it."""
    steps = _steps(PLACEHOLDER.sub("", command))
    # a/main.py and b/main.py are two experiments.
    place = Path(*(step[1] for step in steps if step[0] == "cd" and step[1:]))
    programs = _programs([step for step in steps if step[0] not in _PREPARING or step[1:2] == ["run"]] or steps)
    names = ["_".join(re.findall(r"[\w-]+", program.stem))[:60] or "command" for program in programs]
    name = names[0]
    origin = " + ".join(os.path.normpath(place / one.parent / its) for one, its in zip(programs, names, strict=True))
    source = os.fsencode(command.replace("\r\n", "\n") + "\n")
    return Script(folder / COMMAND_FILE, f"{origin} (command)", source, kind="command", label=name)


def words_of(command: str) -> list[str]:
    """Only for finding names in it: bash alone decides what it means."""
    reader = shlex.shlex(command, posix=True, punctuation_chars=True)
    reader.whitespace_split = True
    try:
        return list(reader)
    except ValueError:
        return command.split()


def _steps(command: str) -> list[list[str]]:
    """Each simple command's words, less assignments and punctuation."""
    words = words_of(command.replace("\\\n", " ").replace("\n", "\n;"))
    parts = groupby(words, key=lambda word: not word.strip(";&|()"))
    steps = ([word for word in part if "=" not in word and re.search(r"\w|^\.$", word)] for _, part in parts)
    return list(filter(None, steps))


def _programs(steps: list[list[str]]) -> list[Path]:
    """What a person would call a command by: the scripts that it runs, else the module, else its first program."""
    words = [word for step in steps for word in step]
    # A later one in the same step is an argument, such as a configuration.
    firsts = (next((Path(word) for word in step if Path(word).suffix in SUFFIXES), None) for step in steps)
    scripts = list(dict.fromkeys(filter(None, firsts)))
    programs = [word for word in words if word.startswith("./")]
    modules = [word.replace(".", "_") for flag, word in pairwise(words) if flag == "-m"]
    targets = [f"make_{step[-1]}" for step in steps if step[0] == "make" and step[1:] and step[-1][0].isalpha()]
    return scripts[:3] or [Path(next(iter(programs + modules + targets), Path(words[0]).name if words else ""))]


def command_line(run: Run, source: bytes) -> tuple[bool, list[str]]:
    """The words, and whether the host's Python goes before them."""
    script, kind, functions = run.source.script, run.source.kind, ""
    if kind == "python":
        words = [*capture_words(run), f"./{script}" if script.startswith("-") else script, *_arguments(run)]
        if not (run.setup or run.profile in ("nsys", "ncu")):
            return True, words
        start = 'exec "$GPU_EXPERIMENT_PYTHON" "$@"'
    elif kind == "cuda":
        named = [name for name in _CUDA_LIBRARIES if re.search(rb"#\s*include\s*[<\"]%b[._]" % name.encode(), source)]
        libraries = " ".join(f"-l{name}" for name in named)
        words, start = run.arguments, _BUILD.format(source=shlex.quote(f"./{script}"), libraries=libraries, own=OWN)
    else:
        shell = shebang(source) or ["bash"]
        # Scripts written for a login shell count on `module` and `conda`, which a child shell does not inherit.
        functions = definitions_for(source.decode(errors="replace")) if is_bash(source) else ""
        functions += functions and "\nexport -f $(compgen -A function)\n"
        words, start = [*shell, f"./{script}", *run.arguments], 'exec "$@"'
        if names_in(run.source.command):
            words = ["bash", "-c", f'eval "unset {COMMAND_VARIABLE}; ${COMMAND_VARIABLE}"', f"./{script}"]
    setup = f"{definitions_for(run.setup)}\n{_SETUP.format(setup=shlex.quote(run.setup))}" if run.setup else ""
    return False, ["bash", "-c", setup + functions + under_nsight(run, start), "gpu-experiment", *words]


def is_bash(source: bytes) -> bool:
    return any(Path(word).name == "bash" for word in shebang(source) or ["bash"])


def _arguments(run: Run) -> list[str]:
    if not run.source.uses_kit:
        return run.arguments
    given = json.dumps({name: run.parameters[name] for name in run.overrides})
    options = {"size": run.size, "device": run.device.kind, "seed": run.seed, "parameters": given}
    return [f"--records=../{OWN}/records.jsonl", *(f"--{name}={value}" for name, value in options.items())]
