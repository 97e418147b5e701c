"""Finds the links in a generated block whose targets do not exist."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote

# Fenced blocks, escapes and code spans are matched too, so that what looks like a link inside them is passed over.
_TOKEN = re.compile(
    r"^(?P<fence>`{3,})[^`\n]*\n(?s:.*?)^(?P=fence)`*[ \t]*$|\\.|(?P<ticks>`+)(?!`).+?(?<!`)(?P=ticks)(?!`)"
    r"|!?\[(?P<text>(?:\\.|[^\\\]\n])*)\]\((?P<target>[^()\s]+)\)",
    re.MULTILINE,
)


def _is_dead(match: re.Match[str], page: Path) -> bool:
    target = (match["target"] or "").partition("#")[0]
    is_local = target and not re.match(r"[a-zA-Z][\w+.-]*:|//", target)
    return bool(is_local) and not os.path.exists(os.path.normpath(page.parent / unquote(target)))


def dead_links(body: str, page: Path) -> Iterator[tuple[int, str]]:
    """Yield each dead link's line in `body`, from 0, and its target."""
    for match in _TOKEN.finditer(body):
        if _is_dead(match, page):
            yield body.count("\n", 0, match.start()), unquote(match["target"])


def without_dead_links(body: str, page: Path) -> str:
    return _TOKEN.sub(lambda match: f"{match['text']} (✗)" if _is_dead(match, page) else match[0], body)
