"""A project's requirements are met on the host: by its own Python, or by an environment that is built once."""

import json
import os
import signal
import subprocess
import tarfile
from contextlib import closing

import pytest
from uv import find_uv_bin

from agent.core.errors import LabError
from support import eventually, on_hosts, processes_with
from support.index import BarePython, Index

REPORT = """
    import sys, {0}
    print("version", {0}.VERSION, "in", sys.prefix)
"""


@pytest.fixture
def index(user, public):
    """The user's only index, set as pip's mirror."""
    with closing(Index(public / "index")) as index:
        user.env = {name: value for name, value in user.env.items() if not name.startswith(("PIP_", "UV_"))}
        user.env |= {"PIP_CONFIG_FILE": os.devnull, "PIP_INDEX_URL": index.url, "UV_NO_CACHE": "1"}
        index.add("alpha", "1.0", "beta")
        index.add("beta", "1.0")
        index.add("beta", "2.0")
        yield index


@pytest.fixture
def python(user, tmp_path, index):
    """The Python of host `local`, which has no packages."""
    python = BarePython(tmp_path / "python")
    user.profile("local", python=python.path)
    return python


def project(user, requirements, imported="alpha"):
    user.write("requirements.txt", requirements)
    user.write("train.py", REPORT.format(imported))


def packages(user, run):
    return dict(line.split("==") for line in user.read(f"{run['dir']}/packages.txt").split())


def built(user):
    return list(user.home.glob(".gpu-experiment/environments/*/ready.json"))


def test_a_host_that_meets_the_requirements_is_used_as_it_is(user, index, python):
    python.install("alpha", "0.9")
    project(user, "alpha<1\npywin32; sys_platform == 'win32'")

    run = user.json("run", "train.py")

    assert user.read(f"{run['dir']}/log.txt") == f"version 0.9 in {python.folder}\n"
    assert packages(user, run) == {"alpha": "0.9"}
    assert index.requests == []


@pytest.mark.slow
def test_what_is_missing_is_added_once_beside_the_hosts_own_packages(user, index, python):
    python.install("beta", "1.0")
    python.install("undeclared", "3")
    project(user, "alpha")
    before = sorted(python.site.iterdir())

    first = user.json("run", "train.py")
    index.requests.clear()
    second = user.json("run", "train.py")

    assert packages(user, first) == {"alpha": "1.0", "beta": "1.0", "undeclared": "3"}
    assert second["placement"]["environment"] == str(built(user)[0].parent)
    assert index.requests == []
    assert sorted(python.site.iterdir()) == before


@pytest.mark.slow
def test_a_build_is_no_part_of_the_runs_time(user, index, python):
    index.add("slow", "1", code="import os, time\nos.environ.get('GPU_EXPERIMENT_RUN') or time.sleep(3)")
    project(user, "slow", "slow")

    assert user.json("run", "train.py")["wall_s"] < 3


@pytest.mark.parametrize(
    "files",
    [
        {"pyproject.toml": '[project]\nname = "p"\nversion = "1"\ndependencies = ["beta<2"]'},
        {"train.py": '# /// script\n# dependencies = ["beta<2"]\n# ///\nimport beta'},
        {"requirements.txt": "beta==1.0\r\n".encode("utf-16")},
        {
            "requirements.txt": "# Ours\n\n-r more/base.txt\n-c pins.txt",
            "more/base.txt": "Beta # it",
            "pins.txt": "beta<2",
        },
        {
            "requirements.txt": "-e .[train]\ndataclasses",
            "pyproject.toml": '[project]\nname = "p"\nversion = "1"\noptional-dependencies = {train = ["beta<2"]}',
        },
        {"requirements.txt": "beta @ file:///croot/beta_1700000000/work\nbeta==1.0 \\\n  --hash=sha256:00"},
    ],
    ids=["pyproject", "inline", "powershell", "nested", "extra", "frozen"],
)
@pytest.mark.slow
def test_each_way_to_declare_requirements_gives_the_same_packages(user, python, files):
    for name, content in ({"train.py": "import beta"} | files).items():
        user.write(name, content)

    assert packages(user, user.json("run", "train.py")) == {"beta": "1.0"}


