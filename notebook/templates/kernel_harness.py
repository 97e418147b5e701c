"""How fast is the kernel in NAME_kernel.py, and is it right?"""

# Put your own reference and inputs here, and your kernel in NAME_kernel.py. To let a model improve the kernel:
#   gpu-experiment optimize NAME --edit experiments/NAME_kernel.py --goal kernel_us --same kernel_error=1e-5
# In FP16 write 2e-3 there, and in BF16 2e-2, as the harness allows.

import torch

from gpuexp import Lab, experiment
from gpuexp.kernels import judge_kernel


def reference(x, weight):
    """RMS normalisation, written to be plainly right. It is also called with float64 inputs."""
    return x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt() * weight


# Each call is timed alone, so choose sizes at which it takes 100 µs or more.
@experiment(quick={"rows": 256}, minimum={"rows": 1, "width": 1})
def main(lab: Lab, rows: int = 16384, width: int = 1024) -> None:
    from NAME_kernel import kernel  # Only now, when the harness holds the real clock.

    def inputs():
        return torch.randn(rows, width, device=lab.device), torch.randn(width, device=lab.device)

    judge_kernel(lab, kernel, reference, inputs)
