"""`search`: what the notebook already knows. It reads the notes and runs themselves, so nothing can be out of date."""

import os
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import msgspec

from agent.core.errors import UsageError
from agent.core.workspace import Workspace
from agent.notes.search.documents import Hit, Note, RunGroup, notes, runs
from agent.notes.search.query import Query

MAX_HITS = 200
_AT_ONCE = 3  # One experiment's hits before another's, so that a sweep cannot crowd out the rest.


class SearchResult(msgspec.Struct):
    query: str
    total: int
    hits: list[Hit]

    def as_json(self) -> dict[str, Any]:
        return dict(msgspec.to_builtins(self))


def search_notebook(
    workspace: Workspace,
    text: str,
    limit: int = 10,
    secrets: Sequence[str] = (),
    check: Callable[[Path], object] = os.fspath,
) -> SearchResult:
    """Return the best hits. `secrets` are never matched or shown, and nor is a file for which `check` raises."""
    if not 1 <= limit <= MAX_HITS:
        raise UsageError("usage", f"The limit must be from 1 to {MAX_HITS}.", "Add words to narrow the search.")
    query = Query(text)
    documents: list[Note | RunGroup] = [*notes(workspace, query, secrets), *runs(workspace, query, secrets)]
    scored = [(score, document) for document in documents if (score := query.score(document.fields))]
    if any(not score.missing for score, _ in scored):  # With a full match, drop those that lack half of the words.
        scored = [(score, document) for score, document in scored if 2 * len(score.missing) < len(query)]
    # The sorts are stable, and runs come newest first.
    scored.sort(key=lambda pair: (-len(pair[0].missing), pair[0].weight), reverse=True)
    seen = Counter[str]()

    def turn(document: Note | RunGroup) -> int:
        seen[document.group] += 1
        return (seen[document.group] - 1) // _AT_ONCE

    hits, total = list[Hit](), len(scored)
    for score, document in sorted(scored, key=lambda pair: turn(pair[1])):
        try:
            check(workspace.root / document.path)
        except UsageError:
            total -= 1
            continue
        hits.append(document.hit(query, score.missing))
        if len(hits) == limit:
            break
    return SearchResult(text, total, hits)
