"""What a program refers to: the packages that it imports, and the files that it, its modules or its configs name."""

import ast
import os
import re
import sys
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from agent.core.catalog import MAX_SOURCE_BYTES, SETTINGS_SUFFIXES, Script
from agent.runs.upload.withheld import paths_in

MAX_TEXT_BYTES = 2**20
_FORGIVING = {"ImportError", "ModuleNotFoundError", "Exception", "BaseException"}
_KERNEL = ("nbclient", "ipykernel.kernelapp")
_READABLE = (".py", ".sh", ".bash", ".json", *SETTINGS_SUFFIXES)
# A comment, a docstring and a dictionary's key match without a group, so that they are passed over.
_PYTHON = re.compile(
    r'''\#.* | """(?s:.*?)""" | \'\'\'(?s:.*?)\'\'\' | (?<=[\w\])]\[)(?:"[^"\n]*"|'[^'\n]*') | (?:"\w*"|'\w*'):\ (?=\S)
    | ^[ \t]*(?P<import>from[ \t]+\S+[ \t]+import[ \t]*\([^)]*|(?:from|import)[ \t][^;\n]*)
    | "(?P<double>[^"\n]*)" | '(?P<single>[^'\n]*)' ''',
    re.MULTILINE | re.VERBOSE,
)
_VARIABLE = re.compile(r"\$?\{[^{}]*\}+|\$\w+|%\d*[sd]")
_WRITES = re.compile(
    r"""(?i)(?<![a-z])(out|outputs?|outfile|outdir|save\w*|log|logs|log_?dir|logging|dump|write\w*|cache|to_\w+)(?![a-z])"""
    r"""|mkdir|makedirs|Writer|Logger|["'][wax]b?\+?["']|\s>>?\s"""
)
_READS = re.compile(r"(?i)load|resume|restore|read|pretrained")


class Import(NamedTuple):
    name: str  # With dots, down to what is taken from the module.
    file: str
    is_certain: bool  # False inside a function or an `if`, which may never run.

    @property
    def top(self) -> str:
        return self.name.partition(".")[0]


class Mention(NamedTuple):
    """A text that may be a path. A star stands for each part that is filled in at run time."""

    path: str
    folder: str  # Of the file that has it.
    reads: bool  # Its line says that it is read.
    writes: bool  # Its line says that it is written, and not that it is read.


class References:
    """A quick, generous reading. It follows each file whose name or stem occurs in a file that it has read."""

    def __init__(self, script: Script, sources: Mapping[str, Path], arguments: Sequence[str]) -> None:
        self.words: set[str] = set()
        self.imported: set[str] = set()  # The words of import statements.
        self.mentions: set[Mention] = set()
        self._unread: defaultdict[str, list[str]] = defaultdict(list)
        self._pending = [script.entry]
        for name in sources:
            path = PurePosixPath(name)
            if path.suffix in _READABLE or path.name == "Makefile":
                word = {"__init__.py": path.parent.name, "Makefile": "make"}.get(path.name, path.stem)
                self._unread[word].append(name)
        self._add_words(" ".join(arguments))
        self.mentions.update(Mention(path, script.cwd, reads=True, writes=False) for path in paths_in(arguments))
        for name in self._pending:
            if name == script.entry:
                self._read(name, _text_of(script), script.kind in ("python", "notebook"))
            elif sources[name].stat().st_size <= (2**16 if name.endswith(".json") else MAX_TEXT_BYTES):
                self._read(name, sources[name].read_text("utf-8", errors="replace"), name.endswith(".py"))

    def _add_words(self, text: str) -> None:
        for word in {*re.findall(r"\w+", text), *re.findall(r"\w[\w-]*", text)} - self.words:
            self.words.add(word)
            self._pending += [name for name in self._unread.pop(word, ()) if name not in self._pending]

    def _read(self, name: str, text: str, is_python: bool) -> None:
        found: list[tuple[str, str]] = []  # Each text with its line.
        if is_python:
            for match in _PYTHON.finditer(text):
                if match.lastgroup == "import":
                    self._add_words(match["import"])
                    self.imported.update(re.findall(r"\w+", match["import"]))
                elif match.lastgroup:
                    literal = match[match.lastgroup]
                    line = text[text.rfind("\n", 0, match.start()) + 1 :][:500].partition("\n")[0]
                    parts = [part for part in literal.split() if "/" in part or "." in part.strip(".")]
                    found += [(part, line) for part in {literal, *parts}]
        else:
            for line in (re.sub(r"(^|\s)#.*", "", line) for line in text.splitlines()):
                values = re.sub(r"""^\s*["']?[\w.-]+["']?\s*:\s""", "", _VARIABLE.sub("*", line))
                parts = [part for part in re.split(r"""[\s"',;=\[\]()|&]+""", values) if part]
                # A command reads some files and writes others, so only the word before each one counts.
                is_command = not name.endswith((".json", *SETTINGS_SUFFIXES))
                found += [
                    (part, f" {before} " if is_command else line)
                    for before, part in zip(["", *parts], parts, strict=False)
                ]
        self._add_words(" ".join(part for part, _ in found))
        for part, line in found:
            path, around = _VARIABLE.sub("*", part), line.replace(part, "")
            if len(path) < 500 and "\0" not in path and re.search(r"\w", path):
                reads = bool(_READS.search(around))
                self.mentions.add(
                    Mention(path, os.path.dirname(name), reads, bool(_WRITES.search(around)) and not reads)
                )


