"""The files that are not sent: what git excludes, how a user names one to send it, and how the rest are reported.

git says where a repository's rules are and what it tracks. The matching is done here, since `git check-ignore` cannot
look into an ignored folder, through a link, or at a folder that is in no repository.
"""

import os
import re
import subprocess
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from enum import StrEnum
from itertools import pairwise
from pathlib import Path

from agent.core.text import printable
from agent.core.workspace import Workspace

# Not sent with a script unless git tracks them, and neither is any name that starts with a dot.
NEVER_WITH_A_SCRIPT = {"__pycache__", "node_modules"}
# Never sent with data. Other hidden files are data: a Zarr store is nothing without them.
NEVER_WITH_DATA = {".git", ".DS_Store", ".gpu-experiment"}

_SHOWN = 4
_OUTPUT = re.compile(r"[&\d]?>>?|tee|-o|[-+]*(\w+[-_.])*(out|output|outfile|save|log)([-_.](file|path|to))?")

_ANY_NAME = "\x7f"  # Only a rule for all that a folder holds matches this.


class Reason(StrEnum):
    CREDENTIAL = "credentials"
    EXCLUDED = "ignored by git"


# By the path that the script would open. A folder's ends in a slash.
Withheld = dict[str, Reason]


def is_hidden(relative: Path) -> bool:
    return any(part.startswith(".") or part in NEVER_WITH_A_SCRIPT for part in relative.parts)


def paths_in(words: Iterable[str]) -> list[str]:
    """Return each word, and its value after `=`, as a path. Words that say where to write are left out."""
    paths = []
    for before, word in pairwise(["", *words]):
        key, equals, value = word.partition("=")
        option = before if before[:1] in "-&>012" or before == "tee" else ""
        if not _OUTPUT.fullmatch(key if equals else option):
            paths += [word, value] if value else [word]
    return [os.path.normpath(path) for path in paths if path and "\0" not in path]


def told(withheld: Withheld) -> str:
    """Return the line that tells the user which files were not sent."""
    parts = []
    for reason in Reason:
        names = sorted((name for name in withheld if withheld[name] is reason), key=lambda n: (n.count("/"), n))
        more = f" and {len(names) - _SHOWN:,} more" if len(names) > _SHOWN else ""
        if names:
            parts.append(f"{', '.join(names[:_SHOWN])}{more} ({reason})")
    return printable(" ".join(f"Not sent: {'; '.join(parts)}.".split()))


@dataclass(frozen=True)
class _Rule:
    line: str
    base: str  # The folder that it counts from, with a slash.
    regex: re.Pattern[str]

    def matches(self, path: str, is_folder: bool) -> bool:
        match = (is_folder or self.line[-1] != "/") and self.regex.search(path.removeprefix(self.base))
        # pathspec's only group marks a match of a folder above, which has been judged by itself.
        return bool(match and match.lastgroup is None)


@dataclass(frozen=True)
class _Folder:
    """What holds for the entries of a folder."""

    rules: tuple[_Rule, ...] = ()  # The weakest first.
    tracked: set[str] = field(default_factory=set)  # With the folders that they are in.
    any_case: bool = False
    excluded_by: str | None = None


