"""`sweep`: the grid, where its points run, going on from where it stopped, and what the note concludes."""

import asyncio
import json
import re
import shlex
import shutil
import signal

import pytest

from agent import LabError
from agent.core import catalog
from agent.core.spec import RunSpec
from agent.core.store import RunStore
from agent.core.workspace import Workspace
from agent.notes.export import findings_csv
from agent.workflows.studies.study import StudyStopped
from agent.workflows.studies.sweep.grid import Grid
from support import eventually

KIT = """
    from gpuexp import experiment
    @experiment(minimum={"width": 1})
    def main(lab, depth: int, width: int = 1, ops: tuple[int, ...] = (1,), mode: str = "a"):
        lab.finding("rate_tok_s", depth * sum(ops) + lab.seed)
"""
# Its loss is lowest at lr 2. It fails where a file tells it to.
TRAIN = """
    import json, os, sys
    lr = float(sys.argv[-1])
    assert not os.path.exists(os.path.expanduser(f"~/fail-{lr:g}"))
    json.dump({"lr": lr, "score": lr, "val_loss": (lr - 2) ** 2}, open("results.json", "w"))
"""
# Says where it runs, and waits for a gate of its own or for the common one.
GATED = """
    import json, os, sys, time
    gate, n = sys.argv[1], sys.argv[-1]
    with open(gate + ".starts", "a") as starts:
        starts.write(f"{n}@{os.environ.get('CUDA_VISIBLE_DEVICES')}\\n")
    while not (os.path.exists(gate) or os.path.exists(gate + n)):
        time.sleep(0.02)
    import atexit; atexit._clear()  # With no report at its exit, it keeps the GPU that it was given.
    json.dump({"loss": int(n)}, open("r.json", "w"))
"""


def grid(user, program, parameters, gpus=None, **options):
    user.write("kit.py", KIT)
    user.write("plain.py", "")
    script = catalog.find(Workspace(user.root), str(user.root / program))
    made = Grid(script, RunSpec(**options), parameters, gpus, [])
    return [made.spec(point) for point in made.points]


def gated(user, values, *more):
    user.write("gated.py", GATED)
    return ["sweep", "gated.py", "--set", f"n={values}", *more, "--", user.shared / "gate"]


def started(user):
    return sorted(start.partition("@")[0] for start in user.starts())


def test_commas_outside_brackets_part_the_points_and_equal_values_are_one(user):
    points = grid(user, "kit.py", {"depth": "2，2.0", "ops": "[1,10],5", "mode": '"a,b",c', "seed": "7"})

    assert [(point.parameters["ops"], point.parameters["mode"]) for point in points] == [
        ([1, 10], "a,b"), ([1, 10], "c"), ([5], "a,b"), ([5], "c"),
    ]  # fmt: skip
    assert {(point.parameters["depth"], point.seed) for point in points} == {(2, 7)}


def test_a_plain_script_gets_options_or_fills_placeholders(user):
    shared = {"arguments": ["out-{size}-{gpus}", "{}"], "env": {"THREADS": "{t}"}}
    first, second = grid(user, "plain.py", {"lr": "0.10,-1e-3", "size": "big", "t": [4]}, "2", **shared)

    assert first.arguments == ["out-big-2", "{}", "--lr", "0.10"] and second.arguments[2:] == ["--lr=-1e-3"]
    assert (first.env, first.gpus, first.parameters) == ({"THREADS": "4"}, 2, {})


@pytest.mark.parametrize(
    ("program", "asked", "said"),
    [
        ("kit.py", {"parameters": {"depth": "1,2", "width": "1,0"}}, "below the minimum"),
        ("kit.py", {"parameters": {"depth": "1,x"}}, "'x' is not an int"),
        ("kit.py", {"parameters": {"dept": "1,2"}}, "Did you mean 'depth'"),
        ("kit.py", {"parameters": {"width": "1,2"}}, "depth needs a value"),
        ("kit.py", {"parameters": {"depth": "1", "ops": "[1,2"}}, "brackets"),
        ("kit.py", {"parameters": {"depth": ","}}, "no values"),
        ("plain.py", {}, "nothing to sweep"),
        ("plain.py", {"parameters": {"a": range(10**9)}}, "more than 1,000 points"),
        ("plain.py", {"parameters": dict.fromkeys("abcdefghijklmnopqrstuvwxyz", "1,2")}, "more than 1,000 points"),
        ("plain.py", {"parameters": {"--lr": "1,2"}}, "dashes"),
        ("plain.py", {"parameters": {"hf-token": "abc"}}, "would show"),
        ("plain.py", {"parameters": {"rate": "1,2"}, "arguments": ["{rat}"]}, "Did you mean 'rat'"),
        (None, {"parameters": {"n": "1,2"}, "command": "echo ${n}"}, "has no {n}"),
        ("plain.py", {"gpus": "1,two"}, "whole numbers"),
        ("plain.py", {"gpus": "0,1"}, "whole numbers"),
        ("plain.py", {"gpus": [1, 2]}, "uses its CPU"),
        ("plain.py", {"gpus": "1", "host": "local,absent"}, "no host named"),
        ("plain.py", {"gpus": "1", "memory": "1G"}, "for Slurm"),
        ("plain.py", {"gpus": "1", "profile": "torch"}, "takes no profile"),
        ("plain.py", {"gpus": "1", "cancel": True}, "No such sweep"),
        ("broken.py", {"parameters": {"n": "1,2"}}, "syntax error"),
    ],
)
async def test_a_wrong_sweep_is_refused_before_any_point_starts(user, service, program, asked, said):
    for name, source in {"kit.py": KIT, "plain.py": "", "broken.py": "print("}.items():
        user.write(name, source)

    with pytest.raises(LabError, match=re.escape(said)):
        await service.sweep(program, **asked)

    assert not (user.root / "notebook/runs").exists() and not (user.root / "notebook/experiments").exists()


