"""A user's own scripts run unchanged."""

import json
import os

import pytest

from support import on_hosts


def values(run):
    return {finding["key"]: finding["value"] for finding in run["findings"] if finding["basis"] == "reported"}


def test_a_script_gets_its_arguments_and_modules_and_its_files_come_back(user, host):
    user.write("项目 a/helper/__init__.py", "SCALE = 3")
    user.write("项目 a/config.txt", "4")
    user.write(
        "项目 a/train it.py",
        """
        import json, os, sys
        from helper import SCALE
        print("参数", sys.argv[1:], os.environ["GREETING"])
        here = os.path.dirname(os.path.abspath(__file__))
        os.mkdir("out")
        open("out/图.bin", "wb").write(bytes(range(256)) * 4000)
        result = {"吞吐": SCALE * int(open("config.txt").read()), "by": [{"ms": 1.5}], "ok": True, "name": "x"}
        json.dump(result, open(os.path.join(here, "results.json"), "w"))
        """,
    )
    user.profile(host, env={"GREETING": "$(hi) 'there'"})

    run = user.json("run", "项目 a/train it.py", "--", "--json", "a b", "$HOME;`id`")

    assert values(run) == {"吞吐": 12, "by.0.ms": 1.5}
    assert run["findings"][-1]["key"] == "wall_time"
    assert run["findings"][-1]["value"] > 0
    assert user.read(f"{run['dir']}/log.txt") == "参数 ['--json', 'a b', '$HOME;`id`'] $(hi) 'there'\n"
    files = user.root / run["dir"] / "files"
    assert sorted(path.name for path in files.rglob("*") if path.is_file()) == ["results.json", "图.bin"]
    assert (files / "out/图.bin").read_bytes() == bytes(range(256)) * 4000
    assert run["note"] == "notebook/experiments/gpu-train-it.md"
    assert "`吞吐` 12 reported" in user.read("MEMORY.md")
    assert "all there already" in user.type("run", "项目 a/train it.py").stderr


def test_private_and_ignored_files_are_not_sent(user):
    for name in (".env", ".git/config", "env/pyvenv.cfg", "env/lib.py", "big.ckpt", "lib/local.py", "key.pem"):
        user.write(name, "private")
    for name in ("keep.ckpt", "lib/used.py"):
        user.write(name, "")
    user.write(".gitignore", "*.ckpt\n!keep.ckpt\n")
    user.write("lib/.gitignore", "local.py\n")
    (user.root / "innocent.txt").symlink_to(".env")
    user.write("show.py", "import pathlib; print(*sorted(str(p) for p in pathlib.Path().rglob('*') if p.is_file()))")
    user.type("run", "show.py")

    run = user.json("run", "show.py")

    assert user.read(f"{run['dir']}/log.txt").split() == ["keep.ckpt", "lib/used.py", "show.py"]


def test_a_linked_package_goes_along_and_results_come_first_wherever_they_were_written(user):
    user.write("library/common/__init__.py", "N = 7")
    (user.root / "library/common/again").symlink_to(".")
    user.write(
        "job/job.py",
        """
        import common, json, os
        os.mkdir("../out")
        json.dump({f"word{n}": n for n in range(900)}, open("a_vocab.json", "w"))
        json.dump({"tok_s": common.N}, open("../out/metrics.json", "w"))
        """,
    )
    (user.root / "job/common").symlink_to("../library/common")

    run = user.json("run", "job/job.py")

    assert values(run) == {"tok_s": 7}
    assert [(skip["name"], skip["code"]) for skip in run["skipped"]] == [("a_vocab.json", "data_file")]
    assert sorted(os.listdir(user.root / run["dir"] / "files")) == ["a_vocab.json", "out"]


@on_hosts("local", slow=["box", "container", "cluster"])
def test_collect_fetches_only_what_was_written_during_the_run(user, host):
    (user.shared / "old_results.json").write_text('{"old": 1}')
    user.profile(host, collect=[f"{user.shared}/*_results.json"])
    user.write("job.py", f"open('{user.shared}/new_results.json', 'w').write('{{\"new\": 2}}')")

    run = user.json("run", "job.py")

    assert values(run) == {"new": 2}
    assert os.listdir(user.root / run["dir"] / "files") == ["new_results.json"]


