"""`run --resume`: what a run takes over from an earlier one, and where that run's files come from."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from filecmp import cmp
from pathlib import Path

from agent.core.errors import HostError, UsageError
from agent.core.files import file_digest, list_files
from agent.core.replies import OVER_LOG_LIMIT, UNSURE, LeftFile
from agent.core.run import Run
from agent.core.settings import validate
from agent.core.spec import SLURM_FIELDS, RunSpec
from agent.core.store import RunStore
from agent.core.workspace import Workspace
from agent.hosts.client import HostClient
from agent.runs import command
from agent.runs.context import Context
from agent.runs.download import stays_inside
from agent.runs.handle import RunHandle
from agent.runs.upload.bundle import Bundle
from agent.runs.upload.datasets import Wanted

_CHECKPOINT_LINK = re.compile(r"^(latest|last|best)$|\.(pth?|ckpt|bin|safetensors)$")


def _not_resumable(run: Run, why: str, hint: str) -> UsageError:
    return UsageError("not_resumable", f"Run {run.id} cannot be resumed: {why}.", hint)


async def earlier_run(context: Context, run_id: str) -> Run:
    handle = RunHandle(context.silent(), context.store.find(run_id))
    try:
        await handle.refresh()
    except HostError as error:
        if error.kind != "moved":
            raise
        context.progress.notice(f"{error.message} Resuming from the files that were fetched.")
        return handle.run
    if not handle.run.ended:
        raise _not_resumable(
            handle.run, f"it is still {handle.run.state}", f"Wait for it, or: gpu-experiment cancel {run_id}"
        )
    if handle.run.started_at is None:
        how = f"with --resume {handle.run.resumed_from}" if handle.run.resumed_from else "without --resume"
        raise _not_resumable(handle.run, "it never started", f"Run it again {how}.")
    return handle.run


def take_over(
    earlier: Run, experiment: str | os.PathLike[str] | None, spec: RunSpec, workspace: Workspace, host: str
) -> tuple[str | os.PathLike[str] | None, RunSpec]:
    """What to run, and how. Another program, such as an evaluation, takes only the files."""
    origin, was_command = earlier.source.origin, earlier.source.command is not None
    if spec.command is not None:
        same = was_command and command.of_command(spec.command, workspace.root).origin == origin
    elif experiment is not None:
        named = workspace.locate(os.fspath(experiment))
        same = origin == (workspace.relative(named.resolve()) if named else None) or Path(experiment).stem == origin
    else:
        # The script as it is now, since a resume often follows a repair.
        path, same = workspace.root / origin, True
        experiment = None if was_command else path if path.is_file() else origin
    return experiment, inherit(spec, earlier, workspace, host == earlier.host) if same else spec


def inherit(spec: RunSpec, earlier: Run, workspace: Workspace, same_host: bool) -> RunSpec:
    """The earlier run's options under those that were given. Its time limit was for its own stretch alone."""
    stored = RunSpec.from_run(earlier)
    dropped = {"timeout_s", "allow_busy", "profile", "resume"}
    if earlier.by_model:
        dropped.add("why")  # It would pass for the user's words.
    if not (earlier.slurm and same_host):
        dropped |= set(SLURM_FIELDS)
    values = stored.model_dump(exclude_unset=True, exclude=dropped)
    values["data"] = [_from(workspace, origin) for origin in stored.data]
    if stored.root is not None:
        values["root"] = str(workspace.root / stored.root)
    if spec.root is not None:
        values.pop("cwd", None)
    if earlier.gpus > 1 and "gpus" in dropped:
        values["gpus"] = earlier.gpus
    values |= spec.model_dump(exclude_unset=True, exclude_none=True)
    values |= {name: getattr(stored, name) | getattr(spec, name) for name in ("parameters", "env", "metrics")}
    return validate(RunSpec, values, "usage", "run")


def _from(workspace: Workspace, origin: str) -> str:
    """A stored path starts in the workspace, but a typed one in the current folder, which may have a `data` too."""
    folders = (workspace.root / origin, workspace.root / (origin.rpartition(":")[0] or origin))
    return str(folders[0]) if any(map(os.path.isdir, folders)) else origin


