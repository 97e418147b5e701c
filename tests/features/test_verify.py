"""`verify` reruns what was stored, and a run that contradicts MEMORY.md says so."""

import signal
from types import SimpleNamespace

import pytest

from agent import LabError
from agent.core.run import Device, Finding
from agent.notes.changes import judge, timings_of
from support.user import GATED

# Reports the next of the lines in a file that is not stored with it; the last one again and again.
NEXT = """
    import json, pathlib, sys
    queue = pathlib.Path(sys.argv[1])
    first, *rest = queue.read_text().splitlines()
    queue.write_text("\\n".join(rest or [first]))
    pathlib.Path("r.json").write_text(json.dumps(json.loads(first)))
"""
HELPED = """
    import helper, json, os, sys
    json.dump({"score": helper.X + int(sys.argv[1]) + int(os.environ["MORE"])}, open("r.json", "w"))
"""


@pytest.fixture
def reporting(user, service):
    async def run(*results, **options):
        user.write("job.py", NEXT)
        (user.shared / "queue").write_text("\n".join(results))
        return await service.run("job.py", arguments=[str(user.shared / "queue")], **options)

    return run


def verdicts(done):
    return {finding["key"]: finding["verdict"] for finding in done["findings"] if finding["key"] != "wall_time"}


def stand_in(*findings, device="A", disturbed=False):
    made = [Finding(**{"basis": "measured"} | finding) for finding in findings]
    return SimpleNamespace(findings=made, device=Device(kind="cpu", name=device), disturbed=disturbed)


async def test_the_stored_files_run_and_memory_shows_it(user, service):
    user.write("helper.py", "X = 100")
    script = user.write("job.py", HELPED)
    run = await service.run("job.py", arguments=["20"], env={"MORE": "3"})
    user.write("helper.py", "X = 900")
    script.unlink()

    done = await service.verify(run.id)

    assert verdicts(done) == {"score": "reproduced"} and done["findings"][0]["rerun"] == 123
    [line] = [line for line in user.read("MEMORY.md").splitlines() if line.startswith("- ")]
    assert "verified" in line and run.id in line and done["reruns"][0] not in line
    assert "## Verification" in user.read(run.note) and "Other runs" not in user.read(run.note)
    assert (await service.audit())["problems"] == []
    assert [hit["run_id"] for hit in (await service.search("score"))["hits"] if hit["kind"] == "run"] == [run.id]
    assert (await service.forget("last")).id == run.id and (await service.search("score"))["hits"] == []
    with pytest.raises(LabError, match="was retracted"):
        await service.verify("last")
    await service.forget("last", undo=True)
    await service.forget(done["reruns"][0])
    assert "verified" not in user.read("MEMORY.md")


async def test_a_changed_or_missing_value_does_not_reproduce(user, reporting):
    await reporting('{"acc": 0.91, "gone": 1, "count": 7}', '{"acc": 0.9101, "count": 7}', lang="zh")

    done = user.json("verify", "last", status=1)

    assert verdicts(done) == {"acc": "differs", "gone": "differs", "count": "reproduced"} and len(done["reruns"]) == 1
    assert "**未能复现**" in user.read("MEMORY.md") and "`acc` 0.91 " in user.read("MEMORY.md")


@pytest.mark.parametrize(("later", "verdict"), [((20, 10.5, 11), "reproduced"), ((20, 21, 22), "differs")])
@pytest.mark.slow
async def test_one_slow_process_does_not_refute_a_timing_but_three_do(service, reporting, later, verdict):
    run = await reporting(*(f'{{"step_ms": {ms}}}' for ms in (10, *later)))

    done = await service.verify(run.id)

    assert verdicts(done) == {"step_ms": verdict} and len(done["reruns"]) == 3


@pytest.mark.slow
async def test_a_rerun_that_fails_reproduces_nothing_and_bad_requests_start_none(user, service, reporting):
    run = await reporting('{"acc": 1}', "not JSON")

    done = await service.verify(run.id)

    assert (done["state"], done["verdict"]) == ("failed", "differs") and "not reproduced" in user.read("MEMORY.md")
    for options, said in [({"tolerance_pct": float("nan")}, "tolerance"), ({"varies": ["ac"]}, "Did you mean 'acc'")]:
        with pytest.raises(LabError, match=said):
            await service.verify("last", **options)
    user.write(f"{run.dir}/source/job.py", "edited")
    with pytest.raises(LabError, match="not what ran"):
        await service.verify(run.id)
    assert len(await service.runs()) == 2


async def test_a_note_says_when_its_run_contradicts_memory(user, service, reporting):
    first = await reporting('{"acc": 0.9, "step_ms": 10}')
    same = await reporting('{"acc": 0.9, "step_ms": 11}')
    other = await reporting('{"acc": 0.5, "step_ms": 11}')
    said = user.read(other.note)
    elsewise = await reporting('{"acc": 0.7}', env={"LR": "2"})

    assert [run.contradicts for run in (first, same, other, elsewise)] == [None, None, same.id, None]
    assert f"contradicts run {same.id[-8:]}" in said and "acc was 0.9 and is now 0.5" in said
    assert "step_ms was" not in said


