"""Records a run, sends its files and starts it. Sending and starting are safe to repeat."""

import asyncio
import hashlib
import json
import os
import shutil
from collections.abc import Awaitable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime

from agent.core import placeholders
from agent.core.catalog import Script
from agent.core.errors import HostError, UsageError
from agent.core.files import file_digest, list_files, write_atomically
from agent.core.profile import Profile
from agent.core.replies import ProtocolError, Status, Survey
from agent.core.run import Placement, Run, Source, State
from agent.core.secrets import forwarded, hidden_from_a_model, known_secrets, masked
from agent.core.slurm import Slurm
from agent.core.spec import RunSpec
from agent.core.store import RunStore, new_id
from agent.hosts import slurm
from agent.hosts.bootstrap import setup_of, worker_python
from agent.hosts.client import WITHHELD, HookOrder, HostClient, JobOrder, RunOrder, SentFile
from agent.runs.command import COMMAND_VARIABLE, command_line
from agent.runs.context import Context
from agent.runs.outcome import device_of
from agent.runs.upload.bundle import Bundle, keep_from_git

NOT_STARTED = "not started yet; `wait` starts it"
ASK_AHEAD_BYTES = 2**20  # For a larger file, hashing it twice would cost more than the round trip that is saved.


def new_run(
    context: Context,
    script: Script,
    spec: RunSpec,
    profile: Profile,
    found: Survey,
    request: Slurm | None,
    directives: list[str] | None,
) -> Run:
    workspace, now = context.workspace, datetime.now(UTC)
    folder = workspace.runs / new_id(spec.name or script.name, now)
    size = spec.size or ("quick" if found.device == "cpu" else "full")
    likely = min(found.gpus, key=lambda gpu: gpu.state != "free", default=None)
    device = device_of(found.device, likely, found.cpu)
    asks_for_cuda = profile.device == "cuda" and "device" in profile.model_fields_set
    if request and not request.gpus and asks_for_cuda and spec.gpus is None and directives is None:
        message = f'Host {profile.name} has device = "cuda", but gpus = 0 in [slurm] would make this a CPU run.'
        hint = "Set gpus = 1, with gres = false if the site refuses --gres. For a CPU run, add --gpus 0."
        raise UsageError("slurm", message, hint)
    if request and found.cluster:
        request = slurm.resolve(request, found.cluster, profile.name, directives)
        device.name = (request.gpu_type or "GPU") if device.kind == "cuda" else device.name
    elif device.kind != "cuda" and (spec.gpus or 1) > 1 and not spec.torchrun:
        message = f"The run needs {spec.gpus} GPUs, but host {profile.name} uses its {device.kind.upper()}."
        raise HostError("absent", message, "Choose another host. With --torchrun, that many CPU processes start.")
    return Run(
        id=folder.name,
        experiment=spec.name or script.name,
        host=profile.name,
        state=State.QUEUED,
        reason=NOT_STARTED,
        device=device,
        gpus=request.gpus if request else spec.gpus or 1,
        nodes=request.nodes if request else 1,
        torchrun=spec.torchrun,
        slurm=request.model_dump() if request else None,
        directives=directives,
        dir=workspace.relative(folder),
        question=script.question,
        question_zh=script.signature.question_zh if script.signature else None,
        lang=spec.lang or context.settings.lang,
        size=size if script.signature else None,
        parameters=json.loads(json.dumps(script.resolve(spec.parameters, size))),
        overrides=list(spec.parameters),
        arguments=spec.arguments,
        seed=spec.seed if script.signature or "seed" in spec.model_fields_set else None,
        timeout_s=spec.timeout_s,
        allow_busy=spec.allow_busy,
        name=None if spec.name == script.name else spec.name,
        **spec.model_dump(include={"allow_crashes", "stall_minutes", "env", "setup", "metrics", "keep", "profile"}),
        **spec.model_dump(include={"no_send", "exclude", "install", "packages"}),
        why=masked(spec.why, known_secrets(workspace), typed=True) if spec.why else None,
        source=Source(
            script=script.entry,
            origin=script.origin,
            sha256=hashlib.sha256(script.source).hexdigest(),
            git_commit=None,
            uses_kit=script.signature is not None,
            kind=script.kind,
            command=spec.command,
            root=workspace.relative(script.root) if script.root else None,
            in_project=script.in_project,
            cwd=script.cwd,
        ),
        environment={"python": found.python, "os": found.os, "cpu": found.cpu},
        constraints=profile.constraints,
        price_per_hour=profile.price_per_hour,
        placement=Placement(
            endpoint=profile.endpoint, workdir=found.workdir, has_hooks=bool(profile.on_finish or profile.on_idle)
        ),
        created_at=now,
    )


