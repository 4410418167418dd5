"""Users' text and errors on the terminal."""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import typer

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_EXTRAS = {"PIL": "images", "transformers": "huggingface", "peft": "huggingface"}


def show(text: str, *, err: bool = False) -> None:
    """Control characters, which a file name or a model may hold, are written out rather than obeyed."""
    stream = sys.stderr if err else sys.stdout
    safe = _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)
    stream.write(safe.encode(stream.encoding or "utf-8", "backslashreplace").decode(stream.encoding or "utf-8"))


@contextmanager
def plain_errors(needs_traceback: Callable[[Exception], bool] = lambda _: False) -> Iterator[None]:
    """End with one line for what the user can put right."""
    try:
        yield
    except BrokenPipeError:
        raise  # Typer ends quietly, as `| head` expects.
    except Exception as error:
        expected = isinstance(error, ValueError | OSError | ImportError | FloatingPointError)
        if not (expected or type(error).__name__ in ("PeerLost", "WorkerDied")) or needs_traceback(error):
            raise
        extra = _EXTRAS.get(error.name or "") if isinstance(error, ModuleNotFoundError) else None
        show(f"Error: {error}" + (f". Install it with: pip install 'sparsewire[{extra}]'" if extra else ""), err=True)
        show("\n", err=True)
        raise typer.Exit(1) from error
