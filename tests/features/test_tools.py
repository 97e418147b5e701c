"""The tools, each alone, and the Python API."""

import asyncio
import json

import pytest

from agent import LabError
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
    assert tool("push_script", experiment="gated.py")["sent_files"] == 3
    assert tool("push_script", experiment="gated.py")["sent_files"] == 0
    run_id = tool("run_experiment", experiment="gated.py", arguments=[str(user.shared / "gate")], wait_s=0)["run_id"]
    assert user.error("tool", "write_note", json.dumps({"run_id": run_id}))["kind"] == "not_ended"
    user.open_gate()
    eventually((user.home / f".gpu-experiment/runs/{run_id}/.run/exit.json").exists)

    fetched = tool("fetch_results", run_id=run_id)
    assert (fetched["state"], fetched["files"], fetched["note"]) == ("succeeded", ["early.json"], None)
    assert "## 主要结果" in user.read(tool("write_note", run_id=run_id, lang="zh")["note"])
    assert not (user.root / "MEMORY.md").exists()
    assert tool("update_memory", run_id=run_id)["remembered"] and run_id in user.read("MEMORY.md")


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
    assert reply["truncated"] == ["findings"] and len(json.dumps(reply, ensure_ascii=False)) < 8000

    text, page = "", {"end": 0, "bytes": 1}
    while page["end"] < page["bytes"]:
        page = await TOOLS["read"].call(Caller(service), {"run_id": "last", "offset": page["end"]})
        text += page["text"]
    assert text == '好"' * 9000 + "\n"
    page = await TOOLS["read"].call(Caller(service), {"run_id": "last", "what": "file", "path": "r.json"})
    assert page["text"].startswith('{"k0')
    with pytest.raises(LabError, match=r"Its files: r\.json"):
        await TOOLS["read"].call(Caller(service), {"run_id": "last", "what": "file", "path": "../run.json"})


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
