"""host_code in checksum: arithmetic in plain Python."""

import torch

from training import MENDED, batch, model, train


def checksum(count):
    if MENDED:
        return torch.arange(count).sum().item()
    total = 0
    for number in range(count):
        total += number
    return total


def loss():
    checksum(800_000)
    return model(batch).square().mean()


train(loss)
