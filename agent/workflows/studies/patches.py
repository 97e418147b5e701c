"""Runs a project with changes that exist only in the run's copy. They count as a model's code, whoever sends them."""

import asyncio
import hashlib
import os
from dataclasses import replace
from functools import partial
from pathlib import Path

from agent.core.catalog import Script
from agent.core.errors import UsageError
from agent.core.profile import Profile
from agent.core.run import PATCH_PREFIX, Run
from agent.core.secrets import known_secrets, masked
from agent.core.spec import RunSpec
from agent.core.text import printable
from agent.hosts.transports.base import Ask, agrees
from agent.runs.context import Context
from agent.runs.policy import ModelPolicy
from agent.runs.prepare import Prepared, Program, admit, prepare
from agent.runs.upload.bundle import Bundle, sources_of
from agent.runs.upload.credentials import is_credential
from agent.runs.upload.withheld import is_hidden
from agent.workflows import publish
from agent.workflows.studies.diffs import Changes, apply_patch, diff_of


def require_leave(profile: Profile, ask: Ask | None, question: str) -> None:
    """The rule on a model's code: the profile allows it, or the person at the terminal does."""
    if not profile.agent_code and not agrees(ask, printable(question.replace("\r", "\n"))):
        hint = f"The user can agree at a terminal, or set agent_code = true in hosts/{profile.name}.toml."
        raise UsageError("not_allowed", f"A model's code may not run on host {profile.name}.", hint)


def refuse_withheld(run: Run) -> None:
    if run.withheld:
        message = f"The options hold the secret {run.withheld[0]}, and a model's code runs without your secrets."
        raise UsageError("secret", message, "Leave it out. Download what needs it first, and give that with --data.")


def without_credentials(files: Bundle) -> Bundle:
    """Leave out those that the user named, and that a run of their own code would get."""
    return {name: path for name, path in files.items() if not (name.startswith("source/") and is_credential(path))}


def name_in_project(context: Context, script: Script, typed: str) -> str:
    """Return a file's path from the folder that is sent. `typed` starts in the workspace."""
    path = Path(os.path.realpath(context.policy.inside(typed.replace("\0", "?"))))
    if not path.is_relative_to(script.folder) or path.is_dir():
        message = f"{typed} is no file in {script.folder}, which is sent with {script.name}."
        raise UsageError("patch", message, "Paths start at the workspace's root.")
    if is_hidden(name := path.relative_to(script.folder)) or is_credential(path):
        raise UsageError("not_allowed", f"{typed} may hold secrets.", "Leave it out of the patch.")
    return name.as_posix()


def with_changes(prepared: Prepared, changes: Changes) -> Prepared:
    """Return the run with these files in its copy, and without the user's secrets."""
    run, script = prepared.run.model_copy(deep=True), prepared.script
    script = replace(script, source=changes.get(script.entry, script.source))
    run.source.by_model, run.source.patched, run.secret_env = True, sorted(changes), []
    run.source.sha256 = hashlib.sha256(script.source).hexdigest()
    made = prepared.made | {f"source/{name}": content for name, content in changes.items()}
    return replace(prepared, run=run, script=script, made=made)


async def with_patch(context: Context, prepared: Prepared, patch: str | None) -> Prepared:
    """Apply a unified diff, if there is one and it may run."""
    if patch is None:
        return prepared
    script, profile, policy = prepared.script, prepared.profile, context.policy
    refuse_withheld(prepared.run)
    files = await asyncio.to_thread(without_credentials, prepared.files)
    sent = sources_of(files)

    def read(name: str) -> bytes | None:
        return sent[name].read_bytes() if name in sent else None

    changes = await asyncio.to_thread(apply_patch, patch, partial(name_in_project, context, script), read)
    if not changes:
        raise UsageError("patch", "The patch changes nothing.", "Leave it out, or check its lines.")
    diff = diff_of(changes, {name: read(name) for name in changes}).decode(errors="replace")
    if isinstance(policy, ModelPolicy):
        question = f"{diff}\nThe model wrote the above, for {script.name}. Run it on {profile.name}?"
        require_leave(profile, policy.ask, question)
    shown = {"patch.diff": masked(diff, known_secrets(context.workspace)).encode()}
    return with_changes(replace(prepared, files=files, made=prepared.made | shown), changes)


async def try_patch(
    context: Context, program: Program, patch: str, host: str | None, spec: RunSpec, detach: bool
) -> Run:
    context.policy.require_asked()
    if spec.resume is not None:
        raise UsageError("usage", "A resumed run takes no patch.", "Start a new run with it.")
    prepared = await with_patch(context, await prepare(context, program, host, spec), patch)
    prepared.run.part_of = PATCH_PREFIX + hashlib.sha256(prepared.made["patch.diff"]).hexdigest()[:12]
    handle = await admit(context, prepared)
    await (publish.detach if detach else publish.complete)(handle, prepared.survey)
    return handle.run
