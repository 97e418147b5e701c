"""`clean`: free a host's disk of the runs that are whole at home."""

import asyncio
import json
from typing import Any

from agent.core.errors import UsageError
from agent.core.profile import Profile
from agent.core.replies import Listing, Removal
from agent.core.run import Run
from agent.core.store import RunStore
from agent.hosts.channel import Channel
from agent.runs.check import survey
from agent.runs.download import offsets
from agent.worker.blobs import file_digest
from agent.worker.outputs import walk


async def clean(channel: Channel, profile: Profile, store: RunStore) -> dict[str, Any]:
    workdir = (await survey(channel, profile)).workdir
    removed, kept, freed = [], [], 0
    for run_id in Listing.parse({"ids": await channel.call("list_runs", workdir=workdir)}, profile.name).ids:
        try:
            run = store.load(run_id)
        except (OSError, UsageError):
            kept.append({"id": run_id, "reason": "not in this workspace"})
            continue
        reason = "some of its files are only on the host" if run.fetched else "not fetched yet"
        if (run.fetched or (run.ended and not run.placement.accepted)) and not run.unfetched:
            if (removal := await _remove(channel, workdir, run, store)).removed:
                removed.append(run_id)
                freed += removal.bytes
                continue
            reason = removal.problem or reason
        kept.append({"id": run_id, "reason": reason})
    return {"host": profile.name, "removed": removed, "kept": kept, "freed_bytes": freed}


async def _remove(channel: Channel, workdir: str, run: Run, store: RunStore) -> Removal:
    """The host compares contents, since either copy may have changed since the fetch."""
    folder = store.folder(run.id)
    digests = await asyncio.to_thread(
        lambda: {name: file_digest(path) for name, path in walk(folder / "files") if path.is_file()}
    )

    async def ask(links: dict[str, str]) -> Removal:
        body = json.dumps({"digests": digests, "links": links}).encode()
        reply = await channel.send("remove", body, workdir=workdir, run_id=run.id, offsets=offsets(folder, 0))
        return Removal.parse(reply, channel.host)

    if (removal := await ask(run.placement.links)).links:  # Some are not on record yet, and a resume would need them.
        store.update(run.id, lambda stored: setattr(stored.placement, "links", removal.links))
        return await ask(removal.links)
    return removal
