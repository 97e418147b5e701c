"""copy_churn in look_up: a whole table is converted at every step."""

import torch

from training import MENDED, model, train

table = torch.randn(32768, 512, dtype=torch.float64)
converted = table.float()


def look_up(rows):
    return (converted if MENDED else table.float())[rows]


train(lambda: model(look_up(torch.randint(len(table), (512,)))).square().mean())
