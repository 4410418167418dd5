"""Text files, streamed into one file of clean UTF-8 that workers read pieces of.

Documents (files, or the records of JSON Lines) follow each other there, and each ends with a NUL byte.
"""

import gzip
import json
import logging
import sysconfig
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import BinaryIO, TextIO

from sparsewire.recipes.batches import Samples
from sparsewire.recipes.files import walk

_LOG = logging.getLogger(__name__)
_CHUNK = 2**20
_SMALLEST_SOURCE = 4096
_NAMED_SKIPS = 10


class _NotText(ValueError):
    pass


def gather(paths: Sequence[Path], fields: Sequence[str], out: BinaryIO) -> list[range]:
    """Write the text under `paths`, or else Python's standard library, to `out`. Returns the bytes of each source.

    Each path is a source, but one too small to fill batches is joined to its neighbour.
    """
    library = Path(sysconfig.get_path("stdlib"))
    ends = [0]
    for path in paths or [library]:
        start = out.tell()
        _gather_path(path, walk(path) if paths else sorted(library.glob("*.py")), fields, out)
        if out.tell() == start:
            _LOG.warning("There is no text in %s", path)
        if out.tell() - ends[-1] >= _SMALLEST_SOURCE:
            ends.append(out.tell())
    if not out.tell():
        raise ValueError("there is no text to train on")
    starts = ends[:-1] or [0]
    return [range(start, stop) for start, stop in zip(starts, [*starts[1:], out.tell()], strict=True)]


def _gather_path(path: Path, files: Iterable[Path], fields: Sequence[str], out: BinaryIO) -> None:
    skipped = 0
    for file in files:
        start = out.tell()
        try:
            _copy(file, fields, out)
        except _NotText as error:
            if file == path:
                raise
            out.truncate(out.seek(start))
            if (skipped := skipped + 1) <= _NAMED_SKIPS:
                _LOG.warning("Skipped: %s", error)
    if skipped > _NAMED_SKIPS:
        _LOG.warning("Skipped %d more files in %s that are not UTF-8 text", skipped - _NAMED_SKIPS, path)


def _copy(file: Path, fields: Sequence[str], out: BinaryIO) -> None:
    name = file.name.lower()
    try:
        with (gzip.open if name.endswith(".gz") else open)(file, "rt", encoding="utf-8-sig") as text:
            if name.removesuffix(".gz").endswith((".jsonl", ".ndjson")):
                _copy_records(file, text, fields, out)
            else:
                _write_document(file, iter(lambda: text.read(_CHUNK), ""), out)
    except UnicodeDecodeError as error:
        raise _NotText(f"{file} is not UTF-8 text ({error.reason}); if it is text, save it as UTF-8") from error
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"cannot unpack {file}: {error}") from error


def _write_document(file: Path, chunks: Iterable[str], out: BinaryIO) -> None:
    """Blank lines around the text are left out, and so is a document with nothing else."""
    start = end = out.tell()
    for chunk in chunks:
        if "\0" in chunk:
            raise _NotText(f"{file} is not UTF-8 text (it holds NUL bytes); if it is text, save it as UTF-8")
        data = (chunk.lstrip("\n") if out.tell() == start else chunk).encode()
        if size := len(data.rstrip()):
            end = out.tell() + size
        out.write(data)
    if end != out.tell():
        out.truncate(out.seek(end))
    if end != start:
        out.write(b"\0")


def _copy_records(file: Path, lines: TextIO, fields: Sequence[str], out: BinaryIO) -> None:
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            text = _text_of(json.loads(line), fields).replace("\r\n", "\n").replace("\0", "")
            if data := text.lstrip("\n").encode().rstrip():
                out.write(data + b"\0")
        except json.JSONDecodeError as error:
            problem = f"not JSON ({error.msg} at column {error.colno}); each line must hold one whole object"
            raise ValueError(f"{file}, line {number}: {problem}") from error
        except ValueError as error:
            raise ValueError(f"{file}, line {number}: {error}") from error


def _text_of(record: object, fields: Sequence[str]) -> str:
    if isinstance(record, str):
        return record
    if not isinstance(record, dict):
        raise ValueError(f"expected an object or a string, not {json.dumps(record)[:40]}")
    for field in fields:
        if field not in record:
            raise ValueError(f"there is no field {field!r}, only {list(record)}; name the right one with --field")
        if not isinstance(record[field], str):
            raise ValueError(f"the field {field!r} holds {json.dumps(record[field])[:40]}, which is not text")
    return "\n".join(record[field] for field in fields)


def windows(sources: Sequence[range], stride: int, most_held_out: int) -> list[Samples]:
    """Cut the sources into windows, of which number `n` starts at byte `n * stride`, and hold some out.

    The byte after each window exists too. About 5% are held out, but no more than `most_held_out`.
    """
    total = (sources[-1].stop - 1) // stride
    if total < 2:
        raise ValueError(f"{sources[-1].stop} bytes of text are too few: this context needs {2 * stride + 1}")
    share = min(0.05, most_held_out / total)
    firsts = sorted({source.start // stride for source in sources} - {total})
    counts = [stop - first for first, stop in zip(firsts, [*firsts[1:], total], strict=True)]
    held = [int(count * share) for count in counts]
    if not any(held):
        held[counts.index(max(counts))] = 1
    return [Samples(*sizes) for sizes in zip(firsts, counts, held, strict=True)]


def opening(window: bytes) -> str:
    """The start of a window, as a prompt for a sample."""
    return window.replace(b"\0", b"\n").decode(errors="ignore").lstrip()[:24].rstrip()
