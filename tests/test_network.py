"""The test bed itself. Only bounds that a busy machine cannot break are asserted."""

import os
import socket
import subprocess
import sys
import time

import psutil
import pytest
import torch
import torch.distributed as dist

from benchmarks.network import Network, available, own_counters

pytestmark = [pytest.mark.netns, pytest.mark.skipif(not available(), reason="needs root and iproute2")]


def timed_broadcast(size):
    dist.barrier()
    before, start = own_counters(), time.monotonic()
    dist.broadcast(torch.zeros(size, dtype=torch.uint8), 0)
    dist.all_reduce(torch.zeros(1))
    return time.monotonic() - start, own_counters().sent - before.sent


def slow_down_midway(network):
    timed_broadcast(1)
    if dist.get_rank() == 0:
        network.set_rate(8)
    return timed_broadcast(300_000)


def fail_on_one_rank():
    if dist.get_rank() == 1:
        raise KeyError("staged")
    time.sleep(100)


def test_rate_change_bytes_failure_and_deadline():
    with Network(2, mbit=1000) as network:
        (seconds, sent), (_, acknowledged) = network.run(slow_down_midway, network)
        assert seconds > 0.29
        assert 300_000 < sent <= network.counters(0).sent
        assert acknowledged < 30_000
        with pytest.raises(RuntimeError, match=r"(?s)worker 1 failed.*staged"):
            network.run(fail_on_one_rank)
        with pytest.raises(TimeoutError):
            network.run(time.sleep, 100, deadline=0.5)


def test_delay_cut_and_restore():
    with Network(2, mbit=100, rtt_ms=40) as network:
        with network.inside(0):
            server = socket.create_server((network.address(0), 0))
        with network.inside(1):
            client = socket.create_connection(server.getsockname(), timeout=60)
        with server, client, server.accept()[0] as peer:
            start = time.monotonic()
            client.send(b"a")
            peer.send(peer.recv(1))
            assert client.recv(1) == b"a"
            assert time.monotonic() - start >= 0.04
            network.cut(1)
            peer.send(b"b")
            client.settimeout(0.3)
            with pytest.raises(TimeoutError):
                client.recv(1)
            network.restore(1)
            client.settimeout(60)
            assert client.recv(1) == b"b"


def test_closing_ends_detached_processes_and_restores_the_thread():
    home = os.readlink("/proc/thread-self/ns/net")
    detach = "import subprocess; print(subprocess.Popen(['sleep', '100'], start_new_session=True).pid)"
    with Network(1) as network:
        parent = network.popen(0, [sys.executable, "-c", detach], stdout=subprocess.PIPE)
        orphan = psutil.Process(int(parent.stdout.readline()))
    assert not psutil.wait_procs([orphan], timeout=5)[1] or orphan.status() == psutil.STATUS_ZOMBIE
    assert os.readlink("/proc/thread-self/ns/net") == home
