"""Describes the host's Python, and builds environments over it in `workdir`. The host's own is never changed.

An environment is built in its final place, under a lock. It counts only once its last file, `ready.json`, is there.
"""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import json
import os
import platform
import shutil
import subprocess
import sys
import threading
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from agent.worker.files import blobs
from agent.worker.files.download import download
from agent.worker.files.listing import walk
from agent.worker.folder import ENDED, READY, RunFolder, read_json, status_of, write_json
from agent.worker.injected.packages import installed
from agent.worker.locks import Pulse, lock, try_lock
from agent.worker.protocol import BuildOrder, Call, WantedFile, WorkerError, expand

UNPACKED_RATIO = 2.5  # Of a wheel's files to the wheel, at the least for the large ones.
# A host that is slower than this to answer or to download gets its wheels from the client.
ANSWER_S, LEAST_BYTES_PER_S = 4, 2**18
IMPORT_TIMEOUT_S = 600
# Importing compiles the modules that the run uses, which would otherwise count as its own time.
_IMPORT = """
import pkgutil, sys
for name in sys.argv[1:]:
    try:
        pkgutil.resolve_name(name)
    except BaseException:
        pass
"""


def _root(workdir: str) -> Path:
    return Path(expand(workdir), "environments")


def _search_path() -> list[str]:
    return _ask(sys.executable, "*sys.path[1:]")


def _ask(python: str, values: str) -> list[str]:
    """Return values as a script would see them. The worker itself runs without site-packages."""
    done = subprocess.run([python, "-c", f"import sys; print('', {values}, sep='\\0', end='')"], capture_output=True)
    if done.returncode:
        said = done.stderr.decode(errors="replace")[-300:].strip()
        raise WorkerError("python", f"Python could not list its packages: {said}", "Check the profile's `python`.")
    return os.fsdecode(done.stdout).split("\0")[1:]


def _versions(paths: list[str]) -> dict[str, str]:
    return {name: version for name, (version, _) in installed(paths).items()}


def look(call: Call, workdir: str, key: str) -> dict[str, Any]:
    """Describe the Python, and list the environments that were built over it for the requirements of `key`."""
    packages, version = _versions(_search_path()), platform.python_version()
    # A change of the host's own packages gives a new id, since an environment relies on them.
    identity = json.dumps([key, sys.executable, sys.version, platform.machine(), sorted(packages.items())])
    prefix = hashlib.sha256(identity.encode()).hexdigest()[:16]
    records = {path.parent.name: read_json(path) for path in _root(workdir).glob(f"{prefix}-*/{READY}")}
    library, release = platform.libc_ver()
    markers = {
        "implementation_name": sys.implementation.name,
        "implementation_version": version,
        "os_name": os.name,
        "platform_machine": platform.machine(),
        "platform_python_implementation": platform.python_implementation(),
        "platform_release": platform.release(),
        "platform_system": platform.system(),
        "python_full_version": version,
        "python_version": version.rpartition(".")[0],
        "sys_platform": sys.platform,
    }
    return {
        "id": prefix,
        "markers": markers,
        "glibc_minor": int(release.split(".")[1]) if library == "glibc" else None,
        "modules": os.environ.get("LOADEDMODULES", "").split(":"),
        "packages": packages,
        "built": {name: record["packages"] for name, record in records.items() if record},
    }


def describe(call: Call, names: list[str] | None) -> dict[str, Any]:
    """Return what each package requires, and the modules that it provides. None stands for all packages."""
    from importlib.metadata import PathDistribution

    described = {}
    for name, (_, folder) in installed(_search_path()).items():
        if names is None or name in names:
            with contextlib.suppress(OSError, ValueError, TypeError):
                found = PathDistribution(Path(folder))
                files = (found.read_text("top_level.txt") or found.read_text("RECORD") or "").split()
                tops = {file.partition("/")[0].partition(".")[0] for file in files if ".dist-info/" not in file}
                described[name] = {"requires": found.requires or [], "modules": sorted(filter(str.isidentifier, tops))}
    return {"packages": described}


@contextlib.contextmanager
def _at_work(workdir: str) -> Iterator[None]:
    """Keep `on_idle` from switching the host off."""
    done, pulse = threading.Event(), Pulse.of_host(workdir)

    def beat() -> None:
        while not done.wait(0.5):
            pulse.beat()

    threading.Thread(target=beat, daemon=True).start()
    try:
        yield
    finally:
        done.set()


def download_wheels(call: Call, workdir: str, files: list[WantedFile]) -> list[str]:
    """Download the files that the host lacks, if it can. Return the digests of those that it still lacks."""
    from concurrent.futures import ThreadPoolExecutor

    def size_of(file: WantedFile) -> int:
        blob = blobs.blob_path(workdir, file["digest"])
        return file["bytes"] or (blob.stat().st_size if blob.exists() else 0)

    sizes = {file["digest"]: size_of(file) for file in files}
    lacking = blobs.missing(call, workdir, sizes)
    needed = sum(sizes[digest] for digest in lacking) + UNPACKED_RATIO * sum(sizes.values())
    disk = shutil.disk_usage(workdir)
    if disk.total and disk.free < needed:
        message = f"The environment needs about {needed / 2**20:,.0f} MiB, and {disk.free / 2**20:,.0f} MiB are free."
        raise WorkerError("disk_full", message, "Free some space with `clean`, or set `workdir` to a larger disk.")
    is_offline, downloaded = threading.Event(), set()

    def get(file: WantedFile) -> None:
        path = blobs.blob_path(workdir, file["digest"])
        if is_offline.is_set() or not file["url"]:
            return
        if (file["bytes"] or 0) > 50 * 2**20:
            call.emit("notice", text=f"The host is downloading {file['url'].rpartition('/')[2]}.")
        if download(file["url"], path, file["digest"], call.stopped.is_set, None, ANSWER_S, LEAST_BYTES_PER_S):
            is_offline.set()
        else:
            downloaded.add(file["digest"])

    with _at_work(workdir), ThreadPoolExecutor(8) as pool:
        list(pool.map(get, [file for file in files if file["digest"] in lacking]))
    if is_offline.is_set():
        call.emit("notice", text="The host cannot download the packages itself, so they are sent from here.")
    return [digest for digest in lacking if digest not in downloaded]


