"""With nobody watching: hooks, the stall limit, `wait --all`, and secrets."""

import asyncio
import base64
import json
import os

import pytest

from agent import LabError
from support import eventually, on_hosts, processes_with
from support.sshd import free_port
from support.user import GATED

TOLD = "$GPU_EXPERIMENT_EXPERIMENT $GPU_EXPERIMENT_STATE $GPU_EXPERIMENT_EXIT_CODE $GPU_EXPERIMENT_FETCHED"
SECRET = "planted 'secret' $value"


def told(user, name="told"):
    path = user.shared / name
    return eventually(lambda: path.exists() and path.read_text().endswith("\n") and path.read_text()).splitlines()


@on_hosts("local", slow=["box", "container", "cluster"])
async def test_on_finish_is_told_the_state_and_its_failure_shows_in_check(user, host, service):
    user.profile(host, on_finish=f'echo "{TOLD}" >> {user.shared}/told; echo no route; exit 6')

    run = await service.run(command="exit 3", name="job")

    assert run.state == "failed"
    assert told(user)[0] in (["job failed 3 1", "job failed 3 0"] if host == "cluster" else ["job failed 3 1"])
    if host != "local":
        eventually(lambda: "on_finish exited with 6" in str(user.json("check")["warnings"]))


@pytest.mark.slow
async def test_hooks_run_with_no_client_and_on_idle_waits_for_the_last_run(user, box):
    hooks = {"on_finish": f'echo "{TOLD}" >> {user.shared}/told', "idle_minutes": 0.02, "disk_outlives_stop": True}
    user.profile("box", **hooks, on_idle=f'echo "{TOLD} $GPU_EXPERIMENT_UNFETCHED" >> {user.shared}/idle')
    user.start_gated("--host", "box", "--name", "first", gate="first")
    user.start_gated("--host", "box")
    user.open_gate("first")
    assert told(user) == ["first succeeded 0 0"]
    await asyncio.sleep(2.5)  # Twice the idle time, with a run running.
    assert not (user.shared / "idle").exists()

    user.open_gate()

    assert told(user, "idle") == ["gated succeeded 0 0 2"]
    eventually(lambda: not processes_with(box.home))
    assert len(told(user, "idle")) == 1
    assert len(told(user)) == 2


@pytest.mark.slow
async def test_on_idle_leaves_a_busy_gpu_alone_and_ends_when_it_leaves_the_profile(user, gpus, service):
    user.profile("local", on_idle=f"echo idle >> {user.shared}/told", idle_minutes=0.01)
    gpus.show({}, processes=[(0, 1)])
    await service.run(command="true", allow_busy=True)
    await asyncio.sleep(2)  # Three times the idle time.
    assert not (user.shared / "told").exists()
    gpus.show({})
    assert told(user) == ["idle"]

    user.profile("local", idle_minutes=1)
    await service.run(command="true")
    user.profile("local", on_idle=None, idle_minutes=None)
    await service.run(command="true")
    eventually(lambda: not processes_with(user.home))
    assert told(user) == ["idle"]


@pytest.mark.slow
async def test_a_guarded_on_idle_is_tried_until_every_run_is_downloaded_even_one_from_before_the_hook(user, service):
    await service.run(command="true")
    early = await service.run(command="touch precious", detach=True)
    hook = f"echo $GPU_EXPERIMENT_UNFETCHED >> {user.shared}/tries; [ $GPU_EXPERIMENT_FETCHED = 1 ]"
    user.profile(
        "local", on_idle=f"{hook} && echo off > {user.shared}/told", idle_minutes=0.005, disk_outlives_stop=True
    )
    await service.run(command="true")
    eventually(lambda: told(user, "tries").count("1") > 1)
    assert not (user.shared / "told").exists()

    await service.wait(early.id)

    assert told(user) == ["off"]


@pytest.mark.slow
@pytest.mark.parametrize("later", [None, "new"])
async def test_on_idle_is_as_the_newest_run_has_it_though_an_older_one_ends_last(user, service, later):
    user.profile("local", on_idle=f"echo old >> {user.shared}/told", idle_minutes=0.005, disk_outlives_stop=True)
    user.start_gated()
    user.profile("local", on_idle=later and f"echo new >> {user.shared}/told", idle_minutes=later and 0.005)
    await service.run(command="true", allow_busy=True)

    user.open_gate()

    eventually(lambda: not processes_with(user.home))
    assert told(user) == ["new"] if later else not (user.shared / "told").exists()


@pytest.mark.slow
async def test_a_models_run_does_not_leave_on_idle_without_its_secret(user, service, monkeypatch):
    monkeypatch.setenv("WEBHOOK", SECRET)
    hook = f"echo ${{#WEBHOOK}} >> {user.shared}/told"
    user.profile("local", secret_env=["WEBHOOK"], agent_code=True, on_idle=hook, idle_minutes=0.03)
    await service.run(command="true")

    await service.for_model().run(command="true")

    assert told(user) == [str(len(SECRET))]


@on_hosts("local", slow=["box", "container", "cluster"])
async def test_a_silent_run_is_ended(user, host, service):
    run = await service.run(command="sleep 600", stall_minutes=0.005)

    assert (run.state, run.advice[0].rule) == ("timed_out", "stalled")


@pytest.mark.slow
async def test_a_run_that_prints_continues_past_the_stall_limit(user, service):
    run = await service.run(command="for n in {1..25}; do echo $n; sleep 0.2; done", stall_minutes=0.05)

    assert run.state == "succeeded"


