"""An endless stream of batches from any iterable, with a position that can be saved."""

import random
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import numpy as np
import torch

from sparsewire.data._source import Source


class Batches:
    """Goes through `data` again and again, calling `set_epoch` before each pass and skipping `None`s.

    A checkpoint holds the pass, the position in it and the global random state. Data with a `state_dict` finds its
    position by itself. Anything else is read again from the start of the pass, under the random state it had then.
    """

    def __init__(self, data: Iterable[Any], device: torch.device) -> None:
        self.epoch = 0
        self._data: Any = data
        self._source = Source(data, 0, None)
        self._device = device
        self._generators = [part.generator for part in self._source.shufflers() if part.generator is not None]
        self._pass: Iterator[Any] | None = None
        self._taken = 0
        self._random_at_start: dict[str, Any] | None = None

    def __iter__(self) -> Iterator[Any]:
        """Ends only if a pass is empty, as the second pass over a one-shot iterator is."""
        while True:
            found = self._taken > 0
            for batch in self._open() if self._pass is None else self._pass:
                self._taken += 1
                if batch is not None:
                    found = True
                    yield batch
            if not found or self._source.one_shot:
                return
            self.epoch, self._pass, self._taken = self.epoch + 1, None, 0

    def _open(self) -> Iterator[Any]:
        for part in self._source.parts():
            if hasattr(part, "set_epoch"):
                part.set_epoch(self.epoch)
        self._random_at_start = None if self._source.stateful else self._random_state()
        self._pass = iter(self._data)
        return self._pass

    def state_dict(self) -> dict[str, Any]:
        return {
            "epoch": self.epoch,
            "taken": self._taken,
            "data": self._data.state_dict() if self._source.stateful else None,
            "random_at_start": self._random_at_start,
            "random": self._random_state(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.epoch, self._taken = state["epoch"], state["taken"]
        if state["data"] is not None:
            self._data.load_state_dict(state["data"])
            self._open()
        elif state["random_at_start"] is not None:
            self._set_random_state(state["random_at_start"])
            if sum(1 for _ in islice(self._open(), self._taken)) < self._taken:
                raise ValueError(f"the data ends before batch {self._taken}, where the checkpoint goes on")
        self._set_random_state(state["random"])

    def start_afresh(self, epoch: int, key: str) -> None:
        """Begin pass `epoch` with a random state that this run has not used, where no saved position applies."""
        self.epoch = epoch
        seeds = random.Random(key)
        setters: list[Any] = [random.seed, np.random.seed, torch.manual_seed]
        for seed in setters + [generator.manual_seed for generator in self._generators]:
            seed(seeds.getrandbits(32))

    def _random_state(self) -> dict[str, Any]:
        name, words, *rest = np.random.get_state()
        on_host = self._device.type == "cpu"
        return {
            "python": random.getstate(),
            "numpy": (name, np.asarray(words).tolist(), *rest),
            "torch": torch.get_rng_state(),
            "device": {} if on_host else {self._device.type: self._accelerator().get_rng_state(self._device)},
            "generators": [generator.get_state() for generator in self._generators],
        }

    def _set_random_state(self, state: dict[str, Any]) -> None:
        random.setstate(state["python"])
        np.random.set_state(state["numpy"])
        torch.set_rng_state(state["torch"])
        if self._device.type in state["device"]:
            self._accelerator().set_rng_state(state["device"][self._device.type], self._device)
        for generator, saved in zip(self._generators, state["generators"], strict=False):
            generator.set_state(saved)

    def _accelerator(self) -> Any:
        return torch.get_device_module(self._device)
