"""A run that is stopped has time to save, and another starts from its files."""

import pytest

from agent import LabError
from agent.core.events import Progress
from agent.results.curves import load_curves
from support import on_hosts

# Its helper stands for a DataLoader's worker, whose death would bring the script down as it saves.
SAVES = """
    import os, signal, sys, time
    if os.fork() == 0:
        time.sleep(600)
    signal.signal(signal.SIGCHLD, lambda *_: os._exit(9))

    def save(*_):
        time.sleep(float(sys.argv[2]))
        open("saved", "a").write("once")
        sys.exit(0)

    signal.signal(signal.SIGTERM, save)
    open(sys.argv[1] + ".starts", "w").write("yes")
    time.sleep(600)
"""
COUNTS = """
    import os, sys
    n = int(open("../out/n").read()) if os.path.exists("../out/n") else 0
    if not n:
        os.mkdir("../out")
        open("first.json", "w").write('{"stale": 1}')
    open("../out/n", "w").write(str(n + 1))
    print("n", n + 1, os.path.exists("first.json"), os.environ["A"], *sys.argv[1:])
"""


@on_hosts("local", slow=["box", "container", "cluster"])
async def test_a_cancelled_run_has_time_to_save(user, host, service):
    user.write("job.py", SAVES)
    seconds = 7 if host == "cluster" else 0.3  # Longer than the cluster's KillWait.
    run = await service.run(command=f"python3 job.py {user.shared}/gate {seconds}; true", detach=True)
    user.await_start()

    run = await service.cancel(run.id)

    assert run.state == "cancelled" and user.read(f"{run.dir}/files/saved") == "once"


@on_hosts("local", slow=["box", "container", "cluster"])
async def test_a_resumed_run_takes_the_files_and_options_from_the_host_or_from_home(user, host, service):
    user.write("job/job.py", COUNTS)
    options = {"env": {"A": "a"}, "arguments": ["x"], "name": "count", "timeout_s": 99}
    runs = [await service.run("job/job.py", **options), await service.run(resume="last")]
    runs.append(await service.run("job/job.py", resume="last", arguments=["y"]))
    assert len((await service.clean())["removed"]) >= 3
    runs.append(await service.run(resume="last", env={"A": "b"}))

    logs = [user.read(f"{run.dir}/log.txt") for run in runs]
    assert logs == ["n 1 True a x\n", "n 2 True a x\n", "n 3 True a y\n", "n 4 True b y\n"]
    assert user.read(f"{runs[0].dir}/files/out/n") == "1" and len({run.note for run in runs}) == 1
    assert runs[1].timeout_s is None
    assert [[finding.key for finding in run.findings] for run in runs[1:]] == [["wall_time"]] * 3


async def test_a_run_that_cannot_be_resumed_is_named_before_anything_starts(user, service):
    async def refusal(run):
        with pytest.raises(LabError) as error:
            await service.run(resume=run.id)
        assert error.value.kind == "not_resumable"
        return f"{error.value.message} {error.value.hint}"

    user.write("gpu-experiment.toml", "max_fetch_mib = 1")
    user.profile("other", kind="local", device="cpu", workdir="~/other")
    empty, big = await service.run(command="true"), await service.run(command="head -c 2000000 /dev/zero > big")
    going, queued = [await service.run(command="sleep 600", resume=big.id, detach=True) for _ in range(2)]
    await service.cancel(queued.id)

    assert "no files" in await refusal(empty) and "still running" in await refusal(going)
    assert f"never started. Run it again with --resume {big.id}" in await refusal(queued)
    with pytest.raises(LabError, match="never fetched"):
        await service.run(host="other", resume=big.id)
    assert len(await service.runs()) == 4


@pytest.mark.slow
async def test_a_dataloaders_workers_do_not_bring_down_the_save(user, service):
    loader = "batches = iter(__import__('torch').utils.data.DataLoader(range(99), num_workers=1)); next(batches)"
    user.write("job.py", SAVES[: SAVES.index("if os.fork")] + loader + SAVES[SAVES.index("\n\n    def save") :])
    run = await service.run("job.py", arguments=[str(user.shared / "gate"), "1"], detach=True)
    user.await_start()

    assert user.read(f"{(await service.cancel(run.id)).dir}/files/saved") == "once"


@pytest.mark.parametrize("command", ["{} 2>&1 | grep -v noise | tee out", "exec > >(tee out); {}"])
async def test_a_pipe_stays_open_for_a_script_that_prints_as_it_saves(user, service, command):
    user.write("job.py", SAVES.replace('open("saved"', 'print("saving"); open("saved"'))
    run = await service.run(command=command.format(f"python3 job.py {user.shared}/gate 0.3"), detach=True)
    user.await_start()

    assert user.read(f"{(await service.cancel(run.id)).dir}/files/saved") == "once"


async def test_a_resume_of_a_resume_does_not_start_without_the_first_runs_checkpoint(user, service):
    user.write("gpu-experiment.toml", "max_fetch_mib = 1")
    user.profile("other", kind="local", device="cpu", workdir="~/other")
    first = await service.run(command="head -c 2000000 /dev/zero > best.pt; ln -s best.pt latest.pt")
    second = await service.run(command="touch log", resume=first.id)

    with pytest.raises(LabError, match=r"best\.pt was never fetched") as error:
        await service.run(host="other", resume=second.id)
    assert f"fetch {first.id}" in error.value.hint

    third = await service.run(command="echo small > best.pt", resume=second.id)
    run = await service.run(command="cat latest.pt", host="other", resume=third.id)
    assert user.read(f"{run.dir}/log.txt") == "small\n"


async def test_a_resume_from_another_folder_keeps_its_own_data(user, service, monkeypatch):
    user.write("job.sh", "cat data/v in/v; touch out")
    user.write("data/v", "mine")
    user.write("more/v", "mine")
    await service.run("job.sh", data=["data", "more:in"])
    for name in ("data", "more"):
        user.write(f"other/{name}/v", "theirs")
    monkeypatch.chdir(user.root / "other")

    assert user.read(f"{(await service.run(resume='last')).dir}/log.txt") == "minemine"


async def test_a_curve_goes_on_past_a_resume_that_crashed_at_once(user, service):
    for source, options in (("touch out; echo loss 3", {"metrics": {"loss": "loss (.*)"}}), ("false", {})):
        user.write("job.sh", source)
        await service.run("job.sh", **options or {"resume": "last"})
    user.write("job.sh", "echo loss 2")

    run = await service.run(resume="last")

    assert load_curves(user.root / run.dir)[0].points == [(1, 3), (2, 2)]


async def test_a_resume_from_home_lacks_what_was_deleted_and_keeps_the_users_edit(user, service):
    user.write("cfg", "1")
    first = await service.run(command="mkdir ck; touch ck/1 ck/2; echo >> cfg")
    user.write("cfg", "2")
    notices, progress = [], Progress()
    progress.notice = notices.append
    second = await service.run(command="rm ck/1; touch ck/3", resume=first.id, progress=progress)
    await service.clean()

    third = await service.run(command="echo ck/* $(cat cfg)", resume=second.id)

    assert user.read(f"{third.dir}/log.txt") == "ck/2 ck/3 2\n" and "your edited cfg" in notices[0]


@on_hosts("box")
async def test_clean_removes_a_run_with_a_link_and_a_read_only_folder(user, host, service):
    run = await service.run(command="mkdir m; touch m/f; chmod 555 m; ln -s m/f latest")

    assert (await service.clean())["removed"] == [run.id]
