"""The code of an optimisation: a frozen copy of the project, each trial's changes to it, and scratch copies."""

import hashlib
import os
import re
import shutil
from collections.abc import Collection
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path

from agent.core.catalog import SETTINGS_SUFFIXES, SUFFIXES
from agent.core.errors import UsageError, suggest
from agent.core.files import list_files, write_atomically
from agent.core.messages import message
from agent.core.secrets import DISTINCT, as_printed, known_secrets, masked
from agent.core.workspace import Workspace
from agent.notes.changes import is_same_file
from agent.runs.upload.bundle import Bundle, sources_of
from agent.runs.upload.credentials import is_credential
from agent.runs.upload.withheld import is_hidden
from agent.workflows.studies.diffs import Changes, diff_of
from agent.workflows.studies.optimize.evidence import shortcut_in_source
from agent.workflows.studies.optimize.record import Idea, Optimization
from agent.workflows.studies.optimize.search import Refused

MAX_FILE_BYTES, MAX_CHANGED_FILES, MAX_DIFF_CHARS = 2**20, 100, 8000
# A new file of another kind is taken for an output of the proposer's own runs, and is left behind.
CODE_SUFFIXES = (*SUFFIXES, *SETTINGS_SUFFIXES, ".pth", ".pyc", ".so", ".c", ".cc", ".cpp", ".h", ".cuh")
# A check such as `pytest` finds these by itself, without naming them.
_TESTS = re.compile(r"(^|/)(tests?/|((test_[^/]*|[^/]*_test|conftest)\.py|pytest\.ini)(/|$))")


def _matches(name: str, pattern: str) -> bool:
    globs = (pattern, pattern.replace("**/", ""))
    return pattern in (".", name) or name.startswith(f"{pattern}/") or any(fnmatchcase(name, glob) for glob in globs)


def _is_text(path: Path) -> bool:
    return path.stat().st_size <= MAX_FILE_BYTES and b"\0" not in path.read_bytes()


def require_editable(patterns: list[str], files: Bundle) -> None:
    sent = {name: path for name, path in sources_of(files).items() if not is_hidden(Path(name))}
    for pattern in patterns:
        if not any(_matches(name, pattern) and _is_text(path) for name, path in sent.items()):
            hint = f"{suggest(pattern, sent)}`run --dry-run` lists them. Name a folder to allow new files in it."
            raise UsageError("usage", f"--edit {pattern} matches no text file of those that are sent.", hint)


def protected(patterns: list[str], measuring: set[str], files: Bundle) -> list[str]:
    """Return the files that measure and check, of those that a folder or a glob would let a proposer change."""
    sent = (name for name in measuring if f"source/{name}" in files and name not in patterns)
    return sorted(name for name in sent if any(_matches(name, pattern) for pattern in patterns))


