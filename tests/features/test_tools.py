"""The tools, each alone, and the Python API."""

import asyncio
import json
import re

import pytest

from agent import LabError
from agent.interfaces.mcp import MAX_CHARS
from agent.interfaces.tools import TOOLS, Caller
from support import eventually
from support.user import GATED


def test_the_six_steps_one_at_a_time_from_a_shell(user):
    def tool(name, **arguments):
        reply = json.loads(user.type("tool", name, json.dumps(arguments)).stdout)
        assert reply["next"]
        return reply

    user.write("gated.py", GATED)
    assert tool("check_gpu")["state"] == "free"
    assert tool("push_script", experiment="gated.py")["sent_files"] == 4
    assert tool("push_script", experiment="gated.py")["sent_files"] == 0
    run_id = tool("run_experiment", experiment="gated.py", arguments=[str(user.shared / "gate")], wait_s=0)["run_id"]
    assert user.error("tool", "write_note", json.dumps({"run_id": run_id}))["kind"] == "not_ended"
    user.open_gate()
    eventually((user.home / f".gpu-experiment/runs/{run_id}/.run/exit.json").exists)

    fetched = tool("fetch_results", run_id=run_id)
    assert (fetched["state"], fetched["files"], fetched["note"]) == ("succeeded", ["early.json"], None)
    assert "## 主要结果" in user.read(tool("write_note", run_id=run_id, lang="zh")["note"])
    assert not (user.root / "MEMORY.md").exists()
    assert tool("update_memory", run_id=run_id)["remembered"]
    assert run_id in user.read("MEMORY.md")


async def test_the_helpers_list_follow_and_cancel(user, service):
    user.write("gated.py", GATED)
    arguments = {"experiment": "gated.py", "arguments": [str(user.shared / "gate")], "wait_s": 0.2}
    run_id = (await TOOLS["run_experiment"].call(Caller(service), arguments))["run_id"]

    assert (await TOOLS["run_status"].call(Caller(service), {"run_id": "last", "wait_s": 0.1}))["state"] == "running"
    assert (await TOOLS["cancel_run"].call(Caller(service), {"run_id": run_id}))["state"] == "cancelled"
    assert [run["run_id"] for run in (await TOOLS["list_runs"].call(Caller(service), {}))["runs"]] == [run_id]
    assert [host["name"] for host in (await TOOLS["list_hosts"].call(Caller(service), {}))["hosts"]] == ["local"]
    (entry,) = (await TOOLS["list_experiments"].call(Caller(service), {"name": "gpu_benchmark"}))["experiments"]
    assert "sizes" in entry["parameters"]


async def test_replies_stay_short_and_read_pages_through_everything(user, service):
    source = "import json\nprint('好\"' * 9000)\njson.dump({f'k{n}' * 9: n for n in range(400)}, open('r.json', 'w'))"
    user.write("job.py", source)

    reply = await TOOLS["run_experiment"].call(Caller(service), {"experiment": "job.py"})
    assert reply["truncated"] == ["findings"]
    assert len(json.dumps(reply, ensure_ascii=False)) < 8000

    assert "offset=0" in (await TOOLS["read"].call(Caller(service), {"run_id": "last"}))["next"]
    text, page = "", {"end": 0, "bytes": 1}
    while page["end"] < page["bytes"]:
        page = await TOOLS["read"].call(Caller(service), {"run_id": "last", "offset": page["end"]})
        text += page["text"]
    assert text == '好"' * 9000 + "\n"
    page = await TOOLS["read"].call(Caller(service), {"run_id": "last", "what": "file", "path": "r.json"})
    assert page["text"].startswith('{"k0')
    with pytest.raises(LabError, match=r"Its files: r\.json"):
        await TOOLS["read"].call(Caller(service), {"run_id": "last", "what": "file", "path": "../run.json"})


