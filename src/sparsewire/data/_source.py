"""One source of a joint loader: the thread that reads it ahead, and how far it has been consumed."""

import copy
import random
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain, count, islice
from queue import SimpleQueue
from typing import Any

import torch

END = object()
"""Stands for a batch where a source has run out."""

_GRACE_SECONDS = 1.0


@dataclass(slots=True)
class Position:
    """What has been consumed from a source. It determines every batch that follows."""

    seed: int | None = None
    """Seeds the shuffling of a DataLoader, together with `passes` and `lap`."""
    passes: int = 0
    lap: int = 0
    """Restarts within this pass."""
    batches: int = 0
    """Batches consumed within this lap."""
    snapshot: Any = None
    """The source's own `state_dict()` after the last of them, if it has one."""


@dataclass(frozen=True, slots=True)
class Failure:
    """Stands for a batch where a source raised."""

    error: BaseException


class Source:
    """A user's iterable. Between `open` and `close` one `Reader` serves all its consumers."""

    def __init__(self, iterable: Iterable[Any], index: int, prepare: Callable[[Any], Any] | None) -> None:
        self.iterable, self.index, self.prepare = iterable, index, prepare
        self.one_shot = isinstance(iterable, Iterator)
        self.stateful = hasattr(iterable, "state_dict") and hasattr(iterable, "load_state_dict")
        self.position = Position()
        self.begun = False
        """Whether the pass at `position` was opened already, so that opening again starts the next."""
        self.reader: Reader | None = None
        self.drawn = 0
        """Batches taken out of a one-shot iterable, whether consumed or still in `kept`."""
        self.kept: deque[tuple[Any, Any]] = deque()
        """Those that were read ahead and are not consumed yet: the iterable cannot give them again."""

    def parts(self) -> list[Any]:
        """The iterable, and the samplers and dataset inside it."""
        found = [self.iterable]
        for part in found:
            for name in ("batch_sampler", "sampler", "dataset"):
                inner = getattr(part, name, None)
                if inner is not None and all(inner is not other for other in found):
                    found.append(inner)
        return found

    def shufflers(self) -> list[Any]:
        kinds = (torch.utils.data.DataLoader, torch.utils.data.Sampler)
        return [part for part in self.parts() if isinstance(part, kinds) and hasattr(part, "generator")]

    def rewind(self) -> None:
        """Move to the start of the next pass. A one-shot iterable has none, and goes on where it was."""
        if self.begun and not self.one_shot:
            self.position = Position(self.position.seed, self.position.passes + 1)
        self.begun = False

    def open(self, buffer_size: int, cycle: bool) -> "Reader":
        if self.reader is None or self.reader.closed:
            self.rewind()
            if self.position.seed is None and (shufflers := self.shufflers()):
                given = next((part.generator for part in shufflers if part.generator is not None), None)
                self.position.seed = int(torch.randint(2**62, (), generator=given))
            self.begun = True
            self.reader = Reader(self, buffer_size, cycle)
        self.reader.consumers += 1
        return self.reader

    def read(self, start: Position) -> Iterator[tuple[Any, Any]]:
        """The batches of one lap from `start` on, each with the snapshot after it. Runs on the reader's thread."""
        source: Any = self.iterable
        skip = start.batches
        if self.one_shot and skip == self.drawn - len(self.kept):
            yield from list(self.kept)
            skip = 0
        elif start.snapshot is not None:
            source.load_state_dict(copy.deepcopy(start.snapshot))
            self.kept.clear()
            self.drawn, skip = skip, 0
        elif self.one_shot:
            if self.drawn:
                raise ValueError(f"source {self.index} is an iterator that has been read from, so it cannot resume")
            self.drawn = skip
        with self._seeded(start):
            batches = iter(source)
            if sum(1 for _ in islice(batches, skip)) < skip:
                raise ValueError(f"source {self.index} ended before batch {skip}, where the saved state resumes")
            first = list(islice(batches, 1))
        for batch in chain(first, batches):
            snapshot = copy.deepcopy(source.state_dict()) if self.stateful else None
            item = (batch if self.prepare is None else self.prepare(batch), snapshot)
            if self.one_shot:
                self.drawn += 1
                self.kept.append(item)
            yield item

    @contextmanager
    def _seeded(self, start: Position) -> Iterator[None]:
        """Lend a DataLoader a generator while it draws its order, which it does by its first batch.

        The global generator would make the order depend on what other threads draw, and impossible to find again.
        """
        owned = [(part, part.generator) for part in self.shufflers()]
        for number, (part, _) in enumerate(owned):
            key = f"{start.seed} {start.passes} {start.lap} {number}"
            part.generator = torch.Generator().manual_seed(random.Random(key).getrandbits(63))
        try:
            yield
        finally:
            for part, generator in owned:
                part.generator = generator


