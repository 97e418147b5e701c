"""Steps 2 and 3: record a run, push its files and start it. Pushing and starting can be repeated."""

import asyncio
import hashlib
import json
import os
import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from agent import placeholders
from agent.catalog import Script
from agent.config import load_settings
from agent.errors import HostError, UsageError
from agent.files import write_atomically
from agent.hosts import slurm
from agent.hosts.bootstrap import setup_of, worker_python
from agent.hosts.channel import Channel
from agent.hosts.profile import Profile
from agent.hosts.replies import Status, Survey, nonsense
from agent.masking import forwarded, hidden_from_a_model, known_secrets, masked
from agent.options import Options
from agent.runs import Placement, Run, Source, State
from agent.sending.bundle import Bundle, git_commit, keep_from_git
from agent.sending.programs import COMMAND_VARIABLE, command_line
from agent.steps.outcome import device_of
from agent.store import RunStore, new_id
from agent.worker.blobs import file_digest
from agent.worker.frames import CHUNK_BYTES
from agent.worker.masker import WITHHELD
from agent.worker.outputs import walk
from agent.workspace import Workspace

NOT_STARTED = "not started yet; `wait` starts it"
ASK_AHEAD_BYTES = 2**20  # For a larger file, hashing it twice would cost more than the round trip that is saved.


def new_run(
    workspace: Workspace,
    script: Script,
    options: Options,
    profile: Profile,
    found: Survey,
    request: slurm.Slurm | None,
    directives: list[str] | None,
) -> Run:
    now = datetime.now(UTC)
    folder = workspace.runs / new_id(options.name or script.name, now)
    size = options.size or ("quick" if found.device == "cpu" else "full")
    likely = min(found.gpus, key=lambda gpu: gpu.state != "free", default=None)
    device = device_of(found.device, likely, found.cpu)
    if request and not request.gpus and options.gpus is None and profile.device == "cuda" and directives is None:
        message = f'Host {profile.name} has device = "cuda", but gpus = 0 in [slurm] would make this a CPU run.'
        hint = "Set gpus = 1, with gres = false if the site refuses --gres. For a CPU run, add --gpus 0."
        raise UsageError("slurm", message, hint)
    if request and found.cluster:
        request = slurm.resolve(request, found.cluster, profile.name, directives)
        device.name = (request.gpu_type or "GPU") if device.kind == "cuda" else device.name
    elif device.kind != "cuda" and (options.gpus or 1) > 1 and not options.torchrun:
        message = f"The run needs {options.gpus} GPUs, but host {profile.name} uses its {device.kind.upper()}."
        raise HostError("absent", message, "Choose another host. With --torchrun, that many CPU processes start.")
    return Run(
        id=folder.name,
        experiment=options.name or script.name,
        host=profile.name,
        state=State.QUEUED,
        reason=NOT_STARTED,
        device=device,
        gpus=request.gpus if request else options.gpus or 1,
        nodes=request.nodes if request else 1,
        torchrun=options.torchrun,
        slurm=request.model_dump() if request else None,
        directives=directives,
        dir=workspace.relative(folder),
        question=script.question,
        question_zh=script.signature.question_zh if script.signature else None,
        lang=options.lang or load_settings(workspace).lang,
        size=size if script.signature else None,
        parameters=json.loads(json.dumps(script.resolve(options.parameters, size))),
        overrides=list(options.parameters),
        arguments=options.arguments,
        seed=options.seed if script.signature or "seed" in options.model_fields_set else None,
        timeout_s=options.timeout_s,
        allow_busy=options.allow_busy,
        name=None if options.name == script.name else options.name,
        **options.model_dump(include={"allow_crashes", "stall_minutes", "env", "setup", "metrics", "keep", "profile"}),
        why=masked(options.why, known_secrets(workspace), typed=True) if options.why else None,
        source=Source(
            script=script.entry,
            origin=script.origin,
            sha256=hashlib.sha256(script.source).hexdigest(),
            git_commit=git_commit(script),
            uses_kit=script.signature is not None,
            kind=script.kind,
            command=options.command,
            root=workspace.relative(script.root) if script.root else None,
        ),
        environment={"python": found.python, "os": found.os, "cpu": found.cpu},
        constraints=profile.constraints,
        price_per_hour=profile.price_per_hour,
        placement=Placement(
            endpoint=profile.endpoint, workdir=found.workdir, has_hooks=bool(profile.on_finish or profile.on_idle)
        ),
        created_at=now,
    )