async def test_a_sweep_retries_only_what_failed_and_writes_one_note(user, service):
    user.profile("local", price_per_hour=3600)
    user.write("train.py", TRAIN)
    (user.home / "fail-2").touch()

    first = await service.sweep("train.py", parameters={"lr": [1, 2]})
    assert first.failed == ["lr=2"] and first.best is None and "fewer than two" in user.read(first.note)

    (user.home / "fail-2").unlink()
    user.write(first.note, (user.read(first.note) + "Mine.").encode())
    second = await service.sweep("train.py", parameters={"lr": "1,2"})

    note, shown = user.read(second.note), second.as_json()
    assert second.earlier == ["lr=1"] and len(await service.runs()) == 3 and note.endswith("Mine.")
    assert (shown["best"]["label"], shown["best"]["key"], shown["best"]["confirmed"]) == ("lr=2", "val_loss", False)
    assert "unconfirmed" in note and "compare 'train.py --lr 1' 'train.py --lr 2'" in note
    assert shown["cost"] == pytest.approx(sum(run["wall_s"] for run in shown["runs"]))
    assert all(run.id in note and run.device.name in note for run in second.runs.values())
    notes = user.root / "notebook/experiments"
    assert all((notes / link).is_file() for link in re.findall(r"\]\((.+?)\)", note)) and "](plots/" in note
    assert [path.name for path in notes.glob("*.md")] == ["sweep-train-lr.md"]
    assert not (user.root / "MEMORY.md").exists()

    exported = findings_csv(list(second.runs.values()), service.workspace).decode().splitlines()
    assert {line.rpartition(",")[2] for line in exported} == {"set.lr", "1", "2"}

    async def problems(**options):
        found = await service.audit(**options)
        assert found["unchecked"] == []
        return [(problem["kind"], problem["file"]) for problem in found["problems"]]

    assert await problems() == []
    user.write(second.note, note.replace("`lr=2`, with the lowest", "`lr=1`, with the lowest").encode())
    assert await problems() == [("mismatch", second.note)]
    assert await problems(fix=True) == [] and user.read(second.note) == note

    await service.forget(second.best.run.id)
    assert "fewer than two" in user.read(second.note) and "retracted" in user.read(second.note)
    assert await problems() == []
    await service.forget(second.best.run.id, undo=True)
    assert user.read(second.note) == note

    for run in second.runs.values():
        shutil.rmtree(user.root / run.dir)
    assert await problems(fix=True) == [] and "There are no findings" in user.read(second.note)


@pytest.mark.slow
async def test_the_note_follows_wait_verify_and_an_edited_module(user, service):
    user.write(
        "train.py", "import json, sys, model; json.dump({'损失': model.loss(sys.argv[-1])}, open('r.json', 'w'))"
    )
    user.write("model.py", "import os\ndef loss(text): return len(text) + os.path.exists(os.path.expanduser('~/off'))")

    async def sweep(**options):
        return await service.sweep("train.py", parameters={"text": ["a b", 'it\'s "so"']}, timeout_s=500, **options)

    async def note():
        found = await service.audit()
        assert found["problems"] == found["unchecked"] == []
        return user.read(first.note)

    first = await sweep(detach=True)
    await service.wait_all()
    assert "**Best point:** `text='a b'`" in await note()
    confirmed = user.json(*shlex.split(re.search(r"gpu-experiment (compare .*)", await note())[1]))
    assert [(f["a"], f["b"], f["verdict"]) for f in confirmed["findings"]] == [(9, 3, "better")]
    assert (await service.stored("last")).timeout_s == 500

    (user.home / "off").touch()
    done = await service.verify(first.runs["text='a b'"].id)
    assert "did not reproduce this point" in await note()
    await service.forget(done["reruns"][0])
    assert "reproduce" not in await note()

    user.write("model.py", "loss = len")
    assert "changed since the points ran: `model.py`" in await note()
    assert (await sweep()).earlier == [] and "Stale" not in await note()


