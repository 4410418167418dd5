"""The checks. Every host makes the same ones, from facts that all of them have gathered."""

import os
import socket
from collections.abc import Callable
from contextlib import ExitStack
from importlib.metadata import version
from typing import NamedTuple

import sparsewire
from sparsewire._interfaces import interfaces, is_local, is_loopback, pick_interface, resolve
from sparsewire.doctor import probe
from sparsewire.doctor.findings import Fault, Finding
from sparsewire.doctor.forecast import Link
from sparsewire.doctor.meeting import Meeting, Plan

Say = Callable[[Finding], None]


class Host(NamedTuple):
    name: str
    name_address: str | None
    """What its own name resolves to there, which is where gloo listens unless it is told otherwise."""
    sparsewire: str
    torch: str
    source: str = ""
    """The address from which it reaches node 0."""


class Listener(NamedTuple):
    """Where a host's workers would listen."""

    interface: str
    fitting: str
    """The interface that `share()` picks. It differs if the user has set GLOO_SOCKET_IFNAME."""
    address: str | None


def this_host() -> Host:
    try:
        address = resolve(socket.gethostname())
    except (OSError, UnicodeError):
        address = None
    return Host(socket.gethostname(), address, sparsewire.__version__, version("torch"))


def examine_alone(say: Say) -> None:
    host = this_host()
    say(Finding("ok", f"{host.name} has sparsewire {host.sparsewire} and torch {host.torch}."))
    for name, addresses in interfaces().items():
        if addresses and not is_loopback(addresses[0]):
            say(Finding("ok", f"Interface {name} has the address {addresses[0]}."))
    remedy = "On each host, with its own R: sparsewire doctor --nnodes 2 --node-rank R --master-addr NODE_0_ADDRESS"
    say(Finding("note", "No other host was examined.", remedy))


def examine(plan: Plan, say: Say) -> Link | None:
    """Report through `say`, and return the slowest rate and longest round trip if every host reaches every other."""
    try:
        with ExitStack() as cleanup:
            meeting = Meeting(plan, cleanup)
            say(Finding("ok", f"{plan.nnodes} hosts met at {plan.master_addr}:{plan.master_port}."))
            hosts = [Host(*facts) for facts in meeting.gather(this_host()._replace(source=meeting.source))]
            _check_versions(hosts, say)
            listener = _listener(plan, hosts)
            listeners = [Listener(*facts) for facts in meeting.gather(listener)]
            if not _check_interfaces(hosts, listeners, say) or listener.address is None:
                return None
            served = cleanup.enter_context(probe.serve(listener.address))
            endpoints = [probe.Endpoint(*facts) for facts in meeting.gather(served)]
            trips = meeting.gather([_attempt(probe.round_trip, endpoint) for endpoint in endpoints])
            return _measure(meeting, endpoints, trips, say) if _check_ports(listeners, trips, say) else None
    except Fault as fault:
        say(fault.finding)
    except (OSError, ValueError, TypeError, LookupError) as error:
        remedy = "Look at the other hosts' output, check that they have the same sparsewire, and run it again."
        say(Finding("fault", f"The exchange with the other hosts broke off ({error}).", remedy))
    return None


def _check_versions(hosts: list[Host], say: Say) -> None:
    """Builds and patch releases of torch may differ."""
    releases = {(host.sparsewire, *str(host.torch).split(".")[:2]) for host in hosts}
    if len(releases) == 1:
        say(Finding("ok", f"They all have sparsewire {hosts[0].sparsewire} and torch {'.'.join(min(releases)[1:])}."))
        return
    each = (f"node {rank} has sparsewire {host.sparsewire} and torch {host.torch}" for rank, host in enumerate(hosts))
    say(Finding("fault", f"Different versions: {'; '.join(each)}.", "Install the same versions on every host."))


def _listener(plan: Plan, hosts: list[Host]) -> Listener:
    fitting = pick_interface(plan.master_addr, (host.source for host in hosts))
    interface = os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0] or fitting
    return Listener(interface, fitting, next(iter(interfaces().get(interface, [])), None))


def _check_interfaces(hosts: list[Host], listeners: list[Listener], say: Say) -> bool:
    one_machine = all(is_local(host.source) for host in hosts) and len({host.name for host in hosts}) == 1
    usable = True
    for rank, (host, listener) in enumerate(zip(hosts, listeners, strict=True)):
        if listener.address is None or (is_loopback(listener.address) and not one_machine):
            say(_wrong_interface(rank, listener, "is loopback" if listener.address else "has no address there"))
            usable = False
            continue
        say(Finding("ok", f"Node {rank} ({host.name}) uses {listener.interface}, {listener.address}."))
        if listener.interface == listener.fitting and not one_machine and host.name_address != listener.address:
            address = host.name_address
            result = (
                "does not resolve" if address is None else f"resolves to {'loopback ' * is_loopback(address)}{address}"
            )
            remedy = (
                "share() copes when it starts the process group. If your script or framework starts it, "
                f"set GLOO_SOCKET_IFNAME={listener.fitting} there."
            )
            say(Finding("note", f"Node {rank}'s own host name {result}.", remedy))
    return usable


def _wrong_interface(rank: int, listener: Listener, reason: str) -> Finding:
    text = f"Wrong interface on node {rank}: {listener.interface} {reason}."
    if listener.interface == listener.fitting:
        return Finding("fault", text, "Connect the hosts directly or through a VPN: a forwarded port is not enough.")
    return Finding("fault", text, f"Unset GLOO_SOCKET_IFNAME there, or set it to {listener.fitting}.")


def _attempt(measure: Callable[..., float], *args: object) -> float | str:
    try:
        return measure(*args)
    except OSError as error:
        return error.strerror or str(error)


def _check_ports(listeners: list[Listener], trips: list[list[float | str]], say: Say) -> bool:
    """`trips[i][j]` is the round trip from node i to node j, or what went wrong."""
    reachable = True
    for rank, listener in enumerate(listeners):
        if not (failures := {caller: row[rank] for caller, row in enumerate(trips) if isinstance(row[rank], str)}):
            continue
        reachable = False
        reason = f"cannot be reached from node {', '.join(map(str, failures))} ({next(iter(failures.values()))})"
        if listener.interface != listener.fitting:
            say(_wrong_interface(rank, listener, f"({listener.address}) {reason}"))
        else:
            text = f"Blocked ports on node {rank}: {listener.address} {reason}. Workers listen on random ports."
            remedy = "Allow all TCP ports between the hosts in its firewall. If it is behind NAT, join them in a VPN."
            say(Finding("fault", text, remedy))
    return reachable


def _measure(meeting: Meeting, endpoints: list[probe.Endpoint], trips: list[list[float]], say: Say) -> Link:
    """Each host sends to the next, one at a time, which tries every link in both directions."""
    rates = []
    for sender, endpoint in enumerate(endpoints):
        receiver = (sender + 1) % len(endpoints)
        rtt = trips[receiver][sender]
        ours = _attempt(probe.download_rate, endpoint, rtt) if meeting.plan.node_rank == receiver else None
        if isinstance(rate := meeting.gather(ours)[receiver], str):
            text = f"Small packets get from node {sender} to node {receiver}, but a stream does not ({rate})."
            raise Fault(text, "The path probably drops large packets: lower the MTU of both interfaces, to 1280 say.")
        say(
            Finding(
                "ok", f"Node {sender} to node {receiver}: {rate / 125e3:,.1f} Mbit/s, round trip {rtt * 1e3:.2f} ms."
            )
        )
        rates.append(rate)
    return Link(rate=min(rates), rtt=max(map(max, trips)))
