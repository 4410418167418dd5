import json
import math
import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, DistributedSampler

import sparsewire as sw
from sparsewire.training.metrics import read_metrics
from sparsewire.training.progress import traffic
from tests.training.jobs import FIXED, error, examples, rank, same, train


def linear():
    torch.manual_seed(0)
    model = nn.Linear(6, 1)
    return model, torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)


def test_one_worker_equals_the_plain_loop():
    batches = list(DataLoader(examples(0), batch_size=8))
    tracker = sw.FactorTracker(0.1, step=3, factor=0.5, warmup_steps=4)
    expected, optimizer = linear()
    for step in range(12):
        optimizer.param_groups[0]["lr"] = tracker(step + 1)
        optimizer.zero_grad()
        error(expected, batches[step % 7]).backward()
        sw.normalize_gradients_(expected, "ClipL2PerLayer", 0.5)
        optimizer.step()
    model, optimizer = linear()
    clipping = {"normalization": "ClipL2PerLayer", "normalization_threshold": 0.5}
    result = sw.fit(model, optimizer, batches, error, steps=12, schedule=tracker, device="auto", **clipping)
    assert same(model.cpu().state_dict(), expected.state_dict())
    assert (result.steps, result.job_steps, result.samples, result.resumed_from) == (12, 12, 96, None)


def test_accumulating_unequal_batches_equals_one_large_batch():
    inputs, targets = examples(0).tensors
    whole, parts = linear(), linear()
    sw.fit(*whole, [(inputs, targets)], error, steps=3)
    sw.fit(*parts, [(inputs[:10], targets[:10]), (inputs[10:], targets[10:])], error, epochs=3, accumulate=2)
    torch.testing.assert_close(parts[0].state_dict(), whole[0].state_dict())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_trains_with_true_gradient_sizes(dtype):
    def loss(model, batch):
        assert model(batch[0]).dtype == dtype
        return error(model, batch)

    clipping = {"normalization": "clip_l2_per_layer", "normalization_threshold": 100}
    result = sw.fit(*linear(), [examples(0).tensors], loss, steps=90, autocast=dtype, **clipping)
    assert result.loss < 0.05


def test_each_pass_sets_the_epoch_and_none_batches_are_skipped():
    seen = []
    loaders = [
        DataLoader(numbers, batch_size=2, sampler=DistributedSampler(numbers, 1, 0))
        for numbers in (torch.arange(8.0), torch.arange(8.0, 10.0))
    ]

    def loss(model, batch):
        seen.extend(batch.tolist())
        return model.weight.square().sum()

    for data, size in [(loaders[0], 8), (sw.JointLoader(loaders, "PASS_NULL"), 10)]:
        seen.clear()
        sw.fit(*linear(), data, loss, steps=size)
        assert sorted(seen[:size]) == sorted(seen[size:]) == list(range(size))
        assert seen[:size] != seen[size:]


