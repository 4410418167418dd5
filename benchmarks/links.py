"""Step time and traffic on rate-limited links, for a transformer of 3.3M parameters. Needs root.

    python -m benchmarks.links steps                  every method on every link, with two workers
    python -m benchmarks.links steps --workers 2 4 8 16 --links 100 --methods ddp sparsewire:density=0.01 sparsewire
    python -m benchmarks.links slow                   what a worker at half speed costs the job
    python -m benchmarks.links change                 a link whose rate changes mid-run

Bytes are counted on each host's interface. `benchmarks.measure` says how workers share the cores.
"""

import argparse
import threading
import time
from dataclasses import replace
from functools import partial

import numpy as np
import torch.distributed as dist

from benchmarks.measure import MIDWAY, WARM_UP, Link, Method, pace, print_row
from benchmarks.network import Network, own_counters
from benchmarks.workloads import WORKLOADS
from sparsewire.recipes.transformer import ByteTransformer

WORKLOAD = replace(WORKLOADS["transformer"], build=partial(ByteTransformer, width=256, layers=4), lr=1e-3)
METHODS = "ddp ddp:period=8 fp16 powersgd local-sgd:period=25 diloco:period=25 sparsewire:density=0.01 sparsewire"
ALONE = Method("none")


def steps(worker_counts: list[int], links: list[Link], methods: list[Method], seconds: float, after: int) -> None:
    """A machine's speed drifts, so steps with no exchange are timed on both sides of every row."""
    columns = ("ms a step", "With no exchange", "Ratio", "Samples a second / one worker", "kB sent a step")
    print_row("Workers", "Link", "Method", *columns, "Share of the link", "DDP's bytes / these", header=True)
    for workers in worker_counts:
        before = baselines(workers, seconds / 2)
        for link in links:
            dense = None
            for method in methods:
                step, sent, received = pace(WORKLOAD, method, workers, link, seconds, warm_up=after)
                following = baselines(workers, seconds / 2)
                (one, alone), before = (before + following) / 2, following
                dense = sent if method == Method("ddp") else dense
                print_row(
                    *(workers, link, method, f"{step * 1e3:.1f}", f"{alone * 1e3:.1f}", f"{step / alone:.2f}"),
                    *(f"{workers * one / step:.2f}", f"{sent / 1e3:,.1f}"),
                    *(f"{received / step / (link.mbit * 125e3):.0%}", f"{dense / sent:.1f}" if dense else ""),
                )


def baselines(workers: int, seconds: float) -> np.ndarray:
    """The seconds of a step with no exchange, for one worker and for that many."""
    return np.array([pace(WORKLOAD, ALONE, count, Link(), seconds).seconds for count in (1, workers)])


def slow(workers: int, link: Link, method: Method, seconds: float) -> None:
    """The last worker sleeps for a step's time in each step. Without exchange, the job loses only that one's work."""
    pause = pace(WORKLOAD, ALONE, workers, Link(), seconds / 2).seconds
    print_row("Method", "Job's steps a second", "With one worker at half speed", "Lost", header=True)
    for contender in (ALONE, method):
        rates = []
        for sleep in (0.0, pause):
            traces = trace(contender, workers, link, [link.mbit], seconds, sleep)
            rates.append(sum(1 / settled(rows, 0, seconds)[0] for rows in traces))
        print_row(contender, f"{rates[0]:.2f}", f"{rates[1]:.2f}", f"{1 - rates[1] / rates[0]:.1%}")


def change(workers: int, rates: list[float], method: Method, seconds: float) -> None:
    """Each rate lasts `seconds`. The figures are rank 0's."""
    alone = pace(WORKLOAD, ALONE, workers, Link(), seconds / 2).seconds
    rows = trace(method, workers, Link(rates[0]), rates, seconds, 0.0)[0]
    print(f"No exchange: {alone * 1e3:.1f} ms a step.\n")
    print_row("Link", "ms a step, whole phase", "ms a step, settled", "kB sent a step, settled", header=True)
    for phase, mbit in enumerate(rates):
        start, end = phase * seconds, (phase + 1) * seconds
        count = np.ptp(np.interp([start, end], rows[:, 0], np.arange(len(rows))))
        step, sent = settled(rows, start, end)
        print_row(Link(mbit), f"{seconds / count * 1e3:.1f}", f"{step * 1e3:.1f}", f"{sent / 1e3:,.1f}")


def settled(rows: np.ndarray, start: float, end: float) -> np.ndarray:
    """Seconds and bytes a step over the last two thirds of a span."""
    first, last = np.searchsorted(rows[:, 0], [start + (end - start) / 3, end]) - (1, 0)
    return (rows[last] - rows[first]) / (last - first)


def trace(method: Method, workers: int, link: Link, rates: list[float], seconds: float, sleep: float) -> list:
    """For each worker, the time and the bytes sent after each step. Workers stop by the clock, not in lockstep."""
    with Network(workers, *link) as network:
        return network.run(_trace, network, method, rates, seconds, sleep, deadline=seconds * len(rates) + 240)


def _trace(network: Network, method: Method, rates: list[float], seconds: float, sleep: float) -> np.ndarray:
    peer = method.start(WORKLOAD)
    peer.step(MIDWAY)
    dist.barrier()
    if dist.get_rank() == 0:
        for phase, mbit in enumerate(rates[1:], 1):
            threading.Timer(phase * seconds, network.set_rate, [mbit]).start()
    start, rows = time.perf_counter(), [(0.0, own_counters().sent)]
    while rows[-1][0] < seconds * len(rates):
        time.sleep(sleep if dist.get_rank() == network.hosts - 1 else 0)
        peer.step(MIDWAY)
        rows.append((time.perf_counter() - start, own_counters().sent))
    peer.finish()
    return np.array(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    table, slowed, changing = (commands.add_parser(function.__name__) for function in (steps, slow, change))
    table.set_defaults(function=steps, seconds=4)
    table.add_argument("--workers", dest="worker_counts", type=int, nargs="+", default=[2])
    table.add_argument("--links", type=Link.parse, nargs="+", default=[Link(1000), Link(100), Link(20), Link(100, 40)])
    table.add_argument("--methods", type=Method.parse, nargs="+", default=[*map(Method.parse, METHODS.split())])
    table.add_argument("--after", type=int, default=WARM_UP, help="steps that sparsewire takes before it is timed")
    slowed.set_defaults(function=slow, seconds=9)
    slowed.add_argument("--link", type=Link.parse, default=Link(100), help=Link.parse.__doc__)
    changing.set_defaults(function=change, seconds=9)
    changing.add_argument("--rates", type=float, nargs="+", default=[100, 2, 100], help="Mbit/s in each phase")
    for command in (slowed, changing):
        command.add_argument("--workers", type=int, default=2)
        command.add_argument("--method", type=Method.parse, default=Method("sparsewire"), help="sparsewire[:KEY=VALUE]")
    for command in (table, slowed, changing):
        command.add_argument("--seconds", type=float, default=command.get_default("seconds"), help="per measurement")
    options = vars(parser.parse_args())
    options.pop("function")(**options)


if __name__ == "__main__":
    main()
