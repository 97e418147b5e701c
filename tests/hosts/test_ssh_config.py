"""If `ssh HOST` works, we work; if it refuses, we refuse. Each config is given to both, against one real server."""

import os
import re
import shutil
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import pytest

from agent import LabError
from agent.hosts.add import HostSetup
from agent.hosts.transports.ssh import config as ssh_config
from agent.hosts.transports.ssh import openssh
from support import eventually, processes_with
from support.proxy import Proxy
from support.servers import public_folder
from support.sshd import PASSWORD, USER, Sshd, free_port, keygen

RELAY = """#!/bin/bash
exec 3<>"/dev/tcp/$1/$2"
cat <&3 &
trap "kill $!" EXIT
[ -z "$3" ] || { sleep 0.05; for n in 1 2 3 4 5 6; do echo "tunnel: alive" >&2; sleep 0.03; done; } &
cat >&3
"""
# The person at ssh's prompts: they know the password, and accept a new host unless ssh has warned them.
PERSON = """#!/bin/sh
case $1 in
*yes/no*) grep -q 'Certificate invalid' "$HOME/ssh.log" && echo no || echo yes ;;
*assword*) printf '%s\\n' "$BOX_PASSWORD" ;;
esac
"""


class Case(NamedTuple):
    """`config` is the host's entry, with | for a line break. `ours` is the workspace's known_hosts."""

    config: str
    outcome: str = "ok"
    known: str = ""
    ours: str = ""
    password: bool = True
    said: str = ""
    needs_ssh: bool = False


def ssh_version():
    said = subprocess.getoutput("ssh -V")
    return tuple(map(int, re.findall(r"\d+", said)[:2]))


def by_key(config, outcome="ok", **more):
    return Case(config, outcome, password=False, **more)


