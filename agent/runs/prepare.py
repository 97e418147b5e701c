"""Turns a request into a stored run. Every error that can be found before the run starts is raised here."""

import asyncio
import os
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from agent.core import catalog, placeholders, sbatch
from agent.core.catalog import Script
from agent.core.errors import HostError, UsageError
from agent.core.files import locked, uninterrupted
from agent.core.profile import Profile
from agent.core.replies import HostPython, Survey
from agent.core.run import Data, Remark, Run
from agent.core.secrets import forwarded, refuse_in_clear, refuse_passwords
from agent.core.settings import validate
from agent.core.slurm import Slurm
from agent.core.spec import SLURM_FIELDS, RunSpec
from agent.hosts.client import HostClient
from agent.results.profiling import IN_PYTHON, WITH_KIT
from agent.results.readers.log import refuse_bare
from agent.runs import check, command, launch, project, resume
from agent.runs.context import Context
from agent.runs.environment.choice import Chooser, Code, Provided, may_install
from agent.runs.environment.requirements import read_declared
from agent.runs.handle import RunHandle
from agent.runs.policy import ModelPolicy
from agent.runs.upload import datasets
from agent.runs.upload.bundle import Bundle, Gathering, kit, sources_of
from agent.runs.upload.listing import list_folder
from agent.runs.upload.repository import version_of
from agent.runs.upload.withheld import Withheld, paths_in, told

Program = str | os.PathLike[str] | None


@dataclass(frozen=True)
class Prepared:
    """A run that has passed its checks, and is not stored yet."""

    run: Run
    script: Script
    files: Bundle
    profile: Profile
    survey: Survey
    data: Sequence[datasets.Wanted] = ()
    made: dict[str, bytes] = field(default_factory=dict)  # Further files, which exist only in the run's folder.
    builds_environment: bool = False  # Set in a dry run, which builds none.


@dataclass
class _OnHost:
    """What the host said about a request."""

    survey: Survey
    facts: dict[str, str] = field(default_factory=dict)
    data: dict[str, Data] = field(default_factory=dict)  # The data that only the host has, by origin.
    carried_files: Bundle = field(default_factory=dict)  # What the resumed run wrote, if the host lacks it.
    carried_links: dict[str, str] = field(default_factory=dict)
    python: HostPython | None = None  # Asked about only if an environment may be needed.


async def prepare(
    context: Context,
    program: Program,
    host: str | None,
    given: RunSpec,
    dry_run: bool = False,
    assumed: Survey | None = None,
    versions: Mapping[str, str] = {},
) -> Prepared:
    """Check a request here and on its host, and put its data and its environment there.

    With `assumed`, the host is not asked, and the run cannot be started. `versions` are those of a run to repeat.
    """
    workspace, spec = context.workspace, given
    earlier = await resume.earlier_run(context, given.resume) if given.resume is not None else None
    profile = context.profile(host or (earlier.host if earlier else None))
    if earlier:
        program, spec = resume.take_over(earlier, program, given, workspace, profile.name)

    script = find_script(context, program, spec, earlier)
    check_spec(spec, script)
    request, directives = slurm_request(spec, profile, script)
    if script.is_job_script and not request:
        context.progress.notice(f"Host {profile.name} has no [slurm], so the #SBATCH lines are only comments there.")

    data = datasets.wanted(spec.data, script, workspace)
    typed_by_user = not (context.policy.is_model or script.by_model or (earlier and earlier.by_model))
    spec = spec if profile.kind == "local" else project.with_relative_paths(spec, script)
    files = await gather_files(context, script, data, spec, typed_by_user)
    if spec.profile in WITH_KIT:
        files |= kit()
    declared, version = await asyncio.gather(
        asyncio.to_thread(read_declared, script, spec.packages),
        asyncio.to_thread(version_of, script, sources_of(files), workspace),
    )
    import_path = await asyncio.to_thread(project.import_path, script, declared)
    made = version.files | project.kit_files(declared, import_path)

    has_model_code = context.policy.check_code(script, profile, spec, given, earlier)
    secrets = forwarded(profile, [] if has_model_code else profile.secret_env)
    refuse_in_clear(spec.model_dump(), secrets)
    if not assumed:
        placeholders.require(placeholders.names_in(spec.model_dump(include=placeholders.FIELDS)), has_model_code)
    edited = await asyncio.to_thread(resume.edited_since, earlier, files, data, context.store) if earlier else []
    if edited:
        context.progress.notice(f"The run starts with your edited {', '.join(edited[:10])}, not the earlier run's.")

    if assumed:
        found = _OnHost(assumed)
    else:
        small = await asyncio.to_thread(launch.small_files, files, made)
        key = declared.key if may_install(declared, script, spec, profile, request) else None
        found = await _ask_host(context, profile, script, spec, request, small, data, earlier, key)
    refuse_passwords(spec.model_dump(), workspace)  # A password from a command is known only after the login.
    if not assumed:
        check.require_usable(found.survey, profile.name, spec.allow_busy, spec.gpus or 1)

    run = await asyncio.to_thread(launch.new_run, context, script, spec, profile, found.survey, request, directives)
    run.environment |= found.facts
    run.placement.edited, run.placement.carried_links = edited, found.carried_links
    run.source.by_model, run.by_model = has_model_code, context.policy.is_model
    run.source.git_commit, run.source.uncommitted = version.commit, version.uncommitted
    run.source.import_path = import_path.first
    run.secret_env, run.resumed_from = list(secrets), earlier.id if earlier else None
    context.progress.step("check", check.summary(found.survey, profile.name))
    provided = Provided()
    if found.python:
        code = Code(script, spec, files, import_path.folders, has_model_code)
        chooser = Chooser(context, profile, found.survey, found.python, declared, code, dry_run)
        provided = await (chooser.repeat(versions) if versions else chooser.choose())
    if provided.path:
        run.placement.environment, run.environment["requirements"] = provided.path, declared.origin
    run.warnings += [Remark.of(provided.warning)] if provided.warning else []
    for one in () if dry_run else data:
        run.data.append(found.data.get(one.origin) or await datasets.send_data_set(context, profile, one))
    return Prepared(run, script, files | found.carried_files, profile, found.survey, data, made, provided.to_build)