@pytest.mark.slow
async def test_a_grid_grows_is_ranked_again_and_repeats_only_when_asked_or_edited(user, service):
    async def sweep(values, **options):
        return await service.sweep("train.py", parameters={"lr": values}, **options)

    user.write("train.py", TRAIN)
    await sweep("1,2")
    assert (await sweep("1,2,3", dry_run=True)).earlier == ["lr=1", "lr=2"]

    wrong = user.error("sweep", "train.py", "--set", "lr=1,2", "--set", "lr=3", "--best", "scor")
    assert "Did you mean 'score'" in wrong["hint"] and len(await service.runs()) == 2

    note = user.read((await sweep("1,2,3", best="score:max", lang="zh")).note)
    again = user.type(*shlex.split(re.search(r"gpu-experiment (sweep .*)", note)[1])).stdout
    assert "尚未确认" in note and "3 of them earlier" in again and "lr=3, with the highest score" in again

    assert (await sweep("1,2", fresh=True, dry_run=True)).runs == {}
    user.write("train.py", TRAIN + "    pass")
    assert (await sweep("1,2")).earlier == [] and len(await service.runs()) == 5
    assert "two dashes" in user.error("sweep", "train.py", "--set", "lr=1,", "2")["message"]


@pytest.mark.slow
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_the_same_command_follows_the_point_in_flight(user, how):
    words = gated(user, "1,2,3")
    user.open_gate("gate1")
    client = user.start(*words)
    eventually(lambda: len(user.starts()) == 2)
    assert user.error(*words)["kind"] == "sweep_running"
    client.send_signal(how)
    assert ("same command" in user.finish(client, None).stderr) == (how == signal.SIGINT)

    client = user.start("--workspace", user.root, *words[:-2], "--json", *words[-2:])
    assert b"succeeded earlier" in client.stderr.readline() + client.stderr.readline()
    user.open_gate()
    points = json.loads(user.finish(client).stdout)["points"]

    assert started(user) == ["1", "2", "3"] and [point["earlier"] for point in points] == [True, False, False]


@pytest.mark.slow
def test_points_fill_the_free_gpus_and_hosts_and_unlike_devices_are_named(user, gpus, box):
    gpus.show({}, {})
    user.write(user.shared / "gate.starts", "").chmod(0o666)  # The box's account adds to it too.
    client = user.start(*gated(user, "1,2,3,4", "--host", "local,box", "--json"))
    eventually(lambda: len(user.starts()) == 3)
    assert {start.partition("@")[2] for start in user.starts()} > set(gpus.uuids) and len(user.json("runs")) == 3

    user.open_gate()
    sweep = json.loads(user.finish(client).stdout)

    assert {point["host"] for point in sweep["points"]} == {"local", "box"} and started(user) == list("1234")
    assert sweep["best"]["across_devices"] and len(sweep["best_by_device"]) == 2
    assert "different devices" in user.read(sweep["note"])


@pytest.mark.slow
async def test_a_host_that_another_run_holds_or_that_is_off_is_passed_over(user, service, box):
    user.profile("other", device="cpu", workdir=str(user.shared / "other"))
    user.write("gated.py", GATED)
    user.write("plain.py", "")
    await service.run("gated.py", arguments=[str(user.shared / "gate"), "1"], detach=True)
    user.await_start()
    box.stop()

    sweep = await service.sweep("plain.py", "local,box,other", {"n": "1,2"})
    assert [run.host for run in sweep.runs.values()] == ["other", "other"]

    with pytest.raises(StudyStopped) as stop:
        await service.sweep("plain.py", "box,other", each_host=True)
    assert list(stop.value.result.runs) == ["host=other"]
    box.start()
    both = await service.sweep("plain.py", "box,other", each_host=True)
    assert (both.earlier, both.runs["host=box"].host) == (["host=other"], "box")


@pytest.mark.slow
async def test_points_that_went_with_their_box_run_again(user, service, box):
    user.write("gated.py", GATED)
    asked = {"parameters": {"n": "1,2"}, "arguments": [str(user.shared / "gate")], "host": "box"}
    queued = await service.sweep("gated.py", **asked, detach=True)
    user.await_start()
    box.stop()
    assert "not finished" in user.error(*gated(user, "1,2", "--host", "box"), status=3)["hint"]

    box.start()
    user.open_gate()
    sweep = await service.sweep("gated.py", **asked)

    assert sweep.best.point.label == "n=1" and sweep.runs["n=1"].id != queued.runs["n=1"].id


