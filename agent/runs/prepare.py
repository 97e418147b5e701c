"""From a request to a run that can be stored: step 1, its data, and every refusal that can be made before it starts."""

import asyncio
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from agent.core import catalog, placeholders
from agent.core.catalog import Script
from agent.core.errors import HostError, UsageError
from agent.core.events import Progress
from agent.core.files import locked
from agent.core.profile import Profile, load_profile
from agent.core.replies import Survey
from agent.core.run import Data, Run
from agent.core.secrets import forwarded, refuse_in_clear, refuse_passwords
from agent.core.settings import load_settings
from agent.core.spec import RunSpec
from agent.core.store import RunStore
from agent.core.workspace import Workspace
from agent.hosts.channel import Channel
from agent.hosts.pool import Pool
from agent.results.readers import log
from agent.runs import check, command, launch, resume
from agent.runs.handle import RunHandle
from agent.runs.policy import ModelPolicy
from agent.runs.upload import links as linking
from agent.runs.upload.bundle import Bundle, gather, kit
from agent.runs.upload.listing import list_folder
from agent.runs.upload.withheld import Withheld, paths_in, told

Program = str | os.PathLike[str] | None


@dataclass(frozen=True)
class Prepared:
    run: Run
    script: Script
    files: Bundle
    profile: Profile
    found: Survey
    data: Sequence[linking.Wanted] = ()

    def store(self, workspace: Workspace) -> None:
        launch.store_run(RunStore(workspace), self.run, self.script, self.files)


def find_script(workspace: Workspace, experiment: Program, options: RunSpec, guard: ModelPolicy | None) -> Script:
    root = None if options.root is None else workspace.locate(options.root)
    if options.root is not None and not (root and root.is_dir()):
        raise UsageError("usage", f"--root {options.root} is not a folder.", "Give the project's top folder.")
    root = root and (guard.project(root) if guard else root.resolve())
    if (experiment is None) == (options.command is None):
        hint = "For example: gpu-experiment run train.py, or: gpu-experiment run --command './program --n 3'"
        raise UsageError("usage", "Give either an experiment or file, or a command with its arguments inside.", hint)
    if experiment is None:
        folder = root or (workspace.root if guard else Path.cwd()).resolve()
        return replace(command.of_command(str(options.command), folder), root=folder)
    wanted = os.fspath(experiment)
    if root and not workspace.locate(wanted) and (root / wanted).is_file():
        wanted = str(root / wanted)
    script = guard.find(wanted) if guard else catalog.find(workspace, wanted)
    if root and not script.path.is_relative_to(root):
        raise UsageError("usage", f"{script.path} is not inside --root {root}.", "Give a folder above the script.")
    return replace(script, root=root)


async def files_of(
    workspace: Workspace,
    script: Script,
    guard: ModelPolicy | None,
    data: list[linking.Wanted],
    users_options: RunSpec | None = None,
    progress: Progress | None = None,
) -> Bundle:
    """`users_options` are those that no model had a hand in. Only their words can name a private file."""
    apart = [place for one in data for place in (one.folder, script.folder / one.at[0]) if place]
    words = command.words_of(script.source.decode(errors="replace")) if script.kind == "command" else []
    if own := users_options:
        words += [*command.words_of(own.setup or ""), *own.env.values(), *own.arguments]
    withheld: Withheld = {}
    settings = load_settings(workspace)
    files = await asyncio.to_thread(gather, script, workspace, settings, apart, words, bool(own), withheld)
    if guard:
        guard.check_bundle(script, files)
    for one in data:
        if one.folder:
            named = {os.path.relpath(path, at) for path in paths_in(words if own else ()) for at in one.at}
            one.listing = await asyncio.to_thread(list_folder, one.folder, workspace, named, withheld)
        if guard:
            await asyncio.to_thread(guard.check_data, one.folder or one.host_path, one.listing or {})
    if withheld and progress:
        progress.notice_once(told(withheld))
    return files


