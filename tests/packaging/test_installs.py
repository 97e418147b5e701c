"""Installs, and a box like the rented one: conda, Python 3.9 and torch 2.0. `.ci/run` prepares that conda."""

import os
import subprocess
import sys

import pytest

from support import CHECKOUT

pytestmark = pytest.mark.slow


def test_the_kit_passes_its_tests_on_python_39_with_torch_20(conda):
    pytest_command = [conda / "envs/myconda/bin/python", "-m", "pytest", "-qp", "no:cacheprovider", "-c", os.devnull]
    kit = CHECKOUT / "tests/kit"
    env = {**os.environ, "PYTHONPATH": str(CHECKOUT / "experiments")}

    assert subprocess.run([*pytest_command, f"--confcutdir={kit}", kit], env=env).returncode == 0


def test_a_rented_box_from_its_ssh_line_to_a_note(user, box, conda):
    (box.home / "miniconda3").symlink_to(conda)
    user.type("host", "add", "a16", box.line, "--password-env", "BOX_PASSWORD", "--device", "cpu")
    user.type("host", "use", "a16")

    run = user.json("run", "gpu_cuda_graph_deep")
    assert (run["environment"]["python"][:4], run["environment"]["torch"][:4]) == ("3.9.", "2.0.")

    user.profile("a16", setup="set -u; conda activate myconda")
    assert user.json("check")["torch"].startswith("2.0.")
    run_id = user.start_gated()
    user.await_start()
    assert user.json("cancel", run_id)["state"] == "cancelled"


@pytest.mark.parametrize("way", ["wheel", "git"])
def test_an_installed_copy_runs_the_main_job_in_an_empty_folder(user, tmp_path, way):
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    pip, source = [tmp_path / "venv/bin/pip", "--quiet"], f"git+file://{CHECKOUT}"
    if way == "wheel":
        subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, CHECKOUT], check=True)
        (source,) = tmp_path.glob("*.whl")
    subprocess.run([*pip, "install", "torch==2.13.0", source], check=True)
    (empty := tmp_path / "empty").mkdir()
    user.program = [tmp_path / "venv/bin/gpu-experiment"]

    run = user.json("run", "gpu_cuda_graph_deep", cwd=empty)

    assert "trace_speedup" in (empty / run["note"]).read_text() and "trace_speedup" in (empty / "MEMORY.md").read_text()
    (record,) = tmp_path.glob("venv/lib/*/site-packages/gpu_experiment-*/RECORD")
    installed = {line.split("/")[0] for line in record.read_text().splitlines()}
    assert installed == {"agent", "gpuexp", record.parent.name, ".."}
    assert (record.parents[1] / "agent/data/hosts/examples/a16.toml").is_file()
    assert len(user.json("list", cwd=empty)) == 37
    alone = [tmp_path / "venv/bin/python", "-m", "gpuexp", "out", "gpu_scheduler_sim", "--device=cpu", "--size=quick"]
    subprocess.run(alone, cwd=empty, check=True)
