import io
import json
import math
import random
from itertools import permutations
from pathlib import Path

import pytest
import torch
from torch.optim import lr_scheduler

from sparsewire.trackers import (
    CosineTracker,
    CyclicalTracker,
    FactorTracker,
    FixedTracker,
    LinearTracker,
    MultiFactorTracker,
    PolynomialTracker,
    TrackerLR,
    WarmUpMode,
    WarmUpTracker,
)

GOLDEN = Path(__file__).parents[2] / "shared/reference/trackers_djl.json"
golden = json.loads(GOLDEN.read_text()) if GOLDEN.exists() else {"cases": [], "invalid": []}

NAMES = {
    **dict.fromkeys(["learning_rate", "base_learning_rate", "value", "base_value"], "base_lr"),
    **dict.fromkeys(["warm_up_begin_learning_rate", "warm_up_begin_value"], "warmup_begin_lr"),
    **dict.fromkeys(["final_value", "end_learning_rate"], "final_lr"),
    "stop_factor_learning_rate": "stop_lr",
    "warm_up_steps": "warmup_steps",
    "warm_up_mode": "warmup_mode",
    "decay_steps": "max_updates",
    "max_value": "max_lr",
    "step_size_up": "step_up",
    "step_size_down": "step_down",
}
KINDS = {
    "fixed": FixedTracker,
    "factor": FactorTracker,
    "multi_factor": MultiFactorTracker,
    "linear": LinearTracker,
    "cosine": CosineTracker,
    "polynomial_decay": PolynomialTracker,
    "cyclical": CyclicalTracker,
}


def counterpart(case, api):
    """Our tracker for a DJL one, by the table in docs/trackers.md."""
    kind, options = case["kind"], {NAMES.get(name, name): value for name, value in case["params"].items()}
    if kind == "warm_up":
        return WarmUpTracker(counterpart(options.pop("main_tracker"), api), **options)
    if kind == "fixed_per_var":
        return FixedTracker(options["values"].get(case["parameter_id"], options["default_value"]))
    if kind == "factor" and api != "v0.6.0":
        base, factor, last = options["base_lr"], options["factor"], options.get("max_updates", math.inf)
        if "min_value" in options:
            last = math.floor(math.log(options["min_value"] / base, factor) + 0.5)
        tracker = FactorTracker(base, step=1, factor=factor, stop_lr=base * factor**last)
        return lambda t: tracker(t + 1)
    if kind == "linear" and "max_lr" in options:
        options["max_updates"] = math.floor((options.pop("max_lr") - options["base_lr"]) / options["slope"] + 0.5)
    if kind == "linear" and "min_value" in options:
        options["max_updates"] = -math.floor((options["base_lr"] - options.pop("min_value")) / options["slope"] + 0.5)
    if kind == "cosine":
        options.setdefault("final_lr", 0.01)
    return KINDS[kind](**options)


@pytest.mark.parametrize("case", golden["cases"], ids=lambda case: case["name"])
def test_matches_djl_in_any_order_of_asking(case):
    tracker = counterpart(case, case["api"])
    pairs = list(zip(case["num_update"], case["value"], strict=True))
    random.Random(0).shuffle(pairs)
    for t, value in pairs:
        assert tracker(t) == pytest.approx(value, rel=2e-5, abs=1e-12)


@pytest.mark.parametrize(
    "case",
    [case for case in golden["invalid"] if case["api"] == "v0.6.0" and not case["name"].endswith("steps_single")],
    ids=lambda case: case["name"],
)
def test_rejects_what_djl_rejects(case):
    with pytest.raises((ValueError, TypeError)):
        counterpart(case, case["api"])


@pytest.mark.parametrize(
    ("kind", "options", "named"),
    [
        (FixedTracker, {"base_lr": -1}, "base_lr"),
        (FixedTracker, {"base_lr": math.nan}, "base_lr"),
        (FixedTracker, {"warmup_steps": -1}, "warmup_steps"),
        (FixedTracker, {"warmup_begin_lr": math.inf}, "warmup_begin_lr"),
        (FixedTracker, {"warmup_mode": "steep"}, "LINEAR, CONSTANT"),
        (FactorTracker, {"step": 1.5}, "step"),
        (FactorTracker, {"step": 1, "factor": -0.5}, "factor"),
        (FactorTracker, {"step": 1, "stop_lr": -1}, "stop_lr"),
        (MultiFactorTracker, {"steps": []}, "steps"),
        (CosineTracker, {"max_updates": 5, "warmup_steps": 5}, "includes the warm-up"),
        (CosineTracker, {"max_updates": 5, "final_lr": 1}, "final_lr"),
        (PolynomialTracker, {"max_updates": 5, "power": 0}, "power"),
        (LinearTracker, {"slope": math.nan}, "slope"),
        (CyclicalTracker, {"base_lr": 0.1, "max_lr": 0.01}, "max_lr"),
        (CyclicalTracker, {"step_up": 0}, "step_up"),
        (CyclicalTracker, {"gamma": 1.5}, "gamma"),
        (WarmUpTracker, {"main": 0.1}, "function"),
    ],
)
def test_meaningless_settings_are_named(kind, options, named):
    with pytest.raises(ValueError, match=named):
        kind(**options)


