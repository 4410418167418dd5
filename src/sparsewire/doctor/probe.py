"""Round trips and rates between hosts, over connections like gloo's: to a random port on one interface."""

import contextlib
import os
import secrets
import socket
import socketserver
import statistics
import threading
import time
from collections.abc import Iterator
from typing import NamedTuple

from sparsewire._interfaces import family_of
from sparsewire.doctor.meeting import CONNECT_SECONDS

_PING, _STREAM = b"p", b"s"
_STREAM_SECONDS = 2.0
_BLOCK = 2**18


class Endpoint(NamedTuple):
    address: str
    port: int
    token: str
    """Known only to those who joined the meeting. Nobody else is served."""


@contextlib.contextmanager
def serve(address: str) -> Iterator[Endpoint]:
    token = secrets.token_hex(16)

    class Handler(socketserver.StreamRequestHandler):
        timeout = 30
        disable_nagle_algorithm = True

        def handle(self) -> None:
            with contextlib.suppress(OSError):
                if self.rfile.read(len(token)) != token.encode():
                    return
                while (request := self.rfile.read(1)) == _PING:
                    self.wfile.write(_PING)
                noise, end = os.urandom(_BLOCK), time.monotonic() + self.timeout  # A VPN cannot compress noise.
                while request == _STREAM and time.monotonic() < end:
                    self.wfile.write(noise)

    class Server(socketserver.ThreadingTCPServer):
        address_family = family_of(address)
        daemon_threads = True
        request_queue_size = 128

    with Server((address, 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield Endpoint(address, server.server_address[1], token)
        finally:
            server.shutdown()


def round_trip(endpoint: Endpoint) -> float:
    """The median, in seconds."""
    with _connect(endpoint) as connection:
        times = []
        for _ in range(7):
            start = time.perf_counter()
            connection.sendall(_PING)
            if connection.recv(1) != _PING:
                raise ConnectionError("another program answered")
            times.append(time.perf_counter() - start)
    return statistics.median(times)


def download_rate(endpoint: Endpoint, rtt: float) -> float:
    """Bytes a second over one TCP connection, once it has had time to speed up."""
    buffer = bytearray(_BLOCK)

    def receive_for(seconds: float) -> float:
        start, count = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - start) < seconds:
            if not (size := connection.recv_into(buffer)):
                raise ConnectionError("the connection was closed")
            count += size
        return count / elapsed

    with _connect(endpoint) as connection:
        connection.sendall(_STREAM)
        receive_for(min(0.3 + 15 * rtt, 10))
        return receive_for(_STREAM_SECONDS)


def _connect(endpoint: Endpoint) -> socket.socket:
    connection = socket.create_connection(endpoint[:2], CONNECT_SECONDS)
    connection.settimeout(10)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.sendall(endpoint.token.encode())
    return connection