def store_run(store: RunStore, run: Run, script: Script, bundle: Bundle, made: Mapping[str, bytes]) -> None:
    """Store the run and its files before anything is sent, so that `wait` can resume from any step."""
    folder = store.folder(run.id)
    store.workspace.create_notebook()
    try:
        for parent in {"source", *map(os.path.dirname, [*bundle, *made])}:
            (folder / parent).mkdir(parents=True, exist_ok=True)
        keep_from_git(folder, script, bundle, store.workspace)
        for name, path in bundle.items():
            copy = (shutil.copy2 if name.startswith("carried/") else shutil.copyfile)(path, folder / name)
            os.chmod(copy, path.stat().st_mode & 0o777 | 0o600)
        # What was checked and hashed is what runs, even if the file has been edited since.
        for name, content in {**made, f"source/{script.entry}": script.source}.items():
            (folder / name).write_bytes(content)
        (folder / "log.txt").touch()
        store.save(run)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise


@dataclass
class Pushed:
    files: int
    sent_files: int = 0
    sent_bytes: int = 0


class _Upload:
    """A run's files on their way to a host. Creating one hashes them all, so do that in a thread."""

    def __init__(self, bundle: Bundle) -> None:
        # A script may pick the newest of the checkpoints that it is resumed with.
        dates = {name: path.stat().st_mtime for name, path in bundle.items() if name.startswith("carried/")}
        newest = max(dates.values(), default=0)
        self.files: dict[str, SentFile] = {}
        for name, path in bundle.items():
            stat = path.stat()
            self.files[name] = SentFile(
                digest=file_digest(path),
                bytes=stat.st_size,
                executable=bool(stat.st_mode & 0o100),
                age_s=newest - dates.get(name, newest),
            )
        self.sizes = {file["digest"]: file["bytes"] for file in self.files.values()}
        self.pushed = Pushed(len(bundle))
        self._paths = {self.files[name]["digest"]: path for name, path in bundle.items()}

    async def send(self, host: HostClient, workdir: str, digests: set[str]) -> Awaitable[object]:
        self.pushed.sent_files += len(digests)
        self.pushed.sent_bytes += sum(self.sizes[digest] for digest in digests)
        return await host.put(workdir, {digest: self._paths[digest] for digest in digests})


def small_files(bundle: Bundle, made: Mapping[str, bytes]) -> dict[str, int]:
    """Return the sizes, by digest, of the files to ask about during the check. They can then go with the start."""
    sizes = {file_digest(path): size for path in bundle.values() if (size := path.stat().st_size) <= ASK_AHEAD_BYTES}
    return sizes | {hashlib.sha256(content).hexdigest(): len(content) for content in made.values()}


async def push(host: HostClient, workdir: str, bundle: Bundle) -> Pushed:
    """Put files on the host ahead of a run, which will then have nothing to send."""
    upload = await asyncio.to_thread(_Upload, bundle)
    stored = await upload.send(host, workdir, await host.missing(workdir, upload.sizes))
    await stored
    return upload.pushed


