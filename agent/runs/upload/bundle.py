"""The files that go to the host with a script."""

import fnmatch
import os
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import gpuexp
from agent.core.catalog import Script
from agent.core.errors import UsageError
from agent.core.files import ignore_in_git, is_named
from agent.core.profile import credential_files
from agent.core.replies import EMPTY_FOLDER
from agent.core.settings import Settings
from agent.core.workspace import NOTEBOOK_OWN, SETTINGS_FILE, Workspace, is_workspace
from agent.hosts.program import INJECTED_FILES, NOTEBOOK_RUNNER
from agent.runs.project import is_shared
from agent.runs.upload.credentials import is_credential
from agent.runs.upload.ignored import is_private, named_inputs
from agent.runs.upload.references import References
from agent.runs.upload.withheld import NEVER_WITH_A_SCRIPT, Excludes, Reason, Withheld, is_hidden, paths_in, top_of

# Files by their path in the run's folder.
Bundle = dict[str, Path]

NOTHING = Path(os.devnull)
_PLACEHOLDERS = (".gitkeep", ".keep", ".gitignore")
_MARKERS = (".project-root", ".here", ".python-version")


def sources_of(bundle: Bundle) -> dict[str, Path]:
    """Return the user's files, by their path from the root."""
    return {name[7:]: path for name, path in bundle.items() if name.startswith("source/") and path != NOTHING}


def kit() -> Bundle:
    return {f"kit/gpuexp/{path.name}": path for path in Path(gpuexp.__file__).parent.glob("*.py")}


