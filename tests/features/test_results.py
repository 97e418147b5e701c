"""A plain script's series are there in mid-run and afterwards, and its stored output can be read again."""

import json
import subprocess
import sys

import pytest

from agent import LabError
from support import eventually, on_hosts
from support.user import GATED

GROWING = """
    import os, sys, time
    def log(step):
        with open("metrics.csv", "a") as file:
            file.write(("step,val_loss\\n" if step == 1 else "") + f"{step},{1 / step}\\n")
        print(f"step {step}/4 loss {2 / step}", flush=True)
        open(sys.argv[1] + f".{step}", "w").close()
    for steps, gate in (((1, 2), ""), ((3,), "2"), ((4,), None)):
        for step in steps:
            log(step)
        while gate is not None and not os.path.exists(sys.argv[1] + gate):
            time.sleep(0.02)
"""
OVERFITS = """
    import sys
    for epoch, loss in enumerate({"a": (0.9, 0.2, 0.6), "b": (0.8, 0.5, 0.4), "c": (0.9, 0.1, "nan")}[sys.argv[-1]], 1):
        print(f"epoch {epoch} val_loss {loss}")
    print("We got", {"a": 0.71, "b": 0.82, "c": 0.1}[sys.argv[-1]], "on the hard set")
"""


@on_hosts("local", slow=["box", "container", "cluster"])
async def test_a_running_script_shows_its_step_values_and_time_left_and_each_new_point(user, service, host):
    run_id = user.start_gated(script=GROWING)
    eventually((user.shared / "gate.2").exists)

    latest = (await service.status(run_id)).latest
    held = await service.series(run_id)
    user.open_gate()
    eventually((user.shared / "gate.3").exists)
    new = (await service.series(run_id, ["val_loss"], after={"val_loss": held["val_loss"].count}))["val_loss"]

    assert (latest.step, latest.steps, latest.values) == (2, 4, {"val_loss": 0.5, "loss": 1})
    assert latest.seconds_left > 0
    assert (new.offset, list(new.steps), list(new.values)) == (2, [3], [1 / 3])
    assert "step 3 of 4" in user.type("status", run_id).stdout
    assert user.json("tool", "run_status", json.dumps({"run_id": run_id}))["latest"]["step"] == 3
    user.open_gate("gate2")
    run = await service.wait(run_id)
    assert list((await service.series(run_id))["val_loss"].steps) == [1, 2, 3, 4]
    assert not (user.root / run.dir / "live").exists()


async def test_a_spike_survives_at_every_zoom_and_the_whole_series_is_kept(user, service):
    user.write("job.py", "for i in range(1, 5001): print('step', i, 'loss', 500 if i == 1234 else 1 / i)")
    run = await service.run("job.py")

    whole, wide, near = [
        (await service.series(run.id, **options))["loss"]
        for options in ({}, {"points": 10}, {"points": 10, "between": (1200, 1300)})
    ]

    assert [len(one.values) for one in (whole, wide, near)] == [5000, pytest.approx(8, abs=2), pytest.approx(8, abs=2)]
    assert (max(wide.values), max(near.values)) == (500, 500)
    assert (near.steps[0], near.steps[-1]) == (1199, 1301)


@pytest.mark.slow
async def test_a_best_ranks_a_sweep_without_its_diverged_point_and_a_later_metric_needs_no_rerun(user, service):
    user.write("job.py", OVERFITS)

    async def best(key):
        sweep = await service.sweep("job.py", parameters={"x": ["a", "b", "c"]}, best=key, allow_crashes=True)
        return sweep.best.point.label, sweep.best.run.id

    (by_last, _), (by_best, run_id) = await best(None), await best("val_loss.best")
    await service.reread(run_id, {"hard": r"got (\S+)"})

    assert (by_last, by_best, (await best("hard:max"))[0]) == ("x=b", "x=a", "x=b")
    assert len(await service.runs()) == 3


async def test_a_best_can_be_kept_searched_compared_and_verified(user, service):
    user.write("job.py", OVERFITS)
    a, b = [await service.run("job.py", arguments=[x], keep=["val_loss.best"], name=x) for x in "ab"]

    (judged,) = (await service.compare(a.id, b.id, findings=["val_loss.best"])).findings
    verified = await service.verify(a.id)

    assert "`val_loss.best` 0.2 (at epoch 2)" in user.read("MEMORY.md")
    assert (judged.a, judged.b, judged.better) == (0.2, 0.4, "lower")
    assert (verified["findings"][0]["key"], verified["verdict"]) == ("val_loss.best", "reproduced")
    assert (await service.search("val_loss.best"))["hits"][0]["findings"][0]["key"] == "val_loss.best"


