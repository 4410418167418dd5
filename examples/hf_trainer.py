"""Hugging Face Trainer. Run `python hf_trainer.py --workers 2`, or start it with torchrun.

A small GPT-2 learns the bytes of a file of Python source, so nothing is downloaded.
"""

import argparse
from pathlib import Path

import torch
from transformers import GPT2Config, GPT2LMHeadModel, TrainingArguments

import sparsewire as sw
from sparsewire.integrations.huggingface import SharedTrainer, connect


def train(out):
    connect()  # Before TrainingArguments. Only a job on CPUs needs it.
    rows = torch.tensor(list(Path(argparse.__file__).read_bytes())).unfold(0, 64, 64)
    texts = [{"input_ids": row, "labels": row} for row in rows]
    config = GPT2Config(vocab_size=256, n_positions=64, n_embd=64, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
    arguments = TrainingArguments(
        out, max_steps=100, learning_rate=5e-3, warmup_steps=10, logging_steps=25, dataloader_pin_memory=False
    )
    trainer = SharedTrainer(  # In place of Trainer.
        GPT2LMHeadModel(config),
        arguments,
        train_dataset=[text for number, text in enumerate(texts) if number % 20],
        eval_dataset=texts[::20],
    )
    trainer.train()
    trainer.save_model()
    loss, [stats] = trainer.evaluate()["eval_loss"], trainer.accelerator.stats
    trainer.accelerator.print(f"loss {loss:.3f}, sent {stats.bytes_sent:,} bytes where DDP sends {stats.dense_bytes:,}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--out", default="runs/trainer", help="the folder for the model and its checkpoints")
    options = parser.parse_args()
    sw.launch(train, options.workers, options.out)
