"""Logins, shells and host keys, against a real OpenSSH server."""

import shutil
import socket
import subprocess
from contextlib import closing
from pathlib import Path

import pytest

from support import eventually, need
from support.sshd import OTP_CODE, PASSWORD, USER, Sshd, free_port, keygen

INTERACTIVE_ONLY = {"PasswordAuthentication": "no", "KbdInteractiveAuthentication": "yes", "UsePAM": "yes"}


def hello(user, source="print('hello')"):
    user.write("hello.py", source)
    return user.read(f"{user.json('run', 'hello.py', '--host', 'box')['dir']}/log.txt").strip()


def authorize(user, box, passphrase=""):
    key = keygen(user.home / "key", passphrase)
    box.write(".ssh/authorized_keys", Path(f"{key}.pub").read_text())
    user.profile("box", password_env=None)
    return key


def test_a_password_can_come_from_a_command_or_the_terminal(user, box):
    user.profile("box", password_env=None, password_command="printenv BOX_PASSWORD")
    assert hello(user) == "hello"

    user.profile("box", password_command=None)
    shown = user.converse("run", "hello.py", "--host", "box", answers=[("Password for", PASSWORD)])
    assert "succeeded" in shown
    assert PASSWORD not in shown


def test_keyboard_interactive_is_answered_with_the_password(user, box):
    box.restart(**INTERACTIVE_ONLY)
    assert hello(user) == "hello"

    user.env["BOX_PASSWORD"] = "wrong"
    assert user.error("check", "box", status=3)["kind"] == "password"


def test_a_one_time_code_is_asked_at_the_terminal_and_refused_clearly_without_one(user, box):
    need(list(Path("/usr/lib").glob("*/security/pam_oath.so")), "libpam-oath")
    box.restart(one_time_code=True, **INTERACTIVE_ONLY)
    user.write("hello.py", "")

    assert "terminal" in user.error("check", "box", status=3)["hint"]
    assert "succeeded" in user.converse("run", "hello.py", "--host", "box", answers=[("One-time", OTP_CODE)])


def test_a_key_logs_in(user, box):
    authorize(user, box)
    user.profile("box", key="~/key")

    assert hello(user) == "hello"
    assert "Accepted publickey" in box.log


@pytest.mark.slow
def test_an_encrypted_key_works_through_the_agent_or_the_terminal(user, box):
    key = authorize(user, box, "open sesame")
    user.profile("box", key=str(key))
    user.write("hello.py", "")
    assert "ssh-add" in user.error("check", "box", status=3)["hint"]
    user.converse("run", "hello.py", "--host", "box", answers=[("Passphrase", "open sesame")])

    user.env["SSH_AUTH_SOCK"] = str(user.shared / "agent")
    with subprocess.Popen(["ssh-agent", "-D", "-a", user.env["SSH_AUTH_SOCK"]], stdout=subprocess.DEVNULL) as agent:
        try:
            eventually((user.shared / "agent").exists)
            shutil.copy(key, user.home / "plain")
            subprocess.run(["ssh-keygen", "-qp", "-P", "open sesame", "-N", "", "-f", user.home / "plain"], check=True)
            subprocess.run(["ssh-add", "-q", user.home / "plain"], env=user.env, check=True)
            assert hello(user) == "hello"
            user.profile("box", key=None)
            assert hello(user) == "hello"
        finally:
            agent.terminate()


@pytest.mark.slow
def test_an_alias_with_a_jump_host_works_and_the_jump_never_gets_the_password(user, box):
    jump = Sshd(user.shared / "jump").start()
    try:
        key = keygen(user.home / "jump_key")
        (user.home / ".ssh").mkdir()
        (user.home / ".ssh/config").write_text(
            f"Host inner\n HostName 127.0.0.1\n Port {box.port}\n User {USER}\n ProxyJump gate\n RequestTTY force\n"
            f"Host gate\n HostName 127.0.0.1\n Port {jump.port}\n User {USER}\n IdentityFile {key}\n"
        )
        user.profile("box", address="inner", port=None, user=None)
        assert "gate" in user.error("check", "box", status=3)["message"]
        assert "password" not in jump.log

        jump.write(".ssh/authorized_keys", Path(f"{key}.pub").read_text())
        assert hello(user) == "hello"
        assert "Accepted publickey" in jump.log

        keygen(box.state / "host_key")
        box.restart()
        user.error("check", "box", status=3)
        user.type("host", "trust", "box")
        assert hello(user) == "hello"
    finally:
        jump.stop()


@pytest.mark.parametrize(("shell", "startup"), [("bash", ".bashrc"), ("tcsh", ".cshrc"), ("dash", ".profile")])
def test_any_login_shell_works_however_noisy(user, box, shell, startup):
    need(shutil.which(shell), shell)
    box.write(startup, "printf '\\033[31mWelcome\\0\\377 > '\n")
    box.write("json.py", "raise SystemExit('shadowed')")
    box.restart(shell=shutil.which(shell))
    user.profile("box", setup='echo noise; read answer; sleep 600 &\nexport FROM_SETUP="it\'s $UNSET_ONE"')

    assert hello(user, "import os; print(os.environ['FROM_SETUP'])") == "it's"


