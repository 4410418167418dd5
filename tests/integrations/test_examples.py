import contextlib
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.network import Network, available

HERE = Path(__file__).parent
EXAMPLES = HERE.parents[1] / "examples"
OUTPUT = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}


def successes(output):
    """How many runs reported, each having learnt its task with a small part of DDP's traffic."""
    reports = re.findall(r"(accuracy|loss) ([\d.]+), sent ([\d,]+) bytes where DDP sends ([\d,]+)", output)
    for kind, score, sent, dense in reports:
        assert float(score) > 0.85 if kind == "accuracy" else float(score) < 3, output
        assert int(sent.replace(",", "")) < int(dense.replace(",", "")) / 15, output
    return len(reports)


@pytest.mark.parametrize("name", ["plain_loop", "hf_trainer", "accelerate_loop", "lightning_module"])
def test_example(name, tmp_path):
    command = [sys.executable, EXAMPLES / f"{name}.py", "--workers", "2"]
    result = subprocess.run(command, cwd=tmp_path, timeout=280, **OUTPUT)
    assert result.returncode == 0 and successes(result.stdout) == 1, result.stdout


@pytest.fixture
def host_of_its_own():
    """Where one can be made. Whatever Ray leaves running ends with it."""
    with contextlib.ExitStack() as stack:
        if available():
            stack.enter_context(stack.enter_context(Network(1)).inside(0))
        yield


def test_ray_example_asks_no_metadata_server(tmp_path, host_of_its_own):
    """Ray's requests to the cloud providers would go to this proxy, which answers nothing."""
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
        environment |= {"http_proxy": f"http://127.0.0.1:{proxy.getsockname()[1]}", "no_proxy": "127.0.0.1,localhost"}
        command = [sys.executable, EXAMPLES / "ray_train.py", "--workers", "2"]
        result = subprocess.run(command, cwd=tmp_path, env=environment, timeout=280, **OUTPUT)
        assert result.returncode == 0 and successes(result.stdout) >= 1, result.stdout
        proxy.setblocking(False)
        with pytest.raises(BlockingIOError):
            proxy.accept()


@pytest.mark.netns
@pytest.mark.skipif(not available(), reason="needs root and iproute2")
def test_examples_and_adapters_under_torchrun_on_two_hosts(tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "GLOO_SOCKET_IFNAME"}
    environment["OMP_NUM_THREADS"] = "1"
    with Network(2) as network, open(tmp_path / "log", "a") as log:
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", f"--master-addr={network.address(0)}"]
        options = {"cwd": tmp_path, "env": environment, "stdout": log, "stderr": log}
        nodes = [
            network.popen(host, [*torchrun, f"--node-rank={host}", HERE / "on_two_hosts.py"], **options)
            for host in range(2)
        ]
        codes = [node.wait(280) for node in nodes]
    output = (tmp_path / "log").read_text()
    assert codes == [0, 0] and successes(output) == 16, output  # Of nine runs, seven print on both hosts.
