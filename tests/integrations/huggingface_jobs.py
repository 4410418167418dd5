"""What the workers of test_huggingface.py do."""

import argparse
import os
import shutil
from pathlib import Path

import peft
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from accelerate import PartialState
from accelerate.state import AcceleratorState
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.data import DataLoader, IterableDataset
from transformers import GPT2Config, GPT2LMHeadModel, TrainerCallback, TrainingArguments

import sparsewire as sw
from sparsewire.integrations.accelerate import SharedAccelerator
from sparsewire.integrations.huggingface import SharedTrainer, connect
from tests.integrations.probes import collectives, fingerprint, network, points, refusal

ROWS = torch.tensor(list(Path(argparse.__file__).read_bytes()[:20_000])).unfold(0, 32, 32)
TEXTS = [{"input_ids": row, "labels": row} for row in ROWS]
FIXED = {"density": 0.02}


def gpt(seed=0):
    torch.manual_seed(seed)
    sizes = {"vocab_size": 256, "n_positions": 32, "n_embd": 32, "n_layer": 2, "n_head": 2}
    return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))


class Watch(TrainerCallback):
    def __init__(self, stop=None):
        self.stop, self.collectives, self.norms, self.evaluated, self.rates = stop, [], [], [], []

    def on_pre_optimizer_step(self, *_, model, optimizer, **__):
        self.norms.append(float(torch.nn.utils.get_total_norm([p.grad for p in model.parameters() if p.requires_grad])))
        self.rates.append(optimizer.param_groups[0]["lr"])

    def on_step_end(self, args, state, control, **_):
        self.collectives.append(collectives())
        if state.global_step == self.stop:
            raise InterruptedError

    def on_evaluate(self, *_, model, **__):
        self.evaluated.append(fingerprint(model))


def trainer_for(model, folder, kind=SharedTrainer, data=TEXTS[32:], stop=None, given=None, **options):
    connect()
    defaults = {"max_steps": 12, "learning_rate": 5e-3, "per_device_train_batch_size": 4, "save_strategy": "no"}
    defaults |= {"use_cpu": True, "disable_tqdm": True}
    extra = {"sharing": FIXED} if issubclass(kind, SharedTrainer) else {}
    arguments = transformers.Seq2SeqTrainingArguments(folder, **defaults | options)
    trainer = kind(model, arguments, train_dataset=data, eval_dataset=TEXTS[:32], **extra | (given or {}))
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.add_callback(watch := Watch(stop))
    return trainer, watch


def without_connect(folder):
    return refusal(lambda: SharedTrainer(gpt(), TrainingArguments(folder)))


def everything(folder):
    model, dtypes = gpt(seed=dist.get_rank()), set()
    model.lm_head.register_forward_hook(lambda _, __, output: dtypes.add(output.dtype))
    os.environ["TENSORBOARD_LOGGING_DIR"] = str(folder / "board")
    trainer, watch = trainer_for(
        model,
        folder,
        max_steps=20,
        gradient_checkpointing=True,
        gradient_accumulation_steps=2,
        max_grad_norm=0.1,
        bf16=True,
        warmup_steps=4,
        logging_steps=10,
        eval_strategy="steps",
        eval_steps=10,
        report_to="tensorboard",
    )
    trainer.train()
    board = []
    if dist.get_rank() == 0:  # Neither of these may need the other rank.
        trainer.save_model(folder / "saved")
        board = EventAccumulator(str(folder / "board")).Reload().Scalars("train/sparsewire/bytes_sent")
    dist.barrier()
    loaded = GPT2LMHeadModel.from_pretrained(folder / "saved")
    return vars(watch) | {
        "weights": fingerprint(model),
        "loaded": fingerprint(loaded),
        "tied": [m.lm_head.weight is m.transformer.wte.weight for m in (model, loaded)],
        "checkpointing": model.transformer.gradient_checkpointing,
        "dtypes": dtypes,
        "history": trainer.state.log_history,
        "board": [(event.step, event.value) for event in board],
        "stats": trainer.accelerator.stats[0],
    }


