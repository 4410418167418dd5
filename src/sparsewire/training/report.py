"""Tables and pictures of finished or running jobs, from their records. Imports no torch."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from rich import box
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

from sparsewire.training.metrics import Record, read_metrics, value
from sparsewire.training.progress import amount, clock

_MOST_POINTS = 80


@dataclass(frozen=True)
class Run:
    name: str
    records: dict[int, list[Record]]
    """By rank."""

    @classmethod
    def read(cls, folder: Path) -> "Run":
        if not (records := read_metrics(folder)):
            raise ValueError(f"{folder} holds no records: expected {folder / 'metrics' / 'rank0.jsonl'}")
        return cls("".join(letter if letter.isprintable() else "?" for letter in str(folder)), records)


def summarize(run: Run) -> Table:
    """A row for each worker, and the latest evaluation underneath."""
    columns: dict[str, tuple[Callable[[Record], float], Callable[[float], str]]] = {
        "Step": (lambda last: value(last, "step"), "{:,.0f}".format),
        "Time": (lambda last: value(last, "seconds"), clock),
        "Loss": (lambda last: value(last, "loss"), "{:.4f}".format),
        "Samples/s": (lambda last: _ratio(last, "samples", "seconds"), amount),
        "Sent": (lambda last: value(last, "bytes_sent"), lambda sent: decimal(int(sent))),
        "DDP / sent": (lambda last: _ratio(last, "dense_bytes", "bytes_sent"), lambda ratio: f"{amount(ratio)}x"),
        "Waiting": (lambda last: _ratio(last, "wait_seconds", "seconds"), "{:.1%}".format),
    }
    table = Table(title=Text(run.name, "bold"), title_justify="left", caption_justify="left", box=box.SIMPLE_HEAD)
    for heading in ("Rank", *columns):
        table.add_column(heading, justify="right")
    for rank, records in run.records.items():
        numbers = [(read(records[-1]), show) for read, show in columns.values()]
        table.add_row(str(rank), *(show(number) if math.isfinite(number) else "-" for number, show in numbers))
    evaluated = [record for records in run.records.values() for record in records if _evaluation(record)]
    if evaluated:
        latest = max(evaluated, key=lambda record: value(record, "step"))
        figures = ", ".join(f"{name} {number:.4f}" for name, number in _evaluation(latest).items())
        table.caption = Text(f"Evaluation at step {latest['step']:,}: {figures}\n", "none")
    return table


def _ratio(record: Record, above: str, below: str) -> float:
    return value(record, above) / (value(record, below) or math.nan)


def _evaluation(record: Record) -> dict[str, float]:
    return {key.removeprefix("eval/"): value(record, key) for key in record if key.startswith("eval/")}


def draw(runs: Sequence[Run], path: Path) -> None:
    """Six panels with a line for each worker. Colours tell workers apart in one run, and runs apart in several."""
    from matplotlib import colormaps
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D
    from matplotlib.ticker import EngFormatter, NullFormatter, PercentFormatter

    figure = Figure(figsize=(14, 8), layout="constrained")
    panels = [
        ("Loss", "step", "loss"),
        ("Loss against time", "seconds", "loss"),
        ("Learning rate", "step", "lr"),
        ("Density of messages", "step", "density"),
        ("Bytes sent a step", "step", "bytes_per_step"),
        ("Time spent waiting for peers", "step", "wait_share"),
    ]
    axes = list(figure.subplots(2, 3).flat)
    by_step, by_time, _, density, traffic, waiting = axes
    groups = [(run.name, list(run.records.values())) for run in runs]
    if len(runs) == 1:
        groups = [(f"rank {rank}", [records]) for rank, records in runs[0].records.items()]
        figure.suptitle(runs[0].name, parse_math=False)
    palette = colormaps["tab10" if len(groups) <= 10 else "tab20"]
    legend: list[tuple[str, dict[str, Any]]] = []
    notes: dict[str, dict[str, Any]] = {}
    dots, dashes = {"marker": "o", "linestyle": "", "markeredgecolor": "black"}, {"linestyle": "--"}
    for index, (name, workers) in enumerate(groups):
        color = palette(index % palette.N)
        legend.append((name, {"color": color}))
        for records in workers:
            for axis, (_, x, y) in zip(axes, panels, strict=True):
                points = _series(records, x, y)
                axis.plot(*points, color=color, linewidth=1.1, alpha=0.8, marker="." if len(points[0]) == 1 else "")
            for axis, x in ((by_step, "step"), (by_time, "seconds")):
                if (points := _series(records, x, "eval/loss"))[0]:
                    axis.plot(*points, color=color, zorder=3, **dots)
                    notes["evaluation loss"] = dots
            if (dense := _ratio(records[-1], "dense_bytes", "steps")) > 0:
                traffic.axhline(dense, color=color, linewidth=1.1, **dashes)
                notes["what DDP would send"] = dashes
    for axis, (title, x, _) in zip(axes, panels, strict=True):
        axis.set(title=title, xlabel=x)
        axis.grid(alpha=0.25)
        axis.spines[["top", "right"]].set_visible(False)
    if "what DDP would send" in notes and traffic.dataLim.minposy < math.inf:
        traffic.set_yscale("log", nonpositive="mask")
        traffic.yaxis.set_minor_formatter(NullFormatter())
    traffic.yaxis.set_major_formatter(EngFormatter("B"))
    for axis in (density, waiting):
        axis.set_ylim(0, max(0.01, 1.15 * axis.dataLim.y1))
        axis.yaxis.set_major_formatter(PercentFormatter(1))
    legend += [(name, {"color": "gray", **style}) for name, style in notes.items()]
    handles = [Line2D([], [], **style) for _, style in legend]
    key = figure.legend(handles, ["-"] * len(legend), loc="outside lower center", ncols=5, frameon=False)
    for text, (name, _) in zip(key.get_texts(), legend, strict=True):  # A label can be read as TeX, or left out.
        text.set(text=name, parse_math=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)


def _series(records: list[Record], x: str, y: str) -> tuple[list[float], list[float]]:
    """The finite points, averaged in groups where there are more than a picture can show."""
    points = [point for record in records if math.isfinite(sum(point := (value(record, x), value(record, y))))]
    size = max(1, math.ceil(len(points) / _MOST_POINTS))
    groups = [points[start : start + size] for start in range(0, len(points), size)]
    return [fmean(x for x, _ in group) for group in groups], [fmean(y for _, y in group) for group in groups]
