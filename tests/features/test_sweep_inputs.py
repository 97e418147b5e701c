"""A sweep never ranks points from before and after an edit together, and runs none again for what is no input."""

import pytest

PROJECT = {
    "train.py": """
        import glob, importlib, json, sys
        from src import model
        main = dict(config_path="conf", prompts=open("prompts.txt").read(), shards=glob.glob("shards/*"))
        json.dump({"loss": float(sys.argv[-1])}, open("results.json", "w"))
    """,
    "conf/model/small.yaml": "_target_: layers.attention.Net\nvocabulary: words.txt\n",
    **dict.fromkeys(["src/model.py", "layers/attention.py", "prompts.txt", "words.txt", "shards/0.txt"], "1\n"),
    **dict.fromkeys(["weights.npy", "plot.py", "README.md", "out.json", "results.json", "logs/sweep.log"], "1\n"),
}
SCALED = """
    import json, os, sys, time
    scale = int(open("{}").read())
    {}
    json.dump({{"loss": float(sys.argv[-1]) * scale}}, open("results.json", "w"))
"""


def losses(sweep):
    return [run.findings[0].value for _, run in sweep.done]


async def test_only_an_edit_of_an_input_makes_points_run_again(user, service):
    async def stands_after(name, content):
        path = user.root / name
        before = path.read_bytes() if path.exists() else None
        path.unlink() if content is None else user.write(name, content)
        found = await service.sweep("train.py", parameters={"lr": [1, 2]}, dry_run=True)
        path.unlink() if before is None else path.write_bytes(before)
        return found.earlier == ["lr=1", "lr=2"]

    for name, text in PROJECT.items():
        user.write(name, text)
    await service.sweep("train.py", parameters={"lr": [1, 2]})
    inputs = ["train.py", "conf/model/small.yaml", "src/model.py", "layers/attention.py", "prompts.txt", "words.txt"]
    inputs += ["shards/0.txt", "shards/new.txt", "weights.npy"]
    others = ["plot.py", "README.md", "out.json", "results.json", "logs/sweep.log", "new.csv", "conf/model/new.yaml"]

    assert [name for name in inputs + others if await stands_after(name, "2\n")] == others
    assert not await stands_after("shards/0.txt", None) and await stands_after("words.txt", b"1\r\n")


@pytest.mark.parametrize(("name", "data"), [("cfg.yaml", []), ("corpus/scale", ["corpus"])])
@pytest.mark.slow
async def test_a_grid_that_grows_after_an_edit_is_run_whole(user, service, name, data):
    async def sweep(values):
        return await service.sweep("train.py", parameters={"lr": values}, data=data)

    user.write("train.py", SCALED.format(name, ""))
    user.write(name, "1")
    await sweep([2, 3])
    user.write(name, "1")
    assert len((await sweep([2, 3])).earlier) == 2

    user.write(name, "9")
    assert losses(await sweep([2, 3])) == [18, 27]
    user.write(name, "5")
    assert losses(await sweep([1, 2, 3])) == [5, 10, 15]


@pytest.mark.parametrize(("name", "data"), [("cfg.yaml", []), ("corpus/scale", ["corpus"])])
async def test_points_that_an_edit_overtakes_run_again(user, service, name, data):
    user.write("train.py", SCALED.format(name, f"open({str(user.root / name)!r}, 'w').write('9')"))
    user.write(name, "1")

    found = await service.sweep("train.py", parameters={"lr": [2, 1]}, data=data)

    assert losses(found) == [18, 9] and len(await service.runs()) == 3


async def test_a_file_that_always_changes_neither_mixes_points_nor_runs_them_for_ever(user, service):
    user.write("train.py", SCALED.format("cfg.yaml", f"open({str(user.root / 'cfg.yaml')!r}, 'a').write('0')"))
    user.write("cfg.yaml", "1")

    found = await service.sweep("train.py", parameters={"lr": [2, 1]})

    assert losses(found) == [200] and len(await service.runs()) == 3


async def test_detached_points_from_before_an_edit_are_not_ranked_when_they_come_home(user, service):
    gate = user.shared / "gate"
    user.write("train.py", SCALED.format("cfg.yaml", f"while not os.path.exists({str(gate)!r}): time.sleep(0.02)"))
    user.write("cfg.yaml", "1")
    await service.sweep("train.py", parameters={"lr": [2, 3]}, detach=True)
    user.write("cfg.yaml", "100")
    found = await service.sweep("train.py", parameters={"lr": [1, 2, 3]}, detach=True)

    gate.touch()
    await service.wait_all()

    note = user.read(found.note)
    assert note.count("not run") == 2 and "100" in note and (await service.audit())["ok"]
