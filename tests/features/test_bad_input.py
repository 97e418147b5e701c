"""Bad input gets its cause and the next step, before anything runs."""

import json

import pytest

from agent import LabError, Service
from agent.core.profile import load_profile
from agent.core.workspace import Workspace
from support.sshd import free_port

KIT = "from gpuexp import experiment\n@experiment{}\ndef main(lab, {}): pass"


@pytest.mark.parametrize(
    ("experiment", "options", "said"),
    [
        ("gpu_cuda_graf_deep", {}, "Did you mean 'gpu_cuda_graph_deep'"),
        ("trian.py", {}, "Did you mean 'train.py'"),
        ("gpu_cuda_graph_deep", {"parameters": {"opps": "1"}}, "Did you mean 'ops'"),
        ("gpu_cuda_graph_deep", {"parameters": {"ops": "[1,x]"}}, "--set ops=[1,5,10"),
        ("gpu_cuda_graph_deep", {"parameters": {"ops": [0]}}, "minimum of 1"),
        ("gpu_cuda_graph_deep", {"parameters": {"model": "huge"}}, "'tiny', 'mini'"),
        ("gpu_cuda_graph_deep", {"arguments": ["--fast"]}, "--set"),
        ("gpu_cuda_graph_deep", {"timeout_s": float("nan")}, "timeout_s"),
        ("gpu_cuda_graph_deep", {"host": "locl"}, "Did you mean 'local'"),
        ("gpu_cuda_graph_deep", {"host": "../x"}, "not a host's name"),
        ("train.py", {"parameters": {"lr": 1}}, "-- --epochs"),
        ("typo.py", {}, "line 2"),
        ("stray_return.py", {}, "'return' outside function"),
        ("computed.py", {}, "`len('ab')` is not a literal"),
        ("listed.py", {}, "`list[int]` is not int"),
        ("misspelt.py", {}, "'m', which is not a parameter"),
        ("required.py", {}, "--set n=VALUE"),
        ("data.csv", {}, "no Python file"),
        (".\\train.py", {}, "forward slashes"),
        ("gbk.py", {}, "# coding: gbk"),
        ("wide.py", {}, "UTF-16"),
        ("\udcd6\udcd0.py", {}, "not UTF-8"),
        ("train.py", {"arguments": ["\udcd6\udcd0"]}, "not UTF-8"),
    ],
)
async def test_a_bad_request_is_refused_and_nothing_is_stored(user, monkeypatch, experiment, options, said):
    monkeypatch.chdir(user.root)
    for name, source in {
        "train": "",
        "gbk": "print('好')".encode("gbk"),
        "wide": "print(1)".encode("utf-16"),
        "\udcd6\udcd0": "",
        "typo": "x = 1\nprint(x",
        "stray_return": "return",
        "computed": KIT.format("", "n: int = len('ab')"),
        "listed": KIT.format("", "n: list[int] = [1]"),
        "misspelt": KIT.format("(quick={'m': 1})", "n: int = 2"),
        "required": KIT.format("", "n: int"),
    }.items():
        user.write(f"{name}.py", source)

    async with Service(user.root) as service:
        with pytest.raises(LabError) as caught:
            await service.run(experiment, **options)

    assert said in str(caught.value)
    assert caught.value.exit_status == 2
    assert not (user.root / "notebook").exists()


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ('adress = "a"', "Did you mean 'address'"),
        ('Address = "a"', "Did you mean 'address'"),
        ('address = "a"\npassword = "hunter2"', 'password_env = "FAR_PASSWORD"'),
        ('address = "a"\npassword_env = "hunter2!"', "password_env"),
        ('address = "root:hunter2@a"', "must look like"),
        ("password = hunter2", "line 1"),
        ('address = "a"\nport = 99999', "port"),
        ('address = "a:22"\nport = 23', "different ports"),
        ('kind = "ssh"', "needs an `address`"),
        ('[slurm]\nextra = ["--output=x"]', "--output would"),
        ('[slurm]\npartiton = "gpu"', "Did you mean 'partition'"),
        ("# Nothing yet.", "is empty"),
        ('device = "gpu"', "'cuda'"),
        ("address = “hunter2”", "curly"),
        ('address ＝ "a"', "full-width"),
        ('address =\u3000"a" # “备注”', "unusual space"),
        ('address: "a"', "YAML"),
        ('```toml\naddress = "a"\n```', "Markdown"),
        ('address = "a"\rport = 1\r', "bare CR"),
        ('address = "a"\naddress = "b"', "twice"),
        ('address = "a" # 备注'.encode("gbk"), "UTF-8"),
        ('address = "a"\nkey = "C:\\Users\\me"', "single quotes"),
        ('address = "a"\nkey = "keys\\new"', "control character"),
        ("address = 'a'\nkey = 'C:\\Users\\me'", "/mnt/c/"),
        ('address = "a"\nkey = "~.ssh/id"', "unknown user"),
        ('address = "ssh -p 22 root@a"', "host add"),
        ('address = "a..b"', "must look like"),
        ('address = "a"\nport = true', "true or false"),
        ('address = "a"\n"密码" = "hunter2"', "password_env"),
    ],
)
def test_a_bad_profile_is_explained_without_repeating_a_secret(user, text, said):
    user.write("hosts/far.toml", text)

    with pytest.raises(LabError) as caught:
        load_profile(Workspace(user.root), "far")

    assert said in str(caught.value)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    "saved",
    [
        '\ufeffaddress = "a.example"\r\nport = "2222"\r\nuser = "root"\r\n'.encode(),
        'address = "root@a.example:2222"'.encode("utf-16"),
        'address = " root＠a。example：２２２２ "'.encode(),
        'address = "a.example"\nport = "２２２２"\nuser = "root\u00a0"'.encode(),
    ],
)
def test_a_profile_is_read_however_it_was_saved(user, saved):
    user.write("hosts/far.toml", saved)

    profile = load_profile(Workspace(user.root), "far")

    assert (profile.kind, profile.device, profile.endpoint) == ("ssh", "cuda", "root@a.example:2222")


