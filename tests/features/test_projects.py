"""What works as `python scripts/train.py ARGS` in a project works as a run, with the code as it is now."""

import cmath
import os
import shutil
import subprocess

import pytest

from agent.core.errors import LabError
from support import eventually, on_hosts
from support.index import BarePython
from support.projects import git, new_repository


@pytest.fixture
def repository(user):
    new_repository(user)


def printed(user, *words, **options):
    return user.read(f"{user.json('run', *words, **options)['dir']}/log.txt").strip()


def sent(user, *words):
    plan = user.json("run", "--dry-run", *words)
    return {file["path"][7:] for file in plan["bundle"] if file["path"].startswith("source/")}


def test_a_run_starts_in_the_folder_where_it_was_typed_and_resumes_there(user, repository):
    user.write("scripts/count.py", "open('n', 'a').write('x'); print(open('n').read(), open('small.json').read())")

    first = printed(user, "../scripts/count.py", cwd=user.root / "configs")

    assert first == 'x {"width": 3}'
    assert printed(user, "--resume", "last") == 'xx {"width": 3}'
    assert user.json("verify", "last")["verdict"] == "reproduced"


def test_a_command_and_its_data_are_relative_to_where_it_was_typed(user, repository):
    user.write("corpus/a.txt", "text")
    command = "cat ../corpus/a.txt small.json; python ../scripts/train.py"

    output = printed(user, "--command", command, "--data", "../corpus", cwd=user.root / "configs")

    assert output == 'text{"width": 3}12'
    assert user.json("verify", "last")["verdict"] == "reproduced"


def test_the_scripts_own_folder_as_root_sends_nothing_else(user, repository):
    assert sent(user, "scripts/train.py", "--root", "scripts") == {"train.py"}


def test_an_installed_copy_of_the_project_is_not_imported(user, repository, tmp_path):
    python = BarePython(tmp_path / "python")
    python.install("net", "1", code="DEPTH = 'installed'")
    (python.site / "editable.pth").write_text(str(user.root / "src"))
    user.profile("local", python=python.path)
    assert printed(user, "scripts/train.py") == "12"

    user.write("src/net/__init__.py", "DEPTH = 480")

    (rerun,) = user.json("verify", "last")["reruns"]
    assert user.read(f"notebook/runs/{rerun}/log.txt") == "12\n"


def test_a_folder_of_the_project_does_not_hide_a_library_that_python_would_find(user, repository):
    user.write("statistics/__init__.py", "")
    user.write("scripts/mean.py", "import statistics; print(statistics.mean([1, 3]))")

    assert printed(user, "scripts/mean.py") == "2"


def test_a_flat_project_beats_its_editable_install_and_hides_no_library(user, repository, tmp_path):
    python = BarePython(tmp_path / "python")
    python.install("evaluate", "1")
    (python.site / "editable.pth").write_text(str(user.root))
    user.profile("local", python=python.path)
    user.write("evaluate.py", "VERSION = 'ours'")
    user.write("flat/__init__.py", "")
    user.write("scripts/job.py", "import evaluate, flat; print(evaluate.VERSION, '/source/' in flat.__file__)")
    assert printed(user, "scripts/job.py") == "1 True"

    user.write("profile.py", "")

    assert printed(user, "scripts/job.py") == "1 True"
    assert user.read(f"notebook/runs/{user.json('verify', 'last')['reruns'][0]}/log.txt") == "1 True\n"


def test_a_package_keeps_the_parts_that_installing_it_made(user, repository, tmp_path):
    python = BarePython(tmp_path / "python")
    python.install("net", "1")
    shutil.copy(cmath.__file__, python.site / "net")
    user.profile("local", python=python.path)
    user.write(".gitignore", "_version.py")
    user.write("src/net/_version.py", "DEPTH = 14")
    user.write("src/net/__init__.py", "from . import cmath\nfrom ._version import DEPTH")
    user.write("setup.py", "setup(name='net', version=computed())")
    user.write("scripts/job.py", "import net, importlib.metadata as m; print(net.DEPTH, m.version('net'))")

    assert printed(user, "scripts/job.py") == "14 1"


def test_a_project_inside_a_repository_has_its_packages(user, repository):
    user.write("apps/a/requirements.txt", "")
    user.write("apps/a/src/own/__init__.py", "print('found')")
    user.write("apps/a/job.py", "import own")

    assert printed(user, "job.py", cwd=user.root / "apps/a") == "found"


def test_a_file_with_an_indexs_password_is_not_sent(user, repository):
    user.write("uv.toml", 'index-url = "https://me:sesame@example.com/simple"')
    user.write("docs/requirements.txt", "-i https://me:sesame@example.com/simple")
    user.write("more/requirements.txt", "-i https://me:${WORD}@example.com/simple\ngit+https://git@example.com/a")

    assert {name for name in sent(user, "scripts/train.py") if name.endswith(("txt", "toml"))} == {
        "more/requirements.txt"
    }


