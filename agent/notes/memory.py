"""MEMORY.md's block, which agents are given in every conversation. So it has a budget, and comes first in the file."""

import re
from bisect import bisect_left
from functools import partial
from pathlib import Path
from typing import Any

from agent.errors import UsageError
from agent.notes.blocks import BEGIN, write_block
from agent.notes.index import HEADLINES, Index
from agent.notes.sheets import Render, Sheet
from agent.workspace import Workspace

# Under 100 lines and 12 KB, with room for the markers, the templates' stamp and CRLF.
MAX_LINES, MAX_BYTES = 96, 11_800
# Findings a line, from the roomiest form to the tightest.
_DETAIL = (HEADLINES, 4, 2, 1)
# An escape or a code span, which stay; or an @ that Claude Code would take for the import of a file.
_IMPORT = re.compile(r"\\.|(`+).*?(?<!`)\1(?!`)|(?P<at>(?<![A-Za-z0-9])@(?=\S))")


class _Leading(Sheet):
    def write(self, body: str, stamp: str) -> None:
        write_block(self.path, f"{body.rstrip()}\n{stamp}", at_start=True)


def memory_sheets(workspace: Workspace, index: Index, render: Render) -> list[Sheet]:
    """notebook/index.md if it is needed, and MEMORY.md unless it has never had a finding."""
    found = [(entry, history.note) for history in index.experiments.values() for entry in history.by_device.values()]
    found.sort(key=lambda pair: pair[0].rank, reverse=True)
    if not found and not (workspace.memory.is_file() and BEGIN in workspace.memory.read_bytes()):
        return []
    speakers = [entry for entry, _ in found] or [e for history in index.experiments.values() for e in history.recent]
    lang = max(speakers, key=lambda entry: entry.order).lang if speakers else "en"
    overflow = workspace.notebook / "index.md"

    def text(count: int, detail: int, render: Render = render, page: Path = workspace.memory) -> str:
        lines: list[dict[str, Any]] = [
            {
                **dict(entry),
                "findings": [f for at, f in enumerate(entry.findings) if at < detail or f.key == "wall_time"],
                "note": note,
                "dir": f"notebook/runs/{entry.id}",
            }
            for entry, note in found[:count]
        ]
        complete = count == len(found) and detail == HEADLINES
        body = render("memory.md.j2", page, lang, lines=lines, omitted=len(found) - count, complete=complete)
        return _IMPORT.sub(lambda match: r"\@" if match["at"] else match[0], body)

    def too_long(body: str) -> bool:
        return body.count("\n") >= MAX_LINES or len(body.encode(errors="replace")) > MAX_BYTES

    most = min(len(found), MAX_LINES)
    detail = next((detail for detail in _DETAIL if most == len(found) and not too_long(text(most, detail))), None)
    if detail is None:
        most = bisect_left(range(most + 1), True, key=lambda count: too_long(text(count, 1))) - 1
    if most < 0:
        message = "The template memory.md.j2 is over MEMORY.md's budget even with no findings."
        raise UsageError("template", message, "Keep it under 100 lines and 12 KB.")
    whole = Sheet(overflow, partial(text, len(found), HEADLINES, page=overflow))
    fitted = _Leading(workspace.memory, partial(text, most, detail or 1))
    return [whole, fitted] if detail != HEADLINES or overflow.exists() else [fitted]
