"""input_pipeline in __getitem__: the rest of the step is tiny layers, which the profiler slows the most."""

import torch

from training import MENDED, STEPS, train

layers = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(300)))


class Records(torch.utils.data.Dataset):
    def __init__(self):
        self.raw = torch.randn(768, 1024)
        self.ready = self.raw.sort().values[:4, :8]

    def __len__(self):
        return STEPS

    def __getitem__(self, index):
        return self.ready if MENDED else self.raw.sort().values[:4, :8]


batches = iter(torch.utils.data.DataLoader(Records()))
train(lambda: layers(next(batches)).square().mean())
