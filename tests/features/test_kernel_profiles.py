"""`--profile stalls` and `--profile accesses`, and `analyze` on the reports that come with Nsight Compute."""

import importlib.util
import json
import os
import re
import shutil
import subprocess

import pytest

from agent.core.errors import UsageError
from agent.results.analysis import analyze
from support import CHECKOUT, need
from support.nsight import find_ncu, shares, with_python_stack

KERNELS = CHECKOUT / "tests/data/kernels"
# Only collecting needs a GPU. So this has the real ncu check the options, runs the program, and leaves a real report.
COLLECTOR = """#!/bin/bash
[[ $1 == --import || $1 == --help ]] && exec "$REAL" "$@"
options=()
while [[ $1 != bash ]]; do options+=("$1"); shift; done
"$REAL" "${options[@]}" true 2>&1 | grep ERROR | grep -vE 'driver|application returned' && exit 9
if [[ $REFUSAL ]]; then echo "$REFUSAL"; else "$REAL" --import "$RECORDED" --export "${options[-1]}"; fi
"$@"
"""


@pytest.fixture
def report(monkeypatch):
    """Puts ncu on the PATH, and finds one of its sample reports."""
    ncu, samples = find_ncu()
    monkeypatch.setenv("PATH", f"{ncu.parent}:{os.environ['PATH']}")
    return lambda name: next(samples.glob(f"*/{name}.ncu-rep"))


@pytest.fixture
def triton():
    need(importlib.util.find_spec("triton"), "Triton")


def line_of(tip):
    return int(tip.place.rpartition(":")[2])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("faulty", "fixed", "rule", "source"),
    [
        ("transposeCoalesced", "transposeNoBankConflicts", "bank_conflicts", "= tile[threadIdx.x]"),
        ("addConstDouble3", "addConstDouble", "uncoalesced_access", "double3 a = d_in"),
        ("sobelDouble", "sobelFloat", "double_precision", "(FLOAT_T)9."),
    ],
)
def test_nvidias_faulty_kernel_is_caught_at_its_line_and_its_fix_is_not(report, faulty, fixed, rule, source):
    before, after = analyze(report(faulty)), analyze(report(fixed))

    tip, (file,) = before.advice[0], before.sources
    assert tip.rule == rule
    assert source in next(line.text for line in file.lines if line.number == line_of(tip))
    assert tip.max_speedup == pytest.approx(before.facts["duration_us"][0] / after.facts["duration_us"][0], rel=0.3)
    assert sum(shares(before).values()) == pytest.approx(1, abs=0.001)
    assert rule not in [tip.rule for tip in after.advice]
    assert before.remarks + after.remarks == []


@pytest.mark.slow
def test_a_saved_page_and_a_machine_without_nvdisasm_find_the_same_lines(report, tmp_path, monkeypatch):
    path, page = report("sobelDouble"), tmp_path / "source.csv"
    command = ["ncu", "--import", path, "--page", "source", "--csv", "--print-source", "cuda,sass"]
    page.write_bytes(subprocess.run(command, capture_output=True, check=True).stdout)
    whole = analyze(path)
    (tmp_path / "nvdisasm").write_text("#!/bin/sh\nexit 1")
    (tmp_path / "nvdisasm").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")

    from_page, not_inlined = analyze(page), analyze(path)

    assert shares(not_inlined) == shares(whole)
    assert [remark.code for remark in not_inlined.remarks] == ["nsight.no_nvdisasm"]
    assert shares(from_page) == pytest.approx(shares(whole), abs=0.02)


@pytest.mark.slow
def test_a_report_of_several_launches_ranks_its_kernels_by_their_total_time(report, tmp_path):
    names = ["addConstDouble3", "sobelDouble", *["addConstDouble3"] * 7]
    first, *others = (report(name).read_bytes() for name in names)
    (tmp_path / "all.ncu-rep").write_bytes(first + b"".join(other[8 + other[4] :] for other in others))

    analysis = analyze(tmp_path / "all.ncu-rep")

    assert [file.kernel for file in analysis.sources] == ["addConstDouble3", "Sobel<double>"]
    assert analysis.facts["launches"] == [8, 1]
    assert (analysis.advice[0].rule, line_of(analysis.advice[0])) == ("double_precision", 115)
    assert analysis.advice[0].max_speedup == pytest.approx((8 * 89.856 + 628) / (8 * 89.856 + 628 / 25), rel=0.01)


@pytest.mark.slow
def test_a_report_that_is_cut_off_or_has_no_ncu_says_what_to_do(report, tmp_path, monkeypatch):
    (tmp_path / "cut.ncu-rep").write_bytes(report("sobelDouble").read_bytes()[:5000])
    with pytest.raises(UsageError) as cut:
        analyze(tmp_path / "cut.ncu-rep")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    with pytest.raises(UsageError) as missing:
        analyze(report("sobelDouble"))

    assert (cut.value.kind, missing.value.kind) == ("cut_off", "wrong_form")
    assert "Install Nsight Compute" in missing.value.hint


def with_collector(user, **variables):
    user.write("bin/ncu", COLLECTOR).chmod(0o755)
    variables |= {"PATH": f"{user.root}/bin:{os.environ['PATH']}", "REAL": str(find_ncu()[0])}
    user.profile("local", env=variables, workdir=str(user.root.parent / "100%p"))  # ncu would take it for a macro.


