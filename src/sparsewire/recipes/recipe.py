"""What the command needs from a recipe, and the parts that the built-in ones have in common."""

import os
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, ClassVar

import numpy as np
import safetensors.torch
import torch
from torch import nn

from sparsewire.data import InequalityHandling, JointLoader
from sparsewire.recipes.batches import Batches, Samples

WEIGHTS = "model.safetensors"


class Scratch:
    """A worker's view of the file that `Recipe.prepare` wrote. Only what is asked for comes into memory."""

    def __init__(self, path: str) -> None:
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)

    def read(self, start: int, size: int) -> bytes:
        return os.pread(self._descriptor, size, start)

    def rows(self, numbers: np.ndarray, stride: int, size: int) -> torch.Tensor:
        data = bytearray().join(self.read(number * stride, size) for number in numbers.tolist())
        return torch.frombuffer(data, dtype=torch.uint8).view(-1, size)


@dataclass(frozen=True)
class Worker:
    rank: int
    workers: int
    seed: int
    scratch: Scratch


class Recipe(ABC):
    """`prepare` runs once, before any worker starts. Each worker then gets a copy, and calls `build`."""

    name: ClassVar[str]

    def defaults(self) -> dict[str, Any]:
        """Values for the `Options` that the user leaves out."""
        return {}

    @abstractmethod
    def prepare(self, scratch: BinaryIO) -> dict[str, Any]:
        """Check the input and write the data to `scratch`. Returns the settings that, with that data, define a run."""

    def revision(self) -> str:
        """What gives a run its own default folder, but does not stop it from resuming in a named one."""
        return ""

    @abstractmethod
    def build(self, worker: Worker) -> dict[str, Any]:
        """Keyword arguments for `fit`."""

    def save(self, model: Any, folder: Path) -> None:
        safetensors.torch.save_model(model, str(folder / WEIGHTS))

    def conclude(self, model: Any, worker: Worker, evaluation: dict[str, float]) -> str:
        """What to tell the user about the trained model."""
        return "".join(f"Evaluation {name}: {value:.4f}\n" for name, value in evaluation.items())


@dataclass(kw_only=True)
class FileRecipe(Recipe):
    """A recipe that trains with AdamW on paths, each of which is a source of a joint loader."""

    paths: Sequence[Path]
    batch_size: int
    inequality: str
    weight_decay: float

    def settings(self) -> dict[str, Any]:
        inequality = InequalityHandling(self.inequality).name
        return {"batch_size": self.batch_size, "inequality": inequality, "weight_decay": self.weight_decay}

    def loader(self, sources: Sequence[Samples], fetch: Callable[[np.ndarray], Any], worker: Worker) -> JointLoader:
        mode = InequalityHandling(self.inequality)
        if mode is InequalityHandling.PASS_NULL:  # fit skips the nulls, so they must not count towards an epoch.
            mode = InequalityHandling.RELOCATE
        shard = (self.batch_size, worker.rank, worker.workers, worker.seed)
        return JointLoader([Batches(samples, fetch, *shard) for samples in sources if len(samples)], mode)

    def optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        """Biases and gains are not decayed. The schedule sets the rate."""
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        groups = [
            {"params": [parameter for parameter in trained if parameter.ndim > 1], "weight_decay": self.weight_decay},
            {"params": [parameter for parameter in trained if parameter.ndim <= 1], "weight_decay": 0.0},
        ]
        return torch.optim.AdamW([group for group in groups if group["params"]], betas=(0.9, 0.95), fused=True)


def device_named(name: str) -> torch.device:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    try:
        device = torch.device((accelerator or "cpu") if name == "auto" else name)
    except RuntimeError as error:
        raise ValueError(f"--device must be like auto, cpu, cuda, cuda:1 or mps, not {name!r}") from error
    if device.type != "cpu" and (
        device.type != getattr(accelerator, "type", None) or (device.index or 0) >= torch.accelerator.device_count()
    ):
        raise ValueError(f"this machine has no {device} device")
    return device


def device_of(model: nn.Module) -> torch.device:
    return next(model.parameters()).device


def load_weights(model: nn.Module, run: Path) -> None:
    try:
        model.load_state_dict(safetensors.torch.load_file(run / WEIGHTS))
    except (safetensors.SafetensorError, RuntimeError) as error:
        raise ValueError(f"cannot load {run / WEIGHTS}: {error}") from error
