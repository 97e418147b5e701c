"""`analyze` on real tools' output, whole and damaged."""

import csv
import gzip
import io
import json
import sqlite3
import textwrap

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from agent.core.errors import UsageError
from agent.core.workspace import Workspace
from agent.notes.render import renderer
from agent.results.analysis import Limits, analyze, detect
from agent.results.analysis.trace import chrome

READ = {"xml", "query-gpu-csv", "json", "metric-json", "chrome-trace", "raw-csv", "details-csv", "details-text"}
READ |= {"sqlite", "stats-csv", "stats-column", "seff", "jobstats"}
SMALL = [
    "torch-profiler/mi250-minitoy.json.gz",
    "ncu/rtx-3070-scan-raw.csv",
    "ncu/rtx-3070-scan-details.csv",
    "nsys/h100-2gpu_cuda_gpu_kern_sum.csv",
    "nvidia-smi/xml/tesla-t4.xml",
    "nvidia-smi/csv/h200-590-load.csv",
    "rocm-smi/vega-10-XT.json",
    "amd-smi/metric-power.json",
    "slurm/seff-gpu.txt",
    "slurm/jobstats.txt",
]
with_files = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "saved").write_bytes(content if isinstance(content, bytes) else content.encode())
        return analyze(tmp_path / "saved")

    return read


def plain(path):
    return gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()


def error_of(read, content):
    with pytest.raises(UsageError) as caught:
        read(content)
    return caught.value


def test_every_real_file_gives_its_facts_or_is_refused(corpus):
    first = {}
    for name, expected in json.loads((corpus / "expected.json").read_text())["files"].items():
        if expected["format"] not in READ or ("slurm" in name and name.endswith(".json")):
            assert error_of(analyze, corpus / name).kind in ("wrong_form", "foreign"), name
            continue
        analysis = analyze(corpus / name)
        first[name] = [tip["rule"] for tip in json.loads(json.dumps(analysis.as_json(), allow_nan=False))["advice"]]
        for key in expected.keys() - {"tool", "format", "sha256"}:
            close = pytest.approx(expected[key], rel=1e-4) if isinstance(expected[key], float) else expected[key]
            assert analysis.facts[key] == close, (name, key)
        if analysis.facts.get("idle_us"):
            assert sum(analysis.facts["idle_us"].values()) == pytest.approx(
                analysis.facts["time_split_us"]["idle"], abs=0.1
            )

    assert first["torch-profiler/v100-resnet50-num-workers-0.json.gz"][0] == "input_pipeline"
    assert "input_pipeline" not in first["torch-profiler/v100-resnet50-num-workers-4.json.gz"]
    assert first["torch-profiler/a100-cupti-ranges-no-kernels.json.gz"] == []
    assert first["nsys/h100-2gpu.sqlite"] == ["exposed_transfers"]
    assert first["nsys/h100-2gpu_cuda_gpu_kern_sum.csv"] == ["tensor_cores"]
    assert first["slurm/jobstats.txt"] == ["too_much_memory", "too_many_cores", "too_much_time"]
    assert (first["slurm/seff-gpu.txt"], first["slurm/seff-cpu.txt"]) == (["low_gpu_use"], [])


def test_the_command_prints_ranked_advice_or_json_and_draws_a_flame_graph(user, corpus):
    trace = corpus / "torch-profiler/h100-bert-small-stacks.json.gz"

    shown = user.type("analyze", trace, "--flame", "flame.png").stdout
    advice = user.json("analyze", trace)["advice"]

    assert "1. launch_bound · " in shown
    assert "nn.Module: BertLayer_0" in shown
    assert advice[0]["place"].endswith("run_on_input")
    assert advice[0]["max_speedup"] > 1
    assert advice[0]["action_zh"]
    assert (user.root / "flame.png").read_bytes().startswith(b"\x89PNG")
    assert user.error("analyze", "missing.json")["kind"] == "no_file"


