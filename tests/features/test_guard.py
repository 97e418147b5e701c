"""The model is not trusted, and may cite only its run's figures."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent import LabError
from agent.core.run import Finding
from agent.interfaces.tools import TOOLS, Caller
from agent.notes.commentary import quantities_in, require_grounded
from support.user import GATED


@pytest.fixture
def model(service):
    """Calls a tool as a model does; gives the reply, or the error's kind."""

    async def call(name, ask=None, **arguments):
        reply, failed = await TOOLS.answer(Caller(service.for_model(ask)), name, arguments)
        return reply["error"]["kind"] if failed else reply

    return call


async def test_only_the_workspaces_public_files_can_be_read_or_pushed(user, model):
    outside = user.shared / "outside.py"
    outside.write_text("")
    for name in (".env", "data/notes.txt", "linked/job.py"):
        user.write(name, "text")
    links = {"link.py": outside, "experiments/named.py": outside, "env.txt": ".env", "linked/module.py": outside}
    for name, target in links.items():
        (user.root / name).parent.mkdir(exist_ok=True)
        (user.root / name).symlink_to(target)

    for path in (str(outside), "../home/x", "~/x", "link.py", "named", ".env", "env.txt", "data/../hosts/local.toml"):
        assert await model("read", path=path) == "not_allowed", path
    for experiment in (str(outside), "link.py", "named", "linked/job.py", "../missing.py"):
        for tool in ("push_script", "run_experiment"):
            assert await model(tool, experiment=experiment) == "not_allowed", experiment
    user.profile("far", address="127.0.0.1", password_command="cat 'my pw.txt'")
    for path, text in {"my pw.txt": "word", "data/box": "-----BEGIN OPENSSH PRIVATE KEY-----"}.items():
        assert await model("read", path=str(user.write(path, text))) == "not_allowed"
    assert (await model("read", path="data/notes.txt"))["text"] == "text"
    assert "@experiment" in (await model("read", path="gpu_benchmark"))["text"]


async def test_source_that_it_wrote_runs_only_where_that_is_allowed(user, model):
    user.profile("sandbox", kind="local", device="cpu", agent_code=True)
    user.write("importer.py", "import experiments.agent.mine")
    ran = await model("run_experiment", experiment="mine", source="print(1)", host="sandbox")
    assert ran["state"] == "succeeded"
    user.write("copy/mine.py", user.read("experiments/agent/mine.py"))

    for experiment in ("mine", "experiments/agent/mine.py", f"{ran['dir']}/source/mine.py", "copy/mine.py"):
        assert await model("run_experiment", experiment=experiment) == "not_allowed", experiment
    assert "ModuleNotFoundError" in (await model("run_experiment", experiment="importer.py"))["reason"]


@pytest.mark.parametrize("name", ["gpu_benchmark", "train", "adopted", "../../hosts/local", "hosts/local.toml", "a/b"])
async def test_its_source_replaces_nothing_of_the_users(user, model, name):
    for path in ("train.py", "experiments/agent/adopted.py"):
        user.write(path, "mine")

    assert await model("push_script", experiment=name, source="print(1)") == "draft"
    assert user.read("experiments/agent/adopted.py") == "mine"


async def test_it_never_sees_a_secret(user, model, monkeypatch):
    monkeypatch.setenv("MY_API_KEY", "planted-in-the-shell")
    user.profile("local", agent_code=True, env={"HF_TOKEN": "planted-in-a-profile"})
    source = "import os; raise ValueError(os.getenv('HF_TOKEN'), os.getenv('MY_API_KEY'))"
    user.write("job.py", source)

    replies = [await model("run_experiment", experiment="job.py"), await model("list_hosts")]
    log = user.read(f"{replies[0]['dir']}/log.txt")
    for offset in (None, 0, log.rindex("***")):
        replies.append(await model("read", run_id="last", offset=offset))

    assert "('***', '***')" in log
    assert "-in-" not in json.dumps(replies)
    assert "(None, None)" in (await model("run_experiment", experiment="own", source=source))["reason"]


async def test_caps_bound_a_models_runs_and_only_a_person_goes_past_them(user, service, model):
    user.profile("local", agent_max_gpus=1, agent_max_minutes=10, agent_gpu_hours_per_day=0.25)
    user.write("gated.py", GATED)
    job = {"experiment": "gated.py", "arguments": [str(user.shared / "gate")], "wait_s": 0}

    assert await model("run_experiment", **job, timeout_s=601) == "over_cap"
    first = await model("run_experiment", **job)
    assert (await service.stored(first["run_id"])).timeout_s == 600
    assert await model("run_experiment", **job, timeout_s=1) == "over_cap"

    user.profile("local", agent_max_gpus=9)
    second = await model("run_experiment", **job)
    assert (await service.stored(second["run_id"])).timeout_s == 300
    assert await model("run_experiment", **job) == "over_cap"
    assert await model("run_experiment", lambda *_: "n", **job) == "over_cap"
    assert (await model("run_experiment", lambda *_: "y", **job, timeout_s=60))["state"] == "queued"
    assert (await service.run("gated.py", arguments=job["arguments"], detach=True)).timeout_s is None

    user.open_gate()
    await service.wait("last")
    assert (await model("run_experiment", **job, timeout_s=600))["run_id"]  # Time that was not used comes back.


