"""Credentials and what git excludes stay on this machine, with a script and with data, unless the user names them."""

import json
import os
import random
import subprocess
from dataclasses import replace

import asyncssh
import pytest

from agent.core import catalog
from agent.core.errors import UsageError
from agent.core.settings import Settings
from agent.core.workspace import Workspace
from agent.runs.policy import ModelPolicy
from agent.runs.upload import credentials
from agent.runs.upload.bundle import NOTHING, Gathering
from agent.runs.upload.listing import list_folder
from agent.runs.upload.withheld import told

SECRET = "made-up-0123456789"


@pytest.fixture(autouse=True)
def own_home(user, monkeypatch):
    for name in ("XDG_CONFIG_HOME", "XDG_CACHE_HOME", "GIT_CONFIG_GLOBAL"):
        monkeypatch.delenv(name, raising=False)
        user.env.pop(name, None)
    monkeypatch.setenv("HOME", str(user.home))
    monkeypatch.chdir(user.root)


def git(*words):
    settings = ["-c", "user.name=a", "-c", "user.email=a@example.com", "-c", "protocol.file.allow=always"]
    return subprocess.run(["git", *settings, *map(str, words)], check=True, capture_output=True, text=True).stdout


def touch(user, names):
    for name in names.split():
        user.write(name, "text")


def sent(user, script="job.py", root=None, named=(), by_user=False, **options):
    workspace = Workspace(user.root)
    found = replace(catalog.find(workspace, str(user.write(script, "print(1)"))), root=root)
    files = Gathering(found, workspace, Settings(), **options).gather(named, by_user)
    names = {name[7:] for name, path in files.items() if name.startswith("source/") and path != NOTHING}
    return names - {found.entry}


def listed(user, folder="data", **options):
    return set(list_folder(user.root / folder, Workspace(user.root), **options))


def test_credentials_are_known_by_name_or_content_and_their_look_alikes_are_not(user):
    rsa, curve = asyncssh.generate_private_key("ssh-rsa"), asyncssh.generate_private_key("ecdsa-sha2-nistp256")
    pem, public = rsa.export_private_key("pkcs8-pem"), rsa.export_public_key("pkcs8-pem")
    user.write("ca.key", pem)
    certificate = subprocess.check_output(["openssl", "req", "-x509", "-key", "ca.key", "-subj", "/CN=a"])
    ca = user.write("ca.crt", certificate)
    contents = [
        *(key.export_private_key(form) for key in (rsa, curve) for form in ("openssh", "pkcs1-der", "pkcs8-der")),
        asyncssh.generate_private_key("ssh-ed25519").export_private_key("pkcs8-der"),
        rsa.export_private_key("pkcs8-der", SECRET),
        subprocess.check_output(["openssl", "pkcs12", "-export", "-inkey", "ca.key", "-in", ca, "-passout", "pass:"]),
        certificate + pem,
        json.dumps({"type": "service_account", "private_key": pem.decode()}),
        json.dumps({"installed": {"client_secret": SECRET}}),
        json.dumps({"kty": "OKP", "d": SECRET * 2}),
        json.dumps({"username": "me", "key": "0" * 32}),
        "PuTTY-User-Key-File-3: ssh-ed25519\n",
        f"[default]\naws_secret_access_key = {'A' * 40}\n",
        f"Access key ID,Secret access key\nA,{SECRET}\n",
        f"https://me:{SECRET}@example.com\n",
    ]
    names = """kaggle.json .git-credentials .env prod.env credentials.json secrets.yaml token.txt hf_token client.p12
        x.pem x.key key.ppk id_rsa sub/ID_RSA.bak me_accessKeys.csv secrets/wandb.txt wandb_api_key.txt"""
    private = {**dict.fromkeys(names.split(), SECRET), **{f"file{n}": text for n, text in enumerate(contents)}}
    names = """tokenizer.json tokens.txt special_tokens_map.json added_tokens.json eos_token.txt secrets.py keys.json
        token/__init__.py token/1.txt credentials/load.py id_rsa.pub secret_santa.csv keypoints.json"""
    harmless = dict.fromkeys(names.split(), "text") | {"ca.pem": certificate, "public.key": public}
    harmless["ca.der"] = subprocess.check_output(["openssl", "x509", "-in", ca, "-outform", "DER"])
    harmless["README.md"] = "A key starts with `-----BEGIN PRIVATE KEY-----`."
    for name, text in (private | harmless).items():
        user.write(f"project/{name}", text)
    for name, target in {"a.txt": "kaggle.json", "b.txt": "file0"}.items():
        (user.root / "project" / name).symlink_to(target)

    assert listed(user, "project") == set(harmless)
    assert sent(user, "project/job.py") == set(harmless)
    guard = ModelPolicy(Workspace(user.root))
    for name in private:
        with pytest.raises(UsageError, match="may hold secrets"):
            guard.inside(f"project/{name}")
    assert all(guard.inside(f"project/{name}") for name in harmless)


