"""A host-bound figure is marked wherever it is shown, and no other is."""

import csv
import io
import json

import pytest

from agent.interfaces.tools import TOOLS, Caller
from agent.results.records import Race
from agent.workflows.studies.compare.record import Terms
from agent.workflows.studies.compare.statistics import judge_races

# It writes the kit's records itself, which spares each run the import of torch. Two processes are never host-bound.
JOB = '''
    """Is it bound by the host?"""
    import json, os, sys

    def write(kind, **fields):
        if os.environ.get("RANK", "0") != "0":
            return
        with open("../.run/records.jsonl", "a") as file:
            file.write(json.dumps({"format": 1, "type": kind, **fields}) + "\\n")

    def mark(name):
        return {} if f'"{name}": 0' in sys.argv[-1] or os.environ.get("WORLD_SIZE") == "2" else {"host_bound": True}

    write("finding", key="step_ms", value=7, unit="ms", basis="measured", better="lower", **mark("finding"))
    write("finding", key="copy_ms", value=3, unit="ms", basis="measured")
    write("row", table="t", cells={"a": {"value": 5, "unit": "ms", **mark("cell")}, "b": {"value": 6, "unit": "ms"}})
    sys.exit()

    from gpuexp import Lab, experiment

    @experiment
    def main(lab: Lab, finding: int = 1, cell: int = 1) -> None: ...
'''
LEGEND = "waiting for the host"


@pytest.fixture(autouse=True)
def job(user):
    user.write("job.py", JOB)


@pytest.mark.parametrize(("lang", "mark", "legend"), [("en", "host-bound", LEGEND), ("zh", "受主机限制", "等待主机")])
async def test_the_mark_follows_the_figure_everywhere(user, service, lang, mark, legend):
    run = await service.run("job.py", lang=lang)
    await service.verify(run.id)

    note, memory, printed = user.read(run.note), user.read("MEMORY.md"), user.type("status", run.id).stdout
    for text in (note, memory, printed):
        assert f"7 ms {mark}" in text
        assert "3 ms" in text
        assert f"3 ms {mark}" not in text
        assert text.count(legend) == 1
    assert f"| 5 ms {mark} | 6 ms |" in note
    assert f"| 7 ms {mark} | 7 ms {mark} |" in note
    hit = next(hit for hit in (await service.search("step_ms"))["hits"] if hit["kind"] == "run")
    assert "7 ms host-bound" in hit["text"]
    assert hit["findings"][0]["host_bound"]
    reply = await TOOLS["run_status"].call(Caller(service), {"run_id": run.id})
    assert [finding["host_bound"] for finding in reply["findings"]] == [True, False]
    assert (await service.audit())["problems"] == []


async def test_the_legend_comes_only_with_a_mark_in_a_table_or_the_history(user, service):
    plain = await service.run("job.py", parameters={"finding": 0, "cell": 0})
    assert "host-bound" not in (user.read(plain.note) + user.read("MEMORY.md")).lower()

    bound = await service.run("job.py")
    tabled = await service.run("job.py", parameters={"finding": 0})
    assert user.read(f"{tabled.dir}/note.md").count(LEGEND) == user.read(tabled.note).count(LEGEND) == 1
    await service.run("job.py", parameters={"finding": 0, "cell": 0})
    history = user.read(plain.note).partition("## Other runs")[2]
    assert history.count("7 ms host-bound") == history.count(LEGEND) == 1

    compared = await service.compare(plain.id, bound.id)
    note = user.read(compared.note)
    assert "| 7 ms | 7 ms host-bound | 1x host-bound |" in note
    assert "| 3 ms | 3 ms | 1x |" in note
    assert LEGEND in note
    rows = csv.DictReader(io.StringIO(user.type("runs", "--csv").stdout.lstrip("\ufeff")))
    assert [(row["id"], row["key"]) for row in rows if row["host_bound"] == "True"] == [(bound.id, "step_ms")]


def test_a_sweep_marks_its_points_and_the_speed_ups_over_them(user):
    printed = user.type("sweep", "job.py", "--gpus", "1,2", "--torchrun").stdout
    sweep = user.json("sweep", "job.py", "--gpus", "1,2", "--torchrun")

    note = user.read(sweep["note"])
    assert "| 2 | 7 ms | 1.00x host-bound |" in note
    assert note.count(LEGEND) == 1
    assert "7 ms host-bound" in printed
    assert "50% at 2 host-bound" in printed
    assert [point["host_bound"] for point in sweep["points"]] == [True, False]


async def test_taking_the_mark_off_a_stored_run_is_an_edit_that_audit_undoes(user, service):
    run = await service.run("job.py")
    stored = json.loads(user.read(f"{run.dir}/run.json"))
    del stored["findings"][0]["host_bound"]
    user.write(f"{run.dir}/run.json", json.dumps(stored))

    assert "edited_run" in [problem["kind"] for problem in (await service.audit())["problems"]]
    assert (await service.audit(fix=True))["problems"] == []
    assert "7 ms host-bound" in user.read(run.note)
    # The seal that a run with no mark has had since before there was one.
    assert run.model_copy(update={"findings": run.findings[1:]}).findings_digest == "a0c17512b3c82ab0"


async def test_a_race_that_was_host_bound_in_one_process_is_marked(service):
    run = await service.run("job.py")
    races = [[Race(point="", names=["a", "b"], d=[0.0], host_bound=bound)] for bound in (False, True)]
    assert [entry.host_bound for entry in judge_races([run, run], races, Terms(), final=False)] == [True]
