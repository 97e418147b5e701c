"""MEMORY.md's block, which an agent reads in every conversation. It has a size limit, and comes first in the file."""

import re
from bisect import bisect_left
from functools import partial
from pathlib import Path
from typing import Any

from agent.core.errors import UsageError
from agent.core.workspace import Workspace
from agent.notes.blocks import BEGIN, Block, Render
from agent.notes.index import HEADLINES, Index

# Under 100 lines and 12 KB, with room for the markers, the templates' stamp and CRLF.
MAX_LINES, MAX_BYTES = 96, 11_800
# How many findings each line shows. The first of these that fits is used.
_DETAIL = (HEADLINES, 4, 2, 1)
# An escape or a code span, which stay; or an @ that Claude Code would take for the import of a file.
_IMPORT = re.compile(r"\\.|(`+).*?(?<!`)\1(?!`)|(?P<at>(?<![A-Za-z0-9])@(?=\S))")


def memory_blocks(workspace: Workspace, index: Index, render: Render) -> list[Block]:
    """Return the blocks of notebook/index.md, if it is needed, and of MEMORY.md, unless there never was a finding."""
    found = [(entry, history.note) for history in index.experiments.values() for entry in history.by_device.values()]
    found.sort(key=lambda pair: pair[0].rank, reverse=True)
    if not found and not (workspace.memory.is_file() and BEGIN in workspace.memory.read_bytes()):
        return []
    entries = [entry for entry, _ in found] or [e for history in index.experiments.values() for e in history.recent]
    lang = max(entries, key=lambda entry: entry.order).lang if entries else "en"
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
        message = "The template memory.md.j2 is too long for MEMORY.md, even with no findings."
        raise UsageError("template", message, "Keep it under 100 lines and 12 KB.")
    fits = [partial(text, len(found), shown) for shown in _DETAIL]
    fits += [partial(text, count, 1) for count in range(min(len(found), MAX_LINES) + 1)]
    whole = Block(overflow, partial(text, len(found), HEADLINES, page=overflow))
    fitted = Block(workspace.memory, partial(text, most, detail or 1), at_start=True, other_fits=fits)
    return [whole, fitted] if detail != HEADLINES or overflow.exists() else [fitted]
