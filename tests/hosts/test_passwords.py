"""A planted password is in no file, process list, log, error or request to a model, here or on the host."""

import json
import os
import signal
from contextlib import suppress
from pathlib import Path

import pytest

from agent import LabError
from agent.core.profile import parse_profile
from agent.core.secrets import learnt
from agent.hosts.transports.ssh.answers import stored_password
from support import processes_with
from support.messages_api import MessagesApi, reply
from support.sshd import PASSWORD
from support.user import GATED

# PASSWORD begins with this, which no quoting or escaping changes.
MARK = "s3cret"
PRINTS_ITS_ENVIRONMENT = "\n    import os; print(*os.environ.items(), sep=chr(10))" + GATED


def leaks(user, public):
    """The files that hold it, and the user's processes that show it to `ps e`."""
    paths = [path for root in (user.root, user.home, public) for path in root.rglob("*") if path.is_file()]
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            shown = (process / "environ").read_bytes()
            ours = any(os.fsencode(folder) in shown for folder in (user.home, public))
            paths += [process / "environ", process / "cmdline"] * ours
    found = []
    for path in paths:
        with suppress(OSError):
            found += [path] * (MARK.encode() in path.read_bytes())
    return found


@pytest.mark.slow
@pytest.mark.parametrize("client", ["asyncssh", "openssh"])
@pytest.mark.parametrize("source", [{}, {"password_env": None, "password_command": "printenv BOX_PASSWORD"}], ids=len)
def test_a_planted_password_appears_nowhere(user, box, public, client, source):
    box.restart(AcceptEnv="*", MaxSessions=10)
    (user.home / ".ssh").mkdir()
    (user.home / ".ssh/config").write_text("SendEnv BOX_* GPU_EXPERIMENT_*\n")
    user.profile("box", client=client, **source)
    user.env["BOX_COPY"] = PASSWORD
    try:
        refused = user.type("check", "box", "--json", status=3, env=user.env | {"BOX_PASSWORD": f"{MARK}-is-wrong"})
        assert json.loads(refused.stdout)["error"]["kind"] == "password"
        for host in ("box", "local"):
            user.start_gated("--host", host, gate=host, script=PRINTS_ITS_ENVIRONMENT)
            user.await_start(host)

        assert leaks(user, public) == []

        for host in ("box", "local"):
            user.open_gate(host)
        with MessagesApi() as api:
            user.env |= api.env
            api.script = [reply(("check_gpu", {"host": "box"})), reply(("read", {"run_id": "last"})), reply("Done.")]
            said = [refused, user.type("wait", "--all"), user.type("chat", f"my password is {PASSWORD}, is it set?")]
            api.shutdown()
        assert "GPU_EXPERIMENT_RUN" in str(api.results())
        assert MARK not in str(api.requests)
        assert [done for done in said if MARK in done.stdout + done.stderr] == [] == leaks(user, public)
    finally:
        for master in processes_with(f"{user.home}/.ssh/config"):
            os.kill(master, signal.SIGTERM)


@pytest.mark.slow
async def test_a_password_from_a_command_is_masked_and_never_stored_as_an_option(user, box, service):
    box.write("motd", f"Your password: {PASSWORD}\n{json.dumps(PASSWORD)} {PASSWORD!r}")
    user.profile("box", password_env=None, password_command=f"cat {user.write('../kept', PASSWORD + chr(10))}")
    try:
        run = await service.run(host="box", command="cat ~/motd")
        assert "Your password: " in user.read(run.note)
        assert MARK not in user.read(run.note) + user.read(f"{run.dir}/log.txt")
        with pytest.raises(LabError, match="hold a host's password"):
            await service.run(host="box", command="true", why=PASSWORD)
    finally:
        learnt.clear()


async def test_a_password_that_a_host_prints_in_pieces_is_starred_in_the_log(user, service):
    user.profile("far", address="far", password_env="BOX_PASSWORD")
    kept = user.write("../kept", PASSWORD)

    run = await service.run(command=f"cat {kept}; echo; head -c 9 {kept}; sleep 0.3; tail -c +10 {kept}; echo .")

    assert user.read(f"{run.dir}/log.txt") == "{0}\n{0}.\n".format("*" * len(PASSWORD))


def test_a_password_typed_after_the_ssh_line_is_not_repeated(user):
    assert MARK not in str(user.error("host", "add", "far", "ssh root@far", PASSWORD))


async def test_a_secret_in_a_files_name_is_masked_though_the_run_is_finished_without_it(user, service, monkeypatch):
    user.profile("local", secret_env="WEBHOOK")
    monkeypatch.setenv("WEBHOOK", "planted-in-a-name")
    command = 'mkdir $WEBHOOK; echo 1 > $WEBHOOK/a; echo 2 > $WEBHOOK.json; echo 3 > "***.json"'
    run = await service.run(command=command, detach=True)
    monkeypatch.delenv("WEBHOOK")

    run = await service.wait(run.id)

    assert await service.files(run.id) == ["****.json", "***.json", "***/a"]
    assert "planted" not in user.read(run.note) + user.read("MEMORY.md") + user.read(f"{run.dir}/run.json")


TYPED = " 密码 a'b\"c\\d $e\x0c "


@pytest.mark.parametrize(
    "saved", [TYPED.encode(), f"\ufeff{TYPED}\r\nlogin: root\r\n".encode(), f"{TYPED}\r\n".encode("utf-16")]
)
async def test_a_password_is_taken_as_it_was_typed_however_it_was_saved(user, monkeypatch, saved):
    monkeypatch.setenv("FROM_A_WINDOWS_FILE", f"{TYPED}\r")

    for source in ({"password_env": "FROM_A_WINDOWS_FILE"}, {"password_command": f"cat {user.write('kept', saved)}"}):
        assert await stored_password(parse_profile("far", {"address": "a", **source})) == TYPED
    learnt.clear()