async def test_collect_takes_a_folder_and_paths_as_they_are_typed(user, service):
    user.profile("local", collect=["～/a.txt ", "~/out"])

    run = await service.run(command="cd; mkdir -p out/deep; touch a.txt out/deep/b.txt other.txt")

    assert await service.files(run.id) == ["a.txt", "b.txt"]


def test_bad_numbers_and_broken_json_cost_only_themselves(user):
    user.write(
        "job.py",
        r"""
        open("a.json", "w").write('{"nan": NaN, "inf": -Infinity, "huge": 1e999, "fine": 1, "wall_time": 9}')
        open("b.json", "w").write('{"half": [1, ')
        open("c.json", "wb").write('{"fine": 2, "速度": 3}'.encode("gbk"))
        open("d.json", "w").write("[" * 100000)
        open("e.json", "w").write('{"curve": %s, "\\ud800": 4}' % list(range(1000)))
        """,
    )

    run = user.json("run", "job.py")

    assert values(run) == {"fine": 1, "a.wall_time": 9, "c.fine": 2, "速度": 3, "curve.999": 999, "?": 4}
    assert [skip["name"] for skip in run["skipped"]] == ["nan", "inf", "huge", "b.json", "d.json"]


def test_links_and_oversized_outputs_stay_on_the_host_without_failing_the_run(user):
    user.write("gpu-experiment.toml", "max_fetch_mib = 1")
    user.write(
        "job.py",
        """
        import os
        os.symlink("/etc/passwd", "link.json"); os.symlink("/etc", "folder"); os.mkfifo("pipe")
        open("big.bin", "wb").write(bytes(2**21))
        open(b"\\xd6\\xd0.json", "w").write("5")
        """,
    )

    run = user.json("run", "job.py")

    assert os.listdir(user.root / run["dir"] / "files") == ["中.json"]
    assert {os.path.basename(left["path"]) for left in run["left_on_host"]} == {
        "link.json",
        "folder",
        "pipe",
        "big.bin",
    }
    assert "big.bin" in user.read(run["note"])


@on_hosts("local", slow=["box", "container", "cluster"])
def test_the_log_is_exact_and_its_tail_is_short_and_readable(user, host):
    user.write(
        "job.py",
        r"""
        import os, sys
        out = sys.stdout.buffer
        out.write(b"x" * 3_000_000 + b"\n" + b"".join(b"\r%d%%" % i for i in range(300_000)) + b"\n")
        out.write("显存\n".encode("gbk") + b"\x1b[31mred\x1b[0m \xff\x00\n"); out.flush()
        os.system("echo last > /dev/stderr")
        """,
    )
    bar = b"".join(b"\r%d%%" % i for i in range(300_000))

    done = user.type("run", "job.py", "--json")

    run = json.loads(done.stdout)
    assert "显存\n" in done.stderr
    ending = "显存\n".encode("gbk") + b"\x1b[31mred\x1b[0m \xff\x00\nlast\n"
    assert (user.root / run["dir"] / "log.txt").read_bytes() == b"x" * 3_000_000 + b"\n" + bar + b"\n" + ending
    note = user.read(run["note"])
    assert "299999%\n显存\nred �\nlast\n" in note
    assert len(note) < 4000


def test_scripts_saved_on_windows_run_as_python_would_run_them(user):
    user.write("bom.py", '\ufeffprint("好")\r\n'.encode())
    user.write("gbk.py", '# coding: gbk\r\nprint("好")\r\n'.encode("gbk"))

    for name in ("bom.py", "gbk.py"):
        assert user.read(f"{user.json('run', name)['dir']}/log.txt") == "好\n"


async def test_a_file_beside_the_script_may_have_any_name_and_its_crlf_is_named(user, service):
    user.write("\udcd6\udcd0.txt", "7")  # As a zip from a Chinese Windows unpacks.
    user.write("helper.sh", b"cd .\r\n\r\nif true; then\r\n:\r\nfi\r\n")
    user.write("job", "\ufeff#!/bin/bash\r\ncat *.txt\r\necho\r\nbash helper.sh\r\n".encode())

    run = await service.run("./job")

    assert user.read(f"{run.dir}/log.txt").startswith("7\n")
    assert run.advice[0].rule == "windows_line_endings"


