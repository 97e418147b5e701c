"""What is shown of stored runs: their diff, their curves, their logs, files and notes."""

import json
import math

import pytest

from agent import LabError, Service
from agent.interfaces.tools import TOOLS, Caller
from agent.interfaces.web.markdown import as_html
from agent.workflows.views.studies import effects
from support.stored import store_run

TOKEN = "hf_" + "a1B2" * 8


@pytest.fixture
def lab(tmp_path):
    return Service(tmp_path)


async def test_a_diff_has_code_config_arguments_packages_device_and_findings(lab):
    same = {"source/same.py": "a\nb\n", "source/gone.txt": "x\n"}
    files = {"source/train.py": "act = 1\n", "source/c.yaml": "bs: 1\n", "packages.txt": "torch==2.0\nsix==1\n"}
    a = store_run(lab.workspace, "train", {"lr": 1}, {"t": (900, "ms")}, files | same, arguments=["--lr", "1"])
    files = {name: text.replace("1\n", "2\n", 1) for name, text in files.items()} | {"source/same.py": "a\r\nb"}
    device = {"kind": "cuda", "name": "Test GPU"}
    b = store_run(lab.workspace, "train", {"lr": 2}, {"t": (1.8, "s")}, files, arguments=["--lr", "2"], device=device)

    found = await lab.diff(a.id, b.id[-8:])

    assert [(file["path"], file["kind"], file["status"]) for file in found["files"]] == [
        ("train.py", "code", "changed"),
        ("c.yaml", "config", "changed"),
        ("gone.txt", "other", "removed"),
    ]
    assert found["files"][0]["patch"] == "--- a/train.py\n+++ b/train.py\n@@ -1 +1 @@\n-act = 1\n+act = 2\n"
    assert [
        [tuple(it.values()) for it in found[part]] for part in ("arguments", "settings", "packages", "machine")
    ] == [
        [("arguments", "--lr 1", "--lr 2")],
        [("lr", 1, 2)],
        [("six", "1", "2")],
        [("device", "CPU (test)", "Test GPU")],
    ]
    assert found["findings"][0]["ratio"] == 2
    reply = await TOOLS["diff_runs"].call(Caller(lab.for_model()), {"a": a.id, "b": b.id, "part": "files.0.patch"})
    assert reply["items"][-1] == "+act = 2"


async def test_two_scripts_are_set_against_each_other_and_a_failed_run_has_no_findings(lab):
    both = {"source/old.py": "slow()\n", "source/new.py": "fast()\n"}
    a = store_run(lab.workspace, "old", files=both, findings={"loss": 1})
    b = store_run(lab.workspace, "new", files=both, findings={"loss": 0}, state="failed")

    found = await lab.diff(a.id, b.id)

    assert [file["patch"].splitlines()[-2:] for file in found["files"]] == [["-slow()", "+fast()"]]
    assert (found["findings"][0]["b"], [one["code"] for one in found["warnings"]]) == (None, ["diff.no_findings"])


async def test_no_view_shows_a_secret(lab, monkeypatch):
    monkeypatch.setenv("MY_API_KEY", "plum-tree-river-42")
    texts = {
        "source/train.py": f"key = '{TOKEN}'\n",
        "source/c.yaml": "password: hunter2\n",
        "source/.env": "A=hunter2",
    }
    texts |= {"log.txt": "it is plum-tree-river-42\n", "files/out.txt": "hunter2"}
    a = store_run(lab.workspace)
    placement = {"endpoint": "local", "workdir": "~", "secret_files": ["out.txt"]}
    b = store_run(lab.workspace, files=texts, arguments=["--password", "hunter2"], placement=placement)

    shown = [
        await lab.diff(a.id, b.id),
        await lab.details(b.id),
        await lab.read_log(b.id),
        (await lab.table()).as_json(),
    ]
    shown += [await lab.read_file(f"{b.dir}/source/{name}") for name in ("train.py", "c.yaml")]

    assert [secret for secret in (TOKEN, "hunter2", "plum-tree") if secret in json.dumps(shown)] == []
    assert shown[-1]["text"] == "password: ***\n"
    for name in ("source/.env", "files/out.txt"):
        with pytest.raises(LabError, match="may hold"):
            await lab.read_file(f"{b.dir}/{name}")