def test_a_slurm_table_is_read_as_people_type_it(user):
    user.write("hosts/far.toml", '[slurm]\ntime = 01:30:00\nmemory = "３２ GB"\ngpus = "2"\nmodules = "cuda/12.0"')

    slurm = load_profile(Workspace(user.root), "far").slurm

    assert (slurm.time, slurm.memory, slurm.gpus, slurm.modules) == ("01:30:00", "32GB", 2, ["cuda/12.0"])


def test_a_syntax_error_is_named_even_when_the_host_is_off(user):
    user.profile("far", address="127.0.0.1", port=free_port())
    user.write("typo.py", "print(")

    assert user.error("run", "typo.py", "--host", "far")["kind"] == "syntax"


def test_a_folder_over_the_limit_names_the_file_and_the_setting(user):
    user.write("gpu-experiment.toml", "max_push_mib = 1")
    user.write("data/big.bin", bytes(2**21))
    user.write("job.py", "")

    error = user.error("run", "job.py")

    assert "data/big.bin" in error["message"]
    assert "max_push_mib" in error["hint"]


@pytest.mark.parametrize(
    "words",
    [["rnu"], ["run"], ["run", "x", "--set", "ops"], ["run", "x", "--lr", "1"], ["status", "nothing"], ["host"]],
)
def test_wrong_usage_is_two_lines_or_one_json_value(user, words):
    plain, as_json = user.type(*words, status=2), user.type(*words, "--json", status=2)

    assert plain.stdout == ""
    assert len(plain.stderr.splitlines()) == 2
    assert set(json.loads(as_json.stdout)["error"]) == {"kind", "message", "hint"}


@pytest.mark.parametrize(
    ("words", "unused"),
    [
        (["--help"], {"pydantic", "asyncio", "rich", "agent.core.catalog"}),
        (["search", "x"], {"pydantic", "asyncio"}),
        (["run", "job.py"], {"asyncssh", "rich.console", "agent.interfaces.tools", "agent.interfaces.cli.studies"}),
    ],
)
def test_a_command_imports_nothing_slow_that_it_does_not_use(user, words, unused):
    user.write("job.py", "")
    user.env["PYTHONPROFILEIMPORTTIME"] = "1"

    imported = {line.rpartition("|")[2].strip() for line in user.type(*words).stderr.splitlines()}

    assert "click" in imported
    assert imported & unused == set()


def test_the_workspace_is_the_option_else_the_variable_else_the_nearest_above(user, tmp_path):
    def hosts(*words, **options):
        return [host["name"] for host in user.json("host", "list", *words, **options)]

    user.profile("mine", address="127.0.0.1")
    user.write("gpu-experiment.toml", "")
    below = user.write("a/b/file", "").parent
    assert hosts(cwd=below) == ["local", "mine"]

    user.env["GPU_EXPERIMENT_WORKSPACE"] = str(tmp_path)
    assert hosts(cwd=below) == ["local"]
    assert hosts("--workspace", user.root) == ["local", "mine"]


@pytest.mark.parametrize("workdir", ["~/file/below", "/proc/nowhere"])
async def test_a_workdir_that_cannot_be_made_is_named_and_leaves_nothing_to_wait_for(user, service, workdir):
    (user.home / "file").touch()
    user.profile("local", workdir=workdir)

    with pytest.raises(LabError, match="workdir") as refused:
        await service.run(command="true")

    assert refused.value.kind == "read_only"
    assert all(run.ended for run in await service.runs())
