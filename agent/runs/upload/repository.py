"""What git knows of a run's code: its commit and uncommitted changes, and enough for git to answer on the host.

The host gets the last commit and its trees, and the committed version of each edited file. It gets no history, no
remote's address, nothing of a file that is not sent, and no committed versions if the edits touch a secret.
"""

import json
import os
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from agent.core.catalog import Script
from agent.core.secrets import known_secrets, masked
from agent.core.workspace import Workspace, asset
from agent.runs.upload.withheld import git, git_bytes, repository

DIFF_FILE = "uncommitted.diff"
MAX_DIFF_BYTES, MAX_NAMES = 4 * 2**20, 100


@dataclass
class Version:
    commit: str | None = None
    uncommitted: list[str] = field(default_factory=list)
    files: dict[str, bytes] = field(default_factory=dict)  # To store with the run. Those under git/ are sent too.


def version_of(script: Script, sent: Collection[str], workspace: Workspace) -> Version:
    """`sent` are the script's files, by their paths from its root."""
    top = repository(script.path.parent)
    # A shipped experiment may lie in a virtual environment inside an unrelated repository.
    if top is None or (script.shipped and top != asset("")) or script.path.is_relative_to(workspace.runs):
        return Version()
    if script.shipped or script.by_model or not script.folder.is_relative_to(top):
        return Version(git(top, "rev-parse", "--verify", "--quiet", "HEAD") or None)
    questions = (
        ["rev-parse", "HEAD", "HEAD^{tree}", "--symbolic-full-name", "HEAD"],
        ["ls-tree", "-r", "-t", "-z", "HEAD"],
        ["diff", "HEAD", "--name-only", "--no-renames", "-z"],
        ["describe", "--tags"],
    )
    with ThreadPoolExecutor() as pool:
        head, listing, edited, description = pool.map(lambda words: git(top, *words), questions)
    if not head:
        return Version()
    commit, tree, branch = head.split("\n")
    entries = {
        name: about.split()[1:] for about, _, name in (one.partition("\t") for one in listing.split("\0") if one)
    }
    prefix = os.path.join(script.folder.relative_to(top), "").removeprefix("./")
    names = {prefix + name for name in sent}
    submodules = tuple(f"{name}/" for name, (kind, _) in entries.items() if kind == "commit")
    changed = sorted(names.intersection(edited.split("\0")))
    new = {name for name in names - entries.keys() if not name.startswith(submodules)}
    gone = {name for name in edited.split("\0") if name.startswith(prefix) and not os.path.lexists(top / name)}
    version = Version(commit, sorted({*changed, *new, *gone})[:MAX_NAMES])

    if changed:
        options = ["--no-ext-diff", "--no-textconv", "--no-color", "--src-prefix=a/", "--dst-prefix=b/"]
        diff = git_bytes(top, "--literal-pathspecs", "diff", "HEAD", *options, "--", *changed[:1000])[:MAX_DIFF_BYTES]
        text = masked(diff.decode(errors="surrogateescape"), known_secrets(workspace))
        version.files[DIFF_FILE] = text.encode(errors="surrogateescape")
        if version.files[DIFF_FILE] != diff:  # The committed version may hold a secret that has been taken out.
            names, changed = names.difference(changed), []
    objects = [commit, tree, *(sha for kind, sha in entries.values() if kind == "tree")]
    objects += [entries[name][1] for name in changed if name in entries and not prefix]
    pack = git_bytes(top, "pack-objects", "--stdout", "--window=0", "-q", given="\n".join(dict.fromkeys(objects)))
    absent = [name for name, (kind, _) in entries.items() if kind != "tree" and (prefix or name not in names)]
    about = {"commit": commit, "branch": branch, "description": description, "absent": absent}
    version.files |= {"git/objects.pack": pack, "git/head.json": json.dumps(about).encode()}
    return version
