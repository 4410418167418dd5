"""`sparsewire train text --model`: fine-tuning a Hugging Face language model, whole or through LoRA."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from sparsewire.recipes import corpus
from sparsewire.recipes.recipe import FileRecipe, Scratch, Worker, device_of

_PADDING = -100
_HELD_OUT_TOKENS = 2**13
_FILL = 0.8  # Windows are cut in bytes. Aiming below the context leaves few that are too long for it.
_WORD_END = re.compile(rb"(?<=[^\s])[\s]")
_LONGEST_WORD = 32


@dataclass(kw_only=True)
class PretrainedRecipe(FileRecipe):
    """Text is tokenized a batch at a time, ahead of the training loop, so a corpus of any size starts at once."""

    name = "pretrained"

    fields: Sequence[str]
    model: str
    lora_rank: int | None
    context: int | None = None

    def defaults(self) -> dict[str, Any]:
        return {"steps": 200, "lr": 5e-4 if self.lora_rank else 5e-5, "tracker": "linear"}

    def prepare(self, scratch: BinaryIO) -> dict[str, Any]:
        if Path(self.model).exists():
            self.model = str(Path(self.model).resolve())  # An adapter names its base, and is loaded from anywhere.
        config = transformers.AutoConfig.from_pretrained(self.model)
        if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or not (
            getattr(config, "is_decoder", False) or type(config) not in transformers.MODEL_FOR_MASKED_LM_MAPPING
        ):
            raise ValueError(f"{self.model} is a {config.model_type} model, which does not predict the next token")
        limit = getattr(config, "max_position_embeddings", None) or self.context or 128
        self._context = self.context or min(limit, 128)
        if self._context > limit:
            raise ValueError(f"--context is {self.context}, but {self.model} takes at most {limit} tokens")
        self._tokenizer = tokenizer = transformers.AutoTokenizer.from_pretrained(self.model)
        if not (first := tokenizer("a").input_ids[:1]):
            raise ValueError(f"{self.model} has no tokenizer files")
        self._prefix = first if first == [tokenizer.bos_token_id] else []
        spans = corpus.gather(self.paths, self.fields, scratch)
        scratch.flush()
        file, size = Scratch(scratch.name), spans[-1].stop
        probes = [file.read(start, 2048) for start in range(0, size, max(2048, size // 32))]
        bytes_per_token = sum(map(len, probes)) / sum(len(self._tokens(probe)) for probe in probes)
        self._stride = max(2, int(_FILL * self._context * bytes_per_token))
        self._sources = corpus.windows(spans, self._stride, _HELD_OUT_TOKENS // self._context)
        self._held_out = np.concatenate([source.evaluation() for source in self._sources])
        own = {"base": self.model, "lora_rank": self.lora_rank, "context": self._context}
        return self.settings() | own | {"sources": [len(span) for span in spans]}

    def _window(self, scratch: Scratch, number: int) -> bytes:
        """Both ends move on to the end of a word, if there is one near, so that neighbouring windows still meet."""
        data = scratch.read(number * self._stride, self._stride + _LONGEST_WORD)

        def cut(at: int) -> int:
            found = _WORD_END.search(data, at + 1, at + min(_LONGEST_WORD, self._stride // 2))
            return found.start() if found else at

        return data[cut(0) if number else 0 : cut(self._stride)]

    def _tokens(self, text: bytes) -> list[int]:
        """The end of each document becomes the tokenizer's end-of-text token."""
        documents = text.decode(errors="ignore").split("\0")
        first, *rest = self._tokenizer(documents, add_special_tokens=False, verbose=False).input_ids
        end = [] if self._tokenizer.eos_token_id is None else [self._tokenizer.eos_token_id]
        return [*self._prefix, *first, *(token for document in rest for token in end + document)]

    def build(self, worker: Worker) -> dict[str, Any]:
        def fetch(numbers: np.ndarray) -> Tensor:
            rows = [self._tokens(self._window(worker.scratch, number))[: self._context] for number in numbers.tolist()]
            return pad_sequence([torch.tensor(row, dtype=torch.long) for row in rows], True, _PADDING)

        def evaluate(model: nn.Module) -> float:
            batches = fetch(self._held_out).to(device_of(model)).split(self.batch_size)
            counts = [int(_targets(batch)) for batch in batches]
            return float(np.average([float(_loss(model, batch)) for batch in batches], weights=counts))

        model = _load(self.model)
        if self.lora_rank:
            model = _with_lora(model, self.lora_rank)
        data = self.loader(self._sources, fetch, worker)
        model.train()
        return {"model": model, "optimizer": self.optimizer(model), "data": data, "loss": _loss, "evaluate": evaluate}

    def save(self, model: Any, folder: Path) -> None:
        model.save_pretrained(folder, **({"save_embedding_layers": False} if self.lora_rank else {}))
        self._tokenizer.save_pretrained(folder)
        (folder / "README.md").unlink(missing_ok=True)  # PEFT's blank model card must not replace the user's own.

    def conclude(self, model: Any, worker: Worker, evaluation: dict[str, float]) -> str:
        prompt = corpus.opening(self._window(worker.scratch, int(self._held_out[0])))
        sample = _generate(model, self._tokenizer, prompt, 60, 0.7)
        return f"Sample:\n{sample}\n\nValidation loss: {evaluation['loss']:.4f} a token\n"


