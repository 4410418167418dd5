"""The joint loader: whose turn it is, and what happens when a source ends."""

import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from enum import auto
from typing import Any

import torch

from sparsewire._enums import Named
from sparsewire.data._placement import Placement
from sparsewire.data._source import END, Failure, Position, Reader, Source, close

_NOTHING = ()  # Python keeps a single empty tuple, so two of them are no sign of a mistake.


class InequalityHandling(Named):
    """What a `JointLoader` does when one source ends before the others."""

    STOP_EVERYONE = auto()
    """End with the last round to which every source can contribute."""
    PASS_NULL = auto()
    """Yield `None` in its turn, until the longest source ends."""
    RESET = auto()
    """Start it again, until the longest source ends."""
    RELOCATE = auto()
    """Skip its turn, so that every batch is yielded exactly once."""


class JointLoader:
    """Yields one batch from each source in turn, while a thread for each reads up to `buffer_size` batches ahead.

    After DL4J's `JointParallelDataSetIterator`. A pass consists of whole rounds, and each `iter()` starts a new one.

    Args:
        sources: iterables of batches, such as DataLoaders.
        inequality: what happens when a source ends first.
        devices: where to put the tensors in each batch. By default they stay where they are.
        enforce_single_device: send all of source i's batches to device `i % len(devices)`. Otherwise batches are
            dealt to the devices in turn.
    """

    def __init__(
        self,
        sources: Iterable[Iterable[Any]],
        inequality: InequalityHandling | str,
        *,
        buffer_size: int = 4,
        devices: Sequence[torch.device | str | int] | None = None,
        enforce_single_device: bool = True,
    ) -> None:
        if isinstance(sources, torch.utils.data.DataLoader | Mapping):
            raise TypeError(f"sources must be a list of sources, not a {type(sources).__name__}")
        self.sources = tuple(sources)
        self.inequality = InequalityHandling(inequality)
        self.buffer_size, self.enforce_single_device = buffer_size, enforce_single_device
        if not isinstance(buffer_size, int) or buffer_size < 1:
            raise ValueError(f"buffer_size must be a whole number of at least 1, not {buffer_size!r}")
        if devices is not None and (isinstance(devices, str | torch.device) or not devices):
            raise ValueError(f"devices must be a list of at least one device, not {devices!r}")
        self._check_sources()
        self._placements = [Placement(device) for device in devices or ()]
        self._sources = [Source(source, index, self._preparer(index)) for index, source in enumerate(self.sources)]
        self._epoch: int | None = None
        self._turn = 0
        self._dealt = 0
        weakref.finalize(self, _close_all, self._sources)  # Also at exit, where a thread inside torch could abort.

    def _check_sources(self) -> None:
        if not self.sources:
            raise ValueError("a JointLoader needs at least one source")
        seen: dict[int, int] = {}
        for index, source in enumerate(self.sources):
            if not isinstance(source, Iterable) and not hasattr(source, "__getitem__"):
                raise TypeError(f"source {index} is not iterable: {source!r}")
            if (first := seen.setdefault(id(source), index)) != index and source is not _NOTHING:
                raise ValueError(f"sources {first} and {index} are the same object")
            if self.inequality is InequalityHandling.RESET:
                if isinstance(source, Iterator):
                    raise ValueError(f"RESET cannot restart source {index}, a one-shot iterator")
                with suppress(TypeError, NotImplementedError):
                    if len(source) == 0:  # type: ignore[arg-type]
                        raise _empty(index)

    def _preparer(self, index: int) -> Any:
        """As much of the placing as can be done ahead: a dealt batch learns its device only when it is consumed."""
        if not self._placements:
            return None
        placement = self._placements[index % len(self._placements)]
        return placement.send if self.enforce_single_device else placement.pin

    def _place(self, batch: Any, index: int) -> Any:
        if self.enforce_single_device:
            return self._placements[index % len(self._placements)].claim(batch)
        placement = self._placements[self._dealt % len(self._placements)]
        self._dealt += 1
        return placement.claim(placement.send(batch))

    def __len__(self) -> int:
        """Items in a whole pass, `None`s included. Raises TypeError if a source has no length."""
        lengths = [len(source) for source in self.sources]  # type: ignore[arg-type]
        if self.inequality is InequalityHandling.RELOCATE:
            return sum(lengths)
        return len(lengths) * (min if self.inequality is InequalityHandling.STOP_EVERYONE else max)(lengths)

    def __iter__(self) -> Iterator[Any]:
        if any(source.begun for source in self._sources):
            self.reset()
        return _started(self._round_robin())

    def _round_robin(self) -> Iterator[Any]:
        cycle = self.inequality is InequalityHandling.RESET
        readers = [source.open(self.buffer_size, cycle) for source in self._sources]
        try:
            yield
            while (index := self._turn) or self._has_round(readers):
                batch = readers[index].take()
                if batch is END and cycle:
                    batch = self._restart(readers[index], index)
                self._turn = (index + 1) % len(readers)
                if batch is not END:
                    yield self._place(batch, index) if self._placements else batch
                elif self.inequality is InequalityHandling.PASS_NULL:
                    yield None
            self.reset()
        finally:
            _leave(readers)

    def _has_round(self, readers: list[Reader]) -> bool:
        if self.inequality is InequalityHandling.STOP_EVERYONE:
            for reader in readers:
                if (head := reader.peek()) is END or type(head) is Failure:
                    return head is not END
            return True
        for source, reader in zip(self._sources, readers, strict=True):
            if source.position.lap == 0 and reader.peek() is not END:
                return True
            if self.inequality is InequalityHandling.RESET and not source.position.batches:
                raise _empty(source.index)
        return False

    def _restart(self, reader: Reader, index: int) -> Any:
        if self._sources[index].position.batches:
            reader.restart()
        if (batch := reader.take()) is END:
            raise _empty(index)
        return batch

    def stream(self, index: int) -> Iterator[Any]:
        """The batches of one source to its end, whatever the inequality mode. Streams may run on different threads.

        While a pass or another stream is reading that source, they share its batches. Otherwise it starts afresh.
        """
        if not 0 <= index < len(self._sources):
            raise IndexError(f"there is no source {index}: this loader has {len(self._sources)}")
        return _started(self._stream(index))

    def _stream(self, index: int) -> Iterator[Any]:
        reader = self._sources[index].open(self.buffer_size, cycle=False)
        try:
            yield
            while (batch := reader.take()) is not END:
                yield self._place(batch, index) if self._placements else batch
        finally:
            _leave([reader])

    def close(self) -> None:
        """Stop reading ahead. Finishing or dropping an iterator does this by itself."""
        _close_all(self._sources)

    def reset(self) -> None:
        """End the current pass, or forget a loaded position, so that the next one starts from the first batches."""
        self.close()
        for source in self._sources:
            source.begun |= source.position.batches > 0
            source.rewind()
        self._turn = self._dealt = 0

    def set_epoch(self, epoch: int) -> None:
        """Call `set_epoch` on the sources and on their samplers and datasets, wherever it exists.

        A loaded position is kept if it belongs to this epoch.
        """
        if self._epoch not in (None, epoch):
            self.reset()
        self._epoch = epoch
        for source in self._sources:
            for part in source.parts():
                if hasattr(part, "set_epoch"):
                    part.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch that was consumed; batches that were only read ahead do not count."""
        return {
            "inequality": self.inequality.name,
            "epoch": self._epoch,
            "turn": self._turn,
            "dealt": self._dealt,
            "sources": [asdict(source.position) for source in self._sources],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Make the next pass, or each source's next stream, go on from a saved position."""
        if (state["inequality"], len(state["sources"])) != (self.inequality.name, len(self._sources)):
            raise ValueError(
                f"the state is for {len(state['sources'])} sources under {state['inequality']}, "
                f"and this loader has {len(self._sources)} under {self.inequality.name}"
            )
        self.close()
        if state["epoch"] is not None:
            self.set_epoch(state["epoch"])
        self._epoch, self._turn, self._dealt = state["epoch"], state["turn"], state["dealt"]
        for source, position in zip(self._sources, state["sources"], strict=True):
            source.position, source.begun = Position(**position), False


def _started(generator: Iterator[Any]) -> Iterator[Any]:
    """Run a generator to its first, bare `yield`: reading begins now, and dropping it runs its `finally`."""
    next(generator)
    return generator


def _leave(readers: list[Reader]) -> None:
    for reader in readers:
        reader.consumers -= 1
    close(reader for reader in readers if not reader.consumers)


def _close_all(sources: list[Source]) -> None:
    close(source.reader for source in sources)


def _empty(index: int) -> ValueError:
    return ValueError(f"RESET cannot restart source {index}: it is empty, or can be read only once")
