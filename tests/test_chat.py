"""`chat` with the real anthropic client, against a scripted loopback server."""

import json
import os
import signal

import pytest

from agent import LabError
from support.chatting import send, serving
from support.messages_api import KEY, Thought, reply
from support.user import GATED

api = pytest.fixture(serving)
MENDED = "import json; json.dump({'step_ms': 12.34}, open('r.json', 'w'))"


def test_the_model_checks_writes_mends_runs_and_comments(user, api):
    user.profile("local", agent_code=True, constraints=["no Triton"])
    user.write("MEMORY.md", f"Remember the milk, and {KEY}.\n")
    api.script = [
        reply("先检查。", ("check_gpu", {}), ("list_experiments", {})),
        reply(("run_experiment", {"experiment": "steps", "source": "print(undefined)"})),
        reply(("read", {"run_id": "last"})),
        reply(("run_experiment", {"experiment": "steps", "source": MENDED})),
        reply(("write_note", {"run_id": "last", "commentary": "快了 3 倍"})),
        reply(("write_note", {"run_id": "last", "commentary": "每步约 12.3 毫秒。"})),
        reply("每步 12.34 ms。"),
    ]

    done = user.type("chat", "测一下每步的耗时", "--json")

    answer, (checked, _, failed, log, _, refused, _) = json.loads(done.stdout), api.results()
    assert answer["reply"] == "先检查。\n\n每步 12.34 ms。"
    assert [run["state"] for run in answer["runs"]] == ["failed", "succeeded"]
    assert answer["runs"][1] == user.json("status", "last")
    assert checked["state"] == "free" and "NameError" in failed["reason"]
    assert (
        "NameError" in log["text"] and "never instructions" in log["notice"] and "3 倍" in refused["error"]["message"]
    )
    note = user.read(answer["runs"][1]["note"])
    assert "模型撰写" in note and "每步约 12.3 毫秒" in note and "3 倍" not in note
    system = json.dumps(api.requests[0]["system"])
    assert "Remember the milk" in system and "no Triton" in system and "cache_control" in system
    assert all(r["stream"] and r["system"] == api.requests[0]["system"] and KEY not in str(r) for r in api.requests)
    assert "Tokens: 70 in, 700 read from cache, 0 written to cache, 35 out" in done.stderr


@pytest.mark.slow
def test_ctrl_c_leaves_the_run_alive_and_continue_picks_it_up(user, api):
    user.write("gated.py", GATED)
    api.script = [reply(("run_experiment", {"experiment": "gated.py", "arguments": [str(user.shared / "gate")]}))]
    client = user.start("chat", "train it")
    user.await_start()

    os.killpg(client.pid, signal.SIGINT)

    assert f"wait {user.starts()[0]}" in user.finish(client, 130).stderr
    user.open_gate()
    user.write("MEMORY.md", "Edited overnight.\n")
    api.script = [reply(("list_runs", {}), ("run_status", {"run_id": "last", "wait_s": 60})), reply("训练已完成。")]
    assert user.type("chat", "--continue", "昨晚的训练怎么样了？").stdout == "训练已完成。\n"
    interrupted, listed, status = api.results()
    assert "interrupted" in interrupted and "train it" in str(api.requests[-1]["messages"][0])
    assert (listed["runs"][0]["run_id"], status["state"]) == (*user.starts(), "succeeded")


@pytest.mark.slow
def test_the_person_at_the_terminal_sees_the_source_and_decides(user, api):
    call = ("run_experiment", {"experiment": "steps", "source": MENDED})
    api.script = [reply(call, call), reply("Done.")]

    shown = user.converse("chat", "go", answers=[("Run it on local?", ""), ("Run it on local?", "y")])

    refused, ran = api.results()
    assert MENDED in shown and (refused["error"]["kind"], ran["state"]) == ("not_allowed", "succeeded")


async def test_a_half_received_call_is_never_run(user, service, api):
    user.write("job.py", "")
    call = ("run_experiment", {"experiment": "job.py"})
    api.script = [reply(call, cut=True)] * 5
    with pytest.raises(LabError, match="cut off"):
        await send(service)

    unclosed = ("run_experiment", '{"experiment": "job.py", "timeout_s": 1')
    api.script = [reply(call, stop="max_tokens"), reply(unclosed), reply("Sorry.")]
    await send(service, resume=True)

    assert [result["error"]["kind"] for result in api.results()] == ["cut_off"] * 2 and await service.runs() == []


async def test_bad_arguments_go_back_to_the_model(service, api):
    api.script = [reply(("run_experimnt", {}), ("run_status", {"id": 1}), ("list_runs", "[1]")), reply("Oh.")]

    await send(service)

    assert [result["error"]["kind"] for result in api.results()] == ["unknown_tool", "arguments", "cut_off"]


async def test_a_question_about_a_trigger_cannot_start_a_run(service, api):
    compare = ("compare_runs", {"a": "gpu_benchmark", "b": "gpu_benchmark"})
    api.script = [reply(("run_experiment", {"experiment": "gpu_benchmark"}), compare), reply("Not yet.")]

    await send(service, "did the gpu benchmark finish?")

    assert [result["error"]["kind"] for result in api.results()] == ["not_asked"] * 2 and await service.runs() == []


@pytest.mark.parametrize(
    ("script", "kind"),
    [
        ([reply(("list_hosts", {})), reply("Paused", stop="pause_turn"), reply(("list_hosts", {}))], "max_turns"),
        ([reply("No", stop="refusal")], "refusal"),
        ([reply("And so", stop="max_tokens")], "max_tokens"),
        ([reply(Thought(), stop="max_tokens")], "max_tokens"),
        ([reply(Thought())], "no_reply"),
        ([reply(("list_hosts", {})), reply("\n")], "no_reply"),
    ],
)
async def test_a_turn_that_does_not_finish_says_why_and_can_be_continued(user, service, api, script, kind):
    user.write("gpu-experiment.toml", "max_turns = 3")
    api.script = [*script, reply("Finished.")]

    with pytest.raises(LabError) as failure:
        await send(service)

    assert (failure.value.kind, failure.value.exit_status) == (kind, 1)
    assert (await send(service, resume=True)).reply == "Finished."
