"""A Triton kernel that reads a matrix by columns, and a kernel of torch.compile."""

import sys

import torch
import triton
import triton.language as tl

device, n = sys.argv[1], int(sys.argv[2]) if sys.argv[2:] else 4096 if sys.argv[1] == "cuda" else 64


@triton.jit
def column_sums(x, out, n: tl.constexpr):
    column = tl.load(x + tl.arange(0, n) * n + tl.program_id(0))  # uncoalesced_access
    tl.store(out + tl.program_id(0), tl.sum(column))


x, out = torch.randn(n, n, device=device), torch.empty(n, device=device)
smooth = torch.compile(lambda x: (x * x + 1).log() * x.sin())
for _ in range(20 if n > 256 else 1):
    column_sums[(n,)](x, out, n)  # launch
    smooth(x)
torch.testing.assert_close(out, x.sum(0), atol=0.01, rtol=0.001)
