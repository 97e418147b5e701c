"""`search`: what the notebook already knows. It reads the notes and runs themselves, so nothing can be out of date."""

import os
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from agent.core.errors import UsageError
from agent.core.workspace import Workspace
from agent.notes.search.documents import Document, notes, runs
from agent.notes.search.query import Query

MAX_HITS = 200
_AT_ONCE = 3  # One experiment's hits before another's, so that a sweep cannot crowd out the rest.


def search(
    workspace: Workspace,
    text: str,
    limit: int = 10,
    secrets: Sequence[str] = (),
    check: Callable[[Path], object] = os.fspath,
) -> dict[str, Any]:
    """The best `hits`, and their `total`. `secrets` are never matched or shown, nor a file that `check` refuses."""
    if not 1 <= limit <= MAX_HITS:
        raise UsageError("usage", f"The limit must be from 1 to {MAX_HITS}.", "Add words to narrow the search.")
    query = Query(text)
    scored = [
        (score, document)
        for document in (*notes(workspace, query, secrets), *runs(workspace, query, secrets))
        if (score := query.score(document.fields))
    ]
    if any(not score.missing for score, _ in scored):  # Then half of the words is not enough.
        scored = [(score, document) for score, document in scored if 2 * len(score.missing) < len(query)]
    # The sorts are stable, and runs come newest first.
    scored.sort(key=lambda pair: (-len(pair[0].missing), pair[0].weight), reverse=True)
    seen = Counter[str]()

    def turn(document: Document) -> int:
        seen[document.group] += 1
        return (seen[document.group] - 1) // _AT_ONCE

    hits, total = list[dict[str, Any]](), len(scored)
    for score, document in sorted(scored, key=lambda pair: turn(pair[1])):
        try:
            check(workspace.root / document.path)
        except UsageError:
            total -= 1
            continue
        hits.append(document.hit(query) | {"missing": score.missing})
        if len(hits) == limit:
            break
    return {"query": text, "total": total, "hits": hits}
