"""JointLoader beside torchdata.nodes: items a second on trivial sources, and overlap on slow ones.

python -m benchmarks.loader
"""

import statistics
import time
from itertools import cycle

from torchdata import nodes

from sparsewire.data import JointLoader

BUFFER = 4


def ours(sources):
    return JointLoader(sources, "RELOCATE", buffer_size=BUFFER)


class RoundRobin(nodes.BaseNode):
    """torchdata 0.11 has no round-robin node. This is the least that one can do."""

    def __init__(self, children):
        super().__init__()
        self.children = children

    def reset(self, initial_state=None):
        super().reset(initial_state)
        for child in self.children:
            child.reset()
        self.turns = cycle(self.children)

    def next(self):
        return next(next(self.turns))

    def get_state(self):
        return {}


def torchdata(sources):
    return nodes.Loader(RoundRobin([nodes.Prefetcher(nodes.IterableWrapper(source), BUFFER) for source in sources]))


class Slow:
    def __init__(self, length, delay):
        self.length, self.delay = length, delay

    def __iter__(self):
        for item in range(self.length):
            time.sleep(self.delay)
            yield item


def seconds(loader, expected, work=0.0):
    start, items = time.perf_counter(), 0
    for _ in loader:
        items += 1
        if work:
            time.sleep(work)
    assert items == expected, items
    return time.perf_counter() - start


def main():
    print("Trivial sources, items a second (median of 5)")
    for count in (1, 2, 4, 8):
        length = 8000 // count
        rates = [
            8000 / statistics.median(seconds(build([range(length) for _ in range(count)]), 8000) for _ in range(5))
            for build in (ours, torchdata)
        ]
        print(f"  {count} sources: ours {rates[0]:9,.0f}  torchdata {rates[1]:9,.0f}  {rates[0] / rates[1]:.1f}x")
    print("4 slow sources of 50 items, time over that of perfect overlap")
    for delay, work in ((0.02, 0.0), (0.02, 0.005)):
        perfect = max(50 * delay + 4 * work, delay + 200 * work)
        ratios = [
            seconds(build([Slow(50, delay) for _ in range(4)]), 200, work) / perfect for build in (ours, torchdata)
        ]
        print(f"  {delay * 1e3:.0f} ms a read, {work * 1e3:.0f} a use: ours {ratios[0]:.3f}  torchdata {ratios[1]:.3f}")


if __name__ == "__main__":
    main()
