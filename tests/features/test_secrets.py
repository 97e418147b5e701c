"""Secrets that nobody declared. Every value here is made up."""

import json
import shutil
import subprocess

import pytest

from agent import LabError
from agent.core.placeholders import held, restored, withhold
from agent.interfaces.tools import TOOLS, Caller
from support import on_hosts

PLAIN, HEX, HF = "Zq7x9Kp", "0f3a9c1d7e5b2a4c6d8e0f1a3b5c7d9e1f2a4b6c", "hf_" + "Abcd" * 8 + "xy"
SAVES = """
    import json, os, sys
    print("given", sys.argv[1:], os.environ.get("DB_PASSWORD"))
    json.dump({"x": sys.argv[-1], "password": 123456}, open("config.json", "w"))
    json.dump({"length": len(sys.argv[-1]) + len(os.environ.get("DB_PASSWORD", ""))}, open("results.json", "w"))
"""


def holders(secret, *roots):
    files = (path for root in roots for path in root.rglob("*") if path.is_file())
    return sorted({path.name for path in files if secret.encode() in path.read_bytes().replace(b"\\", b"")})


@pytest.mark.parametrize(
    ("field", "typed"),
    [
        *(("arguments", [flag, PLAIN]) for flag in ("--hub_token", "--token", "--wandb-key", "--dbPassword", "--pass")),
        *(("arguments", [f"{name}={PLAIN}"]) for name in ("hf_token", "+a.api_key", "--client-secret")),
        ("arguments", ["--db", f"postgres://me:{PLAIN}@db/x"]),
        ("arguments", ["--set", f"hub_token={PLAIN}"]),
        ("arguments", [json.dumps({"api_key": PLAIN})]),
        ("arguments", ["--key", HEX]),
        ("arguments", [HF]),
        ("arguments", ["--hftoken", PLAIN, "--pwd", PLAIN, "--mytoken", HEX]),
        ("command", f"wandb login --host https://wandb.example {HEX}"),
        ("command", f"aws configure set aws_secret_access_key {HEX}"),
        ("command", f"curl -u me@example.org:{PLAIN} -H 'Authorization: token {HEX}' example.org"),
        ("command", f"git clone https://{HEX}@git.example/x; mysql -u me -p{PLAIN}"),
        ("arguments", ["--password", f'it\'s "a" {PLAIN}']),
        ("env", {"PGPASSWORD": PLAIN}),
        ("env", {"https_proxy": f"http://me:{PLAIN}@proxy:3128"}),
        ("parameters", {"api_key": PLAIN}),
        ("command", f"wandb login --relogin {HEX}; python a.py"),
        ("command", f"hf auth login --token \\\n  {PLAIN}&& python a.py"),
        ("command", f"curl -u me:{PLAIN} -H 'Authorization: Bearer {HEX}' example.org"),
        ("command", f"python a.py --hub_token {HEX}; echo {HEX}"),
        ("setup", f"export AWS_SECRET_ACCESS_KEY='{PLAIN} x'; sshpass -p {HEX} true"),
    ],
)
def test_a_secret_leaves_the_options_and_can_be_put_back(field, typed):
    stored = withhold({field: typed})

    assert not any(secret in json.dumps(stored) for secret in (PLAIN, HEX, HF))
    assert restored(stored, held) == {field: typed}
    assert withhold(stored) == stored


@pytest.mark.parametrize("typed", ["a=1,token={},b=2", "token={},b=2", "wandb={{key:{},b:2}}", "db={{password:{}}}"])
def test_a_secret_in_a_list_ends_with_its_item(typed):
    withhold({"arguments": [typed.format(HEX)]})

    assert list(held.values()) == [HEX]


@pytest.mark.parametrize(
    "line",
    [
        "--max_tokens 512 --tokenizer gpt2 --tokenizer_name=meta-llama/Llama-3-8B",
        "--eos_token </s> --pad_token [PAD] --instance_token ohwx --token 5",
        "--text_key input_ids --key loss --metric_key=eval_top5_accuracy --model_key resnet50",
        "--use_auth_token true --token_file /root/token.txt --pass 2 --hub_token $HF_TOKEN",
        "cls_pw=0.25 --reduce_token mean --lang_token en_XX --token char --dataset_key imagenet1k256px",
        "wandb login && mkdir -p checkpoints",
        "TOKENIZERS_PARALLELISM=false PWD=/root --time_per_token 0.5 git@example.org:a/b.git",
    ],
)
def test_a_setting_is_no_secret(line):
    options = {"arguments": line.split(), "command": line}

    assert withhold(options) == options


@on_hosts("local", slow=("box", "container", "cluster"))
def test_the_script_gets_the_value_and_only_its_own_file_keeps_it(user, host, public):
    user.write("job.py", SAVES)

    done = user.type("run", "job.py", "--json", "--env", f"DB_PASSWORD={PLAIN}", "--", "--hub_token", HEX)

    run = json.loads(done.stdout)
    assert [(found["key"], found["value"]) for found in run["findings"][:-1]] == [("length", 47)]
    assert HEX not in done.stdout + done.stderr
    assert holders(HEX, user.root, user.home, public) == ["config.json"]
    assert holders(PLAIN, user.root, user.home, public) == []
    subprocess.run(["git", "init", "-q"], cwd=user.root, check=True)
    assert (
        subprocess.run(["git", "check-ignore", "-q", f"{run['dir']}/files/config.json"], cwd=user.root).returncode == 0
    )