async def test_a_model_cannot_start_in_a_hidden_folder(user, repository, service):
    user.write(".mine/config.json", "{}")
    user.write("scripts/job.py", "print(open('config.json').read())")

    with pytest.raises(LabError) as refused:
        await service.for_model().run("scripts/job.py", cwd=".mine")

    assert refused.value.kind == "not_allowed"


def test_tracked_files_and_markers_are_sent_but_no_secret_is(user, repository):
    for name in (".config/a.yaml", "notebook/plot.py", "weights.pt", ".env", ".project-root", ".hidden"):
        user.write(name, "text")
    git(user, "add", ".config", "notebook/plot.py", "weights.pt", ".env", "hosts")
    user.write(".gitignore", "*.pt")

    others = sent(user, "scripts/train.py") - {"scripts/train.py", "configs/small.json", "src/net/__init__.py"}

    assert others == {".config/a.yaml", "notebook/plot.py", "weights.pt", ".project-root"}


async def test_a_model_can_run_a_project_with_hidden_files(user, repository, service):
    user.write(".project-root", "")

    assert (await service.for_model().run("scripts/train.py")).state == "succeeded"


@on_hosts("box")
def test_git_gives_a_script_the_answers_that_it_gives_here(user, host, request):
    request.getfixturevalue("repository")
    git(user, "tag", "-am", "First", "v1")
    user.write(".env", "KEY=1")
    git(user, "add", ".env")
    git(user, "commit", "-qm", "Second")
    questions = "git rev-parse HEAD; git branch --show-current; git describe --dirty; git log -1 --format=%s; git diff"
    for _ in ("clean", "edited"):
        here = subprocess.check_output(questions, shell=True, cwd=user.root, env=user.env, text=True).strip()
        assert printed(user, "--host", host, "--command", questions) == here
        user.write("src/net/__init__.py", "DEPTH = 13\n")


def test_a_host_without_git_still_tells_the_commit(user, repository, tmp_path):
    (tmp_path / "cut").symlink_to(shutil.which("cut"))
    user.profile("local", env={"PATH": str(tmp_path)})
    user.write("ask.py", "import subprocess; subprocess.run(['git', 'rev-parse', '--short', 'HEAD'], check=True)")

    assert printed(user, "ask.py") == git(user, "rev-parse", "--short=7", "HEAD")


def test_a_run_records_its_commit_and_a_patch_of_what_was_not_committed(user, repository):
    user.write("src/net/__init__.py", "DEPTH = 13\n")
    user.write("src/net/new.py", "")

    run = user.json("run", "scripts/train.py")

    assert run["source"]["git_commit"] == git(user, "rev-parse", "HEAD")
    assert run["source"]["uncommitted"] == ["src/net/__init__.py", "src/net/new.py"]
    git(user, "checkout", "src")
    git(user, "apply", f"{run['dir']}/uncommitted.diff")
    assert user.read("src/net/__init__.py") == "DEPTH = 13\n"


def test_a_secret_that_was_taken_out_of_a_file_does_not_go_with_its_committed_version(user, repository):
    user.write("more/requirements.txt", "-i https://me:open-sesame-42@example.com/simple\n")
    git(user, "add", "more")
    git(user, "commit", "-qm", "Second")
    user.write("more/requirements.txt", "-i https://me:${WORD}@example.com/simple\n")

    run = user.json("run", "--command", "git diff && git cat-file --batch-all-objects --batch | grep -ac 'open-'; :")

    assert user.read(f"{run['dir']}/log.txt") == "0\n"
    assert "sesame" not in user.read(f"{run['dir']}/uncommitted.diff")


IGNORED = (
    "best.pt",
    "data/train.txt",
    "data/deep/val.txt",
    "out/ckpt.bin",
    "out/old.txt",
    "assets/a.pt",
    "notes.private",
    "private/diary.txt",
    "api_keys.py",
)
DATA = {"data/train.txt", "data/deep/val.txt"}


@pytest.mark.parametrize(
    ("code", "arguments", "inputs"),
    [
        ("torch.load('best.pt')", [], {"best.pt"}),
        ("open(f'data/{split}.txt')", [], {"data/train.txt"}),
        ("files = (Path(__file__).parents[1] / 'data').glob(pattern)", [], DATA),
        ("out_dir = 'out'\nload(os.path.join(out_dir, 'ckpt.bin'))", [], {"out/ckpt.bin"}),
        ("os.listdir('assets')", [], {"assets/a.pt"}),
        ("import net.reader", [], {"data/deep/val.txt"}),
        ("hydra.main(config_name='big')", [], DATA),
        ("", ["--data-dir", "data"], DATA),
        ("", ["model=big"], DATA),
        ("torch.save(model, 'best.pt'); os.makedirs('out')", ["--output", "data"], set()),
        ("batch['data']  # See notes.private\nprint('no data here')", [], set()),
        ("import api_keys; publish(visibility='private')", [], set()),
        ("open('private/diary.txt')", [], {"private/diary.txt"}),
    ],
)
def test_an_ignored_file_is_sent_if_the_program_names_it_as_an_input(user, repository, code, arguments, inputs):
    user.write(".gitignore", "*.pt\n/data/\nout/\n*private\n*_keys.py")
    for name in IGNORED:
        user.write(name, "text")
    user.write("src/net/reader.py", "PATH = 'data/deep/val.txt'")
    user.write("configs/big.yaml", "corpus: ${paths.root}/data\noutput: out")
    user.write("scripts/job.py", code)

    assert sent(user, "scripts/job.py", "--", *arguments) & set(IGNORED) == inputs


