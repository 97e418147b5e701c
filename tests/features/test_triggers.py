"""Triggers work as people type them, with no API key."""

import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent import LabError
from agent.core.events import Progress
from agent.interfaces.chat.conversation import Chat
from agent.interfaces.chat.triggers import parse
from agent.interfaces.tools.files import save_draft

GRAPH, BENCHMARK = "gpu_cuda_graph_deep", "gpu_benchmark"
TOPICAL = "from gpuexp import experiment\n@experiment(topics=({!r},))\ndef main(lab): pass"


class Asked(Exception):
    """Carries what the service was asked to do, which the tests through the command line then really do."""


@pytest.fixture
def say(user, service, monkeypatch):
    async def run(experiment, host, lang, progress):
        raise Asked(experiment, host, lang)

    async def check(host):
        raise Asked("check", host, None)

    async def say(message):
        try:
            return (await Chat(service, Progress(), None, False, None).send(message)).reply
        except Asked as asked:
            return asked.args

    monkeypatch.setattr(service, "run", run)
    monkeypatch.setattr(service, "check", check)
    user.profile("Big-Box", address="127.0.0.1", constraints=["NVIDIA H100, no internet"])
    for name in ("no_stop.py", "No_Go.py", "my dir/a b.py", "run.sh", "add.cu"):
        user.write(name, "")
    return say


@pytest.mark.parametrize(
    ("message", "asked"),
    [
        ("跑GPU实验 cuda graph", (GRAPH, None, "zh")),
        ("请帮我跑一下 ＧＰＵ 实验：CUDA Graphs，谢谢！", (GRAPH, None, "zh")),
        ("在big-box上跑gpu实验启动开销", (GRAPH, "Big-Box", "zh")),
        ("跑GPU实验 显存带宽", (BENCHMARK, None, "zh")),
        ("跑GPU实验 gpu_benchmark", (BENCHMARK, None, "zh")),
        ("跑GPU实验No_Go.py", ("No_Go.py", None, "zh")),
        ("Please  RUN GPU Experiment cudagraph on Big-Box.", (GRAPH, "Big-Box", None)),
        ("run gpu experiment gpu-cuda-graph-deep", (GRAPH, None, None)),
        ("run a gpu experiment about memory bandwidth", (BENCHMARK, None, None)),
        ('run gpu experiment "my dir/a b.py" local', ("my dir/a b.py", "local", None)),
        ("run gpu experiment no_stop", ("no_stop.py", None, None)),
        ("run gpu experiment run.sh", ("run.sh", None, None)),
        ("跑GPU实验add.cu", ("add.cu", None, "zh")),
        ("GPU benchmark", (BENCHMARK, None, None)),
        ("ｇｐｕ　ｂｅｎｃｈｍａｒｋ cuda graph", (GRAPH, None, None)),
        ("A16 benchmark", (BENCHMARK, None, None)),
        ("run the h100 benchmark", (BENCHMARK, "Big-Box", None)),
        ("请帮我跑下GPU benchmark看看", (BENCHMARK, None, "zh")),
        ("再跑GPU实验 测试cuda graph", (GRAPH, None, "zh")),
        ("跑GPU实验（no_stop.py）", ("no_stop.py", None, "zh")),
        ("I want to run gpu benchmark again", (BENCHMARK, None, None)),
        ("gpu test", ("check", None, None)),
        ("帮我 GPU test big-box", ("check", "Big-Box", None)),
        ("跑GPU实验", ("check", None, None)),
    ],
)
async def test_a_trigger_does_what_it_says(say, message, asked):
    assert await say(message) == asked


async def test_a16_benchmark_prefers_the_host_of_that_name_to_one_with_that_gpu(user, say):
    user.profile("rented", address="127.0.0.1", constraints=["NVIDIA A16: 10 SMs"])
    assert await say("a16benchmark") == (BENCHMARK, "rented", None)

    user.profile("a16", address="127.0.0.1")
    assert await say("A16 benchmark") == (BENCHMARK, "a16", None)


@pytest.mark.parametrize(
    "message",
    [
        *("don't run gpu experiment", "Do NOT run gpu experiment cuda graph", "never run the gpu benchmark"),
        *("不要跑GPU实验", "先别跑GPU实验 cuda graph", "how do I run gpu experiment cuda graph", "gpu benchmark?"),
        *("do I run gpu benchmark", "about the gpu benchmark", "你在跑GPU benchmark", "gpu test cuda"),
        "run gpu experiment this",
        *("怎么跑GPU实验", "跑GPU实验 cuda graph 吗", "I really don’t want that gpu benchmark"),
    ],
)
async def test_a_question_or_refusal_lists_and_runs_nothing(say, message):
    assert re.search(r"(Nothing was run|没有运行).*gpu_", await say(message), re.S)


async def test_an_ambiguous_topic_lists_its_candidates_and_a_draft_is_never_one(user, service, say):
    save_draft(service.workspace, "cuda_graph", TOPICAL.format("cuda graph"))
    assert (
        await say("run gpu experiment cuda graph") == await say("run gpu experiment cuda_graph") == (GRAPH, None, None)
    )
    with pytest.raises(LabError, match="A model wrote"):
        await say("run gpu experiment cuda_graph.py")

    user.write("experiments/mine.py", TOPICAL.format("cuda graph"))
    assert re.findall(r"experiment (\w+)", await say("run gpu experiment cuda graph")) == [GRAPH, "mine"]


@pytest.mark.parametrize(
    ("message", "said"),
    [("gpu benchmark on a100", "'a100'"), ("hello", "ANTHROPIC_API_KEY.*跑GPU实验"), ("yesterday's gpu test", "API")],
)
async def test_anything_else_says_what_would_work(say, message, said):
    with pytest.raises(LabError, match=said):
        await say(message)


@given(st.text(), st.text())
def test_a_refusal_is_recognised_in_any_text(before, after):
    assert parse(f"{before} 不要跑GPU实验 {after}", ["local"]).asks_or_refuses


@pytest.mark.slow
def test_a_chinese_trigger_writes_a_chinese_note_and_never_loads_the_sdk(user):
    user.env |= {
        "PYTHONPROFILEIMPORTTIME": "1",
        "ANTHROPIC_API_KEY": "unused",
        "ANTHROPIC_BASE_URL": "http://127.0.0.1:1",
    }

    done = user.type("chat", "跑GPU实验 cuda graph", "--json")

    answer = json.loads(done.stdout)
    assert answer["runs"] == [user.json("status", "last")]
    assert "替代实验" in answer["reply"]
    assert "## 主要结果" in user.read(answer["runs"][0]["note"])
    assert not re.search(r"\| +anthropic$", done.stderr, re.M)


@pytest.mark.slow
def test_a_conversation_checks_the_host_offers_the_catalog_and_survives_an_error(user):
    user.write("job.py", "")
    lines = user.write("lines", "hello\nrun gpu experiment\nrun gpu experiment job.py\n")

    with lines.open() as stdin:
        done = user.type("chat", stdin=stdin)

    assert "ANTHROPIC_API_KEY" in done.stderr
    assert re.search(r"Host local is free.*run gpu experiment gpu_benchmark.*gpu-job\.md", done.stdout, re.S)
