"""Progress for people: a live bar in a terminal, and a line now and then in a log file."""

import math
import time
from datetime import timedelta
from typing import Self

from rich.console import Console, Group
from rich.filesize import decimal
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from sparsewire.training.metrics import Record, value

_TERMINAL_SECONDS = 0.25
_LOG_SECONDS = 10.0


def amount(number: float) -> str:
    """Three significant digits, but never an exponent for a large number."""
    return f"{number:,.0f}" if abs(number) >= 100 else f"{number:.3g}"


def clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def traffic(sent: float, dense: float) -> str:
    if not 0 < sent < dense:  # On a GPU, the first message is counted a step late.
        return f"sent {decimal(int(sent))}"
    return f"saved {decimal(int(dense - sent))} ({amount(dense / sent)}x less)"


class Progress:
    """Writes to stderr. Nothing it is given is read as markup."""

    def __init__(self, steps: int, shown: bool) -> None:
        self._console = Console(stderr=True, quiet=not shown, markup=False, highlight=False, emoji=False)
        self._live: Live | None = None
        if shown and self._console.is_interactive:  # What the user prints goes above the bar, unless it is redirected.
            self._live = Live(console=self._console, auto_refresh=False, redirect_stdout=Console().is_terminal)
        self._steps = steps
        self._first: tuple[float, int] | None = None  # The forecast leaves out the first step, which is slow.
        self._next = 0.0 if shown else math.inf

    def __enter__(self) -> Self:
        if self._live:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._live.stop()

    @property
    def due(self) -> bool:
        return time.monotonic() >= self._next

    def note(self, message: str) -> None:
        self._console.print(message, soft_wrap=True)

    def show(self, record: Record) -> None:
        now = time.monotonic()
        self._next = max(self._next, now + (_TERMINAL_SECONDS if self._live else _LOG_SECONDS))
        got = {key: value(record, key) for key in record}
        step = int(got["step"])
        count = f"step {step:>{len(str(self._steps))}}/{self._steps}"
        times = clock(got["seconds"])
        self._first = then, first_step = self._first or (now, step)
        if first_step < step < self._steps:
            times += f", {clock((now - then) * (self._steps - step) / (step - first_step))} left"
        figures = [f"loss {got['loss']:.4f}", f"{amount(got['samples_per_second'])} samples/s"]
        if got["workers"] > 1:
            figures += [traffic(got["bytes_sent"], got["dense_bytes"]), f"waiting {got['wait_share']:.0%}"]
        if not self._live:
            self.note("  ".join([count, *figures, times]))
            return
        bar = Table.grid(padding=(0, 2))
        bar.add_row(Text(count), ProgressBar(self._steps, step, width=36), Text(times))
        self._live.update(Group(bar, Text("  ".join(figures))), refresh=True)
