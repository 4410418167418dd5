"""Agreeing when to save and when to stop, without making a step wait for the network.

Twice a second, a thread on each worker tells the others how far it is and whether it wants a checkpoint or a stop.
If anyone does, each holds back its next step for one more exchange, in which all name the step they have begun. The
highest is a point that no one has passed, and workers in lockstep save there. Others save at their next step.
"""

import math
import threading
import time
from collections import deque
from typing import NamedTuple

from sparsewire.training.signals import StopRequest
from sparsewire.training.team import Team

_PERIOD = 0.5
_WORKING, _FINISHED, _FAILED = range(3)


class Order(NamedTuple):
    step: int
    """In lockstep: the step, counted from this start, after which to save."""
    job_steps: int
    signal: int
    """The signal that some worker got, or 0 to go on after saving."""
    agreed: bool = True


class Tally(NamedTuple):
    """A worker's progress since this start."""

    steps: int = 0
    samples: int = 0
    job_steps: int = 0


class _Word(NamedTuple):
    state: int
    signal: int
    wants_checkpoint: int
    begun: int
    steps: int
    samples: int
    job_steps: int


class Agreement:
    """Has the team's connections until `close`. Out of touch with its peers, a worker goes by its own clock."""

    def __init__(self, team: Team, lockstep: bool, checkpoint_seconds: float | None) -> None:
        self.stop = StopRequest()
        """The signal that this worker got, while the training loop holds signals back."""
        self._team, self._lockstep = team, lockstep
        self._interval = checkpoint_seconds or math.inf
        self._due = time.monotonic() + self._interval
        self._tally, self._begun, self._state = Tally(), 0, _WORKING
        self._heard: list[_Word] = []
        self._orders: deque[Order] = deque()
        self._gate = threading.Lock()
        self._wake = threading.Event()
        self._thread = threading.Thread(target=self._run, name="sparsewire-agreement", daemon=True)
        if team.workers > 1:
            self._thread.start()

    def close(self) -> None:
        """Stay until the peers have finished too, so that none loses this worker before it has saved."""
        if self._state == _FINISHED:
            self._join(self._team.timeout)
        self._state = _FAILED
        self._wake.set()
        self._join(2 * self._team.timeout)

    def _join(self, seconds: float) -> None:
        if self._thread.is_alive():
            self._thread.join(seconds)

    @property
    def working(self) -> bool:
        return self._state == _WORKING

    def between_steps(self, tally: Tally) -> Order | None:
        """Report progress, and learn what to do before the next step."""
        with self._gate:
            self._tally, order = tally, None
            while self._orders and not (self._lockstep and self._orders[0].step > tally.steps):
                order = self._orders.popleft()
            if order is None and not self._thread.is_alive() and (self.stop.signal or time.monotonic() > self._due):
                order = Order(tally.steps, tally.job_steps, self.stop.signal or 0, agreed=self._team.workers == 1)
            self._begun = tally.steps + 1
        return order

    def saved(self) -> None:
        self._due = time.monotonic() + self._interval

    def finish(self, tally: Tally) -> None:
        """Say that this worker takes no more steps."""
        self._tally, self._state = tally, _FINISHED
        self._wake.set()

    def tallies(self, own: Tally) -> list[Tally]:
        """The latest from every worker. After the `with` block of a job that finished, these are final."""
        peers = [word for rank, word in enumerate(self._heard) if rank != self._team.rank]
        return [own, *(Tally(word.steps, word.samples, word.job_steps) for word in peers)]

    def _run(self) -> None:
        try:
            signal = 0
            while True:
                words = self._exchange()
                if any(word.state == _FAILED for word in words) or all(word.state == _FINISHED for word in words):
                    return
                if not signal and any(word.signal or word.wants_checkpoint for word in words):
                    signal = max(word.signal for word in words)
                    self._order(signal)
                self._wake.wait(_PERIOD)  # Once set it stays so, and the workers that still train set the pace.
        except ConnectionError:
            pass  # The optimizer names the lost peer.

    def _order(self, signal: int) -> None:
        with self._gate:
            words = self._exchange()
            self._orders.append(Order(max(word.begun for word in words), max(word.job_steps for word in words), signal))
            self._due = math.inf

    def _exchange(self) -> list[_Word]:
        own = _Word(self._state, self.stop.signal or 0, time.monotonic() > self._due, self._begun, *self._tally)
        self._heard = [_Word(*numbers) for numbers in self._team.gather_numbers(own)]
        return self._heard