@pytest.mark.parametrize("personal", [".config/git/ignore", "mine"])
def test_each_place_for_gits_rules_counts_in_worktrees_and_submodules_and_tracked_files_go(user, personal):
    touch(user, "library/kept.log main/tracked.log main/out/tracked")
    for folder in ("library", "main"):
        for words in (["init"], ["add", "."], ["commit", "-m", "start"]):
            git("-C", folder, *words)
    git("-C", "main", "worktree", "add", "../tree")
    git("-C", "tree", "submodule", "add", user.root / "library", "lib")
    user.write("tree/.gitignore", "*.log\nout/\n")
    user.write("main/.git/info/exclude", "/local\n")
    user.write("main/.git/worktrees/tree/modules/lib/info/exclude", "inner\n")
    user.write(user.home / personal, "*.mine\n")
    if personal == "mine":
        git("config", "--global", "core.excludesFile", "~/mine")
    touch(user, "tree/a.log tree/out/b tree/local tree/c.mine tree/lib/inner tree/lib/d.mine tree/lib/new.log")

    assert sent(user, "tree/job.py") == {".gitmodules", "tracked.log", "out/tracked", "lib/kept.log", "lib/new.log"}


def test_random_rules_exclude_what_git_says_that_they_do(user):
    choose = random.Random(0).choice
    folders = ["", "a/", "b/", "a/b/", "a/a/", "b/a/b/"]
    touch(user, " ".join(f"p/{folder}{name}" for folder in folders for name in ("x.c", "y.h", "Z")))
    git("init", "p")
    parts = ["*", "**", "a", "b", "*.c", "y.h", "z", "[xy].?", "a/*", "a/**", "**/b", "a/**/x.c", "*/b"]
    for _ in range(40):
        for name in (".git/info/exclude", ".gitignore", "a/.gitignore", "a/b/.gitignore"):
            rules = [choose(["", "", "!", "/", "!/"]) + choose(parts) + choose(["", "", "/"]) for _ in range(2)]
            user.write(f"p/{name}", "\n".join([*rules, "!job.py"]))
        git("-C", "p", "config", "core.ignoreCase", choose(["true", "false"]))

        wanted = git("-C", "p", "ls-files", "--others", "--exclude-standard").split()

        assert sent(user, "p/job.py") == {name for name in wanted if not name.endswith((".gitignore", "job.py"))}


def test_the_rules_hold_without_git(user, monkeypatch):
    user.write(".git/info/exclude", "mine")
    touch(user, "mine ours")
    monkeypatch.setenv("PATH", "")

    assert sent(user) == {"ours"}


@pytest.mark.parametrize(("file", "rule"), [("", "scratch/"), ("", "scratch/*"), ("", "scratch/**"), ("scratch/", "*")])
def test_a_script_in_an_ignored_folder_has_its_modules_and_the_other_rules_still_count(user, file, rule):
    git("init")
    user.write(".git/info/exclude", "my_keys.txt")
    user.write(f"{file}.gitignore", rule)
    touch(user, "scratch/model.py scratch/conf/a.yaml scratch/my_keys.txt")

    assert sent(user, "scratch/job.py") == {"model.py", "conf/a.yaml"}
    assert sent(user, "scratch/job.py", root=user.root) == {"scratch/model.py", "scratch/conf/a.yaml"}


@pytest.mark.parametrize(
    "rules", ["data/", "/data", "data/*\n!data/README.md", "data/**", "*.csv\n*.txt\n*.pt", "raw/", "data/train.csv"]
)
def test_data_that_git_ignores_is_sent_whole_but_for_what_a_rule_singles_out(user, rules):
    git("init")
    user.write(".gitignore", f"{rules}\n*.log\n")
    user.write(".git/info/exclude", "/data/my_keys.md\nprivate/\n")
    user.write("data/.gitignore", "/notes\n/labels.json\n/corpus\n")
    data = "README.md train.csv raw/a.txt raw/b.pt labels.json labels.json.dvc .zarray"
    touch(user, " ".join(f"data/{name}" for name in f"{data} my_keys.md notes a.log private/b.md".split()))
    user.write("data/corpus", b"0" * 2**20)
    withheld = {}

    assert listed(user, withheld=withheld) == {*data.split(), "corpus", ".gitignore"}
    assert told(withheld) == "Not sent: data/a.log, data/my_keys.md, data/notes, data/private/b.md (ignored by git)."
    assert "notes" in listed(user, named=["notes"])