async def test_a_rerun_asks_by_name_and_a_model_gets_neither_file_nor_variable(user, service, monkeypatch):
    user.write("job.py", SAVES)
    first = await service.run(command=f"python job.py --hub_token '{PLAIN}'", setup=f'export DB_PASSWORD="a\'{HEX}"')
    held.clear()
    model = Caller(service.for_model())

    with pytest.raises(LabError, match="needs the secret") as error:
        await service.run(resume=first.id)
    with pytest.raises(LabError, match="holds a secret"):
        await TOOLS["read"].call(model, {"run_id": first.id, "what": "file", "path": "config.json"})
    assert "length" in (await TOOLS["read"].call(model, {"run_id": first.id, "path": "results.json"}))["text"]
    monkeypatch.setenv("HUB_TOKEN", "another")
    monkeypatch.setenv("DB_PASSWORD", "four")
    with pytest.raises(LabError, match="placeholder"):
        await TOOLS["run_experiment"].call(model, {"experiment": "job.py", "arguments": ["***env.HUB_TOKEN***"]})
    second = await service.run(resume=first.id)

    assert "read -s DB_PASSWORD" in error.value.hint
    assert (first.findings[0].value, second.findings[0].value) == (49, 11)
    assert holders(PLAIN, user.root, user.home) == ["config.json"]
    assert holders(HEX, user.root, user.home) == []


async def test_a_declared_secret_does_not_silently_override_another_value(user, service, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", HF)
    user.profile("local", secret_env=["HF_TOKEN"])

    with pytest.raises(LabError, match="the secret HF_TOKEN"):
        await service.run(command="true", env={"HF_TOKEN": HEX})


async def test_a_token_from_the_shell_or_the_profile_is_masked_on_the_host(user, service, monkeypatch):
    monkeypatch.setenv("MY_API_KEY", "from-the-shell")
    user.profile("local", env={"HF_TOKEN": "from-the-profile"}, setup="export DB_PASSWORD=$(echo from)-the-setup")

    run = await service.run(command="echo $MY_API_KEY $HF_TOKEN $DB_PASSWORD")

    assert user.read(f"{run.dir}/log.txt") == "*** *** ***\n"
    assert holders("from-the", user.home) == []


async def test_audit_scrubs_what_an_earlier_release_stored(user, service):
    user.write("job.py", SAVES)
    user.write("MEMORY.md", f"I keep {HF} here myself.\n")
    await service.run("job.py", arguments=["--hub_tokex", "ab_" + PLAIN])
    await service.run(command=f"python job.py --db_passworx {PLAIN}; wandb() {{ :; }}; wandb logix {HEX}")
    shutil.rmtree(user.home / ".gpu-experiment")
    for path in [user.root / "MEMORY.md", *user.root.glob("notebook/**/*.*")]:  # Under names that are recognised.
        data = path.read_bytes() if path.is_file() else b""
        if (renamed := data.replace(b"tokex", b"token").replace(b"worx", b"word").replace(b"logix", b"login")) != data:
            path.write_bytes(renamed)

    before = await service.audit(check=True)
    after = await service.audit(fix=True)

    assert "secret" in {problem["kind"] for problem in before["problems"]}
    assert PLAIN not in json.dumps(before)
    assert after["ok"]
    assert (await service.audit())["ok"]
    assert holders(PLAIN, user.root) == ["config.json"]
    assert holders(HEX, user.root) == []
    assert f"I keep {HF} here myself." in user.read("MEMORY.md")
    with pytest.raises(LabError, match="needs the secret"):
        await service.verify((await service.runs())[0].id)


async def test_audit_leaves_placeholders_and_other_runs_words_alone(user, service, monkeypatch):
    user.write("job.py", "print('test loss 0.5')")
    plain = await service.run("job.py", arguments=["--split", "test"], name="plain")
    await service.run("job.py", arguments=["--db_password", "test"], name="other")
    monkeypatch.setenv("DB_PASSWORD", "test")

    assert (await service.audit(fix=True))["fixed"] == []
    assert user.read(f"{plain.dir}/log.txt") == "test loss 0.5\n"
    assert "--split test" in user.read("MEMORY.md")


async def test_a_file_of_nothing_but_tokens_is_not_sent(user, service):
    for name, text in {
        "mine.txt": f"{HF}\n",
        "env.local": f"# Mine\nA=1\nHF_TOKEN={HF}",
        "a.cfg": "A=1",
        "id": HEX,
    }.items():
        user.write(name, text)

    assert user.read(f"{(await service.run(command='echo *')).dir}/log.txt") == "a.cfg gpu-experiment-command.sh id\n"