def find_script(context: Context, program: Program, spec: RunSpec, earlier: Run | None = None) -> Script:
    """Find the script, the folder that is sent with it, and where it starts. A resumed run keeps its layout."""
    workspace, policy = context.workspace, context.policy
    root = None if spec.root is None else workspace.locate(spec.root)
    if spec.root is not None and not (root and root.is_dir()):
        raise UsageError("usage", f"--root {spec.root} is not a folder.", "Give the project's top folder.")
    root = root and policy.project(root)
    if (program is None) == (spec.command is None):
        hint = "For example: gpu-experiment run train.py, or: gpu-experiment run --command './program --n 3'"
        raise UsageError("usage", "Give either an experiment or file, or a command with its arguments inside.", hint)
    here = (workspace.root if policy.is_model else Path.cwd()).resolve()
    if program is None:
        script = command.of_command(str(spec.command), here)
    else:
        wanted = os.fspath(program)
        if root and not workspace.locate(wanted) and (root / wanted).is_file():
            wanted = str(root / wanted)
        script = policy.find(wanted)
        if root and not script.path.is_relative_to(root):
            raise UsageError("usage", f"{script.path} is not inside --root {root}.", "Give a folder above the script.")
    # An experiment that is run by its name stands alone, as does a model's draft.
    is_named = program is not None and not catalog.is_path(os.fspath(program))
    if root or is_named or script.shipped or script.by_model or (earlier and earlier.source.root is None):
        in_project = bool(earlier and earlier.source.in_project)
        script = replace(script, root=root or (None if program else here), in_project=in_project)
    else:
        script = project.place(script, here, workspace.root.resolve() if policy.is_model else None)
    if spec.cwd is not None:
        start = (script.folder / spec.cwd).resolve()
        if not (start.is_dir() and start.is_relative_to(script.folder)):
            raise UsageError("usage", f"--cwd {spec.cwd} is not a folder in {script.folder}.", "Give it from there.")
        script = project.starting_in(script, policy.project(start))
    if script.kind == "command":
        return replace(script, path=script.folder / script.cwd / script.path.name)
    return script


def check_spec(spec: RunSpec, script: Script) -> None:
    """Raise an error for an option that this script cannot take."""
    script.resolve(spec.parameters, spec.size or "full")
    if script.kind == "notebook":
        from agent.core.jupyter import pairs

        script.resolve(dict(pairs(spec.arguments)), "full")
    refuse_bare(spec.metrics)
    if spec.profile in IN_PYTHON and script.kind != "python":
        message = f"--profile {spec.profile} needs a Python file, and {script.name} is not one."
        raise UsageError("usage", message, "Run the .py file itself, or use --profile nsys or stalls.")
    if script.kind == "command" and spec.arguments:
        raise UsageError("usage", "A command takes no arguments after it.", "Write them inside --command.")
    if script.signature and spec.arguments:
        message = f"{script.name} takes parameters, not command-line arguments."
        raise UsageError("parameter", message, "Write them as --set NAME=VALUE.")