@pytest.mark.parametrize("name", SMALL)
def test_a_file_that_is_cut_off_says_so(read, corpus, name):
    content = plain(corpus / name)

    assert error_of(read, content[: len(content) * (9 if "nvidia" in name else 5) // 10 - 3]).kind == "cut_off"
    assert error_of(read, gzip.compress(content)[:-20]).kind == "cut_off"


@pytest.mark.parametrize("name", SMALL)
def test_a_file_saved_on_windows_reads_the_same(read, corpus, name):
    text, facts = plain(corpus / name).decode().replace("\n", "\r\n"), analyze(corpus / name).facts

    for encoding in ("utf-8-sig", "utf-16"):
        assert read(text.encode(encoding)).facts == facts


@pytest.mark.parametrize(
    ("content", "kind"),
    [
        (b"", "empty"),
        (b"[]", "empty"),
        (b'{"traceEvents": []}', "empty"),
        (b"==ERROR== ERR_NVGPUCTRPERM - The user does not have permission", "empty"),
        (b"\x89PNG\r\n\x1a\n" + bytes(range(256)), "foreign"),
        (b"name,index\nAda,1\n", "foreign"),
        (b'{"traceEvents": [{"ph": "X", "cat": "v8", "name": "gc", "ts": 1, "dur": 1}]}', "foreign"),
        (b'{"traceEvents": [{"ph": "X", "cat": "kernel", "ts": 1e308, "dur": 1e308}]}', "cut_off"),
        (b'{"traceEvents": [{"x": ' + b"[" * 100_000, "cut_off"),
        (b'<!DOCTYPE a [<!ENTITY a "b">]><nvidia_smi_log>&a;</nvidia_smi_log>', "cut_off"),
        (b"SQLite format 3\0" + b"x" * 200, "cut_off"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_other_files_are_refused_with_their_cause(read, content, kind):
    assert error_of(read, content).kind == kind


def test_another_programs_database_and_a_huge_file_are_refused(tmp_path):
    sqlite3.connect(tmp_path / "other.db").execute("CREATE TABLE t (x)").connection.close()

    assert error_of(analyze, tmp_path / "other.db").kind == "foreign"
    for start in (b"<nvidia_smi_log>", b'{"traceEvents": ['):
        (tmp_path / "huge").write_bytes(gzip.compress(start + b" " * 5 * 2**20))
        assert error_of(lambda path: analyze(path, Limits(mib=1)), tmp_path / "huge").kind == "too_large"


@settings(with_files, max_examples=250)
@given(
    name=st.sampled_from(SMALL),
    edits=st.lists(
        st.tuples(st.floats(0, 1), st.integers(0, 40), st.text('09-.,:"{}[]<>e \n', max_size=6)), max_size=4
    ),
)
def test_damage_gives_an_answer_or_an_error_and_never_a_crash(read, corpus, name, edits):
    content = plain(corpus / name)
    for share, removed, added in edits:
        at = int(share * len(content))
        content = content[:at] + added.encode() + content[at + removed :]

    try:
        assert json.dumps(read(content).as_json(), allow_nan=False)
    except UsageError as error:
        assert edits
        assert error.hint


@settings(with_files, max_examples=60)
@given(
    kernels=st.lists(st.tuples(st.text('}{,]" \\é', max_size=6), st.integers(0, 200), st.integers(1, 30)), min_size=1),
    piece=st.integers(30, 400),
)
def test_a_trace_reads_the_same_wherever_its_pieces_end(read, monkeypatch, kernels, piece):
    monkeypatch.setattr(detect, "HEAD_BYTES", piece)
    monkeypatch.setattr(chrome, "PIECE_BYTES", piece)
    nested = {"device": 0, "inner": [{"a": 1}, {"b": 2}]}
    events = [{"ph": "X", "cat": "kernel", "name": n, "ts": ts, "dur": dur, "args": nested} for n, ts, dur in kernels]

    facts = read(json.dumps({"traceEvents": events, "deviceProperties": [{"id": 0, "name": "A16"}, {"id": 1}]})).facts

    assert (facts["kernel_count"], facts["device"]) == (len(kernels), "A16")
    assert facts["gpu_busy_us"] == len({us for _, ts, dur in kernels for us in range(ts, ts + dur)})


def test_what_torch_prints_that_is_not_json_is_still_read(read):
    event = b'{"ph": "X", "cat": "kernel", "name": "C:\\lib\t\xff", "ts": 1, "dur": 2, "args": {"bandwidth": inf}}'

    assert read(b'{"traceEvents": [%b]}' % event).facts["kernel_total_us"] == 2


def test_a_short_query_in_a_loop_gives_each_gpus_last_reading_and_its_faults(read):
    header = "index, memory.used [MiB], clocks_throttle_reasons.hw_slowdown, ecc.errors.uncorrected.volatile.total\n"

    analysis = read(
        header + "0, 1 MiB, Active, 0\n1, 2 MiB, Not Active, 0\n0, 3 MiB, Not Active, 2\n1, [N/A], Active, 0\n"
    )

    assert analysis.facts["memory_used_mib"] == [3, None]
    assert analysis.facts["names"] == [None, None]
    assert [(tip.rule, tip.place) for tip in analysis.advice] == [("memory_errors", "GPU 0"), ("throttled", "GPU 1")]


@pytest.mark.parametrize(("lang", "heading"), [("en", "## Profile"), ("zh", "## 性能分析")])
def test_the_notes_section_keeps_a_users_names_as_text(read, tmp_path, lang, heading):
    name = "<img src=x>|$\\frac$ [a](b)\n# 数据"
    events = [{"ph": "X", "cat": "cpu_op", "name": f"enumerate(DataLoader){name}", "ts": 0, "dur": 50}]
    events += [{"ph": "X", "cat": "cpu_op", "name": "aten::mm", "ts": 50, "dur": 50}]
    analysis, render = read(json.dumps(events)), renderer(Workspace.find(str(tmp_path)))

    section = render("profile.md.j2", tmp_path / "notes/note.md", lang, analysis=analysis, flame="run/flame.png")

    assert section.startswith(heading)
    assert "2.04x" in section
    assert "](../run/flame.png)" in section
    assert not any(text in section for text in ("<img", "[a](b)", "\n# 数据", ">|"))
    assert analysis.advice[0].as_advice().model_dump()["max_speedup"] == 2.042


@pytest.mark.parametrize("name", [*SMALL[1:], "nsys/h100-2gpu_cuda_gpu_kern_sum.txt"])
def test_output_copied_from_a_terminal_reads_the_same(read, corpus, name):
    text, facts = (corpus / name).read_text().rstrip("\n") + "\n", analyze(corpus / name).facts
    asides = ("[me@n1 ~]$ tool -f a,b", "(base) me@n1:~/x$ ", r"PS C:\Users\me> tool", "WARNING: old, so update it")

    for aside in asides:
        assert read(f"{aside}\n{text}{aside}").facts == facts, aside
    assert read(textwrap.indent(text, "    ").replace("\n", "  \n")).facts == facts


@pytest.mark.parametrize("name", SMALL[1:4])
def test_nsights_columns_are_found_by_name(read, corpus, name):
    header, *rows = csv.reader(io.StringIO((corpus / name).read_text()))
    turned = io.StringIO()
    csv.writer(turned).writerows(["x", *[""] * (len(header) - len(row)), *row[::-1], "y"] for row in (header, *rows))

    assert read(turned.getvalue()).facts == analyze(corpus / name).facts


def test_two_ncu_exports_in_one_file_keep_their_launches(read, corpus):
    assert read((corpus / SMALL[1]).read_text() * 2).facts["duration_us"] == [336.704] * 2


LOOP = "".join(f"2024/01/01 00:00:0{n // 2}.00{n}, {n} %\n" for n in range(5))
MONITOR = '{"gpu_data": [{"gpu": 0, "power_usage": {"value": 25}, "vram_total": {"value": 64.0, "unit": "GB"}}]}'


@pytest.mark.parametrize(
    ("text", "facts"),
    [
        ("name\nTesla T4\n", {"names": ["Tesla T4"]}),
        ("index, name, uuid\n0, Tesla T4, GPU-1\n", {"names": ["Tesla T4"]}),
        ("gpu_name, power.draw.instant [W], power.draw.average [W]\nT4, 9 W, 7 W\n", {"power_w": [7]}),
        ("uuid, memory.used [MiB]\n[N/A], 1 MiB\n[N/A], 2 MiB\n", {"memory_used_mib": [1, 2]}),
        ("timestamp, utilization.gpu [%]\n" + LOOP, {"utilization_pct": [2, 3]}),
        ("index, name\n0, T4\nindex, memory.used [MiB]\n0, 5\n", {"names": ["T4"], "memory_used_mib": [5]}),
        ("memory.used [MiB]\n5 MiB\nUnable to determine the device handle for GPU1: Unknown Error\n", {"gpu_count": 1}),
        (f'[{{"asic": {{"market_name": "MI210"}}, "gpu": 0}}]\n{MONITOR}', {"names": ["MI210"], "power_w": [25]}),
        (MONITOR, {"memory_total_mib": [65536]}),
        ('{"card0": {"GPU use (%)": "3"}}\n{"system": {"Driver version": "6"}}', {"gpu_count": 1, "driver": "6"}),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_other_queries_and_versions_give_their_facts(read, text, facts):
    found = read(text).facts

    assert {key: found[key] for key in facts} == facts


def test_a_query_with_no_header_or_half_a_number_is_refused(read):
    assert error_of(read, "0, Tesla T4, 15360 MiB, 3 %\n").kind == "wrong_form"
    assert error_of(read, "index, memory.used [MiB]\n0, 2048 MiB\n1, 20").kind == "cut_off"
