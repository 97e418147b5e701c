"""A real Slurm cluster and a real Docker engine, started by the recipes in tests/testbed."""

import os
import shlex
import shutil
import subprocess
import tempfile
import warnings
from contextlib import contextmanager
from pathlib import Path

import pytest

from agent.worker.locks import GPU_LOCKS
from support import CHECKOUT, need
from support.sshd import bind_script, lend_python

# Kept between test runs, since the base image takes a minute to build.
CACHE = Path("/var/tmp/gpu-experiment-ci")


def recipe(name, state, **variables):
    command = [CHECKOUT / f"tests/testbed/{name}.sh", state]
    with tempfile.TemporaryFile("w+") as printed:  # Not a pipe, which the servers would keep open.
        subprocess.run(command, env=os.environ | variables, stdin=subprocess.DEVNULL, stdout=printed, check=True)
        printed.seek(0)
        return dict(shlex.split(line)[1].split("=", 1) for line in printed)


@contextmanager
def public_folder():
    folder = Path(tempfile.mkdtemp(prefix="gpuexp-"))
    folder.chmod(0o755)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


class Cluster:
    def __init__(self, state, python, variables):
        self.state, self.python = state, python
        self.facts = {name.removeprefix("TESTBED_SLURM_").lower(): value for name, value in variables.items()}
        self.user, self.home = self.facts["user"], Path(self.facts["home"])

    def serve(self, user):
        login = {"address": "127.0.0.1", "port": self.facts["port"], "user": self.user, "key": self.facts["key"]}
        place = {"python": str(self.python), "workdir": f"{user.shared}/work"}
        user.profile("cluster", **login, **place, device="cpu", slurm={"partition": "gpu", "gpu_type": "h100"})

    def run(self, *words):
        return subprocess.check_output([self.facts["run"], *words], cwd="/", text=True)

    def as_root(self, *words):
        pid = (self.state / "pid").read_text().split()[0]
        return subprocess.check_output(["nsenter", "-t", pid, "--pid", "--mount", "--net", "--uts", *words], text=True)


@contextmanager
def running_cluster(**variables):
    need(os.geteuid() == 0, "root, to start Slurm")
    need(all(map(shutil.which, ("slurmctld", "slurmd", "munged", "socat"))), "Slurm, munge and socat")
    with public_folder() as folder:
        python, mounts = lend_python(folder)
        state = folder / "slurm"
        try:
            yield Cluster(state, python, recipe("slurm-up", state, TESTBED_PREPARE=bind_script(mounts), **variables))
        finally:
            recipe("slurm-down", state)


def wrap(user, **scripts):
    """Put bash in front of Slurm's own commands, which it can call as $real."""
    (user.shared / "bin").mkdir(exist_ok=True)
    for name, script in scripts.items():
        path = user.shared / "bin" / name
        path.write_text(f"#!/bin/bash\nreal=/usr/bin/{name}\necho {name} >> {user.shared}/calls\n{script}\n")
        path.chmod(0o755)
    user.profile("cluster", env={"PATH": f"{user.shared}/bin:/usr/bin:/bin"})


def base_rootfs():
    need(shutil.which("mmdebstrap"), "mmdebstrap")
    return recipe("rootfs-build", CACHE / "base", DOCKER_HOST="")["TESTBED_ROOTFS"]


class Engine:
    def __init__(self, variables, folder):
        self.env, self.locks = os.environ | variables, Path(GPU_LOCKS)
        self.locks.mkdir(exist_ok=True)
        self.locks.chmod(0o1777)
        self.image = recipe("rootfs-build", CACHE / "base", **variables)["TESTBED_IMAGE"]
        python, mounts = lend_python(folder)
        mounts = [str(python), *(f"{source}:{target}" for source, target in mounts.items())]
        where = {"kind": "docker", "engine": variables["DOCKER_HOST"], "image": self.image}
        self.profile = {**where, "python": str(python), "mounts": mounts, "device": "cpu"}

    def docker(self, *words, **options):
        return subprocess.check_output(["docker", *map(str, words)], env=self.env, text=True, **options).strip()


@contextmanager
def running_engine():
    need(os.geteuid() == 0, "root, to start Docker")
    need(all(map(shutil.which, ("/usr/sbin/dockerd", "docker", "mmdebstrap"))), "docker.io and mmdebstrap")
    state = CACHE / "docker"
    try:
        variables = recipe("docker-up", state)
    except subprocess.CalledProcessError:
        said = (state / "dockerd.log").read_text()[-600:]
        if not any(sign in said.lower() for sign in ("cgroup", "not permitted", "not supported")):
            raise
        warnings.warn(f"DOCKER IS NOT TESTED: this kernel will not let an engine start.\n{said}", stacklevel=1)
        pytest.skip("DOCKER IS NOT TESTED: this kernel will not let an engine start")
    try:
        with public_folder() as folder:
            engine = Engine(variables, folder)
            engine.docker("volume", "prune", "--force")
            yield engine
    finally:
        recipe("docker-down", state)
