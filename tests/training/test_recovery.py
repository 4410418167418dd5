"""Stopping, losing and regaining workers, with real processes."""

import os
import shutil
import signal
import time

import pytest
import torch

import sparsewire as sw
from benchmarks import faults
from benchmarks.network import Network, available
from sparsewire.training.checkpoints import CheckpointError
from sparsewire.training.launch import WorkerDied
from sparsewire.training.team import Team
from tests.training.jobs import FIXED, names, rank, same, train

STEPS = 120
namespaces = pytest.mark.skipif(not available(), reason="needs root and iproute2")


def work(disks, fault=None, options=None):
    """`fault` is (rank, step, action). From that step on all go slowly, so that the run does not simply end."""

    def at_step(step):
        if fault and step >= fault[1]:
            if (rank(), step) == fault[:2]:
                os.kill(os.getpid(), fault[2]) if isinstance(fault[2], int) else fault[2](rank())
            time.sleep(0.1)

    try:
        return train(disks[rank()], at_step=at_step, steps=STEPS, **{"sharing": FIXED} | (options or {}))
    except (sw.PeerLost, SystemExit) as error:
        return type(error).__name__, getattr(error, "ranks", None)


def run(disks, fault=None, **options):
    return sw.launch(work, len(disks), disks, fault, options)


@pytest.fixture(scope="module")
def unbroken():
    return run([None, None])[0]


@pytest.mark.parametrize("layout", ["shared", "separate", "ranks swapped"])
def test_a_signal_to_one_worker_stops_all_at_one_step_and_they_resume_exactly(layout, unbroken, tmp_path):
    disks = [tmp_path] * 2 if layout == "shared" else [tmp_path / "a", tmp_path / "b"]
    assert run(disks, (1, 20, signal.SIGTERM)) == [("SystemExit", None)] * 2
    for weights, result in run(disks[::-1] if layout == "ranks swapped" else disks, seed=50):
        assert same(weights, unbroken[0])
        assert 20 <= result.resumed_from < STEPS
        assert (result.steps, result.samples) == (STEPS, 2 * 8 * STEPS)


def test_after_a_kill_the_survivor_saves_and_the_pair_resumes_exactly(unbroken, tmp_path):
    disks = [tmp_path / "a", tmp_path / "b"]
    with pytest.raises(WorkerDied) as caught:
        run(disks, (0, 26, signal.SIGKILL), checkpoint_every=10)
    assert caught.value.results[1][0] == "PeerLost" and list(caught.value.results[1][1]) == [0]
    assert "rescued" in names(disks[1])[-1]
    newest = disks[0] / "checkpoints" / names(disks[0])[-1]
    newest.write_bytes(newest.read_bytes()[:-1])
    for weights, result in run(disks):
        assert result.resumed_from == 10 and same(weights, unbroken[0])


def test_checkpoints_by_the_clock_are_whole_sets(unbroken, tmp_path):
    with pytest.raises(WorkerDied):
        sw.launch(die_after_two_checkpoints, 2, tmp_path)
    assert same(run([tmp_path] * 2)[0][0], unbroken[0])


def die_after_two_checkpoints(out):
    def at_step(_):
        time.sleep(0.03)
        if rank() == 1 and len(list(out.glob("checkpoints/*rank1of2.ckpt"))) == 2:
            os._exit(1)

    train(out, at_step=at_step, steps=STEPS, sharing=FIXED, checkpoint_seconds=0.1)


@pytest.mark.parametrize("sharing", [FIXED, {}])
def test_the_job_goes_on_with_fewer_workers_and_takes_back_an_old_and_a_new_host(sharing, unbroken, tmp_path, capfd):
    a, b, c, new = (tmp_path / name for name in "abcd")
    with pytest.raises(WorkerDied):
        run([a, b, c], (2, 30, signal.SIGKILL), sharing=sharing, checkpoint_every=10)
    assert run([a, b], (0, 40, signal.SIGTERM), sharing=sharing) == [("SystemExit", None)] * 2
    reached = int(names(a)[-1][:9]) // 3
    assert reached > int(names(c)[-1][:9]) // 3
    weights, results = zip(*run([new, c, a, b], sharing=sharing, seed=50), strict=True)
    assert f"Resuming from step {results[0].resumed_from}, with the state from rank 2" in capfd.readouterr().err
    for own, result in zip(weights, results, strict=True):
        assert same(own, weights[0])
        assert result.resumed_from == pytest.approx(reached, abs=0 if sharing else 10)
        assert 3 * STEPS <= result.job_steps < 3 * STEPS + (4 if sharing else 60)
        assert result.samples == pytest.approx(8 * result.job_steps, abs=8 * 20)
        assert result.evaluation["loss"] < 2 * unbroken[1].evaluation["loss"]


def test_a_finished_run_gives_its_weights_to_a_host_that_lost_its_disk(tmp_path):
    disks = [tmp_path / "a", tmp_path / "b"]
    expected, _ = run(disks, sharing={})[0]
    shutil.rmtree(disks[0])
    assert all(same(weights, expected) for weights, _ in run(disks, sharing={}, seed=50))
    with pytest.raises(CheckpointError, match="holds a different run"):
        run(disks, lr=0.5)


def evaluate_for_long_on_rank_zero():
    def evaluate(_):
        time.sleep(3 * (rank() == 0 and not evaluations))
        evaluations.append(None)

    evaluations = []
    return train(evaluate=evaluate, evaluate_every=10, sharing=FIXED | {"timeout": 2})[1].steps


def test_a_busy_worker_is_not_lost():
    assert sw.launch(evaluate_for_long_on_rank_zero, 2) == [30, 30]


def swap_large_messages():
    def message(sender, receiver):
        size = [[5, 1_500_000, 0], [0, 0, 0], [700_001, 3, 1]][sender][receiver]
        return torch.randint(256, (size,), generator=torch.Generator().manual_seed(size)).byte().numpy().tobytes()

    team = Team(timeout=2)
    assert team.patiently(lambda: time.sleep(2.5 * (rank() == 1)) or "read") == "read"
    return team.swap([message(rank(), peer) for peer in range(3)]) == [message(peer, rank()) for peer in range(3)]


def test_states_of_any_size_reach_their_ranks_however_slow_a_disk_is():
    assert sw.launch(swap_large_messages, 3) == [True] * 3


@namespaces
@pytest.mark.netns
def test_hosts_on_both_sides_of_a_cut_save_and_resume_exactly(unbroken, tmp_path):
    disks = [tmp_path / "a", tmp_path / "b"]
    options = {"checkpoint_every": 10, "sharing": FIXED | {"timeout": 3}}
    with Network(2, mbit=100) as network:
        outcomes = network.run(work, disks, (1, 26, network.cut), options)
    assert [(name, list(ranks)) for name, ranks in outcomes] == [("PeerLost", [1]), ("PeerLost", [0])]
    assert all("rescued" in names(disk)[-1] for disk in disks)
    with Network(2, mbit=100) as network:
        assert all(same(weights, unbroken[0]) for weights, _ in network.run(work, disks[::-1]))


@namespaces
@pytest.mark.netns
def test_elastic_torchrun_goes_on_without_a_host_and_takes_in_a_new_rank_zero(tmp_path):
    outcome = faults.run(tmp_path / "job", "auto", [("replace a host", 0)], steps=100, pause=0.08, timeout=5)
    assert len(outcome.recoveries) == 1 and outcome.checked and not outcome.unreadable
    assert outcome.samples == pytest.approx(3 * 100 * 8, rel=0.1)
    assert outcome.loss < 3
    assert "with the state from rank" in (tmp_path / "job/host0.log").read_text()
