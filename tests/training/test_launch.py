import multiprocessing
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist

from sparsewire.training import launch as launching
from sparsewire.training.launch import WorkerDied, launch


def describe(weights, size):
    weights += dist.get_rank()
    total = torch.ones(1)
    dist.all_reduce(total)
    listening = {c.laddr.ip for c in psutil.Process().net_connections() if c.status == psutil.CONN_LISTEN}
    return {
        "weights": weights,
        "large": torch.full((size,), dist.get_rank()),
        "total": total.item(),
        "listening": listening,
        "threads": torch.get_num_threads(),
        "random": torch.rand(()).item(),
    }


def test_results_come_back_by_rank_from_separate_loopback_workers():
    weights = torch.zeros(3)
    results = launch(describe, 3, weights, 3_000_000)
    assert not weights.any() and not weights.is_shared()
    assert len({result["random"] for result in results}) == 3
    for rank, result in enumerate(results):
        assert result["weights"].tolist() == [rank] * 3
        assert torch.equal(result["large"], torch.full((3_000_000,), rank))
        assert result["total"] == 3
        assert result["listening"] <= {"127.0.0.1", "::1"}
        assert result["threads"] == max(1, torch.get_num_threads() // 3)


def look_around(queue):
    print("hello from", os.environ["RANK"])
    queue.put(sum(torch.utils.data.DataLoader(range(4), num_workers=1, collate_fn=lambda items: items[0])))
    return os.environ.get("COLOUR"), os.getcwd()


def test_workers_see_the_parent_as_it_is_now(monkeypatch, tmp_path, capfd):
    queue = multiprocessing.get_context("spawn").SimpleQueue()
    assert launch(look_around, 1, queue) == [(None, os.getcwd())]
    monkeypatch.setenv("COLOUR", "green")
    monkeypatch.chdir(tmp_path)
    assert launch(look_around, 1, queue) == [("green", str(tmp_path))]
    assert capfd.readouterr().out == "hello from 0\n" * 2
    assert [queue.get(), queue.get()] == [6, 6]


class Awkward(Exception):
    def __init__(self, left, right):
        super().__init__(f"{left} against {right}")
        self.left = left


def fail(how):
    if dist.get_rank() == 1:
        if how == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        raise Awkward(1, 2) if how == "raises" else Awkward(lambda: None, 2)
    if dist.get_rank() == 2:
        return "fine"
    dist.recv(torch.zeros(1), 1)


def test_the_cause_is_raised_with_its_traceback():
    with pytest.raises(Awkward, match=r"^1 against 2$") as caught:
        launch(fail, 2, "raises")
    assert caught.value.left == 1
    assert "in worker 1" in str(caught.value.__cause__) and "in fail" in str(caught.value.__cause__)
    with pytest.raises(RuntimeError, match=r"Awkward: .* against 2"):
        launch(fail, 2, "does not pickle")


def test_a_killed_worker_is_named():
    with pytest.raises(WorkerDied, match="worker 1 was killed by SIGKILL") as caught:
        launch(fail, 3, "killed")
    assert caught.value.results == {2: "fine"}


def fail_beside_a_frozen_peer():
    if dist.get_rank() == 0:
        os.kill(os.getpid(), signal.SIGSTOP)
    raise KeyError("lost")


def test_stuck_peers_of_a_failed_worker_are_stopped(monkeypatch):
    monkeypatch.setattr(launching, "_NOTICE_SECONDS", 0.5)
    with pytest.raises(KeyError, match="lost"):
        launch(fail_beside_a_frozen_peer, 2)
    assert not multiprocessing.active_children()


def test_bad_arguments_are_explained():
    with pytest.raises(ValueError, match="at least 1"):
        launch(print, 0)
    with pytest.raises(TypeError, match="top level of a module"):
        launch(lambda: None, 1)


SCRIPT = """
import os, pathlib, signal, sys, time
import sparsewire as sw

def work():
    signal.signal(signal.SIGTERM, lambda *_: (signal.signal(signal.SIGTERM, signal.SIG_IGN), sys.exit(1)))
    try:
        os.write(1, b"%d\\n" % os.getpid())
        time.sleep(200)
    finally:
        time.sleep(0.3)
        pathlib.Path("saved" + os.environ["RANK"]).touch()

if __name__ == "__main__":
    for _ in range(4):
        try:
            sw.launch(work, 2)
        except BaseException as error:
            print(repr(error), flush=True)
"""


def test_signals_let_workers_save_and_leave_no_orphans(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, "script.py"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True, start_new_session=True) as parent:
        for send, number, raised in [
            (os.killpg, signal.SIGINT, "KeyboardInterrupt()"),  # As a terminal does.
            (os.kill, signal.SIGINT, "KeyboardInterrupt()"),
            (os.kill, signal.SIGTERM, "SystemExit(143)"),
            (os.kill, signal.SIGKILL, ""),
        ]:
            assert all(psutil.pid_exists(int(parent.stdout.readline())) for _ in range(2))
            send(parent.pid, number)
            assert parent.stdout.readline().strip() == raised  # The pipe ends only once every process has.
            for rank in range(2):
                Path(tmp_path, f"saved{rank}").unlink()