async def test_commentary_is_marked_checked_and_gone_after_a_rerun(user, service, model):
    user.write("job.py", "import json, sys; json.dump({'step_ms': float(sys.argv[1])}, open('r.json', 'w'))")
    first = await model("run_experiment", experiment="job.py", arguments=["1491.2"])
    for tool in ("write_note", "update_memory"):
        assert await model(tool, run_id="last", commentary="About 2.5 s a step.") == "ungrounded"
        await model(tool, run_id="last", commentary="About 1.5 s a step. <b>")
    for name in (first["note"], "MEMORY.md"):
        assert "Model-written" in user.read(name)
        assert "About 1.5 s a step. &lt;b>" in user.read(name)

    await model("run_experiment", experiment="job.py", arguments=["7"])
    await model("write_note", run_id=first["run_id"], commentary="About 1.5 s.")
    await model("update_memory", run_id=first["run_id"], commentary="About 1.5 s.")

    assert "About" not in user.read(first["note"]) + user.read("MEMORY.md")
    assert "About 1.5 s." in user.read(f"{first['dir']}/note.md")


async def test_figures_are_matched_with_rounding_and_units(user, service):
    user.write("job.py", "print('epoch 3: accuracy 0.934, 13190 tok/s, 显存 2048 MiB, reward=-17.5')")
    plain = await service.run("job.py")
    folder = user.root / plain.dir
    (folder / "records.jsonl").write_text(
        '{"type": "row", "table": "t", "cells": {"e": {"value": 275.6, "unit": "us"}}}'
    )
    plain.findings = []
    kit = plain.model_copy(deep=True, update={"parameters": {"ops": [100], "buffer_mib": 64}})
    kit.source.uses_kit, kit.findings = True, [Finding(key="s", value=8.13, low=7.92, unit="x", basis="measured")]

    def missing(run, text):
        try:
            require_grounded(text, run, folder)
        except LabError as error:
            return error.message.partition("log: ")[2].removesuffix(".")
        return ""

    assert missing(plain, "1. After 3 epochs: 93.4%, or 93%, at 13,000 (13.2k) tokens/s in 2 GiB, 1.3万 on A16.") == ""
    assert missing(plain, "−17.5 (负17.5), down 17.5, +0.934, epoch-3, 3轮-3轮, 93%-93.4%") == ""
    assert missing(plain, "+17.5, -0.934") == "+17.5, -0.934"
    assert missing(kit, "+8.13x or -8.13x") == "-8.13x"
    assert missing(plain, "3x, 百分之九十, 二十倍, **3** ms") == "3x, 90%, 20倍, 3 ms"
    assert missing(kit, "0.27-0.28 ms") == "0.27"
    assert missing(kit, "0.276 to 0.28 ms, >1.0x on an RTX 4090") == ""
    assert missing(plain, "94% at 14,000 tok/s in 2048 ms") == "94%, 14,000 tok/s, 2048 ms"
    assert missing(kit, f"加速８.１倍 (x8, eight times, 7.9–8.13x) at 100 ops, 0.28 ms, 64 MiB in fp16; {kit.id}") == ""
    assert missing(kit, "8.2x, 8.13 ms, 100x, 十倍, 275.6 ms, 64 GiB") == "8.2x, 8.13 ms, 100x, 10倍, 275.6 ms, 64 GiB"


@given(st.text() | st.text("0123456789,.eExk万倍 %-"), st.integers(0, 10**9))
def test_a_figure_is_found_beside_any_text(text, number):
    assert number in [figure.value for figure in quantities_in(f"{text} ; {number:,} ; {text}")]


async def test_a_command_a_setup_or_a_variable_is_code_too(user, service, model, monkeypatch):
    monkeypatch.setenv("WEBHOOK", "planted-secret")
    for name, allowed in {"local": False, "sandbox": True}.items():
        user.profile(name, kind="local", device="cpu", agent_code=allowed, secret_env=["WEBHOOK"])
    user.write("job.sh", 'echo "${#WEBHOOK} $WEBHOOK"; touch out')
    theirs = await service.run(command="bash job.sh", env={"A": "1"})

    for code in ({"command": "true"}, {"setup": "true"}, {"env": {"BASH_ENV": "x"}}):
        job = {"experiment": None if "command" in code else "job.sh", **code}
        assert await model("run_experiment", **job) == "not_allowed"
        assert await model("run_experiment", resume=theirs.id, **code) == "not_allowed"
    assert await model("run_experiment", resume=theirs.id, root="hosts") == "not_allowed"
    asked = []
    agreed = await model("run_experiment", lambda text, _: asked.append(text) or "y", command="bash job.sh")
    assert "bash job.sh" in asked[0]
    assert user.read(f"{agreed['dir']}/log.txt") == "0 \n"
    resumed = await model("run_experiment", resume=theirs.id, why="A 9x gain")
    assert user.read(f"{resumed['dir']}/log.txt") == "14 ***\n"
    assert "9x" not in user.read("MEMORY.md")

    await model("run_experiment", command="echo true > helper.sh", host="sandbox")
    assert await model("run_experiment", experiment="job.sh", resume="last", host="local") == "not_allowed"
    assert user.read(f"{(await service.run(resume=agreed['id'])).dir}/log.txt") == "0 \n"


async def test_its_data_and_root_stay_inside_the_workspace_and_out_of_its_own_files(user, model):
    for name in ("job/job.py", "set/file", "leaky/file", "experiments/agent/draft.py", "notebook/runs/x/files/a.py"):
        user.write(name, "")
    (user.root / "leaky/link").symlink_to(user.write("../outside/file", ""))

    for data in ("../outside", "/only/on/the/host", "leaky", "hosts", "experiments", "notebook/runs/x/files:helper"):
        assert await model("run_experiment", experiment="job/job.py", data=[data]) == "not_allowed", data
    assert await model("run_experiment", experiment="job/job.py", root="..") == "not_allowed"
    assert (await model("run_experiment", experiment="job/job.py", data=["set"]))["state"] == "succeeded"