def test_evaluation_keeps_modes_and_drives_a_plateau_scheduler():
    model = nn.Sequential(nn.Linear(6, 1), nn.Dropout().eval())
    optimizer = torch.optim.SGD(model.parameters(), 0.08)
    records = []

    def evaluate(model):
        assert not model.training and not torch.is_grad_enabled()
        return {"flat": torch.tensor(1.0)}

    schedule = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
    options = {"schedule": schedule, "evaluate": evaluate, "evaluate_every": 2, "on_record": records.append}
    result = sw.fit(model, optimizer, [examples(0).tensors], error, steps=8, **options)
    assert [(r["step"], r["lr"]) for r in records if "eval/flat" in r] == [(2, 0.08), (4, 0.08), (6, 0.04), (8, 0.02)]
    assert result.evaluation == {"flat": 1.0}
    assert [module.training for module in model] == [True, False]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "either steps or epochs"),
        ({"steps": 0}, "steps must be a positive whole number"),
        ({"steps": 1, "accumulate": 1.5}, "accumulate must be"),
        ({"epochs": math.nan}, "epochs must be"),
        ({"epochs": 1, "data": iter([])}, "needs data with a length"),
        ({"steps": 1, "data": []}, "holds no batches"),
        ({"steps": 1, "normalization": "clip"}, "choose from"),
        ({"steps": 1, "evaluate_every": 1}, "needs evaluate"),
        ({"steps": 1, "tensorboard": True}, "need out"),
        ({"steps": 1, "device": "meta"}, "no meta device"),
        ({"steps": 1, "schedule": lr_scheduler.StepLR(linear()[1], 1)}, "another optimizer"),
        ({"steps": 1, "loss": lambda model, batch: model(batch[0])}, r"one element, not a tensor of shape \(56, 1\)"),
    ],
)
def test_bad_arguments_are_explained(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        sw.fit(*linear(), **{"data": [examples(0).tensors], "loss": error} | options)


def test_records_reach_json_lines_and_tensorboard(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    train(tmp_path, log_every=10, tensorboard=True)
    records = [json.loads(line) for line in (tmp_path / "metrics/rank0.jsonl").read_text().splitlines()]
    assert [(record["step"], record["samples"]) for record in records] == [(10, 80), (20, 160), (30, 240)]
    board = events.EventAccumulator(str(tmp_path / "tensorboard/rank0")).Reload()
    assert [event.value for event in board.Scalars("loss")] == pytest.approx([record["loss"] for record in records])
    assert [event.step for event in board.Scalars("eval/loss")] == [30]


@pytest.mark.parametrize("terminal", [False, True])
def test_progress_suits_terminals_and_log_files(terminal, monkeypatch, capfd):
    monkeypatch.setenv("TTY_COMPATIBLE", str(int(terminal)))
    monkeypatch.setenv("TERM", "xterm")
    train(evaluate=lambda model: {"[/odd] :smile:": 1}, evaluate_every=20)
    text = capfd.readouterr().err
    assert "step 30/30" in text and "samples/s" in text and "[/odd] :smile: 1.0000" in text
    assert ("\x1b" in text) == ("━" in text) == terminal


def test_progress_claims_no_saving_before_a_message_is_counted():
    lines = [traffic(sent, 2000) for sent in (0, 100, 3000)]
    assert lines == ["sent 0 bytes", "saved 1.9 kB (20x less)", "sent 3.0 kB"]


def in_lockstep(out):
    counted = []

    def at_step(_):
        counted.append(dist.group.WORLD._get_sequence_number_for_group())

    weights, result = train(out, steps=120, sharing=FIXED, at_step=at_step)
    assert not [thread.name for thread in threading.enumerate() if thread.name.startswith("sparsewire")]
    assert len(set(counted)) == 1, "a step used the default group"
    return weights, result


def test_workers_in_lockstep_take_equal_steps_and_end_alike(tmp_path, capfd):
    (first, result), (second, other) = sw.launch(in_lockstep, 2, tmp_path)
    assert same(first, second)
    assert (result.steps, other.steps, result.job_steps, result.samples) == (120, 120, 240, 1920)
    assert result.evaluation["loss"] < 0.5
    assert [records[-1]["bytes_sent"] for records in read_metrics(tmp_path).values()] == [
        result.stats.bytes_sent,
        other.stats.bytes_sent,
    ]
    last = capfd.readouterr().err.splitlines()[-1]
    assert last.startswith("step 120/120") and "saved" in last and "waiting" in last


def beside_a_slow_worker():
    records = []
    weights, result = train(steps=100, at_step=lambda _: time.sleep(0.004 * 5 ** rank()), on_record=records.append)
    return weights, result, records


def test_with_auto_density_a_slow_worker_takes_fewer_steps_on_the_same_schedule():
    (first, fast, fast_records), (second, slow, slow_records) = sw.launch(beside_a_slow_worker, 2)
    assert same(first, second)
    assert slow.steps < 100 < fast.steps
    assert 200 <= fast.steps + slow.steps == fast.job_steps == slow.job_steps <= 230
    assert fast.samples == slow.samples == 8 * fast.job_steps
    for records in (fast_records, slow_records):
        assert records[-1]["step"] == 100 and records[-1]["lr"] < 0.1 * max(record["lr"] for record in records)


def with_little_data(sharing):
    return train(sharing=sharing, data=lambda: iter([examples(0).tensors] * (1000, 0, 3)[rank()]))


@pytest.mark.parametrize("sharing", [FIXED, {}])
def test_workers_whose_data_ends_hold_up_no_one(sharing):
    weights, results = zip(*sw.launch(with_little_data, 3, sharing), strict=True)
    assert same(weights[0], weights[1]) and same(weights[0], weights[2])
    assert [result.steps for result in results] == [30 if sharing else 87, 0, 3]


def with_different_steps():
    train(steps=30 + rank())


def test_workers_must_agree_on_the_steps():
    with pytest.raises(ValueError, match=r"different numbers of steps: \[30, 31\]"):
        sw.launch(with_different_steps, 2)
