"""The race's tables and its picture."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from benchmarks.measure import Link, print_row
from benchmarks.race.runs import Run
from benchmarks.race.search import Cell


class Heat(NamedTuple):
    """One workload on one link. Each peer's cells are the settings that it tried, best first."""

    workload: str
    workers: int
    link: Link
    ours: Run
    peers: dict[str, list[Cell]]


def verdict(heat: Heat) -> str:
    """Whether no setting of any multi-worker peer reaches sparsewire's loss in 2T, or above 100 Mbit/s in T."""
    aim = 2 if heat.link.mbit <= 100 else 1
    times = {peer: min(cell.to_target for cell in cells) for peer, cells in heat.peers.items() if peer != "one-machine"}
    best = min(times, key=times.__getitem__, default=None)
    if best is None:
        return ""
    return "met" if times[best] > aim else f"missed: {best} needs {times[best]:.2f}T"


def print_tables(heats: list[Heat]) -> None:
    print("Each peer's time over sparsewire's, to the same loss (*: the peer's, as it fell short of sparsewire's).\n")
    print_row("Workload", "Workers", "Link", "T", "Loss", *heats[0].peers, "The aim", header=True)
    for heat in heats:
        best = [cells[0] for cells in heat.peers.values()]
        ratios = (f"{cell.bound}{cell.ratio:.2f}{'*' * (cell.run.loss > heat.ours.loss)}" for cell in best)
        ours = f"{heat.ours.seconds:.1f} s", f"{heat.ours.loss:.3f}"
        print_row(heat.workload, heat.workers, heat.link, *ours, *ratios, verdict(heat))
    print("\nThe best settings, and a run of each.\n")
    print_row("Workload", "Link", "Setting", "Settings tried", "Steps", "Time", "Loss", header=True)
    for heat in heats:
        for cells in heat.peers.values():
            steps, seconds, loss, _ = cells[0].run
            time = f"{seconds / heat.ours.seconds:.1f}T"
            print_row(heat.workload, heat.link, cells[0].method, len(cells), steps, time, f"{loss:.3f}")


def draw(heats: list[Heat], path: Path) -> None:
    """A panel for each heat, with a whole annealed run of each method at its best setting."""
    columns = min(4, len(heats))
    rows = -(-len(heats) // columns)
    figure = Figure(figsize=(max(8, 3.6 * columns), 3 * rows + 1), layout="constrained")
    for index, heat in enumerate(heats):
        axes = figure.add_subplot(rows, columns, index + 1)
        runs = {"sparsewire": heat.ours} | {peer: cells[0].run for peer, cells in heat.peers.items()}
        for number, (name, run) in enumerate(runs.items()):
            style = {"color": f"C{number - 1}", "linewidth": 1} if number else {"color": "black", "linewidth": 2.2}
            times = (np.arange(len(run.curve)) + 0.5) / len(run.curve) * run.seconds
            axes.plot(times, run.curve, label=name, **style)
            axes.plot(run.seconds, run.loss, "o", color=style["color"], markeredgecolor="white", zorder=3)
        axes.axhline(heat.ours.loss, color="grey", linestyle=":", linewidth=1)
        axes.axvspan(heat.ours.seconds, 2 * heat.ours.seconds, color="grey", alpha=0.12, linewidth=0)
        axes.set(title=f"{heat.workload}, {heat.workers} workers, {heat.link}", xscale="log")
        axes.set(xlabel="wall time (s)", ylabel="loss" if index % columns == 0 else None)
        axes.title.set_fontsize(10)
        axes.set_xlim(left=heat.ours.seconds / 10)
        axes.set_ylim(top=max(heat.ours.curve[len(heat.ours.curve) // 10], 1.1 * heat.ours.loss))
        axes.xaxis.set(major_locator=LogLocator(subs=(1, 3)), major_formatter="{x:g}", minor_formatter=NullFormatter())
    figure.legend(
        *axes.get_legend_handles_labels(), loc="outside lower center", ncols=2 * max(2, columns), frameon=False
    )
    figure.suptitle("Lines: training loss. Dots: final validation loss. Shaded: T to 2T.", fontsize=10)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)
