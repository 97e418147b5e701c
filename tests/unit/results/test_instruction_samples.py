"""Instructions, control flow and exports, in cases that the compiled kernels of other tests do not reach."""

import csv
import io
import json
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent.core.errors import UsageError
from agent.results.analysis import analyze
from agent.results.analysis.nsight.blame import blame
from agent.results.analysis.nsight.causes import advise, find_causes
from agent.results.analysis.nsight.flow import Flow
from agent.results.analysis.nsight.sass import Control, Instruction, parse
from agent.results.analysis.nsight.stalls import Launch
from agent.results.analysis.source import Place, SavedLine, Sources
from gpuexp.capture_report import MAGIC, find_code, read_report
from gpuexp.capture_source import excerpt, is_library
from gpuexp.capture_stalls import rank


@pytest.mark.parametrize(
    ("text", "writes", "reads"),
    [
        ("@!P0 LDG.E.128 R4, desc[UR4][R2.64+0x10]", "R4 R5 R6 R7", "P0 UR4 R2 R3"),
        ("STS.64 [R7.X8], R2", "", "R7 R2 R3"),
        ("IADD3 R8, P1, R8, 0x4, RZ", "R8 P1", "R8"),
        ("ISETP.GE.OR P3, PT, R5.reuse, c[0x0][0x174], P6", "P3", "R5 P6"),
        ("SHFL.BFLY PT, R3, R2, 0x10, 0x1f", "R3", "R2"),
        ("F2F.F32.F64 R0, R2", "R0", "R2 R3"),
        ("I2F.F64.U16 R2, R4", "R2 R3", "R4"),
        ("IMAD.WIDE R4, R9, 0x4, R2", "R4 R5", "R9 R2 R3"),
        ("LDSM.16.M88.2 R8, [R0]", "R8 R9", "R0"),
        ("HMMA.16816.F16 R0, R4, R8, R0", "R0 R1", "R4 R5 R6 R7 R8 R9 R0 R1"),
    ],
)
def test_an_instructions_registers_are_known(text, writes, reads):
    assert (parse(text).writes, parse(text).reads) == (set(writes.split()), set(reads.split()))


def listing_of(*rows):
    return [Instruction(16 * at, text, parse(text), stalls) for at, (text, stalls) in enumerate(rows)]


def causes_in(listing):
    return {found.cause: round(found.samples) for found in blame(listing, Flow(listing))}


def test_a_load_reaches_the_cases_of_a_jump_table():
    rows = ["LDG.E R4, [R2.64]", "BRX R6 -0x20", "MOV R4, RZ", "EXIT"]

    assert causes_in(listing_of(*((text, {}) for text in rows), ("FMUL R5, R4, R4", {"long_sb": 9}))) == {0: 9}


def test_a_full_queue_is_blamed_on_what_fills_it_in_the_same_loop():
    listing = listing_of(("LDS R1, [R0]", {}), ("S2R R2, SR_TID.X", {"mio": 100}), ("LDS R3, [R0]", {}))
    listing += [Instruction(48, "@P0 BRA 0x10", parse("@P0 BRA 0x10"))]
    listing[0].transfers, listing[2].transfers = 1000, 9

    assert causes_in(listing) == {1: 10, 2: 90}


@pytest.mark.parametrize(("memory_bytes", "gain"), [(32_000, 1 / 0.9), (64_000, 2 / 0.9)])
def test_coalescing_beats_a_saturated_memory_only_by_the_excess_that_reached_it(memory_bytes, gain):
    listing = listing_of(("LDG.E R4, [R2.64]", {}), ("FMUL R5, R4, R4", {"long_sb": 1000}))
    listing[0].transfers, listing[0].excess = 8000, 7000
    launch = Launch("kernel", duration_us=1, dram_pct=90, dram_bytes_per_s=memory_bytes * 1e6)

    (tip,) = advise(find_causes(listing, Sources({}), ("kernel",)), launch)

    assert (tip.rule, tip.max_speedup) == ("uncoalesced_access", pytest.approx(gain))


FORMS = ["{0}LDG.E R{1}, [R{2}.64]", "{0}LDS R{1}, [R{2}]", "{0}FADD R{1}, R{2}, R{1}", "{0}STG.E [R{1}.64], R{2}"]
FORMS += ["{0}BRA {3:#x}", "{0}CALL.REL {3:#x}", "{0}RET.REL R{1}", "{0}EXIT", "BRX R{1}", "BAR.SYNC 0x0"]
FORMS += ["DEPBAR.LE SB{1}, 0x0", "LDGSTS [R{1}], [R{2}.64]", "NEW R{1}, R{2}", "{0}", ""]
GUARDS, NUMBERS = st.sampled_from(["", "@P0 ", "@!P0 "]), st.integers(0, 3)
TEXTS = st.builds(str.format, st.sampled_from(FORMS), GUARDS, NUMBERS, NUMBERS, st.sampled_from(range(0, 208, 16)))
REASONS = st.sampled_from(["long_sb", "short_sb", "wait", "barrier", "mio", "lg", "drain", "branch_resolving", "new"])
ROWS = st.tuples(TEXTS, st.dictionaries(REASONS, st.integers(1, 99), max_size=2), NUMBERS, st.integers(0, 2**17))


