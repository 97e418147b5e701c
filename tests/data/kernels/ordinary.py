"""Vector add, softmax and matmul, as people write them for a GPU. The argument scales the sizes."""

import sys

import torch
import triton
import triton.language as tl

SCALE = int(sys.argv[1]) if sys.argv[1:] else 1
DEVICE = triton.runtime.driver.active.get_active_torch_device()


@triton.jit
def add_kernel(x, y, out, n, block: tl.constexpr):
    at = tl.program_id(0) * block + tl.arange(0, block)
    tl.store(out + at, tl.load(x + at, mask=at < n) + tl.load(y + at, mask=at < n), mask=at < n)


@triton.jit
def softmax_kernel(x, out, columns, block: tl.constexpr):
    lanes = tl.arange(0, block)
    at = tl.program_id(0) * columns + lanes
    row = tl.load(x + at, mask=lanes < columns, other=-float("inf"))
    powers = tl.exp(row - tl.max(row))
    tl.store(out + at, powers / tl.sum(powers), mask=lanes < columns)


@triton.autotune([triton.Config({"tile": 64}), triton.Config({"tile": 32})], key=["m", "n", "k"])
@triton.jit
def matmul_kernel(a, b, c, m, n, k, tile: tl.constexpr, step: tl.constexpr):
    rows = tl.program_id(0) * tile + tl.arange(0, tile)
    columns = tl.program_id(1) * tile + tl.arange(0, tile)
    inner = tl.arange(0, step)
    left = a + (rows % m)[:, None] * k + inner[None, :]
    right = b + inner[:, None] * n + (columns % n)[None, :]
    total = tl.zeros((tile, tile), tl.float32)
    for done in range(0, k, step):
        x = tl.load(left, mask=inner[None, :] < k - done, other=0.0)
        y = tl.load(right, mask=inner[:, None] < k - done, other=0.0)
        total = tl.dot(x, y, total)
        left += step
        right += step * n
    inside = (rows[:, None] < m) & (columns[None, :] < n)
    tl.store(c + rows[:, None] * n + columns[None, :], total.to(tl.float16), mask=inside)


def add(x, y):
    assert x.is_cuda
    assert x.device == DEVICE
    out = torch.empty_like(x)
    add_kernel[(triton.cdiv(x.numel(), 1024),)](x, y, out, x.numel(), 1024)
    return out


def softmax(x):
    out = torch.empty_like(x)
    softmax_kernel[(len(x),)](x, out, x.shape[1], triton.next_power_of_2(x.shape[1]))
    return out


def matmul(a, b):
    (m, k), n = a.shape, b.shape[1]
    c = a.new_empty(m, n)
    matmul_kernel[lambda meta: (triton.cdiv(m, meta["tile"]), triton.cdiv(n, meta["tile"]))](a, b, c, m, n, k, step=32)
    return c


torch.manual_seed(0)
x, y = torch.rand(2, 98432 * SCALE, device=DEVICE)
(x + y).sum()  # The next output may be given the memory that this has just freed.
torch.testing.assert_close(add(x, y), x + y)
print("add_ms", triton.testing.do_bench(lambda: add(x, y)))
x = torch.randn(40 * SCALE, 513).cuda()
torch.testing.assert_close(softmax(x), x.softmax(1))
a, b = torch.randn(120 * SCALE, 200).to("cuda").half(), torch.randn(200, 176).to("cuda:0", torch.float16)
torch.testing.assert_close(matmul(a, b), (a.float() @ b.float()).half(), atol=0.1, rtol=0.01)
torch.cuda.synchronize()
print("all results are right")
