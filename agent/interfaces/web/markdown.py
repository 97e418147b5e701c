"""A note as HTML. HTML in it stays text, links lead to pages of the dashboard, and images are fetched by the page."""

import posixpath
import re
from urllib.parse import quote, unquote

from markdown_it import MarkdownIt
from markdown_it.token import Token

_PARSER = MarkdownIt("js-default", {"html": False})
_OF_A_RUN = re.compile(r"notebook/runs/([\w-]+)(?:/(.*))?")


def _target(note: str, link: str) -> str | None:
    """Return the path from the workspace, or None for a link that leads elsewhere."""
    if re.match(r"[a-zA-Z][\w+.-]*:|/|#", link):
        return None
    path = posixpath.normpath(posixpath.join(posixpath.dirname(note), unquote(link.partition("#")[0])))
    return None if path.startswith("..") else path


def _link(token: Token, note: str) -> None:
    link = str(token.attrs.pop("href"))
    path = _target(note, link)
    if re.match("https?://", link):
        token.attrs |= {"href": link, "target": "_blank", "rel": "noopener noreferrer"}
    elif path and (run := _OF_A_RUN.fullmatch(path)) and run[2] in (None, "run.json", "note.md", "log.txt"):
        token.attrs["href"] = f"#/run/{run[1]}" + {"note.md": "/note", "log.txt": "/log"}.get(run[2], "")
    elif path:
        token.attrs["href"] = f"#/notebook?path={quote(path, safe='')}"


def as_html(text: str, note: str) -> str:
    """`note` is the path that its links start from."""
    tokens = _PARSER.parse(text)
    for token in (child for parent in tokens for child in parent.children or ()):
        if token.type == "link_open":
            _link(token, note)
        elif token.type == "image" and (path := _target(note, str(token.attrs.pop("src")))):
            token.attrs["data-path"] = path
    return str(_PARSER.renderer.render(tokens, _PARSER.options, {}))
