"""A small training job that uses every kind of state: dropout, BatchNorm, shuffling, a schedule and three RNGs."""

import random

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from sparsewire import fit  # Now, because importing Rich draws a random number.

FIXED = {"density": 0.1}


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def examples(seed, count=56):
    inputs = torch.randn(count, 6, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(inputs, inputs[:, :1] - 2 * inputs[:, 1:2])


def shuffled():
    return DataLoader(examples(rank()), batch_size=8, shuffle=True)


def error(model, batch):
    return F.mse_loss(model(batch[0]), batch[1])


def train(out=None, *, at_step=None, data=shuffled, lr=0.01, seed=0, steps=30, **options):
    """Returns the weights and the result. `at_step(n)` is called during the nth step of this start."""
    for set_seed in (torch.manual_seed, random.seed, np.random.seed):
        set_seed(seed + rank())
    model = nn.Sequential(nn.Linear(6, 24), nn.BatchNorm1d(24), nn.ReLU(), nn.Dropout(0.1), nn.Linear(24, 1))
    optimizer = torch.optim.AdamW(model.parameters(), lr)
    calls = iter(range(1, 10**9))

    def loss(model, batch):
        if at_step:
            at_step(next(calls))
        return error(model, batch) * (1 + random.random() / 10 + np.random.rand() / 10)

    defaults = {
        "schedule": torch.optim.lr_scheduler.OneCycleLR(optimizer, lr, total_steps=steps, cycle_momentum=False),
        "evaluate": lambda model: error(model, examples(99).tensors),
    }
    result = fit(model, optimizer, data(), loss, steps=steps, out=out, **defaults | options)
    return model.state_dict(), result


def same(left, right):
    return all(torch.equal(left[name], right[name]) for name in left)


def names(out):
    return sorted(path.name for path in (out / "checkpoints").iterdir())
