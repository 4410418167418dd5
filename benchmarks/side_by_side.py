"""Time several implementations in turns, so that a change in the machine's load reaches all of them."""

import argparse
import statistics
import time

import torch
from rich.console import Console
from rich.table import Table


def median_ms(contenders, device, seconds, prepare=lambda: None):
    """The median time of one call to each function, until the device has finished. `prepare` runs untimed."""
    synchronize = torch.get_device_module(device).synchronize

    def once(function):
        prepare()
        synchronize()
        start = time.perf_counter()
        function()
        synchronize()
        return time.perf_counter() - start

    times = {name: [] for name in contenders}
    for function in contenders.values():
        once(function)  # Compiles.
    turns = 5
    for _ in range(turns):
        for name, function in contenders.items():
            end = time.perf_counter() + seconds / turns
            times[name].append(once(function))
            while time.perf_counter() < end:
                times[name].append(once(function))
    return {name: 1e3 * statistics.median(values) for name, values in times.items()}


def main(rows, description):
    """A command that prints the dictionaries from `rows(device, seconds)` as a table."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=0.3, help="time spent on each implementation in each row")
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    results = rows(arguments.device, arguments.seconds)
    table = Table(*results[0], title=f"torch {torch.__version__}, {arguments.device}, {arguments.threads} thread(s)")
    for row in results:
        table.add_row(*(f"{value:.3g}" if isinstance(value, float) else str(value) for value in row.values()))
    Console(width=140).print(table)