CHANGED, UNKNOWN, REVOKED = "host_key_changed", "host_key_unknown", "host_key_revoked"
STRICT, KEY = "StrictHostKeyChecking yes", "IdentityFile {keys}/id"
GATE = "Host gate|HostName 127.0.0.1|Port {port}|User {user}|HostKeyAlias gate|" + KEY
RELAYED = "ProxyCommand ~/bin/relay %h %p"
THROWAWAY = "IdentitiesOnly yes|StrictHostKeyChecking no|UserKnownHostsFile=/dev/null"
CASES = {
    "a new host": Case(""),
    "a known host": Case("", known="{label} {right}"),
    "a changed key": Case("", CHANGED, known="{label} {wrong}"),
    "a known key of a type that the host lacks": Case("", CHANGED, known="{label} {ecdsa}"),
    "an old key beside the right one": Case("", known="{label} {wrong}|damaged|{label} ssh-rsa ?|{label} {right}"),
    "a hashed name": Case("", CHANGED, known="{hashed} {wrong}"),
    "a wildcard": Case("", CHANGED, known="other,[127.0.0.?]:* {wrong}"),
    "a negated name": Case("", known="*,!{label} {wrong}"),
    "the global file": Case('GlobalKnownHostsFile "{home}/other hosts"', CHANGED),
    "a second user file": Case('UserKnownHostsFile {home}/known "{home}/other hosts"', CHANGED),
    "a pin that came after our first use": Case("", CHANGED, known="{label} {wrong}", ours="{label} {right}"),
    "a key that ssh has accepted since our first use": Case("", known="{label} {right}", ours="{label} {wrong}"),
    "an alias": Case("HostKeyAlias Pinned", CHANGED, known="pinned {wrong}"),
    "an alias that overrides the address": Case("HostKeyAlias pinned", known="pinned {right}|{label} {wrong}"),
    "strict, and known": Case(STRICT, known="{label} {right}"),
    "strict, and new": Case(STRICT, UNKNOWN, said="StrictHostKeyChecking"),
    "strict, and known only to us": Case(STRICT, UNKNOWN, ours="{label} {right} host-trust"),
    "strict, and known without its port": Case(STRICT, known="127.0.0.1 {right}", needs_ssh=True),
    "accept-new, and changed": Case("StrictHostKeyChecking accept-new", CHANGED, known="{label} {wrong}"),
    "unchecked and changed, by password": Case("StrictHostKeyChecking no", CHANGED, known="{label} {wrong}"),
    "unchecked and changed, by key": by_key(f"StrictHostKeyChecking no|{KEY}", known="{label} {wrong}", needs_ssh=True),
    "a revoked key": Case("", REVOKED, known="{label} {right}|@revoked * {right}"),
    "a revocation list": Case("RevokedHostKeys {keys}/krl", REVOKED, needs_ssh=True),
    "an authority": Case(f"{STRICT}|HostKeyAlias certified", known="@cert-authority cert* {ca}", needs_ssh=True),
    "a certificate for another name": Case("", UNKNOWN, known="@cert-authority * {ca}"),
    "a command that gives another key": Case(
        "KnownHostsCommand /bin/echo {label} {wrong}", CHANGED, ours="{label} {right}", needs_ssh=True
    ),
    "passwords turned off": Case("PasswordAuthentication no", "login"),
    "no key type in common": Case("HostKeyAlgorithms rsa-sha2-512", "algorithms", needs_ssh=True),
    "chosen algorithms": Case("Ciphers aes192-ctr|MACs umac-128@openssh.com"),
    "a misspelt setting": Case("Prot 22", "profile", said="prot", needs_ssh=True),
    "a key": by_key(KEY),
    "a key that the host does not take": by_key("IdentityFile {keys}/wrong", "login", said="none of your keys"),
    "a missing key before the right one": by_key("IdentityFile {keys}/missing|" + KEY),
    "a missing key and a password": Case("Host *|IdentityFile {keys}/missing"),
    "a key named by a token": by_key("IdentityFile {keys}/%r"),
    "a key that others can read": by_key("IdentityFile {keys}/open", "login", said="permissions", needs_ssh=True),
    "a locked key": by_key("IdentityFile {keys}/locked", "login", said="needs its passphrase"),
    "Match exec": by_key(f'Match exec "test %n = far"|{KEY}', needs_ssh=True),
    "Match final": Case(f"Match final host 127.0.0.1|{STRICT}", UNKNOWN, said="StrictHostKeyChecking"),
    "Match localnetwork": by_key(
        f"Match localnetwork 127.0.0.0/8|{KEY}", "ok" if ssh_version() >= (9, 4) else "profile", needs_ssh=True
    ),
    "settings for a person's session": Case("RequestTTY force|RemoteCommand tmux|LogLevel QUIET|LocalForward 1 a:1"),
    "a proxy in the home folder": Case(RELAYED, needs_ssh=True),
    "a proxy that talks": Case(f"{RELAYED} noisy", needs_ssh=True),
    "a proxy that fails": Case(
        "ProxyCommand sh -c 'echo token expired >&2'", "offline", said="expired", needs_ssh=True
    ),
    "a changed key behind a proxy": Case(f"{RELAYED}|LogLevel QUIET", CHANGED, known="{label} {wrong}", needs_ssh=True),
    "a jump host": Case(f"ProxyJump gate|{GATE}"),
    "two jump hosts, the first behind a proxy": Case(
        f"ProxyJump outer,gate|{GATE}|{GATE.replace('gate', 'outer')}|{RELAYED}", needs_ssh=True
    ),
    "a jump host whose key has changed": Case(f"ProxyJump gate|{GATE}", CHANGED, known="gate {wrong}", said="(gate)"),
    "a strict jump host": Case(f"ProxyJump gate|{GATE}|{STRICT}", UNKNOWN, said="(gate)"),
    "a host that is off behind a jump host": Case("Port {closed}|ProxyJump gate|" + GATE, "offline"),
    "SkyPilot": by_key(f"{KEY}|{THROWAWAY}|GlobalKnownHostsFile=/dev/null", ours="{label} {wrong}"),
    "SkyPilot on Kubernetes": by_key(
        f"{KEY}|{THROWAWAY}|ProxyCommand ssh -F none -i {{keys}}/id -p {{port}} -o StrictHostKeyChecking=no "
        "-o UserKnownHostsFile=/dev/null -W %h:%p {user}@127.0.0.1",
        needs_ssh=True,
    ),
    "dstack": by_key(f"{KEY}|{THROWAWAY}|ProxyJump gate|{GATE}|{THROWAWAY}", ours="gate {wrong}|{label} {wrong}"),
    "gcloud": by_key(f"{KEY}|HostKeyAlias=compute.42|IdentitiesOnly=yes|CheckHostIP=no", known="compute.42 {right}"),
}


