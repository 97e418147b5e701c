"""Finds the inputs among the files that would not be sent: those that the program names, other than to write them."""

import glob
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath

from agent.core.catalog import Script
from agent.runs.upload.references import Mention, References

# A program names these folders in order to write there. They are inputs only if a line says that it reads them.
_OUTPUTS = re.compile(
    r"\.?(out|outputs?|runs?|logs?|results?|checkpoints?|ckpts?|wandb|mlruns|multirun|te?mp|cache|build|dist|\w+_logs)"
)
# These are sent only if they are named themselves, and not with their folder.
_PRIVATE = re.compile(r"(?i)secret|private|personal|(^|/)\.|\.(log|bak|tmp|swp|orig|egg-info)$|~$")
_HOLDS_KEYS = re.compile(r"(?i)keys?\b|tokens?\b|cred|passw|auth")  # Of a module, whose text is not searched.


def named_inputs(script: Script, references: References, left_out: Iterable[str]) -> list[str]:
    """Return files and folders, from the root. `left_out` are the tops of what would not be sent."""
    root, left = script.folder, {name.rstrip("/") for name in left_out}
    mentions = list(filter(_counts, references.mentions))
    own_folders = {*map(str, PurePosixPath(script.entry).parents), script.cwd}
    file_names = {one.path for one in mentions if not one.writes and PurePosixPath(one.path).suffix}
    found = {name for name in left if os.path.basename(name) in file_names}
    found.update(name for name in left if _is_imported(root / name, references))
    for mention in mentions:
        for name in _places(script, mention):
            is_left_out = not left.isdisjoint([name, *map(str, PurePosixPath(name).parents)])
            if not (root / name).is_dir():
                found.update([name] if is_left_out and not mention.writes else [])
            elif name in own_folders:
                continue
            elif mention.writes or (_OUTPUTS.fullmatch(os.path.basename(name)) and not mention.reads):
                # As in os.path.join(out_dir, "ckpt.pt").
                inside = (f"{name}/{file}" for file in file_names if is_left_out and "/" not in file)
                found.update(path for path in inside if os.path.isfile(root / path))
            elif is_left_out:
                found.add(name)
            else:
                found.update(path for path in left if path.startswith(f"{name}/") and not is_private(path[len(name) :]))
    return sorted(found)


def _counts(mention: Mention) -> bool:
    """A lone word, as in `visibility: private`, is too little to send a private folder for."""
    return mention.reads or not is_private(mention.path) or bool(re.search("[/.]", mention.path[1:]))


def _is_imported(path: Path, references: References) -> bool:
    """Whether it is a module or a package that the program imports, such as a generated `_version.py`."""
    name = path.name.removesuffix(".py")
    is_wanted = name in references.imported and not (is_private(name) or _HOLDS_KEYS.search(name))
    return is_wanted and (path.suffix == ".py" or (path / "__init__.py").exists())


def is_private(name: str) -> bool:
    return bool(_PRIVATE.search(name))


def _places(script: Script, mention: Mention) -> Iterator[str]:
    """Yield what exists in the project, of all that the text may mean."""
    path = mention.path.removeprefix("*/")
    for base in {script.cwd, mention.folder, ""}:
        name = os.path.normpath(os.path.join(base, path))
        if os.path.isabs(name) or name.partition("/")[0] in (".", ".."):
            continue
        if "*" in name:
            yield from (
                one
                for one in glob.glob(re.sub(r"[\[?]", r"[\g<0>]", name), root_dir=script.folder)
                if not is_private(one)
            )
        elif os.path.exists(script.folder / name):
            yield name
