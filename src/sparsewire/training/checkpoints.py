"""Checkpoint files, and the folder that holds them.

A file is one line of text, `sparsewire-checkpoint CRC JSON`, followed by one worker's state as `packing` writes it.
CRC is the CRC-32 of the JSON, which gives the format version, the `Label`, the run's identity and the state's CRC-32.
"""

import json
import logging
import os
import zlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, BinaryIO

from sparsewire.packing import pack

VERSION = 1
_MAGIC = b"sparsewire-checkpoint"
_LONGEST_HEADER = 2**26
_KEPT = 2
_LOG = logging.getLogger(__name__)


class CheckpointError(ValueError):
    """The output folder holds something that this run can neither resume nor overwrite."""


class _Damaged(Exception):
    pass


@dataclass(frozen=True, kw_only=True)
class Label:
    """Whose state a file holds, and from when."""

    job_steps: int
    """Steps that all workers had taken together."""
    lineage: str
    """Shared by the workers of one start, and by later starts that repeat it bit for bit."""
    rank: int
    workers: int
    agreed: bool
    """Whether every worker was to save at this point, as opposed to one saving what it had when a peer was lost."""
    finished: bool = False

    @property
    def name(self) -> str:
        kind = "-final" if self.finished else "" if self.agreed else "-rescued"
        return f"{self.job_steps:09d}{kind}-{self.lineage}-rank{self.rank}of{self.workers}.ckpt"


class Folder:
    """The checkpoints of one run. Other workers may be using the same folder."""

    def __init__(self, path: Path, identity: Mapping[str, Any]) -> None:
        self.path = path
        self.damaged: list[Path] = []
        self._identity = json.loads(json.dumps(identity, default=str))
        self._paths: dict[Label, Path] = {}

    def open(self) -> None:
        """Make the folder, and clear away what a kill during a write left behind."""
        self.path.mkdir(parents=True, exist_ok=True)
        for partial in self.path.glob("*.partial"):
            partial.unlink(missing_ok=True)

    def labels(self) -> list[Label]:
        """What the folder holds that is not known to be damaged. Raises if any of it belongs to another run."""
        self._paths = {}
        for path in sorted(set(self.path.glob("*.ckpt")) - set(self.damaged)):
            try:
                with path.open("rb") as file:
                    self._paths[Label(**self._header(file)["label"])] = path
            except FileNotFoundError:
                pass  # A worker that shares the folder has just pruned it.
            except _Damaged as error:
                self._reject(path, error)
        return list(self._paths)

    def read(self, label: Label) -> bytes | None:
        """The packed state, or None if it turns out to be damaged."""
        try:
            with self._paths[label].open("rb") as file:
                header, state = self._header(file), file.read()
            if len(state) != header["bytes"]:
                raise _Damaged(f"it holds {len(state)} of {header['bytes']} bytes")
            if zlib.crc32(state) != header["crc"]:
                raise _Damaged("its checksum is wrong")
        except (_Damaged, OSError) as error:
            self._reject(self._paths[label], error)
            return None
        return state

    def set_damaged_aside(self) -> None:
        for path in self.damaged:
            with suppress(OSError):
                path.rename(path.with_suffix(".damaged"))
        self.damaged = []

    def save(self, label: Label, state: Any) -> bool:
        """Write a checkpoint, whole or not at all, and prune old ones. A failure is a warning: training can go on."""
        body = pack(state)
        fields = {"version": VERSION, "label": asdict(label), "bytes": len(body), "crc": zlib.crc32(body)}
        header = json.dumps(fields | {"identity": self._identity}).encode()
        partial = self.path / f"{label.name}.partial"
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            present = self.labels()
            with partial.open("wb") as file:
                file.write(b"%s %08x %s\n" % (_MAGIC, zlib.crc32(header), header))
                file.write(body)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(self.path / label.name)
            _sync_folder(self.path)
            for old in _superseded(label, present):
                self._paths[old].unlink(missing_ok=True)
        except OSError as error:
            _LOG.warning("Cannot save a checkpoint in %s (%s). The last good one stays.", self.path, error)
            return False
        finally:
            with suppress(OSError):
                partial.unlink()
        return True

    def _header(self, file: BinaryIO) -> dict[str, Any]:
        line = file.readline(_LONGEST_HEADER)
        text = line[len(_MAGIC) + 10 : -1]
        if line != b"%s %08x %s\n" % (_MAGIC, zlib.crc32(text), text):
            raise _Damaged("its header is unreadable")
        header = json.loads(text)
        if header["version"] != VERSION:
            raise CheckpointError(
                f"{file.name} has format version {header['version']}, and this sparsewire reads version {VERSION}"
            )
        theirs, ours = header["identity"], self._identity
        if differences := [
            f"{key} was {theirs.get(key)!r:.100} and is now {ours.get(key)!r:.100}"
            for key in theirs | ours
            if theirs.get(key) != ours.get(key)
        ]:
            raise CheckpointError(
                f"{self.path.parent} holds a different run ({'; '.join(differences)}). "
                f"Choose another output folder, or delete {self.path}"
            )
        return header

    def _reject(self, path: Path, error: Exception) -> None:
        self.damaged.append(path)
        _LOG.warning("Checkpoint %s is damaged: %s. Falling back to the last good one.", path, error)


def _superseded(new: Label, present: list[Label]) -> list[Label]:
    """All but the two latest points in this worker's history. Points at which everyone saved are the last to go."""
    older = [
        label
        for label in present
        if label.job_steps < new.job_steps and (label.lineage != new.lineage or label.rank == new.rank)
    ]
    kept = sorted({(label.agreed, label.job_steps) for label in (*older, new)})[-_KEPT:]
    return [label for label in older if (label.agreed, label.job_steps) not in kept]


def _sync_folder(path: Path) -> None:
    """Make a rename survive a power cut, before older files are deleted on the strength of it."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
