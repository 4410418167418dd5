"""`sparsewire train images`: a small AlexNet that classifies images."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, groupby
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from sparsewire.recipes import pictures
from sparsewire.recipes.alexnet import SmallAlexNet
from sparsewire.recipes.files import walk
from sparsewire.recipes.recipe import FileRecipe, Worker, device_of, load_weights

_SMOOTHING = 0.1
_FEWEST_STEPS = 300


@dataclass(kw_only=True)
class ImageRecipe(FileRecipe):
    name = "images"

    size: int | None
    width: int

    def defaults(self) -> dict[str, Any]:
        """Three passes over a few hundred images would be too few steps to learn anything."""
        small = 3 * sum(map(len, self._found.sources)) < _FEWEST_STEPS * self.batch_size
        return {"lr": 4e-3, "tracker": "linear"} | ({"steps": _FEWEST_STEPS} if small else {"epochs": 3.0})

    def prepare(self, scratch: BinaryIO) -> dict[str, Any]:
        settings = self.settings()
        self._found = found = pictures.gather(self.paths, self.size, scratch)
        self._shape = {
            "size": found.size,
            "channels": found.channels,
            "classes": len(found.classes),
            "width": self.width,
        }
        return settings | {
            "network": self._shape,
            "classes": found.classes,
            "labels": hashlib.sha256(found.labels.tobytes()).hexdigest()[:16],
            "sources": [len(source) for source in found.sources],
        }

    def build(self, worker: Worker) -> dict[str, Any]:
        found = self._found
        size = found.size**2 * found.channels

        def fetch(numbers: np.ndarray) -> tuple[Tensor, Tensor]:
            images = worker.scratch.rows(numbers, size, size).view(-1, found.size, found.size, found.channels)
            return images, torch.from_numpy(found.labels[numbers])

        def evaluate(model: SmallAlexNet) -> dict[str, float]:
            loss = correct = 0.0
            for start in range(0, len(found.test), self.batch_size):
                images, labels = fetch(found.test[start : start + self.batch_size])
                logits = model(images.to(device_of(model))).float().cpu()
                loss += float(F.cross_entropy(logits, labels, reduction="sum"))
                correct += int((logits.argmax(1) == labels).sum())
            return {"loss": loss / len(found.test), "accuracy": correct / len(found.test)}

        model = SmallAlexNet(**self._shape)
        data = self.loader(found.sources, fetch, worker)
        return {"model": model, "optimizer": self.optimizer(model), "data": data, "loss": _loss, "evaluate": evaluate}

    def conclude(self, model: Any, worker: Worker, evaluation: dict[str, float]) -> str:
        count = len(self._found.test)
        return f"Test accuracy: {evaluation['accuracy']:.2%} on {count:,} images (loss {evaluation['loss']:.4f})\n"


def _loss(model: SmallAlexNet, batch: tuple[Tensor, Tensor]) -> Tensor:
    return F.cross_entropy(model(batch[0]), batch[1], label_smoothing=_SMOOTHING)


@torch.no_grad()
def classify(
    run: Path, settings: dict[str, Any], paths: Sequence[Path], device: torch.device
) -> Iterator[tuple[str, str, float]]:
    """The name, class and probability of each image in files, folders and IDX files."""
    shape = settings["network"]
    load_weights(model := SmallAlexNet(**shape), run)
    model.to(device)
    for names, images in _inputs(paths):
        blocks = pictures.decoded(images, shape["size"], shape["channels"])
        best = (model(torch.from_numpy(block).to(device)).softmax(1).max(1) for block in blocks)
        answers = chain.from_iterable(zip(top.indices.tolist(), top.values.tolist(), strict=True) for top in best)
        for name, (number, probability) in zip(names, answers, strict=True):
            yield name, settings["classes"][number], probability


def _inputs(paths: Sequence[Path]) -> Iterator[tuple[list[str], np.ndarray | list[Path]]]:
    files: list[Path] = []
    for path in paths:
        found = [file for file in walk(path) if file == path or pictures.is_photo(file) or pictures.is_idx(file)]
        if not found:
            raise ValueError(f"there are no images in {path}" if path.exists() else f"{path} does not exist")
        files += found
    for are_idx, group in groupby(files, pictures.is_idx):
        if are_idx:
            for file in group:
                images = pictures.idx_images(file)
                yield [f"{file}[{number}]" for number in range(len(images))], images
        else:
            photos = list(group)
            yield [*map(str, photos)], photos