@dataclass
class Gathering:
    """Collects a script's files. `withheld` gains those that the user should know are not sent."""

    script: Script
    workspace: Workspace
    settings: Settings
    apart: Collection[Path] = ()  # Folders of data, which are pushed separately.
    no_send: Sequence[str] = ()
    withheld: Withheld = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._root, self._bytes = self.script.folder, 0
        self._bundle: Bundle = {}
        self._folders = [f"source/{self.script.cwd}"] if self.script.cwd else []
        self._passed_over: list[str] = []  # Hidden files and links, which are not worth a notice.
        self._logins = credential_files(self.workspace)

    def gather(self, words: Sequence[str] = (), by_user: bool = False) -> Bundle:
        """`words` are those of a command or its arguments. If they are the user's, what they name is always sent."""
        script, bundle = self.script, self._bundle
        if script.kind != "command":
            bundle[f"source/{script.entry}"] = script.path
        if not (script.shipped or script.by_model or self._root == self.workspace.hosts):
            self._add(self._walk(self._root))
            self._add(self._named(list(words), by_user))
            if by_user or script.kind != "command":
                self._add_ignored_inputs(words if by_user else ())
        for name in sources_of(bundle):
            self.withheld.pop(name, None)
        # A script may save into a folder that it expects to be there.
        parents = set(map(os.path.dirname, [*bundle, *self._folders]))
        room = max(self.settings.max_push_files - len(bundle), 0)
        bundle |= {f"{name}/{EMPTY_FOLDER}": NOTHING for name in self._folders[:room] if name not in parents}
        if script.shipped and script.path.parent.name == "validation":  # One of them runs the others.
            bundle |= {f"source/{path.name}": path for path in script.path.parent.glob("*.py")}
        if script.signature or any(_mentions_kit(path) for path in bundle.values()):
            bundle |= kit()
        injected = INJECTED_FILES | (NOTEBOOK_RUNNER if script.kind == "notebook" else {})
        return bundle | {f"kit/{name}": path for name, path in injected.items()}

    def _add(self, paths: Iterator[Path], input_name: str | None = None) -> None:
        bundle, limits = self._bundle, self.settings
        for path in paths:
            name = f"source/{path.relative_to(self._root).as_posix()}"
            if path.is_dir():
                self._folders.append(name)
            elif name not in bundle and not (self._logins and path.resolve() in self._logins):
                bundle[name] = path
                self._bytes += path.stat().st_size
                if len(bundle) > limits.max_push_files:
                    raise self._too_much(f"{limits.max_push_files} files", "max_push_files", input_name)
                if self._bytes > limits.max_push_mib * 2**20:
                    largest = max(bundle.values(), key=lambda path: path.stat().st_size).relative_to(self._root)
                    raise self._too_much(f"{limits.max_push_mib} MiB, much of it {largest}", "max_push_mib", input_name)

    def _too_much(self, what: str, setting: str, input_name: str | None) -> UsageError:
        message = f"The folder {self._root}, which goes with {self.script.name}, holds more than {what}."
        hint = "Give data with --data DIR, leave files out with --no-send GLOB or .gitignore, send less with --root DIR"
        if input_name:
            message = f"{self.script.name} names {input_name}, and with that the upload is more than {what}."
            hint = f"Give its folder with --data DIR; or, if the run does not read it, add --no-send {input_name}"
        return UsageError("too_large", message, f"{hint}, or raise {setting} in {SETTINGS_FILE}.")

    def _add_ignored_inputs(self, words: Sequence[str]) -> None:
        left_out = [name for name, why in self.withheld.items() if why is Reason.EXCLUDED] + self._passed_over
        if not left_out:
            return
        references = References(self.script, sources_of(self._bundle), words)
        for name in named_inputs(self.script, references, left_out):
            path = self._root / name
            if not self._is_barred(path) and not _is_environment(path):
                self.withheld.pop(f"{name}/", None)
                self._add(self._walk(path, is_input=True) if path.is_dir() else self._file(path, True), name)

    def _named(self, words: list[str], by_user: bool) -> Iterator[Path]:
        """Yield the files that the words name. A model may name only a program, as ./NAME, which git may ignore."""
        for name in paths_in(words):
            path = Path(os.path.normpath(self._root / self.script.cwd / name))
            if os.path.isabs(name) or not path.is_relative_to(self._root) or not os.path.isfile(path):
                continue
            is_program = f"./{name}" in words and os.access(path, os.X_OK) and self._may_follow(path)
            is_allowed = by_user or (is_program and not is_hidden(Path(name)) and not is_credential(path))
            if is_allowed and not self._is_barred(path):
                yield path

    def _is_barred(self, path: Path) -> bool:
        """Whether a path is never sent, even if it is named."""
        inside = [place for place in (path, *path.parents) if self._root in place.parents]
        real = path.resolve()
        return (
            any(self._is_left_out(place) or _is_environment(place) for place in inside)
            or any(self._is_left_out(place) for place in (real, *real.parents) if real != path)
            or not {".git", *NEVER_WITH_A_SCRIPT}.isdisjoint(path.relative_to(self._root).parts)
        )

    def _is_left_out(self, path: Path) -> bool:
        """Whether a path is a workspace's own, is sent as data, or is one that the user has left out."""
        if path in self.apart or path == self.workspace.drafts or not os.access(path, os.R_OK):
            return True  # A model's source runs only under its own name.
        name = str(path).removeprefix(f"{self._root}/")
        if any(is_named(pattern, name) for pattern in self.no_send):
            return True
        if path.name in ("MEMORY.md", SETTINGS_FILE):
            return self._is_workspace(path.parent)
        if path.parent.name == "notebook" and path.name in NOTEBOOK_OWN:
            return self._is_workspace(path.parents[1]) and not self._root.is_relative_to(path)
        if path.parent == self.workspace.hosts or (path.parent.name == "hosts" and self._is_workspace(path.parents[1])):
            return (
                fnmatch.fnmatch(path.name, "*.toml*") or path.name == "known_hosts" or not self._excludes.tracks(path)
            )
        return False

    def _is_workspace(self, folder: Path) -> bool:
        return folder == self.workspace.root or is_workspace(folder)

    @cached_property
    def _excludes(self) -> Excludes:
        root, script = self._root, self.script
        # What a run has stored was chosen then, however git treats the copy.
        top = root if root.is_relative_to(self.workspace.runs) else top_of(root, self.workspace)
        excludes = Excludes(top)
        if not excludes.rule(script.path):
            return excludes
        # A script in an ignored folder, such as scratch/, still needs its modules.
        places = [folder for folder in reversed(script.path.parents) if folder.is_relative_to(root)]
        return Excludes(top, next(filter(excludes.covers, places), None))

    def _walk(self, top: Path, is_input: bool = False) -> Iterator[Path]:
        """Yield the files that may be sent, and the folders that must exist even if empty."""
        only_code, pending = is_shared(self._root), [top]
        while pending:
            for path in sorted(pending.pop().iterdir()):
                name = path.relative_to(self._root).as_posix()
                if self._is_left_out(path) or (is_input and is_private(path.relative_to(top).as_posix())):
                    continue
                if not path.is_dir():
                    yield from self._file(path, is_input) if path.suffix == ".py" or not only_code else ()
                    continue
                is_package = (path / "__init__.py").exists()
                if _is_environment(path) or _is_loop(path) or (only_code and not is_package):
                    continue
                is_unsafe_link = path.is_symlink() and not (is_package or self._may_follow(path))
                if is_unsafe_link or (is_hidden(path.relative_to(top)) and not self._excludes.tracks(path)):
                    self._passed_over += [] if path.name in (".git", *NEVER_WITH_A_SCRIPT) else [name]
                elif not is_input and self._excludes.rule(path, True) and not _is_empty_folder(path):
                    self.withheld[f"{name}/"] = Reason.EXCLUDED
                else:
                    pending.append(path)
                    # Not if its files are only withheld: a script may take the folder as a sign that they are there.
                    is_ours = path in (self.workspace.hosts, self.workspace.notebook)
                    if not is_ours and (
                        _is_empty_folder(path) or any(os.path.exists(path / it) for it in _PLACEHOLDERS)
                    ):
                        yield path

    def _file(self, path: Path, is_input: bool) -> Iterator[Path]:
        relative, excludes = path.relative_to(self._root), self._excludes
        if not path.is_file():
            return
        is_marker = path.name in _MARKERS and not is_hidden(relative.parent)
        if is_credential(path):
            self.withheld[relative.as_posix()] = Reason.CREDENTIAL
        elif is_input and not (path.is_symlink() and self._is_barred(path)):
            yield path
        elif not self._may_follow(path) or (is_hidden(relative) and not (is_marker or excludes.tracks(path))):
            self._passed_over.append(relative.as_posix())
        elif not is_marker and (excludes.rule(path) or (path.is_symlink() and excludes.rule(path.resolve()))):
            self.withheld[relative.as_posix()] = Reason.EXCLUDED
        else:
            yield path

    def _may_follow(self, path: Path) -> bool:
        """Whether a path is no link, or a link to a module or to what is sent anyway. Other targets may be private."""
        if not path.is_symlink():
            return True
        target = path.resolve()
        if not target.is_relative_to(self._root):
            return target.suffix == ".py" and not is_hidden(Path(target.name))
        is_ignored = target.is_dir() and self._excludes.rule(target, True)
        return not (is_hidden(target.relative_to(self._root)) or is_ignored or self._is_barred(target))


