"""Ways to train one workload on the workers of the default group, behind one interface.

A step is one batch on one worker, whatever the method does with it. All workers build the same weights from the seed.
"""

import contextlib
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.algorithms.model_averaging.utils import average_parameters
from torch.nn.parallel import DistributedDataParallel

import sparsewire as sw
from benchmarks.workloads import Workload


class NoExchange:
    """Each worker trains alone. `lr` multiplies the recipe's rate; subclasses exchange once in `period` steps."""

    def __init__(self, workload: Workload, seed: int = 0, *, lr: float = 1.0, period: int = 1) -> None:
        self.workload, self.period, self.lr = workload, period, workload.lr * lr
        self.model = workload.model(seed)
        self.optimizer = workload.optimizer(self.model, self.lr)
        self.batches = workload.batches(dist.get_rank(), dist.get_world_size(), seed)
        self.pending = 0

    def step(self, progress: float, last: bool = False) -> float:
        """Train on one batch at that point (0 to 1) of the schedule, and return its loss. `last` ends the period."""
        self.pending += 1
        exchange = last or self.pending == self.period
        loss = self.learn(self.workload.rate(progress), exchange)
        if exchange:
            self.pending = 0
        return loss.item()

    def finish(self) -> None:
        """After the last step, leave the job's result in `self.model`."""

    def learn(self, rate: float, exchange: bool) -> torch.Tensor:
        loss = self.workload.loss(self.model, next(self.batches))
        loss.backward()
        self.update(rate)
        return loss

    def update(self, rate: float) -> None:
        if self.workload.clip is not None:
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.workload.clip)
        for group in self.optimizer.param_groups:
            group["lr"] = self.lr * rate
        self.optimizer.step()
        self.optimizer.zero_grad()


class DDP(NoExchange):
    """Accumulates the gradients of `period` batches.

    Eight buckets hide more of a small model's exchange behind the backward pass than torch's default (`buckets=0`).
    """

    def __init__(self, workload: Workload, seed: int = 0, *, buckets: int = 8, **settings: Any) -> None:
        super().__init__(workload, seed, **settings)
        megabytes = sum(parameter.nbytes for parameter in self.model.parameters()) // 2**20 + 1
        cap = max(1, megabytes // buckets) if buckets else None
        self.wrapped = DistributedDataParallel(
            self.model, init_sync=False, gradient_as_bucket_view=True, bucket_cap_mb=cap
        )
        self.rates: list[float] = []

    def learn(self, rate: float, exchange: bool) -> torch.Tensor:
        with contextlib.nullcontext() if exchange else self.wrapped.no_sync():
            loss = self.workload.loss(self.wrapped, next(self.batches))
            loss.backward()
        self.rates.append(rate)
        if exchange:
            if self.pending > 1:
                torch._foreach_div_([parameter.grad for parameter in self.model.parameters()], self.pending)
            self.update(sum(self.rates) / self.pending)
            self.rates.clear()
        return loss


class Fp16(DDP):
    def __init__(self, workload: Workload, seed: int = 0, **settings: Any) -> None:
        super().__init__(workload, seed, **settings)
        self.wrapped.register_comm_hook(None, default_hooks.fp16_compress_hook)


class PowerSGD(DDP):
    """torch's hook, from the earliest step that it allows. With several buckets it can deadlock on gloo."""

    def __init__(self, workload: Workload, seed: int = 0, *, rank: int = 4, **settings: Any) -> None:
        super().__init__(workload, seed, buckets=1, **settings)
        state = powerSGD_hook.PowerSGDState(None, rank, start_powerSGD_iter=2, orthogonalization_epsilon=1e-8)
        self.wrapped.register_comm_hook(state, powerSGD_hook.powerSGD_hook)


class LocalSGD(NoExchange):
    """Averages the weights as torch's PeriodicModelAverager does."""

    def learn(self, rate: float, exchange: bool) -> torch.Tensor:
        loss = super().learn(rate, exchange)
        if exchange:
            self.average()
        return loss

    def average(self) -> None:
        strided = [(p, p.data) for p in self.model.parameters() if not p.is_contiguous()]
        average_parameters(self.model.parameters(), dist.group.WORLD)
        for parameter, memory in strided:  # It makes channels-last weights contiguous, unlike their fused moments.
            parameter.data = memory.copy_(parameter.data)


class DiLoCo(LocalSGD):
    """Nesterov SGD on the mean change of the weights, which travels in fp16. `outer` is its (rate, momentum)."""

    def __init__(
        self, workload: Workload, seed: int = 0, *, outer: tuple[float, float] = (0.7, 0.9), **settings: Any
    ) -> None:
        super().__init__(workload, seed, **settings)
        self.anchor = self.weights()
        self.outer = torch.optim.SGD([self.anchor], *outer, nesterov=outer[1] > 0, fused=True)

    def weights(self) -> torch.Tensor:
        return torch.cat([parameter.detach().reshape(-1) for parameter in self.model.parameters()])

    @torch.no_grad()
    def average(self) -> None:
        change = (self.anchor - self.weights()).half()
        dist.all_reduce(change)
        self.anchor.grad = change.float().div_(dist.get_world_size())
        self.outer.step()
        parameters = list(self.model.parameters())
        for parameter, values in zip(parameters, self.anchor.split([p.numel() for p in parameters]), strict=True):
            parameter.copy_(values.view_as(parameter))


class Sparsewire(NoExchange):
    """`settings` go to `share()`."""

    def __init__(self, workload: Workload, seed: int = 0, **settings: Any) -> None:
        super().__init__(workload, seed)
        self.optimizer = sw.share(self.model, self.optimizer, **settings)

    def finish(self) -> None:
        self.optimizer.synchronize()


PEERS: dict[str, type[NoExchange]] = {
    "none": NoExchange,
    "ddp": DDP,
    "fp16": Fp16,
    "powersgd": PowerSGD,
    "local-sgd": LocalSGD,
    "diloco": DiLoCo,
    "sparsewire": Sparsewire,
}