async def prepare(
    pool: Pool,
    experiment: Program,
    host: str | None,
    given: RunSpec,
    progress: Progress,
    guard: ModelPolicy | None = None,
    send_data: bool = True,
    assumed: Survey | None = None,
) -> Prepared:
    """With `assumed`, the host is not asked, and the run is only good for describing."""
    workspace, options = pool.workspace, given
    earlier = await resume.earlier_run(pool, given.resume, progress) if given.resume is not None else None
    profile = load_profile(workspace, host or (earlier.host if earlier else None))
    if earlier:
        experiment, options = resume.take_over(earlier, experiment, given, workspace, profile.name)
    script = find_script(workspace, experiment, options, guard)
    options.check_against(script)
    log.refuse_bare(options.metrics)
    request, directives = options.slurm_request(profile, script)
    if script.is_job_script and not request:
        progress.notice(f"Host {profile.name} has no [slurm], so the #SBATCH lines are only comments there.")
    data = linking.wanted(options.data, script, workspace)
    by_user = not (guard or script.by_model or (earlier and earlier.by_model))
    files = await files_of(workspace, script, guard, data, options if by_user else None, progress)
    if options.profile in ("torch", "values"):
        files |= kit()
    # A model's command, or the files that it left, are no more trusted for being resumed by a person.
    by_model = script.by_model or bool(earlier and earlier.source.by_model)
    by_model = guard.check_code(script, profile, options, given, earlier) if guard else by_model
    secrets = forwarded(profile, [] if by_model else profile.secret_env)
    refuse_in_clear(options.model_dump(), secrets)
    if not assumed:
        placeholders.require(placeholders.names_in(options.model_dump(include=placeholders.FIELDS)), by_model)
    edited = await asyncio.to_thread(resume.edited_since, earlier, files, data, RunStore(workspace)) if earlier else []
    if edited:
        progress.notice(f"The run starts with your edited {', '.join(edited[:10])}, not with the earlier run's.")
    linked, carried_links = dict[str, Data](), dict[str, str]()
    small = await asyncio.to_thread(launch.small_files, files)

    async def preflight(channel: Channel) -> tuple[Survey, dict[str, str]]:
        checking = check.preflight(channel, profile, script, request, own_setup=bool(options.setup))
        found, _ = await asyncio.gather(checking, launch.ask_ahead(channel, profile, small))
        for one in data:
            if one.folder is None:
                linked[one.origin] = await linking.find_on_host(channel, profile, one, workspace.project)
        if earlier:
            carried, links = await resume.files_to_send(channel, found.workdir, earlier, RunStore(workspace))
            files.update(carried)
            carried_links.update(links)
        return found, channel.facts

    try:
        found, facts = (assumed, {}) if assumed else await pool.use(profile, preflight, notice=progress.notice)
    except HostError:
        if script.syntax_error:
            raise script.refuse_syntax(script.syntax_error) from None
        raise
    refuse_passwords(options.model_dump(), workspace)
    if not assumed:
        check.require_usable(found, profile.name, options.allow_busy, options.gpus or 1)
    run = await asyncio.to_thread(launch.new_run, workspace, script, options, profile, found, request, directives)
    run.environment |= facts
    run.placement.edited, run.placement.carried_links = edited, carried_links
    run.source.by_model, run.secret_env, run.resumed_from = by_model, list(secrets), earlier.id if earlier else None
    progress.step("check", check.summary(found, profile.name))
    for one in data if send_data else ():
        run.data.append(linked.get(one.origin) or await linking.send(pool, profile, one, progress))
    return Prepared(run, script, files, profile, found, data)


async def admit(pool: Pool, prepared: Prepared, guard: ModelPolicy) -> None:
    """Store a model's run if it fits the host's caps, or if the person lets it past them."""
    run, profile = prepared.run, prepared.profile
    for earlier in guard.recent_runs(profile):
        with suppress(HostError):  # Then it counts in full.
            await RunHandle(pool, earlier, Progress()).refresh()
    run.by_model, waived = True, guard.waived(profile, run.total_gpus, run.timeout_s)
    # With no await in between, a call that is cancelled has either stored its run and told of it, or neither.
    with locked(pool.workspace.runs):
        if not waived:
            run.timeout_s = guard.time_limit(profile, run.total_gpus, run.timeout_s)
        prepared.store(pool.workspace)
