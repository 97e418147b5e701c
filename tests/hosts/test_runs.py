"""A run outlives its client and its link, happens once, and can be stopped."""

import json
import os
import re
import shutil
import signal
from contextlib import closing

import pytest

from support import eventually, on_hosts, processes_with
from support.proxy import Proxy
from support.user import GATED

PARENT = """
    import os, subprocess, sys, time
    sleeper = [sys.executable, "-c", "import time; time.sleep(600)", sys.argv[1]]
    subprocess.Popen(sleeper)
    subprocess.Popen(sleeper, start_new_session=True, env={"LD_LIBRARY_PATH": os.getenv("LD_LIBRARY_PATH", "")})
    if os.fork() == 0:  # A daemon, whose parent is gone.
        subprocess.Popen(sleeper, start_new_session=True)
        os._exit(0)
    os.wait()
    print("step 1")
    open(sys.argv[1] + ".starts", "w").write("yes")
    time.sleep(600)
"""


@on_hosts("local", "box", slow=["container", "cluster"])
def test_a_detached_run_is_picked_up_later(user, host):
    run_id = user.start_gated()
    user.await_start()
    assert user.json("status", run_id[-8:])["state"] == "running"
    follower = user.start("logs", "last", "-f")
    assert follower.stdout.readline() == b"started\n"

    user.open_gate()
    run = user.json("wait", run_id[:20])

    assert (run["state"], run["fetched"], run["remembered"]) == ("succeeded", True, True)
    assert user.finish(follower).stdout == "finished\n"
    assert user.json("logs", run_id)["log"] == "started\nfinished\n"
    assert user.json("wait", run_id) == user.json("cancel", run_id) == user.json("runs")[0] == run


def test_status_finishes_a_run_that_ended_unseen_and_runs_never_connects(user):
    run_id = user.start_gated()
    user.open_gate()
    eventually((user.home / f".gpu-experiment/runs/{run_id}/.run/exit.json").exists)

    assert user.json("runs")[0]["state"] == "running"
    assert user.json("status", run_id)["note"]
    assert run_id in user.read("MEMORY.md")


def test_cancelling_ends_every_child_and_keeps_what_was_printed(user, host):
    run_id = user.start_gated(script=PARENT)
    user.await_start()
    assert len(processes_with(user.shared / "gate")) == 4

    run = user.json("cancel", run_id)

    assert run["state"] == "cancelled"
    assert user.read(f"{run['dir']}/log.txt") == "step 1\n"
    assert processes_with(user.shared / "gate") == []
    user.type("wait", run_id, status=1)


@on_hosts("local", slow=["box", "container", "cluster"])
def test_a_time_limit_and_a_failure_end_alike_on_every_host(user, host):
    user.write("job.py", "import sys, time\nprint('began')\ntime.sleep(float(sys.argv[1]))\nraise KeyError('lr')")

    late = user.json("run", "job.py", "--timeout", "2", "--", "600", status=1)
    failed = user.json("run", "job.py", "--", "0", status=1)

    assert (late["state"], user.read(f"{late['dir']}/log.txt")) == ("timed_out", "began\n")
    assert (failed["state"], failed["exit_code"], failed["reason"]) == ("failed", 1, "KeyError: 'lr'")


@on_hosts("local", slow=["box", "container", "cluster"])
def test_clean_removes_only_what_is_whole_at_home(user, host):
    user.write("job.py", "open('out.bin', 'w').write('data')")
    whole, deleted = (user.json("run", "job.py") for _ in range(2))
    (user.root / deleted["dir"] / "files/out.bin").unlink()
    going = user.start_gated()
    if host == "local":
        (draft := user.home / ".gpu-experiment/runs/.draft-cut").mkdir()
        os.utime(draft, (0, 0))

    cleaned = user.json("clean")

    assert not list(user.home.glob(".gpu-experiment/runs/.draft-*"))
    assert cleaned["removed"] == [whole["id"]]
    assert {deleted["id"], going} <= {run["id"] for run in cleaned["kept"]}
    assert whole["id"] not in str(user.json("clean"))
    user.open_gate()
    assert user.json("wait", going)["state"] == "succeeded"