class Excludes:
    """In the folder `opened`, which the user has named, the rules that exclude all of it do not count."""

    def __init__(self, top: Path, opened: Path | None = None) -> None:
        self._top, self._opened, self._folders = top, opened, dict[Path, _Folder]()

    def rule(self, path: Path, is_folder: bool = False) -> str | None:
        """Return the line that excludes `path`, if any."""
        if self._top not in path.parents or self.tracks(path):
            return None
        return None if self._opened and self._opened.is_relative_to(path) else self._matching(path, is_folder)

    def tracks(self, path: Path) -> bool:
        """Whether git tracks the file, or anything in the folder."""
        return self._top in path.parents and str(path) in self._inside(path.parent).tracked

    def covers(self, folder: Path) -> bool:
        """Whether a folder below the top is excluded whole, as by `scratch/` or `scratch/*`."""
        # With `*` and `!*.py`, someone lists what they want. That is no scratch folder.
        return folder != self._top and all(self.rule(folder / (_ANY_NAME + ending)) for ending in ("", ".py"))

    def lines(self, folders: Collection[Path]) -> set[str]:
        return {rule.line for folder in folders for rule in self._inside(folder).rules}

    def _matching(self, path: Path, is_folder: bool) -> str | None:
        folder, text = self._inside(path.parent), str(path)
        if folder.excluded_by:
            return folder.excluded_by
        line = next((rule.line for rule in reversed(folder.rules) if rule.matches(text, is_folder)), "!")
        return None if line.startswith("!") else line

    def _inside(self, path: Path) -> _Folder:
        if path not in self._folders:
            if os.path.exists(f"{path}/.git"):
                folder = _ask_git(path)
            elif path == self._top:
                folder = _Folder()
            else:
                folder = replace(self._inside(path.parent), excluded_by=self._matching(path, True))
            rules = (*folder.rules, *_read(path / ".gitignore", path, folder.any_case))
            if path == self._opened:
                folder = replace(folder, excluded_by=None)
                rules = tuple(rule for rule in rules if not rule.matches(str(path / _ANY_NAME), True))
            self._folders[path] = replace(folder, rules=rules)
        return self._folders[path]


def top_of(folder: Path, workspace: Workspace) -> Path:
    """Return where the rules for `folder` begin."""
    return repository(folder) or (workspace.root if folder.is_relative_to(workspace.root) else folder)


def repository(folder: Path) -> Path | None:
    return next((parent for parent in (folder, *folder.parents) if os.path.exists(parent / ".git")), None)


def git_bytes(top: Path, *words: str, given: str = "") -> bytes:
    """Return git's output, or nothing if git is absent or fails. `given` are lines for its input."""
    # A hook's variables would point it at another repository.
    env = {name: value for name, value in os.environ.items() if name not in ("GIT_DIR", "GIT_INDEX_FILE")}
    with suppress(OSError, subprocess.SubprocessError):
        command = ["git", "-C", str(top), "-c", "core.fsmonitor=false", "--no-optional-locks", *words]
        lines = f"{given}\n".encode()
        return subprocess.run(command, input=lines, capture_output=True, check=True, timeout=30, env=env).stdout
    return b""


def git(top: Path, *words: str) -> str:
    return os.fsdecode(git_bytes(top, *words)).removesuffix("\n")


def _ask_git(top: Path) -> _Folder:
    any_case = git(top, "config", "--bool", "core.ignoreCase") == "true"
    default = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "git/ignore")
    personal = git(top, "config", "--path", "core.excludesFile") or default
    local = git(top, "rev-parse", "--git-path", "info/exclude") or ".git/info/exclude"
    tracked = set[str]()
    for name in git(top, "ls-files", "-z").split("\0"):
        while name and (path := f"{top}/{name}") not in tracked:
            tracked.add(path)
            name = name.rpartition("/")[0]
    return _Folder((*_read(top / personal, top, any_case), *_read(top / local, top, any_case)), tracked, any_case)


def _read(file: Path, base: Path, any_case: bool) -> list[_Rule]:
    if not (os.path.isfile(file) and os.access(file, os.R_OK)):
        return []
    from pathspec import GitIgnoreSpec

    rules = []
    for line in file.read_text("utf-8-sig", "replace").splitlines():
        line = line if line.endswith("\\ ") else line.rstrip(" ")
        with suppress(ValueError, re.error):  # git passes over a malformed pattern too.
            for pattern in GitIgnoreSpec.from_lines([line.removesuffix("/")]).patterns:
                if pattern.regex:
                    regex = re.compile(pattern.regex.pattern, re.IGNORECASE if any_case else 0)
                    rules.append(_Rule(line, os.path.join(base, ""), regex))
    return rules
