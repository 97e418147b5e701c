"""Finds experiments and scripts, reads them without running them, and creates new ones."""

import ast
import codecs
import keyword
import os
import re
import shlex
import sys
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from agent.core.errors import UsageError, suggest
from agent.core.workspace import Workspace, asset
from gpuexp.signature import ParameterError, Signature, question, read_signature

MAX_SOURCE_BYTES, MAX_NOTEBOOK_BYTES = 8 * 2**20, 128 * 2**20
MODEL_MARK = "# gpu-experiment: written by a model. Review it, then delete this line to make it yours."
COURSE = ("core", "inference", "training", "communication")  # What `run --all` runs, in order.
_LIST = "`gpu-experiment list` shows the experiments."
_HEAD = re.compile(rb".*?\n@experiment\b.*?\) -> None:(?=\n)", re.DOTALL)  # Up to the end of its parameters.

Kind = Literal["python", "shell", "cuda", "notebook", "command"]
SUFFIXES: dict[str, Kind] = {".py": "python", ".cu": "cuda", ".ipynb": "notebook"}
SUFFIXES |= dict.fromkeys((".sh", ".bash", ".sbatch", ".slurm"), "shell")
SETTINGS_SUFFIXES = (".yaml", ".yml", ".toml", ".ini", ".cfg", ".gin")

TEMPLATE = "notebook/templates/experiment.py"
KERNEL_TEMPLATES = "notebook/templates/kernel_harness.py", "notebook/templates/kernel.py"
# A script's folder leads its sys.path, so a file with such a name would hide the module from its neighbours too.
_IMPORTED = {"torch", "gpuexp", "numpy", "triton", "sympy", "sitecustomize", *sys.stdlib_module_names}


@dataclass(frozen=True)
class Script:
    path: Path
    origin: str  # The name or path by which to run it again.
    source: bytes
    question: str = ""
    signature: Signature | None = None  # None for a plain script.
    # Under this machine's Python. A host with a newer one may disagree.
    syntax_error: str | None = None
    kind: Kind = "python"
    label: str | None = None  # A command's name, since it has no file of its own.
    root: Path | None = None
    cwd: str = ""  # Where it starts, from its folder.
    in_project: bool = False  # Whether `root` was found, and not given.

    @property
    def name(self) -> str:
        return self.label or self.path.stem

    @property
    def folder(self) -> Path:
        """What is sent with it."""
        return self.root or self.path.parent

    @property
    def entry(self) -> str:
        return self.path.relative_to(self.folder).as_posix()

    @property
    def is_job_script(self) -> bool:
        has_directives = self.kind == "shell" and re.search(rb"^#SBATCH\s", self.source, re.MULTILINE)
        return bool(has_directives) or self.path.suffix in (".sbatch", ".slurm")

    @property
    def shipped(self) -> bool:
        return self.origin == self.name and self.path.is_relative_to(asset("experiments"))

    @property
    def by_model(self) -> bool:
        return MODEL_MARK.encode() in self.source

    def resolve(self, given: Mapping[str, Any], size: str) -> dict[str, Any]:
        if self.kind == "notebook":
            from agent.core.jupyter import require_parameters

            require_parameters(self.path, self.source, given)
            return dict(given)
        if self.signature is None:
            if given and self.kind == "command":
                raise UsageError("parameter", "A command has no parameters.", "Write them in it, or use --env.")
            if given:
                hint = f"Pass its own arguments after two dashes: gpu-experiment run {self.origin} -- --epochs 3"
                raise UsageError("parameter", f"{self.path.name} is a plain script, so it has no parameters.", hint)
            return {}
        try:
            return self.signature.resolve(given, size)
        except ParameterError as error:
            raise UsageError("parameter", f"{self.name}: {error}", error.hint) from error

    def refuse_syntax(self, problem: str) -> UsageError:
        what = "The command" if self.kind == "command" else self.path
        hint = "Fix it and run it again."
        if self.kind == "python" and not _is_utf8(self.source) and re.search("(?i)utf-?8|encoding", problem):
            hint = "Save it as UTF-8, or name its encoding in its first line: # coding: gbk"
        return UsageError("syntax", f"{what} has a syntax error: {problem}.", hint)


def _is_utf8(data: bytes) -> bool:
    return data.decode(errors="replace").encode() == data


def _files(root: Path) -> Iterator[Path]:
    for parent, folders, files in os.walk(root):
        folders[:] = sorted(
            name
            for name in folders
            if name[0] not in "._" and name != "gpuexp" and not os.path.exists(Path(parent, name, "pyvenv.cfg"))
        )
        yield from (Path(parent, name) for name in sorted(files) if name.endswith(".py") and name[0] not in "._")


