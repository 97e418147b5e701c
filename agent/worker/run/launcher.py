"""Starts and cancels supervisors, directly or through Slurm. Both can be repeated, from any number of clients."""

from __future__ import annotations

import contextlib
import importlib
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

from agent.worker.files import blobs, outputs, views
from agent.worker.files.listing import stamp, walk
from agent.worker.folder import EMPTY_FOLDER, RunFolder, status_of
from agent.worker.protocol import Call, StoredOrder, WorkerError
from agent.worker.run import processes
from agent.worker.secrets import packed

START_TIMEOUT_S = 30
DRAFT = ".draft-"


def start(
    call: Call,
    workdir: str,
    run_id: str,
    files: dict[str, Any],
    spec: StoredOrder,
    secrets: dict[str, str],
    confirm: bool,
) -> dict[str, Any]:
    """Start the run unless it has been started. If files are lacking, name them instead.

    Without `confirm`, the reply travels while the supervisor starts.
    """
    folder = RunFolder.of(workdir, run_id)
    if not folder.path.exists():
        lacking = blobs.missing(call, workdir, {file["digest"]: file["bytes"] for file in files.values()})
        if lacking:
            return {"missing": lacking}
        # Times are reported on the client's clock: an offline host's own may be years off.
        spec["submitted_ns"], spec["clock_offset_s"] = time.time_ns(), spec["client_time"] - time.time()
        _lay_out(folder, files, spec, call.program)
    if folder.is_job:
        from agent.worker.slurm import jobs

        jobs.submit(call, folder, packed(secrets))
    elif not folder.claimed:
        child = _spawn(folder, packed(secrets), call.program)
        if confirm:
            _confirm(folder, child)
    return {"status": status_of(folder)}


def _lay_out(folder: RunFolder, files: dict[str, Any], spec: StoredOrder, program: bytes) -> None:
    draft = RunFolder(Path(tempfile.mkdtemp(dir=folder.top.parent, prefix=DRAFT)))
    empty = [os.path.dirname(name) for name in files if os.path.basename(name) == EMPTY_FOLDER]
    files = {name: file for name, file in files.items() if os.path.basename(name) != EMPTY_FOLDER}
    paths = {name: (draft.top if name.startswith("source/") else draft.path) / name for name in files}
    try:
        for parent in {draft.path, *(path.parent for path in paths.values())}:
            parent.mkdir(parents=True, exist_ok=True)
        for path, file in zip(paths.values(), files.values()):
            # A copy, since the script may write to it.
            shutil.copyfile(blobs.blob_path(folder.workdir, file["digest"]), path)
            path.chmod(0o755 if file["executable"] else 0o644)
            # Dated back, so that a rewrite shows even where time stamps are coarse.
            os.utime(path, (time.time() - 10 - file["age_s"],) * 2)
        if spec["resume"]:
            from agent.worker.files import carry

            carry.place(draft, RunFolder.of(folder.workdir, spec["resume"]), folder.run_id, spec)
        views.lay_out(draft, spec)
        for path in (draft.top.resolve() / name for name in empty):
            if os.path.realpath(path) == str(path):  # Linked data and a resumed run's files come first.
                with contextlib.suppress(FileExistsError, NotADirectoryError):
                    path.mkdir(parents=True)
        if "git/head.json" in files:
            from agent.worker.files import repository

            repository.lay_out(draft)
        draft.write("pushed.json", {name: stamp(path) for name, path in walk(draft.source)})
        draft.write("outside.json", {name: stamp(path) for name, path in outputs.outside(draft).items()})
        draft.write("spec.json", spec)
        (draft.path / "spec.json").chmod(0o600)  # A job's has the profile's `setup`, which may hold a token.
        if spec["hooks"]:  # A short run may end before its client has begun to follow it.
            (draft.path / "followed").touch()
        (draft.path / "supervisor.py").write_bytes(program)
        os.rename(draft.top, folder.top)
    except (OSError, WorkerError):
        shutil.rmtree(draft.top, ignore_errors=True)
        if not folder.path.exists():  # Otherwise another client came first.
            raise


def _spawn(folder: RunFolder, carried_env: dict[str, str], program: bytes) -> subprocess.Popen[bytes]:
    script = folder.path / "supervisor.py"
    # Another release may have put the run in place, and its supervisor cannot use this one's modules.
    flags = ["--compiled"] if script.read_bytes() == program else []
    importlib.import_module("agent.worker.run.supervisor")  # Compiled once here, for all of this connection's runs.
    alive = folder.keep_alive()  # Handed over, so that the run is never seen dead in between.
    try:
        with open(folder.path / "supervisor.log", "ab") as log, tempfile.TemporaryFile(dir=folder.path) as code:
            code.write(globals()["__loader__"].compiled())
            code.seek(0)
            child = subprocess.Popen(
                [sys.executable, "-S", str(script), str(folder.top), *flags],
                env={**os.environ, **carried_env},
                stdin=code,
                stdout=log,
                stderr=log,
                pass_fds=[alive],
                start_new_session=True,
            )
    finally:
        os.close(alive)
    threading.Thread(target=child.wait, daemon=True).start()
    with contextlib.suppress(OSError):
        globals()["__loader__"].update_cache()
    return child


def _confirm(folder: RunFolder, child: subprocess.Popen[bytes]) -> None:
    deadline = time.monotonic() + START_TIMEOUT_S
    while child.returncode is None and not folder.read("state.json") and time.monotonic() < deadline:
        time.sleep(0.005)
    if child.returncode is not None and not folder.claimed:
        said = (folder.path / "supervisor.log").read_text(errors="replace")[-500:].strip()
        message = f"The supervisor exited with {child.returncode} before the run began: {said}"
        raise WorkerError("supervisor", message, "Check the profile's `python` and `env`, and the host's free memory.")


def cancel(call: Call, workdir: str, run_id: str) -> None:
    blobs.make_workdir(workdir)
    folder = RunFolder.of(workdir, run_id)
    # The folder is made if need be, which also stops a start that is still on its way.
    folder.path.mkdir(parents=True, exist_ok=True)
    folder.cancel_marker.touch()
    if folder.is_job:
        from agent.worker.slurm import jobs

        return jobs.cancel(folder)
    claim = folder.claim()
    if claim is not None:
        os.close(claim)
    elif not folder.supervised and not folder.read("exit.json"):
        processes.end(folder.mark, None, folder.order["grace_s"] if folder.find_order() else processes.GRACE_S)
