"""The benchmarks' peers against plain arithmetic, and the race's search against curves with known answers."""

import json
import math
from dataclasses import replace

import pytest
import torch

from benchmarks.measure import Link, Method, pace
from benchmarks.network import Network, available
from benchmarks.race.report import Heat, draw, print_tables, verdict
from benchmarks.race.runs import OURS, FreeRuns, Run, Runs
from benchmarks.race.search import SEARCHES, Race
from benchmarks.workloads import WORKLOADS, sgd

needs_namespaces = pytest.mark.skipif(not available(), reason="needs root and iproute2")


def linear():
    return torch.nn.Linear(200, 50)


def plain_sgd(model, lr):
    return sgd(model, lr, momentum=0)


def noise(rank, workers, seed):
    generator = torch.Generator().manual_seed(rank)
    while True:
        yield torch.randn(4, 200, generator=generator), torch.randint(50, (4,), generator=generator)


def constant(progress):
    return 1.0


TINY = replace(WORKLOADS["cnn"], build=linear, optimizer=plain_sgd, batches=noise, rate=constant)


def weights_after_five_steps(methods):
    weights = []
    for method in methods:
        peer = method.start(TINY)
        for step in range(5):
            peer.step(0.5, last=step == 4)
        weights.append(peer.model.weight.detach())
    return weights


def large_batch_weights(periods):
    model, streams = TINY.model(0), [noise(rank, 2, 0) for rank in range(2)]
    optimizer = TINY.optimizer(model, TINY.lr)
    for period in periods:
        optimizer.zero_grad()
        torch.stack([TINY.loss(model, next(stream)) for stream in streams * period]).mean().backward()
        optimizer.step()
    return model.weight.detach()


@pytest.mark.netns
@needs_namespaces
def test_peers_equal_one_process_with_a_large_batch():
    cases = [
        (Method("ddp"), [1] * 5, 1e-6),
        (Method("ddp", {"period": 3}), [3, 2], 1e-6),
        (Method("fp16"), [1] * 5, 1e-4),
        (Method("powersgd", {"rank": 8}), [1] * 5, 1e-4),  # The gradient of eight samples has rank 8.
        (Method("local-sgd"), [1] * 5, 1e-6),
        (Method("diloco", {"outer": (1.0, 0.0)}), [1] * 5, 1e-4),
    ]
    with Network(2) as network:
        results = network.run(weights_after_five_steps, [method for method, _, _ in cases])
    for (method, periods, tolerance), first, second in zip(cases, *results, strict=True):
        assert torch.equal(first, second), method
        torch.testing.assert_close(first, large_batch_weights(periods), atol=tolerance, rtol=0)


def layouts_after_averaging():
    peers = [Method(name).start(WORKLOADS["alexnet"]) for name in ("none", "local-sgd", "diloco")]
    for peer in peers[1:]:
        peer.average()
    return [[(parameter.is_contiguous(), parameter.tolist()) for parameter in p.model.parameters()] for p in peers]


@pytest.mark.netns
@needs_namespaces
def test_averaging_keeps_channels_last_weights_as_they_are():
    with Network(2) as network:
        (untouched, *averaged), _ = network.run(layouts_after_averaging)
    assert not all(contiguous for contiguous, _ in untouched)
    assert averaged == [untouched] * 2


@pytest.mark.netns
@needs_namespaces
def test_a_step_costs_the_bytes_and_the_time_that_it_must():
    step = pace(TINY, Method.parse("local-sgd:period=2"), 2, Link.parse("8"), 0.3)
    assert step.sent == pytest.approx(10_050 * 4 / 2, rel=0.2)
    assert step.seconds > 0.8 * step.sent / 1e6


class KnownRuns(Runs):
    """Loss falls as one over the root of the useful steps. A step takes 1 s and an exchange 8 s more."""

    def run(self, method, steps, repeat=0):
        useful = steps / method.settings.get("period", 1) ** 0.1 * (1 if method.settings.get("lr", 1) == 1 else 0.5)
        seconds = steps if method == OURS else self.seconds(method, steps)
        return Run(steps, seconds, 100 / useful**0.5, [20, 15, 100 / useful**0.5])

    def _step(self, method, link, repeat=0):
        return 1 if link == Link() else 9