class Reader:
    """A daemon thread that stays up to `buffer_size` batches ahead. With `cycle`, a new lap follows each `END`.

    The thread needs a credit for each batch, and the consumer returns one for each batch it takes. Both queues are
    `SimpleQueue`s, whose waiting is done in C.
    """

    def __init__(self, source: Source, buffer_size: int, cycle: bool) -> None:
        self.closed = False
        self.consumers = 0
        self._source = source
        self._items: SimpleQueue[tuple[Any, Any]] = SimpleQueue()
        self._credits: SimpleQueue[None] = SimpleQueue()
        self._head: tuple[Any, Any] | None = None
        self._lock = threading.RLock()
        for _ in range(buffer_size):
            self._credits.put(None)
        # Iterators over these sources share state, so the last pass's thread must be out of the way.
        exclusive = source.one_shot or source.stateful or source.shufflers()
        previous = source.reader.thread if source.reader and exclusive else None
        self.thread: threading.Thread = threading.Thread(
            target=self._run,
            args=(replace(source.position), cycle, previous),
            name=f"sparsewire-source-{source.index}",
            daemon=True,
        )
        self.thread.start()

    def _run(self, start: Position, cycle: bool, previous: threading.Thread | None) -> None:
        try:
            if previous is not None:
                previous.join()
            self._credits.get()
            for lap in count(start.lap + 1):
                if self.closed:
                    return
                empty = not start.batches
                for item in self._source.read(start):
                    empty = False
                    self._items.put(item)
                    self._credits.get()
                    if self.closed:
                        return
                self._items.put((END, None))
                if not cycle or empty:
                    return
                start = Position(start.seed, start.passes, lap)
        except BaseException as error:
            self._items.put((Failure(error), None))

    def peek(self) -> Any:
        """Wait for the next batch, `END` or `Failure`, and leave it in place."""
        with self._lock:
            if self._head is None and not self.closed:
                self._head = self._items.get()
            if self.closed or self._head is None:
                raise RuntimeError("this pass over the JointLoader is over: it was reset, closed or iterated again")
            return self._head[0]

    def take(self) -> Any:
        """Consume the next batch, or raise what the source raised. `END` stays in place until `restart`."""
        with self._lock:
            batch = self.peek()
            if type(batch) is Failure:
                raise batch.error
            if batch is not END:
                source = self._source
                source.position.batches += 1
                source.position.snapshot = self._head[1]  # type: ignore[index]
                self._head = None
                if source.one_shot:
                    source.kept.popleft()
                self._credits.put(None)
            return batch

    def restart(self) -> None:
        """Step over `END` into the next lap."""
        old = self._source.position
        self._source.position, self._head = Position(old.seed, old.passes, old.lap + 1), None

    def stop(self) -> None:
        self.closed = True
        self._credits.put(None)
        self._items.put((END, None))


def close(readers: Iterable[Reader | None]) -> None:
    """Stop readers and wait for their threads. One that is stuck inside its source ends when that call returns."""
    running = [reader for reader in readers if reader is not None and not reader.closed]
    for reader in running:
        reader.stop()
    deadline = time.monotonic() + _GRACE_SECONDS
    for reader in running:
        if reader.thread is not threading.current_thread():  # The garbage collector may run on any thread.
            reader.thread.join(max(0.0, deadline - time.monotonic()))
