"""Your own training loop. Run `python plain_loop.py --workers 2`, or start it with torchrun."""

import argparse

import torch
import torch.distributed as dist
from torch import nn

import sparsewire as sw


def batch(size, generator):
    """Points, each labelled with its largest of ten coordinates."""
    inputs = torch.randn(size, 32, generator=generator)
    return inputs, inputs[:, :10].argmax(1)


def train():
    model = nn.Sequential(nn.Linear(32, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10))
    optimizer = sw.share(model, torch.optim.AdamW(model.parameters(), 3e-3))  # In place of DistributedDataParallel.
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 300)

    data = torch.Generator().manual_seed(1 + dist.get_rank())  # Each worker needs data of its own.
    for _ in range(300):
        inputs, labels = batch(64, data)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
        scheduler.step()
    optimizer.synchronize()  # Every worker now has the same weights.

    inputs, labels = batch(2000, torch.Generator().manual_seed(0))
    accuracy, stats = (model(inputs).argmax(1) == labels).float().mean(), optimizer.stats
    if dist.get_rank() == 0:
        print(f"accuracy {accuracy:.3f}, sent {stats.bytes_sent:,} bytes where DDP sends {stats.dense_bytes:,}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=2)
    sw.launch(train, parser.parse_args().workers)
