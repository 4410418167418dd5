"""Learning-rate schedules as pure functions of the update number, after DJL's trackers.

`tracker(t)` is the rate of update `t`, and the first update is number 1. Any function of `t` serves as a tracker.
"""

import math
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from enum import auto
from itertools import pairwise
from numbers import Real
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from sparsewire._enums import Named

Schedule = Callable[[int], float]


class WarmUpMode(Named):
    LINEAR = auto()
    """Ramp from `warmup_begin_lr` to the tracker's starting rate."""
    CONSTANT = auto()
    """Stay at `warmup_begin_lr`."""


class CyclicalMode(Named):
    TRIANGULAR = auto()
    """Every peak reaches `max_lr`."""
    TRIANGULAR2 = auto()
    """Each cycle is half as high as the one before."""
    EXP_RANGE = auto()
    """The height shrinks by `gamma` on every update."""


def _check(name: str, value: Any, low: float = 0, high: float = math.inf, *, whole: bool = False) -> None:
    if not (isinstance(value, Real) and math.isfinite(value) and low <= float(value) <= high) or (whole and value % 1):
        bounds = f" from {low} to {high}" if high < math.inf else f" of at least {low}" if low > -math.inf else ""
        raise ValueError(f"{name} must be a {'whole' if whole else 'finite'} number{bounds}, not {value!r}")


@dataclass(frozen=True, kw_only=True)
class Tracker(ABC):
    """A schedule with a warm-up, which covers the updates `t < warmup_steps`."""

    warmup_steps: int = 0
    warmup_begin_lr: float = 0.0
    warmup_mode: WarmUpMode | str = WarmUpMode.LINEAR

    def __post_init__(self) -> None:
        _check("warmup_steps", self.warmup_steps, whole=True)
        _check("warmup_begin_lr", self.warmup_begin_lr)
        object.__setattr__(self, "warmup_mode", WarmUpMode(self.warmup_mode))

    def __call__(self, t: int) -> float:
        if t < 0:
            raise ValueError(f"an update number cannot be negative: {t}")
        if t >= self.warmup_steps:
            return self._rate(t)
        ramp = t / self.warmup_steps if self.warmup_mode is WarmUpMode.LINEAR else 0.0
        return self.warmup_begin_lr + (self._start() - self.warmup_begin_lr) * ramp

    @abstractmethod
    def _start(self) -> float:
        """The rate that the warm-up aims at."""

    @abstractmethod
    def _rate(self, t: int) -> float:
        """The rate of an update after the warm-up."""


@dataclass(frozen=True)
class WarmUpTracker(Tracker):
    """A warm-up in front of any function: it ramps to `main(0)`, and then gives `main(t - warmup_steps)`."""

    main: Schedule

    def __post_init__(self) -> None:
        super().__post_init__()
        if not callable(self.main):
            raise ValueError(f"main must be a function of the update number, not {self.main!r}")

    def _start(self) -> float:
        return self.main(0)

    def _rate(self, t: int) -> float:
        return self.main(t - self.warmup_steps)


@dataclass(frozen=True)
class _FromBase(Tracker):
    base_lr: float = 0.01

    def __post_init__(self) -> None:
        super().__post_init__()
        _check("base_lr", self.base_lr)

    def _start(self) -> float:
        return self.base_lr


@dataclass(frozen=True)
class FixedTracker(_FromBase):
    """`base_lr` on every update."""

    def _rate(self, t: int) -> float:
        return self.base_lr


@dataclass(frozen=True, kw_only=True)
class FactorTracker(_FromBase):
    """`base_lr`, multiplied by `factor` after every `step` updates, but not to below `stop_lr`.

    Updates are counted from the start of the warm-up, so decays that fall due during it all land at its end.
    """

    step: int
    factor: float = 1.0
    stop_lr: float = 1e-8

    def __post_init__(self) -> None:
        super().__post_init__()
        _check("step", self.step, 1, whole=True)
        _check("factor", self.factor, 0, 1)
        _check("stop_lr", self.stop_lr)

    def _rate(self, t: int) -> float:
        decays = (t - 1) // self.step
        return max(self.stop_lr, self.base_lr * self.factor**decays) if decays > 0 else self.base_lr


@dataclass(frozen=True, kw_only=True)
class MultiFactorTracker(_FromBase):
    """`base_lr`, multiplied by `factor` after each update in `steps`, which count from the start of the warm-up."""

    steps: Sequence[int]
    factor: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "steps", tuple(self.steps))
        for step in self.steps:
            _check("each of steps", step, 1, whole=True)
        if not self.steps or any(a >= b for a, b in pairwise(self.steps)):
            raise ValueError(f"steps must hold at least one update number and increase strictly, not {self.steps}")
        _check("factor", self.factor, 0, 1)

    def _rate(self, t: int) -> float:
        return self.base_lr * self.factor ** bisect_left(self.steps, t)


