"""Users' text stays text: whatever a template prints is escaped, unless a filter has made it `Markdown`."""

import re

from agent.core.text import printable

_SPECIAL = re.compile(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])|&(?=#?\w+;)|^[#>]|^[-+](?=\s)|^[-=](?=[-=]+$)")


class Markdown(str):
    """Text that is already safe to print."""


def _one_line(value: object) -> str:
    return " ".join(printable(str(value).replace("\r", " ")).split())


def escape(value: object) -> str:
    if isinstance(value, Markdown):
        return value
    return "" if value is None else _SPECIAL.sub(r"\\\g<0>", _one_line(value)).replace("<", "&lt;")


def excerpt(line: str, start: int, chars: int) -> str:
    """Return part of a line, with an ellipsis at each end that was cut."""
    return ("…" if start else "") + line[start : start + chars] + ("…" if start + chars < len(line) else "")


def _fence(text: str, shortest: int) -> str:
    return "`" * max(shortest, max(map(len, re.findall("`+", text)), default=0) + 1)


def code(value: object) -> Markdown:
    """Return an inline code span that is safe in a table too."""
    text = _one_line(value)
    if not text or "|" in text or "<" in text:  # A table cell ends at a bar even inside backticks.
        return Markdown(escape(text))
    fence = _fence(text, 1)
    return Markdown(f"{fence}{text}{fence}" if len(fence) == 1 else f"{fence} {text} {fence}")


def block(text: str, language: str = "text") -> Markdown:
    fence = _fence(text, 3)
    return Markdown(f"{fence}{language}\n{printable(text)}\n{fence}")
