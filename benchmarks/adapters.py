"""What a step costs through each adapter, in time and in bytes on the interface. Needs root and iproute2.

    python -m benchmarks.adapters [--frameworks accelerate trainer lightning ray]

Two hosts train one GPT-2 on the same batches, in turns "alone" (the framework, with no exchange) and "shared". The
link has a long round trip, so that any collective which a step waits for shows. An adapter's budget is its framework
alone, plus what sharing adds to the plain loop. Ray's two workers are on one host's loopback, with Ray's own traffic.
"""

import argparse
import multiprocessing
import os
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest.mock import patch

import numpy as np
import psutil
import torch
import torch.distributed as dist
import transformers
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from rich.console import Console
from rich.table import Table
from torch.utils.data import DataLoader, Dataset

import sparsewire as sw
from benchmarks.network import Network, own_counters
from benchmarks.workloads import stdlib, windows
from sparsewire.integrations.accelerate import SharedAccelerator
from sparsewire.integrations.huggingface import SharedTrainer

SHARING = {"density": 0.01}
BATCH, WARM_UP = 8, 2


class Rows(Dataset):
    """Each host gets its own rows in one order, however the framework shuffles and splits the indices."""

    def __init__(self, count):
        self._count, self._batches = count, windows(stdlib, 1, dist.get_rank(), 2, 0)

    def __len__(self):
        return self._count

    def __getitem__(self, _):
        row = next(self._batches)[0][0]
        return {"input_ids": row, "labels": row}


def plain(model, optimizer, rows, shared):
    optimizer = sw.share(model, optimizer, **SHARING) if shared else optimizer
    for batch in DataLoader(rows, BATCH, sampler=range(len(rows) // (1 + shared))):
        optimizer.zero_grad()
        model(**batch).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    if shared:
        optimizer.synchronize()


def accelerate(model, optimizer, rows, shared):
    accelerator = SharedAccelerator(sharing=SHARING) if shared else Accelerator()
    model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(rows, BATCH))
    for batch in loader:
        optimizer.zero_grad()
        accelerator.backward(model(**batch).loss)
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    if shared:
        accelerator.synchronize()


def trainer(model, optimizer, rows, shared):
    kind, options = (SharedTrainer, {"sharing": SHARING}) if shared else (transformers.Trainer, {})
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder, per_device_train_batch_size=BATCH, num_train_epochs=1, lr_scheduler_type="constant",
            save_strategy="no", use_cpu=True, disable_tqdm=True,
        )  # fmt: skip
        job = kind(model, arguments, train_dataset=rows, optimizers=(optimizer, None), **options)
        job.remove_callback(transformers.PrinterCallback)
        job.train()


def lightning(model, optimizer, rows, shared):
    import lightning as L

    from sparsewire.integrations.lightning import SharedStrategy

    class Module(L.LightningModule):
        def training_step(self, batch, _):
            return self.model(**batch).loss

        def configure_optimizers(self):
            return optimizer

    (module := Module()).model = model
    options = {"strategy": SharedStrategy(sharing=SHARING), "num_nodes": 2} if shared else {}
    job = L.Trainer(accelerator="cpu", devices=1, max_epochs=1, gradient_clip_val=1.0, barebones=True, **options)
    job.fit(module, DataLoader(rows, BATCH))


LOOPS = {"plain": plain, "accelerate": accelerate, "trainer": trainer, "lightning": lightning}


def sent_by_host():
    return own_counters().sent


def half_of_loopback():
    return psutil.net_io_counters(pernic=True)["lo"].bytes_sent / 2


def measure(loop, steps, shared, counter):
    """The seconds of each steady step, and the bytes that this host sent during one."""
    torch.manual_seed(0)
    sizes = {"vocab_size": 256, "n_positions": 64, "n_embd": 256, "n_layer": 4, "n_head": 4}
    still = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop", "bos_token_id", "eos_token_id"), 0)
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **still, use_cache=False))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused=True)
    marks = []
    model.register_forward_pre_hook(lambda *_: marks.append((time.perf_counter(), counter())))
    rank = str(dist.get_rank())
    job = {"RANK": rank, "NODE_RANK": rank, "WORLD_SIZE": "2", "LOCAL_RANK": "0"}
    job["MASTER_ADDR"] = os.environ.get("MASTER_ADDR", "10.77.0.1")
    AcceleratorState._reset_state(reset_partial_state=True)
    dist.barrier()
    with patch.dict(os.environ, job | {"ACCELERATE_USE_CPU": "true"} if shared else {}):
        loop(model, optimizer, Rows((WARM_UP + steps + 1) * BATCH * (1 + shared)), shared)
    seconds, sent = np.diff(marks[WARM_UP:], axis=0).T
    return seconds.tolist(), sent.mean()


def in_turns(names, steps, rounds, counter=sent_by_host):
    """For each (loop, shared), the median step in milliseconds and the mean bytes."""
    transformers.logging.set_verbosity_error()
    runs = {(name, shared): [] for name in names for shared in (False, True)}
    for _ in range(rounds):
        for name, shared in runs:
            runs[name, shared].append(measure(LOOPS[name], steps, shared, counter))
    return {
        key: (1e3 * np.median([seconds for seconds, _ in results]), statistics.mean(sent for _, sent in results))
        for key, results in runs.items()
    }


def on_ray(steps, rounds):
    """Ray's adapter only starts the job, so the function is the plain loop's."""
    from ray.train import RunConfig, ScalingConfig
    from ray.train.torch import TorchTrainer

    from benchmarks import adapters  # Ray's workers cannot import this module as __main__.
    from sparsewire.integrations.ray import SharedConfig, local_cluster

    os.environ["PYTHONPATH"] = str(Path(__file__).parents[1])
    with local_cluster(2), tempfile.TemporaryDirectory() as folder:
        job = TorchTrainer(
            lambda: adapters.in_turns(["plain"], steps, rounds, adapters.half_of_loopback),
            torch_config=SharedConfig(),
            scaling_config=ScalingConfig(num_workers=2),
            run_config=RunConfig(storage_path=folder),
        )
        return {("ray", shared): result for (_, shared), result in job.fit().return_value.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--frameworks", nargs="+", choices=[*LOOPS, "ray"], default=[*LOOPS, "ray"])
    parser.add_argument("--mbit", type=float, default=100)
    parser.add_argument("--rtt-ms", type=float, default=40)
    parser.add_argument("--steps", type=int, default=8, help="timed steps in a turn")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    names = [name for name in LOOPS if name == "plain" or name in options.frameworks]
    with Network(2, options.mbit, options.rtt_ms) as network:
        results = network.run(in_turns, names, options.steps, options.rounds, deadline=1800)[0]
        if "ray" in options.frameworks:
            with network.inside(0), ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as driver:
                results |= driver.submit(on_ray, options.steps, options.rounds).result(1800)
    own_work = results["plain", True][0] - results["plain", False][0]
    table = Table("Loop", "Alone, ms", "Shared, ms", "Over budget", "Bytes alone", "Bytes shared", "Of plain's")
    for name in dict.fromkeys(name for name, _ in results):
        (alone, idle), (shared, sent) = results[name, False], results[name, True]
        times = f"{alone:.1f}", f"{shared:.1f}", f"{shared / (alone + own_work) - 1:+.1%}"
        table.add_row(name, *times, f"{idle:,.0f}", f"{sent:,.0f}", f"{sent / results['plain', True][1]:.3f}")
    Console(width=120).print(table)


if __name__ == "__main__":
    main()
