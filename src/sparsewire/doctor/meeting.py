"""The hosts meet at the port that torchrun would use, and swap lines of JSON through node 0."""

import errno
import json
import socket
import time
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from sparsewire._interfaces import is_local, is_loopback, resolve, source_address
from sparsewire.doctor.findings import Fault

GREETING = "sparsewire doctor 1"
CONNECT_SECONDS = 4.0
_LONGEST_LINE = 2**22


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The job to examine, in torchrun's terms."""

    master_addr: str
    master_port: int
    nnodes: int
    node_rank: int
    wait: float
    """Seconds to wait for the other hosts."""


class _Line:
    def __init__(self, connection: socket.socket, cleanup: ExitStack) -> None:
        self.connection = cleanup.enter_context(connection)
        self._reader = cleanup.enter_context(connection.makefile("rb"))

    def send(self, value: Any) -> None:
        self.connection.sendall(json.dumps(value).encode() + b"\n")

    def receive(self, timeout: float) -> Any:
        self.connection.settimeout(timeout)
        if not (line := self._reader.readline(_LONGEST_LINE)):
            raise ConnectionError("the connection was closed")
        return json.loads(line)


class Meeting:
    """All hosts, connected. Raises `Fault` with the reason if they cannot be. `cleanup` gets the sockets."""

    def __init__(self, plan: Plan, cleanup: ExitStack) -> None:
        self.plan, self._cleanup = plan, cleanup
        self._deadline = time.monotonic() + plan.wait
        try:
            self._master = resolve(plan.master_addr)
            self.source = source_address(self._master)
        except (socket.gaierror, UnicodeError) as error:
            raise Fault(
                f"The name {plan.master_addr} does not resolve on this host ({error}).",
                "Give node 0's IP address as --master-addr, or add the name to /etc/hosts.",
            ) from error
        except OSError as error:
            raise Fault(
                f"This host has no route to {plan.master_addr} ({error.strerror}).",
                "Check the address, and that this host's network or VPN is up.",
            ) from error
        self._lines = self._host() if plan.node_rank == 0 else [self._join()]

    def gather(self, value: Any) -> list[Any]:
        """Every node's value, by rank."""
        timeout = 60 + CONNECT_SECONDS * self.plan.nnodes
        if self.plan.node_rank > 0:
            self._lines[0].send(value)
            return self._lines[0].receive(timeout)
        values = [value, *(line.receive(timeout) for line in self._lines)]
        for line in self._lines:
            line.send(values)
        return values

    def _host(self) -> list[_Line]:
        joined: dict[int, _Line] = {}
        lines: list[_Line] = []
        try:
            with self._listen() as server:
                while len(joined) < self.plan.nnodes - 1:
                    if (rank := self._admit(server, lines, joined)) is not None:
                        joined[rank] = lines[-1]
        except Fault as fault:
            for line in lines:
                line.send({"text": fault.finding.text, "remedy": fault.finding.remedy})
            raise
        for line in lines:
            line.send(None)
        return [joined[rank] for rank in sorted(joined)]

    def _listen(self) -> socket.socket:
        """On every interface, as torchrun's store does."""
        both = socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if both else socket.AF_INET
        try:
            return socket.create_server(("", self.plan.master_port), family=family, dualstack_ipv6=both)
        except OSError as error:
            raise Fault(
                f"Node 0 cannot listen on port {self.plan.master_port}: {errno.errorcode.get(error.errno or 0)}.",
                "The port is in use or reserved. Stop the job that holds it, or choose another --master-port.",
            ) from error

    def _admit(self, server: socket.socket, lines: list[_Line], joined: dict[int, _Line]) -> int | None:
        """Add the next caller to `lines` and return its rank, or None if it is no doctor."""
        if (left := self._deadline - time.monotonic()) <= 0:
            raise self._absent([rank for rank in range(1, self.plan.nnodes) if rank not in joined])
        server.settimeout(left)
        try:
            line = _Line(server.accept()[0], self._cleanup)
            line.send(GREETING)
            rank, nnodes = map(int, line.receive(CONNECT_SECONDS))
        except (OSError, ValueError, TypeError):
            return None
        lines.append(line)
        if nnodes != self.plan.nnodes or not 0 < rank < nnodes:
            text = f"Node {rank} expects {nnodes} nodes, and node 0 expects {self.plan.nnodes}."
            raise Fault(text, "Give every host the same --nnodes.")
        if rank in joined:
            raise Fault(f"Two hosts claim to be node {rank}.", "Give each host its own --node-rank.")
        return rank

    def _absent(self, ranks: list[int]) -> Fault:
        plan = self.plan
        text = f"Node {', '.join(map(str, ranks))} did not reach port {plan.master_port} within {plan.wait:g} s."
        if not is_local(self._master):
            return Fault(f"{text} {plan.master_addr} is not an address of node 0.", "Give node 0's as --master-addr.")
        return Fault(text, "Run the doctor there at the same time: its own output says what stops it.")

    def _join(self) -> _Line:
        plan = self.plan
        while True:
            try:
                connection = socket.create_connection(
                    (self._master, plan.master_port), min(CONNECT_SECONDS, max(plan.wait, 1))
                )
                break
            except OSError as error:
                if time.monotonic() >= self._deadline:
                    raise self._unreachable(error) from error
                time.sleep(0.2)
        line = _Line(connection, self._cleanup)
        try:
            greeting = line.receive(CONNECT_SECONDS * 3)
        except (OSError, ValueError):
            greeting = None
        if greeting != GREETING:
            raise Fault(
                f"Something other than this version of the doctor answers at {plan.master_addr}:{plan.master_port}.",
                "Stop the job that holds the port, or choose another --master-port.",
            )
        line.send([plan.node_rank, plan.nnodes])
        if refusal := line.receive(plan.wait + 60):
            raise Fault(str(refusal["text"]), str(refusal["remedy"]))
        return line

    def _unreachable(self, error: OSError) -> Fault:
        name, port = self.plan.master_addr, self.plan.master_port
        if is_local(self._master):
            what = "loopback" if is_loopback(self._master) else "this host's own address"
            return Fault(
                f"{name} resolves to {what} ({self._master}) here, so this host is calling itself and not node 0.",
                "Give node 0's IP address as --master-addr, or correct the name in /etc/hosts.",
            )
        allow = f"allow TCP port {port} from {self.source} in node 0's firewall"
        if isinstance(error, ConnectionRefusedError):
            text = f"{name} refuses connections to port {port}: nothing listens there, or a firewall rejects them."
            return Fault(text, f"Run the doctor there with --node-rank 0. If it is running, {allow}.")
        text = f"{name} does not answer on port {port} ({error}): the port is blocked, or the host is down."
        return Fault(text, f"Check the address, and {allow}.")
