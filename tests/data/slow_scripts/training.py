"""The loop that the slow scripts share. Each runs with its fault, or with `mended` as its argument without it."""

import sys

import torch

MENDED = "mended" in sys.argv
STEPS = 8
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(512, 1024), torch.nn.ReLU(), torch.nn.Linear(1024, 512))
batch = torch.randn(512, 512)


def step(optimizer, loss_of_step):
    optimizer.zero_grad()
    loss_of_step().backward()
    optimizer.step()


def train(loss_of_step):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(STEPS):
        step(optimizer, loss_of_step)
