"""Commands, shell scripts and CUDA sources get what a Python script gets; `exec`, `shell` and `check --script`."""

import os
import shutil
import signal
import subprocess
import sys

import pytest

from agent import LabError
from agent.runs.command import of_command
from support import eventually, on_hosts, processes_with

ELSEWHERE = ["box", "container", "cluster"]


def log(user, run):
    return user.read(f"{run.dir}/log.txt")


@on_hosts("local", slow=ELSEWHERE)
async def test_a_command_runs_on_a_host_without_torch(user, host, service):
    user.profile(host, python=None if host == "local" else "python3")
    user.write(".gitignore", "build/")
    user.write("build/unused", "")
    user.write("build/solver", '#!/bin/sh\necho "$@" "$A" "$B"; ls build; echo \'{"sum": 3}\' > r.json').chmod(0o755)

    run = await service.run(command="./build/solver --n 3 | cat", env={"A": "$(a) 'b'"}, setup="export B=2; cd /")

    assert log(user, run) == "--n 3 $(a) 'b' 2\nsolver\n"
    assert run.findings[0].value == 3
    assert run.note == "notebook/experiments/gpu-solver.md"
    assert "--n 3" in user.read("MEMORY.md")
    assert "run --command './build/solver --n 3 | cat'" in user.read(run.note)


async def test_a_shell_script_saved_on_windows_runs_with_its_arguments(user, service):
    user.write("go.sh", b'\xef\xbb\xbf#!/bin/bash\r\necho "$1" $#\r\npython --version\r\nexit 4\r\n')

    run = await service.run("go.sh", arguments=["a b", "$x"])

    assert log(user, run).startswith("a b 2\nPython 3")
    assert (run.state, run.exit_code) == ("failed", 4)


async def test_root_sends_the_project_and_setup_can_choose_the_python(user, service):
    user.write("project/lib/model.py", "NAME = 'model'")
    user.write("project/conf.txt", "conf")
    user.write(
        "project/tools/train.py", "import os, lib.model as m; print(m.NAME, open('conf.txt').read(), os.getenv('P'))"
    )
    user.write("other/python", '#!/bin/sh\nP=other exec python3 "$@"').chmod(0o755)

    plain = await service.run("project/tools/train.py", root="project")
    other = await service.run("tools/train.py", root="project", setup=f"PATH={user.root}/other:$PATH")

    assert (log(user, plain), log(user, other)) == ("model conf None\n", "model conf other\n")


async def test_a_failed_setup_and_a_missing_program_are_named(user, service):
    runs = [await service.run(command="true", setup="false"), await service.run(command="no_such_program")]

    assert [run.advice[0].rule for run in runs] == ["setup_failed", "missing_program"]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
async def test_a_cuda_source_is_built_with_the_hosts_nvcc(user, service):
    user.write("scale.h", "#define SCALE 2")
    source = '#include <cstdio>\n#include "scale.h"\n__global__ void k() {}\n'
    user.write("k.cu", source + 'int main(int, char** a) { printf("%s=%d\\n", a[1], SCALE * N); }')

    built = await service.run("k.cu", arguments=["x"], env={"NVCCFLAGS": "-DN=21"}, metrics={"x": r"x=(\d+)"})
    broken = await service.run("k.cu")

    assert built.findings[0].value == 42
    assert await service.files(built.id) == []
    assert broken.advice[0].rule == "build_failed"
    assert '"N"' in broken.reason


async def test_a_host_without_nvcc_is_named_before_anything_starts(user, service):
    user.profile("local", env={"PATH": "/nowhere", "CUDA_HOME": "/nowhere"})
    user.write("k.cu", "")

    with pytest.raises(LabError, match="no nvcc"):
        await service.run("k.cu")


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("./my_cuda_program --n 3", "my_cuda_program"),
        ("X=1 python -u src/train.py", "train"),
        ("make && ./bench", "bench"),
        ("python -m pkg.train", "pkg_train"),
        ("source env.sh && . ./more.sh; python eval.py", "eval"),
        ("conda activate x\nmake -j8 train", "make_train"),
        ("conda run -n x python fit.py", "fit"),
        ("nvidia-smi -L", "nvidia-smi"),
        (": '", "command"),
    ],
)
def test_a_command_is_named_after_what_it_runs(tmp_path, command, name):
    assert of_command(command, tmp_path).name == name


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({}, "either"),
        ({"experiment": "job.py", "command": "true"}, "either"),
        ({"command": " "}, "empty"),
        ({"command": "if true"}, "syntax error"),
        ({"experiment": "bad.sh"}, "line 2"),
        ({"experiment": "./binary"}, "--command ./binary"),
        ({"experiment": "job.py", "root": "nowhere"}, "not a folder"),
        ({"experiment": "job.py", "root": "sub"}, "not inside"),
        ({"experiment": "job.py", "env": {"A B": "1"}}, "NAME=VALUE"),
        ({"experiment": "job.py", "env": {"CUDA_VISIBLE_DEVICES": "1"}}, "--gpus"),
        ({"experiment": "job.py", "metrics": {"loss": "(\\d"}}, "not a regular expression"),
        ({"experiment": "job.py", "name": "../x"}, "lr-3e-4"),
        ({"experiment": "job.py", "stall_minutes": 0}, "greater than 0"),
        ({"experiment": "job.py", "data": ["dta"]}, "no data folder 'dta'"),
        ({"experiment": "job.py", "data": ["."]}, "cannot be linked"),
        ({"experiment": "job.py", "data": ["sub:../../x"]}, "cannot be linked"),
        ({"experiment": "job.py", "data": ["job.py"]}, "not a folder"),
        ({"experiment": "job.py", "resume": "nothing"}, "no run"),
    ],
)
async def test_a_bad_option_is_named_before_anything_starts(user, service, options, said):
    for name, text in {"job.py": "", "sub/file": "", "bad.sh": "true\nfi", "binary": b"\x7fELF\0"}.items():
        user.write(name, text)

    with pytest.raises(LabError) as error:
        await service.run(**options)

    assert said in str(error.value)
    assert error.value.exit_status == 2
    assert not (user.root / "notebook").exists()
    assert not (user.home / ".gpu-experiment").exists()


