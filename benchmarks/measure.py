"""Time and train the methods of `peers` on the hosts of `network`.

Every worker is a process with one torch thread. They all share this machine's cores, unpinned, with the kernel's
network stack: with four workers on two cores each gets about half a core.
"""

import math
import time
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
import torch
import torch.distributed as dist

from benchmarks.network import Network, own_counters
from benchmarks.peers import PEERS, NoExchange
from benchmarks.workloads import Workload

MIDWAY, WARM_UP = 0.5, 30
_DEADLINE = 1800
_LONG_ENOUGH = 5.0  # Seconds after which TCP's start no longer shows in a single exchange.


class Link(NamedTuple):
    mbit: float | None = None
    rtt_ms: float = 0

    @classmethod
    def parse(cls, text: str) -> Self:
        """`100` is 100 Mbit/s, and `100+40` adds a round trip of 40 ms."""
        return cls(*map(float, text.split("+")))

    def __str__(self) -> str:
        if self.mbit is None:
            return "unshaped"
        return f"{self.mbit:g} Mbit/s" + (f", {self.rtt_ms:g} ms" if self.rtt_ms else "")


@dataclass(frozen=True)
class Method:
    """A name in `PEERS`, and its settings."""

    name: str
    settings: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def parse(cls, text: str) -> Self:
        """For example `ddp`, `local-sgd:period=25` or `sparsewire:density=0.01`."""
        name, *pairs = text.split(":")
        if name not in PEERS:
            raise ValueError(f"{name} is not one of {', '.join(PEERS)}")
        numbers = (pair.split("=") for pair in pairs)
        return cls(name, {key: int(value) if value.isdigit() else float(value) for key, value in numbers})

    def __str__(self) -> str:
        return ":".join([self.name, *(f"{key}={value}" for key, value in sorted(self.settings.items()))])

    def start(self, workload: Workload, seed: int = 0) -> NoExchange:
        return PEERS[self.name](workload, seed, **self.settings)


class Pace(NamedTuple):
    """A steady step: the slowest worker's seconds, and the mean worker's bytes on its interface."""

    seconds: float
    sent: float
    received: float


def pace(
    workload: Workload,
    method: Method,
    workers: int,
    link: Link,
    seconds: float,
    period: int = 0,
    warm_up: int = WARM_UP,
) -> Pace:
    """Time whole periods for about `seconds`, after a warm-up. `period` times that many steps at a time instead."""
    with Network(workers, *link) as network:
        paces = np.array(
            network.run(_pace, network, link, workload, method, seconds, period, warm_up, deadline=_DEADLINE)
        )
    return Pace(float(paces[:, 0].max()), *paces[:, 1:].mean(0).tolist())


def _pace(
    network: Network, link: Link, workload: Workload, method: Method, seconds: float, period: int, warm_up: int
) -> Pace:
    def set_rate(mbit: float | None) -> None:
        dist.barrier()
        if link.mbit is not None and mbit is not None and dist.get_rank() == 0:
            network.set_rate(mbit)

    def timed(steps: int) -> Pace:
        dist.barrier()
        before, start = own_counters(), time.perf_counter()
        for _ in range(steps):
            peer.step(MIDWAY)
        elapsed = torch.tensor(time.perf_counter() - start)
        dist.all_reduce(elapsed, dist.ReduceOp.MAX)
        return Pace(elapsed.item() / steps, *((np.array(own_counters()) - before) / steps))

    peer = method.start(workload)
    period = period or peer.period
    if method.name == "sparsewire":  # It adapts to the link, so it warms up there.
        timed(warm_up)
        period = 10
    else:  # DDP rebuilds its buckets and PowerSGD starts dense: spare them the slow link for that.
        set_rate(10_000)
        for _ in range(3):
            peer.step(MIDWAY, last=True)
        set_rate(link.mbit)
    trial = timed(period)
    if trial.seconds * period >= max(seconds, _LONG_ENOUGH):
        return trial
    return timed(period * math.ceil(seconds / (trial.seconds * period)))


def train(workload: Workload, method: Method, workers: int, link: Link, steps: int, seed: int) -> dict[str, Any]:
    """A whole run, annealed over `steps`: its validation scores, its `seconds` and its training loss `curve`.

    The clock runs from the first step until every worker holds the result.
    """
    with Network(workers, *link) as network:
        results = network.run(_train, workload, method, steps, seed, deadline=_DEADLINE)
    seconds, losses, scores = zip(*results, strict=True)
    curve = [float(part.mean()) for part in np.array_split(np.mean(losses, 0), min(40, math.ceil(steps / 5)))]
    return {**scores[0], "seconds": max(seconds), "curve": curve}


def _train(workload: Workload, method: Method, steps: int, seed: int) -> tuple[float, list[float], dict | None]:
    peer = method.start(workload, seed)
    workload.loss(peer.model, next(peer.batches))  # Load the data before the clock starts.
    dist.barrier()
    start = time.perf_counter()
    losses = [peer.step(step / steps, last=step == steps - 1) for step in range(steps)]
    peer.finish()
    seconds = time.perf_counter() - start
    dist.barrier()
    return seconds, losses, workload.evaluate(peer.model) if dist.get_rank() == 0 else None


def print_row(*cells: object, header: bool = False) -> None:
    """One line of a Markdown table."""
    print("| " + " | ".join(map(str, cells)) + " |" + ("\n" + "|---" * len(cells) + "|" if header else ""), flush=True)