def beside_ddp(folder):
    losses = {}
    for name, kind, given in (
        ("ddp", transformers.Trainer, {}),
        ("exact", SharedTrainer, {"sharing": {"exact": True}}),
    ):
        options = {"optim": "sgd", "learning_rate": 0.3, "max_grad_norm": 0, "gradient_accumulation_steps": 2}
        trainer, watch = trainer_for(gpt(), folder, kind, given=given, **options)
        trainer.train()
        losses[name] = trainer.evaluate()["eval_loss"], watch.collectives[-1] - watch.collectives[0]
    return losses


def lora(folder):
    settings = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True, task_type="CAUSAL_LM")
    options = {"gradient_checkpointing": True, "save_strategy": "steps", "save_steps": 6}
    for resume in (None, str(folder / "checkpoint-6")):
        trainer, watch = trainer_for(model := peft.get_peft_model(gpt(), settings), folder, **options)
        before = trainer.evaluate()["eval_loss"]
        trainer.train(resume)
        dist.barrier()
    loaded = peft.PeftModel.from_pretrained(gpt(), folder / "checkpoint-12")
    return {
        "weights": [fingerprint(model), fingerprint(loaded)],
        "losses": (before, trainer.evaluate()["eval_loss"]),
        "resumed_steps": len(watch.rates),
        "trainable": model.get_nb_trainable_parameters(),
        "state": len(trainer.optimizer.state_dict()["sparsewire"]["residual"]),
        "sent": trainer.accelerator.stats[0].bytes_sent,
    }


def resumed(folder, **options):
    """Interrupted after the save of step 8, which on rank 1's disk is incomplete if it has a disk of its own."""
    options = {"save_strategy": "steps", "save_steps": 4} | options
    whole, whole_watch = trainer_for(gpt(), folder / "whole", **options)
    whole.train()
    first, _ = trainer_for(gpt(), folder / "cut", stop=10, **options)
    refusal(first.train)
    dist.barrier()
    if dist.get_rank() == 1 and options.get("save_on_each_node"):
        (folder / "cut/checkpoint-8/trainer_state.json").unlink()
    second, watch = trainer_for(gpt(seed=5), folder / "cut", **options)
    second.train(resume_from_checkpoint=True)
    return {
        "weights": [fingerprint(trainer.model) for trainer in (whole, second)],
        "losses": [trainer.evaluate()["eval_loss"] for trainer in (whole, second)],
        "rates": (whole_watch.rates, watch.rates),
        "stats": whole.accelerator.stats[0],
    }


def resumed_from_one_state(folder):
    return resumed(folder, max_steps=48, save_steps=8)


def resumed_on_each_node(folder):
    AcceleratorState._reset_state(reset_partial_state=True)
    rank, folder = os.environ["LOCAL_RANK"], folder / str(dist.get_rank())
    os.environ["LOCAL_RANK"] = "0"
    result = resumed(folder, save_on_each_node=True)
    if dist.get_rank() == 1:
        shutil.rmtree(folder / "cut")
    result["missing"] = refusal(lambda: trainer_for(gpt(), folder / "cut")[0].train(resume_from_checkpoint=True))
    os.environ["LOCAL_RANK"] = rank
    return result


class Stream(IterableDataset):
    def __iter__(self):
        return iter(TEXTS)


class Mixed(SharedTrainer, transformers.Seq2SeqTrainer):
    pass


def streamed_with_own_optimizer(folder):
    model = gpt()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    given = {"optimizers": (optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5))}
    trainer, watch = trainer_for(model, folder, Mixed, data=Stream(), given=given)
    trainer.train()
    return vars(watch) | {"weights": fingerprint(model)}


