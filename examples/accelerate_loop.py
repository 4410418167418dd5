"""Hugging Face Accelerate. Run `python accelerate_loop.py --workers 2`, or start it with torchrun."""

import argparse

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import sparsewire as sw
from sparsewire.integrations.accelerate import SharedAccelerator


def loader(size, seed):
    """Points, each labelled with its largest of ten coordinates."""
    inputs = torch.randn(size, 32, generator=torch.Generator().manual_seed(seed))
    return DataLoader(TensorDataset(inputs, inputs[:, :10].argmax(1)), batch_size=32)


def train():
    accelerator = SharedAccelerator(gradient_accumulation_steps=2)  # In place of Accelerator.
    model = nn.Sequential(nn.Linear(32, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10))
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    training, held_out = accelerator.prepare(loader(38_400, seed=1), loader(2000, seed=0))
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(training) // 2)
    model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)

    for inputs, labels in training:
        with accelerator.accumulate(model):
            accelerator.backward(nn.functional.cross_entropy(model(inputs), labels))
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
    accelerator.synchronize()  # Before evaluating or saving.

    right = [accelerator.gather_for_metrics(model(inputs).argmax(1) == labels) for inputs, labels in held_out]
    accuracy, [stats] = torch.cat(right).float().mean(), accelerator.stats
    accelerator.print(f"accuracy {accuracy:.3f}, sent {stats.bytes_sent:,} bytes where DDP sends {stats.dense_bytes:,}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=2)
    sw.launch(train, parser.parse_args().workers)