def by_name(workspace: Workspace) -> dict[str, list[Path]]:
    """A workspace's file hides a shipped one of the same name."""
    found: dict[str, list[Path]] = {}
    for root in (asset("experiments"), workspace.experiments):
        here: dict[str, list[Path]] = {}
        for path in _files(root):
            here.setdefault(path.stem, []).append(path)
        found |= here
    return found


def shipped_names() -> list[str]:
    return [path.stem for path in _files(asset("experiments"))]


def _group_of(workspace: Workspace, path: Path) -> str:
    root = workspace.experiments if path.is_relative_to(workspace.experiments) else asset("experiments")
    return "own" if path.parent == root else path.relative_to(root).parts[0]


def group(workspace: Workspace, wanted: str | None) -> list[str]:
    """The names in a group, shipped or the workspace's own; with none, the shipped course."""
    shipped = [(_group_of(workspace, path), path.stem) for path in _files(asset("experiments"))]
    if wanted is None:
        return [name for part in COURSE for found, name in sorted(shipped) if found == part]
    known = shipped + [(_group_of(workspace, path), path.stem) for path in _files(workspace.experiments)]
    if names := sorted({name for found, name in known if found.casefold() == wanted.casefold()}):
        return names
    groups = sorted({found for found, _ in known})
    hint = f"{suggest(wanted, groups)}Groups: {', '.join(groups)}."
    raise UsageError("unknown_group", f"There is no group {wanted!r}.", hint)


def is_path(wanted: str) -> bool:
    return wanted.endswith(tuple(SUFFIXES)) or "/" in wanted


def find(workspace: Workspace, wanted: str) -> Script:
    """A file, relative to the current folder or the workspace; else an experiment by name."""
    for path in (Path(os.path.expanduser(wanted)), workspace.root / wanted) if is_path(wanted) else ():
        if os.path.isfile(path):
            path = path.resolve()
            # One origin for one file, whether it was given by name or by path.
            is_named = "experiments" in path.parts and by_name(workspace).get(path.stem) == [path]
            return _read(path, path.stem if is_named else workspace.relative(path))
    known = by_name(workspace)
    name = wanted.removesuffix(".py")
    paths = known.get(name) or known.get(name.replace("-", "_"), [])
    if len(paths) > 1:
        choices = ", ".join(map(workspace.relative, paths))
        raise UsageError("ambiguous_experiment", f"Several files are named {name}: {choices}.", "Give the path.")
    if paths:
        return _read(paths[0].resolve(), paths[0].stem)
    beside = [path.name for suffix in SUFFIXES for path in Path.cwd().glob(f"*{suffix}")]
    hint = suggest(Path(wanted).name, [*known, *beside]) + _LIST
    if not is_path(wanted) and workspace.locate(wanted):
        hint = f"If it is a program: gpu-experiment run --command {shlex.quote('./' + wanted)}. {hint}"
    if "\\" in wanted:
        hint = f"Use forward slashes, and under WSL /mnt/c/ for C:\\. {hint}"
    is_python = Path(wanted).suffix == ".py" or Path(wanted).suffix not in SUFFIXES
    what = ("Python file" if is_python else "file") if is_path(wanted) or "." in wanted else "experiment named"
    raise UsageError("unknown_experiment", f"There is no {what} {wanted!r}.", hint)


def shebang(source: bytes) -> list[str]:
    """The interpreter that the first line names, with its options."""
    return os.fsdecode(source[2:200].partition(b"\n")[0]).split() if source.startswith(b"#!") else []


def _kind(path: Path, source: bytes) -> Kind:
    if path.suffix in SUFFIXES:
        return SUFFIXES[path.suffix]
    interpreter = " ".join(shebang(source.removeprefix(codecs.BOM_UTF8)))
    if interpreter and "python" not in interpreter:
        return "shell"
    if path.suffix or b"\0" in source[:1024]:
        hint = f"Start any other program with: gpu-experiment run --command {shlex.quote('./' + path.name)}"
        raise UsageError("script", f"{path} is not a notebook, nor a Python, shell or CUDA source file.", hint)
    return "python"


