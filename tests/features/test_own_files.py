"""A run reads its own inputs and reports its own outputs, and nothing is deleted that has not been downloaded."""

import asyncio
import json
import os
import subprocess
import sys
import time

import pytest

from agent import LabError, Service
from agent.core.events import Progress
from agent.core.store import RunStore
from agent.worker.files.views import COPIED_BYTES
from support import eventually, on_hosts

LARGE = b"1" * (COPIED_BYTES + 1)


def on_host(user, run):
    return user.home / ".gpu-experiment/runs" / run.id


def log(user, run):
    return user.read(f"{run.dir}/log.txt")


def after(user, gate="gate"):
    return f"until [ -e {user.shared}/{gate} ]; do sleep 0.02; done; "


async def test_clean_compares_contents(user, service):
    run = await service.run(command="echo 1 > model.pt")
    stamp = (there := on_host(user, run) / "source/model.pt").stat().st_mtime_ns
    there.write_text("9\n")
    os.utime(there, ns=(stamp, stamp))

    assert "model.pt differs" in (await service.clean())["kept"][0]["reason"]
    there.write_text("1\n")
    assert (await service.clean())["removed"] == [run.id]


async def test_any_name_beside_the_working_folder_is_downloaded(user, service):
    names = ["log.txt", "exit.json", "state.json", "job.json", "a.part", "telemetry/0.jsonl", "kit/x", "cancel"]

    run = await service.run(command=f"cd ..; mkdir telemetry kit; echo 1 | tee {' '.join(names)}; sleep 0.2")

    assert run.state == "succeeded"
    assert sorted(await service.files(run.id)) == sorted(names)
    assert log(user, run) == "1\n"


async def test_links_outlive_clean_even_if_an_earlier_release_did_not_record_them(user, service):
    first = await service.run(command="mkdir c9; echo 9 > c9/w; ln -s $PWD/c9 last; ln -s c9/w latest.pt")
    RunStore(service.workspace).update(first.id, lambda run: run.placement.links.clear())

    assert (await service.clean())["removed"] == [first.id]
    assert log(user, await service.run(command="cat last/w latest.pt", resume=first.id)) == "9\n9\n"


async def test_results_are_downloaded_before_a_crowd_of_small_files(user, service):
    user.write("gpu-experiment.toml", "max_fetch_files = 5")
    crowd = "mkdir out; for i in $(seq 20); do echo 7 | tee $i.txt > result_$i.json; done"

    run = await service.run(command=f"""{crowd}; echo '{{"accuracy": 0.93}}' > out/final.json""", keep=["accuracy"])

    assert run.findings[0].value == 0.93
    assert run.unfetched


@on_hosts("local", slow=("box", "container", "cluster"))
async def test_what_a_run_writes_in_its_data_is_its_own(user, service, host):
    user.write("data/small", "1")
    user.write("data/large", LARGE)
    writes = """echo 2 > data/small; echo 3 > data/new; python -c 'open("data/large", "r+").write("4")'"""
    reads = "ls data; head -qc1 data/* $GPU_EXPERIMENT_DATA/data/small"

    first = await service.run(command=writes, data=["data"])
    (user.root / "data").rename(user.root.parent / "away")
    second = await service.run(command=reads, data=["data"])
    resumed = await service.run(command=reads, data=["data"], resume=first.id)

    assert sorted(await service.files(first.id)) == ["data/large", "data/new", "data/small"]
    assert (log(user, second), log(user, resumed)) == ("large\nsmall\n111", "large\nnew\nsmall\n4322")
    assert await service.files(second.id) == []


async def test_large_data_is_not_copied_and_a_write_through_its_link_stops_the_queued_run(user, service):
    user.write("data/large", LARGE)
    first = await service.run(command=f"{after(user)}echo 9 > data/large", data=["data"], detach=True)
    second = await service.run(command="cat data/large", data=["data"], detach=True)
    assert (on_host(user, second) / "source/data/large").stat().st_nlink == 3
    user.open_gate()

    first, second = await service.wait_all()

    assert (first.state, second.state, log(user, second)) == ("succeeded", "failed", "")
    assert "changed data/large in place" in second.reason
    assert user.read(f"{first.dir}/files/data/large") == "9\n"
    assert log(user, await service.run(command="head -c3 data/large", data=["data"])) == "111"


