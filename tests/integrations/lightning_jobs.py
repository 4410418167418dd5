"""What the workers of test_lightning.py do."""

import csv
import os
import signal

import lightning as L
import torch
import torch.distributed as dist
import torch.nn.functional as F
from lightning.pytorch.callbacks import LearningRateMonitor, ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision
from torch.utils.data import DataLoader, DistributedSampler

import sparsewire as sw
from sparsewire.integrations.lightning import SharedStrategy
from tests.integrations.probes import collectives, fingerprint, network, points

FIXED = {"density": 0.02}


class Classifier(L.LightningModule):
    def __init__(self, seed=None):
        super().__init__()
        self.net = network(dist.get_rank() if seed is None else seed)
        self.seen = {"collectives": [], "norms": [], "validated": [], "dtypes": set()}

    def training_step(self, batch, _):
        self.seen["collectives"].append(collectives())
        self.seen["dtypes"].add((logits := self.net(batch[0])).dtype)
        return F.cross_entropy(logits, batch[1])

    def validation_step(self, batch, _):
        self.seen["validated"].append(fingerprint(self))
        self.log("held_out", F.cross_entropy(self.net(batch[0]), batch[1]), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.01)
        optimizer.register_step_pre_hook(self.note_norm)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.95), "interval": "step"}]

    def note_norm(self, *_):
        self.seen["norms"].append(float(torch.nn.utils.get_total_norm([p.grad for p in self.parameters()])))


def training():
    data = points(640)
    return DataLoader(data, 16, sampler=DistributedSampler(data, shuffle=False))


def held_out():
    return DataLoader(points(256, seed=0), 128)


def trainer_for(folder, **options):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False, "num_sanity_val_steps": 0}
    defaults = {"max_epochs": 1, "accelerator": "cpu", "devices": 2, "default_root_dir": folder}
    return L.Trainer(strategy=SharedStrategy(sharing=FIXED), **quiet | defaults | options)


def saved(path):
    model = Classifier()
    model.load_state_dict(torch.load(path, weights_only=True)["state_dict"])
    return fingerprint(model)


def ending(function):
    try:
        function()
    except BaseException as error:
        return f"{type(error).__name__}: {error}"


def everything(folder):
    trainer = trainer_for(
        folder,
        max_epochs=2,
        precision="bf16-mixed",
        gradient_clip_val=0.05,
        accumulate_grad_batches=2,
        logger=CSVLogger(folder, version=0),
        log_every_n_steps=5,
        callbacks=[LearningRateMonitor()],
    )
    trainer.fit(model := Classifier(), training(), held_out())
    dist.barrier()
    with open(folder / "lightning_logs/version_0/metrics.csv") as file:
        rows = list(csv.DictReader(file))
    return model.seen | {
        "weights": fingerprint(model),
        "saved": saved(trainer.checkpoint_callback.best_model_path),
        "logged": {name: [float(row[name]) for row in rows if row[name]] for name in rows[0]},
        "stats": trainer.strategy.stats[0],
    }


def like_plain_loop(folder):
    """With checkpoints on the way, which must cost no traffic."""
    saver = ModelCheckpoint(folder, "{step}", every_n_train_steps=5, save_top_k=-1)
    trainer = trainer_for(folder, max_epochs=None, max_steps=20, limit_val_batches=0, callbacks=[saver])
    trainer.fit(model := Classifier(), training())
    results = {"lightning": (fingerprint(model), trainer.strategy.stats[0].bytes_sent)}
    results["saved"] = saved(folder / "step=20.ckpt")

    plain = Classifier()
    [inner], [schedule] = plain.configure_optimizers()
    optimizer = sw.share(plain, inner, **FIXED)
    for batch in training():
        optimizer.zero_grad()
        plain.training_step(batch, 0).backward()
        optimizer.step()
        schedule["scheduler"].step()
    optimizer.synchronize()
    return results | {"plain": (fingerprint(plain), optimizer.stats.bytes_sent)}


def resumed(folder):
    """From a checkpoint of rank 0's replica, written with no validation before it."""
    results = []
    for path in (None, folder / "epoch=0.ckpt"):
        saver = ModelCheckpoint(folder, "{epoch}", save_top_k=-1, save_on_train_epoch_end=True)
        trainer = trainer_for(folder, max_epochs=2, check_val_every_n_epoch=2, callbacks=[saver])
        trainer.fit(model := Classifier(seed=len(results)), training(), held_out(), ckpt_path=path, weights_only=True)
        [optimizer] = trainer.optimizers
        results.append(
            {
                "weights": fingerprint(model),
                "loss": float(trainer.callback_metrics["held_out"]),
                "steps": trainer.strategy.stats[0].steps,
                "optimizer": (optimizer.param_groups[0]["lr"], int(optimizer.state_dict()["state"][0]["step"])),
            }
        )
    return results


class Overflowing(Classifier):
    def training_step(self, batch, number):
        loss = super().training_step(batch, number)
        return loss * torch.inf if self.global_rank == 1 and number in (3, 7) else loss


def scaled(folder):
    precision = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=64))
    trainer = trainer_for(folder, plugins=[precision], gradient_clip_val=0.05)
    trainer.fit(model := Overflowing(), training(), held_out())
    loss = float(trainer.callback_metrics["held_out"])
    return model.seen | {"weights": fingerprint(model), "stats": trainer.strategy.stats[0], "loss": loss}


class Manual(Classifier):
    def __init__(self, wrapped=True):
        super().__init__()
        self.automatic_optimization, self.wrapped = False, wrapped

    def training_step(self, batch, number):
        for optimizer in self.optimizers(self.wrapped):
            with self.toggled_optimizer(optimizer):
                optimizer.zero_grad()
                self.manual_backward(super().training_step(batch, number))
                optimizer.step()

    def configure_optimizers(self):
        return torch.optim.Adam(self.net[:3].parameters(), 0.01), torch.optim.SGD(self.net[3:].parameters(), 0.1)


def manual(folder):
    trainer = trainer_for(folder, logger=CSVLogger(folder), log_every_n_steps=10)
    trainer.fit(model := Manual(), training(), held_out())
    return {
        "weights": fingerprint(model),
        "stats": trainer.strategy.stats,
        "metrics": {name: float(value) for name, value in trainer.callback_metrics.items()},
        "raw": ending(lambda: trainer_for(folder, limit_val_batches=0).fit(Manual(wrapped=False), training())),
    }


def validated(folder):
    """Only replicas that differ need rank 0's weights."""
    results = []
    for model in (Classifier(seed=0), Classifier()):
        before = collectives()
        trainer_for(folder).validate(model, held_out(), verbose=False)
        results.append((fingerprint(model), collectives() - before))
    return results


class Terminated(Classifier):
    def on_train_batch_start(self, _, number):
        if number == 5 and self.global_rank == 1:
            os.kill(os.getpid(), signal.SIGTERM)


def terminated(folder):
    trainer = trainer_for(folder, limit_val_batches=0, callbacks=[OnExceptionCheckpoint(folder)])
    outcome = ending(lambda: trainer.fit(Terminated(), training()))
    dist.barrier()
    return outcome, torch.load(folder / "on_exception.ckpt", weights_only=True)["global_step"]


SCENARIOS = [everything, like_plain_loop, resumed, scaled, manual, validated, terminated]