@dataclass(frozen=True, kw_only=True)
class _ToFinal(_FromBase):
    max_updates: int
    final_lr: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        _check("max_updates, which includes the warm-up,", self.max_updates, self.warmup_steps + 1, whole=True)
        _check("final_lr", self.final_lr)

    def _rate(self, t: int) -> float:
        progress = min(1.0, (t - self.warmup_steps) / (self.max_updates - self.warmup_steps))
        return self.final_lr + (self.base_lr - self.final_lr) * self._remaining(progress)

    @abstractmethod
    def _remaining(self, progress: float) -> float:
        """Falls from 1 to 0 as `progress` goes from 0 to 1."""


@dataclass(frozen=True, kw_only=True)
class CosineTracker(_ToFinal):
    """Half a cosine from `base_lr`, at the end of the warm-up, down to `final_lr` at update `max_updates` and after."""

    def __post_init__(self) -> None:
        super().__post_init__()
        _check("final_lr", self.final_lr, 0, self.base_lr)

    def _remaining(self, progress: float) -> float:
        return (1 + math.cos(math.pi * progress)) / 2


@dataclass(frozen=True, kw_only=True)
class PolynomialTracker(_ToFinal):
    """From `base_lr`, at the end of the warm-up, to `final_lr` at update `max_updates` and after.

    The gap to `final_lr` shrinks as `(1 - progress) ** power`, so the default power gives a straight line.
    """

    power: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        _check("power", self.power)
        if not self.power:
            raise ValueError("power must be above 0")

    def _remaining(self, progress: float) -> float:
        return (1 - progress) ** self.power


@dataclass(frozen=True, kw_only=True)
class LinearTracker(_FromBase):
    """`base_lr` plus `slope` for each update after the warm-up, until update `max_updates` if there is one."""

    slope: float
    max_updates: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        _check("slope", self.slope, -math.inf)
        if self.max_updates is not None:
            _check("max_updates, which includes the warm-up,", self.max_updates, self.warmup_steps + 1, whole=True)

    def _rate(self, t: int) -> float:
        return self.base_lr + self.slope * (min(t, self.max_updates or t) - self.warmup_steps)


@dataclass(frozen=True)
class CyclicalTracker(_FromBase):
    """Triangles from `base_lr` to `max_lr` and back, starting at the end of the warm-up (Smith, arXiv:1506.01186)."""

    base_lr: float = 0.001
    _: KW_ONLY
    max_lr: float = 0.006
    step_up: int = 2000
    step_down: int | None = None
    """`step_up` if not given."""
    mode: CyclicalMode | str = CyclicalMode.TRIANGULAR
    gamma: float = 1.0
    scale: Callable[[int, int], float] | None = None
    """Replaces `mode`: the height as a function of the cycle (from 1) and of the updates since the warm-up."""

    def __post_init__(self) -> None:
        super().__post_init__()
        _check("max_lr", self.max_lr, self.base_lr)
        _check("step_up", self.step_up, 1, whole=True)
        _check("step_down", self.step_down or 0, whole=True)
        _check("gamma", self.gamma, 0, 1)
        object.__setattr__(self, "mode", CyclicalMode(self.mode))

    def _rate(self, t: int) -> float:
        t -= self.warmup_steps
        up, down = self.step_up, self.step_down or self.step_up
        cycle, phase = divmod(t, up + down)
        height = phase / up if phase < up else (up + down - phase) / down
        if self.scale is not None:
            height *= self.scale(cycle + 1, t)
        elif self.mode is CyclicalMode.TRIANGULAR2:
            height *= 0.5**cycle
        elif self.mode is CyclicalMode.EXP_RANGE:
            height *= self.gamma**t
        return self.base_lr + (self.max_lr - self.base_lr) * height


class TrackerLR(LRScheduler):
    """A tracker, or a list with one for each parameter group, as a torch scheduler. Step it after the optimizer.

    The tracker gives the rate itself, so the rate that the optimizer was built with plays no part. A checkpoint holds
    only the number of updates made, and loading it sets the optimizer's rates: the two may be built and loaded in any
    order.
    """

    def __init__(self, optimizer: Optimizer, tracker: Schedule | Sequence[Schedule]) -> None:
        if not callable(tracker) and not (isinstance(tracker, Sequence) and all(map(callable, tracker))):
            raise TypeError(f"tracker must be a function of the update number, or a list of them, not {tracker!r}")
        self.tracker = tracker
        super().__init__(optimizer)

    def get_lr(self) -> list[float | Tensor]:
        groups, t = len(self.optimizer.param_groups), self.last_epoch + 1
        trackers = [self.tracker] * groups if callable(self.tracker) else self.tracker
        if len(trackers) != groups:
            raise ValueError(f"got {len(trackers)} trackers for {groups} parameter groups")
        rates: list[float | Tensor] = [float(tracker(t)) for tracker in trackers]
        for rate in rates:
            _check(f"the rate of update {t}", rate)
        return rates

    def state_dict(self) -> dict[str, Any]:
        return {"last_epoch": self.last_epoch}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.last_epoch = state_dict["last_epoch"]
        self._last_lr = self.get_lr()
        for group, rate in zip(self.optimizer.param_groups, self._last_lr, strict=True):
            if isinstance(group["lr"], Tensor):  # Compiled and graph-captured optimizers hold on to this tensor.
                group["lr"].fill_(rate)
            else:
                group["lr"] = rate
