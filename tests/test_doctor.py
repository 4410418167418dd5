"""The command as users run it, on hosts with staged faults."""

import os
import re
import shutil
import socket
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from benchmarks.network import Network, available
from sparsewire.cli import build_app
from sparsewire.doctor.forecast import Forecast, Link

NODE_0 = "10.77.0.1"


@pytest.fixture
def network():
    if not available():
        pytest.skip("needs root and iproute2")
    with Network(3, mbit=20) as hosts:
        yield hosts


def start(network, host, *options, rank=None, master=NODE_0, **environment):
    command = [sys.executable, "-m", "sparsewire", "doctor", "--master-addr", master]
    inherited = {name: value for name, value in os.environ.items() if name not in ("GLOO_SOCKET_IFNAME", "COLUMNS")}
    command += ["--node-rank", str(host if rank is None else rank), *options]
    return network.popen(host, command, env=inherited | environment, stdout=subprocess.PIPE, text=True)


def said(process, status=1):
    output = process.communicate(timeout=200)[0]
    assert process.returncode == status, output
    return output


def configure(network, host, command, script=None):
    if not shutil.which(command.split()[0]):
        pytest.skip(f"needs {command.split()[0]}")
    with network.inside(host):
        subprocess.run(command.split(), input=script, text=True, check=True)


def firewall(network, host, rule):
    configure(
        network, host, "nft -f -", f"table inet t {{ chain c {{ type filter hook input priority 0; {rule}; }}; }}"
    )


@pytest.mark.netns
class TestBetweenHosts:
    def test_healthy_hosts_get_rates_and_a_forecast(self, network):
        network.set_rate(5, host=1)
        first = start(network, 0, "--parameters", "3M", "--step-ms", "100", master="localhost")
        output, other = said(start(network, 1), status=0), said(first, status=0)
        assert "Node 0 (" in output and f"uses eth0, {NODE_0}" in output
        rates = [float(rate) for rate in re.findall(r"([\d.]+) Mbit/s", output)]
        assert len(rates) == 2 and all(rate > 0 for rate in rates)
        ddp = float(re.search(r"DDP +([\d,]+) ms", other)[1].replace(",", ""))
        assert ddp == pytest.approx(100 + 3e6 * 32 / min(rates) / 1e3, rel=0.25)

    @pytest.mark.parametrize(
        ("master", "diagnosis"),
        [
            ("localhost", "localhost resolves to loopback"),
            ("10.78.0.1", "no route to 10.78.0.1"),
            ("no-such-host.invalid", "does not resolve"),
            (NODE_0, "refuses connections to port 29500"),
        ],
    )
    def test_a_wrong_address(self, network, master, diagnosis):
        assert diagnosis in said(start(network, 1, "--wait", "1", master=master))

    def test_a_blocked_rendezvous_port(self, network):
        firewall(network, 0, "tcp dport 29500 drop")
        first, second = (start(network, host, "--wait", "1") for host in range(2))
        assert "Node 1 did not reach port 29500" in said(first)
        assert re.search(r"port is blocked.*\n.*allow TCP port 29500 from 10.77.0.2", said(second))

    def test_blocked_worker_ports(self, network):
        firewall(network, 2, "tcp flags == syn iifname eth0 reject")
        for process in [start(network, host, "--nnodes", "3") for host in range(3)]:
            output = said(process)
            assert "Blocked ports on node 2: 10.77.0.3 cannot be reached from node 0, 1" in output
            assert output.count("fault") == 1

    @pytest.mark.parametrize(
        ("interface", "reason"), [("lo", "is loopback"), ("wlan9", "has no address"), ("spare", "cannot be reached")]
    )
    def test_the_wrong_interface(self, network, interface, reason):
        configure(network, 1, "ip -batch -", "link add spare type bridge\naddress add 10.78.0.2/24 dev spare\n")
        for process in [start(network, 0), start(network, 1, GLOO_SOCKET_IFNAME=interface)]:
            assert re.search(f"Wrong interface on node 1: {interface} .*{reason}.*\n.*set it to eth0", said(process))

    def test_different_versions_are_quoted_as_plain_text(self, network, tmp_path):
        (tmp_path / "torch-2.11.0.dist-info").mkdir()
        (tmp_path / "torch-2.11.0.dist-info/METADATA").write_text("Name: torch\nVersion: 2.11.0+[red]\x1b[2J\n")
        first, second = start(network, 0), start(network, 1, PYTHONPATH=str(tmp_path), GLOO_SOCKET_IFNAME="lo")
        for process in (first, second):
            assert re.search(r"Different versions.*node 1 has .* torch 2\.11\.0\+\[red\]\\x1b\[2J", said(process))

    def test_a_path_that_drops_large_packets(self, network):
        firewall(network, 1, "iifname eth0 ip length > 1000 drop")
        for process in [start(network, host) for host in range(2)]:
            assert re.search(r"from node 0 to node 1, but a stream does not.*\n.*MTU", said(process))

    def test_different_numbers_of_nodes(self, network):
        for process in [start(network, 0), start(network, 1, "--nnodes", "3")]:
            assert "Node 1 expects 3 nodes, and node 0 expects 2" in said(process)

    def test_two_hosts_with_one_rank(self, network):
        for process in [start(network, host, "--nnodes", "3", rank=min(host, 1)) for host in range(3)]:
            assert "Two hosts claim to be node 1" in said(process)

    def test_a_port_that_another_program_holds(self, network):
        with network.inside(0), socket.create_server((NODE_0, 29500)) as server:
            server.settimeout(200)
            first, second = start(network, 0), start(network, 1)
            with server.accept()[0] as connection:
                connection.sendall(b"SSH-2.0-OpenSSH\r\n")
                assert "Something other than this version of the doctor answers" in said(second)
            assert "cannot listen on port 29500" in said(first)


def test_alone_it_describes_this_host():
    result = CliRunner().invoke(build_app(), ["doctor"])
    assert result.exit_code == 0
    assert socket.gethostname() in result.output


@pytest.mark.parametrize(
    "options",
    [
        "--node-rank 0",
        "--master-addr localhost",
        "--master-addr localhost --node-rank 2",
        "--master-addr localhost --node-rank 1 --parameters 3M",
        "--master-addr localhost --node-rank 1 --parameters many --step-ms 1",
        "--master-addr localhost --node-rank 1 --parameters 3M --step-ms nan",
    ],
)
def test_bad_options_are_refused(options):
    assert CliRunner().invoke(build_app(), ["doctor", *options.split()]).exit_code == 2


def test_forecast_arithmetic():
    forecast = Forecast(link=Link(1e6, 0), hosts=4, parameters=4_000_000, step=0.09, own_work=0.01)
    assert forecast.ddp() == pytest.approx(0.09 + 24)
    assert forecast.auto() == forecast.fixed(0.001) == pytest.approx(0.1)
    assert forecast.fixed(0.01) == pytest.approx(0.15)
    assert forecast.fixed(forecast.room()) == pytest.approx(0.1)
