"""Which engine a Docker host uses, and how it is reached: each case beside the real `docker ps`."""

import os
import shutil
import socket
import ssl
import subprocess
from contextlib import ExitStack

import pytest
import urllib3

from agent import LabError
from agent.core.engine import Engine, find_engine
from agent.core.profile import parse_profile
from agent.hosts.transports.docker.client import _explain, connect
from support import eventually
from support.sshd import UID, USER, Sshd, free_port, keygen

ECHO = "import shutil; shutil.copy('big.bin', 'copy.bin')"


@pytest.fixture
def docker(user, container, monkeypatch):
    """The docker CLI, for a user whose profile names no engine. No case leaves either on the default socket."""
    user.env = {name: value for name, value in user.env.items() if not name.startswith("DOCKER_")}
    user.profile("container", engine=None)
    monkeypatch.setattr(os, "environ", user.env)

    def docker(*words, **variables):
        return subprocess.run(["docker", *map(str, words)], env=user.env | variables, capture_output=True, text=True)

    def context(*words):  # An old CLI greets its engine before any command.
        done = docker("context", *words, DOCKER_HOST=container.profile["engine"])
        assert done.returncode == 0, done.stderr

    docker.context = context
    return docker


@pytest.fixture
def relay(container):
    """Makes the engine answer at another socat address."""
    with ExitStack() as stack:

        def relay(address, ready):
            target = container.profile["engine"].replace("unix://", "UNIX-CONNECT:")
            socat = stack.enter_context(subprocess.Popen(["socat", f"{address},fork", target]))
            stack.callback(socat.terminate)
            eventually(ready)

        yield relay


def outcome(docker):
    """None if both `docker ps` and we reach an engine, and our error if neither does."""
    theirs = docker("ps")
    try:
        connect(parse_profile("d", {"image": "any"})).close()
    except LabError as error:
        assert theirs.returncode, error
        return error
    assert theirs.returncode == 0, theirs.stderr


def round_trip(user):
    data = user.write("big.bin", os.urandom(4 * 2**20)).read_bytes()
    user.write("echo.py", ECHO)
    run = user.json("run", "echo.py", "--host", "container")
    return (user.root / run["dir"] / "files/copy.bin").read_bytes() == data


def test_the_engine_is_chosen_as_the_cli_chooses_it(user, container, docker):
    live, dead = container.profile["engine"], f"unix://{user.shared}/dead.sock"
    docker.context("create", "live", "--docker", f"host={live}")
    docker.context("create", "dead", "--docker", f"host={dead}")
    for current, variables, fault in [
        ("live", {}, None),
        ("dead", {}, f"{dead} (context dead)"),
        ("dead", {"DOCKER_CONTEXT": "live"}, None),
        ("live", {"DOCKER_CONTEXT": "dead"}, f"{dead} (context dead)"),
        ("dead", {"DOCKER_HOST": live, "DOCKER_CONTEXT": "dead"}, None),
        ("live", {"DOCKER_HOST": dead, "DOCKER_CONTEXT": "live"}, f"{dead} (DOCKER_HOST)"),
        ("live", {"DOCKER_CONTEXT": "gone"}, "'gone', chosen by DOCKER_CONTEXT, does not exist"),
        ("live", {"DOCKER_CONTEXT": "live", "DOCKER_CONFIG": str(user.shared)}, "'live', chosen by DOCKER_CONTEXT"),
        ("live", {"DOCKER_HOST": "ftp://127.0.0.1"}, "ftp://127.0.0.1 (DOCKER_HOST) cannot be used"),
    ]:
        (user.home / ".docker/config.json").write_text(f'{{"currentContext": "{current}"}}')
        with pytest.MonkeyPatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(name, value)
            error = outcome(docker)
        assert fault in str(error) if fault else error is None

    user.type("exec", "container", "--", "true")
    user.env["DOCKER_HOST"] = dead
    for named in ("live", live):
        assert find_engine(named).address == live


