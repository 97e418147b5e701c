"""repeated_cat in gather: a tensor is grown piece by piece."""

import torch

from training import MENDED, model, train

pieces = torch.randn(128, 32, 512).unbind()


def gather():
    if MENDED:
        return torch.cat(pieces)
    whole = pieces[0]
    for piece in pieces[1:]:
        whole = torch.cat([whole, piece])
    return whole


train(lambda: model(gather()[::8]).square().mean())
