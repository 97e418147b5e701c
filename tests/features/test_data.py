"""Data sets stay on a host and change all at once; files come back in mid-run and past the limit."""

import asyncio
import os
from pathlib import Path
from types import SimpleNamespace

import pytest

from agent import LabError
from agent.core.events import Progress
from agent.runs.upload.listing import stamp_of
from support import on_hosts
from support.user import GATED

ELSEWHERE = ["box", "container", "cluster"]


def tree(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def sent(pushed):
    return pushed["sent_files"], pushed["sent_bytes"], pushed["removed_files"]


async def interrupted_push(service):
    class Impatient(Progress):
        def transfer(self, *_):
            push.cancel()

    push = asyncio.ensure_future(service.push_data("set", progress=Impatient()))
    await asyncio.wait([push])
    assert push.cancelled()


async def test_a_push_sends_only_what_the_host_lacks(user, service):
    files = {
        "a.bin": os.urandom(3_000_000),
        "子/b c.txt": b"bb",
        "empty": b"",
        ".zarray": b"{  }",
        os.fsdecode(b"\xd6"): b"x",
    }
    for name, content in files.items():
        user.write(f"set/{name}", content)
    for name in (".git/config", ".env.local", ".aws/credentials"):
        user.write(f"set/{name}", "private")
    (user.root / "set/子/loop").symlink_to("..")
    on_host = user.home / ".gpu-experiment/data/set"

    first = await service.push_data("set")
    assert tree(on_host) == files
    assert sent(first) == (5, 3_000_007, 0)
    assert sent(await service.push_data("set")) == (0, 0, 0)

    os.utime(user.root / "set/empty", (0, 0))
    assert (await service.push_data("set"))["digest"] == first["digest"]

    before = (user.root / "set/子/b c.txt").stat()
    os.utime(user.write("set/子/b c.txt", "BB"), ns=(before.st_atime_ns, before.st_mtime_ns))
    (user.root / "set/a.bin").rename(user.root / "set/moved.bin")
    (on_host / ".zarray").write_text("spoilt by a script")
    assert sent(await service.push_data("set")) == (2, 6, 1)
    files["moved.bin"], files["子/b c.txt"] = files.pop("a.bin"), b"BB"
    assert tree(on_host) == files
    assert len(list(on_host.parent.glob(".store/set/[!.]*"))) == 1

    assert (await service.clean(data="set"))["freed_bytes"] == 3_000_007
    assert not any(on_host.parent.glob("*/set"))


@on_hosts("local", slow=["box"])
async def test_an_interrupted_push_leaves_the_earlier_data_whole_and_the_next_resumes(user, host, service):
    user.write("set/small", "old")
    on_host = Path((await service.push_data("set"))["path"]).parents[3] / "set"
    user.write("set/small", "new")
    user.write("set/big", os.urandom(2**20) * 40)

    await interrupted_push(service)

    assert tree(on_host) == {"small": b"old"}
    assert 0 < (await service.push_data("set"))["sent_bytes"] < 40 * 2**20
    assert tree(on_host) == tree(user.root / "set")


async def test_a_part_that_a_power_cut_has_spoilt_is_sent_again(user, service):
    user.write("set/big", b"x" * 40 * 2**20)
    await interrupted_push(service)

    with next(user.home.glob(".gpu-experiment/data/.store/set/incoming/*")).open("r+b") as part:
        part.write(b"\0")

    assert tree((await service.push_data("set"))["path"]) == tree(user.root / "set")


async def test_a_folder_that_cannot_be_pushed_changes_nothing(user, service):
    user.write("gpu-experiment.toml", "max_data_files = 2")
    for name in ("set/a", "many/1", "many/2", "many/3", "broken/a"):
        user.write(name, "kept")
    (user.root / "broken/link").symlink_to("gone")
    (user.root / "unmounted").mkdir()
    path = (await service.push_data("set"))["path"]

    for folder, said in {
        "unmounted": "no files",
        "many": "max_data_files",
        "broken": "link",
        "no": "no folder",
    }.items():
        with pytest.raises(LabError, match=said):
            await service.push_data(folder, name="set")
    with pytest.raises(LabError, match="cannot name"):
        await service.push_data("set", name="../up")
    assert tree(path) == {"a": b"kept"}


@on_hosts("local", slow=ELSEWHERE)
async def test_a_run_finds_its_data_and_keeps_its_version(user, host, service):
    for name in ("job/inputs/v", "beside/v", "far/away/v"):
        user.write(name, Path(name).parent.name)
    await service.push_data("far/away", name="named")
    places = "'inputs', '../beside', 'a/b', os.getenv('GPU_EXPERIMENT_DATA') + '/named'"
    reads = f"print(*(open(place + '/v').read() for place in ({places})))"
    user.write("job/job.py", f"{GATED}\n    {reads}")
    data = ["job/inputs", "beside", "named:a/b"]

    run = await service.run("job/job.py", data=data, arguments=[str(user.shared / "gate")], detach=True)
    user.write("job/inputs/v", "changed")
    await service.push_data("job/inputs")
    user.open_gate()
    run = await service.wait(run.id)

    assert user.read(f"{run.dir}/log.txt").endswith("inputs beside away away\n")
    assert await service.files(run.id) == ["early.json"]
    assert not run.left_on_host
    assert os.listdir(user.root / run.dir / "source") == ["job.py"]
    assert run.data[0].digest[:12] in user.read(run.note)


@on_hosts("local", slow=ELSEWHERE)
async def test_a_file_fetched_in_mid_run_is_fetched_again_when_it_has_changed(user, host, service):
    gate = user.shared / "gate"
    first = f"mkdir out; touch out/x; echo 1 > early.json; echo up > {gate}.starts"
    run = await service.run(
        command=f"{first}; until [ -e {gate} ]; do sleep 0.05; done; echo 2 > early.json", detach=True
    )
    user.await_start()

    assert (await service.fetch_files(run.id))["files"] == ["early.json", "out/x"]
    fetched = await service.fetch_files(run.id, "out/")
    assert (fetched["state"], fetched["files"]) == ("running", ["out/x"])
    with pytest.raises(LabError, match="Its files: early"):
        await service.fetch_files(run.id, "*.pt")

    user.open_gate()
    assert (await service.wait(run.id)).findings[0].value == 2


@pytest.mark.slow
def test_a_glob_fetches_what_was_over_the_limit(user):
    user.write("gpu-experiment.toml", "max_fetch_mib = 1")
    user.profile("local", collect=[f"{user.shared}/*.bin"])
    run = user.json("run", "--command", f"head -c 2000000 /dev/zero | tee a.pt {user.shared}/c.bin > b.pt")
    assert len(run["left_on_host"]) == 3
    assert "fetch" in run["warnings"][0]["text"]

    assert [os.path.basename(left["path"]) for left in user.json("fetch", "last", "[ac].*")["left_on_host"]] == ["b.pt"]
    (user.root / run["dir"] / "files/a.pt").unlink()
    assert "1 file in" in user.type("fetch", "last", "b.pt").stdout
    assert user.json("fetch", "last", "a.pt")["files"] == ["a.pt"]
    assert (user.root / run["dir"] / "files/c.bin").stat().st_size == 2_000_000
    assert "stayed on the host" not in user.read(run["note"])


async def test_runs_that_are_started_together_share_one_push(user, service):
    for n in range(50):
        user.write(f"set/{n}", os.urandom(100_000))

    runs = await asyncio.gather(*(service.run(command="cat set/* | wc -c", data=["set"]) for _ in range(4)))

    assert {(user.read(f"{run.dir}/log.txt").strip(), run.data[0].path) for run in runs} == {
        ("5000000", runs[0].data[0].path)
    }


@on_hosts("local", slow=ELSEWHERE)
async def test_what_a_script_writes_into_its_data_is_fetched_or_listed(user, host, service):
    user.write("gpu-experiment.toml", f'host = "{host}"\nmax_fetch_mib = 1')
    user.write("set/input.json", '{"input": 1}')
    writes = """echo '{"acc": 2}' > set/r.json; mkdir set/b; head -c 2000000 /dev/zero | tee set/a.pt > set/b/a.pt"""

    run = await service.run(command=writes, data=["set"])

    assert [finding.key for finding in run.findings] == ["acc", "wall_time"]
    assert len(run.unfetched) == 2
    fetched = await service.fetch_files(run.id, "*.pt")
    assert len(fetched["files"]) == 2
    assert not fetched["left_on_host"]
    assert await service.files((await service.run(command="true", data=["set"])).id) == []


async def test_folders_whose_files_share_names_sizes_and_dates_are_not_taken_for_each_other(user, service):
    def written():
        paths = [user.root / f"{fold}/data/x" for fold in "ab"]
        for path in paths:  # New files, since Linux dates one finely once it has been looked at.
            path.unlink()
        for fold, path in zip("ab", paths, strict=True):
            path.write_bytes(fold.encode())
        return len({(status.st_mtime_ns, status.st_ctime_ns) for status in map(os.stat, paths)}) == 1

    for fold in "ab":
        user.write(f"{fold}/data/x", "")
    any(written() for _ in range(100))
    # Some file systems' clocks are too fine to give such a pair.
    twins = [SimpleNamespace(st_size=1, st_mtime_ns=1, st_ctime_ns=1, st_mode=0, st_ino=inode) for inode in (1, 2)]
    assert stamp_of(twins[0]) != stamp_of(twins[1])

    runs = [await service.run(command="cat in/x", data=[f"{fold}/data:in"]) for fold in "ab"]

    assert [user.read(f"{run.dir}/log.txt") for run in runs] == ["a", "b"]


async def test_a_file_fetched_in_mid_run_and_then_deleted_is_kept_but_gives_no_finding(user, service):
    gate = user.shared / "gate"
    first = f"""echo '{{"loss": 2}}' > a.json; echo up > {gate}.starts; until [ -e {gate} ]; do sleep 0.05; done"""
    run = await service.run(command=f"""{first}; rm a.json; echo '{{"loss": 1}}' > b.json""", detach=True)
    user.await_start()
    await service.fetch_files(run.id)
    user.open_gate()

    run = await service.wait(run.id)

    assert [(f.key, f.value) for f in run.findings[:-1]] == [("loss", 1)]
    assert await service.files(run.id) == ["a.json", "b.json"]
