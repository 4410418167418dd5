"""Hosts behind rate-limited links, as network namespaces on this machine. Needs root and iproute2.

    with Network(2, mbit=100, rtt_ms=40) as network:
        results = network.run(function, *args)      # one worker a host, in a default gloo group
        process = network.popen(1, ["torchrun", "--master-addr", network.address(0), ...])
        network.set_rate(20); network.cut(1); network.restore(1); network.counters(0).sent

Each host has one veth, `eth0`, to a bridge in one more namespace, and no route anywhere else. Both ends of the veth
have a token bucket with a 1 ms burst and a 50 ms queue, and TCP uses CUBIC, Linux's default. The namespaces have no
names: they last as long as this process's descriptors, so even a killed process leaves none behind.
"""

import contextlib
import ctypes
import fcntl
import functools
import multiprocessing
import multiprocessing.connection
import os
import pickle
import shutil
import signal
import struct
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple, Self

INTERFACE = "eth0"
_FRAME = 1514
_LIBC = ctypes.CDLL(None, use_errno=True)
_CLONE_NEWNET, _PR_SET_PDEATHSIG = 0x40000000, 1
_TUNSETIFF, _TUNSETOFFLOAD = 0x400454CA, 0x400454D0
_TAP_WITH_OFFLOAD_HEADER, _CHECKSUM_AND_SEGMENTATION = 0x5002, 0x7
_OWN_NAMESPACE = "/proc/thread-self/ns/net"


class Counters(NamedTuple):
    """Bytes through an interface. TCP hands over up to 1 ms of data at a time, under a single header."""

    sent: int
    received: int


@functools.cache
def available() -> bool:
    """Whether this process can make a `Network`."""
    if not all(map(shutil.which, ("ip", "tc", "bridge", "nsenter", "setpriv"))):
        return False
    try:
        with Network(1, mbit=100):
            return True
    except (OSError, subprocess.CalledProcessError):
        return False


def own_counters() -> Counters:
    """The counters of the host that the calling thread is on."""
    lines = Path("/proc/thread-self/net/dev").read_text().splitlines()
    fields = next(line.split(":")[1].split() for line in lines if line.strip().startswith(f"{INTERFACE}:"))
    return Counters(sent=int(fields[8]), received=int(fields[0]))


