"""The race's measurements, each made once and kept as JSON."""

import json
import math
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.measure import Link, Method, pace, train
from benchmarks.workloads import Workload

OURS = Method("sparsewire")
_NEVER = 10**9


class Run(NamedTuple):
    steps: int
    seconds: float
    loss: float
    curve: list[float]


@dataclass(frozen=True)
class Runs:
    """One workload on one link. Measurements that do not depend on the link are shared through `folder`."""

    workload: Workload
    workers: int
    link: Link
    seed: int
    folder: Path
    repeats: int = 1

    def ours(self, steps: int) -> Run:
        """The mean of sparsewire's runs. Each is followed by a timing of the peers' quiet step, as machines drift."""
        runs = []
        for repeat in range(self.repeats):
            runs.append(self.run(OURS, steps, repeat))
            self._step(Method("none"), Link(), repeat)
        _, seconds, loss, curve = (np.mean(values, 0).tolist() for values in zip(*runs, strict=True))
        return Run(steps, seconds, loss, curve)

    def run(self, method: Method, steps: int, repeat: int = 0) -> Run:
        """A whole run, annealed over `steps`, with its time on this link."""
        trained = Method("ddp", method.settings) if method.name == "fp16" else method
        link = self.link if method == OURS else Link()
        workers = 1 if method.name == "none" else self.workers
        result = self._kept(
            f"{trained} {link} {steps} steps seed {self.seed}",
            lambda: train(self.workload, trained, workers, link, steps, self.seed),
            repeat,
        )
        seconds = result["seconds"] if method == OURS else self.seconds(method, steps)
        return Run(steps, seconds, result["loss"] if math.isfinite(result["loss"]) else math.inf, result["curve"])

    def seconds(self, peer: Method, steps: float) -> float:
        """What `steps` steps of a lockstep peer take on this link."""
        if peer.name == "none":
            return steps * self._alone()
        costly = {name: value for name, value in peer.settings.items() if name == "rank"}
        loud = self._step(Method(peer.name, costly), self.link)
        exchanges = math.ceil(steps / peer.settings.get("period", 1))
        if exchanges >= steps:
            return steps * loud
        quiet = self._step(Method("ddp", {"period": _NEVER}), Link()) if peer.name == "ddp" else self._alone()
        return exchanges * loud + (steps - exchanges) * quiet

    def _alone(self) -> float:
        return statistics.fmean(self._step(Method("none"), Link(), repeat) for repeat in range(self.repeats))

    def _step(self, method: Method, link: Link, repeat: int = 0) -> float:
        """Steps with no exchange count most. They are timed anew for each link, since a machine's speed drifts."""
        name, seconds = ("quiet step", 5.0) if link == Link() else ("step", 1.0)
        return self._kept(
            f"{method} {self.link} {name}",
            lambda: pace(self.workload, method, self.workers, link, seconds, period=1).seconds,
            repeat,
        )

    def _kept(self, name: str, measure: Callable[[], Any], repeat: int) -> Any:
        name += f" repeat {repeat}" if repeat else ""
        path = self.folder / f"{'_'.join(name.replace('/', '').replace(':', ' ').split())}.json"
        if not path.exists():
            start = time.monotonic()
            self.folder.mkdir(parents=True, exist_ok=True)
            path.with_suffix(".part").write_text(json.dumps(measure()))
            path.with_suffix(".part").replace(path)
            print(f"{self.folder.name}: {name} ({time.monotonic() - start:.0f} s)", file=sys.stderr)
        return json.loads(path.read_text())


class FreeRuns(Runs):
    """In sparsewire's place, DDP's loss in the time of steps with no exchange: sharing that is exact and free."""

    def run(self, method: Method, steps: int, repeat: int = 0) -> Run:
        if method != OURS:
            return super().run(method, steps, repeat)
        return super().run(Method("ddp"), steps)._replace(seconds=self.seconds(Method("none"), steps))