def test_the_search_finds_the_best_setting_and_its_ratio(tmp_path, capsys):
    race = Race(KnownRuns(TINY, 4, Link(100), 0, tmp_path), 3000)
    peers = {peer: race.search(SEARCHES[peer], tries=9) for peer in ("ddp", "local-sgd")}
    assert peers["ddp"][0].ratio == pytest.approx(9)
    assert peers["local-sgd"][0].method.settings == {"period": 100, "lr": 1}
    assert peers["local-sgd"][0].ratio == pytest.approx(1.08 * 100**0.1)
    assert all(cell.method.settings["period"] > 3 for cell in peers["local-sgd"])
    short = race.cell(Method("local-sgd", {"period": 100, "lr": 2}))
    assert short.to_target == math.inf
    assert short.ratio == pytest.approx(2 * 1.08 * 100**0.1)

    heat = Heat("known", 4, Link(100), race.ours, peers)
    assert verdict(heat._replace(peers={"ddp": peers["ddp"]})) == "met"
    assert verdict(heat._replace(link=Link(1000))) == "met"
    print_tables([heat])
    assert "| 9.00 | 1.71 | missed: local-sgd needs 1.71T |" in capsys.readouterr().out
    draw([heat], tmp_path / "race.png")
    assert (tmp_path / "race.png").read_bytes().startswith(b"\x89PNG")


class OverfittingRuns(KnownRuns):
    """Peers reach sparsewire's loss in 1.5 times its steps, and are worse again after that."""

    def run(self, method, steps, repeat=0):
        loss = 1.0 if method == OURS and steps == 1000 else 1 + abs(steps - 1500) / 20_000
        return Run(steps, steps, loss, [loss])

    def _step(self, method, link, repeat=0):
        return 1


def test_a_peer_that_overfits_in_its_long_run_is_credited_with_a_shorter_one(tmp_path):
    race = Race(OverfittingRuns(TINY, 4, Link(100), 0, tmp_path), 1000)
    assert race.cell(Method("ddp")).to_target == math.inf
    (cell,) = race.search(SEARCHES["ddp"], tries=1)
    assert (cell.run.steps, cell.to_target, cell.ratio) == pytest.approx((1500, 1.5, 1.5))


def test_repeats_are_averaged_on_both_sides(tmp_path):
    for suffix, seconds, loss, step in ("", 10, 2.0, 0.1), ("_repeat_1", 14, 1.0, 0.3):
        run = {"seconds": seconds, "loss": loss, "curve": [3, loss]}
        (tmp_path / f"sparsewire_100_Mbits_50_steps_seed_0{suffix}.json").write_text(json.dumps(run))
        (tmp_path / f"none_100_Mbits_quiet_step{suffix}.json").write_text(json.dumps(step))
    runs = Runs(TINY, 4, Link(100), 0, tmp_path, repeats=2)
    assert runs.ours(50) == Run(50, 12, 1.5, [3, 1.5])
    assert runs.seconds(Method("none"), 50) == pytest.approx(10)


def test_a_short_run_first_tries_averaging_once(tmp_path):
    (cell,) = Race(KnownRuns(TINY, 2, Link(100), 0, tmp_path), 60).search(SEARCHES["diloco"], tries=1)
    assert cell.method.settings == {"period": 300, "outer": (1.0, 0.0)}


def test_free_sharing_has_the_loss_of_ddp_and_the_time_of_no_exchange(tmp_path):
    (tmp_path / "ddp_unshaped_50_steps_seed_0.json").write_text(json.dumps({"seconds": 9, "loss": 2, "curve": [3]}))
    (tmp_path / "ddp_100_Mbits_step.json").write_text(json.dumps(4))
    (tmp_path / "none_100_Mbits_quiet_step.json").write_text(json.dumps(0.5))
    assert FreeRuns(TINY, 4, Link(100), 0, tmp_path).ours(50) == Run(50, 25, 2, [3])


def test_a_kept_measurement_is_not_made_again(tmp_path):
    (tmp_path / "ddp_100_Mbits_step.json").write_text(json.dumps(0.25))
    assert Runs(TINY, 4, Link(100), 0, tmp_path).seconds(Method("ddp"), 8) == 2