@pytest.mark.parametrize(
    ("stored", "again", "how", "verdict"),
    [
        ({"key": "n", "value": 10**12}, {"value": 10**12 + 1}, {}, "differs"),
        ({"key": "loss", "value": 0.1 + 0.2}, {"value": 0.3}, {}, "reproduced"),
        ({"key": "loss", "value": 2.0}, {"value": 2.001}, {}, "differs"),
        ({"key": "loss", "value": 2.0}, {"value": 2.001}, {"device": "B"}, "reproduced"),
        ({"key": "loss", "value": 2.0}, {"value": 2.1}, {"device": "B"}, "differs"),
        ({"key": "loss", "value": 0}, {"value": 1}, {}, "differs"),
        ({"key": "t_ms", "value": 10}, {"value": 12.4}, {}, "reproduced"),
        ({"key": "t_ms", "value": 10}, {"value": 12.6}, {}, "differs"),
        ({"key": "tok_s", "value": 10}, {"value": 7.9}, {}, "differs"),
        ({"key": "t_ms", "value": 10}, {"value": 11}, {"device": "B"}, "unclear"),
        ({"key": "t_ms", "value": 10}, {"value": 30}, {"disturbed": True}, "unclear"),
        ({"key": "t", "value": 10, "low": 8, "high": 14}, {"value": 15, "low": 13, "high": 16}, {}, "unclear"),
        ({"key": "wall_time", "value": 0.1}, {"value": 1.5}, {}, "reproduced"),
        ({"key": "wall_time", "value": 0.1}, {"value": 2.5}, {}, "differs"),
    ],
)
def test_each_kind_of_finding_has_its_tolerance(stored, again, how, verdict):
    [judged] = judge(stand_in(stored), [stand_in({"key": stored["key"]} | again, **how)])

    assert judged.verdict == verdict


def test_timings_are_told_by_their_names_and_by_their_company():
    timed = ["latency.p50", "stepTimeMs", "tokens_per_s", "samples/sec", "TFLOPS", "前向耗时", "eval_runtime"]
    plain = ["accuracy", "timesteps", "items", "params", "loss", "batch_size", "rms"]
    assert timings_of(stand_in(*({"key": key, "value": 1.5} for key in timed + plain))) == set(timed)

    formula = {"key": "payback", "value": 1.5, "basis": "modelled"}
    assert timings_of(stand_in(formula)) == set()
    assert "payback" in timings_of(stand_in(formula, {"key": "step_ms", "value": 2}))


@pytest.mark.slow
async def test_an_experiment_reruns_with_its_stored_kit_parameters_and_seed(user, service):
    source = """
        import torch
        from gpuexp import Lab, experiment, units

        @experiment()
        def main(lab: Lab, n: int = 1, scale: float = 1.0) -> None:
            print("kit:", getattr(units, "MARK", "today"))
            lab.finding("draw", scale * torch.rand(n).sum().item())
    """
    user.write("experiments/draw.py", source)
    run = await service.run("draw", parameters={"n": 5}, seed=7)
    user.write("experiments/draw.py", source.replace("= 1.0", "= 2.0"))
    with (user.root / run.dir / "kit/gpuexp/units.py").open("a") as stored:
        stored.write("MARK = 'stored'\n")

    done = await service.verify(run.id)

    assert done["verdict"] == "reproduced"
    assert "kit: stored" in user.read(f"notebook/runs/{done['reruns'][0]}/log.txt")


@pytest.mark.slow
def test_a_command_with_data_and_a_resumed_run_verify_on_another_host(user, box):
    user.write("corpus/n.txt", "5")
    user.write("project/count.sh", 'n=$(( $(cat sets/a/n.txt) + $(cat ckpt || echo 0) )); echo $n >ckpt; echo "n=$n"')
    options = ("--root", "project", "--data", "corpus:sets/a", "--metric", r"n=n=(\d+)")
    user.json("run", "--command", "bash count.sh", *options)
    run = user.json("run", "--resume", "last")

    done = user.json("verify", "last", "--host", "box")

    assert (done["id"], done["host"], done["findings"][0]["rerun"]) == (run["id"], "box", 10)
    user.write("corpus/n.txt", "6")
    shown = user.type("verify", "last", status=1).stdout
    assert "not reproduced" in shown and "The data corpus has changed." in shown
    assert user.json("verify", "last", "--varies", "n")["verdict"] == "reproduced"
    assert user.json("audit")["stale"] == []


@pytest.mark.slow
def test_an_interrupted_verification_takes_up_its_rerun(user):
    user.write("gated.py", GATED)
    user.open_gate()
    run = user.json("run", "gated.py", "--", user.shared / "gate")
    for name in ("gate", "gate.starts"):
        (user.shared / name).unlink()
    client = user.start("verify", run["id"])
    user.await_start()
    assert user.error("verify", run["id"])["kind"] == "verifying"
    client.send_signal(signal.SIGINT)
    user.finish(client, 130)
    user.open_gate()

    done = user.json("verify", run["id"], status=None)

    assert done["reruns"][0] == user.starts()[0] and verdicts(done) == {"early": "reproduced"}


@pytest.mark.slow
def test_a_run_verifies_on_a_cluster(user, cluster):
    user.write("job.py", "import json; json.dump({'n': 3}, open('r.json', 'w'))")
    run = user.json("run", "job.py", "--host", "cluster", "--cpus", "1")

    done = user.json("verify", "last", status=None)

    assert verdicts(done) == {"n": "reproduced"} and user.json("status", done["reruns"][0])["slurm"] == run["slurm"]


async def test_a_contradiction_names_the_module_that_changed(user, service):
    user.write("job.py", HELPED)
    for value in (1, 2):
        user.write("helper.py", f"X = {value}")
        user.write("unused.py", f"X = {value}")
        run = await service.run("job.py", arguments=["0"], env={"MORE": "0"})

    assert run.warnings[0].text.endswith("Files that it uses have changed: helper.py.")


async def test_an_unknown_keyword_is_a_usage_error(service):
    with pytest.raises(LabError) as error:
        await service.verify("last", tolerance=5)

    assert error.value.kind == "usage"
