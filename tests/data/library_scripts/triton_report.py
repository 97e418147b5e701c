"""Triton's `perf_report` around a formula, since no kernel can run without a GPU."""

import triton.testing

sizes = triton.testing.Benchmark(
    x_names=["M", "N"],
    x_vals=[256, 1024, 4096],
    line_arg="provider",
    line_vals=[2, 3],
    line_names=["Torch", "Triton"],
    ylabel="TFLOPS",
    plot_name="matmul",
    args={},
)
triton.testing.perf_report(sizes)(lambda M, N, provider: provider * M / 1000).run(print_data=True, save_path=".")