@pytest.mark.slow
def test_a_time_limit_ends_a_script_that_ignores_sigterm(user):
    user.write("job.py", "import signal, time\nsignal.signal(15, lambda *_: print('saving'))\ntime.sleep(600)")
    user.profile("local", grace_s=1)

    run = user.json("run", "job.py", "--timeout", "2", status=1)

    assert (run["state"], run["advice"][0]["rule"]) == ("timed_out", "time_limit")
    assert user.read(f"{run['dir']}/log.txt") == "saving\n"


@on_hosts(slow=["local", "box", "container"])
def test_runs_queue_in_order_and_the_wait_does_not_count_against_the_limit(user, host):
    first = user.start_gated(gate="first")
    queued = [user.start_gated("--timeout", "2") for _ in range(3)]
    user.open_gate()
    waiting = user.json("status", queued[0])
    assert waiting["state"] == "queued"
    assert "another run" in waiting["reason"]
    assert user.json("check")["state"] == "held"
    assert (user.json("cancel", queued[1])["state"], user.starts()) == ("cancelled", [])

    user.open_gate("first")

    assert [user.json("wait", run_id)["state"] for run_id in (queued[2], queued[0], first)] == ["succeeded"] * 3
    assert user.starts() == [queued[0], queued[2]]
    assert queued[2] in user.read("MEMORY.md")  # It started last, though it was finished first.