async def follow(service, name, listed, **arguments):
    """All of a list, got only by doing what each reply's `next` says."""
    entries, pages = [], 0
    while True:
        reply = await TOOLS[name].call(Caller(service, max_chars=MAX_CHARS), arguments)
        assert len(json.dumps(reply, ensure_ascii=False, separators=(",", ":"))) <= MAX_CHARS
        entries, pages = entries + reply[listed], pages + 1
        if not (more := re.search(r"offset=(\d+)", reply["next"])):
            assert pages > 1
            return entries
        assert int(more[1]) == len(entries) > arguments.get("offset", 0)
        arguments["offset"] = int(more[1])


async def test_each_cut_list_gives_the_offset_of_the_rest(user, service):
    user.write("job.py", "open('r.json', 'w').write('5')")
    for name in ("a", "b"):
        await service.run("job.py", name=name)
    user.profile("wordy", constraints=["x" * 2000] * 3)  # Too long for a reply even alone.
    user.profile("zzz", device="cpu")

    assert len(await follow(service, "list_experiments", "experiments")) == len(await service.experiments())
    assert [host["name"] for host in await follow(service, "list_hosts", "hosts")] == ["local", "wordy", "zzz"]
    assert len(await follow(service, "list_runs", "runs", limit=1)) == 2
    hits = await follow(service, "search_notebook", "hits", text="job", limit=1)
    assert len(hits) == (await service.search("job"))["total"]


@pytest.mark.slow
async def test_each_cut_field_can_be_had_as_a_part(user, service):
    source = "import json\njson.dump({f'key{n}': n + 1 for n in range(60)}, open('r.json', 'w'))\n"
    user.write("job.py", source + "for n in range(60): open(f'{n:060}.txt', 'w')")
    runs = [await service.run("job.py", name=name) for name in ("a", "b")]
    user.profile("local", constraints=[f"Rule {n}: {'x' * 200}" for n in range(20)])
    user.write("smi.csv", "index, name, pstate\n" + "".join(f"{n}, {'N' * 300}, P0\n" for n in range(12)))

    for name, arguments, part, total in [
        ("run_status", {"run_id": "last"}, "findings", len(runs[1].findings)),
        ("fetch_results", {"run_id": "last"}, "files", 61),
        ("check_gpu", {}, "constraints", 20),
        ("analyze", {"path": "smi.csv"}, "facts.names", 12),
        ("compare_runs", {"a": runs[0].id, "b": runs[1].id}, "findings", len(runs[1].findings)),
    ]:
        reply = await TOOLS[name].call(Caller(service, max_chars=MAX_CHARS), arguments)
        assert part in reply["truncated"]
        told = re.search(r"call (\w+) (again )?with its name as `part`", reply["next"])[1]
        assert len(await follow(service, told, "items", part=part, **arguments)) == total
    with pytest.raises(LabError, match='part="files"'):
        await TOOLS["read"].call(Caller(service), {"run_id": "last", "what": "file", "path": "none"})
    with pytest.raises(LabError, match=r"no part 'finding'.*findings"):
        await TOOLS["run_status"].call(Caller(service), {"run_id": "last", "part": "finding"})


@pytest.mark.parametrize(
    ("words", "said"),
    [(["check_gpus"], "'check_gpu'"), (["run_status", "{"], "not JSON"), (["run_status", '{"runid": ""}'], "'run_id'")],
)
def test_a_wrong_tool_call_says_what_is_right(user, words, said):
    assert said in json.dumps(user.error("tool", *words))


async def test_one_service_runs_many_at_once_and_sees_edited_profiles(user, service):
    user.write("job.py", "import os; print(os.environ.get('WORD'))")
    runs = await asyncio.gather(*(service.run("job.py") for _ in range(3)))
    user.profile("local", env={"WORD": "new"})
    runs.append(await service.run(user.root / "job.py", host="local"))

    assert [user.read(f"{run.dir}/log.txt") for run in runs] == ["None\n"] * 3 + ["new\n"]
