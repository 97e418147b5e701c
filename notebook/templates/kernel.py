"""The kernel that NAME checks and times. It may use torch, Triton or an extension."""

import torch


def kernel(x, weight):
    """Return a tensor, and leave the inputs as they are."""
    scale = torch.rsqrt((x * x).sum(-1, keepdim=True) / x.shape[-1] + 1e-6)
    return x * scale * weight
