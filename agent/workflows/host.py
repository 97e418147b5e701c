"""What can be done with a host outside any run: check it, send files ahead, and free its disk."""

import asyncio
import json
from dataclasses import asdict
from typing import Any

from agent.core.errors import HostError, UsageError
from agent.core.files import file_digest, list_files
from agent.core.replies import Listing, Removal
from agent.core.run import Run
from agent.core.spec import RunSpec
from agent.core.store import RunStore
from agent.hosts.channel import Channel
from agent.runs import check, launch
from agent.runs.context import Context
from agent.runs.download import offsets
from agent.runs.prepare import Program, find_script, gather_files
from agent.runs.upload import datasets, imports


async def check_host(context: Context, host: str | None, program: Program, spec: RunSpec) -> dict[str, Any]:
    profile, project, needed = context.profile(host), context.workspace.project, None
    if program is not None:
        needed = await asyncio.to_thread(imports.needed, find_script(context, program, spec), context.workspace)
    try:
        return await context.on_host(profile, lambda channel: check.report(channel, profile, project, needed))
    except HostError as error:
        state = check.state_after(error)
        error.context = error.context or check.blank_report(profile) | {"state": state, "reachable": state != "offline"}
        raise


async def push_script(context: Context, program: Program, host: str | None) -> dict[str, Any]:
    profile, script = context.profile(host), find_script(context, program, RunSpec())
    files = await gather_files(context, script, [])

    async def push(channel: Channel) -> launch.Pushed:
        return await launch.push(channel, (await check.preflight(channel, profile, script)).workdir, files)

    return {"experiment": script.name, "host": profile.name, **asdict(await context.on_host(profile, push))}


async def push_data(context: Context, folder: str, host: str | None, name: str | None) -> dict[str, Any]:
    profile, path = context.profile(host), datasets.folder_at(context.workspace, folder)
    return await datasets.push(context.pool, profile, datasets.set_name(path, name), path, context.progress)


async def clean(context: Context, host: str | None, data: str | None) -> dict[str, Any]:
    profile, project = context.profile(host), context.workspace.project
    if data is not None:
        return await context.on_host(profile, lambda channel: datasets.remove(channel, profile, data, project))

    async def remove_runs(channel: Channel) -> dict[str, Any]:
        workdir = (await check.survey(channel, profile)).workdir
        ids = Listing.parse({"ids": await channel.call("list_runs", workdir=workdir)}, profile.name).ids
        removals = {run_id: await _remove_if_downloaded(channel, workdir, run_id, context.store) for run_id in ids}
        return {
            "host": profile.name,
            "removed": [run_id for run_id, one in removals.items() if one.removed],
            "kept": [{"id": run_id, "reason": one.problem} for run_id, one in removals.items() if not one.removed],
            "freed_bytes": sum(one.bytes for one in removals.values() if one.removed),
        }

    return await context.on_host(profile, remove_runs)


async def _remove_if_downloaded(channel: Channel, workdir: str, run_id: str, store: RunStore) -> Removal:
    try:
        run = store.load(run_id)
    except (OSError, UsageError):
        return Removal(removed=False, bytes=0, problem="not in this workspace")
    removal = Removal(removed=False, bytes=0)
    if (run.fetched or (run.ended and not run.placement.accepted)) and not run.unfetched:
        removal = await _remove(channel, workdir, run, store)
    reason = "some of its files are only on the host" if run.fetched else "not fetched yet"
    return removal.model_copy(update={"problem": removal.problem or reason})


async def _remove(channel: Channel, workdir: str, run: Run, store: RunStore) -> Removal:
    """The host compares contents first, since either copy may have changed since the download."""
    folder = store.folder(run.id)
    digests = await asyncio.to_thread(
        lambda: {name: file_digest(path) for name, path in list_files(folder / "files") if path.is_file()}
    )

    async def ask(links: dict[str, str]) -> Removal:
        body = json.dumps({"digests": digests, "links": links}).encode()
        reply = await channel.send("remove", body, workdir=workdir, run_id=run.id, offsets=offsets(folder, 0))
        return Removal.parse(reply, channel.host)

    if (removal := await ask(run.placement.links)).links:  # Some are not on record yet, and a resume would need them.
        await asyncio.to_thread(store.update, run.id, lambda stored: setattr(stored.placement, "links", removal.links))
        return await ask(removal.links)
    return removal