def certificates(folder):
    """An authority, and one certificate of its that serves both ends."""
    folder.mkdir()
    new = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"]
    authority = "-subj /CN=ca -keyout ca.key -out ca.pem -addext keyUsage=keyCertSign"
    leaf = "-subj /CN=box -keyout key.pem -out cert.pem -CA ca.pem -CAkey ca.key -addext subjectAltName=IP:127.0.0.1"
    for words in (authority, f"{leaf} -addext basicConstraints=CA:false"):
        subprocess.run([*new, *words.split()], cwd=folder, check=True, capture_output=True)
    return folder


@pytest.mark.slow
def test_tls_works_by_variables_and_by_context_or_names_its_fault(user, docker, relay):
    ours, other, port = certificates(user.home / "ours"), certificates(user.home / "other"), free_port()
    host, pair = f"tcp://127.0.0.1:{port}", f"cert={ours}/cert.pem,key={ours}/key.pem"

    def listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    relay(f"OPENSSL-LISTEN:{port},bind=127.0.0.1,cafile={ours}/ca.pem,{pair}", listening)
    user.env["REQUESTS_CA_BUNDLE"] = f"{other}/ca.pem"
    for name, keys, fault in [
        ("wrong-authority", f",ca={other}/ca.pem,{pair}", "certificate verify failed"),
        ("no-certificate", f",ca={ours}/ca.pem", "TLS"),
        ("no-tls", "", "TLS"),
        ("unverified", f",skip-tls-verify=true,{pair}", None),
        ("right", f",ca={ours}/ca.pem,{pair}", None),
    ]:
        docker.context("create", name, "--docker", f"host={host}{keys}")
        user.env["DOCKER_CONTEXT"] = name
        error = outcome(docker)
        assert fault in str(error) if fault else error is None
    assert round_trip(user)

    user.env |= {"DOCKER_HOST": host, "DOCKER_TLS_VERIFY": "1", "DOCKER_CERT_PATH": str(ours)}
    assert outcome(docker) is None
    user.env["DOCKER_CERT_PATH"] = str(other)
    assert outcome(docker).kind == "docker_tls"


@pytest.mark.slow
def test_an_ssh_engine_works_with_one_login_or_fails_in_sshs_words(user, public, docker, relay):
    path, key = public / "engine.sock", keygen(user.home / "key")
    relay(f"UNIX-LISTEN:{path},user={UID},mode=600", path.exists)
    server = Sshd(public / "box").start(SetEnv=f"DOCKER_HOST=unix://{path}")
    # ssh finds its settings by the account, not by HOME.
    settings = f"Host Box\nHostName 127.0.0.1\nPort {server.port}\nIdentityFile {key}\nIdentitiesOnly yes\n"
    user.write(user.home / "config", f"{settings}UserKnownHostsFile {user.home}/known\nStrictHostKeyChecking yes\n")
    user.write(user.home / "bin/ssh", f'#!/bin/sh\nexec {shutil.which("ssh")} -F {user.home}/config "$@"').chmod(0o755)
    user.env |= {"PATH": f"{user.home}/bin:{user.env['PATH']}", "DOCKER_HOST": f"ssh://{USER}@Box"}
    try:
        assert "Host key verification failed" in outcome(docker).message
        (user.home / "known").write_text(f"[127.0.0.1]:{server.port} {(server.state / 'host_key.pub').read_text()}")
        assert "Permission denied (publickey" in user.error("check", "container", status=3)["message"]
        server.write(".ssh/authorized_keys", key.with_suffix(".pub").read_text())
        assert outcome(docker) is None

        logins = server.log.count("Accepted")
        assert round_trip(user)
        assert server.log.count("Accepted") == logins + 1
        os.chown(path, 0, 0)
        assert "permission denied" in outcome(docker).message
    finally:
        server.stop()
    error = outcome(docker)
    assert error.kind == "offline"
    assert "Connection refused" in error.message


def test_a_tls_failure_while_sending_is_named_as_tls():
    """A TLS 1.3 server rejects a client after the handshake. This is how requests reports that, if it is sending."""
    wrapped = urllib3.exceptions.SSLError(ssl.SSLEOFError(8, "EOF occurred in violation of protocol"))

    assert _explain("Host d", Engine("tcp://127.0.0.1:2376", "DOCKER_HOST"), wrapped, None).kind == "docker_tls"
