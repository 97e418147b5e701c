"""Profiling an unchanged script."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from agent.results.analysis import analyze
from support import CHECKOUT, need

CAPTURE = CHECKOUT / "experiments/gpuexp/capture.py"
SLOW_SCRIPTS = sorted(
    path for path in (CHECKOUT / "tests/data/slow_scripts").glob("*.py") if path.name != "training.py"
)
VALUES = """
    import torch
    big, zero, twos = torch.randn(512, 1024), torch.zeros(512, 1024), torch.full((512, 1024), 2.0)
    pixels, buffer = torch.randint(256, (512, 1024)).double(), torch.empty(512, 1024)
    for step in range(4):
        fresh = torch.randn(512, 1024)
        buffer.copy_(big)  # redundant_write
        scratch = torch.zeros(512, 1024)  # dead_write
        scratch.copy_(fresh)
        big.double()  # repeated_copy
        twin = fresh.clone()  # duplicate_tensor
        fresh * zero  # all_zero
        fresh * twos  # single_value
        pixels * 0.37  # wide_type
        total = torch.zeros(512, 1024)
        total.add_(fresh * big)
        total.half().float() * 0.37
"""
LINES = """
    import torch
    x, a, b, c = (torch.randn(512, 1024) for _ in range(4))
    zero, weight = torch.zeros(512, 1024), torch.randn(512, 1024, requires_grad=True)
    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx, value):
            return value * 2
        @staticmethod
        def backward(ctx, gradient):
            return zero - gradient  # all_zero
    for step in range(4):
        x + a + b + c + zero  # all_zero
        a * x * b * zero, c * zero  # all_zero
        weight.grad = None
        (weight * a).relu().square().mean().backward()
        torch.autograd.grad((Custom.apply(weight * b) * c).sum(), weight)
"""


@pytest.fixture
def python(request):
    if getattr(request, "param", None) != "torch 2.0":
        return sys.executable
    python = Path(os.environ.get("GPU_EXPERIMENT_TEST_CONDA", "/nonexistent"), "envs/myconda/bin/python")
    need(python.exists(), "GPU_EXPERIMENT_TEST_CONDA, as .ci/run sets it")
    return python


@pytest.fixture
def capture(python, tmp_path):
    def capture(script, *arguments, options=(), **environment):
        if isinstance(script, str):
            (tmp_path / "script.py").write_text(textwrap.dedent(script))
            script = "script.py"
        command = [python, CAPTURE, "--out", "out", *options, "--", script, *arguments]
        return subprocess.run(
            command, cwd=tmp_path, env=os.environ | environment, capture_output=True, text=True, timeout=200
        )

    return capture


@pytest.mark.parametrize("ending", ["pass", "sys.exit(7)", "sys.exit('no')", "1 / 0", "raise KeyboardInterrupt", "def"])
def test_a_script_sees_and_does_what_it_would_under_python(capture, tmp_path, ending):
    script = f"""
        import atexit, sys
        atexit.register(lambda: print(sys.modules["__main__"].atexit.__name__))
        print(__name__, __file__, __spec__, sys.argv, sys.path, "torch" in sys.modules)
        {ending}
    """
    ours = capture(script, "--", "--mode", "a b")
    plain = subprocess.run(
        [sys.executable, "script.py", "--", "--mode", "a b"], cwd=tmp_path, capture_output=True, text=True
    )

    told, _, rest = ours.stderr.partition("\n")
    assert (ours.returncode, ours.stdout, rest) == (plain.returncode, plain.stdout, plain.stderr)
    assert "Nothing was recorded" in told


@pytest.mark.parametrize("python", ["today", pytest.param("torch 2.0", marks=pytest.mark.slow)], indirect=True)
@pytest.mark.parametrize("script", [VALUES, LINES], ids=["patterns", "long lines and backward"])
@pytest.mark.slow
def test_each_value_pattern_is_found_on_its_line_and_on_no_other(capture, tmp_path, script):
    done = capture(script, options=("--mode", "values", "--seconds", "60"), RANK="3")

    found = [(tip.place, tip.rule) for tip in analyze(tmp_path / "out/values-rank3.json").advice if tip.bytes_at_stake]
    lines = enumerate(script.splitlines(), 1)
    marked = [(f"script.py:{n}", line.partition("# ")[2]) for n, line in lines if "#" in line]
    assert sorted(found) == sorted(marked), done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("script", SLOW_SCRIPTS, ids=lambda path: path.stem)
def test_the_first_advice_names_the_planted_fault(capture, tmp_path, script):
    rule, _, function = script.read_text().lstrip('"').partition(":")[0].split()

    capture(script)

    tip = analyze(tmp_path / "out/trace.json").advice[0]
    assert tip.rule == rule and tip.place.startswith(script.name) and function in tip.place


@pytest.mark.slow
@pytest.mark.parametrize("python", ["today", "torch 2.0"], indirect=True)
@pytest.mark.parametrize("mode", ["torch", "values"])
def test_training_with_workers_is_unchanged_and_only_a_window_is_kept(capture, tmp_path, mode):
    script = """
        import torch
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(512, 512), torch.nn.Dropout(), torch.nn.LayerNorm(512))
        optimizer = torch.optim.Adam(model.parameters())
        for epoch in range(3):
            for batch in torch.utils.data.DataLoader(torch.randn(2048, 512), 512, shuffle=True, num_workers=1):
                optimizer.zero_grad()
                model(batch).sin().mean().backward()
                optimizer.step()
        print(model[0].weight.sum().item(), flush=True)
    """
    done = capture(script, options=("--mode", mode, "--seconds", "60"))
    plain = subprocess.run([done.args[0], "script.py"], cwd=tmp_path, capture_output=True, text=True)

    assert (done.returncode, done.stdout) == (0, plain.stdout) and "optimizer steps: 5" in done.stderr
    (file,) = (tmp_path / "out").iterdir()
    analysis = analyze(file)
    if mode == "torch":
        assert sum(frame.calls for frame in analysis.tree.walk() if frame.name == "aten::sin") == 5
    else:
        assert analysis.advice == [] and analysis.facts["bytes_written"] and not analysis.facts["unchecked"]


@pytest.mark.slow
@pytest.mark.parametrize("python", ["today", "torch 2.0"], indirect=True)
def test_a_script_with_no_steps_is_recorded_while_it_runs_and_may_profile_itself(capture, tmp_path):
    script = """
        import os, torch
        x = torch.randn(200, 200)
        while not os.path.exists("out/trace.json"):
            x @ x
        with torch.profiler.profile() as own:
            x.cos()
        print([event.name for event in own.events() if "aten" in event.name])
    """
    done = capture(script, options=("--seconds", "0.3"))

    assert (done.returncode, done.stdout) == (0, "['aten::cos']\n"), done.stderr
    assert analyze(tmp_path / "out/trace.json").facts["bottom_up"][0]["name"] == "aten::mm"


@pytest.mark.slow
def test_a_wait_for_workers_is_not_hidden_by_the_batches_that_they_had_ready(capture, tmp_path):
    script = """
        import time, torch
        class Slow(torch.utils.data.Dataset):
            def __len__(self):
                return 36
            def __getitem__(self, index):
                time.sleep(0.4)
                return index
        optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)], lr=0.1)
        for step, batch in enumerate(torch.utils.data.DataLoader(Slow(), num_workers=4)):
            time.sleep(1 if step == 0 else 0.01)
            optimizer.step()
    """
    capture(script, options=("--seconds", "60"))

    tip = analyze(tmp_path / "out/trace.json").advice[0]
    assert tip.rule == "input_pipeline" and tip.saving_us > 400_000
