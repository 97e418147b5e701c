"""A run succeeds only if its work did, and ends only when its work has."""

import subprocess

import pytest

from support import need, on_hosts, processes_with

TRAIN = """
    import json, multiprocessing, os, signal, subprocess, sys, time
    def fail():
        if sys.argv[2:] == ["abort"]:
            os.abort()
        raise RuntimeError("CUDA out of memory")
    if __name__ == "__main__":
        json.dump({"loss": 2.871}, open("results.json", "w"))
        how = sys.argv[1]
        if how in ("fork", "spawn"):
            (child := multiprocessing.get_context(how).Process(target=fail)).start()
            child.join()
        elif how == "child":
            subprocess.run([sys.executable, __file__, sys.argv[2]])
        elif how == "pool":
            with multiprocessing.Pool(1) as pool:
                pool.apply_async(fail).wait()
        elif how == "give-up":
            raise SystemExit("no GPU")
        elif how == "carry-on":
            try:
                sys.exit(2)
            except SystemExit:
                pass
        elif how == "slow":
            time.sleep(1.5)
            json.dump({"loss": 0.5}, open("results.json", "w"))
        elif how == "late":
            time.sleep(1)
            os.kill(os.getpid(), signal.SIGKILL)
        else:
            {"raise": fail, "exit": lambda: sys.exit(3), "abort": os.abort, "ok": int}.get(how, sys.exit)()
"""
SERVES = """
    import socket, sys, time
    listener = socket.create_server(("127.0.0.1", 0))
    open("ready", "w")
    time.sleep(600)
"""


@pytest.fixture(autouse=True)
def programs(user):
    user.write("train.py", TRAIN)
    user.write("bench", b"#!/bin/sh\nexit 2\n").chmod(0o755)


@pytest.mark.parametrize(
    ("command", "evidence"),
    [
        ("python train.py raise 2>&1 | tee log", "CUDA out of memory"),
        ("python train.py exit && echo good\necho done", "exited with 3"),
        ("python train.py raise | tee log || exit 1", "RuntimeError"),
        ("sh -c 'python train.py abort; true'", "Aborted"),
        ("python train.py raise & wait", "RuntimeError"),
        ("python train.py child exit", "exited with 3"),
        ("python train.py fork", "exited with 1"),
        ("python train.py spawn", "exited with 1"),
        ("python train.py fork abort", "Aborted"),
        ("python train.py spawn abort", "Aborted"),
        ("python train.py child give-up", "exited with 1"),
        ("(python train.py raise || exit 1) | tee log", "RuntimeError"),
        ("./bench | tee log\necho done", "bench crashed"),
        ("for i in 1; do A=1 ./bench; done; echo done", "exited with 2"),
        pytest.param("python train.py late | tee log", "SIGKILL", marks=pytest.mark.slow),
        pytest.param("nohup python train.py late &", "killed", marks=pytest.mark.slow),
    ],
)
async def test_a_hidden_crash_fails_the_run(user, service, command, evidence):
    run = await service.run(command=command)

    assert (run.state, run.exit_code) == ("failed", 0)
    assert evidence in run.reason
    assert "--allow-crashes" in run.advice[0].action
    assert not (user.root / "MEMORY.md").exists()


@on_hosts("box", slow=("container", "cluster"))
async def test_each_host_sees_a_hidden_crash_unless_it_is_expected(user, service, host):
    first = await service.run(command="python train.py raise | cat")
    second = await service.run(command="python train.py raise | cat", allow_crashes=True)

    assert (first.state, second.state) == ("failed", "succeeded")
    assert "train.py crashed" in second.warnings[0].text
    assert "--allow-crashes" in user.read(second.note)


@pytest.mark.parametrize(
    "command",
    [
        "python train.py raise || python train.py ok\nif ! ./bench; then echo no; fi",
        "python -c 'import not_there'; python -m pip show not-there; grep x /dev/null; yes | head -1; echo",
        "python train.py pool; python train.py carry-on; echo",
        "python train.py exit && GPU=1; ./bench; if [ $? != 0 ]; then timeout -s KILL 0.1 sleep 9; fi; true",
        pytest.param(
            "printf 'import pytest\\n@pytest.mark.xfail\\ndef test(): 1/0' > test_a.py; python -m pytest; echo",
            marks=pytest.mark.slow,
        ),
        "python train.py slow & kill -9 $!; wait $!; timeout 0.1 python train.py slow; true",
    ],
)
async def test_what_a_script_handles_or_stops_is_no_crash(service, command):
    assert (await service.run(command=command)).state == "succeeded"