@pytest.mark.slow
async def test_a_killed_experiments_scratch_files_are_not_fetched(user, service):
    user.write(
        "job.py",
        """
        import os
        from gpuexp import experiment
        from gpuexp.report import scratch

        @experiment()
        def main(lab):
            with scratch(lab) as folder:
                os.mkdir("../own.part")
                for path in ("../own.part/kept", f"{folder}/checkpoint"):
                    open(path, "w").close()
                os._exit(9)
        """,
    )

    run = await service.run("job.py")

    assert run.state == "failed"
    assert os.listdir(user.root / run.dir / "files") == ["own.part"]


def test_the_environments_own_sitecustomize_still_loads(user):
    user.write("site/sitecustomize.py", "print('theirs')")
    user.profile("local", env={"PYTHONPATH": str(user.root / "site")})
    user.write("job/job.py", "")

    assert user.read(f"{user.json('run', 'job/job.py')['dir']}/log.txt") == "theirs\n"


def test_a_local_script_cannot_see_another_hosts_password(user):
    user.profile("far", address="127.0.0.1", password_env="FAR_PASSWORD")
    user.env["FAR_PASSWORD"] = "planted-password"
    user.write("job.py", "import os; print(os.environ)")

    log = user.read(f"{user.json('run', 'job.py')['dir']}/log.txt")

    assert "HOME" in log
    assert "planted-password" not in log


@pytest.mark.parametrize(
    ("source", "exit_code", "rule", "evidence"),
    [
        ("import flash_attn", 1, "missing_module", "flash_attn"),
        ("import os; os.kill(os.getpid(), 9)", 137, "killed", "SIGKILL"),
        ("print('CUDA out of memory, retrying'); 1 / 0", 1, "script_error", "ZeroDivisionError"),
        ("raise SystemExit(7)", 7, "script_error", "exited with 7"),
    ],
)
def test_a_failure_is_named_and_memory_is_left_alone(user, source, exit_code, rule, evidence):
    user.write("job.py", source)

    run = user.json("run", "job.py", status=1)

    assert (run["state"], run["exit_code"], run["advice"][0]["rule"]) == ("failed", exit_code, rule)
    assert evidence in run["reason"]
    assert "nothing below counts" in user.read(run["note"])
    assert not (user.root / "MEMORY.md").exists()


async def test_outputs_named_in_gbk_come_back_readable_and_replace_no_other(user, service):
    names = ["结果.txt".encode(), "结果.txt".encode("gbk"), "图/".encode() + "曲线".encode("gbk")]
    user.write("job.py", f"import os; os.mkdir('图')\nfor n, name in enumerate({names}): open(name, 'w').write(str(n))")

    run = await service.run("job.py")

    files = {name: user.read(f"{run.dir}/files/{name}") for name in await service.files(run.id)}
    assert files == {"结果.txt": "0", "gbk/结果.txt": "1", "图/曲线": "2"}
    assert (await service.clean())["removed"] == [run.id]


async def test_a_folder_with_nothing_to_send_is_there_and_empty(user, service):
    user.write("job.py", "import glob; print(*sorted(glob.glob('**/', recursive=True)), glob.glob('*/.*'))")
    user.write(".gitignore", "*.pt\nout/\ncache/\n")
    for name in (
        "checkpoints/.gitkeep",
        "checkpoints/a.pt",
        "models/old/a.pt",
        "out/ck/.gitkeep",
        "cache/a.txt",
        "set/a.txt",
    ):
        user.write(name, "")
    (user.root / "data/raw").mkdir(parents=True)

    run = await service.run("job.py", data=["set:data"])
    again = await service.verify(run.id)

    for run_id in (run.id, again["reruns"][0]):
        assert user.read(f"notebook/runs/{run_id}/log.txt").startswith("checkpoints/ data/ out/ out/ck/ []")


@pytest.mark.slow
async def test_a_gate_that_fails_under_other_settings_points_at_them(user, service):
    user.write(
        "job.py", "from gpuexp import experiment\n@experiment\ndef main(lab, steps: int = 9): lab.gate('g', False)"
    )

    (advice,) = (await service.run("job.py", parameters={"steps": 1})).advice

    assert advice.rule == "gate_failed"
    assert "the default steps" in advice.action