@pytest.mark.slow
async def test_a_silent_run_that_uses_its_gpu_continues_though_one_reading_fails(user, gpus, service):
    gpus.show({"utilization.gpu": 90})
    smi, hiccup = gpus.folder / "nvidia-smi", user.shared / "hiccup"
    real = smi.rename(smi.with_name("real"))
    user.write(smi, f'#!/bin/sh\nrm {hiccup} 2>/dev/null && exit 255\nexec {real} "$@"\n').chmod(0o755)
    command = f"touch {hiccup}; sleep 6; touch {user.shared}/alive; sleep 600"
    run = await service.run(command=command, stall_minutes=0.05, detach=True)
    eventually((user.shared / "alive").exists)

    gpus.show({})

    assert (await service.wait(run.id)).advice[0].rule == "stalled"


async def test_background_work_that_a_time_limit_stops_has_not_crashed(user, service):
    user.write("work.py", "import time; time.sleep(600)")

    run = await service.run(command="nohup python work.py &", timeout_s=3, allow_crashes=True)

    assert run.state == "timed_out"
    (record,) = user.home.glob(".gpu-experiment/runs/*/.run/exit.json")
    assert json.loads(record.read_text())["crashes"] == []


async def test_wait_all_finishes_every_run_and_goes_past_a_host_that_is_off(user, service):
    user.profile("far", kind="local", device="cpu")
    user.write("gated.py", GATED)
    await service.run(command="true", name="done")
    await service.run("gated.py", arguments=[str(user.shared / "gate")], detach=True)
    for name, host in (("false", "local"), ("true", "far")):
        await service.run(host=host, command=name, detach=True)
    user.profile("far", kind="ssh", address="127.0.0.1", port=free_port())
    user.open_gate()

    runs = user.json("wait", "--all", status=3)

    assert [run["state"] for run in runs] == ["succeeded", "failed", "queued"]
    assert "offline" in runs[2]["unreachable"]
    assert "gated" in user.read("MEMORY.md")
    user.profile("far", kind="local", address=None, port=None)
    assert [run.state for run in await service.wait_all()] == ["succeeded"]
    assert await service.wait_all() == []


@on_hosts("box", slow=["local", "container", "cluster"])
async def test_a_secret_reaches_the_run_and_its_hook_and_no_disk(user, host, service, monkeypatch, public):
    monkeypatch.setenv("WEBHOOK", SECRET)
    workdir = {} if host in ("container", "cluster") else {"workdir": f"{user.shared}/work"}
    hook = f'echo "$WEBHOOK"; echo ${{#WEBHOOK}} > {user.shared}/told; false'
    user.profile(host, secret_env=["WEBHOOK"], on_finish=hook, **workdir)
    halves = 'printf %s "${WEBHOOK:0:9}"; sleep 0.1; echo "${WEBHOOK:9}" ${#WEBHOOK}'

    run = await service.run(command=f'{halves}; echo "Error: $WEBHOOK"; exit 1')

    assert user.read(f"{run.dir}/log.txt") == f"*** {len(SECRET)}\nError: ***\n"
    assert told(user) == [str(len(SECRET))]
    assert (await service.exec('echo "$WEBHOOK"'))["stdout"] == "***\n"
    packed = base64.b64encode(json.dumps({"WEBHOOK": SECRET}).encode())
    for path in (*user.root.rglob("*"), *(user.shared / "work").rglob("*")):
        assert not path.is_file() or not any(form in path.read_bytes() for form in (b"planted", packed)), path


async def test_a_secret_that_is_unset_or_typed_in_clear_is_refused(user, service, monkeypatch):
    user.profile("local", secret_env="WEBHOOK")
    with pytest.raises(LabError, match="WEBHOOK is not set"):
        await service.run(command="true")
    monkeypatch.setenv("WEBHOOK", "planted_secret")
    for options in ({"command": "echo planted_secret"}, {"command": "true", "env": {"OTHER": "planted_secret"}}):
        with pytest.raises(LabError, match="would be stored"):
            await service.run(**options)
    assert await service.runs() == []


async def test_a_secret_in_a_result_is_masked(user, service, monkeypatch):
    user.profile("local", secret_env="WEBHOOK")
    monkeypatch.setenv("WEBHOOK", "planted_secret")

    run = await service.run(command="""echo "{\\"$WEBHOOK\\": 1}" > r.json""")

    assert "planted" not in user.read(run.note) + user.read("MEMORY.md")


@pytest.mark.slow
async def test_on_finish_runs_even_when_no_exit_record_can_be_written(user, service):
    user.profile("local", on_finish=f"echo $GPU_EXPERIMENT_STATE > {user.shared}/told")

    await service.run(command="mkdir -p ../.run/exit.json/in-the-way", detach=True)

    assert told(user) == ["succeeded"]


async def test_links_do_not_hide_a_file_that_is_only_on_the_host(user, service):
    user.write("gpu-experiment.toml", "max_fetch_mib = 1")

    run = await service.run(command="for i in $(seq 101); do ln -s x link$i; done; head -c 2000000 /dev/zero > big.pt")

    assert [os.path.basename(left.path) for left in run.unfetched] == ["big.pt"]


async def test_a_secret_in_a_column_name_stays_out_of_the_findings(user, service, monkeypatch):
    monkeypatch.setenv("WEBHOOK", "planted-in-a-header")
    user.profile("local", secret_env=["WEBHOOK"])

    run = await service.run(command='printf "step,$WEBHOOK\\n1,2\\n2,3\\n" > out.csv')

    assert "***" in run.findings[0].key
    assert not [name for name in ("run.json", "curves.json") if "planted" in user.read(f"{run.dir}/{name}")]