class Network:
    """`hosts` hosts with `mbit` Mbit/s each way (None: no limit), and `rtt_ms` of round trip between any two.

    It can be passed to the workers of `run`, which may then change rates, cut hosts and read counters themselves.
    """

    def __init__(self, hosts: int, mbit: float | None = None, rtt_ms: float = 0) -> None:
        self.hosts, self._mbit, self._rtt_ms = hosts, mbit, rtt_ms

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as self._cleanup:
            self._hub, *self._spaces = (self._new_namespace() for _ in range(self.hosts + 1))
            self._cleanup.callback(self._kill_processes)
            _configure(self._hub, "ip", "link add switch type bridge mcast_snooping 0", *_bring_up("switch"))
            for host in range(self.hosts):
                self._plug_in(host)
            if self._mbit is not None:
                self.set_rate(self._mbit)
            if self._rtt_ms:
                self._add_delay()
            self._cleanup = self._cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_cleanup"}

    def address(self, host: int) -> str:
        return f"10.77.0.{host + 1}"

    def set_rate(self, mbit: float, host: int | None = None) -> None:
        """Limit both directions of one host's link, or of all. Open connections carry on."""
        frames = max(2, round(mbit * 125 / _FRAME))
        bucket = f"root tbf rate {mbit}mbit burst {(frames + 1) * _FRAME} latency 50ms"
        for index in range(self.hosts) if host is None else [host]:
            # Packets that fit the bucket pass whole, which spares the cores work that a real card would do.
            _configure(self._spaces[index], "ip", f"link set {INTERFACE} gso_max_segs {min(frames, 64)}")
            _configure(self._spaces[index], "tc", f"qdisc replace dev {INTERFACE} {bucket}")
            _configure(self._hub, "tc", f"qdisc replace dev port{index} {bucket}")

    def cut(self, host: int) -> None:
        """Pull a host's cable. Its peers hear nothing, not even a reset."""
        _configure(self._hub, "ip", f"link set port{host} down")

    def restore(self, host: int) -> None:
        _configure(self._hub, "ip", f"link set port{host} up")

    def counters(self, host: int) -> Counters:
        with self.inside(host):
            return own_counters()

    def inside(self, host: int) -> contextlib.AbstractContextManager[None]:
        """Move the calling thread to a host. The sockets, threads and processes that it makes there stay there."""
        return _inside(self._spaces[host])

    def popen(self, host: int, command: Sequence[str | Path], **options: Any) -> subprocess.Popen:
        """Start a command on a host. It is killed, with all that it started, when the network closes.

        It also gets SIGTERM if the calling thread ends first, as when this process is killed.
        """
        prefix = ["nsenter", f"--net={self._spaces[host]}", "setpriv", "--pdeathsig", "TERM"]
        process = subprocess.Popen([*prefix, *command], **options)
        self._cleanup.enter_context(process)
        self._cleanup.callback(process.kill)
        return process

    def run(self, function: Callable[..., Any], *args: Any, deadline: float = 240) -> list[Any]:
        """Call `function(*args)` on every host, with one torch thread in a default gloo group. Results are by rank.

        Raises RuntimeError as soon as a worker fails, and TimeoutError after `deadline` seconds.
        """
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch", "torch._dynamo"])  # Making an optimizer imports the latter.
        end = time.monotonic() + deadline
        with contextlib.ExitStack() as cleanup:
            store = f"{cleanup.enter_context(tempfile.TemporaryDirectory())}/store"
            pending = {}
            for rank, space in enumerate(self._spaces):
                ours, theirs = map(cleanup.enter_context, context.Pipe(duplex=False))
                job = (space, store, rank, self.hosts, deadline, theirs, pickle.dumps((function, args)))
                worker = context.Process(target=_work, args=job)
                worker.start()
                cleanup.callback(worker.join)
                cleanup.callback(worker.kill)
                theirs.close()
                pending[ours] = rank
            results = {}
            while pending:
                ready = multiprocessing.connection.wait(pending, max(0.0, end - time.monotonic()))
                if not ready:
                    raise TimeoutError(f"workers {sorted(pending.values())} did not finish within {deadline} s")
                rank = pending.pop(ready[0])
                try:
                    failure, results[rank] = pickle.loads(ready[0].recv_bytes())
                except EOFError:
                    failure = "it died"
                if failure:
                    raise RuntimeError(f"worker {rank} failed: {failure}")
            return [results[rank] for rank in range(self.hosts)]

    def _new_namespace(self) -> str:
        with _inside(_OWN_NAMESPACE):
            _call("unshare", _CLONE_NEWNET)
            handle = self._cleanup.enter_context(open(_OWN_NAMESPACE, "rb"))  # noqa: SIM115
        return f"/proc/{os.getpid()}/fd/{handle.fileno()}"

    def _plug_in(self, host: int) -> None:
        space, port = self._spaces[host], f"port{host}"
        veth = f"link add {port} master switch type veth peer name {INTERFACE} address {_mac(host)} netns {space}"
        _configure(self._hub, "ip", veth, *_bring_up(port))
        _configure(
            space,
            "ip",
            "link set lo up",
            f"address add {self.address(host)}/24 dev {INTERFACE} noprefixroute",
            *_bring_up(INTERFACE),
            f"route add 10.77.0.0/24 dev {INTERFACE} congctl cubic",
        )

    def _add_delay(self) -> None:
        """Divert every frame that enters the bridge through a tap device, whose reader holds it for half the trip."""
        with _inside(self._hub), open("/dev/net/tun", "r+b", buffering=0) as tap:
            fcntl.ioctl(tap, _TUNSETIFF, struct.pack("16sH22x", b"wire", _TAP_WITH_OFFLOAD_HEADER))
            fcntl.ioctl(tap, _TUNSETOFFLOAD, _CHECKSUM_AND_SEGMENTATION)
            command = [sys.executable, "-IS", Path(__file__).with_name("delay.py"), str(tap.fileno())]
            relay = subprocess.Popen(
                [*command, str(self._rtt_ms / 2000)], stdin=subprocess.PIPE, pass_fds=[tap.fileno()]
            )
        self._cleanup.enter_context(relay)
        _configure(self._hub, "ip", "link set wire master switch txqueuelen 10000", *_bring_up("wire"))
        _configure(self._hub, "bridge", "link set dev wire learning off flood off")
        for host in range(self.hosts):
            _configure(self._hub, "bridge", f"fdb replace {_mac(host)} dev port{host} master static")
            divert = f"filter add dev port{host} ingress u32 match u32 0 0 action mirred egress redirect dev wire"
            _configure(self._hub, "tc", f"qdisc add dev port{host} ingress", divert)

    def _kill_processes(self) -> None:
        """Whatever is still on these hosts descends from `popen` or `run`: torchrun's workers, for example."""
        ours = {os.readlink(space) for space in self._spaces}
        for process in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if os.readlink(process / "ns/net") in ours and int(process.name) != os.getpid():
                    os.kill(int(process.name), signal.SIGKILL)


def _work(space: str, store: str, rank: int, workers: int, deadline: float, result: Any, job: bytes) -> None:
    import torch
    import torch.distributed as dist

    _call("prctl", _PR_SET_PDEATHSIG, signal.SIGKILL)
    signal.alarm(int(deadline) + 10)  # The fork server outlives a killed parent for as long as its children run.
    try:
        with _inside(space):
            os.environ["GLOO_SOCKET_IFNAME"] = INTERFACE
            os.environ["HF_HUB_OFFLINE"] = "1"  # These hosts reach no hub, so models must be in the cache already.
            torch.set_num_threads(1)
            function, args = pickle.loads(job)
            limit = timedelta(seconds=deadline)
            dist.init_process_group("gloo", f"file://{store}", timeout=limit, world_size=workers, rank=rank)
            outcome = pickle.dumps((None, function(*args)))
    except BaseException:
        outcome = pickle.dumps((traceback.format_exc(), None))
    sys.stdout.flush()
    result.send_bytes(outcome)
    time.sleep(deadline)  # Until the parent ends all workers: leaving would break connections that peers still use.


@contextlib.contextmanager
def _inside(space: str) -> Iterator[None]:
    with open(_OWN_NAMESPACE, "rb") as home, open(space, "rb") as target:
        _call("setns", target.fileno(), _CLONE_NEWNET)
        try:
            yield
        finally:
            _call("setns", home.fileno(), _CLONE_NEWNET)


def _call(name: str, *args: int) -> None:
    if getattr(_LIBC, name)(*args):
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")


def _configure(space: str, tool: str, *commands: str) -> None:
    with _inside(space):
        subprocess.run([tool, "-batch", "-"], input="\n".join(commands) + "\n", text=True, check=True, timeout=120)


def _bring_up(device: str) -> list[str]:
    return [f"link set {device} addrgenmode none", f"link set {device} up"]  # No IPv6 chatter on the counters.


def _mac(host: int) -> str:
    return f"02:00:00:00:00:{host + 1:02x}"