@on_hosts("box", slow=["local", "container", "cluster"])
def test_exec_has_the_profiles_setup_and_passes_on_input_output_and_status(user, host):
    user.profile(host, setup="export A=1; echo noise", env={"B": "2"})

    with user.write("input", bytes(2**20)).open() as source:
        done = user.type("exec", host, "--", "echo $A $B; wc -c; echo bad >&2; exit 7", status=7, stdin=source)

    assert (done.stdout, done.stderr) == (f"1 2\n{2**20}\n", "bad\n")
    assert user.json("exec", host, "--", "printf", "%s|", "a b", "$A")["stdout"] == "a b|$A|"


@pytest.mark.slow
def test_ctrl_c_ends_the_command_of_exec(user):
    client = user.start("exec", "local", "--", f"echo began; tail -f /dev/null {user.shared}", stdin=subprocess.PIPE)
    assert client.stdout.readline() == b"began\n"

    client.send_signal(signal.SIGINT)

    user.finish(client, 130)
    eventually(lambda: not processes_with(user.shared))


@on_hosts("box", slow=["local", "container", "cluster"])
def test_shell_is_a_terminal_with_the_profiles_setup(user, host):
    user.profile(host, setup="export PS1='ready> ' A=41")
    # The child announces itself: bash can lose a Ctrl-C that comes while it is starting one.
    first = "tty; echo $((A + 1)); bash -c 'echo sleeping$A; exec cat'"
    typed = [("ready> ", first), ("sleeping41", "\x03"), ("ready> ", "exit 5")]

    shown = user.converse("shell", host, answers=typed, status=5)

    assert "/dev/pts/" in shown
    assert "42" in shown


@on_hosts(slow=["local", "box"])
def test_check_names_the_imports_that_the_host_lacks(user, host):
    user.write("helper/__init__.py", "from . import inner")
    user.write("helper/inner.py", "def f():\n    import absent_two.sub")
    user.write("unused.py", "import absent_three")
    user.write("job.py", "import json, torch, helper, absent_one\ntry: import optional\nexcept ImportError: pass")

    report = user.json("check", "--script", "job.py", status=1)

    lacking = [(one["name"], one["file"]) for one in report["missing_imports"]]
    assert lacking == [("absent_one", "job.py"), ("absent_two", "helper/inner.py")]
    assert report["disk_free_bytes"] > 0
    assert host != "local" or bool(report["nvcc"]) >= bool(shutil.which("nvcc"))


@pytest.mark.slow
def test_check_lists_a_clusters_modules(user, cluster):
    (user.shared / "modules/cuda").mkdir(parents=True)
    (user.shared / "modules/cuda/12.4").write_text("#%Module\n")
    user.profile("cluster", env={"MODULEPATH": f"{user.shared}/modules"})

    assert "`module load`: cuda/12.4" in user.type("check", "cluster").stdout


async def test_commands_share_a_note_only_if_they_run_the_same_script(user, service):
    for name in "ab":
        user.write(f"{name}/main.sh", "")
    asked = [("bash a/main.sh", None), ("bash b/main.sh", None), ("cd b && bash main.sh", None), ("bash main.sh", "a")]
    asked += [("bash a/main.sh config.py", None)]

    a, b, *others = [(await service.run(command=command, root=root)).note for command, root in asked]

    assert a != b
    assert others == [b, a, a]


async def test_a_script_that_mentions_a_module_is_run_and_not_sourced(user, service):
    user.write("job.sh", "# On the cluster: module load cuda\n(return 0 2>/dev/null) || echo trained")

    assert user.read(f"{(await service.run('job.sh')).dir}/log.txt") == "trained\n"


async def test_python_is_found_where_the_host_has_only_python3(user, service):
    (user.shared / "bin").mkdir()
    for name, target in {"python3": os.path.realpath(sys.executable), "bash": shutil.which("bash")}.items():
        (user.shared / "bin" / name).symlink_to(target)
    user.profile("local", python="python3", setup=f"PATH={user.shared}/bin")

    run = await service.run(command="python -c 'print(6 * 7)'")

    assert user.read(f"{run.dir}/log.txt") == "42\n"
    assert await service.files(run.id) == []
