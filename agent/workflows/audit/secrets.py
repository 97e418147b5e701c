"""Finds the secrets that earlier runs stored, and removes them. It changes no output file or user's text."""

import hashlib
import json
import re
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

from agent.core import placeholders
from agent.core.errors import UsageError
from agent.core.files import ignore_in_git, list_files, locked, write_atomically
from agent.core.run import Run
from agent.core.secrets import (
    DISTINCT,
    MAX_SEARCHED_BYTES,
    as_printed,
    find,
    holds,
    known_secrets,
    looks_random,
    masked,
    printed_forms,
)
from agent.core.store import RunStore
from agent.core.text import END_NAME
from agent.core.workspace import Workspace
from agent.notes import render
from agent.notes.blocks import read_block, write_block
from agent.results.stored import RESULTS_FILE
from agent.workflows.audit.inspection import notebook_files

BLOCK_BYTES, OVERLAP_BYTES = 4 * 2**20, 2**14
_TEXTS = {"reason", "why", "advice", "warnings", "conclusions", "gates", "skipped", "findings"}


def scrub(store: RunStore, write: bool) -> list[Path]:
    """Return the files that contain a secret. With `write`, also remove the secrets."""
    workspace, found = store.workspace, list[Path]()
    runs = [(run, _in_options(run)) for run in store.newest_first()]
    # A value that could be a word or a figure is looked for only in its own run's files: a rewrite cannot be undone.
    candidates = set(known_secrets(workspace)).union(*(values for _, values in runs))
    shared = list(filter(_is_unmistakable, candidates))
    # The runs go last: until they are rewritten, a repeat of this can still learn the values from them.
    with locked(workspace.notebook) if write and runs else nullcontext():
        pages = dict.fromkeys(_pages(workspace), shared)
        for run, values in runs:
            for path in (store.folder(run.id) / "note.md", workspace.root / (run.note or "")):
                if values and path in pages:
                    pages[path] = pages[path] + printed_forms(values)
        found += [path for path, known in pages.items() if _scrub_block(path, known, write)]
        found += [path for path in _records(workspace) if _scrub_record(path, shared, write)]
    for run, values in runs:
        folder, known = store.folder(run.id), shared + printed_forms(values)
        streams = dict.fromkeys(("log.txt", END_NAME, "job.sh"), known) | {"records.jsonl": shared}
        found += [folder / name for name, its in streams.items() if _scrub_log(folder / name, as_printed(its), write)]
        found += [folder / RESULTS_FILE] if _scrub_record(folder / RESULTS_FILE, known, write, typed=False) else []
        if _scrubbed(run, known) != run:
            found.append(folder / "run.json")
            if write:
                RunStore(workspace).update(run.id, partial(_rewrite, folder=folder, known=known, values=values))
    return found


def _is_unmistakable(value: str) -> bool:
    return looks_random(value) or (len(value) >= DISTINCT and bool(re.search(r"\d\D*[A-Za-z]|[A-Za-z]\D*\d", value)))


def _options(run: Run) -> dict[str, Any]:
    return run.model_dump(include=placeholders.FIELDS) | {"command": run.source.command}


def _in_options(run: Run) -> list[str]:
    values: dict[str, str] = {}
    placeholders.withhold(_options(run), into=values)
    return list(values.values())


def _scrubbed(run: Run, known: list[str]) -> Run:
    options = placeholders.withhold(_options(run), into={})
    stored = run.model_dump() | masked(run.model_dump(include=_TEXTS), known)
    stored["source"]["command"] = options.pop("command", run.source.command)
    return Run.model_validate(stored | options)


def _rewrite(run: Run, folder: Path, known: list[str], values: list[str]) -> None:
    was_sealed, command = run.seal == run.findings_digest, run.source.command
    vars(run).update(vars(_scrubbed(run, known)))
    run.seal = run.findings_digest if was_sealed else run.seal
    if run.source.command != command:
        source = f"{run.source.command}\n".replace("\r\n", "\n").encode()
        write_atomically(folder / "source" / run.source.script, source)
        run.source.sha256 = hashlib.sha256(source).hexdigest()
    if run.fetched:
        small = [file for file in list_files(folder / "files") if file[1].stat().st_size <= MAX_SEARCHED_BYTES]
        names = [name for name, path in small if holds(path.read_bytes(), as_printed(values))]
        run.placement.secret_files = sorted({*names, *(run.placement.secret_files or ())})
        ignore_in_git(folder, [f"files/{name}" for name in names])


def _pages(workspace: Workspace) -> list[Path]:
    return [workspace.memory, *workspace.runs.glob("*/note.md"), *notebook_files(workspace, "*.md")]


def _records(workspace: Workspace) -> list[Path]:
    """Return the records that we wrote. The user may keep other files in the notebook."""
    ours = [path for path in notebook_files(workspace, "*.json") if b'"format"' in path.read_bytes()]
    return [*ours, workspace.index, *workspace.notebook.glob("replaced/*.txt")]


def _masked_page(text: str, known: list[str]) -> str:
    text = re.sub(r"`[^`\n]+`", lambda code: placeholders.line_without_secrets(code[0]), text)
    return str(masked(text, [*known, *(render.escape(value) for value in known)]))


def _scrub_block(path: Path, known: list[str], write: bool) -> bool:
    with suppress(UsageError):  # The inspection reports a damaged one.
        if (block := read_block(path, str(path))) and (body := _masked_page(block[0], known)) != block[0]:
            if write:
                write_block(path, body)
            return True
    return False


def _scrub_record(path: Path, known: list[str], write: bool, typed: bool = True) -> bool:
    with suppress(FileNotFoundError, ValueError, RecursionError):
        text = path.read_text("utf-8")
        before = json.loads(text) if path.suffix == ".json" else text
        after = masked(before, known, typed) if path.suffix == ".json" else _masked_page(text, known)
        if after != before and write:
            write_atomically(path, json.dumps(after, indent=1) + "\n" if path.suffix == ".json" else after)
        return bool(after != before)
    return False


def _scrub_log(path: Path, known: list[bytes], write: bool) -> bool:
    """Overwrite each byte of a secret with a star, so that offsets still match the host's copy of the log."""
    found = False
    with suppress(FileNotFoundError), path.open("r+b" if write else "rb") as file:
        for offset in range(0, path.stat().st_size, BLOCK_BYTES):
            file.seek(offset)
            spans = find(file.read(BLOCK_BYTES + OVERLAP_BYTES), known)
            found |= bool(spans)
            for start, end, _ in spans if write else ():
                if start < BLOCK_BYTES:
                    file.seek(offset + start)
                    file.write(b"*" * (end - start))
    return found
