import copy
import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import sparsewire as sw
from sparsewire.normalization import GradientNormalization as Mode
from sparsewire.normalization import attach_normalization, normalize_gradients_


@pytest.fixture
def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2))


def loss_of(model):
    return (model(torch.arange(12.0).view(3, 4) / 6) - 3).square().mean()


def closure_of(model, then=lambda: None):
    def closure():
        model.zero_grad()
        loss = loss_of(model)
        loss.backward()
        then()
        return loss

    return closure


def step_by_hand(model, mode, threshold):
    twin = copy.deepcopy(model)
    loss_of(twin).backward()
    norms = normalize_gradients_(twin, mode, threshold)
    torch.optim.SGD(twin.parameters(), 0.5).step()
    return twin.state_dict(), norms


@pytest.mark.parametrize("call", ["plain", "none", "positional", "keyword"])
def test_every_way_to_call_step(model, call):
    expected = step_by_hand(model, Mode.CLIP_L2_PER_LAYER, 0.1)
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    attached = attach_normalization(optimizer, model, "ClipL2PerLayer", 0.1)
    closure = closure_of(model)
    if call in ("plain", "none"):
        closure()
        optimizer.step() if call == "plain" else optimizer.step(None)
    else:
        assert (optimizer.step(closure) if call == "positional" else optimizer.step(closure=closure)) > 0
    assert_close((model.state_dict(), attached.norms), expected)


def test_each_evaluation_of_a_closure_is_normalized(model):
    twin = copy.deepcopy(model)
    by_hand = closure_of(twin, lambda: normalize_gradients_(twin, Mode.CLIP_L2_PER_LAYER))
    torch.optim.LBFGS(twin.parameters(), 0.1, max_iter=3).step(by_hand)
    optimizer = torch.optim.LBFGS(model.parameters(), 0.1, max_iter=3)
    attach_normalization(optimizer, model, Mode.CLIP_L2_PER_LAYER)
    optimizer.step(closure_of(model))
    assert_close(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize("mode", Mode)
@pytest.mark.parametrize("unscale", [False, True])
@pytest.mark.parametrize("fused", [False, True])
def test_grad_scaler_changes_nothing_and_still_skips_overflows(model, fused, unscale, mode):
    expected = step_by_hand(model, mode, 0.1)
    optimizer = torch.optim.SGD(model.parameters(), 0.5, fused=fused)
    attached = attach_normalization(optimizer, model, mode, 0.1)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024)
    for overflow in (True, False):
        optimizer.zero_grad()
        scaler.scale(loss_of(model)).backward()
        if overflow:
            model[0].bias.grad[0] = math.inf
        if unscale:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 512
    assert_close((model.state_dict(), attached.norms), expected)


def test_only_the_optimizers_parameters_until_removed(model):
    optimizer = torch.optim.SGD(model[0].parameters(), 0.0)
    attached = attach_normalization(optimizer, model, Mode.CLIP_L2_PER_PARAM_TYPE, 0.01, overrides={"2": 0.02})
    optimizer.step(closure_of(model))
    assert list(attached.norms) == ["0.weight", "0.bias"]
    assert model[2].bias.grad.norm() > 1
    optimizer.add_param_group({"params": model[2].parameters()})
    optimizer.load_state_dict(optimizer.state_dict())
    optimizer.step(closure_of(model))
    assert model[2].bias.grad.norm() == pytest.approx(0.02)
    attached.remove()
    optimizer.step(closure_of(model))
    assert model[2].bias.grad.norm() > 1


def test_mistakes_are_refused_when_attaching(model):
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    with pytest.raises(ValueError, match="names no module"):
        attach_normalization(optimizer, model, Mode.CLIP_L2_PER_LAYER, overrides={"head": 2})
    with pytest.raises(ValueError, match="none of the model's parameters"):
        attach_normalization(optimizer, copy.deepcopy(model), Mode.CLIP_L2_PER_LAYER)


def test_a_compiled_step(model):
    expected = step_by_hand(model, Mode.CLIP_L2_PER_LAYER, 0.1)
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    attached = attach_normalization(optimizer, model, Mode.CLIP_L2_PER_LAYER, 0.1)
    loss_of(model).backward()
    torch.compile(lambda: optimizer.step(), backend="eager")()
    assert_close((model.state_dict(), attached.norms), expected)


def train_shared(model):
    """The final weights when normalizing by hand, and when attached in each way."""
    results = {}
    for way in ("by hand", "outer", "inner", "outer closure", "outer scaled", "inner scaled"):
        replica = copy.deepcopy(model)
        optimizer = sw.share(replica, torch.optim.SGD(replica.parameters(), 0.5), density=0.5)
        if way != "by hand":
            attach_normalization(optimizer if "outer" in way else optimizer.optimizer, replica, "ClipL2PerLayer", 0.1)
        scaler = torch.amp.GradScaler("cpu", init_scale=1024, enabled="scaled" in way)
        for _ in range(3):
            if "closure" in way:
                optimizer.step(closure_of(replica))
                continue
            optimizer.zero_grad()
            scaler.scale(loss_of(replica)).backward()
            if way == "by hand":
                normalize_gradients_(replica, "ClipL2PerLayer", 0.1)
            scaler.step(optimizer)
            scaler.update()
        optimizer.synchronize()
        optimizer.close()
        results[way] = replica.state_dict()
    return results


def test_on_a_shared_optimizer(model):
    for results in sw.launch(train_shared, 2, model):
        expected = results.pop("by hand")
        assert not torch.equal(expected["0.weight"], model[0].weight)
        assert_close(results, dict.fromkeys(results, expected))
