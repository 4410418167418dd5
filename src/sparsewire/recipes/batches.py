"""Shuffled, sharded batches over numbered samples, in constant memory however many there are."""

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np


def shuffled(places: np.ndarray, count: int, key: str) -> np.ndarray:
    """What stands at `places` in the shuffle of `range(count)` that `key` names.

    Each round is a bijection on the integers of `count`'s bit length; one that lands past `count` goes round again.
    """
    bits = max(4, (count - 1).bit_length())
    rng = random.Random(key)
    rounds = np.array([(rng.getrandbits(bits) | 1, rng.getrandbits(bits)) for _ in range(4)], np.uint64)
    values, pending = places.astype(np.uint64), np.arange(len(places))
    while len(pending):
        x = values[pending]
        for multiplier, offset in rounds:
            x = (x * multiplier + offset) & ((1 << bits) - 1)
            x ^= x >> (bits // 2)
        values[pending] = x
        pending = pending[x >= count]
    return values.astype(np.int64)


@dataclass(frozen=True)
class Samples:
    """The sample numbers `first` to `first + count`, of which a fixed random `held_out` are kept for evaluation."""

    first: int
    count: int
    held_out: int = 0

    def __len__(self) -> int:
        return self.count - self.held_out

    def training(self, places: np.ndarray) -> np.ndarray:
        return self.first + shuffled(self.held_out + places, self.count, "split")

    def evaluation(self) -> np.ndarray:
        return self.first + shuffled(np.arange(self.held_out), self.count, "split")


class Batches:
    """One worker's batches of an epoch. Workers take different parts of one shuffle, which changes every epoch.

    Samples that do not fill a last batch on every worker sit that epoch out. Fewer samples than workers are repeated.
    """

    _BLOCK = 64  # Batches whose sample numbers are worked out together.

    def __init__(
        self, samples: Samples, fetch: Callable[[np.ndarray], Any], size: int, rank: int, workers: int, seed: int
    ) -> None:
        self.samples, self.fetch, self.rank, self.workers, self.seed = samples, fetch, rank, workers, seed
        self.size = max(1, min(size, len(samples) // workers))
        self.epoch = self._given = self._resume_at = 0

    def __len__(self) -> int:
        return max(1, len(self.samples) // (self.size * self.workers))

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __iter__(self) -> Iterator[Any]:
        self._given, self._resume_at = self._resume_at, 0
        count, key = len(self.samples), f"{self.seed} {self.samples.first} {self.epoch}"
        while self._given < len(self):
            own = np.arange(self._given * self.size, min(self._given + self._BLOCK, len(self)) * self.size)
            numbers = self.samples.training(shuffled((own * self.workers + self.rank) % count, count, key))
            for batch in numbers.reshape(-1, self.size):
                self._given += 1
                yield self.fetch(batch)

    def state_dict(self) -> dict[str, int]:
        """The samples that all workers together have used, which still means something with another worker count."""
        return {"used": self._given * self.size * self.workers}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._resume_at = state["used"] // (self.size * self.workers)
