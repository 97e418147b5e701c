"""Sweeps that search, stop points early, and rank by the mean over seeds."""

import re
import shlex

import pytest

from agent import LabError
from agent.workflows.studies.sweep.note import _drawings

slow = pytest.mark.slow
# Its loss is lowest at lr 0.01, and NaN above 1.
TRAIN = """
    import math, sys
    lr = float(sys.argv[2])
    for step in range(1, 5):
        print(f"step {step} val_loss {math.nan if lr > 1 else abs(math.log10(lr) + 2) + 1 / step}")
"""


@pytest.fixture(autouse=True)
def short_pages(user):
    user.write("notebook/templates/note.md.j2", "{{ run.id }}")
    user.write("train.py", TRAIN)


@slow
async def test_a_search_uses_both_hosts_extends_and_sorts_its_table(user, service):
    user.profile("other", kind="local", device="cpu", workdir=str(user.shared / "other"))
    space = {"lr": "log(1e-5,1e2)", "layers": "int(2,12)"}

    first = await service.sweep("train.py", "local,other", space, trials=8)
    command = shlex.split(re.search(r"gpu-experiment (sweep .*)", user.read(first.note))[1])
    found = user.json(*command, "--trials", 14)

    assert [run["id"] for run in found["runs"][:8]] == [run["id"] for run in first.as_json()["runs"]]
    assert len({point["label"] for point in found["points"]}) == len(await service.runs()) == 14
    assert {point["host"] for point in found["points"]} == {"local", "other"}
    assert {point["rank"] for point in found["points"] if float(point["settings"]["lr"]) > 1} == {None}
    note, ranked = user.read(found["note"]), sorted((p for p in found["points"] if p["rank"]), key=lambda p: p["value"])
    assert re.findall(r"(?m)^\| ([\d.e-]+) \|", note)[: len(ranked)] == [point["settings"]["lr"] for point in ranked]
    assert re.findall(r"/(\w+)\.png", note) == ["search", "curves"]
    assert (await service.audit())["problems"] == []
    view = (await service.study(found["id"]))["view"]
    assert [point["label"] for point in view["ranked"]] == [point["label"] for point in ranked]
    for effect in view["effects"]:  # Each setting is in a few ranges, which count every point.
        assert len(effect["levels"]) <= 4
        assert sum(len(level["values"]) + level["unranked"] for level in effect["levels"]) == 14


@slow
async def test_a_hopeless_point_is_stopped_and_not_run_again(user, service):
    user.write("train.py", TRAIN + "        __import__('time').sleep(600 * (lr == 1e-9 and step == 3))\n")
    asked = {"parameters": {"lr": [0.01, 0.02, 0.03, 0.04, 1e-9]}, "stop_early": True}

    found = await service.sweep("train.py", **asked)
    again = await service.sweep("train.py", **asked)

    assert [point["state"] for point in again.as_json()["points"]] == ["succeeded"] * 4 + ["stopped"]
    assert (found.failed, len(await service.runs())) == ([], 5)
    assert "stopped early, at 3" in user.read(found.note)
    view = (await service.study(found.record.id))["view"]
    assert [(point["label"], point["state"]) for point in view["unranked"]] == [("lr=1e-09", "stopped")]


async def test_seeds_rank_by_the_mean_and_one_diverged_seed_rules_a_point_out(user, service):
    losses = {"lucky": [0.1, 0.9], "steady": [0.3, 0.5], "risky": [0.0, "nan"]}
    user.write("train.py", f"import sys; print('val_loss:', {losses}[sys.argv[3]][int(sys.argv[1])])")

    found = await service.sweep("train.py", parameters={"kind": list(losses)}, seeds=2, arguments=["{seed}"])

    best = found.as_json()["best"]
    assert (best["label"], best["value"], best["spread"]) == ("kind=steady", 0.4, pytest.approx(0.02**0.5))
    assert [point["rank"] for point in found.as_json()["points"]] == [2, 1, None]
    assert "**0.4** ± 0.1414" in user.read(found.note)
    assert "'train.py {seed} --kind steady'" in found.confirm

    view = (await service.study(found.record.id))["view"]
    assert [(point["shown"], point["values"]) for point in view["ranked"]] == [
        ("0.4 ± 0.1414", [0.3, 0.5]),
        ("0.5 ± 0.5657", [0.1, 0.9]),
    ]
    assert [(point["label"], point["state"]) for point in view["unranked"]] == [("kind=risky", "diverged")]
    assert [(len(group["runs"]), group["hidden"]) for group in view["groups"]] == [(2, False), (2, False), (2, True)]
    assert [(it["label"], it["median"], it["unranked"]) for it in view["effects"][0]["levels"]] == [
        ("lucky", 0.5, 0),
        ("risky", None, 1),
        ("steady", 0.4, 0),
    ]
    await service.forget(view["ranked"][0]["runs"][1])
    view = (await service.study(found.record.id))["view"]
    assert ([point["state"] for point in view["unranked"]], view["has_best"]) == (["retracted", "diverged"], False)


@slow
@pytest.mark.parametrize(("losses", "seeds"), [("0.1,1e9", None), ("0.1,0.2+150*seed", 2)])
async def test_a_loss_that_runs_away_at_any_seed_never_wins_by_its_best(user, service, losses, seeds):
    head = "import os, sys\nseed = int(os.getenv('GPU_EXPERIMENT_SEED', 0))\n"
    user.write("train.py", head + "for at, it in enumerate(eval(sys.argv[2])): print(f'step {at} val_loss {it}')")
    points = {"x": [losses, "0.9,0.5", "0.9,0.6"]}

    found = await service.sweep("train.py", parameters=points, best="val_loss.best", seeds=seeds)

    assert found.best.finding.value == 0.5
    assert [point["state"] for point in (await service.study(found.record.id))["view"]["unranked"]] == ["diverged"]
    assert [gap.point.settings["x"] for gap in found.gaps if gap.ran_away] == [losses]


async def test_a_point_that_ran_away_does_not_flatten_the_plot_of_the_others(user, service):
    user.write("train.py", "import sys\nprint(f'step 0 val_loss 0.9\\nstep 1 val_loss {sys.argv[2]}')")

    found = await service.sweep("train.py", parameters={"x": [0.2, 0.5, 1e9]})

    lines, _ = _drawings(found)["1.png"]
    assert [cell.value for line in lines.values() for _, cell in line] == [0.2, 0.5]


@pytest.mark.parametrize(("best", "paid"), [("val_los", 1), ("val_loss:mni", 0)])
async def test_a_mistyped_best_is_caught_before_the_grid_is_paid_for(service, best, paid):
    with pytest.raises(LabError) as refusal:
        await service.sweep("train.py", parameters={"lr": [0.1, 0.2, 0.3, 0.4]}, best=best)

    assert (refusal.value.kind, len(await service.runs())) == ("best", paid)


@slow
async def test_a_search_whose_script_always_fails_gives_up_early(user, service):
    user.write("train.py", "1 / 0")

    assert len((await service.sweep("train.py", parameters={"lr": "log(1,9)"}, trials=40)).failed) == 5
