"""The catalog's experiments, from the command to the note."""

import json
import re

import pytest

from support import on_hosts
from support.sshd import PASSWORD

WRONG = '''
    """Is this sum right?"""
    import torch
    from gpuexp import Lab, experiment

    @experiment(zh="这个和对吗？")
    def main(lab: Lab, offset: float = 0.0, crash: bool = False) -> None:
        lab.finding("total_ms", helper() + offset, en="Total", zh="总和")
        lab.gate_close("the sum is 6", torch.tensor(helper() + offset), torch.tensor(6.0))
        if crash:
            raise torch.cuda.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

    def helper() -> float:
        return 6.0
'''


@on_hosts("local", "box", slow=["container", "cluster"])
def test_the_main_job_writes_a_note_and_memory(user, host):
    done = user.type("run", "gpu_cuda_graph_deep", "--json")
    run = json.loads(done.stdout)

    assert (run["state"], run["exit_code"], run["host"], run["device"]["kind"]) == ("succeeded", 0, host, "cpu")
    findings = {finding["key"]: finding for finding in run["findings"]}
    assert set(findings) == {"trace_speedup", "trace_saved_us_per_op", "padding_waste_pct"}
    assert findings["trace_speedup"]["low"] <= findings["trace_speedup"]["value"] <= findings["trace_speedup"]["high"]
    assert (round(findings["padding_waste_pct"]["value"], 2), findings["padding_waste_pct"]["basis"]) == (
        23.84,
        "modelled",
    )
    assert [(gate["name"], gate["passed"]) for gate in run["gates"]] == [
        (f"replay equals eager at {n} ops", True) for n in (1, 10, 100)
    ]
    assert [skip["reason"] for skip in run["skipped"]] == ["CUDA graphs need a CUDA device"] * 5
    assert list(dict.fromkeys(re.findall(r"^\[(\d)/6\]", done.stderr, re.M))) == list("123456")
    assert "chain: ops=100" in done.stderr

    assert run["note"] == "notebook/experiments/gpu-cuda-graph-deep.md"
    note, memory = user.read(run["note"]), user.read("MEMORY.md")
    assert "# How much launch overhead" in note
    assert "not a CUDA graph" in note
    assert "not a CUDA graph" in memory
    assert f"gpu-experiment run gpu_cuda_graph_deep --host {host} --size quick" in note
    for text, folder in ((note, user.root / "notebook/experiments"), (memory, user.root)):
        links = re.findall(r"\]\((.+?)\)", text)
        assert links
        assert all((folder / link).is_file() for link in links)
    plot = re.findall(r"!\[.*\]\((.+)\)", note)[0]
    assert (user.root / "notebook/experiments" / plot).read_bytes().startswith(b"\x89PNG")
    assert (user.root / run["dir"] / "kit/gpuexp/lab.py").is_file()
    assert not any(PASSWORD.encode() in path.read_bytes() for path in user.root.rglob("*") if path.is_file())


@pytest.mark.slow
def test_the_benchmark_writes_a_chinese_note_with_the_a16_reference(user):
    run = user.json("run", "gpu_benchmark", "--set", "sizes=[64]", "--set", "buffer_mib=1", "--lang", "zh")

    value = {finding["key"]: finding["value"] for finding in run["findings"]}
    assert set(value) == {"peak_tflops", "fp32_tflops", "bandwidth_gb_s", "ridge_point"}
    assert abs(value["ridge_point"] * value["bandwidth_gb_s"] / value["peak_tflops"] - 1000) < 1e-6
    assert run["parameters"]["sizes"] == [64]
    note = user.read(run["note"])
    assert "# 这台设备能持续达到" in note
    assert "15.1 TFLOPS" in note
    assert "不是目标" in note
    assert "--set 'sizes=[64]'" in note


@pytest.mark.slow
def test_a_failed_gate_or_a_crash_leaves_the_earlier_finding_standing(user):
    user.write("experiments/sums.py", WRONG)
    good = user.json("run", "sums")
    memory = user.read("MEMORY.md")

    invalid = user.json("run", "sums", "--set", "offset=1", status=1)
    assert (invalid["state"], invalid["advice"][0]["rule"]) == ("invalid", "gate_failed")
    leading, latest = user.read(good["note"]).split("## Latest run")
    assert "**6 ms**" in leading
    assert "7 ms" not in leading
    assert "the sum is 6" in latest

    crashed = user.json("run", "sums", "--set", "crash=true", status=1)
    assert (crashed["state"], crashed["advice"][0]["rule"]) == ("failed", "cuda_out_of_memory")
    assert [finding["key"] for finding in crashed["findings"]] == ["total_ms"]
    assert user.read("MEMORY.md") == memory


def test_list_shows_questions_and_parameters_without_loading_anything_heavy(user):
    user.write("experiments/mine/sums.py", WRONG)
    user.write("experiments/gpu_benchmark.py", '"""My own benchmark."""')
    user.write("experiments/broken.py", "def (")
    user.env["PYTHONPROFILEIMPORTTIME"] = "1"

    done = user.type("list", "--json")

    listed = {entry["name"]: entry for entry in json.loads(done.stdout)}
    assert listed["gpu_cuda_graph_deep"]["parameters"]["ops"] == {
        "type": "tuple[int, ...]",
        "default": [1, 5, 10, 20, 50, 100],
        "quick": [1, 10, 100],
    }
    assert (listed["sums"]["group"], listed["sums"]["question"]) == ("mine", "Is this sum right?")
    assert listed["gpu_benchmark"]["question"] == "My own benchmark."
    assert "syntax error" in listed["broken"]["error"]
    assert not re.search(r"\| +(torch|asyncssh|matplotlib|jinja2|pydantic|anthropic|mcp)$", done.stderr, re.M)
