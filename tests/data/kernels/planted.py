"""Triton kernels with one fault each. A comment names the rule that must find it on that line."""

import sys

import torch
import triton
import triton.language as tl

FIXED = sys.argv[1:] == ["fixed"]
N, BLOCK = 64 * 64, 256


@triton.jit
def row_sums(x, out, n, by_rows: tl.constexpr):
    at, lanes = tl.program_id(0), tl.arange(0, 64)
    values = tl.load(x + (at * n + lanes if by_rows else lanes * n + at))  # uncoalesced_access
    tl.store(out + at, tl.sum(values))


@triton.jit
def fetch(pointers):
    return tl.load(pointers)  # repeated_load


@triton.jit
def powers(x, out, hoisted: tl.constexpr, block: tl.constexpr):
    at = tl.program_id(0) * block + tl.arange(0, block)
    total = tl.full([block], 1, tl.float32)
    if hoisted:
        value = tl.load(x + at)
        for _ in range(4):
            total *= value
    else:
        for _ in range(4):
            total *= fetch(x + at)
    tl.store(out + at, total)


@triton.jit
def shifted(x, out, once: tl.constexpr, block: tl.constexpr):
    at = tl.program_id(0) * block + tl.arange(0, block)
    value = tl.load(x + at)
    if not once:
        tl.store(out + at, value)  # dead_write
    tl.store(out + at, value + 1)


@triton.jit
def clamp(x, only_changed: tl.constexpr, block: tl.constexpr):
    at = tl.program_id(0) * block + tl.arange(0, block)
    value = tl.load(x + at)
    if not only_changed or tl.max(value) > 4:
        tl.store(x + at, tl.minimum(value, 4.0))  # redundant_write


@triton.jit
def biased(x, bias, out, has_bias: tl.constexpr, block: tl.constexpr):
    at = tl.program_id(0) * block + tl.arange(0, block)
    value = tl.load(x + at)
    if has_bias:
        value += tl.load(bias + at)  # all_zero
    tl.store(out + at, value)


@triton.jit
def scaled(x, scale, out, is_scalar: tl.constexpr, block: tl.constexpr):
    at = tl.program_id(0) * block + tl.arange(0, block)
    factor = tl.load(scale if is_scalar else scale + at)  # single_value
    tl.store(out + at, tl.load(x + at) * factor)


@triton.jit
def normalised(pixels, out, block: tl.constexpr):
    at = tl.program_id(0) * block + tl.arange(0, block)
    value = tl.load(pixels + at)  # wide_type
    tl.store(out + at, value.to(tl.float32) / 255)


@triton.jit
def row_maxima(x, out, n, block: tl.constexpr):
    lanes = tl.arange(0, block)
    values = tl.load(x + tl.program_id(0) * n + lanes, mask=lanes < n, other=-1e9)  # masked_lanes
    tl.store(out + tl.program_id(0), tl.max(values))


@triton.jit
def doubled(x, out, n, limit, block: tl.constexpr):
    at = tl.program_id(0) * block + tl.arange(0, block)
    value = tl.load(x + at, mask=at < n)
    tl.store(out + at, 2 * value, mask=at < limit)  # out_of_bounds


def new(count=N):
    return torch.empty(count, device="cuda")


torch.manual_seed(0)
x, grid = torch.randn(N, device="cuda").clamp(max=3.9), (N // BLOCK,)
row_sums[(64,)](x, new(64), 64, FIXED)
powers[grid](x, new(), FIXED, BLOCK)
shifted[grid](x, new(), FIXED, BLOCK)
clamp[grid](x.clone(), FIXED, BLOCK)
biased[grid](x, torch.zeros_like(x), new(), not FIXED, BLOCK)
scaled[grid](x, torch.full_like(x, 0.3), new(), FIXED, BLOCK)
normalised[grid](torch.randint(256, (N,)).to("cuda", torch.uint8 if FIXED else torch.int32), new(), BLOCK)
row_maxima[(64,)](x, new(64), 64, 64 if FIXED else 1024)
doubled[grid](x, new(N - 6), N - 6, N - 6 if FIXED else N, BLOCK)
