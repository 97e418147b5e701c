"""unfused_attention in attend: the whole matrix of scores goes to memory."""

import torch

from training import MENDED, batch, model, train

tokens = torch.randn(1, 8, 1024, 16)


def attend(query, key, value):
    if MENDED:
        return torch.nn.functional.scaled_dot_product_attention(query, key, value)
    return (query @ key.transpose(-1, -2) / 4).softmax(-1) @ value


train(lambda: model(batch + attend(tokens, tokens, tokens).mean()).square().mean())