async def files_to_send(host: HostClient, workdir: str, earlier: Run, store: RunStore) -> tuple[Bundle, dict[str, str]]:
    """Nothing if the host still has them; else the fetched files and the links, for a new rental or after `clean`."""
    on_host = await host.count_carried(workdir, earlier.id)
    files, links = ({}, {}) if on_host is not None else _from_local_copies(earlier, store, host.name)
    if not (on_host or files):
        why = "it wrote no files in its folder" if earlier.fetched else "none of its files were fetched"
        raise _not_resumable(
            earlier, why, "Save checkpoints in the script's working folder, and run it without --resume."
        )
    return files, links


def edited_since(earlier: Run, files: Bundle, data: Sequence[Wanted], store: RunStore) -> list[str]:
    """The files that the user has changed since, of those that the earlier run wrote too. The user's then win."""
    today = {name.removeprefix("source/"): path for name, path in files.items() if name.startswith("source/")}
    written = set[str]()
    for link in _chain(earlier, store):
        written |= {name for name, _ in list_files(store.folder(link.id) / "files")}
        written |= {left.path.rpartition(f"/{link.id}/source/")[2] for left in link.left_on_host}
    for one in data:
        inside = {name: name.removeprefix(f"{one.at[0]}/") for name in written if name.startswith(f"{one.at[0]}/")}
        today |= {name: one.folder / own for name, own in inside.items() if one.folder and own in (one.listing or ())}

    def is_edited(name: str) -> bool:
        if name in earlier.placement.overwritten:
            return file_digest(today[name]) != earlier.placement.overwritten[name]
        if (sent := store.folder(earlier.id) / "source" / name).is_file():
            return not cmp(today[name], sent, shallow=False)
        return today[name].stat().st_mtime > earlier.created_at.timestamp()

    return sorted(name for name in written & today.keys() if name != earlier.source.script and is_edited(name))


def _chain(run: Run, store: RunStore) -> list[Run]:
    """The run and those that it resumed, oldest first."""
    chain = [run]
    with suppress(FileNotFoundError):
        while chain[-1].resumed_from and chain[-1].resumed_from not in {seen.id for seen in chain}:
            chain.append(store.load(chain[-1].resumed_from))
    return chain[::-1]


def _from_local_copies(run: Run, store: RunStore, host: str) -> tuple[Bundle, dict[str, str]]:
    """By each path in a run's folder, the latest run decides what is there."""
    places: dict[str, Path | str | tuple[Run, LeftFile]] = {}
    for link in _chain(run, store):
        for name in link.placement.edited:
            places.pop(f"source/{name}", None)
        for name, path in list_files(store.folder(link.id) / "files", skip=[UNSURE]):
            places[name if name.partition("/")[0] in link.placement.outside else f"source/{name}"] = path
        for place in (f"{top}{name}" for name in link.placement.deleted for top in ("", "source/")):
            places.pop(place, None)
        outputs = (left for left in link.left_on_host if left.reason != OVER_LOG_LIMIT)
        for left in outputs:
            place = left.path.rpartition(f"/{link.id}/")[2]
            is_replaced = (store.folder(link.id) / "files" / place.removeprefix("source/")).is_file()
            if left in link.unfetched or not is_replaced:
                places[place] = link, left
        places |= {name: to for name, to in link.placement.links.items() if stays_inside(name)}
    for link, left in (place for place in places.values() if isinstance(place, tuple)):
        if left in link.unfetched:
            hint = f"Resume it on {link.host}, or first: gpu-experiment fetch {link.id} '*'"
            raise _not_resumable(run, f"host {host} does not have it, and {left.path} was never fetched", hint)
        if _CHECKPOINT_LINK.search(Path(left.path).name):  # Release 22abbdf kept no record of links.
            hint = f"Put a copy of the checkpoint under that name in {link.dir}/files, and resume again."
            raise _not_resumable(run, f"host {host} does not have it, and the link {left.path} is not on record", hint)
    files = {
        f"carried/{name}": it for name, it in places.items() if isinstance(it, Path) and not name.startswith("ranks/")
    }
    return files, {name: it for name, it in places.items() if isinstance(it, str)}