def test_an_ignored_input_that_is_too_large_is_refused_with_two_ways_out(user, repository):
    user.write("gpu-experiment.toml", "max_push_mib = 1")
    user.write(".gitignore", "data")
    user.write("data/big.bin", bytes(2**21))
    user.write("scripts/job.py", "import os; print(os.path.exists('data/big.bin'))")

    error = user.error("run", "scripts/job.py")

    assert error["kind"] == "too_large"
    assert "data/big.bin" in error["message"]
    assert printed(user, "scripts/job.py", "--data", "data") == "True"
    assert printed(user, "scripts/job.py", "--no-send", "data") == "False"
    assert user.json("run", "scripts/train.py", "--", user.root / "data")["state"] == "succeeded"  # Read in place.


def test_an_absolute_path_into_the_project_leads_to_the_runs_copy(user, repository, box):
    user.write("scripts/show.py", "import sys; print(open(sys.argv[1].partition('=')[2]).read())")

    output = printed(user, "scripts/show.py", "--host", "box", "--", f"--config={user.root}/configs/small.json")

    assert output == '{"width": 3}'


def test_a_project_with_a_file_named_hosts_can_run_and_have_hosts(user):
    shutil.rmtree(user.root / "hosts")
    user.write("hosts", "localhost slots=1")
    user.write("show.py", "print(open('hosts').read())")

    user.type("host", "use", "local")

    assert printed(user, "show.py") == "localhost slots=1"


def test_a_global_host_is_known_in_every_project_and_leaves_no_file_in_any(user, box, tmp_path):
    user.type("host", "add", "rented", box.line, "--global", "--password-env", "BOX_PASSWORD", "--device", "cpu")
    other = tmp_path / "other"
    other.mkdir()

    run = user.json("run", "--command", "true", "--host", "rented", cwd=other)

    assert run["state"] == "succeeded"
    assert not (other / "hosts").exists()
    assert not (user.root / "hosts/rented.toml").exists()


def test_a_global_hosts_password_is_kept_from_a_local_run(user):
    user.write(user.home / ".config/gpu-experiment/hosts/far.toml", 'address = "far"\npassword_env = "FAR"')
    user.env["FAR"] = "a long secret"

    assert printed(user, "--command", "echo ${FAR-unset}") == "unset"


def test_git_is_offered_the_notes_and_their_plots_but_no_host_and_no_bulk(user, repository, tmp_path):
    user.write("scripts/job.py", "open('model.bin', 'w')\nfor n in range(1, 9): print(f'step {n} loss {1 / n}')")
    run = user.json("run", "scripts/job.py", "--metric", r"loss=loss (\S+)")

    git(user, "add", ".")

    added = git(user, "diff", "--cached", "--name-only").split()
    assert {"MEMORY.md", run["note"], f"{run['dir']}/run.json"} <= set(added)
    assert any(name.startswith("notebook/experiments/plots/") for name in added)
    assert [name for name in added if "hosts/" in name or "/source/" in name or name.endswith(".bin")] == []
    git(user, "commit", "-qm", "Notes")
    git(user, "clone", "-q", ".", str(tmp_path / "clone"))
    user.json("run", "scripts/train.py", cwd=tmp_path / "clone")
    assert "loss" in (tmp_path / "clone/MEMORY.md").read_text()
    assert user.json("audit", cwd=tmp_path / "clone", status=None)["problems"] == []


def test_excluded_outputs_stay_on_the_host_until_they_are_asked_for(user):
    user.write("job.sh", "mkdir checkpoint-5; touch checkpoint-5/{optimizer.pt,model.bin}")

    run = user.json("run", "job.sh", "--exclude", "optimizer.*")

    assert [os.path.basename(left["path"]) for left in run["left_on_host"]] == ["optimizer.pt"]
    assert run["warnings"] == []
    assert user.json("fetch", "last")["files"] == ["checkpoint-5/model.bin"]
    assert user.json("clean")["removed"] == []
    assert user.json("fetch", "last", "*.pt")["files"] == ["checkpoint-5/optimizer.pt"]


def test_excluded_outputs_do_not_keep_an_idle_host_on(user):
    user.profile("local", on_idle=f"touch {user.shared}/off", idle_minutes=0.005)

    user.json("run", "--command", "touch optimizer.pt", "--exclude", "*.pt")

    eventually((user.shared / "off").exists)
