"""What a search finds, and in which order."""

import json

import pytest

from agent import LabError
from agent.core.workspace import Workspace
from agent.notes.search import search_notebook

BLOCK = "<!-- gpu-experiment:begin -->\n{}\n<!-- gpu-experiment:end -->\n"


@pytest.fixture
def store(user):
    """Stores the part of a run that a search reads."""

    def store(name, key="graph_speedup", value=2, **fields):
        number = len(list(user.root.glob("notebook/runs/*")))
        finding = {"key": key, "value": value, "basis": "measured"}
        run = {"id": f"r{number:03}", "experiment": name, "state": "succeeded", "device": {"name": "CPU"}, "source": {}}
        user.write(f"notebook/runs/{run['id']}/run.json", json.dumps(run | {"findings": [finding]} | fields))
        return run["id"]

    return store


def search(user, text, limit=10):
    return search_notebook(Workspace(user.root), text, limit).as_json()


def found(user, text, limit=10):
    return [hit.get("run_id") or hit["path"].rpartition("/")[2] for hit in search(user, text, limit)["hits"]]


def test_titles_outrank_the_users_text_which_outranks_generated_text(user):
    user.write("notebook/experiments/a.md", BLOCK.format("# One\npaged attention [x](plots/zeppelin.png)"))
    user.write("notebook/experiments/sweeps/b.md", "# Two\npaged attention")
    user.write("notebook/experiments/c.md", BLOCK.format("# Paged attention"))
    user.write("notebook/experiments/d.md", "# Attention\nA paragraph on bf16, at 12.5 ms.")

    assert found(user, "what is paged attention?") == ["c.md", "b.md", "a.md"]
    assert search(user, "bf16 zeppelin")["hits"][0]["missing"] == ["zeppelin"]
    assert [found(user, text) for text in ("zeppelin", "graph", "2.5", "bf1", "12.5")] == [[], [], [], [], ["d.md"]]


def test_only_findings_that_stand_are_offered(user, store):
    earlier, retracted = store("graph"), store("graph", value=99, retracted=True)
    failed = store("graph", state="invalid")
    store("graph", profile="torch")
    link = "[run](../runs/{}/run.json)".format
    user.write("notebook/experiments/gone.md", BLOCK.format(f"# T\nspeedup 99\n{link(retracted)}") + "My doubts.")
    user.write("notebook/experiments/back.md", BLOCK.format(f"speedup 2 {link(earlier)}\n99 {link(retracted)}"))
    user.write("notebook/experiments/bad.md", BLOCK.format(f"nonsense {link(failed)}"))
    user.write("notebook/comparisons/c/note.md", BLOCK.format(f"speedup\n{link(earlier)} {link(retracted)}"))

    assert (found(user, "speedup"), found(user, "99")) == ([earlier, "back.md"], [])
    assert "retracted" in search(user, "doubts")["hits"][0]["caution"]
    assert "did not succeed" in search(user, "nonsense")["hits"][0]["caution"]


def test_repeats_count_once_and_a_sweep_does_not_crowd_out_the_rest(user, store):
    other = [store("other") for _ in range(3)]
    points = [store("swept", parameters={"n": n}, overrides=["n"]) for n in range(20)]

    result = search(user, "speedup", 5)

    assert [hit["run_id"] for hit in result["hits"]] == [*points[:-4:-1], other[-1], points[-4]]
    assert (result["total"], result["hits"][3]["runs"], result["hits"][0]["title"]) == (21, 3, "swept · n=19")


def test_odd_files_and_odd_words_do_no_harm(user, store):
    good, escaped = store("graph"), store("other", key="x", why="稀疏注意力" + " " * 2**17)
    assert found(user, "注意力") == [escaped]
    user.write("notebook/runs/torn/run.json", '{"id": ')
    user.write("notebook/runs/deep/run.json", "[" * 100_000)
    user.write("notebook/experiments/gbk.md", "显存不足\n".encode("gbk"))
    user.write("notebook/experiments/wide.md", "x " * 100_000 + "needle \x1b[31m")
    user.write("notebook/experiments/utf16.md", "haystack".encode("utf-16"))
    (user.root / "notebook/experiments/folder.md").mkdir()

    assert [found(user, text) for text in ("(graph*", "显存", "haystack")] == [[good], ["gbk.md"], ["utf16.md"]]
    (hit,) = search(user, "needle")["hits"]
    assert "needle" in hit["text"]
    assert len(hit["text"]) < 210
    for text in ("", " *? ", "x" * 1001):
        with pytest.raises(LabError) as raised:
            found(user, text)
        assert raised.value.kind == "usage"


def test_a_hit_says_what_is_doubted_and_a_sweep_outlives_its_first_point(user, store):
    refuted = [{"device": {"name": "CPU"}, "verdict": "differs"}]
    first, second = store("a", retracted=True), store("a", stale=["a.py"], verifications=refuted)
    elsewhere = store("a", part_of=f"verify:{second}", device={"name": "H100"})
    store("a", part_of=f"verify:{first}", device={"name": "A16"})
    rows = f"| [1](../runs/{first}/note.md) |\n| graph_speedup [2](../runs/{second}/note.md) |"
    user.write("notebook/experiments/sweep-a.md", BLOCK.format(rows))

    hits = {hit.get("run_id"): hit["caution"] for hit in search(user, "graph_speedup")["hits"]}

    stale = "The experiment has changed since this result, so it may be out of date."
    assert hits == {second: f"A rerun did not reproduce this result. {stale}", elsewhere: None, None: stale}
