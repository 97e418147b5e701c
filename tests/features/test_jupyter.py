"""A Jupyter notebook runs with its parameters, and comes back executed."""

import json

import pytest

from agent.worker.injected.notebook import parameters
from support import eventually
from support.projects import new_repository


def notebook(*cells):
    made = [
        {"cell_type": "code", "source": text, "metadata": {}, "outputs": [], "execution_count": 1} for text in cells
    ]
    kernel = {"name": "my-laptop", "display_name": "Mine", "language": "python"}
    return json.dumps({"cells": made, "metadata": {"kernelspec": kernel}, "nbformat": 4, "nbformat_minor": 4}).encode()


def outputs(user, run, name="explore.out.ipynb"):
    cells = json.loads(user.read(f"{run['dir']}/files/{name}"))["cells"]
    return [[output["output_type"] for output in cell["outputs"]] for cell in cells]


def test_a_notebook_runs_in_its_folder_with_its_parameters_and_comes_back_executed(user):
    new_repository(user)
    cells = (
        "%time 1\nλ = 'é'; lr = 0.1  # Rate\ntwice = 2 * lr",
        "import net\nprint('loss:', twice + net.DEPTH)",
        "open('a').read()",
    )
    user.write("notebooks/explore.ipynb", notebook(*cells))
    user.write("notebooks/a", "beside")

    run = user.json("run", "notebooks/explore.ipynb", "--set", "lr=0.25", "--metric", r"loss=loss: (\S+)")

    assert (run["findings"][0]["key"], run["findings"][0]["value"]) == ("loss", 12.5)
    assert outputs(user, run, "notebooks/explore.out.ipynb")[1:] == [["stream"], ["execute_result"]]


@pytest.mark.parametrize("cell", ["lr = 1\nfiles = !ls", "lr = 1\nlen?", "lr = 1\nname = ('%d'\n  % lr)"])
def test_a_parameter_is_found_beside_ipythons_syntax(cell):
    assert parameters(json.loads(notebook("%%bash\nrate=1", cell))).keys() - {"name"} == {"lr"}


def test_a_notebook_that_fails_comes_back_as_far_as_it_got(user):
    user.write("explore.ipynb", notebook("print(1)", "1 / 0", "print(3)"))

    run = user.json("run", "explore.ipynb", status=1)

    assert run["reason"] == "ZeroDivisionError: division by zero"
    assert outputs(user, run) == [["stream"], ["error"], []]


@pytest.mark.slow
def test_a_cancelled_notebook_keeps_the_output_of_the_cell_that_was_running(user):
    user.write("explore.ipynb", notebook("import time; print('began', flush=True); time.sleep(600)"))
    user.json("run", "explore.ipynb", "--detach")
    eventually(lambda: "began" in user.type("logs", "last").stdout)

    assert outputs(user, user.json("cancel", "last", status=None)) == [["stream"]]


@pytest.mark.parametrize(
    ("content", "words", "kind"),
    [
        (notebook("lr = 1"), ["--set", "rl=2"], "parameter"),
        (notebook("lr = 1"), ["--", "--rl", "2"], "parameter"),
        (b"<<<<<<< HEAD", [], "script"),
    ],
)
def test_a_wrong_notebook_or_parameter_is_refused_before_the_start(user, content, words, kind):
    user.write("explore.ipynb", content)

    assert user.error("run", "explore.ipynb", *words)["kind"] == kind