def _text_of(script: Script) -> str:
    if script.kind != "notebook":
        return script.source.decode(errors="replace")
    from agent.core.jupyter import code_of

    return code_of(script.source)


def foreign_imports(script: Script, bundle: Mapping[str, Path], import_path: Iterable[str]) -> list[Import]:
    """Return what the script and its own modules import from other packages. Optional imports are left out."""
    sources = {name.removeprefix("source/"): path for name, path in bundle.items() if name.endswith(".py")}
    folders = {str(parent) for name in sources for parent in PurePosixPath(name).parents}
    roots = [PurePosixPath(folder) for folder in (script.cwd, *import_path, "", "kit")]
    is_python = script.kind in ("python", "notebook")
    pending = [script.entry] if is_python else _programs_in(_text_of(script), sources, roots)
    roots += dict.fromkeys(PurePosixPath(file).parent for file in pending)
    # A script may put any of the project's folders on its path.
    own_names = {PurePosixPath(name).stem for name in (*sources, *folders)}
    found = [Import(name, script.entry, True) for name in _KERNEL if script.kind == "notebook"]
    certain = set(pending)
    for file in pending:
        source = sources[file].read_bytes()[:MAX_SOURCE_BYTES] if file in sources else _text_of(script).encode()
        for level, parts, is_certain in _imports(source):
            bases = PurePosixPath(file).parents[level - 1 : level] if level else roots
            stems = [str(base.joinpath(*parts[:end])) for base in bases for end in range(1, len(parts) + 1)]
            own = [name for stem in stems for name in (f"{stem}.py", f"{stem}/__init__.py") if name in sources]
            pending += [name for name in dict.fromkeys(own) if name not in pending]
            certain.update(own if is_certain and file in certain else ())
            if not (level or own or folders.intersection(stems) or parts[0] in sys.stdlib_module_names):
                is_certain = is_certain and file in certain and parts[0] not in own_names
                found.append(Import(".".join(parts).removesuffix(".*"), file.removeprefix("kit/"), is_certain))
    return found


def _programs_in(command: str, sources: Mapping[str, Path], roots: list[PurePosixPath]) -> list[str]:
    """Return the Python files that a shell script names, as paths or with -m."""
    names = re.findall(r"[\w./-]+\.py\b", command)
    for module in re.findall(r"\s-m\s+([\w.]+)", command):
        names += [module.replace(".", "/") + ending for ending in (".py", "/__main__.py")]
    paths = (os.path.normpath(root / name.lstrip("/")) for name in names for root in roots)
    return list(dict.fromkeys(path for path in paths if path in sources))


def _imports(source: bytes) -> Iterator[tuple[int, list[str], bool]]:
    """Yield each import's level and name, and whether it always runs. Those for type checkers are left out."""
    try:
        with warnings.catch_warnings(action="ignore"):
            module = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return
    pending: list[ast.AST] = [module]
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Import):
            yield from ((0, name.name.split("."), node in module.body) for name in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = node.module.split(".") if node.module else []
            yield from ((node.level, [*package, name.name], node in module.body) for name in node.names)
        elif isinstance(node, ast.Try) and any(_forgives(handler) for handler in node.handlers):
            pending += node.finalbody
        elif isinstance(node, ast.If) and "TYPE_CHECKING" in _names(node.test):
            pending += node.orelse
        elif not (isinstance(node, ast.With) and any(_FORGIVING & _names(item) for item in node.items)):
            pending += ast.iter_child_nodes(node)


def _forgives(handler: ast.ExceptHandler) -> bool:
    catches = handler.type is None or _FORGIVING & _names(handler.type)
    return bool(catches) and not isinstance(handler.body[-1], ast.Raise)


def _names(node: ast.AST) -> set[str]:
    return {getattr(part, "id", None) or getattr(part, "attr", "") for part in ast.walk(node)}
