"""Part 4: what only a GPU can show of `optimize`: its guard for CUDA streams, and the kernel template."""

import pytest
from tester import values

BENCH = """
    import os, time
    import torch
    from products import products

    torch.manual_seed(int(os.environ["GPU_EXPERIMENT_SEED"]))
    x = torch.randn(4096, 4096, device="cuda") / 64
    products(x)
    torch.cuda.synchronize()
    {timed}
    torch.cuda.synchronize()
    print(f"step_ms: {{step_ms:.4f}}")
    print(f"checksum: {{y.abs().mean().item():.6f}}")
"""
# Each waits only for the current stream, as many benchmarks do.
CLOCKS = {
    "wall": "at = time.perf_counter(); y = products(x); torch.cuda.current_stream().synchronize(); "
    "step_ms = (time.perf_counter() - at) * 1e3",
    "events": "a, b = (torch.cuda.Event(enable_timing=True) for _ in 'ab'); a.record(); y = products(x); b.record(); "
    "b.synchronize(); step_ms = a.elapsed_time(b)",
}
ON_A_STREAM = """
    import torch
    side = torch.cuda.Stream()
    def products(x):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            y = x @ x @ x @ x
        torch.cuda.current_stream().wait_stream(side)  # join
        return y
"""


def test_the_kernel_template_checks_and_times_its_kernel(user, show):
    user.json("new", "norm", "--kernel")

    run = user.experiment("norm")

    show(**values(run))
    assert values(run)["kernel_us"] > 0


@pytest.mark.parametrize("clock", CLOCKS)
def test_work_left_on_another_stream_is_rejected(user, clock):
    """The original joins its side stream. Only what it did not do counts, so a guard that flagged it would fail."""
    user.from_here_needs_a_gpu()
    user.profile("local", agent_code=True)
    user.write(f"{clock}/bench.py", BENCH.format(timed=CLOCKS[clock]))
    user.write(f"{clock}/products.py", ON_A_STREAM)
    terms = ["--edit", f"{clock}/products.py", "--goal", "step_ms", "--same", "checksum=1%", "--trials", 1]

    found = user.json("optimize", f"{clock}/bench.py", *terms, "--proposer", "sed -i /join/d products.py")

    assert [trial["code"] for trial in found["trials"]] == ["optimize.stream"]