@on_hosts("local", "box", slow=["container", "cluster"])
@pytest.mark.parametrize(("sent", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_a_run_survives_its_client(user, host, sent, status):
    user.write("gated.py", GATED)
    client = user.start("run", "gated.py", "--", user.shared / "gate")
    user.await_start()

    os.killpg(client.pid, sent)
    said = user.finish(client, status).stderr
    user.open_gate()
    run = user.json("wait", "last")

    assert sent == signal.SIGKILL or (f"wait {run['id']}" in said and f"cancel {run['id']}" in said)
    assert user.starts() == [run["id"]]
    assert user.read(f"{run['dir']}/log.txt") == "started\nfinished\n"


def die_in(user, function):
    """Make the next command die on entering a function of the service."""
    owner, _, name = function.rpartition(".")
    code = f"""
import os, pkgutil, runpy
owner = pkgutil.resolve_name("agent.{owner}")
owner.{name}  # A renamed function must fail the test.
owner.{name} = lambda *a, **k: os._exit(9)
runpy.run_module("agent", run_name="__main__")
"""
    user.write("gated.py", GATED)
    program, user.program = user.program, [user.program[0], "-c", code]
    user.type("run", "gated.py", "--", user.shared / "gate", status=9)
    user.program = program


@pytest.mark.parametrize(
    "function",
    [
        "runs.launch.start",
        "runs.launch._Upload.send",
        "runs.handle.note_progress",
        "runs.download._Files._place",
        "runs.handle.conclude",
        "notes.notebook.write_block",
        "notes.notebook.memory_blocks",
    ],
)
def test_wait_completes_a_run_whose_client_died_at_any_step(user, function):
    user.open_gate()
    die_in(user, function)

    waiters = [user.start("wait", "last", "--json") for _ in range(2)]

    runs = [json.loads(user.finish(waiter).stdout) for waiter in waiters]
    assert user.starts() == [runs[0]["id"]] == [runs[1]["id"]]
    assert user.read(f"{runs[0]['dir']}/log.txt") == "started\nfinished\n"
    assert not list((user.root / runs[0]["dir"]).glob("*.part"))
    assert "`early` 1" in user.read("MEMORY.md")
    assert "`early`" in user.read(runs[0]["note"])


def test_a_run_cancelled_before_it_was_sent_never_starts(user):
    die_in(user, "runs.launch.start")
    assert user.json("status", "last")["state"] == "queued"

    assert user.json("cancel", "last")["state"] == user.json("wait", "last", status=1)["state"] == "cancelled"
    assert user.starts() == []


def test_a_cut_link_is_reopened_and_no_log_byte_is_lost_or_doubled(user, box):
    user.write(
        "job.py",
        """
        import itertools, os, sys, time
        for line in itertools.count():
            print(line, "x" * 200)
            time.sleep(0.001)
            if os.path.exists(sys.argv[1]):
                break
        """,
    )
    with closing(Proxy(box.port)) as proxy, (user.shared / "stderr").open("wb") as stderr:
        user.profile("box", port=proxy.port)
        client = user.start("run", "job.py", "--host", "box", "--", user.shared / "gate", stderr=stderr)
        (log,) = eventually(lambda: list(user.root.glob("notebook/runs/*/log.txt")))
        for count in (1, 2, 3):
            eventually(lambda count=count: proxy.connections == count)
            size = log.stat().st_size
            eventually(lambda size=size: log.stat().st_size > size + 20_000)
            proxy.cut()
        user.open_gate()
        assert client.wait(60) == 0

    (original,) = box.home.glob(".gpu-experiment/runs/*/.run/log.txt")
    assert log.read_bytes() == original.read_bytes()
    shown = re.findall(r"^(\d+) x{200}$", (user.shared / "stderr").read_text(), re.M)  # A cut may split a line.
    assert len(shown) == len(set(shown)) > 300


def test_a_run_is_running_while_its_host_is_off_and_lost_once_it_has_rebooted(user, box):
    user.profile("box", collect="*_results.json")
    script = "\n    import os; open(os.path.expanduser('~/x_results.json'), 'w').write('2')" + GATED
    run_id = user.start_gated("--host", "box", script=script)
    eventually(lambda: list(box.home.glob(".gpu-experiment/runs/*/source/early.json")))
    eventually(lambda: user.json("logs", run_id)["log"])

    box.stop()
    assert user.json("status", run_id)["state"] == "running"
    assert f"wait {run_id}" in user.error("wait", run_id, status=3)["hint"]

    box.start()
    run = user.json("wait", run_id, status=1)
    assert (run["state"], [finding["key"] for finding in run["findings"]]) == ("lost", ["x_results", "early"])
    assert "started" in user.read(run["note"])
    assert user.starts() == [run_id]


def test_a_run_is_not_declared_lost_or_repeated_on_a_different_box(user, box):
    run_id = user.start_gated("--host", "box")
    box.restart()
    shutil.rmtree(box.home / ".gpu-experiment")

    with closing(Proxy(box.port)) as elsewhere:
        user.profile("box", port=elsewhere.port)
        assert user.error("wait", run_id, status=3)["kind"] == "moved"
    user.profile("box", port=box.port)

    assert user.json("wait", run_id, status=1)["state"] == "lost"
    assert not (box.home / ".gpu-experiment/runs" / run_id).exists()


def test_a_script_whose_supervisor_was_killed_can_still_be_cancelled(user):
    run_id = user.start_gated()
    user.await_start()
    (supervisor,) = processes_with(f"{user.home}/.gpu-experiment/runs/{run_id}/.run/supervisor.py")
    os.kill(supervisor, signal.SIGKILL)

    assert user.json("status", run_id)["state"] == "running"
    assert user.json("cancel", run_id)["state"] == "cancelled"
    assert processes_with(user.shared / "gate") == []


@pytest.mark.slow
def test_a_full_or_read_only_disk_on_the_host_is_named(user, box):
    for name in ("small", "locked"):
        (box.state / name).mkdir()
    box.restart(prepare=f"cd {box.state}; mount -t tmpfs -o size=1m none small; mount -t tmpfs -o ro none locked")
    user.write("job.py", "print('filling'); open('big', 'wb').write(bytes(2**21))")

    user.profile("box", workdir=f"{box.state}/locked/work")
    assert user.error("run", "job.py", "--host", "box", status=3)["kind"] == "read_only"

    user.profile("box", workdir=f"{box.state}/small/work")
    assert user.json("run", "job.py", "--host", "box", status=1)["advice"][0]["rule"] == "disk_full"
    assert user.error("run", "job.py", "--host", "box", status=3)["kind"] == "disk_full"
    assert [run["state"] for run in user.json("runs")] == ["failed"] * 2  # The check refuses the read-only one.


def test_a_full_disk_at_home_is_named_and_loses_nothing(user, box):
    """`box` only proves that mounts can be made here."""
    user.write("job.py", "open('big', 'wb').write(bytes(2**21))")
    (user.root / "notebook").mkdir()
    script = """mount -t tmpfs -o size=1m none notebook
    "$@" run job.py --json > first.json
    mount -o remount,size=8m notebook
    "$@" wait last --json"""
    user.program = ["unshare", "--mount", "sh", "-c", script, "sh", *user.program]

    run = json.loads(user.type().stdout)

    assert json.loads(user.read("first.json"))["error"]["kind"] == "disk_full"
    assert (run["state"], run["remembered"]) == ("succeeded", True)
