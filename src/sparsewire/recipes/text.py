"""`sparsewire train text`: a byte-level transformer, from scratch."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from sparsewire.recipes import corpus
from sparsewire.recipes.recipe import FileRecipe, Worker, device_of, load_weights
from sparsewire.recipes.transformer import ByteTransformer

_HELD_OUT_BYTES = 2**16


@dataclass(kw_only=True)
class TextRecipe(FileRecipe):
    name = "text"

    fields: Sequence[str]
    width: int = 128
    layers: int = 2
    heads: int = 4
    context: int = 64

    def defaults(self) -> dict[str, Any]:
        return {"steps": 800, "lr": 4e-3 * min(1.0, 128 / self.width), "tracker": "linear"}

    def prepare(self, scratch: BinaryIO) -> dict[str, Any]:
        self._shape = {"width": self.width, "layers": self.layers, "heads": self.heads, "context": self.context}
        spans = corpus.gather(self.paths, self.fields, scratch)
        self._sources = corpus.windows(spans, self.context, _HELD_OUT_BYTES // self.context)
        self._held_out = np.concatenate([source.evaluation() for source in self._sources])
        return self.settings() | {"network": self._shape, "sources": [len(span) for span in spans]}

    def build(self, worker: Worker) -> dict[str, Any]:
        def fetch(numbers: np.ndarray) -> Tensor:
            return worker.scratch.rows(numbers, self.context, self.context + 1).long()

        def evaluate(model: ByteTransformer) -> float:
            batches = fetch(self._held_out).to(device_of(model)).split(self.batch_size)
            return sum(float(_loss(model, batch)) * len(batch) for batch in batches) / len(self._held_out)

        model = ByteTransformer(**self._shape)
        data = self.loader(self._sources, fetch, worker)
        return {"model": model, "optimizer": self.optimizer(model), "data": data, "loss": _loss, "evaluate": evaluate}

    def conclude(self, model: Any, worker: Worker, evaluation: dict[str, float]) -> str:
        prompt = corpus.opening(worker.scratch.read(int(self._held_out[0]) * self.context, self.context))
        sample = _generate(model, prompt, 300, 0.7, torch.Generator().manual_seed(worker.seed))
        return f"Sample:\n{sample}\n\nValidation loss: {evaluation['loss']:.4f} a byte\n"


def _loss(model: ByteTransformer, windows: Tensor) -> Tensor:
    return F.cross_entropy(model(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten())


@torch.no_grad()
def _generate(model: ByteTransformer, prompt: str, length: int, temperature: float, generator: torch.Generator) -> str:
    tokens = list((prompt or "\n").encode(errors="replace"))
    for _ in range(length):
        logits = model(torch.tensor([tokens[-model.context :]], device=device_of(model)))[0, -1].float().cpu()
        weights = ((logits - logits.max()) / max(temperature, 1e-9)).exp()
        tokens.append(int(torch.multinomial(weights, 1, generator=generator)))
    return bytes(tokens[not prompt :]).replace(b"\0", b"\n").decode(errors="replace")


def continuations(
    run: Path, settings: dict[str, Any], prompts: Sequence[str], length: int, temperature: float, device: torch.device
) -> list[str]:
    load_weights(model := ByteTransformer(**settings["network"]), run)
    return [_generate(model.to(device), prompt, length, temperature, torch.default_generator) for prompt in prompts]