@given(st.lists(ROWS, max_size=12), st.booleans())
def test_no_sample_is_lost_or_counted_twice_in_any_control_flow(rows, has_controls):
    listing = listing_of(*(row[:2] for row in rows))
    for instruction, (_, _, executed, bits) in zip(listing, rows, strict=True):
        instruction.executed, instruction.control = executed, Control.of(bits) if has_controls else None
        instruction.calls = (Place("k.cu", 1), Place("k.cu", 2))[: bits % 3]

    causes = find_causes(listing, Sources({}), ("kernel",))

    assert causes.stalled == pytest.approx(sum((Counter(row[1]) for row in rows), Counter()).total())


@given(st.binary(max_size=200))
def test_damaged_bytes_give_no_cubin_and_no_error(data):
    assert find_code(data, "kernel") == ([], 0)
    assert all(not result.cubin for result in read_report(MAGIC + data).results)


def test_a_short_kernel_that_runs_often_is_hotter_than_a_long_one_that_ran_once():
    launches = [{"Kernel Name": "long", "gpu__time_duration.sum": "9,000"}]
    launches += [{"Kernel Name": "short", "gpu__time_duration.sum": "1000"}] * 3

    assert rank(launches, thinned=True) == [(16_000, 16, 3), (9_000, 1, 0)]
    assert rank(launches, thinned=False) == [(9_000, 1, 0), (3_000, 3, 3)]


@pytest.mark.parametrize(
    ("path", "text"),
    [
        ("k.py", "TOKEN = 'secret'\n@jit\ndef scale(x):\n    y = x\n    return y\nlater = 1\n"),
        ("k.cu", 'auto t = "secret {";\n// }\n__global__ void __launch_bounds__(64) scale(int x) {\n{ x; }\n}\nint b;'),
    ],
)
def test_only_the_kernels_own_function_is_kept_of_its_file(path, text):
    assert [(line["number"], line["function"]) for line in excerpt(path, text, {4})] == [
        (n, "scale") for n in (3, 4, 5)
    ]


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("/usr/local/cuda/bin/../targets/x86_64-linux/include/sm_32_intrinsics.hpp", True),
        ("/apps/cuda/12.4/include/cuda_fp16.hpp", True),
        ("/opt/env/lib64/python3.11/site-packages/triton/language/standard.py", True),
        ("/home/me/cuda-kernels/include/tile.cuh", False),
        ("/usr/src/app/csrc/cuda/include/tile.cuh", False),
        ("/home/me/ml-packages/kernels.py", False),
    ],
)
def test_a_projects_own_files_are_not_taken_for_a_librarys(path, expected):
    assert is_library(path) is expected


def test_a_long_kernel_is_shown_around_its_largest_shares():
    sources = Sources({"/p/k.cu": [SavedLine(number, "x;", "k") for number in range(1, 500)]}, "/p")

    (file,) = sources.annotate("k", "stalls", {Place("/p/k.cu", 100): 3, Place("/p/k.cu", 300): 1}, 4)

    assert [line.number for line in file.lines] == [*range(98, 103), *range(298, 303)]
    assert file.listing.splitlines()[2:6] == [
        " 75.0%   100  x;",
        "         101  x;",
        "         102  x;",
        "           …",
    ]


@pytest.mark.parametrize("count", ["1200", "1,200", "1.200", "1\u202f200", "1,200.00"])
def test_a_count_of_samples_is_the_same_in_every_locale(tmp_path, count):
    page = io.StringIO()
    csv.writer(page, quoting=csv.QUOTE_ALL).writerows([["Address", "Source", "stall_math"], ["0x0", "NOP", count]])
    (tmp_path / "page.csv").write_text(page.getvalue(), "utf-8")

    assert analyze(tmp_path / "page.csv").facts["stall_causes"][0][0]["samples"] == 1200


def test_a_report_without_samples_still_gives_its_metrics_and_says_why(tmp_path):
    metrics = '"ID","Kernel Name","gpu__time_duration.sum"\n"","","ns"\n"0","k","5000"\n'
    kernel = {"total_ns": 5000, "launches": 1, "metrics_page": metrics, "source_page": "", "lines_page": ""}
    kernel |= {"controls": [], "inlined": {}, "stack": []}
    export = {"stall_samples": 1, "root": "", "launches": 1, "kernel_count": 1, "total_ns": 5000, "thinned": False}
    (tmp_path / "stalls.json").write_text(json.dumps(export | {"kernels": [kernel], "files": {}}))

    analysis = analyze(tmp_path / "stalls.json")

    assert (analysis.facts["duration_us"], analysis.advice, analysis.sources) == ([5], [], [])
    assert "nsight.no_samples" in [remark.code for remark in analysis.remarks]


@pytest.mark.parametrize("text", ['{"stall_samples": 1, "kernels": [', '{"kernel_accesses": 1, "kernels": 3}'])
def test_a_damaged_export_is_called_so(tmp_path, text):
    (tmp_path / "saved.json").write_text(text)

    with pytest.raises(UsageError) as caught:
        analyze(tmp_path / "saved.json")

    assert caught.value.kind == "cut_off"