async def start(context: Context, host: HostClient, run: Run, found: Survey, confirm: bool) -> tuple[Pushed, Status]:
    """Send and start a run in one round trip, or in two if the host lacks a file that it was not asked about."""
    upload, order, secrets = await asyncio.to_thread(_pack, context, run, host.profile, found)
    missing = host.lacking & upload.sizes.keys()
    for _ in range(2):
        stored = await upload.send(host, run.placement.workdir, missing)
        starting = host.start(run, order, upload.files, secrets, confirm, context.progress.notice)
        reply = (await asyncio.gather(stored, starting))[1]
        if isinstance(reply, Status):
            return upload.pushed, reply
        missing = reply
    raise ProtocolError(host.name, "a request for files that it had just been given")


def _pack(context: Context, run: Run, profile: Profile, found: Survey) -> tuple[_Upload, RunOrder, dict[str, str]]:
    """Return a stored run's files, the supervisor's order, and the secrets that go beside it."""
    workspace, folder = context.workspace, context.store.folder(run.id)
    source = (folder / "source" / run.source.script).read_bytes()
    python, argv = command_line(run, source)
    secrets = forwarded(profile, run.secret_env) | _withheld(run, source)
    if job := job_of(run, profile):  # Kept for `report --bundle`, since the profile may have changed by then.
        write_atomically(folder / "job.sh", masked(job["script"], known_secrets(workspace), typed=True))
    hooks = HookOrder(
        experiment=run.experiment,
        on_finish=profile.on_finish,
        on_idle=profile.on_idle,
        idle_s=profile.idle_minutes * 60,
        keeps_disk=profile.disk_outlives_stop,
    )
    order = RunOrder(
        host=run.host,
        project=workspace.project,
        script=run.source.script,
        argv=argv,
        python=python,
        only_python=run.source.kind == "python",
        cwd=run.source.cwd,
        import_path=(["."] if run.source.root else []) if run.source.import_path is None else run.source.import_path,
        environment=run.placement.environment,
        env=run.env | ({} if run.seed is None else {"GPU_EXPERIMENT_SEED": str(run.seed)}),
        secret_env=list(secrets),
        hide_env=hidden_from_a_model(workspace) if run.source.by_model else None,
        links={at: data.path for data in run.data for at in data.at},
        resume=run.resumed_from,
        edited=run.placement.edited,
        carried_links=run.placement.carried_links,
        collect=profile.collect,
        exclude=run.exclude,
        max_bytes=context.settings.max_fetch_mib * 2**20,
        device=run.device.kind,
        cpu_will_do=profile.device == "auto",
        gpus=[gpu.model_dump() for gpu in found.gpus],
        gpu_count=run.gpus,
        nodes=run.nodes if run.directives is None else 1,
        torchrun=run.torchrun,
        allow_busy=run.allow_busy,
        job=job,
        timeout_s=run.timeout_s,
        stall_s=run.stall_minutes and run.stall_minutes * 60,
        grace_s=profile.grace_s,
        allow_crashes=run.allow_crashes,
        hooks=hooks if run.placement.has_hooks else None,
    )
    parts = ("source", "kit", "carried", "git")
    bundle = {f"{part}/{name}": path for part in parts for name, path in list_files(folder / part)}
    return _Upload(bundle), order, secrets


def _withheld(run: Run, source: bytes) -> dict[str, str]:
    """Return the real command line and variables. They travel with the secrets, so the host never stores them."""
    if not (values := placeholders.require(run.withheld, run.source.by_model)):
        return {}
    real = run.model_copy(update=placeholders.restored(run.model_dump(include=placeholders.FIELDS), values))
    command = {COMMAND_VARIABLE: placeholders.restored(source.decode(), values)} if run.source.command else {}
    withheld = {"argv": command_line(real, source)[1], "env": real.env | command, "values": list(values.values())}
    return {WITHHELD: json.dumps(withheld)}


def job_of(run: Run, profile: Profile) -> JobOrder | None:
    if run.slurm is None:
        return None
    request = Slurm.model_validate(run.slurm)
    python = slurm.quoted_path((profile.python or "python3") if request.image else worker_python(profile))
    loaded = profile.slurm.modules if profile.slurm else []
    return slurm.job(request, run.id, run.placement.workdir, setup_of(profile), python, loaded, run.directives)