@pytest.mark.slow
def test_a_profile_of_stalls_puts_the_annotated_source_in_the_note(user, report):
    frames = [("/opt/site-packages/triton/runtime/jit.py", 3), ("/project/train.py", 12)]
    recorded = user.write("recorded", with_python_stack(report("transposeCoalesced"), frames))
    with_collector(user, RECORDED=str(recorded))
    user.write("train.py", "import os; print(os.environ['NVCC_APPEND_FLAGS'], os.environ['TRITON_DISABLE_LINE_INFO'])")
    user.write("csv.py", "raise SystemExit('The export has loaded a module of the project.')")

    run = user.json("run", "train.py", "--profile", "stalls")

    assert run["advice"][0]["place"] == "train.py:12 → transposeCoalesced → sharedBankConflicts.cu:95"
    assert "-lineinfo 0" in user.read(f"{run['dir']}/log.txt")
    assert re.search(r"^ 6\d\.\d% +95 +odata\[indexOut", user.read(run["note"]), re.MULTILINE)
    (file,) = user.json("analyze", f"{run['dir']}/files/profile/stalls.json")["sources"]
    assert user.json("report", run["id"])["sources"] == [file]
    assert (file["file"], file["measure"]) == ("sharedBankConflicts.cu", "stalls")
    assert max(file["lines"], key=lambda line: line["share"])["number"] == 95


@pytest.mark.parametrize(
    ("refusal", "said"),
    [("==ERROR== ERR_NVGPUCTRPERM", "SYS_ADMIN"), ("==WARNING== No kernels were profiled.", "saw no kernel")],
)
def test_stalls_that_cannot_be_sampled_name_what_still_works(user, refusal, said):
    with_collector(user, REFUSAL=refusal)

    run = user.json("run", "--command", "seq 500", "--profile", "stalls", status=1)

    (advice,) = run["advice"]
    assert said in advice["action"]
    assert "--profile accesses" in advice["action"]


@pytest.mark.slow
def test_each_planted_access_is_found_at_its_line_and_shown_in_the_note(user, triton):
    source = user.write("planted.py", (KERNELS / "planted.py").read_bytes()).read_text()
    lines = enumerate(source.splitlines(), 1)
    planted = {(line.split("# ")[1], f"planted.py:{number}") for number, line in lines if "  # " in line}

    run = user.json("run", "planted.py", "--profile", "accesses")

    found = user.json("analyze", f"{run['dir']}/files/profile/accesses.json")
    patterns = {each["pattern"]: each for each in found["facts"]["patterns"]}
    assert sorted((each["pattern"], each["place"]) for each in found["facts"]["patterns"]) == sorted(planted)
    assert {rule: each["bytes"] for rule, each in patterns.items()} == {
        "out_of_bounds": 6 * 4,
        "masked_lanes": 32 * (1024 - 64) * 4,
        "uncoalesced_access": 32 * (64 - 8) * 32,
        "repeated_load": 3 * 4096 * 4,
        "wide_type": 4096 * 3,
        **dict.fromkeys(("dead_write", "redundant_write", "all_zero", "single_value"), 4096 * 4),
    }
    assert patterns["out_of_bounds"]["detail"] == "out[4090], program (15, 0, 0)"
    assert [tip["max_speedup"] for tip in run["advice"]] == [None] * 8
    assert re.search(r"^100\.0% +16 +values = tl\.load", user.read(run["note"]), re.MULTILINE)
    assert "not timings" in user.read(run["note"])
    assert len(json.dumps(user.json("tool", "analyze", '{"run_id": "last", "path": "profile/accesses.json"}'))) < 9000


@pytest.mark.slow
@pytest.mark.parametrize(("script", "arguments"), [("planted.py", ["fixed"]), ("ordinary.py", [])])
def test_fixed_and_ordinary_kernels_raise_nothing(user, triton, script, arguments):
    shutil.copy(KERNELS / script, user.root)

    run = user.json("run", script, "--profile", "accesses", "--lang", "zh", "--", *arguments)

    assert run["advice"] == []
    assert "不是计时" in user.read(run["note"])


@pytest.mark.slow
def test_a_run_that_skipped_programs_is_invalid_and_names_its_files_from_the_projects_top(user, triton):
    user.write("pyproject.toml", "[project]\nname = 'mine'\nversion = '1'\n")
    user.write("src/mine/planted.py", (KERNELS / "planted.py").read_bytes())
    script = """import itertools, sys, time
sys.path.insert(0, "../src")
import torch, triton
time.monotonic = itertools.count(step=61).__next__  # Each program seems to use up the interpreter's time.
import mine.planted
"""
    user.write("bench/run.py", script)

    run = user.json("run", "bench/run.py", "--profile", "accesses", "--cwd", "bench", status=1)

    assert (run["state"], run["advice"][0]["rule"]) == ("invalid", "programs_skipped")
    place = next(tip["place"] for tip in run["advice"] if tip["rule"] == "uncoalesced_access")
    assert place == "src/mine/planted.py:99 → row_sums → src/mine/planted.py:16"
    assert {file["file"] for file in user.json("report", run["id"])["sources"]} == {"src/mine/planted.py"}


def test_a_script_with_no_triton_kernel_is_told_which_mode_fits(user):
    user.write("plain.py", "print('ran')")
    user.write("broken.py", "import a_missing_module")

    plain, broken = (user.json("run", name, "--profile", "accesses", status=1) for name in ("plain.py", "broken.py"))

    assert [advice["rule"] for advice in plain["advice"]] == ["profiler_refused"]
    assert "--profile values" in plain["advice"][0]["action"]
    assert "a_missing_module" in broken["reason"]
    assert "Python file" in user.error("run", "--command", "true", "--profile", "accesses")["message"]
