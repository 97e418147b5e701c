"""The files that are held back: how a user names one to send it, and the line that tells of the rest."""

import os
import re
from collections.abc import Iterable
from enum import StrEnum
from itertools import pairwise

from agent.core.text import printable

_SHOWN = 4
_OUTPUT = re.compile(r"[&\d]?>>?|tee|-o|[-+]*(\w+[-_.])*(out|output|outfile|save|log)([-_.](file|path|to))?")


class Reason(StrEnum):
    CREDENTIAL = "credentials"
    EXCLUDED = "ignored by git"


# By the path that the script would open. A folder's ends in a slash.
Withheld = dict[str, Reason]


def paths_in(words: Iterable[str]) -> list[str]:
    """What each word, or its value after `=`, would be as a path. Where a program is told to write is no input."""
    paths = []
    for before, word in pairwise(["", *words]):
        key, equals, value = word.partition("=")
        if not _OUTPUT.fullmatch(key if equals else before if before[:1] in "-&>012" or before == "tee" else ""):
            paths += [word, value] if value else [word]
    return [os.path.normpath(path) for path in paths if path and "\0" not in path]


def told(withheld: Withheld) -> str:
    parts = []
    for reason in Reason:
        names = sorted((name for name in withheld if withheld[name] is reason), key=lambda n: (n.count("/"), n))
        more = f" and {len(names) - _SHOWN:,} more" if len(names) > _SHOWN else ""
        parts += [f"{', '.join(names[:_SHOWN])}{more} ({reason})"] if names else []
    return printable(" ".join(f"Not sent: {'; '.join(parts)}.".split()))