async def test_the_command_in_the_note_reads_an_ambiguous_line_from_the_stored_log(user, service):
    user.write("job.py", OVERFITS)
    run = await service.run("job.py", arguments=["a"])
    assert f"gpu-experiment reread {run.id[-8:]} --metric 'we_got=" in user.read(run.note)
    (offer,) = (await service.results(run.id))["unread"]

    with pytest.raises(LabError, match="matched no number"):
        await service.reread(run.id, {"typo": r"gto (\S+)"})
    first = user.json("reread", "last", "--metric", offer["metric"])["findings"][0]
    user.json("tool", "write_note", json.dumps({"run_id": "last", "metrics": {"again": r"got (\S+)"}}))

    assert (first["key"], first["value"], first["line"]) == ("we_got", 0.71, 4)
    assert "`we_got` 0.71 reported; `again` 0.71" in user.read("MEMORY.md")
    assert (await service.audit(check=True))["problems"] == []


async def test_rows_that_a_collected_file_had_before_are_not_this_runs(user, service):
    (user.shared / "all.csv").write_text("model,acc\nold,0.9\n")
    user.profile("local", collect=[f"{user.shared}/all.csv"])

    run = await service.run(command=f"printf 'a,0.5\\nb,0.6\\n' >> {user.shared}/all.csv")

    assert [finding.key for finding in run.findings] == ["a.acc", "b.acc", "wall_time"]
    assert [skip.code for skip in run.skipped] == ["earlier_rows"]


async def test_records_that_a_saved_list_had_before_are_not_this_runs(user, service):
    user.write("r.json", '[{"name": "old", "acc": 0.9}]')
    script = "import json; r = json.load(open('r.json')) + [dict(name='new', acc=0.5)]"
    user.write("job.py", f"{script}; json.dump(r, open('r.json', 'w'))")

    run = await service.run("job.py")

    assert [finding.key for finding in run.findings] == ["new.acc", "wall_time"]


async def test_settings_come_from_arguments_and_configurations_without_their_secrets(user, service):
    user.write("conf/a.yaml", "model: {depth: 3}\napi_key: planted0123456789\n")
    user.write("job.py", """open("r.json", "w").write('{"width": 8, "score": 2}')""")

    run = await service.run("job.py", arguments=["--config", "conf/a.yaml", "--width=8", "--fast"])

    settings = {"config": "conf/a.yaml", "width": 8, "fast": True, "model.depth": 3, "api_key": "***"}
    assert (await service.results(run.id))["settings"] == settings
    assert [finding.key for finding in run.findings] == ["score", "wall_time"]


async def test_a_trainers_bar_gives_the_step_and_time_left_whatever_its_epochs_were_set_to(user, service):
    bar = "\r 10%|#  | {}/600 [00:10<01:30,  6.00it/s]"
    printed = bar.format(59) + "\r{'loss': '2.5', 'epoch': '7.5'}\n" + bar.format(60)
    script = GATED.replace('print("started", flush=True)', f"print({printed!r}, end='', flush=True)")
    user.write("gated.py", script)
    run = await service.run("gated.py", arguments=[str(user.shared / "gate"), "--epochs", "3"], detach=True)
    eventually(lambda: "60/600" in user.type("logs", run.id).stdout)

    latest = (await service.status(run.id)).latest

    assert (latest.step, latest.steps, latest.epochs, latest.seconds_left) == (60, 600, None, 90)
    assert list((await service.series(run.id))["loss"].steps) == [60]


async def test_commentary_may_cite_a_saved_table_a_setting_and_the_step_of_a_best(user, service):
    saved = {"a.csv": "batch,ms\n16,2.75\n32,4.5\n", "b.csv": "step,loss\n730,0.25\n940,0.5\n"}
    saved["config.json"] = '{"width": 384}'
    user.write("job.py", f"for name, text in {saved!r}.items(): open(name, 'w').write(text)")
    run = await service.run("job.py")

    await service.write_note(run.id, commentary="At width 384, batch 16 took 2.75 ms. The loss was best at step 730.")

    with pytest.raises(LabError, match=r": 16x, 731\."):
        await service.write_note(run.id, commentary="It is 16x faster at step 731.")


async def test_the_settings_of_a_run_that_stored_none_have_no_password(user, service):
    user.write("conf.yaml", "password: hunter22\n")
    user.write("job.py", "")
    run = await service.run("job.py", arguments=["conf.yaml"])
    (user.root / run.dir / "results.json").unlink()

    assert (await service.results(run.id))["settings"] == {"password": "***"}


def test_a_run_loads_only_the_readers_that_its_output_needs(user):
    user.write("job.py", """print("done"); open("r.json", "w").write('{"ms": 2}')""")
    program = "import asyncio, sys, agent; asyncio.run(agent.Service().run('job.py')); print(*sys.modules)"

    done = subprocess.run([sys.executable, "-c", program], cwd=user.root, capture_output=True, text=True, check=True)

    loaded = {name.rpartition(".")[2] for name in done.stdout.split() if name.startswith("agent.results.readers.")}
    assert loaded == {"base", "documents", "libraries", "log", "rows"}
    assert {"numpy", "yaml", "google_crc32c"}.isdisjoint(done.stdout.split())
