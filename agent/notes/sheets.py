"""A generated block before it is written. Writing and `audit` take the same sheets, so they cannot drift apart."""

import hashlib
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from string import ascii_lowercase

from agent.core.files import write_atomically
from agent.core.workspace import Workspace, asset
from agent.notes.blocks import write_block

Render = Callable[..., str]
STAMP = re.compile(r"^<!-- templates [a-z]+ -->", re.MULTILINE)


def stamp_of(workspace: Workspace) -> str:
    """A block's last line, by which `audit` tells a changed template from an edited block."""
    folders = (asset("notebook/templates"), workspace.notebook / "templates")
    in_use = {path.name: path for folder in folders for path in folder.glob("*.j2") if path.is_file()}
    texts = (in_use[name].read_bytes().replace(b"\r\n", b"\n") for name in sorted(in_use))
    # Letters only, so that nobody takes it for a figure.
    letters = (ascii_lowercase[byte % 26] for byte in hashlib.sha256(b"\0".join(texts)).digest()[:6])
    return f"<!-- templates {''.join(letters)} -->"


@dataclass(frozen=True)
class Sheet:
    path: Path
    text: Callable[[Render], str]
    after_new: str = ""
    plots: Mapping[Path, Path] = field(default_factory=dict)  # Each copy beside the note, and its original.

    def copy_plots(self) -> None:
        for copy, image in self.plots.items():
            write_atomically(copy, image.read_bytes())

    def write(self, body: str, stamp: str) -> None:
        write_block(self.path, f"{body.rstrip()}\n{stamp}", self.after_new)
