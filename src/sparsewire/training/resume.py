"""Choosing the checkpoint that a job goes on from, and getting it to the workers that lack it."""

import uuid
from collections import defaultdict
from collections.abc import Collection
from dataclasses import asdict, dataclass
from typing import Any

from sparsewire.packing import unpack
from sparsewire.training.checkpoints import CheckpointError, Folder, Label
from sparsewire.training.team import Team


@dataclass(frozen=True, kw_only=True)
class Start:
    """Where this worker begins."""

    lineage: str
    label: Label | None = None
    state: Any = None
    position: Any = None
    """This worker's place in its data, if one was saved that still applies."""
    source: int | None = None
    """The rank that sent the state, if it did not come from this worker's own folder."""


def choose(available: Collection[Label], workers: int, lockstep: bool) -> tuple[list[Label], bool]:
    """The checkpoint for each rank, and whether they are a whole set that was saved together.

    The furthest checkpoint anywhere decides, whichever rank holds it. A run in lockstep goes back to the last whole
    set on the way there, from which it repeats itself exactly. With no whole set, all take that one checkpoint.
    """
    newest = max(available, key=lambda label: (label.job_steps, label.finished, label.agreed, -label.rank, label.name))
    sets: dict[tuple[int, bool], dict[int, Label]] = defaultdict(dict)
    for label in available:
        if label.agreed and (label.lineage, label.workers) == (newest.lineage, workers):
            sets[label.job_steps, label.finished][label.rank] = label
    for point in sorted(sets, reverse=True):
        if len(sets[point]) == workers and (newest in sets[point].values() or (lockstep and not newest.finished)):
            return [sets[point][rank] for rank in range(workers)], True
    return [newest] * workers, False


def find_start(team: Team, folder: Folder | None, lockstep: bool) -> Start:
    """A collective. Hosts may share a disk or not, and may have changed ranks since they saved."""
    fresh = team.gather(uuid.uuid4().hex[:8])[0]
    while any(held := _holdings(team, folder)):
        chosen, whole = choose(set().union(*held), team.workers, lockstep)
        sources = [
            rank if label in held[rank] else next(peer for peer in range(team.workers) if label in held[peer])
            for rank, label in enumerate(chosen)
        ]
        label, source = chosen[team.rank], sources[team.rank]
        outgoing = [wanted if sender == team.rank else None for wanted, sender in zip(chosen, sources, strict=True)]
        own = None if whole else _latest_of_rank(held[team.rank], label.lineage, team)
        files = _read(team, folder, {wanted for wanted in (*outgoing, own) if wanted})
        if files is None:
            continue
        sent = [files[wanted] if wanted and rank != team.rank else b"" for rank, wanted in enumerate(outgoing)]
        received = team.swap(sent)
        state = unpack(files[label] if source == team.rank else received[source])
        if (label.rank, label.workers) == (team.rank, team.workers):
            position = state["position"]
        else:
            position = unpack(files[own])["position"] if own else None
        if folder:
            folder.set_damaged_aside()
        return Start(
            lineage=label.lineage if whole and lockstep else fresh,
            label=label,
            state=state,
            position=position,
            source=None if source == team.rank else source,
        )
    return Start(lineage=fresh)


def _holdings(team: Team, folder: Folder | None) -> list[set[Label]]:
    """What each rank can read. One rank's trouble with its folder is raised on all."""
    report: dict[str, Any] = {"labels": [], "error": None, "damaged": None}
    if folder:
        try:
            folder.open()
            report["labels"] = [asdict(label) for label in folder.labels()]
        except (CheckpointError, OSError) as error:
            report["error"] = str(error)
        if folder.damaged:
            report["damaged"] = f"every checkpoint in {folder.path} is damaged; delete that folder to start again"
    reports = team.gather(report)
    for trouble in ["error"] if any(report["labels"] for report in reports) else ["error", "damaged"]:
        for rank in (team.rank, *range(team.workers)):
            if message := reports[rank][trouble]:
                raise CheckpointError(message if rank == team.rank else f"on rank {rank}: {message}")
    return [{Label(**fields) for fields in report["labels"]} for report in reports]


def _latest_of_rank(labels: set[Label], lineage: str, team: Team) -> Label | None:
    """The file with this worker's place in its data. With another number of workers, the shards are different."""
    own = (lineage, team.rank, team.workers)
    found = [label for label in labels if (label.lineage, label.rank, label.workers) == own]
    return max(found, key=lambda label: (label.job_steps, label.finished), default=None)


def _read(team: Team, folder: Folder | None, labels: set[Label]) -> dict[Label, bytes] | None:
    """This rank's share of the reading, or None if any rank found damage."""
    files = team.patiently(lambda: {label: data for label in labels if folder and (data := folder.read(label))})
    return files if all(team.gather(len(files) == len(labels))) else None
