"""The learning-rate schedule that the command's options describe."""

from typing import Any

from torch.optim import Optimizer

from sparsewire import trackers
from sparsewire.recipes.options import TRACKERS, Options


def make_tracker(options: Options, rate: float, steps: int) -> trackers.Tracker:
    name = (options.tracker or "fixed").lower().replace("_", "-").replace("multifactor", "multi-factor")
    if name not in TRACKERS:
        raise ValueError(f"--tracker must be one of {', '.join(TRACKERS)}, not {options.tracker!r}")
    for stray in options.given("decay_at", "factor", "final_lr", "power").keys() - TRACKERS[name]:
        raise ValueError(f"--{stray.replace('_', '-')} has no effect on the {name} tracker")
    if len(options.decay_at or ()) > 1 and name != "multi-factor":
        raise ValueError(f"the {name} tracker takes one --decay-at")
    common: dict[str, Any] = {"warmup_steps": steps // 20}
    common |= options.given("warmup_steps", "warmup_begin_lr", "warmup_mode")
    if common["warmup_steps"] > steps:
        raise ValueError(f"--warmup-steps is {common['warmup_steps']}, but the whole run has {steps} steps")
    lowest, factor = options.final_lr or 0.0, 0.1 if options.factor is None else options.factor
    third = steps // 3 + 1
    if name == "fixed":
        return trackers.FixedTracker(rate, **common)
    if name == "factor":
        step = (options.decay_at or [third])[0]
        return trackers.FactorTracker(rate, step=step, factor=factor, stop_lr=lowest, **common)
    if name == "multi-factor":
        milestones = options.decay_at or sorted({max(1, steps // 2), max(1, steps * 3 // 4)})
        return trackers.MultiFactorTracker(rate, steps=milestones, factor=factor, **common)
    if name == "cyclical":
        half = (options.decay_at or [max(1, (steps - common["warmup_steps"]) // 4)])[0]
        return trackers.CyclicalTracker(lowest, max_lr=rate, step_up=half, **common)
    common |= {"max_updates": steps + 1, "final_lr": lowest}  # The last step should still move.
    if name == "cosine":
        return trackers.CosineTracker(rate, **common)
    power = 1.0 if name == "linear" else 2.0 if options.power is None else options.power
    return trackers.PolynomialTracker(rate, power=power, **common)


class Schedule(trackers.TrackerLR):
    """A checkpoint holds its length too: `fit` goes on counting in the steps of the workers that a run began with."""

    def __init__(self, optimizer: Optimizer, options: Options, steps: int) -> None:
        self._options, self._steps = options, steps
        self.rates = [options.lr or float(group.get("initial_lr", group["lr"])) for group in optimizer.param_groups]
        super().__init__(optimizer, self._trackers())

    def _trackers(self) -> list[trackers.Tracker]:
        return [make_tracker(self._options, rate, self._steps) for rate in self.rates]

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"steps": self._steps}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._steps = state_dict["steps"]
        self.tracker = self._trackers()
        super().load_state_dict(state_dict)
