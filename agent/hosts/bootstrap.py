"""Starts the worker on a host that has nothing but bash, base64 and Python."""

import asyncio
import functools
import os
import re
import shlex
import sys
import zlib
from pathlib import Path

from agent import worker
from agent.errors import HostError, LinkLost
from agent.hosts.conda import DEFINE_CONDA
from agent.hosts.profile import Profile
from agent.hosts.slurm import DEFINE_MODULE, quoted_path
from agent.hosts.transport import MAX_NOISE_BYTES, Pipe, Transport, refuse_terminal_only

TIMEOUT_S = 90
OLDEST_PYTHON = (3, 9)

# Runs on any Python, so that one which is too old can say so. The current folder leaves sys.path, since
# a user's json.py there would shadow the standard library. The worker's imports load while it is on its way.
_STUB = """
import sys
sys.path[:] = [entry for entry in sys.path if entry]
import os, zlib
os.write(4, ("\\n{nonce} python %d.%d\\n" % sys.version_info[:2]).encode())
import hashlib, json, pathlib, platform, shutil, subprocess, tempfile, typing
PROGRAM = b""
while len(PROGRAM) < {size}:
    PROGRAM += os.read(3, {size} - len(PROGRAM)) or sys.exit()
PROGRAM = zlib.decompress(PROGRAM)
exec(compile(PROGRAM, "<worker>", "exec"))
"""
# The channel moves to descriptors 3 and 4, out of reach of whatever `setup` reads or prints. Options from
# .bashrc would break conda's scripts. Under sshd each `bash -c` reads .bashrc again, unless it is nested deeply.
_SCRIPT = """
exec 3<&0 4>&1 </dev/null >&2
set +euC +o pipefail; export SHLVL=3
printf '\\n{nonce} shell\\n' >&4
{{ {modules}
eval {setup}; }} 3<&- 4>&- || {{ printf '\\n{nonce} setup-failed\\n' >&4; exit 1; }}
command -v {python} >/dev/null || {{ printf '\\n{nonce} no-python\\n' >&4; exit 1; }}
exec {python} -S -c {stub}
"""


@functools.cache
def _program() -> bytes:
    sources = {path.stem: path.read_text("utf-8") for path in Path(worker.__file__).parent.glob("*.py")}
    loader, empty = sources.pop("loader"), "SOURCES: dict[str, str] = {}"
    return zlib.compress(loader.replace(empty, f"SOURCES = {sources!r}").encode())


def python_of(profile: Profile) -> str:
    return profile.python or (sys.executable if profile.kind == "local" else "python3")


def definitions_for(script: str) -> str:
    """Defines the shell functions that a script calls, which only a login shell has."""
    conda = DEFINE_CONDA if re.search(r"\bconda\s+(de)?activate\b", script) else ""
    module = DEFINE_MODULE if re.search(r"\bmodule\s+\w", script) else ""
    return "\n".join(filter(None, [conda, module]))


def setup_of(profile: Profile) -> str:
    return "\n".join(filter(None, [definitions_for(profile.setup), profile.setup.replace("\r\n", "\n")]))


def worker_python(profile: Profile) -> str:
    # With an Apptainer image, `python` names the one inside it.
    return "python3" if profile.slurm and profile.slurm.image else python_of(profile)


def _script(profile: Profile, nonce: str) -> str:
    # A login node may need the modules for its Python, and may lack those that only compute nodes have.
    names = profile.slurm.modules if profile.slurm else []
    modules = (
        f"{DEFINE_MODULE}\nfor name in {shlex.join(names)}; do module load $name; done 2>/dev/null" if names else ""
    )
    return _SCRIPT.format(
        nonce=nonce,
        modules=modules,
        setup=shlex.quote(setup_of(profile)),
        python=quoted_path(worker_python(profile)),
        stub=shlex.quote(_STUB.format(nonce=nonce, size=len(_program()))),
    )


async def start_worker(transport: Transport, profile: Profile) -> Pipe:
    """A pipe on which the worker is ready for frames."""
    nonce = os.urandom(8).hex()
    pipe = await transport.start(_script(profile, nonce))
    try:
        await _greet(pipe, profile, nonce)
    except BaseException:
        await pipe.close()
        raise
    # Only now: a start-up file that reads its input would have eaten the program.
    pipe.write(_program())
    return pipe


async def _greet(pipe: Pipe, profile: Profile, nonce: str) -> None:
    heard, silent = b"", False
    stages: list[bytes] = []
    try:
        async with asyncio.timeout(TIMEOUT_S):
            while len(stages) < 2 and len(heard) < MAX_NOISE_BYTES and (data := await pipe.read()):
                heard += data
                stages = re.findall(rb"\n%s ([ -~]+)\n" % nonce.encode(), heard)
    except TimeoutError:
        silent, pipe.went_silent = True, not heard
    stage = stages[-1].decode() if stages else ""
    host, where = f"Host {profile.name}", f"hosts/{profile.name}.toml"
    find = f"Set `setup` or `python` in {where}; `gpu-experiment host add` lists the conda environments."
    if version := re.fullmatch(r"python (\d{1,3})\.(\d{1,3})", stage):
        if (int(version[1]), int(version[2])) < OLDEST_PYTHON:
            raise HostError("python", f"{host} has Python {version[1]}.{version[2]}, but 3.9 or newer is needed.", find)
        return
    # Once our script runs, all that is printed goes to standard error.
    said = await pipe.last_words(b"" if stage else heard)
    if not stage:
        refuse_terminal_only(said, profile.name)
    if stage == "no-python":
        raise HostError("python", f"{host} has no {worker_python(profile)!r} on its PATH.", find)
    if stage == "setup-failed":
        hint = f'Fix `setup` in {where}. For conda: setup = "source /path/to/conda/bin/activate NAME"'
        raise HostError("setup", f"{host}: `setup` failed. It said: {said}", hint)
    if silent:
        message = f"{host} did not start Python within {TIMEOUT_S} s. It said: {said}"
        raise HostError("setup", message, "Check that neither `setup` nor a shell start-up file waits for input.")
    hint = "Check that the host has bash and base64, and that neither `setup` nor a start-up file exits."
    # Unless the shell said something and left, a cut link is the likelier cause, and another try may succeed.
    error = HostError if said != "nothing" and await pipe.exited() else LinkLost
    raise error("setup", f"{host} closed the connection before Python started. It said: {said}", hint)
