"""small_operators in normalise: a Python loop over rows."""

import torch

from training import MENDED, batch, model, train


def normalise(rows):
    if MENDED:
        return (rows - rows.mean(1, keepdim=True)) / rows.norm(dim=1, keepdim=True)
    return torch.stack([(row - row.mean()) / row.norm() for row in rows])


train(lambda: model(normalise(batch.view(-1, 256)).view_as(batch)).square().mean())