def store_run(store: RunStore, run: Run, script: Script, bundle: Bundle) -> None:
    """Store the run and its files before anything is sent, so that `wait` can carry on from any step."""
    folder = store.folder(run.id)
    store.workspace.notebook.joinpath("experiments").mkdir(parents=True, exist_ok=True)  # Marks the workspace.
    try:
        for parent in {"source", *map(os.path.dirname, bundle)}:
            (folder / parent).mkdir(parents=True, exist_ok=True)
        keep_from_git(folder, script, bundle, store.workspace)
        for name, path in bundle.items():
            copy = (shutil.copy2 if name.startswith("carried/") else shutil.copyfile)(path, folder / name)
            os.chmod(copy, path.stat().st_mode & 0o777 | 0o600)
        # What was checked and hashed is what runs, even if the file has been edited since.
        (folder / "source" / script.entry).write_bytes(script.source)
        (folder / "log.txt").touch()
        store.save(run)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise


@dataclass(frozen=True)
class Pushed:
    files: int
    sent_files: int
    sent_bytes: int

    def __add__(self, more: "Pushed") -> "Pushed":
        return Pushed(self.files, self.sent_files + more.sent_files, self.sent_bytes + more.sent_bytes)


def _describe(bundle: Bundle) -> dict[str, dict[str, Any]]:
    # A script may pick the newest of the checkpoints that it is resumed with.
    dates = {name: path.stat().st_mtime for name, path in bundle.items() if name.startswith("carried/")}
    newest = max(dates.values(), default=0)
    return {
        name: {
            "age_s": newest - dates.get(name, newest),
            "digest": file_digest(path),
            "bytes": path.stat().st_size,
            "executable": bool(path.stat().st_mode & 0o100),
        }
        for name, path in bundle.items()
    }


def small_files(bundle: Bundle) -> dict[str, int]:
    return {file_digest(path): size for path in bundle.values() if (size := path.stat().st_size) <= ASK_AHEAD_BYTES}


async def ask_ahead(channel: Channel, profile: Profile, sizes: dict[str, int]) -> None:
    """Learn beside the check which files the host lacks, so that they can travel with the start."""
    lacking = await channel.call("lacking", workdir=profile.workdir, sizes=sizes)
    channel.lacking.update(sizes.keys() & map(str, lacking if isinstance(lacking, list) else ()))


async def _upload(
    channel: Channel, workdir: str, bundle: Bundle, files: dict[str, dict[str, Any]], missing: Any
) -> tuple[Pushed, "asyncio.Future[Any]"]:
    """Send the missing files. The returned future, which has the host's replies, need not be awaited first."""
    paths: dict[str, Path] = {files[name]["digest"]: path for name, path in bundle.items()}
    if not isinstance(missing, list) or not all(isinstance(digest, str) and digest in paths for digest in missing):
        raise nonsense(channel.host, "a request for files that were not offered")
    replies, sent_bytes, drained_at, upload = [], 0, 0, os.urandom(4).hex()
    channel.lacking.difference_update(missing)
    for digest in set(missing):
        size = paths[digest].stat().st_size
        with paths[digest].open("rb") as file:
            for offset in range(0, max(size, 1), CHUNK_BYTES):
                where, chunk = {"workdir": workdir, "digest": digest, "upload": upload}, file.read(CHUNK_BYTES)
                replies.append(channel.send("put", chunk, **where, offset=offset, last=offset + CHUNK_BYTES >= size))
                sent_bytes += len(chunk)
                if sent_bytes - drained_at >= CHUNK_BYTES:
                    drained_at = sent_bytes
                    await channel.drain()
    return Pushed(len(bundle), len(set(missing)), sent_bytes), asyncio.gather(*replies)


async def push(channel: Channel, workdir: str, bundle: Bundle) -> Pushed:
    """Put files on the host ahead of a run, which will then have nothing to send."""
    files = await asyncio.to_thread(_describe, bundle)
    missing = await channel.call("missing", workdir=workdir, sizes={f["digest"]: f["bytes"] for f in files.values()})
    pushed, stored = await _upload(channel, workdir, bundle, files, missing)
    await stored
    return pushed