def best_model(folder):
    options = {"eval_strategy": "steps", "save_strategy": "steps", "eval_steps": 4, "save_steps": 4}
    trainer, watch = trainer_for(gpt(), folder, **options, load_best_model_at_end=True, greater_is_better=True)
    trainer.train()
    return watch.evaluated, fingerprint(trainer.model)


def fresh_accelerator(**options):
    AcceleratorState._reset_state(reset_partial_state=True)
    return SharedAccelerator(sharing=FIXED, **options)


def accelerate_like_plain_loop(folder):
    """The same batches through Accelerate, with the optimizer named first, and through the plain loop."""
    accelerator, results = fresh_accelerator(gradient_accumulation_steps=2), {}
    batches = accelerator.prepare(DataLoader(points(640), 16))
    model = network(seed=dist.get_rank())
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)
    optimizer, scheduler, model = accelerator.prepare(optimizer, scheduler, model)
    counts = []
    for inputs, labels in batches:
        with accelerator.accumulate(model):
            accelerator.backward(F.cross_entropy(model(inputs), labels))
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        counts.append(collectives())
    accelerator.synchronize()
    results["accelerate"] = fingerprint(model), accelerator.stats[0].bytes_sent, scheduler.get_last_lr()

    model = network(seed=dist.get_rank())
    optimizer = sw.share(model, torch.optim.AdamW(model.parameters(), 0.01), **FIXED)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)
    for number, (inputs, labels) in enumerate(batches):
        (F.cross_entropy(model(inputs), labels) / 2).backward()
        if number % 2:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
    optimizer.synchronize()
    results["plain"] = fingerprint(model), optimizer.stats.bytes_sent, scheduler.get_last_lr()
    return results | {"collectives": counts}


def accelerate_states(folder):
    """Two models under one optimizer in bf16, saved in the middle of training and loaded by a new job."""
    for resume in (False, True):
        accelerator = fresh_accelerator(mixed_precision="bf16", log_with="tensorboard", project_dir=folder)
        accelerator.init_trackers(f"board{resume}")
        body, head = network(seed=dist.get_rank() + resume), torch.nn.Linear(4, 4)
        optimizer = torch.optim.AdamW([*body.parameters(), *head.parameters()], 0.01)
        body, optimizer, head = accelerator.prepare(body, optimizer, head)
        scheduler = accelerator.prepare(torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.99))
        if resume:
            accelerator.load_state(folder / "state")
        losses = []
        for inputs, labels in accelerator.prepare(DataLoader(points(1280), 32)):
            accelerator.backward(loss := F.cross_entropy(head(body(inputs)), labels))
            losses.append(loss.item())
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        accelerator.log({"loss": losses[-1]}, step=1)
        if not resume:
            accelerator.save_state(folder / "state")
            start = losses[0]
        accelerator.synchronize()
        accelerator.wait_for_everyone()
    return {
        "weights": (fingerprint(body), fingerprint(head)),
        "starts": (start, losses[0]),
        "schedule": scheduler.scheduler.last_epoch,
        "board": EventAccumulator(str(folder / "boardTrue")).Reload().Tags()["scalars"],
    }


def accelerate_mistakes(folder):
    accelerator, model = fresh_accelerator(), network(seed=0)
    results = {
        "option": refusal(lambda: SharedAccelerator(sharing={"densty": 0.1})),
        "no model": refusal(lambda: accelerator.prepare(torch.optim.SGD(model.parameters(), 0.1))),
        "no optimizer": refusal(lambda: accelerator.backward(accelerator.prepare(model)(torch.ones(2, 16)).sum())),
    }
    assert PartialState().num_processes == 2
    return results


SCENARIOS = [
    *(without_connect, everything, beside_ddp, lora, resumed_from_one_state, resumed_on_each_node),
    *(streamed_with_own_optimizer, best_model, accelerate_like_plain_loop, accelerate_states, accelerate_mistakes),
]