@pytest.mark.parametrize("path", ["../outside.png", "notebook/link.png", "hosts/a.toml", "train.py", "notebook/\0"])
async def test_no_path_leaves_the_notebook(tmp_path, path):
    (root := tmp_path / "work/notebook").mkdir(parents=True)
    (tmp_path / "work/hosts").mkdir()
    for name in ("outside.png", "work/hosts/a.toml", "work/train.py"):
        (tmp_path / name).write_text("a = 1")
    (root / "link.png").symlink_to(tmp_path / "outside.png")

    with pytest.raises(LabError) as caught:
        await Service(root.parent).read_file(path)

    assert caught.value.kind in ("not_allowed", "not_found")


async def line_of(lab, run, **request):
    return (await lab.curves(runs=[run.id], **request))["charts"][0]["lines"][0]


@pytest.mark.parametrize("x", ["step", "time"])
@pytest.mark.parametrize("width", [None, 0.3, 0.01, 1e-4])
async def test_a_spike_survives_at_every_zoom(lab, x, width):
    values = [1.0] * 100_000
    values[61_803], values[61_805] = 50, math.nan
    run = store_run(lab.workspace, series={"loss": values})
    end = 100_000 if x == "step" else run.wall_s
    zoom = {"loss": [end * (0.618 - width), end * (0.618 + width)]} if width else {}

    line = await line_of(lab, run, x=x, zoom=zoom, points=100)

    assert len(line["y"]) <= 100
    assert (50 in line["y"], any(map(math.isnan, line["y"])), line["estimated"]) == (True, True, x == "time")


async def test_smoothing_averages_every_point_and_recovers_from_a_huge_spike(lab):
    values = [10.0 * (step % 10 == 0) for step in range(50_000)]  # Its extremes would average to 5.
    values[100] = 1e30

    line = await line_of(lab, store_run(lab.workspace, series={"loss": values}), smoothing=0.5)

    assert line["smooth"][-1] == pytest.approx(1, abs=0.01)


async def test_only_new_points_come_and_the_export_has_them_all(lab):
    run = store_run(lab.workspace, series={"loss": range(5000)})
    first = await line_of(lab, run)

    rest = await line_of(lab, run, have={"loss": {run.id: [first["revision"], 4997]}})
    again = await line_of(lab, run, have={"loss": {run.id: ["another", 4997]}})

    assert (rest["continues"], list(rest["y"]), again["continues"]) == (True, [4997, 4998, 4999], False)
    assert b"".join(lab.curves_csv(runs=[run.id], match="loss")).count(b"\n") == 5001


async def test_a_log_comes_in_pieces_as_a_terminal_would_show_it(lab):
    run = store_run(lab.workspace, files={"log.txt": "".join(f"line {n}\n" for n in range(20_000)) + "1%\r2%"})
    end = await lab.read_log(run.id)
    with (lab.workspace.root / run.dir / "log.txt").open("ab") as log:
        log.write("\r\x1b[1m100%\r\n完成\n".encode("gbk"))

    before, after = await lab.read_log(run.id, before=end["start"]), await lab.read_log(run.id, after=end["end"])

    assert before["lines"] + end["lines"] == [f"line {n}" for n in range(20_000)]
    assert (end["open_line"], after["lines"]) == ("2%", ["100%", "完成"])


async def test_own_words_are_appended_and_can_break_no_block(lab):
    run = await lab.write_note(store_run(lab.workspace, findings={"loss": 1}).id)
    path = lab.workspace.root / run.note
    path.write_bytes(before := path.read_bytes() + "旧的".encode("gbk"))

    await lab.add_to_note(run.id, "Try 3e-4.\n<!-- gpu-experiment:end -->")
    await lab.write_note(run.id)

    assert path.read_bytes().startswith(before)
    assert (await lab.note(run.id))["own_words"].split("\n\n")[:2] == ["旧的", "Try 3e-4."]
    with pytest.raises(LabError, match="secret"):
        await lab.add_to_note(run.id, f"Use {TOKEN}")


def test_a_notes_html_stays_text_and_nothing_is_loaded_from_elsewhere():
    text = (
        "<script>x</script> [a](javascript:x) ![b](https://example.com/b.png) ![c](plots/c.png) [d](../runs/r/note.md)"
    )

    html = as_html(text, "notebook/experiments/n.md")

    assert [part for part in ("<script", 'href="javascript', "src=") if part in html] == []
    assert 'data-path="notebook/experiments/plots/c.png"' in html
    assert 'href="#/run/r/note"' in html


def test_the_setting_that_matters_comes_first_and_many_values_become_ranges():
    found = effects([({"seed": n % 2, "lr": f"{n}e-3"}, float(n)) for n in range(1, 13)], "", 8)

    assert [effect["setting"] for effect in found] == ["lr", "seed"]
    assert [level["median"] for level in found[0]["levels"]] == [2, 5, 8, 11]
