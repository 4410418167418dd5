"""Moving nested batches to a device."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor


def map_tensors(function: Callable[[Tensor], Tensor], batch: Any) -> Any:
    """A copy of `batch` with `function` applied to the tensors in its mappings, lists, tuples and dataclasses."""
    if isinstance(batch, Tensor):
        return function(batch)
    if isinstance(batch, torch.nn.utils.rnn.PackedSequence):  # Its batch sizes must stay on the CPU.
        data, sizes, *indices = batch
        return type(batch)(function(data), sizes, *map_tensors(function, indices))
    if isinstance(batch, list | tuple):
        items = [map_tensors(function, item) for item in batch]
        return getattr(batch, "_make", type(batch))(items)
    if isinstance(batch, Mapping):
        result = copy.copy(batch) if isinstance(batch, MutableMapping) else {}
        for key, value in batch.items():
            result[key] = map_tensors(function, value)
        return result
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        clone = copy.copy(batch)
        for field in dataclasses.fields(batch):
            object.__setattr__(clone, field.name, map_tensors(function, getattr(batch, field.name)))
        return clone
    return batch


class Placement:
    """Copies to one device, in two halves: any thread may `send` a batch, and its consumer must then `claim` it."""

    def __init__(self, device: torch.device | str | int) -> None:
        self.device = torch.empty(0, device=device).device  # Fails now for a missing device, and fixes its index.
        self._stream = torch.cuda.Stream(self.device) if self.device.type == "cuda" else None

    def pin(self, batch: Any) -> Any:
        """The part of `send` that is the same for every CUDA device."""
        return batch if self._stream is None else map_tensors(lambda t: t.pin_memory() if _pinnable(t) else t, batch)

    def send(self, batch: Any) -> Any:
        return map_tensors(self._copy, self.pin(batch))

    def claim(self, batch: Any) -> Any:
        """Make the caller's CUDA stream wait for the copies, and tell the allocator that it uses their memory."""
        if self._stream is None:
            return batch
        stream = torch.cuda.current_stream(self.device)
        stream.wait_stream(self._stream)

        def record(tensor: Tensor) -> Tensor:
            if tensor.layout is torch.strided:
                tensor.record_stream(stream)
            return tensor

        return map_tensors(record, batch)

    def _copy(self, tensor: Tensor) -> Tensor:
        if self._stream is None or not _pinnable(tensor):
            return tensor.to(self.device)
        with torch.cuda.stream(self._stream):
            return tensor.to(self.device, non_blocking=True)


def _pinnable(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.layout is torch.strided
