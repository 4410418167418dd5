"""Each peer's best setting against sparsewire, on one workload and link."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from benchmarks.measure import Method
from benchmarks.race.runs import OURS, Run, Runs

LADDER = (1 / 8, 1 / 4, 1 / 2, 1, 2, 2.5, 3, 4, 6, 8, 16, 32, 64)
"""Lengths of runs, in sparsewire's steps. They are few, so that links and searches share them."""
PERIODS = (3, 10, 30, 100, 300)
OUTER = ((1.0, 0.0), (1.0, 0.3), (0.8, 0.6), (0.7, 0.9), (0.5, 0.95))
_SHORTEST, _SHORT = 25, 100
_CLOSER, _FINALISTS, _CONTENDING = (1, 1.5, 2, 2.5, 3), 2, 3.0


class Search(NamedTuple):
    """A method's settings to choose from. It starts from the middle ones, and from a period that suits the link."""

    method: str
    axes: dict[str, tuple[Any, ...]]
    short: dict[str, Any] | None = None
    """The settings to start from instead in a short run, where training apart and averaging once is hard to beat."""


SEARCHES = {
    "one-machine": Search("none", {"lr": (0.5, 1, 2)}),
    "ddp": Search("ddp", {}),
    "accumulation": Search("ddp", {"period": PERIODS, "lr": (0.5, 1, 2, 4)}),
    "fp16": Search("fp16", {}),
    "powersgd": Search("powersgd", {"rank": (1, 4, 16, 64)}),
    "local-sgd": Search("local-sgd", {"period": PERIODS, "lr": (0.5, 1, 2)}, {"period": 300, "lr": 1}),
    "diloco": Search("diloco", {"period": PERIODS, "outer": OUTER}, {"period": 300, "outer": OUTER[0]}),
}


@dataclass(frozen=True)
class Cell:
    method: Method
    run: Run
    """A run of the setting that reached sparsewire's loss, or else its longest."""
    to_target: float
    """Its time to sparsewire's loss, in T. Infinite if `run` fell short."""
    ratio: float
    """Its time over sparsewire's, to the worse of their losses."""
    bound: str = ""
    """`>` or `<` if even the shortest run of the faster one was better than that loss."""


def crossing(runs: Iterable[Run], loss: float) -> tuple[float, float, bool]:
    """The seconds and steps that `loss` takes, and whether they are only upper bounds.

    `runs` get shorter, and the first reaches `loss`. No more of them are made than needed.
    """
    runs = iter(runs)
    better = next(runs)
    for run in runs:
        if run.loss > loss:
            part = (loss - better.loss) / (run.loss - better.loss)
            return _between(better.seconds, run.seconds, part), _between(better.steps, run.steps, part), False
        better = run
    return better.seconds, better.steps, True


def _between(longer: float, shorter: float, part: float) -> float:
    return ((1 - part) / math.sqrt(longer) + part / math.sqrt(shorter)) ** -2


class Race:
    def __init__(self, runs: Runs, steps: int) -> None:
        self.runs, self.steps = runs, steps
        self.ladder = [length for factor in LADDER if (length := round(steps * factor)) >= min(steps, _SHORTEST)]
        # Of the periods that exchange only at the end of our run, the longest does so in the longer runs too.
        self.periods = (*(period for period in PERIODS[:-1] if period < steps), PERIODS[-1])
        self.ours = runs.ours(steps)
        if self.ours.loss == math.inf:
            raise RuntimeError(f"sparsewire diverged on {runs.link}")

    def search(self, search: Search, tries: int) -> list[Cell]:
        """Up to `tries` settings, each a neighbour of the best so far. The best comes first."""
        method = Method(search.method, {name: values[(len(values) - 1) // 2] for name, values in search.axes.items()})
        if "period" in search.axes:
            search = search._replace(axes=search.axes | {"period": self.periods})
            short = self.steps < _SHORT and search.short
            method = Method(search.method, short) if short else self._with_fitting_period(method)
        cells = [self.cell(method)]
        while len(cells) < tries:
            fresh = (m for m in self._neighbours(cells[0].method, search) if all(m != cell.method for cell in cells))
            if not (method := next((m for m in fresh if self._could_beat(m, cells[0])), None)):
                break
            cells = sorted([*cells, self.cell(method)], key=lambda cell: cell.ratio)
        finalists = [self._closer(cell) if cell.ratio < _CONTENDING else cell for cell in cells[:_FINALISTS]]
        return sorted(finalists + cells[_FINALISTS:], key=lambda cell: cell.ratio)

    def cell(self, method: Method) -> Cell:
        budget = 2 * self.ours.seconds
        steps = next(n for n in self.ladder if n >= self.steps and self.runs.seconds(method, n) >= budget)
        run = self.runs.run(method, steps)
        if run.loss <= self.ours.loss:
            seconds, _, at_most = crossing(self._shortening(method, steps), self.ours.loss)
            ratio = seconds / self.ours.seconds
            return Cell(method, run, ratio, ratio, "<" * at_most)
        if run.loss == math.inf:
            return Cell(method, run, math.inf, math.inf)
        seconds, _, at_most = crossing(self._shortening(OURS, self.steps), run.loss)
        return Cell(method, run, math.inf, run.seconds / seconds, ">" * at_most)

    def _closer(self, cell: Cell) -> Cell:
        """The cell from the first of ever longer runs to reach our loss. A long run that overfits can hide that one."""
        lengths = [length for factor in _CLOSER if (length := round(self.steps * factor)) < cell.run.steps]
        runs: list[Run] = []
        for length in [*lengths, cell.run.steps]:
            runs.insert(0, self.runs.run(cell.method, length))
            if runs[0].loss <= self.ours.loss:
                ratio = crossing(runs, self.ours.loss)[0] / self.ours.seconds
                return Cell(cell.method, runs[0], ratio, ratio) if len(runs) > 1 else cell
        return cell

    def _shortening(self, method: Method, steps: int) -> Iterator[Run]:
        """Runs of `steps` and fewer, each at most about half as long as the one before."""
        for length in reversed(self.ladder):
            if length <= steps:
                yield self.ours if (method, length) == (OURS, self.steps) else self.runs.run(method, length)
                steps = length // 2 + 1

    def _with_fitting_period(self, method: Method) -> Method:
        """The shortest period that adds at most half to the time of the steps."""
        limit = 1.5 * self.runs.seconds(Method("none"), self.steps)
        methods = [Method(method.name, {**method.settings, "period": period}) for period in self.periods]
        return next((method for method in methods if self.runs.seconds(method, self.steps) <= limit), methods[-1])

    def _neighbours(self, method: Method, search: Search) -> Iterator[Method]:
        """One notch away on one axis: first towards more exchange and higher rates, which help most often."""
        for turn in (1, -1):
            for name, values in search.axes.items():
                index = values.index(method.settings[name]) + (-turn if name == "period" else turn)
                if 0 <= index < len(values):
                    yield Method(method.name, {**method.settings, name: values[index]})

    def _could_beat(self, method: Method, best: Cell) -> bool:
        ddp = Method("ddp")
        needed: float = self.steps
        if self.runs.run(ddp, self.steps).loss <= self.ours.loss:
            needed = crossing(self._shortening(ddp, self.steps), self.ours.loss)[1]
        to_beat = min(best.to_target, max(best.ratio, 2))
        return self.runs.seconds(method, 0.8 * needed) < to_beat * self.ours.seconds
