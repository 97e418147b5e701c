"""Source that a model wrote. It lives in one folder, and every copy of it says where it came from."""

import re

from agent.core import catalog
from agent.core.errors import UsageError
from agent.core.files import write_atomically
from agent.core.workspace import Workspace


def save_draft(workspace: Workspace, name: str, source: str) -> str:
    """Store `source` as an experiment, and return its name. Only an earlier draft is ever replaced."""
    name = name.removeprefix(f"{workspace.relative(workspace.drafts)}/").removesuffix(".py")
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,59}", name):
        raise UsageError("draft", "With `source`, `experiment` must be a plain name.", "Use one like softmax_speed.")
    path = workspace.drafts / f"{name}.py"
    taken = [found for found in catalog.by_name(workspace).get(name, []) if found != path]
    # The name also keys notes and MEMORY.md, so a draft must not take that of a script beside them.
    taken += [found for found in [workspace.root / path.name] if found.exists()]
    adopted = path.exists() and catalog.MODEL_MARK.encode() not in path.read_bytes()
    if taken or adopted or path.resolve() != path:
        raise UsageError("draft", f"The name {name} belongs to the user or the catalog.", "Choose another name.")
    # At the end, so that a traceback's line numbers are those of the source as it was given.
    write_atomically(path, f"{source.replace(catalog.MODEL_MARK, '').rstrip()}\n\n{catalog.MODEL_MARK}\n")
    return name
