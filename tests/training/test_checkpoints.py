"""Checkpoints of one worker, and the choice among those of many."""

import json
import os
import random
import resource
import signal
import zlib

import pytest
import torch
from torch.utils.data import DataLoader

import sparsewire as sw
from sparsewire.training.checkpoints import CheckpointError, Folder, Label
from sparsewire.training.metrics import read_metrics
from sparsewire.training.resume import choose
from tests.training.jobs import examples, names, same, shuffled, train


def interrupt(step, number=signal.SIGINT):
    return lambda now: now == step and signal.raise_signal(number)


def interrupted(out, step, **options):
    with pytest.raises(KeyboardInterrupt):
        train(out, at_step=interrupt(step), **options)


def with_own_generator():
    return DataLoader(examples(0), batch_size=8, shuffle=True, generator=torch.Generator().manual_seed(5))


def joint():
    return sw.JointLoader([shuffled(), DataLoader(examples(1, 16), batch_size=8, shuffle=True)], "PASS_NULL")


def stateful():
    return pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader(examples(0), batch_size=8)


def endless():
    return iter([examples(seed, 8).tensors for seed in range(100)])


@pytest.mark.parametrize("data", [shuffled, with_own_generator, joint, stateful, endless])
def test_a_run_stopped_anywhere_resumes_bit_for_bit(data, tmp_path):
    expected, unbroken = train(data=data)
    for seed, steps in enumerate([1, 6, 2, 5, 4, 11]):  # That stops at the start, the middle and the end of passes.
        interrupted(tmp_path, steps, data=data, seed=seed)
    weights, result = train(tmp_path, data=data, seed=77)
    assert same(weights, expected)
    assert (result.resumed_from, result.steps, result.samples) == (29, 30, unbroken.samples)
    assert [record["step"] for record in read_metrics(tmp_path)[0]] == list(range(1, 31))
    assert len(names(tmp_path)) == 2


def test_sigterm_saves_and_a_finished_run_is_not_trained_again(tmp_path, capfd):
    with pytest.raises(SystemExit, match="143"):
        train(tmp_path, at_step=interrupt(4, signal.SIGTERM))
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    expected, first = train(tmp_path)
    weights, again = train(tmp_path, at_step=pytest.fail, seed=1)
    assert same(weights, expected)
    assert (again.loss, again.evaluation, again.samples) == (first.loss, first.evaluation, first.samples)
    text = capfd.readouterr().err
    assert "Stopped by SIGTERM. Saved step 4" in text and "Resuming from step 4" in text and "already complete" in text


def signal_a_loaders_processes_too(out, number):
    def data():
        return DataLoader(examples(0), batch_size=8, shuffle=True, num_workers=1)

    os.setpgid(0, 0)
    return train(out, steps=9, data=data, at_step=lambda step: number and step == 2 and os.killpg(0, number))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_to_the_whole_process_group_still_saves(number, tmp_path):
    with pytest.raises((KeyboardInterrupt, SystemExit, RuntimeError)):
        sw.launch(signal_a_loaders_processes_too, 1, tmp_path, number)
    assert sw.launch(signal_a_loaders_processes_too, 1, tmp_path, None)[0][1].resumed_from in (1, 2)


def test_checkpoints_follow_the_clock(tmp_path):
    def crash(step):
        if step == 5:
            raise KeyError

    with pytest.raises(KeyError):
        train(tmp_path, at_step=crash, checkpoint_seconds=1e-9)
    assert train(tmp_path)[1].resumed_from == 4


@pytest.mark.parametrize(
    ("change", "named"),
    [({"lr": 0.02}, "optimizer lr was"), ({"identity": {"data": "b"}}, "data was 'a' and is now 'b'")],
)
def test_a_different_run_is_refused_and_changes_nothing(change, named, tmp_path):
    interrupted(tmp_path, 4, identity={"data": "a"})
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    with pytest.raises(CheckpointError, match=f"holds a different run .*{named}"):
        train(tmp_path, **{"identity": {"data": "a"}} | change)
    assert before == {path: path.read_bytes() for path in tmp_path.rglob("*.*")}


@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: b"", lambda data: data[:-1] + b"\xff"])
def test_a_damaged_newest_checkpoint_falls_back_and_says_so(damage, tmp_path, caplog):
    interrupted(tmp_path, 13, checkpoint_every=5)
    newest = tmp_path / "checkpoints" / names(tmp_path)[-1]
    newest.write_bytes(damage(newest.read_bytes()))
    weights, result = train(tmp_path)
    assert result.resumed_from == 10 and same(weights, train()[0])
    assert f"{newest} is damaged" in caplog.text and newest.with_suffix(".damaged").exists()
    assert [record["step"] for record in read_metrics(tmp_path)[0]] == list(range(1, 31))


