"""Hugging Face Transformers: use `SharedTrainer` in place of `Trainer`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from transformers import Trainer, TrainerCallback
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from sparsewire.integrations._sharing import checked, metrics
from sparsewire.integrations.accelerate import SharedAccelerator, connect

__all__ = ["SharedTrainer", "connect"]


class SharedTrainer(Trainer):
    """A `Trainer` that shares its optimizer. For another kind: `class Mine(SharedTrainer, Seq2SeqTrainer): ...`

    The replicas are synchronized for each evaluation and at the end. Other checkpoints cost no traffic: they hold
    the saving worker's replica and optimizer, from which all workers can resume.

    Args:
        sharing: Keyword arguments for `share()`. All others are `Trainer`'s.
    """

    accelerator: SharedAccelerator

    def __init__(self, *args: Any, sharing: Mapping[str, Any] | None = None, **kwargs: Any) -> None:
        self._sharing = checked(sharing)
        super().__init__(*args, **kwargs)
        self.args.average_tokens_across_devices = False  # It has every step wait for the peers' token counts.
        self.callback_handler.callbacks.insert(0, _Ending(self.accelerator))  # Before any that saves the model.

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        SharedAccelerator._convert(self.accelerator, self._sharing)

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> Any:
        if resume_from_checkpoint is True:
            resume_from_checkpoint = self._last_common_checkpoint()
        return super().train(resume_from_checkpoint, *args, **kwargs)

    def _last_common_checkpoint(self) -> str:
        """A kill can cut a save short, or leave one host a checkpoint ahead. Trainer writes its own state last."""
        folder, prefix = Path(str(self.args.output_dir)), f"{PREFIX_CHECKPOINT_DIR}-"
        files = folder.glob(f"{prefix}*/{TRAINER_STATE_NAME}")
        names = [file.parent.name.removeprefix(prefix) for file in files if file.stat().st_size]
        ours = torch.tensor([[0, *(int(name) for name in names if name.isdecimal())]], device=self.args.device)
        steps = self.accelerator.gather(self.accelerator.pad_across_processes(ours, dim=1)).tolist()
        if not (step := max(set.intersection(*map(set, steps)))):
            raise ValueError(
                f"no complete checkpoint in {folder} is on every worker (their newest steps: {[*map(max, steps)]}). "
                "Hosts without a shared disk need save_on_each_node=True, or a copy of rank 0's checkpoint"
            )
        return str(folder / f"{prefix}{step}")

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        if self.is_in_train:
            self.accelerator.synchronize()
        return super().evaluation_loop(*args, **kwargs)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        if _internal_call and self.is_in_train and self.control.should_training_stop:  # The last checkpoint.
            self.accelerator.synchronize()
        # Trainer has chosen the ranks that save. Left to itself, the model would ignore `save_on_each_node`.
        with patch.object(self.model, "should_save_on_this_rank", bool, create=True):
            super().save_model(output_dir, _internal_call)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs:
            logs.update(metrics(self.accelerator.stats))
        super().log(logs, *args, **kwargs)


class _Ending(TrainerCallback):
    def __init__(self, accelerator: SharedAccelerator) -> None:
        self._accelerator = accelerator

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._accelerator.synchronize()
