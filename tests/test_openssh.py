"""`client = "openssh"`: one login, second factor and all, serves every command."""

import asyncio
import os
import socket
from contextlib import closing
from pathlib import Path

import pytest

from agent import LabError, Service
from agent.hosts import channel, ssh_config
from support import eventually, need
from support.proxy import Proxy
from support.sshd import OTP_CODE, PASSWORD, USER, free_port, keygen

INTERACTIVE_ONLY = {"PasswordAuthentication": "no", "KbdInteractiveAuthentication": "yes", "UsePAM": "yes"}


@pytest.fixture(autouse=True)
def through_openssh(user, box):
    user.profile("box", client="openssh")
    user.write("gpu-experiment.toml", 'host = "box"')
    user.write("hello.py", "print('hello')")


@pytest.mark.parametrize("typed", [False, True])
@pytest.mark.slow
def test_a_second_factor_is_typed_once(user, box, typed):
    need(list(Path("/usr/lib").glob("*/security/pam_oath.so")), "libpam-oath")
    box.restart(one_time_code=True, **INTERACTIVE_ONLY)
    user.profile("box", password_env=None if typed else "BOX_PASSWORD")
    assert "at a terminal" in user.error("run", "hello.py", status=3)["hint"]

    answers = [("Password", PASSWORD)] * typed + [("One-time", OTP_CODE)]
    shown = user.converse("run", "hello.py", answers=answers)

    assert user.json("run", "hello.py")["state"] == "succeeded"
    assert box.log.count("Accepted") == 1 and PASSWORD not in shown


@pytest.mark.slow
@pytest.mark.parametrize("client", ["openssh", "asyncssh"])
def test_a_question_in_the_servers_own_words_is_shown(user, box, client):
    pam = "printf '%s required pam_stress.so\\n' auth account session > {0}; mount --bind {0} /etc/pam.d/sshd"
    box.restart(prepare=pam.format(box.state / "pam"), **INTERACTIVE_ONLY)
    user.profile("box", client=client, password_env=None)

    user.converse("run", "hello.py", answers=[("STRESS Password:", PASSWORD)])


@pytest.mark.parametrize("second_factor", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_lost_login_is_not_asked_for_again_in_mid_run(user, box, second_factor):
    """A typed password is used again. A code cannot be."""
    if second_factor:
        need(list(Path("/usr/lib").glob("*/security/pam_oath.so")), "libpam-oath")
        box.restart(one_time_code=True, **INTERACTIVE_ONLY)
    user.profile("box", password_env=None)
    user.write("hello.py", "import os, time; os.system('pkill -u $(id -u) sshd'); time.sleep(1)")

    answers = [("Password for", PASSWORD)] + [("One-time", OTP_CODE)] * second_factor
    shown = user.converse("run", "hello.py", answers=answers, status=3 * second_factor)

    assert shown.count("Password for") == 1 and box.log.count("Accepted") == 2 - second_factor
    assert ("gpu-experiment wait" in shown) == second_factor


@pytest.mark.slow
def test_off_and_a_changed_key_have_their_messages(user, box):
    user.json("run", "hello.py")
    keygen(box.state / "host_key")
    box.restart()

    assert user.error("check", status=3)["kind"] == "host_key_changed"
    user.type("host", "trust", "box")
    user.json("run", "hello.py")

    user.profile("box", port=free_port())
    assert user.error("check", status=3)["kind"] == "offline"


@pytest.mark.parametrize("client", ["openssh", "asyncssh"])
async def test_a_refused_password_is_never_sent_again(user, box, service, monkeypatch, client):
    user.profile("box", client=client)
    monkeypatch.setenv("BOX_PASSWORD", "wrong")

    for _ in range(3):
        with pytest.raises(LabError, match="wrong password"):
            await service.run("hello.py")

    assert box.log.count("Failed password") == 1
    os.environ["BOX_PASSWORD"] = PASSWORD
    assert (await service.run("hello.py")).state == "succeeded"


@pytest.mark.slow
async def test_a_second_command_works_while_the_first_holds_the_only_session(user, box, service):
    run = await service.run(command="sleep 600", detach=True)

    async with Service(user.root) as second:
        assert (await second.cancel(run.id)).state == "cancelled"


@pytest.fixture
def own_master(user, box):
    """The user's own ControlMaster, which sends no keep-alives. Gives the proxy that it goes through."""
    (user.home / ".ssh").mkdir()
    key, config = keygen(user.home / ".ssh/id"), user.home / ".ssh/config"
    box.write(".ssh/authorized_keys", Path(f"{key}.pub").read_text())
    config.write_text(f"ControlPath {user.shared}/master\nIdentityFile {key}\nUserKnownHostsFile {user.home}/known\n")
    with closing(Proxy(box.port)) as proxy:
        user.profile("box", port=proxy.port)
        options = ["-F", config, "-MN", "-oStrictHostKeyChecking=accept-new", f"-p{proxy.port}"]
        user.program = ["ssh"]
        user.start(*options, f"{USER}@127.0.0.1")
        eventually((user.shared / "master").exists)
        yield proxy


@pytest.mark.slow
async def test_the_users_own_master_is_left_behind_when_its_link_goes_silent(own_master, service, monkeypatch):
    monkeypatch.setattr(channel, "SILENCE_S", 3)
    run = await service.run("hello.py", detach=True)

    own_master.stall()

    assert (await asyncio.wait_for(service.wait(run.id), 30)).state == "succeeded"


@pytest.mark.slow
async def test_a_master_that_died_before_the_command_is_replaced(own_master, service):
    own_master.stall()

    assert (await service.run("hello.py")).state == "succeeded" and own_master.connections == 2


@pytest.mark.slow
async def test_slow_start_up_files_do_not_cost_the_users_master(user, box, own_master, service):
    box.write(".bashrc", f"sleep {2 * ssh_config.CONNECT_TIMEOUT_S + 1}")

    assert (await service.run("hello.py")).state == "succeeded" and box.log.count("Accepted") == 1


@pytest.mark.slow
@pytest.mark.parametrize("client", ["openssh", "asyncssh"])
async def test_a_server_that_is_crowded_with_logins_is_tried_again(user, box, service, client):
    user.profile("box", client=client)
    box.restart(MaxStartups=1)
    with closing(socket.create_connection(("127.0.0.1", box.port))) as crowd:
        crowd.recv(100)
        running = asyncio.ensure_future(service.run("hello.py"))
        await asyncio.to_thread(eventually, lambda: "past MaxStartups" in box.log)

    assert (await running).state == "succeeded"


@pytest.mark.parametrize("client", ["openssh", "asyncssh"])
async def test_an_unset_variable_is_named_unless_it_may_be_the_password(user, box, service, client):
    for name, shown in [("A16_PASSWORD", True), ("Xk3jfa9Qw", False)]:
        user.profile("box", client=client, password_env=name)
        with pytest.raises(LabError, match="is not set") as refusal:
            await service.run("hello.py")
        assert (name in str(refusal.value)) == shown