def public(path):
    return " ".join(Path(f"{path}.pub").read_text().split()[:2])


@pytest.fixture(scope="module")
def server():
    """It takes a password or a key, has a host certificate for the name `certified`, and is its own jump host."""
    with public_folder() as folder:
        box, keys = Sshd(folder / "box"), folder / "keys"
        keys.mkdir()
        for name in ("id", "wrong", "ca", "spare0", "spare1", "spare2"):
            keygen(keys / name)
        keygen(keys / "ecdsa", kind="ecdsa")
        keygen(keys / "locked", "open sesame")
        shutil.copy(keys / "id", keys / USER)
        Path(shutil.copy(keys / "id", keys / "open")).chmod(0o644)
        box.write(".ssh/authorized_keys", f"{public(keys / 'id')}\n{public(keys / 'locked')}\n")
        host_key, label = box.state / "host_key", f"[127.0.0.1]:{box.port}"
        (keys / "hashed").write_text(f"{label} {public(host_key)}\n")
        for words in (
            ["-s", keys / "ca", "-h", "-I", "box", "-n", "certified", f"{host_key}.pub"],
            ["-kf", keys / "krl", f"{host_key}.pub"],
            ["-Hf", keys / "hashed"],
        ):
            subprocess.run(["ssh-keygen", "-q", *words], check=True, capture_output=True)
        box.names = {name: public(keys / name) for name in ("wrong", "ca", "ecdsa")}
        box.names |= {"right": public(host_key), "label": label, "hashed": (keys / "hashed").read_text().split()[0]}
        box.names |= {"keys": keys, "port": box.port, "user": USER, "closed": free_port()}
        yield box.start(HostCertificate=f"{host_key}-cert.pub", MaxAuthTries=3, MaxSessions=10)
        box.stop()


@pytest.fixture
def configure(user, server):
    """Writes a case as the alias `far`, in a file that ~/.ssh/config includes, as SkyPilot and dstack do."""

    def write(name, text, mode=0o600):
        lines = text.split("|")
        path = user.write(name, "".join(line.format(home=user.home, **server.names) + "\n" for line in lines))
        path.chmod(mode)

    def configure(case, **keys):
        usual = "Host far|HostName 127.0.0.1|Port {port}|User {user}|Host *|UserKnownHostsFile {home}/known"
        write("../home/.ssh/config", "Include {home}/generated/*")
        write("../home/generated/far", f"Host far|{case.config}|{usual}")
        write("../home/known", case.known)
        write("../home/other hosts", "{label} {wrong}")
        write("hosts/known_hosts", case.ours)
        for name, script in {"relay": RELAY, "person": PERSON}.items():
            user.write(f"../home/bin/{name}", script).chmod(0o755)
        login = {"address": "far", "password_env": "BOX_PASSWORD" if case.password else None}
        user.profile("far", **login | keys, python="/usr/bin/python3", device="cpu")

    user.env["BOX_PASSWORD"] = PASSWORD
    return configure


def ssh_works(user, password):
    env = user.env | {"SSH_ASKPASS": str(user.home / "bin/person"), "SSH_ASKPASS_REQUIRE": "force"}
    options = ["-F", user.home / ".ssh/config", "-E", user.home / "ssh.log", "-T", "-oRemoteCommand=none"]
    options += [
        "-oNumberOfPasswordPrompts=1" if password else "-oPasswordAuthentication=no",
        "-oClearAllForwardings=yes",
    ]
    quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    return subprocess.run(["ssh", *options, "far", "true"], env=env, timeout=60, **quiet).returncode == 0


async def outcome(service):
    try:
        assert (await service.exec("exit 7", "far"))["exit_code"] == 7
    except LabError as error:
        return error.kind, str(error)
    return "ok", ""


def table():
    for name, case in CASES.items():
        is_quick = case.outcome != "ok" or name in ("a new host", "an authority", "a proxy that talks", "SkyPilot")
        yield pytest.param(case, "asyncssh", id=name, marks=[] if is_quick else pytest.mark.slow)
        for client in ("openssh", "no ssh")[: 2 - case.needs_ssh]:
            yield pytest.param(case, client, id=f"{name}, {client}", marks=pytest.mark.slow)