@pytest.mark.slow
def test_a_lock_file_decides_the_versions(user, index, python):
    user.write(
        "pyproject.toml", '[project]\nname = "p"\nversion = "1"\nrequires-python = ">=3.9"\ndependencies = ["alpha"]'
    )
    user.write("train.py", "import alpha, importlib.metadata as m; print(m.version('p'))")
    lock = [find_uv_bin(), "lock", "-q", "--no-python-downloads", "-p", python.path, "--default-index", index.url]
    subprocess.run(lock, cwd=user.root, env=user.env, check=True)
    index.add("beta", "3.0")

    run = user.json("run", "train.py")

    assert packages(user, run) == {"alpha": "1.0", "beta": "2.0"}
    assert user.read(f"{run['dir']}/log.txt") == "1\n"

    index.add("later", "1")
    user.write("pyproject.toml", user.read("pyproject.toml").replace('"alpha"', '"alpha", "later"'))
    user.write("train.py", "import later")
    assert packages(user, user.json("run", "train.py")) == {"alpha": "1.0", "beta": "2.0", "later": "1"}

    user.write("example/pyproject.toml", '[project]\nname = "no-member"\nversion = "1"\ndependencies = ["beta"]')
    user.write("example/train.py", "import beta")
    assert packages(user, user.json("run", "example/train.py", "--root", ".")) == {"beta": "3.0"}


@pytest.mark.slow
def test_an_index_and_a_repository_that_need_a_password_are_used_without_the_host_getting_it(user, index, python):
    index.add_source("tool", "1")
    with tarfile.open(index.folder / "tool/tool-1.tar.gz") as source:
        source.extractall(index.folder, filter="data")
    commit = "git init -q; git add .; git -c user.name=a -c user.email=a@b commit -qm a; git update-server-info"
    subprocess.run(commit, shell=True, cwd=index.folder / "tool-1", env=user.env, check=True)
    index.login, user.env["WORD"] = "me:open-sesame-42", "open-sesame-42"
    url = index.url.replace("//", "//me:${WORD}@")
    project(user, f"-i {url}\nalpha\ntool @ git+{url}/tool-1/.git", "tool")

    run = user.json("run", "train.py")

    assert packages(user, run) == {"alpha": "1.0", "beta": "2.0", "tool": "1"}
    assert subprocess.run(["grep", "-rq", "open-sesame", user.home / ".gpu-experiment", user.root]).returncode == 1


def test_a_folder_of_wheels_that_pips_settings_name_need_not_exist(user, python):
    user.env["PIP_FIND_LINKS"] = "/no/such/wheels"
    project(user, "alpha")

    assert user.json("run", "train.py")["state"] == "succeeded"


@pytest.mark.slow
def test_a_launcher_that_chooses_its_own_python_gets_nothing_of_an_environment(user, index, python, tmp_path):
    other = BarePython(tmp_path / "other")
    other.install("alpha", "0.9")
    project(user, "alpha")
    user.write("go.sh", f"source {other.folder}/bin/activate\npython train.py")
    user.write("outer.sh", "# conda activate old\nbash go.sh; python train.py")

    assert user.read(f"{user.json('run', 'go.sh')['dir']}/log.txt").split()[1] == "0.9"
    assert index.requests == []
    assert user.read(f"{user.json('run', 'outer.sh', '--install', 'always')['dir']}/log.txt").split()[1::4] == [
        "0.9",
        "1.0",
    ]


def test_a_requirement_that_the_script_never_uses_changes_nothing(user, index, python):
    python.install("alpha", "1.0")
    project(user, "alpha\ntensorflow==0.1")

    run = user.json("run", "train.py")

    assert (run["state"], run["placement"]["environment"]) == ("succeeded", None)
    assert index.requests == []


def test_a_requirement_that_only_an_imported_library_uses_is_installed(user, python):
    python.install("trainer", "1", "beta; extra == 'fast'", code="import beta")
    project(user, "trainer\nbeta", "trainer")

    assert packages(user, user.json("run", "train.py"))["beta"] == "2.0"


def test_a_script_that_can_start_on_the_host_does_so_with_a_warning_if_no_environment_can_be_built(user, python):
    python.install("alpha", "1.0")
    project(user, "alpha==7")

    run = user.json("run", "train.py")

    assert run["state"] == "succeeded"
    assert [warning["code"] for warning in run["warnings"]] == ["environment.not_built"]


@pytest.mark.parametrize(
    ("requirements", "named"),
    [("alpha\nbeta<2\nbeta>1", "beta"), ("alpha\nmac-only", "mac-only"), ("alpha\n-r gone.txt", "gone.txt")],
)
def test_requirements_that_cannot_be_met_are_named_before_a_run_exists(user, index, python, requirements, named):
    index.add("mac-only", "1", tag="cp311-abi3-macosx_11_0_arm64")
    project(user, requirements)

    error = user.error("run", "train.py")

    assert error["kind"] == "environment"
    assert named in error["message"]
    assert user.json("runs") == []