async def test_an_edit_of_the_data_beats_the_resumed_runs_copy(user, service):
    user.write("data/labels", "1")
    first = await service.run(command="cat data/labels; echo 2 > data/labels; touch state", data=["data"])
    user.write("data/labels", "1")
    second = await service.run(resume=first.id)
    user.write("data/labels", "3")

    assert (log(user, second), log(user, await service.run(resume=second.id))) == ("2\n", "3")


async def test_a_new_file_among_the_data_sets_is_an_output(user, service):
    first = await service.run(command="cd $GPU_EXPERIMENT_DATA; mkdir features; echo 1 > features/x")
    await service.clean()

    assert log(user, await service.run(command="cat $GPU_EXPERIMENT_DATA/features/x", resume=first.id)) == "1\n"


@pytest.mark.slow
async def test_torch_saves_over_its_own_copy(user, service):
    user.write("data/m.pt", LARGE)
    await service.run(user.write("job.py", "import torch; torch.save(1, 'data/m.pt')"), data=["data"], detach=True)
    await service.run(command="head -c3 data/m.pt", data=["data"], detach=True)

    writer, reader = await service.wait_all()

    assert await service.files(writer.id) == ["data/m.pt"]
    assert log(user, reader) == "111"


async def test_a_shell_that_overwrites_another_runs_file_gives_neither_a_finding(user, service):
    user.profile("local", collect=["~/r.json"])
    python = """python -c 'import os; open(os.path.expanduser("~/r.json"), "w").write("[1]")'"""
    await service.run(command=f"{python}; touch {user.shared}/wrote; {after(user)}", detach=True)
    second = await service.run(command=f"{after(user, 'wrote')}sleep 0.3; echo [2] > ~/r.json", allow_busy=True)
    user.open_gate()

    assert [len(run.findings) for run in (*await service.wait_all(), second)] == [1, 1]


async def test_a_push_rescues_what_was_written_into_the_data_set(user, service):
    user.write("corpus/a", "1")
    await service.push_data("corpus")
    await service.run(command="echo hours > $GPU_EXPERIMENT_DATA/corpus/index")
    user.write("corpus/a", "22")

    (rescued,) = (await service.push_data("corpus"))["rescued"]

    assert os.listdir(rescued) == ["index"]


@pytest.mark.slow
async def test_projects_keep_their_own_data_sets_and_share_one_with_a_name_of_its_own(user, service):
    for name in ("data", "corpus"):
        user.write(f"{name}/who", "A")
        await service.push_data(user.root / name)
        (user.root / name).rename(user.root.parent / f"{name}-away")
    user.write("../other/hosts/local.toml", 'device = "cpu"')
    read = {"command": "cat data/who $GPU_EXPERIMENT_DATA/*/who", "data": ["data"]}

    async with Service(user.root.parent / "other") as other:
        with pytest.raises(LabError, match="no data folder"):
            await other.run(**read)
        user.write("../other/mine/who", "B")
        await other.push_data(user.root.parent / "other/mine", name="data")
        theirs = await other.run(**read)
        ours = await service.run(**read)
        await other.clean(data="data")
        listed = [one["name"] for one in (await other.check())["data"]]
        borrowed = await other.run(command="cat data/who", data=listed[1:])

    assert (log(user, ours), user.read(f"../other/{theirs.dir}/log.txt")) == ("AAA", "BAB")
    assert listed == ["corpus", f"data@{service.workspace.project}"]
    assert user.read(f"../other/{borrowed.dir}/log.txt") == "A"


async def test_overlapping_runs_collect_only_their_own_files(user, service):
    user.profile("local", collect=["~/*_results.json"])

    def writes(name, value):
        python = f"""python -c 'import os; open(os.path.expanduser("~/{name}_results.json"), "w").write("[{value}]")'"""
        meet = f"touch {user.shared}/{name}{{0}}; {after(user, 'a{0}')}{after(user, 'b{0}')}"
        return f"{meet.format(1)}{python}; echo [3] > ~/sh_results.json; {meet.format(2)}"

    await service.run(command=writes("a", 1), detach=True)
    await service.run(command=writes("b", 2), detach=True, allow_busy=True)
    runs = await service.wait_all()

    assert [[finding.value for finding in run.findings[:-1]] for run in runs] == [[1], [2]]
    assert all("overlapped" in str(run.warnings) for run in runs)


