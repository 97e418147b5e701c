"""The files that are not sent: which they are, how a user names one to send it, and how the rest are reported."""

import os
import re
from collections.abc import Iterable
from enum import StrEnum
from itertools import pairwise
from pathlib import Path

from agent.core.text import printable
from agent.core.workspace import SETTINGS_FILE

# Never sent with a script, and neither is any name that starts with a dot.
NEVER_WITH_A_SCRIPT = {"__pycache__", "node_modules"}
# Never sent with data. Other hidden files are data: a Zarr store is nothing without them.
NEVER_WITH_DATA = {".git", ".DS_Store", ".gpu-experiment"}
# Never sent with either, from the root of a workspace.
WORKSPACE_OWN = ("hosts", "notebook", "MEMORY.md", SETTINGS_FILE)

_SHOWN = 4
_OUTPUT = re.compile(r"[&\d]?>>?|tee|-o|[-+]*(\w+[-_.])*(out|output|outfile|save|log)([-_.](file|path|to))?")


class Reason(StrEnum):
    CREDENTIAL = "credentials"
    EXCLUDED = "ignored by git"


# By the path that the script would open. A folder's ends in a slash.
Withheld = dict[str, Reason]


def is_hidden(relative: Path) -> bool:
    return any(part.startswith(".") or part in NEVER_WITH_A_SCRIPT for part in relative.parts)


def paths_in(words: Iterable[str]) -> list[str]:
    """Return each word, and its value after `=`, as a path. Words that say where to write are left out."""
    paths = []
    for before, word in pairwise(["", *words]):
        key, equals, value = word.partition("=")
        option = before if before[:1] in "-&>012" or before == "tee" else ""
        if not _OUTPUT.fullmatch(key if equals else option):
            paths += [word, value] if value else [word]
    return [os.path.normpath(path) for path in paths if path and "\0" not in path]


def told(withheld: Withheld) -> str:
    """Return the line that tells the user which files were not sent."""
    parts = []
    for reason in Reason:
        names = sorted((name for name in withheld if withheld[name] is reason), key=lambda n: (n.count("/"), n))
        more = f" and {len(names) - _SHOWN:,} more" if len(names) > _SHOWN else ""
        if names:
            parts.append(f"{', '.join(names[:_SHOWN])}{more} ({reason})")
    return printable(" ".join(f"Not sent: {'; '.join(parts)}.".split()))
