"""Training runs in one process and one thread, for questions of quality alone.

sparsewire's workers are real shared optimizers that take their steps in turn. With a fixed density nothing depends
on timing, so the result is that of any real link. DDP is one model on all the workers' batches together.
"""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch.optim.lr_scheduler import LambdaLR, LRScheduler

import sparsewire as sw
from benchmarks.workloads import Workload

DIVERGED = {"loss": math.inf, "accuracy": 0.0}


def train(
    workload: Workload,
    workers: int,
    seed: int,
    sharing: dict[str, Any] | None,
    schedule: Callable[[torch.optim.Optimizer], LRScheduler] | None = None,
) -> dict[str, float]:
    """The validation scores after training with `share(**sharing)`, or with DDP if that is None."""
    torch.set_num_threads(1)
    models = [workload.model(seed) for _ in range(workers if sharing else 1)]
    optimizers = [workload.optimizer(model, workload.lr) for model in models]
    streams = [workload.batches(rank, workers, seed) for rank in range(workers)]
    with ThreadPoolExecutor(workers) as pool:
        if sharing:
            jobs = zip(models, optimizers, sw.ThreadHandler.group(workers), strict=True)
            optimizers = list(pool.map(lambda job: sw.share(*job[:2], handler=job[2], **sharing), jobs))
        schedule = schedule or (lambda optimizer: LambdaLR(optimizer, lambda t: workload.rate(t / workload.steps)))
        schedulers = [schedule(optimizer) for optimizer in optimizers]
        for _ in range(workload.steps):
            batches = [next(stream) for stream in streams]
            if not sharing:
                batches = [tuple(map(torch.cat, zip(*batches, strict=True)))]
            for model, optimizer, scheduler, batch in zip(models, optimizers, schedulers, batches, strict=True):
                optimizer.zero_grad()
                loss = workload.loss(model, batch)
                if not loss.item() < 1e4:
                    return DIVERGED
                loss.backward()
                if workload.clip:
                    torch.nn.utils.clip_grad_norm_(model.parameters(), workload.clip)
                optimizer.step()
                scheduler.step()
        if sharing:
            list(pool.map(sw.SharedOptimizer.synchronize, optimizers))
    return workload.evaluate(models[0])
