"""Installs, and a host like a rented one: conda, Python 3.9 and torch 2.0. `.ci/run` prepares that conda."""

import subprocess
import sys
from importlib.metadata import distribution

import pytest

from support import CHECKOUT
from support.dashboard import Ui

pytestmark = pytest.mark.slow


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


@pytest.fixture(scope="session")
def venv(tmp_path_factory):
    """An environment with only torch, linked from ours, so that pip must still bring all else that is declared."""
    folder = tmp_path_factory.mktemp("venv")
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    (site,) = folder.glob("lib/*/site-packages")
    torch = distribution("torch")
    for name in {path.parts[0] for path in torch.files} - {".."}:
        (site / name).symlink_to(torch.locate_file(name))
    return folder


@pytest.fixture(params=["wheel", "git"])
def installed(request, venv, tmp_path):
    """The environment, with the project installed from a wheel or from git."""
    pip, source = [venv / "bin/pip", "--quiet"], f"git+file://{CHECKOUT}"
    if request.param == "wheel":
        subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, CHECKOUT], check=True)
        (source,) = tmp_path.glob("*.whl")
    subprocess.run([*pip, "install", "--no-compile", source], check=True)
    yield venv
    subprocess.run([*pip, "uninstall", "--yes", "gpu-experiment"], check=True)


@pytest.mark.xdist_group("venv")
def test_an_installed_copy_runs_the_main_job_in_an_empty_folder(user, tmp_path, installed):
    (empty := tmp_path / "empty").mkdir()
    user.program = [installed / "bin/gpu-experiment"]

    run = user.json("run", "gpu_cuda_graph_deep", cwd=empty)

    assert "trace_speedup" in (empty / run["note"]).read_text()
    ui = Ui(user, "--no-open", "--workspace", empty)
    with ui.client() as page:
        paths = [ui.url, "/static/pages/runs.js", "/lib/bokeh.js", "/lib/bokeh-api.js", "/lib/datatables.js"]
        assert {page.get(path).status_code for path in paths} == {200}
    assert "trace_speedup" in (empty / "MEMORY.md").read_text()
    (record,) = installed.glob("lib/*/site-packages/gpu_experiment-*/RECORD")
    folders = {line.split("/")[0] for line in record.read_text().splitlines()}
    assert folders == {"agent", "gpuexp", record.parent.name, ".."}
    assert (record.parents[1] / "agent/data/hosts/examples/a16.toml").is_file()
    assert len(user.json("list", cwd=empty)) == 37
    alone = [installed / "bin/python", "-m", "gpuexp", "out", "gpu_scheduler_sim", "--device=cpu", "--size=quick"]
    subprocess.run(alone, cwd=empty, check=True)
