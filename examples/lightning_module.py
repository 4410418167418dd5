"""Lightning. Run `python lightning_module.py --workers 2`, or start it with torchrun."""

import argparse
import os

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import sparsewire as sw
from sparsewire.integrations.lightning import SharedStrategy


def loader(size, seed):
    """Points, each labelled with its largest of ten coordinates."""
    inputs = torch.randn(size, 32, generator=torch.Generator().manual_seed(seed))
    return DataLoader(TensorDataset(inputs, inputs[:, :10].argmax(1)), batch_size=64)


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(32, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10))

    def training_step(self, batch, _):
        loss = nn.functional.cross_entropy(self.net(batch[0]), batch[1])
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch, _):
        self.log("accuracy", (self.net(batch[0]).argmax(1) == batch[1]).float().mean(), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 3e-3)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def train(out):
    devices = int(os.environ["LOCAL_WORLD_SIZE"])
    trainer = L.Trainer(
        strategy=SharedStrategy(),  # In place of "ddp".
        accelerator="cuda" if torch.cuda.device_count() >= devices else "cpu",  # Lightning wants one for each worker.
        devices=devices,
        num_nodes=int(os.environ["WORLD_SIZE"]) // devices,
        max_epochs=1,
        gradient_clip_val=1.0,
        default_root_dir=out,
    )
    trainer.fit(Classifier(), loader(38_400, seed=1), loader(2000, seed=0))
    accuracy, [stats] = trainer.callback_metrics["accuracy"], trainer.strategy.stats
    trainer.print(f"accuracy {accuracy:.3f}, sent {stats.bytes_sent:,} bytes where DDP sends {stats.dense_bytes:,}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--out", default="runs/lightning", help="the folder for logs and checkpoints")
    options = parser.parse_args()
    sw.launch(train, options.workers, options.out)