def test_a_folder_of_nothing_but_ignored_files_is_the_data_and_one_of_credentials_is_refused(user):
    user.write(".gitignore", "*.log\n")
    touch(user, "data/a.log data/b.log keys/kaggle.json")

    assert listed(user) == {"a.log", "b.log"}
    with pytest.raises(UsageError, match=r"Not sent: kaggle.json \(credentials\)"):
        listed(user, "keys")


def test_a_data_file_is_read_for_keys_again_only_when_it_changes(user, monkeypatch):
    touch(user, "data/a data/b")
    listed(user)
    read, holds_one = [], credentials.holds_one
    monkeypatch.setattr(credentials, "holds_one", lambda path: read.append(os.path.basename(path)) or holds_one(path))
    user.write("data/b", "PuTTY-User-Key-File-3: ssh-ed25519\n")

    assert listed(user) == listed(user) == {"a"}
    assert read == ["b", "b"]


def test_only_the_user_can_name_a_file_and_never_a_hosts_login(user):
    user.profile("far", address="127.0.0.1", password_command="cat pw")
    user.write(".gitignore", "*.yaml\n*.json\nbuild/\n")
    touch(user, "kaggle.json .env a.yaml b.yaml old.json older.json pw venv/pyvenv.cfg venv/bin/python build/run")
    (user.root / "build/run").chmod(0o755)
    words = "./build/run --key=./kaggle.json .env ./a.yaml pw hosts/far.toml ./venv/bin/python --out old.json"
    words, withheld = [*words.split(), "--output_file=older.json", "../home", "\0", "x" * 5000], {}

    named = sent(user, named=words, by_user=True, withheld=withheld)

    assert named == {"build/run", "kaggle.json", ".env", "a.yaml"}
    assert set(withheld) == {"b.yaml", "old.json", "older.json", "build/"}
    assert sent(user, named=words) == {"build/run"}


def test_a_run_says_what_it_lacks_and_git_stages_no_copy_of_a_named_file(user):
    git("init")
    user.write(".git/info/exclude", "my [keys].txt\nunused.txt\n".replace("[", r"\[") + "kaggle.json\n.env\n")
    (user.root / "notebook/experiments").mkdir(parents=True)  # A workspace that commits its runs' source.
    names = ["kaggle.json", "my [keys].txt", "data/kaggle.json"]
    for name in (*names, ".env", "unused.txt", "data/.env"):
        user.write(name, SECRET)
    user.write("data/a.csv", "1")
    user.write("job.py", "import os, sys; print([len(open(name).read()) for name in [os.environ['K'], *sys.argv[1:]]])")

    done = user.type("run", "job.py", "--json", "--data", "data", "--env", f"K={names[0]}", "--", *names[1:])
    run = json.loads(done.stdout)
    user.type("verify", run["id"], status=None)
    git("add", "-A")

    assert "Not sent: .env, data/.env (credentials); unused.txt (ignored by git)." in done.stderr
    assert user.read(f"{run['dir']}/log.txt") == "[18, 18, 18]\n"
    assert len(list(user.root.glob("notebook/runs/*/source/kaggle.json"))) > 1
    assert {os.path.basename(name) for name in git("ls-files", "notebook/runs/*/source/*").splitlines()} == {"job.py"}
    assert "Not sent: data/.env, data/kaggle.json (credentials)." in user.type("push", "local", "data").stderr


async def test_a_models_arguments_name_nothing_even_when_the_user_resumes_its_run(user, service):
    touch(user, "kaggle.json data/kaggle.json data/a.csv")
    user.write("job.py", "import os, sys; print(*map(os.path.exists, sys.argv[1:])); open('state', 'w')")
    arguments = ["kaggle.json", "data/kaggle.json", "data/a.csv"]

    first = await service.for_model().run("job.py", arguments=arguments, data=["data"])
    second = await service.run(resume=first.id)

    assert user.read(f"{first.dir}/log.txt") == user.read(f"{second.dir}/log.txt") == "False False True\n"
