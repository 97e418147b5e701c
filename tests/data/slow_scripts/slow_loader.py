"""input_pipeline in __getitem__: the same preprocessing is done again for every batch."""

import torch

from training import MENDED, STEPS, model, train


class Records(torch.utils.data.Dataset):
    def __init__(self):
        self.raw = torch.randn(16, 32, 1024)
        self.ready = self.raw.sort().values[..., ::2].contiguous()

    def __len__(self):
        return 16 * STEPS

    def __getitem__(self, index):
        return self.ready[index % 16] if MENDED else self.raw[index % 16].sort().values[..., ::2]


batches = iter(torch.utils.data.DataLoader(Records(), batch_size=16))
train(lambda: model(next(batches)).square().mean())