async def test_wait_all_does_not_start_a_run_that_the_user_interrupted(user, service):
    class Interrupts(Progress):
        def step(self, name, text):
            asyncio.current_task().cancel()

    for _ in range(2):
        with pytest.raises(asyncio.CancelledError):
            await asyncio.create_task(service.run(command="echo ran", progress=Interrupts()))
    named = await service.wait("last")

    assert [(run.state, run.started_at) for run in await service.wait_all()] == [("cancelled", None)]
    assert named.state == "succeeded"


async def test_giving_up_on_a_run_can_be_undone_when_its_host_is_back(user, service):
    run = await service.run(command=f"""{after(user)}echo '{{"acc": 0.9}}' > results.json""", detach=True)
    eventually((on_host(user, run) / ".run/before.json").exists)
    await service.status(run.id)
    user.profile("local", setup="false")
    assert (await service.forget(run.id)).state == "cancelled"
    assert (await service.forget(run.id, undo=True)).unreachable
    user.open_gate()
    user.profile("local", setup=None)

    run = await service.wait(run.id)

    assert run.state == "succeeded"
    assert "0.9" in user.read("MEMORY.md")
    assert (await service.audit())["ok"]


@pytest.mark.slow
@pytest.mark.parametrize("keeps_disk", [False, True])
def test_on_idle_waits_for_the_users_own_job_and_for_the_fetch(user, keeps_disk):
    fired = user.shared / "fired"
    user.profile("local", on_idle=f"touch {fired}", idle_minutes=0.02, disk_outlives_stop=keeps_disk)
    job = subprocess.Popen([sys.executable, "-c", "while True: pass"], env=user.env)
    user.started.append(job)

    said = user.type("run", "--command", "touch model.pt", "--detach").stderr
    time.sleep(4)
    assert not fired.exists()
    assert ("even if the results" if keeps_disk else "stays on until") in said
    job.kill()
    if not keeps_disk:
        time.sleep(4)
        assert not fired.exists()
        user.type("wait", "--all")
    eventually(fired.exists)


@pytest.mark.slow
def test_a_run_that_the_last_release_put_in_place_but_did_not_start_is_started(user, released):
    fails_once = f'case "$*" in *supervisor.py*) mkdir {user.shared}/failed && exit 1;; esac'
    python = user.write(user.shared / "python", f'#!/bin/bash\n{fails_once}\nexec -a $0 {sys.executable} "$@"\n')
    python.chmod(0o755)
    user.profile("local", python=str(python))
    user.type("run", "--command", "echo ran", "--detach", status=3, **released)
    (folder,) = user.home.glob(".gpu-experiment/runs/2*")
    stored = user.root / "notebook/runs" / folder.name / "run.json"
    # As if the link had been lost before the client heard of the failure.
    stored.write_text(
        json.dumps(json.loads(stored.read_text()) | {"state": "queued", "ended_at": None, "finished": False})
    )

    run = user.json("wait", folder.name)

    assert (run["state"], user.read(f"{run['dir']}/log.txt")) == ("succeeded", "ran\n")


@pytest.mark.slow
def test_a_run_and_a_data_set_of_the_last_release_are_resumed(user, released):
    user.write("data/a", "1")
    command = f"echo old; {after(user)}cat data/a > ../ck; ln -s ../ck latest.pt; echo 2 > data/ck"
    run = user.json("run", "--command", command, "--data", "data", "--detach", **released)
    assert (user.home / ".gpu-experiment/runs" / run["id"] / "spec.json").exists()
    user.open_gate()

    assert user.json("wait", run["id"])["state"] == "succeeded"
    assert user.read(f"{run['dir']}/log.txt") == "old\n"
    assert user.json("push", "local", "data")["sent_files"] == 0
    carried = user.json("run", "--command", "cat data/ck", "--data", "data", "--resume", run["id"])
    assert user.read(f"{carried['dir']}/log.txt") == "2\n"
    for _ in ("from the host", "from the downloaded files"):
        resumed = user.json("run", "--command", "cat latest.pt data/a", "--data", "data", "--resume", run["id"])
        assert user.read(f"{resumed['dir']}/log.txt") == "11"
        assert user.json("clean")["kept"] == []
    assert user.json("audit")["ok"]