def test_with_no_good_checkpoint_or_a_newer_format_nothing_starts(tmp_path):
    interrupted(tmp_path, 3)
    (path,) = (tmp_path / "checkpoints").iterdir()
    path.write_bytes(path.read_bytes()[:-1])
    for _ in range(2):
        with pytest.raises(CheckpointError, match=r"every checkpoint in .* is damaged"):
            train(tmp_path)
    header = json.dumps({"version": 2}).encode()
    path.write_bytes(b"sparsewire-checkpoint %08x %s\n" % (zlib.crc32(header), header))
    with pytest.raises(CheckpointError, match="format version 2"):
        train(tmp_path)


def label(job_steps, rank=0, **fields):
    return Label(**{"job_steps": job_steps, "lineage": "a", "rank": rank, "workers": 2, "agreed": True} | fields)


def test_any_changed_byte_is_noticed(tmp_path):
    assert Folder(tmp_path, {}).save(label(1), {"weights": torch.arange(4)})
    path = tmp_path / label(1).name
    good, chance = path.read_bytes(), random.Random(0)
    for at in range(len(good)):
        path.write_bytes(good[:at] + bytes([good[at] ^ chance.randrange(1, 256)]) + good[at + 1 :])
        folder = Folder(tmp_path, {})
        assert not any(map(folder.read, folder.labels())) and folder.damaged == [path]


def test_weights_that_diverged_replace_no_checkpoint(tmp_path):
    def data():
        batch = examples(0).tensors
        return [batch] * 7 + [(batch[0] * torch.nan, batch[1])]

    with pytest.raises(FloatingPointError, match="diverged"):
        train(tmp_path, data=data, checkpoint_every=3)
    assert [int(name[:9]) for name in names(tmp_path)] == [3, 6]


def run_out_of_disk(out, killed):
    """The kernel fails writes past a file size limit, or kills the writer in the middle of one."""

    def at_step(step):
        if step == 12:
            signal.signal(signal.SIGXFSZ, signal.SIG_DFL if killed else signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000))

    return train(out, at_step=at_step, checkpoint_every=5)[0]


def test_a_kill_during_a_write_leaves_the_last_good_checkpoint(tmp_path):
    with pytest.raises(RuntimeError, match="killed by SIGXFSZ"):
        sw.launch(run_out_of_disk, 1, tmp_path, True)
    assert names(tmp_path)[-1].endswith(".partial")
    weights, result = train(tmp_path)
    assert result.resumed_from == 10 and same(weights, train()[0])
    assert all(name.endswith(".ckpt") for name in names(tmp_path))


def test_a_full_disk_costs_checkpoints_and_records_but_not_the_run(tmp_path, capfd):
    (weights,) = sw.launch(run_out_of_disk, 1, tmp_path, False)
    text = capfd.readouterr().err
    assert "Cannot save a checkpoint" in text and text.count("Cannot write metrics") == 1
    assert [int(name[:9]) for name in names(tmp_path)] == [5, 10]
    again, result = train(tmp_path)
    assert result.resumed_from == 10 and same(weights, again)
    assert [record["step"] for record in read_metrics(tmp_path)[0]] == list(range(1, 31))


def test_the_choice_of_checkpoints():
    whole, rescued = [label(10, 0), label(10, 1)], label(25, 1, agreed=False)
    available = [*whole, label(20, 0), rescued]
    assert choose(available, 2, lockstep=True) == (whole, True)
    assert choose(available, 2, lockstep=False) == ([rescued] * 2, False)
    assert choose(available, 3, lockstep=True) == ([rescued] * 3, False)
    assert choose(whole, 2, lockstep=False) == (whole, True)
    later = label(90, lineage="b", workers=1)
    assert choose([*available, later], 2, lockstep=True) == ([later] * 2, False)


def test_pruning_on_a_shared_disk_always_leaves_a_whole_set(tmp_path):
    chance = random.Random(0)
    folders, saved = [Folder(tmp_path, {}) for _ in range(2)], [0, 0]
    for _ in range(60):
        rank = chance.choice([rank for rank in range(2) if saved[rank] == min(saved)])
        agreed = chance.random() < 0.7
        saved[rank] += agreed
        assert folders[rank].save(label(10 * saved[rank] + (0 if agreed else 5), rank, agreed=agreed), None)
        if min(saved):
            assert choose(folders[0].labels(), 2, lockstep=True) == ([label(10 * min(saved), r) for r in (0, 1)], True)
        assert len(os.listdir(tmp_path)) <= 6
