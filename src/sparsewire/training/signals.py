"""Ctrl-C and SIGTERM as a request to stop at a safe point."""

import signal
import threading
import time
from collections.abc import Callable
from typing import Any, Self

_ECHO_SECONDS = 1.0  # One keystroke can arrive twice: from the terminal, and passed on by a launcher.


class StopRequest:
    """Holds SIGINT and SIGTERM back inside a `with` block, and delivers the signal when the block ends.

    By default that raises KeyboardInterrupt or SystemExit(143). A second Ctrl-C raises at once. Outside the main
    thread, where Python runs no signal handlers, it does nothing.
    """

    def __init__(self) -> None:
        self.signal: signal.Signals | None = None
        self._since = 0.0
        self._previous: dict[int, Callable[..., Any] | int | None] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, self._note) for number in (signal.SIGINT, signal.SIGTERM)}
        return self

    def _note(self, number: int, _frame: object) -> None:
        if self.signal is None:
            self.signal, self._since = signal.Signals(number), time.monotonic()
        elif number == signal.SIGINT and time.monotonic() > self._since + _ECHO_SECONDS:
            raise KeyboardInterrupt

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        if self.signal is not None and kind is None:
            if callable(handler := self._previous[self.signal]):
                handler(self.signal, None)
            raise exit_for(self.signal)


def exit_for(number: int) -> BaseException:
    """The exception that ends a process the way this signal would have."""
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)