def _load(name: str | Path) -> Any:
    transformers.logging.disable_progress_bar()  # One from each worker would run into the other's.
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


def _with_lora(base: Any, rank: int) -> Any:
    """The frozen weights are left out of the model's state, and so out of every checkpoint."""
    import peft

    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=rank,
        lora_alpha=2 * rank,
        target_modules="all-linear",
        fan_in_fan_out=any(isinstance(module, transformers.pytorch_utils.Conv1D) for module in base.modules()),
    )
    model = peft.get_peft_model(base, config)
    frozen = {name for name, weight in model.named_parameters(remove_duplicate=False) if not weight.requires_grad}

    def leave_out(_module: nn.Module, state: dict[str, Tensor], *_: Any) -> None:
        for name in frozen:
            state.pop(name, None)

    def excuse(_module: nn.Module, keys: Any) -> None:
        keys.missing_keys[:] = set(keys.missing_keys) - frozen

    model.register_state_dict_post_hook(leave_out)
    model.register_load_state_dict_post_hook(excuse)
    return model


def _targets(tokens: Tensor) -> Tensor:
    return (tokens[:, 1:] != _PADDING).sum().clamp(min=1)


def _loss(model: nn.Module, tokens: Tensor) -> Tensor:
    logits = model(input_ids=tokens.clamp(min=0), attention_mask=tokens != _PADDING, use_cache=False).logits
    targets = F.pad(tokens[:, 1:], (0, 1), value=_PADDING)  # Shifting these saves a copy of the logits.
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum") / _targets(tokens)


def _generate(model: Any, tokenizer: Any, prompt: str, length: int, temperature: float) -> str:
    tokens = tokenizer(prompt or "\n", verbose=False).input_ids
    limit = getattr(model.config, "max_position_embeddings", None) or len(tokens) + length
    if len(tokens) >= limit:
        raise ValueError(f"the prompt has {len(tokens)} tokens, and the model takes {limit} with what it adds")
    inputs = torch.tensor([tokens], device=device_of(model))
    output = model.eval().generate(
        input_ids=inputs,
        attention_mask=torch.ones_like(inputs),
        max_new_tokens=min(length, limit - len(tokens)),
        pad_token_id=tokenizer.eos_token_id,
        **({"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}),
    )
    return tokenizer.decode(output[0], skip_special_tokens=True)


def continuations(
    run: Path, settings: dict[str, Any], prompts: Sequence[str], length: int, temperature: float, device: torch.device
) -> list[str]:
    model, tokenizer = _load(run).to(device), transformers.AutoTokenizer.from_pretrained(run)
    return [_generate(model, tokenizer, prompt, length, temperature) for prompt in prompts]
