"""`run --profile`, from the command line to the note."""

import json
import os
import shutil

import pytest

from support import CHECKOUT

# Stands in for Nsight, which needs a GPU: it runs the program, and exports a recorded report if the locale is C.
NSIGHT = """#!/bin/bash
if [[ $1 == export || $1 == --import ]]; then
    [[ $LC_ALL == C ]] || exit 1
    for word; do [[ ${word#--output=} == *.sqlite || $word == *-raw.csv ]] && cp "$RECORDED" "${word#--output=}"; done
    exit
fi
[[ -n $REFUSAL ]] && echo "$REFUSAL"
while [[ $1 != bash ]]; do shift; done
"$@"
"""


@pytest.fixture
def slow_scripts(user):
    shutil.copytree(CHECKOUT / "tests/data/slow_scripts", user.root, dirs_exist_ok=True)


@pytest.mark.slow
@pytest.mark.parametrize("host", ["local", "box"], indirect=True)
def test_a_profile_names_the_place_and_leaves_the_findings_alone(user, host, slow_scripts):
    plain = user.json("run", "slow_loader.py")
    before = user.read("MEMORY.md"), user.read(plain["note"])

    run = user.json("run", "--profile", "slow_loader.py")

    assert run["advice"][0]["rule"] == "input_pipeline"
    assert run["advice"][0]["max_speedup"] > 1
    assert (user.read("MEMORY.md"), user.read(plain["note"])) == before
    assert not run["remembered"]
    note = user.read(run["note"])
    assert "slow_loader.py" in run["advice"][0]["place"]
    assert "flame.png" in note
    assert "--profile torch" in note
    assert json.loads(user.read(f"{run['dir']}/files/profile/trace.json"))["traceEvents"]
    reply = user.json("tool", "analyze", json.dumps({"run_id": "last", "path": "profile/trace.json"}))
    assert reply["advice"][0]["place"] == run["advice"][0]["place"]
    assert len(json.dumps(reply)) < 8000


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["torch", "values"])
def test_a_catalog_experiment_is_profiled_and_remembers_nothing(user, mode):
    run = user.json("run", "gpu_gqa_decode", "--profile", mode, "--lang", "zh")

    assert "## 性能分析" in user.read(run["note"])
    assert not (user.root / "MEMORY.md").exists()
    assert user.json("tool", "update_memory", '{"run_id": "last"}')["remembered"] is False


def with_nsight(user, tool, **variables):
    user.write(f"bin/{tool}", NSIGHT).chmod(0o755)
    user.profile("local", env={"PATH": f"{user.root}/bin:{os.environ['PATH']}", **variables})


@pytest.mark.parametrize(("tool", "pattern"), [("nsys", "nsys/*.sqlite"), ("ncu", "ncu/rtx-3070-scan-raw.csv")])
def test_nsight_wraps_any_program_and_its_export_is_read(user, corpus, tool, pattern):
    with_nsight(user, tool, RECORDED=str(min(corpus.glob(pattern))), LC_ALL="POSIX")

    run = user.json(
        "run",
        "--command",
        "echo 'a b' $X $LC_ALL ${PYTHONPATH##*/}; exit 4",
        "--env",
        "X=c",
        "--profile",
        tool,
        status=1,
    )

    assert run["exit_code"] == 4
    assert "a b c POSIX source" in user.read(f"{run['dir']}/log.txt")
    assert "## Profile" in user.read(run["note"])


def test_a_missing_or_refusing_profiler_is_explained(user):
    user.write("train.py", "print('ran')")
    with_nsight(user, "ncu", RECORDED="/nonexistent", REFUSAL="==ERROR== ERR_NVGPUCTRPERM - no permission")

    refused = user.json("run", "train.py", "--profile", "ncu", status=1)
    missing = user.json("run", "train.py", "--profile", "nsys", "--setup", "PATH=/nonexistent", status=1)

    assert "SYS_ADMIN" in refused["advice"][0]["action"]
    assert "no nsys" in missing["advice"][0]["action"]
    assert "Python file" in user.error("run", "--command", "true", "--profile")["message"]
    assert "nsys" in user.error("run", "train.py", "--profile", "nsight")["message"]