def build(call: Call, workdir: str, order: BuildOrder) -> None:
    folder = _root(workdir) / order["name"]
    folder.parent.mkdir(mode=0o700, exist_ok=True)
    (folder.parent / ".gitignore").write_text("*\n")
    with _at_work(workdir), open(f"{folder}.lock", "a") as held:
        if not try_lock(held.fileno()):
            call.emit("notice", text="Waiting for another run, which is building the same environment.")
            lock(held.fileno(), fcntl.LOCK_EX)
        if read_json(folder / READY):
            return
        shutil.rmtree(folder, ignore_errors=True)
        try:
            _install(workdir, folder, order, held.fileno())
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise


def _install(workdir: str, folder: Path, order: BuildOrder, held: int) -> None:
    scratch, python = folder / "scratch", str(folder / "bin/python")
    scratch.mkdir(parents=True)
    env = {name: value for name, value in os.environ.items() if not name.startswith(("UV_", "PYTHONDONTWRITE"))}
    # The children inherit the lock, so that one which outlives this worker cannot write into the next build.
    options: dict[str, Any] = {"cwd": scratch, "pass_fds": [held], "capture_output": True, "stdin": subprocess.DEVNULL}

    def uv(*words: str) -> None:
        quiet = ["--offline", "--no-config", "--no-python-downloads", "--quiet", f"--cache-dir={scratch}/cache"]
        done = subprocess.run([f"{scratch}/uv", *words, *quiet], env={**env, "TMPDIR": str(scratch)}, **options)
        if done.returncode:
            said = " ".join(done.stderr.decode(errors="replace").split())[-600:]
            is_full = "os error 28" in said or "os error 122" in said
            hint = "Free some space with `clean`." if is_full else "To use the host's own packages: --install never"
            raise WorkerError("disk_full" if is_full else "environment", f"The environment was not built: {said}", hint)

    _unpack_uv(blobs.blob_path(workdir, order["uv"]), scratch / "uv")
    uv("venv", "--allow-existing", "--no-project", f"--python={sys.executable}", str(folder))
    for name, digest in order["wheels"].items():
        (scratch / name).symlink_to(blobs.blob_path(workdir, digest))
    if order["wheels"]:
        uv("pip", "install", f"--python={python}", "--no-index", "--no-deps", "--link-mode=hardlink", *order["wheels"])
    site = next(folder.glob("lib/*/site-packages"))
    beneath = _search_path() if order["keeps_host"] else []
    sites = [path for path in beneath if path.endswith(("site-packages", "dist-packages"))]
    (site / "zz_host_packages.pth").write_text("".join(f"import site; site.addsitedir({path!a})\n" for path in sites))
    with contextlib.suppress(subprocess.TimeoutExpired):
        env["CUDA_VISIBLE_DEVICES"] = ""
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(site), env.get("PYTHONPATH")]))
        subprocess.run([python, "-c", _IMPORT, *order["imports"]], env=env, timeout=IMPORT_TIMEOUT_S, **options)
    shutil.rmtree(scratch)
    ready = {
        "site": str(site),
        "prefixes": [*_ask(python, "sys.prefix"), *_ask(sys.executable, "sys.prefix")],  # Of the Pythons that it suits.
        "packages": _versions([str(site), *beneath]),
        "blobs": [order["uv"], *order["wheels"].values()],
    }
    write_json(folder / READY, ready)


def _unpack_uv(blob: Path, program: Path) -> None:
    """The blob is the program, or its wheel."""
    with blob.open("rb") as file:
        is_wheel = file.read(2) == b"PK"
    if is_wheel:
        with zipfile.ZipFile(blob) as wheel:
            program.write_bytes(wheel.read(next(name for name in wheel.namelist() if name.endswith("/scripts/uv"))))
    else:
        shutil.copyfile(blob, program)
    program.chmod(0o755)


def remove_unused(call: Call, workdir: str) -> dict[str, Any]:
    """Remove the environments that no unfinished run uses and that are not being built, with their wheels."""
    orders = (run.find_order() for run in RunFolder.all_in(workdir) if status_of(run)["state"] not in ENDED)
    in_use, removed, freed = {order["environment"] for order in orders if order}, 0, 0
    for folder in (path for path in _root(workdir).glob("*-*") if path.is_dir() and str(path) not in in_use):
        with open(f"{folder}.lock", "a") as held:
            if not try_lock(held.fileno()):
                continue
            wheels = [blobs.blob_path(workdir, digest) for digest in (read_json(folder / READY) or {}).get("blobs", ())]
            wheels = [path for path in wheels if path.exists()]
            freed += sum(path.lstat().st_size for path in [*wheels, *(path for _, path in walk(folder))])
            for path in (folder / READY, *wheels):
                path.unlink(missing_ok=True)
            shutil.rmtree(folder, ignore_errors=True)
            removed += 1
    return {"count": removed, "bytes": freed}