@pytest.mark.parametrize("kind", ["ed25519", "ecdsa"])
def test_a_new_host_key_is_refused_until_it_is_trusted(user, box, kind):
    hello(user)
    keygen(box.state / "host_key", kind=kind)
    box.restart()

    error = user.error("run", "hello.py", "--host", "box", status=3)

    assert error["kind"] == "host_key_changed", (error, box.log)
    assert "host trust box" in error["hint"], (error, box.log)
    assert "password" not in box.log
    assert user.json("host", "trust", "box")["fingerprint"] in error["message"]
    assert hello(user) == "hello"


@pytest.mark.slow
def test_of_a_servers_several_keys_the_known_one_is_asked_for_and_the_refused_one_is_trusted(user, box):
    def rent(*kinds):
        keys = [keygen(box.state / kind, kind=kind) for kind in kinds]
        box.restart(HostKey="\nHostKey ".join(map(str, [box.state / "host_key", *keys])))

    keygen(box.state / "host_key", kind="ecdsa")
    box.restart()
    hello(user)
    rent("ed25519", "rsa")
    assert hello(user) == "hello"

    keygen(box.state / "host_key", kind="ecdsa")
    rent("ed25519", "rsa")
    refusal = user.error("check", "box", status=3)["message"]
    assert user.json("host", "trust", "box")["fingerprint"] in refusal


@pytest.mark.parametrize("client", ["asyncssh", "openssh"])
@pytest.mark.parametrize("trusted_before", [False, True])
def test_a_revoked_key_gets_no_password_and_cannot_be_trusted(user, box, client, trusted_before):
    user.profile("box", client=client)
    key = (box.state / "host_key.pub").read_text()
    known = f"[127.0.0.1]:{box.port} {key}" * trusted_before
    user.write("hosts/known_hosts", f"{known}@revoked * {key}")

    assert user.error("check", "box", status=3)["kind"] == "host_key_revoked"
    assert "password" not in box.log
    assert user.error("host", "trust", "box", status=3)["kind"] == "host_key_revoked"


def test_the_users_own_file_revokes_a_key_that_the_workspace_trusts(user, box):
    (user.home / ".ssh").mkdir()
    (user.home / ".ssh/known_hosts").write_text("@revoked * " + Path(f"{keygen(user.home / 'other')}.pub").read_text())
    hello(user)

    (user.home / ".ssh/known_hosts").write_text("@revoked * " + (box.state / "host_key.pub").read_text())

    assert user.error("check", "box", status=3)["kind"] == "host_key_revoked"


def test_a_hosts_key_is_known_whatever_the_case_of_its_name(user, box):
    other = Path(f"{keygen(user.home / 'other')}.pub").read_text()
    user.write("hosts/known_hosts", f"[LocalHost]:{box.port} {other}")
    user.profile("box", address="LOCALHOST")

    assert user.error("check", "box", status=3)["kind"] == "host_key_changed"
    assert "password" not in box.log


def test_a_key_in_the_users_own_known_hosts_counts_as_known(user, box):
    other = Path(f"{keygen(user.home / 'other')}.pub").read_text()
    (user.home / ".ssh").mkdir()
    (user.home / ".ssh/known_hosts").write_text(f"damaged\n127.0.0.1 {other}")
    hello(user)  # Port 22's key says nothing of this port.
    (user.root / "hosts/known_hosts").unlink()

    (user.home / ".ssh/known_hosts").write_text(f"[127.0.0.1]:{box.port} {other}")
    subprocess.run(["ssh-keygen", "-qHf", user.home / ".ssh/known_hosts"], check=True, capture_output=True)

    assert user.error("check", "box", status=3)["kind"] == "host_key_changed"


@pytest.mark.slow
def test_a_box_that_is_off_or_mute_or_refuses_the_password_gets_its_own_message(user, box):
    user.env["BOX_PASSWORD"] = "planted-wrong-password"
    refused = user.type("run", "gpu_benchmark", "--host", "box", status=3).stderr
    assert "wrong password" in refused
    assert "planted" not in refused
    assert len(refused.splitlines()) == 2
    assert box.log.count("Failed password") == 1
    del user.env["BOX_PASSWORD"]
    assert "BOX_PASSWORD is not set" in user.error("check", "box", status=3)["message"]

    user.profile("box", port=free_port())
    report = user.json("check", "box", status=3)
    assert (report["state"], report["reachable"], report["error"]["kind"]) == ("offline", False, "offline")

    with closing(socket.create_server(("127.0.0.1", 0))) as mute:
        user.profile("box", port=mute.getsockname()[1])
        assert user.error("check", "box", status=3)["kind"] == "no_ssh"
    assert user.json("runs") == []


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"setup": "source /no/such/activate"}, "/no/such/activate: No such file"),
        ({"setup": "echo bye; exit 0"}, "bye"),
        ({"python": "python-missing"}, "no 'python-missing'"),
    ],
)
def test_a_set_up_that_fails_says_why(user, box, keys, said):
    user.profile("box", **keys)

    assert said in user.error("check", "box", status=3)["message"]


def test_all_that_is_written_on_the_host_is_in_the_workdir(user, box):
    hello(user)

    assert [path.name for path in box.home.iterdir()] == [".gpu-experiment"]