@pytest.mark.slow
def test_a_package_with_only_a_source_is_built_here_unless_an_older_wheel_saves_compiling(user, index, python):
    index.add_source("pure", "1")
    index.add("native", "1")
    index.add_source("native", "2", has_c=True)
    project(user, "pure\nnative", "pure")

    assert packages(user, user.json("run", "train.py")) == {"pure": "1", "native": "1"}


@pytest.mark.slow
def test_the_hosts_own_programs_see_the_environment(user, python):
    python.install("launcher", "1", code="def main():\n    import alpha", script="main")
    project(user, "alpha")

    assert user.json("run", "--command", "launcher && PYTHONPATH=. python train.py")["state"] == "succeeded"


@pytest.mark.parametrize("off", [{"install": "never"}, {}])
def test_a_profile_or_a_flag_turns_building_off(user, python, off):
    project(user, "alpha")
    user.profile("local", **off)

    run = user.json("run", "train.py", *([] if off else ["--install", "never"]), status=1)

    assert run["advice"][0]["rule"] == "missing_module"
    assert built(user) == []


def test_a_dry_run_says_that_it_would_build_and_builds_nothing(user, python):
    project(user, "alpha")

    assert user.json("run", "train.py", "--dry-run")["environment"] == "to build"
    assert built(user) == []


async def test_a_model_needs_permission_to_add_a_package(user, python, service):
    user.write("train.py", "import beta")

    with pytest.raises(LabError) as refused:
        await service.for_model().run("train.py", packages=["beta"])

    assert refused.value.kind == "not_allowed"


async def test_a_model_needs_permission_to_install_where_the_profile_says_never(user, python, service):
    project(user, "alpha")
    user.profile("local", install="never")

    with pytest.raises(LabError) as refused:
        await service.for_model().run("train.py", install="always")

    assert refused.value.kind == "not_allowed"


class TestTorch:
    @pytest.fixture(autouse=True)
    def torches(self, index):
        for torch, runtime, version in [("2.0.1", "-cu11", "11.7"), ("2.5.1", "-cu12", "12.4"), ("2.14.1", "", "13.0")]:
            index.add("torch", torch, f"nvidia-cuda-runtime{runtime}=={version}")
            index.add(f"nvidia-cuda-runtime{runtime}", version)
        index.add("trainer", "1", "torch>=2")

    @pytest.mark.slow
    def test_the_hosts_own_is_kept_though_no_index_has_it(self, user, gpus, python):
        python.install("torch", "2.4.0a0+nv24.5")
        project(user, "trainer\nnvidia-cuda-runtime==13.0", "trainer")

        assert packages(user, user.json("run", "train.py")) == {"torch": "2.4.0a0+nv24.5", "trainer": "1"}

    @pytest.mark.parametrize(("driver", "torch"), [("515.65.01", "2.0.1"), ("550.54", "2.5.1"), ("580.65", "2.14.1")])
    @pytest.mark.slow
    def test_a_new_one_is_the_latest_that_the_driver_runs(self, user, gpus, python, driver, torch):
        gpus.show({"driver_version": driver})
        project(user, "trainer", "trainer")

        assert packages(user, user.json("run", "train.py"))["torch"] == torch

    @pytest.mark.slow
    def test_a_card_that_cuda_13_dropped_gets_an_older_one(self, user, gpus, python):
        gpus.show({"driver_version": "580.65", "name": "Tesla V100-SXM2-16GB"})
        project(user, "trainer", "trainer")

        assert packages(user, user.json("run", "train.py"))["torch"] == "2.5.1"

    def test_one_that_the_driver_cannot_run_is_refused(self, user, gpus, python):
        gpus.show({"driver_version": "515.65.01"})
        project(user, "torch==2.5.1", "torch")

        assert "515.65.01" in user.error("run", "train.py")["message"]

    @pytest.mark.slow
    def test_replacing_it_hides_what_was_built_for_the_old_one_and_keeps_what_is_imported(self, user, python):
        python.install("torch", "2.0.1")
        python.install("torchvision", "0.15", "torch==2.0.1")
        python.install("beta", "1.0")
        python.install("alpha", "1.0")
        project(user, "torch==2.5.1", "beta")
        user.write("train.py", "import beta, torch")

        assert packages(user, user.json("run", "train.py")).keys() == {"torch", "nvidia-cuda-runtime-cu12", "beta"}
        user.write("other.py", "import alpha, torch")
        assert packages(user, user.json("run", "other.py"))["torch"] == "2.5.1"


