"""Nsight's files in other locales and forms. The layouts are those of ncu and nsys 2026.1."""

import json
import sqlite3
from contextlib import closing

import pytest

from agent.core.errors import UsageError
from agent.results.analysis import analyze
from agent.results.numbers import locale_parser

# What stands for the group mark and the decimal mark.
LOCALES = [",.", ".,", " ,", "\u00a0,", "\u202f,", "\u2019."]
DETAILS = """\
[7] main@127.0.0.1
  scale(float *) (4096, 1, 1)x(256, 1, 1), Context 1, Stream 7, Device 0, CC 8.6
    Section: GPU Speed Of Light Throughput
    ----------------------- ----------- -------------
    Metric Name             Metric Unit  Metric Value
    ----------------------- ----------- -------------
    Memory Throughput                 %         70;25
    Duration                         ns 1_013_490_336
    Compute (SM) Throughput           %          9;97
    ----------------------- ----------- -------------
"""
RAW = """\
"ID","Kernel Name","CC","gpu__time_duration.sum","launch__grid_size","launch__sm_count","sm__cycles_active.avg"
"","","","us","","","cycle"
"0","scale(float *)","8.6","628.032000","4_096","84","11_966;39"
"""
SUMMARY = """\
 Time (%)  Total Time (ns)  Instances  Name
 --------  ---------------  ---------  ----
     59;0       13_181_137      1_200  gemm
     20;0        4_599_000          2  add
     19;0        4_219_863          1  mul
"""


@pytest.fixture
def read(tmp_path):
    def read(text, marks=",."):
        head, *rest = text.split("_")
        # Only a `_` between digits is a group mark.
        text = head + "".join((marks[0] if part[:3].isdigit() else "_") + part for part in rest)
        (tmp_path / "saved").write_text(text.replace(";", marks[1]), "utf-8")
        return analyze(tmp_path / "saved")

    return read


def error_of(read, *arguments):
    with pytest.raises(UsageError) as caught:
        read(*arguments)
    return caught.value


@pytest.mark.parametrize("marks", LOCALES)
def test_every_locale_gives_the_same_figures(read, marks):
    details, raw, summary = (read(text, marks).facts for text in (DETAILS, RAW, SUMMARY))

    assert (details["duration_us"], details["limiter"]) == ([1_013_490.336], ["memory"])
    assert (raw["duration_us"], raw["limiter"]) == ([628.032], [None])
    assert (summary["kernel_count"], summary["kernel_total_ns"]) == (1203, 22_000_000)
    assert error_of(read, SUMMARY.partition("     19")[0], marks).kind == "cut_off"


@pytest.mark.parametrize(
    ("cells", "first"),
    [
        (["1.234", "9.97"], 1.234),
        (["1.234", "9,97"], 1234),
        (["1,234", "9,97"], 1.234),
        (["1,234", "9.97", "0.50", "0,1"], 1234),
        (["628.032"], 628_032),
        (["628,032"], 628_032),
        (["0.125"], 0.125),
        (["1,25,490.6"], 125_490.6),
    ],
)
def test_a_number_that_could_be_either_follows_its_file(cells, first):
    assert locale_parser(cells)(cells[0]) == first


def test_text_that_ends_inside_a_table_gives_no_figure(read):
    rows = range(DETAILS.index("70;25") + 1, DETAILS.index("9;97") + 5)

    assert {error_of(read, DETAILS[:end] + ending).kind for end in rows[::5] for ending in ("", "\n")} == {"cut_off"}
    assert read(DETAILS + "    OPT   Est. Speedup: 5%\n\nseconds  12").facts == read(DETAILS).facts


COLUMNS = ["Time (%)", "Total Time (us)", "Instances", "Name"]
KERNELS = [[75.0, 3.003, 7, "a<b|c, d[1]>"], [25.0, 1.001, 2, "e"]]


def boxed(rows):
    rule = "+" + "+".join(["-" * 18] * 4) + "+"
    head, *body = ("|" + "|".join(f" {cell:>16} " for cell in row) + "|" for row in rows)
    return "\n".join([rule, head, rule, *body, rule])


FORMATS = {
    "table": boxed,
    "tsv": lambda rows: "\n".join("\t".join(map(str, row)) for row in rows),
    "json": lambda rows: json.dumps([dict(zip(rows[0], row, strict=True)) for row in rows[1:]], indent=2),
    "json in one line": lambda rows: json.dumps([dict(zip(rows[0], row, strict=True)) for row in rows[1:]]),
}


