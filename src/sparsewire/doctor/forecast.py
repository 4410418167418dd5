"""What a training step would cost on a measured link."""

import math
import time
from dataclasses import dataclass
from typing import NamedTuple

_BUCKET = 25 * 2**20  # DDP's default.
_SEGMENT = 2**20  # Gloo's ring moves at most this much at a time, and announces each piece.
_BACKWARD_SHARE = 0.6
_BYTES_PER_ELEMENT = 10 / 8


class Link(NamedTuple):
    rate: float
    """Bytes a second."""
    rtt: float
    """Seconds."""


@dataclass(frozen=True, kw_only=True)
class Forecast:
    """Times are seconds a step."""

    link: Link
    hosts: int
    workers_per_host: int = 1
    parameters: int
    step: float
    """One worker's step with no exchange."""
    own_work: float
    """What `share()` adds to each step."""

    def ddp(self) -> float:
        """A ring all-reduce of fp32 gradients. All buckets but the last can start during the backward pass."""
        workers, size = self.hosts * self.workers_per_host, 4 * self.parameters
        sent = 2 * (workers - 1) / workers * size
        exchange = sent / self.link.rate + max(4 * (self.hosts - 1), sent / _SEGMENT) * self.link.rtt / 2
        early = 1 - 1 / math.ceil(size / _BUCKET)
        return self.step + exchange - early * min(exchange, _BACKWARD_SHARE * self.step)

    def fixed(self, density: float) -> float:
        """The exchange overlaps the next step, which waits for it."""
        return max(self.auto(), density * self._dense_seconds() + self.link.rtt)

    def auto(self) -> float:
        """The message shrinks until it fits in the step, whatever the round trip."""
        return self.step + self.own_work

    def room(self) -> float:
        """The density at which a message to every peer takes one step."""
        return min(1.0, self.auto() / self._dense_seconds())

    def _dense_seconds(self) -> float:
        messages = self.workers_per_host**2 * (self.hosts - 1)
        return messages * self.parameters * _BYTES_PER_ELEMENT / self.link.rate


def own_work(parameters: int, workers_per_host: int) -> float:
    """Two fused AdamW steps on this host, which is about what `share()` costs. At most 16M parameters are timed."""
    import torch

    device = "cuda" if torch.cuda.is_available() else "cpu"
    weights = torch.ones(min(parameters, 2**24), device=device)
    weights.grad = torch.ones_like(weights)
    optimizer, times = torch.optim.AdamW([weights], fused=True), []
    for _ in range(5):
        start = time.perf_counter()
        optimizer.step()
        weights[0].item()  # Waits for the device.
        times.append(time.perf_counter() - start)
    return 2 * min(times) * parameters / len(weights) * (workers_per_host if device == "cpu" else 1)