@pytest.mark.slow
def test_runs_that_start_together_share_one_build(user, python):
    project(user, "alpha")

    started = [user.start("run", "train.py", "--json") for _ in range(3)]
    runs = [json.loads(user.finish(process).stdout) for process in started]

    assert {run["placement"]["environment"] for run in runs} == {str(built(user)[0].parent)}


@pytest.mark.slow
def test_an_interrupted_build_is_never_used(user, index, python):
    began, gate = user.shared / "began", user.shared / "gate"
    code = f"import os, time\nopen({str(began)!r}, 'w')\nwhile not os.path.exists({str(gate)!r}): time.sleep(0.02)"
    index.add("slow", "1", code=code)
    project(user, "slow", "slow")
    client = user.start("run", "train.py")
    eventually(began.exists)

    os.kill(client.pid, signal.SIGKILL)
    for pid in processes_with(f"{user.home}/.gpu-experiment/environments"):
        os.kill(pid, signal.SIGSTOP)
    assert built(user) == []
    gate.touch()
    for pid in processes_with(f"{user.home}/.gpu-experiment/environments"):
        os.kill(pid, signal.SIGKILL)

    assert user.json("run", "train.py")["state"] == "succeeded"


@pytest.mark.slow
def test_clean_frees_an_environment_only_once_no_run_uses_it(user, python):
    user.write("requirements.txt", "alpha")
    run_id = user.start_gated("--install", "always")

    assert user.json("clean")["environments"] == 0
    user.open_gate()
    user.json("wait", run_id)
    assert user.json("clean")["environments"] == 1
    assert built(user) == []


@pytest.mark.slow
def test_verify_installs_the_versions_that_the_run_had(user, index, python):
    (python.site / "distro_info-1.1build1.egg-info").mkdir()  # As on Ubuntu. It is no valid version.
    project(user, "beta")
    user.write("train.py", "import beta, json; json.dump({'score': float(beta.VERSION)}, open('result.json', 'w'))")
    user.json("run", "train.py")
    user.json("clean")
    index.add("beta", "3.0")
    assert user.json("run", "train.py", "--name", "later")["findings"][0]["value"] == 3

    assert user.json("verify", user.json("runs")[1]["id"])["verdict"] == "reproduced"


def test_verify_names_the_packages_that_it_could_not_restore(user, python):
    python.install("private", "1")
    user.write("train.py", "import private")
    user.json("run", "train.py")
    python.install("private", "2")

    (difference,) = user.json("verify", "last")["differences"]

    assert difference["code"] == "environment.packages_changed"
    assert "private 1 → 2" in difference["text"]


@pytest.mark.slow
def test_an_edit_of_the_requirements_repeats_a_sweeps_points(user, python):
    project(user, "beta<2", "beta")
    user.json("sweep", "train.py", "--set", "x=1,2")
    user.write("requirements.txt", "beta>1")

    user.json("sweep", "train.py", "--set", "x=1,2")

    assert [packages(user, run)["beta"] for run in user.json("runs")] == ["2.0", "2.0", "1.0", "1.0"]


def test_a_host_with_no_network_gets_uv_and_the_wheels_from_here(user, index, box):
    box.restart(offline=True)
    user.profile("box", python="/usr/bin/python3")
    project(user, "alpha")
    fetch = f"python3 -c \"import urllib.request as r; r.urlopen('{index.url}')\""
    assert user.json("exec", "box", "--", fetch, status=1)["exit_code"] == 1

    run = user.json("run", "train.py", "--host", "box")

    assert packages(user, run)["alpha"] == "1.0"


@pytest.mark.slow
def test_a_full_disk_is_named_before_the_run_starts(user, index, box):
    box.restart(prepare=f"mkdir {box.home}/small; mount -t tmpfs -o size=8m,mode=777 none {box.home}/small")
    user.profile("box", python="/usr/bin/python3", workdir="~/small/work")
    project(user, "alpha")

    assert user.error("run", "train.py", "--host", "box", status=3)["kind"] == "disk_full"


@on_hosts(slow=["container", "cluster"])
def test_an_environment_is_built_on_every_kind_of_host(user, index, host):
    project(user, "alpha")

    run = user.json("run", "train.py")

    assert user.read(f"{run['dir']}/log.txt") == f"version 1.0 in {run['placement']['environment']}\n"


@pytest.mark.slow
def test_an_environment_is_built_over_condas_python_39_and_its_torch(user, index, box, conda):
    index.add("trainer", "1", "torch>=2", code="import torch")
    user.profile("box", python=str(conda / "envs/myconda/bin/python"))
    project(user, "trainer", "trainer")

    assert packages(user, user.json("run", "train.py", "--host", "box"))["torch"].startswith("2.0.0")
