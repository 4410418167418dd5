"""A run's records: one JSON Lines file for each worker, and TensorBoard's event files on request."""

import json
import logging
import math
import re
from pathlib import Path
from typing import Any

Record = dict[str, float | None]

_LOG = logging.getLogger(__name__)


def value(record: Record, key: str) -> float:
    """NaN where the record has no such number."""
    number = record.get(key)
    return math.nan if number is None else number


class MetricsWriter:
    """Appends to `out/metrics/rankR.jsonl`. A full disk costs records, never the run."""

    def __init__(self, out: Path, rank: int, tensorboard: bool, first_step: int) -> None:
        self._path = out / "metrics" / f"rank{rank}.jsonl"
        self._warned = False
        self._board: Any = None
        if tensorboard:
            try:
                from torch.utils.tensorboard import SummaryWriter
            except ImportError as error:
                raise ImportError("TensorBoard needs an extra: pip install 'sparsewire[tensorboard]'") from error
            self._board = SummaryWriter(out / "tensorboard" / f"rank{rank}", purge_step=first_step, flush_secs=10)

    def write(self, record: Record) -> None:
        finite = {key: record[key] for key in record if math.isfinite(value(record, key))}
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("ab+") as file:
                file.seek(max(0, file.tell() - 1))
                torn = file.read(1) not in (b"", b"\n")
                file.write(b"\n" * torn + json.dumps(dict.fromkeys(record) | finite).encode() + b"\n")
            if self._board:
                for key in finite.keys() - {"step"}:
                    self._board.add_scalar(key, finite[key], record["step"])
        except OSError as error:
            self._give_up_board(error)

    def close(self) -> None:
        try:
            if self._board:
                self._board.close()
        except OSError as error:
            self._give_up_board(error)

    def _give_up_board(self, error: OSError) -> None:
        """TensorBoard's writer does not recover from an error. The JSON Lines are tried again each time."""
        if not self._warned:
            _LOG.warning("Cannot write metrics in %s (%s). Training goes on.", self._path.parent, error)
        self._warned, self._board = True, None


def read_metrics(out: Path) -> dict[int, list[Record]]:
    """Each worker's records, without torn lines, and without steps that a resumed run went over again."""
    found = {}
    for path in (out / "metrics").glob("rank*.jsonl"):
        if name := re.fullmatch(r"rank(\d+)", path.stem):
            records: list[Any] = []
            for record in filter(None, map(_parse, path.read_bytes().splitlines())):
                while records and records[-1]["step"] >= record["step"]:
                    records.pop()
                records.append(record)
            if records:
                found[int(name[1])] = records
    return dict(sorted(found.items()))


def _parse(line: bytes) -> dict[str, Any] | None:
    try:
        record = json.loads(line)
    except ValueError:
        return None
    if not isinstance(record, dict) or not isinstance(record.get("step"), int):
        return None
    return {key: item if isinstance(item, int | float) else None for key, item in record.items()}
