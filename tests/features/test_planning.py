"""`run --dry-run`, what runs cost, and `runs --csv`."""

import csv
import io
import json
import socket
from pathlib import Path

import pytest

from agent.core import catalog
from agent.core.store import RunStore
from agent.core.workspace import Workspace
from agent.notes.export import as_text
from agent.workflows import plan as planning

PEAKS = json.loads(Path(planning.__file__).with_name("peaks.json").read_text())["experiments"]
PEAK_MIB = PEAKS["gpu_benchmark"]["peak_bytes"] // 2**20


@pytest.fixture
def off():
    """The address of a box that is switched off: a port that is ours, where nothing listens."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield {"address": "127.0.0.1", "port": held.getsockname()[1]}


def test_every_experiment_of_the_course_has_its_peak(user):
    assert set(PEAKS) == set(catalog.group(Workspace(user.root), None))


async def test_a_catalog_experiment_fits_or_not_and_anything_else_is_unknown(user, service, gpus):
    async def memory(total_mib=16000, **options):
        gpus.show({"memory.total": total_mib})
        return (await service.plan("gpu_benchmark", **options))["memory"]

    answers = [await memory(total_mib) for total_mib in (4 * PEAK_MIB, PEAK_MIB + 100, PEAK_MIB - 100)]
    assert [(one["verdict"], one["fits"]) for one in answers] == [("fits", True), ("tight", None), ("too_large", False)]
    assert "larger points" in (await memory(80_000))["reason"] and "larger points" not in answers[0]["reason"]

    changed = await memory(parameters={"sizes": "[65536]"})
    assert (changed["fits"], changed["peak_bytes"]) == (None, None) and "another sizes" in changed["reason"]
    assert (await memory(size="quick"))["verdict"] == "unknown"
    user.write("experiments/gpu_benchmark.py", "")
    assert (await memory())["verdict"] == "unknown" and not (user.root / "notebook").exists()


async def test_a_box_that_is_off_is_planned_for_from_its_last_run(user, service, off):
    user.write("code/train.py", "import model")
    user.write("code/model.py", "#" * 100)
    user.write("corpus/a.txt", "abc")
    user.profile("local", price_per_hour=3600)
    run = await service.run("code/train.py")
    assert run.cost == pytest.approx(run.wall_s)
    assert (await service.plan("code/train.py"))["cost"]["estimate"] == pytest.approx(run.cost)
    assert (await service.plan("code/train.py", arguments=["more"]))["cost"]["estimate"] is None

    user.profile("a16", **off, price_per_hour=2)
    plan = await service.plan("code/train.py", "a16", data=["corpus"], timeout_s=1800)
    assert plan["problem"]["kind"] == "offline" and {"path": "source/model.py", "bytes": 100} in plan["bundle"]
    assert plan["data"] == [{"name": "corpus", "at": "corpus", "files": 1, "bytes": 3}]
    assert plan["cost"] == {"estimate": None, "from_run": None, "at_timeout": 1}

    unseen = (await service.plan("gpu_benchmark", "a16"))["memory"]
    assert unseen["fits"] is None and unseen["needed_bytes"] > unseen["peak_bytes"]
    run.host, run.device.kind, run.environment["memory_bytes"] = "a16", "cuda", unseen["needed_bytes"]
    RunStore(service.workspace).save(run)
    seen = (await service.plan("gpu_benchmark", "a16"))["memory"]
    assert (seen["fits"], seen["from_run"]) == (True, run.id)


@pytest.mark.slow
def test_a_busy_gpu_and_a_cluster_that_is_off_still_get_a_plan(user, gpus, off):
    gpus.show({}, processes=[(0, 1)])
    user.profile("site", **off, slurm={"gpu_type": "h100"})

    busy = user.type("run", "gpu_benchmark", "--dry-run").stdout
    site = user.type("run", "gpu_benchmark", "--dry-run", "--host", "site").stdout

    assert "could not start now" in busy and "Memory:  Fits" in busy and "gpu_benchmark.py" in busy
    assert "gpu_type=h100" in site and "Memory:  Unknown" in site and user.json("runs") == []


@pytest.mark.slow
def test_a_batch_gets_a_plan_for_each_experiment(user, gpus, off):
    gpus.show({"memory.total": PEAK_MIB - 100})
    user.profile("a16", **off)
    user.write("experiments/core/broken.py", "def (")

    found = user.json("run", "--group", "core", "--dry-run")
    shown = user.type("run", "--group", "core", "--dry-run", "--host", "a16").stdout

    assert {plan["experiment"]: plan["memory"]["fits"] for plan in found["plans"]}["gpu_benchmark"] is False
    assert [error["experiment"] for error in found["errors"]] == ["broken"]
    assert shown.count("Caution:") == 1 and "gpu_benchmark" in shown and not (user.root / "notebook").exists()


@pytest.mark.slow
def test_runs_and_batches_show_their_cost(user):
    user.write("experiments/mine/a.py", "")
    user.profile("local", price_per_hour=36000)
    shown = user.type("run", "a").stdout
    cost = f"{user.json('runs')[0]['cost']:.2f}"

    assert f"Cost:    {cost}" in shown and cost in user.type("runs").stdout.splitlines()[1]
    assert "Cost: " in user.type("run", "--group", "mine").stdout


@pytest.mark.parametrize(
    "text",
    [
        *("=1+1", "+a", "-a", "@a", "\t=a", " =a", "＝1", "'a", "#N/A", "007", "12345e67", "1,000", "5%", "TRUE"),
        *("3-4", "MARCH1", "1-Mar", "12:30", "2026年1月", "2026-01-02T03:04"),
    ],
)
def test_text_that_a_spreadsheet_would_run_or_convert_is_marked(text):
    assert as_text(text) == f"'{text}"


@pytest.mark.parametrize("text", ["吞吐量", "20261225-041500-run-12345e67", "a=b", "4k", "margin", "[1,10]", ""])
def test_other_text_is_left_alone(text):
    assert as_text(text) == text


async def test_csv_has_every_finding_of_every_run_that_succeeded(user, service):
    user.write("r.py", """import json; json.dump({"=cmd()": -1.5, '延迟,"a"': 2}, open("r.json", "w"))""")
    run, store = await service.run("r.py", arguments=["--api-key", "private"]), RunStore(service.workspace)
    for number in range(201):
        store.save(run.model_copy(update={"id": f"20200101-000000-r-{number}", "state": type(run.state).FAILED}))

    printed = user.type("runs", "--csv").stdout

    rows = list(csv.DictReader(io.StringIO(printed.removeprefix("\ufeff"))))
    assert printed.startswith("\ufeffid,") and [row["key"] for row in rows[3:]] == [""] * 201
    assert [(row["key"], row["value"]) for row in rows[:2]] == [('延迟,"a"', "2"), ("'=cmd()", "-1.5")]
    assert (rows[0]["id"], rows[0]["basis"], rows[0]["arguments"]) == (
        run.id,
        "reported",
        "'--api-key '***env.API_KEY***'",
    )