@pytest.mark.parametrize(("case", "client"), list(table()))
async def test_we_do_as_ssh_does(user, server, configure, service, monkeypatch, case, client):
    configure(case, client="openssh" if client == "openssh" else None)
    if client == "no ssh":
        monkeypatch.setenv("PATH", str(user.home / "bin"))
    known, logged = (user.home / "known").read_text(), len(server.log)

    kind, said = await outcome(service)

    assert kind == case.outcome, said
    assert case.said in said, said
    assert kind == "ok" or "password" not in server.log[logged:]
    assert (user.home / "known").read_text() == known
    assert ssh_works(user, case.password) == (kind == "ok")


@pytest.mark.parametrize("config", ["", RELAYED])
async def test_a_plain_config_needs_no_ssh_process_and_no_login_stays_open(user, server, configure, service, config):
    configure(Case(f"{KEY}|{THROWAWAY}|ServerAliveInterval 60|ForwardAgent yes|{config}"))
    earlier = set(server.processes(f"sshd: {USER}"))

    assert await outcome(service) == ("ok", "")
    assert bool(processes_with(f"{user.home}/.ssh/config")) == bool(config)
    assert set(server.processes(f"sshd: {USER}")) - earlier

    await service.__aexit__(None, None, None)
    eventually(lambda: set(server.processes(f"sshd: {USER}")) <= earlier, 5)


@pytest.mark.slow
@pytest.mark.parametrize("config", ["", RELAYED])
async def test_a_proxy_or_a_link_gets_the_time_that_the_config_gives_it(
    server, configure, service, monkeypatch, config
):
    monkeypatch.setattr(ssh_config, "CONNECT_TIMEOUT_S", 1)
    with closing(Proxy(server.port, accept_after_s=1.2)) as slow:
        configure(Case(f"Port {slow.port}|ConnectTimeout 1|{config}"))
        assert (await outcome(service))[0] == ("offline" if config else "no_ssh")

        configure(Case(f"Port {slow.port}|ConnectTimeout 30|{config}"))
        assert await outcome(service) == ("ok", "")


async def test_a_password_gets_its_turn_though_keys_use_up_the_servers_tries(configure, service):
    configure(Case("|".join([RELAYED, *(f"IdentityFile {{keys}}/spare{n}" for n in range(3))])))

    assert await outcome(service) == ("ok", "")


async def test_a_wrong_password_is_sent_once_though_keys_use_up_the_tries_after_it(
    server, configure, service, monkeypatch
):
    configure(Case("|".join(f"IdentityFile {{keys}}/spare{n}" for n in range(3))))
    monkeypatch.setenv("BOX_PASSWORD", "wrong")
    logged = len(server.log)

    assert (await outcome(service))[0] == "password"
    assert server.log[logged:].count("Failed password") == 1


@pytest.mark.parametrize("config", ["ProxyJump twin", "ProxyCommand ssh -F {home}/.ssh/config -W %h:%p twin"])
async def test_a_jump_host_with_the_hosts_own_name_never_gets_its_password(user, server, configure, service, config):
    twin = "Host twin|HostName 127.0.0.1|Port {port}|User {user}"
    configure(Case(f"{config}|{twin}", known="{label} {right}"), client="openssh")
    logged = len(server.log)

    assert (await outcome(service))[0] == "login"
    assert "password" not in server.log[logged:]


async def test_hosts_that_differ_only_in_their_proxy_do_not_share_a_login(configure, service):
    configure(Case(RELAYED), client="openssh")
    assert await outcome(service) == ("ok", "")

    configure(Case("ProxyCommand false"), client="openssh", workdir="~/other")

    assert (await outcome(service))[0] == "offline"


async def test_a_master_that_expires_just_before_its_session_is_replaced(user, configure, service, monkeypatch):
    configure(Case(RELAYED))
    session = openssh.OpenSsh._session

    async def after_the_master_has_gone(self, script):
        monkeypatch.setattr(openssh.OpenSsh, "_session", session)
        await self._control("exit")
        eventually(lambda: not os.path.exists(self._socket))
        return await session(self, script)

    monkeypatch.setattr(openssh.OpenSsh, "_session", after_the_master_has_gone)

    added = await HostSetup(service.workspace, "far", None).add("ssh far", {}, None, None, None)

    assert openssh.OpenSsh._session is session
    assert added["warnings"] == []


