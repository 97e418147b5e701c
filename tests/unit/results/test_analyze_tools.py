"""`analyze` on what GPU tools and job tools print when a GPU is sick, a site differs or a file is unclear."""

import json

import pytest

from agent.core.errors import UsageError
from agent.results.analysis import analyze


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "saved").write_text(text)
        return analyze(tmp_path / "saved")

    return read


def tips(analysis):
    return [(tip["rule"], tip["place"]) for tip in analysis.as_json()["advice"]]


@pytest.mark.parametrize(
    ("column", "healthy", "sick", "rule"),
    [
        ("temperature.gpu", "[N/A]", "[GPU is lost]", "gpu_lost"),
        ("pstate", "P0", "[GPU requires reset]", "needs_reset"),
        ("gpu_recovery_action", "None", "Drain and Reset", "needs_reset"),
        ("remapped_rows.pending", "No", "Yes", "needs_reset"),
        ("retired_pages.pending", "[N/A]", "Yes", "needs_reset"),
        ("remapped_rows.failure", "0", "1", "worn_memory"),
        ("ecc.errors.uncorrected.aggregate.sram.thresholdExceeded", "No", "Yes", "worn_memory"),
        ("ecc.errors.uncorrected.volatile.sram.parity", "0", "2", "memory_errors"),
        ("clocks_throttle_reasons.active", "0x0000000000000005", "0x0000000000000048", "throttled"),
        ("clocks_event_reasons.active", "[N/A]", "0x0000000000000080", "throttled"),
    ],
)
def test_a_query_names_the_sick_gpu_by_its_index(read, column, healthy, sick, rule):
    assert tips(read(f"index, {column}\n2, {healthy}\n5, {sick}\n")) == [(rule, "GPU 5")]


def test_a_mask_gives_its_reasons_and_overlapping_counts_are_not_added(read):
    counts = ", ".join(f"ecc.errors.uncorrected.volatile.{p}" for p in ("dram", "device_memory", "sram", "sram.parity"))

    analysis = read(f"clocks_event_reasons.active, {counts}\n0x0000000000000048, 1, 1, 2, 2\n")

    assert analysis.facts["active_clock_reasons"] == [["hw_slowdown", "hw_thermal_slowdown"]]
    assert analysis.advice[0].evidence.endswith(": 3.")


def test_lost_gpus_stay_apart_and_come_first(read):
    rows = "GPU-a, 0, Active\n[GPU is lost], 1, [GPU is lost]\n[GPU is lost], 2, [GPU is lost]\n"
    unlisted = "Unable to determine the device handle for GPU3: Unknown Error\n"

    analysis = read(f"uuid, index, clocks_event_reasons.hw_slowdown\n{rows}{unlisted}")

    assert tips(analysis) == [("gpu_lost", None), ("gpu_lost", "GPU 1"), ("gpu_lost", "GPU 2"), ("throttled", "GPU 0")]


@pytest.mark.parametrize(
    ("name", "tag", "value", "rule"),
    [
        ("a10g", "gpu_util", "GPU is lost", "gpu_lost"),
        ("a10g", "gpu_temp", "GPU requires reset", "needs_reset"),
        ("a10g", "remapped_row_failure", "Yes", "worn_memory"),
        ("a10g", "sram_uncorrectable", "1", "memory_errors"),
        ("tesla-t4", "pending_retirement", "Yes", "needs_reset"),
        ("rtx-3080-v12", "reset_required", "Yes", "needs_reset"),
        ("rtx-3080-v13", "sram_uncorrectable_secded", "1", "memory_errors"),
        ("rtx-3080-v13", "sram_threshold_exceeded", "Yes", "worn_memory"),
        ("a100-sxm4-v12", "sram_uncorrectable", "1", "memory_errors"),  # The first is a MIG slice's.
    ],
)
def test_a_real_report_gets_advice_once_one_value_is_sick(read, corpus, name, tag, value, rule):
    text = (corpus / f"nvidia-smi/xml/{name}.xml").read_text()
    before, _, rest = text.partition(f"<{tag}>")

    assert tips(read(text)) == []
    assert tips(read(f"{before}<{tag}>{value}{rest[rest.index('<') :]}")) == [(rule, "GPU 0")]


THROTTLED = {"power": {"throttle_status": "THROTTLED"}}


@pytest.mark.parametrize(
    ("card", "rules"),
    [
        ({"ecc": {"total_uncorrectable_count": 2}}, ["memory_errors"]),
        ({"ecc": {"total_uncorrectable": 2}}, ["memory_errors"]),
        ({"double_bit_ecc": 2}, ["memory_errors"]),
        ({"ecc": "N/A", "throttle": "N/A", "power": {"throttle_status": "UNTHROTTLED"}}, []),
        (THROTTLED, ["held_back"]),
        (THROTTLED | {"throttle": {"hbm_thermal_violation_status": "ACTIVE"}}, ["throttled"]),
        (THROTTLED | {"throttle": {"ppt_violation_status": "ACTIVE", "prochot_violation_status": "NOT ACTIVE"}}, []),
    ],
)
def test_amd_smi_gives_errors_and_throttling(read, card, rules):
    assert tips(read(json.dumps([{"gpu": 3} | card]))) == [(rule, "GPU 3") for rule in rules]