@pytest.mark.parametrize("form", FORMATS)
def test_each_format_of_nsys_stats_gives_the_kernels(read, form):
    ranges, kernels = (FORMATS[form]([COLUMNS, *rows]) for rows in ([[100.0, 9, 1, "step"]], KERNELS))
    several = f"Processing [r] with [nvtx_sum.py]...\n{ranges}\n\nProcessing [r] with [kern_sum.py]...\n{kernels}\n"

    for facts in (read(kernels).facts, read(several).facts):
        assert (facts["kernel_count"], facts["kernel_total_ns"], facts["top_kernel"]) == (9, 4004, "a<b|c, d[1]>")
    assert error_of(read, kernels[: kernels.index("1.001") + 3]).kind == "cut_off"


AVERAGED = """\
  scale(float *) (4096, 1, 1)x(256, 1, 1), Device 0, CC 8.6, Invocations 2
    Section: GPU Speed Of Light Throughput
    ----------- ----------- ------- ------- -------
    Metric Name Metric Unit Minimum Maximum Average
    ----------- ----------- ------- ------- -------
    Duration             us    1.00    3.00    2.00
    ----------- ----------- ------- ------- -------
"""


@pytest.mark.parametrize(
    ("text", "cause", "command"),
    [
        (AVERAGED, "--print-summary", "--page raw --csv"),
        ('"Kernel Name","Invocations","Metric Name","Average"\n', "--print-summary", "--page raw --csv"),
        (DETAILS.replace("Section", "").rpartition("    ---")[0], "text page", "--page raw --csv"),
        ("<table>\n<th>Time (%)</th>\n<th>Total Time (ns)</th>", "HTML", "cuda_gpu_kern_sum"),
        ("Start (ns),Duration (ns),CorrId\n1,2,3\n", "no `Total Time`", "cuda_gpu_kern_sum"),
    ],
    ids=lambda value: value[:12],
)
def test_a_whole_file_in_another_form_is_not_called_cut_off(read, text, cause, command):
    error = error_of(read, text)

    assert error.kind == "wrong_form"
    assert cause in error.message
    assert command in error.hint


def test_a_metric_is_known_by_its_label_and_name_together(read):
    assert read(DETAILS.replace("Duration", "Duration (gpu__time_duration.sum)")).facts == read(DETAILS).facts


def replays(path, eager, pause_us=0):
    """Steps of a graph that takes 1 ms, a kernel of 10 us if `eager`, and a wait for both."""
    on_gpu = "start, end, deviceId, correlationId, globalPid"
    tables = {
        "StringIds (id, value)": [*enumerate(["cudaGraphLaunch", "cudaLaunchKernel", "cudaStreamSynchronize"])],
        f"CUPTI_ACTIVITY_KIND_GRAPH_TRACE ({on_gpu}, graphId)": (graphs := []),
        f"CUPTI_ACTIVITY_KIND_KERNEL ({on_gpu}, demangledName)": (kernels := []),
        "CUPTI_ACTIVITY_KIND_RUNTIME (start, end, correlationId, nameId, globalTid)": (calls := []),
    }
    tables["StringIds (id, value)"].append((3, "elementwise_kernel"))
    for step in range(12):
        at, key = step * (1020 + pause_us) * 1000, 3 * step
        graphs.append((at + 5000, at + 1_005_000, 0, key, 1 << 24, 2))
        kernels += [(at + 1_005_000, at + 1_015_000, 0, key + 1, 1 << 24, 3)] * eager
        spans = [(0, 4000), (4000, 8000), (8000, 1_016_000)]
        calls += [(at + start, at + end, key + n, n, 1 << 24 | 1) for n, (start, end) in enumerate(spans)]
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("PRAGMA synchronous = OFF")
        for table, rows in tables.items():
            if rows:
                database.execute(f"CREATE TABLE {table}")
                database.executemany(f"INSERT INTO {table} VALUES ({','.join('?' * len(rows[0]))})", rows)
    return analyze(path)


@pytest.mark.parametrize("eager", [True, False])
def test_a_gpu_that_runs_graphs_is_busy(tmp_path, eager):
    analysis = replays(tmp_path / "r.sqlite", eager)

    facts = analysis.facts
    assert analysis.advice == []
    assert facts["time_split_us"]["compute"] == facts["gpu_busy_us"] == 12_000 + 120 * eager
    assert (facts["kernel_count"], facts["top_kernel"]) == ((12, "elementwise_kernel") if eager else (0, None))
    assert facts["bottom_up"][0]["name"] == "CUDA graph 2"
    assert "12 CUDA graph" in analysis.headline.en
    assert [remark.code for remark in analysis.remarks] == ["trace.whole_graphs"]


def test_a_real_wait_between_graphs_is_still_found(tmp_path):
    (tip,) = replays(tmp_path / "r.sqlite", eager=False, pause_us=480).advice

    assert (tip.rule, tip.saving_us) == ("host_sync", 11 * 500)