@pytest.mark.slow
async def test_host_add_goes_on_after_a_question_that_outlasts_the_login(user, configure, service, monkeypatch):
    monkeypatch.setattr(openssh, "OWN_PERSIST", "1s")
    configure(Case(RELAYED))

    def ask(question, secret):
        time.sleep(2.5)
        return "y"

    added = await HostSetup(service.workspace, "far", ask).add("ssh far", {}, None, None, None)

    assert (added["key"], added["warnings"]) == ("~/.ssh/gpu-experiment", [])


async def test_without_ssh_a_setting_that_only_it_can_check_is_refused(user, configure, service, monkeypatch):
    configure(CASES["a revocation list"])
    monkeypatch.setenv("PATH", str(user.home / "bin"))

    kind, said = await outcome(service)

    assert kind == "profile"
    assert "need ssh" in said


@pytest.mark.slow
@pytest.mark.parametrize("config", ["", RELAYED, f"ProxyJump gate|{GATE}", "no ssh"])
def test_host_trust_overrules_an_old_key_in_sshs_files_unless_checking_is_strict(user, configure, config):
    if config == "no ssh":
        config, user.env["PATH"] = "", str(user.home / "bin")
    configure(Case(f"{STRICT}|{config}", known="{label} {wrong}"))
    assert "ssh-keygen -R" in user.error("host", "trust", "far", status=3)["hint"]

    configure(Case(config, known="{label} {wrong}"))
    refusal = user.error("exec", "far", "true", status=3)

    assert user.json("host", "trust", "far")["fingerprint"] in refusal["message"]
    user.type("exec", "far", "true")


@pytest.mark.slow
@pytest.mark.parametrize("has_ssh", [True, False])
def test_a_locked_key_in_the_config_is_asked_for_at_a_terminal(user, configure, has_ssh):
    configure(CASES["a locked key"])
    user.env["PATH"] = user.env["PATH"] if has_ssh else str(user.home / "bin")

    user.converse("run", "--host", "far", "--command", "true", answers=[("Passphrase for", "open sesame")])


@pytest.mark.slow
def test_at_a_terminal_a_proxy_is_heard_and_a_jump_host_can_ask_for_its_own_password(user, configure):
    user.write("../home/bin/sign-in", '#!/bin/sh\necho "Open this link" >&2; read _ </dev/tty; exec ~/bin/relay "$@"')
    configure(Case(f"ProxyJump gate|{GATE.replace(KEY, 'ProxyCommand sh ~/bin/sign-in %h %p')}"))

    answers = [("Open this link", ""), (f"Password for {USER}@gate", PASSWORD)]
    user.converse("run", "--host", "far", "--command", "true", answers=answers)


@pytest.fixture
def own_account(user, server):
    """Commands see the user's home as the account's, and `etc` as /etc/ssh, in a mount namespace of their own."""
    passwd = user.write("../passwd", f"root:x:0:0::{user.home}:/bin/sh\n")
    (user.home / "etc").mkdir()
    mounts = f'mount --bind {passwd} /etc/passwd; mount --bind {user.home}/etc /etc/ssh; exec "$@"'
    user.program = ["unshare", "--mount", "sh", "-ec", mounts, "sh", sys.executable, "-m", "agent"]
    user.profile("far", **server.profile)
    user.env["BOX_PASSWORD"] = PASSWORD


@pytest.mark.slow
def test_the_machines_own_files_count_with_no_config_of_the_users(user, server, own_account):
    user.write("../home/etc/ssh_config", STRICT)
    assert user.error("exec", "far", "true", status=3)["kind"] == UNKNOWN

    user.write("../home/etc/ssh_config", "")
    user.write("../home/etc/ssh_known_hosts", "{label} {wrong}".format(**server.names))
    assert user.error("exec", "far", "true", status=3)["kind"] == CHANGED


@pytest.mark.slow
def test_a_locked_default_key_is_asked_for_before_a_password(user, server, own_account):
    (user.home / ".ssh").mkdir()
    shutil.copy(server.names["keys"] / "locked", user.home / ".ssh/id_ed25519")
    user.profile("far", password_env=None)

    user.converse("run", "--host", "far", "--command", "true", answers=[("Passphrase for", "open sesame")])