def assert_cut_off(read, text):
    with pytest.raises(UsageError) as caught:
        read(text)
    assert caught.value.kind == "cut_off"


@pytest.mark.parametrize("text", ["index, clocks.sm [MHz]\n0, 1410 MHz\n1, 14", "index, memory.used [MiB]\n0, "])
def test_a_last_value_that_lost_its_unit_or_all_its_digits_is_refused(read, text):
    assert_cut_off(read, text)


@pytest.mark.parametrize(
    "text",
    [
        "index, power.draw [W]\n0, 25",
        "index, power.draw [W]\n0, 250.1",
        "index, clocks_event_reasons.active\n0, 0x000000000000004",
        "index, pstate\n0, [GPU is",
    ],
)
def test_a_last_value_that_may_be_cut_gets_a_caution(read, text):
    assert read(text).remarks[0].code == "analysis.last_value_may_be_cut"


@pytest.mark.parametrize(
    ("text", "doubted"),
    [
        ("index, memory.used [MiB]\n0, 2048\n1, 20", True),
        ("index, name\n0, T4\nindex, power.draw [W]\n0, 9.00 W\nindex, memory.used [MiB]\n0, 20", True),
        ("memory.used [MiB], name\n20, Tesla T", True),
        ("index, memory.used [MiB]\n0, 2048\n1, 20\n", False),
        ("index, memory.used [MiB]\n0, 20 MiB", False),
        ("index, memory.used [MiB]\n0, 20\nroot@box:~# ", False),
        ("memory.used [MiB], power.draw [W]\n20, 250.10", True),
        ("memory.used [MiB], power.draw [W]\n20, [N/A]", False),
        ("index, memory.used [MiB]\n0, 20\nUnable to determine the device handle for GPU1: Unknown Error", False),
    ],
)
def test_a_file_with_no_last_line_feed_is_read_and_doubted_unless_its_end_is_whole(read, text, doubted):
    analysis = read(text)

    assert analysis.facts["memory_used_mib"][-1] == 20
    assert (analysis.remarks[0].code == "analysis.last_value_may_be_cut") == doubted


@pytest.mark.parametrize(
    ("column", "cells", "count", "caveat"),
    [
        ("timestamp", ["2024/01/01 00:00:00.000", "2024/01/01 00:00:01.000"], 1, "analysis.gpus_by_time"),
        ("timestamp", ["2024/01/01 00:00:00.000", "2024/01/01 00:00:00.010"], 2, "analysis.gpus_by_time"),
        ("timestamp", ["1/1/2024 0:00", "1/1/2024 0:01"], 2, "analysis.each_row_a_gpu"),
        ("serial", ["[N/A]", "[N/A]"], 2, "analysis.each_row_a_gpu"),
        ("timestamp", ["2024/01/01 00:00:00.000"], 1, None),
        ("index", ["0", "0"], 1, None),
    ],
)
def test_a_count_of_gpus_that_is_a_guess_says_so(read, column, cells, count, caveat):
    analysis = read(f"{column}, utilization.gpu [%]\n" + "".join(f"{cell}, 5 %\n" for cell in cells))

    assert analysis.facts["gpu_count"] == count
    assert [remark.code for remark in analysis.remarks[:-1]] == ([caveat] if caveat else [])


@pytest.mark.parametrize("gap", ["\n", ""])
@pytest.mark.parametrize(
    ("first", "second", "chosen"),
    [
        ("seff-gpu", "seff-cpu", 1),
        ("seff-cpu", "seff-gpu", 1),
        ("seff-gpu", "jobstats", 1),
        ("jobstats", "seff-gpu", 0),
    ],
)
def test_of_several_reports_one_is_read_and_a_remark_says_which(read, corpus, first, second, chosen, gap):
    texts = [(corpus / f"slurm/{name}.txt").read_text().rstrip() for name in (first, second)]
    alone, both = read(texts[chosen]), read(gap.join(texts))

    assert both.facts == alone.facts
    assert both.remarks[1:] == alone.remarks
    assert "2 reports" in both.remarks[0].en
    assert alone.facts["jobs"][0]["job_id"] in both.remarks[0].en


def test_two_jobstats_reports_do_not_share_nodes(read, corpus):
    text = (corpus / "slurm/jobstats.txt").read_text()
    other = text.replace("39798795", "7").replace("della-i14", "tiger-")

    assert read(text + other).facts == read(other).facts
    assert_cut_off(read, text + other.partition("Job ID")[0])


def test_a_log_before_a_report_and_an_array_id_are_no_other_job(read, corpus):
    text = (corpus / "slurm/seff-gpu.txt").read_text()

    logged = read("Job ID: 1\nNodes: 9\n" + text.replace("Cluster", "Array Job ID: 5_1\nCluster"))

    assert logged.as_json() == read(text).as_json()


