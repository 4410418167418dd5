"""This host's network interfaces and routes. Nothing here sends a packet to the address that it is asked about."""

import ipaddress
import socket
from collections.abc import Iterable

import psutil


def resolve(host: str) -> str:
    """The address of `host`: IPv4 if it has one, as gloo prefers."""
    found = socket.getaddrinfo(host.strip("[]"), None, type=socket.SOCK_STREAM)
    return str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])


def family_of(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def source_address(host: str) -> str:
    """The address from which this host reaches `host`. Raises OSError if it has no route there."""
    address = resolve(host)
    with socket.socket(family_of(address), socket.SOCK_DGRAM) as probe:
        probe.connect((address, 9))  # Connecting a datagram socket only consults the routing table.
        return probe.getsockname()[0]


def interfaces() -> dict[str, list[str]]:
    """Each interface's addresses, IPv4 first. Gloo listens on the first."""
    return {
        name: [
            entry.address.partition("%")[0] for entry in entries if entry.family in (socket.AF_INET, socket.AF_INET6)
        ]
        for name, entries in psutil.net_if_addrs().items()
    }


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def is_local(host: str) -> bool:
    """Whether `host` is this machine."""
    address = resolve(host)
    return is_loopback(address) or any(address in addresses for addresses in interfaces().values())


def pick_interface(rendezvous: str, peers: Iterable[str]) -> str:
    """The interface that reaches the rendezvous host.

    That host's name often resolves to loopback there, so it goes by the addresses that its peers come from.
    """
    target = next((peer for peer in peers if not is_local(peer)), "127.0.0.1") if is_local(rendezvous) else rendezvous
    source = source_address(target)
    for name, addresses in interfaces().items():
        if source in addresses:
            return name
    raise OSError(f"no interface has the address {source}: set GLOO_SOCKET_IFNAME")