def slurm_request(spec: RunSpec, profile: Profile, script: Script) -> tuple[Slurm | None, list[str] | None]:
    """Return the profile's [slurm] with the spec's values over it, and a job script's directives that still apply."""
    given = spec.model_dump(include=set(SLURM_FIELDS), exclude_none=True)
    if profile.slurm is None:
        if names := sorted(given.keys() - {"gpus"} - ({"nodes"} if spec.nodes == 1 else set())):
            message = f"{RunSpec.options()[names[0]].flag} is for Slurm, and host {profile.name} has no [slurm]."
            raise UsageError("usage", message, "Leave it out, or choose a cluster with --host.")
        if spec.gpus == 0:
            raise UsageError("usage", "--gpus 0 is for Slurm.", 'Use a profile with device = "cpu".')
        return None, None
    if script.is_job_script:
        if spec.torchrun:
            raise UsageError("usage", "A job script starts its own processes.", "Leave out --torchrun.")
        own = sbatch.read_directives(script.source, script.path.name)
        # The script enters a container itself, if it wants one.
        values = profile.slurm.model_dump() | sbatch.as_request(own) | {"image": None} | given
        return validate(Slurm, values, "script", script.path.name), sbatch.without(own, given)
    request = validate(Slurm, profile.slurm.model_dump() | given, "usage", "run")
    if request.nodes > 1 and not spec.torchrun:
        raise UsageError("usage", "One process cannot use several nodes.", "Add --torchrun, or use --nodes 1.")
    return request, None


async def gather_files(
    context: Context, script: Script, data: list[datasets.Wanted], spec: RunSpec, typed_by_user: bool
) -> Bundle:
    """Return the files to send, and list each data folder. Only a spec that the user typed can name a private file."""
    workspace, withheld = context.workspace, Withheld()
    apart = [place for one in data for place in (one.folder, script.folder / one.at[0]) if place]
    words = command.words_of(script.source.decode(errors="replace")) if script.kind == "command" else []
    if typed_by_user:
        words += [*command.words_of(spec.setup or ""), *spec.env.values(), *spec.arguments]
        words += map(str, spec.parameters.values())
    gathering = Gathering(script, workspace, context.settings, apart, spec.no_send, withheld)
    files = await asyncio.to_thread(gathering.gather, words, typed_by_user)
    context.policy.check_bundle(script, files)
    for one in data:
        if one.folder:
            paths = [os.path.join(script.cwd, path) for path in paths_in(words if typed_by_user else ())]
            named = {os.path.relpath(path, at) for path in paths for at in one.at}
            one.listing = await asyncio.to_thread(list_folder, one.folder, workspace, named, withheld)
        await asyncio.to_thread(context.policy.check_data, one.folder or one.host_path, one.listing or {})
    if withheld:
        context.progress.notice_once(told(withheld))
    return files


async def _ask_host(
    context: Context,
    profile: Profile,
    script: Script,
    spec: RunSpec,
    request: Slurm | None,
    small: dict[str, int],
    data: list[datasets.Wanted],
    earlier: Run | None,
    requirements_key: str | None,
) -> _OnHost:
    async def python(client: HostClient) -> HostPython | None:
        return await client.python(requirements_key) if requirements_key else None

    async def ask(client: HostClient) -> _OnHost:
        checking = check.preflight(client, script, request, own_setup=bool(spec.setup))
        survey, _, described = await asyncio.gather(checking, client.note_lacking(small), python(client))
        found = _OnHost(survey, client.facts, python=described)
        for one in data:
            if one.folder is None:
                found.data[one.origin] = await datasets.find_on_host(client, profile, one, context.workspace.project)
        if earlier:
            carried = await resume.files_to_send(client, survey.workdir, earlier, context.store)
            found.carried_files, found.carried_links = carried
        return found

    try:
        return await context.on_host(profile, ask)
    except HostError:
        if script.syntax_error:
            raise script.refuse_syntax(script.syntax_error) from None
        raise


async def admit(context: Context, prepared: Prepared) -> RunHandle:
    """Store a run, if it fits the host's caps on a model or the person lets it past them."""
    run, profile = prepared.run, prepared.profile
    caps = context.policy if isinstance(context.policy, ModelPolicy) else None
    if caps:
        for earlier in await asyncio.to_thread(caps.recent_runs, profile):
            with suppress(HostError):  # It then counts for its whole time limit.
                await RunHandle(context.silent(), earlier).refresh()
        if caps.waived(profile, run.total_gpus, run.timeout_s):
            caps = None

    def store() -> None:
        # Without the lock, two calls could both take the last of the allowance.
        with locked(context.workspace.runs) if caps else nullcontext():
            if caps:
                run.timeout_s = caps.time_limit(profile, run.total_gpus, run.timeout_s)
            launch.store_run(context.store, run, prepared.script, prepared.files, prepared.made)

    try:
        await uninterrupted(store)
    except asyncio.CancelledError:
        await RunHandle(context, run).mark_interrupted()
        raise
    return RunHandle(context, run)