async def start(
    channel: Channel,
    run: Run,
    folder: Path,
    profile: Profile,
    found: Survey,
    workspace: Workspace,
    notice: Callable[[str], None],
    confirm: bool,
) -> tuple[Pushed, Status]:
    """One round trip, or two if the host lacks a file that it was not asked about."""
    bundle = {f"{part}/{name}": path for part in ("source", "kit", "carried") for name, path in walk(folder / part)}
    files = await asyncio.to_thread(_describe, bundle)
    source = (folder / "source" / run.source.script).read_bytes()
    python, argv = command_line(run, source)
    secrets = forwarded(profile, run.secret_env) | _withheld(run, source)
    if job := job_of(run, profile):  # For `report --bundle`; the profile may have changed by then.
        write_atomically(folder / "job.sh", masked(job["script"], known_secrets(workspace), typed=True))
    hooks = {"on_finish": profile.on_finish, "on_idle": profile.on_idle, "idle_s": profile.idle_minutes * 60}
    hooks["keeps_disk"] = profile.disk_outlives_stop
    spec = {
        "host": run.host,
        "script": run.source.script,
        "python": python,
        "argv": argv,
        "only_python": run.source.kind == "python",
        "from_root": run.source.root is not None,
        "env": run.env | ({} if run.seed is None else {"GPU_EXPERIMENT_SEED": str(run.seed)}),
        "secret_env": list(secrets),
        "allow_crashes": run.allow_crashes,
        "links": {at: data.path for data in run.data for at in data.at},
        "project": workspace.project,
        "resume": run.resumed_from,
        "edited": run.placement.edited,
        "carried_links": run.placement.carried_links,
        "hooks": {**hooks, "experiment": run.experiment} if run.placement.has_hooks else None,
        "grace_s": profile.grace_s,
        "stall_s": run.stall_minutes and run.stall_minutes * 60,
        "device": run.device.kind,
        "cpu_will_do": profile.device == "auto",
        "gpu_count": run.gpus,
        "nodes": run.nodes if run.directives is None else 1,
        "torchrun": run.torchrun,
        "job": job,
        "gpus": [gpu.model_dump() for gpu in found.gpus],
        "allow_busy": run.allow_busy,
        "timeout_s": run.timeout_s,
        "collect": profile.collect,
        "hide_env": hidden_from_a_model(workspace) if run.source.by_model else None,
        "max_bytes": load_settings(workspace).max_fetch_mib * 2**20,
    }

    async def send(missing: Any) -> tuple[Pushed, Any]:
        pushed, stored = await _upload(channel, run.placement.workdir, bundle, files, missing)
        request: dict[str, Any] = {"workdir": run.placement.workdir, "run_id": run.id, "confirm": confirm}
        request["on_event"] = lambda event, _: notice(str(event.get("text"))[:500])
        started = channel.send(
            "start", **request, files=files, secrets=secrets, spec=spec | {"client_time": time.time()}
        )
        return pushed, (await asyncio.gather(stored, started))[1]

    pushed, reply = await send([file["digest"] for file in files.values() if file["digest"] in channel.lacking])
    if isinstance(reply, dict) and "missing" in reply:
        more, reply = await send(reply["missing"])
        pushed += more
    return pushed, Status.parse(isinstance(reply, dict) and reply.get("status"), channel.host)


def _withheld(run: Run, source: bytes) -> dict[str, str]:
    """The real command line and variables, which travel with the secrets and so are never written on the host."""
    if not (values := placeholders.require(run.withheld, run.source.by_model)):
        return {}
    real = run.model_copy(update=placeholders.restored(run.model_dump(include=placeholders.FIELDS), values))
    command = {COMMAND_VARIABLE: placeholders.restored(source.decode(), values)} if run.source.command else {}
    told = {"argv": command_line(real, source)[1], "env": real.env | command, "values": list(values.values())}
    return {WITHHELD: json.dumps(told)}


def job_of(run: Run, profile: Profile) -> dict[str, Any] | None:
    if run.slurm is None:
        return None
    request, python = slurm.Slurm.model_validate(run.slurm), profile.python or "python3"
    python = slurm.quoted_path(python if request.image else worker_python(profile))
    return slurm.job(
        request,
        run.id,
        run.placement.workdir,
        setup_of(profile),
        python,
        profile.slurm.modules if profile.slurm else [],
        run.directives,
    )