def test_watching_bash_changes_nothing_that_a_script_can_see(user):
    script = """set -ux; echo a b; echo "$_"; false | true; echo "${PIPESTATUS[*]} $?"; false; echo $?
    [[ ab =~ a(b) ]]; true; echo "${BASH_REMATCH[1]} ${BASH_ENV-}"; IFS=,; f() { return 3; }; f; echo $?; set +x
    set -e; ! true; trap 'echo bye $?' EXIT; exit 0"""

    run = user.json("run", user.write("job.sh", script))

    alone = subprocess.run(
        ["bash", "job.sh"], cwd=user.root, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    assert sorted(user.read(f"{run['dir']}/log.txt").splitlines()) == sorted(alone.stdout.splitlines())


@pytest.mark.parametrize(
    ("command", "state"),
    [
        ("""echo '{"train": {"loss": NaN}, "acc": 0.1}' > results.json""", "invalid"),
        ("""echo '{"losses": [2, Infinity]}' > results.json""", "invalid"),
        ("printf 'step,loss\\n1,2\\n2,nan\\n' > log.csv", "invalid"),
        ("echo 'step 1 loss: 2.1'; echo 'step 2 loss: nan'", "invalid"),
        ("echo 'loss: nan'; echo 'Done. Best val loss: 0.3'", "invalid"),
        ("echo 'loss=nan max_loss=inf'; echo 'loss=2.1 best_loss=inf loss_scale=inf'", "succeeded"),
        ("""echo '{"losses": [NaN, 2], "best_loss": Infinity, "auc": NaN}' > results.json""", "succeeded"),
    ],
)
async def test_a_loss_that_ends_as_nan_is_invalid(user, service, command, state):
    run = await service.run(command=command)

    assert run.state == state
    assert (user.root / "MEMORY.md").exists() == (state == "succeeded")


@pytest.mark.slow
def test_a_log_that_a_full_disk_cut_is_no_success(user, public):
    (disk := public / "disk").mkdir()
    need(subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", disk]).returncode == 0, "root, to mount")
    user.profile("local", workdir=f"{disk}/work")
    try:
        run = user.json("run", "--command", "yes 'loss 0.25' | head -c 3000000", "--metric", r"l=loss (\S+)", status=1)
    finally:
        subprocess.run(["umount", "-l", disk], check=True)

    assert (run["state"], run["advice"][0]["rule"]) == ("failed", "disk_full")
    assert not (user.root / "MEMORY.md").exists()


@on_hosts("local", slow=("box", "container", "cluster"))
async def test_background_work_is_followed_and_its_monitors_are_not(user, service, host):
    monitors = "(while true; do sleep 1; done) &\ntail -f /dev/null &\n"

    run = await service.run(command=f"{monitors}nohup python train.py slow > log 2>&1 &", timeout_s=60)

    assert (run.state, run.findings[0].value) == ("succeeded", 0.5)
    assert run.wall_s > 1.5


@pytest.mark.parametrize(
    "start",
    [
        "nohup python api_server.py",
        pytest.param("nohup python app.py", marks=pytest.mark.slow),
        pytest.param('python -c \'open("ready", "w"); import time; time.sleep(600)\'', marks=pytest.mark.slow),
    ],
)
async def test_a_server_or_a_sidecar_ends_with_its_script(user, service, start):
    user.write("api_server.py", SERVES)
    user.write("app.py", SERVES)
    command = f"{start} {user.shared} &\nuntil [ -e ready ]; do sleep 0.05; done\npython train.py ok"

    run = await service.run(command=command, timeout_s=60)

    assert run.state == "succeeded"
    assert "stopped as a server" in run.warnings[0].text
    assert not processes_with(user.shared)


async def test_a_subshell_that_waits_before_its_work_is_followed(service):
    assert (await service.run(command="(sleep 1; python train.py ok) > log 2>&1 &")).findings[0].value == 2.871


async def test_a_time_limit_covers_background_work(user, service):
    run = await service.run(command=f"nohup python -c 'import time; time.sleep(600)' {user.shared} &", timeout_s=1)

    assert run.state == "timed_out"
    assert not processes_with(user.shared)