NESI = """Job ID: 7
State: COMPLETED
Cores: 8
Nodes: 2
Job Wall-time:   25.0%  01:00:00 of 04:00:00 time limit
CPU Efficiency:  90.0%  07:12:00 of 08:00:00 core-walltime
Mem Efficiency:  12.5%  4.00 GB (512.00 kB to 3.00 GB / task) of 32.00 GB (8.00 GB/task)
"""
NESI_GPU = """Job ID: 8
State: COMPLETED
Cores: 4
Job Wall-time:         75%  00:45:00 of 01:00:00 time limit
Avg CPU Utilisation:   50%  01:30:00 of 03:00:00 core-walltime
Peak Mem Utilisation:   0%  512.00 kB of 8.00 GB
Peak GPU Utilisation:  12%
Peak GPU Memory Util:  50%  20.00 GB of 40 GB
"""


def test_nesis_seff_gives_its_memory_time_limit_and_cores_in_all(read):
    analysis = read(NESI)

    assert (analysis.facts["elapsed_s"], analysis.facts["time_limit_s"]) == (3600, 14400)
    node = {"cores": 4, "cpu_pct": 90, "memory_used_bytes": 2 * 2**30, "memory_requested_bytes": 16 * 2**30, "gpus": []}
    assert node.items() <= analysis.facts["nodes"][0].items()
    assert [tip.rule for tip in analysis.advice] == ["too_much_memory", "too_much_time"]
    assert_cut_off(read, NESI.partition("2.00 GB (8")[0])


def test_nesis_newer_seff_gives_its_gpu_and_says_that_the_use_is_a_peak(read):
    analysis = read(NESI_GPU)

    (node,) = analysis.facts["nodes"]
    assert (node["cpu_pct"], node["memory_used_bytes"]) == (50, 2**19)
    assert [list(gpu.values()) for gpu in node["gpus"]] == [["GPU", 12, 20 * 2**30, 40 * 2**30]]
    assert tips(analysis) == [("low_gpu_use", "GPU")]
    assert analysis.remarks[0].code == "analysis.peak_not_mean"


CSC = """Job ID: 9
State: COMPLETED (exit code 0)
Nodes: 2
Cores per node: 10
CPU Efficiency: 30.00% of 20:00:00 core-walltime
Job Wall-clock time: 01:00:00
Memory Utilized: 8.00 GB
Memory Efficiency: 12.50% of 64.00 GB
GPU BU: 180.00
"""
CSC_TABLES = """GPU load
  Hostname  GPU Id  Mean (%)  stdDev (%)  Max (%)
    r01g01       0      90.5         4.1      100
    r01g01       1         0           0        0
    r02g03       0        88         3.5       99
--------------------------------------------------
GPU memory
  Hostname  GPU Id  Mean (GiB)  stdDev (GiB)  Max (GiB)
    r01g01       0        11.5           0.5         12
    r01g01       1           0             0          0
    r02g03       0        13.5           0.5         14
--------------------------------------------------
GPU energy
  Hostname  GPU Id  Energy (Wh)
    r01g01       0        250.2
"""


def test_cscs_tables_give_each_gpus_mean_load_and_peak_memory(read):
    analysis = read(CSC + CSC_TABLES)

    assert [(node["name"], *list(gpu.values())[:3]) for node in analysis.facts["nodes"] for gpu in node["gpus"]] == [
        ("r01g01", "GPU 0", 90.5, 12 * 2**30),
        ("r01g01", "GPU 1", 0, 0),
        ("r02g03", "GPU 0", 88, 14 * 2**30),
    ]
    assert tips(analysis) == [("idle_gpus", "r01g01 GPU 1")]
    for end in ("r02g03", "GPU memory", "13.5"):
        assert_cut_off(read, CSC + CSC_TABLES.partition(end)[0])


def test_a_job_that_csc_bills_for_gpus_is_no_cpu_job_even_without_tables(read):
    assert tips(read(CSC)) == []
    assert [rule for rule, _ in tips(read(CSC.replace("180.00", "0.00")))] == ["too_much_memory", "too_many_cores"]


NCU_TABLE = """\
  copy(float *) (1, 1, 1)x(256, 1, 1), Context 1, Stream 7, Device 0, CC 8.6
    Section: GPU Speed Of Light Throughput
    ----------------------- ----------- ------------
    Duration                         us       357.25
    ----------------------- ----------- ------------
"""


@pytest.mark.parametrize(
    "text",
    [
        NCU_TABLE + "    OPT   Est. Speedup: 0.5%\n          There are 96 excessive sectors (75% of the total 128\n",
        NCU_TABLE + "\nResource usage summary:\n\n    Max Threads :          9\n",
        'ID,Host Name,Kernel Name,gpu__time_duration.sum\n,,,ns\n0,192.168.100.101,k(),"357,250"\n',
    ],
)
def test_figures_outside_ncus_metrics_change_nothing(read, text):
    assert read(text).facts["duration_us"] == [357.25]
