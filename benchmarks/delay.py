"""A delay line for kernels without netem: `delay.py FD SECONDS` writes each frame back to its tap device, late.

It ends when its standard input closes.
"""

import contextlib
import os
import select
import sys
import time
from collections import deque


def relay(tap: int, delay: float) -> None:
    os.set_blocking(tap, False)
    held: deque[tuple[float, bytes]] = deque()
    while True:
        wait = max(0.0, held[0][0] - time.monotonic()) if held else None
        if sys.stdin in select.select([tap, sys.stdin], [], [], wait)[0]:
            return
        with contextlib.suppress(BlockingIOError):
            for _ in range(64):
                held.append((time.monotonic() + delay, os.read(tap, 70_000)))
        while held and held[0][0] <= time.monotonic():
            os.write(tap, held.popleft()[1])


if __name__ == "__main__":
    with contextlib.suppress(PermissionError):
        os.nice(-20)  # A wire does not wait for a free core.
    relay(int(sys.argv[1]), float(sys.argv[2]))
