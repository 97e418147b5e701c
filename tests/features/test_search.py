"""Look before spending GPU time."""

from agent.interfaces.tools import TOOLS, Caller


async def test_a_run_and_the_users_own_words_are_found_in_both_languages(user, service):
    user.write("job.py", "'''Does fusing help?'''\nopen('r.json', 'w').write('{\"tokens_per_s\": 7}')")
    run = await service.run("job.py", why="检查显存带宽", arguments=["--hf-token", "abcdefghijkl"])
    user.write(run.note, user.read(run.note) + "\nThe fans were loud. 风扇很吵。\n")

    for text in ("Tokens per s", "fused", "显存的带宽是多少"):
        hit = next(hit for hit in (await service.search(text))["hits"] if hit["kind"] == "run")
        assert (hit["run_id"], hit["findings"][0]["value"], hit["title"]) == (
            run.id,
            7,
            "job · --hf-token ***env.HF_TOKEN***",
        )
    for text in ("ＬＯＵＤ fan", "风扇"):
        (hit,) = (await TOOLS["search_notebook"].call(Caller(service), {"text": text}))["hits"]
        assert user.read(hit["path"]).splitlines()[hit["line"] - 1] == hit["text"] == "The fans were loud. 风扇很吵。"
    shown = user.type("search", "tokens_per_s").stdout
    assert "tokens_per_s 7 (reported)" in shown
    assert run.id in shown
    assert user.json("search", "zeppelin") == {"query": "zeppelin", "total": 0, "hits": []}


async def test_a_model_finds_no_secret_and_no_file_outside(user, service, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "zebra12345678")
    user.write("notebook/experiments/mine.md", "login zebra12345678")
    (user.shared / "diary.md").write_text("login diary")
    (user.root / "notebook/experiments/link.md").symlink_to(user.shared / "diary.md")

    async def ask(text):
        reply = await TOOLS["search_notebook"].call(Caller(service.for_model()), {"text": text})
        return reply["total"], [hit["text"] for hit in reply["hits"]]

    assert [await ask(text) for text in ("login", "zebra", "diary")] == [(1, ["login ***"]), (0, []), (0, [])]
    assert (await service.search("login"))["total"] == 2


def test_the_search_command_starts_without_pydantic(user):
    user.env["PYTHONPROFILEIMPORTTIME"] = "1"

    imported = [line.rpartition("|")[2].strip() for line in user.type("search", "zeppelin").stderr.splitlines()]

    assert "msgspec" in imported
    assert "pydantic" not in imported
