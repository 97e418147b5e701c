"""The command line that starts a run: for each kind of script or a command, after any `--setup`."""

import json
import os
import re
import shlex
from itertools import groupby, pairwise
from pathlib import Path
from typing import NamedTuple

from agent.core.catalog import SUFFIXES, Script, shebang
from agent.core.placeholders import PLACEHOLDER, names_in
from agent.core.replies import OWN
from agent.core.run import Run
from agent.hosts.bootstrap import definitions_for
from agent.hosts.program import NOTEBOOK_RUNNER
from agent.results.profiling import UNDER_NSIGHT, capture_words, under_nsight
from gpuexp.signature import as_typed

COMMAND_FILE = "gpu-experiment-command.sh"
COMMAND_VARIABLE = "GPU_EXPERIMENT_COMMAND"  # Holds a command with its secrets, whose file has placeholders.
_PYTHON = 'exec "$GPU_EXPERIMENT_PYTHON" "$@"'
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
# Built inside the run, so that the compiler's messages are in its log and it sees the GPU that it builds for.
_BUILD = """\
PATH=$PATH:${{CUDA_HOME:-/usr/local/cuda}}/bin
_arch=; case $NVCCFLAGS in *-arch*|*-gencode*) ;; *) nvcc --help 2>&1 | grep -q "'native'" && _arch=-arch=native;; esac
nvcc -O3 $_arch -I. -o "{own}/kit/program$RANK" {source} {libraries} $NVCCFLAGS || exit
exec "{own}/kit/program$RANK" "$@"
"""


def of_command(command: str, folder: Path) -> Script:
    """Turn a command into a script in the folder that is sent with it."""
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
    """Split a command, only to find names in it. Bash alone decides what it means."""
    reader = shlex.shlex(command, posix=True, punctuation_chars=True)
    reader.whitespace_split = True
    try:
        return list(reader)
    except ValueError:
        return command.split()


def _steps(command: str) -> list[list[str]]:
    """Return each simple command's words, less assignments and punctuation."""
    words = words_of(command.replace("\\\n", " ").replace("\n", "\n;"))
    parts = groupby(words, key=lambda word: not word.strip(";&|()"))
    steps = ([word for word in part if "=" not in word and re.search(r"\w|^\.$", word)] for _, part in parts)
    return list(filter(None, steps))


def _programs(steps: list[list[str]]) -> list[Path]:
    """Return what to name a command after: the scripts that it runs, else its module, else its first program."""
    words = [word for step in steps for word in step]
    # A later one in the same step is an argument, such as a configuration.
    firsts = (next((Path(word) for word in step if Path(word).suffix in SUFFIXES), None) for step in steps)
    scripts = list(dict.fromkeys(filter(None, firsts)))
    programs = [word for word in words if word.startswith("./")]
    modules = [word.replace(".", "_") for flag, word in pairwise(words) if flag == "-m"]
    targets = [f"make_{step[-1]}" for step in steps if step[0] == "make" and step[1:] and step[-1][0].isalpha()]
    return scripts[:3] or [Path(next(iter(programs + modules + targets), Path(words[0]).name if words else ""))]


def command_line(run: Run, source: bytes) -> tuple[bool, list[str]]:
    """Return whether the host's Python goes before the words, and the words."""
    launch = _LAUNCHERS.get(run.source.kind, _shell)(run, source)
    if launch.start == _PYTHON and not (run.setup or run.profile in UNDER_NSIGHT):
        return True, launch.words
    setup = f"{definitions_for(run.setup)}\n{_SETUP.format(setup=shlex.quote(run.setup))}" if run.setup else ""
    script = setup + launch.functions + under_nsight(run, launch.start, _top(run))
    return False, ["bash", "-c", script, "gpu-experiment", *launch.words]


class _Launch(NamedTuple):
    start: str  # Bash that ends by becoming the program. It gets `words` as its arguments.
    words: list[str]
    functions: str = ""  # Bash that comes before it.


def _top(run: Run) -> str:
    """Return the way from the script's working directory to the run's folder on the host."""
    return os.path.relpath("/", f"/source/{run.source.cwd}")


def _script(run: Run) -> str:
    path = os.path.relpath(f"/{run.source.script}", f"/{run.source.cwd}")
    return f"./{path}" if path.startswith("-") else path


def _python(run: Run, source: bytes) -> _Launch:
    return _Launch(_PYTHON, [*capture_words(run, _top(run)), _script(run), *_arguments(run)])


def _notebook(run: Run, source: bytes) -> _Launch:
    settings = [f"{name}={as_typed(run.parameters[name])}" for name in run.overrides]
    return _Launch(_PYTHON, [f"{_top(run)}/{OWN}/kit/{min(NOTEBOOK_RUNNER)}", _script(run), *settings, *run.arguments])


def _cuda(run: Run, source: bytes) -> _Launch:
    included = [name for name in _CUDA_LIBRARIES if re.search(rb"#\s*include\s*[<\"]%b[._]" % name.encode(), source)]
    libraries = " ".join(f"-l{name}" for name in included)
    build = _BUILD.format(source=shlex.quote(f"./{_script(run)}"), libraries=libraries, own=f"{_top(run)}/{OWN}")
    return _Launch(build, run.arguments)


def _shell(run: Run, source: bytes) -> _Launch:
    script, functions = f"./{_script(run)}", ""
    words = [*(shebang(source) or ["bash"]), script, *run.arguments]
    if names_in(run.source.command):
        words = ["bash", "-c", f'eval "unset {COMMAND_VARIABLE}; ${COMMAND_VARIABLE}"', script]
    # Scripts written for a login shell count on `module` and `conda`, which a child shell does not inherit.
    if is_bash(source) and (definitions := definitions_for(source.decode(errors="replace"))):
        functions = f"{definitions}\nexport -f $(compgen -A function)\n"
    return _Launch('exec "$@"', words, functions)


_LAUNCHERS = {"python": _python, "notebook": _notebook, "cuda": _cuda}  # Every other kind is run by a shell.


def is_bash(source: bytes) -> bool:
    return any(Path(word).name == "bash" for word in shebang(source) or ["bash"])


def _arguments(run: Run) -> list[str]:
    if not run.source.uses_kit:
        return run.arguments
    given = json.dumps({name: run.parameters[name] for name in run.overrides})
    options = {"size": run.size, "device": run.device.kind, "seed": run.seed, "parameters": given}
    return [f"--records={_top(run)}/{OWN}/records.jsonl", *(f"--{name}={value}" for name, value in options.items())]