def _mentions_kit(path: Path) -> bool:
    if path.suffix not in (".py", ".ipynb"):
        return False
    with path.open("rb") as file:
        return b"gpuexp" in file.read(2**20)


def _is_environment(folder: Path) -> bool:
    return os.path.exists(folder / "pyvenv.cfg") or os.path.isdir(folder / "conda-meta")


def _is_loop(folder: Path) -> bool:
    return folder.is_symlink() and any(parent.resolve().is_relative_to(folder.resolve()) for parent in folder.parents)


def _is_empty_folder(path: Path) -> bool:
    """Whether a folder holds only more folders, and hidden files such as .gitkeep."""
    return path.is_dir() and all(name.startswith(".") for _, _, names in os.walk(path) for name in names)


def keep_from_git(folder: Path, script: Script, bundle: Bundle, workspace: Workspace) -> None:
    """In a run's `folder`, have git ignore the copies of credentials, and of files that it ignores where they are."""
    names, excludes = [], dict[Path, Excludes]()
    for name, path in () if script.shipped else sources_of(bundle).items():
        if name != script.entry:
            root = path.parents[name.count("/")]
            if root not in excludes:
                excludes[root] = Excludes(top_of(root, workspace))
            if is_credential(path) or is_hidden(path.relative_to(root)) or excludes[root].rule(path):
                names.append(f"source/{name}")
    ignore_in_git(folder, names)