class Versions:
    def __init__(self, workspace: Workspace, record: Optimization) -> None:
        self._workspace, self._record, self._folder = workspace, record, record.folder(workspace)

    def freeze(self, files: Bundle) -> None:
        """Give every run the files as they were at the start, since the user may be editing them meanwhile."""
        write_atomically(self._folder / ".gitignore", "# Copies of your code.\n*/\n*.patch\n")
        for name, path in files.items():
            (copy := self._folder / "original" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, copy)
            copy.chmod(path.stat().st_mode & 0o777 | 0o600)

    @cached_property
    def original(self) -> Bundle:
        return dict(list_files(self._folder / "original"))

    def _changed(self, version: int) -> dict[str, Path]:
        return dict(list_files(self._folder / "versions" / str(version)))

    def changes(self, version: int) -> Changes:
        """How a version differs from the original."""
        return {name: path.read_bytes() for name, path in self._changed(version).items()}

    def visible(self, version: int) -> dict[str, Path]:
        """The files that a proposer may see. Like any model, it sees no hidden ones."""
        files = sources_of(self.original) | self._changed(version)
        return {name: path for name, path in files.items() if not is_hidden(Path(name))}

    def is_named(self, name: str) -> bool:
        return any(_matches(name, one) for one in self._record.edit)

    def may_edit(self, name: str) -> bool:
        patterns = self._record.edit
        if self._record.check and _TESTS.search(name):
            patterns = [one for one in patterns if _TESTS.search(f"{one}/")]
        return name not in self._record.protected and any(_matches(name, one) for one in patterns)

    def editable(self, version: int) -> dict[str, Path]:
        return {name: path for name, path in self.visible(version).items() if self.may_edit(name)}

    def edited_by_user(self, root: Path) -> list[str]:
        originals = {name: path for name, path in self.editable(0).items() if path.suffix in CODE_SUFFIXES}
        return [name for name, path in originals.items() if not is_same_file(path, root / name)]

    def check_out(self, version: int, scratch: Path) -> None:
        for name, path in self.visible(version).items():
            (scratch / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, scratch / name)

    def take_in(self, trial: Idea, scratch: Path, outputs: Collection[str], error: str) -> None:
        """Make a trial's version from a scratch copy, or raise `Refused`.

        `outputs` are the script's own, and `error` is the proposer's last, which may explain why it changed nothing.
        """
        before = self.visible(trial.parent)
        changes, outside = self._differences(before, scratch, outputs)
        earlier = {name: before[name].read_bytes() if name in before else None for name in changes}
        diff, secrets = diff_of(changes, earlier), known_secrets(self._workspace)
        added = b"\n".join(line for line in diff.split(b"\n") if line.startswith(b"+"))
        if any(secret in added for secret in as_printed(secrets) if len(secret) >= DISTINCT):
            raise Refused(message("optimize.secret"))
        text = masked(diff.decode(errors="replace"), secrets)
        trial.files, trial.diff = sorted(changes), text[:MAX_DIFF_CHARS] + ("\n…" if text[MAX_DIFF_CHARS:] else "")
        if outside:
            raise Refused(message("optimize.outside", files=masked(_listed(outside), secrets)))
        if not changes:
            raise Refused(message("optimize.no_change", error=error and f" {error}"))
        for name, content in changes.items():
            if why := shortcut_in_source(earlier[name] or b"", content):
                raise Refused(why)
        trial.digest = hashlib.sha256(diff).hexdigest()[:16]
        for other in self._record.trials:  # Testing a change again until it passes would break the bound.
            if other is not trial and (other.parent, other.digest) == (trial.parent, trial.digest) and other.was_tried:
                raise Refused(message("optimize.repeated", number=other.number))
        folder = self._folder / "versions" / str(trial.number)
        shutil.rmtree(folder, ignore_errors=True)  # A call may have been killed just after this step.
        for name, content in (self.changes(trial.parent) | changes).items():
            write_atomically(folder / name, content)

    def _differences(
        self, before: dict[str, Path], scratch: Path, outputs: Collection[str]
    ) -> tuple[Changes, list[str]]:
        """Return the changes to editable files, and the other files that were changed."""
        now = {name: path for name, path in list_files(scratch, [".git", ".venv"]) if not is_hidden(Path(name))}
        changes, outside = Changes(), []
        for name in sorted(before.keys() | now.keys()):
            path, is_code = scratch / name, name.endswith(CODE_SUFFIXES)
            is_plain = name in now and path.is_file() and not path.is_symlink() and os.access(path, os.R_OK)
            if is_plain and name in before and _is_equal(path, before[name]):
                continue
            if name in outputs and not is_code:
                continue
            if not self.may_edit(name):
                outside += [name] if name in before or is_code else []
            elif is_plain and _is_text(path) and not is_credential(path) and name.isprintable():
                changes[name] = path.read_bytes()
            elif name in before or is_code:
                raise Refused(message("optimize.not_text", file=name.encode(errors="replace").decode()))
        if len(changes) > MAX_CHANGED_FILES:
            raise Refused(message("optimize.too_many_files", count=MAX_CHANGED_FILES))
        return changes, outside

    def patch(self, version: int, prefix: str) -> bytes:
        changes, files = self.changes(version), sources_of(self.original)
        return diff_of(changes, {name: files[name].read_bytes() if name in files else None for name in changes}, prefix)


def _is_equal(one: Path, other: Path) -> bool:
    return one.stat().st_size == other.stat().st_size and one.read_bytes() == other.read_bytes()


def _listed(names: list[str]) -> str:
    return (", ".join(names[:5]) + (", …" if names[5:] else "")).encode(errors="replace").decode()