@pytest.mark.parametrize("seed", range(5))
def test_own_warm_up_equals_the_wrapper(seed):
    rng = random.Random(seed)
    warmup = {
        "warmup_steps": rng.randrange(20),
        "warmup_begin_lr": rng.random(),
        "warmup_mode": rng.choice([*WarmUpMode]),
    }
    length = rng.randrange(1, 40)
    for kind, options in [(CosineTracker, {}), (PolynomialTracker, {"power": 2}), (LinearTracker, {"slope": 0.1})]:
        own = kind(0.3, max_updates=length + warmup["warmup_steps"], **options, **warmup)
        wrapped = WarmUpTracker(kind(0.3, max_updates=length, **options), **warmup)
        assert [own(t) for t in range(80)] == pytest.approx([wrapped(t) for t in range(80)])


def test_cyclical_scale_sees_cycle_and_update():
    tracker = CyclicalTracker(0, max_lr=1, step_up=2, scale=lambda cycle, t: 100 * cycle + t, warmup_steps=10)
    assert [tracker(12), tracker(16)] == [102, 206]


def sgd(groups=1, lr=1.0):
    return torch.optim.SGD([{"params": [torch.zeros(1, requires_grad=True)]} for _ in range(groups)], lr)


def rates(scheduler, count):
    used = []
    for _ in range(count):
        used.append([float(group["lr"]) for group in scheduler.optimizer.param_groups])
        scheduler.optimizer.step()
        scheduler.step()
    return used


def test_agrees_with_torch_schedulers():
    ours = rates(
        TrackerLR(sgd(2), [FactorTracker(1, step=3, factor=0.5), MultiFactorTracker(1, steps=[4], factor=0.5)]), 9
    )
    assert [row[:1] for row in ours] == rates(lr_scheduler.StepLR(sgd(), 3, 0.5), 9)
    assert [row[1:] for row in ours] == rates(lr_scheduler.MultiStepLR(sgd(), [4], 0.5), 9)


@pytest.mark.parametrize("tensor_rate", [False, True])
@pytest.mark.parametrize(
    "order",
    [order for order in permutations(["build", "load", "optimizer"]) if order.index("build") < order.index("load")],
)
def test_resumes_in_any_order(order, tensor_rate):
    trackers = [CosineTracker(0.5, max_updates=12, warmup_steps=3), lambda t: 1 / t]

    def optimizer():
        return sgd(2, torch.tensor(1.0)) if tensor_rate else sgd(2)

    first = TrackerLR(optimizer(), trackers[0] if tensor_rate else trackers)
    rates(first, 5)
    torch.save([first.optimizer.state_dict(), first.state_dict()], file := io.BytesIO())
    optimizer_state, state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    fresh = optimizer()
    for action in order:
        if action == "build":
            second = TrackerLR(fresh, first.tracker)
        elif action == "load":
            second.load_state_dict(state)
        else:
            fresh.load_state_dict(optimizer_state)
    assert second.get_last_lr() == pytest.approx([float(rate) for rate in first.get_last_lr()])
    assert rates(second, 10) == rates(first, 10)


def test_one_tracker_serves_groups_added_later():
    scheduler = TrackerLR(sgd(), lambda t: t)
    scheduler.optimizer.add_param_group({"params": [torch.zeros(1, requires_grad=True)]})
    assert rates(scheduler, 2)[1] == [2, 2]


def test_scheduler_refuses_wrong_trackers_and_rates():
    with pytest.raises(ValueError, match="1 trackers for 2"):
        TrackerLR(sgd(2), [FixedTracker()])
    with pytest.raises(TypeError, match="function"):
        TrackerLR(sgd(), 0.1)
    with pytest.raises(ValueError, match="update 3"):
        rates(TrackerLR(sgd(), LinearTracker(1, slope=-0.4)), 5)
