"""What can be done with a host outside any run: check it, send files ahead, and free its disk."""

import asyncio
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from agent.core.catalog import Script
from agent.core.errors import HostError, UsageError
from agent.core.files import file_digest, list_files
from agent.core.replies import Removal
from agent.core.run import Run
from agent.core.settings import Settings
from agent.core.spec import RunSpec
from agent.core.store import RunStore
from agent.core.workspace import Workspace
from agent.hosts.client import DataPlace, HostClient
from agent.runs import check, launch
from agent.runs.context import Context
from agent.runs.download import offsets
from agent.runs.environment.requirements import Declared, read_declared
from agent.runs.prepare import Program, find_script, gather_files
from agent.runs.project import import_path
from agent.runs.upload import datasets
from agent.runs.upload.bundle import Gathering
from agent.runs.upload.references import foreign_imports


@dataclass
class PushedScript:
    experiment: str
    host: str
    files: int
    sent_files: int
    sent_bytes: int


@dataclass
class Kept:
    id: str
    reason: str


@dataclass
class Cleaned:
    host: str
    removed: list[str] = field(default_factory=list)
    kept: list[Kept] = field(default_factory=list)
    environments: int = 0
    freed_bytes: int = 0


async def check_host(context: Context, host: str | None, program: Program, spec: RunSpec) -> check.HostReport:
    profile, project, needed = context.profile(host), context.workspace.project, None
    if program is not None:
        script = find_script(context, program, spec)
        declared = await asyncio.to_thread(read_declared, script, ())
        needed = await asyncio.to_thread(_needed_packages, script, declared, context.workspace)
    try:
        report = await context.on_host(profile, lambda client: check.report(client, project, needed))
    except HostError as error:
        if not error.context:
            state = check.state_after(error)
            error.context = check.HostReport(
                host=profile.name, reachable=state != "offline", state=state, constraints=profile.constraints
            ).as_json()
        raise
    if report.missing_imports and profile.install != "never" and declared.lines:
        report.warnings.append(f"`run` will install the requirements of {declared.origin}, which may supply those.")
    return report


def _needed_packages(script: Script, declared: Declared, workspace: Workspace) -> dict[str, str]:
    """Return each top-level package, with the first file that imports it."""
    if script.kind not in ("python", "notebook"):
        raise UsageError("script", f"{script.path} is not Python, so it has no imports.", "Name the .py file it runs.")
    if script.syntax_error:
        raise script.refuse_syntax(script.syntax_error)
    script.resolve({}, "full")
    # Nothing is sent, so data beside the script is no reason to refuse.
    files = Gathering(
        script, workspace, Settings(max_push_mib=2**40, max_push_files=Settings().max_data_files)
    ).gather()
    imports = foreign_imports(script, files, import_path(script, declared).folders)
    return {one.top: one.file for one in reversed(imports)}


async def push_script(context: Context, program: Program, host: str | None) -> PushedScript:
    profile, script = context.profile(host), find_script(context, program, RunSpec())
    files = await gather_files(context, script, [], RunSpec(), False)

    async def push(client: HostClient) -> launch.Pushed:
        found = await check.preflight(client, script)
        return await launch.push(client, found.workdir, files)

    return PushedScript(script.name, profile.name, **asdict(await context.on_host(profile, push)))


async def push_data(context: Context, folder: str, host: str | None, name: str | None) -> dict[str, Any]:
    profile, path = context.profile(host), datasets.folder_at(context.workspace, folder)
    return await datasets.push(context, profile, datasets.set_name(path, name), path)


async def clean(context: Context, host: str | None, data: str | None) -> Cleaned:
    """Remove the data set `data`, or else every run that is fully downloaded and every unused environment."""
    profile, project = context.profile(host), context.workspace.project

    async def remove_data(client: HostClient) -> Cleaned:
        name = datasets.set_name(Path(), data)
        removal = await client.data_remove(DataPlace(profile.workdir, name, project))
        if not removal.removed:
            message = f"Host {profile.name} has no data set {name!r}."
            raise UsageError("data", message, f"`gpu-experiment check {profile.name}` lists them.")
        kept = [Kept(path, "written into the data set on the host") for path in removal.rescued]
        return Cleaned(profile.name, [name], kept, freed_bytes=removal.bytes)

    async def remove_runs(client: HostClient) -> Cleaned:
        workdir, cleaned = (await client.survey()).workdir, Cleaned(profile.name)
        for run_id in await client.list_runs(workdir):
            removal = await _remove_if_downloaded(client, workdir, run_id, context.store)
            if removal.removed:
                cleaned.removed.append(run_id)
                cleaned.freed_bytes += removal.bytes
            else:
                cleaned.kept.append(Kept(run_id, str(removal.problem)))
        freed = await client.remove_environments(workdir)
        cleaned.environments, cleaned.freed_bytes = freed.count, cleaned.freed_bytes + freed.bytes
        return cleaned

    return await context.on_host(profile, remove_runs if data is None else remove_data)


async def _remove_if_downloaded(client: HostClient, workdir: str, run_id: str, store: RunStore) -> Removal:
    try:
        run = await asyncio.to_thread(store.load, run_id)
    except (OSError, UsageError):
        return Removal(removed=False, bytes=0, problem="not in this workspace")
    removal = Removal(removed=False, bytes=0)
    if (run.fetched or (run.ended and not run.placement.accepted)) and not run.unfetched:
        removal = await _remove(client, workdir, run, store)
    if not removal.problem:
        removal.problem = "some of its files are only on the host" if run.fetched else "not fetched yet"
    return removal


async def _remove(client: HostClient, workdir: str, run: Run, store: RunStore) -> Removal:
    """Remove a run. The host compares contents first, since either copy may have changed since the download."""
    folder = store.folder(run.id)
    digests = await asyncio.to_thread(
        lambda: {name: file_digest(path) for name, path in list_files(folder / "files") if path.is_file()}
    )
    removal = await client.remove_run(workdir, run.id, offsets(folder, 0), digests, run.placement.links)
    if removal.links:  # Some are not on record yet, and a resume would need them.
        await asyncio.to_thread(store.update, run.id, lambda stored: setattr(stored.placement, "links", removal.links))
        return await client.remove_run(workdir, run.id, offsets(folder, 0), digests, removal.links)
    return removal