@pytest.mark.slow
async def test_detach_queues_every_point_and_cancel_ends_them(user, service):
    async def sweep(**options):
        given = {"parameters": {"n": "1,2,3"}, "arguments": [str(user.shared / "gate")]}
        return list((await service.sweep("gated.py", **given, **options)).runs.values())

    user.write("gated.py", GATED)
    queued = await sweep(detach=True)
    user.await_start()

    assert [run.id for run in await sweep(detach=True)] == [run.id for run in queued] and len(queued) == 3
    assert {run.state for run in await sweep(cancel=True)} == {"cancelled"}
    user.open_gate()
    assert {run.state for run in await sweep()} == {"succeeded"}


@pytest.mark.slow
def test_a_sweep_over_gpus_has_its_efficiency_and_knee(user):
    source = "import json, os\njson.dump({'rows_per_s': min(int(os.environ['WORLD_SIZE']), 2)}, open(%r, 'w'))"
    user.write("ranks.py", source.replace("%r", "os.environ['RANK'] + '.json'"))

    sweep = user.json("sweep", "ranks.py", "--gpus", "4,1,2", "--torchrun")

    (curve,) = sweep["scaling"]
    assert [(step["gpus"], step["efficiency"]) for step in curve["steps"]] == [(1, 1), (2, 1), (4, 0.5)]
    assert curve["knee"] == 2 and "the knee is at 2 process(es)" in user.read(sweep["note"])


@pytest.mark.slow
async def test_too_few_gpus_for_the_largest_point_starts_none(user, service, gpus):
    user.write("plain.py", "")

    with pytest.raises(LabError, match="needs 2 GPUs"):
        await service.sweep("plain.py", gpus=[1, 2])

    assert await service.runs() == []


@pytest.mark.slow
def test_slurm_gets_every_point_at_once(user, cluster):
    client = user.start(*gated(user, "1,2,3", "--host", "cluster", "--cpus", "1", "--json"))
    eventually(lambda: sum(bool(run.job_id) for run in RunStore(Workspace(user.root)).newest_first()) == 3)

    user.open_gate()
    sweep = json.loads(user.finish(client).stdout)

    assert len({run["job_id"] for run in sweep["runs"]}) == 3 and sweep["best"]["label"] == "n=1"
    assert sweep["best"]["confirm"].endswith(" --cpus 1")


@pytest.mark.slow
async def test_an_experiments_tuples_are_swept_and_a_commands_values_stay_text(user, service):
    user.write("kit.py", KIT)
    odd = ["a b; touch hit", "$(touch hit)|*"]

    kit, command = await asyncio.gather(
        service.sweep("kit.py", parameters={"depth": 3, "ops": [(1, 2), (5,)]}),
        service.sweep(command="echo {word} > said", parameters={"word": odd}),
    )

    assert (kit.best.point.label, kit.best.finding.value) == ("ops=[5]", 15) and "'kit.py depth=3" in kit.confirm
    assert [user.read(f"{run.dir}/files/said").strip() for run in command.runs.values()] == odd
    assert r"\$(touch hit)\|\*" in user.read(command.note)


async def test_a_point_that_diverged_is_named_and_never_best(user, service):
    user.write("train.py", TRAIN.replace("(lr - 2) ** 2", "float('nan') if lr > 8 else lr"))

    sweep = await service.sweep("train.py", None, {"lr": [9, 2, 1]}, allow_crashes=True)
    said = user.read(sweep.note)
    hopeless = await service.sweep("train.py", None, {"lr": [9, 10]}, allow_crashes=True)
    strict = await service.sweep("train.py", None, {"lr": [9, 1]}, fresh=True)

    assert (sweep.objective.key, sweep.best.point.label) == ("val_loss", "lr=1")
    assert "`lr=9`: `val_loss` is NaN or infinite" in said
    assert hopeless.best is None and len(hopeless.gaps) == 2
    assert strict.failed == ["lr=9"] and "--allow-crashes" in sweep.confirm


async def test_cancelling_each_run_of_a_detached_sweep_updates_its_note(user, service):
    user.write("a.py", "import time; time.sleep(60)")
    found = await service.sweep("a.py", parameters={"x": [1, 2]}, detach=True)

    for run in reversed(found.runs.values()):
        await service.cancel(run.id)

    states = re.findall("running|queued|cancelled", user.read(found.note))
    assert set(states) == {"cancelled"}
