"""The doctor's forecast beside measured steps, for the model of `benchmarks.links` on two hosts. Needs root."""

import argparse
import os
import re
import subprocess
import sys

from benchmarks.links import ALONE, WORKLOAD
from benchmarks.measure import Link, Method, pace, print_row
from benchmarks.network import Network

METHODS = {"DDP": "ddp:buckets=0", "sparsewire": "sparsewire", "sparsewire, density=0.01": "sparsewire:density=0.01"}


def ask_doctor(link: Link, step: float) -> str:
    parameters = sum(parameter.numel() for parameter in WORKLOAD.model(0).parameters())
    options = {"env": os.environ | {"OMP_NUM_THREADS": "1"}, "stdout": subprocess.PIPE, "text": True}
    with Network(2, *link) as network:
        command = [sys.executable, "-m", "sparsewire", "doctor", "--master-addr", network.address(0)]
        command += ["--parameters", str(parameters), "--step-ms", str(step * 1e3), "--node-rank"]
        doctors = [network.popen(host, [*command, str(host)], **options) for host in range(2)]
        return doctors[0].communicate(timeout=120)[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--links", type=Link.parse, nargs="+", default=[Link(1000), Link(100), Link(100, 40)])
    parser.add_argument("--seconds", type=float, default=2, help="per measurement")
    options = parser.parse_args()
    step = pace(WORKLOAD, ALONE, 2, Link(), options.seconds).seconds
    print_row("Link", "The doctor measured", "Method", "Forecast, ms", "Measured, ms", "Error", header=True)
    for link in options.links:
        report = ask_doctor(link, step)
        seen = re.findall(r"node 1: (.*)\.", report)[0]
        for name, method in METHODS.items():
            forecast = float(re.findall(rf"{name} +([\d,]+) ms", report)[0].replace(",", ""))
            measured = 1e3 * pace(WORKLOAD, Method.parse(method), 2, link, options.seconds).seconds
            print_row(link, seen, name, f"{forecast:,.0f}", f"{measured:,.0f}", f"{forecast / measured - 1:+.0%}")


if __name__ == "__main__":
    main()