def _read(path: Path, origin: str, head_only: bool = False) -> Script:
    most_bytes = MAX_NOTEBOOK_BYTES if path.suffix == ".ipynb" else MAX_SOURCE_BYTES
    try:
        with path.open("rb") as file:
            source = file.read(most_bytes + 1)
    except OSError as error:
        raise UsageError("script", f"{path} cannot be read: {error.strerror}.", "Check the file.") from error
    if source.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):  # As PowerShell's `>` writes it.
        raise UsageError(
            "script", f"{path} is UTF-16 text, which Python, bash and nvcc do not read.", "Save it as UTF-8."
        )
    if not _is_utf8(os.fsencode(path)):
        raise UsageError(
            "script", f"The name {path} is not UTF-8.", "Rename it; `convmv -f gbk -t utf8` does a folder."
        )
    kind = _kind(path, source)
    if len(source) > most_bytes:
        raise UsageError(
            "script", f"{path} is larger than {most_bytes >> 20} MiB.", "Move its data to a file beside it."
        )
    if kind == "shell":  # Neither bash nor sbatch can read a file as Windows saves it.
        source = source.removeprefix(codecs.BOM_UTF8).replace(b"\r\n" if b"\n" in source else b"\r", b"\n")
    if kind != "python":
        return Script(path, origin, source, kind=kind)
    head = _HEAD.match(source) if head_only else None
    try:
        with warnings.catch_warnings(action="ignore"):
            module = ast.parse(head[0] + b" pass" if head else source, path.name)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        line = getattr(error, "lineno", None)
        problem = (f"line {line}: " if line else "") + getattr(error, "msg", str(error) or "nested too deeply")
        script = Script(path, origin, source, syntax_error=problem)
        if b"@experiment" in source:  # Its parameters are read here, so it must parse here.
            raise script.refuse_syntax(problem) from error
        return script
    try:
        return Script(path, origin, source, question(module), read_signature(module))
    except ParameterError as error:
        raise UsageError("script", f"{path}, {error}", error.hint) from error


def describe(workspace: Workspace, only: str | None = None) -> list[dict[str, Any]]:
    """What `list` prints. A file that cannot be read is listed with its `error`."""
    entries, known = [], by_name(workspace)
    if only is not None and only not in known:
        raise UsageError("unknown_experiment", f"There is no experiment named {only!r}.", suggest(only, known) + _LIST)
    for name, paths in known.items():
        for path in paths if only in (None, name) else ():
            blank = {"name": name, "group": _group_of(workspace, path), "question": "", "parameters": {}}
            entries.append(blank | _describe(path))
    rank = {part: number for number, part in enumerate(COURSE)}
    return sorted(entries, key=lambda entry: (rank.get(entry["group"], len(rank)), entry["group"], entry["name"]))


def _describe(path: Path) -> dict[str, Any]:
    try:
        # Every trigger waits for this, and the course's files are known to parse.
        in_course = path.parent.name in COURSE and path.parents[1] == asset("experiments")
        script = _read(path, path.stem, head_only=in_course)
        if script.syntax_error:
            raise script.refuse_syntax(script.syntax_error)
    except UsageError as error:
        return {"error": error.message}
    facts = {"question": script.question, "by_model": script.by_model}
    if script.signature is None:
        return facts
    return facts | {
        "topics": script.signature.topics,
        "question_zh": script.signature.question_zh,
        "parameters": {
            name: {"type": str(parameter.kind), "default": parameter.default, "quick": parameter.quick}
            for name, parameter in script.signature.parameters.items()
        },
    }


def new_experiment(workspace: Workspace, wanted: str, kernel: bool = False) -> Path:
    """Write a first experiment of the user's own, from a template. With `kernel`, also write NAME_kernel.py."""
    from agent.core.settings import read_text  # It loads pydantic, which `list` does without.

    name = wanted.removesuffix(".py")
    if not (name.isidentifier() and name[0] != "_" and len(name) <= 60):
        near = "_".join(re.findall(r"[^\W_]+", name))[:60]
        hint = f"Try: gpu-experiment new {near if near.isidentifier() else 'my_experiment'}"
        message = f"{wanted[:80]!r} is not a valid name: start with a letter, and use up to 60 letters, digits or _."
        raise UsageError("name", message, hint)
    if name in _IMPORTED or keyword.iskeyword(name):
        message = f"{name} is the name of a Python module or keyword, so an experiment cannot have it."
        raise UsageError("name", message, f"Try: gpu-experiment new {name}_speed")
    path = workspace.experiments / f"{name}.py"
    wrote = dict(
        zip((path, path.with_stem(f"{name}_kernel")), KERNEL_TEMPLATES if kernel else [TEMPLATE], strict=False)
    )
    stems = {new.stem.casefold() for new in wrote}
    taken = [paths[0] for other, paths in by_name(workspace).items() if other.casefold() in stems]
    taken += filter(os.path.lexists, wrote)
    if taken:
        hint = f"Choose another name, or run that one: gpu-experiment run {taken[0].stem}"
        raise UsageError("exists", f"There is already an experiment {workspace.relative(taken[0])}.", hint)
    for new, template in wrote.items():
        own = workspace.root / template
        source = read_text(own if own.is_file() else asset(template))
        path.parent.mkdir(parents=True, exist_ok=True)
        with new.open("x", encoding="utf-8") as file:
            file.write(source.replace("NAME", name) if kernel else source)
    return path
