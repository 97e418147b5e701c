"""Makes a run's folder a git repository of one commit, so that a script can ask for its version."""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
from pathlib import Path

from agent.worker.folder import OWN, RunFolder, read_json

# For a host without git. It answers the usual questions about the commit, and is missing for all others.
_STAND_IN = """#!/bin/sh
commit={commit} branch={branch} description={description}
case "$*" in
*rev-parse*--abbrev-ref*|*branch*--show-current*) echo "$branch" ;;
*rev-parse*--short*|*log*-1*[:=]%h) echo "$commit" | cut -c1-7 ;;
*rev-parse*HEAD|*log*-1*[:=]%H) echo "$commit" ;;
*describe*) echo "$description" ;;
*) echo "git: command not found" >&2; exit 127 ;;
esac
"""


def lay_out(draft: RunFolder) -> None:
    folder = draft.path / "git"
    head = read_json(folder / "head.json")
    if not head or os.path.lexists(draft.source / ".git"):
        return
    commit, branch = head["commit"], head["branch"]
    for name in ("objects/pack", "refs"):
        (folder / name).mkdir(parents=True)
    extensions = "[extensions]\nobjectformat = sha256\n" if len(commit) == 64 else ""
    core = f"[core]\nrepositoryformatversion = {int(bool(extensions))}\nbare = false\nfilemode = false\n"
    (folder / "config").write_text(core + extensions)
    (folder / "shallow").write_text(f"{commit}\n")
    (folder / branch).parent.mkdir(parents=True, exist_ok=True)
    (folder / "HEAD").write_text(f"ref: {branch}\n", "utf-8")
    (folder / branch).write_text(f"{commit}\n")  # For a detached head, this is HEAD itself.
    (draft.source / ".git").symlink_to(f"../{OWN}/git")
    if shutil.which("git"):
        _fill(draft.source, folder, head["absent"], head["description"])
        return
    answers = {
        "commit": commit,
        "branch": branch.replace("refs/heads/", "", 1),
        "description": head["description"] or commit[:7],
    }
    program = draft.path / "kit/.bin/git"
    program.parent.mkdir(parents=True, exist_ok=True)
    program.write_text(_STAND_IN.format(**{name: shlex.quote(text) for name, text in answers.items()}), "utf-8")
    program.chmod(0o755)


def _fill(source: Path, folder: Path, absent: list[str], description: str) -> None:
    env = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}

    def git(*words: str, given: bytes = b"") -> None:
        subprocess.run(["git", "--git-dir=.git", *words], cwd=source, env=env, input=given, capture_output=True)

    git("index-pack", "--stdin", given=(folder / "objects.pack").read_bytes())
    git("read-tree", "HEAD")
    if absent:  # Files that were not sent must not look deleted.
        git("update-index", "--skip-worktree", "-z", "--stdin", given=os.fsencode("\0".join([*absent, ""])))
    git("update-index", "-q", "--refresh")
    if description:  # With no history, `git describe` can only find a tag that has its answer for a name.
        author = ["-c", "user.name=gpu-experiment", "-c", "user.email=none", "-c", "tag.gpgSign=false"]
        git(*author, "tag", "--annotate", "--message=", "--", description)
